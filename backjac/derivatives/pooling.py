"""Max and average pooling, plain and adaptive, in one to three dimensions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from backjac._memory import empty
from backjac._torch import kernels
from backjac.derivatives._spatial import SpatialDerivatives, register_1d_2d_3d
from backjac.derivatives._stacks import aten, has_channels_last
from backjac.derivatives.arguments import Argument, saved


@register_1d_2d_3d(nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d)
class MaxPoolDerivatives(SpatialDerivatives):
    """Max pooling: J gathers each window's maximum, and Jᵀ adds into its place. Ties go as in the forward pass."""

    indices = saved("result1", None)

    def jac_mat_prod(self, mat: Tensor) -> Tensor:
        last = has_channels_last(mat, self._dims)
        lines, winners = self._lines(mat, last), self._winners(last)
        return self._unlined(lines.gather(-1, winners.expand(len(mat), *winners.shape)), self.output.shape, last)

    def jac_t_mat_prod(self, mat: Tensor) -> Tensor:
        last = has_channels_last(mat, self._dims)
        lines, winners = self._lines(mat, last), self._winners(last)
        sums = empty((*lines.shape[:-1], math.prod(self.input.shape[-self._dims - last :])), lines).zero_()
        return self._unlined(sums.scatter_add_(-1, winners.expand_as(lines), lines), self.input.shape, last)

    def _indices(self) -> Tensor:
        m, pool = self.module, getattr(F, f"max_pool{self._dims}d_with_indices")
        indices: Tensor = pool(self.input.detach(), m.kernel_size, m.stride, m.padding, m.dilation, m.ceil_mode)[1]
        return indices

    def _lines(self, mat: Tensor, channels_last: bool) -> Tensor:
        """Flatten what is contiguous in memory: space, or space and channels."""
        if channels_last:
            return mat.movedim(-self._dims - 1, -1).flatten(-self._dims - 1)
        return mat.flatten(-self._dims)

    def _unlined(self, lines: Tensor, shape: torch.Size, channels_last: bool) -> Tensor:
        space, channel_axis = shape[-self._dims :], -self._dims - 1
        if channels_last:
            return torch.unflatten(lines, -1, (*space, shape[channel_axis])).movedim(-1, channel_axis)
        return torch.unflatten(lines, -1, space)

    def _winners(self, channels_last: bool) -> Tensor:
        """For each output entry, the index of its window's maximum in the input as `_lines` flattens it."""

        def positions() -> Tensor:
            indices = self._indices() if self.indices is None else self.indices
            if channels_last:
                channels = indices.shape[-self._dims - 1]
                offsets = torch.arange(channels, device=indices.device).view(-1, *[1] * self._dims)
                indices = offsets.add(indices, alpha=channels)
            return self._lines(indices, channels_last).contiguous()

        return self._cached(channels_last, positions)


@register_1d_2d_3d(nn.AdaptiveMaxPool1d, nn.AdaptiveMaxPool2d, nn.AdaptiveMaxPool3d)
class AdaptiveMaxPoolDerivatives(MaxPoolDerivatives):
    """Max pooling over windows that follow from the output's size."""

    def _indices(self) -> Tensor:
        pool = getattr(F, f"adaptive_max_pool{self._dims}d_with_indices")
        indices: Tensor = pool(self.input.detach(), list(self.output.shape[-self._dims :]))[1]
        return indices


class _Averaging(SpatialDerivatives):
    """A linear layer: J is the layer itself, on images ``[V * N, C, *space]``. A line is an image of height 1."""

    reads_input = False

    def jac_mat_prod(self, mat: Tensor) -> Tensor:
        return self._pooled(self._images(mat)).reshape(len(mat), *self.output.shape)

    def jac_t_mat_prod(self, mat: Tensor) -> Tensor:
        images = self._images(mat)
        shape = (*images.shape[:2], *self._space(self.input))
        # The kernels read only the shape and layout of the input, so its memory is never touched.
        if has_channels_last(mat, self._dims):
            blank = mat.new_empty(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
        else:
            blank = mat.new_empty(shape)
        return self._unpooled(images, blank).reshape(len(mat), *self.input.shape)

    def _pooled(self, images: Tensor) -> Tensor:
        raise NotImplementedError

    def _unpooled(self, images: Tensor, blank: Tensor) -> Tensor:
        raise NotImplementedError

    def _space(self, tensor: Tensor) -> tuple[int, ...]:
        return (1, tensor.shape[-1]) if self._dims == 1 else tuple(tensor.shape[-self._dims :])

    def _images(self, mat: Tensor) -> Tensor:
        images = mat.flatten(0, -self._dims - 2)
        return images.unsqueeze(2) if self._dims == 1 else images


@register_1d_2d_3d(nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d)
class AvgPoolDerivatives(_Averaging):
    """J averages each window, and Jᵀ spreads each entry over its window."""

    kernel_size, stride, padding = Argument[Any](), Argument[Any](), Argument[Any]()
    ceil_mode, count_include_pad = Argument[bool](), Argument[bool]()
    divisor_override = Argument[int | None](default=None)

    def _pooled(self, images: Tensor) -> Tensor:
        return (aten.avg_pool3d if self._dims == 3 else aten.avg_pool2d)(images, *self._settings())

    def _unpooled(self, images: Tensor, blank: Tensor) -> Tensor:
        kernel = aten.avg_pool3d_backward if self._dims == 3 else aten.avg_pool2d_backward
        return kernel(images, blank, *self._settings())

    def _settings(self) -> tuple[Any, ...]:
        def per_axis(value: int | Sequence[int], for_height: int) -> list[int]:
            values = [value] if isinstance(value, int) else list(value)
            return [for_height, *values] if self._dims == 1 else values * (self._dims // len(values))

        stride = self.stride or self.kernel_size
        window = per_axis(self.kernel_size, 1), per_axis(stride, 1), per_axis(self.padding, 0)
        return *window, self.ceil_mode, self.count_include_pad, self.divisor_override


@register_1d_2d_3d(nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d, nn.AdaptiveAvgPool3d)
class AdaptiveAvgPoolDerivatives(_Averaging):
    """Average pooling over windows that follow from the output's size."""

    def _pooled(self, images: Tensor) -> Tensor:
        kernel = aten.adaptive_avg_pool3d if self._dims == 3 else aten.adaptive_avg_pool2d
        return kernel(images, self._space(self.output))

    def _unpooled(self, images: Tensor, blank: Tensor) -> Tensor:
        if math.prod(images.shape[2:]) == 1:
            # One pixel has no layout to keep. Channels-last suits the convolutions that come before.
            shares = images.movedim(1, -1) / math.prod(blank.shape[2:])
            return shares.expand(blank.movedim(1, -1).shape).contiguous().movedim(-1, 1)
        kernel = kernels.adaptive_avg_pool3d_backward if self._dims == 3 else kernels.adaptive_avg_pool2d_backward
        return kernel(images, blank)
