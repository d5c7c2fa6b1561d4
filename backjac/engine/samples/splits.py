"""Turning a stack that holds all samples into a block, which holds each sample apart. See `Split`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import einops
import torch
from torch import Tensor

from backjac._memory import require_room
from backjac._torch import Layout, option, saved
from backjac.blocks import BiasBlock, Block, DenseBlock
from backjac.blocks.algebra import accumulator, widened
from backjac.engine.ops import Indexed, Layer, MatrixProduct, Op, Read, Stacks
from backjac.engine.samples import moves
from backjac.engine.samples.probe import non_finite
from backjac.engine.samples.routes import Split
from backjac.engine.samples.sample_index import SampleIndex


def split(
    how: Split,
    operation: Op,
    stacks: Stacks,
    owners: Mapping[int, SampleIndex],
    slots: Sequence[int],
    transposed: bool = True,
) -> Mapping[int, Block]:
    """Blocks for these operands of a step, from the stacks and the owners of its outputs. See `Layer.blocks`."""
    if isinstance(operation, Layer) and how is Split.LAYER:
        by_row, own, shape = operation.blocks(stacks, slots, transposed), owners[0], operation.binding.shape
        if own.ids is None and own.samples == operation.binding.rows and own.inner * own.samples == shape.numel():
            return by_row
        rows = row_owners(own, operation.binding.rows, shape.numel())
        return {slot: rows.gather(block) for slot, block in by_row.items()}
    if how is Split.ONE_BY_ONE:
        return _one_by_one(operation, stacks, owners, slots)
    if how is Split.INDEXED:
        return {slot: _indexed(operation, stacks, owners, slot) for slot in slots}
    if how is Split.FACTOR:
        return {slot: _factor(operation, stacks[0], owners[0], slot) for slot in slots}
    repeats = operation.step.op.repeats
    terms = dict.fromkeys(slots, stacks[0]) if repeats else operation.vjp_unsummed(stacks, slots)
    blocks: dict[int, Block] = {}
    for slot, stack in terms.items():
        if stack.shape != stacks[0].shape:
            blocks |= _one_by_one(operation, stacks, owners, [slot])
        elif how is Split.BIAS:
            rowwise = stack.reshape(len(stack), -1, 1, stack.shape[-1])
            blocks[slot] = row_owners(owners[0], rowwise.shape[1], stack.shape[1:].numel()).gather(BiasBlock(rowwise))
        else:
            blocks[slot] = _broadcast(stack, owners[0], operation.inputs[slot].shape)
    return blocks


def by_entries(stack: Tensor, owners: SampleIndex) -> Block:
    """The block ``[V, N, *shape]`` in which each sample has the entries of ``stack`` that it owns, and else zeros."""
    if owners.samples == 1:
        return DenseBlock(stack[:, None].clone())
    _require_room(len(stack), owners.samples, Layout(stack.shape[1:], stack.dtype, stack.device))
    owner = owners.each(stack.shape[1:], stack.device)
    samples = torch.arange(owners.samples, device=stack.device).view(-1, *[1] * owner.dim())
    return DenseBlock(torch.where(owner == samples, stack[:, None], 0))


def row_owners(owners: SampleIndex, rows: int, entries: int) -> SampleIndex:
    found = owners.of_rows(rows, entries)
    assert found is not None  # the plan chose this split because they exist
    return found


def _sample_axis(owners: SampleIndex, shape: torch.Size) -> tuple[int, SampleIndex]:
    """The sample axis of a tensor of this shape, and the owners of the indices on that axis."""
    axis = owners.axis(shape)
    assert axis is not None
    return axis, owners.moved(shape, axis, [shape[axis]], 0)


def _broadcast(stack: Tensor, owners: SampleIndex, shape: torch.Size) -> Block:
    """Sum, sample by sample, over the copies of an operand of this shape that tile the stack's tensor."""
    full, wide = stack.shape[1:], accumulator(stack).dtype
    is_batch_first = owners.ids is None and owners.inner * owners.samples == full.numel()
    if (is_batch_first or owners.axis(full) is None) and owners.holds_copies(full, shape):
        runs = stack.reshape(len(stack), full.numel() // owners.inner, -1, *shape).sum(2, dtype=wide)
        return row_owners(owners, runs.shape[1], full.numel()).gather(DenseBlock(runs))
    axis, rows = _sample_axis(owners, full)
    tile = (*[1] * (len(full) - len(shape)), *shape)
    copies = stack.reshape(len(stack), *(n for size, part in zip(full, tile) for n in (size // part, part)))
    others = [1 + 2 * other for other in range(len(full)) if other != axis]
    sums = copies.sum(others, keepdim=True, dtype=wide) if others else copies.to(wide, copy=True)
    values = sums.movedim(1 + 2 * axis, 1).reshape(len(stack), -1, *shape)
    return row_owners(rows, values.shape[1], full[axis]).gather(DenseBlock(values))


def _factor(operation: Op, stack: Tensor, owners: SampleIndex, slot: int) -> Block:
    """The block of a factor of ``A @ B``: of B if the samples own the rows of A, of A if they own the columns of B."""
    step, layout = operation.step, operation.inputs[slot]
    left = slot == len(step.inputs) - 2
    assert issubclass(step.op, MatrixProduct)
    other = saved(step.node, step.op.factors[left])
    _, rows = _sample_axis(owners, stack.shape[1:])
    _require_room(len(stack), owners.samples, layout)

    def by_sample(tensor: Tensor) -> Tensor:
        """``[V, *batch, rows, D] -> [V, N, *batch, own rows, D]``, padded with zeros."""
        wide = widened(tensor)
        padded = torch.cat([wide, torch.zeros_like(wide[..., :1, :])], -2)
        picked = padded[..., rows.table(wide.shape[-2], wide.device), :]
        return einops.rearrange(picked, "v ... sample row d -> v sample ... row d")

    gradients, inputs = (by_sample(t.mT if left else t) for t in (stack, other[None]))
    values = gradients.mT @ inputs if left else inputs.mT @ gradients
    return DenseBlock(values * option(step.node, "alpha", 1))


def _indexed(operation: Op, stacks: Stacks, owners: Mapping[int, SampleIndex], slot: int) -> Block:
    step, layout, samples = operation.step, operation.inputs[slot], next(iter(owners.values())).samples
    with torch.no_grad():
        is_indexed = issubclass(step.op, Indexed)
        rows = moves.by_indices(step, slot, owners[0]) if is_indexed else moves.by_node(step, [slot], owners)[slot]
    if not isinstance(rows, moves.Moves):
        return _one_by_one(operation, stacks, owners, [slot])[slot]
    terms = stacks[0] if issubclass(step.op, Read) else operation.vjp_unsummed(stacks, [slot])[slot]
    terms = widened(terms.reshape(len(terms), -1, rows.width))
    _require_room(len(terms), samples, layout)
    height = layout.shape.numel() // rows.width
    places = torch.arange(height, device=terms.device) if rows.places is None else rows.places
    sums = terms.new_zeros(len(terms), (samples + 1) * height, rows.width)  # the first for rows without an owner
    sums.index_add_(1, (rows.ids + 1) * height + places, terms)
    return DenseBlock(sums[:, height:].unflatten(1, (samples, height)).reshape(len(terms), samples, *layout.shape))


def _one_by_one(
    operation: Op, stacks: Stacks, owners: Mapping[int, SampleIndex], slots: Sequence[int]
) -> dict[int, Block]:
    columns, samples = len(next(iter(stacks.values()))), next(iter(owners.values())).samples
    for slot in slots:
        _require_room(columns, samples, operation.inputs[slot])
    owner = {output: owners[output].each(stack.shape[1:], stack.device) for output, stack in stacks.items()}
    pulled = [
        operation.vjp({output: torch.where(owner[output] == n, stack, 0) for output, stack in stacks.items()}, slots)
        for n in range(samples)
    ]
    values = {slot: torch.stack([results[slot] for results in pulled], 1) for slot in pulled[0]}
    if not all(value.is_meta or value.isfinite().all() for value in values.values()):
        raise non_finite(f"{operation.step.describe()}, which is differentiated one sample at a time")
    return {slot: DenseBlock(value) for slot, value in values.items()}


def _require_room(columns: int, samples: int, layout: Layout) -> None:
    size = columns * samples * layout.shape.numel() * layout.dtype.itemsize
    what = f"One gradient per sample for a tensor of shape {tuple(layout.shape)} that no layer rule covers"
    require_room(size, layout.device, what, "Use a smaller batch, or see backjac.explain for the missing rule.")
