"""Small tensor routines that the blocks share.

Operands may be bfloat16 or float16. Sums are accumulated, and returned, in at least float32.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from backjac._memory import HUGE_PAGE, empty
from backjac.blocks import cost

_WIDE = torch.float32, torch.float64


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which to accumulate values of ``dtype``: at least float32."""
    return torch.promote_types(dtype, torch.float32)


def widened(tensor: Tensor) -> Tensor:
    """``tensor`` in at least float32."""
    return tensor if tensor.dtype in _WIDE else tensor.to(wide_dtype(tensor.dtype))


def accumulator(first: Tensor, *others: Tensor) -> Tensor:
    """A tensor whose device and dtype are those to accumulate in: the widest dtype given, and at least float32."""
    dtype = torch.float32
    for operand in first, *others:
        dtype = dtype if operand.dtype == dtype else torch.promote_types(dtype, operand.dtype)
    return first if first.dtype == dtype else first.new_empty(0, dtype=dtype)


def tracked(*tensors: Tensor) -> bool:
    """Whether autograd records operations on any of the tensors, which rules out ``out=`` and overwriting them."""
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def product(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """``left @ right`` for operands of one dtype and rank. Without ``out``, a large CPU result gets huge pages."""
    first, second = left.shape, right.shape
    multiply = torch.mul if first[-1] == 1 else torch.bmm if len(first) == 3 and first[0] == second[0] else torch.matmul
    if out is None and not (left.is_cpu and 4 * left.numel() * second[-1] > HUGE_PAGE * first[-1]):
        return multiply(left, right)
    if tracked(left, right):
        return multiply(left, right) if out is None else out.copy_(multiply(left, right))
    if out is None:
        out = empty((*map(_broadcast, first[:-2], second[:-2]), first[-2], second[-1]), left)
    return multiply(left, right, out=out)


def scaled(tensor: Tensor, factor: Tensor) -> Tensor:
    """``tensor * factor`` for a scalar ``factor``. A large CPU result gets huge pages, as from `empty`."""
    return tensor * factor if tracked(tensor, factor) else torch.mul(tensor, factor, out=empty(tensor.shape, tensor))


def _broadcast(first: int, second: int) -> int:
    return first if second == 1 else second


def wide_product(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """`product` with a result of at least float32. On tensor cores, 16-bit operands are multiplied as they are."""
    if not cost.multiplies_half(left, right) or left.shape[-1] <= 1 or tracked(left, right):
        if left.dtype != right.dtype or left.dtype in cost.HALF:
            dtype = accumulator(left, right).dtype
            left, right = left.to(dtype), right.to(dtype)
        return product(left, right, out)
    batch = tuple(map(_broadcast, left.shape[:-2], right.shape[:-2]))
    if len(batch) != 1 or len(left) != len(right):
        left, right = (t.expand(*batch, -1, -1).reshape(math.prod(batch), *t.shape[-2:]) for t in (left, right))
    result = torch.bmm(left, right, out_dtype=torch.float32)
    result = result if len(batch) == 1 else result.view(*batch, *result.shape[1:])
    return result if out is None else out.copy_(result)


def rounded_product(left: Tensor, right: Tensor) -> Tensor:
    """`wide_product`, but rounded to bfloat16 where both operands are, as autograd's own weight gradient is.

    bfloat16 halves the memory traffic. float16 has too little range, so its products stay in float32.
    """
    dtype = left.dtype
    if dtype == right.dtype and (
        dtype not in cost.HALF or (dtype == torch.bfloat16 and cost.has_tensor_cores(left.device))
    ):
        return product(left, right)
    return wide_product(left, right)


def weighted(left: Tensor, right: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The operands of a product, with the smaller one multiplied by ``weights``, which broadcast against both.

    16-bit operands come back as bfloat16, since small weights would push float16 out of its range.
    """
    if left.numel() > right.numel():
        return weighted(right, left, weights)[::-1]
    if not cost.multiplies_half(left, right) or tracked(left, right, weights):
        left = left * weights
        return left, right.to(left.dtype)
    return torch.mul(left, weights, out=torch.empty_like(left, dtype=torch.bfloat16)), right.bfloat16()


def weighted_sum(weights: Tensor, values: Tensor) -> Tensor:
    """``[N], [V, N, P] -> [V, P]``: the sum over n of ``weights[n] * values[:, n]``."""
    if values.dtype != torch.bfloat16 or not cost.has_tensor_cores(values.device):
        values = widened(values)
        return weights.to(values.dtype) @ values
    leading = weights.bfloat16()  # A weight has more digits than one bfloat16 holds, so it takes two rows.
    return wide_product(torch.stack([leading, (weights - leading).bfloat16()])[None], values).sum(1)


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
    """``[..., N, G, T, D] -> [..., G, N * T, D]``: merge samples and positions, as a view or by the cheapest copy."""
    vectors = vectors.transpose(-4, -3)
    if vectors.stride(-1) == 1:
        return vectors.flatten(-3, -2)
    return vectors.movedim(-1, -3).flatten(-2).mT


def once_if_shared(vectors: Tensor) -> Tensor:
    """Keep only the first sample if all share their memory, as the unit vectors that reach a last layer do."""
    return vectors[:, :1] if vectors.stride(1) == 0 else vectors


def sum_of_squares(tensor: Tensor, axes: int | tuple[int, ...]) -> Tensor:
    """The sum of squares over the non-negative ``axes``, in at least float32. An accelerator needs no temporary."""
    if cost.on_cpu(tensor.device) or tracked(tensor):
        return widened(tensor).square().sum(axes)
    return _by_norm(tensor, axes)


def squared_norms(vectors: Tensor) -> Tensor:
    """``[..., D] -> [...]``: the squared Euclidean norm of each vector, in at least float32."""
    last = vectors.ndim - 1  # given -1, torch 2.11 keeps an axis of length 1 on the meta device
    if vectors.stride(-1) != 1 or (vectors.requires_grad and torch.is_grad_enabled()):
        return sum_of_squares(vectors, last)
    return _by_norm(vectors, last)


def _by_norm(tensor: Tensor, axes: int | tuple[int, ...]) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(
        tensor, 2, axes, dtype=torch.float32 if tensor.dtype in cost.HALF else None
    )
    return norms.square_()


def column_squares(stack: Tensor) -> Tensor:
    """The sum of squares over axis 0."""
    if len(stack) != 1 and not (len(stack) and cost.worth_a_call(4 * stack.shape[1:].numel(), stack.device)):
        return sum_of_squares(stack, 0)
    first, *others = widened(stack)
    sums: Tensor = first.square()
    for column in others:
        sums.addcmul_(column, column)
    return sums


def add_squares(sums: Tensor | None, vectors: Tensor) -> Tensor:
    """``[V, N, P] -> [P]``: the sum of squares over V and N, added in place to ``sums`` unless that is None."""
    if not (vectors.numel() and cost.worth_a_call(4 * vectors.shape[2], vectors.device)):
        squares = sum_of_squares(vectors, (0, 1))
        return squares if sums is None else sums.add_(squares)
    for column in widened(vectors):
        for vector in column:
            sums = vector.square() if sums is None else sums.addcmul_(vector, vector)
    assert sums is not None
    return sums


class SymmetricSum:
    """A running sum of ``scale * rowsᵀ rows`` in each of several groups, computed in one triangle only."""

    def __init__(self, groups: int, size: int, depth: int, like: Tensor, scale: float = 1.0) -> None:
        self._shape, self._like, self._scale = (groups, size, size), like, scale
        self._strips = cost.triangle_slices(size, depth, like.device)
        self._sum: Tensor | None = None

    def add(self, rows: Tensor) -> None:
        """Add the rows ``[groups, count, size]``."""
        is_half = cost.multiplies_half(rows, rows) and self._like.dtype == torch.float32
        started = self._sum is not None
        rows = rows if is_half else rows.to(self._like.dtype)
        if self._sum is None:
            if len(self._strips) == 1 and (is_half or self._scale == 1):
                self._sum = wide_product(rows.mT, rows)
                self._sum = self._sum if self._scale == 1 else self._sum.mul_(self._scale)
                return
            self._sum = empty(self._shape, self._like)
        for strip in self._strips:
            left, right, target = rows[..., strip].mT, rows[..., : strip.stop], self._sum[:, strip, : strip.stop]
            if is_half and started:
                target.add_(wide_product(left, right), alpha=self._scale)
            elif is_half:
                term = wide_product(left, right)
                target.copy_(term if self._scale == 1 else term * self._scale)
            elif len(rows) == 1:
                target[0].addmm_(left[0], right[0], beta=started, alpha=self._scale)
            else:
                target.baddbmm_(left, right, beta=started, alpha=self._scale)

    def result(self) -> Tensor:
        """``[groups, size, size]``: the sum so far, with its upper triangle filled in."""
        if self._sum is None:
            return self._like.new_zeros(self._shape)
        for strip in self._strips[1:]:
            below = self._sum[:, strip, : strip.start]
            self._sum[:, : strip.start, strip] = packed(below.contiguous().mT) if below.is_cpu else below.mT
        return self._sum


def pair(first: Tensor, second: Tensor, same_column: bool, same_sample: bool) -> Tensor:
    """Inner products ``[V, N, G, T, D], [W, M, G, S, D] -> [V, N, W, M, G, T, S]``.

    With ``same_column``, each column is paired only with itself, and W is 1 in the result. With ``same_sample``,
    so is each sample, and both W and M are 1.
    """
    if first is second and not same_sample and (len(first) == 1 or not same_column) and first.shape[2] == 1:
        columns, samples, _, positions, features = first.shape
        size = columns * samples * positions
        gram = SymmetricSum(1, size, features, accumulator(first))
        gram.add(first.reshape(1, size, features).mT)
        return gram.result().view(columns, samples, positions, columns, samples, 1, positions).movedim(2, 5)
    if same_sample:
        return wide_product(first, second.mT)[:, :, None, None]
    dtype = accumulator(first, second).dtype
    first, second = first.to(dtype), second.to(dtype)
    if same_column:
        return torch.einsum("vngtd,vmgsd->vnmgts", first, second).unsqueeze(2)
    return torch.einsum("vngtd,wmgsd->vnwmgts", first, second)
