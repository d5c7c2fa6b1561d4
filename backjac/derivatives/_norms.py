"""What all normalisation layers share: the derivatives of standardising, and of the scale and shift after it."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from backjac.blocks import Block, DenseBlock
from backjac.blocks.algebra import widened
from backjac.derivatives._broadcast import BroadcastParameters
from backjac.derivatives._stacks import aten, fusable
from backjac.derivatives.arguments import Argument, SavedCall, saved, unsaved


def _saved_eps(call: SavedCall) -> float:
    eps: float | None = call.setting("epsilon", None)  # cuDNN's name
    return call.setting("eps") if eps is None else eps


def in_shape(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    return tensor if tensor.shape == shape else tensor.reshape(shape)


def has_planes(mat: Tensor, x: Tensor) -> bool:
    """Whether `_channel_sums` applies: the kernel is `fusable`, and both are contiguous with several pixels."""
    return fusable(mat, x) and x.shape[2:].numel() > 1 and mat.is_contiguous() and x.is_contiguous()


class Normalization(BroadcastParameters):
    """A layer that standardises x to x̂ by its own mean and variance, over the entries that `_mean` averages.

    Then dx̂/dx is the symmetric map ``v -> (v - mean(v) - x̂ mean(x̂ v)) / sqrt(variance + eps)``.
    Autograd does not always keep ``eps``, so the ``inverse_deviation`` that it saved may stand in for it.
    """

    input = Argument(lambda call: in_shape(call.tensor("input"), call.shape))
    weight, bias = saved("weight", None), unsaved("bias", None)
    eps = Argument[Any](_saved_eps)
    inverse_deviation = Argument[Any](lambda _: None, None)
    _bias_sums: tuple[weakref.ref[Tensor], Tensor] | None = None  # a stack, and its bias block from `_channel_sums`

    def jac_mat_prod(self, mat: Tensor) -> Tensor:
        return self._weighted(self._projected(widened(mat))).to(mat.dtype)

    def jac_t_mat_prod(self, mat: Tensor) -> Tensor:
        return self._projected(self._weighted(widened(mat))).to(mat.dtype)

    def weight_jac_mat_prod(self, mat: Tensor) -> Tensor:
        return (self._spread(mat) * self._cached("normalized", self._normalized)).to(mat.dtype)

    def bias_jac_mat_prod(self, mat: Tensor) -> Tensor:
        return self._spread(mat).clone(memory_format=torch.contiguous_format)

    def weight_block(self, mat: Tensor) -> Block:
        return self._row_sums("weight", mat, self._cached_like(mat, "normalized", self._normalized))

    def bias_block(self, mat: Tensor) -> Block:
        if self._bias_sums is not None and self._bias_sums[0]() is mat:
            sums, self._bias_sums = self._bias_sums[1], None
            return DenseBlock(sums)
        return self._row_sums("bias", mat)

    def _channel_sums(self, mat: Tensor, mean: Tensor, inverse_deviation: Tensor) -> DenseBlock:
        """The weight's block Σ mat x̂ over space, by BatchNorm's backward kernel with rows folded into channels."""
        shape = self.input.shape[:2]
        mean, scale = (widened(each).expand(shape).contiguous().view(-1) for each in (mean, inverse_deviation))
        x = self.input.view(1, shape.numel(), -1)
        rest = scale, None, None, mean, scale, True, 0.0, [False, True, True]  # of the weight, only the dtype is read
        sums = [aten.native_batch_norm_backward(u.view(x.shape), x, *rest) for u in ([mat] if len(mat) == 1 else mat)]
        weight, bias = (
            (sums[0][i] if len(sums) == 1 else torch.stack([each[i] for each in sums])).view(-1, *shape) for i in (1, 2)
        )
        self._bias_sums = weakref.ref(mat), bias
        return DenseBlock(weight)

    def _tangent(self, mats: Mapping[str, Tensor]) -> Tensor:
        if self._call is None or len(mats) < 3 or any(mat.dtype != self.input.dtype for mat in mats.values()):
            return super()._tangent(mats)
        mat = mats["input"]
        shape = len(mat), *[1] * self._batched, *self._aligned_shape(self.weight.numel())
        normalized = self._cached_like(mat, "normalized", self._normalized)
        by_parameters = torch.addcmul(mats["bias"].reshape(shape), normalized, mats["weight"].reshape(shape))
        return torch.addcmul(by_parameters, *self._input_factors(mat)).to(mat.dtype)

    def _input_factors(self, mat: Tensor) -> tuple[Tensor, Tensor]:
        """Two tensors whose product is `jac_mat_prod`."""
        return self._projected(widened(mat)), self._cached("weight", lambda: self._aligned(self.weight))

    def _mean(self, tensor: Tensor) -> Tensor:
        """The mean over each set of entries normalised together, ready to broadcast; for a stack too."""
        raise NotImplementedError

    def _centered(self, tensor: Tensor) -> Tensor:
        return tensor - self._mean(tensor)

    @property
    def _eps(self) -> float:
        return float(self.eps)

    def _inverse_deviation(self) -> Tensor:
        known = self.inverse_deviation
        if known is not None and not torch.is_grad_enabled():
            return widened(known)

        def compute() -> Tensor:
            variance = self._mean(self._centered(widened(self.input)).square())
            if known is None:
                return (variance + self._eps).rsqrt()
            # The saved value, with the derivatives of the formula.
            return (widened(known.detach()).pow(-2) + (variance - variance.detach())).rsqrt()

        return self._cached("inverse deviation", compute)

    def _normalized(self) -> Tensor:
        return self._centered(widened(self.input)) * self._inverse_deviation()

    def _weighted(self, mat: Tensor) -> Tensor:
        return mat if self.weight is None else mat * self._aligned(self.weight)

    def _projected(self, mat: Tensor) -> Tensor:
        normalized = self._cached_like(mat, "normalized", self._normalized)
        projected = torch.addcmul(self._centered(mat), normalized, self._mean(mat * normalized), value=-1)
        return projected.mul_(self._inverse_deviation())


class BackwardOfNorm(Normalization):
    """A norm's gradient by its input, as a function of the weight: ``dx̂/dx (weight * gradient)``.

    A gradient penalty differentiates this. Only the products for the weight are those of this operation.
    """

    gradient = Argument(lambda call: in_shape(call.tensor("grad_out"), call.shape))

    def weight_jac_mat_prod(self, mat: Tensor) -> Tensor:
        return self._projected(widened(self._spread(mat) * self.gradient)).to(mat.dtype)

    def weight_block(self, mat: Tensor) -> Block:
        return self._row_sums("weight", self._projected(widened(mat)), self.gradient)
