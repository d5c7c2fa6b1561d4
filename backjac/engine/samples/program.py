"""A sweep, compiled: for each step, what it sends to which operand. It holds no tensor and no node of its own."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

from backjac.blocks import Block
from backjac.engine.graph.steps import Step
from backjac.engine.graph.structure import Place
from backjac.engine.graph.sweep import Operations
from backjac.engine.ops import Layer, MatrixTranspose, Op, Stacks
from backjac.engine.samples.routes import Route, Split
from backjac.engine.samples.sample_index import SampleIndex
from backjac.engine.samples.splits import split


@dataclass
class Routing:
    """A `Plan` with positions in place of steps, so that it outlives the graph.

    Attributes:
        batch_first: The number of samples, by the position of each layer in whose output they lie one after another.
        is_static: Whether it follows from the wiring and the sizes alone, and so holds for later passes too.
        twins: For each owned step, the first that is alike and has the same owners, and so the same routes.
        programs: The sweeps that were compiled from it, by whether they run beside autograd.
        large_weights: The cached result of `GradientHooks._large_weights`.
    """

    owners: dict[int, dict[int, SampleIndex]] = field(default_factory=dict)
    routes: dict[int, dict[int, Route]] = field(default_factory=dict)
    origins: dict[int, set[tuple[Split, int]]] = field(default_factory=dict)
    detours: dict[int, int] = field(default_factory=dict)
    batch_first: dict[int, int] = field(default_factory=dict)
    is_static: bool = True
    twins: dict[int, int] = field(default_factory=dict)
    programs: dict[bool, Program] = field(default_factory=dict)
    large_weights: dict[int, int] | None = None

    @functools.cached_property
    def unfactored(self) -> set[int]:
        """The shared steps whose blocks are formed sample by sample, since no layer's factors reach them as such."""
        return {at for at, origins in self.origins.items() if max(origins)[0] > Split.BIAS} | self.detours.keys()

    @functools.cached_property
    def last_resorts(self) -> dict[int, int]:
        """The shared steps that `Split.ONE_BY_ONE` reaches, each with a step that takes it."""
        return {at: by for at, origins in self.origins.items() for how, by in origins if how is Split.ONE_BY_ONE}


@dataclass(slots=True)
class Instruction:
    """What one step does, by slot. A shared step has only operands.

    Attributes:
        operands: The place that each result is sent to.
        entries: The slots of shared operands whose stack is taken apart by entries.
        splits: The slots that get a block, by the way in which it is made.
        views: The views of a weight that lie between the step and such an operand, and that nothing else uses.
        crossed: The ``views`` that change the block, which therefore has to be carried across them.
        transposed: False if a layer's transposed weight is the view ``W.T``, so that two transposes cancel.
    """

    operands: dict[int, Place]
    entries: list[int] = field(default_factory=list)
    splits: dict[Split, list[int]] = field(default_factory=dict)
    views: dict[int, list[int]] = field(default_factory=dict)
    crossed: dict[int, list[int]] = field(default_factory=dict)
    transposed: bool = True

    def blocks(self, operation: Op, stacks: Stacks, owners: Mapping[int, SampleIndex]) -> dict[int, Block]:
        """The blocks for the slots in `splits`, from the stacks and the owners of the step's outputs."""
        blocks: dict[int, Block] = {}
        for how, slots in self.splits.items():
            blocks.update(split(how, operation, stacks, owners, slots, self.transposed))
        return blocks


class Program:
    """The instructions of a `BlockSweep`, by position. It serves all sizes of one `Form`, so it reads no others.

    Args:
        routing, operations: The attributes of the `Plan` to compile.
        beside_autograd: Autograd's own pass carries the stacks between the owned steps that it knows.

    Attributes:
        carried: For each step, its operands that are owned and so get a stack, by slot.
        stops: The steps at which there is more to do than to carry stacks.
        order: The steps to visit, unless autograd decides that.
        consumers: For each step, how many instructions send to it.
        hooked: The steps that autograd runs, and whose gradients the sweep needs.
        alike_steps, by_node: Cached here by `Replay` and by `BlockSweep`.
    """

    alike_steps: list[dict[int, dict[int, int]]] | None = None
    by_node: list[bool] | None = None

    def __init__(self, routing: Routing, operations: Operations, beside_autograd: bool) -> None:
        wiring, layouts = operations.trace.wiring, operations.trace.sizes.input_layouts
        driven = routing.owners.keys() - wiring.rebuilt if beside_autograd else set()
        self.targets = wiring.target_positions
        self.instructions: dict[int, Instruction] = {}
        self.carried: list[dict[int, Place]] = [{} for _ in wiring.types]
        self.consumers = [0] * len(wiring.types)
        for position, routes in routing.routes.items():
            sources = wiring.operands[position]
            if operands := {slot: sources[slot] for slot in routes if sources[slot][0] not in driven}:
                self.instructions[position] = instruction = Instruction(operands)
                for slot in operands:
                    if isinstance(route := routes[slot], Split):
                        instruction.splits.setdefault(route, []).append(slot)
                    elif operands[slot][0] in routing.owners:
                        self.carried[position][slot] = operands[slot]
                    else:
                        instruction.entries.append(slot)
        for position in routing.origins:
            sources = wiring.operands[position]
            if operands := {slot: sources[slot] for slot, each in layouts[position].items() if each.shape.numel()}:
                operands = {slot: source for slot, source in operands.items() if source[0] not in driven}
                self.instructions[position] = Instruction(operands)
        for instruction in self.instructions.values():
            for position, _ in instruction.operands.values():
                self.consumers[position] += 1
        self.hooked = [position for position in self.instructions if position in driven]
        splitting = {position for position, each in self.instructions.items() if each.splits or each.entries}
        self.stops = splitting | self.targets | routing.origins.keys()
        self.order = sorted(self.targets | self.instructions.keys())
        self._skip_views(routing, operations)

    def _skip_views(self, routing: Routing, operations: Operations) -> None:
        """Send blocks straight to the weight, so that its transposes and casts need no turn of their own."""
        wiring, shared = operations.trace.wiring, routing.origins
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
                        _simplify(operations, position, instruction, slot, how)


def _simplify(operations: Operations, position: int, instruction: Instruction, slot: int, how: Split) -> None:
    """Leave out the views that do nothing to a block: casts, copies, and a transpose that undoes the layer's."""
    views = [view for at in instruction.views[slot] if not _is_cast(view := Step(operations.trace, at))]
    if views and how is Split.LAYER and views[0].op.serving(views[0]) is MatrixTranspose:
        layer = operations[position]
        if isinstance(layer, Layer) and slot == layer.binding.transposed:
            instruction.transposed, views = False, views[1:]
    if views:
        instruction.crossed[slot] = [view.position for view in views]


def _is_cast(step: Step) -> bool:
    (shape, dtype, device), (source_shape, source_dtype, source_device) = step.layouts[0], step.input_layouts[0]
    is_real = not (dtype.is_complex or source_dtype.is_complex)
    return step.op.reshapes and is_real and shape == source_shape and device == source_device
