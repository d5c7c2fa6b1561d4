"""The clipped sum of a step. It takes the batched pass only after a trial has compared that with one pass per item."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from backjac._messages import warn
from backjac.engine import recording, without_listeners
from backjac.errors import CoupledSamplesError, SlowPathWarning
from backjac.privacy._outcomes import ClippedSum, NotBatched, OddSamples, UnknownFactors, Untried
from backjac.privacy._passes import PROBES, Passes, cause_of
from backjac.privacy._trials import FEW, extent, try_independence, try_state

_RETRIAL = 100  #: steps after which everything is tried again


class _Kind(NamedTuple):
    """The size and raggedness of a batch. A trial also covers simpler batches whose passes take the same course."""

    has_few: bool
    has_many: bool
    is_ragged: bool
    is_very_ragged: bool


class Clipper:
    """Adds up the samples' own gradients, each clipped to ``bound``, and leaves nothing of them in the model."""

    def __init__(self, passes: Passes, bound: float) -> None:
        self._passes, self._placement, self._bound = passes, passes.placement, bound
        self._steps, self._has_warned, self._is_slow = 0, False, False
        self._tried: dict[Hashable, list[_Kind]] = {}

    def step(self, micro_batches: Iterable[Sequence[Any]]) -> ClippedSum:
        """The clipped sum of this rank's micro-batches, in the layout of `Placement.stored`."""
        passes = self._passes
        is_due = self._steps % _RETRIAL == 0 and self._placement.has_values
        with without_listeners(), torch.enable_grad(), passes.step():
            if is_due:
                passes.free = try_state(passes, probes := passes.probes())
            with recording(passes.whole):
                if is_due:  # since the first batch may be too small to show anything
                    self._is_slow, self._tried = False, {}
                    self._clipped(probes[: self._placement.micro_batch_size], is_wanted=False)
                if passes.free:  # or an empty batch would show in a counter
                    passes.alone(passes.probes()[:1], self._bound)
                total = functools.reduce(ClippedSum.plus, map(self._clipped, micro_batches), ClippedSum.of_nothing())
                total = total if total.gradients else passes.alone([], self._bound)
        self._steps += 1
        return total

    def _clipped(self, items: Sequence[Any], is_wanted: bool = True) -> ClippedSum:
        """The items' clipped sum, in one pass if that is right and else one by one. Unless wanted, only trials run."""
        try:
            if not self._is_slow and min(self._placement.of_shards(len(items))) > 1:
                return self._batched(items, is_wanted)
        except OddSamples:
            pass
        except NotBatched as reason:
            self._slow_down(str(reason))
        except CoupledSamplesError as error:
            if not self._steps:
                raise CoupledSamplesError(
                    f"{self._named(cause_of(error))}. Private training needs samples that do not affect each other. "
                    "Remove the operation across the batch, or call .eval() on a BatchNorm that tracks running "
                    "statistics. With micro_batch_size=1, each sample runs alone."
                ) from None
            self._slow_down(f"they have begun to affect each other ({cause_of(error)})")
        return self._passes.alone(items if is_wanted else [], self._bound)

    def _batched(self, items: Sequence[Any], is_wanted: bool) -> ClippedSum:
        passes, bound, untried = self._passes, self._bound, None
        least, *_, most = sorted(map(extent, items))
        kind = _Kind(len(items) >= FEW, len(items) > PROBES, most > least, most > 1.5 * least)

        def is_tried(course: Hashable) -> bool:
            alike = self._tried.get(course, ())
            return not self._placement.has_values or any(all(a >= b for a, b in zip(other, kind)) for other in alike)

        with contextlib.suppress(UnknownFactors):
            try:
                return passes.batched(items, bound, is_tried)
            except Untried as error:
                untried = error.args
        if untried is not None:
            try_independence(passes, items, bound)
            for course in untried:
                self._tried.setdefault(course, []).append(kind)
            with contextlib.suppress(UnknownFactors, Untried):  # with chance in it, the graph may be another by now
                return passes.batched(items, bound, is_tried) if is_wanted else ClippedSum.of_nothing()
        # Two passes alone show this step's constants, or tell counts apart that have been equal so far.
        shortest, *others, longest = sorted(items, key=extent)
        first = passes.alone([shortest, longest], bound)
        if min(self._placement.of_shards(len(others))) > 1:
            with contextlib.suppress(UnknownFactors, Untried):
                return first.plus(passes.batched(others, bound, is_tried))
        return first.plus(passes.alone(others, bound))

    def _named(self, cause: str) -> str:
        """Reword the engine's ``cause`` with the user's module names, which it had prefixed by the model's class."""
        part = f"module '{type(self._placement.model).__name__}"
        return cause.replace(f"{part}.", "module '").replace(f"{part}'", "the model")

    def _slow_down(self, reason: str) -> None:
        """Take the samples one at a time until the next trial, and warn of that once."""
        self._is_slow = True
        if not self._has_warned:
            self._has_warned = True
            cause = self._named(reason)
            warn(f"Private training takes samples one at a time, which is right but slow: {cause}.", SlowPathWarning)
