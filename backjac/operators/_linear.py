"""A symmetric linear map as a node of autograd's graph. It is its own derivative, to any order."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.overrides import handle_torch_function, has_torch_function

from backjac._torch.runtime import is_transformed
from backjac.engine import without_autocast
from backjac.errors import ModifiedValueError


class Symmetric:
    """A map S of tensors ``[V, ...]``, which together hold V vectors.

    Args:
        refresh: Comes before each product, and gives another result once the map is another one.
    """

    def __init__(self, multiply: Callable[[list[Tensor]], list[Tensor]], refresh: Callable[[], Hashable]) -> None:
        self._multiply, self._refresh = multiply, refresh
        self._states: set[Hashable] = set()

    def __call__(self, parts: Sequence[Tensor], shift: Tensor | None = None) -> tuple[Tensor, ...]:
        """``S v``. A ``shift`` ``[P]`` says that S is ``(A + diag(shift))⁻¹``, and that the one part is ``[V, P]``."""
        if has_torch_function(parts):  # a mode sees one operation, and nothing of the sweeps inside it
            return handle_torch_function(self, parts, parts, shift)
        if not (is_transformed() or any(map(_is_tracked, parts if shift is None else [*parts, shift]))):
            return tuple(self.apply(parts))
        return _Node.apply(self, shift, *parts)  # type: ignore[no-any-return, no-untyped-call]

    @torch.no_grad()
    @without_autocast()
    def apply(self, parts: Sequence[Tensor]) -> list[Tensor]:
        """``S v``, unrecorded, as long as S is what it was the first time."""
        self._states.add(self._refresh())
        if len(self._states) > 1:
            raise ModifiedValueError(
                "The operator has changed between a product and its backward pass. Call backward() before the "
                "optimizer's step, or build the operator from a copy of the model that stays as it is."
            )
        return self._multiply(list(parts))


class _Node(torch.autograd.Function):
    """For an inverse, ``dx = S (dv - x dshift)``."""

    @staticmethod
    def forward(linear: Symmetric, shift: Tensor | None, *parts: Tensor) -> tuple[Tensor, ...]:
        return tuple(result.detach() for result in linear.apply(parts))  # a view could not be changed in place

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.map = inputs[0]
        kept = (None, None) if inputs[1] is None else (inputs[1], output[0])
        ctx.save_for_backward(*kept)
        ctx.save_for_forward(*kept)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        shift, solution = ctx.saved_tensors
        pulled = ctx.map(grads, shift)
        return None, None if shift is None else -(pulled[0] * solution).sum(0), *pulled

    @staticmethod
    def jvp(ctx: Any, _: None, change: Tensor | None, *tangents: Tensor) -> tuple[Tensor, ...]:
        shift, solution = ctx.saved_tensors
        return ctx.map(tangents if change is None else [tangents[0] - solution * change], shift)  # type: ignore[no-any-return]

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], linear: Symmetric, shift: Tensor | None, *parts: Tensor) -> Any:
        """The batch joins the V vectors."""
        size, pairs = info.batch_size, zip(parts, axes[2:])
        stacks = [part.expand(size, *part.shape) if axis is None else part.movedim(axis, 0) for part, axis in pairs]
        results = linear([stack.flatten(0, 1) for stack in stacks], shift)
        return tuple(result.unflatten(0, (size, -1)) for result in results), 0


def _is_tracked(tensor: Tensor) -> bool:
    return tensor.requires_grad or unpack_dual(tensor).tangent is not None
