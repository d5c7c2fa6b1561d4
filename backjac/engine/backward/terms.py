"""How a loss is put together from terms: by a sum or a mean, and with one sample in each term or several."""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from backjac._torch import Edge, is_custom, option
from backjac.blocks.algebra import widened
from backjac.engine import ops
from backjac.engine.backward.cut import given_labels, only_added
from backjac.engine.graph.linearization import Linearization
from backjac.engine.graph.steps import Graph, Step, Value
from backjac.engine.ops import sums
from backjac.engine.ops.sums import Number
from backjac.engine.samples.coordinates import layout_of
from backjac.engine.samples.labelling import Labeller
from backjac.engine.samples.labels import Label, Mixer, through
from backjac.engine.samples.plan import Plan
from backjac.engine.samples.probe import probe
from backjac.engine.samples.sample_index import SampleIndex, agreed, compressed
from backjac.errors import CoupledSamplesError, UnsupportedError

#: For each model, the batch size and the weights of the terms of the last loss that counted as a plain sum.
_accepted: weakref.WeakKeyDictionary[object, tuple[int, list[float]]] = weakref.WeakKeyDictionary()


class _Path(NamedTuple):
    """From a root down to ``value``. ``whole`` holds as long as that is the whole loss, and not one of its terms."""

    value: Value
    factor: Number
    whole: bool
    is_last: bool = False


class Terms:
    """What lies between the roots of ``graph`` and its targets, which have these ``owners``."""

    def __init__(
        self, graph: Graph, grads: Sequence[Tensor], owners: Mapping[Edge, SampleIndex], labeller: Labeller
    ) -> None:
        self._graph, self._grads, self._owners, self._labeller = graph, grads, owners, labeller
        self._samples = next(iter(owners.values())).samples

    @functools.cached_property
    def _labels(self) -> dict[tuple[int, int], Label]:
        return self._labeller.of_graph(self._graph, given_labels(self._graph, self._owners)).labels

    @property
    def scale(self) -> Number:
        """c, for a loss ``c * Σ_n ℓ_n``. Of several terms the largest counts, without its own coefficient."""
        factors = [path.factor for path in self._paths if path.is_last]
        return torch.stack([factor.to(factors[0]).abs().reshape(()) for factor in factors]).max()

    @functools.cached_property
    def _paths(self) -> list[_Path]:
        """Through the sums, means and constant factors, down to the losses of single samples."""
        paths = [_Path(root, _largest(grad), True) for root, grad in zip(self._graph.roots, self._grads) if root]
        seen: set[Value] = set()
        for path in paths:
            if not path.is_last and path.value not in seen:
                seen.add(path.value)
                paths += _below(path)
        return paths

    @property
    def mixer(self) -> Mixer | None:
        """Where the data that the loss reads was mixed, if the model computes its loss itself."""
        return next((label.mixer for label in self._labels.values() if label.mixer), None)

    def require_plain_sum(self, model: object, whole: Terms) -> None:
        """Raise unless the scalar is a sum of the samples' own losses. ``whole`` goes down to the model's outputs."""
        if how := self.average or whole.average or whole._follows_the_batch_size(model):
            raise CoupledSamplesError(
                f"The loss {how}, so one sample may change the gradients of all others, and max_norm would bound "
                'nothing. Use reduction="sum", and divide after clipping. If that number is a constant, write '
                "backjac.per_sample(losses / constant).sum(). In place of a GradScaler, use bfloat16."
            )
        if fused := next((step for step in self._graph.steps if _is_fused_loss(step)), None):
            raise UnsupportedError(
                f"{fused.describe()} does not show how it adds up the samples' losses, and under a mean max_norm would "
                "bound nothing. Let it return one loss for each sample, and add those up."
            )
        if self.are_coupled:
            raise CoupledSamplesError(
                "The loss couples the samples, as a contrastive one does: one sample changes the gradients of the "
                "others, so max_norm would bound nothing. Use a sum of the samples' own losses, or make rows that "
                "meet one sample with backjac.per_sample(output, ids)."
            )

    @functools.cached_property
    def average(self) -> str | None:
        """How the loss divides by what is, or may be, a count of the batch. The batch's own size has no say in that.

        A Python number does not show where it came from, so its spelling decides. Halving is let through, and so is
        a factor on one term among others, or one as short as people write them.
        """
        if any(grad.numel() > 1 and not grad.is_meta and _is_one_over(float(_largest(grad))) for grad in self._grads):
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
        largest = max(self._weights, default=1)
        if _is_one_over(largest) and not math.isclose(largest, float(f"{largest:.2g}")):
            return f"is multiplied by 1/{1 / largest:g}, which may be one over a count of samples or tokens"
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
            if (constant := _scalar_constant(step)) is not None:
                is_row = isinstance(value := sums.constant_of(step.node), Tensor) and value.dim()
                if not (is_row and (owners := self._owners_of(Value(step, 0))) and owners.period == 1):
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
        owners = self._owners_of(Value(step, 0))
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

    def _follows_the_batch_size(self, model: object) -> str | None:
        """Two passes show what one cannot: that the weight of every term is a constant over the batch size."""
        samples, earlier = _accepted.get(model, (self._samples, []))
        is_comparable = samples != self._samples and len(earlier) == len(self._weights) and any(earlier)
        if is_comparable and all(math.isclose(a * samples, b * self._samples) for a, b in zip(earlier, self._weights)):
            return "is scaled by a number that has changed with the batch size since the model's last pass"
        _accepted[model] = self._samples, self._weights
        return None

    def _has_owners(self, step: Step) -> bool:
        return bool(step.layouts[0].shape) and self._have_one_sample([Value(step, 0)])

    @property
    def are_coupled(self) -> bool:
        """Whether some entry that a nonlinear operation of the loss makes depends on the outputs of two samples."""
        inside: set[Step] = set()
        for step in self._graph.steps if self._samples > 1 else ():
            if step.op.kinked and not step.op.elementwise and self._chooses_among_samples(step):
                return True
            if step not in inside:
                if step.is_linear or _is_fused_loss(step):
                    continue
                sums_entries = option(step.node, "reduction", 0)  # or the rows of its operands
                groups = (
                    [[value for _, value in step.operands]] if sums_entries else [[Value(step, i)] for i in step.used]
                )
                if not all(map(self._have_one_sample, groups)):
                    return True
            inside.update(value.step for _, value in step.operands)
        return False

    def _chooses_among_samples(self, step: Step) -> bool:
        """As the hardest examples of a batch are chosen. No derivative shows that the others had a say."""
        operand = step.operands[0][1]
        owners = self._owners_of(operand)
        label = owners and through(step, step.operands[0][0], 0, Label(self._samples, 1, owners))
        return not (step.op.looks_up or (label and label.owners))

    def _have_one_sample(self, values: Sequence[Value]) -> bool:
        """For tensors whose entries meet one by one."""
        found = [owners for value in values if (owners := self._owners_of(value))]
        alike = len(values) > 1 and len({value.layout.shape for value in values}) == 1
        return len(found) == len(values) and (not alike or agreed(found, values[0].layout) is not None)

    def _owners_of(self, value: Value) -> SampleIndex | None:
        label = self._labels.get((value.step.position, value.output))
        if label and label.is_proven and label.samples == self._samples:
            return label.owners
        output = self._graph.wiring.target_outputs.get(value.step.position, value.output)
        return owners_above((value.step.node, output), self._owners)


