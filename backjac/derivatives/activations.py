"""Activations that act entry by entry. At a kink each takes the slope that autograd takes."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from backjac.blocks import Block
from backjac.derivatives._broadcast import BroadcastParameters
from backjac.derivatives._stacks import aten, room_for, times, widened
from backjac.derivatives.base import Derivatives
from backjac.derivatives.registry import register


class ElementwiseDerivatives(Derivatives):
    """A layer ``y = f(x)``, entry by entry: J = Jᵀ = diag f'(x). A subclass defines `slope`."""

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
    """A slope so cheap that one fused kernel finds it and multiplies by it, with nothing to store."""

    def _kernel(self, mat: Tensor, saved: Tensor, **out: Tensor) -> Tensor:
        raise NotImplementedError

    def _scaled(self, mat: Tensor) -> Tensor:
        saved = self.input if self.reads_input else self.output
        dtype = torch.promote_types(mat.dtype, saved.dtype)
        point = self._cached_like(mat, "point", lambda: saved.to(dtype))
        wide = mat.to(dtype)
        out = {} if (room := room_for(wide, point)) is None else {"grad_input": room}
        return self._kernel(wide, point.expand_as(mat), **out).to(mat.dtype)


@register(nn.ReLU)
class ReLUDerivatives(_FusedDerivatives):
    """f' = 1 where y > 0, else 0."""

    reads_input = False

    def _kernel(self, mat: Tensor, saved: Tensor, **out: Tensor) -> Tensor:
        return aten.threshold_backward(mat, saved, 0, **out)


@register(nn.Sigmoid)
class SigmoidDerivatives(_FusedDerivatives):
    """f' = y (1 - y)."""

    reads_input = False

    def _kernel(self, mat: Tensor, saved: Tensor, **out: Tensor) -> Tensor:
        return aten.sigmoid_backward(mat, saved, **out)


@register(nn.Tanh)
class TanhDerivatives(_FusedDerivatives):
    """f' = 1 - y²."""

    reads_input = False

    def _kernel(self, mat: Tensor, saved: Tensor, **out: Tensor) -> Tensor:
        return aten.tanh_backward(mat, saved, **out)


@register(nn.LeakyReLU)
class LeakyReLUDerivatives(_FusedDerivatives):
    """f' = 1 where x > 0, else ``negative_slope``."""

    def _kernel(self, mat: Tensor, saved: Tensor, **out: Tensor) -> Tensor:
        return aten.leaky_relu_backward(mat, saved, self.module.negative_slope, False, **out)


@register(nn.Hardtanh, nn.ReLU6)
class HardtanhDerivatives(_FusedDerivatives):
    """f' = 1 strictly between ``min_val`` and ``max_val``, else 0."""

    def _kernel(self, mat: Tensor, saved: Tensor, **out: Tensor) -> Tensor:
        low, high = self.module.min_val, self.module.max_val
        return aten.hardtanh_backward(mat, saved, low, high, **out)


@register(nn.Hardswish)
class HardswishDerivatives(_FusedDerivatives):
    """f' = x / 3 + 1 / 2 between -3 and 3; 0 below and 1 above."""

    def _kernel(self, mat: Tensor, saved: Tensor, **out: Tensor) -> Tensor:
        return aten.hardswish_backward(mat, saved)  # it has no form that writes in place


@register(nn.ELU)
class ELUDerivatives(ElementwiseDerivatives):
    """f' = 1 where x > 0, else ``alpha`` exp(x)."""

    def slope(self, x: Tensor) -> Tensor:
        return aten.elu_backward(torch.ones_like(x), self.module.alpha, 1, 1, False, x)


@register(nn.SELU)
class SELUDerivatives(ElementwiseDerivatives):
    """ELU's slope, with the self-normalising ``alpha`` and scale of Klambauer et al. (2017)."""

    def slope(self, x: Tensor) -> Tensor:
        alpha, scale = 1.6732632423543772, 1.0507009873554805
        return aten.elu_backward(torch.ones_like(x), alpha, scale, 1, False, x)


@register(nn.GELU)
class GELUDerivatives(ElementwiseDerivatives):
    """f' = Φ(x) + x φ(x), or the slope of the tanh approximation."""

    def slope(self, x: Tensor) -> Tensor:
        return aten.gelu_backward(torch.ones_like(x), x, approximate=self.module.approximate)


@register(nn.Softplus)
class SoftplusDerivatives(ElementwiseDerivatives):
    """f' = σ(``beta`` x), and 1 past ``threshold``."""

    def slope(self, x: Tensor) -> Tensor:
        scaled = self.module.beta * x
        return torch.where(scaled > self.module.threshold, 1.0, scaled.sigmoid())


@register(nn.SiLU)
class SiLUDerivatives(ElementwiseDerivatives):
    """f' = σ(x) (1 + x (1 - σ(x)))."""

    def slope(self, x: Tensor) -> Tensor:
        gate = x.sigmoid()
        return gate + aten.sigmoid_backward(x, gate)


@register(nn.Mish)
class MishDerivatives(ElementwiseDerivatives):
    """f' = t + x σ(x) (1 - t²), with t = tanh(softplus(x))."""

    def slope(self, x: Tensor) -> Tensor:
        gate = F.softplus(x).tanh()
        return gate + aten.tanh_backward(x * x.sigmoid(), gate)


@register(nn.LogSigmoid)
class LogSigmoidDerivatives(ElementwiseDerivatives):
    """f' = σ(-x)."""

    def slope(self, x: Tensor) -> Tensor:
        return (-x).sigmoid()


@register(nn.PReLU)
class PReLUDerivatives(ElementwiseDerivatives, BroadcastParameters):
    """f' = 1 where x > 0, else the channel's ``weight``; dy / d weight = min(x, 0)."""

    def slope(self, x: Tensor) -> Tensor:
        return torch.where(x > 0, 1.0, self._aligned(self.module.weight).to(x.dtype))

    def weight_jac_mat_prod(self, mat: Tensor) -> Tensor:
        return (self._spread(mat) * _negative_part(self.input)).to(mat.dtype)

    def weight_block(self, mat: Tensor) -> Block:
        return self._row_sums("weight", mat, self._cached_like(mat, "input", lambda: self.input), _negative_part)


def _negative_part(x: Tensor) -> Tensor:
    return widened(x).clamp(max=0)
