"""Losses, and the closed forms of their Hessians."""

from __future__ import annotations

import torch
from torch import Tensor

from backjac._torch import MEAN, Node, option, saved
from backjac.engine.ops.op import LINEAR, Axis, ByRows, NoAxis, Op
from backjac.losses import DiagonalHessian, LossHessian


class ClosedForm(Op):
    """An operation whose part in the Hessian of a loss is known."""

    @staticmethod
    def has_hessian(node: Node) -> bool:
        """Whether `hessian` holds for this call."""
        return True

    @staticmethod
    def hessian(node: Node, weight: Tensor) -> LossHessian:
        """The Hessian of ``sum(weight * output)`` by the first operand."""
        raise NotImplementedError


class NllLoss(ByRows, names="NllLoss NllLoss2D"):
    """Picks the entries of the labels. Its mean divides by their weight, which it saves as ``total_weight``."""

    linear = LINEAR


class EntrywiseLoss(Op, names="HuberLoss SmoothL1Loss SoftMarginLoss BinaryCrossEntropy"):
    """Gives each entry a loss of its own, and then applies its setting ``reduction``."""

    @staticmethod
    def axis(at: Axis) -> int | NoAxis:
        return at.kept_if(at.rank == at.operand_rank)


def _per_entry(node: Node, weight: Tensor) -> Tensor:
    """The weight of each entry's own loss in the scalar."""
    shape = torch.broadcast_shapes(saved(node, "self").shape, saved(node, "target").shape)
    return (weight / shape.numel() if option(node, "reduction") == MEAN else weight).expand(shape)


class SquaredError(EntrywiseLoss, ClosedForm, names="MseLoss"):
    @staticmethod
    def hessian(node: Node, weight: Tensor) -> LossHessian:
        return DiagonalHessian(2 * _per_entry(node, weight).sum_to_size(saved(node, "self").shape))


Op.also("MseLossBackward", vmap=True)


class LogisticLoss(EntrywiseLoss, ClosedForm, names="BinaryCrossEntropyWithLogits"):
    @staticmethod
    def hessian(node: Node, weight: Tensor) -> LossHessian:
        logits, target, scale, positive = (saved(node, name) for name in ("self", "target", "weight", "pos_weight"))
        diagonal = _per_entry(node, weight) * logits.sigmoid() * (-logits).sigmoid()
        diagonal = diagonal if scale is None else diagonal * scale
        return DiagonalHessian(diagonal if positive is None else diagonal * (1 + (positive - 1) * target))


class FusedCtcLoss(Op, names="CudnnCtcLoss MiopenCtcLoss"):
    """Its node multiplies by a derivative that the forward kernel computed, so its curvature looks like zero."""
