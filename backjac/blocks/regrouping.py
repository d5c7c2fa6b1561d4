"""Ways to turn a layer's rows into samples, each stated once for every kind of block.

They act on operands laid out ``[column, sample, term, ...]``, where a sample's terms are summed.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor


class Regrouping(NamedTuple):
    """A rearrangement of the operands of a block.

    Attributes:
        columns: The number of columns afterwards.
        samples: The number of samples afterwards.
        stacked: Rearranges an operand that differs from column to column.
        shared: Rearranges one that all columns share, whose axis 0 has size 1. None leaves it alone.
        key: Equal for regroupings that do the same.
        pads: Whether it may add rows of zeros.
    """

    columns: int
    samples: int
    stacked: Callable[[Tensor], Tensor]
    shared: Callable[[Tensor], Tensor] | None
    key: Hashable
    pads: bool = False


def select_columns(columns: int, samples: int, index: slice) -> Regrouping:
    """Keep a slice of the columns."""
    kept = range(columns)[index]
    return Regrouping(len(kept), samples, lambda operand: operand[index], None, ("columns", kept))


def select_rows(columns: int, rows: int, index: slice | Tensor) -> Regrouping:
    """Keep the rows in ``index``, where -1 stands for a row of zeros."""
    if isinstance(index, slice):
        kept = range(rows)[index]
        return Regrouping(columns, len(kept), lambda x: x[:, index], lambda x: x[:, index], ("rows", kept))

    def gather(operand: Tensor) -> Tensor:
        if rows == 0:
            return operand.new_zeros(len(operand), len(index), *operand.shape[2:])
        where = index.to(operand.device)
        absent = (where < 0).view(-1, *[1] * (operand.dim() - 2))
        return operand.index_select(1, where.clamp_min(0)).masked_fill_(absent, 0)

    return Regrouping(columns, len(index), gather, gather, index, pads=True)


def regroup(columns: int, rows: int, outer: int, samples: int, inner: int) -> Regrouping:
    """Sum rows laid out ``[outer, samples, inner]`` over the outer and the inner axis."""
    if outer * samples * inner != rows:
        raise ValueError(f"A block with {rows} rows cannot be laid out as {[outer, samples, inner]}.")

    def fold(operand: Tensor) -> Tensor:
        if outer == 1:
            columns, _, terms, *rest = operand.shape
            return operand.reshape(columns, samples, inner * terms, *rest)
        return torch.unflatten(operand, 1, (outer, samples, inner)).transpose(1, 2).flatten(2, 4)

    return Regrouping(columns, samples, fold, fold, (outer, samples, inner))


def spread(columns: int, samples: int) -> Regrouping:
    """Read the columns as ``[V, samples]``, and sum all rows."""
    if samples < 1 or columns % samples:
        raise ValueError(f"A block with {columns} columns cannot be spread over {samples} samples.")
    return Regrouping(
        columns // samples,
        samples,
        lambda operand: torch.unflatten(operand.flatten(1, 2), 0, (columns // samples, samples)),
        lambda operand: operand.flatten(1, 2)[:, None].expand(1, samples, *[-1] * (operand.dim() - 2)),
        ("spread", samples),
    )
