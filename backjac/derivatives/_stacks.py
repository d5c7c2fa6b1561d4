"""Kernels for stacks ``[V, ...]``, their memory layout and their precision."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from backjac._memory import empty
from backjac.blocks import cost
from backjac.blocks.algebra import tracked, with_channels


class _Kernels:
    """ATen's kernels, typed as returning a tensor. Naming the overload spares a search at each call."""

    def __getattr__(self, name: str) -> Callable[..., Tensor]:
        overloads = getattr(torch.ops.aten, name)

        def kernel(*args: Any, **options: Any) -> Any:
            return (overloads.grad_input if "grad_input" in options else overloads.default)(*args, **options)

        setattr(self, name, kernel)
        return kernel


aten = _Kernels()


_LOOP_ENTRIES = 2**14  # from this size of one vector on, a fused kernel per vector beats unfused ones per stack


def on_accelerator(tensor: Tensor) -> bool:
    """Whether the tensor is on a device where memory traffic dominates, so a fused kernel beats a cached factor."""
    return not tensor.is_cpu


def fusable(mat: Tensor, saved: Tensor) -> bool:
    """Whether to run one of PyTorch's backward kernels on each vector. Never in grad mode: some have no derivative."""
    worthwhile = len(mat) == 1 or (len(mat) > 1 and saved.numel() >= _LOOP_ENTRIES)
    return worthwhile and mat.dtype == saved.dtype and not torch.is_grad_enabled() and saved.numel() > 0


def by_vector(kernel: Callable[[Tensor], Tensor], mat: Tensor) -> Tensor:
    return kernel(mat[0])[None] if len(mat) == 1 else torch.stack([kernel(vector) for vector in mat])


def memory_order(mat: Tensor) -> tuple[int, ...]:
    """The axes of one vector of the stack, from the slowest in memory to the fastest."""
    return _order_of(mat.stride()[1:])


@functools.lru_cache(maxsize=1024)
def _order_of(strides: tuple[int, ...]) -> tuple[int, ...]:
    axes = range(len(strides))
    return tuple(axes if 0 in strides else sorted(axes, key=lambda axis: -strides[axis]))


def arranged(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    """``tensor``, dense in memory with its axes in that order. No copy if it is so already."""
    if list(order) == sorted(order):
        return tensor.contiguous()
    if order == (0, *range(2, len(order)), 1) and tensor.is_contiguous():
        return with_channels(tensor, 1, last=True)  # faster than a copy
    return from_memory_order(tensor.permute(order).contiguous(), order)


def room_for(mat: Tensor, *operands: Tensor) -> Tensor | None:
    """An uninitialised ``out=`` laid out like ``mat``. None unless that is large, on a CPU and outside autograd."""
    if tracked(mat, *operands) or not cost.worth_a_call(mat.numel(), mat.device):
        return None
    permuted, order = in_memory_order(mat)
    return from_memory_order(empty(permuted.shape, mat), order)


def times(mat: Tensor, factor: Tensor) -> Tensor:
    """``mat * factor``, in the shape and dtype of ``mat``."""
    room = room_for(mat, factor)
    product = mat * factor if room is None else torch.mul(mat, factor, out=room)
    return product if product.dtype == mat.dtype else product.to(mat.dtype)


def in_memory_order(mat: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """The stack with its axes permuted into memory order, so that a kernel keeps its layout, and that permutation."""
    order = (0, *(axis + 1 for axis in memory_order(mat)))
    return mat.permute(order), order


def from_memory_order(permuted: Tensor, order: tuple[int, ...]) -> Tensor:
    """Undo ``permute(order)``."""
    return permuted.movedim(tuple(range(len(order))), order)


def has_channels_last(mat: Tensor, dims: int) -> bool:
    """Whether the axis before the last ``dims`` ones is the fastest in memory."""
    return mat.movedim(-dims - 1, -1).is_contiguous() and not mat.is_contiguous()
