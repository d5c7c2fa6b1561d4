"""The walk from the roots to the targets that makes a plan. A step is settled by its uses, then routes its operands."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from backjac._torch import Layout
from backjac.engine.graph.steps import Graph, Step
from backjac.engine.graph.structure import Place
from backjac.engine.ops import Softmax
from backjac.engine.samples.program import Routing
from backjac.engine.samples.routes import Route, Split, is_weight, measure, route_by_rule, shared_split
from backjac.engine.samples.sample_index import NOBODY, SampleIndex, agreed, compressed
from backjac.errors import CoupledSamplesError


class _Claim(NamedTuple):
    """What the step ``by`` says of the owners of an output that it uses."""

    output: int
    owners: SampleIndex
    by: int


class Planner:
    """Fills a `Routing`. `Plan` explains the arguments."""

    def __init__(
        self,
        graph: Graph,
        roots: Sequence[SampleIndex],
        inputs: Sequence[SampleIndex | None],
        independent: bool,
        probe_shared: bool,
        guess: bool,
    ) -> None:
        self._trace, wiring, self._sizes = graph.trace, graph.wiring, graph.trace.sizes
        self._independent, self._probe_shared, self._guess = independent, probe_shared, guess
        self._roots, self._refuses = roots, independent and roots[0].samples > 1
        count = len(wiring.targets) - len(inputs)
        self._parameters = {position for position in wiring.targets[:count] if position is not None}
        self._claims: dict[int, list[_Claim]] = {}
        self._masked: list[Tensor | None] = []  # owners that are not simplified, since their gaps matter
        self._twins: dict[Hashable, int] = {}
        self.routing, self.has_disputes = Routing(), False
        expected = [None if position is None else (position, 0) for position in wiring.targets[count:]]
        for source, owners in zip([*wiring.roots, *expected], [*roots, *inputs]):
            if source and owners:
                self._claim(source, owners, source[0])

    def planned(self) -> Routing:
        routing = self.routing
        for position, operands in enumerate(self._trace.wiring.operands):
            if position in self._claims:
                self._settle(position, self._claims.pop(position))
            if position in routing.owners:
                routing.routes[position] = routes = self.route(position)
                for slot, route in routes.items():
                    self._claim(operands[slot], route, position)
                if Split.LAYER in routes.values() and self.is_batch_first(position):
                    routing.batch_first[position] = self._roots[0].samples
            elif operands and position in routing.origins:
                self._pass_on_origins(position)
        return routing

    def is_batch_first(self, position: int) -> bool:
        owners, size = self.routing.owners[position][0], self._sizes.layouts[position][0].shape.numel()
        return owners.ids is None and (owners.samples == 1 or owners.inner * owners.samples == size)

    def _claim(self, source: Place, route: Route, by: int) -> None:
        if isinstance(route, SampleIndex):
            self._claims.setdefault(source[0], []).append(_Claim(source[1], route, by))
        else:
            self.routing.origins.setdefault(source[0], set()).add((route, by))

    def _pass_on_origins(self, position: int) -> None:
        origins, detours, wiring = self.routing.origins, self.routing.detours, self._trace.wiring
        for slot, (below, _) in wiring.operands[position].items():
            if self._sizes.input_layouts[position][slot].shape.numel():
                origins.setdefault(below, set()).update(origins[position])
            if position in detours or not wiring.types[position].op.passes_factors(Step(self._trace, position)):
                detours[below] = detours.get(position, position)

    def _settle(self, position: int, claims: list[_Claim]) -> None:
        """Decide, from all uses of its outputs, whether the step is owned or shared."""
        owners, origins, layouts = self.routing.owners, self.routing.origins, self._sizes.layouts[position]
        if position not in self._parameters:
            ids = claims[0].owners.ids
            if (
                len(claims) == 1
                and (ids is None or any(ids is own for own in self._masked))
                and position not in origins
            ):
                owners[position] = {claims[0].output: claims[0].owners}
                return
            outputs: dict[int, list[SampleIndex]] = {}
            for claim in claims:
                outputs.setdefault(claim.output, []).append(claim.owners)
            settled = {i: found for i, own in outputs.items() if (found := agreed(own, layouts[i], self._guess))}
            self.has_disputes |= len(settled) < len(outputs)  # which other sizes may not have
            unanimous = position not in origins and len(settled) == len(outputs)
            from_batch = not unanimous and any(_holds_the_batch(each, layouts[i], self._roots) for i, each, _ in claims)
            if self._refuses and (from_batch or not (unanimous or self._guess)):
                others = [by for _, by in origins.get(position, ())] or [claim.by for claim in claims]
                raise coupled(*(Step(self._trace, other) for other in others))
            if unanimous or from_batch:
                origins.pop(position, None)
                owners[position] = {output: settled.get(output, own[0]) for output, own in outputs.items()}
                return
        origins.setdefault(position, set()).update((Split.ENTRIES, claim.by) for claim in claims)

    def route(self, position: int) -> dict[int, Route]:
        """The route to each operand of an owned step, by slot. Twins share one answer."""
        owners, operands = self.routing.owners[position], self._trace.wiring.operands[position]
        regular = regular_runs(owners.values())
        key = self._sizes.likeness[position], regular, *owners, *[s[0] in self._parameters for s in operands.values()]
        self.routing.twins[position] = twin = self._twins.get(key, position)
        if twin != position:
            return self.routing.routes[twin]
        step = Step(self._trace, position)
        by_rule = self._routes_by_rule(step, owners)
        routes = {slot: route for slot, route in by_rule.items() if route is not None}
        doubtful = [
            slot
            for slot, route in by_rule.items()
            if route is None
            or (self._probe_shared and isinstance(route, Split) and operands[slot][0] not in self._parameters)
        ]
        if self._probe_shared and step.op is Softmax and _has_samples_as_rows(step, owners[0]):
            self.routing.is_static = False
            if exact := measure(step, [0], owners, exact=True)[0]:
                self._masked.append(exact.ids)
                return {0: exact}
        if not self._guess and step.op.selects and step.op.moves:
            doubtful = list(by_rule)
        if doubtful:
            self.routing.is_static = False
            return routes | self._measured_routes(step, doubtful, routes)
        if regular:
            self._twins[key] = position
        return routes

    def _routes_by_rule(self, step: Step, owners: dict[int, SampleIndex]) -> dict[int, Route | None]:
        slots = [slot for slot, layout in step.input_layouts.items() if layout.shape.numel()]
        if step.op.identity:
            return {slot: owners[slot] for slot in slots if slot in owners}
        if self._refuses and step.op.couples_rows(step):
            _refuse_batch_statistics(step, owners[0])
        operands = self._trace.wiring.operands[step.position]
        return {
            slot: route_by_rule(step, slot, owners, operands[slot][0] in self._parameters, self._independent)
            for slot in slots
        }

    def _measured_routes(self, step: Step, slots: list[int], by_rule: dict[int, Route]) -> dict[int, Route]:
        outputs, operands, routes = self.routing.owners[step.position], dict(step.operands), {}
        for slot, owners in measure(step, slots, outputs, exact=self._probe_shared).items():
            # An operation that has no rule, and spreads each entry over a tensor like its own, mixes rows.
            mixes = not owners and slot not in by_rule and operands[slot].layout.shape == step.layouts[0].shape
            if mixes and self._independent and not is_weight(operands[slot], self._parameters):
                raise coupled(step)
            routes[slot] = owners or by_rule.get(slot) or shared_split(step, slot, outputs)
        return routes


def regular_runs(indices: Iterable[SampleIndex]) -> tuple[int, ...] | None:
    """The ``inner`` of each index, which describes a regular order in full; None if any has ``ids``."""
    found = []
    for index in indices:
        if index.ids is not None:
            return None
        found.append(index.inner)
    return tuple(found)


def _has_samples_as_rows(step: Step, owners: SampleIndex) -> bool:
    """Whether the samples lie along the rows of score matrices, as packed documents do that only a mask keeps apart."""
    shape = step.layouts[0].shape
    return len(shape) > 1 and owners.axis(shape) in (len(shape) - 2, None)


def _holds_the_batch(claim: SampleIndex, layout: Layout, roots: Sequence[SampleIndex]) -> bool:
    """Whether a use gives each sample its own slice of the whole tensor, as no lookup in a shared table does."""
    if claim.ids is None or any(root.ids is not None and root.ids.equal(claim.ids.to(root.ids)) for root in roots):
        return True
    owner = claim.each(layout.shape, claim.ids.device)
    return not (owner == NOBODY).any() and compressed(owner, claim.samples).ids is None


def _refuse_batch_statistics(step: Step, owners: SampleIndex) -> None:
    if owners.axis(step.layouts[0].shape) != 1:
        raise CoupledSamplesError(
            f"BatchNorm in training mode ({step.describe()}) normalises by statistics of the batch, so each sample's "
            "output depends on the others, and this quantity needs independent samples. Call .eval() on the layer "
            "(it must track running statistics), or use GroupNorm or LayerNorm."
        )


def coupled(*suspects: Step) -> CoupledSamplesError:
    step = max(suspects, key=lambda each: each.height)
    return CoupledSamplesError(
        f"Samples depend on each other through {step.describe()}, and this quantity needs independent samples. Remove "
        "the operation across the batch or, unless you clip, detach its result. Check batch_first= of attention and "
        "recurrent layers. If the input's rows are not your samples, say which are, with backjac.per_sample(output, "
        "ids) or extend(model, batch_dim=...)."
    )
