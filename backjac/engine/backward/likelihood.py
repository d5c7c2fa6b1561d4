"""Square roots of the Fisher matrix of a distribution that is a function of the model's outputs.

The function is applied again to the outputs' values, cut off from the model. A root of the Fisher matrix by those
values then takes the place of a root of the loss Hessian.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, kl_divergence

from backjac import _torch
from backjac._messages import shown
from backjac._torch import Edge, Node, layout_of
from backjac._trees import instances_in
from backjac.blocks.algebra import widened
from backjac.engine.backward.draws import drawing_from, example_log_prob, log_prob_of_a_draw, untransformed
from backjac.engine.backward.loss import LossCurvature
from backjac.engine.backward.objective import Objective
from backjac.engine.backward.root_types import EdgeStacks, Root, summed
from backjac.engine.backward.roots import loss_roots, measured_roots, owners_at
from backjac.engine.backward.scale import scale_of
from backjac.engine.graph.linearization import Linearization
from backjac.engine.graph.second_derivative import SecondDerivative
from backjac.engine.graph.steps import Graph, Step
from backjac.engine.marks import Call, Statement
from backjac.engine.samples.forward import owners_above
from backjac.engine.samples.sample_index import SampleIndex
from backjac.errors import CoupledSamplesError, ModifiedValueError, UnsupportedError

#: From what the model returns to a distribution, or to a tuple of independent ones.
Likelihood = Callable[[Any], Distribution | Sequence[Distribution]]


def check_likelihood(likelihood: Any) -> None:
    if likelihood is not None and (isinstance(likelihood, (type, Distribution)) or not callable(likelihood)):
        raise TypeError(
            f"likelihood must be a function from the model's outputs to a distribution, but got {shown(likelihood)}. "
            "Write, for instance, likelihood=lambda logits: Categorical(logits=logits)."
        )


class _Outputs:
    """What one call returned, with fresh leaves in place of its tensors."""

    def __init__(self, call: Call, objective: Objective) -> None:
        if call.returned is None:
            cause = (
                "the model returns only its loss. Return the outputs too, or pass them through backjac.per_sample"
                if call.parent
                else "they were not kept, being large or old. Create the extension before the forward pass"
            )
            raise UnsupportedError(f"likelihood= needs the values of the model's outputs, and {cause}.")
        self._call, self._returned, self._objective = call, call.returned, objective
        self._values = []
        for value, original in zip(call.returned.values, call.returned.originals):
            if original:
                value = widened(value).detach().requires_grad_()
            elif call.returned.has_distribution and value.is_floating_point():  # such as a number of trials
                value = widened(value)
            self._values.append(value)
        self.leaves = {_torch.edge_of(value): i for i, value in enumerate(self._values) if value.requires_grad}

    def tree(self, detach: bool = False) -> Any:
        return self._returned.template(value.detach() if detach else value for value in self._values)

    def in_the_loss(self, leaf: Edge) -> list[Edge]:
        """The outputs in the loss that ``leaf`` stands for: none if it is not read, two if it was returned twice."""
        original = self._returned.values[self.leaves[leaf]]
        return [
            edge
            for edge, mark in self._objective.outputs.items()
            if mark.call is self._call and mark.position is not None
            if self._returned.values[mark.position].is_set_to(original)
        ]

    def read_by(self, results: Sequence[Tensor]) -> dict[Edge, tuple[Edge, SampleIndex]]:
        """The leaves that ``results`` depend on, each with the output that it stands for and its samples."""
        parameters = {name: _torch.edge_of(p) for name, p in self._objective.parameters.items()}
        roots = [_torch.edge_of(result) for result in results if result.requires_grad]
        reached = Graph(roots, [*self.leaves, *parameters.values()]).targets
        for name, step in zip(parameters, reached[len(self.leaves) :]):
            if step:
                raise UnsupportedError(
                    f"The likelihood reads parameter '{name}' past the model's outputs, so its curvature would be "
                    "lost. Let the model return what the likelihood needs, expanded to one row for each sample."
                )
        if not any(reached):
            raise ValueError("The distribution that likelihood returned does not depend on the model's outputs.")
        return {leaf: self._output(leaf) for leaf, step in zip(self.leaves, reached) if step}

    def _output(self, leaf: Edge) -> tuple[Edge, SampleIndex]:
        position, returned = self.leaves[leaf], self._returned
        if _torch.version(returned.values[position]) != returned.versions[position]:
            raise ModifiedValueError("An output that the likelihood reads was changed in place. Change a copy.")
        for edge in self.in_the_loss(leaf):
            return edge, self._objective.owners[edge]
        reference = returned.originals[position]
        if (tensor := reference() if reference else None) is None:
            raise UnsupportedError(
                "The likelihood reads an output that the loss does not, and its graph has been freed. Keep the "
                "model's outputs in a variable until the backward pass."
            )
        edge = _torch.edge_of(tensor)
        owners = Objective([tensor], [tensor]).owners.get(edge)
        if owners is None or owners.samples != self._objective.samples:
            raise UnsupportedError(
                "The likelihood reads an output without a row for each sample. If all samples share it, let the model "
                "return it expanded, as in std.expand_as(mean)."
            )
        return edge, owners


class _Scores(Root):
    """Random columns ``∇ Σ_i sqrt(w_i) log p(y_i)`` for y drawn from p. Their squares average to ``Σ_i w_i F_i``."""

    def __init__(self, outputs: _Outputs, distribution: Distribution, weights: Tensor) -> None:
        self._distribution, self._weights, self.count, self.sign = untransformed(distribution), weights, 0, 1
        log_prob = example_log_prob(self._distribution)
        self._read = outputs.read_by([log_prob])
        self.owners = dict(self._read.values())
        if owners_above(_torch.edge_of(log_prob), {leaf: each for leaf, (_, each) in self._read.items()}) is None:
            raise CoupledSamplesError(
                "The likelihood couples the samples: one event of its distribution depends on the outputs of several. "
                "Let its batch_shape hold the samples, and return a shared output expanded to one row for each."
            )

    def columns(self, start: int, stop: int) -> EdgeStacks:
        raise NotImplementedError

    def sample(self, generator: torch.Generator | None) -> EdgeStacks:
        with drawing_from(generator, self._weights.device):
            log_prob = log_prob_of_a_draw(self._distribution)
        seed = self._weights.sqrt().to(log_prob).expand(1, *log_prob.shape)
        return _by_output(self._read, Linearization([log_prob], list(self._read), rules=False).vjp([seed]), 1)


class _PulledBack(Root):
    """A root at tensors that were computed from the outputs, or from leaves in their place, carried back by Jᵀ."""

    def __init__(self, root: Root, read: dict[Edge, tuple[Edge, SampleIndex]]) -> None:
        self._root, self._read, self.owners = root, read, dict(read.values())
        self._linear = Linearization(list(root.owners), list(read), stop=read, rules=False)
        self.count, self.sign = root.count, root.sign

    def columns(self, start: int, stop: int) -> EdgeStacks:
        return _by_output(self._read, self._linear.vjp(list(self._root.columns(start, stop).values())), stop - start)

    def sample(self, generator: torch.Generator | None) -> EdgeStacks:
        return _by_output(self._read, self._linear.vjp(list(self._root.sample(generator).values())), 1)


def _by_output(read: dict[Edge, tuple[Edge, SampleIndex]], stacks: Sequence[Tensor | None], count: int) -> EdgeStacks:
    filled = (layout_of(leaf).zeros(count) if stack is None else stack for leaf, stack in zip(read, stacks))
    return summed(zip((edge for edge, _ in read.values()), filled))


def sampled_fisher(objective: Objective, likelihood: Likelihood) -> list[Root]:
    """Roots of the likelihood's Fisher matrix that can only be sampled. They need just ``sample`` and ``log_prob``."""
    scale = scale_of(objective.terms)
    return [
        _Scores(outputs, distribution, scale)
        for outputs in _each_call(objective)
        for distribution in _distributions(likelihood, outputs.tree())
    ]


