"""The part of an autograd graph that lies between some tensors and others."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from backjac.engine import _torch
from backjac.engine._torch import Edge, Layout, Node
from backjac.engine.graph import fused, kinds
from backjac.engine.graph.rule import Rule
from backjac.engine.graph.table import rule_of
from backjac.errors import ModifiedValueError, UnsupportedError


class Value(NamedTuple):
    """One output of a step."""

    step: Step
    output: int

    @property
    def layout(self) -> Layout:
        return self.step.layouts[self.output]


class Step:
    """One operation. Steps point only at their inputs, so a graph is freed without the garbage collector.

    Attributes:
        node: Autograd's node.
        kind: The operation's name, as in `table`.
        inputs: Per operand ("slot"), where it came from; None if it leads to no target.
        used: The outputs that lead to a root.
        height: The length of the longest path to a target.
        rebuilt: Whether the step is part of a fused operation written out, which autograd itself never runs.
    """

    def __init__(self, node: Node, kind: str, rebuilt: bool = False) -> None:
        self.node, self.kind, self.rebuilt = node, kind, rebuilt
        self.inputs: list[Value | None] = []
        self.used: set[int] = set()
        self.height = -1

    @property
    def rule(self) -> Rule:
        return rule_of(self.kind)

    @functools.cached_property
    def layouts(self) -> list[Layout]:
        return _torch.layouts(self.node)

    @property
    def operands(self) -> list[tuple[int, Value]]:
        """The slots that lead to a target, with their values."""
        return [(slot, value) for slot, value in enumerate(self.inputs) if value is not None]

    @property
    def is_linear(self) -> bool:
        """Whether the step is a linear function of its `operands`."""
        return self.rule.is_linear(self)

    def saved_any(self, tensors: Sequence[Tensor]) -> bool:
        """Whether the step saved one of ``tensors``, in whatever shape."""
        return any(
            own.numel() == tensor.numel() and own.layout == tensor.layout and own.data_ptr() == tensor.data_ptr() != 0
            for own in (_torch.stored_tensors(self.node) if tensors and self.kind != kinds.TARGET else ())
            for tensor in tensors
        )

    def describe(self) -> str:
        """For error messages: the operation, and the module that it ends, or else follows."""
        for distance, node in enumerate(walk([self.node])):
            if label := node.metadata.get(MODULE_LABEL):
                return f"{self.kind} {'after' if distance else 'in'} {label}"
        return self.kind


MODULE_LABEL = "backjac.module"  #: the key in ``node.metadata`` of the name of the module that returned the tensor


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    """Every node reachable from ``nodes``, nearest first."""
    queue = list(dict.fromkeys(nodes))
    seen = {None, *queue}
    for node in queue:
        yield node
        for child, _ in node.next_functions:
            if child not in seen:
                seen.add(child)
                queue.append(child)


class Graph:
    """The steps on the paths from ``roots`` down to ``targets``.

    Args:
        roots: The tensors to be differentiated.
        targets: The tensors that they are differentiated by: leaves or intermediate values.
        stop: Tensors whose own history is left out, so that derivatives by them are partial ones.
        plain: Write out the fused operations that have no (or a wrong) second derivative.
        rules: Whether a layer that the user registered is one step, or the operations inside it.

    Attributes:
        steps: Each before the steps that made its inputs.
        roots: The value of each root; None if it depends on no target.
        targets: The step of each target; None if no root depends on it.
    """

    def __init__(
        self,
        roots: Sequence[Edge],
        targets: Sequence[Edge],
        stop: Collection[Edge] = (),
        plain: bool = False,
        rules: bool = True,
    ) -> None:
        builder = _Builder(targets, stop, plain, rules)
        values = [builder.value(root) for root in roots]
        self.steps = _pruned(builder.finish())
        self.roots = [value if value and value.step.height >= 0 else None for value in values]
        self.targets = [builder.steps.get(target) for target in targets]

    def check_intact(self) -> None:
        """Raise if a tensor that some step saved has been freed or changed in place, or cannot be recomputed."""
        for step in self.steps:
            try:
                for _ in _torch.stored_tensors(step.node):
                    pass
            except (ModifiedValueError, UnsupportedError) as error:
                raise type(error)(f"Cannot differentiate {step.describe()}. {error}") from error


class _Builder:
    """Discovers steps with a work list, since graphs are deeper than Python's stack."""

    def __init__(self, targets: Sequence[Edge], stop: Collection[Edge], plain: bool, rules: bool) -> None:
        self.targets, self.stop, self.plain, self.rules = set(targets), set(stop), plain, rules
        self.steps: dict[Node | Edge, Step] = {}
        self.todo: list[tuple[Step, Sequence[Edge], Collection[Edge] | None]] = []

    def value(
        self, edge: Edge, rebuilt_from: Collection[Edge] | None = None, below_target: bool = False
    ) -> Value | None:
        node, output = edge
        if node is not None and edge in self.targets and not below_target:
            if edge not in self.steps:
                step = self.steps[edge] = Step(node, kinds.TARGET)
                step.layouts = [_torch.layouts(node)[output]]
                goes_on = len(self.targets) > 1 and node.next_functions
                self.todo.append((step, [edge] if goes_on else [], None))
            self.steps[edge].used.add(0)
            return Value(self.steps[edge], 0)
        if node is None or edge in self.stop:
            return None
        if node not in self.steps:
            self._add(node, None if rebuilt_from is None or edge in rebuilt_from else rebuilt_from)
        self.steps[node].used.add(output)
        return Value(self.steps[node], output)

    def _add(self, node: Node, rebuilt_from: Collection[Edge] | None) -> None:
        step = self.steps[node] = Step(node, _torch.kind_of(node), rebuilt_from is not None)
        edges = node.next_functions
        if step.kind == kinds.REGISTERED_CALL and not self.rules:
            step.kind, edges = "Clone", edges[:1]
        elif step.rule.edges:
            edges = step.rule.edges(node)
        elif step.rule.factors and _has_sparse_factor(node):
            step.kind = f"Sparse{step.kind}"  # a name that no rule for dense products applies to
        elif outputs := fused.rebuild(node, step.rule, self.plain):
            step.kind, edges, rebuilt_from = kinds.REBUILT, [_torch.edge_of(output) for output in outputs], set(edges)
        if step.rule.refusal:
            raise UnsupportedError(step.rule.refusal.format(step.describe()))
        self.todo.append((step, edges, rebuilt_from))

    def finish(self) -> list[Step]:
        """All steps, each before the steps that made its inputs."""
        while self.todo:
            step, edges, rebuilt_from = self.todo.pop()
            step.inputs = [self.value(edge, rebuilt_from, step.kind == kinds.TARGET) for edge in edges]
        consumers = Counter(value.step for step in self.steps.values() for value in step.inputs if value)
        order = [step for step in self.steps.values() if not consumers[step]]
        for step in order:
            for value in filter(None, step.inputs):
                consumers[value.step] -= 1
                if not consumers[value.step]:
                    order.append(value.step)
        return order


def _pruned(order: list[Step]) -> list[Step]:
    for step in reversed(order):
        step.inputs = [value if value and value.step.height >= 0 else None for value in step.inputs]
        heights = [value.step.height + 1 for value in step.inputs if value]
        step.height = max(heights, default=0 if step.kind == kinds.TARGET else -1)
    return [step for step in order if step.height >= 0]


def _has_sparse_factor(node: Node) -> bool:
    with contextlib.suppress(ModifiedValueError):  # `check_intact` reports it, with the step's name
        return any(tensor.layout != torch.strided for tensor in _torch.stored_tensors(node))
    return False
