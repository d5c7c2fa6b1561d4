"""For every step of a graph, how its per-sample information reaches each operand.

A tensor is *owned* if each entry affects one sample, so that one stack carries all samples at once. It is *shared*
if an entry affects several: a parameter, or what is computed from parameters alone. A shared tensor that was
computed from the batch couples the samples.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from backjac.engine.graph.operations import Operations
from backjac.engine.graph.steps import Graph, Step, Value
from backjac.engine.samples.routes import Route, is_weight, measure, route_by_rule, shared_split
from backjac.engine.samples.routes import Split as Split
from backjac.engine.samples.sample_index import NOBODY, SampleIndex, agreed, compressed
from backjac.errors import CoupledSamplesError


class Origin(NamedTuple):
    """Where and how a shared tensor's samples were split apart."""

    split: Split
    step: Step


def plan_for(
    graph: Graph,
    roots: Sequence[SampleIndex],
    inputs: Sequence[SampleIndex],
    batch: Sequence[Tensor],
    independent: bool,
) -> Plan:
    """The plan by rules or, where that finds the samples coupled, one by measuring, whose verdict stands."""
    try:
        return Plan(graph, roots, inputs, batch, independent)
    except CoupledSamplesError:
        pass
    return Plan(graph, roots, inputs, batch, independent, probe_shared=True)


