"""Repeating the tensor calls that lead from a layer's gradient to its results, without the Python that chose them.

The choice depends on sizes, strides and settings alone, and takes longer than the few kernels at its end. So one of
several alike steps runs under a `Recorder`, and the others repeat its tensor calls, in this pass and in later ones.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from torch import Tensor

from backjac._torch.node_view import NodeView
from backjac.blocks import Block, KroneckerSums, Moment
from backjac.blocks.operands import OuterOperand
from backjac.derivatives.convolution import forced_method
from backjac.engine._recording import Recorder, Recording, signature
from backjac.engine.backward.quantity import Reduction
from backjac.engine.graph.cache import GraphCache
from backjac.engine.graph.steps import Step
from backjac.engine.graph.trace import Trace
from backjac.engine.ops import Add, Layer, Op, Product, Stacks
from backjac.engine.samples.jacobian import SampleJacobian
from backjac.engine.samples.plan import Plan
from backjac.engine.samples.program import Program
from backjac.engine.samples.routes import Split

WORTH_RECORDING = 6  #: the number of visits to alike steps that repays a recording
MOST_VARIANTS = 8  #: of alike steps, which may differ in their strides, settings and branches

_GRAD, _SPARED = range(2)  # the first inputs of a recording, which are the arguments of `Replay.visit`

#: A step's results: its operands' stacks, the `Reduction.free_total`, and `Reduction.unchecked` for each parameter.
_Reduced = tuple[Stacks, Tensor | None, Sequence[tuple[Sequence[Any], Tensor | None]]]
_Delivered = tuple[Stacks, Tensor | None]  #: the first two of these


class _Alike:
    """The recordings that a group of alike steps shares.

    Attributes:
        is_written_out: Whether the steps run without calling their nodes, since such a call could not be recorded.
        visits: How many visits the passes so far have planned.
        variants: The names of the attributes that the steps read of their nodes; and, by `signature`, a recording for
            each branch that their values have taken, the latest first. None stands for code that cannot be recorded.
    """

    def __init__(self, plan: Plan, step: Step, splits: Iterable[Split], carried: Sequence[int]) -> None:
        self.is_written_out = all(_is_written_out(plan, step, how, carried) for how in splits)
        self.visits = 0
        self.variants: tuple[Sequence[str], dict[Hashable, list[Recording | None]]] = (), {}


ALIKE: GraphCache[_Alike] = GraphCache(capacity=2**10)  #: each counts as one step


class _ViewedStep(Step):
    node: Any = None


class Replay:
    """A `Shortcut` for the steps whose blocks go straight to parameters that have no other use.

    Args:
        reduction: Takes the results.
        jacobian: The Jacobian of the reduction's only `Columns`.
        beside_autograd: As for the `BlockSweep`.
    """

    def __init__(self, reduction: Reduction, jacobian: SampleJacobian, beside_autograd: bool = False) -> None:
        self._plan = plan = jacobian.plan
        self._reduction = reduction
        self.missing = jacobian.by_position()
        self._trace, self._program = plan.graph.trace, (program := plan.program(beside_autograd))
        self.steps: dict[int, tuple[_Alike, dict[int, int]]] = {}  # each with its parameters' positions, by slot
        self._operands = [each._pure_operands for each in reduction.quantities if each._pure_operands is not None]
        functions = reduction.pure_functions
        # Room for all values has to be asked for in every pass, and a checkpoint lends a tensor only for a moment.
        if not functions or Moment.DENSE in reduction.moments or plan.graph.is_checkpointed:
            return
        if program.alike_steps is None:
            program.alike_steps = _alike_steps(plan, program, beside_autograd)
        common = self._trace.sizes.token, functions, reduction.moments, forced_method()
        for steps in program.alike_steps:
            step = Step(self._trace, at := next(iter(steps)))
            rows, splits, carried = plan.routing.owners[at][0], program.instructions[at].splits, [*program.carried[at]]
            key = _instruction(self._trace, program, at), rows.samples, rows.inner, *common
            alike = ALIKE.get(key, 0, functools.partial(_Alike, plan, step, splits, carried))
            alike.visits += len(steps)
            if alike.visits >= WORTH_RECORDING and alike.is_written_out:
                self.steps |= {position: (alike, parameters) for position, parameters in steps.items()}

    def visit(self, position: int, grad: Tensor, spared: int | None = None) -> _Delivered | None:
        """Reduce one of the `steps`. Returns its operands' stacks and the total for the slot ``spared``, or None."""
        alike, parameters = self.steps[position]
        (names, variants), inputs = alike.variants, [grad, spared]
        for operands in self._operands:
            inputs += [operands.get(self.missing[at]) for at in parameters.values()]
        inputs += map(getattr, itertools.repeat(self._trace.nodes[position]), names)
        branches = variants.get(layouts := signature(inputs), [])
        for recording in branches:
            if recording is None:
                return None
            if reduced := recording(inputs):
                if recording is not branches[0]:
                    variants[layouts] = [recording, *(other for other in branches if other is not recording)]
                return self._deliver(position, reduced, names, inputs)
        if sum(map(len, variants.values())) >= MOST_VARIANTS:
            return None
        return self._record(position, alike, _named(names, inputs))

    def _record(self, position: int, alike: _Alike, values: dict[Any, Any]) -> _Delivered:
        with Recorder(values, classes=(Block, OuterOperand, KroneckerSums)) as recorder:
            reduced = self._reduce(position, values)  # which adds to the values whatever else it reads of the node
        names, inputs = [name for name in values if isinstance(name, str)], [*values.values()]
        variants = alike.variants[1] if names == alike.variants[0] else {}
        layouts = signature(inputs)
        alike.variants = names, variants | {layouts: [*variants.get(layouts, ()), recorder.finish(reduced)]}
        return self._deliver(position, reduced, names, inputs)

    def _reduce(self, position: int, values: dict[Any, Any]) -> _Reduced:
        """Carry one step's gradient to its operands, and reduce its blocks. This is the code that is recorded."""
        (operation, stacks), reduction = self._bound(position, values), self._reduction
        slots = list(self._program.carried[position])
        carried = operation.vjp(stacks, slots) if slots else {}
        carried = carried if stacks[0] is values[_GRAD] else {slot: stack[0] for slot, stack in carried.items()}
        blocks, parameters = self._blocks(position, operation, stacks), self.steps[position][1]
        total = None if values[_SPARED] is None else reduction.free_total(blocks[values[_SPARED]])
        return carried, total, [reduction.unchecked(self.missing[at], blocks[slot]) for slot, at in parameters.items()]

    def _deliver(self, position: int, reduced: _Reduced, names: Sequence[str], inputs: list[Any]) -> _Delivered:
        carried, total, by_parameter = reduced
        for (slot, at), (results, check) in zip(self.steps[position][1].items(), by_parameter):
            if check is None:
                self._reduction.take(self.missing.pop(at), results)
            else:
                n_bytes = sum([each.nbytes for each in inputs if isinstance(each, Tensor)])
                again = functools.partial(self._block, position, names, inputs, slot)
                self._reduction.take_checked(self.missing.pop(at), results, check, n_bytes, again)
        return carried, total

    def _block(self, position: int, names: Sequence[str], inputs: list[Any], slot: int) -> Block:
        return self._blocks(position, *self._bound(position, _named(names, inputs)))[slot]

    def _blocks(self, position: int, operation: Op, stacks: Stacks) -> dict[int, Block]:
        return self._program.instructions[position].blocks(operation, stacks, self._plan.routing.owners[position])

    def _bound(self, position: int, values: dict[Any, Any]) -> tuple[Op, Stacks]:
        """The step's operation, which reads its node through ``values``, and its stacks."""
        step, grad = _ViewedStep(self._trace, position), values[_GRAD]
        step.node = NodeView(self._trace.nodes[position], values)
        is_stack = grad.dim() > len(step.layouts[0].shape)
        return self._plan.operations.maker(position)(step), {0: grad if is_stack else grad.unsqueeze(0)}


