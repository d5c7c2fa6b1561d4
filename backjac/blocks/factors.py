"""The Kronecker factors of a sum of outer products, from its two sides. `Sharing` states the conventions."""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import Tensor

from backjac.blocks import cost
from backjac.blocks.algebra import wide_dtype
from backjac.blocks.kronecker import KroneckerSums, Sharing
from backjac.blocks.kronecker_product import KroneckerProduct
from backjac.blocks.low_rank import Factor, LowRank
from backjac.blocks.operands import OuterOperand

_ROUNDINGS = 16  #: a position's gradient is zero below so many roundings of the largest in its sequence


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
    low_rank: bool,
) -> KroneckerSums:
    """The Kronecker factors of both sides. The input factor of ``previous`` is reused, unless new positions count."""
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
    known = earlier or _input_factor(inputs, axis, counts, folds_bias, sharing, diagonal[axis], low_rank)
    factor = gradient_factor(gradients, 1 - axis, sharing, diagonal[1 - axis], low_rank)
    product = known._replace(factors=[factor, known.factors[-1]] if axis else [known.factors[0], factor])
    return KroneckerSums.after(previous, {use: product}, {use: reached})


def _reached_positions(inputs: OuterOperand, gradients: OuterOperand, before: Tensor | None) -> Tensor | None:
    """``[N, T]``: the positions of sequences with a gradient, in these columns or ``before``. None if all count."""
    source = gradients.source.detach()
    if not (inputs.is_sequence and gradients.is_sequence and inputs.positions > 1 and source.numel()):
        return None
    dtype = wide_dtype(source.dtype)
    sizes = torch.linalg.vector_norm(source, dim=-1, dtype=dtype)
    sizes = (sizes.amax(0) if len(sizes) > 1 else sizes[0]).flatten(1)
    # What is zero but for rounding, as the gradient of the first query under a causal mask is, does not count.
    reached = sizes > _ROUNDINGS * torch.finfo(dtype).eps * sizes.amax(1, keepdim=True)
    reached = reached | before if before is not None and before.shape == reached.shape else reached
    return None if cost.on_cpu(source.device) and reached.all() else reached  # there, reading a value costs no wait


def _without_padding(inputs: OuterOperand, counts: Tensor | None, reached: Tensor) -> tuple[OuterOperand, Tensor]:
    """The inputs, zeroed outside ``reached``, and each sample's count of positions. If none is reached, all stay."""
    nowhere = ~reached.any()
    counts = torch.where(nowhere, inputs.positions if counts is None else counts, reached.sum(1)[None, :, None])
    return inputs.masked(reached | nowhere), counts


def block_diagonal(factors: Tensor) -> Tensor:
    """The block-diagonal ``[G D, G D]`` from factors ``[G, D, D]``, or its diagonal ``[G D]`` from ``[G, D]``."""
    if factors.dim() == 2:
        return factors.flatten()
    groups, size, _ = factors.shape
    if groups == 1:
        return factors[0]
    return torch.diag_embed(factors.permute(1, 2, 0), dim1=0, dim2=2).reshape(groups * size, groups * size)


def _over_groups(factors: Tensor, axis: int) -> Tensor:
    """Join the groups' factors: block-diagonal for the parameter's rows (``axis`` 0), and averaged for its columns."""
    return factors.mean(0) if axis == 1 and len(factors) > 1 else block_diagonal(factors)


def gradient_factor(side: OuterOperand, axis: int, sharing: Sharing, diagonal: bool, low_rank: bool) -> Factor:
    """The factor of the output gradients, which run along this axis of the parameter."""
    is_summed = sharing != "expand"
    if low_rank and not diagonal and _has_few_rows(side, 1 if is_summed else side.positions):
        return LowRank(
            side.once(("rows", is_summed), lambda: _as_rows(side.position_sums() if is_summed else side).rows)
        )
    return _over_groups(side.gradient_factor(is_summed, diagonal), axis)


def _has_few_rows(side: OuterOperand, positions: int) -> bool:
    is_lookup = not side.source.is_floating_point()
    return not is_lookup and side.groups == 1 and side.source.shape[:2].numel() * positions < side.features


def _as_rows(side: OuterOperand) -> LowRank:
    return LowRank.of(side.ordered.flatten(0, -2).to(side.dtype))


def _input_factor(
    side: OuterOperand,
    axis: int,
    counts: Tensor | None,
    folds_bias: bool,
    sharing: Sharing,
    diagonal: bool,
    low_rank: bool,
) -> KroneckerProduct:
    """A product that holds only the input factor so far."""
    samples, positions = side.source.shape[1], side.positions
    if sharing == "reduce" and positions != 1:
        real = torch.full((1, samples, 1), positions, device=side.source.device) if counts is None else counts
        side = side.position_means(real.clamp_min(1))
    rows: Tensor | int = samples * (positions if sharing == "expand" else min(positions, 1))
    if counts is not None:
        rows = (counts if sharing == "expand" else counts > 0).sum()
    if low_rank and not diagonal and _has_few_rows(side, side.positions):
        factor: Factor = _as_rows(side) / (rows + (rows == 0))
    elif isinstance(rows, Tensor):
        factor = _over_groups(side.second_moment(diagonal) / rows.clamp_min(1), axis)
    else:
        factor = _over_groups(side.second_moment(diagonal, 1 / max(rows, 1)), axis)
    folds = folds_bias and (sharing != "backpack" or positions == 1)
    mean = _over_groups(side.first_moment(), 1) / (rows + (rows == 0)) if folds else None
    return KroneckerProduct([factor], axis, mean, rows)
