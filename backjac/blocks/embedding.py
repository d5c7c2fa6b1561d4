"""The block of a lookup table: outer products with one-hot vectors, which are never formed."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import cast

import torch
from torch import Tensor

from backjac._memory import empty
from backjac.blocks import cost
from backjac.blocks.algebra import accumulator, column_squares, squared_norms, widened
from backjac.blocks.base import Block, mapped_shape
from backjac.blocks.low_rank import Basis
from backjac.blocks.moments import Moment
from backjac.blocks.operands import OuterOperand, join
from backjac.blocks.outer import OuterBlock


class OneHot(OuterOperand):
    """One-hot vectors of length ``size``. The source ``[1, N, T]`` holds index + 1, or 0 for a vector of zeros."""

    def __init__(self, source: Tensor, size: int, dtype: torch.dtype, scales: Tensor | None = None) -> None:
        self._size, self._scales = size, scales
        super().__init__(source, False, dtype)

    def _sizes(self) -> tuple[int, int]:
        return self.source.shape[2], self._size

    @property
    def terms(self) -> int:
        return 1

    @property
    def rows(self) -> Tensor:
        """``[N, T]``: the indices, with 0 for vectors of zeros, whose gradients are zero too."""
        return (self.source[0] - 1).clamp_min(0)

    def repeats(self) -> tuple[Tensor, Tensor]:
        """``[N, T]`` twice: each sample's sorted indices, and the first slot among them of each position's index."""
        rows = self.rows.contiguous()
        ordered = rows.sort(1).values
        return ordered, torch.searchsorted(ordered, rows)

    def masked(self, keep: Tensor) -> OuterOperand:
        return self.on(self.source * keep)

    def mapped(self, matrices: Basis) -> OuterOperand:
        return self.holding(matrices.to_dense()[self.rows][None, :, None])

    def position_means(self, counts: Tensor) -> OuterOperand:
        """A stand-in for each sample's mean one-hot vector. Only its `second_moment` reflects the means."""
        return OneHot(self.source, self._size, self.dtype, 1 / counts[0].to(self.dtype))

    def second_moment(self, diagonal: bool, scale: float = 1.0) -> Tensor:
        """``[1, size]``: the diagonal of the second moment, whatever ``diagonal`` says."""
        rows, weights = self.rows, (self.source[0] > 0).to(self.dtype)
        if self._scales is not None:
            rows, slots = self.repeats()
            weights = torch.zeros_like(weights).scatter_add_(1, slots, weights * self._scales).square()
        return weights.new_zeros(self._size).index_add_(0, rows.flatten(), weights.flatten(), alpha=scale)[None]

    def inner(self, other: OuterOperand, same_column: bool, same_sample: bool) -> Tensor:
        products = self._inner_from(other, same_column, same_sample).mT
        products = products if same_column else products.transpose(0, 2)
        return products if same_sample else products.transpose(1, 3)

    def _inner_from(self, other: OuterOperand, same_column: bool, same_sample: bool) -> Tensor:
        rows = self.rows[:, None] if same_sample else self.rows[None]
        rows = rows[None, :, None, :, None, None, :]
        if isinstance(other, OneHot):
            return (other.rows[None, :, None, None, None, :, None] == rows).to(self.dtype)
        vectors = other.ordered[:, :, None, None]
        shape = *vectors.shape[:2], 1, rows.shape[3], 1, other.positions
        return vectors.expand(*shape, -1).gather(6, rows.expand(*shape, -1))


