"""The arguments that operators and their methods share."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from backjac import extensions
from backjac._messages import shown, warn
from backjac.engine import MANY_PASSES, ExactRoot, Gradient, Likelihood, Objective, SampledRoot, Seed
from backjac.errors import SlowPathWarning
from backjac.extensions.base import Extension

Damping = float | Tensor | Sequence[float | Tensor]


def as_tensor(damping: Damping) -> Tensor:
    """``[K]``, with the autograd history of any tensor in it."""
    if isinstance(damping, tuple | list):
        return torch.cat([as_tensor(each).to("cpu", torch.float64) for each in damping])
    return (damping if isinstance(damping, Tensor) else torch.tensor(damping, dtype=torch.float64)).flatten()


def dampings_of(damping: Damping, count: int) -> list[float]:
    """One number for each of ``count`` parameter tensors."""
    try:
        numbers = [damping] if isinstance(damping, float | int) else as_tensor(damping).tolist()
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"damping must be a number or a tensor, but got {shown(damping)}.") from error
    if len(numbers) not in (1, count):
        raise ValueError(
            f"damping must have one entry, or one for each of the {count} parameter tensors, but has {len(numbers)}."
        )
    if not all(not isinstance(number, complex) and 0 <= number < math.inf for number in numbers):
        raise ValueError(f"damping must be finite and not negative, but got {shown(damping)}.")
    return [float(number) for number in numbers] * (count // len(numbers))


def as_weight(number: float | Tensor) -> float:
    """What an operator is multiplied by."""
    if isinstance(number, Tensor) and number.requires_grad and torch.is_grad_enabled():
        raise TypeError("An operator is a constant, so its weight would get no gradient. Write weight * (op @ v).")
    if not (isinstance(number, Real) or (isinstance(number, Tensor) and number.numel() == 1)):
        raise TypeError(f"An operator is scaled by one number, but got {type(number).__name__}. For products use @.")
    if not math.isfinite(number):
        raise ValueError(f"An operator must be scaled by a finite number, but got {shown(number)}.")
    return float(number)


def check_solver_options(method: str, options: Mapping[str, Any]) -> None:
    if unknown := options.keys() - {"rtol", "max_iter", "preconditioner"}:
        raise TypeError(
            f"{method} got an unexpected keyword argument '{unknown.pop()}'. Use rtol, max_iter or preconditioner."
        )


def check_count(name: str, count: int) -> None:
    if isinstance(count, bool) or not isinstance(count, int) or count < 1:
        raise ValueError(f"{name} must be a positive integer, but got {shown(count)}.")


def check_generator(generator: torch.Generator | None) -> None:
    if not isinstance(generator, torch.Generator | None):
        raise TypeError(f"generator must be a torch.Generator or None, but got {shown(generator)}.")


def warn_of_passes(what: str, passes: int, remedy: str) -> None:
    if passes > MANY_PASSES:
        message = f"{what} takes about {passes:,} backward passes here. That is right but slow; {remedy}."
        warn(message, SlowPathWarning)


class ExactDiagonal(extensions.DiagGGNExact):
    """Its warning names what an operator offers instead."""

    def check(self, objective: Objective, columns: int) -> None:
        remedy = 'Diagonal(kind="sampled") estimates it from one, and trace(samples=) its sum from a few'
        warn_of_passes("The exact diagonal", columns, remedy)


class Draws:
    """The arguments that say what goes backward from the outputs. While it lives, forward passes keep what it needs."""

    def __init__(
        self,
        kind: str,
        kinds: Sequence[str],
        mc_samples: int,
        generator: torch.Generator | None,
        likelihood: Likelihood | None,
    ) -> None:
        if kind not in kinds:
            raise ValueError(f"kind must be one of {tuple(kinds)}, but got {shown(kind)}.")
        self.kind, self.mc_samples, self._root = kind, mc_samples, SampledRoot(mc_samples, generator, likelihood)
        if kind not in ("sampled", "hutchinson") and (mc_samples != 1 or generator is not None):
            raise ValueError(
                f'kind="{kind}" draws nothing, so mc_samples and generator have no effect. Pass kind="sampled".'
            )
        if kind not in ("sampled", "ggn") and likelihood is not None:
            raise ValueError(
                f'kind="{kind}" comes from the loss alone, so likelihood has no effect. Pass kind="sampled".'
            )

    def seed(self, generator: torch.Generator) -> Seed:
        """For one batch."""
        if self.kind == "sampled":
            return SampledRoot(self.mc_samples, generator, self._root.likelihood)
        return Gradient() if self.kind == "empirical" else ExactRoot(self._root.likelihood)

    def seeding(self, extension: Extension) -> Callable[[torch.Generator], Extension]:
        """Gives this extension, with one batch's `seed`."""

        def seeded(generator: torch.Generator) -> Extension:
            extension.seed = self.seed(generator)
            return extension

        return seeded

    def diagonal(self, generator: torch.Generator) -> Extension:
        """One batch's diagonal of this kind."""
        if self.kind == "hessian":
            return extensions.DiagHessian()
        if self.kind == "hutchinson":
            return extensions.DiagHessianMC(self.mc_samples, generator)
        if self.kind == "empirical":
            return extensions.SumGradSquared()
        return self.seeding(extensions.DiagGGNMC() if self.kind == "sampled" else ExactDiagonal())(generator)
