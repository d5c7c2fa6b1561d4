"""Where the sample axis of a step's output lies in its operands, for the operations that are known by name."""

from __future__ import annotations

import enum

from backjac.engine._torch import option
from backjac.engine.graph import kinds
from backjac.engine.graph.bindings import uses_batch_statistics
from backjac.engine.graph.steps import Step
from backjac.engine.samples.sample_index import SampleIndex


class NoAxis(enum.Enum):
    """Why an operand has no sample axis."""

    BROADCAST = "it is repeated along that axis"
    FACTOR = "it multiplies every sample"
    UNKNOWN = "there is no rule"


def operand_owners(
    step: Step, slot: int, output: int, owners: SampleIndex, rows_mix: bool = True
) -> SampleIndex | NoAxis:
    """The owners of an operand, as far as they follow from those of one output.

    With ``rows_mix=False``, batch statistics count as constants.
    """
    value = step.inputs[slot]
    assert value is not None
    shape, operand_shape = step.layouts[output].shape, value.layout.shape
    if step.kind in kinds.RESHAPES or step.kind in kinds.IDENTITIES:
        return owners
    if step.kind in kinds.ELEMENTWISE and shape == operand_shape:
        return owners
    # Entries that a selection passes over may belong to other samples, if the order is irregular.
    skips = step.kind in kinds.SELECTIONS or step.kind == "Select"
    axis = None if skips and owners.ids is not None else owners.axis(shape)
    if axis is None:
        return NoAxis.UNKNOWN
    if uses_batch_statistics(step) and rows_mix and axis != 1:
        return NoAxis.UNKNOWN
    found = _operand_axis(step, slot, axis, len(shape), len(operand_shape))
    if isinstance(found, NoAxis):
        return found
    if found >= 0 and operand_shape[found] == shape[axis]:
        return owners.moved(shape, axis, operand_shape, found)
    # `repeat` tiles whole copies, and each copy must lie within one sample.
    copy = operand_shape[found] if found >= 0 else 1
    tiles = _broadcasts(step, slot) and owners.moved(shape, axis, [shape[axis]], 0).inner % copy == 0
    return NoAxis.BROADCAST if tiles else NoAxis.UNKNOWN


def _broadcasts(step: Step, slot: int) -> bool:
    return step.kind in kinds.ELEMENTWISE or step.kind == "Repeat" or (step.kind in ("Addmm", "Baddbmm") and slot == 0)


def _operand_axis(step: Step, slot: int, axis: int, rank: int, operand_rank: int) -> int | NoAxis:
    """The operand's axis whose index i affects only index i on the output's ``axis``. The caller compares sizes."""
    kind, node = step.kind, step.node
    if _broadcasts(step, slot):
        return axis - rank + operand_rank
    if kind in kinds.PERMUTATIONS:
        if kind == "Permute":
            return int(option(node, "dims")[axis] % rank)
        first, second = option(node, "dim0", 0) % rank, option(node, "dim1", -1) % rank
        return int({first: second, second: first}.get(axis, axis))
    if kind in kinds.MATMULS:
        left = slot == len(step.inputs) - 2
        return NoAxis.FACTOR if axis == (rank - 1 if left else rank - 2) else axis
    if kind in kinds.REDUCTIONS and rank < operand_rank:
        dims = _dims(step, operand_rank)
        return [kept for kept in range(operand_rank) if kept not in dims][axis]
    if kind == "Stack":
        dim = option(node, "dim") % rank
        return NoAxis.UNKNOWN if axis == dim else axis - (axis > dim)
    if kind in kinds.BATCH_NORMS and slot > 0:
        return 0 if axis == 1 else NoAxis.UNKNOWN  # InstanceNorm folds its samples into the channels
    return axis if _keeps(step, slot, axis, rank, operand_rank) else NoAxis.UNKNOWN


def _keeps(step: Step, slot: int, axis: int, rank: int, operand_rank: int) -> bool:
    kind, node = step.kind, step.node
    if kind == "Slice":
        return True  # if the sizes agree, it took the whole axis
    if kind in kinds.ALONG_AN_AXIS or kind in kinds.REDUCTIONS:
        return axis < operand_rank and axis not in _dims(step, operand_rank)
    if kind in kinds.ROW_WISE:
        return axis == 0 and slot == (kind == kinds.REGISTERED_CALL)
    if kind in kinds.TRAILING_NORMS:
        return slot == 0 and axis < rank - len(option(node, "normalized_shape"))
    if kind in kinds.ATTENTION:
        return slot < 3 and axis == 0
    if kind == "ConstantPadNd":
        return not any(option(node, "pad")[2 * (rank - 1 - axis) :][:2])
    return kind in kinds.BATCH_NORMS


def _dims(step: Step, rank: int) -> set[int]:
    """The axes that the step acts along. None named means all."""
    dims = next((d for name in ("dim", "dims", "dimension") if (d := option(step.node, name, None)) is not None), ())
    return {dim % rank for dim in ((dims,) if isinstance(dims, int) else dims)} or set(range(rank))
