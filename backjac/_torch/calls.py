"""Calling a node of the autograd graph, for one gradient or for a stack."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from backjac._torch.functions import call_backward
from backjac._torch.graph import Node, is_custom
from backjac._torch.passes import in_own_task
from backjac._torch.saved_tensors import INTACT, has_saved_tensor_hooks, with_saved_tensors
from backjac._torch.support import private

_CopySlices = private("torch._C._functions.CopySlices")


def call(node: Node, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Run a node's backward. Returns a gradient per entry of ``next_functions``, before any sum over broadcast axes."""
    try:  # as ``with INTACT``, which would take as long as a small kernel
        if is_custom(node):
            return call_backward(node, grads)
        results = node(*grads)
    except RuntimeError:
        with INTACT:
            raise
    results = results if isinstance(results, tuple) else (results,)
    return [result.to_dense() if result is not None and result.is_sparse else result for result in results]


def call_stacked(node: Node, stacks: Sequence[Tensor | None], slots: Sequence[int], vmap: bool) -> list[Tensor | None]:
    """`call` the node on each column, and stack the results for ``slots``. ``vmap`` says if the node can be mapped."""
    present = {index: stack for index, stack in enumerate(stacks) if stack is not None}

    def column(grads: dict[int, Tensor]) -> dict[int, Tensor]:
        results = call(node, [grads.get(index) for index in range(len(stacks))])
        return {slot: result for slot in slots if (result := results[slot]) is not None}

    count = len(next(iter(present.values())))
    recomputes = has_saved_tensor_hooks(node) or type(node) is _CopySlices  # which hides what it saved
    if vmap and count > 1 and not recomputes:
        results: dict[int, Tensor] = in_own_task(lambda: torch.vmap(column)(present))
    else:
        run: Any = functools.partial(with_saved_tensors, node) if recomputes else in_own_task
        columns = [
            run(functools.partial(column, {i: _column(stack, v) for i, stack in present.items()})) for v in range(count)
        ]
        results = {s: torch.stack([c[s] for c in columns]) if count > 1 else g[None] for s, g in columns[0].items()}
    return [results.get(slot) for slot in slots]


def _column(stack: Tensor, index: int) -> Tensor:
    return stack.squeeze(0) if len(stack) == 1 else stack[index]  # a squeeze costs nothing to differentiate
