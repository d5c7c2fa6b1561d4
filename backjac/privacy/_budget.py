"""The ε that steps have spent, and the noise that a budget allows. The accountant is that of prv-accountant."""

from __future__ import annotations

import functools
import math
import numbers
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from backjac._optional import require

_FORMAT = 1
_BEYOND_MEANING = 200  #: above this ε, the grid of the exact accountant is too large, and Rényi's bound serves


class Run(NamedTuple):
    """Successive steps with the same settings."""

    rate: float
    noise_multiplier: float
    steps: int


@dataclass(frozen=True)
class Target:
    """What the user asks for: the bound on a sample's gradient, and either an ε or the noise."""

    max_norm: float
    epsilon: float | None
    delta: float | None
    noise_multiplier: float | None

    def __post_init__(self) -> None:
        if (self.epsilon is None) == (self.noise_multiplier is None):
            raise ValueError("Pass either epsilon= with delta=, or noise_multiplier=.")
        if self.epsilon is not None and self.delta is None:
            raise ValueError("epsilon= needs delta=. Take one well below 1 / len(dataset).")
        _require_between("max_norm", self.max_norm, math.inf)
        for name, upper in ("epsilon", math.inf), ("delta", 1), ("noise_multiplier", math.inf):
            if (value := getattr(self, name)) is not None and (name, value) != ("noise_multiplier", 0):
                _require_between(name, value, upper)


