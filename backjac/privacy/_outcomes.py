"""What comes of a pass: a clipped sum, or the reason why its samples cannot be taken together."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class ClippedSum(NamedTuple):
    """The sum of some samples' clipped gradients, their norms before clipping (0 if not finite), and their loss."""

    gradients: dict[Tensor, Tensor]
    norms: Tensor
    loss: Tensor

    @classmethod
    def of_nothing(cls) -> ClippedSum:
        return cls({}, torch.zeros(0, dtype=torch.float64), torch.zeros((), dtype=torch.float64))

    def plus(self, other: ClippedSum) -> ClippedSum:
        """The sum of both. It reuses their tensors, so neither may be used afterwards."""
        for parameter, value in other.gradients.items():
            self.gradients[parameter] = self.gradients[parameter].add_(value) if parameter in self.gradients else value
        return ClippedSum(self.gradients, torch.cat([self.norms, other.norms]), self.loss + other.loss)


class NotBatched(RuntimeError):
    """These samples must be taken one at a time."""


class OddSamples(NotBatched):
    """Some of these samples rule out one pass, as one that is not finite does. Other batches may still take one."""


class UnknownFactors(NotBatched):
    """What the loss divides by is not known yet. More passes on single samples may show it."""


class Untried(NotBatched):
    """No batch of this kind has been compared with its single samples yet. The argument is the pass's *course*.

    That is the size of the graph, and the integers and truth values that were read from the batch into Python.
    """
