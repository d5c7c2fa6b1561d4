"""The diagonal of a Hessian from its products with vectors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from backjac._memory import working_bytes
from backjac._torch import edge_of, layout_of
from backjac.engine.graph.linearization import Linearization, columns_per_chunk
from backjac.engine.graph.second_derivative import SecondDerivative
from backjac.engine.second_order.columns import unit_vectors


def diagonals_by_entries(hessian: SecondDerivative, parameters: Sequence[Tensor], chunk: int) -> list[Tensor]:
    """Each parameter's diagonal, by one product per entry. Those that together fit in a ``chunk`` share a sweep."""
    groups = _groups([p.numel() for p in parameters], min(chunk, 1024))
    return [each for group in groups for each in diagonals_in_one_sweep(hessian.block(group), parameters[group])]


def _groups(sizes: Sequence[int], limit: int) -> Iterator[slice]:
    start = 0
    for stop in range(1, len(sizes) + 1):
        if stop == len(sizes) or sum(sizes[start : stop + 1]) > limit:
            yield slice(start, stop)
            start = stop


def diagonals_in_one_sweep(hessian: Linearization, parameters: Sequence[Tensor]) -> list[Tensor]:
    """The diagonal for each parameter that ``hessian`` is taken by, from one column for each of their entries."""
    sizes, like = [p.numel() for p in parameters], parameters[0]
    diagonals = [p.new_zeros(p.numel()) for p in parameters]
    chunk = min(columns_per_chunk(hessian.graph), working_bytes(like.device) // max(1, sum(sizes) * like.itemsize) or 1)
    for rows, units in unit_vectors(sum(sizes), chunk, like) if hessian.graph.steps else ():
        stacks = [part.view(len(units), *p.shape) for part, p in zip(torch.split(units, sizes, 1), parameters)]
        first = rows.start  # the chunk's first entry, counted from the start of each parameter in turn
        for diagonal, product in zip(diagonals, hessian.vjp(stacks)):
            if product is not None:
                found = product.reshape(len(units), -1).diagonal(first)
                diagonal[max(first, 0) :][: len(found)] = found
            first -= len(diagonal)
    return [diagonal.view(p.shape) for diagonal, p in zip(diagonals, parameters)]


def diagonal_if_alone(hessian: Linearization, parameter: Tensor) -> Tensor | None:
    """The diagonal of a Hessian that has no other entries, as two products show up to rounding; else None."""
    noise = layout_of(edge_of(parameter)).noise(torch.Generator().manual_seed(0))
    (products,) = hessian.vjp([torch.cat([torch.ones_like(noise), noise])])
    if products is None:
        return torch.zeros_like(parameter)
    first, second = products[0], products[1] / noise[0]
    agree = first.is_meta or torch.allclose(first, second, rtol=torch.finfo(first.dtype).eps ** 0.75, atol=0)
    return first.clone() if agree else None
