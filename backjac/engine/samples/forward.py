"""The owners of tensors that were computed from others, whose owners are known."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence

from torch import Tensor

from backjac._torch import Edge, layout_of
from backjac.engine.graph.linearization import Linearization
from backjac.engine.samples.plan import Plan
from backjac.engine.samples.probe import probe
from backjac.engine.samples.sample_index import SampleIndex, compressed
from backjac.errors import CoupledSamplesError


def owners_above(edge: Edge, known: Mapping[Edge, SampleIndex]) -> SampleIndex | None:
    """The owners of ``edge``, which was computed from the ``known`` tensors; None if an entry has several."""
    samples, layout = next(iter(known.values())).samples, layout_of(edge)
    if edge in known or samples == 1:
        return known.get(edge, SampleIndex(1, 1))
    linear = Linearization([edge], list(known), stop=known, plain=True)
    if layout.shape.numel() % samples == 0:  # most often the samples are still in order, and rules can prove it
        guess = SampleIndex(samples, layout.shape.numel() // samples)
        with contextlib.suppress(CoupledSamplesError):
            if not Plan(linear.graph, [guess], list(known.values())).origins:
                return guess
    return measured_above(linear, [edge], known, "the loss")[0]


def measured_above(
    linear: Linearization, edges: Sequence[Edge], known: Mapping[Edge, SampleIndex], where: str
) -> list[SampleIndex | None]:
    """Measure the owners of ``edges``, the outputs of ``linear``, by forward sweeps from its ``known`` inputs."""
    layouts, samples = list(map(layout_of, edges)), next(iter(known.values())).samples

    def jvp(stacks: dict[int, Tensor]) -> dict[int, Tensor]:
        results = enumerate(linear.jvp(list(stacks.values())))
        return {at: layouts[at].zeros(2) if stack is None else stack for at, stack in results}

    inputs = {at: (owners, layout_of(edge)) for at, (edge, owners) in enumerate(known.items())}
    measured = zip(layouts, probe(jvp, inputs, lambda: where).values())
    return [each and compressed(each.each(layout.shape, layout.device), samples) for layout, each in measured]
