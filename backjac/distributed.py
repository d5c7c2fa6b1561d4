"""Combine the results of `extract` on all ranks into those that one process would get for the joined batch."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from backjac._checks import check_choice
from backjac._ranks import Ranks, ranks_of
from backjac._torch.fsdp import refuse_sharded
from backjac._trees import tensors_in
from backjac.errors import BatchError, UnsupportedError
from backjac.extensions.base import Extension, Pool, Result
from backjac.extensions.results import BatchResults
from backjac.extensions.storage import StoredBatch, stored_on

__all__ = ["all_reduce"]


def all_reduce(
    model: nn.Module,
    *,
    reduction: Literal["mean", "sum"],
    denominator: float | Tensor | None = None,
    group: dist.ProcessGroup | None = None,
) -> None:
    """Replace the last backward pass's sums, variances and Kronecker factors by those of all ranks' samples.

    Every rank must call it once, and all get the same values. These belong to the loss ``Σ_r w_r L_r`` of the ranks'
    losses: ``w_r = 1`` under a sum, and ``w_r = d_r / Σ d`` under a mean whose denominator on rank r is ``d_r``.
    Per-sample results, block products and ``.grad`` stay as they are.

    Args:
        model: The model, with or without its `DistributedDataParallel`.
        reduction: How each rank's loss reduces its samples.
        denominator: ``d_r``, or any common multiple of it. By default it is the number of samples. But if each rank
            made one pass, whose loss divides only by its labels or by one tensor, it is that count.
        group: The process group. By default that of `DistributedDataParallel`, or else all processes, if any.
    """
    check_choice("reduction", reduction, ("mean", "sum"))
    if denominator is not None and reduction == "sum":
        raise ValueError('A sum has no denominator. Leave it out, or pass reduction="mean".')
    refuse_sharded(model)
    ranks = ranks_of(model, group).on(next(model.parameters()).device)

    batches = {batch: _unreduced(batch, model) for batch in stored_on(list(model.parameters()))}
    batches = {batch: results for batch, results in batches.items() if any(results.values.values())}
    layout = [(name, [p.shape for p in each]) for results in batches.values() for name, each in results.values.items()]
    samples = [results.samples for results in batches.values()]
    counts = [float(results.counted if denominator is None else denominator) for results in batches.values()]
    layouts, all_samples, all_counts = zip(*ranks.gather((layout, samples, counts)))
    if denominator is None and any(math.isnan(count) for each in all_counts for count in each):
        all_counts = all_samples
    asked = [extension for results in batches.values() for extension in results.extensions]
    _check(layouts, [count for each in all_counts for count in each], asked, reduction)

    for index, (batch, results) in enumerate(batches.items()):
        if reduction == "mean":
            results = results.scaled(all_counts[ranks.rank][index] / sum(each[index] for each in all_counts))
        pool = _AllRanks(sum(each[index] for each in all_samples), ranks)
        with torch.no_grad():
            batch.rewrite(results.pooled(pool), is_reduced=True)


class _AllRanks(Pool):
    """A pool in which each rank has one part, and gets the whole batch's result."""

    def __init__(self, samples: int, ranks: Ranks) -> None:
        super().__init__(samples)
        self._ranks = ranks

    def sum(self, tensor: Tensor) -> Tensor:
        return self._ranks.sum([tensor])[0]

    def each(self, parts: Sequence[Result]) -> Iterator[Result]:
        return self._ranks.each(parts[0], tensors_in(parts[0].value)[0].device)


def _unreduced(batch: StoredBatch, model: nn.Module) -> BatchResults:
    """The batch's results that are still to be joined, in an order that all ranks share."""
    results, reduced = batch.read(), set(batch.reduced)
    present = set(results.parameters) - reduced
    parameters: list[Tensor] = [p for p in model.parameters() if p in present]
    extensions = [extension for extension in results.extensions if extension._is_pooled]
    found = {extension.attribute: results.values[extension.attribute] for extension in extensions}
    values = {name: {p: each[p] for p in parameters if p in each} for name, each in found.items()}
    return results._replace(extensions=extensions, parameters=parameters, values=values)


def _check(layouts: Sequence[object], counts: Sequence[float], asked: Sequence[Extension], reduction: str) -> None:
    """Raise if the results cannot be combined. All ranks pass the same arguments, so they raise together."""
    if any(layout != layouts[0] for layout in layouts):
        raise BatchError("The ranks hold different results. Run the same extract on each, with at least one sample.")
    if not asked:
        raise BatchError(
            "There is nothing to reduce. Call all_reduce once after a backward pass under extract, with a sum over "
            "samples, Variance or Kronecker factors among the extensions."
        )
    if invalid := [count for count in counts if not 0 < count < math.inf]:
        raise ValueError(f"A rank has the denominator {invalid[0]}. Give each a batch whose denominator is positive.")
    for extension in asked:
        name = type(extension).__name__
        if type(extension).merge is Extension.merge:
            raise UnsupportedError(
                f"{name} of a joined batch does not follow from that of its parts. Use KFAC or KFLR."
            )
        if reduction == "mean" and extension.degree is None:
            raise UnsupportedError(
                f'{name} cannot be rescaled to a mean over all ranks. Use a loss with reduction="sum".'
            )
