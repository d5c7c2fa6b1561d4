"""Owners across a step that only moves entries about: from its indices, or else from two calls of its node."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from backjac._torch import Layout, option
from backjac.engine.ops import Indexed, Op, Overwrite, StepLike, Write
from backjac.engine.samples.sample_index import NOBODY, SampleIndex, measured


class Moves(NamedTuple):
    """Row r of a step's `vjp_unsummed` belongs to sample ``ids[r]``, and goes to row ``places[r]`` of the operand.

    Attributes:
        ids: ``[R]``.
        places: ``[R]``, or None if row r is the operand's own.
        width: The number of entries in a row.
    """

    ids: Tensor
    places: Tensor | None
    width: int

    def owners(self, operand: Layout, samples: int) -> SampleIndex | None:
        """The owners of the operand; None if one of its rows serves several samples."""
        ids = self.ids
        if self.places is not None:
            ids = ids.new_full((operand.shape.numel() // self.width,), NOBODY)
            ids.scatter_reduce_(0, self.places, self.ids, "amax")
            if ((ids[self.places] != self.ids) & (self.ids != NOBODY)).any():
                return None
        return measured(ids, samples, self.width)


def by_indices(step: StepLike, slot: int, owners: SampleIndex) -> Moves | None:
    """The `Moves` to an operand of a step that reads or writes by indices; None without usable indices."""
    op, output, operand = step.op, step.layouts[0], step.input_layouts[slot]
    if not issubclass(op, Indexed) or not output.shape.numel() or (indexer := op.indexer(step.node)) is None:
        return None
    whole = output.shape if issubclass(op, Write) else operand.shape
    # Whole rows move together, as far as each has one owner and the operand is not broadcast along it.
    axes = min(indexer.trailing(whole), len(operand.shape))
    while owners.inner % (width := math.prod(_last(whole, axes))) or _last(operand.shape, axes) != _last(whole, axes):
        axes -= 1
    rows = SampleIndex(owners.samples, owners.inner // width, owners.ids)
    ids = rows.each(_leading(output.shape, axes), output.device)
    if not issubclass(op, Write):
        return Moves(ids.flatten(), indexer.take(_numbered(_leading(whole, axes), ids)).flatten(), width)
    if slot == 0:  # what is overwritten affects nobody
        if issubclass(op, Overwrite) and not option(step.node, "accumulate", False):
            ids = ids.flatten().index_fill(0, indexer.take(_numbered(ids.shape, ids)).flatten(), NOBODY)
        return Moves(ids.flatten(), None, width)
    return _broadcast(indexer.take(ids), _leading(operand.shape, axes), width)


def of_chunks_in_order(step: StepLike, outputs: Mapping[int, SampleIndex]) -> SampleIndex | None:
    """The owners of a tensor that was split along axis 0, if its chunks hold the samples in order; else None."""
    shape = step.input_layouts[0].shape
    samples = next(iter(outputs.values())).samples
    cpu = torch.device("cpu")
    if option(step.node, "dim") % len(shape) or len(outputs) < len(step.layouts) or shape[0] % samples:
        return None
    sizes = [layout.shape for layout in step.layouts]
    chunks = [outputs[i].of_rows(size[0], size.numel()) if size.numel() else None for i, size in enumerate(sizes)]
    ids = [rows.each(size[:1], cpu) for rows, size in zip(chunks, sizes) if rows]
    is_in_order = all(chunks) and torch.cat(ids).equal(SampleIndex(samples, shape[0] // samples).each(shape[:1], cpu))
    return SampleIndex(samples, shape.numel() // samples) if is_in_order else None


def by_node(
    step: StepLike, slots: Sequence[int], outputs: Mapping[int, SampleIndex], exact: bool = True
) -> dict[int, Moves | SampleIndex]:
    """By slot, the `Moves` or owners of each operand whose gradient is copies of entries of the outputs' gradients.

    The node gets each entry's sample number, and then its square. Only a copy or a zero turns a square into a square.
    Unless ``exact``, an operand whose entries stay in place or are overwritten simply gets the output's owners.
    """
    samples, layouts = next(iter(outputs.values())).samples, step.layouts
    dtypes = {layout.dtype for layout in (*(layouts[i] for i in outputs), *step.input_layouts.values())}
    if any(dtype.is_complex or samples > (255 if dtype.itemsize < 4 else 2**24) for dtype in dtypes):
        return {}
    numbers = {output: _numbers(owners, layouts[output]) for output, owners in outputs.items()}
    operation, found = Op(step), dict[int, Moves | SampleIndex]()
    first, second = (
        operation.vjp_unsummed({i: (n**power).expand(1, *layouts[i].shape) for i, n in numbers.items()}, slots)
        for power in (1, 2)
    )
    for slot, (moved,) in first.items():
        (squares,), operand = second[slot], step.input_layouts[slot].shape
        if not torch.equal(moved * moved, squares):
            continue
        if slot and not step.op.linear and not moved.all():
            continue  # in an operation that is not known, terms may have cancelled
        if not exact and [*outputs] == [0] and operand.numel() == moved.numel() == layouts[0].shape.numel():
            in_place = moved.reshape(layouts[0].shape)
            if not (in_place * (in_place - numbers[0])).count_nonzero():
                found[slot] = outputs[0]
                continue
        found[slot] = _broadcast(moved.long() - 1, operand, 1)
    return found


def _numbers(owners: SampleIndex, layout: Layout) -> Tensor:
    """One more than each entry's owner, with size 1 on the axes where that does not vary."""
    shape, axis = layout.shape, owners.axis(layout.shape)
    if axis is not None:
        line = [size if other == axis else 1 for other, size in enumerate(shape)]
        owners, shape = owners.moved(shape, axis, line, axis), torch.Size(line)
    return (owners.each(shape, layout.device) + 1).to(layout.dtype)


def _broadcast(ids: Tensor, operand: Sequence[int], width: int) -> Moves:
    """The `Moves` of rows with the owners ``ids`` to an operand that was broadcast to the shape of ``ids``."""
    if ids.numel() == math.prod(operand):
        return Moves(ids.flatten(), None, width)
    operand = operand[max(0, len(operand) - ids.dim()) :]  # leading axes of size 1 are dropped in a write
    return Moves(ids.flatten(), _numbered(operand, ids).expand(ids.shape).flatten(), width)


def _numbered(shape: Sequence[int], like: Tensor) -> Tensor:
    return torch.arange(math.prod(shape), device=like.device).view(tuple(shape))


def _last(shape: torch.Size, axes: int) -> torch.Size:
    return shape[len(shape) - axes :]


def _leading(shape: torch.Size, axes: int) -> torch.Size:
    return shape[: len(shape) - axes]