def _below(path: _Path) -> list[_Path]:
    (step, output), factor, whole, _ = path
    operands = [value for _, value in step.operands]
    shape = step.layouts[output].shape
    is_scalar = not shape or (whole and shape.numel() == 1)
    if operands and sums.is_mean(step.node):
        count = sums.mean_count(step.node)
        factor = factor / (count if isinstance(count, Tensor) else max(1, count))
    if not operands:
        pass
    elif issubclass(step.op, ops.Sum):
        return [_Path(operands[0], factor, False)]
    elif step.op.reshapes or step.op is ops.Negation or (step.op.identity and len(operands) == 1):
        return [_Path(operands[0], factor, whole)]
    elif issubclass(step.op, ops.Join) or (is_scalar and issubclass(step.op, ops.SignedSum)):
        return [_Path(value, factor, whole and len(operands) == 1) for value in operands]
    elif is_scalar and step.op.elementwise:
        if step.op is ops.Quotient and step.is_linear:
            factor = factor / _scalar_constant(step)
        elif step.op is ops.Product and step.is_linear and whole:
            factor = factor * _scalar_constant(step)
        return [_Path(value, factor, whole and len(operands) == 1) for value in operands]
    return [_Path(path.value, factor, False, True)]


def _largest(grad: Tensor) -> Tensor:
    return widened(grad.detach().abs().max())


def _is_one_over(number: float) -> bool:
    """Whether this is 1/3, 1/4, or the like. Among very small numbers, any would be close to one of those."""
    return 1e-5 < number < 0.5 and math.isclose(1 / number, round(1 / number), rel_tol=2e-7)


def _scalar_constant(step: Step) -> Number | None:
    """The factor or the divisor of a linear step, if it is one number."""
    value = sums.constant_of(step.node)
    if not isinstance(value, Tensor):
        return value
    if value.numel() != 1 and any(value.stride()):
        return None
    return value.detach()[(0,) * value.dim()] if value.dim() and value.numel() else value


def _is_fused_loss(step: Step) -> bool:
    return is_custom(step.node) and not (step.layouts[0].shape or step.op.identity) and bool(step.operands)


def owners_above(edge: Edge, known: Mapping[Edge, SampleIndex]) -> SampleIndex | None:
    """The samples of a tensor that was computed from the ``known`` ones; None if an entry depends on several."""
    samples, layout = next(iter(known.values())).samples, layout_of(edge)
    if edge in known or samples == 1:
        return known.get(edge, SampleIndex(1, 1))
    linear = Linearization([edge], list(known), stop=known, plain=True)
    if layout.shape.numel() % samples == 0:  # most often the samples are still in order, and rules can prove it
        guess = SampleIndex(samples, layout.shape.numel() // samples)
        with contextlib.suppress(CoupledSamplesError):
            if not Plan(linear.graph, [guess], list(known.values())).origins:
                return guess

    def jvp(stacks: dict[int, Tensor]) -> dict[int, Tensor]:
        (stack,) = linear.jvp(list(stacks.values()))
        return {0: layout.zeros(2) if stack is None else stack}

    sources = {position: (owners, layout_of(source)) for position, (source, owners) in enumerate(known.items())}
    measured = probe(jvp, sources, lambda: "the loss")[0]
    return measured and compressed(measured.each(layout.shape, layout.device), samples)
