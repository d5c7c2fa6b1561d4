"""Jacobian products of a forward pass that has already run, with no notion of samples."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from torch import Tensor

from backjac._memory import working_bytes
from backjac.engine import _torch
from backjac.engine._torch import Edge
from backjac.engine.graph import transposed
from backjac.engine.graph.operations import Operations, Stacks, unbroadcast
from backjac.engine.graph.steps import Graph, Step, Value


def as_edges(tensors: Sequence[Tensor | Edge]) -> list[Edge]:
    """A tensor that does not require grad is in no graph, and gets an edge that leads nowhere."""
    return [t if not isinstance(t, Tensor) else _torch.edge_of(t) if t.requires_grad else (None, 0) for t in tensors]


def add_to(pending: dict[Step, Stacks], value: Value, stack: Tensor) -> None:
    stacks = pending.setdefault(value.step, {})
    stacks[value.output] = stacks[value.output] + stack if value.output in stacks else stack


def columns_per_chunk(graph: Graph) -> int:
    """How many columns to sweep at once, so that the stack of the largest activation fills one chunk of memory."""
    layouts = [layout for step in graph.steps if step.height > 1 for layout in step.layouts] or [
        layout for step in graph.steps for layout in step.layouts
    ]
    return min((working_bytes(x.device) // max(1, x.shape.numel() * x.dtype.itemsize) or 1 for x in layouts), default=1)


class Linearization:
    """J = d outputs / d inputs, applied to stacks of V vectors any number of times.

    The graph is left as it was, and so is every ``.grad``. With grad mode on, the products can be differentiated
    again; use one object in one grad mode only, since it caches. Results may be views of the stacks passed in.

    Args:
        outputs: The tensors to differentiate.
        inputs: Leaves or intermediate tensors.
        stop: Tensors to treat as constants or, if they are inputs, as independent variables.
        plain: Write out fused operations. Needed for `jvp`, and for products that will be differentiated.
        rules: Whether to use the derivative classes. Autograd's own nodes leave a leaner graph to differentiate.
    """

    def __init__(
        self,
        outputs: Sequence[Tensor | Edge],
        inputs: Sequence[Tensor | Edge],
        stop: Collection[Edge] = (),
        plain: bool = False,
        rules: bool = True,
    ) -> None:
        self._outputs = outputs  # the node of a custom function lives only as long as its output
        self.graph = Graph(as_edges(outputs), as_edges(inputs), stop, plain, rules)
        self.operations = Operations(rules)
        self._transposes: dict[Step, transposed.Transposed] = {}

    def vjp(self, stacks: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Jᵀ u: from ``[V, *output.shape]`` per output to ``[V, *input.shape]`` per input. None stands for zeros."""
        pending: dict[Step, Stacks] = {}
        for root, stack in zip(self.graph.roots, stacks, strict=True):
            if root and stack is not None:
                add_to(pending, root, unbroadcast(stack, root.layout))
        targets = set(self.graph.targets)
        for step in self.graph.steps:
            arrived = pending.get(step) if step in targets else pending.pop(step, None)
            if arrived and (operands := dict(step.operands)):
                for slot, stack in self.operations[step].vjp(arrived, list(operands)).items():
                    add_to(pending, operands[slot], stack)
        return [pending[target][0] if target in pending else None for target in self.graph.targets]

    def jvp(self, stacks: Sequence[Tensor | None]) -> list[Tensor | None]:
        """J v: from ``[V, *input.shape]`` per input to ``[V, *output.shape]`` per output. None stands for zeros."""
        known: dict[Step, Stacks] = {}
        for target, stack in zip(self.graph.targets, stacks, strict=True):
            if target and stack is not None:
                add_to(known, Value(target, 0), unbroadcast(stack, target.layouts[0]))
        last_use: dict[Step, Step | None] = {
            value.step: step for step in reversed(self.graph.steps) for _, value in step.operands
        }
        last_use.update((root.step, None) for root in self.graph.roots if root)
        for step in reversed(self.graph.steps):
            arrived = {slot: known[s][output] for slot, (s, output) in step.operands if output in known.get(s, ())}
            if arrived:
                for output, stack in self._jvp_step(step, arrived).items():
                    add_to(known, Value(step, output), stack)
            for _, value in step.operands:
                if last_use[value.step] is step:
                    known.pop(value.step, None)
        return [known.get(root.step, {}).get(root.output) if root else None for root in self.graph.roots]

    def _jvp_step(self, step: Step, stacks: Stacks) -> Stacks:
        results = self.operations[step].jvp(stacks)
        if results is not None:
            return results
        if step not in self._transposes:
            self._transposes[step] = transposed.Transposed(step, Linearization)
        return self._transposes[step].jvp(stacks)


def require_differentiable(graph: Graph) -> None:
    """Raise if the backward pass of a custom function hides from autograd, which would take it for a constant."""
    transposed.require_differentiable(graph.steps, Linearization)
