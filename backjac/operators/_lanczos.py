"""Lanczos methods for a symmetric matrix A that is known by its products. All vectors stay on their device."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from backjac.errors import ConvergenceWarning, NonFiniteError
from backjac.operators.solvers import Multiply, norm

_MAX_RESTARTS = 1000


def top_eigenpairs(multiply: Multiply, k: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Values ``[k]``, descending, and vectors ``[P, k]``, for flat vectors such as ``like``."""
    generator, tolerance = torch.Generator(like.device).manual_seed(0), torch.finfo(like.dtype).eps ** 0.7
    values, vectors, scale = _restarted(multiply, k, like.new_empty(0, len(like)), 0.0, tolerance, generator)
    if not scale:
        return like.new_zeros(k), torch.eye(len(like), k, dtype=like.dtype, device=like.device)
    # From one start, Lanczos sees a repeated eigenvalue once. So look for what is left above the k-th.
    while k > 1:
        value, vector, scale = _restarted(multiply, 1, vectors, scale, tolerance, generator)
        if value <= values[-1] + tolerance * scale:
            break
        values, order = torch.cat([values, value]).topk(k)
        vectors = torch.cat([vectors, vector])[order]
    return values.to(like), vectors.mT


def basis_size(k: int) -> int:
    """How many vectors the search for k eigenpairs holds."""
    return max(2 * k + 8, 24)


