"""Which sample a score belongs to: data must come in a fixed order, and the shards of all ranks are joined in it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import data

from backjac._ranks import Ranks
from backjac._torch import runtime
from backjac.engine import tensors_in
from backjac.errors import BatchError, NondeterminismError
from backjac.model import Data, batches_of

_RANDOM = data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler


def in_fixed_order(source: Data, name: str, check_deterministic: bool) -> Iterable[Any]:
    """The batches of the argument ``name``. An iterator stays one, so that nothing of it is stored."""
    batches = source if isinstance(source, Iterator) else batches_of(source)
    if any(isinstance(each, _RANDOM) or getattr(each, "shuffle", None) is True for each in runtime.samplers(batches)):
        raise NondeterminismError(
            f"The loader given as {name} shuffles, so nobody could tell which sample a score belongs to. "
            "Make one with shuffle=False, also in a DistributedSampler."
        )
    if check_deterministic and not isinstance(batches, list | Iterator):
        first, second = (tensors_in(next(iter(batches), None)) for _ in range(2))
        if len(first) != len(second) or not all(map(_same, first, second)):
            raise NondeterminismError(
                f"The data given as {name} start with another batch each time. If they shuffle, turn that off: nobody "
                "could tell which sample a score belongs to. To accept augmentation, pass check_deterministic=False."
            )
    return batches


def joined(parts: Sequence[Tensor], train: Data, ranks: Ranks, device: torch.device) -> Tensor:
    """``[K, M, ...]`` from the ``parts`` ``[K, N, ...]`` of every rank, one rank after the other.

    Under a `DistributedSampler` they come in the order of its dataset instead, without the repeats that it pads with.
    """
    own = concatenated(parts, 1) if parts else None
    shards = [shard for shard in ranks.each(own, device) if shard is not None]
    if not shards:
        raise BatchError("train holds no sample. Pass at least one.")
    scores = concatenated(shards, 1)
    if ranks.size == 1:
        return scores
    sampler = next((each for each in runtime.samplers(train) if isinstance(each, data.DistributedSampler)), None)
    indices = ranks.gather(None if sampler is None else list(sampler)[: 0 if own is None else own.shape[1]])
    if None in indices:
        return scores
    places = {index: place for place, index in enumerate(index for shard in indices for index in shard or ())}
    return scores[:, [places[index] for index in sorted(places)]]


def concatenated(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Scores by position are padded with zeros to the longest sequence."""
    if parts[0].dim() == 3:
        length = max(part.shape[2] for part in parts)
        parts = [F.pad(part, (0, length - part.shape[2])) if part.shape[2] < length else part for part in parts]
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), axis)


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first.to_dense(), second.to_dense(), 0, 0, equal_nan=True)
