"""Columns for a symmetric matrix that has no root at hand."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor


def unit_vectors(size: int, chunk: int, like: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """The rows of the identity, ``chunk`` at a time, each chunk with its place."""
    index = torch.arange(size, device=like.device)
    for start in range(0, size, chunk):
        rows = slice(start, start + chunk)
        yield rows, (index[rows, None] == index).to(like.dtype)


def polarised(units: Tensor, products: Tensor) -> dict[int, Tensor]:
    """By sign, vectors s along the last axis for which Σ ± s sᵀ, over all unit vectors e and their M e, is M.

    M = Σ e (M e)ᵀ, and a product is a difference of squares: 4 a b = (a + b)² - (a - b)². Giving a and b one length
    keeps that difference from cancelling.
    """
    length = torch.linalg.vector_norm(products, dim=-1, keepdim=True).sqrt()
    first = units * (length / 2)
    second = products / (2 * length).clamp(min=torch.finfo(length.dtype).tiny)
    return {1: first + second, -1: first - second}
