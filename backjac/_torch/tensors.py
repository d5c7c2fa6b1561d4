"""What PyTorch knows of a tensor beside its values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from backjac._torch.support import private

#: Whether two tensors share their storage.
is_alias: Callable[[Tensor, Tensor], bool] = private("torch._C._is_alias_of")

#: Whether a tensor hides a stack, as under ``autograd.grad(is_grads_batched=True)``.
is_batched: Callable[[Tensor], bool] = private("torch._C._functorch.is_legacy_batchedtensor")

#: False for a tensor that only wraps another, as under `torch.vmap`.
has_storage: Callable[[Tensor], bool] = private("torch._C._has_storage")

_is_mapped = private("torch._C._functorch.is_batchedtensor")
_unwrapped = private("torch._C._functorch.get_unwrapped")


def unwrapped(tensor: Tensor) -> Tensor:
    """The whole tensor behind the one row that `torch.vmap` shows. ATen's operators get this one."""
    while _is_mapped(tensor):
        tensor = _unwrapped(tensor)
    return tensor


def grad_fn_of(tensor: Tensor) -> Any:
    """``tensor.grad_fn``, or None where reading it raises, as for some views whose base has changed."""
    try:
        return tensor.grad_fn
    except RuntimeError:
        return None


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that ``tensor`` is a view of, or None."""
    return tensor._base


def version(tensor: Tensor) -> int:
    """How often the tensor has been changed in place."""
    return tensor._version


def stored_values(sparse: Tensor) -> Tensor:
    """The values of a sparse tensor as they are stored, whether it is coalesced or not."""
    return sparse._values() if sparse.is_sparse else sparse.values()
