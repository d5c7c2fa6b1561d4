"""Forward products written out, which spares a step the double-backward trick. See `Rule.jvp`.

Each function reads a step once, and returns the map from its operands' stacks to those of its outputs. The map may
leave a result unexpanded or in a wider dtype, and returns None for stacks that it has no formula for.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from backjac import _torch
from backjac._torch import option, saved
from backjac.engine.graph.operations import aligned
from backjac.engine.graph.rule import EVERY, Jvp, Stacks, StepLike


def _axis(step: StepLike, rank: int) -> int:
    """The stack's axis for the setting ``dim`` of a tensor of that rank."""
    return int(option(step.node, "dim") % rank + 1)


def _rank(step: StepLike) -> int:
    return len(step.operands[0][1].layout.shape)


def sliced(step: StepLike) -> Jvp:
    part = slice(*(option(step.node, name) for name in ("start", "end", "step")))
    index = (*[slice(None)] * _axis(step, _rank(step)), part)
    return lambda stacks: {0: stacks[0][index]}


def selected(step: StepLike) -> Jvp:
    axis, index = _axis(step, _rank(step)), option(step.node, "index")
    return lambda stacks: {0: stacks[0].select(axis, index)}


def split(step: StepLike) -> Jvp:
    axis = _axis(step, _rank(step))
    sizes = [layout.shape[axis - 1] for layout in step.layouts]
    return lambda stacks: dict(enumerate(stacks[0].split_with_sizes(sizes, axis)))


def unbound(step: StepLike) -> Jvp:
    axis = _axis(step, _rank(step))
    return lambda stacks: dict(enumerate(stacks[0].unbind(axis)))


def stacked(step: StepLike) -> Jvp:
    output, count = step.layouts[0], len(step.inputs)
    axis = _axis(step, len(output.shape))

    def jvp(stacks: Stacks) -> Stacks:
        zeros = torch.zeros_like(next(iter(stacks.values()))) if len(stacks) < count else None
        return {0: torch.stack([stacks.get(slot, zeros) for slot in range(count)], axis)}  # type: ignore[misc]

    return jvp


def concatenated(step: StepLike) -> Jvp:
    """The node does not tell the sizes of constant operands, so those are left to it."""
    rank, count = len(step.layouts[0].shape), len(step.inputs)
    axis = _axis(step, rank)

    def jvp(stacks: Stacks) -> Stacks | None:
        if len(stacks) < count:
            return None
        return {0: torch.cat([stacks[slot] for slot in range(count) if stacks[slot].dim() > rank], axis)}

    return jvp


def expanded(step: StepLike) -> Jvp:
    rank = len(step.layouts[0].shape)
    return lambda stacks: {0: aligned(stacks[0], rank)}


def summed(step: StepLike, reduce: Callable[..., Tensor] = torch.sum) -> Jvp | None:
    output, rank = step.layouts[0], _rank(step)
    if not rank:
        return None
    axes = [dim % rank + 1 for dim in option(step.node, "dim", None) or range(rank)]
    keepdim = len(output.shape) == rank
    return lambda stacks: {0: reduce(stacks[0], axes, keepdim, dtype=output.dtype)}


averaged = functools.partial(summed, reduce=torch.mean)


def picked(step: StepLike) -> Jvp | None:
    """By indices."""
    indexer = step.rule.indexer(step.node) if step.rule.indexer else None
    return None if indexer is None else lambda stacks: {0: _by_column(indexer.take, stacks[0])}


def _by_column(function: Callable[[Tensor], Tensor], stack: Tensor) -> Tensor:
    return function(stack[0])[None] if len(stack) == 1 else torch.stack([function(column) for column in stack])


def matrix_product(step: StepLike) -> Jvp:
    """``beta * c + alpha * a @ b``."""
    assert step.rule.factors
    a, b = (saved(step.node, name) for name in step.rule.factors)
    left, rank = len(step.inputs) - 2, len(step.layouts[0].shape)
    alpha, beta = option(step.node, "alpha", 1), option(step.node, "beta", 1)
    add_product = torch.addmm if rank == 2 else torch.baddbmm

    def jvp(stacks: Stacks) -> Stacks:
        da, db, total = stacks.get(left), stacks.get(left + 1), stacks.get(0) if left else None
        if total is not None:
            total = aligned(total if beta == 1 else beta * total, rank)
        for stack, is_left in (da, True), (db, False):
            if stack is None:
                continue
            if len(stack) == 1:  # one kernel multiplies and adds
                first, second = (stack[0], b) if is_left else (a, stack[0])
                if total is not None and total.dtype == first.dtype:
                    total = add_product(total[0], first, second, alpha=alpha)[None]
                    continue
                term = (first @ second)[None]
            else:
                term = stack @ b if is_left else a @ stack
            term = term if alpha == 1 else alpha * term
            total = term if total is None else total + term
        assert total is not None
        return {0: total}

    return jvp


def grouped_product(step: StepLike) -> Jvp:
    """Each factor of ``_grouped_mm`` in turn."""
    a, b, offsets = (saved(step.node, name) for name in ("self", "mat2", "offs"))

    def jvp(stacks: Stacks) -> Stacks:
        def product(slot: int, column: Tensor) -> Tensor:
            # The kernel wants the strides that it had in the forward pass.
            strides = option(step.node, ("self_sym_strides", "mat2_sym_strides")[slot])
            column = column.new_empty_strided(column.shape, strides).copy_(column)
            return F.grouped_mm(*((a, column) if slot else (column, b)), offs=offsets)

        terms = [_by_column(functools.partial(product, slot), stack) for slot, stack in stacks.items()]
        return {0: functools.reduce(torch.add, terms)}

    return jvp


def entrywise(step: StepLike) -> Jvp:
    """The Jacobian by each operand is diagonal, so the node's own Jᵀ is J."""
    output = step.layouts[0]
    rank, slots = len(output.shape), [slot for slot, _ in step.operands]
    # A mask goes through the node, since zero times NaN is NaN. So does half precision, in which a slope may overflow.
    keeps_slopes, vmap = EVERY not in step.rule.linear and output.dtype.itemsize >= 4, step.rule.vmap

    def by_node(stack: Tensor, slots: list[int]) -> list[Tensor | None]:
        grads = [stack.to(output.device, output.dtype).expand(len(stack), *output.shape)]
        return _torch.call_stacked(step.node, grads + [None] * (len(step.layouts) - 1), slots, vmap)

    @functools.cache
    def slopes() -> dict[int, Tensor | None]:
        return dict(zip(slots, by_node(torch.ones([1] * (rank + 1)), slots)))

    def jvp(stacks: Stacks) -> Stacks | None:
        total = None
        for slot, stack in stacks.items():
            is_kept = keeps_slopes and not torch.is_grad_enabled()
            term = slopes()[slot] if is_kept else by_node(aligned(stack, rank), [slot])[0]
            if term is None:
                continue
            if term.shape[1:] != output.shape:  # the node has summed over a broadcast operand
                return None
            term = term * aligned(stack, rank).to(term.device) if is_kept else term
            total = term if total is None else total + term
        return {} if total is None else {0: total}

    return jvp
