"""Forming the values of a block, a cache-sized tile at a time. It serves every kind, where factors have no shortcut."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar, cast

import torch
from torch import Tensor

from backjac._memory import empty, require_room
from backjac.blocks import cost, regrouping
from backjac.blocks.algebra import add_squares, squared_norms, widened
from backjac.blocks.moments import Moment, RunningMoments
from backjac.blocks.regrouping import Regrouping

Tile = TypeVar("Tile", bound="Tiled[Any]")


class Tiled(ABC, Generic[Tile]):
    """Values ``[columns, samples, *shape]`` that can be cut into tiles, and formed in the dtype of ``like``."""

    _formed = False  # whether the norms were taken from the values

    def __init__(self, columns: int, samples: int, shape: Sequence[int], like: Tensor) -> None:
        self.columns, self.samples = columns, samples
        self.shape = shape if type(shape) is torch.Size else torch.Size(shape)
        self.dtype, self.device, self._like = like.dtype, like.device, like
        self._moments: dict[Moment, Tensor] = {}

    # What a kind of block defines or overrides.

    @abstractmethod
    def _regrouped(self, how: Regrouping) -> Tile:
        """The same kind of block, on rearranged operands."""

    @abstractmethod
    def _flat(self) -> Tensor:
        """``[V, N, P]``: all values in a fresh tensor, their entries in whichever order comes cheapest.

        The values are bfloat16 if tensor cores formed them from bfloat16 operands.
        """

    def _unflatten(self, flat: Tensor) -> Tensor:
        """``[..., P] -> [..., *shape]``: undo the order of `_flat`."""
        return flat.reshape(flat.shape[:-1] + self.shape)

    @property
    def _footprint(self) -> int:
        """The number of elements that `_flat` allocates for each value."""
        return self.shape.numel()

    @property
    def _shared_footprint(self) -> int:
        """The number of elements that `_flat` allocates for each sample, however many columns there are."""
        return 0

    @property
    def _is_worth_keeping(self) -> bool:
        """Whether the values, once formed, are small enough to be kept in place of the operands."""
        return False

    @property
    def _matrix_shape(self) -> tuple[int, int] | None:
        """The rows and columns of a value as a matrix, or None if `_band` cannot cut it."""
        return None

    def _band(self, rows: slice) -> Tile:
        """The block of these rows of each value."""
        raise NotImplementedError

    def _fitting(self, elements: int) -> int:
        """How many items of ``elements`` entries each fit into a tile."""
        return cost.items_per_chunk(elements, self._like)

    # The values, and their tiles.

    def _ordered(self) -> Tensor:
        """`_flat` in row-major order."""
        return self._unflatten(self._flat()).reshape(self.columns, self.samples, self.shape.numel())

    def _write(self, target: Tensor) -> Tensor:
        """Put all values into ``[V, N, P]`` in row-major order, and return them in that form."""
        ordered = self._ordered()
        target.copy_(ordered)
        return ordered

    def _add_to(self, ordered: Tensor) -> None:
        """Add all values to a contiguous ``[V, N, P]`` tensor in row-major order."""
        ordered.view(self.columns, self.samples, *self.shape).add_(self._unflatten(self._flat()))

    def _tile(self, columns: slice | None, rows: slice | None) -> Tile:
        """A part of the block. None keeps a whole axis."""
        block = cast(Tile, self)
        if rows is not None and rows != slice(0, self.samples):
            block = self._regrouped(regrouping.select_rows(self.columns, self.samples, rows))
        if columns is None or columns == slice(0, self.columns):
            return block
        return cast(Tile, block._regrouped(regrouping.select_columns(block.columns, block.samples, columns)))

    def _tiles(self, by_column: bool = False, count: int | None = None) -> Iterator[tuple[slice, slice, Tile]]:
        """Yield ``(columns, rows, tile)`` for chunk-sized tiles. Tiles of the same rows share their laid-out inputs.

        Args:
            by_column: Fill a tile with the samples of one column, not with the columns of one sample.
            count: How many values a tile holds when filled by column, if not as many as fit into a chunk.
        """
        own, shared = self._footprint, self._shared_footprint
        if by_column:
            height = count or self._fitting(own + shared)
            width = max(1, height // max(1, self.samples))
        else:
            width = max(1, min(self.columns, self._fitting(own)))
            height = self._fitting(width * own + shared)
        for rows in cost.slices(self.samples, height):
            strip = self._tile(None, rows)
            for columns in cost.slices(self.columns, width):
                yield columns, rows, strip._tile(columns, None)

    def _allocate(self, *axes: int, shape: Sequence[int] | None = None) -> Tensor:
        """An uninitialised per-sample result ``[*axes, P]``, or ``[*axes, *shape]``. Raises if it cannot fit."""
        size = torch.Size([*axes, *([self.shape.numel()] if shape is None else shape)])
        what = f"A per-sample result of shape {[*axes, *self.shape]}"
        require_room(size.numel() * self._like.element_size(), self.device, what, "Use fewer samples at a time.")
        return empty(size, self._like)

    # Moments from the values.

    def _reduce_values(self, moments: Moment) -> dict[Moment, Tensor]:
        """`_reduce` by forming the values: all at once, a tile at a time, or in bands if even one fills a tile."""
        self._formed = self._formed or Moment.NORMS in moments
        if Moment.DENSE in moments:
            return self._reduce_tiles(moments, keeps=False)
        keeps = Moment.KEPT in moments and self._is_worth_keeping
        if not keeps and (matrix := self._matrix_shape) and self._fitting(matrix[1]) < matrix[0]:
            return self._reduce_bands(moments & ~Moment.KEPT, *matrix)
        if not 0 < self.columns * self.samples <= self._fitting(self._footprint + self._shared_footprint):
            return self._reduce_tiles(moments, keeps)
        flat = self._flat()
        return self._reduce_flat(flat, moments) | {Moment.KEPT: flat} if keeps else self._reduce_flat(flat, moments)

    def _reduce_bands(self, moments: Moment, height: int, width: int) -> dict[Moment, Tensor]:
        shapes = {Moment.TOTAL: (self.columns, *self.shape), Moment.SQUARES: self.shape}
        results = {moment: empty(shape, self._like) for moment, shape in shapes.items() if moment in moments}
        for rows in cost.slices(height, self._fitting(width)):
            for moment, part in self._band(rows)._reduce_tiles(moments, keeps=False).items():
                if moment is Moment.NORMS:
                    results[moment] = results[moment] + part if moment in results else part
                else:
                    results[moment].view(*part.shape[:-2], height, width)[..., rows, :] = part
        return results

    def _reduce_tiles(self, moments: Moment, keeps: bool) -> dict[Moment, Tensor]:
        sizes = self.columns, self.samples, self.shape.numel()
        dense = self._allocate(*sizes[:2], shape=self.shape) if Moment.DENSE in moments else None
        running = RunningMoments(moments, sizes, self._like, keeps)
        for columns, rows, tile in self._tiles(by_column=dense is not None or Moment.TOTAL in moments):
            # Each tile's values die before the next are made, so that those get the same memory, still in the cache.
            running.add(columns, rows, tile._flat() if dense is None else tile._write(dense.view(sizes)[columns, rows]))
        results = running.results
        for moment in results.keys() & {Moment.TOTAL, Moment.SQUARES}:
            sums = results[moment]
            results[moment] = (
                self._unflatten(sums).contiguous() if dense is None else sums.view(sums.shape[:-1] + self.shape)
            )
        return results if dense is None else results | {Moment.DENSE: dense}

    def _reduce_flat(self, flat: Tensor, moments: Moment) -> dict[Moment, Tensor]:
        """The norms, the total and the squares, if ``moments`` asks for them, from all values ``[V, N, P]``."""
        if moments is Moment.NORMS:
            return {moments: squared_norms(flat)}
        results = {Moment.NORMS: squared_norms(flat)} if Moment.NORMS in moments else {}
        if Moment.TOTAL in moments:
            results[Moment.TOTAL] = self._unflatten(flat.sum(1, dtype=self.dtype)).contiguous()
        if Moment.SQUARES in moments:
            results[Moment.SQUARES] = self._unflatten(add_squares(None, flat)).contiguous()
        return results

    def _variance_by_values(self) -> dict[Moment, Tensor]:
        """The variance and the total, from each value's difference to the first, in which nothing cancels."""
        first = gaps = squares = None
        for _, _, tile in self._tiles(by_column=True):
            values = widened(tile._flat())
            first = values[:, 0].clone() if first is None else first
            squares = add_squares(squares, values.sub_(first))
            gaps = values.sum(1) if gaps is None else gaps.add_(values.sum(1))
        if first is None or gaps is None or squares is None:  # no samples
            nothing = self._like.new_zeros(1, *self.shape)
            return {Moment.VARIANCE: nothing[0] / 0, Moment.TOTAL: nothing}
        sums = {
            Moment.VARIANCE: squares.addcmul_(gaps[0], gaps[0], value=-1 / self.samples).div_(self.samples),
            Moment.TOTAL: gaps.add(first, alpha=self.samples),
        }
        return {moment: self._unflatten(each).contiguous() for moment, each in sums.items()}
