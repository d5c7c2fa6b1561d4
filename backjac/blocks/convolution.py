"""The block of a convolution's weight, which can also leave its patches to PyTorch's own kernels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from backjac.blocks import cost
from backjac.blocks.algebra import weighted, with_channels
from backjac.blocks.base import Block
from backjac.blocks.cost import Method
from backjac.blocks.operands import OuterOperand
from backjac.blocks.outer import OuterBlock
from backjac.blocks.patches import Patches, Window, strided


class ConvolutionBlock(OuterBlock):
    """Outer products of the pixels of one image with the patches of another.

    Attributes:
        method: How per-sample values are formed. "unfold" multiplies by explicit patches. "grouped" takes the weight
            gradient of one convolution in which each sample has groups of its own.
    """

    right: Patches

    def __init__(self, pixels: OuterOperand, patches: Patches, shape: Sequence[int], method: Method) -> None:
        super().__init__(pixels, patches, shape, folds_bias=pixels.stacked)
        self.method = method

    def as_in_backpack(self) -> Block:
        """Rewrite a transposed convolution as an ordinary one, over its mirrored input with zeros between pixels."""
        kernel, stride, padding, dilation = window = self.right.window
        if (
            self.left.stacked
            or self.left.groups > 1
            or self.shape != (self.left.features, self.right.channels, *kernel)
        ):
            return self
        inputs = self.left.source.movedim(-1, 3)
        gradients = self.right.source
        space = range(-len(kernel), 0)
        lengths = [(size - 1) * step + 1 for size, step in zip(inputs.shape[4:], stride)]
        spaced = inputs.new_zeros(*inputs.shape[:4], *lengths)
        strided(spaced, stride).copy_(inputs)
        axes = zip(gradients.shape[4:], lengths, padding, window.reach)
        margins = [(size + pad - length, reach - 1 - pad) for size, length, pad, reach in axes]
        images = F.pad(spaced.flip(*space), [margin for pair in reversed(margins) for margin in pair])
        patches = Patches(
            images, False, self.dtype, 1, Window(kernel, (1,) * len(kernel), (0,) * len(kernel), dilation)
        )
        pixels = OuterOperand(gradients.flip(*space).movedim(3, -1), True, self.dtype)
        return OuterBlock(pixels, patches, (self.shape[1], self.shape[0], *kernel), folds_bias=False)

    @property
    def _footprint(self) -> int:
        if self.method == "unfold":
            return super()._footprint
        return self.shape.numel() + self.left.footprint + self.right.source.shape[2:].numel()

    @property
    def _shared_footprint(self) -> int:
        return super()._shared_footprint if self.method == "unfold" else 0

    def _fitting(self, elements: int) -> int:
        if not cost.on_cpu(self.device):
            return super()._fitting(elements)
        return cost.items_per_chunk(elements, self._like, cost.CONVOLUTION_CHUNKS)

    def _tiles(self, by_column: bool = False, count: int | None = None) -> Iterator[tuple[slice, slice, Block]]:
        # Several columns in one grouped convolution would each need a copy of the input.
        return super()._tiles(by_column or self.method == "grouped", count)

    def _flat(self) -> Tensor:
        if self.method == "unfold" or not self.positions:
            return super()._flat()
        pixels, images = (self._per_column(operand).movedim(2, 0).flatten(1, 3) for operand in self._images(False))
        values = self._weight_gradient(pixels, images, self.columns * self.samples)
        return values.reshape(self.columns, self.samples, self.shape.numel())

    def _write(self, target: Tensor) -> Tensor:
        return super()._write(target) if self.method == "unfold" or self.positions == 1 else Block._write(self, target)

    def _unflatten(self, flat: Tensor) -> Tensor:
        return super()._unflatten(flat) if self.method == "unfold" else flat.reshape(flat.shape[:-1] + self.shape)

    def _total(self, weights: Tensor | None) -> Tensor:
        if not self.columns * self.samples * self.positions:
            return self._like.new_zeros(self.columns, *self.shape)
        pixels, images = self._images(self.gradients.source.stride(-1 if self.left.stacked else 3) == 1)
        if weights is not None:
            scale = weights.view(-1, *[1] * (images.dim() - 2))
            pixels, images = weighted(pixels, images, scale)
        columns = zip(self._per_column(pixels.flatten(1, 2)), self._per_column(images.flatten(1, 2)))
        totals = torch.stack([self._weight_gradient(*column, 1) for column in columns])
        return totals.reshape(self.columns, *self.shape).to(self.dtype).contiguous()

    def _images(self, channels_last: bool) -> tuple[Tensor, Tensor]:
        """Both sides as ``[V or 1, N, term, channel, *space]``, in the same memory layout."""
        dtype = torch.bfloat16 if self._operand_dtype == torch.bfloat16 else self.dtype  # float16 could overflow
        pixels, images = self.left.source.movedim(-1, 3).to(dtype), self.right.source.to(dtype)
        return with_channels(pixels, 3, channels_last), with_channels(images, 3, channels_last)

    def _per_column(self, operand: Tensor) -> Tensor:
        return operand.expand(self.columns, *operand.shape[1:])

    def _weight_gradient(self, pixels: Tensor, images: Tensor, copies: int) -> Tensor:
        """The weight gradient, summed over the batch, of ``copies`` convolutions side by side along the channels."""
        kernel, stride, padding, dilation = self.right.window
        weight = pixels.new_empty(pixels.shape[1], self.right.channels, *kernel)
        options = stride, padding, dilation, False, [0] * len(kernel), copies * self.left.groups
        gradients = torch.ops.aten.convolution_backward(pixels, images, weight, None, *options, (False, True, False))
        return gradients[1]  # type: ignore[no-any-return]
