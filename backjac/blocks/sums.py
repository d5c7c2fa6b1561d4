"""A parameter that is used several times: its blocks add up before anything is squared."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import torch
from torch import Tensor

from backjac.blocks import cost
from backjac.blocks.algebra import accumulator
from backjac.blocks.base import Block, mapped_shape
from backjac.blocks.cancellation import cancellation
from backjac.blocks.dense import BiasBlock, DenseBlock, ZeroBlock
from backjac.blocks.kronecker import KroneckerSums, Sharing
from backjac.blocks.low_rank import Basis
from backjac.blocks.moments import Moment
from backjac.blocks.operands import OuterOperand, join
from backjac.blocks.outer import OuterBlock
from backjac.blocks.ragged import DeferredBlock, RaggedBlock, ragged
from backjac.blocks.regrouping import Regrouping
from backjac.blocks.stacked import StackedBlock


def add_blocks(blocks: Iterable[Block]) -> Block:
    """The sum of blocks with the same columns, samples and shape, as factored as they allow."""
    blocks = list(blocks)
    if len(blocks) == 1:
        return blocks[0]
    sizes = {(block.columns, block.samples, *block.shape) for block in blocks}
    if len(sizes) != 1:
        raise ValueError(f"add_blocks takes one or more blocks of one size, but got the sizes {sorted(sizes)}.")
    if any(isinstance(block, RaggedBlock) for block in blocks):
        return _add_ragged([block for block in blocks if not isinstance(block, ZeroBlock)])
    kinds: defaultdict[Hashable, list[Block]] = defaultdict(list)
    for block in blocks:
        for part in block.parts if isinstance(block, SumBlock) else [block]:
            if not isinstance(part, ZeroBlock):
                kinds[part.use if isinstance(part, OuterBlock) else type(part)].append(part)
    parts = [part for alike in kinds.values() for part in _combine(alike)] or blocks[:1]
    return parts[0] if len(parts) == 1 else SumBlock(parts, blocks[0].shape)


def _add_ragged(blocks: list[Block]) -> Block:
    """The sum of blocks of which some are ragged, in buckets by each sample's rows in all the blocks together."""
    makers = [block.padded if isinstance(block, RaggedBlock) else block.select for block in blocks]
    sizes = sum(block.sizes if isinstance(block, RaggedBlock) else block.positions for block in blocks)
    assert isinstance(sizes, Tensor)

    def padded(which: Tensor) -> Block:
        return add_blocks(make(which) for make in makers)

    if deferred := [block for block in blocks if isinstance(block, DeferredBlock)]:
        own = sum(int(block.sizes.sum()) for block in deferred)  # only their rows count towards the limit
        return DeferredBlock(
            padded, sizes, max(block.most_rows for block in deferred) * int(sizes.sum()) // max(1, own)
        )
    return ragged(padded, sizes)


def _combine(alike: list[Block]) -> list[Block]:
    """Add blocks of one kind into a list of a single block, or return them unchanged if that kind cannot be merged."""
    first, dtype = alike[0], accumulator(*(block._like for block in alike)).dtype
    if len(alike) == 1:
        return alike
    if isinstance(first, OuterBlock):
        return [first.joined([block for block in alike if isinstance(block, OuterBlock)], dtype)]
    if isinstance(first, BiasBlock):
        terms = [block.terms for block in alike if isinstance(block, BiasBlock)]
        if len({side.groups for side in terms}) > 1:
            terms = [OuterOperand(side.source, True, dtype) for side in terms]
        return [BiasBlock(join(terms, dtype)).reshaped(first.shape)]
    if isinstance(first, DenseBlock):
        values = (block.values.to(dtype) for block in alike if isinstance(block, DenseBlock))
        return [DenseBlock(functools.reduce(torch.add, values))]
    stacks = [block for block in alike if isinstance(block, StackedBlock)]
    if len({(stack.length, stack._first.shape) for stack in stacks}) == 1:
        slices = defaultdict(list)
        for index, part in itertools.chain.from_iterable(stack.slices.items() for stack in stacks):
            slices[index].append(part)
        return [StackedBlock({index: add_blocks(slices[index]) for index in slices}, stacks[0].length, first.shape)]
    return alike


