"""The patches that a convolution sees, laid out only when a tile needs them."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from backjac.blocks import cost
from backjac.blocks.sides import Side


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
        axes = zip(image, self.padding, self.reach, self.stride)
        return tuple((size + 2 * padding - reach) // stride + 1 for size, padding, reach, stride in axes)


class Patches(Side):
    """The patches of images ``[V, N, term, channel, *space]``."""

    def __init__(self, source: Tensor, stacked: bool, dtype: torch.dtype, groups: int, window: Window) -> None:
        super().__init__(source, stacked, dtype, groups)
        self.window, self.stops = window, window.stops(source.shape[4:])
        self.channels = source.shape[3] // groups
        self._channels_last = cost.channels_last_patches(self.channels, window.kernel[-1], self.stops[-1])
        self.interleave = math.prod(window.kernel) if self._channels_last else 1

    @property
    def positions(self) -> int:
        return self.source.shape[2] * math.prod(self.stops)

    @property
    def features(self) -> int:
        return self.channels * math.prod(self.window.kernel)

    def position_sums(self) -> Side:
        sums = self._padded(False).sum(2, keepdim=True)
        for axis in range(len(self.stops)):  # One axis at a time, so that no patch is ever formed.
            sums = self._slide(sums, axis).sum(5 + axis, keepdim=True)
        return Side(sums.flatten(3), self.stacked, self.dtype, self.groups)

    def first_moment(self) -> Tensor:
        summed = self.on(self.source.sum((0, 1, 2), keepdim=True, dtype=self.dtype))
        return summed.position_sums().source.view(self.groups, self.features)

    def _vectors(self) -> Tensor:
        patches, dims = self._padded(self._channels_last), len(self.stops)
        for axis in range(dims):
            patches = self._slide(patches, axis)
        stops, kernel = range(5, 5 + dims), range(5 + dims, 5 + 2 * dims)
        leading = *self.source.shape[:2], self.groups
        if self._channels_last:
            return patches.permute(0, 1, 3, 2, *stops, *kernel, 4).reshape(*leading, self.positions, self.features)
        return patches.permute(0, 1, 3, 4, *kernel, 2, *stops).reshape(*leading, self.features, self.positions).mT

    def _padded(self, channels_last: bool) -> Tensor:
        """``[V, N, term, group, channel, *padded space]``, with the channels or the space contiguous."""
        images = self.source.to(self.dtype)
        margins = [margin for margin in reversed(self.window.padding) for _ in range(2)]
        if channels_last:
            images, margins = images.movedim(3, -1), [0, 0, *margins]
        images = (F.pad(images, margins) if any(margins) else images).contiguous()
        return (images.movedim(-1, 3) if channels_last else images).unflatten(3, (self.groups, self.channels))

    def _slide(self, images: Tensor, axis: int) -> Tensor:
        """A view in which a spatial axis counts positions, and a new last axis runs along the kernel."""
        window = self.window
        return images.unfold(5 + axis, window.reach[axis], window.stride[axis])[..., :: window.dilation[axis]]
