"""Block-diagonal matrices that are held in memory, with one Kronecker product for each parameter."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from backjac.engine import without_autocast
from backjac.errors import NonFiniteError
from backjac.operators.base import Operator, Stacks
from backjac.operators.linalg import decompose

_VERSION = 1
Self = TypeVar("Self", bound="Stored")


@dataclass
class Product:
    """The Kronecker product of one or two ``factors``, of which a 1-D one is a diagonal.

    Attributes:
        bases: Each factor's eigenvectors, or None for a diagonal. Empty until they are needed.
        spectrum: The eigenvalues, with an axis for each factor.
        corrected: Whether the spectrum was measured, and so is not that of the factors.
    """

    factors: list[Tensor]
    bases: Sequence[Tensor | None] = ()
    spectrum: Tensor | None = None
    corrected: bool = False

    def eigenvalues(self) -> Tensor:
        if self.spectrum is None:
            values, self.bases = zip(*map(_decomposed, self.factors))
            self.spectrum = functools.reduce(torch.outer, values)
        return self.spectrum

    def multiply(self, stack: Tensor) -> Tensor:
        if self.corrected:
            return self.unrotated(self.rotated(stack) * self.eigenvalues())
        return self._applied(self.factors, stack)

    def diagonal(self) -> Tensor:
        if self.corrected:
            return self._applied([None if b is None else b.square() for b in self.bases], self.eigenvalues()[None])[0]
        return functools.reduce(torch.outer, [f if f.dim() == 1 else f.diagonal() for f in self.factors])

    def rotated(self, stack: Tensor) -> Tensor:
        """Into the eigenbasis."""
        self.eigenvalues()
        return self._applied([None if basis is None else basis.mT for basis in self.bases], stack)

    def unrotated(self, stack: Tensor) -> Tensor:
        return self._applied(self.bases, stack)

    def _applied(self, matrices: Sequence[Tensor | None], stack: Tensor) -> Tensor:
        """``[V, *sizes]``: each matrix acts on its own axis. None is the identity."""
        stack = stack.reshape(len(stack), *map(len, self.factors)).to(self.factors[0].dtype)
        for axis, matrix in enumerate(matrices, 1):
            if matrix is not None:
                moved = stack.transpose(axis, -1)
                stack = (moved * matrix if matrix.dim() == 1 else moved @ matrix.mT).transpose(axis, -1)
        return stack


def _decomposed(factor: Tensor) -> tuple[Tensor, Tensor | None]:
    if factor.dim() == 1 or not len(factor):
        return factor.flatten(), None
    values, vectors = decompose(factor.double())
    # The rest is the rounding of a rank-deficient factor, which the other factor would blow up beyond the damping.
    significant = values > values[-1] * max(torch.finfo(factor.dtype).eps, len(values) * torch.finfo(values.dtype).eps)
    return (values * significant).to(factor.dtype), vectors.to(factor.dtype)


class Stored(Operator):
    """Computed once, for the parameters at that time. It holds on to neither the model nor the data."""

    def _store(self, shapes: Mapping[str, Sequence[int]], products: Sequence[Product]) -> None:
        for (name, shape), product in zip(shapes.items(), products, strict=True):
            if math.prod(map(len, product.factors)) != math.prod(shape):
                raise ValueError(f"The factors of parameter '{name}' do not fit its shape, {list(shape)}.")
            if not all(factor.isfinite().all() for factor in product.factors):
                raise NonFiniteError(f"The curvature of parameter '{name}' is NaN or infinite. Check the model.")
        self._products = list(products)
        self._describe(shapes, [product.factors[0] for product in products])

    @without_autocast()
    def diagonal(self) -> Tensor:
        """``[P]``: the diagonal of this approximation."""
        return self._joined([product.diagonal()[None] for product in self._products])[0]

    def state_dict(self) -> dict[str, Any]:
        """All that the operator consists of, in a form that ``torch.load(..., weights_only=True)`` reads."""
        return {
            "version": _VERSION,
            "operator": type(self).__name__,
            "shapes": {name: list(shape) for name, shape in self.shapes.items()},
            "blocks": [dict(vars(product)) for product in self._products],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the values of a `state_dict` for the same parameters, on this operator's devices and in its dtype."""
        other = self.from_state_dict(state)
        if list(other.shapes.items()) != list(self.shapes.items()):
            raise ValueError("The state belongs to parameters of other names or shapes. Use from_state_dict.")
        pairs = zip(state["blocks"], self._products)
        self._store(self.shapes, [_restored(block, old.factors[0]) for block, old in pairs])

    @classmethod
    def from_state_dict(cls: type[Self], state: Mapping[str, Any]) -> Self:
        """The operator of a `state_dict`, where its tensors are. It needs no model, and computes nothing."""
        if (found := (state.get("operator"), state.get("version"))) != (cls.__name__, _VERSION):
            raise ValueError(
                f"Expected the state of a {cls.__name__}, version {_VERSION}, but got {found[0]}, version {found[1]}. "
                "Load it with the class and the release of backjac that saved it."
            )
        operator = cls.__new__(cls)
        operator._store(state["shapes"], [_restored(block, block["factors"][0]) for block in state["blocks"]])
        return operator

    def _multiply(self, stacks: Stacks) -> Stacks:
        return [product.multiply(stack).reshape(stack.shape) for product, stack in zip(self._products, stacks)]

    def _solve(self, stacks: Stacks, damping: float, **options: Any) -> Stacks:
        spectra = [product.eigenvalues() + damping for product in self._products]
        self._require([(spectrum != 0).all() for spectrum in spectra], "singular", damping)
        return [
            product.unrotated(product.rotated(stack) / spectrum).reshape(stack.shape)
            for product, stack, spectrum in zip(self._products, stacks, spectra)
        ]

    def _logdet(self, damping: float) -> Tensor:
        spectra = [product.eigenvalues() + damping for product in self._products]
        self._require([(spectrum >= 0).all() for spectrum in spectra], "indefinite", damping)
        return torch.stack([spectrum.log().sum().to(self.device, self.dtype) for spectrum in spectra]).sum()

    def _eigenpairs(self, k: int, largest: bool) -> tuple[Tensor, Tensor]:
        spectrum = self._joined([product.eigenvalues()[None] for product in self._products])[0]
        values, order = spectrum.topk(k, largest=largest)
        units = self._split(spectrum.new_zeros(k, len(spectrum)).scatter_(1, order[:, None], 1))
        return values, self._joined([product.unrotated(unit) for product, unit in zip(self._products, units)]).mT

    def _require(self, conditions: Sequence[Tensor], otherwise: str, damping: float) -> None:
        for name, holds in zip(self.shapes, torch.stack([each.to(self.device) for each in conditions]).tolist()):
            if not holds:
                raise ValueError(f"The block of '{name}' is {otherwise} at damping={damping}. Pass a larger damping.")


def _restored(block: Mapping[str, Any], like: Tensor) -> Product:
    def moved(tensor: Any) -> Any:
        return None if tensor is None else tensor.to(like, copy=True)

    factors, bases = ([moved(tensor) for tensor in block[key]] for key in ("factors", "bases"))
    return Product(factors, bases, moved(block["spectrum"]), block["corrected"])
