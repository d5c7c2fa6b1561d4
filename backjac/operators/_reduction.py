"""Whether a loss is a sum or a mean, and what a mean divides by. That sets the weight of each batch."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from backjac import _torch
from backjac.engine import Linearization, Objective, map_tensors, tensors_in

Stated = Literal["sum", "mean"] | Callable[[Any, Any], float | Tensor] | None

_REMEDY = (
    'Pass reduction="sum" or "mean", or a function (x, y) -> the number that the loss divides by on that batch. '
    "Under a sum, a weight penalty inside the loss then counts once for each batch."
)


class Forward(NamedTuple):
    """One batch's recorded forward pass."""

    x: Any
    y: Any
    output: Any
    loss: Tensor
    objective: Objective

    @property
    def results(self) -> list[Tensor]:
        """The outputs and the loss."""
        return [tensor.detach() for tensor in tensors_in((self.output, self.loss)) if tensor.requires_grad]

    @property
    def output_rounding(self) -> float:
        """The machine epsilon of the least precise among `results`."""
        return max(torch.finfo(tensor.dtype).eps for tensor in self.results)

    @property
    def inner_rounding(self) -> float:
        """That of the least precise tensor in the whole graph."""
        dtypes = {layout.dtype for node in self.objective.nodes for layout in _torch.layouts(node)}
        return max(torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point)


class LossReduction:
    """The reduction of ``lossfunc``, as stated or else as found out.

    Repeating a batch doubles a sum and leaves a mean as it is. The denominator of a mean is then that divisor in the
    loss's graph which has doubled, so ignored labels, class weights and masks need no rules of their own.

    Args:
        axis: Where the model has its samples. A tensor that does not have them there is repeated along axis 0.

    Attributes:
        is_mean: None until a batch has shown it.
    """

    def __init__(self, lossfunc: Callable[..., Tensor], stated: Stated, axis: int) -> None:
        if not (stated in ("sum", "mean", None) or callable(stated)):
            raise ValueError(f'reduction must be "sum", "mean", a function of (x, y) or None, but got {stated!r}.')
        if (
            stated is None
            and type(lossfunc).__module__ == "torch.nn.modules.loss"
            and vars(lossfunc)["reduction"] == "sum"
        ):
            stated = "sum"  # even where a perfect fit leaves nothing to double
        self._lossfunc, self._stated, self._axis = lossfunc, stated, axis
        self.is_mean = None if stated is None else stated != "sum"
        self._denominators: dict[int, float] = {}  # by position among the divisors, for the batch that showed them
        self._divisors = 0

    def denominator(self, batch: Forward) -> float:
        """What the loss divides by on this batch: 1 for a sum, and 0 for a mean over nothing."""
        if callable(self._stated):
            count = float(self._stated(batch.x, batch.y))
            if not 0 <= count < math.inf:
                raise ValueError(f"The function given as reduction must return a count, but returned {count}.")
            return count
        if self.is_mean is False:
            return 1.0
        divisors = _divisors(batch.objective)
        if self._stated == "mean":
            labels = [value for kind, value in divisors if kind.startswith("NllLoss")]
            return labels[0] if len(labels) == 1 else batch.objective.samples
        values = [value for _, value in divisors]
        if 0 in values and batch.loss.isnan():
            return 0.0
        if self.is_mean is None:
            self._find_out(batch, values)
        if not self.is_mean:
            return 1.0
        if len(values) != self._divisors:
            raise _unknown("it runs other operations on some batches")
        ratios = [values[index] / first for index, first in self._denominators.items()]
        if not all(math.isclose(ratio, ratios[0], rel_tol=_slack(batch.loss)) for ratio in ratios):
            raise _unknown("its terms are means with unrelated denominators")
        index = min(self._denominators)
        if divisors[index] == ("Div", 1) and index not in _doubled(values, *self._extended(batch.output, batch)):
            # A count that is clamped to 1, as the usual guard against an empty mask.
            if _total(batch.objective):
                raise _unknown("on some batch its denominator is no count")
            return 0.0
        return values[index]

    def _find_out(self, batch: Forward, divisors: list[float]) -> None:
        loss, repeated = self._extended(batch.output, batch)
        once, again = (_total(each) for each in (batch.objective, repeated))
        doubled, slack = _doubled(divisors, loss, repeated), _slack(loss)
        # The value alone cannot tell if it is zero or mostly a penalty, nor the gradient alone if it is zero.
        values = float(batch.loss.detach()), float(loss.detach())
        factor = 1 if doubled else 2
        if not all(math.isclose(new, factor * old, rel_tol=slack) for old, new in [values, (once, again)]):
            raise _unknown("on a repeated batch it behaves as neither")
        self.is_mean, self._denominators, self._divisors = bool(doubled), doubled, len(divisors)
        if not doubled and not once:
            raise _unknown("its gradient is zero")
        has_ids = any(owners and owners.ids is not None for owners in batch.objective.outputs.values())
        if not doubled and has_ids and batch.objective.averages:
            raise _unknown("it divides by a count that stays the same when the rows of each sample are repeated")
        if not doubled and _has_penalty(batch.objective):
            raise _unknown("it adds a weight penalty to a sum")
        # The root of a mean passes for a mean so far. Another company shows it, and keeps values within [0, 1].
        same, other = (self._numerator_gradient(batch, change) for change in (Tensor.clone, lambda t: t / 2 + 0.25))
        if not math.isclose(same, other, rel_tol=slack):
            raise _unknown("the gradient of one sample depends on the others, as under the root of a mean")

    @torch.enable_grad()
    def _extended(
        self, output: Any, batch: Forward, change: Callable[[Tensor], Tensor] | None = None
    ) -> tuple[Tensor, Objective]:
        """The loss of the batch and a copy of it, whose outputs are changed constants if there is a ``change``."""

        def twice(tensor: Tensor, change: Callable[[Tensor], Tensor] | None = None) -> Tensor:
            copy = change(tensor.detach()) if change and tensor.requires_grad else tensor
            has_axis = self._axis and -tensor.dim() <= self._axis < tensor.dim()
            fits = has_axis and tensor.shape[self._axis] == batch.objective.samples
            return torch.cat([tensor, copy], self._axis if fits else 0) if tensor.dim() else tensor

        try:
            loss = self._lossfunc(map_tensors(lambda t: twice(t, change), output), map_tensors(twice, batch.y))
        except (RuntimeError, ValueError, IndexError) as error:
            raise _unknown("it fails on a batch whose samples are repeated") from error
        return loss, Objective([loss], [torch.ones_like(loss)])

    def _numerator_gradient(self, batch: Forward, change: Callable[[Tensor], Tensor]) -> float:
        """The size of the gradient by the batch's outputs, times the denominator, beside a changed copy."""
        output = map_tensors(lambda t: t.detach().requires_grad_(t.requires_grad) if t.dim() else t, batch.output)
        leaves = [tensor for tensor in tensors_in(output) if tensor.dim() and tensor.requires_grad]
        loss, objective = self._extended(output, batch, change)
        with torch.no_grad():
            size = _size(Linearization([loss], leaves, rules=False).vjp([torch.ones_like(loss)[None]]))
        divisors = _divisors(objective)
        if self._denominators and len(divisors) == self._divisors:
            return size * divisors[min(self._denominators)][1]
        return size


