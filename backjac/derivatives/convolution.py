"""Convolutions and transposed convolutions, in any number of dimensions.

Both rest on one linear map, which slides a kernel over an *image* to give *pixels*, and on its adjoint.
A convolution's input is the image. A transposed convolution is the adjoint, so there the image is the output.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, ClassVar, get_args

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from backjac.blocks import BiasBlock, Block, cost
from backjac.blocks.algebra import accumulator, with_channels
from backjac.blocks.convolution import ConvolutionBlock
from backjac.blocks.cost import Method
from backjac.blocks.operands import OuterOperand
from backjac.blocks.patches import Patches, Window, overlap_add
from backjac.derivatives.arguments import Argument, saved
from backjac.derivatives.linear import AffineDerivatives, promoted
from backjac.derivatives.registry import register_by_nodes


def _checked_method(method: Method | None) -> Method | None:
    if method is not None and method not in get_args(Method):
        raise ValueError(f"The method must be one of {get_args(Method)}, or None for the cheaper, but got {method!r}.")
    return method


@contextlib.contextmanager
def convolution_method(method: Method | None) -> Iterator[None]:
    """Inside this block, in all threads, form per-sample convolution weight gradients by one method.

    Args:
        method: "unfold", "grouped", or None to choose by cost.
    """
    before, _SlidingDerivatives._forced = _SlidingDerivatives._forced, _checked_method(method)
    try:
        yield
    finally:
        _SlidingDerivatives._forced = before


def forced_method() -> Method | None:
    """The method that the innermost `convolution_method` block has set, or None."""
    return _SlidingDerivatives._forced


class _SlidingDerivatives(AffineDerivatives):
    """The geometry and the two maps that both kinds of convolution share."""

    # The node of a convolution's backward pass is a convolution too, of the gradient that came in.
    input = Argument[Tensor](lambda call: call.tensor("grad_output" if call.saves("grad_output") else "input"))
    weight, groups, padding_mode = saved("weight"), Argument[int](), Argument(lambda _: "zeros")
    stride, padding, dilation = Argument[tuple[int, ...]](), Argument[Any](), Argument[tuple[int, ...]]()

    _forced: ClassVar[Method | None] = None
    _chosen: Method | None = None
    _transposed: ClassVar[bool]

    @property
    def weight_method(self) -> Method:
        """How per-sample weight products are formed: "unfold" or "grouped". Assign to it to override the choice.

        This is the choice for one vector. Several share the cost of unfolding: see ``weight_block(mat).method``.
        """
        return self._method(1, accumulator(self.input))

    @weight_method.setter
    def weight_method(self, method: Method | None) -> None:
        self._chosen = _checked_method(method)

    def bias_jac_mat_prod(self, mat: Tensor) -> Tensor:
        return self._over_space(mat).expand(len(mat), *self.output.shape).clone(memory_format=torch.contiguous_format)

    def bias_block(self, mat: Tensor) -> Block:
        """``g[v, n] = sum of mat[v, n] over space``."""
        self.parameter("bias")
        return BiasBlock(self._pixels(mat, True, accumulator(mat).dtype))

    def _tangent(self, mats: Mapping[str, Tensor]) -> Tensor:
        if self._call is None or "bias" not in mats or len(mats) == 1:
            return super()._tangent(mats)
        total, bias = promoted(super()._tangent({name: mats[name] for name in mats if name != "bias"}), mats["bias"])
        return total.add_(self._over_space(bias))

    def _over_space(self, biases: Tensor) -> Tensor:
        """A stack of biases, ready to broadcast against one of outputs."""
        return biases.reshape(len(biases), *[1] * self._batched, biases.shape[1], *[1] * self._dims)

    def _method(self, reuse: int, like: Tensor) -> Method:
        sizes = self.weight.shape, self.groups, math.prod(self._stops), math.prod(self._size)
        return self._chosen or self._forced or cost.convolution_method(*sizes, reuse, like)

    @cached_property
    def _dims(self) -> int:
        return int(self.weight.dim()) - 2

    @cached_property
    def _batched(self) -> bool:
        return self.input.dim() > self._dims + 1

    @property
    def _size(self) -> tuple[int, ...]:
        """The spatial shape of the image."""
        return (self.output if self._transposed else self.input).shape[-self._dims :]

    @property
    def _stops(self) -> tuple[int, ...]:
        """The spatial shape of the pixels: the number of kernel positions along each axis."""
        return (self.input if self._transposed else self.output).shape[-self._dims :]

    @cached_property
    def _geometry(self) -> tuple[Window, list[tuple[int, int]]]:
        """The window, and the margins to add to the image first if the window's own padding cannot stand for them."""
        none = (0,) * self._dims

        def per_axis(values: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(values) * (self._dims // len(values))

        window = Window(tuple(self.weight.shape[2:]), per_axis(self.stride), none, per_axis(self.dilation))
        if self.padding == "same":
            margins = [((reach - 1) // 2, reach // 2) for reach in window.reach]
        else:
            margins = [(margin, margin) for margin in (none if self.padding == "valid" else per_axis(self.padding))]
        padded = window._replace(padding=tuple(before for before, _ in margins))
        if self.padding_mode == "zeros" and padded.stops(self._size) == self._stops:
            return padded, []
        if self._transposed:  # An output_padding of a stride or more: no window reaches the end of the image.
            axes = zip(margins, self._size, self._stops, window.stride, window.reach)
            margins = [(m, (stops - 1) * stride + reach - size - m) for (m, _), size, stops, stride, reach in axes]
        return window, margins

    def _pad(self, images: Tensor) -> Tensor:
        """Add the margins to ``[B, C, *space]``."""
        if not (margins := self._geometry[1]):
            return images
        mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
        return F.pad(images, [margin for pair in reversed(margins) for margin in pair], mode)

    def _unpad(self, images: Tensor) -> Tensor:
        """The adjoint of `_pad`."""
        margins, mode = self._geometry[1], self.padding_mode
        if mode == "zeros":
            return F.pad(images, [-margin for pair in reversed(margins) for margin in pair]) if margins else images
        for axis, ((before, after), size) in enumerate(zip(margins, self._size), 2):
            places = torch.arange(-before, size + after, device=images.device)
            if mode == "reflect":
                places = size - 1 - (size - 1 - places.abs()).abs()
            places = places % size if mode == "circular" else places.clamp(0, size - 1)
            shape = *images.shape[:axis], size, *images.shape[axis + 1 :]
            images = images.new_zeros(shape).index_add_(axis, places, images)
        return images

    def _slide(self, images: Tensor, weight: Tensor) -> Tensor:
        """``[B, C, *space] -> [B, O, *stops]``: convolve images with ``weight`` to give pixels."""
        _, stride, padding, dilation = self._geometry[0]
        images, weight = promoted(self._pad(images), weight)
        options = stride, padding, dilation, False, (0,) * self._dims, self.groups
        return torch.convolution(images, weight, None, *options)

    def _slide_back(self, pixels: Tensor, weight: Tensor) -> Tensor:
        """The adjoint of `_slide`."""
        window, margins = self._geometry
        sizes = [size + sum(pair) for size, pair in zip(self._size, margins)] or self._size
        pixels, weight = promoted(pixels, weight)
        if self.groups == 1 and not cost.fills_lanes(weight.shape[1], weight.device):
            return self._unpad(overlap_add(pixels, weight, window, sizes))
        axes = zip(sizes, window.padding, window.reach, window.stride)
        unreached = [(size + 2 * padding - reach) % stride for size, padding, reach, stride in axes]
        options = window.stride, window.padding, window.dilation, True, unreached, self.groups
        return self._unpad(torch.convolution(pixels, weight, None, *options))

    def _own_images(self) -> Tensor:
        """``[N, C, *space]``: the input, in the layout in which the device convolves it without converting."""
        if not self.input.is_cpu:
            return self._as_batch(self.input[None])
        return self._cached("images", lambda: with_channels(self._as_batch(self.input[None]), 1, last=True))

    def _as_batch(self, stack: Tensor) -> Tensor:
        """``[V, N, C, *space] -> [V * N, C, *space]``."""
        return stack.flatten(0, 1) if self._batched else stack

    def _as_stack(self, folded: Tensor, columns: int) -> Tensor:
        return torch.unflatten(folded, 0, (columns, self.input.shape[0])) if self._batched else folded

    def _split_filters(self, outputs: Tensor, columns: int) -> Tensor:
        """``[V, *output.shape]``, from the output for V weights that stood side by side within each group."""
        stack = torch.unflatten(outputs, 1, (self.groups, columns, -1)).movedim(2, 0).flatten(2, 3)
        return stack if self._batched else stack[:, 0]

    def _by_sample(self, stack: Tensor) -> Tensor:
        """The stack as ``[V, N, 1, C, *space]``, with N = 1 for an input without a batch axis."""
        return stack[:, :, None] if self._batched else stack[:, None, None]

    def _pixels(self, stack: Tensor, stacked: bool, dtype: torch.dtype) -> OuterOperand:
        spare = self._spare(stack) if stacked and not self._transposed else None
        return OuterOperand(self._by_sample(stack).movedim(3, -1), stacked, dtype, self.groups, spare)

    def _patches(self, stack: Tensor, stacked: bool, dtype: torch.dtype) -> Patches:
        window, margins = self._geometry
        if margins:
            stack = self._as_stack(self._pad(self._as_batch(stack)), len(stack))
        return Patches(self._by_sample(stack), stacked, dtype, self.groups, window)


@register_by_nodes(nn.Conv1d, nn.Conv2d, nn.Conv3d)
class ConvDerivatives(_SlidingDerivatives):
    """A convolution with any options. An input without a batch axis is one sample."""

    _transposed = False

    def jac_mat_prod(self, mat: Tensor) -> Tensor:
        return self._as_stack(self._slide(self._as_batch(mat), self.weight), len(mat))

    def jac_t_mat_prod(self, mat: Tensor) -> Tensor:
        return self._as_stack(self._slide_back(self._as_batch(mat), self.weight), len(mat))

    def weight_jac_mat_prod(self, mat: Tensor) -> Tensor:
        if len(mat) == 1:
            return self._as_stack(self._slide(self._own_images(), mat[0]), 1)
        filters = rearrange(mat, "column (group out) ... -> (group column out) ...", group=self.groups)
        return self._split_filters(self._slide(self._own_images(), filters), len(mat))

    def weight_block(self, mat: Tensor) -> Block:
        """``g[v, n] = sum over positions t of outer(mat[v, n, :, t], patch t of x[n])``."""
        like = accumulator(mat, self.input)
        pixels, patches = self._pixels(mat, True, like.dtype), self._patches(self.input[None], False, like.dtype)
        return ConvolutionBlock(pixels, patches, self.weight.shape, self._method(len(mat), like))


@register_by_nodes(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
class ConvTransposeDerivatives(_SlidingDerivatives):
    """A transposed convolution with any options. Its output padding follows from the shape of the output."""

    _transposed = True

    def jac_mat_prod(self, mat: Tensor) -> Tensor:
        return self._as_stack(self._slide_back(self._as_batch(mat), self.weight), len(mat))

    def jac_t_mat_prod(self, mat: Tensor) -> Tensor:
        return self._as_stack(self._slide(self._as_batch(mat), self.weight), len(mat))

    def weight_jac_mat_prod(self, mat: Tensor) -> Tensor:
        filters = rearrange(mat, "column channel out ... -> channel (column out) ...")
        return self._split_filters(self._slide_back(self._own_images(), filters), len(mat))

    def weight_block(self, mat: Tensor) -> Block:
        """``g[v, n] = sum over input positions t of outer(x[n, :, t], patch t of mat[v, n])``."""
        like = accumulator(mat, self.input)
        pixels, patches = self._pixels(self.input[None], False, like.dtype), self._patches(mat, True, like.dtype)
        return ConvolutionBlock(pixels, patches, self.weight.shape, self._method(1, like))
