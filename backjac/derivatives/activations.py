"""Activations that act entry by entry. At a kink each takes the slope that autograd takes."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from backjac.blocks import Block, cost
from backjac.blocks.algebra import widened
from backjac.derivatives import _stacks
from backjac.derivatives._broadcast import BroadcastParameters
from backjac.derivatives._stacks import aten, room_for, times
from backjac.derivatives.arguments import Argument, saved, unsaved
from backjac.derivatives.base import Derivatives
from backjac.derivatives.registry import register_by_nodes


class ElementwiseDerivatives(Derivatives):
    """A layer ``y = f(x)``, entry by entry: J = Jᵀ = diag f'(x). A subclass defines `slope`."""

    input = saved("self")

    def slope(self, x: Tensor) -> Tensor:
        """f'(x), entry by entry. It is computed once and serves every stack."""
        raise self._missing("slope")

    def jac_mat_prod(self, mat: Tensor) -> Tensor:
        return self._scaled(mat)

    def jac_t_mat_prod(self, mat: Tensor) -> Tensor:
        return self._scaled(mat)

    def _scaled(self, mat: Tensor) -> Tensor:
        slope = self._cached_like(mat, "slope", lambda: self.slope(widened(self.input)))
        return times(mat, slope)


class _FusedDerivatives(ElementwiseDerivatives):
    """An activation whose slope is so cheap that one fused kernel computes and applies it, with nothing cached."""

    def _kernel(self, mat: Tensor, at: Tensor, **out: Tensor) -> Tensor:
        raise NotImplementedError

    def _scaled(self, mat: Tensor) -> Tensor:
        at = self.input if self.reads_input else self.output
        dtype = torch.promote_types(mat.dtype, at.dtype)
        point = self._cached_like(mat, "point", lambda: at.to(dtype))
        if mat.dtype == dtype and not cost.worth_a_call(mat.numel(), mat.device):
            return self._kernel(mat, point.expand_as(mat))
        wide = mat.to(dtype)
        out = {} if (room := room_for(wide, point)) is None else {"grad_input": room}
        return self._kernel(wide, point.expand_as(mat), **out).to(mat.dtype)


class _FromOutput(_FusedDerivatives):
    """An activation whose slope follows from its output, so that the layer may run in place."""

    reads_input = False
    input, output = unsaved("input"), saved("result")


class _CostlyDerivatives(ElementwiseDerivatives):
    """An activation whose slope is cached on a CPU. An accelerator recomputes it, which is faster than loading it."""

    def _kernel(self, mat: Tensor, x: Tensor) -> Tensor:
        raise NotImplementedError

    def slope(self, x: Tensor) -> Tensor:
        return self._kernel(torch.ones_like(x), x)

    def _scaled(self, mat: Tensor) -> Tensor:
        if _stacks.on_accelerator(mat) and mat.dtype == self.input.dtype and not torch.is_grad_enabled():
            return self._kernel(mat, self.input.expand_as(mat))
        return super()._scaled(mat)


@register_by_nodes(nn.ReLU)
class ReLUDerivatives(_FromOutput):
    """f' = 1 where y > 0, else 0."""

    def _kernel(self, mat: Tensor, at: Tensor, **out: Tensor) -> Tensor:
        return aten.threshold_backward(mat, at, 0, **out)


@register_by_nodes(nn.Sigmoid)
class SigmoidDerivatives(_FromOutput):
    """f' = y (1 - y)."""

    def _kernel(self, mat: Tensor, at: Tensor, **out: Tensor) -> Tensor:
        return aten.sigmoid_backward(mat, at, **out)


@register_by_nodes(nn.Tanh)
class TanhDerivatives(_FromOutput):
    """f' = 1 - y²."""

    def _kernel(self, mat: Tensor, at: Tensor, **out: Tensor) -> Tensor:
        return aten.tanh_backward(mat, at, **out)


@register_by_nodes(nn.LeakyReLU)
class LeakyReLUDerivatives(_FusedDerivatives):
    """f' = 1 where x > 0, else ``negative_slope``."""

    negative_slope = Argument[float]()

    def _kernel(self, mat: Tensor, at: Tensor, **out: Tensor) -> Tensor:
        return aten.leaky_relu_backward(mat, at, self.negative_slope, False, **out)


