"""Blocks that are sums of outer products: the weights of Linear layers and convolutions."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import cast

import torch
from torch import Tensor

from backjac.blocks import cost
from backjac.blocks.algebra import (
    accumulator,
    column_squares,
    pooled,
    rounded_product,
    squared_norms,
    tracked,
    weighted,
    wide_product,
)
from backjac.blocks.base import Block, mapped_shape
from backjac.blocks.cancellation import cancellation
from backjac.blocks.dense import DenseBlock
from backjac.blocks.factors import two_factors
from backjac.blocks.gram import Sides, gram_norms, mixed_gram, prefers_mixing, prefers_pairs
from backjac.blocks.kronecker import KroneckerSums, Sharing, check_sharing
from backjac.blocks.low_rank import Basis
from backjac.blocks.moments import Moment
from backjac.blocks.operands import Joined, OuterOperand, join
from backjac.blocks.regrouping import Regrouping


class OuterBlock(Block):
    """``g[v, n, group] = sum over t of outer(left[v, n, group, t], right[v, n, group, t])``.

    Attributes:
        left: The side that runs along the rows of the parameter, seen as a matrix.
        right: The side that runs along its columns. Exactly one of the two is stacked.
        layout: Groups, and the rows and columns of each group's matrix.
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
        gradients = left if left.stacked else right
        size = gradients.source.shape
        super().__init__(size[0], size[1], shape, gradients.like)
        self.left, self.right, self.counts, self.folds_bias = left, right, counts, folds_bias
        self.positions, self.layout = left.positions, (left.groups, left.features, right.features)
        # Whether both sides are plain tensors of vectors in one group, and the dtype in which they are multiplied.
        self._explicit = type(left) is type(right) is OuterOperand and left.groups == 1
        is_half = cost.multiplies_half(left.source, right.source) and self.dtype == torch.float32
        self._operand_dtype = left.source.dtype if is_half else self.dtype

    @staticmethod
    def of(gradients: Tensor, inputs: Tensor, spare: dict[Hashable, Tensor] | None = None) -> OuterBlock:
        """The block of a weight ``[O, I]``, from output gradients ``[V, N, T, O]`` and inputs ``[1, N, T, I]``."""
        dtype = accumulator(gradients, inputs).dtype
        sides = OuterOperand(gradients, True, dtype, 1, spare), OuterOperand(inputs, False, dtype)
        return OuterBlock(*sides, (gradients.shape[-1], inputs.shape[-1]))

    @property
    def gradients(self) -> OuterOperand:
        """The stacked side."""
        return self.left if self.left.stacked else self.right

    @property
    def inputs(self) -> OuterOperand:
        """The side that all columns share."""
        return self.right if self.left.stacked else self.left

    @property
    def use(self) -> Hashable:
        return "outer", self.layout, self.left.stacked

    def joined(self, blocks: Sequence[OuterBlock], dtype: torch.dtype) -> OuterBlock:
        """The sum of ``blocks``, which have this one's `use`, as one block with all their positions."""
        # Both sides alike, or a later regrouping would order their positions differently.
        joiner = join if all(block._explicit for block in blocks) else Joined
        left = joiner([block.left for block in blocks], dtype)
        right = joiner([block.right for block in blocks], dtype)
        return OuterBlock(left, right, self.shape, self._joined_counts(blocks), all(b.folds_bias for b in blocks))

    def transposed(self) -> Block:
        groups, height, width = self.layout
        if groups != 1 or self.shape != (height, width) or self.right.interleave > 1:
            return super().transposed()
        if not self._explicit:
            return OuterBlock(self.right, self.left, (width, height), self.counts, self.folds_bias)
        block = self._clone()
        block.left, block.right = self.right, self.left
        block.layout, block.shape = (1, width, height), torch.Size((width, height))
        return block

    def yields_total(self, moments: Moment) -> bool:
        if Moment.TOTAL in moments:
            return True
        forms = Moment.DENSE in moments or Moment.SQUARES in moments
        forms = forms or (Moment.NORMS in moments and not self._prefers_gram(with_total=True))
        return forms and 2 * self.positions > cost.memory_cost(self._operand_dtype)

    def weighted_total(self, weights: Tensor) -> Tensor:
        # Nothing has checked formed values for cancellation, which would magnify the rounding of weighted operands.
        return super().weighted_total(weights) if self._formed else self._total(weights.to(self.dtype))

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
        wide_product(left.mT, right, result.view(self.samples, *self.layout))
        return result

    def kronecker(
        self, sharing: Sharing, max_size: int, previous: KroneckerSums | None = None, low_rank: bool = False
    ) -> KroneckerSums:
        check_sharing(sharing)
        operands = self.left, self.right, self.counts, self.folds_bias, self.may_be_padded
        return two_factors(*operands, self.use, sharing, max_size, previous, low_rank)

    @property
    def _mapping_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self._operand_dtype == torch.bfloat16 else self.dtype

    def _mapped(self, left: Basis | None, right: Basis | None, sizes: tuple[int, int]) -> Block:
        shape = mapped_shape(left, right, sizes)
        if sizes != (self._height, self.right.features) or not self._maps_operands(left, right, shape):
            return super()._mapped(left, right, sizes)
        groups, first = self.left.groups, self.left
        second = self.right.holding(self.right.ordered) if right is None else self.right.mapped(right)
        if left is not None and groups == 1:
            first = first.mapped(left)
        elif left is not None:  # It mixes the groups, so they become positions.
            sides = first.mapped(torch.unflatten(left.to_dense(), 0, (groups, -1))), second
            first, second = (side.holding(side.ordered.flatten(2, 3)[:, :, None]) for side in sides)
        return OuterBlock(first, second, shape)

    def _maps_operands(self, left: Basis | None, right: Basis | None, shape: tuple[int, int]) -> bool:
        """Whether to map the operands, not the values: if that takes fewer multiplications, or has tensor cores."""
        _, height, width = self.layout
        rows, columns = (0 if matrix is None else matrix.shape[1] for matrix in (left, right))
        by_operands = self.positions * (height * rows + width * columns + (rows or height) * shape[1])
        by_values = self.positions * height * width + height * (width * columns + rows * shape[1])
        return by_operands <= by_values or self._operand_dtype in cost.HALF

    def _with_constant_input(self) -> Block:
        if not self.folds_bias:
            return super()._with_constant_input()
        inputs = self.inputs.holding(torch.nn.functional.pad(self.inputs.ordered, (0, 1), value=1.0))
        left, right = (self.left, inputs) if self.left.stacked else (inputs, self.right)
        return OuterBlock(left, right, (left.groups * left.features, right.features))

    @property
    def _n_bytes(self) -> int:
        return self.left.n_bytes + self.right.n_bytes

    @property
    def _squares_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.positions == 1 and self._operand_dtype == torch.bfloat16 else self.dtype

    @property
    def _is_worth_keeping(self) -> bool:
        size = 2 if self._operand_dtype == torch.bfloat16 else self.dtype.itemsize
        return self.columns * self.samples * self.shape.numel() * size <= 2 * self._n_bytes

    def _compact(self) -> Block:
        values = self._moments.get(Moment.KEPT)
        return super()._compact() if values is None else DenseBlock(self._unflatten(values))

    def _fitting(self, elements: int) -> int:
        if cost.on_cpu(self.device):
            return cost.items_per_chunk(elements, self._like)
        like = self.left.source if self._operand_dtype == torch.bfloat16 else self._like
        return cost.items_per_chunk(elements, like, cost.chunks_beside(self._n_bytes, self.device))

    @property
    def _height(self) -> int:
        return self.left.groups * self.left.features

    @property
    def _footprint(self) -> int:
        return self.shape.numel() + self.gradients.footprint

    @property
    def _shared_footprint(self) -> int:
        return self.inputs.footprint

    def _operands_per_tile(self, extra: int) -> int:
        if self.left.is_view and self.right.is_view:
            return self._fitting(extra)
        footprint = self.left.footprint + self.right.footprint
        return min(self._fitting(extra), max(self._fitting(footprint), cost.DEPTH // max(self.positions, 1)))

    def _regrouped(self, how: Regrouping) -> Block:
        block = self._clone()
        block.left, block.right = self.left.regrouped(how), self.right.regrouped(how)
        block.columns, block.samples, block.positions = how.columns, how.samples, block.left.positions
        if how.shared and (how.pads or self.counts is not None):
            block.counts = how.shared(self._counts()).sum(2, keepdim=True)
        return block

    def _matrices(self) -> tuple[Tensor, Tensor]:
        """Both sides of a block with one column, as ``[N * G, T, D]``."""
        left, right = self.left.source, self.right.source
        if self._explicit and left.dtype == right.dtype == self._operand_dtype and left.ndim == right.ndim == 4:
            return left[0], right[0]
        return self.left.vectors.flatten(0, 2), self.right.vectors.flatten(0, 2)

    def _flat(self) -> Tensor:
        if self.columns == 1:
            left, right = self._matrices()
            return rounded_product(left.mT, right).reshape(1, self.samples, self.shape.numel())
        left, right = self.left.vectors.mT, self.right.vectors
        if len(left) == 1 or self.left.groups > 1:
            return rounded_product(left, right).flatten(2)
        # One product per sample, with all columns in it, makes better use of the shared side.
        values = rounded_product(pooled(left.transpose(0, 1)), right[0])
        return values.reshape(self.samples, self.columns, self.shape.numel()).transpose(0, 1)

    def _write(self, target: Tensor) -> Tensor:
        if self._operand_dtype == torch.bfloat16 and self.positions > 1:
            return super()._write(target)  # The same rounded values as for any other reduction.
        values = wide_product(self.left.vectors.mT, self.right.ordered, torch.unflatten(target, 2, self.layout))
        return values.flatten(2).clone() if tracked(values) else values.flatten(2)  # Later tiles write to it too.

    def _unflatten(self, flat: Tensor) -> Tensor:
        if self.right.interleave > 1:
            matrices = self.right.in_order(torch.unflatten(flat, -1, (self._height, self.right.features)))
            return matrices.reshape(flat.shape[:-1] + self.shape)
        return super()._unflatten(flat)

    def _reduce(self, moments: Moment) -> dict[Moment, Tensor]:
        if self.positions == 1:
            return self._reduce_single(moments)
        wants_total, wants_norms = Moment.TOTAL in moments, Moment.NORMS in moments
        needs_values = Moment.DENSE in moments or Moment.SQUARES in moments
        if needs_values or (wants_norms and not self._prefers_gram(wants_total)):
            return self._reduce_values(moments)
        results = {Moment.TOTAL: self._total(None)} if wants_total else {}
        if wants_norms:
            results[Moment.NORMS], terms = self._norms_by_gram()
            self._cancellation = cancellation(results[Moment.NORMS], terms, self._operand_dtype)
        return results

    def _norms_by_gram(self) -> tuple[Tensor, Tensor]:
        """``[V, N]`` twice: the squared norms, and the sums of the squared norms of each position's outer product."""
        extra = 4 * self.left.groups * self.positions**2
        if self.columns == 1 and self.left.is_view and self.right.is_view and self.samples <= self._fitting(extra):
            return gram_norms(*self._matrices(), self.columns, self.samples, self.left.groups)
        norms, terms = (self._like.new_empty(self.columns, self.samples) for _ in range(2))
        for columns, rows, tile in self._operand_tiles(extra):
            sizes = tile.columns, tile.samples, self.left.groups
            norms[columns, rows], terms[columns, rows] = gram_norms(tile.left.vectors, tile.right.vectors, *sizes)
        return norms, terms

    def _reduce_single(self, moments: Moment) -> dict[Moment, Tensor]:
        """`_reduce` for one position, where the square of an outer product is the outer product of the squares."""
        left, right = self.left.ordered, self.right.ordered
        results = {}
        if Moment.DENSE in moments:
            results[Moment.DENSE] = dense = self._allocate(self.columns, self.samples, shape=self.shape)
            wide_product(left.mT, right, dense.view(self.columns, self.samples, *self.layout))
        left, right = left.transpose(1, 3)[:, 0], right.transpose(1, 3)[:, 0]  # [column, group, sample, feature]
        if Moment.TOTAL in moments:
            results[Moment.TOTAL] = wide_product(left.mT, right).view(self.columns, *self.shape)
        if Moment.SQUARES in moments:
            squares = column_squares(left).mT, column_squares(right)
            if self._operand_dtype == torch.bfloat16:  # All terms are positive, so rounding them is harmless.
                squares = squares[0].bfloat16(), squares[1].bfloat16()
            results[Moment.SQUARES] = wide_product(*squares).view(self.shape)
        if Moment.NORMS in moments:
            results[Moment.NORMS] = (squared_norms(left) * squared_norms(right)).sum(1)
        return results

    @property
    def _matrix_shape(self) -> tuple[int, int] | None:
        return self.layout[1:] if self._explicit else None

    def _band(self, rows: slice) -> Block:
        left = self.left.on(self.left.source[..., rows])
        return OuterBlock(left, self.right, (left.features, self.right.features))

    def _prefers_gram(self, with_total: bool) -> bool:
        """Whether the norms come cheaper without forming the values."""
        groups, height, width = self.layout
        features = height + width if self.columns < 2 else self.gradients.features + self.inputs.features / self.columns
        sizes, count = (self.positions, height, width), self.columns * self.samples * groups
        return cost.prefers_gram(sizes, features, count, with_total, self._operand_dtype, self.device)

    def _total(self, weights: Tensor | None) -> Tensor:
        """The weighted sum over samples, as one matrix product over samples and positions."""

        def term(rows: slice, tile: OuterBlock) -> Tensor:
            left, right = tile.left.vectors, tile.right.vectors
            if weights is not None:
                left, right = weighted(left, right, weights[rows, None, None, None])
            return wide_product(pooled(left).mT, pooled(right)).flatten(1)

        return self._added_up((columns, term(rows, tile)) for columns, rows, tile in self._operand_tiles())

    def pairs_with(self, other: Block, same_column: bool, same_sample: bool) -> bool:
        """Whether inner products with ``other`` come cheaper from pairs of positions than from the values."""
        if not isinstance(other, OuterBlock) or other.layout != self.layout:
            return False
        return prefers_pairs(
            self._sides, other._sides, other.left.stacked == self.left.stacked, same_column, same_sample
        )

    @property
    def _sides(self) -> Sides:
        return self.inputs, self.gradients

    def _inner(self, other: Block, same_column: bool, same_sample: bool) -> Tensor:
        if isinstance(other, OuterBlock) and other.layout == self.layout:
            is_alike = other.left.stacked == self.left.stacked
            mixes = is_alike and not same_column and prefers_mixing(self._sides, other._sides)
            # Products within a sample are a part of norms, which have their own check.
            if (mixes or self.pairs_with(other, same_column, same_sample)) and (
                same_sample or not any(block._cancels() for block in {self, other})
            ):
                if mixes:
                    return mixed_gram(self._sides, other._sides, self._zero_products(other, False, False))
                return self._inner_by_positions(other, same_column, same_sample)
        return super()._inner(other, same_column, same_sample)

    def _cancels(self) -> bool:
        """Whether pairs of positions would lose the digits of some value's inner products. Waits for the device."""
        if self.positions < 2 or self._like.is_meta:
            return False
        return bool((cancellation(*self._norms_by_gram(), self._operand_dtype) > 0).any())

    def _inner_by_positions(self, other: OuterBlock, same_column: bool, same_sample: bool) -> Tensor:
        """`_inner` as the sum over pairs of positions of ``<left, left'> <right, right'>``."""
        result = self._zero_products(other, same_column, same_sample)
        extra = 2 * result.shape[2:].numel() * self.left.groups * self.positions * other.positions
        for columns, rows, tile in self._operand_tiles(extra):
            if other is self and same_sample:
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
