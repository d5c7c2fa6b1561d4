"""The diagonal that `DiagonalNewton` divides by, and `HessianFree` preconditions with."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from backjac._owners import Owners
from backjac._torch import foreach
from backjac.blocks import Block
from backjac.engine import Likelihood, PreconditioningRoot, Quantity, Results, SampledRoot, pure
from backjac.extensions import DiagHessianMC
from backjac.extensions.base import plus
from backjac.optim._averages import average_in, is_due
from backjac.optim._base import Skip, State, Vectors
from backjac.optim._observing import Measurement
from backjac.optim._ranks import Sums
from backjac.optim._tensors import joined


class SampledDiagonal(Quantity):
    """The sampled GGN diagonal. Unlike the extension, it lets BatchNorm's rows pass as independent.

    If it is ``signed``, the loss need not be convex in the model's outputs.
    """

    independent = False

    def __init__(self, seed: SampledRoot, signed: bool = False) -> None:
        self.seed, self.signed = seed, signed

    @pure
    def reduce(self, parameter: Tensor, block: Block, previous: Tensor | None) -> Tensor:
        return plus(previous, block.squares())


@dataclass
class FreshDiagonal:
    """The `Measure` of `HessianFree`, which keeps no diagonal from one step to the next."""

    shared: State

    def is_due(self) -> bool:
        return bool(self.shared["precondition"])

    def quantity(self, generator: torch.Generator, likelihood: Likelihood | None) -> Quantity:
        return SampledDiagonal(PreconditioningRoot(1, generator), signed=True)

    def summands(self, quantity: Quantity, results: Results) -> Sums:
        return {parameter: [diagonal.flatten()] for parameter, diagonal in results.items() if parameter.numel()}


@dataclass
class Diagonal(FreshDiagonal):
    """The `Preconditioner` of `DiagonalNewton`: a running average h, whose negative entries count as 0."""

    states: Mapping[Tensor, State]
    owners: Owners

    def is_due(self) -> bool:
        return not self.shared["measured"] or is_due(self.shared["steps"], self.shared["period"])

    def quantity(self, generator: torch.Generator, likelihood: Likelihood | None) -> Quantity:
        if self.shared["curvature"] == "hessian":
            return DiagHessianMC(self.shared["mc_samples"], generator=generator)
        return SampledDiagonal(SampledRoot(self.shared["mc_samples"], generator, likelihood))

    def average(self, measurement: Measurement) -> None:
        for parameter, (total,) in measurement.sums.items():
            diagonal = total.view(parameter.shape) / measurement.excess
            average_in(self.states[parameter], "diagonal", [diagonal], self.shared["curvature_decay"])
        if not measurement.is_empty:
            diagonals = [known[0] for known in map(self._known, self.states) if known]
            magnitude = float(joined([diagonal.abs().sum() for diagonal in diagonals]).sum()) if diagonals else 0.0
            mean = self.owners.total(magnitude) / self.owners.total(sum(map(Tensor.numel, diagonals)))
            self.shared.update(mean_curvature=mean, measured=True)
        if not self.shared["measured"]:
            raise Skip

    def precondition(self, vectors: Vectors) -> list[Tensor]:
        """``vectors / (h + damping)``. Until a parameter has been measured, the model's mean curvature stands in."""
        mean, values = self.shared["mean_curvature"], list(vectors.values())
        known = map(self._known, vectors)
        diagonals = [own[0] if own else torch.full_like(value, mean) for own, value in zip(known, values)]
        damped, damping = foreach.clamp_min(diagonals, 0.0), self.shared["damping"] * mean
        foreach.add_(damped, [max(damping, torch.finfo(value.dtype).tiny) for value in values])  # never 0 / 0
        return list(foreach.div(values, damped))

    def _known(self, parameter: Tensor) -> list[Tensor] | None:
        return self.states[parameter].get("diagonal") if self.owners.owns(parameter) else None
