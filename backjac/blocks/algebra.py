"""Small tensor routines that the blocks share."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from backjac._memory import fresh
from backjac.blocks import cost


def accumulator(*operands: Tensor) -> Tensor:
    """An empty tensor with the device and dtype to compute in: the operands' widest, and at least float32."""
    dtype = functools.reduce(torch.promote_types, (operand.dtype for operand in operands), torch.float32)
    return torch.empty(0, dtype=dtype, device=operands[0].device)


def tracked(*tensors: Tensor) -> bool:
    """Whether autograd records operations on these, which rules out ``out=`` and overwriting them."""
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def product(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """``left @ right``, for operands with equally many axes: in ``out``, or else in memory that is cheap to touch."""
    multiply = torch.mul if left.shape[-1] == 1 else torch.matmul
    if tracked(left, right):
        return multiply(left, right) if out is None else out.copy_(multiply(left, right))
    if out is None:
        batch = (mine if theirs == 1 else theirs for mine, theirs in zip(left.shape[:-2], right.shape[:-2]))
        out = fresh((*batch, left.shape[-2], right.shape[-1]), left)
    return multiply(left, right, out=out)


def packed(matrices: Tensor) -> Tensor:
    """``matrices.contiguous()``. On a CPU, a channel shuffle transposes several times faster than a copy does."""
    if matrices.is_contiguous() or not (matrices.is_cpu and matrices.mT.is_contiguous()):
        return matrices.contiguous()
    *batch, rows, columns = matrices.shape
    size = rows * columns
    pixels = matrices.mT.view(math.prod(batch), 1, 1, size).permute(0, 3, 1, 2)
    return torch.channel_shuffle(pixels, columns).reshape(matrices.shape)


def with_channels(images: Tensor, axis: int, last: bool) -> Tensor:
    """The same images, with the channels on ``axis`` fastest in memory if ``last``, and otherwise contiguous."""
    planes = images.flatten(axis + 1)
    return (packed(planes.mT).mT if last else packed(planes)).view(images.shape)


def pooled(vectors: Tensor) -> Tensor:
    """``[..., N, G, T, D] -> [..., G, N * T, D]``, by the cheapest copy if it needs one."""
    vectors = vectors.transpose(-4, -3)
    if vectors.stride(-1) == 1:
        return vectors.flatten(-3, -2)
    return vectors.movedim(-1, -3).flatten(-2).mT


def add_squares(sums: Tensor, vectors: Tensor) -> None:
    """Add the squares of ``[V, N, P]`` to ``[P]``."""
    if not cost.worth_a_call(4 * len(sums), sums.device):
        sums.add_(vectors.square().sum((0, 1)))
        return
    for column in vectors:
        for vector in column:
            sums.addcmul_(vector, vector)


def column_squares(stack: Tensor) -> Tensor:
    """The sum of squares over axis 0."""
    if len(stack) != 1 and not (len(stack) and cost.worth_a_call(4 * stack.shape[1:].numel(), stack.device)):
        return stack.square().sum(0)
    sums = stack[0].square()
    for column in stack[1:]:
        sums.addcmul_(column, column)
    return sums


def squared_norms(vectors: Tensor) -> Tensor:
    """``[..., D] -> [...]``, without a temporary where autograd allows."""
    if tracked(vectors) or vectors.stride(-1) != 1:
        return vectors.square().sum(-1)
    last = vectors.dim() - 1  # given -1, torch 2.11 keeps an axis of length 1 on the meta device
    return torch.linalg.vector_norm(vectors, dim=last).square_()  # type: ignore[no-any-return]


class SymmetricSum:
    """A running sum of ``scale * rowsᵀ rows`` in each of several groups, computed in one triangle only."""

    def __init__(self, groups: int, size: int, depth: int, like: Tensor, scale: float = 1.0) -> None:
        self._sum = fresh((groups, size, size), like)
        self._strips = cost.triangle_slices(size, depth, like.device)
        self._scale, self._started = scale, False

    def add(self, rows: Tensor) -> None:
        """Add the rows ``[groups, count, size]``."""
        for strip in self._strips:
            left, right, target = rows[..., strip].mT, rows[..., : strip.stop], self._sum[:, strip, : strip.stop]
            if len(rows) == 1:
                target[0].addmm_(left[0], right[0], beta=self._started, alpha=self._scale)
            else:
                target.baddbmm_(left, right, beta=self._started, alpha=self._scale)
        self._started = True

    def result(self) -> Tensor:
        """``[groups, size, size]``."""
        if not self._started:
            return self._sum.zero_()
        for strip in self._strips[1:]:
            self._sum[:, : strip.start, strip] = packed(self._sum[:, strip, : strip.start].contiguous().mT)
        return self._sum


def pair(first: Tensor, second: Tensor, same_column: bool, same_sample: bool) -> Tensor:
    """Inner products ``[V, N, G, T, D], [W, M, G, S, D] -> [V, N, W, M, G, T, S]``.

    Where only the same column, or sample, is paired on both sides, W, or M, is 1 in the result.
    """
    if first is second and not same_sample and (len(first) == 1 or not same_column) and first.shape[2] == 1:
        columns, samples, _, positions, features = first.shape
        size = columns * samples * positions
        gram = SymmetricSum(1, size, features, first)
        gram.add(first.reshape(1, size, features).mT)
        return gram.result().view(columns, samples, positions, columns, samples, 1, positions).movedim(2, 5)
    w, m = "v" if same_column else "w", "n" if same_sample else "m"
    result = torch.einsum(f"vngtd,{w}{m}gsd->vn{w.strip('v')}{m.strip('n')}gts", first, second)
    result = result.unsqueeze(2) if same_column else result
    return result.unsqueeze(3) if same_sample else result