class EmbeddingBlock(OuterBlock):
    """``g[v, n, row]`` is the sum of the gradients at the positions where sample n looked that row up."""

    @classmethod
    def for_lookups(cls, indices: Tensor, terms: Tensor, size: int, padding_idx: int | None) -> EmbeddingBlock:
        """The block for ``indices`` ``[N, T]`` into ``size`` rows, with gradients ``terms`` ``[V, N, T, D]``."""
        source, counts, dtype = indices[None].long() + 1, None, accumulator(terms).dtype
        if padding_idx is not None:
            padding = indices == padding_idx
            source, terms = source.masked_fill(padding, 0), terms.masked_fill(padding[..., None], 0)
            counts = (source > 0).sum(2, keepdim=True)
        return cls(OneHot(source, size, dtype), OuterOperand(terms, True, dtype), (size, terms.shape[3]), counts, False)

    @property
    def lookups(self) -> OneHot:
        """The input side."""
        return cast(OneHot, self.inputs)

    @property
    def use(self) -> Hashable:
        return "embedding", self.layout, self.left.stacked

    def joined(self, blocks: Sequence[OuterBlock], dtype: torch.dtype) -> OuterBlock:
        lookups = OneHot(torch.cat([block.inputs.source for block in blocks], 2), self.lookups.features, dtype)
        gradients = join([block.gradients for block in blocks], dtype)
        left, right = (gradients, lookups) if self.left.stacked else (lookups, gradients)
        return EmbeddingBlock(left, right, self.shape, self._joined_counts(blocks), False)

    def transposed(self) -> Block:
        if self.layout != (1, *self.shape):
            return Block.transposed(self)
        return EmbeddingBlock(self.right, self.left, self.shape[::-1], self.counts, False)

    def yields_total(self, moments: Moment) -> bool:
        return Moment.TOTAL in moments

    def weighted_total(self, weights: Tensor) -> Tensor:
        return self._total(weights.to(self.dtype))

    def sample_squares(self) -> Tensor:
        rows, terms = self._distinct()
        result = self._allocate(1, self.samples).zero_()
        return self._unflatten(self._scatter(result, rows, column_squares(terms)[None])[0]).contiguous()

    def _mapped(self, left: Basis | None, right: Basis | None, sizes: tuple[int, int]) -> Block:
        if sizes != self.layout[1:]:
            return Block._mapped(self, left, right, sizes)
        first, second = (x if m is None else x.mapped(m) for x, m in ((self.left, left), (self.right, right)))
        kind = EmbeddingBlock if isinstance(second if self.left.stacked else first, OneHot) else OuterBlock
        return kind(first, second, mapped_shape(left, right, sizes))

    def _operands_per_tile(self, extra: int) -> int:
        return super()._operands_per_tile(extra) if extra else self._fitting(0)  # Each tile would fill a whole table.

    @property
    def _matrix_shape(self) -> tuple[int, int] | None:
        return None if self.left.stacked else self.layout[1:]

    def _band(self, rows: slice) -> Block:
        shifted, size = self.lookups.source - rows.start, rows.stop - rows.start
        inside = (shifted > 0) & (shifted <= size)
        lookups = OneHot(shifted * inside, size, self.lookups.dtype)
        return EmbeddingBlock(lookups, self.gradients.masked(inside[0]), (size, self.gradients.features), None, False)

    def _flat(self) -> Tensor:
        flat = self._like.new_zeros(self.columns, self.samples, self.shape.numel())
        return self._scatter(flat, self.lookups.rows, self._terms())

    def _unflatten(self, flat: Tensor) -> Tensor:
        table = torch.unflatten(flat, -1, (self.lookups.features, self.gradients.features))
        return (table.mT if self.left.stacked else table).reshape(flat.shape[:-1] + self.shape)

    def _write(self, target: Tensor) -> Tensor:
        return Block._write(self, target)

    def _add_to(self, ordered: Tensor) -> None:
        if self.left.stacked:
            super()._add_to(ordered)
        elif ordered.dtype in cost.HALF:  # Repeats are added up first, or each would be rounded.
            self._scatter(ordered, *self._distinct())
        else:
            self._scatter(ordered, self.lookups.rows, self._terms())

    def _reduce(self, moments: Moment) -> dict[Moment, Tensor]:
        results = {}
        if Moment.DENSE in moments:
            flat = self._scatter(self._allocate(self.columns, self.samples).zero_(), self.lookups.rows, self._terms())
            results[Moment.DENSE] = self._unflatten(flat).contiguous()
        if Moment.TOTAL in moments:
            results[Moment.TOTAL] = self._total(None)
        if Moment.SQUARES in moments or Moment.NORMS in moments:
            rows, terms = self._distinct()
            if Moment.SQUARES in moments:
                results[Moment.SQUARES] = self._table(rows, column_squares(terms)[None])[0]
            if Moment.NORMS in moments:
                results[Moment.NORMS] = squared_norms(terms.flatten(2))
        return results

    def _total(self, weights: Tensor | None) -> Tensor:
        terms = self._terms() if weights is None else self._terms() * weights[:, None, None]
        return self._table(self.lookups.rows, terms)

    def _norms_by_gram(self) -> tuple[Tensor, Tensor]:
        return squared_norms(self._distinct()[1].flatten(2)), squared_norms(self._terms().flatten(2))

    def _terms(self) -> Tensor:
        return widened(self.gradients.vectors[:, :, 0])

    def _distinct(self) -> tuple[Tensor, Tensor]:
        """Rows ``[N, T]`` and terms ``[V, N, T, D]``, with at most one nonzero term for each row of a sample."""
        rows, slots = self.lookups.repeats()
        terms = self._terms()
        slots = slots + torch.arange(self.samples, device=self.device)[:, None] * self.positions
        sums = terms.new_zeros(self.columns, slots.numel(), terms.shape[3])
        return rows, sums.index_add_(1, slots.flatten(), terms.flatten(1, 2)).view(terms.shape)

    def _table(self, rows: Tensor, terms: Tensor) -> Tensor:
        """``[V, *shape]``: the terms of all samples, added to their rows."""
        flat = empty((len(terms), 1, self.shape.numel()), self._like).zero_()
        flat = self._scatter(flat, rows.flatten()[None], terms.flatten(1, 2)[:, None])
        return self._unflatten(flat[:, 0]).contiguous()

    def _scatter(self, flat: Tensor, rows: Tensor, terms: Tensor) -> Tensor:
        """Add ``terms`` ``[V, N, T, D]`` to the ``rows`` ``[N, T]`` of the tables ``flat`` ``[V, N, P]``."""
        size, (columns, samples, _, width) = self.lookups.features, terms.shape
        index = rows + size * torch.arange(columns * samples, device=self.device).view(columns, samples, 1)
        flat.view(columns * samples * size, width).index_add_(0, index.flatten(), terms.flatten(0, 2).to(flat.dtype))
        return flat
