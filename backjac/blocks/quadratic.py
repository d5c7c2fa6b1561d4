"""Quadratic forms ``gᵀ Q diag(w) Qᵀ g'`` among each sample's own columns, for a Kronecker eigenbasis Q.

They are sums over k of ``u[v, n, k] w[n, k] u[v', n, k]``. Each kind of block gives its u and w in pieces, with as
few k as its factors allow.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from backjac.blocks import cost
from backjac.blocks.base import Block
from backjac.blocks.dense import BiasBlock, ZeroBlock
from backjac.blocks.embedding import EmbeddingBlock
from backjac.blocks.kronecker_product import KroneckerProduct
from backjac.blocks.outer import OuterBlock

Piece = tuple[slice, Tensor, Tensor]
"""Some samples, u ``[V, n, K]`` and w ``[n, K]``. Either has n = 1 if it is the same for all of them."""


def add_quadratic_forms(target: Tensor, block: Block, product: KroneckerProduct, weights: Tensor) -> None:
    """Add the forms of all pairs of columns to ``[N, V, V]``, or those of each column with itself to ``[N, V]``.

    Args:
        target: Where they are added.
        block: g.
        product: A decomposed product over the same parameter, whose eigenvectors are Q.
        weights: w, in the shape of its spectrum.
    """
    if isinstance(block, ZeroBlock) or not weights.numel():
        return
    for rows, u, w in _pieces(block, product, weights):
        u = u.transpose(0, 1)
        if target.dim() == 2:
            target[rows] += torch.einsum("nvk,nk->nv", u.square(), w).to(target)
            continue
        samples = max(len(u), len(w))
        for part in cost.slices(samples, cost.items_per_chunk(u[0].numel(), u, cost.PANEL_CHUNKS)):
            left, scale = (each if len(each) == 1 else each[part] for each in (u, w))
            target[rows][part if samples > 1 else slice(None)] += (left * scale[:, None] @ left.mT).to(target)


def _pieces(block: Block, product: KroneckerProduct, weights: Tensor) -> Iterator[Piece]:
    bases = product.bases
    if isinstance(block, BiasBlock) and block.positions == 1:
        terms = _once_if_shared(block.terms.source.flatten(2))
        yield slice(None), product.to_eigenbasis(terms).view(terms.shape), weights.view(1, -1)
        return
    if isinstance(block, OuterBlock) and block.layout[0] == 1:
        is_diagonal = all(basis is None for basis in bases)
        if is_diagonal or tuple(product.sizes) == block.layout[1:]:
            bases, matrix = (None, None) if is_diagonal else bases, weights.view(block.layout[1:])
            if not isinstance(block, EmbeddingBlock):
                yield from _of_outer_products(block, bases, matrix)
                return
            if not block.left.stacked and bases[0] is None:
                entries, terms = block._distinct()
                yield slice(None), _rotated(terms, bases[1], matrix).flatten(2), matrix[entries].flatten(1)
                return
    step = cost.items_per_chunk(block.columns * weights.numel(), weights)
    for rows in cost.slices(block.samples, step):
        values = product.to_eigenbasis(block.select(rows).dense())
        yield rows, values.reshape(block.columns, -1, weights.numel()), weights.view(1, -1)


def _of_outer_products(block: OuterBlock, bases: Sequence[Tensor | None], weights: Tensor) -> Iterator[Piece]:
    """The two operands are rotated, which is cheaper than rotating their products."""

    def operands(tile: Block) -> list[Tensor]:  # [V or 1, n or 1, T, D] each
        assert isinstance(tile, OuterBlock)
        pairs = zip((tile.left, tile.right), bases)
        return [_rotated(_once_if_shared(side.ordered[:, :, 0]), basis, weights) for side, basis in pairs]

    if block.positions == 1:  # The input's squares go into w, and the values are never formed.
        left, right = (side[:, :, 0] for side in operands(block))
        u, inputs, matrix = (left, right, weights.mT) if block.left.stacked else (right, left, weights)
        yield slice(None), u, inputs[0].square() @ matrix
        return
    height, width = weights.shape
    footprint = block.columns * (weights.numel() + block.positions * (height + width))
    for rows in cost.slices(block.samples, cost.items_per_chunk(footprint, weights)):
        left, right = operands(block.select(rows))
        for band in cost.slices(height, cost.items_per_chunk(block.columns * width, weights)):
            values = torch.einsum("vnti,vntj->vnij", left[..., band], right)
            yield rows, values.flatten(2), weights[band].reshape(1, -1)


def _once_if_shared(vectors: Tensor) -> Tensor:
    """One sample for all, if they share their memory: a last layer gets the same unit vectors for each."""
    return vectors[:, :1] if vectors.stride(1) == 0 else vectors


def _rotated(vectors: Tensor, basis: Tensor | None, like: Tensor) -> Tensor:
    if basis is None:
        return vectors.to(like)
    return (vectors.to(like).flatten(0, -2) @ basis).view(vectors.shape)  # matmul would take a strided stack row by row
