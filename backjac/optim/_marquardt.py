"""One step of Levenberg-Marquardt: raising the damping until a trial is good."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from backjac.linalg import norm
from backjac.optim._damped import DampedSystem, Solver
from backjac.optim._trials import reduction_ratio

_CORRECTIONS = 3  # each costs one call of the closure, and no Jacobian
_MOST_BEND = 0.25  # the longest correction, relative to its step
_LINEAR = 0.01  # the relative error of the linear model up to which it counts as exact
_MOST_DAMPING = 1e30


class Outcome(NamedTuple):
    """How a search ended.

    Attributes:
        step: The accepted step in scaled parameters, or None if no trial was good.
        loss: The loss after the step.
        ratio: The actual over the predicted decrease.
        promise: The decrease that the damped linear model predicted for the whole step.
        damping: Where the next search starts.
        rejections: How often the damping was raised.
    """

    step: Tensor | None
    loss: float
    ratio: float
    promise: float
    damping: float
    rejections: int


@dataclass
class Search:
    """The search for a damping whose step lowers the loss. All steps are in scaled parameters.

    Attributes:
        system: The linear model.
        residual: The flat residual before the step.
        evaluate: Returns the flat residual after a step, or None if that is not finite.
        fraction: How much of each solution is tried.
        size: The norm of the scaled parameters.
        magnitude: About the norm of the terms that the residual is made of, which sets its rounding error.
        eps: The rounding unit of the residual.
    """

    system: DampedSystem
    residual: Tensor
    evaluate: Callable[[Tensor], Tensor | None]
    fraction: float
    size: float
    magnitude: float
    eps: float

    def run(self, damping: float, last_promise: float) -> Outcome | None:
        """Raise the damping until a step is good or none can be. Returns None if even the highest damping fails."""
        loss, least, start = half_square(self.residual), self.eps**2, damping
        rounding = 32 * self.eps * (loss + self.magnitude * math.sqrt(2 * loss / len(self.residual)))
        rejections, growth = 0, 2.0
        while damping <= _MOST_DAMPING:
            if (solve := self.system.solver(damping)) is not None:
                step, image = solve(self.residual)
                promise = half_square(image) + 2 * damping * half_square(step)
                is_flat = promise <= rounding
                if is_flat and not rejections and damping > least:  # perhaps only the damping holds the step back
                    damping = max(damping * 1e-4, least)
                    continue
                predicted = self.fraction * (promise + (1 - self.fraction) * half_square(image))
                step, image = self.fraction * step, self.fraction * image
                if is_flat:
                    reached = half_square(self.evaluate(step))
                    ratio = reduction_ratio(loss - reached, predicted)
                    # The loss cannot judge such a step, but the gradient can: go on for as long as it shrinks.
                    polishes = 0 < promise < 0.9 * last_promise and reached <= loss + rounding
                    if polishes or 0.5 < ratio < 1.5:
                        return Outcome(step, reached, ratio, promise, start, rejections)
                    return Outcome(None, loss, ratio, promise, start, rejections)
                step, reached = self._corrected(solve, step, image, loss - predicted, predicted / 10)
                if (ratio := reduction_ratio(loss - reached, predicted)) > 1e-4:
                    damping *= max(1 / 3, 1 - (2 * min(ratio, 1.0) - 1) ** 3)  # Nielsen's rule
                    return Outcome(step, reached, ratio, promise, max(damping, least), rejections)
            damping, growth, rejections = damping * growth, 2 * growth, rejections + 1
        return None

    def is_repeatable(self) -> bool:
        """Whether a step of zero gives the same residual again. If not, a search that found nothing proves nothing."""
        again = self.evaluate(torch.zeros_like(self.system.weights))
        rounding = math.sqrt(self.eps) * (norm(self.residual) + self.magnitude)
        return again is not None and norm(again - self.residual) <= rounding

    def _corrected(self, solve: Solver, step: Tensor, image: Tensor, aim: float, slack: float) -> tuple[Tensor, float]:
        """Bend a step along the valley until its loss is within ``slack`` of ``aim``. Returns the step and its loss.

        The first correction is the geodesic acceleration of Transtrum and Sethna (2012), measured over the whole step.
        The loss is infinite for a step that is not to be trusted.
        """
        length, best, lowest = norm(step), step, math.inf
        trial, expected = step, self.residual + image
        for attempt in range(1 + _CORRECTIONS):
            residual = self.evaluate(trial)
            if residual is None or not (loss := half_square(residual)) < lowest:
                break
            error = residual - expected
            # A leap beyond the parameters' own size can land where one of them no longer matters, and never return.
            if not attempt and length > self.size and norm(error) > _LINEAR * norm(image):
                break
            best, lowest = trial, loss
            if abs(loss - aim) < slack or attempt == _CORRECTIONS:
                break
            correction, change = solve(error)
            if not norm(correction) <= _MOST_BEND * length:
                return best, lowest if attempt else math.inf
            trial, expected = step + correction, self.residual + image + change
        return best, lowest


def half_square(vector: Tensor | None) -> float:
    """``‖vector‖² / 2``, the loss of a residual. None gives infinity."""
    return math.inf if vector is None else float(vector @ vector) / 2
