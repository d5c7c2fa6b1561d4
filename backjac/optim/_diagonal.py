"""The diagonal that `DiagonalNewton` divides by, and `HessianFree` preconditions with."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from backjac.blocks import Block
from backjac.engine import Quantity, Results, SampledRoot
from backjac.extensions.base import plus
from backjac.optim._ranks import Sums


class SampledDiagonal(Quantity):
    """The sampled GGN diagonal. Unlike the extension, it lets BatchNorm's rows pass as independent."""

    independent = False

    def __init__(self, seed: SampledRoot) -> None:
        self.seed = seed

    def reduce(self, parameter: Tensor, block: Block, previous: Tensor | None) -> Tensor:
        return plus(previous, block.squares())


class SignedDiagonal(SampledDiagonal):
    """The same, for a loss that need not be convex in the model's outputs."""

    signed = True


def diagonal_sums(diagonals: Results, parameters: Sequence[Tensor]) -> Sums:
    """The diagonals as vectors, by the index of their parameter."""
    return {i: [diagonals[p].flatten()] for i, p in enumerate(parameters) if p in diagonals and p.numel()}
