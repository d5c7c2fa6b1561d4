"""Layers that come in one, two and three dimensions."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar, TypeVar

from torch import nn

from backjac.derivatives.base import Derivatives
from backjac.derivatives.registry import register_by_nodes


class SpatialDerivatives(Derivatives):
    """A derivative class for inputs ``[N, C, *space]``, and also for ``[C, *space]`` if `spatial_dims` is set."""

    spatial_dims: ClassVar[int | None] = None

    @property
    def _dims(self) -> int:
        return self.spatial_dims or self.input.dim() - 2


Class = TypeVar("Class", bound=type[SpatialDerivatives])


def in_dims(rule: type[SpatialDerivatives], dims: int) -> type[SpatialDerivatives]:
    """A subclass of ``rule`` for ``dims`` spatial dimensions."""
    return type(rule.__name__, (rule,), {"spatial_dims": dims, "__module__": rule.__module__, "__doc__": rule.__doc__})


def register_1d_2d_3d(*layers: type[nn.Module]) -> Callable[[Class], Class]:
    """Register one rule for three layers. Shapes cannot tell ``[N, C, L]`` from ``[C, H, W]``, so each gets a tag."""

    def decorate(rule: Class) -> Class:
        for dims, layer in enumerate(layers, 1):
            register_by_nodes(layer)(in_dims(rule, dims))
        return rule

    return decorate