def _doubled(divisors: list[float], loss: Tensor, repeated: Objective) -> dict[int, float]:
    """Those divisors, by position, that are twice as large in the loss of the repeated batch."""
    larger = [value for _, value in _divisors(repeated)]
    pairs = enumerate(zip(divisors, larger) if len(larger) == len(divisors) else ())
    return {index: old for index, (old, new) in pairs if math.isclose(new, 2 * old, rel_tol=_slack(loss)) and old > 0}


def _has_penalty(objective: Objective) -> bool:
    """Whether the loss reads a parameter past the model's outputs. Its value may be too small to show that."""
    parameters = list(objective.parameters.values())
    return any(Linearization(objective.roots, parameters, set(objective.outputs), rules=False).graph.targets)


def _total(objective: Objective) -> float:
    """The size of the gradient by the model's outputs, or by those that were stated."""
    with torch.no_grad():
        return _size(objective.gradients(list(objective.outputs)))


def _size(gradients: list[Tensor | None]) -> float:
    return sum(float(each.abs().sum(dtype=torch.float64)) for each in gradients if each is not None)


def _divisors(objective: Objective) -> list[tuple[str, float]]:
    """Every number that an operation of the loss divides by, with the kind of that operation."""
    found = []
    for node in objective.loss_nodes:
        kind, inputs = _torch.kind_of(node), node.next_functions
        is_mean = _torch.option(node, "reduction", None) == _torch.MEAN
        if is_mean and kind.startswith("NllLoss"):
            found.append((kind, float(_torch.saved(node, "total_weight").detach())))
        elif is_mean or kind == "Mean":
            size = next(_torch.layouts(source)[index].shape.numel() for source, index in inputs if source is not None)
            found.append((kind, size / max(1, _torch.layouts(node)[0].shape.numel())))
        elif kind == "Div" and not any(source for source, _ in inputs[1:]):
            other = _torch.option(node, "other")
            if not isinstance(other, Tensor) or other.numel() == 1:
                found.append((kind, float(other)))
    return found


def _slack(loss: Tensor) -> float:
    return float(torch.finfo(loss.dtype).eps ** 0.5 if loss.dtype != torch.float64 else 1e-5)


def _unknown(why: str) -> ValueError:
    return ValueError(f"Cannot tell whether the loss is a sum or a mean over the samples: {why}. {_REMEDY}")
