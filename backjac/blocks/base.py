"""The interface of a block: one parameter's per-sample Jacobian products, kept factored.

A block stands for a tensor ``g[v, n, *shape]``: column ``v`` of a stack, pulled back to
a parameter of that shape through sample ``n`` alone. This class derives every reduction from
the `Tiled` values of g. Subclasses override those for which their factors offer a shortcut.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeVar, cast

import torch
from torch import Tensor

from backjac.blocks import cost, regrouping
from backjac.blocks.algebra import SymmetricSum, column_squares, pair, weighted_sum
from backjac.blocks.kronecker import KroneckerSums, Sharing, check_sharing
from backjac.blocks.kronecker_product import KroneckerProduct
from backjac.blocks.low_rank import Basis, Factor, LowRank
from backjac.blocks.moments import Moment
from backjac.blocks.regrouping import Regrouping
from backjac.blocks.tiled import Tiled

AnyBlock = TypeVar("AnyBlock", bound="Block")

_FEW_SAMPLES = 4  # up to so many, some entry of a large parameter is nearly alike in all of them by chance


class Block(Tiled["Block"]):
    """``g[v, n, *shape]`` for V ``columns`` and N ``samples``.

    Blocks are lazy: their operands must not change while they live. No result shares memory with an
    operand or with another result, but a `Moment` is cached, so asking twice gives the same tensor.
    Use a block in one grad mode only: what it lays out under ``no_grad`` is kept, and has no graph.

    Attributes:
        columns: V.
        samples: N.
        shape: The shape of the parameter.
        positions: How many terms each value is a sum of.
        dtype: The dtype of all results: the widest among the operands, and at least float32.
        device: Where they are.
        may_be_padded: Whether `kronecker` takes the positions of a sequence that have no gradient for padding.
    """

    positions = 1
    may_be_padded = True
    _cancellation: Tensor | None = None  # a pending check: positive where norms or variances lost their digits

    @property
    def use(self) -> Hashable:
        """A key shared by sums of outer products whose positions can be concatenated. None for other blocks."""
        return None

    def prepare(self, moments: Moment) -> None:
        """Compute and cache these reductions together, so that their methods cost nothing more."""
        for known in self._moments:
            moments &= ~known
        if Moment.VARIANCE in moments:
            self._prepare_variance(moments & ~Moment.VARIANCE)
        elif moments is not Moment.NONE:
            self._moments.update(self._reduce(moments))

    def yields_total(self, moments: Moment) -> bool:
        """Whether `total` comes almost for free when ``moments`` are computed. Decided without reading any values."""
        return Moment.TOTAL in moments

    def dense(self) -> Tensor:
        """``[V, N, *shape]``: g itself."""
        return self._moment(Moment.DENSE)

    def write_to(self, target: Tensor) -> None:
        """Write g, flattened, into ``target``: a view ``[V, N, P]`` of any dtype, with a contiguous last axis."""
        for columns, rows, tile in self._tiles():
            if target.dtype == self.dtype:
                tile._write(target[columns, rows])
            else:
                target[columns, rows] = tile._ordered()

    def total(self) -> Tensor:
        """``[V, *shape]``: the sum over samples."""
        return self._moment(Moment.TOTAL)

    def squares(self) -> Tensor:
        """``[*shape]``: the sum of g² over columns and samples."""
        return self._moment(Moment.SQUARES)

    def variance(self) -> Tensor:
        """``[*shape]``: the mean over samples of (g - mean(g))², for a block with one column."""
        return self._checked(Moment.VARIANCE)

    def norms(self) -> Tensor:
        """``[V, N]``: the sum of g² over the parameter."""
        return self._checked(Moment.NORMS)

    def kept(self) -> Block:
        """A compact copy with its `norms` cached, to hold until the weights for `weighted_total` are known."""
        norms, block = self.norms(), self._compact()
        block._moments[Moment.NORMS], block._formed = norms, self._formed
        return block

    def weighted_total(self, weights: Tensor) -> Tensor:
        """``[V, *shape]``: the sum over samples of ``weights[n] * g[v, n]``.

        After `norms`, the summands have those norms, up to a rounding error that no cancellation magnifies.
        """
        tiles = self._tiles(by_column=True)
        return self._added_up((columns, weighted_sum(weights[rows], tile._flat())) for columns, rows, tile in tiles)

    def sample_squares(self) -> Tensor:
        """``[N, *shape]``: the sum of g² over columns."""
        result = self._allocate(self.samples).zero_()
        for _, rows, tile in self._tiles():
            result[rows].add_(column_squares(tile._flat()))
        return self._unflatten(result).contiguous()

    def gram(self, other: Block) -> Tensor:
        """``[V, N, V', N']``: inner products with the values of another block of the same parameter."""
        return self._checked_inner(other, same_column=False)

    def column_gram(self, other: Block) -> Tensor:
        """``[V, N, N']``: the inner products of `gram` that have the same column on both sides."""
        return self._checked_inner(other, same_column=True)[:, :, 0]

    def kronecker(
        self, sharing: Sharing, max_size: int, previous: KroneckerSums | None = None, low_rank: bool = False
    ) -> KroneckerSums:
        """Kronecker factors of the sum over v, n of ``vec(g) vec(g)ᵀ``; one exact factor if g has no such form.

        Args:
            sharing: The convention for positions that share a weight; see `Sharing`.
            max_size: A larger factor is reduced to its diagonal.
            previous: The result for earlier columns, to continue from.
            low_rank: Keep a factor as its rows, a `LowRank`, where those are fewer than its size.
        """
        check_sharing(sharing)
        size = self.shape.numel()
        if size > max_size:
            factor: Factor = self.squares().flatten().clone()
        elif low_rank and self.columns * self.samples < size:
            factor = LowRank.of(self.dense().reshape(-1, size).to(self.dtype))
        else:
            exact = SymmetricSum(1, size, self.columns * self.samples, self._like)
            for _, _, tile in self._tiles():
                exact.add(tile._ordered().flatten(0, 1)[None])
            factor = exact.result()[0]
        return KroneckerSums.after(previous, {"single": KroneckerProduct([factor])})

    def eigenbasis_squares(self, bases: Sequence[Basis | None], bias: bool = False) -> Tensor:
        """The sum of g² over columns and samples, after rotating g into a Kronecker eigenbasis.

        Args:
            bases: For each factor, a matrix with its eigenvectors as columns, or None if it is diagonal.
            bias: Append a constant 1 to the layer's input, which folds the bias into the weight.

        Returns:
            One axis for each factor.
        """
        left, right = (None if basis is None else basis.to(self._mapping_dtype) for basis in (None, *bases)[-2:])
        # A clone, since the identity would otherwise hand out this block's own cached squares.
        tiles = (tile._with_constant_input() if bias else tile for _, _, tile in self._operand_tiles())
        squares = functools.reduce(Tensor.add_, (tile.mapped(left, right)._clone().squares() for tile in tiles))
        if len(bases) == 1:
            return squares.flatten()
        return squares if bias or left is not None or right is not None else squares.view(self._height, -1)

    def mapped(self, left: Basis | None, right: Basis | None) -> Block:
        """The block of ``leftᵀ g right``, with g seen as the matrix that fits between them. None is the identity.

        Factors are multiplied now, so map a large block by its `_operand_tiles`. Matrices in bfloat16 round them.
        """
        if (known := right if left is None else left) is None:
            return self
        sizes = len(known), self.shape.numel() // max(1, len(known))
        left, right = (m if m is None or m.dtype == torch.bfloat16 else m.to(self.dtype) for m in (left, right))
        return self._mapped(left, right, sizes[::-1] if left is None else sizes)

    def select(self, index: slice | Tensor) -> Block:
        """The block of the samples in ``index``. In a 1-D tensor, -1 gives a sample of zeros."""
        return self._regrouped(regrouping.select_rows(self.columns, self.samples, index))

    def merge(self, count: int) -> Block:
        """Sum each ``count`` consecutive rows into one sample."""
        return self.regroup(1, self.samples // max(count, 1), count)

    def regroup(self, outer: int, samples: int, inner: int) -> Block:
        """Sum rows that are laid out ``[outer, samples, inner]`` into their samples."""
        if outer == inner == 1 and samples == self.samples:
            return self
        return self._regrouped(regrouping.regroup(self.columns, self.samples, outer, samples, inner))

    def spread(self, samples: int) -> Block:
        """Sum all rows, and read the columns as ``[V, samples]``: for a layer that all samples share."""
        return self._regrouped(regrouping.spread(self.columns, samples))

    def reshaped(self, shape: Sequence[int]) -> Block:
        """The block of ``p.reshape(shape)``."""
        if torch.Size(shape).numel() != self.shape.numel():
            raise ValueError(f"A block of shape {tuple(self.shape)} cannot be reshaped to {tuple(shape)}.")
        block = self._clone()
        block.shape = torch.Size(shape)
        return block

    def transposed(self) -> Block:
        """The block of ``p.T``, for a matrix p."""
        return _Transformed(self, self.shape[::-1], lambda values: values.mT)

    def as_in_backpack(self) -> Block:
        """The block whose factors BackPACK gives: for a transposed convolution, that of ``p.transpose(0, 1)``."""
        return self

    # What subclasses may override, beside what `Tiled` names.

    @property
    def _height(self) -> int:
        """The number of rows of the parameter as a matrix, which is the size of its first Kronecker factor."""
        return self.shape[0]

    @property
    def _n_bytes(self) -> int:
        """The bytes that the operands keep alive. Only sums of outer products count theirs."""
        return 0

    @property
    def _squares_dtype(self) -> torch.dtype:
        """The dtype that the terms of `squares` are rounded to."""
        return self.dtype

    @property
    def _mapping_dtype(self) -> torch.dtype:
        """The cheapest safe dtype for the matrices of `mapped`. Never float16, which unscaled sums could overflow."""
        return self.dtype

    def _mapped(self, left: Basis | None, right: Basis | None, sizes: tuple[int, int]) -> Block:
        """`mapped`, for g as a matrix of these ``sizes``."""
        left, right = (None if matrix is None else matrix.to(self.dtype) for matrix in (left, right))

        def change(values: Tensor) -> Tensor:
            values = values.to(self.dtype).reshape(*values.shape[:2], *sizes)
            values = values if right is None else values @ right
            return values if left is None else left.mT @ values

        return _Transformed(self, mapped_shape(left, right, sizes), change)

    def _with_constant_input(self) -> Block:
        """The block of the weight and its bias together, as one matrix."""
        raise ValueError("A bias can be folded only into a weight whose Kronecker factors have an input_mean.")

    def _operands_per_tile(self, extra: int) -> int:
        """How many (column, sample) pairs fit into an operand tile, if each needs ``extra`` temporary elements."""
        return self._fitting(extra)

    def _operand_tiles(self: AnyBlock, extra: int = 0) -> Iterator[tuple[slice, slice, AnyBlock]]:
        """Yield tiles for work on the operands that never forms the values. An empty block is its own only tile."""
        if not self.columns * self.samples:
            return iter([(slice(0, self.columns), slice(0, self.samples), self)])
        return cast(Iterator[tuple[slice, slice, AnyBlock]], self._tiles(True, self._operands_per_tile(extra)))

    def _compact(self) -> Block:
        """A copy for `kept`, without this block's cached layouts and reductions."""
        return self.select(slice(None))

    def _reduce(self, moments: Moment) -> dict[Moment, Tensor]:
        """Compute these reductions in one pass."""
        return self._reduce_values(moments)

    def _inner(self, other: Block, same_column: bool, same_sample: bool) -> Tensor:
        """``[V, N, V' or 1, N' or 1]``: inner products, through panels of the values."""
        result = self._zero_products(other, same_column, same_sample)
        chunks = 1 if same_sample else cost.PANEL_CHUNKS
        step = cost.items_per_chunk(max(self.columns, other.columns) * self.shape.numel(), self._like, chunks)
        for rows in cost.slices(self.samples, step):
            mine = self.select(rows).dense().reshape(self.columns, rows.stop - rows.start, 1, 1, self.shape.numel())
            for others in [rows] if same_sample else cost.slices(other.samples, step):
                theirs = mine
                if other is not self or others != rows:
                    theirs = other.select(others).dense().reshape(other.columns, others.stop - others.start, 1, 1, -1)
                products = pair(mine, theirs, same_column, same_sample)
                result[:, rows, :, slice(None) if same_sample else others] = products[..., 0, 0, 0]
        return result

    # Shared machinery.

    def _added_up(self, terms: Iterable[tuple[slice, Tensor]]) -> Tensor:
        """``[V, *shape]``: add up the tiles' ``(columns, [v, P])`` terms. It may overwrite them."""
        totals: dict[int, Tensor] = {}
        for columns, term in terms:
            totals[columns.start] = totals[columns.start].add_(term) if columns.start in totals else term
        if not totals:
            return self._like.new_zeros(self.columns, *self.shape)
        return self._unflatten(torch.cat(list(totals.values())) if len(totals) > 1 else totals[0]).contiguous()

    def _moment(self, moment: Moment) -> Tensor:
        if moment not in self._moments:
            self._moments.update(self._reduce(moment))
        return self._moments[moment]

    def _checked(self, moment: Moment) -> Tensor:
        """The norms or the variance, recomputed from the values if the shortcut has lost digits to cancellation."""
        if moment not in self._moments:
            self._read_check()
            self.prepare(moment)
        self._read_check()
        return self._moments[moment]

    def _read_check(self) -> None:
        if self._cancellation is not None:
            self._resolve_check(not self._cancellation.is_meta and bool((self._cancellation > 0).any()))

    def _prepare_variance(self, others: Moment) -> None:
        """Cache the ``others`` and mean(g²) - mean(g)², with a check for entries that lose half their digits."""
        if not self.shape.numel() or self.samples <= _FEW_SAMPLES:
            self._moments = self._variance_by_values() | self._moments
            self.prepare(others)
            return
        self.prepare(others | Moment.SQUARES | Moment.TOTAL)
        total, margin = self.total()[0], torch.finfo(self._squares_dtype).eps ** 0.5
        centred = self.squares().addcmul(total, total, value=-(1 + margin) / self.samples)
        check = centred.detach().amin().neg().expand(self.columns, self.samples)
        self._moments[Moment.VARIANCE] = centred.addcmul_(total, total, value=margin / self.samples).div_(self.samples)
        self._cancellation = check if self._cancellation is None else self._cancellation.fmax(check)

    def _take_check(self) -> Tensor | None:
        """Remove and return the pending check. The caller must discard the results if it is positive anywhere."""
        check, self._cancellation = self._cancellation, None
        return check

    def _resolve_check(self, cancelled: bool) -> None:
        """Clear the pending check. If ``cancelled``, recompute the cached norms and variance from the values."""
        self._cancellation = None
        if cancelled and Moment.NORMS in self._moments:
            self._moments.update(self._reduce_values(Moment.NORMS))
        if cancelled and Moment.VARIANCE in self._moments:
            self._moments[Moment.VARIANCE] = self._variance_by_values()[Moment.VARIANCE]

    def _clone(self: AnyBlock) -> AnyBlock:
        """A shallow copy that has computed nothing yet."""
        block = object.__new__(type(self))
        block.__dict__.update(self.__dict__, _moments={}, _formed=False, _cancellation=None)
        return block

    def _zero_products(self, other: Block, same_column: bool, same_sample: bool) -> Tensor:
        """Zeros in the shape of `_inner`."""
        shape = self.columns, self.samples, 1 if same_column else other.columns, 1 if same_sample else other.samples
        return self._like.new_zeros(shape, dtype=torch.promote_types(self.dtype, other.dtype))

    def _checked_inner(self, other: Block, same_column: bool) -> Tensor:
        if other.shape != self.shape or (same_column and other.columns != self.columns):
            mine, theirs = ([block.columns, block.samples, *block.shape] for block in (self, other))
            raise ValueError(f"Blocks of shapes {mine} and {theirs} have no such inner products.")
        return self._inner(other, same_column, False).contiguous()


def mapped_shape(left: Basis | None, right: Basis | None, sizes: tuple[int, int]) -> tuple[int, int]:
    """The shape of ``leftᵀ g right``, for a matrix g of shape ``sizes``."""
    return sizes[0] if left is None else left.shape[1], sizes[1] if right is None else right.shape[1]


class _Transformed(Block):
    """A linear function of another block's values ``[V, N, *shape]``, where its factors offer no shortcut."""

    def __init__(self, block: Block, shape: Sequence[int], change: Callable[[Tensor], Tensor]) -> None:
        super().__init__(block.columns, block.samples, shape, block._like)
        self._block, self._change, self.positions = block, change, block.positions

    @property
    def _footprint(self) -> int:
        return max(self._block._footprint, self.shape.numel())

    @property
    def _shared_footprint(self) -> int:
        return self._block._shared_footprint

    def _regrouped(self, how: Regrouping) -> Block:
        return _Transformed(self._block._regrouped(how), self.shape, self._change)

    def _flat(self) -> Tensor:
        return self._change(self._block._unflatten(self._block._flat())).flatten(2).contiguous()
