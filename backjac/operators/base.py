"""The interface that all operators share."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, overload

import torch
from torch import Tensor

from backjac._memory import empty
from backjac._optional import require
from backjac.engine import without_autocast
from backjac.errors import UnsupportedError

Stacks = list[Tensor]  #: ``[V, *p.shape]`` for each parameter


class Operator(ABC):
    """A symmetric ``[P, P]`` matrix over parameters, which are flattened row by row and put one after another.

    A vector is a flat tensor ``[P]``, a matrix ``[P, K]`` of K columns, or a list with a tensor in the shape of each
    parameter. Results have the form of the argument and the operator's dtype, and are not differentiable.

    Attributes:
        shapes: The shape of each parameter by its name, in the order of the vectors.
        shape: ``(P, P)``.
        dtype: The widest among the parameters', and at least float32.
        device: Where flat results are: with the first parameter.
    """

    def _describe(self, shapes: Mapping[str, Sequence[int]], tensors: Sequence[Tensor]) -> None:
        """Set the attributes, given a tensor on each parameter's device and in its dtype."""
        self.shapes = {name: torch.Size(shape) for name, shape in shapes.items()}
        self._sizes, self._devices = [shape.numel() for shape in self.shapes.values()], [t.device for t in tensors]
        self.shape, self.device = (sum(self._sizes), sum(self._sizes)), tensors[0].device
        self.dtype = torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape}, dtype={self.dtype}, device={self.device})"

    @overload
    def __matmul__(self, vector: Tensor) -> Tensor: ...
    @overload
    def __matmul__(self, vector: Sequence[Tensor]) -> list[Tensor]: ...
    @torch.no_grad()
    @without_autocast()
    def __matmul__(self, vector: Tensor | Sequence[Tensor]) -> Tensor | list[Tensor]:
        """The product with a vector, or with each column of a matrix."""
        return self._like(vector, self._multiply(self._stacks(vector)))

    @overload
    def solve(self, vector: Tensor, damping: float = 0.0, **options: Any) -> Tensor: ...
    @overload
    def solve(self, vector: Sequence[Tensor], damping: float = 0.0, **options: Any) -> list[Tensor]: ...
    @torch.no_grad()
    @without_autocast()
    def solve(self, vector: Tensor | Sequence[Tensor], damping: float = 0.0, **options: Any) -> Tensor | list[Tensor]:
        """x with ``(A + damping I) x = vector``.

        `Kronecker` and `Diagonal` solve exactly. The others run conjugate gradients, go on with MINRES if the matrix
        proves indefinite, and give a `ConvergenceWarning` unless the true residual meets the tolerance.

        Args:
            vector: The right-hand side, or a matrix of them.
            damping: Added to every eigenvalue.
            **options: For the iteration. ``rtol`` bounds the residual relative to ``vector`` (1e-4 in float32, 1e-10
                in float64), ``max_iter`` the products for each column (1000), and ``preconditioner`` is a `Kronecker`
                or a `Diagonal`.
        """
        if unknown := options.keys() - {"rtol", "max_iter", "preconditioner"}:
            raise TypeError(
                f"solve got an unexpected keyword argument '{unknown.pop()}'. Use rtol, max_iter or preconditioner."
            )
        return self._like(vector, self._solve(self._stacks(vector), _checked(damping), **options))

    @abstractmethod
    def diagonal(self) -> Tensor:
        """``[P]``: the exact diagonal."""

    def trace(self) -> Tensor:
        """The exact trace."""
        return self.diagonal().sum()

    @torch.no_grad()
    @without_autocast()
    def eigenpairs(self, k: int = 1, largest: bool = True) -> tuple[Tensor, Tensor]:
        """The ``k`` largest eigenvalues ``[k]``, largest first, and their orthonormal eigenvectors ``[P, k]``.

        Largest means most positive. With ``largest=False`` they are the smallest, smallest first.
        """
        if not isinstance(k, int) or not 1 <= k <= self.shape[0]:
            raise ValueError(f"k must be an integer from 1 to {self.shape[0]}, but got {k!r}.")
        return self._eigenpairs(k, largest)

    @torch.no_grad()
    @without_autocast()
    def logdet(self, damping: float = 0.0) -> Tensor:
        """``log det(A + damping I)``, for `Kronecker` and `Diagonal`."""
        return self._logdet(_checked(damping))

    def to_scipy(self) -> Any:
        """The same matrix as a `scipy.sparse.linalg.LinearOperator`."""

        def multiply(array: Any) -> Any:
            if array.dtype.kind == "c":
                return multiply(array.real) + 1j * multiply(array.imag)
            return (self @ torch.tensor(array.copy(), dtype=self.dtype, device=self.device)).cpu().numpy()

        linear_operator = require("scipy.sparse.linalg", extra="scipy").LinearOperator
        dtype = str(self.dtype).removeprefix("torch.")
        return linear_operator(self.shape, multiply, rmatvec=multiply, matmat=multiply, rmatmat=multiply, dtype=dtype)

    def flatten(self, tensors: Sequence[Tensor]) -> Tensor:
        """``[P]``, from a tensor for each parameter."""
        return self._joined([stack.detach() for stack in self._stacks(tensors)])[0]

    def unflatten(self, vector: Tensor) -> list[Tensor]:
        """A tensor for each parameter, from ``[P]``. From ``[P, K]``, each is ``[K, *p.shape]``."""
        return [stack if vector.dim() == 2 else stack[0] for stack in self._stacks(vector)]

    @abstractmethod
    def _multiply(self, stacks: Stacks) -> Stacks: ...

    @abstractmethod
    def _solve(self, stacks: Stacks, damping: float, **options: Any) -> Stacks: ...

    @abstractmethod
    def _eigenpairs(self, k: int, largest: bool) -> tuple[Tensor, Tensor]: ...

    def _logdet(self, damping: float) -> Tensor:
        raise UnsupportedError(
            f"{type(self).__name__} is known only by its products, which give no determinant. Use Kronecker or "
            "Diagonal or, for a small model, torch.logdet of op @ torch.eye(P)."
        )

    def _stacks(self, vector: Tensor | Sequence[Tensor]) -> Stacks:
        if isinstance(vector, Tensor):
            if vector.dim() not in (1, 2) or len(vector) != self.shape[0] or not vector.numel():
                size = self.shape[0]
                raise ValueError(f"Expected a vector [{size}] or a matrix [{size}, K], but got {list(vector.shape)}.")
            return self._split(vector[None] if vector.dim() == 1 else vector.mT.contiguous())
        if not isinstance(vector, Sequence) or not all(isinstance(part, Tensor) for part in vector):
            raise TypeError("Expected a tensor, or a list with a tensor for each parameter. For NumPy use to_scipy().")
        if len(vector) != len(self.shapes):
            raise ValueError(f"Expected a tensor for each of {len(self.shapes)} parameters, but got {len(vector)}.")
        for part, (name, shape) in zip(vector, self.shapes.items()):
            if part.shape != shape:
                raise ValueError(f"Parameter '{name}' has shape {list(shape)}, but its tensor has {list(part.shape)}.")
        return self._placed([part[None] for part in vector])

    def _like(self, vector: Tensor | Sequence[Tensor], stacks: Stacks) -> Tensor | list[Tensor]:
        if not isinstance(vector, Tensor):
            return [stack[0].to(self.dtype).contiguous() for stack in stacks]
        return self._joined(stacks)[0] if vector.dim() == 1 else self._joined(stacks).mT

    def _split(self, rows: Tensor) -> Stacks:
        """From ``[V, P]``."""
        parts = zip(rows.split_with_sizes(self._sizes, 1), self.shapes.values())
        return self._placed([part.reshape(len(rows), *shape) for part, shape in parts])

    def _joined(self, stacks: Stacks) -> Tensor:
        """``[V, P]``."""
        rows = empty((len(stacks[0]), self.shape[0]), stacks[0].new_empty(0, dtype=self.dtype, device=self.device))
        for part, stack in zip(rows.split_with_sizes(self._sizes, 1), stacks):
            part.view(stack.shape).copy_(stack)
        return rows

    def _placed(self, stacks: Stacks) -> Stacks:
        if any(stack.is_complex() for stack in stacks):
            raise TypeError("The vector is complex, and the operator real. Pass its real and imaginary parts in turn.")
        return [stack.to(device, self.dtype) for stack, device in zip(stacks, self._devices)]


def _checked(damping: float) -> float:
    if not 0 <= damping < math.inf:
        raise ValueError(f"damping must be a finite number that is not negative, but got {damping!r}.")
    return float(damping)


def check_kind(kind: str, kinds: Sequence[str]) -> None:
    if kind not in kinds:
        raise ValueError(f"kind must be one of {tuple(kinds)}, but got {kind!r}.")
