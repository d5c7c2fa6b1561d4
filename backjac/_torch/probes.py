"""Trying, on import, the behaviour that every use of backjac relies on. It takes a few milliseconds.

What only some programs need, such as checkpoints or FSDP, is checked where it is used, by `relying_on`. No probe starts
autograd's engine, after which a process with a GPU could not fork.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from backjac._torch import calls, graph, passes, runtime, saved_tensors, tensors
from backjac._torch.support import changed


def check() -> None:
    """Raise unless each probe holds."""
    with ThreadPoolExecutor(1) as fresh:  # a new thread is in none of the caller's modes, such as inference mode
        for piece, probe in _PROBES.items():
            try:
                holds = fresh.submit(probe).result()
            except Exception as error:
                raise changed(piece) from error
            if not holds:
                raise changed(piece)


def _leaf() -> Tensor:
    return torch.ones(2, requires_grad=True)


def _nodes() -> bool:
    first = (leaf := _leaf()).exp()
    node, _ = graph.edge_of(first.softmax(-1))
    return (
        graph.kind_of(node) == "Softmax"
        and graph.option(node, "dim") == -1
        and graph.layouts(node) == [graph.Layout(leaf.shape, leaf.dtype, leaf.device)]
        and graph.creation_order(node) > graph.creation_order(first.grad_fn)
        and graph.edge_of(leaf)[0].variable is leaf
        and not graph.has_hooks(node)
    )


def _saved_tensors() -> bool:
    node = (leaf := _leaf()).sin().grad_fn
    return saved_tensors.saved(node, "self") is leaf and not saved_tensors.has_saved_tensor_hooks(node)


def _calls() -> bool:
    (gradient,) = calls.call(_leaf().neg().grad_fn, [torch.ones(2)])
    return gradient is not None and gradient.tolist() == [-1, -1]


def _views() -> bool:
    view = (base := torch.ones(2))[:1]
    before = tensors.version(base)
    view.zero_()
    return tensors.base_of(view) is base and tensors.is_alias(view, base) and tensors.version(base) > before


def _running() -> bool:
    return not (passes.in_backward() or runtime.is_transformed() or runtime.saves_through_hooks())


def _entry_point() -> bool:
    engine, thread, seen = runtime.backward_entry(), threading.get_ident(), []

    def note(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return engine(*args, **kwargs)
        seen.append(passes.read_call(engine, args, kwargs))
        return (None,)

    root = (leaf := _leaf()).sum()
    runtime.route_backward(note)
    try:
        torch.autograd.backward(root, retain_graph=True)
        torch.autograd.grad(root, leaf, retain_graph=False, create_graph=True)
    finally:
        runtime.route_backward(engine)
    read = [call and (call[0][0] is root, len(call[1]), *call[2:4], len(call[4]), call[5]) for call in seen]
    return read == [(True, 1, True, False, 0, True), (True, 1, False, True, 1, False)]


_PROBES: dict[str, Callable[[], bool]] = {
    "what a node of autograd's graph records": _nodes,
    "the names of a node's saved tensors": _saved_tensors,
    "calling a node of autograd's graph": _calls,
    "a tensor's base and version": _views,
    "the state of autograd and torch.func": _running,
    "the arguments of autograd's entry point": _entry_point,
}