class Budget:
    """The privacy budget of ``steps`` steps in all, those of earlier runs included, and how much of it is spent.

    Attributes:
        noise_multiplier: The noise of the steps that are left.
    """

    def __init__(self, target: Target, rate: float, steps: int) -> None:
        self.target, self.rate, self.steps = target, rate, steps
        self._runs: tuple[Run, ...] = ()
        self.noise_multiplier = 0.0  # it stays so if no step is left
        self.noise_multiplier = self._noise_after(())

    @classmethod
    def after(cls, states: Sequence[Mapping[str, Any]], target: Target, rate: float, more_steps: int) -> Budget:
        """A budget that resumes from the furthest of these states, and allows ``more_steps`` further steps."""
        taken = max((_length(_runs_in(state)) for state in states), default=0)
        budget = cls(target, rate, taken + more_steps)
        for state in states:
            budget.load_state_dict(state)
        return budget

    @property
    def taken(self) -> int:
        return _length(self._runs)

    def spend(self) -> None:
        """Count one step."""
        if self.taken >= self.steps:
            raise RuntimeError(
                f"All {self.steps} private steps have been taken, and another would spend more than was planned. Plan "
                "more steps in a new run, and resume it from this one's state."
            )
        self._runs = _extended(self._runs, Run(self.rate, self.noise_multiplier, 1))

    def epsilon(self, delta: float | None = None) -> float:
        """An upper bound on the ε spent so far, for ``delta`` or else the target's δ."""
        delta = self.target.delta if delta is None else delta
        if delta is None:
            if self._runs and all(run.noise_multiplier for run in self._runs):
                raise ValueError("An ε belongs to a δ. Pass delta=, here or with the other settings.")
            return math.inf if self._runs else 0.0
        _require_between("delta", delta, 1)
        # The bound for all steps holds for a part of them too, and may be the smaller by the accountant's slack.
        spent, planned = _epsilon(self._runs, delta), self.target.epsilon
        if planned is not None and delta == self.target.delta and self.taken < self.steps:
            return min(spent, planned)
        return spent

    def state_dict(self) -> dict[str, Any]:
        return {"format": _FORMAT, "runs": [list(run) for run in self._runs]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume after a state's steps. What is spent is never given back, so an older state changes nothing."""
        runs = _runs_in(state)
        if _begins_with(self._runs, runs):
            return
        if not _begins_with(runs, self._runs):
            raise ValueError("This state is of another run, and steps have been taken since. Load it before the first.")
        self.noise_multiplier, self._runs = self._noise_after(runs), runs

    def _noise_after(self, runs: tuple[Run, ...]) -> float:
        epsilon, delta, left = self.target.epsilon, self.target.delta, max(0, self.steps - _length(runs))
        if epsilon is None or delta is None:
            return float(self.target.noise_multiplier or 0)
        if runs and all(run[:2] == (self.rate, self.noise_multiplier) for run in runs) and _length(runs) <= self.steps:
            return self.noise_multiplier
        if (spent := _epsilon(runs, delta)) > epsilon * (0.99 if left else 1):
            raise ValueError(
                f"The earlier steps have spent ε = {spent:.3g}, which leaves nothing of epsilon={epsilon:g} for "
                f"{left} more. Raise epsilon: it counts the steps of all runs, as the number of steps does."
            )
        return _noise_for(runs, self.rate, left, epsilon, delta) if left else self.noise_multiplier


def _runs_in(state: Any) -> tuple[Run, ...]:
    if not isinstance(state, Mapping) or state.get("format") != _FORMAT or "runs" not in state:
        raise ValueError("This is no state of private training. Pass what its state_dict() returned.")
    return tuple(Run(float(rate), float(noise), int(steps)) for rate, noise, steps in state["runs"])


def _length(runs: tuple[Run, ...]) -> int:
    return sum(run.steps for run in runs)


def _extended(runs: tuple[Run, ...], run: Run) -> tuple[Run, ...]:
    if runs and runs[-1][:2] == run[:2]:
        return *runs[:-1], run._replace(steps=runs[-1].steps + run.steps)
    return *runs, run


def _begins_with(runs: tuple[Run, ...], start: tuple[Run, ...]) -> bool:
    if not start or len(start) > len(runs):
        return not start
    last = runs[len(start) - 1]
    return runs[: len(start) - 1] == start[:-1] and last[:2] == start[-1][:2] and last.steps >= start[-1].steps


@functools.lru_cache(256)
def _epsilon(runs: tuple[Run, ...], delta: float) -> float:
    """An upper bound on the ε of these runs, by composing privacy loss random variables (Gopi et al., 2021)."""
    if not runs or not all(run.noise_multiplier for run in runs):
        return math.inf if runs else 0.0
    prv, counts = require("prv_accountant", extra="privacy"), [run.steps for run in runs]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, of logarithms of zero in branches not taken
        for whole_orders in True, False:
            mechanisms = [_mechanism(prv, run, whole_orders) for run in runs]
            if (renyi := float(prv.other_accountants.RDP(mechanisms).compute_epsilon(delta, counts)[2])) < 30:
                break
        if renyi > _BEYOND_MEANING:
            return renyi
        try:
            accountant = prv.PRVAccountant(mechanisms, max(0.01, renyi / 800), delta / 1000, counts)
            return max(0.0, min(renyi, float(accountant.compute_epsilon(delta, counts)[2])))
        except (RuntimeError, ValueError):  # its grid cannot resolve this δ or this noise, and the looser bound holds
            return max(0.0, renyi)


def _mechanism(prv: Any, run: Run, whole_orders: bool) -> Any:
    """The accountant's model of a run. ``whole_orders`` leaves out the fractional orders of Rényi's bound."""
    # That bound sizes the grid. Fractional orders take a hundred times as long, and help only at a large ε.
    mechanism = prv.PoissonSubsampledGaussianMechanism(run.rate, run.noise_multiplier)
    rdp = functools.cache(mechanism.rdp)
    mechanism.rdp = lambda order: math.inf if whole_orders and order % 1 else rdp(order)
    return mechanism


@functools.lru_cache(64)
def _noise_for(runs: tuple[Run, ...], rate: float, steps: int, epsilon: float, delta: float) -> float:
    """A noise multiplier with which these further steps end at most half a percent below ``epsilon``."""

    def excess(noise: float) -> float:
        return math.log(max(1e-9, _epsilon(_extended(runs, Run(rate, noise, steps)), delta)) / (0.9975 * epsilon))

    # The guess is the central limit's. From there the secant method runs on logarithms, inside a bracket.
    spread = math.sqrt(2 * math.log(1 / delta) + 2 * epsilon) - math.sqrt(2 * math.log(1 / delta))
    noise = math.log1p((1.2 * spread / rate) ** 2 / steps) ** -0.5
    low, high, slope, found = 0.0, math.inf, -1.5, excess(noise)
    while abs(found) > 0.0025 and high > 1.001 * low:
        low, high = (noise, high) if found > 0 else (low, noise)
        if low > 1e5:
            raise ValueError(f"No noise keeps {steps} steps within epsilon={epsilon:g}. Raise it, or raise delta.")
        guess = noise * math.exp(max(-1, min(1, -found / slope)))
        guess = guess if low < guess < high else math.sqrt(low * high)
        new = excess(guess)
        noise, found, slope = guess, new, min(-0.01, (new - found) / math.log(guess / noise))
    return noise if found <= 0.0025 else high


def _require_between(name: str, value: Any, upper: float) -> None:
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, but got {value!r}.")
    if not 0 < float(value) < upper:
        allowed = "a finite positive number" if upper == math.inf else f"between 0 and {upper}"
        raise ValueError(f"{name} must be {allowed}, but got {value!r}.")
