"""Fitting a stack of vectors ``[V, *shape]`` to a tensor's shape, dtype and device."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from backjac._torch import Layout

Stacks = dict[int, Tensor]  #: a stack for some of a step's slots or outputs. A missing entry is zero.


def unbroadcast(stack: Tensor, layout: Layout) -> Tensor:
    """Sum a stack over the axes that its tensor was broadcast along, and give it that tensor's dtype and device."""
    if stack.shape[1:] != layout.shape:
        padded = (len(stack), *[1] * (stack.dim() - 1 - len(layout.shape)), *layout.shape)
        stack = stack.sum_to_size(padded).reshape(len(stack), *layout.shape)
    fits = stack.dtype is layout.dtype and stack.device == layout.device
    return stack if fits else stack.to(layout.device, layout.dtype)


def shaped(stack: Tensor, shape: torch.Size) -> Tensor:
    return stack if stack.shape[1:] == shape else stack.reshape(stack.shape[0], *shape)


def aligned(stack: Tensor, rank: int) -> Tensor:
    """``stack`` with axes of size 1 inserted, so that its vectors broadcast against a tensor of that rank."""
    missing = rank + 1 - stack.dim()
    return stack[(slice(None), *[None] * missing)] if missing else stack


def expanded(stack: Tensor, layout: Layout) -> Tensor:
    """Expand the vectors of an `aligned` stack to the shape of ``layout``, and give them its dtype and device."""
    if stack.shape[1:] != layout.shape:
        stack = stack.expand(stack.shape[0], *layout.shape)
    fits = stack.dtype is layout.dtype and stack.device == layout.device
    return stack if fits else stack.to(layout.device, layout.dtype)


def by_column(function: Callable[[Tensor], Tensor], stack: Tensor) -> Tensor:
    return function(stack[0])[None] if len(stack) == 1 else torch.stack([function(column) for column in stack])