def exact_fisher(objective: Objective, likelihood: Likelihood) -> list[Root]:
    """Exact roots of the likelihood's Fisher matrix, which is the Hessian of KL(p ‖ q) by q's parameters at q = p."""
    roots: list[Root] = []
    for outputs in _each_call(objective):
        with torch.enable_grad():
            fixed, free = (_distributions(likelihood, _normalized(outputs.tree(detach))) for detach in (True, False))
            try:
                total = torch.stack([kl_divergence(p, q).sum() for p, q in zip(fixed, free)]).sum()
            except NotImplementedError as error:
                raise UnsupportedError(
                    "The exact Fisher matrix needs the likelihood's KL divergence, which PyTorch lacks for "
                    f"{' or '.join(dict.fromkeys(type(each).__name__ for each in free))}. Ask for the sampled one."
                ) from error
        read = outputs.read_by([total])
        divergence = Objective([total], [scale_of(objective.terms).to(total)])
        divergence.owners = {leaf: each for leaf, (_, each) in read.items()}
        divergence.outputs = dict.fromkeys(
            divergence.owners, next(iter(objective.outputs.values()))._replace(normalized=False)
        )
        divergence.parameters = {}
        roots += (_PulledBack(root, read) for root in loss_roots(divergence, True) if root.sign > 0)
    return roots


def roots_of_scores(objective: Objective, loss: LossCurvature) -> list[Root]:
    """Roots for a loss of scores that are linear in the outputs of several samples, as a preference pair's margin is.

    Each score gets a draw of its own, so these roots can only be sampled. The list is empty for any other loss.
    """
    linear: set[Step] = set()
    steps = Graph(objective.roots, loss.cut, loss.cut).steps
    for step in reversed(steps):
        if not step.operands or (step.is_linear and all(value.step in linear for _, value in step.operands)):
            linear.add(step)
    inputs = [value for step in steps if step not in linear for _, value in step.operands if value.step in linear]
    if any(len(value.layout.shape) != 1 or not value.step.operands for value in inputs):
        return []
    scores = {(value.step.node, value.output): SampleIndex.along(value.layout.shape, 0) for value in inputs}
    hessian = SecondDerivative(objective.roots, objective.grads, list(scores), stop=scores).whole
    read = {edge: (edge, owners_at(edge, objective, False)) for edge in loss.cut}
    return [_PulledBack(root, read) for root in measured_roots(hessian.vjp, scores, objective)]


