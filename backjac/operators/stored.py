"""Block-diagonal matrices that are held in memory, with one Kronecker product for each parameter."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from backjac._memory import require_room
from backjac._messages import shown
from backjac._progress import progress
from backjac._tf32 import without_tf32
from backjac._trees import map_tensors, tensors_in
from backjac.blocks.algebra import widened
from backjac.blocks.kronecker_product import KroneckerProduct, decomposed_together
from backjac.blocks.low_rank import LowRank, Reflections
from backjac.engine import without_autocast
from backjac.errors import NonFiniteError
from backjac.operators._arguments import Damping
from backjac.operators._predictive import Prediction, from_factors
from backjac.operators._problem import Problem
from backjac.operators._vectors import Stacks
from backjac.operators.base import Operator
from backjac.operators.iterative import AFFORDABLE_COLUMNS
from backjac.operators.sums import Sum

_VERSION = 2  # Version 1 is the part of it in which every factor and basis is a tensor, without the norms.
T = TypeVar("T")
Self = TypeVar("Self", bound="Stored")


class Stored(Operator):
    """Computed once, for the parameters at that time. It holds on to neither the model nor the data.

    Its ``_ranks`` may share out the blocks. Then ``_products`` are this rank's, and ``_places`` says whose they are.
    """

    _loads = 0
    _places: Sequence[int] | None = None

    def _store(self, shapes: Mapping[str, Sequence[int]], products: Sequence[KroneckerProduct]) -> None:
        self._products = list(products)
        found = self._each(lambda product: (product.sizes, _is_finite(product), product.like.new_empty(0)))
        for (name, shape), (sizes, is_finite, _) in zip(shapes.items(), found, strict=True):
            if math.prod(sizes) != math.prod(shape):
                raise ValueError(f"The factors of parameter '{name}' do not fit its shape, {list(shape)}.")
            if not is_finite:
                raise NonFiniteError(f"The curvature of parameter '{name}' is NaN or infinite. Check the model.")
        self._describe(shapes, [like for _, _, like in found])

    def _each(self, function: Callable[..., T], *arguments: Sequence[Any]) -> list[T]:
        """``function`` of each block and its item of each argument. It runs where the block is. All ranks get it."""
        places = self._places or range(len(self._products))
        own = {i: function(product, *(each[i] for each in arguments)) for i, product in zip(places, self._products)}
        found = {i: result for part in self._ranks.each(own, self._ranks.device) for i, result in part.items()}
        return [found[i] for i in range(len(found))]

    def _blocks(self) -> list[KroneckerProduct]:
        """All of them, on every rank."""
        return self._each(lambda product: product)

    def _note_weights(self, problem: Problem) -> None:
        """For `likeliest_prior`, which would be far too wide for the curvature of a mean."""
        if problem.is_sum:
            with problem.whole():
                norms = [torch.linalg.vector_norm(widened(p.detach())) for p in problem.parameters.values()]
            self._squared_norms = [float(norm) ** 2 for norm in norms]

    @without_autocast()
    def diagonal(self) -> Tensor:
        """``[P]``: the diagonal of this approximation."""
        return self._joined(self._each(lambda product: product.diagonal()[None]))[0]

    def state_dict(self) -> dict[str, Any]:
        """All that the operator consists of, in a form that ``torch.load(..., weights_only=True)`` reads."""
        return {
            "version": _VERSION,
            "operator": type(self).__name__,
            "shapes": {name: list(shape) for name, shape in self.shapes.items()},
            "squared_norms": self._squared_norms,
            "blocks": self._each(_saved),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take the values of a `state_dict` for the same parameters, on this operator's devices and in its dtype."""
        loaded = _loaded(type(self), state, self.shapes, self._each(lambda product: product.like.new_empty(0)))
        self._products = loaded._products if self._places is None else [loaded._products[i] for i in self._places]
        self._squared_norms = loaded._squared_norms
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
        return self._each(KroneckerProduct.mean_eigenvalue)

    def _refresh(self) -> int:
        return self._loads

    def _apply(self, stacks: Stacks, description: str | None = None, for_inverse: bool = False) -> Stacks:
        with without_tf32() if for_inverse else contextlib.nullcontext():
            return self._each(KroneckerProduct.multiply, stacks)

    def _plus(self, other: Operator) -> Operator:
        if not isinstance(other, Stored):
            return other._plus(self) if isinstance(other, StoredSum) else Sum([(1.0, self), (1.0, other)])
        if not all(all(term._each(lambda p: len(p.factors) == p.factors[0].dim() == 1)) for term in (self, other)):
            return StoredSum([self, other])
        pairs = zip(self._each(KroneckerProduct.diagonal), other._each(KroneckerProduct.diagonal))
        norms = self._squared_norms and other._squared_norms
        return self._of(self.shapes, [KroneckerProduct([a + b]) for a, b in pairs], norms)

    def _times(self, weight: float) -> Stored:
        if weight < 0:  # a decomposition takes factors to be positive
            self._decompose()
        scaled = copy.copy(self)
        scaled._store(self.shapes, [_scaled(product, weight) for product in self._products])
        return scaled

    def _solve(self, stacks: Stacks, dampings: list[float], **options: Any) -> Stacks:
        self._require_same(stacks)
        self._decompose()
        self._require(self._each(lambda p, d: (p.eigenvalues() + d != 0).all(), dampings), "singular", dampings)
        return self._each(KroneckerProduct.solve, stacks, dampings)

    def _inverse_root(self, rows: Tensor, dampings: list[float]) -> Tensor:
        def root(product: KroneckerProduct, z: Tensor, inverse: Tensor) -> Tensor:
            return product.from_eigenbasis(z.reshape(len(z), *product.sizes) * inverse.sqrt()).reshape(z.shape)

        return self._joined(self._each(root, self._split(rows), self._inverses(dampings)))

    def _fill_variance(self, prediction: Prediction, dampings: list[float], **options: Any) -> None:
        from_factors(prediction, dict(zip(self.shapes, zip(self._decomposed(), self._inverses(dampings)))))

    def _spectra(self, method: str) -> list[Tensor]:
        self._decompose()
        return self._each(KroneckerProduct.eigenvalues)

    def _eigenpairs(self, k: int, largest: bool) -> tuple[Tensor, Tensor]:
        require_room(3 * k * self.shape[0] * self.dtype.itemsize, self.device, f"{k} eigenpairs", "Ask for fewer.")
        spectrum = self._joined([spectrum[None] for spectrum in self._spectra("eigenpairs")])[0]
        values, order = spectrum.topk(k, largest=largest)
        units = self._split(spectrum.new_zeros(k, len(spectrum)).scatter_(1, order[:, None], 1))
        vectors = self._each(lambda product, unit: product.from_eigenbasis(unit).reshape(unit.shape), units)
        return values, self._joined(vectors).mT

    @without_autocast()
    def _decompose(self, bases_only: bool = False, is_damped: bool = False) -> None:
        """Give this rank's blocks their eigenbases, which are found when first needed."""
        if any(product.spectrum is None for product in self._products):
            products = progress(self._products, self._progress, "Decomposing the factors")
            self._products = list(decomposed_together(products, bases_only, is_damped))

    def _decomposed(self) -> list[KroneckerProduct]:
        """All `_blocks`, with their eigenbases."""
        self._decompose()
        return self._blocks()

    def _inverses(self, dampings: list[float]) -> list[Tensor]:
        """The eigenvalues of each block's damped inverse, which must be a covariance."""
        spectra = [spectrum + damping for spectrum, damping in zip(self._spectra("sample"), dampings)]
        self._require([(spectrum > 0).all() for spectrum in spectra], "singular or indefinite", dampings)
        return [spectrum.reciprocal_() for spectrum in spectra]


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
        for products, size, device in zip(zip(*(term._blocks() for term in self._stored)), self._sizes, self._devices):
            units = torch.eye(size, dtype=torch.float64, device=device)
            with without_tf32():
                values = torch.linalg.eigvalsh(sum(product.multiply(units).double() for product in products))
            # As for one term, rounding counts as zero. It may be negative, and so outweigh a small damping.
            rounding = torch.finfo(self.dtype).eps * torch.linalg.vector_norm(values)
            spectra.append(values.where(values.abs() > rounding, 0).to(self.dtype))
        return spectra


def _is_finite(product: KroneckerProduct) -> bool:
    """Rows that are not finite, or whose squares overflow, show in the diagonal."""
    return all((each.diagonal() if isinstance(each, LowRank) else each).isfinite().all() for each in product.factors)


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
