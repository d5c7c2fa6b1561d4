"""The step of `KFAC` and `DiagonalNewton`: measure, average, precondition, bound, apply.

| Part | `KFAC` | `DiagonalNewton` |
|---|---|---|
| Measure, in the user's backward passes | Kronecker factors | The diagonal |
| Average | The factors, and the gradient with Nesterov momentum | The diagonal, and the gradient |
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
        """Add this step's measurement, which is often empty, to the running average of C."""

    def precondition(self, vectors: Vectors) -> Any:
        """``C⁻¹ vectors`` with damping, in the form that the bound takes."""


Bound = Callable[[Any, Groups, Vectors], tuple[Sequence[Tensor], float]]
"""``bound(preconditioned, groups, gradients)`` returns the bounded directions, and one more factor for all of them."""


class ChainedOptimizer(ObservingOptimizer):
    """An optimizer whose step is that chain. Subclasses choose the preconditioner and the bound in `_assemble`."""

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

    def _max_momentum(self) -> float:
        return 1.0

    def _descend(self) -> None:
        with self._stepping():
            groups, gradients = self._gradients()
            self._curvature.average(self._measure())
            momentum = Momentum(self.state, groups, gradients, self._NESTEROV, self._max_momentum())
            directions = self._curvature.precondition(momentum.vectors)
            directions, factor = self._bound(directions, groups, gradients)
            directions = self._owners.scattered(groups, directions)
            apply(groups, directions, [-factor * group["lr"] for group in groups.values()])
            momentum.keep()
            self._shared.update(steps=self.steps + 1, accepted=True)


def apply(groups: Groups, directions: Sequence[Tensor], sizes: Sequence[float]) -> None:
    """Update each parameter in place: ``p = (1 - lr * weight_decay) * p + size * direction``."""
    parameters = own_shards([parameter.detach() for parameter in groups])
    kept = [1 - group["lr"] * group["weight_decay"] for group in groups.values()]
    if set(kept) - {1}:
        foreach.mul_(parameters, kept)
    steps = foreach.mul(own_shards(directions), list(sizes))
    foreach.add_(parameters, cast(steps, [parameter.dtype for parameter in parameters]))
