"""The model, the loss and the curvature that a score is made of, and their forward pass on one batch."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from backjac._messages import differing, shown
from backjac.blocks import Block, DenseBlock, Moment
from backjac.engine import Gradient, Objective, Quantity, Seed, compute, without_autocast
from backjac.errors import CoupledSamplesError, NonFiniteError
from backjac.model import Forward, Loss, Params, by_every_name
from backjac.operators import Kronecker, Operator

OfBlock = Callable[[Tensor, Block], Tensor]  #: a function of a parameter and its per-sample gradients


class _Each(Quantity):
    def __init__(self, function: OfBlock, moments: Moment, seed: Seed) -> None:
        self._function, self.moments, self.seed = function, moments, seed

    def reduce(self, parameter: Tensor, block: Block, previous: Tensor | None) -> Tensor:
        result = self._function(parameter, block)
        return result if previous is None else torch.cat([previous, result], -1)  # the seed's further columns


class Batch:
    """One batch's forward pass. Sample n's own loss is its share of the objective, times ``scales[n]`` if given."""

    def __init__(self, objective: Objective, scales: Tensor | None) -> None:
        self.objective, self.scales, self.samples = objective, scales, objective.samples

    def each(self, function: OfBlock, moments: Moment = Moment.NONE, seed: Seed | None = None) -> list[Tensor]:
        """``function(parameter, block)`` for every parameter, in one sweep. Blocks are not yet `scaled`."""
        (results,) = compute([_Each(function, moments, seed or Gradient())], self.objective)
        return [results[parameter] for parameter in self.objective.parameters.values()]

    def total(self, function: OfBlock, moments: Moment = Moment.NONE, seed: Seed | None = None) -> Tensor:
        """The sum of `each`, on the first parameter's device."""
        total, *terms = self.each(function, moments, seed)
        return sum((term.to(total.device) for term in terms), total)

    def of_rows(self, linear: OfBlock, rows: slice) -> list[Tensor]:
        """Apply ``linear`` to the gradients of the own losses of the samples in ``rows``, for every parameter."""
        return self.each(lambda parameter, block: self.scaled(linear(parameter, block.select(rows)), 0, rows=rows))

    def scaled(self, shares: Tensor, axis: int, power: int = 1, rows: slice = slice(None)) -> Tensor:
        """Turn results for the shares into results for the own losses: times ``scales[rows] ** power`` on ``axis``."""
        if self.scales is None:
            return shares
        scales = self.scales[rows].to(shares).view(-1, *[1] * (shares.dim() - axis - 1))
        return (shares * scales**power).masked_fill_(scales == 0, 0)  # an empty mean is NaN


class _Summed(Batch):
    """A batch of one sample, whose gradient is given as the sum of many samples' gradients."""

    def __init__(self, gradients: dict[Tensor, Tensor]) -> None:
        self._gradients, self.scales, self.samples = gradients, None, 1

    @torch.no_grad()
    @without_autocast()
    def each(self, function: OfBlock, moments: Moment = Moment.NONE, seed: Seed | None = None) -> list[Tensor]:
        return [function(parameter, DenseBlock(total[None])) for parameter, total in self._gradients.items()]


