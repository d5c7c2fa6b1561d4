"""What a step does to a stack of vectors: by a derivative class where one is bound, else by autograd's node."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from backjac.blocks import Block
from backjac.derivatives import Derivatives
from backjac.engine import _torch
from backjac.engine._torch import Layout
from backjac.engine.graph import kinds
from backjac.engine.graph.bindings import INPUT, Binding, bind
from backjac.engine.graph.steps import Step

Stacks = dict[int, Tensor]  #: ``[V, *shape]`` for some of a step's slots or outputs. A missing entry is zero.


def unbroadcast(stack: Tensor, layout: Layout) -> Tensor:
    """Sum a stack over the axes that its tensor was broadcast along, and give it that tensor's dtype and device."""
    if stack.shape[1:] != layout.shape:
        padded = (len(stack), *[1] * (stack.dim() - 1 - len(layout.shape)), *layout.shape)
        stack = stack.sum_to_size(padded).reshape(len(stack), *layout.shape)
    return stack.to(layout.device, layout.dtype)


class Operation:
    """A step that only its node knows how to differentiate."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.inputs = {slot: value.layout for slot, value in step.operands}

    def vjp(self, stacks: Stacks, slots: Sequence[int]) -> Stacks:
        """Jᵀ u: from stacks for the outputs to stacks for these slots."""
        return {slot: unbroadcast(stack, self.inputs[slot]) for slot, stack in self.vjp_unsummed(stacks, slots).items()}

    def vjp_unsummed(self, stacks: Stacks, slots: Sequence[int]) -> Stacks:
        """`vjp` by the node, which leaves a broadcast operand in the shape of the output."""
        if not slots:
            return {}
        step = self.step
        grads = [stacks.get(output) for output in range(len(step.layouts))]
        vmap = step.kind in kinds.VECTORIZED and not _torch.has_saved_tensor_hooks(step.node)
        results = _torch.call_stacked(step.node, grads, slots, vmap)
        return {slot: result for slot, result in zip(slots, results) if result is not None}

    def jvp(self, stacks: Stacks) -> Stacks | None:
        """J v: from stacks for the slots to stacks for the outputs. None if there is no rule for it."""
        return None

    def vjp_block(self, block: Block) -> Block | None:
        """`vjp` for a step with one operand, if it can keep a block factored."""
        return None


class Identity(Operation):
    """Output i is operand i."""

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

    def vjp(self, stacks: Stacks, slots: Sequence[int]) -> Stacks:
        return self.jvp(stacks)

    def jvp(self, stacks: Stacks) -> Stacks:
        return {0: stacks[0].mT}

    def vjp_block(self, block: Block) -> Block:
        return block.transposed()


class Sum(Operation):
    """``a + b``, as in a residual connection. Passing the stack on keeps its memory layout."""

    def vjp_unsummed(self, stacks: Stacks, slots: Sequence[int]) -> Stacks:
        return dict.fromkeys(slots, stacks[0])

    def jvp(self, stacks: Stacks) -> Stacks:
        output = self.step.layouts[0]
        padding = (slice(None), *[None] * len(output.shape))
        terms = [stack[padding[: len(padding) + 1 - stack.dim()]] for stack in stacks.values()]
        total = functools.reduce(torch.add, terms)
        return {0: unbroadcast(total.expand(len(total), *output.shape), output)}


class Layer(Operation):
    """A step that a derivative class is bound to. Slots that the class does not serve go through the node."""

    def __init__(self, step: Step, binding: Binding) -> None:
        super().__init__(step)
        self.binding = binding

    @functools.cached_property
    def derivatives(self) -> Derivatives:
        return self.binding.build()

    def vjp(self, stacks: Stacks, slots: Sequence[int]) -> Stacks:
        roles, layer, mat = self.binding.roles, self.derivatives, self._mat(stacks)
        results = super().vjp(stacks, [slot for slot in slots if slot not in roles])
        for slot in filter(roles.__contains__, slots):
            stack = layer.jac_t_mat_prod(mat) if roles[slot] == INPUT else layer.param_jac_t_mat_prod(roles[slot], mat)
            stack = stack.mT if slot == self.binding.transposed else stack
            results[slot] = unbroadcast(stack.reshape(len(mat), *self.inputs[slot].shape), self.inputs[slot])
        return results

    def jvp(self, stacks: Stacks) -> Stacks | None:
        roles, layer, output = self.binding.roles, self.derivatives, self.step.layouts[0]
        if not stacks.keys() <= roles.keys():
            return None
        terms = []
        for slot, stack in stacks.items():
            role, stack = roles[slot], stack.mT if slot == self.binding.transposed else stack
            if role == INPUT:
                terms.append(layer.jac_mat_prod(stack.reshape(len(stack), *layer.input.shape)))
            else:
                terms.append(layer.param_jac_mat_prod(role, stack.reshape(len(stack), *layer.parameter(role).shape)))
        total = functools.reduce(torch.add, terms)
        return {0: unbroadcast(total.reshape(len(total), *output.shape), output)}

    def is_parameter(self, slot: int) -> bool:
        return self.binding.roles.get(slot, INPUT) != INPUT

    def blocks(self, stacks: Stacks, slots: Sequence[int]) -> Mapping[int, Block]:
        """For slots that hold parameters: `vjp`, row by row and factored."""
        mat, blocks = self._mat(stacks), {}
        for slot in slots:
            block, shape = self.derivatives.param_block(self.binding.roles[slot], mat), self.inputs[slot].shape
            block = block.transposed() if slot == self.binding.transposed else block
            blocks[slot] = block if block.shape == shape else block.reshaped(shape)
        return blocks

    def _mat(self, stacks: Stacks) -> Tensor:
        return stacks[0].reshape(len(stacks[0]), *self.derivatives.output.shape)


def operation_for(step: Step, rules: bool = True) -> Operation:
    if step.kind in kinds.IDENTITIES:
        return Identity(step)
    # A class knows one output. The backward pass of GroupNorm also reads its others, the statistics.
    if rules and step.used <= {0} and (binding := bind(step)):
        return Layer(step, binding)
    if any(value.layout.dtype.is_complex for _, value in step.operands) or step.layouts[0].dtype.is_complex:
        return Operation(step)
    if step.kind in kinds.RESHAPES:
        return Reshape(step)
    if step.kind == "T" and len(step.layouts[0].shape) == 2:
        return MatrixTranspose(step)
    if step.kind == "Add" and _torch.option(step.node, "alpha", 1) == 1:
        return Sum(step)
    return Operation(step)


class Operations(dict[Step, Operation]):
    """Each step's operation, made on first use and then kept, with whatever it has cached."""

    def __init__(self, rules: bool = True) -> None:
        super().__init__()
        self._rules = rules

    def __missing__(self, step: Step) -> Operation:
        self[step] = operation_for(step, self._rules)
        return self[step]
