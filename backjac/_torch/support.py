"""The one error for a release of torch whose private interface is not what backjac expects."""

from __future__ import annotations

import contextlib
import operator
import traceback
from collections.abc import Iterator
from typing import Any

import torch

from backjac.errors import UnsupportedError

NEWEST_TESTED = "2.16"


def changed(piece: str) -> UnsupportedError:
    """The error for a ``piece`` that is missing, or behaves in another way."""
    return UnsupportedError(
        f"backjac relies on {piece}, which torch {torch.__version__} lacks or has changed. The newest release that "
        f"it was tested with is {NEWEST_TESTED}. Upgrade backjac, or install 'torch=={NEWEST_TESTED}.*'."
    )


def private(name: str) -> Any:
    """Look up a private ``name``, such as "torch._C._is_alias_of". Its module must have been imported."""
    try:
        return operator.attrgetter(name.removeprefix("torch."))(torch)
    except AttributeError as error:
        raise changed(name) from error


@contextlib.contextmanager
def relying_on(piece: str) -> Iterator[None]:
    """Rewords a failed look-up or call in this package's own lines. An error of code that they run is left as it is."""
    try:
        yield
    except (AttributeError, LookupError, TypeError) as error:
        *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
        is_forwarding = innermost.f_code.co_name.startswith("__")  # a stand-in's method, which the user's code called
        if innermost.f_globals.get("__package__") == __package__ and not is_forwarding:
            raise changed(piece) from error
        raise
