"""Blocks that consist of disjoint parts. `stacked` places them along the parameter, and `ragged` along the samples."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from backjac.blocks.base import Block
from backjac.blocks.moments import Moment


class Part(NamedTuple):
    """The ``block`` of the samples ``rows``, for slice number ``place`` of the parameter."""

    block: Block
    place: int = 0
    rows: Tensor | slice = slice(None)


class DisjointBlock(Block):
    """A block of ``parts`` that share no entry of g, which is zero elsewhere. So reductions have no cross terms.

    Attributes:
        length: The number of equal slices that the flattened parameter is cut into.
    """

    length = 1

    @property
    @abstractmethod
    def parts(self) -> Iterable[Part]: ...

    def weighted_total(self, weights: Tensor) -> Tensor:
        total = self._like.new_zeros(self.columns, self.length, self.shape.numel() // self.length)
        for block, place, rows in self.parts:
            total[:, place].add_(block.weighted_total(weights[rows]).reshape(total[:, place].shape))
        return self._unflatten(total.flatten(1))

    def _operands_per_tile(self, extra: int) -> int:
        return min(part.block._operands_per_tile(extra) for part in self.parts)

    def _flat(self) -> Tensor:
        flat = self._like.new_zeros(self.columns, self.samples, self.length, self.shape.numel() // self.length)
        for block, place, rows in self.parts:
            flat[:, :, place][:, rows] = block._ordered().to(self.dtype)
        return flat.flatten(2)

    def _reduce(self, moments: Moment) -> dict[Moment, Tensor]:
        if Moment.DENSE in moments:
            return self._reduce_values(moments)
        size, results = self.shape.numel() // self.length, {}
        axes = {Moment.TOTAL: (self.columns,), Moment.SQUARES: ()}
        sums = {moment: self._like.new_zeros(*axes[moment], self.length, size) for moment in axes if moment in moments}
        if Moment.NORMS in moments:
            results[Moment.NORMS] = self._like.new_zeros(self.columns, self.samples)
        for block, place, rows in self.parts:  # once, since they may be made on the way
            block.prepare(moments)
            for moment, total in sums.items():
                total[..., place, :].add_(block._moments.pop(moment).reshape(*axes[moment], size))
            if Moment.NORMS in moments:
                results[Moment.NORMS][:, rows] += block.norms()
        return results | {moment: self._unflatten(total.flatten(-2)) for moment, total in sums.items()}
