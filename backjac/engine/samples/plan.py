"""For every step of a graph, how its per-sample information reaches each operand.

A tensor is *owned* if each entry affects one sample, so that one stack carries all samples at once. It is *shared*
if an entry affects several: a parameter, or what is computed from parameters alone. A shared tensor that was
computed from the batch couples the samples.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence, Set
from typing import NamedTuple

from backjac.engine.graph.steps import Graph, Step
from backjac.engine.graph.sweep import Operations
from backjac.engine.samples import deferred
from backjac.engine.samples.planner import Planner, coupled, regular_runs
from backjac.engine.samples.program import Program, Routing
from backjac.engine.samples.routes import Route, Split
from backjac.engine.samples.sample_index import SampleIndex
from backjac.errors import CoupledSamplesError

#: The positions of the steps computed from the batch, or a function that finds them. It is called only if needed.
Data = Set[int] | Callable[[], Set[int]]


class Origin(NamedTuple):
    """Where and how a shared tensor's samples were split apart."""

    split: Split
    step: Step


class _KnownRoutings(dict[Hashable, Routing]):
    """The routings cached in one `Sizes`, by all else that they depend on."""


class _EarlierRoutings(dict[Hashable, tuple[Routing, Sequence[int]]]):
    """The routings of one `Form` that may serve other sizes, each with the owners that it started from."""


def plan_for(
    graph: Graph,
    roots: Sequence[SampleIndex],
    inputs: Sequence[SampleIndex | None],
    data: Data,
    independent: bool,
) -> Plan:
    """The `Plan` by rules or, where that finds the samples coupled, one by measuring, whose verdict stands."""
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
            raise coupled(*(Step(graph.trace, by) for _, by in self.routing.origins[min(shared)]))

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


def _routing(graph: Graph, roots: Sequence[SampleIndex], inputs: Sequence[SampleIndex | None], *flags: bool) -> Routing:
    """The cached routing, or else a resized one, or else a new one. ``flags`` are the last arguments of `Plan`."""
    sizes = graph.trace.sizes
    samples = roots[0].samples
    given = regular_runs([*roots, *filter(None, inputs)])
    known, earlier = sizes.table(_KnownRoutings), sizes.form.table(_EarlierRoutings)
    kind = given is None, samples > 1, len(inputs), *[each is None for each in inputs], *flags
    if routing := known.get((kind, samples, given)):
        return routing
    if given and kind in earlier:
        routing = _resized(Planner(graph, roots, inputs, *flags), samples, *earlier[kind], given)
    if routing is None:
        routing = (planner := Planner(graph, roots, inputs, *flags)).planned()
        if given and routing.is_static and not planner.has_disputes:
            earlier[kind] = routing, given
    if given and routing.is_static:
        known[kind, samples, given] = routing
    return routing


def _resized(
    planner: Planner, samples: int, old: Routing, before: Sequence[int], given: Sequence[int]
) -> Routing | None:
    """The routing from an ``old`` one for other sizes. None unless owners that were equal then are equal again.

    Only one of each set of twins is routed. ``before`` and ``given`` are the `regular_runs` of the old and new roots.
    """
    owners, routes = planner.routing.owners, planner.routing.routes
    new: dict[int, SampleIndex] = {}  # by the ``inner`` of the old ones

    def succeeds(route: Route, earlier: Route | None) -> bool:
        if isinstance(route, SampleIndex) and isinstance(earlier, SampleIndex):
            return new.setdefault(earlier.inner, route).inner == route.inner
        return route is earlier

    if not all(succeeds(SampleIndex(samples, a), SampleIndex(samples, b)) for a, b in zip(given, before)):
        return None
    for at in dict.fromkeys(old.twins.values()):
        owners[at] = {output: new[each.inner] for output, each in old.owners[at].items()}
        routes[at] = now = planner.route(at)
        if not (planner.routing.is_static and now.keys() == old.routes[at].keys()):
            return None
        if not all(succeeds(route, old.routes[at][slot]) for slot, route in now.items()):
            return None
        if Split.LAYER in now.values() and planner.is_batch_first(at) != (at in old.batch_first):
            return None
    return dataclasses.replace(
        old,
        owners={at: owners[twin] for at, twin in old.twins.items()},
        routes={at: routes[twin] for at, twin in old.twins.items()},
        batch_first=dict.fromkeys(old.batch_first, samples),
        large_weights=None,
    )
