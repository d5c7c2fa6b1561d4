"""Optional dependencies, imported when first needed."""

from __future__ import annotations

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Import ``module``, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {module.split('.')[0]}, which is not installed. "
            f'Install backjac\'s "{extra}" extra: pip install ".[{extra}]" in its folder.'
        ) from error
