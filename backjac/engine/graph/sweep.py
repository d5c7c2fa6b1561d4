"""The one reverse loop: it carries stacks from the outputs of steps to their operands."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from backjac import _torch
from backjac.engine.graph.steps import Graph, Step
from backjac.engine.graph.structure import Place
from backjac.engine.graph.trace import Trace
from backjac.engine.ops import Op, Stacks, StepLike, choose_operation, unbroadcast


class Operations(dict[int, Op]):
    """By position, each step's `Op`, made on first use and then kept, with whatever it has cached.

    The other arguments are those of `choose_operation`, with ``samples`` by position.
    """

    def __init__(self, trace: Trace, rules: bool = True, samples: Mapping[int, int] | None = None) -> None:
        super().__init__()
        self.trace, self._rules, self._samples = trace, rules, samples or {}

    def __missing__(self, position: int) -> Op:
        self[position] = operation = self.maker(position)(Step(self.trace, position))
        return operation

    def maker(self, position: int) -> Callable[[StepLike], Op]:
        """`choose_operation`, asked once for all steps that are alike."""
        sizes, samples = self.trace.sizes, self._samples.get(position)
        if (key := (sizes.likeness[position], self._rules, samples)) not in sizes.makers:
            sizes.makers[key] = choose_operation(Step(self.trace, position), self._rules, samples)
        return sizes.makers[key]


def may_call_nodes(graph: Graph) -> bool:
    """Whether a `Sweep` with a single column may now call the graph's nodes directly, as ``by_node`` has it do."""
    return not (torch.is_grad_enabled() or _torch.in_backward() or graph.is_checkpointed)


def served_by_node(trace: Trace, routes: Sequence[Mapping[int, Place]]) -> list[bool]:
    """For each step, whether its node is PyTorch's own, and computes no gradient that ``routes`` does not need."""
    return [
        each.is_built_in
        and sum(0 not in inputs[slot].shape for slot in slots) == sum(c is not None for c, _ in node.next_functions)
        for each, inputs, node, slots in zip(trace.wiring.types, trace.sizes.input_layouts, trace.nodes, routes)
    ]


class Sweep:
    """One backward traversal of a graph with stacks of vectors. Steps are named by their positions.

    Args:
        operations: The `Op` of each step.
        routes: For each step, the operands that it carries its stacks to, by slot.
        stops: The steps that `run` hands to its caller.
        by_node: For a single column: whether to call each step's node directly, which is quickest for one vector.
            If it is given, all tensors go without the axis of the columns.

    Attributes:
        pending: By position and output, the sum of the stacks that have arrived at a step that is still to be visited.
    """

    def __init__(
        self,
        operations: Operations,
        routes: Sequence[Mapping[int, Place]],
        stops: Container[int],
        by_node: Sequence[bool] = (),
    ) -> None:
        self._operations, self._routes, self._stops, self._by_node = operations, routes, stops, by_node
        self.pending: dict[int, dict[int, Any]] = defaultdict(dict)

    def add(self, source: Place, stack: Tensor) -> None:
        stacks, output = self.pending[source[0]], source[1]
        stacks[output] = stacks[output] + stack if output in stacks else stack

    def run(self, positions: Iterable[int]) -> Iterator[tuple[int, dict[int, Any]]]:
        """Visit these steps in order, carrying their stacks down. Yields each stop that is reached, with its stacks."""
        pending, routes, stops = self.pending, self._routes, self._stops
        for position in positions:
            if arrived := pending.pop(position, None):
                if routes[position]:
                    self._carry(position, arrived)
                if position in stops:
                    yield position, arrived

    def _carry(self, position: int, arrived: Stacks) -> None:
        operands = self._routes[position]
        if not self._by_node:
            results = self._operations[position].vjp(arrived, list(operands))
        elif self._by_node[position]:
            trace, results = self._operations.trace, {}
            outputs, inputs = trace.sizes.layouts[position], trace.sizes.input_layouts[position]
            grads = _torch.call(trace.nodes[position], list(map(arrived.get, range(len(outputs)))))
            for slot, layout in inputs.items():
                if (grad := grads[slot]) is not None:
                    fits = (grad.shape, grad.dtype, grad.device) == layout
                    results[slot] = grad if fits else unbroadcast(grad[None], layout)[0]
        else:
            results = self._operations[position].vjp({i: grad[None] for i, grad in arrived.items()}, list(operands))
            results = {slot: stack[0] for slot, stack in results.items()}
        for slot, stack in results.items():  # `add` written out, since a call costs as much as a small kernel
            below, output = operands[slot]
            stacks = self.pending[below]
            stacks[output] = stacks[output] + stack if output in stacks else stack
