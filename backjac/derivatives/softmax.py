"""Softmax and its logarithm."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from backjac._torch import kernels
from backjac.blocks.algebra import widened
from backjac.derivatives._stacks import by_vector, fusable
from backjac.derivatives.arguments import Argument, saved
from backjac.derivatives.base import Derivatives
from backjac.derivatives.registry import register_by_nodes


class _AlongAxis(Derivatives):
    reads_input = False
    output, dim = saved("result"), Argument[int | None]()

    @property
    def _axis(self) -> int:
        rank = self.output.dim()
        if self.dim is None:  # PyTorch's implicit choice
            return 0 if rank in (0, 1, 3) else 1
        return self.dim % max(rank, 1)

    def _sum(self, mat: Tensor) -> Tensor:
        """The sum of a stack along the layer's axis."""
        return mat.sum(self._axis + 1, keepdim=True) if self.output.dim() else mat


@register_by_nodes(nn.Softmax)
class SoftmaxDerivatives(_AlongAxis):
    """J = Jᵀ = diag(y) - y yᵀ along ``dim``."""

    def jac_mat_prod(self, mat: Tensor) -> Tensor:
        if fusable(mat, self.output):
            return by_vector(lambda v: kernels.softmax_backward(v, self.output, self._axis, v.dtype), mat)
        probabilities = self._cached_like(mat, "probabilities", lambda: widened(self.output))
        weighted = mat * probabilities
        return torch.addcmul(weighted, probabilities, self._sum(weighted), value=-1).to(mat.dtype)

    def jac_t_mat_prod(self, mat: Tensor) -> Tensor:
        return SoftmaxDerivatives.jac_mat_prod(self, mat)


@register_by_nodes(nn.LogSoftmax)
class LogSoftmaxDerivatives(_AlongAxis):
    """J = I - 1 pᵀ along ``dim``, with p = exp(y)."""

    def jac_mat_prod(self, mat: Tensor) -> Tensor:
        return (mat - self._sum(mat * self._probabilities(mat))).to(mat.dtype)

    def jac_t_mat_prod(self, mat: Tensor) -> Tensor:
        if fusable(mat, self.output):
            return by_vector(lambda u: kernels.log_softmax_backward(u, self.output, self._axis, u.dtype), mat)
        return torch.addcmul(mat, self._probabilities(mat), self._sum(widened(mat)), value=-1).to(mat.dtype)

    def _probabilities(self, mat: Tensor) -> Tensor:
        return self._cached_like(mat, "probabilities", lambda: widened(self.output).exp())
