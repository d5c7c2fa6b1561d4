"""Statistics of the per-sample gradients.

g_n is sample n's share of ``.grad``: it includes the 1/N of a mean, and the g_n sum to ``.grad``.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from backjac._memory import require_entries
from backjac.blocks import Block, Moment
from backjac.engine import Objective, pure
from backjac.extensions.base import Extension, PerSample, Pool, Pooled, Result, Summed, require_copies
from backjac.extensions.subsampling import Subsampled


class BatchGrad(Subsampled, PerSample):
    """``grad_batch``, ``[N, *p.shape]``: every g_n, or those that ``subsampling`` picks by indices or a mask."""

    attribute = "grad_batch"
    degree = 1
    moments = Moment.DENSE

    def check(self, objective: Objective, columns: int) -> None:
        cheaper = "BatchL2Grad, Variance, BatchDotGrad, ClippedGradSum or BatchGrad(subsampling=...)"
        require_copies(self, objective, self._count_selected(objective), cheaper)

    def reduce(self, parameter: Tensor, block: Block, previous: None) -> Tensor:
        return self._selected(block).dense()[0]


class BatchL2Grad(PerSample):
    """``batch_l2``, ``[N]``: the squared norms ‖g_n‖²."""

    attribute = "batch_l2"
    degree = 2
    moments = Moment.NORMS

    @pure
    def reduce(self, parameter: Tensor, block: Block, previous: None) -> Tensor:
        return block.norms()[0]


class SumGradSquared(Summed):
    """``sum_grad_squared``, ``[*p.shape]``: Σ_n g_n², entry by entry."""

    attribute = "sum_grad_squared"
    degree = 2
    moments = Moment.SQUARES

    @pure
    def reduce(self, parameter: Tensor, block: Block, previous: None) -> Tensor:
        return block.squares()


class Variance(Pooled):
    """``variance``, ``[*p.shape]``: the mean of (g_n - mean(g_n))², entry by entry. It divides by N, not N - 1."""

    attribute = "variance"
    degree = 2
    moments = Moment.VARIANCE | Moment.TOTAL
    _counts_samples = True

    @pure
    def reduce(self, parameter: Tensor, block: Block, previous: None) -> tuple[Tensor, Tensor]:
        return block.variance(), block.total()[0]

    def result(self, parameter: Tensor, value: tuple[Tensor, Tensor], samples: int) -> Result:
        return Result(value[0], samples, value[1].detach())  # with the sum of the gradients

    def _join(self, parts: Sequence[Result], pool: Pool) -> Result:
        """The mean of the parts' variances plus the variance of their means, which cancels no digits."""
        total = pool.sum(functools.reduce(torch.add, [part.extra for part in parts]))
        mean, shares = pool.whole(total) / pool.samples, []
        for variance, samples, own in parts:
            gap = mean.sub(own, alpha=1 / samples)
            shares.append(torch.addcmul(variance, gap, gap).mul_(samples / pool.samples))
        return Result(pool.sum(functools.reduce(Tensor.add_, shares)), pool.samples, total)

    def _scaled(self, result: Result, factor: float) -> Result:
        return super()._scaled(result, factor)._replace(extra=result.extra * factor)


class BatchDotGrad(Extension):
    """``batch_dot``, ``[N, N]``: the inner products ⟨g_n, g_m⟩."""

    attribute = "batch_dot"
    degree = 2

    def check(self, objective: Objective, columns: int) -> None:
        entries = dict.fromkeys(objective.parameters.values(), objective.samples**2)
        require_entries(entries, "BatchDotGrad", "Ask for BatchL2Grad instead, or use a smaller batch.")

    def reduce(self, parameter: Tensor, block: Block, previous: None) -> Tensor:
        return block.gram(block)[0, :, 0]
