"""Statistics of the per-sample gradients.

g_n is sample n's share of ``.grad``: it includes the 1/N of a mean, and the g_n sum to ``.grad``.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable

import torch
from torch import Tensor

from backjac._memory import require_room
from backjac.blocks import Block, Moment
from backjac.engine import Objective, Results
from backjac.extensions.base import Extension, PerSample, Result, Subsampled, Summed, require_copies


class BatchGrad(Subsampled, PerSample):
    """``grad_batch``, ``[N, *p.shape]``: every g_n, or those with the indices ``subsampling``."""

    attribute = "grad_batch"

    def __init__(self, subsampling: Iterable[int] | None = None) -> None:
        super().__init__(subsampling)
        self.moments = Moment.DENSE if subsampling is None else Moment.NONE

    def check(self, objective: Objective, columns: int) -> None:
        cheaper = "BatchL2Grad, Variance, BatchDotGrad, ClippedGradSum or BatchGrad(subsampling=...)"
        require_copies(self, objective, self._count(objective), cheaper)

    def reduce(self, parameter: Tensor, block: Block, previous: None) -> Tensor:
        return self._kept(block).dense()[0]


class BatchL2Grad(PerSample):
    """``batch_l2``, ``[N]``: the squared norms ‖g_n‖²."""

    attribute = "batch_l2"
    moments = Moment.NORMS

    def reduce(self, parameter: Tensor, block: Block, previous: None) -> Tensor:
        return block.norms()[0]


class SumGradSquared(Summed):
    """``sum_grad_squared``, ``[*p.shape]``: Σ_n g_n², entry by entry."""

    attribute = "sum_grad_squared"
    moments = Moment.SQUARES

    def reduce(self, parameter: Tensor, block: Block, previous: None) -> Tensor:
        return block.squares()


class Variance(Extension):
    """``variance``, ``[*p.shape]``: mean(g_n²) - mean(g_n)², entry by entry. Biased, and never negative."""

    attribute = "variance"
    moments = Moment.SQUARES | Moment.TOTAL
    _counts_samples = True

    def reduce(self, parameter: Tensor, block: Block, previous: None) -> tuple[Tensor, Tensor]:
        mean = block.total()[0] / block.samples
        return (block.squares() / block.samples).addcmul_(mean, mean, value=-1).clamp_(min=0), mean

    def result(self, parameter: Tensor, value: tuple[Tensor, Tensor], samples: int) -> Result:
        return Result(value[0], samples, value[1].detach(), True)

    def merge(self, old: Result, new: Result) -> Result:
        share, gap = new.samples / (old.samples + new.samples), new.extra - old.extra
        variance = torch.lerp(old.value.to(new.value.dtype), new.value, share) + share * (1 - share) * gap.square()
        return Result(variance, old.samples + new.samples, old.extra + share * gap)


class BatchDotGrad(Extension):
    """``batch_dot``, ``[N, N]``: the inner products ⟨g_n, g_m⟩."""

    attribute = "batch_dot"

    def check(self, objective: Objective, columns: int) -> None:
        for parameter in list(objective.parameters.values())[:1]:
            size = len(objective.parameters) * objective.samples**2 * max(4, parameter.element_size())
            require_room(size, parameter.device, "BatchDotGrad", "Ask for BatchL2Grad instead, or use a smaller batch.")

    def reduce(self, parameter: Tensor, block: Block, previous: None) -> Tensor:
        return block.gram(block)[0, :, 0]


class ClippedGradSum(Summed):
    """``clipped_grad_sum``, ``[*p.shape]``: Σ_n g_n min(1, max_norm / ‖g_n‖), with norms over all parameters.

    ``max_norm`` applies to g_n as scaled, so DP-SGD uses a loss with ``reduction="sum"``. A mean draws a warning.
    """

    attribute = "clipped_grad_sum"
    moments = Moment.NORMS

    def __init__(self, max_norm: float) -> None:
        if not 0 < max_norm <= math.inf:
            raise ValueError(f"max_norm must be a positive number, but got {max_norm!r}.")
        self.max_norm = float(max_norm)

    def check(self, objective: Objective, columns: int) -> None:
        if objective.averages:
            warnings.warn(
                "ClippedGradSum under a mean: each gradient includes the 1/N when it is compared with max_norm. "
                'For DP-SGD, use a loss with reduction="sum".',
                stacklevel=2,
            )

    def reduce(self, parameter: Tensor, block: Block, previous: None) -> Block:
        return block  # still factored; the clipping factors need every parameter's norms

    def finish(self, partials: Results, objective: Objective) -> Results:
        norms = [block.norms()[0] for block in partials.values()]
        squared = torch.stack([each.to(norms[0].device) for each in norms]).sum(0)
        factors = (squared / self.max_norm**2).clamp(min=1).rsqrt()
        return {p: partials.pop(p).weighted_total(factors.to(p.device))[0] for p in list(partials)}
