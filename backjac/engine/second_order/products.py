"""Products with one parameter's block of the GGN or the Hessian, after the backward pass."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from backjac._fingerprint import Fingerprint
from backjac.engine.backward.guards import without_autocast
from backjac.engine.backward.loss import LossCurvature
from backjac.engine.backward.objective import Objective
from backjac.engine.graph.linearization import Linearization, as_edges
from backjac.engine.graph.second_derivative import SecondDerivative
from backjac.engine.graph.steps import Graph
from backjac.errors import ModifiedValueError


class BlockProducts:
    """Multiplies by one parameter's diagonal block of a curvature matrix, sweeping only the graph above it.

    It holds the graph, but no module.
    """

    def __init__(self, objective: Objective, parameters: Sequence[Tensor]) -> None:
        Graph(objective.roots, as_edges(parameters)).check_intact()  # refuse now, not at the first product
        self._objective = objective.afresh()
        self._positions = {p: index for index, p in enumerate(parameters)}
        self._fingerprint = Fingerprint(p for model in objective.models for p in model.parameters())
        self._last: dict[Tensor, Linearization] = {}  # one only: together they would grow with the depth squared

    @torch.no_grad()
    @without_autocast()
    def multiply(self, parameter: Tensor, stack: Tensor) -> Tensor:
        """Multiply a stack by the parameter's block: ``[V, *p.shape] -> [V, *p.shape]``."""
        if not self._fingerprint.holds():
            raise ModifiedValueError(
                "A parameter of the model was changed in place after the backward pass that made this product. Take "
                "all products before the optimizer's step, or run the forward and the backward pass again."
            )
        if (linear := self._last.get(parameter)) is None:
            linear = self._linearize(parameter)
            self._last = {parameter: linear}
        linear.graph.check_intact()
        result = self._multiply(linear, stack) if len(stack) else None
        return parameter.new_zeros(stack.shape) if result is None else result

    def _linearize(self, parameter: Tensor) -> Linearization:
        raise NotImplementedError

    def _multiply(self, linear: Linearization, stack: Tensor) -> Tensor | None:
        raise NotImplementedError


class GGNBlocks(BlockProducts):
    """Products with the diagonal blocks of the GGN, Jᵀ H J."""

    @functools.cached_property
    def _loss(self) -> LossCurvature:
        return LossCurvature(self._objective)

    def _linearize(self, parameter: Tensor) -> Linearization:
        return Linearization(self._loss.edges, [parameter], plain=True)

    def _multiply(self, linear: Linearization, stack: Tensor) -> Tensor | None:
        return linear.vjp(self._loss.multiply(linear.jvp([stack])))[0]


class HessianBlocks(BlockProducts):
    """Products with the diagonal blocks of the Hessian of the loss, weight penalties included."""

    @functools.cached_property
    def _hessian(self) -> SecondDerivative:
        return SecondDerivative(self._objective.roots, self._objective.grads, list(self._positions))

    def _linearize(self, parameter: Tensor) -> Linearization:
        return self._hessian.block(self._positions[parameter])

    def _multiply(self, linear: Linearization, stack: Tensor) -> Tensor | None:
        return linear.vjp([stack])[0]
