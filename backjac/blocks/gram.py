"""Inner products of sums of outer products without forming them, and when that is cheaper.

``<g[v, n], g'[w, m]> = sum over t, s of <u[v, n, t], u'[w, m, s]> <x[n, t], x'[m, s]>``, with gradients u and inputs x.
With many columns and a moderate number of positions, it pays to let the inner products of the inputs, which all
columns share, mix the positions of one side's gradients before those are paired. That is `mixed_gram`.
"""

from __future__ import annotations

import opt_einsum
from torch import Tensor

from backjac.blocks import cost
from backjac.blocks.algebra import wide_product
from backjac.blocks.operands import OuterOperand
from backjac.blocks.regrouping import select_rows

Sides = tuple[OuterOperand, OuterOperand]  #: the inputs and the gradients of a block


def gram_norms(left: Tensor, right: Tensor, *sizes: int) -> tuple[Tensor, Tensor]:
    """``[V, N]`` twice: the squared norms, and the sums of the squared norms of each position's outer product.

    The sides are ``[..., T, D]``, and ``sizes`` are V, N and G.
    """
    products = (wide_product(left, left.mT) * wide_product(right, right.mT)).view(*sizes, *[left.shape[-2]] * 2)
    return products.sum((2, 3, 4)), products.diagonal(0, 3, 4).sum((2, 3))


def prefers_pairs(first: Sides, second: Sides, alike: bool, same_column: bool, same_sample: bool) -> bool:
    """Whether pairs of positions give inner products cheaper than values. ``alike``: the same side is stacked."""
    (inputs, gradients), (their_columns, their_samples) = first, second[1].source.shape[:2]
    columns = 1 if same_column else their_columns
    partners = max(1, columns * (1 if same_sample else their_samples))
    sharing = max(1, len(gradients.source) * columns) if alike else 1
    against_inputs, against_gradients = second if alike else second[::-1]
    features = min(inputs.terms, against_inputs.terms) / sharing + min(gradients.terms, against_gradients.terms)
    size = inputs.features, gradients.features
    values = size[0] * size[1] + cost.materialize_cost(inputs.positions, *size) / partners
    return cost.gram_cost(inputs.positions * against_inputs.positions, features) < values


def prefers_mixing(first: Sides, second: Sides) -> bool:
    """Whether `mixed_gram` applies and is the cheapest way, for two blocks with their gradients on the same side."""
    (inputs, gradients), (their_inputs, their_gradients) = first, second
    positions = (inputs.positions, their_inputs.positions)
    columns = (len(gradients.source), len(their_gradients.source))
    has_lookups = any(side.terms < side.features for side in (inputs, their_inputs))
    if has_lookups or inputs.groups > 1 or min(*positions, *columns) < 2:
        return False
    mixing = cost.mixed_gram_cost(positions, columns, gradients.features, inputs.features)
    others = inputs.features * gradients.features, cost.gram_cost(positions[0] * positions[1], gradients.features)
    return mixing < min(others) and cost.worth_a_call(int(mixing) * columns[0] * columns[1], inputs.source.device)


def mixed_gram(first: Sides, second: Sides, result: Tensor) -> Tensor:
    """Fill ``result``, ``[V, N, W, M]``, with the inner products of two ungrouped blocks stacked on the same side.

    Which side is cheaper to mix depends on their columns and positions, so opt_einsum orders the contraction.
    """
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
