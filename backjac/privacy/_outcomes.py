"""What comes of a pass: a clipped sum, or the reason why its samples cannot be taken together."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class ClippedSum(NamedTuple):
    """Of some samples' clipped gradients. ``norms`` are those before clipping, and 0 where they are not finite."""

    gradients: dict[Tensor, Tensor]
    norms: Tensor
    loss: Tensor

    @classmethod
    def of_nothing(cls) -> ClippedSum:
        return cls({}, torch.zeros(0, dtype=torch.float64), torch.zeros((), dtype=torch.float64))

    def plus(self, other: ClippedSum) -> ClippedSum:
        """It takes over the tensors of both."""
        for parameter, value in other.gradients.items():
            self.gradients[parameter] = self.gradients[parameter].add_(value) if parameter in self.gradients else value
        return ClippedSum(self.gradients, torch.cat([self.norms, other.norms]), self.loss + other.loss)


class NotBatched(RuntimeError):
    """These samples must be taken one at a time."""


class OddSamples(NotBatched):
    """For the sake of some of them, such as one that is not finite. Other batches may run."""


class UnknownFactors(NotBatched):
    """Until more passes on single samples have shown what the loss divides by."""


class Untried(NotBatched):
    """Until a batch of this kind has been compared with its samples. Its argument is the course of the pass:

    the size of the graph, and the whole numbers and truth values that were read from the batch into Python.
    """
