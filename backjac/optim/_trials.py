"""Trying steps out, which leaves no trace until one is taken, and judging them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from backjac.errors import NondeterminismError
from backjac.optim._tensors import all_finite, flatten, unflatten

Replay = Callable[[], contextlib.AbstractContextManager[None]]
"""Makes the context in which a closure runs again, as the same function of the parameters and without a trace."""

NOT_REPEATABLE = (
    "The closure gave another result for the same parameters, so trials cannot be compared. Draw the batch outside it, "
    "and any random numbers that do not come from PyTorch's global generators."
)


class Trials:
    """Evaluates a closure at steps from where the parameters are now. A step is one vector for all of them.

    Args:
        closure: Returns a tensor. It runs in grad mode, as it may differentiate.
        parameters: The parameters that a step moves.
        replay: The context of each evaluation.
    """

    def __init__(self, closure: Callable[[], Tensor], parameters: Sequence[Tensor], replay: Replay) -> None:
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

    def require_repeatable(self, loss: Tensor) -> None:
        """Raise unless the closure gives ``loss``, that of its first call, again."""
        still = flatten(self._start, self._start[0]).zero_()
        rounding = max(torch.finfo(loss.dtype).eps, 1e-4)  # some kernels are not deterministic
        for _ in range(2):  # the first call may have drawn more random numbers, to initialise a lazy layer
            earlier, again = loss, self.evaluate(still)
            if again is None or torch.allclose(loss := again, earlier, rtol=rounding, atol=0):
                return
        raise NondeterminismError(NOT_REPEATABLE)

    def take(self, step: Tensor) -> None:
        """Add ``step`` to the parameters for good."""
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


def reduction_ratio(actual: float, predicted: float) -> float:
    """The decrease of the loss over the decrease that its model predicted; ``-inf`` if that has no meaning."""
    return actual / predicted if math.isfinite(actual) and 0 < predicted < math.inf else -math.inf


def adapt_damping(damping: float, ratio: float, factor: float, low: float = 0.0, high: float = math.inf) -> float:
    """Marquardt's rule: divide by ``factor`` above a reduction ratio of 3/4, multiply by it below 1/4."""
    if ratio > 0.75:
        damping /= factor
    elif ratio < 0.25:
        damping *= factor
    return min(max(damping, low), high)
