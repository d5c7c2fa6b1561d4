"""A function from a batch to its loss, run as one module, so that the batch is followed through all of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from backjac._torch import Edge
from backjac.engine.backward.objective import Objective
from backjac.engine.calls import current
from backjac.engine.marks import OUTPUTS, Call, Output


class WholeLoss(nn.Module):
    """Calls ``function(batch)``, which runs ``modules``. When recorded, the batch is followed through all of it."""

    def __init__(self, function: Callable[[Any], Any], modules: Iterable[nn.Module]) -> None:
        super().__init__()
        self._function = [function]  # in a list, since it may be a module
        for module in modules:
            self.include(module)

    def include(self, module: nn.Module) -> None:
        name = type(module).__name__
        self.add_module(f"{name}#{len(list(self.children()))}" if hasattr(self, name) else name, module)

    def forward(self, batch: Any) -> LossCall:
        loss, running, follower = self._function[0](batch), current.stack.running, current.stack.follower
        return LossCall(loss, running[-1].call if running else None, follower.record.numbers if follower else [])


class LossCall:
    """What a `WholeLoss` returns. It is no container that the hooks look into, so they mark nothing.

    Attributes:
        loss: What the function returned.
        numbers: The whole numbers and truth values that it read from the batch into Python.
    """

    def __init__(self, loss: Any, call: Call | None, numbers: list[int]) -> None:
        self.loss, self._call, self.numbers = loss, call, numbers

    def excuse_reads(self) -> bool:
        """Stop `objective` from refusing data that were read into Python before the loss. Returns whether any were."""
        assert self._call
        escapes, self._call.escapes = self._call.escapes, ()
        return bool(escapes)

    def objective(self, values: list[Edge]) -> Objective:
        """The objective that has ``values`` as its outputs, and nothing above them. Set its ``grads`` before a pass."""
        assert self._call
        for position, (node, index) in enumerate(values):
            node.metadata.setdefault(OUTPUTS, []).append(Output(index, self._call, position))
        roots = [torch.autograd.graph.GradientEdge(*edge) for edge in values]
        return Objective(roots, [torch.ones(()) for _ in values])