@register_by_nodes(nn.Hardtanh, nn.ReLU6)
class HardtanhDerivatives(_FusedDerivatives):
    """f' = 1 strictly between ``min_val`` and ``max_val``, else 0."""

    min_val, max_val = Argument[float](), Argument[float]()

    def _kernel(self, mat: Tensor, at: Tensor, **out: Tensor) -> Tensor:
        return aten.hardtanh_backward(mat, at, self.min_val, self.max_val, **out)


@register_by_nodes(nn.Hardswish)
class HardswishDerivatives(_FusedDerivatives):
    """f' = x / 3 + 1 / 2 between -3 and 3; 0 below and 1 above."""

    def _kernel(self, mat: Tensor, at: Tensor, **out: Tensor) -> Tensor:
        return aten.hardswish_backward(mat, at)  # it has no form that writes in place


@register_by_nodes(nn.ELU)
class ELUDerivatives(_CostlyDerivatives):
    """f' = 1 where x > 0, else ``alpha`` exp(x)."""

    alpha, scale, input_scale = Argument[float](), Argument[float](default=1), Argument[float](default=1)

    def _kernel(self, mat: Tensor, x: Tensor) -> Tensor:
        return aten.elu_backward(mat, self.alpha, self.scale, self.input_scale, False, x)


@register_by_nodes(nn.SELU)
class SELUDerivatives(ELUDerivatives):
    """ELU's slope, with the self-normalising ``alpha`` and scale of Klambauer et al. (2017).

    In a pass, autograd records an ELU with these constants, so `ELUDerivatives` is used in place of this class.
    """

    alpha, scale = Argument[float](default=1.6732632423543772), Argument[float](default=1.0507009873554805)


@register_by_nodes(nn.GELU)
class GELUDerivatives(_CostlyDerivatives):
    """f' = Φ(x) + x φ(x), or the slope of the tanh approximation."""

    approximate = Argument[str]()

    def _kernel(self, mat: Tensor, x: Tensor) -> Tensor:
        return aten.gelu_backward(mat, x, approximate=self.approximate)


@register_by_nodes(nn.Softplus)
class SoftplusDerivatives(_CostlyDerivatives):
    """f' = σ(``beta`` x), and 1 past ``threshold``."""

    beta, threshold = Argument[float](), Argument[float]()

    def _kernel(self, mat: Tensor, x: Tensor) -> Tensor:
        return aten.softplus_backward(mat, x, self.beta, self.threshold)

    def slope(self, x: Tensor) -> Tensor:
        scaled = self.beta * x
        return torch.where(scaled > self.threshold, 1.0, scaled.sigmoid())


@register_by_nodes(nn.SiLU)
class SiLUDerivatives(_CostlyDerivatives):
    """f' = σ(x) (1 + x (1 - σ(x)))."""

    def _kernel(self, mat: Tensor, x: Tensor) -> Tensor:
        return aten.silu_backward(mat, x)

    def slope(self, x: Tensor) -> Tensor:
        gate = x.sigmoid()
        return gate + aten.sigmoid_backward(x, gate)


@register_by_nodes(nn.Mish)
class MishDerivatives(_CostlyDerivatives):
    """f' = t + x σ(x) (1 - t²), with t = tanh(softplus(x))."""

    def _kernel(self, mat: Tensor, x: Tensor) -> Tensor:
        return aten.mish_backward(mat, x)

    def slope(self, x: Tensor) -> Tensor:
        gate = F.softplus(x).tanh()
        return gate + aten.tanh_backward(x * x.sigmoid(), gate)


@register_by_nodes(nn.LogSigmoid)
class LogSigmoidDerivatives(ElementwiseDerivatives):
    """f' = σ(-x)."""

    def slope(self, x: Tensor) -> Tensor:
        return (-x).sigmoid()


@register_by_nodes(nn.PReLU)
class PReLUDerivatives(ElementwiseDerivatives, BroadcastParameters):
    """f' = 1 where x > 0, else the channel's ``weight``; dy / d weight = min(x, 0)."""

    weight = saved("weight")

    def slope(self, x: Tensor) -> Tensor:
        return torch.where(x > 0, 1.0, self._aligned(self.weight).to(x.dtype))

    def weight_jac_mat_prod(self, mat: Tensor) -> Tensor:
        return (self._spread(mat) * _negative_part(self.input)).to(mat.dtype)

    def weight_block(self, mat: Tensor) -> Block:
        return self._row_sums("weight", mat, self._cached_like(mat, "input", lambda: self.input), _negative_part)


def _negative_part(x: Tensor) -> Tensor:
    return widened(x).clamp(max=0)
