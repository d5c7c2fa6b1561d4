"""How operations add up a loss: which are means, what those count, and by which constants terms are scaled.

Whatever tells a mean from a sum, or finds a sample's share of either, reads the nodes through this file.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from backjac._torch import MEAN, Edge, Node, layout_of, operands_of, option, saved
from backjac.engine.ops.along import Mean, Sum
from backjac.engine.ops.entrywise import Masking, Negation, Product, Quotient, SignedSum
from backjac.engine.ops.losses import NllLoss
from backjac.engine.ops.op import op_of
from backjac.engine.ops.views import Stack

Number = Any  # a Python number, or a tensor with one entry, which need not be read back from its device


def is_mean(node: Node) -> bool:
    """Whether it is ``mean``, or a loss with that reduction."""
    return op_of(node) is Mean or bool(option(node, "reduction", None) == MEAN)


def mean_count(mean: Node) -> int | Tensor:
    """What a mean divides by: the number of its terms, or in a cross-entropy the weight of its labels."""
    if op_of(mean) is NllLoss:
        total: Tensor = saved(mean, "total_weight")
        return total.detach()
    return layout_of(operands_of(mean)[0]).shape.numel() // max(1, layout_of((mean, 0)).shape.numel())


def label_weights(loss: Node) -> Tensor:
    """For each target of a cross-entropy, its part of `mean_count`: a mask, unless classes have weights."""
    classes, is_label = saved(loss, "weight"), _is_label(loss)
    return is_label if classes is None else classes[saved(loss, "target") * is_label] * is_label


def masks(node: Node) -> list[Tensor]:
    """What a count of this operation's terms may add up: its labels and their weights, or the mask that it applies."""
    op = op_of(node)
    if op is NllLoss:
        return [torch.atleast_1d(each) for each in (_is_label(node), label_weights(node))]
    mask = op.kept(node) if issubclass(op, Masking) else constant_of(node) if op is Product else None
    return [mask.expand(layout_of((node, 0)).shape)] if isinstance(mask, Tensor) else []


def constant_of(node: Node) -> Tensor | float | None:
    """What a product or a quotient multiplies or divides by, if that has no gradient."""
    op, is_first = op_of(node), bool(node.next_functions and node.next_functions[0][0])
    if len(operands_of(node)) != 1 or not (op is Product or (op is Quotient and is_first)):
        return None
    constant: Tensor | float = option(node, "other" if is_first else "self")
    return constant


def is_number(value: Number) -> bool:
    """Whether the user wrote a Python number. Autograd keeps that as a tensor, which gives way to any other's dtype."""
    narrowest = torch.empty((), dtype=torch.float16, device="cpu")
    is_integer = isinstance(value, Tensor) and not value.is_floating_point()
    other = narrowest.to(torch.int8) if is_integer else narrowest
    return not isinstance(value, Tensor) or (value.dtype != other.dtype == torch.result_type(value, other))


def coefficients(edge: Edge) -> list[float] | None:
    """If the sum of this value is a weighted sum of its operands' sums, the weight of each slot."""
    node = edge[0]
    op = op_of(node)
    if op is Mean:
        return [mean_factor(node)]
    if op.reshapes or op in (Sum, Stack, Negation):
        return [-1.0 if op is Negation else 1.0] * len(node.next_functions)
    if issubclass(op, SignedSum) and all(layout_of(each).shape == layout_of(edge).shape for each in operands_of(node)):
        return op.coefficients(float(option(node, "alpha", 1)))
    if (constant := constant_of(node)) is None or (isinstance(constant, Tensor) and constant.dim()):
        return None
    return [as_float(constant) if op is Product else _inverse(constant)] * 2


def mean_factor(mean: Node) -> float:
    """One over `mean_count`, without the rounding of half precision that the node's own count of labels has."""
    return _inverse(label_weights(mean).sum(dtype=torch.float64) if op_of(mean) is NllLoss else mean_count(mean))


def _inverse(value: Number) -> float:
    return 1 / number if (number := as_float(value)) else math.inf


def as_float(value: Number) -> float:
    """On the meta device, where there are no values, it is 1."""
    if not isinstance(value, Tensor):
        return float(value)
    return 1.0 if value.is_meta else float(value.item())


def _is_label(loss: Node) -> Tensor:
    is_label: Tensor = saved(loss, "target") != option(loss, "ignore_index")
    return is_label
