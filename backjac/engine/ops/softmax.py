"""Softmax, its logarithm, and logsumexp."""

from __future__ import annotations

from torch import Tensor

from backjac._torch import Edge, Node, option, saved
from backjac.blocks.algebra import wide_dtype
from backjac.derivatives import LogSoftmaxDerivatives, SoftmaxDerivatives
from backjac.engine.ops.along import AlongDim, Reduction, Sum
from backjac.engine.ops.entrywise import Exp, Log
from backjac.engine.ops.layer import Layered
from backjac.engine.ops.losses import ClosedForm
from backjac.engine.ops.op import op_of
from backjac.losses import LossHessian, SoftmaxHessian


class Softmax(AlongDim, Layered, names="Softmax SafeSoftmax"):
    """Softmax along ``dim``. Entries of minus infinity reach no output, so a mask may keep samples apart on it."""

    derivatives = SoftmaxDerivatives


class LogSoftmax(AlongDim, Layered, ClosedForm, names="LogSoftmax"):
    derivatives = LogSoftmaxDerivatives

    @staticmethod
    def hessian(node: Node, weight: Tensor) -> LossHessian:
        axis = option(node, "dim")
        return SoftmaxHessian(saved(node, "result"), axis, -weight.sum(axis, keepdim=True))


AlongDim.also("SoftmaxBackwardData LogSoftmaxBackwardData")


class Logsumexp(Reduction, ClosedForm, names="Logsumexp"):
    @staticmethod
    def has_hessian(node: Node) -> bool:
        return len(option(node, "dim")) == 1

    @staticmethod
    def hessian(node: Node, weight: Tensor) -> LossHessian:
        logits, (axis,) = saved(node, "self"), option(node, "dim")
        weight = weight.unsqueeze(axis) if weight.dim() < logits.dim() else weight
        return SoftmaxHessian(logits.log_softmax(axis, dtype=wide_dtype(logits.dtype)), axis, weight)


def normalized_by(node: Node) -> Edge | None:
    """The input of a log-softmax or a logsumexp that ends in ``node``, however it is spelled."""
    for spelling in ((LogSoftmax,), (Logsumexp,), (Log, Softmax), (Log, Sum, Exp)):
        edge = node, 0
        for op in spelling:
            if edge[0] is None or op_of(edge[0]) is not op:
                break
            edge = edge[0].next_functions[0]
        else:
            return edge
    return None
