"""Telling a penalty on the weights, which belongs to no sample, from a term that would be lost.

The graph does not record where a constant came from. A term is a penalty if it is a scalar, is only added to the
loss, and never lets a constant decide how many entries it has. Labels do that in a lookup, and inputs in a product.
"""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from backjac._torch import Edge, stored_tensors
from backjac.engine.graph.operations import bind
from backjac.engine.graph.rule import INPUT
from backjac.engine.graph.steps import Graph, Step
from backjac.engine.marks import marks_on
from backjac.errors import AmbiguityWarning, UnattributableError

_REMEDY = (
    "Pass what the term computes for each sample through backjac.per_sample, or return it from the model's forward. "
    "A term that belongs to no sample can be backpropagated outside extract."
)


class Bypass(NamedTuple):
    """A step by which data may reach a parameter past the outputs.

    Attributes:
        axes: The sizes of the axes that the step adds to what was computed from parameters. None if it is certain
            that the step reads data.
        has_constant: Whether a constant brings those axes. If not, they hold copies.
    """

    parameter: str
    step: Step
    axes: Sequence[int] | None = None
    has_constant: bool = True


def check_penalties(
    roots: Sequence[Edge],
    outputs: Sequence[Edge],
    parameters: Mapping[str, Edge],
    batch: Sequence[Tensor],
    batch_sizes: Collection[int],
) -> None:
    """Raise or warn unless all that reaches ``parameters`` past the ``outputs`` is a penalty on the weights.

    No width of a parameter enters. The size of a new axis decides only between the error and the warning.
    """
    found = list(bypasses(roots, outputs, parameters, batch))
    for name, step, axes, _ in found:
        multiples = not (step.rule.looks_up or step.rule.repeats)  # a product may have a row for each token
        if axes is None or any(size % n == 0 if multiples else size == n for size in axes for n in batch_sizes):
            raise UnattributableError(
                f"A term of the loss depends on the data and reaches parameter '{name}' past the model's outputs, "
                f"through {step.describe()}, so it cannot be given to its samples. Typical causes: a gradient penalty, "
                f"a loss on hooked activations, a parameter that the loss reads, or a call of .forward(). {_REMEDY}"
            )
    for name, step, _, _ in [bypass for bypass in found if bypass.has_constant][:1]:
        message = (
            f"A term of the loss combines parameter '{name}' with a constant, in {step.describe()}. It is taken for "
            "a penalty on the weights, and left out of per-sample results. If the constant is data, the term is "
            f"lost. {_REMEDY}"
        )
        warnings.warn(message, AmbiguityWarning, stacklevel=2)


def bypasses(
    roots: Sequence[Edge], outputs: Sequence[Edge], parameters: Mapping[str, Edge], batch: Sequence[Tensor] = ()
) -> Iterator[Bypass]:
    """Each step between ``parameters`` and the ``roots`` that no plain penalty on the weights would have."""
    graph = Graph(roots, [*parameters.values(), *outputs], stop=outputs)
    reaches = {step: name for name, step in zip(parameters, graph.targets) if step}
    reads_outputs = set(graph.targets[len(parameters) :])
    copies: dict[Step, Bypass] = {}
    for step in reversed(graph.steps):
        operands = [value for _, value in step.operands]
        if any(value.step in reads_outputs for value in operands):
            reads_outputs.add(step)
        weighty = [value for value in operands if value.step in reaches]
        if not weighty:
            continue
        name = reaches[step] = reaches[weighty[0].step]
        if all(value.step in copies for value in weighty):  # beside another weight, they only fill out its shape
            yield copies[weighty[0].step]
        if step in reads_outputs:
            penalties = [value for value in weighty if value.step not in reads_outputs]
            if not (step.is_linear and all(value.layout.shape.numel() == 1 for value in penalties)):
                yield Bypass(name, step)
        elif marks_on(step.node) or step.saved_any(batch) or _runs_a_layer_on_a_constant(step):
            yield Bypass(name, step)
        elif (axes := _new_axes(step)) and step.rule.repeats:
            copies[step] = Bypass(name, step, axes, has_constant=False)
        elif axes:
            yield Bypass(name, step, axes)


def _runs_a_layer_on_a_constant(step: Step) -> bool:
    binding = None if step.rule.looks_up and step.kind != "Embedding" else bind(step)
    return binding is not None and not any(role == INPUT and step.inputs[slot] for slot, role in binding.roles.items())


def _new_axes(step: Step) -> list[int]:
    """The sizes of those axes of the step's result that come from a constant, or from copying."""
    shape, constant = step.layouts[0].shape, [value is None for value in step.inputs]
    if step.rule.looks_up or step.kind in ("Take", "MaskedSelect"):
        indices = [each for each in stored_tensors(step.node) if not each.is_floating_point()]
        return [size for index in indices for size in index.shape] or list(shape)
    if step.rule.factors or step.kind in ("Cdist", "EuclideanDist"):
        return [size for size, is_constant in zip(shape[-2:], constant[-2:]) if is_constant]
    if not (step.rule.repeats or (step.rule.elementwise and (any(constant) or step.kind in ("Where", "MaskedFill")))):
        return []
    old = [(0,) * (len(shape) - len(value.layout.shape)) + value.layout.shape for _, value in step.operands]
    return [size for size, *others in zip(shape, *old) if size not in others] if shape.numel() > 1 else []
