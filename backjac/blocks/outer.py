"""Blocks that are sums of outer products: the weights of Linear layers and convolutions."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterator, Sequence
from typing import cast

import torch
from torch import Tensor

from backjac.blocks import cost
from backjac.blocks.algebra import column_squares, pooled, product, squared_norms, tracked
from backjac.blocks.base import Block, Moment
from backjac.blocks.factors import two_factors
from backjac.blocks.kronecker import KroneckerSums, Sharing, check_sharing
from backjac.blocks.mixing import mixed_gram
from backjac.blocks.operands import Joined, OuterOperand, join
from backjac.blocks.regrouping import Regrouping


class OuterBlock(Block):
    """``g[v, n, group] = sum over t of outer(left[v, n, group, t], right[v, n, group, t])``.

    Attributes:
        left: The side that runs along the rows of the parameter, seen as a matrix.
        right: The side that runs along its columns. Exactly one of the two is stacked.
        counts: ``[1, N, 1]``: how many of each sample's positions are not padding. None if all are.
        folds_bias: Whether the layer's bias acts as the weight of a constant input.
    """

    def __init__(
        self,
        left: OuterOperand,
        right: OuterOperand,
        shape: Sequence[int],
        counts: Tensor | None = None,
        folds_bias: bool = True,
    ) -> None:
        source = (left if left.stacked else right).source
        super().__init__(source.shape[0], source.shape[1], shape, source.new_empty(0, dtype=left.dtype))
        self.left, self.right, self.counts, self.folds_bias = left, right, counts, folds_bias
        self.positions = left.positions

    @property
    def gradients(self) -> OuterOperand:
        """The stacked side."""
        return self.left if self.left.stacked else self.right

    @property
    def inputs(self) -> OuterOperand:
        """The side that all columns share."""
        return self.right if self.left.stacked else self.left

    @property
    def layout(self) -> tuple[int, int, int]:
        """Groups, and the rows and columns of each group's matrix."""
        return self.left.groups, self.left.features, self.right.features

    @property
    def use(self) -> Hashable:
        """Equal for the blocks whose positions can be `joined`."""
        return "outer", self.layout, self.left.stacked

    def joined(self, blocks: Sequence[OuterBlock], dtype: torch.dtype) -> OuterBlock:
        """The sum of ``blocks``, which have this one's `use`, as one block with all their positions."""
        # Both sides alike, or a later regrouping would order their positions differently.
        joiner = join if all(block._explicit for block in blocks) else Joined
        left, right = joiner([block.left for block in blocks], dtype), joiner([block.right for block in blocks], dtype)
        return OuterBlock(left, right, self.shape, self._joined_counts(blocks), all(b.folds_bias for b in blocks))

    def transposed(self) -> Block:
        if self.layout != (1, *self.shape) or self.right.interleave > 1:
            return super().transposed()
        return OuterBlock(self.right, self.left, self.shape[::-1], self.counts, self.folds_bias)

    def weighted_total(self, weights: Tensor) -> Tensor:
        return self._total(weights.to(self.dtype))

    def write_to(self, target: Tensor) -> None:
        if self.positions == 1 and self._explicit and target.dtype == self.dtype:
            self._write(target)  # Nothing is laid out on the way, so tiles would only cost calls.
        else:
            super().write_to(target)

    def sample_squares(self) -> Tensor:
        if self.positions != 1:
            return super().sample_squares()
        result = self._allocate(self.samples, shape=self.shape)
        left, right = column_squares(self.left.ordered), column_squares(self.right.ordered)
        product(left.mT, right, result.view(self.samples, *self.layout))
        return result

    def kronecker(self, sharing: Sharing, max_size: int, previous: KroneckerSums | None = None) -> KroneckerSums:
        check_sharing(sharing)
        earlier = previous.products.get(self.use) if previous else None
        factors = two_factors(self.left, self.right, self.counts, self.folds_bias, sharing, max_size, earlier)
        return KroneckerSums.after(previous, {self.use: factors})

    def eigenbasis_squares(self, bases: Sequence[Tensor | None], bias: bool = False) -> Tensor:
        if len(bases) == 1 or (bias and not self.folds_bias):
            return super().eigenbasis_squares(bases, bias)
        groups = self.left.groups

        def rotated(side: OuterOperand, basis: Tensor | None) -> OuterOperand:
            vectors = side.ordered
            if bias and not side.stacked:
                vectors = torch.nn.functional.pad(vectors, (0, 1), value=1.0)
            vectors = vectors if basis is None else vectors @ basis.to(self.dtype)
            return OuterOperand(vectors.transpose(2, 3).flatten(3), side.stacked, self.dtype, groups)

        result = self._like.new_zeros(
            self._height + (bias and self.right.stacked), self.right.features + (bias and self.left.stacked)
        )
        for _, _, tile in self._outer_tiles():
            # An eigenvector of the left factor may mix the groups, so then it has to act on the values.
            left, right = rotated(tile.left, bases[0] if groups == 1 else None), rotated(tile.right, bases[1])
            block = OuterBlock(left, right, (groups * left.features, right.features))
            result += block.squares() if groups == 1 else Block.eigenbasis_squares(block, [bases[0], None])
        return result

    @property
    def _explicit(self) -> bool:
        """Whether both sides are plain tensors of vectors, in one group."""
        return type(self.left) is type(self.right) is OuterOperand and self.left.groups == 1

    @property
    def _height(self) -> int:
        return self.left.groups * self.left.features

    @property
    def _footprint(self) -> int:
        return self.shape.numel() + self.gradients.footprint

    @property
    def _shared_footprint(self) -> int:
        return self.inputs.footprint

    def _outer_tiles(self, extra: int = 0) -> Iterator[tuple[slice, slice, OuterBlock]]:
        """Tiles for work on the sides that never forms the values, but ``extra`` elements for each."""
        count = cost.items_per_product(self.left.footprint + self.right.footprint, self.positions, self._like)
        count = min(count, cost.items_per_chunk(extra, self._like))
        return cast(Iterator[tuple[slice, slice, OuterBlock]], self._tiles(True, count))

    def _regrouped(self, how: Regrouping) -> Block:
        block = copy.copy(self)
        block.left, block.right = self.left.regrouped(how), self.right.regrouped(how)
        block.columns, block.samples, block.positions, block._moments = *how[:2], block.left.positions, {}
        if how.shared and (how.pads or self.counts is not None):
            block.counts = how.shared(self._counts()).sum(2, keepdim=True)
        return block

    def _flat(self) -> Tensor:
        left, right = self.left.vectors.mT, self.right.vectors
        if len(left) == 1 or self.left.groups > 1:
            return product(left, right).flatten(2)
        # One product per sample, with all columns in it, makes better use of the shared side.
        values = product(pooled(left.transpose(0, 1)), right[0])
        return values.view(self.samples, self.columns, self.shape.numel()).transpose(0, 1)

    def _write(self, target: Tensor) -> Tensor:
        if self.right.interleave > 1 and self.right.footprint > self.columns * self.shape.numel():
            return super()._write(target)  # There are fewer values than patches to put in order.
        values = product(self.left.vectors.mT, self.right.ordered, torch.unflatten(target, 2, self.layout)).flatten(2)
        return values.clone() if tracked(values) else values  # Later tiles write to the same result.

    def _unflatten(self, flat: Tensor) -> Tensor:
        matrices = self.right.in_order(torch.unflatten(flat, -1, (self._height, self.right.features)))
        return matrices.reshape(flat.shape[:-1] + self.shape)

    def _reduce(self, moments: Moment) -> dict[Moment, Tensor]:
        if self.positions == 1:
            return self._reduce_single(moments)
        if moments & (Moment.DENSE | Moment.SQUARES) or not self._pairs_for_norms(moments):
            return self._reduce_values(moments)
        results = {}
        if Moment.TOTAL in moments:
            results[Moment.TOTAL] = self._total(None)
        if Moment.NORMS in moments:
            results[Moment.NORMS] = self._paired(self, True, True)[:, :, 0, 0].clamp_min(0)
        return results

    def _reduce_single(self, moments: Moment) -> dict[Moment, Tensor]:
        """`_reduce` for one position, where the square of an outer product is the outer product of the squares."""
        left, right = self.left.ordered, self.right.ordered
        results = {}
        if Moment.DENSE in moments:
            results[Moment.DENSE] = dense = self._allocate(self.columns, self.samples, shape=self.shape)
            product(left.mT, right, dense.view(self.columns, self.samples, *self.layout))
        left, right = left.transpose(1, 3)[:, 0], right.transpose(1, 3)[:, 0]  # [column, group, sample, feature]
        if Moment.TOTAL in moments:
            results[Moment.TOTAL] = product(left.mT, right).view(self.columns, *self.shape)
        if Moment.SQUARES in moments:
            results[Moment.SQUARES] = product(column_squares(left).mT, column_squares(right)).view(self.shape)
        if Moment.NORMS in moments:
            results[Moment.NORMS] = (squared_norms(left) * squared_norms(right)).sum(1)
        return results

    def _reduce_values(self, moments: Moment) -> dict[Moment, Tensor]:
        """`_reduce` by forming the values: in bands of rows, if even one value is larger than a chunk."""
        bands = cost.slices(self.left.features, cost.items_per_chunk(self.right.features, self._like))
        if Moment.DENSE in moments or len(bands) < 2 or not self._explicit:
            return super()._reduce(moments)
        parts = []
        for band in bands:
            left = self.left.on(self.left.source[..., band])
            parts.append(Block._reduce(OuterBlock(left, self.right, (left.features, self.right.features)), moments))
        results: dict[Moment, Tensor] = {}
        for moment in parts[0]:
            pieces = [part[moment] for part in parts]
            if moment == Moment.NORMS:
                results[moment] = torch.stack(pieces).sum(0)
            else:
                results[moment] = self._unflatten(torch.cat(pieces, -2).flatten(-2))
        return results

    def _pairs_for_norms(self, moments: Moment) -> bool:
        """Whether these moments, at most norms and total, come cheaper without forming the values."""
        if Moment.NORMS not in moments:
            return True
        _, height, width = self.layout
        total = self.positions * height * width if Moment.TOTAL in moments else 0
        features = self.gradients.features + self.inputs.features / max(self.columns, 1)
        return total + cost.gram_cost(self.positions**2, features) < cost.materialize_cost(
            self.positions, height, width
        )

    def _total(self, weights: Tensor | None) -> Tensor:
        """The weighted sum over samples, as one matrix product over samples and positions."""
        totals: dict[int, Tensor] = {}
        for columns, rows, tile in self._outer_tiles():
            left, right = tile.left.vectors, tile.right.vectors
            if weights is not None:
                scale = weights[rows, None, None, None]
                left, right = (left * scale, right) if left.numel() < right.numel() else (left, right * scale)
            term = product(pooled(left).mT, pooled(right))
            totals[columns.start] = totals[columns.start].add_(term) if rows.start else term
        if not totals:
            return self._like.new_zeros(self.columns, *self.shape)
        total = torch.cat(list(totals.values())) if len(totals) > 1 else totals[0]
        return self._unflatten(total.flatten(1)).contiguous()

    def pairs_with(self, other: Block, same_column: bool, same_sample: bool) -> bool:
        """Whether inner products with ``other`` come cheaper from pairs of positions than from the values."""
        if not isinstance(other, OuterBlock) or other.layout != self.layout:
            return False
        _, height, width = self.layout
        columns = 1 if same_column else other.columns
        partners = max(1, columns * (1 if same_sample else other.samples))
        sharing = max(1, self.columns * columns) if other.left.stacked == self.left.stacked else 1
        features = sum(
            min(mine.terms, theirs.terms) / (1 if mine.stacked else sharing)
            for mine, theirs in ((self.left, other.left), (self.right, other.right))
        )
        values = height * width + cost.materialize_cost(self.positions, height, width) / partners
        return cost.gram_cost(self.positions * other.positions, features) < values

    def _mixes_with(self, other: OuterBlock) -> bool:
        """Whether `mixed_gram` applies, and is cheaper than both pairs of positions and values."""
        groups, height, width = self.layout
        positions, columns = (self.positions, other.positions), (self.columns, other.columns)
        alike = other.layout == self.layout and other.left.stacked == self.left.stacked
        has_lookups = any(block.inputs.terms < block.inputs.features for block in (self, other))
        if not alike or has_lookups or groups > 1 or min(*positions, *columns) < 2:
            return False
        sizes = self.gradients.features, self.inputs.features
        mixing = cost.mixed_gram_cost(positions, columns, *sizes)
        is_cheapest = mixing < min(height * width, cost.gram_cost(self.positions * other.positions, sizes[0]))
        return is_cheapest and cost.worth_a_call(int(mixing) * self.columns * other.columns, self.device)

    def _inner(self, other: Block, same_column: bool, same_sample: bool) -> Tensor:
        if not (same_column or same_sample) and isinstance(other, OuterBlock) and self._mixes_with(other):
            return mixed_gram(self, other, self._pairs(other, False, False))
        if self.pairs_with(other, same_column, same_sample):
            return self._paired(cast(OuterBlock, other), same_column, same_sample)
        return super()._inner(other, same_column, same_sample)

    def _paired(self, other: OuterBlock, same_column: bool, same_sample: bool) -> Tensor:
        """`_inner` as the sum over pairs of positions of ``<left, left'> <right, right'>``."""
        result = self._pairs(other, same_column, same_sample)
        extra = 2 * result.shape[2:].numel() * self.left.groups * self.positions * other.positions
        for columns, rows, tile in self._outer_tiles(extra):
            if other is self and same_sample and (same_column or tile.columns == self.columns):
                partner = tile
            else:
                partner = cast(OuterBlock, other._tile(columns if same_column else None, rows if same_sample else None))
            left = tile.left.inner(partner.left, same_column, same_sample)
            right = tile.right.inner(partner.right, same_column, same_sample)
            result[columns, rows] = (left * right).sum((4, 5, 6))
        return result

    def _counts(self) -> Tensor:
        if self.counts is not None:
            return self.counts
        return torch.full((1, self.samples, 1), self.positions, device=self.device)

    @staticmethod
    def _joined_counts(blocks: Sequence[OuterBlock]) -> Tensor | None:
        if all(block.counts is None for block in blocks):
            return None
        return torch.stack([block._counts() for block in blocks]).sum(0)
