"""The Lanczos recurrence, which makes a symmetric matrix A tridiagonal. All vectors stay on their device.

A vector is ``[P]``. Rows ``[K, P]`` run side by side, and ``multiply`` takes them together.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from backjac.errors import NonFiniteError

Multiply = Callable[[Tensor], Tensor]


class Step(NamedTuple):
    """One Lanczos step: ``A current = (earlier vectors) + alpha current + beta following``, for unit vectors.

    Attributes:
        beta: Zero once the Krylov space is exhausted, and then ``following`` is zero too.
        scale: A lower bound on the norm of A: the largest ``|alpha|`` or ``beta`` so far.
    """

    current: Tensor
    following: Tensor
    alpha: Tensor
    beta: Tensor
    scale: Tensor


def advance(multiply: Multiply, current: Tensor, scale: Tensor, orthogonalize: Multiply) -> Step:
    """Take one step. ``orthogonalize`` removes the earlier vectors from ``A current``, and may do that in place."""
    rest = multiply(current)
    alpha = torch.linalg.vecdot(rest, current)
    rest = orthogonalize(rest.addcmul(current, alpha[..., None], value=-1))
    beta = _norms(rest)
    scale = torch.maximum(scale, torch.maximum(alpha.abs(), beta))
    beta = beta.where(beta > 8 * torch.finfo(rest.dtype).eps * scale, 0)
    return Step(current, _divided(rest, beta), alpha, beta, scale)


def lanczos(multiply: Multiply, start: Tensor, reorthogonalize: bool = False) -> Iterator[Step]:
    """Yield one step for each product. A row that has exhausted its Krylov space gives zeros, until all rows have."""
    size = _norms(start)
    basis: list[Tensor] = []
    zero = torch.zeros_like(size)
    step = Step(torch.zeros_like(start), _divided(start, size), zero, size, zero)

    def shortened(vectors: Tensor) -> Tensor:  # before alpha is taken, which keeps more digits (Paige, 1972)
        return multiply(vectors).addcmul(step.current, step.beta[..., None], value=-1)

    def orthogonalize(rest: Tensor) -> Tensor:
        for earlier in basis:
            rest.addcmul_(earlier, torch.linalg.vecdot(rest, earlier)[..., None], value=-1)
        return rest

    while step.beta.any():
        if reorthogonalize:
            basis.append(step.following)
        yield (step := advance(shortened, step.following, step.scale, orthogonalize))


def norm(vector: Tensor) -> float:
    """The Euclidean norm, safe from underflow and overflow of the squares."""
    size = float(torch.linalg.vector_norm(vector))
    if 1e-15 < size < 1e15 or not 0 < (largest := float(vector.abs().max())) < math.inf:
        return size
    return largest * float(torch.linalg.vector_norm(vector / largest))


def _norms(vectors: Tensor) -> Tensor:
    sizes = [norm(row) for row in torch.atleast_2d(vectors)]
    if not all(map(math.isfinite, sizes)):
        raise NonFiniteError("A product with the matrix is NaN or infinite. Check the model, or use a wider dtype.")
    return vectors.new_tensor(sizes).view(vectors.shape[:-1])


def _divided(vectors: Tensor, sizes: Tensor) -> Tensor:
    return vectors / sizes.where(sizes > 0, math.inf)[..., None]
