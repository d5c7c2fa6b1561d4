"""Linear functions of a block's values, applied to its factors: inner products, rotations, random projections."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import wrap_torch_function

from backjac._memory import empty
from backjac.blocks import cost
from backjac.blocks.base import Block
from backjac.blocks.dense import Unfactored, ZeroBlock
from backjac.blocks.embedding import OneHot
from backjac.blocks.kronecker_product import KroneckerProduct
from backjac.blocks.low_rank import Basis
from backjac.blocks.operands import OuterOperand
from backjac.blocks.outer import OuterBlock
from backjac.blocks.sums import SumBlock

OVERSAMPLING = 4
"""Each side of a matrix is projected to this many times √size, and the product is then folded to size.

Two sides of √size alone leave an inner product of rank-one matrices a relative variance of 4 / √size. This gives
a quarter of that, and the wider products still take about as long as reading their operands.
"""


def dots(block: Block, vectors: Tensor) -> Tensor:
    """``[V, N, K]``: the inner products of the block's values with ``vectors``, ``[K, *shape]``."""
    if isinstance(block, SumBlock):
        return functools.reduce(torch.add, (dots(part, vectors) for part in block.parts))
    result = None
    for columns, rows, part in _dots_of_tiles(block, vectors):
        if part.shape[:2] == (block.columns, block.samples):
            return part.contiguous()
        result = _zeros(block, len(vectors)) if result is None else result
        result[columns, rows] = part
    return _zeros(block, len(vectors)) if result is None else result


def _dots_of_tiles(block: Block, vectors: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    count = len(vectors)
    if isinstance(block, OuterBlock) and _dots_by_factors(block, count):
        matrices = vectors.reshape(count, *block.layout)
        # The wider side goes through the matrices, so that the intermediate result is as narrow as the other.
        flip = block.left.stacked if isinstance(block.inputs, OneHot) else block.left.features < block.right.features
        kept = block.left if flip else block.right
        for columns, rows, tile in block._operand_tiles(count * kept.footprint):
            wide, narrow = (tile.right, tile.left) if flip else (tile.left, tile.right)
            matrices = matrices if isinstance(wide, OneHot) else matrices.to(tile._mapping_dtype)
            products = _times(wide, matrices.mT if flip else matrices) * narrow.ordered
            yield columns, rows, products.sum((3, 4, 5), dtype=block.dtype).movedim(0, 2)
    elif not isinstance(block, ZeroBlock):
        flat = vectors.reshape(count, block.shape.numel()).to(block.dtype)
        for rows, values in _panels(block, count):
            yield slice(None), rows, F.linear(values, flat)


def _dots_by_factors(block: OuterBlock, count: int) -> bool:
    """Whether `dots` is cheaper on the factors, where each of ``count`` vectors costs one more weight gradient."""
    is_lookup = isinstance(block.inputs, OneHot)
    return is_lookup or count * block.positions <= block.positions + cost.MEMORY


def in_eigenbasis(block: Block, product: KroneckerProduct) -> Tensor:
    """``[V * N, *product.sizes]``: the values along the eigenvectors of a decomposed product."""
    values = mapped_values(block, *(None, *product.bases)[-2:])
    return values.view(block.columns * block.samples, *product.sizes).to(product.eigenvalues().dtype)


def mapped_values(block: Block, left: Basis | None, right: Basis | None) -> Tensor:
    """``[V, N, P']``, in a fresh tensor: the values of ``block.mapped(left, right)``."""
    result = None
    for columns, rows, tile in block._operand_tiles():
        mapped = tile.mapped(left, right)
        if result is None:
            result = empty((block.columns, block.samples, mapped.shape.numel()), mapped._like)
        mapped.write_to(result[columns, rows])
    assert result is not None
    return result


def projected(block: Block, size: int, seed: int) -> Tensor:
    """``[V, N, at most size]``: ``fold(Aᵀ g B)``, with g seen as a matrix of ``shape[0]`` rows.

    A and B hold random signs, scaled so that ``E[A Aᵀ] = I``, and `_folded` keeps inner products in expectation too.
    The map depends on the shape, the size and the seed alone, however the block is factored. Values that have at most
    ``size`` entries stay as they are.
    """
    shape = (block.shape[:1].numel(), block.shape[1:].numel())
    widths = _widths(*shape, size)
    scale: float = math.prod(width for width, length in zip(widths, shape) if width < length) ** -0.5
    left, right = (
        _signs((seed, axis), length, width, block._mapping_dtype, block.device) if width < length else None
        for axis, (length, width) in enumerate(zip(shape, widths))
    )
    folded = _folded(mapped_values(block, left, right), size, seed)
    return folded if scale == 1 else folded * scale


def _widths(rows: int, columns: int, size: int) -> tuple[int, int]:
    """The sizes that rows and columns are projected to. A vector is only folded; a thin matrix stays longer."""
    if min(rows, columns) <= 1:
        return rows, columns
    width = max(OVERSAMPLING * math.isqrt(size), -(-size // min(rows, columns)))
    return min(rows, width), min(columns, width)


def _folded(values: Tensor, size: int, seed: int) -> Tensor:
    """``[..., D] -> [..., at most size]``, as in a count sketch: entry i, with a random sign, is added to i % size.

    It overwrites ``values``.
    """
    length = values.shape[-1]
    if length <= size:
        return values
    signed = values.mul_(_signs((seed, 2), length, 1, values.dtype, values.device)[:, 0])
    padded = F.pad(signed, (0, -length % size)) if length % size else signed
    return torch.unflatten(padded, -1, (-1, size)).sum(-2)


@wrap_torch_function(lambda key, *_: (key,))  # a replay then repeats the lookup
@functools.lru_cache(maxsize=64)
def _signs(key: tuple[int, int], length: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """``[length, width]``: ±1, drawn on the CPU so that every device has the same."""
    with torch.inference_mode(False):
        generator = torch.Generator().manual_seed(zlib.crc32(repr((key, length, width)).encode()))
        bits = torch.randint(2, (length, width), generator=generator, dtype=torch.int8, device="cpu")
        return (2 * bits - 1).to(device, dtype)


def _times(side: OuterOperand, matrices: Tensor) -> Tensor:
    """``[K, V, N, G, T, E]``: the side's vectors times each of ``matrices``, ``[K, G, D, E]``."""
    if isinstance(side, OneHot):
        return matrices[:, 0, side.rows][:, None, :, None]
    columns, samples, groups, positions, _ = (vectors := side.ordered.to(matrices.dtype)).shape
    products = vectors.movedim(2, 0).flatten(1, 3) @ matrices
    return products.view(len(matrices), groups, columns, samples, positions, matrices.shape[-1]).movedim(1, 3)


def _panels(block: Block, partners: int) -> Iterator[tuple[slice, Tensor]]:
    """Yield slices of samples with their values ``[V, n, P]``: enough samples to repay reading ``partners`` vectors."""
    if isinstance(block, Unfactored):
        yield slice(None), block._values().to(block.dtype)
        return
    size, like = block.shape.numel(), _zeros(block, 0)
    least, most = (cost.items_per_chunk(block.columns * size, like, chunks) for chunks in (1, cost.PANEL_CHUNKS))
    for rows in cost.slices(block.samples, max(least, min(partners, most))):
        values = empty((block.columns, rows.stop - rows.start, size), like)
        block.select(rows).write_to(values)
        yield rows, values


def _zeros(block: Block, *shape: int) -> Tensor:
    return torch.zeros(block.columns, block.samples, *shape, dtype=block.dtype, device=block.device)
