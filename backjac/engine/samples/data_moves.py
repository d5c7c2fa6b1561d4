"""Owners forward through operations that move data about: the operation is applied to the entries' sample numbers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from backjac._torch import Layout, option, saved
from backjac.engine.ops.indexing import Indexed, Indexer, Write, advanced, by_entry, untouched_axes
from backjac.engine.samples.flows import DataStep, Operand
from backjac.engine.samples.sample_index import NOBODY, SampleIndex, compressed


def rearranged(step: DataStep, owners: Mapping[int, SampleIndex]) -> list[SampleIndex]:
    """The owners of each output of a call that selects, joins, flips or repeats operands with these ``owners``."""
    assert step.call
    (operator, arguments), samples = step.call, next(iter(owners.values())).samples
    # Behind the axes that take part, one entry stands for all.
    dims = next((dim for name in ("dim", "dims") if (dim := option(step.node, name, None)) is not None), None)
    rank = max(len(layout.shape) for layout in (*step.layouts, *step.input_layouts.values()))
    kept = max((dim % rank + 1 for dim in ((dims,) if isinstance(dims, int) else dims or ())), default=rank)
    kept = max(kept, *(_varying_axes(each, step.inputs[slot].layout.shape) for slot, each in owners.items()))

    def numbered(argument: Any) -> Any:
        if isinstance(argument, list):
            return list(map(numbered, argument))
        if not isinstance(argument, Operand):
            return argument
        shape, _, device = argument.layout
        short = (*shape[:kept], *(min(size, 1) for size in shape[kept:]))
        if (own := owners.get(step.inputs.index(argument))) is None:
            return torch.zeros(short, dtype=torch.long, device=device)
        return _leading_ids(own, shape, kept, device).reshape(short) + 1

    results = operator(**{name: 0 if name == "value" else numbered(each) for name, each in arguments.items()})
    results = [results] if isinstance(results, Tensor) else results
    return [_spread(ids - 1, layout, samples) for ids, layout in zip(results, step.layouts)]


def indexed(step: DataStep, indexer: Indexer, slot: int, owners: SampleIndex) -> SampleIndex | None:
    """The owners of the output of a step that reads or writes its operand by indices. None if two samples collide."""
    output, operand = step.layouts[0], step.inputs[slot].layout.shape
    whole = output.shape if issubclass(step.op, Write) else operand
    trailing = min(indexer.trailing(whole), len(operand) - _varying_axes(owners, operand))
    ids = _leading_ids(owners, operand, len(operand) - trailing, output.device)
    if not issubclass(step.op, Write):
        return _spread(indexer.take(ids), output, owners.samples)
    rows = whole[: len(whole) - trailing]
    places = indexer.take(torch.arange(rows.numel(), device=ids.device).view(rows))
    places, ids = places.flatten(), ids[tuple(map(slice, places.shape[-ids.dim() :]))].expand(places.shape).flatten()
    written = ids.new_full((rows.numel(),), NOBODY).scatter_reduce_(0, places, ids, "amax")
    return None if (written[places] != ids).any() else _spread(written.view(rows), output, owners.samples)


def of_indices(step: DataStep, index: Layout, owners: SampleIndex) -> SampleIndex | None:
    """The owners of the output of a lookup in a shared tensor, from those of its indices. None without a rule."""
    output, axis = step.layouts[0].shape, owners.axis(index.shape)
    if issubclass(step.op, Write):  # as for a one-hot code
        is_kept = step.op.indexer is by_entry and axis != option(step.node, "dim") % len(output)
        trailing = 0 if is_kept else None
    elif not issubclass(step.op, Indexed):
        trailing = 1
    elif step.op.indexer is advanced:  # the axes of indices that are not adjacent move to the front
        rank = max(each.dim() for each in saved(step.node, "indices") if each is not None)
        trailing = len(output) - untouched_axes(step.node) - rank
    else:
        indexer = step.op.indexer(step.node) if step.op.indexer is not by_entry else None
        trailing = indexer.trailing(step.inputs[0].layout.shape) if indexer else 0
    if trailing is None or axis is None or index.dtype in (torch.bool, torch.uint8):
        return None
    place = len(output) - trailing - len(index.shape) + axis
    fits = place >= 0 and output[place] == index.shape[axis]
    return owners.moved(index.shape, axis, output, place) if fits else None


def of_bags(step: DataStep, owners: SampleIndex) -> SampleIndex:
    """The owners of the output of an EmbeddingBag. Where each index is a row of the input, the bags are the samples."""
    shape = step.layouts[0].shape
    if owners.ids is None and owners.inner > 1 and not shape[0] % owners.samples:  # each row of the input fills bags
        return SampleIndex(owners.samples, shape.numel() // owners.samples)
    return SampleIndex.along(shape, 0)


def written_into(step: DataStep, owners: SampleIndex) -> SampleIndex:
    """The owners of a contiguous tensor, as far as they follow from a write into a view of it with these ``owners``."""
    assert step.view
    (shape, strides, offset), base = step.view, step.layouts[0]
    # The last axes stand for one entry as far as the view has them whole, and with one owner.
    axes, varying = len(shape), _varying_axes(owners, shape)
    while axes > varying and base.shape[len(base.shape) - len(shape) + axes - 1 :] == shape[axes - 1 :]:
        if strides[axes - 1] != shape[axes:].numel():
            break
        axes -= 1
    width = shape[axes:].numel()
    ids = torch.full(base.shape[: len(base.shape) - len(shape) + axes], NOBODY, device=base.device)
    part = ids.as_strided(shape[:axes], [stride // width for stride in strides[:axes]], offset // width)
    part.copy_(_leading_ids(owners, shape, axes, base.device))
    return _spread(ids, base, owners.samples)


def filled(owners: SampleIndex, layout: Layout) -> SampleIndex:
    """``owners`` as a regular order, if one fits all entries that have an owner. Padding then joins that order."""
    if owners.ids is None or owners.period == 1 or not layout.shape.numel():
        return owners
    ids = _leading_ids(owners, layout.shape, _varying_axes(owners, layout.shape), owners.ids.device)
    return _spread(ids, layout, owners.samples, fills=True)


def _varying_axes(owners: SampleIndex, shape: torch.Size) -> int:
    """The number of leading axes along which the owner may vary."""
    return next(axes for axes in range(len(shape) + 1) if not owners.inner % max(1, shape[axes:].numel()))


def _leading_ids(owners: SampleIndex, shape: torch.Size, axes: int, device: torch.device) -> Tensor:
    """``shape[:axes]``: the owner of each index on the leading axes."""
    return SampleIndex(owners.samples, owners.inner // shape[axes:].numel(), owners.ids).each(shape[:axes], device)


def _spread(ids: Tensor, layout: Layout, samples: int, fills: bool = False) -> SampleIndex:
    """The owners of a whole tensor, from ``ids``, the owner of each index on its leading axes."""
    if not (ids.numel() and layout.shape.numel()):
        return SampleIndex(samples, 1)
    owners = compressed(ids, samples, fills)
    if (ids == ids.flatten()[0]).all():
        owners = SampleIndex(samples, ids.numel(), ids.flatten()[:1])
    elif owners.ids is not None and (ids == NOBODY).any():  # `compressed` would give the gaps in a row to its owner
        owners = SampleIndex(samples, 1, ids.flatten())
    return SampleIndex(samples, owners.inner * (layout.shape.numel() // ids.numel()), owners.ids)
