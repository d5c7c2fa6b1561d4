"""A parameter whose slices ``p[i]`` are used one by one, such as the experts of a mixture in one ``[E, out, in]``."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from backjac.blocks.base import Block
from backjac.blocks.factors import block_diagonal
from backjac.blocks.kronecker import KroneckerSums, Sharing
from backjac.blocks.kronecker_product import KroneckerProduct, diagonal_of
from backjac.blocks.moments import Moment
from backjac.blocks.regrouping import Regrouping


class StackedBlock(Block):
    """The block of a parameter with ``length`` slices, from the blocks of one or more of them. The others are zero.

    Its Kronecker factors are those of one matrix that holds the slices one above the other: the first factor is
    block-diagonal, and all slices share the second.

    Attributes:
        parts: By the index of the slice, counted from 0.
    """

    def __init__(self, parts: Mapping[int, Block], length: int, shape: Sequence[int] | None = None) -> None:
        first = max(parts.values(), key=lambda part: part.dtype.itemsize)
        super().__init__(first.columns, first.samples, (length, *first.shape) if shape is None else shape, first._like)
        self.parts, self.length, self._first = parts, length, first
        self.positions = max(part.positions for part in parts.values())

    @property
    def holds_matrices(self) -> bool:
        """Whether the parameter is ``[E, rows, columns]``, so that `transposed` swaps the last two axes."""
        return len(self.shape) == 3 and self.shape[1:] == self._first.shape

    def transposed(self) -> Block:
        if not self.holds_matrices:
            return super().transposed()
        return StackedBlock({index: part.transposed() for index, part in self.parts.items()}, self.length)

    def weighted_total(self, weights: Tensor) -> Tensor:
        return self._placed(lambda part: part.weighted_total(weights), self.columns).view(self.columns, *self.shape)

    def kronecker(self, sharing: Sharing, max_size: int, previous: KroneckerSums | None = None) -> KroneckerSums:
        if not self._is_factored:
            return super().kronecker(sharing, max_size, previous)
        use, height = self._first.use, self._first._height
        firsts, pooled = {}, self._like.new_zeros(())
        count: Tensor | int = 0
        reached: dict[Hashable, Any] = {}
        for index, part in self.parts.items():
            sums = part.kronecker(sharing, max_size, KroneckerSums.part(previous, ("slice", index)))
            product, reached["slice", index] = sums.products[use], sums.reached
            first, second = product.factors
            first = diagonal_of(first) if self.length * height > max_size else first
            # The input factor is a mean over the rows of all slices, so here each slice adds its sum.
            firsts[index] = first * product.rows if product.input_axis == 0 else first
            pooled = pooled + (second * product.rows if product.input_axis == 1 else second)
            count = count + product.rows
        zeros, axis = torch.zeros_like(first), product.input_axis or 0
        factors = [block_diagonal(torch.stack([firsts.get(index, zeros) for index in range(self.length)])), pooled]
        factors[axis] = factors[axis] / (count + (count == 0))
        return KroneckerSums.after(previous, {("stacked", use): KroneckerProduct(factors, axis, None, count)}, reached)

    def eigenbasis_squares(self, bases: Sequence[Tensor | None], bias: bool = False) -> Tensor:
        if bias or len(bases) == 1 or bases[0] is not None or not self._is_factored:
            return super().eigenbasis_squares(bases, bias)
        return self._placed(lambda part: part.eigenbasis_squares(bases)).view(self._height, -1)

    @property
    def _is_factored(self) -> bool:
        """Whether all slices are sums of outer products, and split in the same way."""
        return self._first.use is not None and all(part.use == self._first.use for part in self.parts.values())

    @property
    def _height(self) -> int:
        return self.length * self._first._height if self._is_factored else self.shape[0]

    def _placed(self, reduce: Callable[[Block], Tensor], *axes: int) -> Tensor:
        """``[*axes, P]``, from each part's ``[*axes, *part.shape]``."""
        size = self._first.shape.numel()
        result = self._like.new_zeros(*axes, self.length, size)
        for index, part in self.parts.items():
            result[..., index, :] = reduce(part).reshape(*axes, size)
        return result.flatten(-2)

    def _mapped(self, change: Callable[[Block], Block]) -> StackedBlock:
        return StackedBlock({index: change(part) for index, part in self.parts.items()}, self.length, self.shape)

    def _compact(self) -> Block:
        return self._mapped(Block.kept)

    def _regrouped(self, how: Regrouping) -> Block:
        return self._mapped(lambda part: part._regrouped(how))

    def _flat(self) -> Tensor:
        return self._placed(Block._ordered, self.columns, self.samples)

    def _reduce(self, moments: Moment) -> dict[Moment, Tensor]:
        if Moment.DENSE in moments:
            return self._reduce_values(moments)
        results = {}
        for part in self.parts.values():
            part.prepare(moments)
        if Moment.TOTAL in moments:
            results[Moment.TOTAL] = self._unflatten(self._placed(Block.total, self.columns))
        if Moment.SQUARES in moments:
            results[Moment.SQUARES] = self._unflatten(self._placed(Block.squares))
        if Moment.NORMS in moments:
            norms = (part.norms() for part in self.parts.values())
            results[Moment.NORMS] = functools.reduce(torch.add, norms, self._like.new_zeros(()))
        return results

    def _inner(self, other: Block, same_column: bool, same_sample: bool) -> Tensor:
        if not (isinstance(other, StackedBlock) and other._first.shape == self._first.shape):
            return super()._inner(other, same_column, same_sample)
        result = self._pairs(other, same_column, same_sample)
        for index in self.parts.keys() & other.parts.keys():
            result += self.parts[index]._inner(other.parts[index], same_column, same_sample)
        return result
