"""The loss over all the data, as a weighted sum over the batches of every rank."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, TypedDict

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from backjac import _optional
from backjac._ranks import Ranks
from backjac.engine import Objective, tensors_in
from backjac.errors import BatchError, NondeterminismError, NonFiniteError
from backjac.jacobians._arguments import Params
from backjac.operators._data import Data, batches_of
from backjac.operators._model import Model
from backjac.operators._reduction import Forward, LossReduction, Stated
from backjac.operators._snapshot import Snapshot

Visit = Callable[[Objective, torch.Generator], None]
"""Gets one batch's share of the loss, and random numbers that are the same for that batch in every pass."""


class Options(TypedDict, total=False):
    """The keywords that every operator takes; see `GGN`."""

    reduction: Stated
    check_deterministic: bool
    progress: bool
    group: dist.ProcessGroup | None


class Problem:
    """A mean gives each batch the weight (its denominator) / (all denominators); a sum gives it 1.

    Args:
        squared: Scale the loss by the square root of the total denominator, so that squares of its per-sample
            gradients are reduced as the loss is.
        generator: The source of the seed of all random numbers.
        ordered: Whether every pass must have the batches in the same order.

    Attributes:
        is_single: Whether this rank has one batch, whose graph is worth keeping.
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
        *,
        reduction: Stated = None,
        check_deterministic: bool = True,
        progress: bool = False,
        group: dist.ProcessGroup | None = None,
        **unknown: Any,
    ) -> None:
        if unknown:
            raise TypeError(
                f"This operator has no argument '{next(iter(unknown))}'. Beside its own, it takes "
                f"{', '.join(Options.__annotations__)}. A damping is an argument of solve and the other methods."
            )
        if isinstance(model, DistributedDataParallel):
            group, model = group or model.process_group, model.module
        self.model = Model(model, lossfunc, params)
        self.ranks, self.progress = Ranks(group, self.model.device), progress
        self._batches, self._stated = batches_of(data), reduction
        self._squared, self._ordered, self._checks = squared, ordered, check_deterministic
        self._seed = _seed_from(generator) + (self.ranks.rank << 22)
        self.is_single = isinstance(self._batches, list) and len(self._batches) == 1
        self._needs_weights = not self.is_single or self.ranks.size > 1 or squared
        self.epoch = 0
        self._state: Snapshot | None = None
        self._watched: list[Tensor] = []
        self._losses: list[float] = []
        self._order: list[float] = []
        self._total, self._slack = 1.0, 0.0

    def refresh(self) -> None:
        """Take the measure of the data again if anything has changed, on any rank."""
        parts = self.model.parts(self._watched)
        if not all(self.ranks.gather(self._state is not None and self._state.holds(parts))):
            self._state = None
            self._survey()
            self._state, self.epoch = Snapshot(self.model.parts(self._watched)), self.epoch + 1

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
        self._agree(self._changes(losses) if self._checks else None)

    def first_visit(self, visit: Visit, description: str, another_follows: bool = False) -> float:
        """A `visit` without `refresh`, for a matrix that is computed once. Multiply what it adds up by the result.

        It serves as the survey too, unless the checks need a second pass to compare with and none follows.
        """
        if self._checks and not another_follows:
            self._survey()
            self.visit(visit, description)
            return 1.0
        self._survey(visit, description)
        return 1 / self._total

    def _hand_over(self, visit: Visit, index: int, batch: Forward, weight: float) -> None:
        batch.objective.grads = [torch.full_like(batch.loss, weight)]
        visit(batch.objective, torch.Generator(self.model.device).manual_seed(self._seed + 2 + index))

    def _survey(self, visit: Visit | None = None, description: str = "Reading the data") -> None:
        """Add up the denominators. Other random numbers than in `visit` let the checks see what depends on them."""
        self._reduction = LossReduction(self.model.lossfunc, self._stated, self.model.sample_axis)
        counts: list[float] = []
        self._losses, self._order, refusal = [], [], None
        try:
            with self._pass(self._seed + self._checks):
                for index, (batch, count) in enumerate(self._forwards(description)):
                    counts.append(count)
                    self._losses.append(count * batch.loss.item())
                    if visit and math.isfinite(self._losses[-1]):
                        self._hand_over(visit, index, batch, count)
                    if not index:
                        self._examine(batch)
            if not all(map(math.isfinite, self._losses)):
                raise NonFiniteError("The loss is NaN or infinite on some batch. Check the parameters and the data.")
        except (ValueError, NonFiniteError, NondeterminismError) as error:
            refusal = error
        self._agree(refusal)
        found = self.ranks.gather((sum(counts), self._reduction.is_mean))
        if not any(count for count, _ in found):
            raise BatchError("The data hold no sample that counts in the loss. Pass at least one.")
        self._total = sum(count for count, _ in found) if any(is_mean for _, is_mean in found) else 1.0

    def _examine(self, batch: Forward) -> None:
        """Note what the forward pass reads and how precise it is, and refuse one that is random."""
        known = set(self.model.parts().tensors)
        self._watched = [leaf for leaf in batch.objective.leaves if leaf not in known]
        self._watched += tensors_in(self._batches) if self.is_single else ()
        self._slack = max(batch.output_rounding ** (2 / 3), batch.inner_rounding / 8)
        if self._checks:
            self.model.check_deterministic(batch)

    def _changes(self, losses: list[float]) -> NondeterminismError | None:
        slack = self._slack * math.fsum(map(abs, self._losses))
        gaps, slacks = zip(*self.ranks.gather((math.fsum(losses) - math.fsum(self._losses), slack)))
        if not abs(sum(gaps)) <= sum(slacks):  # a sampler may move samples between ranks
            return NondeterminismError(
                "The loss over the data differs from one pass to the next, and so would each product. Typical causes: "
                "augmentation, or shuffling together with drop_last or with BatchNorm in training mode. Pass "
                "list(loader) to fix the batches, or check_deterministic=False to accept it."
            )
        self._order = self._order or losses
        if self._ordered and any(abs(a - b) > slack / len(losses) for a, b in zip(losses, self._order)):
            return NondeterminismError(
                "The batches come in another order in each pass, so each product would pair the samples with other "
                "draws. Pass list(loader), or shuffle with PyTorch's random numbers."
            )
        return None

    def _agree(self, refusal: Exception | None) -> None:
        """Raise on every rank if one has to, so that none is left waiting."""
        for found in (refusal, *self.ranks.gather(refusal)):
            if found is not None:
                raise found

    def _forwards(self, description: str | None) -> Iterator[tuple[Forward, float]]:
        """Each batch that counts, with its denominator."""
        shown = self.progress and description is not None and not self.is_single and self.ranks.rank == 0
        for data in _optional.progress(self._batches, shown, description or ""):
            batch = self.model.forward(data)
            if not self._squared and len({owners.samples for owners in batch.objective.outputs.values() if owners}) > 1:
                batch.objective.join_batches()  # as of interior and boundary points; squares would need one denominator
            if count := self._reduction.denominator(batch) if self._needs_weights else 1.0:
                yield batch, count

    @contextlib.contextmanager
    def _pass(self, seed: int) -> Iterator[None]:
        """A loader's own generator is put back too, so that it shuffles in the same way each time."""
        generator = getattr(self._batches, "generator", None)
        with self.model.untouched(seed), self.model.precision(), contextlib.ExitStack() as stack:
            if isinstance(generator, torch.Generator):
                stack.callback(generator.set_state, generator.get_state())
            yield


def _seed_from(generator: torch.Generator | None) -> int:
    """The global generator is only looked at."""
    if generator is None:
        generator = torch.Generator().set_state(torch.get_rng_state())
    return int(torch.randint(1 << 62, (), generator=generator, device=generator.device))
