"""Solutions of a system with a symmetric matrix that is known only by its products."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from backjac.operators.solvers import Multiply, conjugate_gradients, minimal_residuals, norm


def solve(
    multiply: Multiply, b: Tensor, rtol: float, max_iter: int, precondition: Multiply | None
) -> tuple[Tensor, float]:
    """The best x found for ``A x = b``, and its true relative residual."""
    x, residual, size = torch.zeros_like(b), b, norm(b)
    left, budget = size, iter(range(max_iter))
    # A recurrence drifts away from the true residual, so it starts again from there for as long as that helps.
    while left > rtol * size:
        best = torch.zeros_like(b), left
        for _, found in zip(budget, _iterates(multiply, residual, precondition)):
            best = found if found[1] < best[1] else best
            if found[1] <= rtol * size / 2:
                break
        trial = x + best[0]
        residual, before = b - multiply(trial), left
        if norm(residual) < left:
            x, left = trial, norm(residual)
        if not left < before / 2:
            break
    return x, left / size if size else 0.0


def _iterates(multiply: Multiply, b: Tensor, precondition: Multiply | None) -> Iterator[tuple[Tensor, float]]:
    for iterate in itertools.islice(conjugate_gradients(multiply, b, None, precondition), 1, None):
        if iterate.flat_direction is not None:
            yield from minimal_residuals(multiply, b)
        else:
            yield iterate.solution, norm(iterate.residual)
