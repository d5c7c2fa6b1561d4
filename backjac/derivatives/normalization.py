"""Normalisation: ``y = weight * x̂ + bias``, with ``x̂ = (x - mean) / sqrt(variance + eps)``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from backjac.blocks import Block, DenseBlock
from backjac.derivatives._broadcast import BroadcastParameters
from backjac.derivatives._spatial import SpatialDerivatives, register_1d_2d_3d
from backjac.derivatives._stacks import times, widened
from backjac.derivatives.base import Derivatives
from backjac.derivatives.registry import register
from backjac.errors import CoupledSamplesError

_LOOP_ENTRIES = 2**14  # from this size of one vector on, a fused kernel per vector beats unfused ones per stack


class _Normalization(BroadcastParameters):
    """Statistics of the input itself, over the entries that `_mean` averages.

    Then dx̂/dx is the symmetric map ``v -> (v - mean(v) - x̂ mean(x̂ v)) / sqrt(variance + eps)``.
    Autograd does not always keep ``eps``, so the ``module.inverse_deviation`` that it saved may stand in for it.
    """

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
        return self._row_sums("bias", mat)

    def _mean(self, tensor: Tensor) -> Tensor:
        """The mean over each set of entries normalised together, ready to broadcast; for a stack too."""
        raise NotImplementedError

    def _centered(self, tensor: Tensor) -> Tensor:
        return tensor - self._mean(tensor)

    @property
    def _eps(self) -> float:
        return float(self.module.eps)

    def _inverse_deviation(self) -> Tensor:
        saved: Tensor | None = getattr(self.module, "inverse_deviation", None)
        if saved is not None and not torch.is_grad_enabled():
            return widened(saved)

        def compute() -> Tensor:
            variance = self._mean(self._centered(widened(self.input)).square())
            if saved is None:
                return (variance + self._eps).rsqrt()
            return (widened(saved).pow(-2) + (variance - variance.detach())).rsqrt()  # the formula's derivatives

        return self._cached("inverse deviation", compute)

    def _normalized(self) -> Tensor:
        return self._centered(widened(self.input)) * self._inverse_deviation()

    def _weighted(self, mat: Tensor) -> Tensor:
        weight = getattr(self.module, "weight", None)
        return mat if weight is None else mat * self._aligned(weight)

    def _projected(self, mat: Tensor) -> Tensor:
        normalized = self._cached_like(mat, "normalized", self._normalized)
        projected = torch.addcmul(self._centered(mat), normalized, self._mean(mat * normalized), value=-1)
        return projected.mul_(self._inverse_deviation())


class _TrailingNormalization(_Normalization):
    """Statistics and parameters both span the last axes, ``normalized_shape``."""

    @property
    def _batched(self) -> bool:
        return self.input.dim() > len(self.module.normalized_shape)

    def _aligned_shape(self, entries: int) -> tuple[int, ...]:
        shape = self.module.normalized_shape
        return (*[1] * (self.input.dim() - self._batched - len(shape)), *shape)

    def _mean(self, tensor: Tensor) -> Tensor:
        return tensor.mean(tuple(range(-len(self.module.normalized_shape), 0)), keepdim=True)


@register(nn.LayerNorm)
class LayerNormDerivatives(_TrailingNormalization):
    """Mean and variance over the last axes. A saved ``module.inverse_deviation`` comes with its ``module.mean``."""

    def _inverse_deviation(self) -> Tensor:
        return super()._inverse_deviation() if torch.is_grad_enabled() else self._statistics()[1]

    def _normalized(self) -> Tensor:
        if torch.is_grad_enabled():  # some higher derivatives of the fused kernels are wrong
            return super()._normalized()
        mean, inverse_deviation = self._statistics()
        return (self.input - mean).mul_(inverse_deviation)

    def _projected(self, mat: Tensor) -> Tensor:
        too_small = len(mat) != 1 and (self.input.numel() < _LOOP_ENTRIES or len(mat) == 0)
        if torch.is_grad_enabled() or too_small or mat.dtype != self.input.dtype:
            return super()._projected(mat)
        saved = self.input, self.module.normalized_shape, *self._statistics(), None, None
        vectors = [torch.ops.aten.native_layer_norm_backward(v, *saved, [True, False, False])[0] for v in mat]
        return torch.stack(vectors) if len(vectors) > 1 else torch.unsqueeze(vectors[0], 0)

    def _statistics(self) -> tuple[Tensor, ...]:
        """The mean and the inverse deviation, as constants."""

        def compute() -> Tensor:
            shape = self.module.normalized_shape
            return torch.stack(torch.native_layer_norm(widened(self.input), shape, None, None, self._eps)[1:])

        if hasattr(self.module, "inverse_deviation"):
            return widened(self.module.mean), widened(self.module.inverse_deviation)
        return self._cached("statistics", compute).unbind()


@register(nn.RMSNorm)
class RMSNormDerivatives(_TrailingNormalization):
    """As LayerNorm, with no mean taken off."""

    def _centered(self, tensor: Tensor) -> Tensor:
        return tensor

    @property
    def _eps(self) -> float:
        if self.module.eps is None:
            return torch.finfo(torch.promote_types(self.input.dtype, torch.float32)).eps
        return float(self.module.eps)


def _spatial_mean(tensor: Tensor, dims: int) -> Tensor:
    return tensor.mean(tuple(range(-dims, 0)), keepdim=True) if dims else tensor


@register(nn.GroupNorm)
class GroupNormDerivatives(_Normalization):
    """Mean and variance over space and each group of channels."""

    def _mean(self, tensor: Tensor) -> Tensor:
        dims = self.input.dim() - 2
        groups = torch.unflatten(_spatial_mean(tensor, dims), -dims - 1, (self.module.num_groups, -1))
        return groups.mean(-dims - 1, keepdim=True).expand_as(groups).flatten(-dims - 2, -dims - 1)


class BatchStatisticsDerivatives(_Normalization):
    """Mean and variance over all axes but the channels: the operation that InstanceNorm runs, on one folded row."""

    def _mean(self, tensor: Tensor) -> Tensor:
        dims = self.input.dim() - 2
        return _spatial_mean(tensor, dims).mean(-dims - 2, keepdim=True)


class _RunningNormalization(_Normalization):
    """A layer that may use stored statistics. It is then an affine map of each channel."""

    def __init__(self, module: Any, input: Tensor, output: Tensor) -> None:
        super().__init__(module, input, output)
        self._stored = self._uses_stored_statistics()  # the module may change mode before a product

    def jac_mat_prod(self, mat: Tensor) -> Tensor:
        return self._rescaled(mat) if self._stored else super().jac_mat_prod(mat)

    def jac_t_mat_prod(self, mat: Tensor) -> Tensor:
        return self._rescaled(mat) if self._stored else super().jac_t_mat_prod(mat)

    def weight_block(self, mat: Tensor) -> Block:
        if not self._stored:
            return super().weight_block(mat)
        # Centring a few rows at a time, and scaling only the sums, spares two passes over the whole input.
        sums = self._row_sums("weight", mat, self._cached_like(mat, "input", lambda: self.input), self._centered)
        return DenseBlock(sums.values * self._inverse_deviation().flatten())

    def _uses_stored_statistics(self) -> bool:
        return not getattr(self.module, "training", True) and getattr(self.module, "running_mean", None) is not None

    def _inverse_deviation(self) -> Tensor:
        if not self._stored:
            return super()._inverse_deviation()
        return self._cached("stored", lambda: (self._aligned(widened(self.module.running_var)) + self._eps).rsqrt())

    def _centered(self, tensor: Tensor) -> Tensor:
        return widened(tensor) - self._aligned(self.module.running_mean) if self._stored else super()._centered(tensor)

    def _rescaled(self, mat: Tensor) -> Tensor:
        return times(mat, self._cached("scale", lambda: self._weighted(self._inverse_deviation())))


@register(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
class BatchNormDerivatives(_RunningNormalization):
    """Running statistics: J = diag(weight / sqrt(running_var + eps)). Batch statistics are refused."""

    @classmethod
    def from_forward(cls, module: Any, x: Tensor, forward: Callable[[Tensor], Tensor]) -> Derivatives:
        cls(module, x, x).validate()  # before forward, which has a less helpful complaint about a batch of one
        return super().from_forward(module, x, forward)

    def validate(self) -> None:
        if not self._stored:
            raise self._coupled()

    def _mean(self, tensor: Tensor) -> Tensor:
        raise self._coupled()

    def _coupled(self) -> CoupledSamplesError:
        return CoupledSamplesError(
            "BatchNorm in training mode, or without running statistics, normalises by statistics of the batch, so "
            "each sample's output depends on the others. Call .eval() on a layer that tracks running statistics, "
            "or use GroupNorm or LayerNorm."
        )


@register_1d_2d_3d(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
class InstanceNormDerivatives(_RunningNormalization, SpatialDerivatives):
    """Mean and variance over space, or running statistics where the layer evaluates with those."""

    @property
    def _batched(self) -> bool:
        return self.input.dim() == self._dims + 2

    def _uses_stored_statistics(self) -> bool:
        return super()._uses_stored_statistics() and getattr(self.module, "track_running_stats", True)

    def _mean(self, tensor: Tensor) -> Tensor:
        return _spatial_mean(tensor, self._dims)
