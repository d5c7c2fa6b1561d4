"""The Kronecker factors of a sum of outer products, from its two sides. `Sharing` states the conventions."""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import Tensor

from backjac.blocks import cost
from backjac.blocks.kronecker import KroneckerSums, Sharing
from backjac.blocks.kronecker_product import KroneckerProduct
from backjac.blocks.operands import OuterOperand


def two_factors(
    left: OuterOperand,
    right: OuterOperand,
    counts: Tensor | None,
    folds_bias: bool,
    may_be_padded: bool,
    use: Hashable,
    sharing: Sharing,
    max_size: int,
    previous: KroneckerSums | None,
) -> KroneckerSums:
    """One factor for each side. The input factor is that of the ``previous`` columns, unless these reach further."""
    axis = int(left.stacked)
    gradients, inputs = (left, right) if axis else (right, left)
    earlier, before = (previous.products.get(use), previous.reached.get(use)) if previous else (None, None)
    # Earlier columns without a mask have reached every position.
    has_mask = before is not None or not (earlier or (previous and use in previous.reached))
    reached = _reached_positions(inputs, gradients, before) if has_mask and may_be_padded else None
    if before is not None and (reached is None or not (reached.is_meta or torch.equal(reached, before))):
        earlier = None
    if reached is not None and not earlier:
        inputs, counts = _without_padding(inputs, counts, reached)
    diagonal = left.groups * left.features > max_size, right.features > max_size
    known = earlier or _input_factor(inputs, axis, counts, folds_bias, sharing, diagonal[axis])
    factor = _over_groups(gradients.gradient_factor(sharing != "expand", diagonal[1 - axis]), 1 - axis)
    product = known._replace(factors=[factor, known.factors[-1]] if axis else [known.factors[0], factor])
    return KroneckerSums.after(previous, {use: product}, {use: reached})


def _reached_positions(inputs: OuterOperand, gradients: OuterOperand, before: Tensor | None) -> Tensor | None:
    """``[N, T]``: the positions of sequences with a gradient, in these columns or ``before``. None if all count."""
    source = gradients.source.detach()
    if not (inputs.is_sequence and gradients.is_sequence and inputs.positions > 1 and source.numel()):
        return None
    on_cpu = cost.on_cpu(source.device)  # where reading a value costs no wait
    if on_cpu and source[0, ..., 0].all():
        return None
    reached = source.any((0, source.dim() - 1)).flatten(1)
    reached = reached | before if before is not None and before.shape == reached.shape else reached
    return None if on_cpu and reached.all() else reached


def _without_padding(inputs: OuterOperand, counts: Tensor | None, reached: Tensor) -> tuple[OuterOperand, Tensor]:
    """The inputs at the ``reached`` positions, and their counts. If none is, as below zero weights, all stay."""
    nowhere = ~reached.any()
    counts = torch.where(nowhere, inputs.positions if counts is None else counts, reached.sum(1)[None, :, None])
    return inputs.masked(reached | nowhere), counts


def block_diagonal(factors: Tensor) -> Tensor:
    """One factor over all groups, from ``[G, D, D]`` or from diagonals ``[G, D]``."""
    if factors.dim() == 2:
        return factors.flatten()
    groups, size, _ = factors.shape
    if groups == 1:
        return factors[0]
    return torch.diag_embed(factors.permute(1, 2, 0), dim1=0, dim2=2).reshape(groups * size, groups * size)


def _over_groups(factors: Tensor, axis: int) -> Tensor:
    """One factor from those of the groups, which split the rows of the parameter and share its columns."""
    return factors.mean(0) if axis == 1 and len(factors) > 1 else block_diagonal(factors)


def _input_factor(
    side: OuterOperand, axis: int, counts: Tensor | None, folds_bias: bool, sharing: Sharing, diagonal: bool
) -> KroneckerProduct:
    """A product that holds only the input factor so far."""
    samples, positions = side.source.shape[1], side.positions
    if sharing == "reduce" and positions != 1:
        real = torch.full((1, samples, 1), positions, device=side.source.device) if counts is None else counts
        side = side.position_means(real.clamp_min(1))
    rows: Tensor | int
    if counts is None:
        rows = samples * (positions if sharing == "expand" else min(positions, 1))
        factor = side.second_moment(diagonal, 1 / max(rows, 1))
    else:
        rows = (counts if sharing == "expand" else counts > 0).sum()
        factor = side.second_moment(diagonal) / rows.clamp_min(1)
    folds = folds_bias and (sharing != "backpack" or positions == 1)
    mean = side.first_moment().mean(0) / (rows + (rows == 0)) if folds else None
    return KroneckerProduct([_over_groups(factor, axis)], axis, mean, rows)
