"""Whether a loss is a sum or a mean, and what a mean divides by. That sets the weight of each batch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch
from torch import Tensor

from backjac._messages import shown
from backjac._torch import Node
from backjac._trees import map_tensors, tensors_in
from backjac.engine import Linearization, Objective, count_of_mean, divisors
from backjac.model.calls import Model
from backjac.model.forward import Forward

Stated = Literal["sum", "mean"] | Callable[[Any, Any], float | Tensor] | None

_REMEDY = (
    'Pass reduction="sum" or "mean", or a function (x, y) -> the number that the loss divides by on that batch. '
    "Under a sum, a weight penalty inside the loss then counts once for each batch."
)


class LossReduction:
    """The reduction of the model's ``lossfunc``, as stated or else as found out.

    Repeating a batch doubles a sum and leaves a mean as it is. The denominator of a mean is then that divisor in the
    loss's graph which has doubled, so ignored labels, class weights and masks need no rules of their own.

    Attributes:
        is_mean: None until a batch has shown it.
    """

    def __init__(self, model: Model, stated: Stated) -> None:
        if not (stated in ("sum", "mean", None) or callable(stated)):
            raise ValueError(f'reduction must be "sum", "mean", a function of (x, y) or None, but got {shown(stated)}.')
        is_pytorchs = type(model.lossfunc).__module__ == "torch.nn.modules.loss"
        if stated is None and is_pytorchs and vars(model.lossfunc)["reduction"] == "sum":
            stated = "sum"  # even where a perfect fit leaves nothing to double
        self._model, self._stated = model, stated
        self.is_mean = None if stated is None else stated != "sum"
        self._denominators: dict[int, float] = {}  # by position among the divisors, for the batch that showed them
        self._counts_samples = set[bool]()  # under a stated mean, what the batches so far were weighed by
        self._first: list[float] = []  # all the divisors of that batch

    def denominator(self, batch: Forward) -> float:
        """What the loss divides by on this batch: 1 for a sum, and 0 for a mean over nothing."""
        if callable(self._stated):
            count = float(self._stated(batch.x, batch.y))
            if not 0 <= count < math.inf:
                raise ValueError(f"The function given as reduction must return a count, but returned {count}.")
            return count
        if self.is_mean is False:
            return 1.0
        found = divisors(batch.objective)
        if self._stated == "mean":
            return self._count(batch, [divisor.value for divisor in found if divisor.counts_labels])
        values = [divisor.value for divisor in found]
        if batch.is_empty_mean:
            return 0.0
        if self.is_mean is None:
            self._find_out(batch, values)
        if not self.is_mean:
            return 1.0
        if len(values) != len(self._first):
            raise _unknown("it runs other operations on some batches")
        ratios = [values[index] / first for index, first in self._denominators.items()]
        if not all(math.isclose(ratio, ratios[0], rel_tol=_slack(batch.loss)) for ratio in ratios):
            raise _unknown("its terms are means with unrelated denominators")
        others = (index for index, each in enumerate(found) if each.is_tensor and index not in self._denominators)
        if any(values[index] != self._first[index] for index in others):
            raise _unknown("it also divides by a tensor that differs between batches, such as mask.mean()")
        index = min(self._denominators)
        if (
            values[index] == 1
            and not found[index].is_mean
            and index not in _doubled(values, *self._extended(batch.output, batch))
        ):
            # A count that is clamped to 1, as the usual guard against an empty mask.
            if gradient_size(batch.objective):
                raise _unknown("on some batch its denominator is no count")
            return 0.0
        return values[index]

    def _count(self, batch: Forward, labels: list[float]) -> float:
        """For a stated mean: the labels of its one cross-entropy, the tensor that it divides by, or the samples."""
        count = labels[0] if len(labels) == 1 else float(count_of_mean(batch.objective))
        self._counts_samples.add(math.isnan(count))
        if len(self._counts_samples) > 1:
            raise ValueError(
                "The loss shows what it counts on some batches and not on others, so they cannot be weighed. In place "
                'of reduction="mean", pass a function (x, y) -> the number that the loss divides by on that batch.'
            )
        return batch.objective.samples if math.isnan(count) else count

    def _find_out(self, batch: Forward, numbers: list[float]) -> None:
        loss, repeated = self._extended(batch.output, batch)
        if any(batch.loss is tensor for tensor in tensors_in(batch.output)):
            raise _unknown("the model computes it itself (Hugging Face's models take a mean)")
        once, again = (gradient_size(each) for each in (batch.objective, repeated))
        doubled, slack = _doubled(numbers, loss, repeated), _slack(loss)
        # The value alone cannot tell if it is zero or mostly a penalty, nor the gradient alone if it is zero.
        values = float(batch.loss.detach()), float(loss.detach())
        factor = 1 if doubled else 2
        if not all(math.isclose(new, factor * old, rel_tol=slack) for old, new in [values, (once, again)]):
            raise _unknown("on a repeated batch it behaves as neither")
        means = [divisor.node for index, divisor in enumerate(divisors(batch.objective)) if index in doubled]
        if means and gradient_size(batch.objective, past=means) > slack * once:
            raise _unknown("one of its terms shows no denominator, as under weights like mask / mask.sum()")
        self.is_mean, self._denominators, self._first = bool(doubled), doubled, numbers
        if not doubled and not once:
            raise _unknown("its gradient is zero")
        has_ids = any(owners.ids is not None for owners in batch.objective.owners.values())
        if not doubled and has_ids and batch.objective.averaging.how:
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
            return torch.cat([tensor, copy], rows.axis_of(tensor) or 0) if tensor.dim() else tensor

        batch.objective.check()
        try:
            rows = batch.rows(self._model)
            loss = self._model.loss(map_tensors(lambda t: twice(t, change), output), map_tensors(twice, batch.y))
        except (RuntimeError, ValueError, IndexError) as error:
            raise _unknown("it fails on a batch whose samples are repeated") from error
        return loss, Objective.of(loss)

    def _numerator_gradient(self, batch: Forward, change: Callable[[Tensor], Tensor]) -> float:
        """The size of the gradient by the batch's outputs, times the denominator, beside a changed copy."""
        output = map_tensors(lambda t: t.detach().requires_grad_(t.requires_grad) if t.dim() else t, batch.output)
        leaves = [tensor for tensor in tensors_in(output) if tensor.dim() and tensor.requires_grad]
        loss, objective = self._extended(output, batch, change)
        with torch.no_grad():
            size = _size(Linearization([loss], leaves, rules=False).vjp([torch.ones_like(loss)[None]]))
        found = divisors(objective)
        if self._denominators and len(found) == len(self._first):
            return size * found[min(self._denominators)].value
        return size