class Plan:
    """The owners of every owned tensor of ``graph``, and the route to every operand.

    Args:
        graph: Its targets are ``parameters`` shared tensors, followed by one owned tensor per entry of ``inputs``.
        roots: The owners of the graph's roots.
        inputs: The owners that those other targets must turn out to have.
        batch: The tensors that the model was called with, as evidence of what derives from the batch.
        independent: Refuse coupled samples. Otherwise an entry counts as its own row's, whatever else it affects.
        probe_shared: Measure before calling a computed operand shared. A product with a one-hot matrix looks like a
            layer whose weight derives from the batch, but only moves rows about.

    Attributes:
        owners: For each owned step, the owners of its outputs.
        routes: For each owned step, the route to each operand.
        origins: For each shared step, the splits that reach it.
    """

    def __init__(
        self,
        graph: Graph,
        roots: Sequence[SampleIndex],
        inputs: Sequence[SampleIndex] = (),
        batch: Sequence[Tensor] = (),
        independent: bool = True,
        probe_shared: bool = False,
    ) -> None:
        self.graph, self.operations, self._probe_shared = graph, Operations(), probe_shared
        self.samples, self.independent, self._batch = roots[0].samples, independent, batch
        self.owners: dict[Step, dict[int, SampleIndex]] = {}
        self.routes: dict[Step, dict[int, Route]] = {}
        self.origins: dict[Step, set[Origin]] = {}
        self._claims: dict[Step, list[tuple[int, SampleIndex, Step]]] = {}
        count = len(graph.targets) - len(inputs)
        self._parameters = set(graph.targets[:count])
        expected = [Value(target, 0) if target else None for target in graph.targets[count:]]
        for value, owners in zip([*graph.roots, *expected], [*roots, *inputs]):
            if value:
                self._claim(value, owners, value.step)
        for step in graph.steps:
            self._settle(step)
            if step in self.owners:
                self.routes[step] = self._routes(step)
                for slot, route in self.routes[step].items():
                    self._claim(_operand(step, slot), route, step)
            elif step in self.origins:
                for _, value in step.operands:
                    if value.layout.shape.numel():
                        self.origins.setdefault(value.step, set()).update(self.origins[step])

    def detours(self) -> dict[Step, Step]:
        """The shared steps that lie behind more than views of a parameter, each with such an operation."""
        found: dict[Step, Step] = {}
        for step in self.graph.steps:
            if step in self.origins and (step in found or not step.rule.keeps_factors):
                found.update((value.step, found.get(step, step)) for _, value in step.operands)
        return found

    def _claim(self, value: Value, route: Route, by: Step) -> None:
        if isinstance(route, SampleIndex):
            self._claims.setdefault(value.step, []).append((value.output, route, by))
        else:
            self.origins.setdefault(value.step, set()).add(Origin(route, by))

    def _settle(self, step: Step) -> None:
        """Decide, from all uses of its outputs, whether ``step`` is owned or shared."""
        claims = self._claims.pop(step, [])
        if claims and step not in self._parameters:
            outputs: dict[int, list[SampleIndex]] = {}
            for output, claim, _ in claims:
                outputs.setdefault(output, []).append(claim)
            owners = {i: found for i, own in outputs.items() if (found := agreed(own, step.layouts[i]))}
            unanimous = step not in self.origins and len(owners) == len(outputs)
            from_batch = not unanimous and any(_is_batch(claim, step, output) for output, claim, _ in claims)
            if from_batch and self.independent and self.samples > 1:
                others = [origin.step for origin in self.origins.get(step, ())] or [by for _, _, by in claims]
                raise _coupled(max(others, key=lambda other: other.height))
            if unanimous or from_batch:
                self.origins.pop(step, None)
                self.owners[step] = {output: owners.get(output, own[0]) for output, own in outputs.items()}
                return
        for _, _, by in claims:
            self.origins.setdefault(step, set()).add(Origin(Split.ENTRIES, by))
        if step in self.origins and self.independent and self.samples > 1 and step.saved_any(self._batch):
            raise _coupled(max((origin.step for origin in self.origins[step]), key=lambda other: other.height))

    def _routes(self, step: Step) -> dict[int, Route]:
        slots = [slot for slot, value in step.operands if value.layout.shape.numel()]
        if step.rule.identity:
            return {slot: self.owners[step][slot] for slot in slots if slot in self.owners[step]}
        if step.rule.couples_rows(step) and self.independent and self.samples > 1:
            _refuse_batch_statistics(step, self.owners[step][0])
        outputs = self.owners[step]
        routes = {
            slot: route_by_rule(step, slot, outputs, _operand(step, slot).step in self._parameters, self.independent)
            for slot in slots
        }
        known = {slot: route for slot, route in routes.items() if route is not None}
        doubtful = [
            slot
            for slot, route in routes.items()
            if route is None
            or (self._probe_shared and isinstance(route, Split) and _operand(step, slot).step not in self._parameters)
        ]
        for slot, owners in measure(step, doubtful, outputs).items() if doubtful else ():
            # An operation that has no rule, and spreads each entry over a tensor like its own, mixes rows.
            mixes = not owners and slot not in known and _operand(step, slot).layout.shape == step.layouts[0].shape
            if mixes and self.independent and not is_weight(_operand(step, slot), self._parameters):
                raise _coupled(step)
            known[slot] = owners or known.get(slot) or shared_split(step, slot, outputs)
        return known


def _operand(step: Step, slot: int) -> Value:
    value = step.inputs[slot]
    assert value is not None
    return value


def _is_batch(claim: SampleIndex, step: Step, output: int) -> bool:
    """Whether a use gives each sample its own slice of the whole tensor, as no lookup in a shared table does."""
    if claim.ids is None:
        return True
    owner = claim.each(step.layouts[output].shape, claim.ids.device)
    return not (owner == NOBODY).any() and compressed(owner, claim.samples).ids is None


def _refuse_batch_statistics(step: Step, owners: SampleIndex) -> None:
    if owners.axis(step.layouts[0].shape) != 1:
        raise CoupledSamplesError(
            f"BatchNorm in training mode ({step.describe()}) normalises by statistics of the batch, so each sample's "
            "output depends on the others, and this quantity needs independent samples. Call .eval() on the layer "
            "(it must track running statistics), or use GroupNorm or LayerNorm."
        )


def _coupled(step: Step) -> CoupledSamplesError:
    return CoupledSamplesError(
        f"Samples depend on each other through {step.describe()}, and this quantity needs independent samples. "
        "Remove the operation across the batch, or detach what it computes. If the samples are not on axis 0 of "
        "the output, say where they are with batch_dim=; check batch_first= of attention and recurrent layers, too."
    )
