"""A head that runs in checkpointed chunks never holds ``[tokens, vocabulary]`` for the whole batch. Nor does a sweep.

The stacks of each chunk's logits are recipes. They are run where the product narrows them to the hidden states, and
again for a few samples at a time when the head's block is reduced.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container
from typing import Any

from torch import Tensor

from backjac.engine import ops
from backjac.engine.graph.steps import Graph
from backjac.engine.graph.sweep import Operations, Sweep
from backjac.engine.samples.program import Program


class Deferred:
    """A stack of ``columns`` vectors that is not kept: ``make`` computes it again whenever it is needed."""

    def __init__(self, make: Callable[[], Tensor], columns: int) -> None:
        self.make, self._columns = make, columns

    def __len__(self) -> int:
        return self._columns

    def __add__(self, other: Tensor | Deferred) -> Deferred:
        return Deferred(lambda: self.make() + forced(other), len(self))

    __radd__ = __add__


def forced(stack: Any) -> Any:
    return stack.make() if isinstance(stack, Deferred) else stack


def chunks_of_heads(graph: Graph) -> dict[int, int]:
    """Maps each step that makes or normalises logits in checkpointed chunks to its chunk's product, by position."""
    wiring, nodes = graph.wiring, graph.trace.nodes
    tops = {root[0] for root in wiring.roots if root}
    tops.update(position for position, each in enumerate(wiring.types) if each.op in ops.NORMALIZERS)
    chains = [ops.down_to_product(nodes[top]) for top in tops if len(tops) > 1 and ops.is_recomputed_head(nodes[top])]
    if len({chain[-1] for chain in chains}) < 2:
        return {}
    positions = {node: position for position, node in enumerate(nodes) if wiring.types[position].output is None}
    return {positions[node]: positions[chain[-1]] for chain in chains if chain[-1] in positions for node in chain}


class DeferringSweep(Sweep):
    """A sweep that sends a `Deferred`, in place of a stack, to the ``head_steps``, which have logits."""

    def __init__(self, operations: Operations, program: Program, head_steps: Container[int]) -> None:
        super().__init__(operations, program.carried, program.stops)
        self._head_steps = head_steps

    def _carry(self, position: int, arrived: dict[int, Any]) -> None:
        operands = self._routes[position]
        if not any(below in self._head_steps for below, _ in operands.values()):
            return super()._carry(position, {output: forced(stack) for output, stack in arrived.items()})
        columns = len(next(iter(arrived.values())))
        for slot, source in operands.items():
            stack: Any = Deferred(functools.partial(self._pull, position, arrived, slot), columns)
            self.add(source, stack if source[0] in self._head_steps else stack.make())
        return None

    def _pull(self, position: int, arrived: dict[int, Any], slot: int) -> Tensor:
        operation = self._operations[position]
        self._operations.clear()  # it keeps what it has read of the checkpoint
        return operation.vjp({output: forced(stack) for output, stack in arrived.items()}, [slot])[slot]
