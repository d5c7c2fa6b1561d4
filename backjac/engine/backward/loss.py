"""The Hessian H of the loss, and the tensors that it is taken by. With J their Jacobian, the GGN is Jᵀ H J."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from backjac.engine._torch import MEAN, Edge, kind_of, option, saved
from backjac.engine.backward.objective import Objective
from backjac.engine.graph import kinds
from backjac.engine.graph.linearization import Linearization, require_differentiable
from backjac.engine.graph.steps import Graph, Step
from backjac.engine.hooks import LOSS, Loss
from backjac.losses import DiagonalHessian, LossHessian, SoftmaxHessian


class Term(NamedTuple):
    """A part of the loss that depends on one tensor, and whose Hessian has a closed form."""

    edge: Edge
    hessian: LossHessian


class LossCurvature:
    """H: a sum of closed-form terms where all else in the loss is linear, and otherwise left to autograd.

    Attributes:
        cut: The tensors that the loss is a function of.
        terms: None if H has no closed form.
        edges: The tensors that H acts on. With `terms`, one for each.
    """

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        marks = {node: mark for node in objective.loss_nodes if (mark := node.metadata.get(LOSS))}
        self._losses: dict[Edge, Loss] = {(n, 0): mark for n, mark in marks.items() if not mark.call.is_inside_loss}
        self.cut = cut = self._below_log_softmax(self._loss_inputs())
        self.terms = self._closed_form(cut)
        self.edges = [term.edge for term in self.terms] if self.terms else cut

    def multiply(self, stacks: Sequence[Tensor | None]) -> list[Tensor | None]:
        """H v, for one stack ``[V, *shape]`` per edge. None stands for zeros."""
        if self.terms:
            return [None if stack is None else term.hessian.mat_prod(stack) for term, stack in zip(self.terms, stacks)]
        return self._second_derivative.vjp(stacks)

    @functools.cached_property
    def _second_derivative(self) -> Linearization:
        require_differentiable(self._reached(self.edges)[0])
        with torch.enable_grad():
            stacks = self._objective.gradients(self.edges)
            gradients = [(None, 0) if stack is None else stack[0] for stack in stacks]
        return Linearization(gradients, self.edges, stop=self.edges)

    def _reached(self, edges: Sequence[Edge]) -> tuple[Graph, list[Edge]]:
        graph = Graph(self._objective.roots, edges, stop=edges)
        return graph, [edge for edge, step in zip(edges, graph.targets) if step]

    def _loss_inputs(self) -> list[Edge]:
        """What enters the extended losses; for the rest of the loss, the model's outputs."""
        outputs = list(self._objective.outputs)
        entering = [edge for mark in self._losses.values() for edge in mark.inputs if edge not in outputs]
        if not entering:
            return outputs
        from_model = [edge for edge, root in zip(entering, Graph(entering, outputs, stop=outputs).roots) if root]
        return self._reached(list(dict.fromkeys(from_model + outputs)))[1]

    def _below_log_softmax(self, cut: list[Edge]) -> list[Edge]:
        """A loss that is linear in log-probabilities, as NLLLoss is, has its curvature in their LogSoftmax."""
        moved = []
        for edge in cut:
            logits = _logits_of(edge)
            linear = logits and all(step.is_linear for step in Graph(self._objective.roots, [edge], stop=cut).steps)
            moved.append(logits if logits and linear else edge)
        return list(dict.fromkeys(moved))

    def _closed_form(self, cut: list[Edge]) -> list[Term] | None:
        objective = self._objective
        own = {edge: mark for edge, mark in self._losses.items() if mark.hessian and mark.inputs[0] in cut}
        graph = self._reached([*own, *cut])[0]
        curved = [step for step in graph.steps if not step.is_linear]
        bent = {*curved, *graph.targets[: len(own)]}
        for step in reversed(graph.steps):
            if any(value.step in bent for _, value in step.operands):
                if not step.is_linear:
                    return None
                bent.add(step)
        if not all(step.kind in _RULES and [slot for slot, _ in step.operands] == [0] for step in curved):
            return None
        weights = objective.gradients([*((step.node, 0) for step in curved), *own], stop=cut)
        terms = [
            Term(step.node.next_functions[0], _RULES[step.kind](step, weight[0]))
            for step, weight in zip(curved, weights)
            if weight is not None
        ]
        for mark, weight in zip(own.values(), weights[len(curved) :]):
            if mark.hessian and weight is not None:
                terms.append(Term(mark.inputs[0], mark.hessian()))
                terms[-1].hessian.weights = terms[-1].hessian.weights * weight[0]
        # Terms that are negative alone may not be so in their sum.
        negative = any(not term.hessian.weights.is_meta and (term.hessian.weights < 0).any() for term in terms)
        return None if negative or not terms else terms


def _logits_of(edge: Edge) -> Edge | None:
    """The input of the LogSoftmax that made this tensor, if one did, up to rearrangements."""
    node = edge[0]
    while (kind := kind_of(node)) in kinds.RESHAPES | kinds.PERMUTATIONS | {"Slice", "Select"}:
        node = node.next_functions[0][0]
    return node.next_functions[0] if kind == "LogSoftmax" else None


def _log_softmax(step: Step, weight: Tensor) -> LossHessian:
    axis = option(step.node, "dim")
    return SoftmaxHessian(saved(step.node, "result"), axis, -weight.sum(axis, keepdim=True))


def _per_entry(step: Step, weight: Tensor) -> Tensor:
    """The weight of each entry's own loss in the scalar."""
    shape = torch.broadcast_shapes(saved(step.node, "self").shape, saved(step.node, "target").shape)
    return (weight / shape.numel() if option(step.node, "reduction") == MEAN else weight).expand(shape)


def _squared_error(step: Step, weight: Tensor) -> LossHessian:
    return DiagonalHessian(2 * _per_entry(step, weight).sum_to_size(saved(step.node, "self").shape))


def _binary_cross_entropy(step: Step, weight: Tensor) -> LossHessian:
    logits, target, scale, positive = (saved(step.node, name) for name in ("self", "target", "weight", "pos_weight"))
    diagonal = _per_entry(step, weight) * logits.sigmoid() * (-logits).sigmoid()
    diagonal = diagonal if scale is None else diagonal * scale
    return DiagonalHessian(diagonal if positive is None else diagonal * (1 + (positive - 1) * target))


_RULES: dict[str, Callable[[Step, Tensor], LossHessian]] = {
    "LogSoftmax": _log_softmax,
    "MseLoss": _squared_error,
    "BinaryCrossEntropyWithLogits": _binary_cross_entropy,
}
