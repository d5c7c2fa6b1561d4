"""Statistics of the per-sample gradients.

g_n is sample n's share of ``.grad``: it includes the 1/N of a mean, and the g_n sum to ``.grad``.
"""

from __future__ import annotations

import torch
from torch import Tensor

from backjac._memory import require_room
from backjac.blocks import Block, Moment
from backjac.engine import Objective
from backjac.engine.backward.quantity import pure
from backjac.extensions.base import Extension, PerSample, Result, Subsampled, Summed, require_copies


class BatchGrad(Subsampled, PerSample):
    """``grad_batch``, ``[N, *p.shape]``: every g_n, or those that ``subsampling`` picks by indices or a mask."""

    attribute = "grad_batch"
    moments = Moment.DENSE

    def check(self, objective: Objective, columns: int) -> None:
        cheaper = "BatchL2Grad, Variance, BatchDotGrad, ClippedGradSum or BatchGrad(subsampling=...)"
        require_copies(self, objective, self._count(objective), cheaper)

    def reduce(self, parameter: Tensor, block: Block, previous: None) -> Tensor:
        return self._kept(block).dense()[0]


class BatchL2Grad(PerSample):
    """``batch_l2``, ``[N]``: the squared norms ‖g_n‖²."""

    attribute = "batch_l2"
    moments = Moment.NORMS

    @pure
    def reduce(self, parameter: Tensor, block: Block, previous: None) -> Tensor:
        return block.norms()[0]


class SumGradSquared(Summed):
    """``sum_grad_squared``, ``[*p.shape]``: Σ_n g_n², entry by entry."""

    attribute = "sum_grad_squared"
    moments = Moment.SQUARES

    @pure
    def reduce(self, parameter: Tensor, block: Block, previous: None) -> Tensor:
        return block.squares()


class Variance(Extension):
    """``variance``, ``[*p.shape]``: the mean of (g_n - mean(g_n))², entry by entry. It is biased."""

    attribute = "variance"
    moments = Moment.VARIANCE | Moment.TOTAL
    _counts_samples = True

    @pure
    def reduce(self, parameter: Tensor, block: Block, previous: None) -> tuple[Tensor, Tensor]:
        return block.variance(), block.total()[0]

    def result(self, parameter: Tensor, value: tuple[Tensor, Tensor], samples: int) -> Result:
        return Result(value[0], samples, value[1].detach(), True)

    def merge(self, old: Result, new: Result) -> Result:
        share, gap = new.samples / (old.samples + new.samples), new.extra / new.samples - old.extra / old.samples
        variance = torch.lerp(old.value.to(new.value.dtype), new.value, share) + share * (1 - share) * gap.square()
        return Result(variance, old.samples + new.samples, old.extra + new.extra)


class BatchDotGrad(Extension):
    """``batch_dot``, ``[N, N]``: the inner products ⟨g_n, g_m⟩."""

    attribute = "batch_dot"

    def check(self, objective: Objective, columns: int) -> None:
        for parameter in list(objective.parameters.values())[:1]:
            size = len(objective.parameters) * objective.samples**2 * max(4, parameter.element_size())
            require_room(size, parameter.device, "BatchDotGrad", "Ask for BatchL2Grad instead, or use a smaller batch.")

    def reduce(self, parameter: Tensor, block: Block, previous: None) -> Tensor:
        return block.gram(block)[0, :, 0]
