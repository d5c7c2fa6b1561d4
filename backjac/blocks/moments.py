"""The reductions that one pass over a block's values makes together."""

from __future__ import annotations

import enum

from torch import Tensor

from backjac._memory import empty
from backjac.blocks import cost
from backjac.blocks.algebra import add_squares, squared_norms


class Moment(enum.Flag):
    """Reductions that one pass over a block can produce together. `KEPT`, with `NORMS`, announces `Block.kept`."""

    NONE = 0
    DENSE = enum.auto()
    TOTAL = enum.auto()
    SQUARES = enum.auto()
    NORMS = enum.auto()
    KEPT = enum.auto()
    VARIANCE = enum.auto()

    # Both are used many times for each parameter, and those of Flag are slow.
    __hash__ = object.__hash__

    def __contains__(self, other: Moment) -> bool:
        return self._value_ & other._value_ == other._value_


class RunningMoments:
    """The moments of values ``[V, N, P]`` that arrive a tile at a time.

    Attributes:
        results: The norms ``[V, N]``, total ``[V, P]`` and squares ``[P]``, if ``moments`` asks for them, and with
            ``keeps`` the values themselves.
    """

    def __init__(self, moments: Moment, shape: tuple[int, int, int], like: Tensor, keeps: bool) -> None:
        columns, samples, size = self._shape = shape
        shapes = {Moment.NORMS: (columns, samples), Moment.TOTAL: (columns, size), Moment.SQUARES: (size,)}
        self.results = {moment: empty(each, like).zero_() for moment, each in shapes.items() if moment in moments}
        self._keeps = keeps

    def add(self, columns: slice, rows: slice, tile: Tensor) -> None:
        """Take in the values of these columns and rows."""
        results = self.results
        if Moment.NORMS in results:
            results[Moment.NORMS][columns, rows] = squared_norms(tile)
        if (total := results.get(Moment.TOTAL)) is not None:
            if tile.dtype == total.dtype and cost.on_cpu(tile.device):
                total[columns, None].baddbmm_(tile.new_ones(len(tile), 1, tile.shape[1]), tile)
            else:
                total[columns].add_(tile.sum(1, dtype=total.dtype))
        if Moment.SQUARES in results:
            add_squares(results[Moment.SQUARES], tile)
        if self._keeps:
            if Moment.KEPT not in results:
                results[Moment.KEPT] = empty(self._shape, tile)
            results[Moment.KEPT][columns, rows] = tile
