"""First-order quantities need no sweep of their own: hooks take the gradients from the user's backward pass."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from backjac._memory import room
from backjac._torch import has_hooks
from backjac.blocks import Block, ZeroBlock
from backjac.engine import ops
from backjac.engine.backward.known_gradient import KnownGradient
from backjac.engine.backward.quantity import Reduction
from backjac.engine.backward.replay import Replay
from backjac.engine.backward.seeds import Gradient
from backjac.engine.samples.block_sweep import BlockSweep
from backjac.engine.samples.routes import Split

#: By whether the device is a CPU: from how many multiplications it pays to spare autograd a weight's gradient.
WORTH_SPARING = {True: 2**22, False: 2**28}


class Backward(NamedTuple):
    """The arguments of a call of autograd's engine that backjac needs.

    Attributes:
        call: Makes that call, given the roots, their gradients and ``retain_graph``. It has all other arguments.
        is_wanted: False if the pass is made for the quantities alone, so that it need not reach the parameters.
    """

    roots: Sequence[Tensor | GradientEdge]
    grads: Sequence[Tensor]
    retain_graph: bool
    create_graph: bool
    inputs: Sequence[Tensor | GradientEdge]
    accumulate_grad: bool
    call: Callable[..., Any]
    is_wanted: bool = True

    def run(self) -> Any:
        return self.call(self.roots, self.grads, self.retain_graph)


class GradientHooks:
    """Feeds a `Reduction` of the loss gradient while autograd runs. That pass is the user's own, and is not changed."""

    def __init__(self, reduction: Reduction) -> None:
        self.reduction, self._jacobian = reduction, reduction.columns[0].jacobian
        self._plan = self._jacobian.plan
        self._trace, self._sweep = self._plan.graph.trace, BlockSweep(self._plan, beside_autograd=True)
        self._replay = Replay(reduction, self._jacobian, beside_autograd=True)
        self._missing = self._replay.missing
        self._unused = [self._jacobian.parameters[name] for name in self._jacobian.unused]
        if (routing := self._plan.routing).large_weights is None:
            routing.large_weights = self._large_weights()
        self._weights = {at: slot for at, slot in routing.large_weights.items() if self._is_replaceable(at)}
        self._known: dict[int, KnownGradient] = {}
        self._lock = threading.Lock()  # autograd has one thread per device

    @property
    def is_possible(self) -> bool:
        """Whether the user's pass can feed the reduction. Not if samples share an output, or a penalty reads data."""
        wiring, owners = self._trace.wiring, self._plan.routing.owners
        if self.reduction.objective.has_penalty_on_data:
            return False
        routes, products = self._plan.routing.routes, self._plan.chunks_of_heads.values()
        splits_a_head = any(Split.LAYER in routes.get(at, {}).values() for at in products)
        if splits_a_head and not any(quantity.communicates for quantity in self.reduction.quantities):
            return False  # its chunks are computed again later, and autograd's pass would have freed them
        return all(root is None or (root[0] in owners and root[0] not in wiring.rebuilt) for root in wiring.roots)

    @property
    def may_refuse(self) -> bool:
        """Whether a quantity, a NaN or a lack of room could stop the pass once it has begun to write ``.grad``."""
        if any(quantity.may_refuse for quantity in self.reduction.quantities):
            return True
        routing, layouts = self._plan.routing, self._trace.sizes.layouts
        largest: dict[torch.device, int] = {}
        for position in {*routing.unfactored, *routing.detours.values()}:
            for shape, dtype, device in layouts[position]:
                largest[device] = max(largest.get(device, 0), shape.numel() * max(4, dtype.itemsize))
        lacks_room = any(self._plan.samples * size > room(device) for device, size in largest.items())
        return lacks_room or bool(routing.last_resorts)

    def run(self, backward: Backward) -> Any:
        self._jacobian.warn_of_last_resort()
        nodes, visit, hooked = self._trace.nodes, self._visit, self._sweep.program.hooked
        if hooked and not backward.is_wanted:  # a node computes no gradient that leads to none of the pass's inputs
            ends = [GradientEdge(nodes[at], 0) for at in hooked]
            backward = backward._replace(call=functools.partial(torch.autograd.backward, inputs=ends))
            self._weights.clear()
        handles = [nodes[at].register_prehook(functools.partial(visit, at)) for at in hooked]
        handles += [nodes[at].register_hook(functools.partial(self._leave, at)) for at in self._weights]
        try:
            result = backward.run()
        finally:
            for handle in handles:
                handle.remove()
        for parameter in [*self._missing.values(), *self._unused]:
            self.reduction.add(parameter, ZeroBlock(1, self._plan.samples, parameter))
        return result

    def _visit(self, position: int, grads: Sequence[Tensor | None]) -> None:
        grad, weight, replay = grads[0], self._weights.get(position), self._replay
        with self._lock:
            replayed = grad is not None and position in replay.steps and replay.visit(position, grad, weight)
            total = replayed[1] if replayed else self._sweep_from(position, grads, weight)
            if total is not None and grad is not None:
                self._known[position] = KnownGradient(grad, self._as_operand(position, total))
                self._known[position].push()

    def _sweep_from(self, position: int, grads: Sequence[Tensor | None], weight: int | None) -> Tensor | None:
        """Reduce the blocks that this step completes. Returns the `Reduction.free_total` for the slot ``weight``."""
        owned = self._plan.routing.owners[position]
        stacks = {output: grad.unsqueeze(0) for output in owned if (grad := grads[output]) is not None}
        operands, total = self._sweep.program.instructions[position].operands, None
        for target, block in self._sweep.run_from(position, stacks):
            assert isinstance(block, Block)
            if weight is not None and target == operands[weight][0]:
                total = self.reduction.free_total(block)
            self.reduction.add(self._missing.pop(target), block)
        self._plan.operations.clear()  # or saved tensors would outlive their nodes
        return total

    def _leave(self, position: int, *_: Any) -> None:
        if position in self._known:
            self._known.pop(position).pop()

    def _as_operand(self, position: int, total: Tensor) -> Tensor:
        """The gradient of the step's operand from the parameter's ``total``, by the views that lie between the two."""
        slot = self._weights[position]
        for view in reversed(self._sweep.program.instructions[position].views.get(slot, ())):
            moved = self._plan.operations[view].jvp({0: total})
            assert moved is not None
            total = moved[0]
        # A copy, since autograd may keep it as .grad, which later passes add to.
        return total[0].to(self._trace.sizes.input_layouts[position][slot].dtype, copy=True)

    def _is_replaceable(self, position: int) -> bool:
        """Whether the sum over samples may take the place of what the step's node computes for a parameter.

        Not if a row may belong to no sample, since a hook or a NaN can still give it a gradient. Nor if the user has
        a hook on the node, which may change that result or multiply by the same gradient.
        """
        if any(owners.ids is not None for owners in self._plan.routing.owners[position].values()):
            return False
        return not has_hooks(self._trace.nodes[position])

    def _large_weights(self) -> dict[int, int]:
        """By position, the slot of each weight so large that autograd should be spared its gradient."""
        program, sizes, found = self._sweep.program, self._trace.sizes, {}
        for position in program.hooked:
            instruction, output = program.instructions[position], sizes.layouts[position][0]
            is_product = issubclass(self._trace.wiring.types[position].op, ops.MatrixProduct)
            slot = len(self._trace.wiring.inputs[position]) - 1 if is_product else 1
            if slot in instruction.splits.get(Split.LAYER, ()) and instruction.operands[slot][0] in program.targets:
                weight, parameter = sizes.input_layouts[position][slot], sizes.layouts[instruction.operands[slot][0]][0]
                is_whole = len(weight.shape) > 1 and weight.shape.numel() == parameter.shape.numel()
                work = is_whole and weight.shape.numel() * output.shape.numel() // output.shape[1]
                is_only_use = program.consumers[instruction.operands[slot][0]] == 1  # or the uses are reduced together
                if is_whole and is_only_use and work >= WORTH_SPARING[output.device.type == "cpu"]:
                    found[position] = slot
        return found


def hooks_for(reductions: Sequence[Reduction]) -> GradientHooks | None:
    """Hooks for the first reduction that is seeded with the gradient; None if the user's pass cannot feed it."""
    first = next((each for each in reductions if each.seed == Gradient()), None)
    hooks = GradientHooks(first) if first and not first.is_differentiable else None
    return hooks if hooks and hooks.is_possible else None
