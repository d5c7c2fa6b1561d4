"""Block-diagonal matrices that are held in memory, with one Kronecker product for each parameter."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from backjac._messages import shown
from backjac._progress import progress
from backjac._tf32 import without_tf32
from backjac.blocks.algebra import widened
from backjac.blocks.kronecker_product import KroneckerProduct, decomposed_together, diagonal_of, entries_of
from backjac.blocks.low_rank import LowRank, Reflections
from backjac.engine import map_tensors, tensors_in, without_autocast
from backjac.errors import NonFiniteError
from backjac.model import Loss
from backjac.operators._arguments import Damping
from backjac.operators._predictive import Prediction, from_factors
from backjac.operators._vectors import Stacks
from backjac.operators.base import Operator
from backjac.operators.iterative import AFFORDABLE_COLUMNS
from backjac.operators.sums import Sum

_VERSION = 2  # Version 1 is the part of it in which every factor and basis is a tensor, without the norms.
Self = TypeVar("Self", bound="Stored")


class Stored(Operator):
    """Computed once, for the parameters at that time. It holds on to neither the model nor the data."""

    _loads = 0

    def _store(self, shapes: Mapping[str, Sequence[int]], products: Sequence[KroneckerProduct]) -> None:
        for (name, shape), product in zip(shapes.items(), products, strict=True):
            if math.prod(product.sizes) != math.prod(shape):
                raise ValueError(f"The factors of parameter '{name}' do not fit its shape, {list(shape)}.")
            if not all(
                entries_of(factor).isfinite().all() and diagonal_of(factor).isfinite().all()
                for factor in product.factors
            ):
                raise NonFiniteError(f"The curvature of parameter '{name}' is NaN or infinite. Check the model.")
        self._products = list(products)
        self._describe(shapes, [product.like for product in products])

    def _note_weights(self, loss: Loss) -> None:
        with loss.whole():
            norms = [torch.linalg.vector_norm(widened(p.detach())) for p in loss.parameters.values()]
        self._squared_norms = [float(norm) ** 2 for norm in norms]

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
            "squared_norms": self._squared_norms,
            "blocks": [_saved(product) for product in self._products],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the values of a `state_dict` for the same parameters, on this operator's devices and in its dtype."""
        likes = [product.like for product in self._products]
        loaded = _loaded(type(self), state, self.shapes, likes)
        self._products, self._squared_norms = loaded._products, loaded._squared_norms
        self._loads += 1

    @classmethod
    def from_state_dict(cls: type[Self], state: Mapping[str, Any]) -> Self:
        """The operator of a `state_dict`, where its tensors are. It needs no model, and computes nothing."""
        _check_state(state, cls)
        return cls._of(state["shapes"], [_restored(block) for block in state["blocks"]], state.get("squared_norms"))

    @classmethod
    def _of(
        cls: type[Self],
        shapes: Mapping[str, Sequence[int]],
        products: Sequence[KroneckerProduct],
        squared_norms: list[float] | None = None,
    ) -> Self:
        operator = cls.__new__(cls)
        operator._squared_norms = squared_norms
        operator._store(shapes, products)
        return operator

    def _default_damping(self) -> Damping:
        return self.relative_damping()

    def _diagonal_means(self) -> list[Tensor]:
        return [product.mean_eigenvalue() for product in self._products]

    def _refresh(self) -> int:
        return self._loads

    def _apply(self, stacks: Stacks, description: str | None = None, for_inverse: bool = False) -> Stacks:
        with without_tf32() if for_inverse else contextlib.nullcontext():
            return [product.multiply(stack) for product, stack in zip(self._products, stacks)]

    def _plus(self, other: Operator) -> Operator:
        if not isinstance(other, Stored):
            return other._plus(self) if isinstance(other, StoredSum) else Sum([(1.0, self), (1.0, other)])
        pairs = list(zip(self._products, other._products))
        if not all(len(p.factors) == p.factors[0].dim() == 1 for pair in pairs for p in pair):
            return StoredSum([self, other])
        return self._of(
            self.shapes, [KroneckerProduct([a.diagonal() + b.diagonal()]) for a, b in pairs], other._squared_norms
        )

    def _times(self, weight: float) -> Stored:
        products = self._decomposed() if weight < 0 else self._products  # a decomposition takes factors to be positive
        return self._of(self.shapes, [_scaled(product, weight) for product in products], self._squared_norms)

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

    @without_autocast()
    def _decomposed(self, bases_only: bool = False, is_damped: bool = False) -> list[KroneckerProduct]:
        """The products with their eigenbases, which are found when first needed."""
        if any(product.spectrum is None for product in self._products):
            products = progress(self._products, self._progress, "Decomposing the factors")
            self._products = list(decomposed_together(products, bases_only, is_damped))
        return self._products

    def _inverses(self, dampings: list[float]) -> list[tuple[KroneckerProduct, Tensor]]:
        """Each product with the eigenvalues of its damped inverse, which must be a covariance."""
        spectra = [product.eigenvalues() + damping for product, damping in zip(self._decomposed(), dampings)]
        self._require([(spectrum > 0).all() for spectrum in spectra], "singular or indefinite", dampings)
        return [(product, spectrum.reciprocal_()) for product, spectrum in zip(self._products, spectra)]


