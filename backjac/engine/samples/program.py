"""A sweep, compiled: for each step, what it sends to which operand. It holds no tensor and no node of its own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from backjac.blocks import Block
from backjac.engine.graph.steps import Step
from backjac.engine.graph.structure import Source
from backjac.engine.ops import Layer, MatrixTranspose, Op, Stacks
from backjac.engine.samples.plan import Plan
from backjac.engine.samples.routes import Split
from backjac.engine.samples.sample_index import SampleIndex
from backjac.engine.samples.splits import split


@dataclass(slots=True)
class Instruction:
    """What one step does, by slot. A shared step has only operands.

    Attributes:
        operands: Where its results go.
        carried: The owners of the operands that get a stack.
        splits: The operands that get a block, by the way in which it is made.
        views: The views of a weight that lie between the step and such an operand, and that nothing else uses.
        crossed: Those of them that change the block.
        transposed: False if a layer's transposed weight is the view ``W.T``, so that two transposes cancel.
    """

    operands: dict[int, Source]
    carried: dict[int, SampleIndex] = field(default_factory=dict)
    splits: dict[Split, list[int]] = field(default_factory=dict)
    views: dict[int, list[int]] = field(default_factory=dict)
    crossed: dict[int, list[int]] = field(default_factory=dict)
    transposed: bool = True

    def blocks(self, operation: Op, stacks: Stacks, owners: Mapping[int, SampleIndex]) -> dict[int, Block]:
        """Those of `splits`, by slot, from the stacks and the owners of the step's outputs."""
        blocks: dict[int, Block] = {}
        for how, slots in self.splits.items():
            blocks.update(split(how, operation, stacks, owners, slots, self.transposed))
        return blocks


class Program:
    """The instructions of a `Sweep`, by position.

    Args:
        plan: What to compile.
        beside_autograd: Autograd's own pass carries the stacks between the owned steps that it knows.

    Attributes:
        consumers: For each step, how many instructions send to it.
        hooked: The steps that autograd runs, and whose gradients the sweep needs.
    """

    def __init__(self, plan: Plan, beside_autograd: bool) -> None:
        wiring, routing, layouts = plan.graph.wiring, plan.routing, plan.graph.trace.sizes.input_layouts
        driven = routing.owners.keys() - wiring.rebuilt if beside_autograd else set()
        self.targets = wiring.target_positions
        self.instructions: dict[int, Instruction] = {}
        self.consumers = [0] * len(wiring.types)
        for position, routes in routing.routes.items():
            sources = wiring.operands[position]
            if operands := {slot: sources[slot] for slot in routes if sources[slot][0] not in driven}:
                self.instructions[position] = instruction = Instruction(operands)
                for slot in operands:
                    if isinstance(route := routes[slot], Split):
                        instruction.splits.setdefault(route, []).append(slot)
                    else:
                        instruction.carried[slot] = route
        for position in routing.origins:
            sources = wiring.operands[position]
            if operands := {slot: sources[slot] for slot, each in layouts[position].items() if each.shape.numel()}:
                operands = {slot: source for slot, source in operands.items() if source[0] not in driven}
                self.instructions[position] = Instruction(operands)
        for instruction in self.instructions.values():
            for position, _ in instruction.operands.values():
                self.consumers[position] += 1
        self.hooked = [position for position in self.instructions if position in driven]
        self._skip_views(plan)

    @staticmethod
    def of(plan: Plan, beside_autograd: bool = False) -> Program:
        programs = plan.routing.programs
        return programs.get(beside_autograd) or programs.setdefault(beside_autograd, Program(plan, beside_autograd))  # type: ignore[no-any-return]

    def _skip_views(self, plan: Plan) -> None:
        """Send blocks straight to the weight, so that its transposes and casts need no turn of their own."""
        wiring, shared = plan.graph.wiring, plan.routing.origins
        passable = {
            position: instruction.operands[0]
            for position, instruction in self.instructions.items()
            if position in shared and wiring.types[position].op.keeps_factors and self.consumers[position] == 1
            if list(instruction.operands) == [0] and position not in self.targets
        }
        for position, _ in filter(None, wiring.roots):
            passable.pop(position, None)
        for position, instruction in self.instructions.items():
            for how, slots in instruction.splits.items():
                for slot in slots:
                    while (view := instruction.operands[slot][0]) in passable:
                        instruction.views.setdefault(slot, []).append(view)
                        instruction.operands[slot] = passable[view]
                    if slot in instruction.views:
                        _simplify(plan, Step(plan.graph.trace, position), instruction, slot, how)


def _simplify(plan: Plan, step: Step, instruction: Instruction, slot: int, how: Split) -> None:
    """Leave out the views that do nothing to a block: casts, copies, and a transpose that undoes the layer's."""
    views = [view for position in instruction.views[slot] if not _is_cast(view := Step(step.trace, position))]
    if views and how is Split.LAYER and views[0].op.serving(views[0]) is MatrixTranspose:
        layer = plan.operations[step]
        if isinstance(layer, Layer) and slot == layer.binding.transposed:
            instruction.transposed, views = False, views[1:]
    if views:
        instruction.crossed[slot] = [view.position for view in views]


def _is_cast(step: Step) -> bool:
    (shape, dtype, device), (source_shape, source_dtype, source_device) = step.layouts[0], step.input_layouts[0]
    is_real = not (dtype.is_complex or source_dtype.is_complex)
    return step.op.reshapes and is_real and shape == source_shape and device == source_device
