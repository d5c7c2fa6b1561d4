"""The clipped sum of a step. It takes the batched pass only where that has been tested against the definition."""

from __future__ import annotations

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from backjac._tf32 import without_tf32
from backjac._torch.rehearsals import Rehearsal
from backjac.engine import recording, tensors_in, without_listeners
from backjac.errors import BackjacError, CoupledSamplesError, SlowPathWarning
from backjac.privacy._chance import drawn_outside_torch, seeded
from backjac.privacy._layout import Layout
from backjac.privacy._passes import NotBatched, OddSamples, Passes, Sum, UnknownFactors, Untested, cause_of
from backjac.privacy._state import Slot, State, Values, refuse_weight

PROBES = 8  #: items of the data set that every test begins with
_ALONE = 4  #: items of a batch that a test runs alone
_RETEST = 100  #: steps after which everything is tested again
_ALL_CLIPPED = 1e-6  #: a bound that leaves only the gradients' directions


class Clipper:
    """Adds up the samples' own gradients, each clipped to ``bound``, and leaves nothing of them in the model.

    Args:
        probes: Gives some items of the data set.
    """

    def __init__(
        self,
        layout: Layout,
        loss: Callable[[Any], Any],
        collate: Callable[[list[Any]], Any],
        bound: float,
        probes: Callable[[], list[Any]],
        micro_batch_size: int,
    ) -> None:
        self._layout, self._passes, self._bound = layout, Passes(layout, loss, collate), bound
        self._probes, self._size = probes, micro_batch_size
        self._may_pad = collate is not torch.utils.data.default_collate
        self._steps, self._has_warned, self._is_slow = 0, False, False
        self._tested: set[Hashable] = set()
        self._free: set[Slot] = set()
        self._state: State
        self._changes: Values | None = None

    def step(self, micro_batches: Iterable[Sequence[Any]]) -> Sum:
        """The `Layout.stored` sum of this rank's samples."""
        has_values = self._layout.devices[0].type != "meta"
        is_due = has_values and self._steps % _RETEST == 0
        self._passes.denominators.next_step()
        with without_listeners(), torch.enable_grad():
            self._state, self._passes.guard = self._state_of(*self._passes.whole.children()), self._undone
            if is_due:
                self._test_state(probes := self._probes())
            with recording(self._passes.whole):
                if is_due:
                    self._is_slow, self._tested = False, set()
                    self._clipped(probes[: self._size], is_test=True)
                self._changes, total = None, Sum.of_nothing()
                for items in micro_batches:
                    total = total.plus(self._clipped(items))
                if not total.gradients or self._changes is None:  # an empty batch must not show in a counter
                    self._alone(self._probes()[:1] if self._free else [], self._bound)
                    total = total if total.gradients else total._replace(gradients=self._layout.stored({}))
        self._move_on()
        self._steps += 1
        del self._state
        return total

    def _clipped(self, items: Sequence[Any], is_test: bool = False) -> Sum:
        if self._is_slow or min(self._layout.in_step(len(items))) < 2:
            return self._alone([] if is_test else items, self._bound)
        try:
            return self._batched(items)
        except OddSamples:
            pass
        except CoupledSamplesError as error:
            if not self._steps:
                raise CoupledSamplesError(
                    f"{cause_of(error)}. Private training needs samples that do not affect each other. Remove the "
                    "statistic of the batch, or call .eval() on its layer. With micro_batch_size=1, each runs alone."
                ) from None
            self._slow_down(f"they have begun to affect each other ({cause_of(error)})")
        except NotBatched as reason:
            self._slow_down(str(reason))
        return self._alone(items, self._bound)

    def _batched(self, items: Sequence[Any]) -> Sum:
        is_ragged = self._may_pad and len(set(map(_extent, items))) > 1
        kind = len(items) > PROBES, len(items) >= _ALONE, is_ragged
        is_meta = self._layout.devices[0].type == "meta"

        def batched(items: Sequence[Any]) -> Sum:
            return self._passes.batched(items, self._bound, lambda size: is_meta or self._is_tested(size, kind))

        try:
            return batched(items)
        except Untested as untested:
            (size,) = untested.args
        except UnknownFactors:
            size = None
        if size is not None:
            self._test_independence(items)
            self._tested.add((size, *kind))
            with contextlib.suppress(UnknownFactors, Untested):  # with chance in it, the graph may be another by now
                return batched(items)
        # These passes show the constants of this step, or tell counts apart that have been equal so far.
        short, *others = sorted(items, key=_extent)
        first = self._alone([short, others.pop()], self._bound)
        if min(self._layout.in_step(len(others))) > 1:
            with contextlib.suppress(UnknownFactors, Untested):
                return first.plus(batched(others))
        return first.plus(self._alone(others, self._bound))

    def _is_tested(self, size: int, kind: tuple[bool, ...]) -> bool:
        """A test on a larger batch, or a ragged one, stands for the simpler ones."""
        return any(size == each[0] and all(a <= b for a, b in zip(kind, each[1:])) for each in self._tested)  # type: ignore[index]

    def _alone(self, items: Sequence[Any], bound: float) -> Sum:
        return self._passes.alone(items, bound, lambda: self._probes()[0])

    def _slow_down(self, reason: str) -> None:
        self._is_slow = True
        if not self._has_warned:
            self._has_warned = True
            message = f"Private training takes the samples one at a time, which is right but slow: {reason}."
            warnings.warn(message, SlowPathWarning, stacklevel=2)

    # ---- the model's state ----

    def _state_of(self, *models: nn.Module) -> State:
        names = {module: name for model in models[::-1] for name, module in model.named_modules()}
        return State(names, self._layout.is_sharded)

    def _move_on(self) -> None:
        """Keep what one pass has changed without regard to the data, such as a counter."""
        for slot, value in (self._changes or {}).items():
            if slot in self._free:
                setattr(*slot, value)

    @contextlib.contextmanager
    def _undone(self) -> Iterator[None]:
        with self._state.undone() as changes:
            yield
        self._state.require_no_statistics(changes, self._free)
        self._changes = changes

    @contextlib.contextmanager
    def _rehearsed(self) -> Iterator[None]:
        """Each pass in such a block meets the same numbers."""
        with seeded(0, self._layout.devices), Rehearsal(self._state.weights, refuse_weight), without_tf32(True):
            yield

    def _test_state(self, probes: Sequence[Any]) -> None:
        def run(items: Sequence[Any]) -> Tensor:
            with self._rehearsed():
                loss: Tensor = self._passes.forward(items).loss
            if not loss.requires_grad:
                raise ValueError("loss(batch) has no gradient. It must call the model, and not detach the result.")
            self._passes.inspect(loss)
            return loss.detach()

        def spare(module: nn.Module) -> None:
            block.enter_context(self._state_of(module).undone())

        with self._state.undone(), contextlib.ExitStack() as block, self._passes.noticing(spare):
            run(probes[: self._size])
        self._state = self._state_of(*self._passes.whole.children())
        batches = [probes[: self._size], *([each] for each in probes[:3])]
        runs = [functools.partial(run, items) for items in batches]
        try:
            self._free = self._state.free_of_data(runs, 100 * min(self._passes.rounding, 1e-4))
        except BackjacError:
            raise
        except (ValueError, RuntimeError, IndexError) as error:
            raise CoupledSamplesError(
                f"The loss runs on a batch, but fails on one item alone: {error}. A sample's gradient is that of its "
                "own loss. Replace BatchNorm by GroupNorm or call .eval() on it, and give squeeze() its axis."
            ) from error

    # ---- independence ----

    def _test_independence(self, items: Sequence[Any]) -> None:
        """Compare a few items with their batch, and the whole batch with its two parts."""
        items = sorted(items, key=_extent)  # padding shows in the shortest
        few, others = [*items[: _ALONE - 1][: len(items) - 1], items[-1]], items[_ALONE - 1 : -1]
        plain, drawn = self._passes.guard, [False]

        @contextlib.contextmanager
        def guard() -> Iterator[None]:
            with plain(), self._rehearsed():
                before = drawn_outside_torch()
                yield
                drawn.append(before != drawn_outside_torch())

        def agree(bound: float, with_norms: bool) -> bool:
            alone = self._alone(few, bound)
            try:
                together = self._passes.batched(few, bound)
            except UnknownFactors:
                if all(self._layout.in_step(bool(alone.norms.all()))):
                    raise
                raise OddSamples() from None
            if not self._agree(alone, together, bound, with_norms):
                return False
            if not any(sizes := self._layout.in_step(len(others))):
                return True
            del alone
            parts = together.plus(self._passes.batched(others, bound) if min(sizes) > 1 else self._alone(others, bound))
            return self._agree(parts, self._passes.batched(items, bound), bound, with_norms)

        self._passes.guard = guard
        try:
            if agree(self._bound, True):
                return
            if any(self._layout.in_step(any(drawn))):
                raise NotBatched("the loss draws from Python's or NumPy's generator, so a batch cannot be tested")
            if agree(_ALL_CLIPPED, False):
                raise NotBatched("in a batch, each sample's loss has a weight that the others decide")
        finally:
            self._passes.guard = plain
        raise CoupledSamplesError(
            "A sample's gradient in a batch is not the one that it has alone: the model, the loss or collate_fn "
            "lets other samples decide something, or reads the padding."
        )

    def _agree(self, first: Sum, second: Sum, bound: float, with_norms: bool) -> bool:
        # The tolerance is wide, since rounding alone may flip a ReLU or a maximum.
        tolerance = min(0.1, self._passes.rounding ** (1 / 3))
        differences = [(value - second.gradients[p]).square().sum() for p, value in first.gradients.items()]
        distance = math.sqrt(sum(float(getattr(each, "full_tensor", lambda: each)()) for each in differences))  # noqa: B023
        size = math.sqrt(sum(self._layout.in_step(float(first.norms.clamp(max=bound).square().sum()))))
        norms, others = first.norms.sort().values, second.norms.sort().values  # a collation may sort the items
        same_norms = bool(((norms - others).abs() <= tolerance * (norms + norms.median())).all())
        return all(self._layout.in_step(distance <= tolerance * size + 1e-30 and (same_norms or not with_norms)))


def _extent(item: Any) -> int:
    """Tells a short item from a long one."""
    if type(item) in (int, float):
        return 1
    if isinstance(item, Tensor) or hasattr(item, "__array_interface__"):
        return math.prod(item.shape)
    if hasattr(item, "values") and hasattr(item, "keys"):
        return sum(map(_extent, item.values()))
    if isinstance(item, tuple | list) and item and not isinstance(item[0], int | float):
        return sum(map(_extent, item))
    return len(item) if isinstance(item, tuple | list | str) else sum(map(Tensor.numel, tensors_in(item)))
