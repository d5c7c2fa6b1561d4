"""Blocks without two factors: explicit values, sums of terms, and zeros."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from backjac._memory import empty
from backjac.blocks import cost
from backjac.blocks.algebra import accumulator, weighted_sum
from backjac.blocks.base import Block, mapped_shape
from backjac.blocks.factors import gradient_factor
from backjac.blocks.kronecker import KroneckerSums, Sharing, check_sharing
from backjac.blocks.kronecker_product import KroneckerProduct
from backjac.blocks.low_rank import Basis
from backjac.blocks.moments import Moment
from backjac.blocks.operands import OuterOperand
from backjac.blocks.regrouping import Regrouping

_SMALL = 2**20  # entries. Copying so many takes a GPU no longer than starting a kernel does.


class Unfactored(Block):
    """A block whose values take no more room than its operand, so that it needs no tiles."""

    def weighted_total(self, weights: Tensor) -> Tensor:
        return weighted_sum(weights, self._values()).view(self.columns, *self.shape)

    def write_to(self, target: Tensor) -> None:
        target.copy_(self._values())

    @abstractmethod
    def _values(self) -> Tensor:
        """``[V, N, P]``: the values in any dtype, and as a view of the operand if possible."""

    def _reduce(self, moments: Moment) -> dict[Moment, Tensor]:
        if Moment.DENSE not in moments:
            return self._reduce_flat(self._values(), moments)
        if self.columns * self.samples > self._fitting(self.shape.numel()):
            return super()._reduce(moments)
        flat = self._flat().contiguous()
        return self._reduce_flat(flat, moments) | {Moment.DENSE: self._unflatten(flat)}


class DenseBlock(Unfactored):
    """A block given by its ``values``, ``[V, N, *shape]``."""

    def __init__(self, values: Tensor) -> None:
        if values.dim() < 2:
            raise ValueError(f"A dense block takes values [V, N, *shape], but got shape {tuple(values.shape)}.")
        size = values.shape
        super().__init__(size[0], size[1], size[2:], accumulator(values))
        self.values = values

    def reshaped(self, shape: Sequence[int]) -> Block:
        return DenseBlock(self.values.reshape(self.columns, self.samples, *super().reshaped(shape).shape))

    def transposed(self) -> Block:
        return DenseBlock(self.values.transpose(2, 3))

    def _regrouped(self, how: Regrouping) -> Block:
        terms = how.stacked(self.values[:, :, None])
        return DenseBlock(terms[:, :, 0] if terms.shape[2] == 1 else terms.sum(2, dtype=self.dtype))

    def _flat(self) -> Tensor:
        values = self.values.to(self.dtype, copy=True, memory_format=torch.contiguous_format)
        return values.view(self.columns, self.samples, self.shape.numel())

    def _values(self) -> Tensor:
        return (
            self.values if len(self.shape) == 1 else self.values.reshape(self.columns, self.samples, self.shape.numel())
        )

    def _compact(self) -> Block:
        return self._clone()

    def _reduce(self, moments: Moment) -> dict[Moment, Tensor]:
        if moments is Moment.TOTAL:
            return {moments: self.values.sum(1, dtype=self.dtype).contiguous()}
        return super()._reduce(moments)


class BiasBlock(Unfactored):
    """The sum over T of ``terms``, ``[V, N, T, O]``, which are kept for Kronecker factors."""

    def __init__(self, terms: Tensor | OuterOperand) -> None:
        self.terms = side = OuterOperand(terms, True, accumulator(terms).dtype) if isinstance(terms, Tensor) else terms
        columns, samples, *_, size = side.source.shape
        super().__init__(columns, samples, (size,), side.like)
        self.positions = side.positions

    def kronecker(
        self, sharing: Sharing, max_size: int, previous: KroneckerSums | None = None, low_rank: bool = False
    ) -> KroneckerSums:
        check_sharing(sharing)
        factor = gradient_factor(self.terms, 0, sharing, self.shape.numel() > max_size, low_rank)
        return KroneckerSums.after(previous, {"single": KroneckerProduct([factor])})

    def _mapped(self, left: Basis | None, right: Basis | None, sizes: tuple[int, int]) -> Block:
        if left is None and right is not None and sizes[0] == self.positions == self.terms.groups == 1:
            return BiasBlock(self.terms.mapped(right)).reshaped((1, right.shape[1]))
        return super()._mapped(left, right, sizes)

    def _regrouped(self, how: Regrouping) -> Block:
        block = self._clone()
        block.terms = self.terms.regrouped(how)
        block.columns, block.samples, block.positions = how.columns, how.samples, block.terms.positions
        return block

    def _flat(self) -> Tensor:
        terms = self.terms.source
        if self.positions == 1:  # A sum would first fill its result with zeros.
            return empty(terms.shape, self._like).copy_(terms).flatten(2)
        return terms.sum(2 if terms.dim() == 4 else tuple(range(2, terms.dim() - 1)), dtype=self.dtype)

    def _values(self) -> Tensor:
        return self.terms.cast(self.terms.source).flatten(2) if self.positions == 1 else self._flat()

    def _reduce(self, moments: Moment) -> dict[Moment, Tensor]:
        if Moment.KEPT not in moments or Moment.DENSE in moments:
            return super()._reduce(moments)
        values = self._values()
        return self._reduce_flat(values, moments) | {Moment.KEPT: values}

    def _compact(self) -> Block:
        values = self._moments.get(Moment.KEPT)
        return DenseBlock(self._unflatten(self._values() if values is None else values))

    def _inner(self, other: Block, same_column: bool, same_sample: bool) -> Tensor:
        if other is self and self.positions == 1:  # The weight's block needs the same products.
            return self.terms.inner(self.terms, same_column, same_sample).sum((4, 5, 6))
        return super()._inner(other, same_column, same_sample)


class ZeroBlock(Block):
    """The block of a parameter, ``like``, that the samples do not depend on."""

    def __init__(self, columns: int, samples: int, like: Tensor) -> None:
        super().__init__(columns, samples, like.shape, accumulator(like))

    def weighted_total(self, weights: Tensor) -> Tensor:
        return self._like.new_zeros(self.columns, *self.shape)

    def sample_squares(self) -> Tensor:
        return self._allocate(self.samples, shape=self.shape).zero_()

    def kronecker(
        self, sharing: Sharing, max_size: int, previous: KroneckerSums | None = None, low_rank: bool = False
    ) -> KroneckerSums:
        check_sharing(sharing)
        sizes = [self.shape[0], self.shape[1:].numel()] if len(self.shape) > 1 else [self.shape.numel()]
        zeros = (self._like.new_zeros((size,) if size > max_size else (size, size)) for size in sizes)
        return previous if previous and previous.products else KroneckerSums({None: KroneckerProduct(list(zeros))})

    def transposed(self) -> Block:
        return self.reshaped(self.shape[::-1])

    def _mapped(self, left: Basis | None, right: Basis | None, sizes: tuple[int, int]) -> Block:
        return ZeroBlock(self.columns, self.samples, self._like.new_empty(()).expand(mapped_shape(left, right, sizes)))

    def _regrouped(self, how: Regrouping) -> Block:
        return ZeroBlock(how.columns, how.samples, self._like.new_empty(()).expand(self.shape))

    def _flat(self) -> Tensor:
        return self._like.new_zeros(self.columns, self.samples, self.shape.numel())

    def _reduce(self, moments: Moment) -> dict[Moment, Tensor]:
        shapes: dict[Moment, Sequence[int]] = {
            Moment.TOTAL: (self.columns, *self.shape),
            Moment.SQUARES: self.shape,
            Moment.NORMS: (self.columns, self.samples),
        }
        results = {moment: self._like.new_zeros(shape) for moment, shape in shapes.items() if moment in moments}
        if Moment.DENSE in moments:
            results[Moment.DENSE] = self._allocate(self.columns, self.samples, shape=self.shape).zero_()
        return results

    def _inner(self, other: Block, same_column: bool, same_sample: bool) -> Tensor:
        return self._zero_products(other, same_column, same_sample)


def weighted_totals(blocks: dict[Tensor, Block], weights: Mapping[Tensor, Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each parameter, in order, with the `Block.weighted_total` of its only column. Empties ``blocks``.

    Small dense blocks of one shape, such as those of biases, are summed together as the columns of one block.
    """
    alike: dict[Hashable, dict[Tensor, Tensor]] = {}
    for parameter, block in blocks.items():
        if isinstance(block, DenseBlock):
            values = block.values
            if (size := values.numel()) <= _SMALL and not cost.worth_a_call(size, block.device):
                alike.setdefault((values.shape, values.dtype, id(weights[parameter])), {})[parameter] = values
    totals: dict[Tensor, Tensor] = {}
    for group in alike.values():
        if len(group) > 1:
            joint = DenseBlock(torch.cat(list(group.values()))).weighted_total(weights[next(iter(group))])
            totals.update(zip(group, torch.unbind_copy(joint)))  # type: ignore[call-overload, func-returns-value]
    for p in list(blocks):
        block = blocks.pop(p)
        yield p, totals.pop(p) if p in totals else block.weighted_total(weights[p])[0]
