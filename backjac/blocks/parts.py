"""Blocks that consist of disjoint parts. `stacked` places them along the parameter, and `ragged` along the samples."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from backjac.blocks.base import Block
from backjac.blocks.moments import Moment


class Part(NamedTuple):
    """The ``block`` of some samples, for slice ``place`` of the parameter."""

    block: Block
    place: int = 0
    rows: Tensor | slice = slice(None)


class DisjointBlock(Block):
    """``parts`` that share no entry of g, which is zero elsewhere. So no reduction has a term from two of them.

    Attributes:
        length: The number of equal slices that the flattened parameter is cut into.
    """

    length = 1

    @property
    @abstractmethod
    def parts(self) -> Sequence[Part]: ...

    def weighted_total(self, weights: Tensor) -> Tensor:
        return self._summed(lambda part: part.block.weighted_total(weights[part.rows]), self.columns)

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
        results = {}
        for part in self.parts:
            part.block.prepare(moments)
        if Moment.TOTAL in moments:
            results[Moment.TOTAL] = self._summed(lambda part: part.block._moments.pop(Moment.TOTAL), self.columns)
        if Moment.SQUARES in moments:
            results[Moment.SQUARES] = self._summed(lambda part: part.block._moments.pop(Moment.SQUARES))
        if Moment.NORMS in moments:
            results[Moment.NORMS] = norms = self._like.new_zeros(self.columns, self.samples)
            for block, _, rows in self.parts:
                norms[:, rows] += block.norms()
        return results

    def _summed(self, reduce: Callable[[Part], Tensor], *axes: int) -> Tensor:
        """``[*axes, *shape]``: a sum over the samples, from each part's own."""
        size = self.shape.numel() // self.length
        result = self._like.new_zeros(*axes, self.length, size)
        for part in self.parts:
            result[..., part.place, :].add_(reduce(part).reshape(*axes, size))
        return self._unflatten(result.flatten(-2))
