"""A head that lies past the model's outputs belongs to the model all the same.

A model that never holds all its logits cannot return them. So where the loss multiplies by a weight and takes a softmax
of the result, those logits count as the outputs, or the rows' losses if the head is fused.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch

from backjac import _torch
from backjac._torch import Edge, Node, layout_of
from backjac.engine import ops
from backjac.engine.backward.cut import given_labels
from backjac.engine.graph.linearization import Linearization
from backjac.engine.graph.trace import walk
from backjac.engine.marks import Output
from backjac.engine.samples.flows import ENTRIES
from backjac.engine.samples.forward import measured_above, owners_above
from backjac.engine.samples.labelling import Labeller
from backjac.engine.samples.sample_index import SampleIndex
from backjac.errors import CoupledSamplesError


class Head(NamedTuple):
    """An output layer: the node of its matrix ``product``, and ``rows``, the input that it multiplies."""

    product: Node
    rows: Edge


def head_under(edge: Edge) -> Head | None:
    """The head that made ``edge``, which is logits or the result of a fused head; None if there is none."""
    if issubclass(ops.op_of(edge[0]), ops.FusedHead):
        return Head(edge[0], edge[0].next_functions[0])
    chain = ops.down_to_product(edge[0])
    return Head(chain[-1], chain[-1].next_functions[-2]) if chain else None


def heads_in(loss: Collection[Node], outputs: Mapping[Edge, Output]) -> dict[Edge, Output]:
    """The logits and fused heads among the nodes of a loss, each marked as an output of the call that gave its rows.

    A frozen head after the model's call is left in the loss, where the user has put it.
    """
    found = {}
    for node in loss:
        is_fused = issubclass(op := ops.op_of(node), ops.FusedHead)
        edge = (node, 0) if is_fused else node.next_functions[0] if op in ops.NORMALIZERS else None
        if edge is None or not (head := head_under(edge)) or head.product not in loss:
            continue
        weight = None if is_fused else head.product.next_functions[-1][0]
        weights = [] if weight is None else list(walk([weight]))
        is_shared = is_fused or not any(
            ENTRIES in each.metadata or (each, 0) in outputs for each in (head.product, *weights)
        )
        mark = _first_output(head.rows, outputs)
        if mark and is_shared and (is_fused or weights or mark.call.parent):
            found[edge] = Output(edge[1], mark.call)
    return found


def returned_chunks(outputs: Mapping[Edge, Output]) -> dict[Edge, Edge]:
    """The outputs that are logits which one module made in checkpointed chunks, each with its head's input."""
    heads = {
        edge: head.rows
        for edge, mark in (outputs.items() if len(outputs) > 1 else ())
        if mark.call.batch_dim is None and ops.is_recomputed_head(edge[0]) and (head := head_under(edge))
    }
    is_one_head = len(heads) > 1 and len({outputs[edge].call.module() for edge in heads}) == 1
    return heads if is_one_head else {}


def _first_output(edge: Edge, outputs: Mapping[Edge, Output]) -> Output | None:
    edges, seen = [edge], {edge}
    for each in edges:
        if each in outputs:
            return outputs[each]
        edges += (new := [below for below in (each[0].next_functions if each[0] else ()) if below not in seen])
        seen.update(new)
    return None


def owners_of_heads(
    edges: Collection[Edge], known: Mapping[Edge, SampleIndex], labeller: Labeller
) -> dict[Edge, SampleIndex | None]:
    """The owners of heads' outputs, or None where rows are mixed. Only their inputs are measured, not the logits."""
    heads = {edge: head for edge in edges if (head := head_under(edge))}
    samples, found = next(iter(known.values())).samples, dict[Edge, SampleIndex | None].fromkeys(heads)
    if samples == 1:
        return {edge: SampleIndex(1, layout_of(edge).shape.numel()) for edge in heads}
    for (edge, head), owners in zip(heads.items(), _of_chunks([head.rows for head in heads.values()], known, labeller)):
        shape, entries = layout_of(head.rows).shape, _torch.layouts(head.product)[0].shape.numel()
        if not entries:
            found[edge] = SampleIndex(samples, 0)
        elif rows := owners and owners.of_rows(count := shape[:-1].numel(), shape.numel()):
            product = SampleIndex(samples, rows.inner * (entries // count), rows.ids)
            found[edge] = owners_above(edge, {(head.product, 0): product}) if _reorders(edge, head) else product
    return found


def mixed_rows() -> CoupledSamplesError:
    return CoupledSamplesError(
        "A row that enters the head was computed from several samples, and this quantity needs independent ones. "
        "Remove the operation across the batch, or make those rows one sample with backjac.per_sample(output, ids)."
    )


def _reorders(edge: Edge, head: Head) -> bool:
    chain = ops.down_to_product(edge[0]) if edge[0] is not head.product else []
    sizes = {_torch.layouts(node)[0].shape.numel() for node in chain}
    return len(sizes) > 1 or not all(op.elementwise or op.reshapes for op in map(ops.op_of, chain[:-1]))


def _of_chunks(edges: list[Edge], known: Mapping[Edge, SampleIndex], labeller: Labeller) -> list[SampleIndex | None]:
    """`_owners_of`, but chunks of the rows of one tensor take their owners from that whole tensor."""
    node, rank = edges[0][0], len(layout_of(edges[0]).shape)
    if ops.op_of(node) is not ops.Chunks or _torch.option(node, "dim") % rank or any(e[0] is not node for e in edges):
        return _owners_of(edges, known, labeller)
    shape = layout_of(node.next_functions[0]).shape
    (owners,) = _owners_of(node.next_functions[:1], known, labeller)
    if not (rows := owners and shape.numel() and owners.of_rows(shape[0], shape.numel())):
        return _owners_of(edges, known, labeller)
    ids = rows.each(shape[:1], torch.device("cpu") if rows.ids is None else rows.ids.device)
    chunks = torch.split(ids, [layout.shape[0] for layout in _torch.layouts(node)])
    return [SampleIndex(rows.samples, shape[1:].numel(), chunks[output]) for _, output in edges]


def _owners_of(
    edges: Sequence[Edge], known: Mapping[Edge, SampleIndex], labeller: Labeller
) -> list[SampleIndex | None]:
    """The owners of ``edges`` from the ``known`` ones: by rules as far as those go, then by one measurement for all."""
    graph = Linearization(edges, list(known), stop=known).graph
    found = labeller.of_graph(graph, given_labels(graph, known))
    samples = next(iter(known.values())).samples
    labels = [found.labels.get(root) if root else None for root in graph.wiring.roots]
    if all(label and label.is_proven and label.owners for label in labels):
        return [label and label.owners for label in labels]
    proven = found.proof_ends(graph)
    sources = {edge: owners for edge, owners in {**known, **proven}.items() if owners.samples == samples}
    linear = Linearization(edges, list(sources), stop=sources, plain=True)
    return measured_above(linear, edges, sources, "the head")