class SumBlock(Block):
    """The sum of ``parts`` of different kinds, such as a table that is both an embedding and an output layer."""

    def __init__(self, parts: Sequence[Block], shape: Sequence[int]) -> None:
        super().__init__(parts[0].columns, parts[0].samples, shape, accumulator(*(part._like for part in parts)))
        # The widest part forms a tile, and the others add to it: an embedding touches only its own rows.
        self.parts = sorted(parts, key=lambda part: -part._footprint)
        self.positions = sum(part.positions for part in parts)

    def reshaped(self, shape: Sequence[int]) -> Block:
        return SumBlock([part.reshaped(shape) for part in self.parts], shape)

    def transposed(self) -> Block:
        return SumBlock([part.transposed() for part in self.parts], self.shape[::-1])

    def weighted_total(self, weights: Tensor) -> Tensor:
        if self._formed:
            return super().weighted_total(weights)
        return self._sum(part.weighted_total(weights) for part in self.parts)

    def kronecker(
        self, sharing: Sharing, max_size: int, previous: KroneckerSums | None = None, low_rank: bool = False
    ) -> KroneckerSums:
        if not self._factored():
            return super().kronecker(sharing, max_size, previous, low_rank)
        for part in self.parts:
            previous = part.kronecker(sharing, max_size, previous, low_rank)
        assert previous is not None
        return previous

    @property
    def _height(self) -> int:
        return self.parts[0]._height

    @property
    def _footprint(self) -> int:
        return self.parts[0]._footprint

    @property
    def _n_bytes(self) -> int:
        return sum(part._n_bytes for part in self.parts)

    @property
    def _matrix_shape(self) -> tuple[int, int] | None:
        first, *others = {part._matrix_shape for part in self.parts}
        return None if others else first

    def _band(self, rows: slice) -> Block:
        parts = [part._band(rows) for part in self.parts]
        return SumBlock(parts, parts[0].shape)

    def _fitting(self, elements: int) -> int:
        return self.parts[0]._fitting(elements)

    def _mapped(self, left: Basis | None, right: Basis | None, sizes: tuple[int, int]) -> Block:
        return SumBlock([part.mapped(left, right) for part in self.parts], mapped_shape(left, right, sizes))

    def _operands_per_tile(self, extra: int) -> int:
        return min(part._operands_per_tile(extra) for part in self.parts)

    def _compact(self) -> Block:
        return super()._compact() if self._formed else SumBlock([part.kept() for part in self.parts], self.shape)

    def _regrouped(self, how: Regrouping) -> Block:
        return SumBlock([part._regrouped(how) for part in self.parts], self.shape)

    def _flat(self) -> Tensor:
        flat = self.parts[0]._ordered().contiguous()
        flat = flat if self.parts[0].dtype == self.dtype else flat.to(self.dtype)
        for part in self.parts[1:]:
            part._add_to(flat)
        return flat

    def _write(self, target: Tensor) -> Tensor:
        if torch.is_grad_enabled() or self.parts[0].dtype != self.dtype or not target.is_contiguous():
            return super()._write(target)
        self.parts[0]._write(target)
        for part in self.parts[1:]:
            part._add_to(target)
        return target

    def _reduce(self, moments: Moment) -> dict[Moment, Tensor]:
        if Moment.DENSE in moments or Moment.SQUARES in moments or (Moment.NORMS in moments and not self._factored()):
            return self._reduce_values(moments)
        if Moment.NORMS not in moments:
            return {Moment.TOTAL: self._sum(part._clone().total() for part in self.parts)}
        self.parts = [part._clone() for part in self.parts]  # They remember how their norms were found.
        for part in self.parts:
            part.prepare(moments)
        terms = functools.reduce(torch.add, (part._moments[Moment.NORMS] for part in self.parts))
        crossed = self._sum(a._inner(b, True, True)[:, :, 0, 0] for a, b in itertools.combinations(self.parts, 2))
        results = {Moment.NORMS: torch.add(terms, crossed, alpha=2)}
        is_half = any(isinstance(part, OuterBlock) and part._operand_dtype in cost.HALF for part in self.parts)
        self._cancellation = cancellation(results[Moment.NORMS], terms, torch.bfloat16 if is_half else self.dtype)
        for part in self.parts:
            if part._cancellation is not None:
                self._cancellation = self._cancellation.fmax(part._cancellation)
                part._cancellation = None
        if Moment.TOTAL in moments:
            results[Moment.TOTAL] = self._sum(part._moments.pop(Moment.TOTAL) for part in self.parts)
        return results

    def _inner(self, other: Block, same_column: bool, same_sample: bool) -> Tensor:
        others = other.parts if isinstance(other, SumBlock) else [other]
        pairs = list(itertools.product(self.parts, others))
        by_parts = all(isinstance(a, OuterBlock) and a.pairs_with(b, same_column, same_sample) for a, b in pairs)
        if not by_parts or any(block._cancels() for block in {self, other} if isinstance(block, SumBlock)):
            return super()._inner(other, same_column, same_sample)
        return self._sum(a._inner(b, same_column, same_sample) for a, b in pairs)

    def _cancels(self) -> bool:
        """Whether pairs of parts would lose the digits of some value's inner products. Waits for the device."""
        block = self._clone()
        block.prepare(Moment.NORMS)
        check = block._take_check()
        return check is not None and not check.is_meta and bool((check > 0).any())

    def _factored(self) -> bool:
        """Whether all parts are outer products that split the parameter in the same way."""
        layouts = {part.layout if isinstance(part, OuterBlock) else None for part in self.parts}
        return len(layouts) == 1 and None not in layouts

    def _sum(self, fresh: Iterable[Tensor]) -> Tensor:
        return functools.reduce(Tensor.add_, (term.to(torch.promote_types(term.dtype, self.dtype)) for term in fresh))