def _doubled(numbers: list[float], loss: Tensor, repeated: Objective) -> dict[int, float]:
    """Those divisors, by position, that are twice as large in the loss of the repeated batch."""
    larger = [divisor.value for divisor in divisors(repeated)]
    pairs = enumerate(zip(numbers, larger) if len(larger) == len(numbers) else ())
    return {index: old for index, (old, new) in pairs if math.isclose(new, 2 * old, rel_tol=_slack(loss)) and old > 0}


def _has_penalty(objective: Objective) -> bool:
    """Whether the loss reads a parameter past the model's outputs. Its value may be too small to show that."""
    parameters = list(objective.parameters.values())
    return any(Linearization(objective.roots, parameters, set(objective.outputs), rules=False).graph.targets)


def gradient_size(objective: Objective, past: Iterable[Node] = ()) -> float:
    """Of the gradient by the model's outputs, or by those that were stated, on the ways that avoid these nodes."""
    with torch.no_grad():
        return _size(objective.gradients(list(objective.outputs), stop=[(node, 0) for node in past]))


def _size(gradients: list[Tensor | None]) -> float:
    return sum(float(each.abs().sum(dtype=torch.float64)) for each in gradients if each is not None)


def _slack(loss: Tensor) -> float:
    return float(torch.finfo(loss.dtype).eps ** 0.5 if loss.dtype != torch.float64 else 1e-5)


def _unknown(why: str) -> ValueError:
    return ValueError(f"Cannot tell whether the loss is a sum or a mean over the samples: {why}. {_REMEDY}")
