"""What the nodes of a recorded loss tell the packages above the engine: its divisors, its classes and its precision."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backjac import _torch
from backjac._torch import Edge, Node, layout_of, operands_of
from backjac.blocks.algebra import wide_dtype
from backjac.engine import ops
from backjac.engine.backward.objective import Objective
from backjac.engine.backward.roots import owners_at
from backjac.engine.graph.linearization import Linearization
from backjac.engine.graph.trace import walk
from backjac.engine.ops import sums
from backjac.errors import CoupledSamplesError


class Divisor(NamedTuple):
    """A number that an operation of the loss divides by.

    Attributes:
        is_mean: Whether the operation counted it itself. If not, it is a division.
        counts_labels: Whether it is the weight of the labels in a cross-entropy.
        is_tensor: Whether it is a division by a tensor, and not by a Python number.
    """

    node: Node
    value: float
    is_mean: bool
    counts_labels: bool = False
    is_tensor: bool = False


def divisors(objective: Objective) -> list[Divisor]:
    """All of them, in an order that depends only on the loss's operations."""
    return [found for node in objective.loss_nodes if (found := _divisor(node))]


def count_of_mean(objective: Objective) -> sums.Number:
    """What a loss counts that the user has called a mean: its labels, or a tensor such as ``mask.sum()``.

    It is NaN unless that count is all that the loss divides by. No value is read from the device.
    """
    means = [sums.mean_count(node) for node in objective.loss_nodes if sums.is_mean(node)]
    divisions = [sums.constant_of(node) for node in objective.loss_nodes if ops.op_of(node) is ops.Quotient]
    found: list[Any] = [*means, *divisions]  # label smoothing has one of each
    if max(len(means), len(divisions)) != 1 or any(sums.is_number(each) or each.numel() != 1 for each in found):
        return math.nan
    counts = torch.stack([each.detach().reshape(()).to(found[0].device, wide_dtype(each.dtype)) for each in found])
    return counts[0].where(counts.isclose(counts[0]).all(), math.nan)


def shares_of_means(objective: Objective) -> dict[Node, Tensor | None]:
    """For each mean or division that makes one number from the outputs, its divisor over each sample's part of it.

    Each is ``[N]``, with 0 for a sample that does not count, or None where the graph does not show whose the terms are.
    """
    outputs = list(objective.owners)
    steps = Linearization(objective.roots, outputs, stop=outputs).graph.steps
    scalars = [step.node for step in steps if step.operands and step.layouts[0].shape.numel() == 1]
    nodes = [node for node in scalars if sums.is_mean(node) or ops.op_of(node) is ops.Quotient]
    return {node: _shares(node, objective) if sums.is_mean(node) else None for node in nodes}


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
    if sums.is_mean(node):
        return Divisor(node, float(sums.mean_count(node)), True, counts_labels=op is ops.NllLoss)
    divisor = sums.constant_of(node) if op is ops.Quotient else None
    if divisor is None or (isinstance(divisor, Tensor) and divisor.numel() != 1):
        return None
    return Divisor(node, float(divisor), False, is_tensor=not sums.is_number(divisor))


def _shares(mean: Node, objective: Objective) -> Tensor | None:
    edge = operands_of(mean)[0]
    try:
        owners = owners_at(edge, objective, True)
    except CoupledSamplesError:  # its terms are sums over the samples, as in ``losses.mean(0).mean()``
        return None
    shape, dtype, device = layout_of(edge)
    has_labels = ops.op_of(mean) is ops.NllLoss
    weights = torch.atleast_1d(sums.label_weights(mean)) if has_labels else torch.ones((), device=device).expand(shape)
    counts = owners.totals(weights.to(wide_dtype(dtype)), shape)
    return None if counts is None else (counts.sum() / counts).where(counts != 0, 0)
