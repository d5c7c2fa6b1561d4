"""The backward sweep that keeps samples apart: stacks in at the outputs, one block out per parameter."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from backjac._torch import checkpoints
from backjac.blocks import Block, DenseBlock, add_blocks, deferred_rows
from backjac.engine.graph.structure import Place
from backjac.engine.graph.sweep import Sweep, may_call_nodes, served_by_node
from backjac.engine.ops import Layer, Stacks, unbroadcast
from backjac.engine.samples.deferred import Deferred, DeferringSweep, forced
from backjac.engine.samples.plan import Plan
from backjac.engine.samples.routes import Split
from backjac.engine.samples.sample_index import SampleIndex
from backjac.engine.samples.splits import by_entries, row_owners

Reached = Iterator[tuple[int, Block | Tensor]]  #: targets by position, each with its block, or its stack if it is owned


class Shortcut(Protocol):
    """Takes over some steps from a sweep, and itself reduces the blocks of their parameters. See `Replay`."""

    steps: dict[int, Any]  #: the steps that it offers to take, by position
    missing: dict[int, Tensor]  #: by position, the parameters whose blocks have not been made yet

    def visit(self, position: int, grad: Tensor) -> tuple[Stacks, Any] | None:
        """Take over one step. Returns its operands' stacks by slot and a result of its own, or None to decline."""


