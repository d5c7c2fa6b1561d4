"""How a loss is put together from terms: by a sum or a mean, and with one sample in each term or several."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backjac._torch import MEAN, Edge, is_custom, option, saved
from backjac.blocks.algebra import widened
from backjac.engine.graph.linearization import Linearization
from backjac.engine.graph.steps import Graph, Step, Value
from backjac.engine.samples.coordinates import layout_of
from backjac.engine.samples.plan import Plan
from backjac.engine.samples.probe import probe
from backjac.engine.samples.sample_index import SampleIndex, agreed, compressed
from backjac.errors import CoupledSamplesError, UnsupportedError

Number = Any  # a Python number, or a tensor with one entry, which need not be read back from its device


class _Path(NamedTuple):
    """From a root down to ``value``. ``whole`` holds as long as that is the whole loss, and not one of its terms."""

    value: Value
    factor: Number
    whole: bool


class Summands:
    """The sums, means and constant factors between the roots of ``graph`` and the losses of single samples."""

    def __init__(self, graph: Graph, grads: Sequence[Tensor]) -> None:
        self._factors: list[Number] = []
        self._divisors: list[Number] = []
        self._multipliers: list[Number] = []
        self._has_mean = False
        paths = [_Path(root, _largest(grad), True) for root, grad in zip(graph.roots, grads) if root]
        seen: set[Value] = set()
        for path in paths:
            if path.value not in seen:
                seen.add(path.value)
                paths += self._below(path)

    @property
    def scale(self) -> Number:
        """c, for a loss ``c * Σ_n ℓ_n``. Of several terms the largest counts, without its own coefficient."""
        tensors = [factor for factor in self._factors if isinstance(factor, Tensor)]
        return torch.stack([factor.to(tensors[0]).abs().reshape(()) for factor in tensors]).max()

    def averages(self, samples: int) -> bool:
        """Whether the sum is divided by a count. A plain number can be one only if it is no less than ``samples``."""
        counts = [*self._divisors, *(1.001 / torch.as_tensor(each).float() for each in self._multipliers)]  # rounded
        counts = [each for each in counts if not getattr(each, "is_meta", False)]
        return self._has_mean or any(max(samples, 2) <= each < torch.inf for each in counts)

    def _below(self, path: _Path) -> list[_Path]:
        (step, output), factor, whole = path
        operands = [value for _, value in step.operands]
        shape = step.layouts[output].shape
        is_scalar = not shape or (whole and shape.numel() == 1)
        if not operands:
            pass
        elif step.kind in ("Sum", "Mean"):
            if step.kind == "Mean":
                factor = factor / max(1, operands[0].layout.shape.numel() // max(1, shape.numel()))
                self._has_mean |= 0 in (option(step.node, "dim", None) or (0,))
            return [_Path(operands[0], factor, False)]
        elif step.rule.reshapes or step.kind == "Neg" or (step.rule.identity and len(operands) == 1):
            return [_Path(operands[0], factor, whole)]
        elif step.kind in ("Stack", "Cat") or (is_scalar and step.kind in ("Add", "Sub", "Rsub")):
            return [_Path(value, factor, whole and len(operands) == 1) for value in operands]
        elif option(step.node, "reduction", None) == MEAN:
            self._has_mean = True
            is_nll = step.kind.startswith("NllLoss")
            factor = factor / (saved(step.node, "total_weight") if is_nll else max(1, operands[0].layout.shape.numel()))
        elif is_scalar and step.rule.elementwise:
            if step.kind == "Div" and step.is_linear:
                self._divisors.append(_constant(step, "other"))
                factor = factor / self._divisors[-1]
            elif step.kind == "Mul" and step.is_linear and whole:
                self._multipliers.append(_constant(step, "other" if step.inputs[0] else "self"))
                factor = factor * self._multipliers[-1]
            return [_Path(value, factor, whole and len(operands) == 1) for value in operands]
        self._factors.append(factor)
        return []


def _largest(grad: Tensor) -> Tensor:
    return widened(grad.detach().abs().max())


def _constant(step: Step, name: str) -> Number:
    value = option(step.node, name)
    return value.detach().reshape(()) if isinstance(value, Tensor) else value


def couples_samples(loss: Graph, owners: Mapping[Edge, SampleIndex]) -> bool:
    """Whether some entry that a nonlinear operation of the loss makes depends on the outputs of two samples."""
    groups: list[list[Edge]] = []  # tensors whose entries meet one by one
    inside: set[Step] = set()
    for step in loss.steps:
        if step not in inside:
            if step.is_linear:
                continue
            if is_custom(step.node) and not step.layouts[0].shape:
                return False  # a fused loss does not show how it adds up its terms
            if option(step.node, "reduction", 0):  # it sums over the entries, or the rows, of its operands
                groups.append([step.node.next_functions[slot] for slot, _ in step.operands])
            else:
                groups += ([(step.node, output)] for output in step.used)
        inside.update(value.step for _, value in step.operands)
    with contextlib.suppress(UnsupportedError):  # nor does a loss that has no forward mode
        return not all(_have_one_sample(group, owners) for group in groups)
    return False


def _have_one_sample(edges: Sequence[Edge], owners: Mapping[Edge, SampleIndex]) -> bool:
    found = [each for edge in edges if (each := owners_above(edge, owners))]
    alike = len(edges) > 1 and len({layout_of(edge).shape for edge in edges}) == 1
    return len(found) == len(edges) and (not alike or agreed(found, layout_of(edges[0])) is not None)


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
