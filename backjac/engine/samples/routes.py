"""How the per-sample information of one step reaches one of its operands: by rule, or else by measuring."""

from __future__ import annotations

import enum
from collections.abc import Container, Mapping, Sequence

import torch

from backjac.engine.graph.steps import Value
from backjac.engine.ops import INPUT, Add, Axis, Chunks, Indexed, NoAxis, StepLike, bind, choose_operation
from backjac.engine.samples import moves
from backjac.engine.samples.probe import probe
from backjac.engine.samples.sample_index import SampleIndex


class Split(enum.IntEnum):
    """How one stack for all samples becomes one per sample, from the cheapest way to the dearest."""

    LAYER = enum.auto()  #: a derivative class gives a factored block
    BIAS = enum.auto()  #: a vector added to every row, which is a Linear layer's bias written out
    BROADCAST = enum.auto()  #: the node's result, before autograd's sum over the samples
    FACTOR = enum.auto()  #: outer products, for a factor of a matrix product
    ENTRIES = enum.auto()  #: the operand's entries have owners, so its stack is taken apart
    INDEXED = enum.auto()  #: rows are added up by their indices, sample by sample
    ONE_BY_ONE = enum.auto()  #: the last resort: the step runs once per sample


Route = SampleIndex | Split
Outputs = Mapping[int, SampleIndex]  #: the owners of a step's outputs


def route_by_rule(step: StepLike, slot: int, outputs: Outputs, is_parameter: bool, independent: bool) -> Route | None:
    """The route that follows from shapes and settings, with no value read; None if it has to be measured."""
    owners, shape, operand = next(iter(outputs.values())), step.layouts[0].shape, step.input_layouts[slot].shape
    binding = bind(step) if 0 in outputs else None
    if binding and binding.roles.get(slot, INPUT) != INPUT and outputs[0].of_rows(binding.rows, shape.numel()):
        return Split.LAYER
    is_bias = step.op is Add and is_parameter and len(shape) > 1 and operand == shape[-1:]
    if is_bias and owners.of_rows(shape[:-1].numel(), shape.numel()):
        return Split.BIAS
    if owners.samples == 1:
        return owners
    found = [operand_owners(step, slot, output, own, independent) for output, own in outputs.items()]
    if isinstance(found[0], SampleIndex):
        if all(isinstance(other, SampleIndex) and other.same_as(found[0]) for other in found):
            return found[0]
    elif found[0] is NoAxis.BROADCAST:
        return Split.BROADCAST
    elif found[0] is NoAxis.FACTOR and not step.layouts[0].dtype.is_complex:
        return Split.FACTOR
    return shared_split(step, slot, outputs) if is_parameter and not step.op.moves else None


def shared_split(step: StepLike, slot: int, outputs: Outputs) -> Split:
    """The split for an operand that serves several samples, where `route_by_rule` has found none."""
    is_indexed = issubclass(step.op, Indexed) or (step.op.moves and slot in moves.by_node(step, [slot], outputs))
    return Split.INDEXED if is_indexed else Split.ONE_BY_ONE


@torch.no_grad()
def measure(
    step: StepLike, slots: Sequence[int], outputs: Outputs, exact: bool = False
) -> dict[int, SampleIndex | None]:
    """The owners of these operands in this very forward pass; None for one with an entry that has several.

    Unless ``exact``, an entry that affects no output may be given to a sample all the same.
    """
    samples, found = next(iter(outputs.values())).samples, dict[int, moves.Moves | SampleIndex]()
    if issubclass(step.op, Indexed):
        found = {slot: rows for slot in slots if (rows := moves.by_indices(step, slot, outputs[0]))}
    elif step.op is Chunks and (in_order := moves.of_chunks_in_order(step, outputs)):
        found = {0: in_order}
    elif step.op.moves:
        found = moves.by_node(step, slots, outputs, exact)
    owners = {
        slot: each if isinstance(each, SampleIndex) else each.owners(step.input_layouts[slot], samples)
        for slot, each in found.items()
    }
    rest = [slot for slot in slots if slot not in owners]
    return owners | _probe(step, rest, outputs) if rest else owners


def _probe(step: StepLike, slots: Sequence[int], outputs: Outputs) -> dict[int, SampleIndex | None]:
    known = {output: (owners, step.layouts[output]) for output, owners in outputs.items()}
    operation = choose_operation(step)(step)  # one of its own, since what it caches now is not differentiable
    return probe(lambda stacks: operation.vjp(stacks, slots), known, step.describe)


def operand_owners(
    step: StepLike, slot: int, output: int, owners: SampleIndex, rows_mix: bool = True
) -> SampleIndex | NoAxis:
    """The owners of an operand, as far as they follow from those of one output.

    With ``rows_mix=False``, batch statistics count as constants.
    """
    op, shape, operand = step.op, step.layouts[output].shape, step.input_layouts[slot].shape
    if op.reshapes or op.identity or (op.elementwise and shape == operand):
        return owners
    # Entries that a selection passes over may belong to other samples, if the order is irregular.
    axis = None if op.selects and owners.ids is not None else owners.axis(shape)
    if axis is None and slot in op.broadcasts and op.elementwise and owners.holds_copies(shape, operand):
        return NoAxis.BROADCAST  # as a norm's scale is, over several rows of packed documents
    if axis is None or (rows_mix and axis != 1 and op.couples_rows(step)):
        return NoAxis.UNKNOWN
    broadcasts = slot in op.broadcasts
    if broadcasts:
        found: int | NoAxis = axis - len(shape) + len(operand)
    else:
        found = op.axis(Axis(step, slot, axis, len(shape), len(operand), output))
    if isinstance(found, NoAxis):
        return found
    if found >= 0 and operand[found] == shape[axis]:
        return owners.moved(shape, axis, operand, found)
    # `repeat` tiles whole copies, and each copy must lie within one sample.
    copy = operand[found] if found >= 0 else 1
    tiles = broadcasts and owners.moved(shape, axis, [shape[axis]], 0).inner % copy == 0
    return NoAxis.BROADCAST if tiles else NoAxis.UNKNOWN


def is_weight(value: Value, parameters: Container[int]) -> bool:
    """Whether ``value`` is a parameter reworked, with no layer or broadcast that could bring in the batch."""
    todo, seen = [value], {value}
    for step, output in todo:
        if step.position in parameters:
            return True
        op = step.op
        if op.looks_up or (len(step.inputs) > 1 and not op.elementwise):
            continue
        least = 0 if op.repeats and op.elementwise else step.layouts[output].shape.numel()
        sources = {source for _, source in step.operands if source.layout.shape.numel() >= least} - seen
        seen |= sources
        todo += sources
    return False
