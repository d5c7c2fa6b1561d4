"""The backward sweep that keeps samples apart: stacks in at the outputs, one block out per parameter."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from torch import Tensor

from backjac.blocks import Block, DenseBlock, add_blocks
from backjac.engine.graph.linearization import add_to
from backjac.engine.graph.operations import Layer, Stacks, unbroadcast
from backjac.engine.graph.steps import Step, Value
from backjac.engine.samples.plan import Plan, Split
from backjac.engine.samples.sample_index import SampleIndex
from backjac.engine.samples.splits import by_entries, split


class Sweep:
    """One pass over a `Plan`. An owned step passes on a stack ``[V, *shape]``, and a shared one a block.

    A step is visited once all its consumers have been, those nearest to a target first, so that each parameter's
    block is handed out, and can be dropped, as early as possible.

    Args:
        plan: The graph and its routes.
        driven: Owned steps that autograd itself is running. The sweep sends nothing to them, and the caller
            brings their stacks to `visit`.
    """

    def __init__(self, plan: Plan, driven: Collection[Step] = ()) -> None:
        self.plan, self._driven, self._targets = plan, driven, set(plan.graph.targets)
        self._stacks: dict[Step, Stacks] = {}
        self._blocks: dict[Step, dict[int, list[Block]]] = {}
        self._ready: list[tuple[int, int, Step]] = []
        self._tickets = itertools.count()
        self._waiting = Counter(value.step for step in plan.graph.steps for value in self.operands(step).values())

    def run(self, roots: Mapping[Value, tuple[Tensor, SampleIndex]]) -> Iterator[tuple[Step, Block | Tensor]]:
        """Sweep from the roots. Yields each target that is reached: a block if it is shared, else its stack."""
        for value, (stack, owners) in roots.items():
            self._deliver(value, unbroadcast(stack, value.layout), owners)
        for step in dict.fromkeys(root.step for root in self.plan.graph.roots if root):
            self._schedule(step)
        yield from self.drain()

    def drain(self) -> Iterator[tuple[Step, Block | Tensor]]:
        """The main loop: visit every step that is ready."""
        while self._ready:
            step = heapq.heappop(self._ready)[2]
            if step in self.plan.owners:
                stacks = self._stacks.pop(step, {})
                if stacks and step in self._targets:
                    yield step, stacks[0]
                self.visit(step, stacks)
            else:
                blocks = {output: add_blocks(parts) for output, parts in self._blocks.pop(step, {}).items()}
                if blocks and step in self._targets:
                    yield step, blocks[0]
                self._visit_shared(step, blocks)

    def operands(self, step: Step) -> dict[int, Value]:
        """Those that this sweep serves."""
        slots = self.plan.routes.get(step)
        if slots is None and step not in self.plan.origins:
            return {}
        return {
            slot: value
            for slot, value in step.operands
            if (value.layout.shape.numel() if slots is None else slot in slots) and value.step not in self._driven
        }

    def visit(self, step: Step, stacks: Stacks) -> None:
        """Carry the stacks of an owned step to its operands."""
        operands, operation, routes = self.operands(step), self.plan.operations[step], self.plan.routes[step]
        stacks = {output: stack for output, stack in stacks.items() if output in self.plan.owners[step]}
        if stacks:
            carried = {slot: route for slot in operands if isinstance(route := routes[slot], SampleIndex)}
            for slot, stack in operation.vjp(stacks, list(carried)).items() if carried else ():
                self._deliver(operands[slot], stack, carried[slot])
            for how in {route for slot in operands if isinstance(route := routes[slot], Split)}:
                slots = [slot for slot in operands if routes[slot] is how]
                for slot, block in split(how, operation, stacks, self.plan.owners[step], slots).items():
                    self._deliver_block(operands[slot], block)
        self._release(operands)

    def _visit_shared(self, step: Step, blocks: Mapping[int, Block]) -> None:
        operands = self.operands(step)
        if blocks and operands:
            for slot, block in self._vjp_blocks(step, blocks, list(operands)).items():
                self._deliver_block(operands[slot], block)
        self._release(operands)

    def _vjp_blocks(self, step: Step, blocks: Mapping[int, Block], slots: list[int]) -> Mapping[int, Block]:
        """Across a shared step, each sample of each column is a column of its own."""
        operation, samples = self.plan.operations[step], self.plan.samples
        if 0 in blocks and (factored := operation.vjp_block(blocks[0])):
            return {0: factored}
        stacks = {i: unbroadcast(block.dense().flatten(0, 1), step.layouts[i]) for i, block in blocks.items()}
        results: dict[int, Block] = {}
        if isinstance(operation, Layer):
            by_row = operation.blocks(stacks, list(filter(operation.is_parameter, slots)))
            results = {slot: block.spread(samples) for slot, block in by_row.items()}
        pulled = operation.vjp(stacks, [slot for slot in slots if slot not in results])
        return results | {slot: DenseBlock(stack.unflatten(0, (-1, samples))) for slot, stack in pulled.items()}

    def _deliver(self, value: Value, stack: Tensor, owners: SampleIndex) -> None:
        if value.step in self.plan.owners:
            add_to(self._stacks, value, stack)
        else:
            self._deliver_block(value, by_entries(stack, owners))

    def _deliver_block(self, value: Value, block: Block) -> None:
        if value.step in self.plan.owners:  # a batch of one, or a coupling that the plan was told to let pass
            add_to(self._stacks, value, unbroadcast(block.total(), value.layout))
        else:
            self._blocks.setdefault(value.step, {}).setdefault(value.output, []).append(block)

    def _release(self, operands: Mapping[int, Value]) -> None:
        for value in operands.values():
            self._waiting[value.step] -= 1
            self._schedule(value.step)

    def _schedule(self, step: Step) -> None:
        if not self._waiting[step]:
            heapq.heappush(self._ready, (step.height, next(self._tickets), step))
