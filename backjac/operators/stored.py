"""Block-diagonal matrices that are held in memory, with one Kronecker product for each parameter."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor

from backjac.blocks.kronecker_product import KroneckerProduct, decomposed_together
from backjac.engine import without_autocast
from backjac.errors import NonFiniteError
from backjac.operators._predictive import Prediction, from_factors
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
        if not isinstance(state, Mapping):
            raise TypeError(
                f"state must be what state_dict() returned, but got {state!r}. Open a file with torch.load."
            )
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

    def _solve(self, stacks: Stacks, dampings: list[float], **options: Any) -> Stacks:
        products = self._decomposed()
        self._require([(p.eigenvalues() + d != 0).all() for p, d in zip(products, dampings)], "singular", dampings)
        return [product.solve(stack, damping) for product, stack, damping in zip(products, stacks, dampings)]

    def _inverse_root(self, rows: Tensor, dampings: list[float]) -> Tensor:
        parts = zip(self._inverses(dampings), self._split(rows))
        roots = [
            p.from_eigenbasis(z.reshape(len(z), *p.sizes) * inverse.sqrt()).reshape(z.shape)
            for (p, inverse), z in parts
        ]
        return self._joined(roots)

    def _fill_variance(self, prediction: Prediction, dampings: list[float], **options: Any) -> None:
        from_factors(prediction, dict(zip(self.shapes, self._inverses(dampings))))

    def _spectra(self, method: str) -> list[Tensor]:
        return [product.eigenvalues() for product in self._decomposed()]

    def _eigenpairs(self, k: int, largest: bool) -> tuple[Tensor, Tensor]:
        spectrum = self._joined([product.eigenvalues()[None] for product in self._decomposed()])[0]
        values, order = spectrum.topk(k, largest=largest)
        units = self._split(spectrum.new_zeros(k, len(spectrum)).scatter_(1, order[:, None], 1))
        vectors = [product.from_eigenbasis(unit).reshape(unit.shape) for product, unit in zip(self._products, units)]
        return values, self._joined(vectors).mT

    def _decomposed(self) -> list[KroneckerProduct]:
        """The products with their eigenbases, which are found when first needed."""
        self._products = decomposed_together(self._products)
        return self._products

    def _inverses(self, dampings: list[float]) -> list[tuple[KroneckerProduct, Tensor]]:
        """Each product with the eigenvalues of its damped inverse, which must be a covariance."""
        spectra = [product.eigenvalues() + damping for product, damping in zip(self._decomposed(), dampings)]
        self._require([(spectrum > 0).all() for spectrum in spectra], "singular or indefinite", dampings)
        return [(product, spectrum.reciprocal_()) for product, spectrum in zip(self._products, spectra)]


def _restored(block: Mapping[str, Any], like: Tensor) -> KroneckerProduct:
    def moved(tensor: Any) -> Any:
        return None if tensor is None else tensor.to(like, copy=True)

    factors, bases = ([moved(tensor) for tensor in block[key]] for key in ("factors", "bases"))
    return KroneckerProduct(factors, bases=bases, spectrum=moved(block["spectrum"]), corrected=block["corrected"])
