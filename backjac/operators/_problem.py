"""The loss over all the data, as a weighted sum over the batches of every rank."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from backjac import model as models
from backjac._random import RandomState, seed_from
from backjac._trees import tensors_in
from backjac.blocks.algebra import widened
from backjac.engine import Objective, compute, rounding_inside, without_autocast
from backjac.errors import BatchError, NondeterminismError, NonFiniteError
from backjac.extensions.base import Extension, Result
from backjac.model import Data, Forward, Loss, Params, Snapshot, without_repeats

Visit = Callable[[Objective, torch.Generator], None]
"""Gets one batch's share of the loss, and random numbers that are the same for that batch in every pass."""


class Options(models.Options, total=False):
    """The keywords that operators take; see `backjac.operators.GGN`."""

    summed: bool


class Problem(Loss):
    """A mean gives each batch the weight (its denominator) / (all denominators); a sum gives it 1.

    Args:
        squared: Scale the loss by the square root of the total denominator, so that squares of its per-sample
            gradients are reduced as the loss is.
        generator: The source of the seed of all random numbers.
        ordered: Whether every pass must have the batches in the same order.
        summed: Undo a mean, so that each batch has its denominator as its weight.

    Attributes:
        is_single: Whether this rank has one batch, whose graph is worth keeping.
        is_sum: Whether the matrix is known to be that of a sum over the data.
        epoch: Counts how often the model or that batch has changed.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        lossfunc: Callable[..., Tensor],
        data: Data,
        params: Params,
        squared: bool = False,
        generator: torch.Generator | None = None,
        ordered: bool = False,
        /,
        summed: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(model, lossfunc, params, **options)
        self._batches = without_repeats(self.batches(data), self.ranks.size)
        self._squared, self._ordered = squared, ordered
        generator = generator or torch.Generator().set_state(torch.get_rng_state())  # the global one does not advance
        self._seed = seed_from(generator) + (self.ranks.rank << 22)
        self.is_single = isinstance(self._batches, list) and len(self._batches) == 1
        self._needs_weights = not self.is_single or self.ranks.size > 1 or squared or summed
        self._summed = self.is_sum = summed
        self.epoch = 0
        self._state: Snapshot | None = None
        self._watched: list[Tensor] = []
        self._losses: list[float] = []
        self._order: list[float] = []
        self._total, self._slack = 1.0, 0.0

    def refresh(self) -> None:
        """Take the measure of the data again if anything has changed, on any rank."""
        parts = self.parts(self._watched)
        if not all(self.ranks.gather(self._state is not None and self._state.holds(parts))):
            self._state = None
            self._survey()
            self._state, self.epoch = Snapshot(self.parts(self._watched)), self.epoch + 1

    @property
    def fingerprint(self) -> tuple[float, ...]:
        """The batches' losses. Unlike `epoch`, it stays if only something changes that they do not read."""
        return tuple(self._losses)

    def visit(self, visit: Visit, description: str | None) -> None:
        """One pass over this rank's batches, with a progress bar if it has a description. `refresh` comes first."""
        losses = []
        with self._pass(self._seed):
            for index, (batch, count) in enumerate(self._forwards(description)):
                self._hand_over(visit, index, batch, count / (math.sqrt(self._total) if self._squared else self._total))
                losses.append(count * batch.loss.item())
        if self.checks:
            self._check_unchanged(losses)
        if self._state is not None and not self._state.has_outline(parts := self.parts(self._watched)):
            self._state = Snapshot(parts)  # the model counts its calls, or keeps some other note of them

    def first_visit(self, visit: Visit, description: str, another_follows: bool = False) -> float:
        """A `visit` without `refresh`, for a matrix that is computed once. Multiply what it adds up by the result.

        It serves as the survey too, unless the checks need a second pass to compare with and none follows.
        """
        if self.checks and not another_follows:
            self._survey()
            self.visit(visit, description)
            return 1.0
        self._survey(visit, description)
        return 1 / self._total

    def over_ranks(
        self, sums: Mapping[Tensor, Tensor], shape_of: Callable[[Tensor], Sequence[int]] = Tensor.size
    ) -> list[Tensor]:
        """From this rank's sum for each parameter to that of all. A rank without data adds zeros of these shapes."""
        own = [sums[p] if sums else p.new_zeros(shape_of(p)) for p in self.parameters.values()]
        return self.ranks.sum([widened(each) for each in own])

    def _hand_over(self, visit: Visit, index: int, batch: Forward, weight: float) -> None:
        batch.objective.grads = [torch.full_like(batch.loss, weight)]
        visit(batch.objective, torch.Generator(self.device).manual_seed(self._seed + 2 + index))

    def _survey(self, visit: Visit | None = None, description: str = "Reading the data") -> None:
        """Add up the denominators. Other random numbers than in `visit` let the checks see what depends on them."""
        self.forget_reduction()
        counts, self._losses, self._order = [], [], []
        with self.ranks.together(), self._pass(self._seed + 1 if self.checks else self._seed):
            for index, (batch, count) in enumerate(self._forwards(description)):
                counts.append(count)
                self._losses.append(count * batch.loss.item())
                if not math.isfinite(self._losses[-1]):
                    raise NonFiniteError("The loss is NaN or infinite on some batch. Check the parameters and data.")
                if visit:
                    self._hand_over(visit, index, batch, count)
                if not index:
                    self._examine(batch)
        found = self.ranks.gather((sum(counts), self.reduction.is_mean))
        if not any(count for count, _ in found):
            raise BatchError("The data hold no sample that counts in the loss. Pass at least one.")
        is_mean = any(is_mean for _, is_mean in found) and not self._summed
        self._total = sum(count for count, _ in found) if is_mean else 1.0
        self.is_sum = not is_mean and any(each is not None for _, each in found)

    def _examine(self, batch: Forward) -> None:
        """Note what the forward pass reads and how precise it is, and refuse one that is random."""
        known = set(self.parts().tensors)
        self._watched = [leaf for leaf in batch.objective.leaves if leaf not in known]
        self._watched += tensors_in(self._batches) if self.is_single else ()
        outer = max(torch.finfo(tensor.dtype).eps for tensor in (*batch.returned.values(), batch.loss))
        self._slack = max(outer ** (2 / 3), rounding_inside([batch.loss]) / 8)
        self.check_deterministic(batch)

    def _check_unchanged(self, losses: list[float]) -> None:
        slack = self._slack * math.fsum(map(abs, self._losses))
        gaps, slacks = zip(*self.ranks.gather((math.fsum(losses) - math.fsum(self._losses), slack)))
        if not abs(sum(gaps)) <= sum(slacks):  # a sampler may move samples between ranks
            raise NondeterminismError(
                "The loss over the data differs from one pass to the next, and so would each product. Typical causes: "
                "augmentation, or shuffling together with drop_last or with BatchNorm in training mode. Pass "
                "list(loader) to fix the batches, or check_deterministic=False to accept it."
            )
        self._order = self._order or losses
        moved = self._ordered and any(abs(a - b) > slack / len(losses) for a, b in zip(losses, self._order))
        if any(self.ranks.gather(moved)):
            raise NondeterminismError(
                "The batches come in another order in each pass, so each product would pair the samples with other "
                "draws. Pass list(loader), or shuffle with PyTorch's random numbers."
            )

    def _forwards(self, description: str | None) -> Iterator[tuple[Forward, float]]:
        """Each batch that counts, with its denominator."""
        for data in self.shown(self._batches, None if self.is_single else description):
            batch = self.forward(data)
            if not self._squared:
                batch.objective.join_batches()  # as of interior and boundary points; squares would need one denominator
            if count := self.reduction.denominator(batch) if self._needs_weights else 1.0:
                yield batch, count

    @contextlib.contextmanager
    def _pass(self, seed: int) -> Iterator[None]:
        """A loader's own generator is put back too, so that it shuffles in the same way each time."""
        generator = getattr(self._batches, "generator", None)
        with self.whole(), self.model.untouched(), self.precision(), contextlib.ExitStack() as stack:
            stack.enter_context(RandomState(self.devices, seed).borrowed())
            if isinstance(generator, torch.Generator):
                stack.callback(generator.set_state, generator.get_state())
            yield


class Totals:
    """Each parameter's result for all batches, by the extension's own ``merge``.

    Args:
        extension: Gives the extension for a batch, from that batch's random numbers.
    """

    def __init__(self, extension: Callable[[torch.Generator], Extension]) -> None:
        self._extension = extension
        self.results: dict[Tensor, Result] = {}

    def add(self, objective: Objective, generator: torch.Generator) -> None:
        """The `Visit` that adds a batch."""
        extension = self._extension(generator)
        found = compute([extension], objective)[0]
        with without_autocast():
            for parameter, value in found.items():
                new = extension.result(parameter, value, objective.samples)
                old = self.results.get(parameter)
                self.results[parameter] = new if old is None else extension.merge(old, new)

    @property
    def values(self) -> dict[Tensor, Any]:
        return {parameter: result.value for parameter, result in self.results.items()}
