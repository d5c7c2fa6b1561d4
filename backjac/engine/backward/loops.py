"""A loss that is summed in a Python loop has one term for each sample. They share their columns, as in one batch."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from backjac._torch import Edge, layout_of, operands_of, option
from backjac.engine import ops
from backjac.engine.backward.loss import Term
from backjac.engine.backward.objective import Objective
from backjac.engine.backward.root_types import EdgeStacks, Root, TermRoot
from backjac.engine.graph.linearization import Linearization
from backjac.engine.samples.sample_index import SampleIndex
from backjac.losses.hessians import RecomputedHessian

_ONE_SAMPLE = SampleIndex(1, 1)


class _Pick(NamedTuple):
    """A tensor, ``edge``, that was taken from another one at these ``indices`` on its ``axis``."""

    edge: Edge
    axis: int
    indices: range


class _LoopRoot(Root):
    """The roots of terms that each read one sample's rows of the tensor ``source``, carried back to that tensor."""

    def __init__(self, source: Edge, owners: SampleIndex, terms: Sequence[tuple[int, _Pick, Term]]) -> None:
        self._source, self.owners, self.sign = source, {source: owners}, 1
        self._parts: list[tuple[int, Edge, Root]] = []
        used: Counter[int] = Counter()
        for sample, _, (edge, hessian) in terms:
            root = TermRoot(edge, hessian, _ONE_SAMPLE)
            self._parts.append((used[sample], edge, root))
            used[sample] += root.count
        self.count, self._picks = max(used.values()), {pick.edge: pick for _, pick, _ in terms}
        self._linear = Linearization([edge for _, edge, _ in self._parts], list(self._picks), stop=self._picks)

    def columns(self, start: int, stop: int) -> EdgeStacks:
        stacks: list[Tensor | None] = [None] * len(self._parts)
        for position, (offset, edge, root) in enumerate(self._parts):
            if (first := max(start, offset)) < (last := min(stop, offset + root.count)):
                stack = root.columns(first - offset, last - offset)[edge]
                stacks[position] = F.pad(stack, (0, 0) * (stack.dim() - 1) + (first - start, stop - last))
        return self._at_source(stacks, stop - start)

    def sample(self, generator: torch.Generator | None) -> EdgeStacks:
        return self._at_source([root.sample(generator)[edge] for _, edge, root in self._parts], 1)

    def _at_source(self, stacks: Sequence[Tensor | None], count: int) -> EdgeStacks:
        """Carry the terms' stacks back to the source, into one tensor. Autograd would fill one for each pick."""
        total = layout_of(self._source).zeros(count)
        for (_, axis, indices), stack in zip(self._picks.values(), self._linear.vjp(stacks)):
            if stack is not None:
                part = total[(*[slice(None)] * (axis + 1), slice(indices.start, indices.stop, indices.step))]
                part.add_(stack.reshape(part.shape))
        return {self._source: total}


def term_roots(terms: Sequence[Term], objective: Objective, owners_at: Callable[[Edge], SampleIndex]) -> list[Root]:
    """One root for all terms that pick single samples from one tensor, and one for each other term."""
    chains = [_chain(term.edge, objective) for term in terms]
    readers = Counter(edge for chain in chains for edge in chain)
    owners_at = functools.cache(owners_at)
    samples_by_axis = functools.cache(lambda source: _samples_by_axis(owners_at(source), source))
    loops: dict[Edge, list[tuple[int, _Pick, Term]]] = {}
    roots: list[Root] = []
    for term, chain in zip(terms, chains):
        is_recomputed = isinstance(term.hessian, RecomputedHessian)
        source = max(chain, key=readers.__getitem__)
        pick = _pick(chain[chain.index(source) - 1], source) if source != term.edge and not is_recomputed else None
        by_index = samples_by_axis(source).get(pick.axis) if pick else None
        if pick and by_index and len(samples := {by_index[index] for index in pick.indices}) == 1:
            loops.setdefault(source, []).append((samples.pop(), pick, term))
        else:
            roots.append(TermRoot(*term, owners_at(term.edge)))
    return roots + [_LoopRoot(source, owners_at(source), members) for source, members in loops.items()]


def _chain(edge: Edge, objective: Objective) -> list[Edge]:
    """``edge``, and the tensors of the loss that it was computed from by operations with one operand."""
    chain = [edge]
    while chain[-1][0] in objective.loss_nodes and chain[-1] not in objective.outputs:
        sources = operands_of(chain[-1][0])
        if len(sources) != 1:
            break
        chain += sources
    return chain


def _pick(edge: Edge, source: Edge) -> _Pick | None:
    """The indices at which ``edge`` was taken from ``source``; None unless that was by a slice, select or split."""
    (node, output), shape, op = edge, layout_of(source).shape, ops.op_of(edge[0])
    if not issubclass(op, ops.Part):
        return None
    axis = option(node, "dim") % len(shape)
    return _Pick(edge, axis, op.indices(node, output, range(shape[axis])))


def _samples_by_axis(owners: SampleIndex, source: Edge) -> dict[int, list[int]]:
    """``{axis: the sample of each index on it}`` for the sample axis of ``source``; empty if there is none."""
    shape, _, device = layout_of(source)
    if owners.samples == 1 or device.type == "meta" or (axis := owners.axis(shape)) is None:
        return {}
    return {axis: owners.moved(shape, axis, [shape[axis]], 0).each([shape[axis]], device).tolist()}
