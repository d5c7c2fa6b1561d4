"""Trying steps out, which leaves no trace until one is taken."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from backjac.optim._base import all_finite


class Trials:
    """Evaluates a closure at steps from where the parameters are now. A step is one vector for all of them.

    Args:
        closure: Returns a tensor. It runs in grad mode, as it may differentiate.
        parameters: Those that move.
        replay: The context of each evaluation.
    """

    def __init__(
        self,
        closure: Callable[[], Tensor],
        parameters: Sequence[Tensor],
        replay: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        self._closure, self._parameters, self._replay = closure, parameters, replay
        self._start = [parameter.detach().clone() for parameter in parameters]

    def evaluate(self, step: Tensor) -> Tensor | None:
        """The closure's result after ``step``; None if that, or a parameter, would not be finite."""
        values = self._moved(step)
        if not all_finite(values):
            return None
        try:
            self._substitute(values)
            with self._replay(), torch.enable_grad():
                result = self._closure().detach().clone()  # it may be a view of a parameter
        finally:
            self._substitute(self._start)
        return result if all_finite([result]) else None

    def take(self, step: Tensor) -> None:
        """Move the parameters for good."""
        for parameter, value in zip(self._parameters, self._moved(step)):
            parameter.detach().copy_(value)
        torch.clear_autocast_cache()

    def _moved(self, step: Tensor) -> list[Tensor]:
        parts = unflatten(step, self._start)
        return [(start + part.to(start.device)).to(start.dtype) for start, part in zip(self._start, parts)]

    def _substitute(self, values: Sequence[Tensor]) -> None:
        # Through .data, the graph of the first evaluation stays valid: it is used only with the start in place.
        for parameter, value in zip(self._parameters, values):
            parameter.data.copy_(value)
        torch.clear_autocast_cache()  # or an enclosing autocast block would go on with its copies of the weights


def flatten(tensors: Sequence[Tensor], like: Tensor) -> Tensor:
    """All entries in one vector, with the dtype and device of ``like``."""
    return torch.cat([tensor.detach().reshape(-1).to(like) for tensor in tensors])


def unflatten(vector: Tensor, likes: Sequence[Tensor]) -> list[Tensor]:
    """Views of the vector's parts, in the shapes of ``likes``."""
    return [
        part.view(like.shape) for part, like in zip(vector.split_with_sizes([like.numel() for like in likes]), likes)
    ]
