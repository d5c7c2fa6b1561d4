"""The choices of a truncated Newton step: when CG stops, which iterate is taken, and how much of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from backjac.linalg import Iterate

_SUFFICIENT_DECREASE, _HALVINGS = 1e-2, 12  # of the line search


class Candidate(NamedTuple):
    """An iterate of CG, and the damped quadratic model's value there."""

    step: Tensor
    value: float


def truncate(iterates: Iterator[Iterate], most: int, tolerance: float) -> tuple[list[Candidate], Iterate, int]:
    """Run CG until it stalls. Returns candidates at growing intervals, its last iterate, and the iterations."""
    candidates, values, next_kept = [], [], 1
    for count, iterate in enumerate(iterates):
        values.append(iterate.value)
        window = max(10, count // 10)
        gain = values[max(count - window, 0)] - iterate.value
        stalled = count > window and gain < -iterate.value * window * tolerance
        if stalled or count == most:
            break
        if count == next_kept:
            candidates.append(Candidate(iterate.solution, iterate.value))
            next_kept = math.ceil(1.3 * count)
    earlier = [each for each in candidates if each.step is not iterate.solution]
    return [*earlier, Candidate(iterate.solution, iterate.value)], iterate, count


def best_candidate(
    candidates: Sequence[Candidate], evaluate: Callable[[Tensor], float], start: float
) -> tuple[Candidate, float]:
    """The best candidate and its loss. Goes back from the last while the loss improves or is not below ``start``."""
    best, lowest = candidates[-1], evaluate(candidates[-1].step)
    for candidate in reversed(candidates[:-1]):
        loss = evaluate(candidate.step)
        if loss >= lowest and lowest < start:
            break
        if loss <= lowest:
            best, lowest = candidate, loss
    return best, lowest


def line_search(evaluate: Callable[[float], float], start: float, slope: float) -> float:
    """The first of the sizes 1, 1/2, 1/4, ... at which the loss falls enough (Armijo's rule), or 0."""
    for size in (0.5**halvings for halvings in range(_HALVINGS if slope < 0 else 0)):
        if evaluate(size) < start + _SUFFICIENT_DECREASE * size * slope:
            return size
    return 0.0
