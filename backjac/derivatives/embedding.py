"""Lookup tables."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor, nn

from backjac.blocks import Block
from backjac.blocks.embedding import EmbeddingBlock
from backjac.derivatives.arguments import Argument, SavedCall, saved, unsaved
from backjac.derivatives.base import Derivatives
from backjac.derivatives.registry import register_by_nodes
from backjac.errors import CoupledSamplesError, UnsupportedError

_MEAN, _MAX = 1, 2  # how ATen writes the modes of a bag


@register_by_nodes(nn.Embedding)
class EmbeddingDerivatives(Derivatives):
    """``y = W[x]``. As in PyTorch's backward pass, the row ``padding_idx`` counts as a constant."""

    input = Argument[Tensor](lambda call: call.tensor("indices").flatten())
    weight, padding_idx, scale_grad_by_freq = unsaved("weight"), Argument[int | None](), Argument[bool]()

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
        if self.scale_grad_by_freq:
            raise CoupledSamplesError(
                "An Embedding with scale_grad_by_freq=True scales each sample's gradient by token counts over the "
                "whole batch, so it has no per-sample gradients. Set scale_grad_by_freq=False, or freeze its weight."
            )
        return self._block(mat)

    @property
    def _padding_idx(self) -> int | None:
        """The padding row, or None. Autograd's node writes none as -1; nn.Embedding's own index is never negative."""
        index = self.padding_idx
        return index if index is not None and 0 <= index < len(self.weight) else None

    def _block(self, mat: Tensor) -> Block:
        size, width = self.weight.shape
        indices = self.input.reshape(self.input.shape[:1].numel(), self.input.shape[1:].numel())
        return EmbeddingBlock.for_lookups(
            indices, mat.reshape(len(mat), *indices.shape, width), size, self._padding_idx
        )

    def _by_frequency(self, mat: Tensor) -> Tensor:
        """Apply ``scale_grad_by_freq``, in both directions, so that the two products stay adjoint."""
        if not self.scale_grad_by_freq:
            return mat
        indices = self.input.flatten()
        counts = indices.new_zeros(len(self.weight)).index_add_(0, indices, torch.ones_like(indices))
        return mat / counts[indices].view(*self.input.shape, 1)

    @staticmethod
    def _integer_input() -> UnsupportedError:
        return UnsupportedError(
            "An Embedding's input holds integer indices, so there is no derivative with respect to it. "
            "Differentiate with respect to the embedded vectors instead."
        )


def _table_rows(call: SavedCall) -> Tensor:
    table: Tensor = call.operand("weight")
    indices: Tensor = call.tensor("indices")[0] if call.saves("indices") else call.tensor("index")
    return indices.to(table.device, torch.long).flatten() % table.shape[0]


class IndexedTableDerivatives(EmbeddingDerivatives):
    """``table[indices]``: a lookup in a table whose entries are flattened."""

    input = Argument(_table_rows)
    weight = Argument[Tensor](lambda call: call.operand("weight").reshape(len(call.operand("weight")), call.shape[1]))
    padding_idx, scale_grad_by_freq = Argument[int | None](lambda _: None), Argument[bool](lambda _: False)


class EmbeddingBagDerivatives(Derivatives):
    """``y[b] = Σ_t c[b, t] W[x[b, t]]``: a sum, mean or maximum. Its input is ``per_sample_weights``."""

    input = saved("per_sample_weights")
    weight = Argument[Tensor](
        lambda call: call.operand("weight") if call.operand("input") is None else call.tensor("weight")
    )
    indices, offsets, winners = saved("indices"), saved("offsets"), saved("result3")
    mode, padding_idx = Argument[int](), Argument[int]()

    def jac_mat_prod(self, mat: Tensor) -> Tensor:
        places, rows = self._bags
        return (mat[:, places, None] * self.weight[rows]).masked_fill(rows[..., None] < 0, 0).sum(2)

    def jac_t_mat_prod(self, mat: Tensor) -> Tensor:
        places, rows = self._bags
        products = (mat[:, :, None] * self.weight[rows]).sum(3).masked_fill(rows < 0, 0)
        return mat.new_zeros(len(mat), len(self.indices)).index_add(1, places.flatten(), products.flatten(1))

    def weight_jac_mat_prod(self, mat: Tensor) -> Tensor:
        return (mat[:, self._bags[1]] * self._coefficients()).sum(2)

    def weight_block(self, mat: Tensor) -> Block:
        return EmbeddingBlock.for_lookups(self._bags[1], mat[:, :, None] * self._coefficients(), len(self.weight), -1)

    @cached_property
    def _bags(self) -> tuple[Tensor, Tensor]:
        """``[B, T]`` each: the places of each bag's indices, and the rows that they name, or -1 for none."""
        bags, count = len(self.output), len(self.indices)
        bounds = torch.cat([self.offsets, self.offsets.new_full((1,), count)]).long()[: bags + 1, None]
        longest = -(-count // bags) if bounds.is_meta else int(bounds.diff(dim=0).max())
        places = bounds[:-1] + torch.arange(longest, device=bounds.device)
        absent, places = places >= bounds[1:], places.clamp(max=count - 1)
        rows = self.indices.long()[places]
        return places, rows.masked_fill(absent | (rows == self.padding_idx), -1)

    def _coefficients(self) -> Tensor:
        """``[B, T, 1 or D]``: the coefficient c[b, t] of each row that a bag looks up, and 0 for padding."""
        places, rows = self._bags
        taken = rows[..., None] >= 0
        if self.mode == _MAX:
            taken = taken & (rows[..., None] == self.winners[:, None])
            return (taken & (taken.cumsum(1) == 1)).to(self.output.dtype)  # a row may stand twice in a bag
        if self.mode == _MEAN:
            return taken.to(self.output.dtype) / taken.sum(1, keepdim=True).clamp(min=1)
        return taken.to(self.output.dtype) if self.input is None else self.input[places, None] * taken
