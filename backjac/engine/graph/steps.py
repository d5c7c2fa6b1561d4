"""The part of an autograd graph that lies between some tensors and others."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import Tensor

from backjac import _torch
from backjac._torch import Edge, Layout, Node
from backjac.engine.graph.structure import Place
from backjac.engine.graph.trace import MODULE_LABEL, Trace, describe
from backjac.engine.ops import Op, Rebuilt
from backjac.errors import ModifiedValueError, UnsupportedError


class Value(NamedTuple):
    """One output of a step."""

    step: Step
    output: int

    @property
    def layout(self) -> Layout:
        return self.step.layouts[self.output]


class Step(NamedTuple):
    """One operation: a live node, with all that is known of its position. `Wiring` explains the properties."""

    trace: Trace
    position: int

    @property
    def node(self) -> Node:
        return self.trace.nodes[self.position]

    @property
    def kind(self) -> str:
        return self.trace.wiring.types[self.position].kind

    @property
    def op(self) -> type[Op]:
        return self.trace.wiring.types[self.position].op

    @property
    def layouts(self) -> list[Layout]:
        return self.trace.sizes.layouts[self.position]

    @property
    def input_layouts(self) -> dict[int, Layout]:
        return self.trace.sizes.input_layouts[self.position]

    @property
    def inputs(self) -> list[Value | None]:
        return [_value(self.trace, source) for source in self.trace.wiring.inputs[self.position]]

    @property
    def operands(self) -> list[tuple[int, Value]]:
        """The slots that lead to a target, with their values."""
        sources = self.trace.wiring.operands[self.position]
        return [(slot, Value(Step(self.trace, position), output)) for slot, (position, output) in sources.items()]

    @property
    def used(self) -> set[int]:
        return self.trace.wiring.used[self.position]

    @property
    def height(self) -> int:
        return self.trace.wiring.heights[self.position]

    @property
    def rebuilt(self) -> bool:
        return self.position in self.trace.wiring.rebuilt

    @property
    def is_linear(self) -> bool:
        """Whether the step is a linear function of its `operands`."""
        return self.op.is_linear(self)

    def describe(self) -> str:
        """The operation and its module, for messages: the nearest module at or below it, or else the nearest above."""
        kind = _torch.kind_of(self.node) if self.op is Rebuilt else self.kind
        if (description := describe(self.node, kind)) != kind:
            return description
        above = {self}
        for step in (Step(self.trace, position) for position in reversed(range(self.position))):
            if any(value.step in above for _, value in step.operands):
                if label := step.node.metadata.get(MODULE_LABEL):
                    return f"{kind} in or before {label}"
                above.add(step)
        return kind


def _value(trace: Trace, source: Place | None) -> Value | None:
    return source and Value(Step(trace, source[0]), source[1])


class Graph:
    """The steps on the paths from ``roots`` down to ``targets``.

    Args:
        roots: The tensors to be differentiated.
        targets: The tensors that they are differentiated by: leaves or intermediate values.
        stop: Tensors whose own history is left out, so that derivatives by them are partial ones.
        plain: Write out the fused operations that have no (or a wrong) second derivative.
        rules: Whether a layer that the user registered is one step, or the operations inside it.
    """

    _without_tensors: list[int] | None = None  # once `check_intact` has looked: the steps where a hook may hold them

    def __init__(
        self,
        roots: Sequence[Edge],
        targets: Sequence[Tensor | Edge],
        stop: Collection[Edge] = (),
        plain: bool = False,
        rules: bool = True,
    ) -> None:
        self.trace = Trace(roots, targets, stop, plain, rules)
        self.wiring = self.trace.wiring

    @functools.cached_property
    def steps(self) -> list[Step]:
        """All steps, from the roots down: each comes before the steps that made its inputs."""
        return [Step(self.trace, position) for position in range(len(self.trace.nodes))]

    @functools.cached_property
    def roots(self) -> list[Value | None]:
        """The value of each root; None if it depends on no target."""
        return [_value(self.trace, source) for source in self.wiring.roots]

    @functools.cached_property
    def targets(self) -> list[Step | None]:
        """The step of each target; None if no root depends on it."""
        return [None if position is None else Step(self.trace, position) for position in self.wiring.targets]

    @functools.cached_property
    def is_checkpointed(self) -> bool:
        """Whether some step saved its tensors through saved-tensor hooks, as in a checkpoint."""
        positions = self.wiring.saving if self._without_tensors is None else self._without_tensors
        return any(_torch.has_saved_tensor_hooks(self.trace.nodes[position]) for position in positions)

    def check_intact(self) -> None:
        """Raise if a tensor that some step saved has been freed or changed in place, or cannot be recomputed."""
        nodes, without_tensors = self.trace.nodes, []
        for position in self.wiring.saving:
            try:
                if not _torch.stored_tensors(nodes[position]):
                    without_tensors.append(position)
            except (ModifiedValueError, UnsupportedError) as error:
                raise type(error)(f"Cannot differentiate {Step(self.trace, position).describe()}. {error}") from error
        self._without_tensors = without_tensors
