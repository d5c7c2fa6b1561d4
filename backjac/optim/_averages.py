"""Running averages of the gradient and of the curvature, and the steps at which curvature is measured."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from backjac._torch import foreach
from backjac.optim._base import Groups, State, Vectors


class Momentum:
    """The next running means of the gradients. No state changes until `keep`, since the step may yet be skipped.

    Attributes:
        vectors: The mean for each parameter. Nesterov's is the one that would follow if the gradient came once more.
    """

    def __init__(
        self, states: Mapping[Tensor, State], groups: Groups, gradients: Vectors, nesterov: bool, max_decay: float
    ) -> None:
        """Average ``gradients`` in. The decay is each group's ``momentum``, but at most ``max_decay``."""
        self._states, values = [states[parameter] for parameter in groups], list(gradients.values())
        decays = [min(group["momentum"], max_decay) for group in groups.values()]

        def updated(means: Any, masses: list[float]) -> tuple[Any, list[float]]:
            masses = [decay * mass + 1 - decay for decay, mass in zip(decays, masses)]  # the total weight of the terms
            return foreach.lerp(means, values, [(1 - d) / mass for d, mass in zip(decays, masses)]), masses

        means = [state.get("mean", value) for state, value in zip(self._states, values)]
        self._means, self._masses = updated(means, [state.get("mass", 0.0) for state in self._states])
        self.vectors = dict(zip(groups, updated(self._means, self._masses)[0] if nesterov else self._means))

    def keep(self) -> None:
        """Store the means."""
        for state, mean, mass in zip(self._states, self._means, self._masses):
            state.update(mean=mean, mass=mass)


def average_in(state: State, name: str, values: list[Tensor], decay: float) -> None:
    """Update the running averages ``state[name]``. The first values are forgotten faster, as they age fastest."""
    count = state[f"{name}_count"] = state.get(f"{name}_count", 0) + 1
    weight = max(1 - decay, 2 / (count + 1))
    state[name] = list(foreach.lerp(state.get(name, values), values, weight))


def is_due(step: int, period: int | None) -> bool:
    """Whether periodic work falls on this step. The period starts at 1, and grows by 1 every 10 steps."""
    period = period or (10 if step < 400 else 20 if step < 1000 else 50)
    return step % min(period, 1 + step // 10) == 0


def is_due_under_bounds(step: int, is_trained: bool) -> bool:
    """Whether `KFAC`'s default schedule falls on this step. It is sparse, since bounds make up for stale factors."""
    longest = 16 if step < 512 else 48
    if is_trained:  # then the factors age more slowly
        return step in (1, 3, 8) or step % max(longest, 20) == 0
    return step % min(longest, 1 << max(step.bit_length() - 2, 0)) == 0  # twice in each doubling of the steps
