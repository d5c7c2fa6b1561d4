"""Dropout, with the mask that the forward pass drew."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from backjac.derivatives.activations import ElementwiseDerivatives
from backjac.derivatives.base import Derivatives
from backjac.derivatives.registry import register_by_nodes
from backjac.errors import ModifiedValueError, UnsupportedError

_REMEDY = "Leave out output=, so that derivatives_of makes the call itself and keeps the mask."


@register_by_nodes(nn.Dropout)
class DropoutDerivatives(ElementwiseDerivatives):
    """J = diag(mask) / (1 - p) in training, and I in evaluation.

    In a pass, this class is not used: the layer is a `Product` with its mask, or on a GPU a fused node of autograd.
    """

    reads_input = False

    def __init__(self, module: Any, input: Tensor, output: Tensor) -> None:
        super().__init__(module, input, output)
        self._rate = module.p if module.training else 0.0  # the module may change mode before a product
        self._mask: Tensor | None = None

    @classmethod
    def from_forward(cls, module: Any, x: Tensor, forward: Callable[[Tensor], Tensor]) -> Derivatives:
        # What is drawn depends on the input's shape and layout alone, so ones draw the mask that x would.
        mask = forward(torch.ones_like(x))
        derivatives = cls(module, x, x * mask)
        derivatives._mask = mask
        return derivatives

    def validate(self) -> None:
        if self._mask is not None:
            return
        x, y, mask = self.input, self.output, self.slope(self.input)
        overwritten = y.is_meta or y.data_ptr() == x.data_ptr()
        if not overwritten and not torch.allclose(x * mask, y, rtol=4 * torch.finfo(y.dtype).eps, equal_nan=True):
            raise ModifiedValueError(
                "This output is not what this Dropout makes of x: since the call, one of the two was changed in "
                f"place, or the layer's mode or rate was. {_REMEDY}"
            )

    def slope(self, x: Tensor) -> Tensor:
        if self._mask is None:
            with torch.no_grad():
                self._mask = self._recovered_mask()
        return self._mask

    @property
    def _shared_axes(self) -> tuple[int, ...]:
        """The axes along which entries are dropped together."""
        return ()

    def _recovered_mask(self) -> Tensor:
        x, y = self.input, self.output
        if self._rate in (0, 1) or y.is_meta:
            return torch.full_like(y, 1 - self._rate)
        # A zero or a NaN looks the same kept or dropped, and in place every dropped entry has become one.
        telling = (x != 0) & x.isfinite()
        kept = telling & (y != 0)
        if axes := self._shared_axes:
            telling, kept = telling.any(axes, keepdim=True), kept.any(axes, keepdim=True)
        if telling.all():
            return (kept.to(y.dtype) / (1 - self._rate)).expand_as(y)
        return self._mask_in_graph()

    def _mask_in_graph(self) -> Tensor:
        node: Any = self.output.grad_fn
        ones = torch.ones_like(self.output)
        if node is not None and node.name().startswith("Squeeze"):  # channel dropout of an unbatched input
            node, ones = node.next_functions[0][0], ones[None]
        if node is None or node.name() not in ("MulBackward0", "NativeDropoutBackward0"):
            raise UnsupportedError(
                "The mask of this Dropout call cannot be recovered: where its input is zero the output does not "
                f"show it, and the output's autograd graph does not hold it. {_REMEDY}"
            )
        try:
            mask = node(ones)
        except RuntimeError as error:
            raise ModifiedValueError(f"A backward pass has freed the mask of this Dropout call. {_REMEDY}") from error
        return torch.reshape(mask[0] if isinstance(mask, tuple) else mask, self.output.shape)


@register_by_nodes(nn.Dropout2d)
class ChannelDropoutDerivatives(DropoutDerivatives):
    """Dropout of whole channels.

    In a pass, this class is not used: the layer is a `Product` with its mask.
    """

    @property
    def _batched(self) -> bool:
        return True  # Dropout2d reads [C, H, W] as [N, C, L]

    @property
    def _shared_axes(self) -> tuple[int, ...]:
        return tuple(range(1 + self._batched, self.input.dim()))


@register_by_nodes(nn.Dropout1d)
class _Dropout1d(ChannelDropoutDerivatives):
    @property
    def _batched(self) -> bool:
        return self.input.dim() == 3


@register_by_nodes(nn.Dropout3d)
class _Dropout3d(ChannelDropoutDerivatives):
    @property
    def _batched(self) -> bool:
        return self.input.dim() == 5
