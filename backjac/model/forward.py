"""A recorded forward pass of a model and its loss."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from backjac._torch import edge_of
from backjac._trees import tensors_in
from backjac.engine import Objective, SampleIndex, divisors
from backjac.model.batches import Rows
from backjac.model.calls import Model


class Forward(NamedTuple):
    """One batch's recorded forward pass."""

    x: Any
    y: Any
    output: Any
    loss: Tensor
    objective: Objective

    @property
    def is_empty_mean(self) -> bool:
        """Whether the loss is 0 / 0, as it is if all labels are ignored."""
        return bool(self.loss.isnan()) and any(not divisor.value for divisor in divisors(self.objective))

    @property
    def returned(self) -> dict[Any, Tensor]:
        """The tensors in ``output`` that have a graph, by their place in it."""
        return {edge_of(tensor): tensor for tensor in tensors_in(self.output) if tensor.requires_grad}

    def rows(self, model: Model) -> Rows:
        """Where the first output has its samples. The others and the targets are taken to follow it."""
        owners, stated = self.objective.owners, model.sample_axis
        samples = self.objective.samples if owners else 0
        edge = next((edge for edge in self.returned if edge in owners), None)
        if stated or edge is None:
            return Rows(samples, stated)
        shape = (output := self.returned[edge]).shape
        axes = [axis for axis, size in enumerate(shape) if size == samples]
        if samples > 1:
            axes = [axis for axis in axes if owners[edge].same_as(SampleIndex.along(shape, axis))]
        elif axes and axes[0]:  # One sample does not tell [T, N, C] from [N * T, 1, C], but two do.
            with torch.no_grad():
                wider = tensors_in(model(Rows(1).take(self.x, [0, 0])))
            grown = next(two.shape for one, two in zip(tensors_in(self.output), wider) if one is output)
            axes = [axis for axis in axes if grown[axis : axis + 1] == (2,)]
        return Rows(samples, axes[0] if axes else 0)
