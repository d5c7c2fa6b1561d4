"""The sum of clipped per-sample gradients, as private training needs it."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from backjac import _torch
from backjac._messages import shown
from backjac.blocks import Block, Moment, weighted_totals
from backjac.engine import Objective, Quantity, Results, applied_by_rows, compute, name_of, pure, without_autocast
from backjac.errors import CoupledSamplesError, UnsupportedError
from backjac.extensions.base import Summed
from backjac.extensions.precision import read_all

PerParameter = dict[Tensor, Tensor]  #: ``[N]`` for each parameter

_ROUNDING = 1e-5  #: of a norm times its weight, which are in at least float32


class ClippedGradSum(Summed):
    """``clipped_grad_sum``, ``[*p.shape]``: Σ_n g_n min(1, max_norm / ‖g_n‖), with norms over all parameters.

    Adding or removing one sample moves it by at most ``max_norm``, if the constants of the model and the loss stay the
    same. So it needs ``reduction="sum"``, and refuses a pass in which a sample changes the gradient of another, as
    under a mean. An empty batch gives zeros.

    Args:
        max_norm: The bound on each sample's norm. With ``groups``, one for all of them or a list with one for each.
        groups: Lists of parameters, each clipped by its own norm. Every trainable parameter must be in exactly one.
            A sample's whole gradient is then bounded by the root of the sum of the squared bounds.
        factor: Maps the norms ``[N]`` to the samples' weights ``[N]``, in place of ``min(1, max_norm / norm)``. It is
            called once for each group. Each weight must depend on its own norm alone, and keep the bound.
    """

    attribute = "clipped_grad_sum"
    moments = Moment.NORMS | Moment.KEPT
    _stays_wide = True  # rounding a large sum could move it by more than max_norm

    def __init__(
        self,
        max_norm: float | Sequence[float],
        *,
        groups: Iterable[Iterable[Tensor]] | None = None,
        factor: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.groups = None if groups is None else _checked_groups(groups)
        self._group_of = {parameter: index for index, group in enumerate(self.groups or ()) for parameter in group}
        self.max_norm = _checked_bounds(max_norm, self.groups)
        if factor is not None and not callable(factor):
            raise TypeError(
                f"factor must be a function from the norms [N] to the weights [N], but got {shown(factor)}."
            )
        self.factor, self.may_refuse = factor, factor is not None

    def check(self, objective: Objective, columns: int) -> None:
        for name, parameter in objective.parameters.items() if self.groups else ():
            if parameter not in self._group_of:
                raise ValueError(
                    f"Parameter '{name}' is trainable but in none of the groups, so nothing would bound its gradient. "
                    "Add it to a group, or freeze it."
                )
        objective.require_own_losses()

    @pure
    def reduce(self, parameter: Tensor, block: Block, previous: None) -> Block:
        return block.kept()  # the weights need every parameter's norms

    def finish(self, partials: Results, objective: Objective) -> Results:
        weights = self._weights({parameter: block.norms()[0] for parameter, block in partials.items()})
        return dict(weighted_totals(partials, weights))

    @torch.no_grad()  # as the pass itself, which then finds this Jacobian
    @without_autocast()
    def _for_pass(self, objective: Objective) -> Quantity:
        # Keeping every layer's block until all norms are known would keep what checkpointing frees.
        objective.check()
        if not objective.jacobian().graph.is_checkpointed:
            return self
        (squares,) = compute([_SquaredNorms(self)], objective)
        return _WeightedSum(squares, self._weights(squares))

    def _standing_for(self, parameters: Mapping[Tensor, Tensor]) -> ClippedGradSum:
        """The same for a graph whose leaves stand for these parameters, as under FSDP."""
        other = copy.copy(self)
        other._group_of = {leaf: self._group_of[p] for leaf, p in parameters.items() if p in self._group_of}
        return other

    def _weights(self, squares: PerParameter) -> PerParameter:
        """From the samples' squared norms to their weights."""
        groups: dict[int, list[Tensor]] = {}
        for parameter in squares:
            groups.setdefault(self._group_of.get(parameter, 0), []).append(parameter)
        weights, excesses = {}, []
        for index, group in groups.items():
            bound = self.max_norm[index] if isinstance(self.max_norm, list) else self.max_norm
            squared = _total(squares[parameter] for parameter in group)
            if self.factor is None:
                weight = (squared / bound**2).clamp(min=1).rsqrt()
            else:
                weight, norms = _custom_weights(self.factor, squared)
                excesses += [] if weight.is_meta else [(weight.abs() * norms > (1 + _ROUNDING) * bound).any()]
            weights.update({p: weight if p.device == weight.device else weight.to(p.device) for p in group})
        if excesses and any(read_all(excesses)):
            raise ValueError(
                "factor leaves a sample with a norm above max_norm, so noise that is scaled to max_norm would not hide "
                "it. Scale the factor, or pass the bound that it keeps as max_norm."
            )
        return weights

    def _zeros(self, parameters: Sequence[Tensor], samples: int, objective: Objective) -> Results:
        return {parameter: torch.zeros_like(parameter) for parameter in parameters}


