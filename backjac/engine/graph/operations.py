"""What a step does to a stack of vectors: by a derivative class where one is bound, else by autograd's node."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from backjac import _torch
from backjac._torch import Layout
from backjac.blocks import Block
from backjac.derivatives import Derivatives
from backjac.engine.graph.rule import INPUT, Binding, Jvp, Stacks, StepLike


def unbroadcast(stack: Tensor, layout: Layout) -> Tensor:
    """Sum a stack over the axes that its tensor was broadcast along, and give it that tensor's dtype and device."""
    if stack.shape[1:] != layout.shape:
        padded = (len(stack), *[1] * (stack.dim() - 1 - len(layout.shape)), *layout.shape)
        stack = stack.sum_to_size(padded).reshape(len(stack), *layout.shape)
    fits = stack.dtype is layout.dtype and stack.device == layout.device
    return stack if fits else stack.to(layout.device, layout.dtype)


def shaped(stack: Tensor, shape: torch.Size) -> Tensor:
    return stack if stack.shape[1:] == shape else stack.reshape(stack.shape[0], *shape)


def aligned(stack: Tensor, rank: int) -> Tensor:
    """A stack whose vectors broadcast against a tensor of that rank."""
    missing = rank + 1 - stack.dim()
    return stack[(slice(None), *[None] * missing)] if missing else stack


def expanded(stack: Tensor, layout: Layout) -> Tensor:
    """An `aligned` stack, with vectors of that layout."""
    if stack.shape[1:] != layout.shape:
        stack = stack.expand(stack.shape[0], *layout.shape)
    fits = stack.dtype is layout.dtype and stack.device == layout.device
    return stack if fits else stack.to(layout.device, layout.dtype)


class Operation:
    """A step that only its node knows how to differentiate."""

    def __init__(self, step: StepLike) -> None:
        self.step = step
        self.inputs = step.input_layouts

    @staticmethod
    def serves(step: StepLike) -> bool:
        """Whether the class is right for this step of its operation. It reads only the rule's ``settings``."""
        return not is_complex(step)

    def vjp(self, stacks: Stacks, slots: Sequence[int]) -> Stacks:
        """Jᵀ u: from stacks for the outputs to stacks for these slots."""
        if all(0 in self.inputs[slot].shape for slot in slots):  # some nodes fail on tensors without entries
            return {slot: self.inputs[slot].zeros(len(next(iter(stacks.values())))) for slot in slots}
        return {slot: unbroadcast(stack, self.inputs[slot]) for slot, stack in self.vjp_unsummed(stacks, slots).items()}

    def vjp_unsummed(self, stacks: Stacks, slots: Sequence[int]) -> Stacks:
        """`vjp` by the node, which leaves a broadcast operand in the shape of the output."""
        if not slots:
            return {}
        step = self.step
        grads = [stacks.get(output) for output in range(len(step.layouts))]
        results = _torch.call_stacked(step.node, grads, slots, step.rule.vmap)
        return {slot: result for slot, result in zip(slots, results) if result is not None}

    def jvp(self, stacks: Stacks) -> Stacks | None:
        """J v: from stacks for the slots to stacks for the outputs. None if there is no rule for it."""
        results = self._jvp(stacks) if self._jvp else None
        return results and {output: expanded(stack, self.outputs[output]) for output, stack in results.items()}

    @functools.cached_property
    def outputs(self) -> Sequence[Layout]:
        return self.step.layouts

    @functools.cached_property
    def _jvp(self) -> Jvp | None:
        return self.step.rule.jvp(self.step) if self.step.rule.jvp and not is_complex(self.step) else None

    def vjp_block(self, block: Block) -> Block | None:
        """`vjp` for a step with one operand, if it can keep a block factored."""
        return None


class Layer(Operation):
    """A step that a derivative class is bound to. Slots that the class does not serve go through the node."""

    def __init__(self, step: StepLike, binding: Binding) -> None:
        super().__init__(step)
        self.binding = binding

    @functools.cached_property
    def derivatives(self) -> Derivatives:
        return self.binding.build(self.step)

    def vjp(self, stacks: Stacks, slots: Sequence[int]) -> Stacks:
        roles = self.binding.roles if 0 in stacks else {}
        served = [slot for slot in slots if slot in roles and not (self.binding.input_by_node and roles[slot] == INPUT)]
        results = super().vjp(stacks, [slot for slot in slots if slot not in served])
        for slot in served:
            layer, mat = self.derivatives, shaped(stacks[0], self.binding.shape)
            stack = layer.jac_t_mat_prod(mat) if roles[slot] == INPUT else layer.param_jac_t_mat_prod(roles[slot], mat)
            stack = stack.mT if slot == self.binding.transposed else stack
            results[slot] = unbroadcast(shaped(stack, self.inputs[slot].shape), self.inputs[slot])
        return results

    def jvp(self, stacks: Stacks) -> Stacks | None:
        roles, output = self.binding.roles, self.outputs[0]
        is_one_product = self.binding.transposed is not None and next(iter(stacks.values())).shape[0] == 1
        if is_one_product or not stacks.keys() <= roles.keys():
            return super().jvp(stacks)
        layer, mats = self.derivatives, {}
        for slot, stack in stacks.items():
            role, stack = roles[slot], stack.mT if slot == self.binding.transposed else stack
            mats[role] = shaped(stack, (layer.input if role == INPUT else layer.parameter(role)).shape)
        return {0: unbroadcast(shaped(layer._tangent(mats), output.shape), output)}

    def is_parameter(self, slot: int) -> bool:
        return self.binding.roles.get(slot, INPUT) != INPUT

    def blocks(self, stacks: Stacks, slots: Sequence[int], transposed: bool = True) -> Mapping[int, Block]:
        """For slots that hold parameters: `vjp`, row by row and factored.

        With ``transposed=False``, a slot that holds the transpose of a parameter gets that parameter's own block.
        """
        if 0 not in stacks:
            return {}
        mat, blocks = shaped(stacks[0], self.binding.shape), {}
        for slot in slots:
            block, shape = self.derivatives.param_block(self.binding.roles[slot], mat), self.inputs[slot].shape
            if slot == self.binding.transposed:
                blocks[slot] = block.transposed() if transposed else block
            else:
                blocks[slot] = block if block.shape == shape else block.reshaped(shape)
        return blocks


def is_complex(step: StepLike) -> bool:
    return any(layout.dtype.is_complex for layout in (*step.layouts, *step.input_layouts.values()))


def bind(step: StepLike) -> Binding | None:
    """The layer that ``step`` is, if it is one. Saved tensors are read only when its class is built."""
    binding = step.rule.layer(step) if step.rule.layer and not is_complex(step) else None
    return binding if binding and (step.used <= {0} or step.rule.has_statistics) else None


def choose_operation(step: StepLike, rules: bool = True, samples: int | None = None) -> Callable[[StepLike], Operation]:
    """What makes the step's operation. It holds no node, so it serves this step in every graph of the same form.

    ``samples`` is their number, if they lie one after another in the step's output.
    """
    if (rules or step.rule.needs_layer) and (binding := bind(step)):
        return functools.partial(Layer, binding=binding.by_sample(samples) if samples else binding)
    direct = step.rule.direct
    return direct if direct and direct.serves(step) else Operation
