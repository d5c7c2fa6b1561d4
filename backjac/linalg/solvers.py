"""Krylov solvers for a symmetric matrix A that is known by its products."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from backjac.linalg.lanczos import Multiply, lanczos, norm


class Iterate(NamedTuple):
    """An approximate solution x of ``A x = b``. Its tensors are never changed afterwards.

    Attributes:
        solution: The vector x, ``[P]``.
        residual: ``b - A x``, as updated by the recurrence, which may drift from the true residual.
        value: ``xᵀ A x / 2 - bᵀ x``, which falls from each iterate to the next.
        flat_direction: A direction of descent d with ``dᵀ A d <= 0``, if one was met, or else None. Such an iterate is
            the last, and repeats the solution before it.
    """

    solution: Tensor
    residual: Tensor
    value: float
    flat_direction: Tensor | None = None


def conjugate_gradients(
    multiply: Multiply, b: Tensor, start: Tensor | None = None, precondition: Multiply | None = None
) -> Iterator[Iterate]:
    """Yield the start, and then one iterate for each product, until the residual vanishes or A proves not positive.

    Args:
        multiply: ``v -> A v``, for flat vectors.
        b: The right-hand side, ``[P]``.
        start: The first iterate, zero by default. Any other costs one product.
        precondition: ``r -> M⁻¹ r``, for a positive definite M that is close to A.
    """

    def iterate(flat_direction: Tensor | None = None) -> Iterate:
        return Iterate(x, residual, -0.5 * float(x @ (b + residual)), flat_direction)

    x, residual = (torch.zeros_like(b), b) if start is None else (start, b - multiply(start))
    direction, previous = torch.zeros_like(b), math.inf
    yield iterate()
    while size := norm(residual):
        # Directions are kept at about unit length, so that no scale of A or b makes their squares underflow.
        unit = residual / size
        guess = unit if precondition is None else precondition(unit)
        overlap = float(unit @ guess) * size
        direction = guess.add(direction, alpha=overlap / previous)
        product = multiply(direction)
        curvature = float(direction @ product)
        if not curvature > 0:
            yield iterate(direction)
            return
        x, residual = x + overlap / curvature * direction, residual - overlap / curvature * product
        previous = overlap
        yield iterate()


def minimal_residuals(multiply: Multiply, b: Tensor) -> Iterator[tuple[Tensor, float]]:
    """MINRES (Paige and Saunders, 1975), for an A that may be indefinite: x and ``‖b - A x‖`` after each product."""
    x = step = earlier_step = torch.zeros_like(b)
    remaining, cosine, sine, below, corner = norm(b), -1.0, 0.0, 0.0, 0.0
    for found in lanczos(multiply, b):
        current, alpha, beta = found.current, float(found.alpha), float(found.beta)
        # The earlier Givens rotations act on the new column of the tridiagonal matrix; one more makes it triangular.
        top, middle, diagonal = corner, cosine * below + sine * alpha, sine * below - cosine * alpha
        corner, below = sine * beta, -cosine * beta
        pivot = math.hypot(diagonal, beta)
        if not pivot > 0:
            return
        cosine, sine = diagonal / pivot, beta / pivot
        step, earlier_step = (current - middle * step - top * earlier_step) / pivot, step
        x, remaining = x + cosine * remaining * step, sine * remaining
        yield x, remaining


def solve(
    multiply: Multiply, b: Tensor, rtol: float, max_iter: int, precondition: Multiply | None
) -> tuple[Tensor, float]:
    """The best x found for ``A x = b``, and its true relative residual."""
    x, residual, size = torch.zeros_like(b), b, norm(b)
    left, budget = size, iter(range(max_iter))
    # A recurrence drifts away from the true residual, so it starts again from there for as long as that helps.
    while left > rtol * size:
        best = torch.zeros_like(b), left
        for step, found in zip(budget, _iterates(multiply, residual, precondition)):
            best = found if found[1] < best[1] else best
            if found[1] <= rtol * size / 2:
                break
            if precondition and step == max_iter - 1:  # Its error falls in every step, while the residual may grow.
                return x + found[0], norm(b - multiply(x + found[0])) / size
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
