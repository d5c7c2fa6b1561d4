"""Axis rules: which axis of an operand lies along an axis of the output. See `Rule.axis`."""

from __future__ import annotations

from backjac._torch import option
from backjac.engine.graph.indexers import untouched_axes
from backjac.engine.graph.rule import Axis, NoAxis

OperandAxis = int | NoAxis


def _kept(at: Axis, is_kept: bool) -> OperandAxis:
    return at.number if is_kept else NoAxis.UNKNOWN


def _dims(at: Axis) -> set[int]:
    """The axes that the step acts along. None named means all."""
    node = at.step.node
    dims = next((d for name in ("dim", "dims", "dimension") if (d := option(node, name, None)) is not None), ())
    return {dim % at.operand_rank for dim in ((dims,) if isinstance(dims, int) else dims)} or {*range(at.operand_rank)}


def sliced(at: Axis) -> OperandAxis:
    """If the sizes agree, a slice took the whole axis."""
    return at.number


def permuted(at: Axis) -> OperandAxis:
    return int(option(at.step.node, "dims")[at.number] % at.rank)


def transposed(at: Axis) -> OperandAxis:
    first, second = option(at.step.node, "dim0", 0) % at.rank, option(at.step.node, "dim1", -1) % at.rank
    return int({first: second, second: first}.get(at.number, at.number))


def along_dim(at: Axis) -> OperandAxis:
    """The step acts along ``dim``, and keeps the other axes where they are."""
    return _kept(at, at.number < at.operand_rank and at.number not in _dims(at))


def reduced(at: Axis) -> OperandAxis:
    """The step removes ``dim``, unless ``keepdim`` is set."""
    if at.rank >= at.operand_rank:
        return along_dim(at)
    dims = _dims(at)
    return [kept for kept in range(at.operand_rank) if kept not in dims][at.number]


def stacked(at: Axis) -> OperandAxis:
    dim = option(at.step.node, "dim") % at.rank
    return NoAxis.UNKNOWN if at.number == dim else at.number - (at.number > dim)


def padded(at: Axis) -> OperandAxis:
    widths = option(at.step.node, "padding", None) or option(at.step.node, "pad")
    return _kept(at, not any(widths[2 * (at.rank - 1 - at.number) :][:2]))


def indexed(at: Axis) -> OperandAxis:
    """``x[:, indices]`` keeps the axes before its indices."""
    return _kept(at, at.number < untouched_axes(at.step.node))


def matrices(at: Axis) -> OperandAxis:
    """The step acts on each of a batch of matrices."""
    return _kept(at, at.number < at.operand_rank - 2)


def added_along_dim(at: Axis) -> OperandAxis:
    """The second operand is added into the first, whose entries stay where they are."""
    return along_dim(at) if at.slot else at.number


def backward_rows(at: Axis) -> OperandAxis:
    """The backward pass of a layer with independent rows, if only its gradient by the input is used."""
    return _kept(at, at.number == 0 and at.slot < 2 and at.step.used <= {0})


def matrix_product(at: Axis) -> OperandAxis:
    left = at.slot == len(at.step.inputs) - 2
    return NoAxis.FACTOR if at.number == (at.rank - 1 if left else at.rank - 2) else at.number


def distances(at: Axis) -> OperandAxis:
    """Between each row of the first operand and each of the second."""
    if at.number < at.rank - 2:
        return _kept(at, at.operand_rank == at.rank)
    return at.operand_rank - 2 if at.number == at.rank - 2 + at.slot else NoAxis.UNKNOWN


def rows(at: Axis) -> OperandAxis:
    """The rows on axis 0 of the first operand are independent."""
    return _kept(at, at.number == 0 and at.slot == 0)


def all_rows(at: Axis) -> OperandAxis:
    """Row n of the output is computed from row n of each operand."""
    return _kept(at, at.number == 0)


def recurrent(at: Axis) -> OperandAxis:
    """A fused recurrent layer on a padded batch. Its states have their samples before the last axis."""
    steps = (
        0 if at.step.rule.settings and option(at.step.node, "batch_first") else 1
    )  # only cuDNN keeps the batch first
    is_padded = len(at.step.layouts[0].shape) == 3
    if not is_padded or at.number != (at.rank - 2 if at.output else steps):
        return NoAxis.UNKNOWN
    is_state = at.operand_rank == len(at.step.layouts[1].shape) and (at.operand_rank == 3 or at.slot > 4)
    return steps if not at.slot else at.operand_rank - 2 if is_state else NoAxis.UNKNOWN


def grouped_rows(at: Axis) -> OperandAxis:
    """Of a grouped product, the form whose rows each meet one of several matrices."""
    return _kept(at, at.number == 0 and at.slot == 0 and at.rank == at.operand_rank == 2)


def registered_rows(at: Axis) -> OperandAxis:
    """The same for a registered layer, whose input is its second operand."""
    return _kept(at, at.number == 0 and at.slot == 1)


def trailing_norm(at: Axis) -> OperandAxis:
    return _kept(at, at.slot == 0 and at.number < at.rank - len(option(at.step.node, "normalized_shape")))


def trailing_norm_backward(at: Axis) -> OperandAxis:
    return trailing_norm(at._replace(slot=0)) if at.slot < 4 and at.step.used <= {0} else NoAxis.UNKNOWN


def batch_norm_backward(at: Axis) -> OperandAxis:
    return _kept(at, at.slot < 2 and at.step.used <= {0} and (at.number == 1 or not option(at.step.node, "train")))


def batch_norm(at: Axis) -> OperandAxis:
    if at.slot == 0:
        return at.number
    return 0 if at.number == 1 else NoAxis.UNKNOWN  # InstanceNorm folds its samples into the channels


def attention(at: Axis) -> OperandAxis:
    return _kept(at, at.slot < 3 and at.number == 0)
