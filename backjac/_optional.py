"""Optional dependencies, imported when first needed."""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from typing import Any, TypeVar

T = TypeVar("T")


def require(module: str, extra: str) -> Any:
    """Import ``module``, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {module.split('.')[0]}, which is not installed. "
            f'Install backjac\'s "{extra}" extra: pip install ".[{extra}]" in its folder.'
        ) from error


def progress(items: Iterable[T], enabled: bool, description: str, total: int | None = None) -> Iterable[T]:
    """``items``, behind a progress bar if ``enabled``."""
    if not enabled:
        return items
    return require("tqdm.auto", extra="progress").tqdm(items, desc=description, total=total)  # type: ignore[no-any-return]
