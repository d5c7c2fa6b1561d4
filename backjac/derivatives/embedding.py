"""Lookup tables."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from backjac.blocks import Block
from backjac.blocks.embedding import EmbeddingBlock
from backjac.derivatives.base import Derivatives
from backjac.derivatives.registry import register
from backjac.errors import CoupledSamplesError, UnsupportedError


@register(nn.Embedding)
class EmbeddingDerivatives(Derivatives):
    """``y = W[x]``. As in PyTorch's backward pass, the row ``padding_idx`` counts as a constant."""

    def jac_mat_prod(self, mat: Tensor) -> Tensor:
        raise self._integer_input()

    def jac_t_mat_prod(self, mat: Tensor) -> Tensor:
        raise self._integer_input()

    def weight_jac_mat_prod(self, mat: Tensor) -> Tensor:
        rows = mat.index_select(1, self.input.flatten()).view(len(mat), *self.output.shape)
        if self._padding_idx is not None:
            rows = rows.masked_fill((self.input == self._padding_idx)[..., None], 0)
        return self._by_frequency(rows)

    def weight_jac_t_mat_prod(self, mat: Tensor, sum_batch: bool = True) -> Tensor:
        values = self._block(self._by_frequency(mat)).total() if sum_batch else self.weight_block(mat).dense()
        return values.to(mat.dtype)

    def weight_block(self, mat: Tensor) -> Block:
        """``g[v, n, row] = sum of mat[v, n, t] over the positions t with x[n, t] == row``."""
        if self.module.scale_grad_by_freq:
            raise CoupledSamplesError(
                "An Embedding with scale_grad_by_freq=True scales each sample's gradient by token counts over the "
                "whole batch, so it has no per-sample gradients. Set scale_grad_by_freq=False, or freeze its weight."
            )
        return self._block(mat)

    @property
    def _padding_idx(self) -> int | None:
        """Negative means none, as on autograd's node: nn.Embedding has already wrapped a negative index round."""
        index: int | None = self.module.padding_idx
        return index if index is not None and 0 <= index < len(self.module.weight) else None

    def _block(self, mat: Tensor) -> Block:
        size, width = self.module.weight.shape
        indices = self.input.reshape(self.input.shape[:1].numel(), self.input.shape[1:].numel())
        return EmbeddingBlock.of(indices, mat.reshape(len(mat), *indices.shape, width), size, self._padding_idx)

    def _by_frequency(self, mat: Tensor) -> Tensor:
        """Apply ``scale_grad_by_freq``, in both directions, so that the two products stay adjoint."""
        if not self.module.scale_grad_by_freq:
            return mat
        indices = self.input.flatten()
        counts = indices.new_zeros(len(self.module.weight)).index_add_(0, indices, torch.ones_like(indices))
        return mat / counts[indices].view(*self.input.shape, 1)

    @staticmethod
    def _integer_input() -> UnsupportedError:
        return UnsupportedError(
            "An Embedding's input holds integer indices, so there is no derivative with respect to it. "
            "Differentiate with respect to the embedded vectors instead."
        )
