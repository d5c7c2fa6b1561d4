"""Kernels that have no public name."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from backjac._torch.support import private

_Kernel = Callable[..., Tensor]

#: Jᵀ u, from (u, the output, its axis, the input's dtype).
softmax_backward: _Kernel = private("torch.ops.aten._softmax_backward_data.default")
log_softmax_backward: _Kernel = private("torch.ops.aten._log_softmax_backward_data.default")

#: Jᵀ u, from (u, the input).
adaptive_avg_pool2d_backward: _Kernel = private("torch.ops.aten._adaptive_avg_pool2d_backward.default")
adaptive_avg_pool3d_backward: _Kernel = private("torch.ops.aten._adaptive_avg_pool3d_backward.default")

#: A softmax of (scores, axis) that gives zeros for a row of -inf.
safe_softmax: _Kernel = private("torch.ops.aten._safe_softmax.default")

_flatten: _Kernel = private("torch._utils._flatten_dense_tensors")


def flat_copy(tensors: Sequence[Tensor]) -> Tensor:
    """Copy the entries of tensors with one dtype and device into one vector, for the cost of a single call."""
    flat = _flatten(tensors)
    # A single entry counts as contiguous with any stride, but its bytes can be viewed only with a stride of one.
    return flat.clone(memory_format=torch.contiguous_format) if len(tensors) == 1 else flat
