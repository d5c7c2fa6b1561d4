"""From a layer's gradient to its results, without the Python that chose the way there.

That way depends on sizes, strides and settings alone, and takes longer than the few kernels at its end. So one of
several alike steps takes it under a `Recorder`, and the others repeat its tensor calls, in this pass and in later ones.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from backjac._torch.node_view import NodeView
from backjac.blocks import Block, Moment
from backjac.blocks.operands import OuterOperand
from backjac.derivatives.convolution import forced_method
from backjac.engine._recording import Recorder, Recording, signature
from backjac.engine.backward.quantity import Reduction
from backjac.engine.graph.cache import GraphCache
from backjac.engine.graph.steps import Step
from backjac.engine.ops import Add, Product
from backjac.engine.samples.plan import Plan
from backjac.engine.samples.program import Program
from backjac.engine.samples.routes import Split

WORTH_RECORDING = 6  #: the number of visits to alike steps that repays a recording
MOST_VARIANTS = 8  #: of alike steps, which may differ in their strides and settings

_OWN_INPUTS = "grad", "spared"  # the arguments of `Replay.visit`, which come before the attributes of the node

#: Of one step: the `Reduction.free_total`, and `Reduction.unchecked` for each operand.
_Reduced = tuple[Tensor | None, Sequence[tuple[Sequence[Any], Tensor | None]]]


class _Alike:
    """What the steps with one instruction share.

    Attributes:
        visits: How many visits the passes so far have planned.
        variants: The attributes that the steps read of their nodes and, by `signature`, a recording or else None.
    """

    def __init__(self) -> None:
        self.visits = 0
        self.variants: tuple[Sequence[str], dict[Hashable, Recording | None]] = (), {}


ALIKE: GraphCache[_Alike] = GraphCache(capacity=2**10)  #: each counts as one step


class _ViewedStep(Step):
    node: Any = None


class Replay:
    """Serves the hooked steps whose blocks go straight to parameters that have no other use.

    Args:
        plan: The graph and its routes.
        program: Its instructions, for a sweep beside autograd.
        reduction: Takes the results.
        missing: The parameters that have none yet, by position. Those that get one are removed.
    """

    def __init__(self, plan: Plan, program: Program, reduction: Reduction, missing: dict[int, Tensor]) -> None:
        self._plan, self._program, self._reduction, self._missing = plan, program, reduction, missing
        self._trace, self._steps = plan.graph.trace, dict[int, _Alike]()
        functions = reduction.pure_functions
        # Room for all values has to be asked for in every pass, and a checkpoint lends a tensor only for a moment.
        if not functions or Moment.DENSE in reduction.moments or plan.graph.is_checkpointed:
            return
        if program.alike_steps is None:
            program.alike_steps = _alike_steps(plan, program)
        sizes = self._trace.sizes.token
        for instruction, positions in program.alike_steps.items():
            alike = ALIKE.get((sizes, instruction, functions, reduction.moments, forced_method()), 0, _Alike)
            alike.visits += len(positions)
            if alike.visits >= WORTH_RECORDING:
                self._steps.update(dict.fromkeys(positions, alike))

    def visit(self, position: int, grad: Tensor | None, spared: int | None) -> tuple[bool, Tensor | None]:
        """Whether it has reduced the step's blocks, and the `Reduction.free_total` of that in the slot ``spared``."""
        if grad is None or (alike := self._steps.get(position)) is None:
            return False, None
        names, variants = alike.variants
        inputs = [grad, spared, *map(getattr, itertools.repeat(self._trace.nodes[position]), names)]
        if recording := variants.get(key := signature(inputs)):
            return True, self._deliver(position, recording(inputs), names, inputs)
        if key in variants or len(variants) >= MOST_VARIANTS:
            return False, None
        return True, self._record(position, alike, _named(names, inputs))

    def _record(self, position: int, alike: _Alike, values: dict[str, Any]) -> Tensor | None:
        with Recorder(values, classes=(Block, OuterOperand)) as recorder:
            reduced = self._reduce(position, values)  # which adds to the values whatever else it reads of the node
        names, inputs, (known, variants) = [*values][len(_OWN_INPUTS) :], [*values.values()], alike.variants
        alike.variants = names, (variants if names == known else {}) | {signature(inputs): recorder.finish(reduced)}
        return self._deliver(position, reduced, names, inputs)

    def _reduce(self, position: int, values: dict[str, Any]) -> _Reduced:
        """The code that is recorded."""
        blocks, reduction = self._blocks(position, values), self._reduction
        total = None if values["spared"] is None else reduction.free_total(blocks[values["spared"]])
        operands = self._program.instructions[position].operands.items()
        return total, tuple(reduction.unchecked(self._missing[at], blocks[slot]) for slot, (at, _) in operands)

    def _deliver(self, position: int, reduced: _Reduced, names: Sequence[str], inputs: list[Any]) -> Tensor | None:
        (total, by_operand), operands = reduced, self._program.instructions[position].operands.items()
        for (slot, (at, _)), (results, check) in zip(operands, by_operand):
            if check is None:
                self._reduction.take(self._missing.pop(at), results)
            else:
                n_bytes = sum(each.nbytes for each in inputs if isinstance(each, Tensor))
                block = functools.partial(self._block, position, _named(names, inputs), slot)
                self._reduction.take_checked(self._missing.pop(at), results, check, n_bytes, block)
        return total

    def _block(self, position: int, values: dict[str, Any], slot: int) -> Block:
        return self._blocks(position, values)[slot]

    def _blocks(self, position: int, values: dict[str, Any]) -> dict[int, Block]:
        step = _ViewedStep(self._trace, position)
        step.node = NodeView(self._trace.nodes[position], values)
        operation = self._plan.operations.maker(position)(step)
        stacks, owners = {0: values["grad"].unsqueeze(0)}, self._plan.routing.owners[position]
        return self._program.instructions[position].blocks(operation, stacks, owners)


def _named(names: Sequence[str], inputs: Sequence[Any]) -> dict[str, Any]:
    return dict(zip((*_OWN_INPUTS, *names), inputs))


def _alike_steps(plan: Plan, program: Program) -> dict[Hashable, list[int]]:
    """The steps that can be replayed, by all that the code depends on beside its inputs."""
    trace, owners = plan.graph.trace, plan.routing.owners
    parameters = program.targets - owners.keys() - program.instructions.keys()
    found: dict[Hashable, list[int]] = {}
    for position in program.hooked:
        instruction, rows = program.instructions[position], owners[position].get(0)
        if (
            trace.wiring.types[position].is_built_in
            and (rows and rows.ids is None and len(owners[position]) == 1)
            and not (program.carried[position] or instruction.entries or instruction.crossed)
            and all(at in parameters and program.consumers[at] == 1 for at, _ in instruction.operands.values())
            and all(_is_written_out(plan, Step(trace, position), how) for how in instruction.splits)
        ):
            splits = tuple((how, *slots) for how, slots in instruction.splits.items())
            key = trace.sizes.likeness[position], rows.samples, rows.inner, splits, instruction.transposed
            found.setdefault(key, []).append(position)
    return found


def _is_written_out(plan: Plan, step: Step, how: Split) -> bool:
    """Whether this split of the step reads no values and does not call the node."""
    if how in (Split.BIAS, Split.BROADCAST):
        return step.op.repeats or plan.operations.maker(step.position) in (Add, Product)
    return how is Split.LAYER
