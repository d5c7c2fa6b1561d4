"""Convolution, pooling and resampling, whose rows on axis 0 are independent."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor

from backjac import derivatives
from backjac._torch import option, saved
from backjac.derivatives._spatial import in_dims
from backjac.engine.ops.layer import AFFINE, INPUT, Binding, Layered, bind_class
from backjac.engine.ops.op import LINEAR, Axis, ByRows, NoAxis, Op, StepLike


class Convolution(ByRows, Layered, names="Convolution"):
    linear, uniform, settings = ({0, 2}, {1, 2}), True, ("transposed",)

    @classmethod
    def binding(cls, step: StepLike) -> Binding:
        return _bind_convolution(step, option(step.node, "transposed"), AFFINE)


def _bind_convolution(step: StepLike, transposed: bool, roles: Mapping[int, str]) -> Binding:
    name = f"Conv{'Transpose' * transposed}{len(step.layouts[0].shape) - 2}d"
    cls = derivatives.ConvTransposeDerivatives if transposed else derivatives.ConvDerivatives
    return bind_class(step, cls, roles, layer=name)


class BackwardByRows(Op):
    """The backward pass of a layer with independent rows. The axis rule holds if only the input's gradient is used."""

    @staticmethod
    def axis(at: Axis) -> int | NoAxis:
        return at.kept_if(at.number == 0 and at.slot < 2 and at.step.used <= {0})


BackwardByRows.also(
    """MaxPool2DWithIndicesBackward AvgPool2DBackward AdaptiveAvgPool2DBackward UpsampleNearest2DBackward
    UpsampleBilinear2DBackward ReflectionPad2DBackward"""
)


class ConvolutionBackward(BackwardByRows, Layered, names="ConvolutionBackward"):
    """The gradient by a convolution's input is the opposite convolution of the gradient by its output."""

    settings = ("transposed",)

    @classmethod
    def binding(cls, step: StepLike) -> Binding:
        return _bind_convolution(step, not option(step.node, "transposed"), {0: INPUT, 2: "weight"})


class Resampling(ByRows):
    """The same linear map on each row."""

    linear, uniform = LINEAR, True


Resampling.also(
    """Im2Col Col2Im PixelShuffle PixelUnshuffle ChannelShuffle UpsampleNearest1D UpsampleNearest2D UpsampleNearest3D
    UpsampleNearestExact1D UpsampleNearestExact2D UpsampleNearestExact3D UpsampleLinear1D UpsampleBilinear2D
    UpsampleBilinear2DAa UpsampleBicubic2D UpsampleBicubic2DAa UpsampleTrilinear3D
    bucketize isin view_as_real view_as_complex multinomial"""
)
ByRows.also("MaxUnpool2D MaxUnpool3D", linear=LINEAR)


class ResamplingLayer(Resampling, Layered):
    """Padding or average pooling: a `Resampling` that has a derivative class."""


class MaxPool(ByRows, Layered):
    dims: ClassVar[int] = 2  #: the number of axes that it pools over
    linear, kinked = LINEAR, True

    @classmethod
    def chosen_entries(cls, step: StepLike) -> Tensor:
        """For each output entry, the row-major index of the operand's entry that it copies."""
        indices: Tensor = saved(step.node, "result1").flatten(-cls.dims).flatten(0, -2)
        planes = torch.arange(len(indices), device=indices.device) * step.input_layouts[0].shape[-cls.dims :].numel()
        return (indices + planes[:, None]).contiguous()


for _n in (1, 2, 3):
    ResamplingLayer.also(f"ReflectionPad{_n}D", derivatives=derivatives.ReflectionPadDerivatives)
    ResamplingLayer.also(f"ReplicationPad{_n}D", derivatives=derivatives.ReplicationPadDerivatives)
for _n in (2, 3):  # pooling in one dimension runs as pooling in two
    ResamplingLayer.also(f"AvgPool{_n}D", derivatives=in_dims(derivatives.AvgPoolDerivatives, _n))
    ResamplingLayer.also(f"AdaptiveAvgPool{_n}D", derivatives=in_dims(derivatives.AdaptiveAvgPoolDerivatives, _n))
    MaxPool.also(f"MaxPool{_n}DWithIndices", dims=_n, derivatives=in_dims(derivatives.MaxPoolDerivatives, _n))
    MaxPool.also(f"AdaptiveMaxPool{_n}D", dims=_n, derivatives=in_dims(derivatives.AdaptiveMaxPoolDerivatives, _n))


class GridSampler(Op, names="GridSampler2D GridSampler3D CudnnGridSampler"):
    """Row n of the output is computed from row n of each operand."""

    @staticmethod
    def axis(at: Axis) -> int | NoAxis:
        return at.kept_if(at.number == 0)
