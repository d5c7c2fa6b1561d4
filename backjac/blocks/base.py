"""The interface of a block: one parameter's per-sample Jacobian products, kept factored.

A block stands for a tensor ``g[v, n, *shape]``: column ``v`` of a stack, pulled back to
a parameter of that shape through sample ``n`` alone. This class derives every reduction from
cache-sized tiles of g. Subclasses override those for which their factors offer a shortcut.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from backjac._memory import empty, require_room
from backjac.blocks import cost, regrouping
from backjac.blocks.algebra import SymmetricSum, add_squares, column_squares, pair, squared_norms, weighted_sum, widened
from backjac.blocks.kronecker import KroneckerSums, Sharing, check_sharing
from backjac.blocks.kronecker_product import KroneckerProduct
from backjac.blocks.moments import Moment, RunningMoments
from backjac.blocks.regrouping import Regrouping

AnyBlock = TypeVar("AnyBlock", bound="Block")

_FEW_SAMPLES = 4  # up to so many, some entry of a large parameter is nearly alike in all of them by chance


class Block(ABC):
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
    _formed = False  # whether the norms were taken from the values
    _cancellation: Tensor | None = None  # until it is read: positive where norms or variances lost their digits

    def __init__(self, columns: int, samples: int, shape: Sequence[int], like: Tensor) -> None:
        self.columns, self.samples = columns, samples
        self.shape = shape if type(shape) is torch.Size else torch.Size(shape)
        self.dtype, self.device, self._like = like.dtype, like.device, like
        self._moments: dict[Moment, Tensor] = {}

    @property
    def use(self) -> Hashable:
        """For a sum of outer products: equal for the blocks whose positions can be pooled. Otherwise None."""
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
        """Whether, beside these moments, `total` costs less than a product of its own. Reads no values."""
        return Moment.TOTAL in moments

    def dense(self) -> Tensor:
        """``[V, N, *shape]``: g itself."""
        return self._moment(Moment.DENSE)

    def write_to(self, target: Tensor) -> None:
        """Put g, flattened, into ``[V, N, P]``: a view, of any dtype, whose last axis is contiguous."""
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
        """The same block in the least memory, with its `norms` cached: to hold until the weights of a sum are known."""
        norms, block = self.norms(), self._compact()
        block._moments[Moment.NORMS], block._formed = norms, self._formed
        return block

    def weighted_total(self, weights: Tensor) -> Tensor:
        """``[V, *shape]``: the sum over samples of ``weights[n] * g[v, n]``.

        After `norms`, it sums what those measured, up to a rounding that no cancellation magnifies.
        """
        total = self._like.new_zeros(self.columns, self.shape.numel())
        for columns, rows, tile in self._tiles(by_column=True):
            total[columns].add_(weighted_sum(weights[rows], tile._flat()))
        return self._unflatten(total).contiguous()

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

    def sample_gram(self) -> Tensor:
        """``[N, V, V]``: the inner products among each sample's own columns."""
        return self._inner(self, False, True)[..., 0].transpose(0, 1).contiguous()

    def kronecker(self, sharing: Sharing, max_size: int, previous: KroneckerSums | None = None) -> KroneckerSums:
        """Kronecker factors of the sum over v, n of ``vec(g) vec(g)ᵀ``; one exact factor if g has no such form.

        Args:
            sharing: The convention for positions that share a weight; see `Sharing`.
            max_size: A larger factor is reduced to its diagonal.
            previous: The result for earlier columns, to continue from.
        """
        check_sharing(sharing)
        size = self.shape.numel()
        if size > max_size:
            factor = self.squares().flatten().clone()
        else:
            exact = SymmetricSum(1, size, self.columns * self.samples, self._like)
            for _, _, tile in self._tiles():
                exact.add(tile._ordered().flatten(0, 1)[None])
            factor = exact.result()[0]
        return KroneckerSums.after(previous, {"single": KroneckerProduct([factor])})

    def eigenbasis_squares(self, bases: Sequence[Tensor | None], bias: bool = False) -> Tensor:
        """The sum of g² over columns and samples, after rotating g into a Kronecker eigenbasis.

        Args:
            bases: For each factor, a matrix with its eigenvectors as columns, or None if it is diagonal.
            bias: Append a constant 1 to the layer's input, which folds the bias into the weight.

        Returns:
            One axis for each factor.
        """
        if bias:
            raise ValueError("A bias can be folded only into a weight whose Kronecker factors have an input_mean.")
        size, first, last = self.shape.numel(), bases[0], bases[-1]
        sizes = [size]
        if len(bases) == 2:
            height = len(first) if first is not None else size // len(last) if last is not None else self._height
            sizes = [height, size // height]
        result = self._like.new_zeros(sizes)
        for _, _, tile in self._tiles():
            values = widened(tile._ordered()).reshape(-1, *sizes)
            values = values if last is None else values @ last.to(self.dtype)
            values = values if first is None or len(bases) == 1 else first.to(self.dtype).mT @ values
            result += values.square().sum(0)
        return result

    def select(self, index: slice | Tensor) -> Block:
        """The block of these rows. In a 1-D tensor, -1 gives a row of zeros."""
        return self._regrouped(regrouping.select_rows(self.columns, self.samples, index))

    def merge(self, count: int) -> Block:
        """Sum each ``count`` consecutive rows into one sample."""
        return self.regroup(1, self.samples // max(count, 1), count)

    def regroup(self, outer: int, samples: int, inner: int) -> Block:
        """Sum rows that are laid out ``[outer, samples, inner]`` into their samples."""
        if outer == inner == 1 and samples == self.samples:
            return self
        how = regrouping.regroup(self.columns, self.samples, outer, samples, inner)
        return self._regrouped(how)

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
        return _Transposed(self, self.shape[::-1])

    def as_in_backpack(self) -> Block:
        """The block whose factors BackPACK gives: for a transposed convolution, that of ``p.transpose(0, 1)``."""
        return self

    # What subclasses define or override.

    @abstractmethod
    def _regrouped(self, how: Regrouping) -> Block:
        """The same kind of block, on rearranged operands."""

    @abstractmethod
    def _flat(self) -> Tensor:
        """``[V, N, P]``: all values in a fresh tensor, their entries in whichever order comes cheapest.

        They are bfloat16 if tensor cores formed them from such operands.
        """

    def _unflatten(self, flat: Tensor) -> Tensor:
        """``[..., P] -> [..., *shape]``: undo the order of `_flat`."""
        return flat.reshape(flat.shape[:-1] + self.shape)

    @property
    def _height(self) -> int:
        """The size of the first of two Kronecker factors."""
        return self.shape[0]

    @property
    def _footprint(self) -> int:
        """The elements that `_flat` needs for each value."""
        return self.shape.numel()

    @property
    def _shared_footprint(self) -> int:
        """The elements that it needs for each sample, however many columns there are."""
        return 0

    @property
    def _n_bytes(self) -> int:
        """The memory of the operands, where that is large."""
        return 0

    @property
    def _squares_dtype(self) -> torch.dtype:
        """What the terms of `squares` are rounded to."""
        return self.dtype

    def _fitting(self, elements: int) -> int:
        """How many items of that many elements a tile holds."""
        return cost.items_per_chunk(elements, self._like)

    def _compact(self) -> Block:
        """A copy for `kept`, without what was laid out or cached for this one."""
        return self.select(slice(None))

    def _write(self, target: Tensor) -> Tensor:
        """Put all values into ``[V, N, P]`` in row-major order, and return them in that form."""
        ordered = self._ordered()
        target.copy_(ordered)
        return ordered

    def _add_to(self, ordered: Tensor) -> None:
        """Add all values to a contiguous ``[V, N, P]`` tensor in row-major order."""
        ordered.view(self.columns, self.samples, *self.shape).add_(self._unflatten(self._flat()))

    def _reduce(self, moments: Moment) -> dict[Moment, Tensor]:
        """Compute these reductions in one pass."""
        return self._reduce_values(moments)

    def _reduce_values(self, moments: Moment) -> dict[Moment, Tensor]:
        """`_reduce` by forming the values: all at once, or else a tile at a time."""
        self._formed = self._formed or Moment.NORMS in moments
        if Moment.DENSE in moments:
            return self._reduce_tiles(moments, keeps=False)
        keeps = Moment.KEPT in moments and self._is_worth_keeping
        if not 0 < self.columns * self.samples <= self._fitting(self._footprint + self._shared_footprint):
            return self._reduce_tiles(moments, keeps)
        flat = self._flat()
        return self._reduce_flat(flat, moments) | {Moment.KEPT: flat} if keeps else self._reduce_flat(flat, moments)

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
        """The norms, the total and the squares, as far as they are wanted, from all of `_flat`."""
        if moments is Moment.NORMS:
            return {moments: squared_norms(flat)}
        results = {Moment.NORMS: squared_norms(flat)} if Moment.NORMS in moments else {}
        if Moment.TOTAL in moments:
            results[Moment.TOTAL] = self._unflatten(flat.sum(1, dtype=self.dtype)).contiguous()
        if Moment.SQUARES in moments:
            results[Moment.SQUARES] = self._unflatten(add_squares(None, flat)).contiguous()
        return results

    @property
    def _is_worth_keeping(self) -> bool:
        """Whether the values, once formed, are small enough to be kept in place of the operands."""
        return False

    def _inner(self, other: Block, same_column: bool, same_sample: bool) -> Tensor:
        """``[V, N, V' or 1, N' or 1]``: inner products, through panels of the values."""
        result = self._pairs(other, same_column, same_sample)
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

    def _moment(self, moment: Moment) -> Tensor:
        if moment not in self._moments:
            self._moments.update(self._reduce(moment))
        return self._moments[moment]

    def _checked(self, moment: Moment) -> Tensor:
        """A moment that may lose its digits, once it is known to have kept them."""
        if moment not in self._moments:
            self._read_check()
            self.prepare(moment)
        self._read_check()
        return self._moments[moment]

    def _read_check(self) -> None:
        if self._cancellation is not None:
            self._settle(not self._cancellation.is_meta and bool((self._cancellation > 0).any()))

    def _prepare_variance(self, others: Moment) -> None:
        """mean(g²) - mean(g)², with a check for entries that have lost more than half of their digits by that."""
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

    def _variance_by_values(self) -> dict[Moment, Tensor]:
        """The variance and the total, from each value's difference to the first, in which nothing cancels."""
        sizes, first = (1, self.samples, self.shape.numel()), None
        running = RunningMoments(Moment.TOTAL | Moment.SQUARES, sizes, self._like, False)
        for columns, rows, tile in self._tiles(by_column=True):
            values = widened(tile._flat())
            first = values[:, :1].clone() if first is None else first
            running.add(columns, rows, values.sub_(first))
        gaps, squares = running.results[Moment.TOTAL], running.results[Moment.SQUARES]
        sums = {
            Moment.VARIANCE: squares.addcmul_(gaps[0], gaps[0], value=-1 / max(self.samples, 1)).div_(self.samples),
            Moment.TOTAL: gaps if first is None else gaps.add(first[:, 0], alpha=self.samples),
        }
        return {moment: self._unflatten(each).contiguous() for moment, each in sums.items()}

    def _take_check(self) -> Tensor | None:
        """`_cancellation`, for a caller who will discard the results if it is positive anywhere."""
        check, self._cancellation = self._cancellation, None
        return check

    def _settle(self, cancelled: bool) -> None:
        """Take norms and variances from the values, if `_cancellation` turned out positive anywhere."""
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

    def _ordered(self) -> Tensor:
        """`_flat` in row-major order."""
        return self._unflatten(self._flat()).reshape(self.columns, self.samples, self.shape.numel())

    def _tile(self, columns: slice | None, rows: slice | None) -> Block:
        """A part of the block. None keeps a whole axis."""
        block = self if rows is None or rows == slice(0, self.samples) else self.select(rows)
        if columns is None or columns == slice(0, self.columns):
            return block
        return block._regrouped(regrouping.select_columns(block.columns, block.samples, columns))

    def _tiles(self, by_column: bool = False, count: int | None = None) -> Iterator[tuple[slice, slice, Block]]:
        """Cover the block with chunk-sized ones. Those of the same rows share the layout of the layer's input.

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
        """Room for a per-sample result ``[*axes, P]``, or ``[*axes, *shape]``."""
        size = torch.Size([*axes, *([self.shape.numel()] if shape is None else shape)])
        what = f"A per-sample result of shape {[*axes, *self.shape]}"
        require_room(size.numel() * self._like.element_size(), self.device, what, "Use fewer samples at a time.")
        return empty(size, self._like)

    def _pairs(self, other: Block, same_column: bool, same_sample: bool) -> Tensor:
        """Zeros in the shape of `_inner`."""
        shape = self.columns, self.samples, 1 if same_column else other.columns, 1 if same_sample else other.samples
        return self._like.new_zeros(shape, dtype=torch.promote_types(self.dtype, other.dtype))

    def _checked_inner(self, other: Block, same_column: bool) -> Tensor:
        if other.shape != self.shape or (same_column and other.columns != self.columns):
            mine, theirs = ([block.columns, block.samples, *block.shape] for block in (self, other))
            raise ValueError(f"Blocks of shapes {mine} and {theirs} have no such inner products.")
        return self._inner(other, same_column, False).contiguous()


class _Transposed(Block):
    """The transpose of a block whose factors do not line up with the axes of its matrix."""

    def __init__(self, block: Block, shape: Sequence[int]) -> None:
        super().__init__(block.columns, block.samples, shape, block._like)
        self._block, self.positions = block, block.positions

    def _regrouped(self, how: Regrouping) -> Block:
        return _Transposed(self._block._regrouped(how), self.shape)

    def _flat(self) -> Tensor:
        return self._block._unflatten(self._block._flat()).mT.flatten(2).contiguous()
