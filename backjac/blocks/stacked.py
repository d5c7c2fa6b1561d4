"""A parameter whose slices ``p[i]`` are used one by one, such as the experts of a mixture in one ``[E, out, in]``."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from backjac.blocks.base import Block, mapped_shape
from backjac.blocks.factors import block_diagonal
from backjac.blocks.kronecker import KroneckerSums, Sharing
from backjac.blocks.kronecker_product import KroneckerProduct, diagonal_of
from backjac.blocks.low_rank import Basis, Factor
from backjac.blocks.parts import DisjointBlock, Part
from backjac.blocks.regrouping import Regrouping


class StackedBlock(DisjointBlock):
    """The block of a parameter with ``length`` slices, from the blocks of one or more of them. The others are zero.

    Its Kronecker factors are those of one matrix that holds the slices one above the other: the first factor is
    block-diagonal, and all slices share the second.

    Attributes:
        slices: The block of each slice that is used, by its index.
    """

    def __init__(self, parts: Mapping[int, Block], length: int, shape: Sequence[int] | None = None) -> None:
        first = max(parts.values(), key=lambda part: part.dtype.itemsize)
        super().__init__(first.columns, first.samples, (length, *first.shape) if shape is None else shape, first._like)
        self.slices, self.length, self._first = parts, length, first
        self.positions = max(part.positions for part in parts.values())

    @property
    def parts(self) -> list[Part]:
        return [Part(block, index) for index, block in self.slices.items()]

    @property
    def holds_matrices(self) -> bool:
        """Whether the parameter is ``[E, rows, columns]``, so that `transposed` swaps the last two axes."""
        return len(self.shape) == 3 and self.shape[1:] == self._first.shape

    def transposed(self) -> Block:
        if not self.holds_matrices:
            return super().transposed()
        return StackedBlock({index: part.transposed() for index, part in self.slices.items()}, self.length)

    def kronecker(
        self, sharing: Sharing, max_size: int, previous: KroneckerSums | None = None, low_rank: bool = False
    ) -> KroneckerSums:
        if not self._is_factored:
            return super().kronecker(sharing, max_size, previous, low_rank)
        use, height = self._first.use, self._first._height
        firsts, pooled = {}, self._like.new_zeros(())
        count: Tensor | int = 0
        reached: dict[Hashable, Any] = {}
        for index, part in self.slices.items():
            sums = part.kronecker(sharing, max_size, KroneckerSums.part(previous, ("slice", index)))
            product, reached["slice", index] = sums.products[use], sums.reached
            first, second = product.dense_factors()
            first = diagonal_of(first) if self.length * height > max_size else first
            # The input factor is a mean over the rows of all slices, so here each slice adds its sum.
            firsts[index] = first * product.rows if product.input_axis == 0 else first
            pooled = pooled + (second * product.rows if product.input_axis == 1 else second)
            count = count + product.rows
        zeros, axis = torch.zeros_like(first), product.input_axis or 0
        factors: list[Factor] = [
            block_diagonal(torch.stack([firsts.get(index, zeros) for index in range(self.length)])),
            pooled,
        ]
        factors[axis] = factors[axis] / (count + (count == 0))
        return KroneckerSums.after(previous, {("stacked", use): KroneckerProduct(factors, axis, None, count)}, reached)

    @property
    def _is_factored(self) -> bool:
        """Whether all slices are sums of outer products, and split in the same way."""
        return self._first.use is not None and all(part.use == self._first.use for part in self.slices.values())

    @property
    def _height(self) -> int:
        return self.length * self._first._height if self._is_factored else self.shape[0]

    def _mapped(self, left: Basis | None, right: Basis | None, sizes: tuple[int, int]) -> Block:
        if left is not None or sizes[0] % self.length:  # It mixes the slices.
            return super()._mapped(left, right, sizes)
        slices = {index: part.mapped(None, right) for index, part in self.slices.items()}
        return StackedBlock(slices, self.length, mapped_shape(left, right, sizes))

    def _changed(self, change: Callable[[Block], Block]) -> StackedBlock:
        return StackedBlock({index: change(part) for index, part in self.slices.items()}, self.length, self.shape)

    def _compact(self) -> Block:
        return self._changed(Block.kept)

    def _regrouped(self, how: Regrouping) -> Block:
        return self._changed(lambda part: part._regrouped(how))

    def _inner(self, other: Block, same_column: bool, same_sample: bool) -> Tensor:
        if not (isinstance(other, StackedBlock) and other._first.shape == self._first.shape):
            return super()._inner(other, same_column, same_sample)
        result = self._zero_products(other, same_column, same_sample)
        for index in self.slices.keys() & other.slices.keys():
            result += self.slices[index]._inner(other.slices[index], same_column, same_sample)
        return result
