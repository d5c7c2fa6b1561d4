"""What the nodes of a recorded loss tell the packages above the engine: its divisors, its classes and its precision."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from backjac import _torch
from backjac._torch import Edge, Node
from backjac.blocks.algebra import wide_dtype
from backjac.engine import ops
from backjac.engine.backward.objective import Objective
from backjac.engine.backward.roots import owners_at
from backjac.engine.graph.linearization import Linearization
from backjac.engine.graph.trace import walk
from backjac.engine.samples.coordinates import layout_of


class Divisor(NamedTuple):
    """A number that an operation of the loss divides by.

    Attributes:
        is_mean: Whether the operation counted it itself. If not, it is a division.
        counts_labels: Whether it is the weight of the labels in a cross-entropy.
    """

    value: float
    is_mean: bool
    counts_labels: bool = False


def divisors(objective: Objective) -> list[Divisor]:
    """All of them, in an order that depends only on the loss's operations."""
    return [found for node in objective.loss_nodes if (found := _divisor(node))]


def shares_of_means(objective: Objective) -> list[Tensor | None]:
    """For each mean or division that makes one number from the outputs, its divisor over each sample's part of it.

    Each is ``[N]``, with 0 for a sample that does not count, or None where the graph does not show whose the terms are.
    """
    outputs = list(objective.owners)
    steps = Linearization(objective.roots, outputs, stop=outputs).graph.steps
    scalars = [step.node for step in steps if step.operands and step.layouts[0].shape.numel() == 1]
    nodes = [node for node in scalars if ops.is_mean(node) or ops.op_of(node) is ops.Quotient]
    return [_shares(node, objective) if ops.is_mean(node) else None for node in nodes]


def class_axes(edge: Edge, objective: Objective, dims: int) -> set[int]:
    """Where a softmax runs over this output, as it does over axis 1 of ``[N, classes, T]`` in `cross_entropy`."""
    axes = set()
    for node in (*objective.loss_nodes, edge[0]):
        if ops.op_of(node) in (ops.LogSoftmax, ops.Softmax):
            source = edge if node is edge[0] else node.next_functions[0]
            while source != edge and issubclass(ops.op_of(source[0]), (ops.Clone, ops.Quotient)):
                source = source[0].next_functions[0]
            axes |= {_torch.option(node, "dim") % dims} if source == edge else set()
    return axes


def loss_scale(root: Node) -> Tensor | None:
    """The number by which the loss was multiplied last, if that is a tensor like a `GradScaler`'s scale."""
    if ops.op_of(root) is not ops.Product or [node for node, _ in root.next_functions[1:]] != [None]:
        return None
    factor: Tensor = _torch.saved(root, "other")
    return factor.clone() if factor.dtype == torch.float32 and not factor.dim() else None


def rounding_inside(tensors: Sequence[Tensor]) -> float:
    """The machine epsilon of the least precise tensor that these were computed through."""
    nodes = walk(_torch.edge_of(tensor)[0] for tensor in tensors)
    dtypes = {layout.dtype for node in nodes for layout in _torch.layouts(node)}
    return max(torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point)


def _divisor(node: Node) -> Divisor | None:
    op = ops.op_of(node)
    if ops.is_mean(node):
        return Divisor(float(ops.mean_count(node)), True, op is ops.NllLoss)
    if op is not ops.Quotient or any(source for source, _ in node.next_functions[1:]):
        return None
    other = _torch.option(node, "other")
    return Divisor(float(other), False) if not isinstance(other, Tensor) or other.numel() == 1 else None


def _shares(mean: Node, objective: Objective) -> Tensor | None:
    edge = next(edge for edge in mean.next_functions if edge[0] is not None)
    owners, (shape, dtype, device) = owners_at(edge, objective, True), layout_of(edge)
    counts = torch.zeros(objective.samples, dtype=wide_dtype(dtype), device=device)
    if ops.op_of(mean) is ops.NllLoss:
        weights = ops.label_weights(mean).to(counts.dtype)
        weights = weights.reshape(weights.shape[:1].numel(), -1).sum(1)
    elif owners.ids is None:
        return counts + objective.samples
    else:
        weights = counts.new_ones(shape.numel())
    rows = owners.of_rows(len(weights), shape.numel())
    if rows is None or ((owner := rows.each([len(weights)], device)) < 0)[weights != 0].any():
        return None
    counts.index_add_(0, owner.clamp_min(0), weights)
    return (counts.sum() / counts).where(counts != 0, 0)
