"""Operations whose products are so simple that calling their nodes would cost more than computing them."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from backjac.blocks import Block
from backjac.engine._torch import Layout, option
from backjac.engine.graph.operations import Operation, Stacks, unbroadcast
from backjac.engine.graph.rule import Call


class Identity(Operation):
    """Output i is operand i."""

    @staticmethod
    def serves(step: Call) -> bool:
        return True

    def vjp(self, stacks: Stacks, slots: Sequence[int]) -> Stacks:
        return {slot: unbroadcast(stacks[slot], self.inputs[slot]) for slot in slots if slot in stacks}

    def jvp(self, stacks: Stacks) -> Stacks:
        return {slot: unbroadcast(stack, self.step.layouts[slot]) for slot, stack in stacks.items()}


class Reshape(Operation):
    """A view, a copy or a cast."""

    def vjp(self, stacks: Stacks, slots: Sequence[int]) -> Stacks:
        return self._into(stacks[0], self.inputs[0])

    def jvp(self, stacks: Stacks) -> Stacks:
        return self._into(stacks[0], self.step.layouts[0])

    def vjp_block(self, block: Block) -> Block | None:
        return block.reshaped(self.inputs[0].shape) if block.device == self.inputs[0].device else None

    def _into(self, stack: Tensor, layout: Layout) -> Stacks:
        return {0: unbroadcast(stack.reshape(len(stack), *layout.shape), layout)}


class MatrixTranspose(Operation):
    """What lies between a Linear layer and its weight."""

    @staticmethod
    def serves(step: Call) -> bool:
        return Operation.serves(step) and len(step.layouts[0].shape) == 2

    def vjp(self, stacks: Stacks, slots: Sequence[int]) -> Stacks:
        return self.jvp(stacks)

    def jvp(self, stacks: Stacks) -> Stacks:
        return {0: stacks[0].mT}

    def vjp_block(self, block: Block) -> Block:
        return block.transposed()


class Sum(Operation):
    """``a + b``, as in a residual connection. Passing the stack on keeps its memory layout."""

    @staticmethod
    def serves(step: Call) -> bool:
        return Operation.serves(step) and option(step.node, "alpha", 1) == 1

    def vjp_unsummed(self, stacks: Stacks, slots: Sequence[int]) -> Stacks:
        return dict.fromkeys(slots, stacks[0])

    def jvp(self, stacks: Stacks) -> Stacks:
        output = self.step.layouts[0]
        padding = (slice(None), *[None] * len(output.shape))
        terms = [stack[padding[: len(padding) + 1 - stack.dim()]] for stack in stacks.values()]
        total = functools.reduce(torch.add, terms)
        return {0: unbroadcast(total.expand(len(total), *output.shape), output)}
