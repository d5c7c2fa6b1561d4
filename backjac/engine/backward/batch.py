"""The samples of a forward pass, as `search` has found them, and how its labels compare with a plan."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from backjac._torch import Edge, Layout
from backjac.engine.samples.labelling import Labeller
from backjac.engine.samples.labels import Mixer
from backjac.engine.samples.plan import Plan
from backjac.engine.samples.sample_index import SampleIndex, agreed
from backjac.errors import BackjacError

Owners = dict[Edge, SampleIndex]

STATE_THEM = (
    "Say what the samples are: extend(model, batch_dim=0) if they are the rows of the output, or else "
    "backjac.per_sample(output, ids)."
)


class Batch(NamedTuple):
    """The samples of a forward pass.

    Attributes:
        owners: The owners of the outputs that have samples. All samples share the other outputs.
        labeller: Knows what was computed from the batch.
        rows: The number of rows of the input that the labels count.
        is_proven: Whether rules or forward sweeps show that each entry was computed from its owner's row.
        is_followed: Whether the samples are those rows of the input.
        mixer: Where samples met outside the graph, if they did.
        doubt: The error for quantities that keep samples apart, if ``owners`` are no more than an order of rows.
    """

    owners: Owners
    labeller: Labeller
    rows: int
    is_proven: bool = False
    is_followed: bool = False
    mixer: Mixer | None = None
    doubt: BackjacError | None = None


def at_entries(plan: Plan, labeller: Labeller) -> Iterator[tuple[SampleIndex, SampleIndex, Layout]]:
    """For each value that data went into: its owners by the labels, those by the plan, and its layout."""
    found = labeller.of_graph(plan.graph)
    for (position, output), label in found.entries.items():
        planned = plan.routing.owners.get(position, {}).get(output)
        layout = plan.graph.trace.sizes.layouts[position][output]
        if planned and label.owners and label.sources & ~found.shared and layout.shape.numel():
            yield label.owners, planned, layout


def are_equal(first: SampleIndex, second: SampleIndex, layout: Layout) -> bool:
    if first.samples != second.samples:
        return False
    return first.same_as(second) or agreed([first, second], layout, guess=False) is not None
