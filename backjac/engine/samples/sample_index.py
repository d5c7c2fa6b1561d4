"""The sample that each entry of a tensor belongs to: the only one whose outputs it affects."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from backjac._torch import Layout
from backjac.blocks import Block, group_rows

NOBODY = -1  #: the owner of an entry that affects no output


@dataclass(eq=False, slots=True)
class SampleIndex:
    """Entry i, in row-major order, belongs to sample ``ids[i // inner % len(ids)]``.

    No shape enters, so a reshape changes nothing. A batch-first ``[N, T, D]`` and its fold ``[N * T, D]`` both have
    ``inner = T * D``; a time-major ``[T, N, D]`` has ``inner = D``.

    Attributes:
        samples: N.
        inner: How many consecutive entries have one owner.
        ids: None for the regular order 0, ..., N - 1. Sorting and routing give others.
    """

    samples: int
    inner: int
    ids: Tensor | None = None

    @classmethod
    def along(cls, shape: Sequence[int], axis: int) -> SampleIndex:
        """The samples are the indices on ``axis``."""
        return cls(shape[axis], math.prod(shape[axis + 1 :]))

    @property
    def period(self) -> int:
        return self.samples if self.ids is None else len(self.ids)

    def same_as(self, other: SampleIndex) -> bool:
        return self.samples == 1 or (self.inner == other.inner and self.ids is other.ids)

    def axis(self, shape: Sequence[int]) -> int | None:
        """The one axis along which the owner varies, if there is one."""
        for axis, size in enumerate(shape):
            stride = math.prod(shape[axis + 1 :])
            if self.inner % stride == 0 and stride * size % (self.inner * self.period) == 0:
                return axis
        return None

    def holds_copies(self, shape: torch.Size, part: torch.Size) -> bool:
        """Whether a tensor of shape ``part``, broadcast along new leading axes, has each copy within one sample."""
        return shape[len(shape) - len(part) :] == part and bool(part.numel()) and self.inner % part.numel() == 0

    def moved(self, shape: Sequence[int], axis: int, new_shape: Sequence[int], new_axis: int) -> SampleIndex:
        """The owners of a tensor of ``new_shape``, in which the sample ``axis`` of ``shape`` is now ``new_axis``."""
        inner = self.inner // math.prod(shape[axis + 1 :]) * math.prod(new_shape[new_axis + 1 :])
        return SampleIndex(self.samples, inner, self.ids)

    def of_rows(self, rows: int, entries: int) -> SampleIndex | None:
        """The owners of the rows, if ``entries`` entries are cut into ``rows``; None if a row has several."""
        if self.samples == 1 or not entries:
            return SampleIndex(self.samples, rows // self.samples)
        inner, remainder = divmod(self.inner, entries // rows)
        return None if remainder else SampleIndex(self.samples, inner, self.ids)

    def totals(self, weights: Tensor, shape: torch.Size) -> Tensor | None:
        """``[N]``: the sum of each sample's weights, for a tensor of this shape. None if some have no single owner.

        The weights belong to its entries or, as the labels of a cross-entropy do, to all entries along its axis 1.
        """
        if self.samples == 1:  # whose `inner` may be that of another tensor
            return weights.sum()[None]
        owners: SampleIndex | None = self
        is_time_major = weights.dim() > 1 and not shape[2:].numel() % (self.inner * self.period)
        if weights.numel() != shape.numel() and not is_time_major:
            weights = weights.reshape(len(weights), -1).sum(1)
            owners = self.of_rows(len(weights), shape.numel())
        if owners is None:
            return None
        runs = weights.reshape(-1, owners.period, owners.inner).sum((0, 2))
        if owners.ids is None:
            return runs
        ids = owners.ids.to(runs.device)
        return None if runs[ids == NOBODY].any() else runs.new_zeros(self.samples).index_add_(0, ids.clamp_min(0), runs)

    def each(self, shape: Sequence[int], device: torch.device) -> Tensor:
        """The owner of every entry of a tensor, as integers of that ``shape``."""
        ids = torch.arange(self.samples, device=device) if self.ids is None else self.ids.to(device)
        inner = math.prod(shape) if self.samples == 1 else self.inner
        return ids[:, None].expand(math.prod(shape) // (inner * len(ids)), -1, inner).reshape(tuple(shape))

    def table(self, count: int, device: torch.device) -> Tensor:
        """``[N, K]``: which of ``count`` entries each sample owns, padded with -1."""
        entries = torch.arange(count, device=device)
        if self.ids is None:
            return entries.view(-1, self.samples, self.inner if self.samples > 1 else 1).transpose(0, 1).flatten(1)
        owner, order = self.each([count], device).sort(stable=True)
        ranks = entries - torch.searchsorted(owner, owner)  # how many earlier entries have the same owner
        owned = owner != NOBODY
        table = entries.new_full((self.samples, int(ranks.where(owned, 0).max()) + 1), -1)
        table[owner[owned], ranks[owned]] = order[owned]
        return table

    def gather(self, block: Block) -> Block:
        """Sum the rows of ``block``, whose owners these are, into their samples."""
        if self.ids is None:
            outer = block.samples // (self.samples * self.inner) if self.inner else 1
            return block.regroup(outer, self.samples, self.inner)
        return group_rows(block, self.each([block.samples], self.ids.device), self.samples)


class _Measured(SampleIndex):
    """Owners exactly as they were measured, which `compressed` has not tried to simplify yet."""


def measured(owner: Tensor, samples: int, inner: int = 1) -> SampleIndex:
    """The owners from ``owner``, which has the sample of each run of ``inner`` entries. They are not simplified."""
    return _Measured(samples, inner, owner.flatten())


def agreed(claims: Sequence[SampleIndex], layout: Layout, guess: bool = True) -> SampleIndex | None:
    """The owners of a tensor, joined from the ``claims`` of its uses; None if those give an entry to two samples.

    See `compressed` for ``guess``.
    """
    first, shape, width = claims[0], layout.shape, 1
    whole_rows = len(shape) < 2 or not shape[-1] or first.inner % shape[-1] == 0  # a reshape may have joined some
    is_compressed = first.period < shape.numel() and not isinstance(first, _Measured)
    is_simple = first.ids is None or (is_compressed and whole_rows)
    if is_simple and all(first.same_as(claim) for claim in claims):
        return first
    if all(claim.ids is None for claim in claims):
        return None
    while len(shape) > 1 and not any(claim.inner % (width * shape[-1]) for claim in claims):  # whole rows
        shape, width = shape[:-1], width * shape[-1]
    owner, *others = (SampleIndex(c.samples, c.inner // width, c.ids).each(shape, layout.device) for c in claims)
    for other in others:
        if ((owner != other) & (owner != NOBODY) & (other != NOBODY)).any():
            return None
        owner = torch.maximum(owner, other)
    rows = next((claim for claim in claims if claim.ids is None), None)
    if rows is None:
        rows = compressed(owner, first.samples, guess)
        rows.inner *= width
    return rows


def compressed(owner: Tensor, samples: int, guess: bool = True) -> SampleIndex:
    """The simplest owners that agree with ``owner``, so that rules can take over from a measurement.

    With ``guess``, a regular order that fits the owned entries is extended to those that have no owner.
    """
    shape, unowned = owner.shape, owner == NOBODY
    strides = {
        math.prod(shape[axis + 1 :]) * run
        for axis, size in enumerate(shape)
        if size % samples == 0
        for run in (1, size // samples)
    }
    candidates = [SampleIndex(samples, stride) for stride in strides]
    fitting = [c for c in candidates if ((c.each(shape, owner.device) == owner) | unowned).all()]
    if len(fitting) == 1 and (guess or not unowned.any()):  # with two, it is open which is the sample axis
        return fitting[0]
    if owner.dim() > 1 and ((owner.amax(-1, keepdim=True) == owner) | unowned).all():
        owner = owner.amax(-1)
    while owner.dim() > 1 and (owner == owner[..., :1]).all():
        owner = owner[..., 0]
    inner = shape.numel() // owner.numel()
    while owner.dim() > 1 and (owner == owner[:1]).all():
        owner = owner[0]
    return SampleIndex(samples, inner, owner.flatten())
