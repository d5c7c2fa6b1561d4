"""From each rank's results of `extract` to those of one process on the joined batch."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Literal

import torch.distributed as dist
from torch import Tensor, nn

from backjac import extensions
from backjac._ranks import Ranks, ranks_of
from backjac._torch.fsdp import refuse_sharded
from backjac.blocks import KroneckerSums
from backjac.errors import BatchError, UnsupportedError
from backjac.extensions.base import Extension, Result, Summed
from backjac.extensions.batches import store_reduced, unreduced_results
from backjac.extensions.kronecker import KroneckerExtension
from backjac.extensions.scaling import DEGREES

__all__ = ["all_reduce"]


def all_reduce(
    model: nn.Module,
    *,
    reduction: Literal["mean", "sum"],
    denominator: float | Tensor | None = None,
    group: dist.ProcessGroup | None = None,
) -> None:
    """Replace the last backward pass's sums, variances and Kronecker factors by those of all ranks' samples.

    Every rank calls it, once, and all get the same values. These belong to the loss ``Σ_r w_r L_r`` of the ranks'
    losses: ``w_r = 1`` under a sum, and ``w_r = d_r / Σ d`` under a mean whose denominator on rank r is ``d_r``.
    Per-sample results, block products and ``.grad`` stay as they are.

    Args:
        model: The model, with or without its `DistributedDataParallel`.
        reduction: How each rank's loss reduces its samples.
        denominator: ``d_r``, or any common multiple of it. By default the number of samples, which is not the
            denominator under ``ignore_index`` or class weights.
        group: By default that of `DistributedDataParallel`, or else all processes. With none, this process is alone.
    """
    if reduction not in ("mean", "sum"):
        raise ValueError(f'reduction must be "mean" or "sum", but got {reduction!r}.')
    if denominator is not None and reduction == "sum":
        raise ValueError('A sum has no denominator. Leave it out, or pass reduction="mean".')
    refuse_sharded(model)
    ranks = ranks_of(model, group)

    kinds = Summed, extensions.Variance, KroneckerExtension
    jobs = [job for job in unreduced_results(model.parameters()) if isinstance(job[1], kinds)]
    samples = jobs[0][2].samples if jobs else 0
    layout = [(tuple(parameter.shape), extension.attribute) for parameter, extension, _ in jobs]
    count = samples if denominator is None else float(denominator)
    layouts, sizes, counts = zip(*ranks.on(next(model.parameters()).device).gather((layout, samples, count)))
    _check(layouts, counts, [extension for _, extension, _ in jobs], reduction)
    weight = 1.0 if reduction == "sum" else count / sum(counts)

    sums = [job for job in jobs if isinstance(job[1], Summed)]
    variances = [job for job in jobs if isinstance(job[1], extensions.Variance)]
    factors = [job for job in jobs if isinstance(job[1], KroneckerExtension)]
    values = [
        *ranks.sum(
            [result.value.detach() * weight ** DEGREES.get(type(extension), 0) for _, extension, result in sums]
        ),
        *_variances([result for _, _, result in variances], weight, samples / sum(sizes), ranks),
        *(_factors(parameter, result.extra, weight, ranks) for parameter, _, result in factors),
    ]
    store_reduced([(*job[:2], value) for job, value in zip([*sums, *variances, *factors], values)])


def _check(layouts: Sequence[object], counts: Sequence[float], asked: Sequence[Extension], reduction: str) -> None:
    """All ranks see the same here, so they raise together."""
    if any(layout != layouts[0] for layout in layouts):
        raise BatchError("The ranks hold different results. Run the same extract on each, with at least one sample.")
    if not asked:
        raise BatchError(
            "There is nothing to reduce. Call all_reduce once after a backward pass under extract, with a sum over "
            "samples, Variance or Kronecker factors among the extensions."
        )
    if not all(0 < count < math.inf for count in counts):
        raise ValueError(f"The denominator must be positive on every rank, but they have {list(counts)}.")
    for extension in asked:
        name = type(extension).__name__
        if isinstance(extension, extensions.KFRA):
            raise UnsupportedError(
                f"{name} of a joined batch does not follow from that of its parts. Use KFAC or KFLR."
            )
        if reduction == "mean" and isinstance(extension, Summed) and type(extension) not in DEGREES:
            raise UnsupportedError(
                f'{name} cannot be rescaled to a mean over all ranks. Use a loss with reduction="sum".'
            )


def _variances(results: Sequence[Result], weight: float, share: float, ranks: Ranks) -> list[Tensor]:
    """The mean of the ranks' variances plus the variance of their means, which cancels no digits."""
    means = [result.extra * (weight / result.samples) for result in results]
    overall = ranks.sum([mean * share for mean in means])
    parts = [
        (result.value.detach().to(mean.dtype) * weight**2 + (mean - centre).square()) * share
        for result, mean, centre in zip(results, means, overall)
    ]
    return ranks.sum(parts)


def _factors(parameter: Tensor, sums: KroneckerSums, weight: float, ranks: Ranks) -> list[Tensor]:
    """The gradient factor carries the scale of the loss. Ranks may differ in how they used the parameter, if at all."""
    joined = functools.reduce(KroneckerSums.joined, ranks.each(sums.scaled(weight), parameter.device))
    return joined.factors()
