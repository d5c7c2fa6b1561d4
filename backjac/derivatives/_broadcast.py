"""Parameters that act entry by entry, broadcast against the input: scales, shifts and slopes."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from backjac.blocks import DenseBlock
from backjac.blocks.algebra import accumulator, widened
from backjac.derivatives.base import Derivatives

_CACHE_ENTRIES = 2**18  # a temporary of this size stays in a CPU core's cache


class BroadcastParameters(Derivatives):
    """A layer whose parameters broadcast against its input. By default a parameter has one entry per channel."""

    @property
    def _batched(self) -> bool:
        """Whether axis 0 of the input counts rows. If not, the whole input is one row."""
        return self.input.dim() > 0

    def _aligned_shape(self, entries: int) -> tuple[int, ...]:
        """The shape in which a parameter broadcasts against the input, with as many axes as one row."""
        row_axes = self.input.dim() - self._batched
        return (entries, *[1] * (row_axes - 1)) if row_axes else ()

    def _aligned(self, parameter: Tensor) -> Tensor:
        return parameter.reshape(self._aligned_shape(parameter.numel()))

    def _spread(self, mat: Tensor) -> Tensor:
        """``[V, *p.shape]`` as a view of shape ``[V, *output.shape]``."""
        shape = self._aligned_shape(math.prod(mat.shape[1:]))
        return mat.reshape(len(mat), *[1] * self._batched, *shape).expand(len(mat), *self.output.shape)

    def _row_sums(
        self, name: str, mat: Tensor, factor: Tensor | None = None, through: Callable[[Tensor], Tensor] = widened
    ) -> DenseBlock:
        """``mat * through(factor)``, summed in at least float32 to ``[V, N, *p.shape]``."""
        shape = self.parameter(name).shape
        if not self._batched:
            mat, factor = mat[:, None], None if factor is None else factor[None]
        axes = [axis for axis, size in enumerate(self._aligned_shape(shape.numel()), 2) if size == 1]

        def total(terms: Tensor) -> Tensor:
            return terms.sum(axes, dtype=accumulator(terms).dtype) if axes else terms

        if factor is None:
            sums = total(mat)
        elif axes and mat.is_cpu and mat.numel() > _CACHE_ENTRIES:
            rows = max(1, len(factor) * _CACHE_ENTRIES // mat.numel())
            sums = torch.cat([total(u * through(f)) for u, f in zip(mat.split(rows, 1), factor.split(rows))], 1)
        else:
            sums = total(mat * through(factor))
        return DenseBlock(sums if sums.shape[2:] == shape else sums.reshape(*mat.shape[:2], *shape))
