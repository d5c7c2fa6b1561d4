"""Solutions and eigenpairs of a symmetric matrix that is known only by its products."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from backjac._optional import require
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


def top_eigenpairs(multiply: Multiply, k: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Values ``[k]``, descending, and vectors ``[P, k]``, by SciPy's Lanczos method on vectors such as ``like``."""
    linalg, random = require("scipy.sparse.linalg", extra="scipy"), require("numpy.random", extra="scipy")
    generator, tolerance = random.default_rng(0), torch.finfo(like.dtype).eps ** 0.7

    def tensor(array: Any) -> Tensor:
        return torch.tensor(array, dtype=like.dtype, device=like.device)

    def lanczos(product: Multiply, count: int) -> tuple[Tensor, Tensor]:
        # Its tolerance is relative to each eigenvalue, which one of zero could never meet. Hence the shift.
        def shifted(array: Any) -> Any:
            return product(tensor(array)).cpu().double().numpy() / scale + array

        matrix = linalg.LinearOperator((len(like), len(like)), shifted, dtype="float64")
        seeded = {"rng": generator} if "rng" in inspect.signature(linalg.eigsh).parameters else {}
        start = generator.standard_normal(len(like))
        values, vectors = linalg.eigsh(matrix, count, which="LA", v0=start, tol=tolerance, **seeded)
        return tensor((values - 1) * scale), tensor(vectors)

    def deflated(vector: Tensor) -> Tensor:
        return multiply(vector) - vectors @ ((values - values[-1] + scale) * (vector @ vectors))

    probe = multiply(tensor(generator.standard_normal(len(like))))
    if not norm(probe):
        return like.new_zeros(k), torch.eye(len(like), k, dtype=like.dtype, device=like.device)
    scale = 2 * norm(multiply(probe / norm(probe)))
    values, vectors = lanczos(multiply, k)
    # From one start, Lanczos sees a repeated eigenvalue once. So look for what is left above the k-th.
    while True:
        values, order = values.topk(k)
        vectors = vectors[:, order]
        if k == 1 or (found := lanczos(deflated, 1))[0] <= values[-1] + tolerance * scale:
            return values, vectors
        values, vectors = torch.cat([values, found[0]]), torch.cat([vectors, found[1]], 1)
