"""First-order quantities need no sweep of their own: hooks take the gradients from the user's backward pass."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from backjac.blocks import Block, Moment, ZeroBlock
from backjac.engine import _torch
from backjac.engine.backward.quantity import Reduction
from backjac.engine.graph.steps import Step
from backjac.engine.samples.plan import Split
from backjac.engine.samples.sweep import Sweep


class Backward(NamedTuple):
    """A call of autograd's engine, as `Tensor.backward` and `autograd.grad` make it."""

    roots: Sequence[Tensor | GradientEdge]
    grads: Sequence[Tensor]
    retain_graph: bool
    create_graph: bool
    inputs: Sequence[Tensor | GradientEdge]
    allow_unreachable: bool
    accumulate_grad: bool

    def run(self) -> Any:
        return _torch.run_backward(*self)


class GradientHooks:
    """Feeds a `Reduction` of the loss gradient while autograd runs."""

    def __init__(self, reduction: Reduction) -> None:
        self._reduction, self._objective = reduction, reduction.objective
        self._jacobian = reduction.columns[0].jacobian
        self._plan = self._jacobian.plan
        self._driven = {step for step in self._plan.owners if not step.rebuilt}
        self._sweep = Sweep(self._plan, self._driven)
        self._hooked = [step for step in self._plan.owners if step in self._driven and self._sweep.operands(step)]
        self._missing = set(self._objective.parameters.values())
        self._totals: dict[Tensor, Tensor | None] = {}
        self._lock = threading.Lock()  # autograd has one thread per device

    @property
    def is_possible(self) -> bool:
        """False if an output is itself shared by the samples, as a bare parameter is."""
        return all(root is None or root.step in self._driven for root in self._plan.graph.roots)

    @property
    def may_refuse(self) -> bool:
        """Whether a NaN could stop the pass half way."""
        return any(Split.ONE_BY_ONE in routes.values() for routes in self._plan.routes.values())

    def run(self, backward: Backward) -> Any:
        self._jacobian.warn_of_last_resort()
        self._totals = dict.fromkeys(self._replaceable(backward))
        if self._totals:
            # Naming its inputs makes autograd skip every gradient that leads only to the other leaves.
            leaves = [edge for leaf, edge in self._objective.leaves.items() if leaf not in self._totals]
            edges = [*leaves, *((step.node, 0) for step in self._hooked)]
            backward = backward._replace(inputs=tuple(GradientEdge(*edge) for edge in edges))
        visit = self._visit if backward.retain_graph else _torch.Recomputation().shared()(self._visit)
        handles = [step.node.register_prehook(functools.partial(visit, step)) for step in self._hooked]
        try:
            result = backward.run()
        finally:
            for handle in handles:
                handle.remove()
        for parameter in self._missing:
            self._reduction.add(parameter, ZeroBlock(1, self._plan.samples, parameter))
        return result

    def accumulate(self) -> None:
        """Hand autograd the gradients that it skipped, so that ``.grad``, hooks and DDP get them as usual."""
        parameters = [parameter for parameter, total in self._totals.items() if total is not None]
        if parameters:
            with torch.enable_grad():
                root = _Known.apply(self._totals, *parameters)  # type: ignore[no-untyped-call]
            Backward((root,), (root.detach(),), False, False, (), True, True).run()

    def _visit(self, step: Step, grads: Sequence[Tensor | None]) -> None:
        with self._lock:
            self._sweep.visit(step, {output: grad[None] for output, grad in enumerate(grads) if grad is not None})
            del self._plan.operations[step]  # or its saved tensors would outlive the node's
            for target, block in self._sweep.drain():
                assert isinstance(block, Block)
                parameter = self._objective.parameters[self._jacobian.names[target]]
                self._missing.remove(parameter)
                self._reduction.add(parameter, block, Moment.TOTAL if parameter in self._totals else Moment.NONE)
                if parameter in self._totals:
                    self._totals[parameter] = block.total()[0].to(parameter.dtype)

    def _replaceable(self, backward: Backward) -> list[Tensor]:
        """The parameters whose gradient is the sum of their block, so that autograd need not compute it as well."""
        # A custom function may expect all gradients to exist when the pass that ran it ends.
        if backward.inputs or any(map(_torch.is_custom, self._objective.nodes)):
            return []
        indirect = self._plan.detours()  # where the user's hooks may change the gradient
        return [
            parameter
            for step, name in self._jacobian.names.items()
            if step in self._plan.origins
            and step not in indirect
            and (parameter := self._objective.parameters[name]) not in self._objective.penalized
            and all(
                how is Split.LAYER and by in self._driven and not _torch.option(by.node, "sparse", False)
                for how, by in self._plan.origins[step]
            )
        ]


class _Known(torch.autograd.Function):
    """A scalar whose gradients are given."""

    @staticmethod
    def forward(ctx: Any, totals: dict[Tensor, Tensor | None], *parameters: Tensor) -> Tensor:
        ctx.totals = totals
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        totals = [total for total in ctx.totals.values() if total is not None]
        ctx.totals.clear()  # autograd copies a gradient that anything else still holds
        return None, *totals
