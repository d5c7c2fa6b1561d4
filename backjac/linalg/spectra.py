"""Eigenpairs, quadrature and roots of a symmetric matrix A, by the Lanczos recurrence."""

from __future__ import annotations

import functools
import itertools

import torch
from torch import Tensor

from backjac.linalg.lanczos import Multiply, advance, lanczos, norm

_MAX_RESTARTS = 1000


def top_eigenpairs(multiply: Multiply, k: int, like: Tensor, rtol: float) -> tuple[Tensor, Tensor, float]:
    """The k largest eigenvalues, descending, their eigenvectors ``[P, k]``, and the largest residual over A's norm.

    ``like`` is any vector ``[P]`` with the dtype and device to work in.
    """
    search = functools.partial(_restarted, multiply, rtol=rtol, generator=torch.Generator(like.device).manual_seed(0))
    values, vectors, scale, residual = search(k, like.new_empty(0, len(like)), like.new_zeros(()))
    if not scale:
        return like.new_zeros(k), torch.eye(len(like), k, dtype=like.dtype, device=like.device), 0.0
    # From one start, Lanczos sees a repeated eigenvalue once. So look for what is left above the k-th.
    while k > 1:
        value, vector, scale, left = search(1, vectors, scale)
        if value <= values[-1] + rtol * float(scale):
            break
        values, order = torch.cat([values, value]).topk(k)
        vectors, residual = torch.cat([vectors, vector])[order], max(residual, left)
    return values.to(like), vectors.mT, residual / float(scale)


def basis_size(k: int) -> int:
    """How many vectors the search for k eigenpairs holds."""
    return max(2 * k + 8, 24)


def _restarted(
    multiply: Multiply, k: int, known: Tensor, scale: Tensor, rtol: float, generator: torch.Generator
) -> tuple[Tensor, Tensor, Tensor, float]:
    """Thick-restart Lanczos (Wu and Simon, 2000), orthogonal to the rows of ``known``.

    Returns:
        The top values ``[k]``, their vectors ``[k, P]``, the new `Step.scale`, and the largest residual.
    """
    size = basis_size(k)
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
            step = advance(multiply, basis[count - 1], scale, functools.partial(orthogonalized, count=count))
            alpha, beta, scale = float(step.alpha), float(step.beta), step.scale
            basis[count] = step.following if beta else random_direction(count)
            # The other entries follow from symmetry. Measured anew, they would bring the rounding of a bfloat16
            # product back into pairs that have converged. eigh reads the lower triangle.
            projected[count - 1, count - 1], projected[count, count - 1] = alpha, beta
            if count >= k and (size - count) % (1 + k // 16) == 0:
                values, coordinates = (each.flip(-1) for each in torch.linalg.eigh(projected[:count, :count]))
                residual = beta * float(coordinates[-1, :k].abs().max())
                if residual <= rtol * float(scale):
                    return values[:k], ritz_vectors(coordinates[:, :k]), scale, residual
        kept = (size + k) // 2
        basis[:kept], basis[kept] = ritz_vectors(coordinates[:, :kept]), basis[size]
        projected.zero_().diagonal()[:kept] = values[:kept]
        projected[kept, :kept] = beta * coordinates[-1, :kept]
    return values[:k], basis[:k].clone(), scale, residual


def quadrature(multiply: Multiply, probes: Tensor, steps: int, reorthogonalize: bool) -> tuple[Tensor, Tensor]:
    """Nodes and weights of Gauss quadrature for the spectral density, from ``probes`` ``[K, P]``. Weights sum to K."""
    entries = [(step.alpha, step.beta) for step in itertools.islice(lanczos(multiply, probes, reorthogonalize), steps)]
    alphas, betas = (torch.stack(each, 1).cpu() for each in zip(*entries))
    lengths = 1 + (betas[:, :-1] > 0).sum(1)
    rules = [_tridiagonal_eigh(alpha[:length], beta[:length]) for alpha, beta, length in zip(alphas, betas, lengths)]
    return torch.cat([nodes for nodes, _ in rules]), torch.cat([vectors[0].square() for _, vectors in rules])


def inverse_root(multiply: Multiply, vector: Tensor, rtol: float, max_iter: int) -> tuple[Tensor, float] | None:
    """``A^(-1/2) vector`` and, as its error, the relative residual of ``A x = vector``. None unless A is positive."""
    steps, residual, below = [], 1.0, 0.0
    for unit, _, alpha, beta, _ in itertools.islice(lanczos(multiply, vector), max_iter):
        steps.append((unit, alpha, beta))
        if not (pivot := float(alpha) - below) > 0:  # of the tridiagonal matrix's Cholesky decomposition
            return None
        residual, below = residual * float(beta) / pivot, float(beta) ** 2 / pivot
        if residual <= rtol:
            break
    units, alphas, betas = zip(*steps)
    values, vectors = _tridiagonal_eigh(torch.stack(alphas).cpu(), torch.stack(betas).cpu())
    if not values[0] > torch.finfo(vector.dtype).eps * values[-1]:
        return None
    result = torch.zeros_like(vector)
    for unit, coordinate in zip(units, (vectors @ (vectors[0] * values.rsqrt()) * norm(vector)).tolist()):
        result.add_(unit, alpha=coordinate)
    return result, residual


def _tridiagonal_eigh(alpha: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    values, vectors = torch.linalg.eigh((alpha.diag() + beta[:-1].diag(-1)).double())
    return values, vectors
