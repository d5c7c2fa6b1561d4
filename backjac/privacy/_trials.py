"""Trials that run the model, to check what following the batch cannot prove."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from backjac._messages import quoted
from backjac._shards import whole_tensor
from backjac._tf32 import without_tf32
from backjac._torch.rehearsals import Rehearsal
from backjac._trees import tensors_in
from backjac.errors import BackjacError, CoupledSamplesError
from backjac.privacy._outcomes import ClippedSum, NotBatched, OddSamples, UnknownFactors
from backjac.privacy._passes import Passes
from backjac.privacy._randomness import drawn_outside_torch, seeded
from backjac.privacy._state import Slot, State, refuse_weight

FEW = 4  #: items of a batch that a trial runs alone
_ALL_CLIPPED = 1e-6  #: a bound that leaves only the gradients' directions


def try_state(passes: Passes, items: Sequence[Any]) -> set[Slot]:
    """Refuse a model or a loss that keeps something of these items. Returns the slots that change whatever the data."""

    def run(items: Sequence[Any]) -> Tensor:
        with _rehearsed(passes):
            loss: Tensor = passes.forward(items).loss
        if loss.requires_grad:
            passes.inspect(loss)
        return loss.detach()

    def spare(module: nn.Module) -> None:
        block.enter_context(State([module], passes.placement.is_sharded).undone())

    batch = items[: min(2, passes.placement.micro_batch_size)]
    with passes.state.undone(), contextlib.ExitStack() as block, passes.noticing(spare):
        run(batch)
    passes.note_state()
    if not passes.rounding:
        with passes.state.undone():
            for item in items:  # the loss may skip some
                run([item])
    if not passes.rounding:
        raise ValueError("loss(batch) has no gradient. It must call the model, and not detach the result.")
    passes.collation_repeats = _collation_repeats(passes, items)
    runs = [functools.partial(run, each) for each in (batch, *([item] for item in items[:3]))]
    try:
        return passes.state.free_of_data(runs, 100 * min(passes.rounding, 1e-4), passes.collation_repeats)
    except BackjacError:
        raise
    except (ValueError, RuntimeError, IndexError) as error:
        raise CoupledSamplesError(
            f"The loss runs on a batch, but fails on one item alone: {quoted(error)}. A sample's gradient is that of "
            "its own loss. Replace BatchNorm by GroupNorm or call .eval() on it, and give squeeze() its axis."
        ) from error


def try_independence(passes: Passes, items: Sequence[Any], bound: float) -> None:
    """Raise unless a few items have the same gradients alone and together, and all of them as a whole and in parts."""
    placement, items = passes.placement, sorted(items, key=extent)  # padding shows in the shortest
    few, others = [*items[:-1][: FEW - 1], items[-1]], items[FEW - 1 : -1]
    drawn = [not passes.collation_repeats]

    @contextlib.contextmanager
    def rehearsed() -> Iterator[None]:
        with _rehearsed(passes):
            before = drawn_outside_torch()
            yield
            drawn.append(before != drawn_outside_torch())

    def agree(bound: float, with_norms: bool) -> bool:
        alone = passes.alone(few, bound)
        try:
            together = passes.batched(few, bound)
        except UnknownFactors:
            if all(placement.of_shards(bool(alone.norms.all()))):
                raise
            raise OddSamples() from None  # they have shown nothing of the loss
        if not _are_close(passes, alone, together, bound, with_norms):
            return False
        if not any(sizes := placement.of_shards(len(others))):
            return True
        del alone
        parts = together.plus((passes.batched if min(sizes) > 1 else passes.alone)(others, bound))
        return _are_close(passes, parts, passes.batched(items, bound), bound, with_norms)

    with passes.each_within(rehearsed):
        if agree(bound, with_norms=True):
            return
        if any(placement.of_shards(any(drawn))):
            raise NotBatched("the loss or collate_fn draws from Python or NumPy, so a batch cannot be tested")
        if agree(_ALL_CLIPPED, with_norms=False):
            raise NotBatched("in a batch, each sample's loss has a weight that the others decide")
    raise CoupledSamplesError(
        "A sample's gradient in a batch is not the one that it has alone: the model, the loss or collate_fn lets other "
        "samples decide something, or reads the padding."
    )


def extent(item: Any) -> int:
    """The number of entries in an item, by which short items are told from long ones."""
    if type(item) in (int, float):
        return 1
    if isinstance(item, Tensor) or hasattr(item, "__array_interface__"):
        return math.prod(item.shape)
    if hasattr(item, "keys"):
        return sum(extent(item[key]) for key in item.keys())  # noqa: SIM118 - it may be no dict
    if isinstance(item, tuple) or (isinstance(item, list) and item and not isinstance(item[0], int | float)):
        return sum(map(extent, item))
    return len(item) if isinstance(item, list | str) else sum(map(Tensor.numel, tensors_in(item)))


@contextlib.contextmanager
def _rehearsed(passes: Passes) -> Iterator[None]:
    """A block in which random operations give constants, so that a sample has the same loss in any batch."""
    with seeded(0, passes.placement.devices), Rehearsal(passes.state.weights, refuse_weight), without_tf32(True):
        yield


def _collation_repeats(passes: Passes, items: Sequence[Any]) -> bool:
    def values() -> list[Tensor]:
        with _rehearsed(passes):
            batches = [passes.items.collated([item]) for item in items]
            return [each.to_dense().nan_to_num() for each in tensors_in(batches)]

    return all(map(torch.equal, values(), values()))


def _are_close(passes: Passes, first: ClippedSum, second: ClippedSum, bound: float, with_norms: bool) -> bool:
    """Whether two clipped sums agree. The tolerance is wide, since rounding alone may flip a ReLU or a maximum."""
    placement, tolerance = passes.placement, min(0.1, passes.rounding ** (1 / 3))
    squares = sum(
        float(whole_tensor((each - second.gradients[p]).square().sum())) for p, each in first.gradients.items()
    )
    size = sum(placement.of_shards(float(first.norms.clamp(max=bound).square().sum())))
    norms, others = first.norms.sort().values, second.norms.sort().values  # a collation may sort the items
    has_same_norms = bool(((norms - others).abs() <= tolerance * (norms + norms.median())).all())
    return all(placement.of_shards(squares <= tolerance**2 * size and (has_same_norms or not with_norms)))
