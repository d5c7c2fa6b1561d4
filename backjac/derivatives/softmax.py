"""Softmax and its logarithm."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from backjac.derivatives._stacks import widened
from backjac.derivatives.base import Derivatives
from backjac.derivatives.registry import register


class _Normalized(Derivatives):
    reads_input = False

    def _sum(self, mat: Tensor) -> Tensor:
        """The sum of a stack along the layer's axis."""
        rank, dim = self.output.dim(), self.module.dim
        if dim is None:  # PyTorch's implicit choice
            dim = 0 if rank in (1, 3) else 1
        return mat.sum(dim % rank + 1, keepdim=True) if rank else mat


@register(nn.Softmax)
class SoftmaxDerivatives(_Normalized):
    """J = Jᵀ = diag(y) - y yᵀ along ``dim``."""

    def jac_mat_prod(self, mat: Tensor) -> Tensor:
        probabilities = self._cached_like(mat, "probabilities", lambda: widened(self.output))
        weighted = mat * probabilities
        return torch.addcmul(weighted, probabilities, self._sum(weighted), value=-1).to(mat.dtype)

    def jac_t_mat_prod(self, mat: Tensor) -> Tensor:
        return SoftmaxDerivatives.jac_mat_prod(self, mat)


@register(nn.LogSoftmax)
class LogSoftmaxDerivatives(_Normalized):
    """J = I - 1 pᵀ along ``dim``, with p = exp(y)."""

    def jac_mat_prod(self, mat: Tensor) -> Tensor:
        return (mat - self._sum(mat * self._probabilities(mat))).to(mat.dtype)

    def jac_t_mat_prod(self, mat: Tensor) -> Tensor:
        return torch.addcmul(mat, self._probabilities(mat), self._sum(widened(mat)), value=-1).to(mat.dtype)

    def _probabilities(self, mat: Tensor) -> Tensor:
        return self._cached_like(mat, "probabilities", lambda: widened(self.output).exp())
