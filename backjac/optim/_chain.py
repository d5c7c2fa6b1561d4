"""The step of `KFAC` and `DiagonalNewton`: measure, average, precondition, bound, apply.

| Part | `KFAC` | `DiagonalNewton` |
|---|---|---|
| Measure, in the user's backward passes | Kronecker factors | The diagonal |
| Average | Those, and the gradient as Nesterov does | That, and the gradient |
| Precondition | By each layer's damped inverse, evened out | By the damped diagonal |
| Bound | Each layer's step, and the whole | Each entry |
| Apply | `apply` | `apply` |

Parts keep what they learn in the optimizer's state, so that it is in every checkpoint. One that cannot go on raises
`Skip`. Under FSDP each layer's vectors and curvature are on one rank, so whatever is summed or decided over all layers
goes through the `StateOwners`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol

from torch import Tensor, nn

from backjac._shards import own_shards
from backjac._torch import foreach, fsdp
from backjac.blocks.kronecker import factor_entries
from backjac.optim._averages import Momentum
from backjac.optim._base import Groups, State, Vectors
from backjac.optim._observing import Measure, Measurement, ObservingOptimizer
from backjac.optim._ranks import StateOwners, outline
from backjac.optim._tensors import cast


class Preconditioner(Measure, Protocol):
    """An approximation C of the curvature."""

    def average(self, measurement: Measurement) -> None:
        """Take in what was measured for this step, which is often nothing."""

    def precondition(self, vectors: Vectors) -> Any:
        """``C⁻¹ vectors`` with damping, in the form that the bound takes."""


Bound = Callable[[Any, Groups, Vectors], tuple[Sequence[Tensor], float]]
"""From the preconditioned vectors, the groups and the gradients to bounded directions, and a factor for all of them."""


class ChainedOptimizer(ObservingOptimizer):
    """Subclasses choose the parts, in `_assemble`."""

    _NESTEROV: ClassVar[bool]
    _curvature: Preconditioner
    _bound: Bound

    def __init__(self, model: nn.Module, *arguments: Any) -> None:
        self._owners = StateOwners(model if isinstance(model, nn.Module) else None)
        super().__init__(model, *arguments)

    def _assemble(self) -> None:
        fsdp.reshard(self._model)
        max_size = self._shared.get("max_factor_size", 0)
        self._owners.add(self._parameters(), lambda p: p.numel() + factor_entries(p.shape, max_size))

    def _whole_state(self, parameter: Tensor) -> State:
        return self._owners.ranks.broadcast(
            super()._whole_state(parameter), self._owners.of(parameter), parameter.device
        )

    def _own_state(self, parameter: Tensor, state: State) -> State:
        return state if self._owners.owns(parameter) else outline(state)

    def _most_momentum(self) -> float:
        return 1.0

    def _descend(self) -> None:
        with self._stepping():
            groups, gradients = self._gradients()
            self._curvature.average(self._measure())
            momentum = Momentum(self.state, groups, gradients, self._NESTEROV, self._most_momentum())
            directions = self._curvature.precondition(momentum.vectors)
            directions, factor = self._bound(directions, groups, gradients)
            directions = self._owners.scattered(groups, directions)
            apply(groups, directions, [-factor * group["lr"] for group in groups.values()])
            momentum.keep()
            self._shared.update(steps=self.steps + 1, accepted=True)


def apply(groups: Groups, directions: Sequence[Tensor], sizes: Sequence[float]) -> None:
    """Decay each parameter, and add its direction times its size."""
    parameters = own_shards([parameter.detach() for parameter in groups])
    kept = [1 - group["lr"] * group["weight_decay"] for group in groups.values()]
    if set(kept) - {1}:
        foreach.mul_(parameters, kept)
    steps = foreach.mul(own_shards(directions), list(sizes))
    foreach.add_(parameters, cast(steps, [parameter.dtype for parameter in parameters]))
