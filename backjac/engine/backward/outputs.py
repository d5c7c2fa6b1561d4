"""From the marks on a graph to its outputs and their samples."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from backjac import _torch
from backjac._torch import Edge, Node
from backjac.engine.graph.table import rule_of
from backjac.engine.graph.trace import walk
from backjac.engine.marks import OUTPUTS, Call, Output, Statement
from backjac.engine.samples.coordinates import layout_of
from backjac.engine.samples.sample_index import SampleIndex, compressed
from backjac.errors import AmbiguityWarning

_FEW_NODES = 64


def stated_marks(node: Node) -> list[Output]:
    """Those of `per_sample`. The base of a stated view stands in for it only after a change in place."""
    return [
        mark
        for mark in node.metadata.get(OUTPUTS, ())
        if isinstance(mark.call, Statement) and (mark.position is not None or mark.call.was_changed)
    ]


def following_a_statement(nodes: Sequence[Node]) -> set[Node]:
    """The nodes that `per_sample` marked, and all that were computed from them."""
    found = [node for node in nodes if stated_marks(node)]
    consumers: dict[Node, list[Node]] = {}
    for node in nodes if found else ():
        for source, _ in node.next_functions:
            consumers.setdefault(source, []).append(node)
    seen = set(found)
    for node in found:
        new = set(consumers.get(node, ())) - seen
        seen |= new
        found += new
    return seen


def owners_of(edge: Edge, mark: Output) -> SampleIndex | str:
    """The samples of a marked tensor, or why it has none."""
    if mark.owners is None:
        shape, axis = layout_of(edge).shape, mark.call.batch_dim
        if not -len(shape) <= axis < len(shape):
            return "An output of the model has no axis batch_dim"
        return SampleIndex.along(shape, axis % len(shape))
    return mark.owners


def with_common_size(owners: dict[Edge, SampleIndex]) -> dict[Edge, SampleIndex]:
    """Outputs whose rows are named by ids need not have rows for the last samples. Orderly ids become a rule."""
    samples, results = max(each.samples for each in owners.values()), dict(owners)
    for edge, each in owners.items():
        if each.ids is None or not samples:
            continue
        if samples == 1 or not len(each.ids):
            results[edge] = SampleIndex(samples, each.inner * len(each.ids))
        elif (order := compressed(each.ids, samples)).ids is None:
            results[edge] = SampleIndex(samples, each.inner * order.inner)
        else:
            results[edge] = SampleIndex(samples, each.inner, each.ids)
    return results


def unfolded(owners: dict[Edge, SampleIndex], lengths: Collection[int]) -> dict[Edge, SampleIndex]:
    """Give outputs with several rows for each sample, as a router's logits have, to those samples.

    Only if the ``lengths`` of the inputs tell the samples from the rows, and the other outputs were computed from
    these, so that the plan checks which rows are whose.
    """
    samples = min((each.samples for each in owners.values()), default=0)
    folded = {edge: each for edge, each in owners.items() if each.samples not in lengths and each.ids is None}
    if not samples or samples not in lengths or not folded:
        return owners
    sources = walk(node for (node, _), each in owners.items() if each.samples == samples)
    below = {edge for node in sources for edge in node.next_functions}
    return owners | {
        edge: SampleIndex(samples, each.inner * each.samples // samples)
        for edge, each in folded.items()
        if edge in below and each.samples % samples == 0
    }


def joined(owners: dict[Edge, SampleIndex]) -> dict[Edge, SampleIndex]:
    """Outputs with differing batch sizes as one batch, in which the samples of each size follow each other."""
    sizes = list(dict.fromkeys(each.samples for each in owners.values()))
    if len(sizes) == 1:
        return owners
    results = {}
    for edge, each in owners.items():
        ids = torch.arange(each.samples, device=layout_of(edge).device) if each.ids is None else each.ids
        inner = layout_of(edge).shape.numel() // len(ids) if each.samples == 1 else each.inner
        results[edge] = SampleIndex(sum(sizes), inner, ids + sum(sizes[: sizes.index(each.samples)]))
    return results


def batch_among(inputs: Sequence[Tensor], *sizes: int) -> list[Tensor]:
    """The inputs that hold data for each sample. A vector of integers may be positions, which all samples share."""
    dense = [x for x in inputs if x.layout == torch.strided and not x.is_nested and not isinstance(x, nn.Parameter)]
    return [x for x in dense if x.dim() > (not x.is_floating_point()) and len(x) in sizes]


def warn_of_doubtful_rows(marks: Mapping[Edge, Output], samples: int, loss_couples: Callable[[], bool]) -> None:
    """Axis 0 of a module's output is taken at its word. Say so where its rows are unlikely to be samples."""
    for edge, mark in marks.items():
        if mark.owners is not None:
            continue
        shape, lengths = layout_of(edge).shape, [] if mark.call.batch_dim else mark.call.top.lengths
        if lengths and mark.call.caller and (samples not in lengths or samples > lengths[0]):
            _warn(
                f"The model returns its loss, so its samples are the {samples} rows that its last layer returns, but "
                f"its input has {lengths[0]}. If the rows are tokens, fold them after that layer, or name the sample "
                "of each with backjac.per_sample(logits, ids)."
            )
        elif lengths and samples == 1 < lengths[0] and len(shape) > 2 and shape[1] == lengths[0]:
            _warn(
                f"An output of shape {list(shape)} counts as one sample, but the input has {lengths[0]} rows. If the "
                "samples are on its axis 1, pass output[0] through backjac.per_sample."
            )
        elif len(marks) > 1 and samples > 1 and _seems_shared(edge[0], mark.call, loss_couples):
            _warn(
                f"An output of shape {list(shape)} seems to come from parameters alone, and its {samples} rows are "
                "taken for the samples. If all samples share it, as they do a standard deviation, return it expanded "
                "to [N, ...]. If not, pass it through backjac.per_sample."
            )


def _seems_shared(node: Node, call: Call, loss_couples: Callable[[], bool]) -> bool:
    """As a table of prototypes does: a few operations that show no sign of the input, and a loss that mixes rows."""
    nodes = list(itertools.islice(walk([node]), _FEW_NODES + 1))
    if len(nodes) > _FEW_NODES:
        return False
    if _depends_on_parameters_alone(nodes):
        return True
    inputs = {x.untyped_storage() for ref in call.top.inputs if (x := ref()) is not None and x.layout == torch.strided}
    saved = (x for each in nodes for x in _torch.stored_tensors(each) if x.layout == torch.strided)
    return bool(inputs) and not any(x.untyped_storage() in inputs for x in saved) and loss_couples()


def _depends_on_parameters_alone(nodes: Iterable[Node]) -> bool:
    """Whether no layer, lookup or broadcast among ``nodes`` could have brought in the batch."""
    for node in nodes:
        kind, sources = _torch.kind_of(node), node.next_functions
        if kind == "AccumulateGrad":
            if not isinstance(node.variable, nn.Parameter):
                return False
        elif (rule := rule_of(kind)).repeats or rule.looks_up:
            return False
        elif any(source is None for source, _ in sources):
            shapes = [layout_of(edge).shape for edge in sources if edge[0] is not None]
            if not rule.elementwise or layout_of((node, 0)).shape not in shapes:
                return False
    return True


def _warn(message: str) -> None:
    warnings.warn(message, AmbiguityWarning, stacklevel=2)
