"""Wrapping one of PyTorch's functions for a while, where no hook or mode can do the job."""

from __future__ import annotations

import functools
import threading
import types
from collections.abc import Callable
from typing import Any


class Wrapping:
    """While it has a user, ``owner.name(...)`` calls ``wrapper(original, ...)``. Then the original is put back.

    If another library has wrapped the function in turn, both wrappers stay.
    """

    def __init__(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self._owner, self._name, self._wrapper = owner, name, wrapper
        self._users, self._lock = set[int](), threading.RLock()
        self._wrapped: dict[Callable[..., Any], Callable[..., Any]] = {}  # by the original

    def set_for(self, user: object, is_needed: bool) -> None:
        with self._lock:
            (self._users.add if is_needed else self._users.discard)(id(user))
            if (function := getattr(self._owner, self._name, None)) is None:  # this release of torch lacks it
                return
            is_wrapped = function in self._wrapped.values()
            if self._users and not is_wrapped:
                setattr(self._owner, self._name, self._wrapped.get(function) or self._wrap(function))
            elif is_wrapped and not self._users:
                setattr(self._owner, self._name, function.__wrapped__)

    def _wrap(self, original: Callable[..., Any]) -> Callable[..., Any]:
        wrapper = self._wrapper

        def call(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        # TorchScript compiles the original's source, and looks its names up in the globals of this function.
        wrapped = types.FunctionType(call.__code__, getattr(original, "__globals__", {}), closure=call.__closure__)
        self._wrapped[original] = functools.update_wrapper(wrapped, original)
        return wrapped
