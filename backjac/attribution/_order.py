"""Which sample a score belongs to: data must come in a fixed order, and the shards of all ranks are joined in it."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import data

from backjac._memory import require_room
from backjac._ranks import Ranks
from backjac._torch import runtime
from backjac._trees import tensors_in
from backjac.errors import BatchError, NondeterminismError
from backjac.model import Data, Loss, Rows, collated, is_table

_RANDOM = data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler


def in_fixed_order(source: Data, name: str, loss: Loss) -> Iterable[Any]:
    """The batches of the argument called ``name``, refused if they shuffle. An iterator is returned unread."""
    batches = source if isinstance(source, Iterator) else loss.batches(source)
    if any(isinstance(each, _RANDOM) or getattr(each, "shuffle", None) is True for each in runtime.samplers(batches)):
        raise NondeterminismError(
            f"The loader given as {name} shuffles, so nobody could tell which sample a score belongs to. "
            "Make one with shuffle=False, also in a DistributedSampler."
        )
    if loss.checks and not isinstance(batches, list | Iterator):
        first, second = (tensors_in(next(iter(batches), None)) for _ in range(2))
        if len(first) != len(second) or not all(map(_same, first, second)):
            raise NondeterminismError(
                f"The data given as {name} start with another batch each time. If they shuffle, turn that off: nobody "
                "could tell which sample a score belongs to. To accept augmentation, pass check_deterministic=False."
            )
    return batches


class Share(NamedTuple):
    """Where this rank's samples stand among those of all: one rank after the other, or else every ``step``-th.

    A `DistributedSampler` deals its dataset out in turns. What it yields beyond ``limit`` samples are repeats.
    """

    ranks: Ranks
    step: int = 1
    limit: int = sys.maxsize

    @classmethod
    def of(cls, train: Data, ranks: Ranks) -> Share:
        sampler = next((each for each in runtime.samplers(train) if isinstance(each, data.DistributedSampler)), None)
        own = range(ranks.rank, len(sampler.dataset), ranks.size) if sampler is not None else range(0)  # type: ignore[arg-type]
        in_turns = sampler is not None and all(a == b for a, b in zip(sampler, own[:2]))
        return cls(ranks, ranks.size, len(own)) if all(ranks.gather(in_turns)) and ranks.size > 1 else cls(ranks)

    def starts(self, count: int) -> list[int]:
        """The position of each rank's first sample, given how many this one has."""
        counts = self.ranks.gather(count)
        if not any(counts):
            raise BatchError("train holds no sample. Pass at least one.")
        if self.step == 1:
            return [0, *itertools.accumulate(counts[:-1])]
        if counts != [len(range(rank, sum(counts), self.step)) for rank in range(self.step)]:
            raise BatchError(
                f"The ranks have from {min(counts)} to {max(counts)} samples, which is not how their "
                "DistributedSampler deals out items. Pass list(train), and they are counted one rank after the other."
            )
        return list(range(self.step))


class Scores(NamedTuple):
    """The ``values``, ``[K, N, ...]``, for K queries and the training samples at ``positions``, ``[K or 1, N]``."""

    values: Tensor
    positions: Tensor


def merged(parts: Iterable[Scores], top: int | None) -> Scores:
    """Join the parts in the order of their positions. With ``top``, keep only each query's best, highest first."""
    kept: list[Scores] = []
    for part in parts:
        kept.append(part)
        kept = kept if top is None else [_best(kept, top)]
    if top is not None:
        return kept[0]
    values = concatenated([part.values for part in kept], 1)
    positions = torch.cat([part.positions for part in kept], 1)
    return Scores(values if (positions.diff() > 0).all() else values[:, positions[0].argsort()], positions.sort()[0])


def require_scores(n_bytes: int, device: torch.device) -> None:
    """Refuse a matrix of scores that cannot fit."""
    require_room(n_bytes, device, "The scores", "Keep only the best, with top, or pass fewer queries at a time.")


def _best(parts: list[Scores], count: int) -> Scores:
    values = concatenated([part.values for part in parts], 1)
    positions = torch.cat([part.positions.expand(len(values), -1) for part in parts], 1)
    best = (values if values.dim() == 2 else values.sum(2)).topk(min(count, values.shape[1])).indices
    return Scores(values[torch.arange(len(values), device=best.device)[:, None], best], positions.gather(1, best))


def gathered(parts: Iterable[Tensor], share: Share, loss: Loss, top: int | None = None, copies: int = 1) -> Scores:
    """Number and merge every rank's scores, where ``parts`` has this rank's, ``[K, N, ...]`` for each batch.

    Unless only the ``top`` are kept, there must be room for so many ``copies`` of each rank's first scores.
    """
    count = 0

    def numbered(part: Tensor) -> Scores:
        nonlocal count
        part = part[:, : share.limit - count]
        count += part.shape[1]
        return Scores(part, share.step * torch.arange(count - part.shape[1], count, device=part.device)[None])

    with loss.ranks.together():
        first, parts = peeked(parts)
        if first is not None and top is None:
            require_scores(copies * share.ranks.size * first.nbytes, first.device)
        own = None if first is None else merged(map(numbered, parts), top)
    shards = zip(share.starts(count), share.ranks.each(own, loss.device))
    return merged((Scores(shard.values, start + shard.positions) for start, shard in shards if shard), top)


def peeked(items: Iterable[Any]) -> tuple[Any, Iterable[Any]]:
    """Return the first item, or None, and an iterable that still has all the items."""
    if not isinstance(items, Iterator):
        return next(iter(items), None), items
    first = next(items, None)
    return first, items if first is None else itertools.chain(iter([first]), items)


def chosen(train: Any, positions: list[int], loss: Loss) -> Iterable[Any]:
    """Batches of the samples at these ascending positions. Data that allow no look-up are read up to the last."""
    if is_table(train) and hasattr(train, "select"):
        return loss.batches(train.select([position for position in positions if position < len(train)]))
    batches = in_fixed_order(train, "train", loss)
    in_order = data.SequentialSampler, data.DistributedSampler
    if isinstance(train, data.DataLoader) and train.batch_size and isinstance(train.sampler, in_order):
        known = [position for position in positions if position < len(train.dataset)]  # type: ignore[arg-type]
        return list(data.DataLoader(train.dataset, train.batch_size, sampler=known, collate_fn=train.collate_fn))
    found, start = [], 0
    for batch in batches:
        batch = collated(batch, loss.model)
        rows = Rows(len(next(tensor for tensor in tensors_in(batch) if tensor.dim())))
        if wanted := [position - start for position in positions if 0 <= position - start < rows.samples]:
            found.append(rows.take(batch, wanted))
        if (start := start + rows.samples) > positions[-1]:
            break
    return found


def concatenated(parts: Sequence[Tensor], axis: int) -> Tensor:
    """`torch.cat`, where scores by position, ``[K, N, T]``, are first padded with zeros to the longest T."""
    if parts[0].dim() == 3:
        length = max(part.shape[2] for part in parts)
        parts = [F.pad(part, (0, length - part.shape[2])) if part.shape[2] < length else part for part in parts]
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), axis)


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first.to_dense(), second.to_dense(), 0, 0, equal_nan=True)
