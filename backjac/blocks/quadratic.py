"""Quadratic forms ``gᵀ Q diag(w) Qᵀ g'`` among each sample's own columns, for a Kronecker eigenbasis Q.

They are sums over k of ``u[v, n, k] w[n, k] u[v', n, k]``. Each kind of block gives its u and w in pieces, with as
few k as its factors allow.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from backjac.blocks import cost
from backjac.blocks.algebra import once_if_shared
from backjac.blocks.base import Block
from backjac.blocks.dense import BiasBlock, ZeroBlock
from backjac.blocks.embedding import EmbeddingBlock
from backjac.blocks.kronecker_product import KroneckerProduct
from backjac.blocks.outer import OuterBlock

Piece = tuple[slice, Tensor, Tensor]
"""A slice of n samples, u ``[V, n, K]`` and w ``[n, K]``. u or w has n = 1 if it is the same for all samples."""


def add_quadratic_forms(target: Tensor, block: Block, product: KroneckerProduct, weights: Tensor) -> None:
    """Add the forms of all pairs of columns to ``[N, V, V]``, or those of each column with itself to ``[N, V]``.

    Args:
        target: ``[N, V, V]`` or ``[N, V]``, changed in place.
        block: The block of g.
        product: A decomposed product over the same parameter, whose eigenvectors are Q.
        weights: w, in the shape of its spectrum.
    """
    if isinstance(block, ZeroBlock) or not weights.numel() * block.samples:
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
    footprint = block.columns * (weights.numel() + block.positions * sum(weights.shape))
    stays_small = block.positions == 1 or isinstance(block, EmbeddingBlock)
    for rows in cost.slices(block.samples, block.samples if stays_small else cost.items_per_chunk(footprint, weights)):
        rotated = block._tile(None, rows).mapped(*(None, *product.bases)[-2:])
        for part, u, w in _in_coordinates(rotated, weights):
            yield slice(rows.start + part.start, rows.start + part.stop), u.to(w), w


def _in_coordinates(block: Block, weights: Tensor) -> Iterator[Piece]:
    """The pieces of a block that has been rotated into the eigenbasis."""
    everyone = slice(0, block.samples)
    if isinstance(block, BiasBlock) and block.positions == 1:
        yield everyone, once_if_shared(block.terms.source.flatten(2)), weights.view(1, -1)
    elif isinstance(block, EmbeddingBlock) and not block.left.stacked:
        entries, terms = block._distinct()
        yield everyone, terms.flatten(2), weights.view(block.layout[1:])[entries].flatten(1)
    elif isinstance(block, OuterBlock) and not isinstance(block, EmbeddingBlock) and block.layout[0] == 1:
        yield from ((everyone, u, w) for u, w in _of_outer_products(block, weights.view(block.layout[1:])))
    else:
        for rows in cost.slices(block.samples, cost.items_per_chunk(block.columns * weights.numel(), weights)):
            yield rows, block.select(rows).dense().reshape(block.columns, -1, weights.numel()), weights.view(1, -1)


def _of_outer_products(block: OuterBlock, weights: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    left, right = (once_if_shared(side.ordered[:, :, 0]).to(weights) for side in (block.left, block.right))
    if block.positions == 1:  # The input's squares go into w, and the values are never formed.
        u, inputs, matrix = (left, right, weights.mT) if block.left.stacked else (right, left, weights)
        yield u[:, :, 0], inputs[0, :, 0].square() @ matrix
        return
    height, width = weights.shape
    for band in cost.slices(height, cost.items_per_chunk(block.columns * width, weights)):
        yield torch.einsum("vnti,vntj->vnij", left[..., band], right).flatten(2), weights[band].reshape(1, -1)
