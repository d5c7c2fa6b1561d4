"""Under autocast, per-sample gradients that are stored in float32 add up to ``.grad`` in float32.

Autograd rounds a layer's gradient to half precision before it widens it for the parameter, and some kernels round
after every sample. Where the sum of the stored ones is at hand, it gives those digits back.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from backjac.blocks import Block
from backjac.engine.graph.steps import Step
from backjac.engine.samples.plan import Plan
from backjac.engine.samples.program import Program

Grads = Sequence[Tensor | None]


class _Use(NamedTuple):
    """The step that uses a parameter, its slot, and the views and casts from there to the parameter."""

    position: int
    slot: int
    views: Sequence[int]


class Unrounding:
    """Serves the parameters that one layer uses, in a narrower dtype than their own.

    A gradient is replaced only if its step ``is_replaceable``, it is finite, and no hook has changed it on its way.
    """

    def __init__(self, plan: Plan, program: Program, is_replaceable: Callable[[int], bool]) -> None:
        self._plan, self._trace = plan, plan.graph.trace
        self._uses: dict[int, _Use] = {}
        self._totals: dict[int, Tensor] = {}
        self._unhooked: dict[int, Tensor] = {}  # what autograd gives the parameter if no hook interferes
        layouts = self._trace.sizes.layouts
        for position in program.hooked:
            instruction, used = program.instructions[position], layouts[position][0].dtype
            for slot, (target, _) in instruction.operands.items():
                is_narrower = target in program.targets and used.itemsize < layouts[target][0].dtype.itemsize
                if is_narrower and program.consumers[target] == 1 and is_replaceable(position):
                    self._uses[target] = _Use(position, slot, instruction.views.get(slot, ()))

    def register(self) -> list[RemovableHandle]:
        nodes, handles = self._trace.nodes, []
        for target, (position, slot, views) in self._uses.items():
            last, last_slot = (views[-1], 0) if views else (position, slot)
            handles.append(nodes[position].register_hook(functools.partial(self._predict, target)))
            handles.append(nodes[last].register_hook(functools.partial(self._replace, target, last_slot)))
        return handles

    def take(self, target: int, block: Block) -> None:
        if target in self._uses:
            self._totals[target] = block.total()[0]

    def _predict(self, target: int, grads: Grads, _: Grads) -> None:
        _position, slot, views = self._uses[target]
        grad = grads[slot]
        if grad is not None and not grad.is_sparse and target in self._totals:
            stacks = {0: grad[None].clone()}  # a hook may work in place
            for view in views:
                stacks = self._plan.operations[Step(self._trace, view)].vjp(stacks, [0])
            self._unhooked[target] = stacks[0][0]

    def _replace(self, target: int, slot: int, grads: Grads, _: Grads) -> Grads | None:
        grad, total, unhooked = grads[slot], self._totals.pop(target, None), self._unhooked.pop(target, None)
        if grad is None or total is None or unhooked is None:
            return None
        stays = (grad - unhooked).any()  # also after an overflow, which a GradScaler must see
        return *grads[:slot], torch.where(stays, grad, total.to(grad.dtype)), *grads[slot + 1 :]
