"""A third way to a Gram matrix of outer products, for many columns and a moderate number of positions.

``<g[v, n], g'[w, m]> = sum over t of <u[v, n, t], sum over s of <x[n, t], x'[m, s]> u'[w, m, s]>``: the inner
products of the inputs x, which all columns share, mix the positions of one side's gradients u before those are paired.
Which side is cheaper to mix depends on their columns and positions, so opt_einsum orders the contraction.
"""

from __future__ import annotations

import opt_einsum
from torch import Tensor

from backjac.blocks import cost
from backjac.blocks.operands import OuterOperand
from backjac.blocks.regrouping import select_rows

Sides = tuple[OuterOperand, OuterOperand]  #: the inputs and the gradients of a block


def mixed_gram(first: Sides, second: Sides, result: Tensor) -> Tensor:
    """Fill ``result``, ``[V, N, W, M]``, for two blocks in one group that have their gradients on the same side."""
    _, samples, their_columns, their_samples = result.shape
    symmetric = first == second
    held = their_columns * max(first[1].positions, second[1].positions) * second[1].features
    for others in cost.slices(their_samples, cost.items_per_chunk(held + second[0].footprint, result, 2)):
        their_inputs, their_gradients = _vectors(second, others, result)
        for rows in cost.slices(others.stop if symmetric else samples, len(their_inputs)):
            for row, inputs, gradients in zip(range(rows.start, rows.stop), *_vectors(first, rows, result)):
                skip = max(row - others.start, 0) if symmetric else 0  # symmetry gives these
                operands = inputs, their_inputs[skip:], their_gradients[skip:], gradients
                products = opt_einsum.contract("tr,msr,mwsl,vtl->vwm", *operands)
                result[:, row, :, others.start + skip : others.stop] = products
                if symmetric:
                    result[:, others.start + skip : others.stop, :, row] = products.permute(1, 2, 0)
    return result


def _vectors(sides: Sides, rows: slice, like: Tensor) -> tuple[Tensor, Tensor]:
    """The inputs ``[N, T, R]`` and the gradients ``[N, V, T, L]`` of these rows."""
    columns, samples = sides[1].source.shape[:2]
    how = select_rows(columns, samples, rows)
    inputs, gradients = (side.regrouped(how).ordered[:, :, 0].to(like.dtype) for side in sides)
    return inputs[0], gradients.transpose(0, 1).contiguous()
