"""Samples that own very different numbers of rows, such as graphs in a batch, or the tokens that reach an expert.

Padding all of them to the largest would cost N times its size, so samples of similar size are padded together.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from backjac.blocks.base import Block
from backjac.blocks.kronecker import KroneckerSums, Sharing
from backjac.blocks.moments import Moment
from backjac.blocks.regrouping import Regrouping

_MOST_PADDING = 4  # times the rows that there are
_FEW_ROWS = 1024  # below which padding costs less than a second block would

Padded = Callable[[Tensor], Block]
"""Gives the block of some samples, padded to the largest of them. Their indices are on the CPU, with -1 for zeros."""


def group_rows(block: Block, owners: Tensor, samples: int) -> Block:
    """Sum each row of ``block`` into the sample that ``owners``, ``[rows]``, names for it. -1 drops the row."""
    owners = owners.cpu()
    counts = torch.bincount(owners + 1, minlength=samples + 1)
    sizes, starts, order = counts[1:], counts.cumsum(0)[:-1], F.pad(owners.argsort(stable=True), (0, 1), value=-1)

    def padded(which: Tensor) -> Block:
        own = _picked(sizes, which)
        slots = torch.arange(max([1, *own.tolist()]))
        rows = order[torch.where(slots < own[:, None], _picked(starts, which)[:, None] + slots, -1)]
        return block.select(rows.flatten().to(block.device)).merge(len(slots))

    return ragged(padded, sizes)


def ragged(padded: Padded, sizes: Tensor) -> Block:
    """The block of samples that have these numbers of rows."""
    counts = sizes.tolist()
    if len(counts) * max(counts, default=0) <= max(_MOST_PADDING * sum(counts), _FEW_ROWS):
        return padded(torch.arange(len(counts)))
    return RaggedBlock(padded, sizes)


def _picked(values: Tensor, which: Tensor, absent: int = 0) -> Tensor:
    return F.pad(values, (0, 1), value=absent)[which]


class RaggedBlock(Block):
    """A block that is built, and reduced, in buckets of samples of similar ``sizes``."""

    def __init__(self, padded: Padded, sizes: Tensor) -> None:
        self._empty = empty = padded(sizes[:0])
        super().__init__(empty.columns, len(sizes), empty.shape, empty._like)
        self.padded, self.sizes, self.positions = padded, sizes, empty.positions * int(sizes.max())

    @functools.cached_property
    def buckets(self) -> list[tuple[Tensor, Block]]:
        """Indices of samples, and their block. A sample without rows is in none."""
        levels = (self.sizes.log2() / 2).ceil()  # powers of `_MOST_PADDING`
        groups = ((levels == level).nonzero()[:, 0] for level in levels[self.sizes > 0].unique())
        return [(which.to(self.device), self.padded(which)) for which in groups]

    @property
    def use(self) -> Hashable:
        return self._empty.use

    def reshaped(self, shape: Sequence[int]) -> Block:
        return self._mapped(lambda block: block.reshaped(shape))

    def transposed(self) -> Block:
        return self._mapped(lambda block: block.transposed())

    def weighted_total(self, weights: Tensor) -> Tensor:
        return _sum(block.weighted_total(weights[which]) for which, block in self.buckets)

    def kronecker(self, sharing: Sharing, max_size: int, previous: KroneckerSums | None = None) -> KroneckerSums:
        parts = {
            ("bucket", number): block.kronecker(sharing, max_size, KroneckerSums.part(previous, ("bucket", number)))
            for number, (_, block) in enumerate(self.buckets)
        }
        products = functools.reduce(KroneckerSums.joined, parts.values()).products
        return KroneckerSums.after(previous, products, {key: part.reached for key, part in parts.items()})

    def eigenbasis_squares(self, bases: Sequence[Tensor | None], bias: bool = False) -> Tensor:
        return _sum(block.eigenbasis_squares(bases, bias) for _, block in self.buckets)

    @property
    def _height(self) -> int:
        return self._empty._height

    def _mapped(self, change: Callable[[Block], Block]) -> RaggedBlock:
        padded = self.padded
        return RaggedBlock(lambda which: change(padded(which)), self.sizes)

    def _compact(self) -> Block:
        block = self._clone()
        block.buckets = [(which, part.kept()) for which, part in self.buckets]
        return block

    def _regrouped(self, how: Regrouping) -> Block:
        if how.shared is None:  # It selects columns.
            return self._mapped(lambda block: block._regrouped(how._replace(samples=block.samples)))
        everyone, padded = torch.arange(self.samples), self.padded
        sources = None if self._like.is_meta else how.shared(everyone.view(1, -1, 1) + 1)[0] - 1
        if sources is None or sources.shape[1] != 1 or how.columns != self.columns:  # It may add samples up.
            return padded(everyone)._regrouped(how)
        return ragged(lambda which: padded(_picked(sources[:, 0], which, -1)), _picked(self.sizes, sources[:, 0]))

    def _flat(self) -> Tensor:
        flat = self._like.new_zeros(self.columns, self.samples, self.shape.numel())
        for which, block in self.buckets:
            flat[:, which] = block._ordered().to(self.dtype)
        return flat

    def _reduce(self, moments: Moment) -> dict[Moment, Tensor]:
        if Moment.DENSE in moments:
            return self._reduce_values(moments)
        for _, block in self.buckets:
            block.prepare(moments)
        results = {
            moment: _sum(block._moments.pop(moment) for _, block in self.buckets)
            for moment in (Moment.TOTAL, Moment.SQUARES)
            if moment in moments
        }
        if Moment.NORMS in moments:
            results[Moment.NORMS] = norms = self._like.new_zeros(self.columns, self.samples)
            for which, block in self.buckets:
                norms[:, which] = block.norms()
        return results


def _sum(terms: Iterable[Tensor]) -> Tensor:
    return functools.reduce(torch.add, terms)
