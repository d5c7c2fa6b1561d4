"""For every step of a graph, how its per-sample information reaches each operand.

A tensor is *owned* if each entry affects one sample, so that one stack carries all samples at once. It is *shared*
if an entry affects several: a parameter, or what is computed from parameters alone. A shared tensor that was
computed from the batch couples the samples.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence, Set
from typing import NamedTuple

from torch import Tensor

from backjac._torch import Layout
from backjac.engine.graph.steps import Graph, Step
from backjac.engine.graph.structure import Place
from backjac.engine.graph.sweep import Operations
from backjac.engine.ops import Softmax
from backjac.engine.samples import deferred
from backjac.engine.samples.program import Program, Routing
from backjac.engine.samples.routes import Route, Split, is_weight, measure, route_by_rule, shared_split
from backjac.engine.samples.sample_index import NOBODY, SampleIndex, agreed, compressed
from backjac.errors import CoupledSamplesError

#: The positions of the steps computed from the batch, or a function that finds them. It is called only if needed.
Data = Set[int] | Callable[[], Set[int]]


class Origin(NamedTuple):
    """Where and how a shared tensor's samples were split apart."""

    split: Split
    step: Step


class _KnownRoutings(dict[Hashable, Routing]):
    """Of one cached graph, by all else that they depend on."""


class _EarlierRoutings(dict[Hashable, tuple[Routing, Sequence[int]]]):
    """Of one `Form`: those that may serve other sizes, each with the owners that it started from."""


def plan_for(
    graph: Graph,
    roots: Sequence[SampleIndex],
    inputs: Sequence[SampleIndex | None],
    data: Data,
    independent: bool,
) -> Plan:
    """The plan by rules or, where that finds the samples coupled, one by measuring, whose verdict stands."""
    with contextlib.suppress(CoupledSamplesError):
        return Plan(graph, roots, inputs, data, independent)
    try:
        return Plan(graph, roots, inputs, data, independent, probe_shared=True)
    except CoupledSamplesError:
        # Among samples in any order, a few rows, such as an expert's one token, may fit a regular order by chance.
        # And what a slice passes over may serve another sample, as a class token does that each row has a copy of.
        with contextlib.suppress(CoupledSamplesError):
            return Plan(graph, roots, inputs, data, independent, probe_shared=True, guess=False)
        raise


class Plan:
    """The owners of every owned tensor of ``graph``, and the route to every operand.

    Args:
        graph: Its targets are the parameters, which are shared, followed by one owned tensor per entry of ``inputs``.
        roots: The owners of the graph's roots.
        inputs: The owners that those other targets must turn out to have; None for any.
        data: The steps that were computed from the batch, and so must not be shared.
        independent: Refuse coupled samples. Otherwise an entry counts as its own row's, whatever else it affects.
        probe_shared: Measure before calling a computed operand shared. A product with a one-hot matrix looks like a
            layer whose weight derives from the batch, but only moves rows about.
        guess: Extend a regular order to entries that affect no output. Without it, no tensor but a parameter may be
            both owned and shared.
    """

    def __init__(
        self,
        graph: Graph,
        roots: Sequence[SampleIndex],
        inputs: Sequence[SampleIndex | None] = (),
        data: Data = frozenset(),
        independent: bool = True,
        probe_shared: bool = False,
        guess: bool = True,
    ) -> None:
        self.graph, self.samples, self.independent = graph, roots[0].samples, independent
        self.routing = _routing(graph, roots, inputs, independent, probe_shared, guess)
        self.operations = Operations(graph.trace, samples=self.routing.batch_first)
        if callable(data):
            data = data() if self.routing.detours else set()
        if independent and self.samples > 1 and (shared := data & self.routing.origins.keys()):
            raise _coupled(*(Step(graph.trace, by) for _, by in self.routing.origins[min(shared)]))

    def program(self, beside_autograd: bool = False) -> Program:
        programs = self.routing.programs
        if beside_autograd not in programs:
            programs[beside_autograd] = Program(self.routing, self.operations, beside_autograd)
        return programs[beside_autograd]

    @functools.cached_property
    def owners(self) -> dict[Step, dict[int, SampleIndex]]:
        """For each owned step, the owners of its outputs."""
        return {self.graph.steps[position]: owners for position, owners in self.routing.owners.items()}

    @functools.cached_property
    def origins(self) -> dict[Step, set[Origin]]:
        """For each shared step, the splits that reach it."""
        steps, origins = self.graph.steps, self.routing.origins
        return {steps[position]: {Origin(how, steps[by]) for how, by in each} for position, each in origins.items()}

    @functools.cached_property
    def chunks_of_heads(self) -> dict[int, int]:
        """See `deferred.chunks_of_heads`."""
        return deferred.chunks_of_heads(self.graph)

    def detours(self) -> dict[Step, Step]:
        """Each shared step that reaches its user through more than views, with the uppermost such operation."""
        return {self.graph.steps[position]: self.graph.steps[by] for position, by in self.routing.detours.items()}


