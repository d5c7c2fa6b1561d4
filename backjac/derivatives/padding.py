"""Padding in any number of dimensions. Negative widths crop."""

from __future__ import annotations

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from backjac.derivatives._stacks import from_memory_order, in_memory_order
from backjac.derivatives.arguments import Argument
from backjac.derivatives.base import Derivatives
from backjac.derivatives.registry import register_by_nodes


class _Padding(Derivatives):
    reads_input = False
    padding = Argument[tuple[int, ...]]()

    @property
    def _widths(self) -> dict[int, tuple[int, int]]:
        """The widths before and after, by axis of a stack."""
        padding = self.padding
        return {self.input.dim() - i: pair for i, pair in enumerate(zip(padding[::2], padding[1::2]))}


@register_by_nodes(nn.ConstantPad1d, nn.ConstantPad2d, nn.ConstantPad3d, nn.ZeroPad1d, nn.ZeroPad2d, nn.ZeroPad3d)
class ConstantPadDerivatives(_Padding):
    """J pads with zeros, whatever the constant, and Jᵀ crops."""

    padding = Argument(lambda call: call.setting("pad"))

    def jac_mat_prod(self, mat: Tensor) -> Tensor:
        return self._padded(mat, 1)

    def jac_t_mat_prod(self, mat: Tensor) -> Tensor:
        return self._padded(mat, -1)

    def _padded(self, mat: Tensor, sign: int) -> Tensor:
        mat, order = in_memory_order(mat)
        widths = self._widths
        padding = [sign * width for axis in reversed(order) for width in widths.get(axis, (0, 0))]
        return from_memory_order(F.pad(mat, padding), order)


class _CopyingPad(_Padding):
    """Each output entry copies one input entry: J gathers, axis by axis, and Jᵀ adds the copies up."""

    mode: ClassVar[str]

    def jac_mat_prod(self, mat: Tensor) -> Tensor:
        mat, order = in_memory_order(mat)
        for axis in self._widths:
            mat = mat.index_select(order.index(axis), self._sources(axis))
        return from_memory_order(mat, order)

    def jac_t_mat_prod(self, mat: Tensor) -> Tensor:
        mat, order = in_memory_order(mat)
        for axis in self._widths:
            position, shape = order.index(axis), list(mat.shape)
            shape[position] = self.input.shape[axis - 1]
            mat = mat.new_zeros(shape).index_add_(position, self._sources(axis), mat)
        return from_memory_order(mat, order)

    def _sources(self, axis: int) -> Tensor:
        def padded_positions() -> Tensor:
            positions = torch.arange(self.input.shape[axis - 1], device=self.input.device)
            return F.pad(positions[None], self._widths[axis], self.mode)[0]

        return self._cached(axis, padded_positions)


@register_by_nodes(nn.ReflectionPad1d, nn.ReflectionPad2d, nn.ReflectionPad3d)
class ReflectionPadDerivatives(_CopyingPad):
    """J mirrors at the borders, and Jᵀ folds the margins back in."""

    mode = "reflect"


@register_by_nodes(nn.ReplicationPad1d, nn.ReplicationPad2d, nn.ReplicationPad3d)
class ReplicationPadDerivatives(_CopyingPad):
    """J repeats the borders, and Jᵀ adds the margins to them."""

    mode = "replicate"


@register_by_nodes(nn.CircularPad1d, nn.CircularPad2d, nn.CircularPad3d)
class CircularPadDerivatives(_CopyingPad):
    """J wraps around, and Jᵀ adds each margin to the opposite side.

    In a pass, this class is not used: the layer is a series of copies into slices, which autograd differentiates.
    """

    mode = "circular"
