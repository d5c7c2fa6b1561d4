"""Columns that stand in for the square root of a symmetric matrix that is known only by its products."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor


def unit_vectors(size: int, chunk: int, like: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """The rows of the identity matrix, ``chunk`` at a time, each chunk with the slice of its row numbers."""
    index = torch.arange(size, device=like.device)
    for start in range(0, size, chunk):
        rows = slice(start, start + chunk)
        yield rows, (index[rows, None] == index).to(like.dtype)


def polarised(units: Tensor, products: Tensor) -> dict[int, Tensor]:
    """By sign, vectors s on the last axis such that M = Σ ± s sᵀ, from unit vectors e and their ``products`` M e.

    M = Σ e (M e)ᵀ, and a product is a difference of squares: 4 a b = (a + b)² - (a - b)². Giving a and b one length
    keeps that difference from cancelling.
    """
    length = torch.linalg.vector_norm(products, dim=-1, keepdim=True).sqrt()
    first = units * (length / 2)
    second = products / (2 * length).clamp(min=torch.finfo(length.dtype).tiny)
    return {1: first + second, -1: first - second}
