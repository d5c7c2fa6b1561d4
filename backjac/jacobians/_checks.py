"""Checks that tensors can be differentiated, have a sample axis, and are used by the output."""

from __future__ import annotations

from torch import Tensor

from backjac.engine import complex_dtype
from backjac.errors import BatchError, UnsupportedError, UnusedInputError


def require_tensor(value: object, what: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{what} must be a tensor, but got {type(value).__name__}.")


def require_real(tensor: Tensor, what: str) -> None:
    require_tensor(tensor, what)
    if tensor.is_complex():
        raise complex_dtype(what)
    if not tensor.is_floating_point():
        raise UnsupportedError(
            f"{what} has the dtype {tensor.dtype}, and only floating-point tensors have derivatives. "
            "Use a floating-point tensor instead: the embeddings for token ids, the logits for predicted classes."
        )


def require_batch(tensor: Tensor, what: str, axis: int = 0) -> None:
    if not -tensor.dim() <= axis < tensor.dim():
        raise BatchError(
            f"{what} has the shape {list(tensor.shape)}, with no axis {axis} to count the samples. Keep one value "
            'for each sample (reduction="none" in a loss), or say where the samples are with batch_dim=.'
        )


def require_same_batch(output: Tensor, input: Tensor) -> None:
    require_batch(output, "The output")
    require_batch(input, "The input")
    if len(output) != len(input):
        raise BatchError(
            f"The output has {len(output)} samples, but the input has {len(input)}. Both need them on their first "
            "axis; the functions that take a model accept another one as batch_dim=."
        )


def require_used(used: bool, output: Tensor, input: Tensor, allow_unused: bool, what: str = "The input") -> None:
    if used or allow_unused:
        return
    if not input.requires_grad:
        cause = f"{what} does not require grad. Call .requires_grad_() on it before the forward pass"
    elif not output.requires_grad:
        cause = "The output does not require grad, so it does not depend on the input. Remove a detach() or no_grad"
    else:
        cause = f"{what} is not in the graph: the output does not depend on it. Pass the very tensor that was used"
    raise UnusedInputError(f"{cause}, or pass allow_unused=True for zeros.")
