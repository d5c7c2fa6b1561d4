"""Block-diagonal matrices that are held in memory, with one Kronecker product for each parameter."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from backjac.blocks import KroneckerProduct
from backjac.engine import without_autocast
from backjac.errors import NonFiniteError
from backjac.operators.base import Operator, Stacks

_VERSION = 1
_KEYS = "factors", "bases", "spectrum", "corrected"
Self = TypeVar("Self", bound="Stored")


class Stored(Operator):
    """Computed once, for the parameters at that time. It holds on to neither the model nor the data."""

    def _store(self, shapes: Mapping[str, Sequence[int]], products: Sequence[KroneckerProduct]) -> None:
        for (name, shape), product in zip(shapes.items(), products, strict=True):
            if math.prod(product.sizes) != math.prod(shape):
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
            "blocks": [{key: getattr(product, key) for key in _KEYS} for product in self._products],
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
        return [product.multiply(stack) for product, stack in zip(self._products, stacks)]

    def _solve(self, stacks: Stacks, damping: float, **options: Any) -> Stacks:
        spectra = [product.eigenvalues() + damping for product in self._decomposed()]
        self._require([(spectrum != 0).all() for spectrum in spectra], "singular", damping)
        return [product.solve(stack, damping) for product, stack in zip(self._products, stacks)]

    def _logdet(self, damping: float) -> Tensor:
        spectra = [product.eigenvalues() + damping for product in self._decomposed()]
        self._require([(spectrum >= 0).all() for spectrum in spectra], "indefinite", damping)
        return torch.stack([spectrum.log().sum().to(self.device, self.dtype) for spectrum in spectra]).sum()

    def _eigenpairs(self, k: int, largest: bool) -> tuple[Tensor, Tensor]:
        spectrum = self._joined([product.eigenvalues()[None] for product in self._decomposed()])[0]
        values, order = spectrum.topk(k, largest=largest)
        units = self._split(spectrum.new_zeros(k, len(spectrum)).scatter_(1, order[:, None], 1))
        return values, self._joined([product.from_eigenbasis(unit) for product, unit in zip(self._products, units)]).mT

    def _decomposed(self) -> list[KroneckerProduct]:
        """The products with their eigenbases, which are found when first needed."""
        self._products = [product.decomposed() for product in self._products]
        return self._products

    def _require(self, conditions: Sequence[Tensor], otherwise: str, damping: float) -> None:
        for name, holds in zip(self.shapes, torch.stack([each.to(self.device) for each in conditions]).tolist()):
            if not holds:
                raise ValueError(f"The block of '{name}' is {otherwise} at damping={damping}. Pass a larger damping.")


def _restored(block: Mapping[str, Any], like: Tensor) -> KroneckerProduct:
    def moved(tensor: Any) -> Any:
        return None if tensor is None else tensor.to(like, copy=True)

    factors, bases = ([moved(tensor) for tensor in block[key]] for key in ("factors", "bases"))
    return KroneckerProduct(factors, bases=bases, spectrum=moved(block["spectrum"]), corrected=block["corrected"])
