"""Loss Hessians in closed form."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from backjac.blocks.algebra import widened


def uniform(shape: torch.Size | tuple[int, ...], like: Tensor, generator: torch.Generator | None) -> Tensor:
    """Uniform draws from [0, 1) with the dtype and device of ``like``, on whichever device the generator is."""
    device = like.device if generator is None else generator.device
    return torch.rand(shape, generator=generator, dtype=like.dtype, device=device).to(like.device)


def random_signs(shape: torch.Size | tuple[int, ...], like: Tensor, generator: torch.Generator | None) -> Tensor:
    """Random ±1 with the dtype and device of ``like``. Of all noise with unit variance, its square varies least."""
    return uniform(shape, like, generator).lt_(0.5).mul_(2).sub_(1)


class LossHessian(ABC):
    """The Hessian H of a loss by a tensor, with one block ``weight * S Sᵀ`` for each line of the tensor along `axis`.

    Attributes:
        weights: Each block's weight: the tensor's shape, but with size 1 on `axis`. Roots need them non-negative.
        axis: The axis along which entries interact; None if each entry is a block of its own.
        rank: The number of columns of S.
    """

    weights: Tensor
    axis: int | None = None
    rank: int = 1

    @abstractmethod
    def mat_prod(self, mat: Tensor) -> Tensor:
        """``[V, *shape] -> [V, *shape]``: H v."""

    @abstractmethod
    def root(self, columns: Tensor) -> Tensor:
        """``[len(columns), *shape]``: those columns of ``sqrt(weight) * S``, for all blocks at once."""

    @abstractmethod
    def sample(self, generator: torch.Generator | None) -> Tensor:
        """``[*shape]``: a random s with E[s sᵀ] = H."""


class RecomputedHessian(LossHessian):
    """The Hessian that ``make`` returns, rebuilt for each use, so that only its weights are held in between."""

    def __init__(self, make: Callable[[], LossHessian]) -> None:
        self._make, first = make, make()
        self.weights, self.axis, self.rank = first.weights, first.axis, first.rank

    def mat_prod(self, mat: Tensor) -> Tensor:
        return self._make().mat_prod(mat)

    def root(self, columns: Tensor) -> Tensor:
        return self._make().root(columns)

    def sample(self, generator: torch.Generator | None) -> Tensor:
        return self._make().sample(generator)


class DiagonalHessian(LossHessian):
    """H = diag(``diagonal``), for a loss that is a sum over entries."""

    def __init__(self, diagonal: Tensor) -> None:
        self.weights = widened(diagonal)

    def mat_prod(self, mat: Tensor) -> Tensor:
        return self.weights * mat

    def root(self, columns: Tensor) -> Tensor:
        return self.weights.sqrt().expand(len(columns), *self.weights.shape)

    def sample(self, generator: torch.Generator | None) -> Tensor:
        return random_signs(self.weights.shape, self.weights, generator).mul_(self.weights.sqrt())


class SoftmaxHessian(LossHessian):
    """H = weight * (diag(p) - p pᵀ) along ``axis``, with p = softmax(logits).

    That is the Hessian of every loss ``-sum(t * log p)``, with weight = sum(t). Class weights, ignored labels,
    smoothing, soft targets and the reduction only change t. Nothing here has a size of classes by classes.
    """

    axis: int

    def __init__(self, log_probabilities: Tensor, axis: int, weights: Tensor) -> None:
        self._log_probabilities = log_probabilities
        self.axis, self.weights = axis % log_probabilities.dim(), widened(weights)
        self.rank = max(1, log_probabilities.shape[axis] - 1)

    @functools.cached_property
    def _probabilities(self) -> Tensor:
        return widened(self._log_probabilities).exp()

    def mat_prod(self, mat: Tensor) -> Tensor:
        weighted = self._probabilities * mat
        return weighted.addcmul(self._probabilities, weighted.sum(self.axis + 1, keepdim=True), value=-1) * self.weights

    def root(self, columns: Tensor) -> Tensor:
        # With q = sqrt(p), H = diag(q) (I - q qᵀ) diag(q). The Householder reflection that swaps q with the last
        # unit vector turns the other C - 1 unit vectors into an orthonormal basis of the projector in the middle.
        q = self._probabilities.sqrt().movedim(self.axis, 0)
        classes = torch.arange(len(q), device=q.device).view(-1, *[1] * (q.dim() - 1))
        mirror = (q + (classes == len(q) - 1)) / (1 + q[-1])
        basis = (classes == columns.view(-1, *[1] * q.dim())).to(q.dtype) - q[columns][:, None] * mirror
        return (basis * q).movedim(1, self.axis + 1) * self.weights.sqrt()

    def sample(self, generator: torch.Generator | None) -> Tensor:
        # The gradient for a label drawn from p, by inverting the cumulative distribution.
        p, scale = widened(self._log_probabilities).exp(), self.weights.sqrt()
        cumulative = p.movedim(self.axis, -1).cumsum(-1).contiguous()
        levels = uniform(cumulative[..., :1].shape, p, generator) * cumulative[..., -1:]
        labels = torch.searchsorted(cumulative, levels, right=True).clamp_(max=p.shape[self.axis] - 1)
        return p.mul_(scale).scatter_add_(self.axis, labels.movedim(-1, self.axis), -scale)
