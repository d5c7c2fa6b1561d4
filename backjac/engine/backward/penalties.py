"""Telling a penalty on the weights, which belongs to no sample, from a term that would be lost."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch import Tensor

from backjac.engine._torch import Edge
from backjac.engine.graph import kinds
from backjac.engine.graph.bindings import INPUT, bind
from backjac.engine.graph.steps import Graph, Step
from backjac.engine.hooks import OUTPUTS
from backjac.errors import UnattributableError

_PAIRWISE = kinds.MATMULS | {"Cdist", "EuclideanDist"}


def check_penalties(
    roots: Sequence[Edge],
    outputs: Sequence[Edge],
    parameters: Mapping[str, Edge],
    batch: Sequence[Tensor],
    samples: int,
) -> None:
    """Raise unless all that reaches ``parameters`` past the ``outputs`` is a scalar penalty, added to the loss."""
    graph = Graph(roots, [*parameters.values(), *outputs], stop=outputs)
    reaches = {step: name for name, step in zip(parameters, graph.targets) if step}
    reads_outputs = set(graph.targets[len(parameters) :])
    for step in reversed(graph.steps):
        operands = [value for _, value in step.operands]
        if any(value.step in reads_outputs for value in operands):
            reads_outputs.add(step)
        weighty = [value for value in operands if value.step in reaches]
        if not weighty:
            continue
        reaches[step] = reaches[weighty[0].step]
        if step in reads_outputs:
            penalties = [value for value in weighty if value.step not in reads_outputs]
            harmless = step.is_linear and all(value.layout.shape.numel() == 1 for value in penalties)
        else:
            harmless = not _reads_data(step, batch, samples)
        if not harmless:
            raise UnattributableError(
                f"A term of the loss depends on the data and reaches parameter '{reaches[step]}' past the model's "
                f"outputs, through {step.describe()}, so it cannot be given to its samples. Typical causes: a gradient "
                "penalty, a loss on hooked activations, or a forward pass made under disable() or with .forward(). "
                "Return what the term reads from the model's forward, or backpropagate the term outside extract."
            )


def _reads_data(step: Step, batch: Sequence[Tensor], samples: int) -> bool:
    """Whether a step that is computed from parameters also shows a sign of the data."""
    if step.node.metadata.get(OUTPUTS) or step.saved_any(batch):
        return True
    binding = bind(step)
    if binding and not any(role == INPUT and step.inputs[slot] for slot, role in binding.roles.items()):
        return True
    shape, operands = step.layouts[0].shape, [value.layout.shape for _, value in step.operands]
    if step.kind in kinds.LOOKUPS or step.kind in ("Expand", "Repeat", "Where", "MaskedFill"):
        return samples in shape and shape not in operands
    # Data is a constant to the parameters, and brings an axis with one or several entries for each sample.
    constant = [value is None for value in step.inputs]
    grows = step.kind in kinds.ELEMENTWISE and shape not in operands and shape.numel() > 1
    meets_constant = any(constant[-2:]) if step.kind in _PAIRWISE else grows and any(constant)
    return meets_constant and any(size % samples == 0 for size in shape)
