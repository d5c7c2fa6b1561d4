"""Running compiled code eagerly while its autograd graph is needed, without making it recompile.

`torch.compiler.set_stance("force_eager")` would do for one block. But an optimizer cannot tell when the forward pass
of its next step begins, and an evaluation in between should stay compiled. So the stance is decided at each call,
by a stand-in for the user's. That is put back when the last `Eager` closes, in whichever order they do.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from backjac._torch.support import relying_on

T = TypeVar("T")

_demands: set[weakref.ref[Eager]] = set()
_lock = threading.RLock()


class Eager:
    """Makes compiled code run eagerly in grad mode while ``when()`` is true, until this is closed or deleted."""

    def __init__(self, when: Callable[[], bool] = lambda: True) -> None:
        self.when = when
        reference = weakref.ref(self)
        _demands.add(reference)
        self.close = weakref.finalize(self, _withdraw, reference)
        self.renew()

    def renew(self) -> None:
        """Install the stand-in for the stance, also over a stance that the user has set since."""
        if frames := _frames():
            with _lock, relying_on("the compiler's stance"):
                if self.close.alive and not isinstance(frames._stance, _Stance):
                    frames._stance = _Stance(frames._stance)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        self.close()


def _withdraw(demand: weakref.ref[Eager]) -> None:
    with _lock:
        _demands.discard(demand)
        if not _demands and isinstance(stance := getattr(_frames(), "_stance", None), _Stance):
            _frames()._stance = stance.users


def _frames() -> Any:
    """The module that holds the stance, or None if it is not imported, in which case nothing is compiled."""
    return sys.modules.get("torch._dynamo.eval_frame")


def eagerly(function: Callable[[], T]) -> Callable[[], T]:
    """Wrap ``function`` so that each call runs inside an `Eager` block."""

    def call() -> T:
        with Eager():
            return function()

    return call


class _Stance:
    """The user's stance, except while an `Eager` applies."""

    users: Any

    def __init__(self, users: Any) -> None:
        vars(self).update(vars(users), users=users)

    @property
    def stance(self) -> Any:
        demands = (reference() for reference in tuple(_demands))
        is_eager = torch.is_grad_enabled() and any(demand is not None and demand.when() for demand in demands)
        return "force_eager" if is_eager else self.users.stance
