"""What a forward pass does with its arguments, where their shapes allow two readings."""

from __future__ import annotations

from collections.abc import Collection

from backjac._torch import option
from backjac.engine import ops
from backjac.engine.graph.steps import Graph, Step
from backjac.engine.samples.flows import DataStep, Flow, Reading, Source
from backjac.engine.samples.labelling import Labeller
from backjac.engine.samples.labels import Label


def is_time_axis(step: Step | DataStep, steps: int, samples: int) -> bool:
    """Whether this picks from, sums, stacks or recurs along axis 0 of ``[steps, samples, ...]``, as no fold does."""
    whole = step.layouts[0] if step.op is ops.Stack else step.input_layouts.get(0)
    if whole is None or whole.shape[:2] != (steps, samples) or step.op.reshapes:
        return False
    if issubclass(step.op, ops.Recurrent):
        return not option(step.node, "batch_first", False)
    if not issubclass(step.op, (ops.Reduction, ops.Stack)) or step.op is ops.Unbind:  # as a loop over rows does
        return False
    dim = option(step.node, "dim", None)
    return any(each % len(whole.shape) == 0 for each in ((dim,) if isinstance(dim, int) else dim or ()))


def shared_arguments(labeller: Labeller, graph: Graph, sources: Collection[Source]) -> dict[Source, bool]:
    """The arguments after the first that have as many rows as the batch, yet reach each sample whole.

    Each maps to whether that is certain. It is uncertain if the rows go on as an axis beside the samples: those of an
    adjacency matrix do, but so do those of a second batch that each sample is compared with.
    """
    reading, steps = labeller.reading, labeller.data_steps
    further = [source for source in sources if not source.is_first and reading.owners(source)]
    first, found = Labeller(reading._replace(without=frozenset(further))), {}
    operands = [each for step in steps for each in step.flows()]
    for source in further:
        alone = Labeller(Reading(rows=reading.rows, without=frozenset(sources) - {source}))
        of_first = first.of_graph(graph).labels
        values = [(own, of_first.get(place), True) for place, own in alone.of_graph(graph).labels.items()]
        values += [(own, first.of_flow(each), _is_layer(each)) for each in operands if (own := alone.of_flow(each))]
        met = [(own.owners, other.owners) for own, other, _ in values if other]
        in_line = any(own and other and (own.inner, own.period) == (other.inner, other.period) for own, other in met)
        if met and not in_line and all(other or _is_whole(own, is_layer) for own, other, is_layer in values):
            found[source] = not any(own and own.period > 1 for own, _ in met)
    return found


def _is_layer(flow: Flow) -> bool:
    return isinstance(flow.step, DataStep) and (issubclass(flow.step.op, ops.MatrixProduct) or flow.step.op.looks_up)


def _is_whole(label: Label, is_layer: bool) -> bool:
    """Whether a value is one row of an argument, or all in order. Rows that pass through a layer count as a batch."""
    if not label.owners or label.mixer or not label.is_proven:
        return False
    return label.owners.period == 1 or (label.owners.ids is None and not is_layer)
