"""Under autocast, per-sample gradients that are stored in float32 add up to ``.grad`` in float32.

Autograd rounds a layer's gradient to half precision before it widens it for the parameter. Where the sum of the
stored ones is at hand, it gives those digits back.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from backjac.blocks import Block
from backjac.engine.graph.trace import Trace
from backjac.engine.samples.program import Program


class Unrounding:
    """Serves the parameters that one layer uses, in a narrower dtype than their own.

    A gradient is replaced only where it differs by no more than rounding, unless its step ``is_replaceable`` and takes
    the parameter itself.
    """

    def __init__(self, trace: Trace, program: Program, is_replaceable: Callable[[int], bool]) -> None:
        self._nodes, layouts = trace.nodes, trace.sizes.layouts
        self._totals: dict[int, Tensor] = {}
        self._sources: dict[int, tuple[int, int, float | None]] = {}  # the step before the parameter, and its slot
        for position in program.hooked:
            views, used = program.instructions[position].views, layouts[position][0].dtype
            for slot, (target, _) in program.instructions[position].operands.items():
                is_narrower = used.itemsize < layouts[target][0].dtype.itemsize
                if is_narrower and target in program.targets and program.consumers[target] == 1:
                    source = (views[slot][-1], 0) if slot in views else (position, slot)
                    is_certain = slot not in views and is_replaceable(position)
                    self._sources[target] = *source, None if is_certain else torch.finfo(used).eps

    def register(self) -> list[RemovableHandle]:
        sources = self._sources.items()
        return [self._nodes[at].register_hook(functools.partial(self._hook, target)) for target, (at, _, _) in sources]

    def take(self, target: int, block: Block) -> None:
        if target in self._sources:
            self._totals[target] = block.total()[0]

    def _hook(self, target: int, grads: Sequence[Tensor | None], _: object) -> tuple[Tensor | None, ...] | None:
        _, slot, eps = self._sources[target]
        grad, total = grads[slot], self._totals.pop(target, None)
        if grad is None or total is None or grad.is_sparse:
            return None
        total = total.to(grad.dtype, copy=True)
        if eps:  # what a hook has changed stays changed
            total = torch.where(torch.isclose(grad, total, rtol=eps, atol=0), total, grad)
        return *grads[:slot], total, *grads[slot + 1 :]
