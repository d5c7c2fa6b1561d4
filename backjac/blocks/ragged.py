"""Samples that own very different numbers of rows, such as graphs in a batch, or the tokens that reach an expert.

Padding all of them to the largest would cost N times its size, so samples of similar size are padded together.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from backjac.blocks.base import Block
from backjac.blocks.dense import ZeroBlock
from backjac.blocks.kronecker import KroneckerSums, Sharing
from backjac.blocks.low_rank import Basis
from backjac.blocks.parts import DisjointBlock, Part
from backjac.blocks.regrouping import Regrouping

_MOST_PADDING = 4  # the most rows with padding, as a multiple of the real rows
_FEW_ROWS = 1024  # below which padding costs less than a second block would

Padded = Callable[[Tensor], Block]
"""Gives the block of some samples, padded to the largest of them. Their indices are on the CPU, with -1 for zeros."""


def group_rows(block: Block, owners: Tensor, samples: int) -> Block:
    """Sum each row of ``block`` into the sample that ``owners``, ``[rows]``, names for it. -1 drops the row."""
    owners = owners.cpu()
    counts = torch.bincount(owners + 1, minlength=samples + 1)
    sizes = counts[1:]
    starts = counts.cumsum(0)[:-1]
    order = F.pad(owners.argsort(stable=True), (0, 1), value=-1)

    def padded(which: Tensor) -> Block:
        own = _picked(sizes, which)
        slots = torch.arange(max([1, *own.tolist()]))
        rows = order[torch.where(slots < own[:, None], _picked(starts, which)[:, None] + slots, -1)]
        return block.select(rows.flatten().to(block.device)).merge(len(slots))

    return ragged(padded, sizes)


def deferred_rows(make: Callable[[], Block], owners: Tensor, samples: int) -> Block:
    """`group_rows` of the block that ``make`` gives, which is made anew for each reduction and never kept."""
    block, owners = make(), owners.cpu()
    sizes = torch.bincount(owners + 1, minlength=samples + 1)[1:] * block.positions
    nobody = group_rows(block, torch.full_like(owners, -1), 0)
    nobody._like = like = block._like.new_empty(())  # or it would keep the operands

    def padded(which: Tensor) -> Block:
        places = torch.full((samples + 1,), -1).index_put_([which], torch.arange(len(which)))
        own = places[owners].masked_fill_(owners < 0, -1)
        if (own >= 0).any():
            return group_rows(make(), own, len(which))
        return ZeroBlock(nobody.columns, len(which), like.expand(nobody.shape)) if len(which) else nobody

    return DeferredBlock(padded, sizes, len(owners) * block.positions)


def ragged(padded: Padded, sizes: Tensor) -> Block:
    """The block of samples with ``sizes`` rows each: padded as one if that wastes little, and otherwise in buckets."""
    counts = sizes.tolist()
    if len(counts) * max(counts, default=0) <= max(_MOST_PADDING * sum(counts), _FEW_ROWS):
        return padded(torch.arange(len(counts)))
    return RaggedBlock(padded, sizes)


def _picked(values: Tensor, which: Tensor, absent: int = 0) -> Tensor:
    return F.pad(values, (0, 1), value=absent)[which]


class RaggedBlock(DisjointBlock):
    """A block that is built, and reduced, in buckets of samples of similar ``sizes``."""

    def __init__(self, padded: Padded, sizes: Tensor) -> None:
        self._empty = empty = padded(sizes[:0])
        super().__init__(empty.columns, len(sizes), empty.shape, empty._like)
        self.padded, self.sizes, self.positions = padded, sizes, empty.positions * int(sizes.max())

    @functools.cached_property
    def parts(self) -> Iterable[Part]:
        """The buckets. A sample without rows is in none."""
        levels = (self.sizes.log2() / 2).ceil()  # powers of `_MOST_PADDING`
        groups = ((levels == level).nonzero()[:, 0] for level in levels[self.sizes > 0].unique())
        return [Part(self.padded(which), rows=which.to(self.device)) for which in groups]

    @property
    def use(self) -> Hashable:
        return self._empty.use

    def reshaped(self, shape: Sequence[int]) -> Block:
        return self._changed(lambda block: block.reshaped(shape))

    def transposed(self) -> Block:
        return self._changed(lambda block: block.transposed())

    def kronecker(
        self, sharing: Sharing, max_size: int, previous: KroneckerSums | None = None, low_rank: bool = False
    ) -> KroneckerSums:
        parts = {
            ("bucket", number): block.kronecker(
                sharing, max_size, KroneckerSums.part(previous, ("bucket", number)), low_rank
            )
            for number, (block, _, _) in enumerate(self.parts)
        }
        products = functools.reduce(KroneckerSums.joined, parts.values()).products
        return KroneckerSums.after(previous, products, {key: part.reached for key, part in parts.items()})

    def _mapped(self, left: Basis | None, right: Basis | None, sizes: tuple[int, int]) -> Block:
        return self._changed(lambda block: block._mapped(left, right, sizes))

    def _with_constant_input(self) -> Block:
        return self._changed(lambda block: block._with_constant_input())

    @property
    def _height(self) -> int:
        return self._empty._height

    def _changed(self, change: Callable[[Block], Block]) -> Block:
        padded = self.padded
        return self._like_this(lambda which: change(padded(which)), self.sizes)

    def _like_this(self, padded: Padded, sizes: Tensor) -> Block:
        return ragged(padded, sizes)

    def _compact(self) -> Block:
        block = self._clone()
        block.parts = [part._replace(block=part.block.kept()) for part in self.parts]
        return block

    def _regrouped(self, how: Regrouping) -> Block:
        if how.shared is None:  # It selects columns.
            return self._changed(lambda block: block._regrouped(how._replace(samples=block.samples)))
        everyone, padded = torch.arange(self.samples), self.padded
        sources = None if self._like.is_meta else how.shared(everyone.view(1, -1, 1) + 1)[0] - 1
        if sources is None or sources.shape[1] != 1 or how.columns != self.columns:  # It may add samples up.
            return padded(everyone)._regrouped(how)
        return self._like_this(
            lambda which: padded(_picked(sources[:, 0], which, -1)), _picked(self.sizes, sources[:, 0])
        )


class DeferredBlock(RaggedBlock):
    """A block whose ``padded`` computes its operands anew. It holds ``most_rows`` at a time, or else one sample's."""

    def __init__(self, padded: Padded, sizes: Tensor, most_rows: int) -> None:
        super().__init__(padded, sizes)
        self.most_rows = most_rows

    @property
    def parts(self) -> Iterator[Part]:
        """Yield runs of consecutive samples, since those come from the same chunks."""
        present = self.sizes.nonzero()[:, 0]
        for start in range(0, len(present), self._samples_per_part):
            which = present[start : start + self._samples_per_part]
            yield Part(self.padded(which), rows=which.to(self.device))

    @property
    def _samples_per_part(self) -> int:
        return max(1, self.most_rows // max([1, *self.sizes.tolist()]))

    def _operands_per_tile(self, extra: int) -> int:
        return self.columns * self._samples_per_part

    def _like_this(self, padded: Padded, sizes: Tensor) -> Block:
        return DeferredBlock(padded, sizes, self.most_rows) if len(sizes) else padded(sizes)

    def _compact(self) -> Block:
        return self._clone()
