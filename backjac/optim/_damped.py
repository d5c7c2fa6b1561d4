"""Damped linear least squares: the s that minimises ``‖A s + b‖² + damping ‖s‖²``, for A = J diag(weights)."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from backjac.optim._residual_jacobian import ResidualJacobian

Solver = Callable[[Tensor], tuple[Tensor, Tensor]]
"""``solver(b)`` returns s and A s."""

Weigh = Callable[[int, Tensor], Tensor]
"""``weigh(index, norms)`` returns the weights for one parameter's columns of J, given the norms of those columns."""

_MARGIN = 100  # Cholesky is trusted if the least eigenvalue exceeds the rounding errors of its matrix by this factor
_LARGEST_SVD = 2**23  # entries of a Jacobian that is formed only for the sake of accuracy


class DampedSystem(ABC):
    """Solves by Cholesky of the smaller Gram matrix of A or, where that would be too inexact, by an SVD of A.

    Attributes:
        weights: ``[P]``, the factor of each column of J.
        gram: AᵀA or A Aᵀ.
    """

    def __init__(self, jacobian: ResidualJacobian, weights: Tensor, gram: Tensor, rounding: float) -> None:
        self._jacobian, self.weights, self.gram = jacobian, weights, gram
        self._trusted = rounding * float(torch.linalg.matrix_norm(gram))

    def solver(self, damping: float) -> Solver | None:
        """Factorise for this damping and return a `Solver`, or None if that fails, which more damping may mend."""
        damped = self.gram.clone()
        damped.diagonal().add_(damping)
        factor, failed = torch.linalg.cholesky_ex(damped)

        def inverse(vector: Tensor) -> Tensor:
            return torch.cholesky_solve(vector[:, None], factor)[:, 0]

        is_exact = not failed and (damping >= self._trusted or _least_eigenvalue(inverse, factor[0]) >= self._trusted)
        if is_exact or self._svd is None:  # an inexact step is still worth its trial
            return None if failed else functools.partial(self._solve, inverse)
        left, values, right = self._svd

        def solve(b: Tensor) -> tuple[Tensor, Tensor]:
            coordinates = -(b @ left) * values / (values.square() + damping)
            return coordinates @ right, left @ (values * coordinates)

        return solve

    @abstractmethod
    def _solve(self, inverse: Callable[[Tensor], Tensor], b: Tensor) -> tuple[Tensor, Tensor]:
        """Return s and A s, given a function that applies the inverse of the damped Gram matrix."""

    @abstractmethod
    def _matrix(self) -> Tensor | None:
        """A as a dense matrix, or None if it is too large to form."""

    @functools.cached_property
    def _svd(self) -> tuple[Tensor, Tensor, Tensor] | None:
        if (matrix := self._matrix()) is None:
            return None
        try:
            left, values, right = torch.linalg.svd(matrix, full_matrices=False)
        except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
            return None
        # Values at the level of rounding would send redundant parameters astray.
        return left, values.where(values > 8 * self._jacobian.eps * values[0], 0.0), right


class ParameterSpace(DampedSystem):
    """``s = -(AᵀA + damping I)⁻¹ Aᵀ b``, for no more parameters than residuals."""

    def __init__(self, jacobian: ResidualJacobian, weigh: Weigh) -> None:
        norms = torch.linalg.vector_norm(jacobian.dense(), dim=0).split(jacobian.sizes)
        weights = torch.cat([weigh(index, part) for index, part in enumerate(norms)])
        self._scaled = jacobian.dense() * weights
        rounding = max(_MARGIN * torch.finfo(torch.float64).eps, jacobian.eps)
        super().__init__(jacobian, weights, self._scaled.mT @ self._scaled, rounding)

    def _solve(self, inverse: Callable[[Tensor], Tensor], b: Tensor) -> tuple[Tensor, Tensor]:
        step = -inverse(b @ self._scaled)
        return step, self._scaled @ step

    def _matrix(self) -> Tensor:
        return self._scaled


class SampleSpace(DampedSystem):
    """``s = -Aᵀ (A Aᵀ + damping I)⁻¹ b``. A tensor's entries share one weight, so its kernel can stay factored."""

    def __init__(self, jacobian: ResidualJacobian, weigh: Weigh) -> None:
        gram, weights = None, {}
        for index, kernel in jacobian.kernels():
            size = jacobian.sizes[index]
            weights[index] = weigh(index, (kernel.trace() / size).sqrt()[None]).expand(size)
            term = kernel.mul_(weights[index][0].square())
            gram = term if gram is None else gram.add_(term)
        assert gram is not None
        in_order = torch.cat([weights[index] for index in sorted(weights)])
        super().__init__(jacobian, in_order, gram, _MARGIN * jacobian.eps)

    def _solve(self, inverse: Callable[[Tensor], Tensor], b: Tensor) -> tuple[Tensor, Tensor]:
        dual = -inverse(b)
        return self._jacobian.vjp(dual) * self.weights, self.gram @ dual

    def _matrix(self) -> Tensor | None:
        rows, columns = self._jacobian.shape
        return self._jacobian.dense() * self.weights if rows * columns <= _LARGEST_SVD else None


def _least_eigenvalue(inverse: Callable[[Tensor], Tensor], like: Tensor) -> float:
    """An upper estimate of the least eigenvalue of the matrix that ``inverse`` inverts, by inverse iteration."""
    vector = torch.randn(len(like), generator=torch.Generator().manual_seed(0), device="cpu").to(like)
    for _ in range(3):
        vector = inverse(F.normalize(vector, dim=0, eps=0.0))
    return float(torch.linalg.vector_norm(vector).reciprocal())
