"""Which operations are means, and what they count. Whatever tells a mean from a sum reads the nodes through this."""

from __future__ import annotations

from torch import Tensor

from backjac._torch import MEAN, Node, layouts, option, saved
from backjac.engine.ops.along import Mean
from backjac.engine.ops.losses import NllLoss
from backjac.engine.ops.op import op_of


def is_mean(node: Node) -> bool:
    """Whether it is ``mean``, or a loss with that reduction."""
    return op_of(node) is Mean or bool(option(node, "reduction", None) == MEAN)


def mean_count(mean: Node) -> int | Tensor:
    """What a mean divides by: the number of its terms, or in a cross-entropy the weight of its labels."""
    if op_of(mean) is NllLoss:
        total: Tensor = saved(mean, "total_weight")
        return total.detach()
    source, output = next(edge for edge in mean.next_functions if edge[0] is not None)
    terms: int = layouts(source)[output].shape.numel()
    return terms // max(1, layouts(mean)[0].shape.numel())


def label_weights(loss: Node) -> Tensor:
    """For each target of a cross-entropy, its part of `mean_count`: a mask, unless classes have weights."""
    target, classes = (saved(loss, name) for name in ("target", "weight"))
    is_label: Tensor = target != option(loss, "ignore_index")
    return is_label if classes is None else classes[target * is_label] * is_label
