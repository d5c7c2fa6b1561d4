"""The Hessian H of the loss, and the tensors that it is taken by. With J their Jacobian, the GGN is Jᵀ H J."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import Tensor

from backjac._torch import Edge, is_custom, layout_of, operands_of
from backjac.engine import ops
from backjac.engine.backward.objective import Objective
from backjac.engine.graph.linearization import Linearization, require_differentiable
from backjac.engine.graph.second_derivative import SecondDerivative
from backjac.engine.graph.steps import Graph, Step
from backjac.engine.marks import LOSS, LossMark
from backjac.errors import UnsupportedError
from backjac.losses.hessians import LossHessian, RecomputedHessian


class Term(NamedTuple):
    """A part of the loss that depends on one tensor, and whose Hessian has a closed form."""

    edge: Edge
    hessian: LossHessian


class LossCurvature:
    """H: a sum of closed-form terms where all else in the loss is linear, and otherwise left to autograd.

    Args:
        objective: The scalar and its outputs.
        for_ggn: Whether Jᵀ H J is the result, in which case `require_whole_ggn` is called.

    Attributes:
        cut: The tensors that the loss is a function of.
        terms: The closed-form terms that add up to H; None if it has no such form.
        edges: The tensors that H acts on: one for each of the `terms`, or else the `cut`.
    """

    def __init__(self, objective: Objective, for_ggn: bool = True) -> None:
        self._objective = objective
        marks = {node: mark for node in objective.loss_nodes if (mark := node.metadata.get(LOSS))}
        self._losses: dict[Edge, LossMark] = {(n, 0): mark for n, mark in marks.items() if not mark.call.is_inside_loss}
        self.cut = cut = self._below_unreduced_losses(self._loss_inputs())
        self.terms = self._closed_form(cut)
        self.edges = [term.edge for term in self.terms] if self.terms else cut
        if for_ggn:
            self.require_whole_ggn()

    def multiply(self, stacks: Sequence[Tensor | None]) -> list[Tensor | None]:
        """H v, for one stack ``[V, *shape]`` per edge. None stands for zeros."""
        if self.terms:
            return [None if stack is None else term.hessian.mat_prod(stack) for term, stack in zip(self.terms, stacks)]
        return self._second_derivative.vjp(stacks)

    @functools.cached_property
    def _second_derivative(self) -> Linearization:
        return SecondDerivative(self._objective.roots, self._objective.grads, self.edges, stop=self.edges).whole

    def _reached(self, edges: Sequence[Edge]) -> tuple[Graph, list[Edge]]:
        graph = Graph(self._objective.roots, edges, stop=edges)
        return graph, [edge for edge, step in zip(edges, graph.targets) if step]

    def _loss_inputs(self) -> list[Edge]:
        """The tensors that enter extended losses, and the model's outputs that the rest of the loss reads."""
        outputs = list(self._objective.outputs)
        entering = [edge for mark in self._losses.values() for edge in mark.inputs if edge not in outputs]
        if not entering:
            return outputs
        from_model = [edge for edge, root in zip(entering, Graph(entering, outputs, stop=outputs).roots) if root]
        return self._reached(list(dict.fromkeys(from_model + outputs)))[1]

    def require_whole_ggn(self) -> None:
        """Raise if Jᵀ H J would leave out a parameter that the loss reads, or be zero whatever the outputs are."""
        self._objective.require_seen_through(self.cut)
        self._refuse_fused_losses_in_the_model()
        if not self.terms and self._is_piecewise_linear():
            raise UnsupportedError(
                "The GGN would be zero, because the loss is linear in the model's outputs, at least between kinks. "
                "For an L1 or hinge loss or a policy gradient, say which distribution the outputs describe: pass, for "
                "instance, likelihood=lambda output: Normal(output, 1.0) to a sampled quantity or an optimizer. Or ask "
                'for the Hessian, as by curvature="hessian". If the model returns losses, return what they are '
                "computed from, or pass that through backjac.per_sample."
            )

    def _refuse_fused_losses_in_the_model(self) -> None:
        """Raise if the loss only adds up the outputs of a custom Function, a fused loss, that hides its curvature."""
        for edge in self.cut:
            fused = [source for source, _ in _linear_sources(edge, ()) if is_custom(source[0])]
            for source in fused if fused and self._is_linear_in(edge, self.cut) else ():
                inputs = operands_of(source[0])
                require_differentiable(Graph([source], inputs, stop=inputs))

    def _is_linear_in(self, edge: Edge, cut: Sequence[Edge]) -> bool:
        return all(step.is_linear for step in Graph(self._objective.roots, [edge], cut).steps)

    def _is_piecewise_linear(self) -> bool:
        steps = self._reached(self.cut)[0].steps
        by_rule = all(step.is_linear or (step.op.kinked and len(step.op.linear) == 1) for step in steps)
        return by_rule or not any(self._second_derivative.graph.targets)

    def _below_unreduced_losses(self, cut: list[Edge]) -> list[Edge]:
        """Move ``cut`` below the log-softmaxes and unreduced losses that the loss is linear in: its curvature is there.

        The cut also moves below the logits of a Categorical, which the user never saw before they were normalised.
        """
        objective, moved = self._objective, []
        for edge in cut:
            inputs, mark = _predictions_under(edge), objective.outputs.get(edge)
            follows = inputs and ((mark and mark.normalized) or self._is_linear_in(edge, cut))
            moved += inputs if follows else [edge]
        return list(dict.fromkeys(moved))

    def _closed_form(self, cut: list[Edge]) -> list[Term] | None:
        objective = self._objective
        own = {edge: mark for edge, mark in self._losses.items() if mark.hessian and mark.inputs[0] in cut}
        graph = self._reached([*own, *cut])[0]
        steps = _in_use(graph)
        curved = [step for step in steps if not step.is_linear]
        if not _have_rules(steps, graph.targets[: len(own)]):
            return None
        nested = any(step.op is ops.Power for step in curved)
        # The weights of a softmax have the size of its logits, so those of checkpointed chunks are taken one by one.
        chunks = [step for step in curved if len(curved) > 1 and not nested and ops.is_recomputed_head(step.node)]
        curved = [step for step in curved if step not in chunks]
        edges = [*((step.node, 0) for step in curved), *own]
        weights = objective.gradients(edges, stop=cut, total=nested) if edges else []
        terms = [_term(step, weight) for step, weight in zip(curved, weights) if weight is not None]
        for step in chunks:
            hessian = RecomputedHessian(functools.partial(self._hessian_of, step, cut))
            terms.append(Term(step.node.next_functions[0], hessian))
        for mark, weight in zip(own.values(), weights[len(curved) :]):
            if mark.hessian and weight is not None:
                terms.append(Term(mark.inputs[0], mark.hessian()))
                terms[-1].hessian.weights = terms[-1].hessian.weights * weight[0]
        # Terms that are negative alone may not be so in their sum.
        negative = any(not term.hessian.weights.is_meta and (term.hessian.weights < 0).any() for term in terms)
        return None if negative or not terms else terms

    def _hessian_of(self, step: Step, cut: list[Edge]) -> LossHessian:
        (weight,) = self._objective.gradients([(step.node, 0)], stop=cut)
        return _term(step, step.layouts[0].zeros(1) if weight is None else weight).hessian


