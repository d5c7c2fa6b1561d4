"""Parts of errors and warnings."""

from __future__ import annotations

import inspect
import textwrap
import warnings
from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from backjac.errors import SlowPathWarning

MANY_PASSES = 10_000
_NOT_THE_USERS = "backjac", "torch", "contextlib", "functools"


def shown(value: object) -> str:
    """An argument's ``repr`` for an error, or only its type if that would fill the screen, as a model's would."""
    text = repr(value)
    return text if len(text) <= 80 and "\n" not in text else f"an object of type {type(value).__name__}"


def quoted(error: Exception) -> str:
    """The first sentence of another library's error, cut to a length that fits into one of ours."""
    return textwrap.shorten(str(error).strip().partition("\n")[0].partition(". ")[0].rstrip("."), 120, placeholder=" …")


def parameter_in(model: nn.Module, parameter: Tensor) -> str:
    """How an error refers to a parameter: by its name, if the model has it."""
    names = (f"the parameter '{name}'" for name, each in model.named_parameters() if each is parameter)
    return next(names, "a parameter outside the model")


def differing(shapes: Mapping[str, Sequence[int]], others: Sequence[Sequence[int]]) -> str:
    """The first difference between an operator's parameters and some others."""
    if len(shapes) != len(others):
        return f"it has {len(shapes)} tensors, not {len(others)}"
    name, other = next((name, other) for name, other in zip(shapes, others) if list(shapes[name]) != list(other))
    return f"its '{name}' has the shape {list(shapes[name])}, not {list(other)}"


def warn(message: str, category: type[Warning]) -> None:
    """Issue a warning that points to the user's line, the first one outside backjac and PyTorch."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USERS:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def warn_of_passes(what: str, passes: int, remedy: str) -> None:
    """Give a `SlowPathWarning` if ``what`` takes more than `MANY_PASSES` backward passes."""
    if passes > MANY_PASSES:
        warn(f"{what} takes about {passes:,} backward passes here. That is right but slow; {remedy}.", SlowPathWarning)
