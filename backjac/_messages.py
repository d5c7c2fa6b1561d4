"""Parts of errors and warnings."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Mapping, Sequence

from backjac.errors import SlowPathWarning

MANY_PASSES = 10_000
_NOT_THE_USERS = "backjac", "torch", "contextlib", "functools"


def shown(value: object) -> str:
    """A wrong argument. Of a model, a tensor or anything else that would fill the screen, only its type."""
    text = repr(value)
    return text if len(text) <= 80 and "\n" not in text else f"an object of type {type(value).__name__}"


def differing(shapes: Mapping[str, Sequence[int]], others: Sequence[Sequence[int]]) -> str:
    """The first difference between an operator's parameters and some others."""
    if len(shapes) != len(others):
        return f"it has {len(shapes)} tensors, not {len(others)}"
    name, other = next((name, other) for name, other in zip(shapes, others) if list(shapes[name]) != list(other))
    return f"its '{name}' has the shape {list(shapes[name])}, not {list(other)}"


def warn(message: str, category: type[Warning]) -> None:
    """At the user's line that led here."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USERS:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def warn_of_passes(what: str, passes: int, remedy: str) -> None:
    """If they are more than anyone would wait for."""
    if passes > MANY_PASSES:
        warn(f"{what} takes about {passes:,} backward passes here. That is right but slow; {remedy}.", SlowPathWarning)
