"""The patches that a convolution sees, laid out only when a tile needs them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from backjac._memory import empty
from backjac.blocks import cost
from backjac.blocks.algebra import accumulator, wide_product, with_channels
from backjac.blocks.operands import OuterOperand


class Window(NamedTuple):
    """How a kernel slides over an image that is padded with zeros, equally at both ends of each axis."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    @property
    def reach(self) -> tuple[int, ...]:
        """The extent of the dilated kernel."""
        return tuple(dilation * (kernel - 1) + 1 for kernel, dilation in zip(self.kernel, self.dilation))

    def stops(self, image: tuple[int, ...]) -> tuple[int, ...]:
        """The number of positions along each axis of an image of that size."""
        return _stops(self, image)


@functools.lru_cache(maxsize=1024)
def _stops(window: Window, image: tuple[int, ...]) -> tuple[int, ...]:
    axes = zip(image, window.padding, window.reach, window.stride)
    return tuple((size + 2 * padding - reach) // stride + 1 for size, padding, reach, stride in axes)


def strided(images: Tensor, stride: Sequence[int]) -> Tensor:
    """A view of every ``stride``-th pixel along the last axes."""
    return images[tuple(slice(None, None, step) for step in (*[1] * (images.dim() - len(stride)), *stride))]


class Patches(OuterOperand):
    """The patches of images ``[V, N, term, channel, *space]``."""

    is_sequence = False

    def __init__(
        self, source: Tensor, stacked: bool, dtype: torch.dtype, groups: int, window: Window, planar: bool | None = None
    ) -> None:
        shape, area = source.shape, math.prod(window.kernel)
        self.window, self.stops, self.channels = window, window.stops(shape[4:]), shape[3] // groups
        super().__init__(source, stacked, dtype, groups)
        self._pointwise = area == 1 and not any(window.padding)
        if planar is None:
            planar = cost.planar_patches(self.channels, window.kernel[-1], self.stops[-1])
        self._planar, self.interleave = planar, 1 if planar else area

    def _sizes(self) -> tuple[int, int]:
        return self.source.shape[2] * math.prod(self.stops), self.channels * math.prod(self.window.kernel)

    def position_sums(self) -> OuterOperand:
        sums = self._padded(self.source.stride(3) != 1).sum(2, keepdim=True, dtype=self.dtype)
        for axis in range(len(self.stops)):  # One axis at a time, so that no patch is ever formed.
            sums = self._slide(sums, axis).sum(5 + axis, keepdim=True)
        return OuterOperand(sums.flatten(3), self.stacked, self.dtype, self.groups)

    def first_moment(self) -> Tensor:
        summed = self.on(self.source.sum((0, 1, 2), keepdim=True, dtype=self.dtype))
        return summed.position_sums().source.view(self.groups, self.features)

    def _vectors(self) -> Tensor:
        if self._pointwise:  # A patch is a pixel, so without a stride this is a view.
            pixels = self.cast(self.source)
            if math.prod(self.window.stride) > 1:
                pixels = strided(pixels, self.window.stride)
            columns, samples, terms = pixels.shape[:3]
            pixels = pixels if terms == 1 else pixels.movedim(2, 3)
            return pixels.reshape(columns, samples, self.groups, self.channels, self.positions).mT
        patches, dims = self._padded(self._planar), len(self.stops)
        for axis in range(dims):
            patches = self._slide(patches, axis)
        stops, kernel = range(5, 5 + dims), range(5 + dims, 5 + 2 * dims)
        leading = *self.source.shape[:2], self.groups
        if self._planar:
            patches = patches.permute(0, 1, 3, 4, *kernel, 2, *stops)
            return empty(patches.shape, patches).copy_(patches).view(*leading, self.features, self.positions).mT
        patches = patches.permute(0, 1, 3, 2, *stops, *kernel, 4)
        patches = patches if patches.is_contiguous() else empty(patches.shape, patches).copy_(patches)
        return patches.view(*leading, self.positions, self.features)

    def _ordered(self) -> Tensor:
        """Copy the patches straight into the parameter's order, which is faster than reordering `vectors`."""
        return self.vectors if self.interleave == 1 else self._with_layout(planar=True).vectors

    def _with_layout(self, planar: bool) -> Patches:
        return Patches(self.source, self.stacked, self.dtype, self.groups, self.window, planar)

    def second_moment(self, diagonal: bool, scale: float = 1.0) -> Tensor:
        if self._planar and self._rows_overlap and self.features // self.window.kernel[0] >= 4 * cost.LANES:
            return self._with_layout(planar=False).second_moment(diagonal, scale)
        return super().second_moment(diagonal, scale)

    @property
    def _rows_overlap(self) -> bool:
        """Whether a kernel with several rows moves down one row at a time. Using that pays only on a CPU."""
        kernel, stride, _, _ = self.window
        return len(kernel) > 1 and kernel[0] > 1 and stride[0] == 1 and cost.on_cpu(self.source.device)

    def _outer_squares(self, scale: float) -> Tensor:
        """Where `_rows_overlap`, multiply image rows with the next few once, and sum for each pair of kernel rows."""
        if self._planar or not self._rows_overlap:
            return super()._outer_squares(scale)
        height, _, padding, dilation = (values[0] for values in self.window)
        rows, size = self.source.shape[4], self.features // height
        moment = self.like.new_zeros(self.groups, height, size, height, size)
        across = Window(*(values[1:] for values in self.window))
        for _, _, tile in self._tiles(self.footprint // height // 2):
            images = with_channels(tile.source, 3, last=True).flatten(0, 2).movedim(2, 0)[None]
            lines = Patches(images, False, self.dtype, self.groups, across, planar=False).vectors[0]
            for gap in range(min(height, -(-rows // dilation))):
                products = wide_product(lines[gap * dilation :].mT, lines[: rows - gap * dilation])
                for row in range(height - gap):
                    start = row * dilation - padding
                    seen = products[max(start, 0) : max(start + self.stops[0], 0)]
                    moment[:, row + gap, :, row].add_(seen.sum(0), alpha=scale)
        for row in range(1, height):
            moment[:, :row, :, row] = moment[:, row, :, :row].permute(0, 2, 3, 1)
        return moment.view(self.groups, self.features, self.features)

    def _padded(self, planar: bool) -> Tensor:
        """``[V, N, term, group, channel, *padded space]``, with the space or else the channels fastest in memory."""
        images = self.cast(self.source)
        if planar == (images.stride(3) == 1):
            images = with_channels(images, 3, last=not planar)
        margins = [margin for margin in reversed(self.window.padding) for _ in range(2)]
        if any(margins):
            images = F.pad(images, margins) if planar else F.pad(images.movedim(3, -1), [0, 0, *margins]).movedim(-1, 3)
        return torch.unflatten(images, 3, (self.groups, self.channels))

    def _slide(self, images: Tensor, axis: int) -> Tensor:
        """A view in which a spatial axis counts positions, and a new last axis runs along the kernel."""
        kernel, stride, _, dilation = self.window
        patches = images.unfold(5 + axis, dilation[axis] * (kernel[axis] - 1) + 1, stride[axis])
        return patches if dilation[axis] == 1 else patches[..., :: dilation[axis]]


def overlap_add(pixels: Tensor, weight: Tensor, window: Window, size: Sequence[int]) -> Tensor:
    """The adjoint of a convolution, ``[B, O, *stops] -> [B, C, *size]``: one patch per pixel, added in its place."""
    stops, channels, like = pixels.shape[2:], weight.shape[1], accumulator(pixels)
    padded = [length + 2 * padding for length, padding in zip(size, window.padding)]
    images = like.new_zeros(len(pixels), channels, *padded)
    filters = weight.flatten(2).permute(2, 1, 0).flatten(0, 1).to(like.dtype)
    places = [
        [slice(offset * dilation, offset * dilation + (count - 1) * stride + 1, stride) for offset in range(kernel)]
        for kernel, stride, dilation, count in zip(window.kernel, window.stride, window.dilation, stops)
    ]
    for rows in cost.slices(len(pixels), cost.items_per_chunk(len(filters) * stops.numel(), like)):
        chunk = pixels[rows].flatten(2).to(like.dtype)
        patches = torch.bmm(filters.expand(len(chunk), -1, -1), chunk).view(len(chunk), -1, channels, *stops)
        for place, patch in zip(itertools.product(*places), patches.unbind(1)):
            images[(rows, slice(None), *place)].add_(patch)
    inside = [slice(padding, padding + length) for length, padding in zip(size, window.padding)]
    return images[(slice(None), slice(None), *inside)].to(pixels.dtype).contiguous()
