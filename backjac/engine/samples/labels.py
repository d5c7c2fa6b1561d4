"""Labels: which row of the model's input each entry of a value was computed from.

They go forward by the rules that the planner reads backward. A value without a label holds no data.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from backjac._torch import Layout
from backjac.engine.ops import StepLike, Write
from backjac.engine.samples.routes import operand_owners
from backjac.engine.samples.sample_index import SampleIndex, agreed


class Mixing(enum.IntEnum):
    """How certain it is that rows which met outside the graph were meant to be independent."""

    OF_CONSTANTS = enum.auto()  #: they were detached or counted, or may belong to an argument that all samples share
    OF_SELECTION = enum.auto()  #: the largest were chosen, and the others left out
    OF_ROWS = enum.auto()  #: real values from different rows of one argument were combined
    OF_STATISTICS = enum.auto()  #: by BatchNorm, which also mixes any groups of rows


class Mixer(NamedTuple):
    """An operation that let rows meet where no gradient shows it."""

    mixing: Mixing
    where: str


class Label(NamedTuple):
    """What is known of a value that was computed from the batch.

    Attributes:
        samples: The number of rows of the input.
        sources: One bit for each argument that it came from.
        owners: None if no rule has followed the rows here.
        is_proven: False if an entry may depend on other rows than its owner's.
        is_broadcast: Whether the step that made it has repeated its operand.
    """

    samples: int
    sources: int
    owners: SampleIndex | None
    is_proven: bool = True
    is_broadcast: bool = False
    mixer: Mixer | None = None

    def mixed_by(self, mixer: Mixer | None) -> Label:
        return self._replace(mixer=max(filter(None, (self.mixer, mixer)), key=lambda each: each.mixing, default=None))


def through(step: StepLike, slot: int, output: int, label: Label) -> Label | None:
    """The label of one output, as far as it follows from that of the operand in ``slot``; None if nothing arrives."""
    op, operand, shape = step.op, step.input_layouts[slot].shape, step.layouts[output].shape
    if op.identity and slot != output:
        return None
    if label.samples <= 1:
        return label._replace(is_broadcast=slot in op.broadcasts and operand.numel() < shape.numel())
    if not (operand.numel() and shape.numel()):
        return None
    if op.reshapes or op.identity or (op.elementwise and operand == shape):
        return label._replace(is_broadcast=False) if label.is_broadcast else label
    owners = label.owners and _moved(step, slot, output, label.owners)
    is_proven = label.is_proven and owners is not None and not mixes_by_statistics(step, slot, owners)
    return label._replace(owners=owners, is_proven=is_proven, is_broadcast=slot in op.broadcasts)


def mixes_by_statistics(step: StepLike, slot: int, owners: SampleIndex) -> bool:
    """Whether a BatchNorm step mixes these owners. InstanceNorm runs as one, but has its samples on the channels."""
    return not slot and step.op.couples_rows(step) and owners.axis(step.layouts[0].shape) != 1


def _moved(step: StepLike, slot: int, output: int, owners: SampleIndex) -> SampleIndex | None:
    """An output's owners from an operand's. Each output axis is tried, until the rule maps one to the sample axis."""
    operand, shape = step.input_layouts[slot].shape, step.layouts[output].shape
    if owners.period == 1:  # all of it belongs to one sample, and so does the output unless it has room for others
        is_part = (step.op.moves or issubclass(step.op, Write)) and shape.numel() > operand.numel()
        return None if is_part else SampleIndex(owners.samples, shape.numel(), owners.ids)
    if (axis := owners.axis(operand)) is None:
        return None
    for candidate, size in enumerate(shape):
        if size == operand[axis]:
            found = operand_owners(step, slot, output, SampleIndex.along(shape, candidate), rows_mix=False)
            if isinstance(found, SampleIndex) and found.inner == math.prod(operand[axis + 1 :]):
                return owners.moved(operand, axis, shape, candidate)
    return None


class Meeting(NamedTuple):
    """The label of a value with several operands.

    Attributes:
        shared: The sources that turned out to hold no batch, since their rows were repeated for each sample.
        is_coupling: Whether two operands give an entry to different samples.
    """

    label: Label
    shared: int = 0
    is_coupling: bool = False


def meet(labels: Sequence[Label], layout: Layout) -> Meeting:
    """Combine the labels that the operands of a step give to one output, whose layout this is."""
    label, shared, is_coupling = labels[0], 0, False
    for other in labels[1:]:
        if other is label:
            continue
        kept, repeated = (other, label) if label.is_broadcast and not other.is_broadcast else (label, other)
        owners = _common(kept, repeated, layout)
        disagree = kept.samples != repeated.samples or (owners is None and kept.owners and repeated.owners)
        if disagree and repeated.is_broadcast and not kept.is_broadcast and not kept.sources & repeated.sources:
            label, shared = kept, shared | repeated.sources  # as positions are, or a causal mask
            continue
        if disagree and kept.samples == repeated.samples:
            owners, is_coupling = _likelier(kept.owners, repeated.owners, layout), True
        is_proven = kept.is_proven and repeated.is_proven and not disagree
        is_broadcast = kept.is_broadcast and repeated.is_broadcast
        samples, sources = max(kept.samples, repeated.samples), kept.sources | repeated.sources
        label = Label(samples, sources, owners, is_proven, is_broadcast, kept.mixer).mixed_by(repeated.mixer)
    return Meeting(label, shared, is_coupling)


def _common(first: Label, second: Label, layout: Layout) -> SampleIndex | None:
    if first.samples != second.samples:
        return None
    if first.owners is None or second.owners is None or first.samples <= 1 or first.owners.same_as(second.owners):
        return first.owners or second.owners
    # As one line of rows, so that a buffer which is filled piece by piece keeps its gaps.
    width = math.gcd(first.owners.inner, second.owners.inner)
    rows = layout._replace(shape=torch.Size((layout.shape.numel() // width, width)))
    return agreed([first.owners, second.owners], rows, guess=False)


def _likelier(first: SampleIndex | None, second: SampleIndex | None, layout: Layout) -> SampleIndex | None:
    """The regular order with the longer runs, if any. Quantities that allow coupled samples go by it."""
    regular = [owners for owners in (first, second) if owners and owners.ids is None]
    return max(regular, key=lambda owners: owners.inner, default=None)
