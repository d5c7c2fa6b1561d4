"""Backward passes: reading a call of autograd's engine, and running code in a pass of its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from backjac._torch.support import private

T = TypeVar("T")

#: What autograd's engine calls its first arguments. A release may add more.
_ARGUMENTS = "tensors", "grad_tensors", "keep_graph", "create_graph", "inputs", "allow_unreachable", "accumulate_grad"

run_backward: Callable[..., Any] = private("torch.autograd._engine_run_backward")

#: The number of the pass that this thread works for, or -1.
current_task: Callable[[], int] = private("torch._C._current_graph_task_id")

#: Whether the running pass retains its graph.
keeps_graph: Callable[[], bool] = private("torch._C._autograd._get_current_graph_task_keep_graph")


def in_backward() -> bool:
    return current_task() != -1


def read_call(engine: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...] | None:
    """What a call of ``engine`` asks for, or None if it is not written as PyTorch writes it.

    Returns:
        The roots, their gradients, ``retain_graph``, ``create_graph``, the inputs, ``accumulate_grad``, and a function
        that makes the call with other values for the first three. Arguments that are unknown here are passed on.
    """
    given = dict(zip(_ARGUMENTS, args), **kwargs)
    if len(args) < 3 or not {"create_graph", "inputs", "accumulate_grad"} <= given.keys():
        return None

    def call(*first: Any) -> Any:
        return engine(*first, *args[3:], **kwargs)

    return *args[:3], given["create_graph"], given["inputs"], given["accumulate_grad"], call


def in_own_task(work: Callable[[], T]) -> T:
    """Run ``work`` clear of any running backward pass, in which a node skips the gradients that the pass can spare."""
    return in_new_task(work) if in_backward() else work()


def in_new_task(work: Callable[[], T]) -> T:
    results: list[T] = []
    grad_mode = torch.is_grad_enabled()

    def hook(_: Tensor) -> None:
        with torch.set_grad_enabled(grad_mode):
            results.append(work())

    trigger = torch.zeros((), device="cpu", requires_grad=True)
    trigger.register_hook(hook)
    run_backward((trigger,), (trigger.detach(),), False, False, (), True, True)
    return results.pop()