class StoredSum(Sum):
    """A sum of `Kronecker` and `Diagonal` operators, which ``+`` gives unless all are diagonal.

    It keeps the terms, since their sum is no Kronecker product, and solves by iteration. `eigenvalues` and `logdet`
    build each parameter's block, which may have up to 4096 rows.
    """

    def __init__(self, terms: Sequence[Stored]) -> None:
        super().__init__([(1.0, term) for term in terms])

    @property
    def _stored(self) -> list[Stored]:
        return [term for _, term in self._terms if isinstance(term, Stored)]

    def state_dict(self) -> dict[str, Any]:
        """The states of the terms, in a form that ``torch.load(..., weights_only=True)`` reads."""
        states = [{**term.state_dict(), "operator": Stored.__name__} for term in self._stored]
        return {"version": _VERSION, "operator": type(self).__name__, "terms": states}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the terms of a `state_dict` for the same parameters, on this operator's devices and in its dtype."""
        _check_state(state, type(self))
        likes = [torch.empty(0, dtype=self.dtype, device=device) for device in self._devices]
        self._terms = [(1.0, _loaded(Stored, term, self.shapes, likes)) for term in state["terms"]]

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> StoredSum:
        """The operator of a `state_dict`, where its tensors are. It needs no model, and computes nothing."""
        _check_state(state, cls)
        return cls([Stored.from_state_dict(term) for term in state["terms"]])

    def _default_damping(self) -> Damping:
        return self.relative_damping()

    def _refresh(self) -> Hashable:
        return tuple(self._stored)

    def _plus(self, other: Operator) -> Operator:
        if isinstance(other, Stored | StoredSum):
            return StoredSum([*self._stored, *(other._stored if isinstance(other, StoredSum) else [other])])
        return super()._plus(other)

    def _times(self, weight: float) -> Operator:
        return StoredSum([term._times(weight) for term in self._stored])

    def _estimated_trace(self, samples: int, generator: torch.Generator | None) -> Tensor:
        return self.trace()

    def _spectra(self, method: str) -> list[Tensor]:
        if max(self._sizes) > AFFORDABLE_COLUMNS:
            return super()._spectra(method)
        spectra = []
        for products, size, device in zip(zip(*(term._products for term in self._stored)), self._sizes, self._devices):
            units = torch.eye(size, dtype=torch.float64, device=device)
            with without_tf32():
                values = torch.linalg.eigvalsh(sum(product.multiply(units).double() for product in products))
            # As for one term, rounding counts as zero. It may be negative, and so outweigh a small damping.
            rounding = torch.finfo(self.dtype).eps * torch.linalg.vector_norm(values)
            spectra.append(values.where(values.abs() > rounding, 0).to(self.dtype))
        return spectra


def _check_state(state: Mapping[str, Any], kind: type) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(
            f"state must be what state_dict() returned, but got {shown(state)}. Open a file with torch.load."
        )
    if (found := (state.get("operator"), state.get("version"))) not in ((kind.__name__, 1), (kind.__name__, _VERSION)):
        raise ValueError(
            f"Expected the state of a {kind.__name__}, version 1 or 2, but got {found[0]}, version {found[1]}. "
            "Load it with the class and the release of backjac that saved it."
        )


def _loaded(
    kind: type[Stored], state: Mapping[str, Any], shapes: Mapping[str, torch.Size], likes: Sequence[Tensor]
) -> Stored:
    """The operator of a state, which must have these shapes, with each block moved to its tensor in ``likes``."""
    _check_state(state, kind)
    if [(name, torch.Size(shape)) for name, shape in state["shapes"].items()] != list(shapes.items()):
        raise ValueError("The state belongs to parameters of other names or shapes. Use from_state_dict.")
    return kind._of(
        shapes, [_restored(block, like) for block, like in zip(state["blocks"], likes)], state.get("squared_norms")
    )


def _scaled(product: KroneckerProduct, weight: float) -> KroneckerProduct:
    factors, spectrum = list(product.factors), product.spectrum
    axis = -1 if product.input_axis == 0 else 0  # the input factor stays a mean
    factors[axis] = factors[axis] * weight
    return product._replace(factors=factors, spectrum=None if spectrum is None else spectrum * weight)


def _saved(product: KroneckerProduct) -> dict[str, Any]:
    def plain(matrices: Sequence[Any]) -> list[Any]:
        return [dict(vars(each)) if isinstance(each, LowRank | Reflections) else each for each in matrices]

    matrices = {"factors": plain(product.factors), "bases": plain(product.bases)}
    return {**matrices, "spectrum": product.spectrum, "corrected": product.corrected}


def _restored(block: Mapping[str, Any], like: Tensor | None = None) -> KroneckerProduct:
    """Undo `_saved`, with copies in the dtype and on the device of ``like``, or else of the first factor."""
    like = tensors_in(block["factors"])[0] if like is None else like
    block = map_tensors(lambda tensor: tensor.to(like, copy=True), block)
    factors = [LowRank(**each) if isinstance(each, Mapping) else each for each in block["factors"]]
    bases = [Reflections(**each) if isinstance(each, Mapping) else each for each in block["bases"]]
    return KroneckerProduct(factors, bases=bases, spectrum=block["spectrum"], corrected=block["corrected"])