class _SquaredNorms(Quantity):
    """The first of two passes."""

    moments = Moment.NORMS

    def __init__(self, clipping: ClippedGradSum) -> None:
        self._clipping = clipping

    def check(self, objective: Objective, columns: int) -> None:
        self._clipping.check(objective, columns)

    def reduce(self, parameter: Tensor, block: Block, previous: None) -> Tensor:
        return block.norms()[0]


class _WeightedSum(Quantity):
    """The second of two passes. It measures the norms again, since the bound must hold for the gradients it adds."""

    moments = Moment.NORMS
    may_refuse = True

    def __init__(self, squares: PerParameter, weights: PerParameter) -> None:
        self._squares, self._weights = squares, weights

    def reduce(self, parameter: Tensor, block: Block, previous: None) -> tuple[Tensor, Tensor]:
        first, second = self._squares[parameter], block.norms()[0]
        weights = self._weights[parameter] * torch.where(second > first, first / second, 1).sqrt()
        return block.weighted_total(weights)[0], second

    def finish(self, partials: Results, objective: Objective) -> Results:
        first = _total(self._squares.values()).sqrt()
        second = _total(squares for _, squares in partials.values()).sqrt()
        gap = 0 if first.is_meta else float(((first - second).abs() / (first + first.mean())).max())
        dtypes = {layout.dtype for node in objective.nodes for layout in _torch.layouts(node)} if gap > 1e-7 else ()
        if gap > max((torch.finfo(dtype).eps ** 0.4 for dtype in dtypes if dtype.is_floating_point), default=math.inf):
            raise UnsupportedError(
                "Under checkpointing, ClippedGradSum takes the norms in a pass of its own, and the backward pass gave "
                "other gradients: a hook changes them, or a region is recomputed with other random numbers. Remove the "
                "hook, leave preserve_rng_state=True, or turn checkpointing off."
            )
        return {parameter: total for parameter, (total, _) in partials.items()}


def _total(tensors: Iterable[Tensor]) -> Tensor:
    first, *others = tensors
    return torch.stack([first, *(t if t.device == first.device else t.to(first.device) for t in others)]).sum(0)


def _custom_weights(factor: Callable[[Tensor], Tensor], squared: Tensor) -> tuple[Tensor, Tensor]:
    """The weights, and the norms. A sample without a gradient gets no weight, whatever 1 / 0 would be."""
    is_zero = squared == 0
    norms = squared.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)  # so that its own gradient is finite
    weights, mixer = applied_by_rows(factor, norms.clone())
    if not isinstance(weights, Tensor) or weights.shape != norms.shape:
        got = f"shape {list(weights.shape)}" if isinstance(weights, Tensor) else repr(weights)
        raise ValueError(f"factor must return one weight for each of the {len(norms)} samples, but returned {got}.")
    if mixer:
        raise CoupledSamplesError(
            f"factor lets one sample's weight depend on the norms of others, through {mixer}, so max_norm would bound "
            "nothing. Compute each weight from its own norm and from constants."
        )
    return weights.to(norms).masked_fill(is_zero, 0), norms


def _checked_groups(groups: Any) -> list[list[Tensor]]:
    def listed(items: Any) -> list[Any]:
        if isinstance(items, Tensor | Mapping | str) or not isinstance(items, Iterable):
            raise wrong(items)
        return list(items)

    def wrong(item: Any) -> TypeError:
        return TypeError(
            f"groups must be a list of lists of parameters, but has a {type(item).__name__} in place of one of them. "
            "For a group of each tensor, write [[p] for p in model.parameters()]."
        )

    checked = [listed(group) for group in listed(groups)]
    seen: dict[Tensor, int] = {}
    for index, group in enumerate(checked):
        for parameter in group:
            if not isinstance(parameter, Tensor):
                raise wrong(parameter)
            if seen.setdefault(parameter, index) != index:
                raise ValueError(
                    f"Both groups {seen[parameter]} and {index} hold {name_of(parameter)}. Put it in one of them only, "
                    "also if it is a weight that two layers share."
                )
    if not seen:
        raise ValueError("groups holds no parameter. Pass None to clip all parameters by one norm.")
    return checked


def _checked_bounds(max_norm: Any, groups: Sequence[object] | None) -> float | list[float]:
    if hasattr(max_norm, "tolist"):  # a tensor or an array
        max_norm = max_norm.item() if groups is None and math.prod(max_norm.shape) == 1 else max_norm.tolist()
    if not isinstance(max_norm, list | tuple):
        return _checked_bound(max_norm)
    if groups is None or len(max_norm) != len(groups):
        raise ValueError(
            f"max_norm has {len(max_norm)} entries, but there are {len(groups or ())} groups. Pass one number, or one "
            "for each list in groups=."
        )
    return [_checked_bound(bound) for bound in max_norm]


def _checked_bound(bound: Any) -> float:
    message = f"max_norm must be a positive number, but got {shown(bound)}."
    if not hasattr(bound, "__float__"):
        raise TypeError(message)
    if not 0 < bound <= math.inf:
        raise ValueError(message)
    return float(bound)
