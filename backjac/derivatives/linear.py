"""Linear layers, and what all layers with a weight and a bias have in common."""

from __future__ import annotations

import weakref
from collections.abc import Hashable

import torch
from torch import Tensor, nn

from backjac.blocks import BiasBlock, Block
from backjac.blocks.algebra import accumulator, product
from backjac.blocks.operands import OuterOperand
from backjac.blocks.outer import OuterBlock
from backjac.derivatives.arguments import Argument, SavedCall, unsaved
from backjac.derivatives.base import Derivatives
from backjac.derivatives.registry import register_by_nodes


class AffineDerivatives(Derivatives):
    """A layer whose weight and bias see the same output gradients, and so share a Kronecker factor."""

    bias = unsaved("bias", None)
    _last: tuple[weakref.ref[Tensor], dict[Hashable, Tensor]] | None = None

    def _spare(self, mat: Tensor) -> dict[Hashable, Tensor] | None:
        """The cache in which the weight's and the bias's blocks of ``mat`` share that factor. None without a bias."""
        if self.bias is None:
            return None
        if self._last is None or self._last[0]() is not mat:
            self._last = weakref.ref(mat), {}
        return self._last[1]


def promoted(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Both tensors in their common dtype. They differ after a forward pass in mixed precision."""
    if first.dtype == second.dtype:
        return first, second
    dtype = torch.promote_types(first.dtype, second.dtype)
    return first.to(dtype), second.to(dtype)


def _times_matrix(mat: Tensor, matrix: Tensor) -> Tensor:
    leading = mat.shape[:-1]
    rows = mat.reshape(leading.numel(), mat.shape[-1])
    return product(*promoted(rows, matrix)).view(*leading, matrix.shape[1])


def _factor(call: SavedCall, left: bool) -> Tensor:
    """The left or right factor of the matrix product, or a placeholder if autograd did not need to save it."""
    names = "mat2", "mat1" if call.saves("mat1") else "self"
    factor: Tensor | None = call.tensor(names[left])
    if factor is not None:
        return factor.reshape(*call.shape[:-1], factor.shape[1]) if left and len(call.shape) > 2 else factor
    other = call.tensor(names[not left])
    depth = 1 if other is None else other.shape[not left]
    return call.blank((*call.shape[:-1], depth) if left else (depth, call.shape[-1]))


@register_by_nodes(nn.Linear)
class LinearDerivatives(AffineDerivatives):
    """``y = x Wᵀ + b``, for an input with any number of leading axes. A 1-D input is one sample."""

    input = Argument(lambda call: _factor(call, left=True))
    weight = Argument(lambda call: _factor(call, left=False).T)

    def jac_mat_prod(self, mat: Tensor) -> Tensor:
        return _times_matrix(mat, self.weight.mT)

    def jac_t_mat_prod(self, mat: Tensor) -> Tensor:
        return _times_matrix(mat, self.weight)

    def weight_jac_mat_prod(self, mat: Tensor) -> Tensor:
        products = torch.matmul(*promoted(self.input, mat.flatten(0, 1).mT))
        return torch.unflatten(products, -1, mat.shape[:2]).movedim(-2, 0)

    def bias_jac_mat_prod(self, mat: Tensor) -> Tensor:
        shaped = mat.reshape(len(mat), *[1] * (self.output.dim() - 1), self.output.shape[-1])
        return shaped.expand(len(mat), *self.output.shape).clone(memory_format=torch.contiguous_format)

    def weight_block(self, mat: Tensor) -> Block:
        """``g[v, n] = sum over positions t of outer(mat[v, n, t], x[n, t])``."""
        return OuterBlock.of(self._by_sample(mat), self._by_sample(self.input.unsqueeze(0)), self._spare(mat))

    def bias_block(self, mat: Tensor) -> Block:
        """``g[v, n] = sum over positions t of mat[v, n, t]``."""
        self.parameter("bias")
        return BiasBlock(OuterOperand(self._by_sample(mat), True, accumulator(mat).dtype, spare=self._spare(mat)))

    @staticmethod
    def _by_sample(stack: Tensor) -> Tensor:
        """``[V, N, *positions, D]``, with at least one axis of positions."""
        while stack.dim() < 4:
            stack = stack.unsqueeze(-2)
        return stack


class MatrixVectorDerivatives(LinearDerivatives):
    """``x @ w``: a Linear layer with one output."""

    input = Argument(lambda call: call.operand("input") if (x := call.tensor("self")) is None else x)
    weight = Argument(lambda call: (call.operand("weight") if (w := call.tensor("vec")) is None else w)[None])
