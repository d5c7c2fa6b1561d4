"""Whether a loss divides by a count of the batch, judged from its graph alone. A doubt counts as a mean."""

from __future__ import annotations

import functools
import math
import weakref

import torch
from torch import Tensor

from backjac.blocks.algebra import widened
from backjac.engine import ops
from backjac.engine.backward.cut import only_added
from backjac.engine.backward.scale import largest, scalar_constant
from backjac.engine.backward.terms import Terms, is_fused_loss
from backjac.engine.graph.steps import Step, Value
from backjac.engine.ops import sums
from backjac.engine.ops.sums import Number
from backjac.errors import CoupledSamplesError, UnsupportedError

#: For each model, the batch size and the weights of the terms of the last loss that counted as a plain sum.
_accepted: weakref.WeakKeyDictionary[object, tuple[int, list[float]]] = weakref.WeakKeyDictionary()


class Averaging:
    """The means and the constant factors between the samples' losses and their total."""

    def __init__(self, terms: Terms) -> None:
        self.terms, self._graph, self._samples = terms, terms.graph, terms.samples

    @functools.cached_property
    def how(self) -> str | None:
        """How the loss divides by what is, or may be, a count of the batch. The batch's own size has no say in that.

        A Python number does not show where it came from, so its spelling decides. Halving is let through, and so is
        a factor on one term among others, or one as short as people write them.
        """
        if any(
            grad.numel() > 1 and not grad.is_meta and _is_one_over(float(largest(grad))) for grad in self.terms.grads
        ):
            return "is backpropagated with weights of one over what may be a count"
        for step in self._graph.steps:
            if sums.is_mean(step.node) and not self._has_owners(step):
                return "is a mean over the batch"
        for step, constant in self._constants.items():
            if not sums.is_number(constant):
                return "is scaled by a tensor, such as a count of tokens or the scale of a GradScaler"
            if step.op is ops.Quotient and abs(float(constant)) > 2:
                return f"is divided by {float(constant):g}, which may be a count of samples or tokens"
        if any(map(self._shares_out_one, self._scalings)):
            return "has weights that add up to one over the batch"
        weight = max(self._weights, default=1)
        if _is_one_over(weight) and not math.isclose(weight, float(f"{weight:.2g}")):
            return f"is multiplied by 1/{1 / weight:g}, which may be one over a count of samples or tokens"
        return None

    @functools.cached_property
    def _scalings(self) -> list[Step]:
        """The products and quotients with a constant, on the way from the samples' losses to the total."""
        added = only_added(self._graph)
        return [step for step in self._graph.steps if step in added and sums.constant_of(step.node) is not None]

    @functools.cached_property
    def _constants(self) -> dict[Step, Number]:
        """Those of the `_scalings` that all samples share."""
        found = {}
        for step in self._scalings:
            if (constant := scalar_constant(step)) is not None:
                is_row = isinstance(value := sums.constant_of(step.node), Tensor) and value.dim()
                if not (is_row and (owners := self.terms.owners_of(Value(step, 0))) and owners.period == 1):
                    found[step] = constant
        return found

    def _shares_out_one(self, step: Step) -> bool:
        """Whether its factors are like ``mask / mask.sum()``, and those of several samples are needed to make one."""
        weights, shape = sums.constant_of(step.node), step.layouts[0].shape
        if step.op is not ops.Product or not isinstance(weights, Tensor) or weights.is_meta or self._samples < 2:
            return False
        if weights.dim() != len(shape) or weights.numel() < 2 or not weights.is_floating_point():
            return False
        if not math.isclose(float(widened(weights.detach()).sum()), 1, rel_tol=4 * torch.finfo(weights.dtype).eps):
            return False
        owners = self.terms.owners_of(Value(step, 0))
        if not owners or weights.shape[owners.axis(shape) or 0] == 1:  # such as the weights of classes
            return False
        return len(owners.each(shape, weights.device)[weights.expand(shape) != 0].unique()) > 1

    @functools.cached_property
    def _weights(self) -> list[float]:
        """Of the terms: the product of the numbers above each. Empty if the loss has none."""
        added, weights = only_added(self._graph), {root.step: 1.0 for root in self._graph.roots if root}
        for step in self._graph.steps:
            if step in added and step.operands:
                number = abs(float(self._constants.get(step, 1)))
                weight = weights.pop(step) * (1 / number if number and step.op is ops.Quotient else number)
                weights |= {value.step: max(weight, weights.get(value.step, 0)) for _, value in step.operands}
        return list(weights.values()) if self._constants else []

    def follows_the_batch_size(self, model: object) -> str | None:
        """Two passes show what one cannot: that the weight of every term is a constant over the batch size."""
        samples, earlier = _accepted.get(model, (self._samples, []))
        is_comparable = samples != self._samples and len(earlier) == len(self._weights) and any(earlier)
        if is_comparable and all(math.isclose(a * samples, b * self._samples) for a, b in zip(earlier, self._weights)):
            return "is scaled by a number that has changed with the batch size since the model's last pass"
        _accepted[model] = self._samples, self._weights
        return None

    def _has_owners(self, step: Step) -> bool:
        return bool(step.layouts[0].shape) and self.terms.have_one_sample([Value(step, 0)])


def require_plain_sum(model: object, own: Averaging, whole: Averaging) -> None:
    """Raise unless the scalar is a sum of the samples' own losses. ``whole`` goes down to the model's outputs."""
    if how := own.how or whole.how or whole.follows_the_batch_size(model):
        raise CoupledSamplesError(
            f"The loss {how}, so one sample may change the gradients of all others, and max_norm would bound "
            'nothing. Use reduction="sum", and divide after clipping. If that number is a constant, write '
            "backjac.per_sample(losses / constant).sum(). In place of a GradScaler, use bfloat16."
        )
    if fused := next((step for step in own.terms.graph.steps if is_fused_loss(step)), None):
        raise UnsupportedError(
            f"{fused.describe()} does not show how it adds up the samples' losses, and under a mean max_norm would "
            "bound nothing. Let it return one loss for each sample, and add those up."
        )
    if coupling := own.terms.coupling:
        raise CoupledSamplesError(
            f"The loss couples the samples through {coupling}: one sample changes the gradients of the others, so "
            "max_norm would bound nothing. Use a sum of the samples' own losses, or make rows that meet one sample "
            "with backjac.per_sample(output, ids)."
        )


def _is_one_over(number: float) -> bool:
    """Whether this is 1/3, 1/4, or the like. Among very small numbers, any would be close to one of those."""
    return 1e-5 < number < 0.5 and math.isclose(1 / number, round(1 / number), rel_tol=2e-7)