def _restarted(
    multiply: Multiply, k: int, known: Tensor, scale: float, tolerance: float, generator: torch.Generator
) -> tuple[Tensor, Tensor, float]:
    """Thick-restart Lanczos (Wu and Simon, 2000), orthogonal to the rows of ``known``.

    Returns:
        The top values ``[k]``, their vectors ``[k, P]``, and ``scale`` raised to the norm of A as far as it has shown.
    """
    size, eps = basis_size(k), torch.finfo(known.dtype).eps
    basis = known.new_empty(size + 1, known.shape[1])
    projected = torch.zeros(size + 1, size, dtype=torch.float64, device="cpu")

    def orthogonalized(vector: Tensor, count: int) -> Tensor:
        for _ in range(2):  # the second time removes the rounding of the first
            vector = vector - (basis[:count] @ vector) @ basis[:count] - (known @ vector) @ known
        return vector

    def random_direction(count: int) -> Tensor:
        vector = orthogonalized(torch.empty_like(basis[0]).normal_(generator=generator), count)
        return vector / norm(vector)

    def ritz_vectors(coordinates: Tensor) -> Tensor:
        rows = basis.new_empty(coordinates.shape[1], basis.shape[1])
        for row, column in zip(rows, coordinates.to(basis).mT):  # a product of two matrices may be rounded to TF32
            torch.mv(basis[: len(column)].mT, column, out=row)
        return rows

    basis[0], kept = random_direction(0), 0
    for _ in range(_MAX_RESTARTS):
        for count in range(kept + 1, size + 1):
            vector = multiply(basis[count - 1])
            alpha, vector = float(vector @ basis[count - 1]), orthogonalized(vector, count)
            beta = _finite(norm(vector))
            scale = max(scale, abs(alpha), beta)
            beta = beta if beta > eps * scale else 0.0
            basis[count] = vector / beta if beta else random_direction(count)
            # The other entries follow from symmetry. Measured anew, they would bring the rounding of a bfloat16
            # product back into pairs that have converged. eigh reads the lower triangle.
            projected[count - 1, count - 1], projected[count, count - 1] = alpha, beta
            if count >= k and (size - count) % (1 + k // 16) == 0:
                values, coordinates = (each.flip(-1) for each in torch.linalg.eigh(projected[:count, :count]))
                residual = beta * float(coordinates[-1, :k].abs().max())
                if residual <= tolerance * scale:
                    return values[:k], ritz_vectors(coordinates[:, :k]), scale
        kept = (size + k) // 2
        basis[:kept], basis[kept] = ritz_vectors(coordinates[:, :kept]), basis[size]
        projected.zero_().diagonal()[:kept] = values[:kept]
        projected[kept, :kept] = beta * coordinates[-1, :kept]
    message = (
        f"eigenpairs stopped at a relative residual of {residual / scale:.1e}, above {tolerance:.1e}. The wanted "
        "eigenvalues lie too close together, as those near zero often do. Use spectral_density to see them."
    )
    warnings.warn(message, ConvergenceWarning, stacklevel=7)
    return values[:k], basis[:k].clone(), scale


def lanczos(multiply: Multiply, rows: Tensor, reorthogonalize: bool) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The three-term recurrence, from each of the ``rows`` ``[K, P]``, which ``multiply`` takes together.

    Yields:
        For each product, the unit vectors ``[K, P]`` and the next entries ``[K]`` on and beside the diagonal of the
        tridiagonal matrices. A row that has exhausted its Krylov space gives zeros, until all have.
    """
    beta, previous, scale = _norms(rows), torch.zeros_like(rows), rows.new_zeros(len(rows))
    basis: list[Tensor] = []
    while beta.any():
        current = rows / beta.where(beta > 0, math.inf)[:, None]
        rows = multiply(current).addcmul(previous, beta[:, None], value=-1)
        alpha = torch.linalg.vecdot(rows, current)
        rows.addcmul_(current, alpha[:, None], value=-1)
        if reorthogonalize:
            basis.append(current)
            for earlier in basis:
                rows.addcmul_(earlier, torch.linalg.vecdot(rows, earlier)[:, None], value=-1)
        beta, previous = _norms(rows), current
        scale = torch.stack([scale, alpha.abs(), beta]).amax(0)
        beta = beta.where(beta > 8 * torch.finfo(rows.dtype).eps * scale, 0)
        yield current, alpha, beta


def quadrature(multiply: Multiply, probes: Tensor, steps: int, reorthogonalize: bool) -> tuple[Tensor, Tensor]:
    """Gauss's nodes and weights for the spectrum as the ``probes`` ``[K, P]`` see it. Each one's weights sum to 1."""
    entries = [found[1:] for found in itertools.islice(lanczos(multiply, probes, reorthogonalize), steps)]
    alphas, betas = (torch.stack(each, 1).cpu() for each in zip(*entries))
    lengths = 1 + (betas[:, :-1] > 0).sum(1)
    rules = [_tridiagonal_eigh(alpha[:length], beta[:length]) for alpha, beta, length in zip(alphas, betas, lengths)]
    return torch.cat([nodes for nodes, _ in rules]), torch.cat([vectors[0].square() for _, vectors in rules])


def inverse_root(multiply: Multiply, vector: Tensor, rtol: float, max_iter: int) -> tuple[Tensor, float] | None:
    """``A^(-1/2) vector``, and the relative residual of the solve that converges alike. None unless A is positive."""
    steps: list[Sequence[Tensor]] = []
    residual, below = 1.0, 0.0
    for unit, alpha, beta in itertools.islice(lanczos(multiply, vector[None], False), max_iter):
        steps.append((unit[0], alpha, beta))
        if not (pivot := float(alpha) - below) > 0:  # of the tridiagonal matrix's Cholesky decomposition
            return None
        residual, below = residual * float(beta) / pivot, float(beta) ** 2 / pivot
        if residual <= rtol:
            break
    units, alphas, betas = zip(*steps)
    values, vectors = _tridiagonal_eigh(torch.cat(alphas).cpu(), torch.cat(betas).cpu())
    if not values[0] > torch.finfo(vector.dtype).eps * values[-1]:
        return None
    result = torch.zeros_like(vector)
    for unit, coordinate in zip(units, (vectors @ (vectors[0] * values.rsqrt()) * norm(vector)).tolist()):
        result.add_(unit, alpha=coordinate)
    return result, residual


def _tridiagonal_eigh(alpha: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    values, vectors = torch.linalg.eigh((alpha.diag() + beta[:-1].diag(-1)).double())
    return values, vectors


def _norms(rows: Tensor) -> Tensor:
    return rows.new_tensor([_finite(norm(row)) for row in rows])


def _finite(size: float) -> float:
    if not math.isfinite(size):
        raise NonFiniteError("A product with the matrix is NaN or infinite. Check the model, or use a wider dtype.")
    return size
