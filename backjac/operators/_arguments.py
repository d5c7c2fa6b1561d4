"""The arguments that operators and their methods share."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from backjac._messages import shown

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
