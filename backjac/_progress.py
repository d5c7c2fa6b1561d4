"""One line on standard error that says how far long work has come."""

from __future__ import annotations

import operator
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

PATIENCE = 2.0  #: seconds that work may take before it is shown without being asked
_REDRAW = 0.2  #: seconds between two updates


def progress(items: Iterable[T], enabled: bool | None, description: str | Callable[[], str]) -> Iterable[T]:
    """``items``, with their count and the time on one line, which is erased at the end.

    Args:
        items: The pieces of work. Each is done when the next one is asked for.
        enabled: The user's ``progress=``. None shows the line on a terminal, once the work has taken two seconds.
        description: What is being done, or a function that says so each time the line is drawn.
    """
    if not (enabled or (enabled is None and _is_terminal())):
        return items
    return _counted(items, description, operator.length_hint(items), 0.0 if enabled else PATIENCE)


def _is_terminal() -> bool:
    """Whether standard error is a terminal, or a notebook, which redraws a line in the same way."""
    is_notebook = type(sys.stderr).__module__.startswith("ipykernel.")
    return is_notebook or (hasattr(sys.stderr, "isatty") and sys.stderr.isatty())  # without a console it is None


def _counted(items: Iterable[T], description: str | Callable[[], str], total: int, delay: float) -> Iterator[T]:
    start, due, shown = time.monotonic(), delay, ""
    try:
        for done, item in enumerate(items):
            if (elapsed := time.monotonic() - start) >= due:
                count = f"{done:,} of {total:,}" if done < total else f"{done:,}"
                left = f", about {elapsed * (total - done) / done:.0f} s left" if 0 < done < total else ""
                what = description if isinstance(description, str) else description()
                shown, due = f"{what}: {count} in {elapsed:.0f} s{left}", elapsed + _REDRAW
                _draw(shown)
            yield item
    finally:
        if shown:
            _draw("")


def _draw(text: str) -> None:
    """Overwrite the whole line with ``text``, so that nested work can share the line."""
    width = min(shutil.get_terminal_size().columns, 80) - 1
    print(f"\r{text:<{width}.{width}}\r", end="", file=sys.stderr, flush=True)
