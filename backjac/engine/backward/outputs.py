"""From the marks on a graph to its outputs and their samples."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence

import torch

from backjac._torch import Edge, Node, layout_of
from backjac.engine.graph.steps import Graph
from backjac.engine.marks import OUTPUTS, Call, Output, Statement
from backjac.engine.samples.sample_index import SampleIndex, compressed
from backjac.errors import BatchError


def stated_marks(node: Node) -> list[Output]:
    """The marks that `per_sample` left on a node. One on the base of a view counts only after a change in place."""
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


def stated_owners(edge: Edge, mark: Output) -> SampleIndex | None:
    """The owners of a marked output, by `per_sample` or ``batch_dim``; None if they must be followed from the input."""
    if isinstance(mark.owners, str):
        raise BatchError(mark.owners)
    owners, shape, axis = mark.owners, layout_of(edge).shape, mark.call.batch_dim
    if owners is None and not all(argument.source.shape.numel() for argument in mark.call.top.arguments[:1]):
        axis = axis or 0  # an input without entries leaves no trace
    if owners is None and axis is not None:
        if not -len(shape) <= axis < len(shape):
            raise BatchError(
                f"An output of shape {list(shape)} has no axis batch_dim={axis}. Pass extend the axis that counts the "
                "samples, or state them with backjac.per_sample."
            )
        return SampleIndex.along(shape, axis % len(shape))
    return owners


def with_common_size(owners: dict[Edge, SampleIndex]) -> dict[Edge, SampleIndex]:
    """The owners with one batch size, since an output's ids may lack the last samples. Ordered ids become regular."""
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


def joined(owners: dict[Edge, SampleIndex]) -> dict[Edge, SampleIndex]:
    """The owners of outputs with differing batch sizes as those of one batch, with one range of samples per size."""
    sizes = list(dict.fromkeys(each.samples for each in owners.values()))
    if len(sizes) == 1:
        return owners
    results = {}
    for edge, each in owners.items():
        ids = torch.arange(each.samples, device=layout_of(edge).device) if each.ids is None else each.ids
        inner = layout_of(edge).shape.numel() // len(ids) if each.samples == 1 else each.inner
        results[edge] = SampleIndex(sum(sizes), inner, ids + sum(sizes[: sizes.index(each.samples)]))
    return results


def require_same_samples(marks: Mapping[Edge, Output], samples: int, loss: Callable[[], Graph]) -> None:
    """Raise if several forward passes, whose rows n count as one sample, look like a loop over parts of a batch.

    They do if a model got single rows, or different rows of one tensor, and the loss only adds up its results.
    """
    tops = {edge: mark.call.top for edge, mark in marks.items()}
    calls = [call for call in dict.fromkeys(tops.values()) if call.arguments and not call.continues]
    for first, second in itertools.pairwise(sorted(calls, key=lambda call: id(call.module()))):
        (_, one, piece), (_, other, other_piece) = first.arguments[0], second.arguments[0]
        are_pieces = piece and other_piece and piece[0] == other_piece[0] and piece != other_piece
        is_loop = first.module() is second.module() and (
            are_pieces or (samples == 1 and not (one() is other() is not None))
        )
        if is_loop and not _meet(loss(), [tops.get(edge) for edge in marks], first, second):
            raise BatchError(
                "The loss adds up forward passes on single rows or on parts of a batch, which may hold the same "
                "samples or different ones. If row n of each pass is one sample, pass each output through "
                "backjac.per_sample(output). If every row is a sample of its own, compute the loss from "
                "backjac.per_sample(torch.cat(outputs)), or make one pass."
            )


def _meet(loss: Graph, calls: Sequence[Call | None], first: Call, second: Call) -> bool:
    """Whether an operation that is not linear reads the outputs of both calls."""
    reads = {step: {call} for step, call in zip(loss.targets, calls) if step}
    for step in reversed(loss.steps):
        reads[step] = reads.get(step, set()).union(*(reads[value.step] for _, value in step.operands)) & {first, second}
        if len(reads[step]) == 2 and not step.is_linear:
            return True
    return False
