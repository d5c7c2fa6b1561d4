"""Seeing a backward pass before it starts.

A hook on the model's output would fire too late: the loss's graph is freed by then, and gradients may have been
written. So while anything listens, calls of autograd's engine are routed through `_dispatch`, in every thread.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import nn

from backjac import _torch
from backjac._torch import runtime
from backjac.engine.backward.gradient_hooks import Backward
from backjac.engine.backward.objective import Objective
from backjac.engine.backward.quantity import Quantity, Results
from backjac.engine.backward.run import Request, run
from backjac.engine.extending import attach
from backjac.engine.hooks import Recorder
from backjac.engine.ops import watch_heads


class Listener(ABC):
    """Is asked about every backward pass that could reach a parameter, from `listen` until `close` or its death."""

    @abstractmethod
    def request(self, backward: Backward) -> Request | None:
        """What to compute in this pass, if anything."""

    def listen(self) -> None:
        reference = weakref.ref(self)
        self._closer = weakref.finalize(self, _update, reference, False)
        _update(reference, True)

    def close(self) -> None:
        self._closer()


class _State(threading.local):
    busy = False


_state, _lock = _State(), threading.RLock()
_listeners: tuple[weakref.ref[Listener], ...] = ()


def _update(reference: weakref.ref[Listener], listens: bool) -> None:
    global _listeners
    with _lock:
        _listeners = (*(other for other in _listeners if other is not reference), *[reference] * listens)
        watch_heads(reference, listens)
        # Another library may have wrapped the entry too, before us or after. Its wrapper stays in the chain.
        entry = runtime.backward_entry()
        wrapped = entry.args[0] if isinstance(entry, functools.partial) and entry.func is _dispatch else None
        if listens and not wrapped:
            runtime.route_backward(functools.partial(_dispatch, entry))
        elif wrapped and not _listeners:
            runtime.route_backward(wrapped)


def listeners() -> list[Listener]:
    """The listeners that are open, the oldest first."""
    return [listener for reference in _listeners if (listener := reference()) is not None]


@contextlib.contextmanager
def without_listeners() -> Iterator[None]:
    """No listener is asked about the backward passes that this thread starts in the block."""
    previous, _state.busy = _state.busy, True
    try:
        yield
    finally:
        _state.busy = previous


def _dispatch(engine: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if _state.busy or _torch.in_backward() or not (call := _torch.read_call(engine, args, kwargs)):
        return engine(*args, **kwargs)
    backward = Backward(*call)
    if backward.inputs and not any(isinstance(each, nn.Parameter) for each in backward.inputs):
        return backward.run()
    with without_listeners():
        requests = [request for listener in listeners() if (request := listener.request(backward))]
        return run(backward, requests) if requests else backward.run()


def objective_of(backward: Backward, accepts: Callable[[nn.Module], bool] = lambda _: True) -> Objective:
    only = {each for each in backward.inputs if isinstance(each, nn.Parameter)} if backward.inputs else None
    return Objective(backward.roots, backward.grads, only, accepts)


class Observer(Listener):
    """Computes quantities in each backward pass through ``model``, with no `extend` and nothing stored on parameters.

    Args:
        model: Its forward passes are recorded while the observer is open.
        choose: Returns the quantities for this pass. If it returns none, the pass is a plain one.
        receive: Gets one dictionary from parameter to value for each of those quantities.

    Attributes:
        retain_graph: Keep the graph after the pass.
    """

    def __init__(
        self, model: nn.Module, choose: Callable[[], Sequence[Quantity]], receive: Callable[[list[Results]], None]
    ) -> None:
        self._parts = set(model.modules())
        self._choose = choose
        self._receive = receive
        self.retain_graph = False
        self._detach = weakref.finalize(self, _remove, attach(model))
        self.listen()

    def request(self, backward: Backward) -> Request | None:
        objective = objective_of(backward, self._parts.__contains__)
        if not objective.outputs:
            return None
        objective.join_batches()  # curvature is a sum over samples, in whichever batch they came
        if quantities := self._choose():
            return Request(objective, quantities, self._receive, self.retain_graph)
        return Request(objective, (), lambda _: None, True) if self.retain_graph else None

    def close(self) -> None:
        super().close()
        self._detach()


def _remove(recorders: Sequence[Recorder]) -> None:
    for recorder in recorders:
        recorder.remove()
