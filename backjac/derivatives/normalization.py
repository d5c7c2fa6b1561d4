"""Normalisation: ``y = weight * x̂ + bias``, with ``x̂ = (x - mean) / sqrt(variance + eps)``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from backjac.blocks import Block, DenseBlock
from backjac.blocks.algebra import wide_dtype, widened
from backjac.derivatives import _stacks
from backjac.derivatives._norms import BackwardOfNorm, Normalization, has_planes, in_shape
from backjac.derivatives._spatial import SpatialDerivatives, register_1d_2d_3d
from backjac.derivatives._stacks import aten, by_vector, fusable, times
from backjac.derivatives.arguments import Argument, SavedCall, saved
from backjac.derivatives.base import Derivatives
from backjac.derivatives.registry import register_by_nodes
from backjac.errors import CoupledSamplesError


def _row_statistic(name: str) -> Argument[Any]:
    """An argument with one value for each normalised row, which the node saves as ``name``."""

    def read(call: SavedCall) -> Tensor:
        axes = len(call.setting("normalized_shape"))
        return in_shape(call.tensor(name), (*call.shape[:-axes], *[1] * axes))

    return Argument(read, None)


class _TrailingNormalization(Normalization):
    """A normalisation whose statistics and parameters both span the last axes, ``normalized_shape``."""

    normalized_shape = Argument[tuple[int, ...]]()
    mean = Argument[Any](lambda _: None, None)

    def weight_block(self, mat: Tensor) -> Block:
        if len(mat) == 1 and mat.is_contiguous() and not _stacks.on_accelerator(mat):
            return self._row_sums("weight", mat, self._normalized())
        if not _stacks.on_accelerator(mat) or torch.is_grad_enabled() or self.inverse_deviation is None:
            return super().weight_block(mat)
        # Each kernel computes in float32 and stores in the input's dtype, which halves the traffic.
        normalized, scale = torch.empty_like(self.input), self.inverse_deviation
        if self.mean is None:
            torch.mul(self.input, scale, out=normalized)
        else:
            torch.addcmul(-self.mean * widened(scale), self.input, scale, out=normalized)
        return self._row_sums("weight", mat, normalized, lambda factor: factor)

    @property
    def _batched(self) -> bool:
        return self.input.dim() > len(self.normalized_shape)

    def _aligned_shape(self, entries: int) -> tuple[int, ...]:
        shape = self.normalized_shape
        return (*[1] * (self.input.dim() - self._batched - len(shape)), *shape)

    def _mean(self, tensor: Tensor) -> Tensor:
        return tensor.mean(tuple(range(-len(self.normalized_shape), 0)), keepdim=True)


@register_by_nodes(nn.LayerNorm)
class LayerNormDerivatives(_TrailingNormalization):
    """Normalisation by the mean and variance over the last axes, ``normalized_shape``."""

    mean, inverse_deviation = _row_statistic("result1"), _row_statistic("result2")

    def jac_t_mat_prod(self, mat: Tensor) -> Tensor:
        if self.mean is None or not fusable(mat, self.input):
            return super().jac_t_mat_prod(mat)
        return self._fused(mat, self.mean, self.inverse_deviation, self.weight)

    def _inverse_deviation(self) -> Tensor:
        return super()._inverse_deviation() if torch.is_grad_enabled() else self._statistics()[1]

    def _normalized(self) -> Tensor:
        if torch.is_grad_enabled():  # some higher derivatives of the fused kernels are wrong
            return super()._normalized()
        mean, inverse_deviation = self._statistics()
        return (self.input - mean).mul_(inverse_deviation)

    def _projected(self, mat: Tensor) -> Tensor:
        return self._fused(mat, *self._statistics(), None) if fusable(mat, self.input) else super()._projected(mat)

    def _fused(self, mat: Tensor, mean: Tensor, inverse_deviation: Tensor, weight: Tensor | None) -> Tensor:
        rest = self.input, self.normalized_shape, mean, inverse_deviation, weight, None, [True, False, False]
        return by_vector(lambda u: aten.native_layer_norm_backward(u, *rest)[0], mat)

    def _statistics(self) -> tuple[Tensor, Tensor]:
        """The mean and the inverse deviation, as constants."""

        def compute() -> Tensor:
            shape = self.normalized_shape
            return torch.stack(torch.native_layer_norm(widened(self.input), shape, None, None, self._eps)[1:])

        if self.mean is not None:
            return widened(self.mean), widened(self.inverse_deviation)
        mean, inverse_deviation = self._cached("statistics", compute)
        return mean, inverse_deviation


@register_by_nodes(nn.RMSNorm)
class RMSNormDerivatives(_TrailingNormalization):
    """Normalisation by the root mean square over the last axes: LayerNorm without subtracting the mean.

    In a pass, this class is used for the fused kernel of a GPU. On a CPU, autograd records a few plain operations,
    which `explain` names as `Product`, `Sum` and autograd's own nodes.
    """

    inverse_deviation = _row_statistic("result1")

    def _centered(self, tensor: Tensor) -> Tensor:
        return tensor

    @property
    def _eps(self) -> float:
        if self.eps is None:
            return torch.finfo(wide_dtype(self.input.dtype)).eps
        return float(self.eps)


def _spatial_mean(tensor: Tensor, dims: int) -> Tensor:
    return tensor.mean(tuple(range(-dims, 0)), keepdim=True) if dims else tensor


def _group_statistic(name: str) -> Argument[Any]:
    """An argument ``[N, C, 1, ...]`` that repeats, for its channels, each group's value saved as ``name``."""

    def read(call: SavedCall) -> Any:
        by_channel = call.tensor(name).detach().repeat_interleave(call.shape[1] // call.setting("group"), 1)
        return by_channel.view(*call.shape[:2], *[1] * (len(call.shape) - 2))

    return Argument(read, None)


@register_by_nodes(nn.GroupNorm)
class GroupNormDerivatives(Normalization):
    """Normalisation by the mean and variance over space and each group of channels."""

    num_groups = Argument[int](lambda call: call.setting("group"))
    mean, inverse_deviation = _group_statistic("result1"), _group_statistic("result2")

    def weight_block(self, mat: Tensor) -> Block:
        if self.mean is None or not has_planes(mat, self.input):
            return super().weight_block(mat)
        return self._channel_sums(mat, self.mean.flatten(1), self.inverse_deviation.flatten(1))

    def _mean(self, tensor: Tensor) -> Tensor:
        dims = self.input.dim() - 2
        groups = torch.unflatten(_spatial_mean(tensor, dims), -dims - 1, (self.num_groups, -1))
        return groups.mean(-dims - 1, keepdim=True).expand_as(groups).flatten(-dims - 2, -dims - 1)


class BatchStatisticsDerivatives(Normalization):
    """Normalisation over all axes but the channels. InstanceNorm runs this, with samples folded into channels."""

    def _mean(self, tensor: Tensor) -> Tensor:
        dims = self.input.dim() - 2
        return _spatial_mean(tensor, dims).mean(-dims - 2, keepdim=True)


class _RunningNormalization(Normalization):
    """A layer that may use stored statistics. It is then an affine map of each channel."""

    running_mean, running_var = saved("running_mean"), saved("running_var")
    _stored = True  # as it is for every node that this class is bound to

    def __init__(self, module: Any, input: Tensor, output: Tensor) -> None:
        super().__init__(module, input, output)
        self._stored = self._uses_stored_statistics()  # the module may change mode before a product

    def jac_mat_prod(self, mat: Tensor) -> Tensor:
        return times(*self._input_factors(mat)) if self._stored else super().jac_mat_prod(mat)

    def jac_t_mat_prod(self, mat: Tensor) -> Tensor:
        return times(*self._input_factors(mat)) if self._stored else super().jac_t_mat_prod(mat)

    def weight_block(self, mat: Tensor) -> Block:
        if not self._stored:
            return super().weight_block(mat)
        if self._batched and has_planes(mat, self.input):
            return self._channel_sums(mat, self.running_mean, (widened(self.running_var) + self._eps).rsqrt_())
        # Centring a few rows at a time, and scaling only the sums, spares two passes over the whole input.
        sums = self._row_sums("weight", mat, self._cached_like(mat, "input", lambda: self.input), self._centered)
        return DenseBlock(sums.values * self._inverse_deviation().flatten())

    def _uses_stored_statistics(self) -> bool:
        return not getattr(self.module, "training", True) and getattr(self.module, "running_mean", None) is not None

    def _inverse_deviation(self) -> Tensor:
        if not self._stored:
            return super()._inverse_deviation()
        return self._cached("stored", lambda: (self._aligned(widened(self.running_var)) + self._eps).rsqrt())

    def _centered(self, tensor: Tensor) -> Tensor:
        return widened(tensor) - self._aligned(self.running_mean) if self._stored else super()._centered(tensor)

    def _input_factors(self, mat: Tensor) -> tuple[Tensor, Tensor]:
        if not self._stored:
            return super()._input_factors(mat)
        return mat, self._cached("scale", lambda: self._weighted(self._inverse_deviation()))


@register_by_nodes(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
class BatchNormDerivatives(_RunningNormalization):
    """BatchNorm with running statistics: J = diag(weight / sqrt(running_var + eps)). Batch statistics are refused."""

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
    """Normalisation by each channel's mean and variance over space, or by running statistics if the layer uses them.

    In a pass, autograd records a BatchNorm with the samples folded into the channels, so the class that is used is
    `BatchStatisticsDerivatives` or, with running statistics, `BatchNormDerivatives`.
    """

    @property
    def _batched(self) -> bool:
        return self.input.dim() == self._dims + 2

    def _uses_stored_statistics(self) -> bool:
        return super()._uses_stored_statistics() and getattr(self.module, "track_running_stats", True)

    def _mean(self, tensor: Tensor) -> Tensor:
        return _spatial_mean(tensor, self._dims)


class LayerNormBackwardDerivatives(BackwardOfNorm, LayerNormDerivatives):
    mean, inverse_deviation = _row_statistic("mean"), _row_statistic("rstd")


class BatchNormBackwardDerivatives(BackwardOfNorm, BatchNormDerivatives):
    def _projected(self, mat: Tensor) -> Tensor:
        return mat * self._inverse_deviation()
