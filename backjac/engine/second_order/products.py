"""Products with one parameter's block of the GGN or the Hessian, after the backward pass."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from backjac._torch import version
from backjac.engine.backward.loss import LossCurvature
from backjac.engine.backward.objective import Objective
from backjac.engine.backward.run import without_autocast
from backjac.engine.graph.linearization import Linearization, as_edges, require_differentiable
from backjac.engine.graph.steps import Graph
from backjac.errors import ModifiedValueError


class BlockProducts:
    """The diagonal blocks of `Curvature`, each by sweeps over only the part of the graph above its parameter.

    It holds the graph, but no module.
    """

    def __init__(self, objective: Objective, parameters: Sequence[Tensor]) -> None:
        Graph(objective.roots, as_edges(parameters)).check_intact()  # refuse now, not at the first product
        self._objective, self._versions = objective.afresh(), {p: version(p) for p in parameters}
        self._last: dict[Tensor, Linearization] = {}  # one only: together they would grow with the depth squared

    @torch.no_grad()
    @without_autocast()
    def multiply(self, parameter: Tensor, stack: Tensor) -> Tensor:
        """``[V, *p.shape] -> [V, *p.shape]``."""
        if version(parameter) != self._versions[parameter]:
            raise ModifiedValueError(
                "The parameter has changed since the backward pass that made this curvature product. Multiply before "
                "the optimizer's step, or run the forward and the backward pass again."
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
    """Jᵀ H J v."""

    @functools.cached_property
    def _loss(self) -> LossCurvature:
        return LossCurvature(self._objective)

    def _linearize(self, parameter: Tensor) -> Linearization:
        return Linearization(self._loss.edges, [parameter], plain=True)

    def _multiply(self, linear: Linearization, stack: Tensor) -> Tensor | None:
        return linear.vjp(self._loss.multiply(linear.jvp([stack])))[0]


class HessianBlocks(BlockProducts):
    """∇²loss v, weight penalties included."""

    @functools.cached_property
    def _gradients(self) -> dict[Tensor, Tensor | None]:
        first = Linearization(self._objective.roots, list(self._versions), plain=True, rules=False)
        require_differentiable(first.graph)
        with torch.enable_grad():
            return dict(zip(self._versions, first.vjp([grad[None] for grad in self._objective.grads])))

    def _linearize(self, parameter: Tensor) -> Linearization:
        return Linearization([self._gradients[parameter]], [parameter])

    def _multiply(self, linear: Linearization, stack: Tensor) -> Tensor | None:
        return linear.vjp([stack[:, None]])[0]
