"""A third way to a Gram matrix of outer products, for many columns and a moderate number of positions.

``<g[v, n], g'[w, m]> = sum over t of <u[v, n, t], sum over s of <x[n, t], x'[m, s]> u'[w, m, s]>``: the inner
products of the inputs x, which all columns share, mix the positions of one side's gradients u before those are paired.
Which side is cheaper to mix depends on their columns and positions, so opt_einsum orders the contraction.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import opt_einsum
from torch import Tensor

from backjac.blocks import cost
from backjac.blocks.regrouping import select_rows

if TYPE_CHECKING:
    from backjac.blocks.outer import OuterBlock


def mixed_gram(first: OuterBlock, second: OuterBlock, result: Tensor) -> Tensor:
    """Fill ``result``, ``[V, N, W, M]``, for two blocks in one group that have their gradients on the same side."""
    held = second.columns * max(first.positions, second.positions) * second.gradients.features
    for others in cost.slices(second.samples, cost.items_per_chunk(held + second.inputs.footprint, result, 2)):
        their_inputs, their_gradients = _vectors(second, others, result)
        for rows in cost.slices(others.stop if first is second else first.samples, len(their_inputs)):
            for row, inputs, gradients in zip(range(rows.start, rows.stop), *_vectors(first, rows, result)):
                skip = max(row - others.start, 0) if first is second else 0  # symmetry gives these
                operands = inputs, their_inputs[skip:], their_gradients[skip:], gradients
                products = opt_einsum.contract("tr,msr,mwsl,vtl->vwm", *operands)
                result[:, row, :, others.start + skip : others.stop] = products
                if first is second:
                    result[:, others.start + skip : others.stop, :, row] = products.permute(1, 2, 0)
    return result


def _vectors(block: OuterBlock, rows: slice, like: Tensor) -> tuple[Tensor, Tensor]:
    """The inputs ``[N, T, R]`` and the gradients ``[N, V, T, L]`` of these rows."""
    how = select_rows(block.columns, block.samples, rows)
    inputs, gradients = (
        side.regrouped(how).ordered[:, :, 0].to(like.dtype) for side in (block.inputs, block.gradients)
    )
    return inputs[0], gradients.transpose(0, 1).contiguous()
