"""What surrounds a pass: no autocast inside it, and no half-written ``.grad`` if it fails."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from backjac import _torch
from backjac.engine.backward.gradient_hooks import GradientHooks
from backjac.engine.backward.objective import Objective
from backjac.engine.samples.jacobian import refusing_gradients


@contextlib.contextmanager
def without_autocast() -> Iterator[None]:
    """Products and sums follow the dtypes of the graph, not an autocast block that the caller is in."""
    with contextlib.ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


@contextlib.contextmanager
def guarded(objectives: Sequence[Objective], hooks: GradientHooks | None, may_refuse: bool) -> Iterator[None]:
    """Refuse gradients that arrive from outside the graph, and put ``.grad`` back if the pass fails."""
    before: dict[Tensor, Tensor | None] = {}
    absent: dict[str, Tensor] = {}
    for objective in objectives:
        if _torch.has_custom(objective.nodes):
            absent |= {name: p for name, p in objective.parameters.items() if p not in objective.leaves}
        before |= {leaf: leaf.grad for leaf in objective.leaves}
    accumulating = {leaf: grad for leaf, grad in before.items() if grad is not None}
    if accumulating and (absent or may_refuse or (hooks and hooks.may_refuse)):  # autograd adds to these in place
        before |= {leaf: grad.clone() for leaf, grad in accumulating.items()}
    try:
        with refusing_gradients(absent):
            yield
    except BaseException:
        for leaf, grad in before.items():
            leaf.grad = grad
        raise
