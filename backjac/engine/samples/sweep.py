"""The backward sweep that keeps samples apart: stacks in at the outputs, one block out per parameter."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Mapping

from torch import Tensor

from backjac._torch import checkpoints
from backjac.blocks import Block, DenseBlock, add_blocks
from backjac.engine.graph.steps import Step
from backjac.engine.graph.structure import Source
from backjac.engine.ops import Layer, Stacks, unbroadcast
from backjac.engine.samples.plan import Plan
from backjac.engine.samples.program import Program
from backjac.engine.samples.sample_index import SampleIndex
from backjac.engine.samples.splits import by_entries


class Sweep:
    """One run of a `Program`. An owned step passes on a stack ``[V, *shape]``, and a shared one a block.

    A step is visited as soon as all its consumers have been, so that each parameter's block is handed out, and can be
    dropped, as early as possible. Steps are named by their positions.

    Args:
        plan: The graph and its routes.
        beside_autograd: The caller brings the stacks of the program's hooked steps to `visit`.
    """

    def __init__(self, plan: Plan, beside_autograd: bool = False) -> None:
        self.program = Program.of(plan, beside_autograd)
        self._trace, self._owners, self._samples = plan.graph.trace, plan.routing.owners, plan.samples
        self._operations, self._waiting = plan.operations, self.program.consumers.copy()
        self._stacks: dict[int, Stacks] = {}
        self._blocks: dict[int, dict[int, list[Block]]] = {}
        self._ready: list[int] = []
        self._is_checkpointed = not beside_autograd and plan.graph.is_checkpointed

    def run(self, roots: Mapping[Source, tuple[Tensor, SampleIndex]]) -> Iterator[tuple[int, Block | Tensor]]:
        """Sweep from the roots. Yields each target that is reached: a block if it is shared, else its stack."""
        for source, (stack, owners) in roots.items():
            self._send_stack(source, unbroadcast(stack, self._trace.sizes.layouts[source[0]][source[1]]), owners)
        self._ready = sorted({root[0] for root in self._trace.wiring.roots if root and not self._waiting[root[0]]})
        return self.drain()

    def drain(self) -> Iterator[tuple[int, Block | Tensor]]:
        """The main loop: visit every step that is ready."""
        targets, instructions = self.program.targets, self.program.instructions
        while self._ready:
            position = heapq.heappop(self._ready)
            if position in self._owners:
                stacks = self._stacks.pop(position, {})
                if stacks and position in targets:
                    yield position, stacks[0]
                if position in instructions:
                    self.visit(position, stacks)
            else:
                arrived = self._blocks.pop(position, {})
                blocks = {i: parts[0] if len(parts) == 1 else add_blocks(parts) for i, parts in arrived.items()}
                if blocks and position in targets:
                    yield position, blocks[0]
                if position in instructions:
                    self._visit_shared(position, blocks)
            if self._is_checkpointed:  # hold no more than the region that the sweep is in
                self._operations.clear()
        if self._is_checkpointed:
            checkpoints.forget()

    def visit(self, position: int, stacks: Stacks) -> dict[int, Block]:
        """Carry the stacks of an owned step to its operands. Returns the blocks that it sent, by slot."""
        instruction = self.program.instructions[position]
        operands, carried = instruction.operands, instruction.carried
        sent: dict[int, Block] = {}
        if stacks:
            operation = self._operations[Step(self._trace, position)]
            if carried:
                for slot, stack in operation.vjp(stacks, list(carried)).items():
                    self._send_stack(operands[slot], stack, carried[slot])
            if instruction.splits:
                sent = instruction.blocks(operation, stacks, self._owners[position])
            for slot, block in sent.items():
                for view in instruction.crossed.get(slot, ()):
                    block = sent[slot] = self._vjp_blocks(view, {0: block}, [0])[0]
                self._send_block(operands[slot], block)
        self._release(operands)
        return sent

    def _visit_shared(self, position: int, blocks: Mapping[int, Block]) -> None:
        operands = self.program.instructions[position].operands
        if blocks and operands:
            for slot, block in self._vjp_blocks(position, blocks, list(operands)).items():
                self._send_block(operands[slot], block)
        self._release(operands)

    def _vjp_blocks(self, position: int, blocks: Mapping[int, Block], slots: list[int]) -> Mapping[int, Block]:
        """Across a shared step, each sample of each column is a column of its own."""
        step, samples = Step(self._trace, position), self._samples
        operation = self._operations[step]
        if 0 in blocks and (factored := operation.vjp_block(blocks[0])):
            return {slots[0]: factored}
        stacks = {i: unbroadcast(block.dense().flatten(0, 1), step.layouts[i]) for i, block in blocks.items()}
        results: dict[int, Block] = {}
        if isinstance(operation, Layer):
            by_row = operation.blocks(stacks, list(filter(operation.is_parameter, slots)))
            results = {slot: block.spread(samples) for slot, block in by_row.items()}
        others = operation.vjp(stacks, [slot for slot in slots if slot not in results])
        return results | {slot: DenseBlock(stack.unflatten(0, (-1, samples))) for slot, stack in others.items()}

    def _send_stack(self, source: Source, stack: Tensor, owners: SampleIndex) -> None:
        position, output = source
        if position not in self._owners:
            self._send_block(source, by_entries(stack, owners))
        elif output in self._owners[position]:
            stacks = self._stacks.setdefault(position, {})
            stacks[output] = stacks[output] + stack if output in stacks else stack

    def _send_block(self, source: Source, block: Block) -> None:
        position, output = source
        if position in self._owners:  # a batch of one, or a coupling that the plan was told to let pass
            stack = unbroadcast(block.total(), self._trace.sizes.layouts[position][output])
            self._send_stack(source, stack, next(iter(self._owners[position].values())))
            return
        parts = self._blocks.setdefault(position, {}).setdefault(output, [])
        if not isinstance(block, DenseBlock):
            parts.append(block)
        elif parts and isinstance(parts[0], DenseBlock):  # at once, or a weight that is used in a loop piles them up
            parts[0] = add_blocks([parts[0], block])
        else:
            parts.insert(0, block)

    def _release(self, operands: Mapping[int, Source]) -> None:
        waiting = self._waiting
        for position, _ in operands.values():
            waiting[position] -= 1
            if not waiting[position]:
                heapq.heappush(self._ready, position)