def _term(step: Step, weight: Tensor) -> Term:
    assert issubclass(step.op, ops.ClosedForm)
    return Term(step.node.next_functions[0], step.op.hessian(step.node, weight[0]))


def _in_use(graph: Graph) -> list[Step]:
    """The graph's steps, without those behind outputs of a fused operation that the loss does not read."""
    read, steps = set(filter(None, graph.roots)), []
    for step in graph.steps:
        if outputs := {output for output in step.used if (step, output) in read}:
            steps.append(step)
            read.update(value for slot, value in step.operands if slot in outputs or not step.op.identity)
    return steps


def _have_rules(steps: Sequence[Step], registered: Collection[Step | None]) -> bool:
    """Whether each curved step has a closed form, and none lies above another but for the square of a z-loss."""
    below: dict[Step | None, set[type[ops.Op]]] = {step: {ops.Registered} for step in registered if step}
    for step in reversed(steps):
        curved = set().union(*(below.get(value.step, ()) for _, value in step.operands))
        if not step.is_linear:
            if not issubclass(step.op, ops.ClosedForm) or [slot for slot, _ in step.operands] != [0]:
                return False
            if not step.op.has_hessian(step.node) or curved != ({ops.Logsumexp} if step.op is ops.Power else set()):
                return False
            curved.add(step.op)
        below[step] = below.get(step, set()) | curved
    return True


def _predictions_under(edge: Edge) -> list[Edge]:
    """The inputs of the log-softmaxes and unreduced losses that this tensor is a linear function of, if it is one."""
    found = [each for source, is_shared in _linear_sources(edge, ()) for each in _inputs_of_loss(source, is_shared)]
    sources = _linear_sources(edge, found)
    return found if all(source in found or _inputs_of_loss(source, shared) for source, shared in sources) else []


def _linear_sources(edge: Edge, stop: Collection[Edge]) -> list[tuple[Edge, bool]]:
    """The nearest tensors below ``edge`` that are in ``stop``, or that no linear operation without weights made.

    Each comes with whether it was broadcast on the way, as a weight penalty is that is added to every sample's loss.
    """
    paths, seen, sources = [(edge, False)], {(edge, False)}, []
    for each, is_shared in paths:
        each = ops.through_fused_head(each)
        op, operands = ops.op_of(each[0]), each[0].next_functions
        slots = [slot for slot, (node, _) in enumerate(operands) if node is not None]
        is_linear = not op.kinked and any(all(slot in group for slot in slots) for group in op.linear)
        if each in stop or not slots or not is_linear or issubclass(op, ops.MatrixProduct):
            sources.append((each, is_shared))
            continue
        for slot in slots:
            is_broadcast = slot in op.broadcasts and layout_of(operands[slot]).shape != layout_of(each).shape
            if (path := (operands[slot], is_shared or is_broadcast)) not in seen:
                seen.add(path)
                paths.append(path)
    return sources


def _inputs_of_loss(edge: Edge, is_shared: bool) -> list[Edge]:
    """The inputs of a log-softmax, a logsumexp, or an entrywise loss that samples do not share; else empty."""
    node = edge[0]
    if logits := ops.normalized_by(node):
        return [logits]
    is_loss = ops.is_square(node) or issubclass(ops.op_of(node), ops.EntrywiseLoss)
    return operands_of(node) if is_loss and not is_shared else []
