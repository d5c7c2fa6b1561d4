"""Stacks seen sample by sample, whatever the layout of their tensors."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from backjac._torch import Edge, Layout, layout_of
from backjac.blocks.algebra import wide_dtype
from backjac.engine.samples.sample_index import SampleIndex


class Coordinates:
    """Gathers the D entries that each sample owns of a tensor as ``[V, N, D]``, with zeros where one has fewer."""

    def __init__(self, layout: Layout, owners: SampleIndex) -> None:
        self.layout, self.samples, count = layout, owners.samples, layout.shape.numel()
        self._inner = owners.inner if owners.samples > 1 else count
        self._table = None if owners.ids is None else owners.table(count, layout.device)
        self.size = count // self.samples if self._table is None else self._table.shape[1]
        self.dtype = wide_dtype(layout.dtype)

    def gather(self, stack: Tensor) -> Tensor:
        """``[V, *shape] -> [V, N, D]``, in at least float32."""
        flat = stack.reshape(len(stack), -1).to(self.dtype)
        if self._table is None:
            return torch.unflatten(flat, 1, (-1, self.samples, self._inner)).transpose(1, 2).flatten(2)
        return torch.nn.functional.pad(flat, (0, 1))[:, self._table]

    def scatter(self, values: Tensor) -> Tensor:
        """``[V, N, D] -> [V, *shape]``. An axis N of length 1 gives every sample the same values."""
        values, shape = values.expand(-1, self.samples, -1), self.layout.shape
        if self._table is None:
            return torch.unflatten(values, 2, (-1, self._inner)).transpose(1, 2).reshape(len(values), *shape)
        flat = values.new_zeros(len(values), shape.numel() + 1)  # the last entry takes the padding
        flat[:, self._table] = values
        return flat[:, :-1].reshape(len(values), *shape)


class JointCoordinates:
    """The `Coordinates` of several tensors, side by side."""

    def __init__(self, owners: dict[Edge, SampleIndex]) -> None:
        self.owners = owners
        self.parts = [Coordinates(layout_of(edge), each) for edge, each in owners.items()]
        self.sizes = [part.size for part in self.parts]

    def gather(self, stacks: Sequence[Tensor | None], columns: int) -> Tensor:
        return torch.cat([x.gather(x.layout.zeros(columns) if s is None else s) for x, s in zip(self.parts, stacks)], 2)

    def scatter(self, values: Tensor) -> dict[Edge, Tensor]:
        parts = torch.split(values, self.sizes, 2)
        return {edge: coordinates.scatter(part) for edge, coordinates, part in zip(self.owners, self.parts, parts)}
