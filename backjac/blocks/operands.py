"""The operands of a factored block, in one canonical layout.

A side stands for the vectors ``[column, sample, group, position, feature]``. It is either a stack of output
gradients, or a layer's input, which all columns share: then its column axis has size 1.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from backjac.blocks import cost, regrouping
from backjac.blocks.algebra import SymmetricSum, once_if_shared, packed, pair, pooled, sum_of_squares, wide_product
from backjac.blocks.low_rank import Basis
from backjac.blocks.regrouping import Regrouping

AnyOperand = TypeVar("AnyOperand", bound="OuterOperand")


class OuterOperand:
    """Vectors that are the entries of a tensor ``[V, N, term, *more positions, group * feature]``.

    Attributes:
        source: The tensor, in any memory layout.
        stacked: Whether it is the gradient side.
        dtype: The dtype of sums. Where tensor cores multiply a 16-bit source as it is, `vectors` keep its dtype.
        groups: The number of groups.
        positions: The number of vectors for each column, sample and group.
        features: The length of a vector.
        spare: A cache that the blocks of a layer's weight and bias share, for the products that both need.
        interleave: k, if `vectors` orders its features ``(k, channel)`` but the parameter ``(channel, k)``.
        is_sequence: Whether each position is an entry of the source, and not a patch of an image.
    """

    interleave = 1
    is_sequence = True
    _history: tuple[Hashable, ...] = ()
    _laid_out: Tensor | None = None
    _in_order: Tensor | None = None

    def __init__(
        self,
        source: Tensor,
        stacked: bool,
        dtype: torch.dtype,
        groups: int = 1,
        spare: dict[Hashable, Tensor] | None = None,
    ) -> None:
        self.source, self.stacked, self.dtype, self.groups, self.spare = source, stacked, dtype, groups, spare
        self.positions, self.features = self._sizes()

    def _sizes(self) -> tuple[int, int]:
        """`positions` and `features`, for the present source."""
        shape = self.source.shape
        return shape[2] if len(shape) == 4 else math.prod(shape[2:-1]), shape[-1] // self.groups

    @property
    def terms(self) -> int:
        """How many entries of a vector are stored and multiplied: all of them, or 1 for a one-hot vector."""
        return self.features

    @property
    def footprint(self) -> int:
        """The number of elements that a tile holds for each column and sample."""
        return self.groups * self.positions * self.terms

    @property
    def like(self) -> Tensor:
        """Any tensor of `dtype` on the source's device."""
        return self.source if self.source.dtype == self.dtype else self.source.new_empty(0, dtype=self.dtype)

    @property
    def n_bytes(self) -> int:
        """The bytes that the side keeps alive."""
        return self.source.numel() * self.source.element_size()

    @property
    def stays_half(self) -> bool:
        """Whether `vectors` have the 16-bit dtype of the source."""
        return self.dtype == torch.float32 and cost.multiplies_half(self.source, self.source)

    @property
    def is_view(self) -> bool:
        """Whether `vectors` cost no copy, so that a matrix product is better off without tiles."""
        if type(self) is not OuterOperand or not (self.source.dtype == self.dtype or self.stays_half):
            return False
        return self.source.is_contiguous() or not cost.on_cpu(self.source.device)

    @property
    def vectors(self) -> Tensor:
        """``[V, N, G, T, D]``: the vectors, as a view if possible. A copy is cached, so ask for it on tiles only."""
        if self._laid_out is None:
            self._laid_out = self._vectors()
        return self._laid_out

    @property
    def ordered(self) -> Tensor:
        """`vectors`, with the features in the parameter's order."""
        if self._in_order is None:
            self._in_order = self._ordered()
        return self._in_order

    def cast(self, tensor: Tensor) -> Tensor:
        """The source, or a part of it, in the dtype of `vectors`."""
        if tensor.dtype == self.dtype or (self.dtype == torch.float32 and cost.multiplies_half(tensor, tensor)):
            return tensor
        return tensor.to(self.dtype)

    def _vectors(self) -> Tensor:
        source = self.cast(self.source)
        columns, samples, *_, size = source.shape
        if self.groups == 1:
            return source.reshape(columns, samples, 1, self.positions, size)
        return source.reshape(columns, samples, self.positions, self.groups, self.features).transpose(2, 3)

    def _ordered(self) -> Tensor:
        return self.in_order(self.vectors)

    def in_order(self, tensor: Tensor) -> Tensor:
        """Put the features on the last axis into the parameter's order."""
        if self.interleave == 1:
            return tensor
        return packed(torch.unflatten(tensor, -1, (self.interleave, -1)).mT).flatten(-2)

    def regrouped(self: AnyOperand, how: Regrouping) -> AnyOperand:
        """The same kind of side, with its rows rearranged."""
        rearrange = how.stacked if self.stacked else how.shared
        return self if rearrange is None else self.on(rearrange(self.source), how.key)

    def on(self: AnyOperand, source: Tensor, key: Hashable = None) -> AnyOperand:
        """A copy of this side with another ``source``. With the ``key`` of a regrouping, it goes on sharing `spare`."""
        side = object.__new__(type(self))
        side.__dict__.update(self.__dict__, _laid_out=None, _in_order=None)
        side.source, side._history = source, (*self._history, key)
        side.positions, side.features = side._sizes()
        side.spare = None if key is None else self.spare
        return side

    def masked(self, keep: Tensor) -> OuterOperand:
        """This side, which must be a sequence, with zeros at the positions where ``keep``, ``[N, T]``, is false."""
        return self.on(torch.where(keep.view(*self.source.shape[1:-1], 1), self.source, 0))

    def mapped(self, matrices: Basis) -> OuterOperand:
        """This side times ``matrices``, computed in their dtype: one ``[D, E]``, or ``[G, D, E]`` for the groups."""
        vectors = once_if_shared(self.ordered).to(matrices.dtype)
        if matrices.dim() == 2:  # matmul would take a strided stack row by row
            products = (vectors.flatten(0, -2) @ matrices).view(*vectors.shape[:-1], matrices.shape[1])
        else:
            products = torch.einsum("vngtd,gde->vngte", vectors, matrices)
        return self.holding(products.expand(-1, self.source.shape[1], -1, -1, -1))

    def holding(self, vectors: Tensor) -> OuterOperand:
        """A plain side of these ``vectors``, ``[V, N, G, T, D]``, with this side's `stacked` and `dtype`."""
        return OuterOperand(vectors.transpose(2, 3).flatten(3), self.stacked, self.dtype, vectors.shape[2])

    def position_sums(self) -> OuterOperand:
        """The side with one position for each sample, whose vector is the sum over the sample's positions."""
        sums = self.like.new_empty(*self.source.shape[:2], 1, self.groups * self.features)
        for columns, rows, tile in self._tiles():
            sums[columns, rows, 0] = self.in_order(tile.vectors.sum(3, dtype=self.dtype)).flatten(2)
        return OuterOperand(sums, self.stacked, self.dtype, self.groups)

    def position_means(self, counts: Tensor) -> OuterOperand:
        """`position_sums`, divided by each sample's number of real positions, ``[1, N, 1]``."""
        sums = self.position_sums()
        return sums.on(sums.source / counts[..., None])

    def inner(self, other: OuterOperand, same_column: bool, same_sample: bool) -> Tensor:
        """``[V, N, W, M, G, T, S]``: inner products with the vectors of ``other``, as in `pair`."""
        if other is not self or self.positions != 1 or same_sample:
            return other._inner_from(self, same_column, same_sample)
        return self.once(("inner", same_column), lambda: self._inner_from(self, same_column, same_sample))

    def once(self, name: Hashable, compute: Callable[[], Tensor], copy: bool = False) -> Tensor:
        """``compute()``, run once for a weight and its bias. With ``copy``, the two get separate tensors."""
        if self.spare is None:
            return compute()
        if (key := (name, self._history, self.dtype)) in self.spare:
            return self.spare.pop(key)
        result = compute()
        self.spare[key] = result.clone() if copy else result
        return result

    def _inner_from(self, other: OuterOperand, same_column: bool, same_sample: bool) -> Tensor:
        """``other.inner(self)``, so that either side can bring a shortcut."""
        mine, theirs = self.vectors, other.vectors
        if self.interleave != other.interleave:
            mine, theirs = self.ordered, other.ordered
        return pair(theirs, mine, same_column, same_sample)

    def first_moment(self) -> Tensor:
        """``[G, D]``: the sum of all vectors."""
        return self.source.sum(tuple(range(self.source.dim() - 1)), dtype=self.dtype).view(self.groups, self.features)

    def second_moment(self, diagonal: bool, scale: float = 1.0) -> Tensor:
        """``[G, D, D]``, or its diagonal ``[G, D]``: ``scale`` times the sum of all vectors' outer squares."""
        if diagonal:
            squares = self.like.new_zeros(self.groups, self.features)
            for _, _, tile in self._tiles():
                squares.add_(sum_of_squares(tile.vectors, (0, 1, 3)), alpha=scale)
            return self.in_order(squares)
        moment = self.in_order(self._outer_squares(scale))
        if self.interleave == 1:
            return moment
        return torch.unflatten(moment, 1, (self.interleave, -1)).transpose(1, 2).flatten(1, 2)

    def _outer_squares(self, scale: float) -> Tensor:
        """The full `second_moment`, with its features in the order of `vectors`."""
        if self.features <= min(cost.STRIP, self.positions // 4):  # Sample by sample, which saves pooling them.
            sums = self.like.new_zeros(self.groups, self.features, self.features)
            for _, _, tile in self._tiles():
                sums.add_(wide_product(tile.vectors.mT, tile.vectors).sum((0, 1)), alpha=scale)
            return sums
        depth = math.prod(self.source.shape[:2]) * self.positions
        moment = SymmetricSum(self.groups, self.features, depth, self.like, scale)
        for tile in [self] if self.is_view and self.groups == 1 else (tile for _, _, tile in self._tiles()):
            moment.add(pooled(tile.vectors.flatten(0, 1)))
        return moment.result()

    def gradient_factor(self, summed: bool, diagonal: bool) -> Tensor:
        """`second_moment` of the vectors or of their `position_sums`, computed once for a weight and its bias."""

        def factor() -> Tensor:
            return (self.position_sums() if summed and self.positions != 1 else self).second_moment(diagonal)

        return self.once(("factor", summed, diagonal), factor, copy=True)

    def _tiles(self, footprint: int | None = None) -> Iterator[tuple[slice, slice, OuterOperand]]:
        n_columns, n_samples = self.source.shape[:2]
        if self.is_view and not cost.on_cpu(self.source.device):
            yield slice(0, n_columns), slice(0, n_samples), self
            return
        count = cost.items_per_product(footprint or self.footprint, self.positions, self.like)
        for rows in cost.slices(n_samples, count):
            strip = self.regrouped(regrouping.select_rows(n_columns, n_samples, rows))
            for columns in cost.slices(n_columns, max(1, count // n_samples)):
                yield columns, rows, strip.regrouped(regrouping.select_columns(n_columns, n_samples, columns))


class Joined(OuterOperand):
    """The positions of several sides, one after another, each laid out only when a tile needs it."""

    is_sequence = False

    def __init__(self, parts: Sequence[OuterOperand], dtype: torch.dtype) -> None:
        self._parts = parts
        super().__init__(parts[0].source, parts[0].stacked, dtype, parts[0].groups)

    def _sizes(self) -> tuple[int, int]:
        return sum(part.positions for part in self._parts), self._parts[0].features

    @property
    def n_bytes(self) -> int:
        return sum(part.n_bytes for part in self._parts)

    def _vectors(self) -> Tensor:
        return torch.cat([self.cast(part.ordered) for part in self._parts], 3)

    def first_moment(self) -> Tensor:
        return torch.stack([part.first_moment().to(self.dtype) for part in self._parts]).sum(0)

    def regrouped(self, how: Regrouping) -> Joined:
        if not self.stacked and how.shared is None:
            return self
        return Joined([part.regrouped(how) for part in self._parts], self.dtype)


def join(sides: Sequence[OuterOperand], dtype: torch.dtype) -> OuterOperand:
    """Concatenate the positions of ``sides``, which must be plain tensors of vectors, into one side."""
    source = torch.cat([side.source.flatten(2, -2) for side in sides], 2)
    return OuterOperand(source, sides[0].stacked, dtype, sides[0].groups)