def own_fisher(objective: Objective) -> list[Root]:
    """The Fisher roots of the distributions that the model returned. Empty unless the loss is their -log_prob.

    That is so if the loss holds the same operations on the same values as ``log_prob``, and is otherwise linear.
    """
    calls = dict.fromkeys(mark.call for mark in objective.outputs.values())
    if not all(call.returned and call.returned.has_distribution for call in calls):
        return []
    found: dict[Edge, tuple[_Outputs, Distribution]] = {}
    for outputs in (_Outputs(call, objective) for call in calls):
        for distribution in instances_in(outputs.tree(), Distribution):
            with contextlib.suppress(NotImplementedError):  # it cannot be sampled
                log_prob = example_log_prob(distribution)
                pattern = _torch.edge_of(log_prob) if log_prob.requires_grad else None
                same = _matcher(outputs)
                edges = [(node, 0) for node in objective.loss_nodes if pattern and same(pattern, (node, 0))]
                fitting = [edge for edge in edges if _torch.layouts(edge[0])[0].shape == log_prob.shape]
                fitting = [edge for edge in fitting if _has_same_parameters(edge[0], log_prob, distribution)]
                found |= dict.fromkeys(fitting, (outputs, distribution))
    stop = [*found, *objective.outputs]
    above = Graph(objective.roots, stop, stop)
    if not found or any(above.targets[len(found) :]) or not all(step.is_linear for step in above.steps):
        return []
    weights = [None if stack is None else -stack[0] for stack in objective.gradients(list(found))]
    if any(weight is not None and (weight < 0).any() for weight in weights):
        return []
    return [_Scores(*each, weight) for each, weight in zip(found.values(), weights) if weight is not None]


def _matcher(outputs: _Outputs) -> Callable[[Edge, Edge], bool]:
    """A test of whether a graph above the leaves, the pattern, has the same operations as one above the outputs."""

    @functools.cache
    def same(pattern: Edge, edge: Edge) -> bool:
        if pattern[0] is None or edge[0] is None:
            return pattern[0] is edge[0]
        if pattern in outputs.leaves:
            return edge in outputs.in_the_loss(pattern)
        sources = pattern[0].next_functions, edge[0].next_functions
        alike = type(pattern[0]) is type(edge[0]) and pattern[1] == edge[1] and len(sources[0]) == len(sources[1])
        return alike and all(map(same, *sources))

    return same


def _has_same_parameters(node: Node, log_prob: Tensor, distribution: Distribution) -> bool:
    """Whether the graph below ``node`` saved the same values as that of ``log_prob``, where no draw changes those.

    The operations alone do not tell ``Laplace(loc, 1)`` from ``Laplace(loc, 2)``.
    """
    other = example_log_prob(distribution, seed=1)
    triples: list[tuple[Node, ...]] = [] if other.equal(log_prob) else [(log_prob.grad_fn, other.grad_fn, node)]
    for nodes in triples:
        if nodes[0] is not None and len(set(map(type, nodes))) == 1:
            saved = list(map(_torch.stored_tensors, nodes))  # one node may have fewer, if it is in a checkpoint
            for first, second, own in zip(*saved) if len(set(map(len, saved))) == 1 else ():
                if first.is_floating_point() and first.shape == own.shape and first.equal(second):
                    eps = max(torch.finfo(each.dtype).eps for each in (first, own))
                    if (first - own).norm() > eps**0.5 * first.norm():
                        return False
            below = zip(*([child for child, _ in each.next_functions] for each in nodes))
            triples += [each for each in below if each not in triples]
    return True


def _each_call(objective: Objective) -> list[_Outputs]:
    calls = list(dict.fromkeys(mark.call for mark in objective.outputs.values()))
    if len({call if isinstance(call, Statement) else call.module() for call in calls}) > 1:
        raise UnsupportedError(
            "likelihood= takes the outputs of one model, and this loss reads those of several modules or calls of "
            "per_sample. Return all outputs from one forward, or state them in one tensor."
        )
    return [_Outputs(call, objective) for call in calls]


@torch.enable_grad()
def _distributions(likelihood: Likelihood, tree: Any) -> list[Distribution]:
    result = likelihood(tree)
    found: list[Any] = [result] if not isinstance(result, (tuple, list)) else list(result)
    if not found or not all(isinstance(each, Distribution) for each in found):
        raise TypeError(
            f"likelihood must return a torch.distributions.Distribution, but returned a {type(result).__name__}."
        )
    return found


def _normalized(tree: Any) -> Any:
    """``tree``, with each Categorical's logits normalised again: the curvature of its divergence lies in that step."""
    for each in instances_in(tree, Categorical):
        if "logits" in vars(each):
            vars(each)["logits"] = each.logits.log_softmax(-1)
            vars(each).pop("probs", None)
    return tree
