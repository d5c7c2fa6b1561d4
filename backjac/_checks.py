"""Checks of the arguments that users pass."""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection
from typing import Any

import torch

from backjac._messages import shown


def check_range(name: str, value: Any, low: float = 0.0, high: float = math.inf, *, closed: str = "left") -> None:
    """Require a number in an interval whose ``"left"``, ``"right"``, ``"both"`` or ``"neither"`` ends belong to it."""
    left, right = closed in ("left", "both"), closed in ("right", "both")
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and (low < value < high or (left and value == low) or (right and value == high))):
        interval = f"{'[' if left else '('}{low:g}, {high:g}{']' if right else ')'}"
        raise ValueError(f"{name} must be a number in {interval}, not {shown(value)}.")


def check_count(name: str, value: Any, low: int = 1) -> int:
    """Require an integer of at least ``low``, which may be NumPy's. Returns it as Python's."""
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < low:
        raise ValueError(f"{name} must be an integer of at least {low}, not {shown(value)}.")
    return int(value)


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    """Require one of ``choices``."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {shown(value)}.")


def check_generator(generator: Any) -> None:
    """Require a source of random numbers, or None for the default."""
    if not isinstance(generator, torch.Generator | None):
        raise TypeError(f"generator must be a torch.Generator or None, not {shown(generator)}.")
