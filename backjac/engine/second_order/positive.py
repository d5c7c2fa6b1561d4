"""Products with the positive-curvature Hessian of Chen, Chou and Chang (2018)."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from backjac._torch import Edge
from backjac.engine.backward.loss import LossCurvature
from backjac.engine.backward.objective import Objective
from backjac.engine.backward.roots import loss_roots, owners_at
from backjac.engine.graph.linearization import Linearization, require_differentiable
from backjac.engine.second_order.diagonal import second_derivative
from backjac.engine.second_order.nonlinearities import Nonlinearities
from backjac.engine.second_order.products import GGNBlocks
from backjac.errors import IndefiniteLossError, UnsupportedError


class PositiveBlocks(GGNBlocks):
    """The GGN plus Jᵀ diag(modify(r)) J for each activation, with J the Jacobian of its input.

    r is the activation's second derivative times its output's gradient. Without ``modify`` that is the Hessian.
    """

    def __init__(self, objective: Objective, parameters: Sequence[Tensor], modify: Callable[[Tensor], Tensor]) -> None:
        super().__init__(objective, parameters)
        self._loss = LossCurvature(self._objective, for_ggn=False)  # under a linear loss, the activations are left
        if not self._loss.terms and any(root.sign < 0 for root in loss_roots(objective, False, self._loss)):
            raise IndefiniteLossError("PCHMP needs a loss that is convex in the model's outputs. Use HMP or GGNMP.")
        jacobian = objective.jacobian(False, {edge: owners_at(edge, objective, False) for edge in self._loss.cut})
        require_differentiable(jacobian.graph)
        found = Nonlinearities(jacobian)
        if others := [*found.others, *(name for names in found.by_layer.values() for name in names)]:
            raise UnsupportedError(
                f"PCHMP is defined for linear layers and activations that act entry by entry, but '{others[0]}' lies "
                "under normalisation, attention or gating, or is used twice in a row. Use GGNMP, which is positive too."
            )
        outputs = [(step.node, 0) for step in found.smooth]
        gradients = Linearization(objective.roots, outputs).vjp([grad[None] for grad in objective.grads])
        self._residuals: list[tuple[Edge, Tensor]] = []
        for step, gradient in zip(found.smooth, gradients):
            ((slot, _),) = step.operands
            if gradient is not None and (residual := second_derivative(step, slot, gradient)) is not None:
                self._residuals.append((step.node.next_functions[slot], modify(residual)))

    def _linearize(self, parameter: Tensor) -> Linearization:
        return Linearization([*self._loss.edges, *(edge for edge, _ in self._residuals)], [parameter], plain=True)

    def _multiply(self, linear: Linearization, stack: Tensor) -> Tensor | None:
        stacks, count = linear.jvp([stack]), len(self._loss.edges)
        scaled = [None if each is None else each * r for each, (_, r) in zip(stacks[count:], self._residuals)]
        return linear.vjp([*self._loss.multiply(stacks[:count]), *scaled])[0]
