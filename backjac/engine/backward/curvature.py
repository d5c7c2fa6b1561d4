"""Products with the curvature of a scalar, by sweeps over its graph and with no new forward pass."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from backjac.engine.backward.guards import without_autocast
from backjac.engine.backward.loss import LossCurvature
from backjac.engine.backward.objective import Objective
from backjac.engine.graph.linearization import Linearization, columns_per_chunk
from backjac.engine.graph.second_derivative import SecondDerivative
from backjac.errors import NotExtendedError


class Curvature:
    """The GGN and the Hessian of ``loss`` by ``parameters``. Samples may be coupled.

    Each product takes one stack ``[V, *p.shape]`` per parameter, or None for zeros, and returns one stack each.

    Args:
        loss: A scalar, or the objective of a backward pass.
        parameters: Leaves of its graph.
    """

    def __init__(self, loss: Tensor | Objective, parameters: Sequence[Tensor]) -> None:
        self.objective = loss if isinstance(loss, Objective) else Objective.of(loss)
        self.parameters = list(parameters)

    @torch.no_grad()
    @without_autocast()
    def ggn(self, stacks: Sequence[Tensor | None]) -> list[Tensor]:
        """The product with the GGN, Jᵀ H J v."""
        loss, model = self._ggn_factors
        model.graph.check_intact()
        return self._filled(model.vjp(loss.multiply(model.jvp(stacks))), stacks)

    @torch.no_grad()
    @without_autocast()
    def hessian(self, stacks: Sequence[Tensor | None]) -> list[Tensor]:
        """The product with the Hessian, ∇²loss v, weight penalties included."""
        self._hessian.graph.check_intact()
        return self._filled(self._hessian.vjp(stacks), stacks)

    @property
    def chunk_size(self) -> int:
        """A good number of columns for one product with the Hessian."""
        return columns_per_chunk(self._hessian.graph)

    @functools.cached_property
    def _ggn_factors(self) -> tuple[LossCurvature, Linearization]:
        if not self.objective.outputs:
            raise NotExtendedError(
                "The loss was not computed from the model's outputs, and the GGN is taken through those. Let lossfunc "
                "read its first argument, or ask for the Hessian."
            )
        loss = LossCurvature(self.objective)
        return loss, Linearization(loss.edges, self.parameters, plain=True)

    @functools.cached_property
    def _hessian(self) -> Linearization:
        return SecondDerivative(self.objective.roots, self.objective.grads, self.parameters).whole

    def _filled(self, results: Sequence[Tensor | None], stacks: Sequence[Tensor | None]) -> list[Tensor]:
        columns = next(len(stack) for stack in stacks if stack is not None)
        return [
            p.new_zeros(columns, *p.shape) if found is None else found for p, found in zip(self.parameters, results)
        ]