class Losses(Loss):
    """The samples' own losses as functions of ``tensors``, the parameters. A curvature fixes those and their order."""

    def __init__(
        self,
        model: Callable[..., Any],
        lossfunc: Callable[..., Tensor],
        params: Params,
        curvature: Operator | None,
        **options: Any,
    ) -> None:
        if not isinstance(curvature, Operator | None):
            raise TypeError(
                f"curvature must be an instance from backjac.operators, or None, but got {shown(curvature)}."
            )
        known = by_every_name(model.module if isinstance(model, DistributedDataParallel) else model)
        if params is None and curvature is not None and curvature.shapes.keys() <= known.keys():
            params = list(curvature.shapes)
        super().__init__(model, lossfunc, params, **options)
        if curvature is not None:
            self.parameters = _in_order_of(curvature, self.parameters)
        self.tensors, self._largest_checked, self._options = list(self.parameters.values()), 0, options

    @contextlib.contextmanager
    def on(self, data: Any) -> Iterator[Batch]:
        """Run the model on one batch, and yield its `Batch`, which is valid only inside the block."""
        if isinstance(data, _Summed):
            yield data
            return
        with self.model.untouched():
            with self.precision():
                self._check(forward := self.forward(data))
                scales = self.own_scales(forward)
            yield Batch(forward.objective, scales)

    def _check(self, forward: Forward) -> None:
        """Refuse a random model, a loss that couples samples, and a first loss that is not finite."""
        if not self._largest_checked:
            self.check_deterministic(forward)
        if forward.objective.samples > self._largest_checked and (coupling := forward.objective.terms.coupling):
            raise CoupledSamplesError(
                f"The loss compares the samples of a batch through {coupling}, as a contrastive one does, so none has "
                "a loss of its own. Detach the other samples in each one's term, return "
                'backjac.per_sample(terms).sum(), and pass reduction="sum". Make rows that belong together one sample, '
                "with backjac.per_sample(output, ids)."
            )
        self._largest_checked = max(self._largest_checked, forward.objective.samples)
        if self.reduction.is_mean is None and not forward.loss.isfinite() and not forward.is_empty_mean:
            raise NonFiniteError(
                "The loss of the first batch is NaN or infinite, so it does not show whether it is a sum or a mean. "
                'Check the data, or pass reduction="sum" or "mean": only the samples at fault then score NaN.'
            )

    def each(self, batches: Iterable[Any], function: Callable[[Batch], Tensor]) -> Iterator[Tensor]:
        """``function(batch)`` for one batch after another. No graph outlives its turn."""

        def result(data: Any) -> Tensor:
            with self.on(data) as batch:
                return function(batch).to(self.device)

        return map(result, batches)

    def summed(self, batches: Iterable[Any]) -> list[Batch]:
        """A list of one batch with one sample, whose loss is the sum of all the samples' own losses; ``[]`` if none."""
        totals: dict[Tensor, Tensor] = {}

        def add(scales: Tensor | None, parameter: Tensor, block: Block) -> Tensor:
            total = block.total() if scales is None else block.weighted_total(scales.to(block.device, block.dtype))
            totals[parameter] = totals[parameter].add_(total) if parameter in totals else total
            return totals[parameter]

        for data in self.shown(batches, "Summing the queries"):
            with self.on(data) as batch:
                if batch.scales is None or batch.scales.any():  # an empty mean is NaN
                    batch.each(functools.partial(add, batch.scales))
        return [_Summed({parameter: totals[parameter] for parameter in self.tensors})] if totals else []

    def of_queries(self, query_loss: Callable[..., Tensor] | None) -> Losses:
        """These losses with ``query_loss`` as the function. A stated "sum" is dropped, as nothing would check it."""
        if query_loss is None:
            return self
        options = self._options | ({"reduction": None} if self._options.get("reduction") == "sum" else {})
        return Losses(self.model.function, query_loss, self.parameters, None, **options)

    def kronecker(self, batches: list[Any]) -> Kronecker:
        """The empirical Fisher's Kronecker factors on these batches. They need one pass, and no Hessian of the loss."""
        options: Any = self._options | {"group": self.ranks.group, "check_deterministic": False}
        return Kronecker(
            self.model.function, self.model.lossfunc, batches, self.parameters, kind="empirical", **options
        )

    def gradients(self, batches: Iterable[Any], count: int, linear: OfBlock) -> Iterator[list[Tensor]]:
        """A ``linear`` map of the samples' own gradients, for each parameter: at most ``count`` samples at a time."""
        for data in batches:
            rows, samples = slice(0, 0), 1
            while rows.stop < samples:  # A large batch runs again for each part, so that no graph is kept meanwhile.
                with self.on(data) as batch:
                    samples = batch.samples
                    rows = slice(rows.stop, min(rows.stop + count, samples))
                    stacks = batch.of_rows(linear, rows)
                del batch
                yield stacks


def _in_order_of(curvature: Operator, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
    """The parameters in the curvature's order, matched by name. Unnamed ones must be in that order already."""
    is_unnamed = any(all(name.isdigit() for name in names) for names in (parameters, curvature.shapes))
    if parameters.keys() == curvature.shapes.keys():
        parameters = {name: parameters[name] for name in curvature.shapes}
    elif not is_unnamed:
        name = min(parameters.keys() ^ curvature.shapes.keys())
        raise ValueError(
            f"The curvature and the scores must be over the same parameters, but only one has '{name}'. Build it from "
            "the same model, and pass both the same params=."
        )
    if (shapes := [p.shape for p in parameters.values()]) != list(curvature.shapes.values()):
        raise ValueError(
            f"The curvature is over other parameters than the chosen ones: {differing(curvature.shapes, shapes)}. Pass "
            "both the same params=."
        )
    if curvature._devices != [p.device for p in parameters.values()]:
        raise ValueError(
            f"The curvature is on {curvature.device}, and not where the parameters are. Load its state_dict with "
            "torch.load(..., map_location=) their device."
        )
    return parameters