def _named(names: Sequence[str], inputs: Sequence[Any]) -> dict[Any, Any]:
    """The inputs as a dictionary: the node's attributes, which come last, by name, and the others by index."""
    return dict(zip((*range(len(inputs) - len(names)), *names), inputs))


def _alike_steps(plan: Plan, program: Program, beside_autograd: bool) -> list[dict[int, dict[int, int]]]:
    """The steps that may be replayed, in groups that run the same code at any size. See `Replay.steps`."""
    trace, owners = plan.graph.trace, plan.routing.owners
    leaves = program.targets - owners.keys() - program.instructions.keys()
    found: dict[Hashable, dict[int, dict[int, int]]] = {}
    for position in program.hooked if beside_autograd else sorted(program.stops & program.instructions.keys()):
        instruction, carried = program.instructions[position], tuple(program.carried[position])
        parameters = {slot: at for slot, (at, _) in instruction.operands.items() if slot not in carried}
        if (
            trace.wiring.types[position].is_built_in
            and (instruction.splits and position not in program.targets)
            and ((rows := owners[position].get(0)) and rows.ids is None and len(owners[position]) == 1)
            and not ((carried and beside_autograd) or instruction.entries or instruction.crossed)
            and all(at in leaves and program.consumers[at] == 1 for at in parameters.values())
        ):
            key = plan.routing.twins[position], _instruction(trace, program, position)
            found.setdefault(key, {})[position] = parameters
    return list(found.values())


def _instruction(trace: Trace, program: Program, position: int) -> Hashable:
    """A key for all that a step's code depends on, beside sizes, owners and its inputs."""
    instruction = program.instructions[position]
    splits = [(how, *slots) for how, slots in instruction.splits.items()]
    return trace.sizes.likeness[position], instruction.transposed, tuple(program.carried[position]), *splits


def _is_written_out(plan: Plan, step: Step, how: Split, carried: Sequence[int]) -> bool:
    """Whether this split of the step, and carrying its stack to these slots, do not call the node."""
    maker = plan.operations.maker(step.position)
    if how in (Split.BIAS, Split.BROADCAST):
        return (step.op.repeats and not carried) or maker in (Add, Product)
    if how is not Split.LAYER or not carried:
        return how is Split.LAYER
    return isinstance(layer := maker(step), Layer) and all(map(layer.serves, carried))
