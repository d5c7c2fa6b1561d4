"""Checks of the arguments that operators and their methods share."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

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
        raise TypeError(f"damping must be a number or a tensor, but got {damping!r}.") from error
    if len(numbers) not in (1, count):
        raise ValueError(
            f"damping must have one entry, or one for each of the {count} parameter tensors, but has {len(numbers)}."
        )
    if not all(not isinstance(number, complex) and 0 <= number < math.inf for number in numbers):
        raise ValueError(f"damping must be finite and not negative, but got {damping!r}.")
    return [float(number) for number in numbers] * (count // len(numbers))


def check_solver_options(method: str, options: Mapping[str, Any]) -> None:
    if unknown := options.keys() - {"rtol", "max_iter", "preconditioner"}:
        raise TypeError(
            f"{method} got an unexpected keyword argument '{unknown.pop()}'. Use rtol, max_iter or preconditioner."
        )


def check_kind(kind: str, kinds: Sequence[str]) -> None:
    if kind not in kinds:
        raise ValueError(f"kind must be one of {tuple(kinds)}, but got {kind!r}.")


def check_count(name: str, count: int) -> None:
    if isinstance(count, bool) or not isinstance(count, int) or count < 1:
        raise ValueError(f"{name} must be a positive integer, but got {count!r}.")


def check_generator(generator: torch.Generator | None) -> None:
    if not isinstance(generator, torch.Generator | None):
        raise TypeError(f"generator must be a torch.Generator or None, but got {generator!r}.")


def check_draws(draws: bool, mc_samples: int, generator: torch.Generator | None) -> None:
    check_count("mc_samples", mc_samples)
    check_generator(generator)
    if not draws and (mc_samples != 1 or generator is not None):
        raise ValueError('This kind draws nothing, so mc_samples and generator have no effect. Pass kind="sampled".')