class BlockSweep:
    """One run of a `Program`. Its `Sweep` carries the stacks between owned steps, and stops where blocks are involved.

    Each parameter's block is handed out, and can be dropped, as early as possible. Steps are named by their positions.

    Args:
        plan: The graph and its routes.
        beside_autograd: Whether autograd's own pass supplies the stacks of the hooked steps, through `run_from`.
        is_single: Whether `run` will get a single column.
    """

    def __init__(self, plan: Plan, beside_autograd: bool = False, is_single: bool = False) -> None:
        self.program = program = plan.program(beside_autograd)
        self._graph, self._owners, self._samples = plan.graph, plan.routing.owners, plan.samples
        self._operations = plan.operations
        self._routes = plan.routing.routes
        self._waiting = program.consumers.copy()
        self._heads = heads = plan.chunks_of_heads
        if is_single and program.by_node is None:
            program.by_node = served_by_node(plan.graph.trace, program.carried)
        self._by_node = program.by_node if is_single and not heads and may_call_nodes(plan.graph) else None
        if heads:
            self._sweep: Sweep = DeferringSweep(plan.operations, program, heads)
        else:
            self._sweep = Sweep(plan.operations, program.carried, program.stops, self._by_node or ())

    def run(self, roots: Iterable[tuple[Place, Any, SampleIndex]], shortcut: Shortcut | None = None) -> Reached:
        """Sweep from ``roots``, each a place, a stack ``[V, *shape]`` and its owners. Yields the targets reached."""
        for source, stack, owners in roots:
            if not (isinstance(stack, Deferred) and source[0] in self._heads):
                stack = unbroadcast(forced(stack), self._graph.trace.sizes.layouts[source[0]][source[1]])
            self._send_stack(source, stack, owners)
        if self._graph.is_checkpointed:
            return self._visit(self._region_by_region())
        return self._visit(self._without_shortcut(shortcut) if shortcut and shortcut.steps else self.program.order)

    def run_from(self, position: int, stacks: Stacks) -> Reached:
        """Visit a hooked step, and each step below it that then waits for no other."""
        self._sweep.pending[position] = stacks
        return self._visit(self._completed_by(position))

    def _region_by_region(self) -> Iterator[int]:
        """The program's order. Dropping the operations after each step keeps one checkpointed region in memory."""
        for position in self.program.order:
            yield position
            self._operations.clear()
        checkpoints.forget()

    def _without_shortcut(self, shortcut: Shortcut) -> Iterator[int]:
        """The program's order, without the steps that the shortcut takes."""
        pending, carried = self._sweep.pending, self.program.carried
        for position in self.program.order:
            is_offered = position in shortcut.steps and position in pending
            if is_offered and (passed := shortcut.visit(position, pending[position][0])):
                del pending[position]
                for slot, stack in passed[0].items():
                    self._sweep.add(carried[position][slot], stack)
            else:
                yield position

    def _completed_by(self, position: int) -> Iterator[int]:
        ready, waiting, instructions = [position], self._waiting, self.program.instructions
        while ready:
            yield (position := heapq.heappop(ready))
            for below, _ in instructions[position].operands.values() if position in instructions else ():
                waiting[below] -= 1
                if not waiting[below]:
                    heapq.heappush(ready, below)

    def _visit(self, positions: Iterable[int]) -> Reached:
        targets, instructions = self.program.targets, self.program.instructions
        for position, arrived in self._sweep.run(positions):
            if is_shared := position not in self._owners:
                for output, parts in arrived.items():
                    arrived[output] = parts[0] if len(parts) == 1 else add_blocks(parts)
            elif self._by_node:
                arrived = {output: grad[None] for output, grad in arrived.items()}
            if position in targets:
                yield position, forced(arrived[0])
            if position in instructions:
                (self._pass_on if is_shared else self._split)(position, arrived)

    def _split(self, position: int, stacks: Stacks) -> None:
        """Split the stacks of an owned step by sample, and send the blocks to its shared operands."""
        instruction, operation = self.program.instructions[position], self._operations[position]
        is_deferred = position in self._heads and list(instruction.splits) == [Split.LAYER] and not instruction.entries
        if self._heads and not is_deferred:
            stacks = {output: forced(stack) for output, stack in stacks.items()}
        if instruction.entries:
            for slot, stack in operation.vjp(stacks, instruction.entries).items():
                owners = cast(SampleIndex, self._routes[position][slot])
                self._send_stack(instruction.operands[slot], stack, owners)
        if is_deferred:
            blocks = {slot: self._deferred_block(position, stacks[0], slot) for slot in instruction.splits[Split.LAYER]}
        else:
            blocks = instruction.blocks(operation, stacks, self._owners[position])
        for slot, block in blocks.items():
            for view in instruction.crossed.get(slot, ()):
                block = self._vjp_blocks(view, {0: block}, [0])[0]
            self._send_block(instruction.operands[slot], block)

    def _deferred_block(self, position: int, stack: Tensor | Deferred, slot: int) -> Block:
        """The block of a head's weight for one chunk, whose logits are recomputed only when it is reduced."""
        operations, transposed = self._operations, self.program.instructions[position].transposed

        def by_row() -> Block:
            layer = cast(Layer, operations[position])
            operations.clear()
            return layer.blocks({0: forced(stack)}, [slot], transposed)[slot]

        binding = cast(Layer, operations[position]).binding
        rows = row_owners(self._owners[position][0], binding.rows, binding.shape.numel())
        return deferred_rows(by_row, rows.each([binding.rows], torch.device("cpu")), self._samples)

    def _pass_on(self, position: int, blocks: dict[int, Block]) -> None:
        """Carry the blocks of a shared step on to its operands."""
        if operands := self.program.instructions[position].operands:
            for slot, block in self._vjp_blocks(position, blocks, list(operands)).items():
                self._send_block(operands[slot], block)

    def _vjp_blocks(self, position: int, blocks: Mapping[int, Block], slots: list[int]) -> Mapping[int, Block]:
        """Jᵀ of a shared step, applied to blocks. Unless they stay factored, they are swept as V * N columns."""
        operation, samples = self._operations[position], self._samples
        if 0 in blocks and (factored := operation.vjp_block(blocks[0])):
            return {slots[0]: factored}
        stacks = {i: unbroadcast(block.dense().flatten(0, 1), operation.outputs[i]) for i, block in blocks.items()}
        results: dict[int, Block] = {}
        if isinstance(operation, Layer):
            by_row = operation.blocks(stacks, list(filter(operation.is_parameter, slots)))
            results = {slot: block.spread(samples) for slot, block in by_row.items()}
        others = operation.vjp(stacks, [slot for slot in slots if slot not in results])
        return results | {slot: DenseBlock(stack.unflatten(0, (-1, samples))) for slot, stack in others.items()}

    def _send_stack(self, source: Place, stack: Tensor, owners: SampleIndex) -> None:
        position, output = source
        if position not in self._owners:
            self._send_block(source, by_entries(stack, owners))
        elif output in self._owners[position]:
            self._sweep.add(source, stack[0] if self._by_node else stack)

    def _send_block(self, source: Place, block: Block) -> None:
        position, output = source
        if position in self._owners:  # a batch of one, or a coupling that the plan was told to let pass
            stack = unbroadcast(block.total(), self._graph.trace.sizes.layouts[position][output])
            self._send_stack(source, stack, next(iter(self._owners[position].values())))
            return
        parts: list[Block] = self._sweep.pending[position].setdefault(output, [])
        if not isinstance(block, DenseBlock):
            parts.append(block)
        elif parts and isinstance(parts[0], DenseBlock):  # at once, or a weight that is used in a loop piles them up
            parts[0] = add_blocks([parts[0], block])
        else:
            parts.insert(0, block)