def _routing(graph: Graph, roots: Sequence[SampleIndex], inputs: Sequence[SampleIndex | None], *how: bool) -> Routing:
    """That of an earlier pass, or else one from that for other sizes, or else a new one."""
    sizes = graph.trace.sizes
    samples = roots[0].samples
    given = _regular([*roots, *filter(None, inputs)])
    known, earlier = sizes.table(_KnownRoutings), sizes.form.table(_EarlierRoutings)
    kind = given is None, samples > 1, len(inputs), *[each is None for each in inputs], *how
    if routing := known.get((kind, samples, given)):
        return routing
    if given and kind in earlier:
        routing = _Planner(graph, roots, inputs, *how).resized(*earlier[kind], given)
    if routing is None:
        routing = (planner := _Planner(graph, roots, inputs, *how)).planned()
        if given and routing.is_static and not planner.has_disputes:
            earlier[kind] = routing, given
    if given and routing.is_static:
        known[kind, samples, given] = routing
    return routing


class _Claim(NamedTuple):
    """What the step ``by`` says of the owners of an output that it uses."""

    output: int
    owners: SampleIndex
    by: int


class _Planner:
    """Goes once from the roots to the targets. Each step is settled by its uses, and then routes its operands."""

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
                routing.routes[position] = routes = self._routes(position)
                for slot, route in routes.items():
                    self._claim(operands[slot], route, position)
                if Split.LAYER in routes.values() and self._is_batch_first(position):
                    routing.batch_first[position] = self._roots[0].samples
            elif operands and position in routing.origins:
                self._pass_on_origins(position)
        return routing

    def resized(self, old: Routing, before: Sequence[int], given: Sequence[int]) -> Routing | None:
        """`planned`, from its result for other sizes. That holds if owners which were equal are equal again.

        So only the first of all twins has to be routed. ``before`` and ``given`` are the `_regular` of both roots.
        """
        samples, owners, routes = self._roots[0].samples, self.routing.owners, self.routing.routes
        new: dict[int, SampleIndex] = {}  # by the ``inner`` of the old ones

        def succeeds(route: Route, earlier: Route | None) -> bool:
            if isinstance(route, SampleIndex) and isinstance(earlier, SampleIndex):
                return new.setdefault(earlier.inner, route).inner == route.inner
            return route is earlier

        if not all(succeeds(SampleIndex(samples, a), SampleIndex(samples, b)) for a, b in zip(given, before)):
            return None
        for at in dict.fromkeys(old.twins.values()):
            owners[at] = {output: new[each.inner] for output, each in old.owners[at].items()}
            routes[at] = now = self._routes(at)
            if not (self.routing.is_static and now.keys() == old.routes[at].keys()):
                return None
            if not all(succeeds(route, old.routes[at][slot]) for slot, route in now.items()):
                return None
            if Split.LAYER in now.values() and self._is_batch_first(at) != (at in old.batch_first):
                return None
        return dataclasses.replace(
            old,
            owners={at: owners[twin] for at, twin in old.twins.items()},
            routes={at: routes[twin] for at, twin in old.twins.items()},
            batch_first=dict.fromkeys(old.batch_first, samples),
            large_weights=None,
        )

    def _is_batch_first(self, position: int) -> bool:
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
            from_batch = not unanimous and any(_is_batch(each, layouts[i], self._roots) for i, each, _ in claims)
            if self._refuses and (from_batch or not (unanimous or self._guess)):
                others = [by for _, by in origins.get(position, ())] or [claim.by for claim in claims]
                raise _coupled(*(Step(self._trace, other) for other in others))
            if unanimous or from_batch:
                origins.pop(position, None)
                owners[position] = {output: settled.get(output, own[0]) for output, own in outputs.items()}
                return
        origins.setdefault(position, set()).update((Split.ENTRIES, claim.by) for claim in claims)

    def _routes(self, position: int) -> dict[int, Route]:
        owners, operands = self.routing.owners[position], self._trace.wiring.operands[position]
        regular = _regular(owners.values())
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
            parameters = {Step(self._trace, position) for position in self._parameters} if mixes else set()
            if mixes and self._independent and not is_weight(operands[slot], parameters):
                raise _coupled(step)
            routes[slot] = owners or by_rule.get(slot) or shared_split(step, slot, outputs)
        return routes


def _regular(indices: Iterable[SampleIndex]) -> tuple[int, ...] | None:
    """What tells these indices from others of the same batch, if they hold no tensor."""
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


def _is_batch(claim: SampleIndex, layout: Layout, roots: Sequence[SampleIndex]) -> bool:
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


def _coupled(*suspects: Step) -> CoupledSamplesError:
    step = max(suspects, key=lambda each: each.height)
    return CoupledSamplesError(
        f"Samples depend on each other through {step.describe()}, and this quantity needs independent samples. Remove "
        "the operation across the batch or, unless you clip, detach its result. Check batch_first= of attention and "
        "recurrent layers. If the input's rows are not your samples, say which are, with backjac.per_sample(output, "
        "ids) or extend(model, batch_dim=...)."
    )
