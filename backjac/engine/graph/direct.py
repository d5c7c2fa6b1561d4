"""Operations whose products are so simple that calling their nodes would cost more than computing them."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from backjac._torch import Layout, option, saved
from backjac.blocks import Block, StackedBlock
from backjac.engine.graph.operations import Operation, aligned, expanded, shaped, unbroadcast
from backjac.engine.graph.rule import Stacks, StepLike


class Identity(Operation):
    """Output i is operand i."""

    @staticmethod
    def serves(step: StepLike) -> bool:
        return True

    def vjp(self, stacks: Stacks, slots: Sequence[int]) -> Stacks:
        return {slot: unbroadcast(stacks[slot], self.inputs[slot]) for slot in slots if slot in stacks}

    def jvp(self, stacks: Stacks) -> Stacks:
        return {slot: unbroadcast(stack, self.outputs[slot]) for slot, stack in stacks.items()}


class Reshape(Operation):
    """A view, a copy or a cast."""

    def vjp(self, stacks: Stacks, slots: Sequence[int]) -> Stacks:
        return self._into(stacks[0], self.inputs[0])

    def jvp(self, stacks: Stacks) -> Stacks:
        return self._into(stacks[0], self.outputs[0])

    def vjp_block(self, block: Block) -> Block | None:
        return block.reshaped(self.inputs[0].shape) if block.device == self.inputs[0].device else None

    def _into(self, stack: Tensor, layout: Layout) -> Stacks:
        stack = shaped(stack, layout.shape)
        fits = stack.dtype is layout.dtype and stack.device == layout.device
        return {0: stack if fits else stack.to(layout.device, layout.dtype)}


class Copy(Operation):
    """``buffer.copy_(x)`` into a new buffer, as autocast does with the weights of a recurrent layer."""

    @staticmethod
    def serves(step: StepLike) -> bool:
        operands, output = step.input_layouts, step.layouts[0]
        return Operation.serves(step) and [*operands] == [1] and operands[1][::2] == output[::2]  # shape and device

    def vjp_block(self, block: Block) -> Block:
        return block


class Permutation(Operation):
    """The axes change places, as between a Linear layer and its weight."""

    @functools.cached_property
    def _order(self) -> list[int]:
        """For each axis of the output's stack, that of the operand's."""
        node, rank = self.step.node, len(self.outputs[0].shape)
        order = [dim % rank + 1 for dim in option(node, "dims", ())] or [*range(1, rank + 1)]
        if rank > 1 and option(node, "dims", None) is None:
            first, second = option(node, "dim0", 0), option(node, "dim1", -1)
            order[first], order[second] = order[second], order[first]
        return [0, *order]

    def vjp_unsummed(self, stacks: Stacks, slots: Sequence[int]) -> Stacks:
        return {0: stacks[0].permute([*map(self._order.index, range(len(self._order)))])}

    def jvp(self, stacks: Stacks) -> Stacks:
        return {0: stacks[0].permute(self._order)}

    def vjp_block(self, block: Block) -> Block | None:
        if self._order == sorted(self._order):
            return block
        of_experts = self._order == [0, 1, 3, 2] and isinstance(block, StackedBlock) and block.holds_matrices
        return block.transposed() if of_experts or self._order == [0, 2, 1] else None


class MatrixTranspose(Permutation):
    """``weight.t()``, which is so common that it has a shortcut."""

    @staticmethod
    def serves(step: StepLike) -> bool:
        return Operation.serves(step) and len(step.layouts[0].shape) == 2

    _order = [0, 2, 1]

    def jvp(self, stacks: Stacks) -> Stacks:
        return {0: stacks[0].mT}

    def vjp_block(self, block: Block) -> Block:
        return block.transposed()


class Selection(Operation):
    """``weights[e]``, as for one of several experts that are stored together."""

    def vjp_block(self, block: Block) -> Block | None:
        shape, node = self.inputs[0].shape, self.step.node
        if len(shape) < 2 or option(node, "dim") % len(shape):
            return None
        return StackedBlock({option(node, "index") % shape[0]: block}, shape[0])


class Sum(Operation):
    """``a + b``, as in a residual connection. Passing the stack on keeps its memory layout."""

    @staticmethod
    def serves(step: StepLike) -> bool:
        return Operation.serves(step) and option(step.node, "alpha", 1) == 1

    def vjp_unsummed(self, stacks: Stacks, slots: Sequence[int]) -> Stacks:
        return dict.fromkeys(slots, stacks[0])

    def jvp(self, stacks: Stacks) -> Stacks:
        output = self.outputs[0]
        terms = [aligned(stack, len(output.shape)) for stack in stacks.values()]
        return {0: expanded(functools.reduce(torch.add, terms), output)}


class Product(Operation):
    """``a * b``, as in a gate or a handwritten norm. The node would compute both gradients where one is asked for."""

    def __init__(self, step: StepLike) -> None:
        super().__init__(step)
        self._others: dict[int, Tensor | float] = {}

    def vjp_unsummed(self, stacks: Stacks, slots: Sequence[int]) -> Stacks:
        return {slot: stacks[0] * self._other(slot) for slot in slots}

    def jvp(self, stacks: Stacks) -> Stacks:
        output = self.outputs[0]
        terms = [aligned(stack, len(output.shape)) * self._other(slot) for slot, stack in stacks.items()]
        return {0: expanded(functools.reduce(torch.add, terms), output)}

    def _other(self, slot: int) -> Tensor | float:
        if slot not in self._others:
            node = self.step.node
            other = saved(node, ("other", "self")[slot]) if len(node.next_functions) > 1 else option(node, "other")
            self._others[slot] = other.to_dense() if isinstance(other, Tensor) else other
        return self._others[slot]
