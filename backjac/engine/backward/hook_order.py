"""The order in which ``extension_hook`` sees the modules."""

from __future__ import annotations

from torch import nn

from backjac import _torch
from backjac.engine.backward.objective import Objective
from backjac.engine.hooks import rank_of
from backjac.engine.marks import LOSS, marks_on


def in_backward_order(objective: Objective) -> list[nn.Module]:
    """An extended loss, and each module of the models once, in the order in which the backward pass leaves them.

    That is BackPACK's order: the layer that ran last comes first, and a module follows its children. One that is not
    in the graph comes just before its parent.
    """
    returned: dict[nn.Module | None, tuple[int, int]] = {}  # when each first returned; two may return one tensor
    losses = []
    for node in objective.nodes:
        calls = [mark.call for mark in marks_on(node)]
        if loss := node.metadata.get(LOSS):
            calls.append(loss.call)
            losses.append(loss.call.module())
        for index, call in enumerate(calls):
            time = _torch.creation_order(node), index
            returned[call.module()] = min(time, returned.get(call.module(), time))
    left: dict[nn.Module, tuple[int, int]] = {}

    def visit(module: nn.Module, default: tuple[int, int]) -> None:
        time = min((returned[part] for part in module.modules() if part in returned), default=default)
        for child in sorted(module.children(), key=rank_of)[::-1]:
            visit(child, time)
        left.setdefault(module, time)

    for module in [*losses, *reversed(objective.models)]:
        if module is not None:
            visit(module, (-1, 0))
    return sorted(left, key=left.__getitem__, reverse=True)  # stable, so at equal times children stay first
