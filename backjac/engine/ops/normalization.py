"""Normalisation, and its backward passes, which a gradient penalty differentiates."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence

import torch
from torch import Tensor

from backjac._torch import Edge, Node, option, saved
from backjac.derivatives import normalization
from backjac.engine.ops.layer import AFFINE, Binding, Layered, bind_class
from backjac.engine.ops.op import Axis, ByRows, Fused, NoAxis, StepLike


class BatchNorm(Layered, names="NativeBatchNorm NativeBatchNormLegit CudnnBatchNorm MiopenBatchNorm"):
    """Normalises each channel, by statistics of the batch if its setting ``training`` says so."""

    linear, uniform, settings = ({0, 2}, {1, 2}), True, ("training",)

    @staticmethod
    def axis(at: Axis) -> int | NoAxis:
        if at.slot == 0:
            return at.number
        return 0 if at.number == 1 else NoAxis.UNKNOWN  # InstanceNorm folds its samples into the channels

    @classmethod
    def couples_rows(cls, step: StepLike) -> bool:
        return "training" in cls.settings and bool(option(step.node, "training"))

    @classmethod
    def linear_groups(cls, step: StepLike) -> Sequence[Container[int]]:
        return ({1, 2},) if cls.couples_rows(step) else cls.linear

    @classmethod
    def binding(cls, step: StepLike) -> Binding:
        if cls.couples_rows(step):  # not left to the node, whose second derivative cannot be differentiated again
            return bind_class(step, normalization.BatchStatisticsDerivatives, AFFINE, layer="BatchNorm")
        return bind_class(step, normalization.BatchNormDerivatives, AFFINE)


BatchNorm.also("NativeBatchNormLegitNoTraining batch_norm_no_update", settings=())


class BatchNormBackward(Layered, names="NativeBatchNormBackward"):
    derivatives, roles, settings = normalization.BatchNormBackwardDerivatives, {2: "weight"}, ("train",)

    @staticmethod
    def axis(at: Axis) -> int | NoAxis:
        return at.kept_if(at.slot < 2 and at.step.used <= {0} and (at.number == 1 or not option(at.step.node, "train")))

    @classmethod
    def binding(cls, step: StepLike) -> Binding | None:
        return None if option(step.node, "train") else super().binding(step)


class TrailingNorm(Layered):
    """Normalises over the last axes."""

    settings = ("normalized_shape",)

    @staticmethod
    def axis(at: Axis) -> int | NoAxis:
        return at.kept_if(at.slot == 0 and at.number < at.rank - len(option(at.step.node, "normalized_shape")))

    @classmethod
    def binding(cls, step: StepLike) -> Binding:
        return cls._bind_rows(step, cls.roles)

    @classmethod
    def _bind_rows(cls, step: StepLike, roles: Mapping[int, str]) -> Binding:
        trailing, shape = option(step.node, "normalized_shape"), step.layouts[0].shape
        rows = math.prod(shape[: -len(trailing)])
        return bind_class(step, cls.derivatives, roles, (rows, *trailing), any_leading_axes=True)


class LayerNorm(TrailingNorm, names="NativeLayerNorm"):
    derivatives, roles, linear, mixes_other_axes = normalization.LayerNormDerivatives, AFFINE, ({1, 2},), True


class LayerNormBackward(TrailingNorm, names="NativeLayerNormBackward"):
    derivatives, roles, vmap = normalization.LayerNormBackwardDerivatives, {4: "weight"}, True

    @staticmethod
    def axis(at: Axis) -> int | NoAxis:
        return TrailingNorm.axis(at._replace(slot=0)) if at.slot < 4 and at.step.used <= {0} else NoAxis.UNKNOWN

    @staticmethod
    def edges(node: Node) -> Sequence[Edge]:
        return [*node.next_functions[:5]]  # the last leads to the bias, which nothing depends on


class RMSNorm(TrailingNorm, names="FusedRmsNorm"):
    derivatives, linear, mixes_other_axes = normalization.RMSNormDerivatives, ({1, 2},), True

    @classmethod
    def binding(cls, step: StepLike) -> Binding:
        return cls._bind_rows(step, _roles(step))._replace(input_by_node=True, has_statistics=True)


class GroupNorm(ByRows, Layered, names="NativeGroupNorm"):
    linear = ({1, 2},)

    @classmethod
    def binding(cls, step: StepLike) -> Binding:
        binding = bind_class(step, normalization.GroupNormDerivatives, _roles(step))
        return binding._replace(input_by_node=step.layouts[0].device.type != "cpu", has_statistics=True)


def _roles(step: StepLike) -> Mapping[int, str]:
    """The operands that a norm's class serves: not the input if its statistics are used, as in a gradient penalty."""
    return AFFINE if step.used <= {0} else {1: "weight", 2: "bias"}


class WeightNorm(Fused, names="WeightNormInterface"):
    """Fused weight normalisation. It is written out for second derivatives, which its node gets wrong."""

    hides_weights = False

    @staticmethod
    def write_out(node: Node) -> list[Tensor]:
        direction = saved(node, "v")
        return [direction * (saved(node, "g") / torch.norm_except_dim(direction, 2, option(node, "dim")))]
