"""A score split over positions: the term of position t is ``⟨∂ℓ/∂z_t, J_t v⟩``, for the model's output z."""

from __future__ import annotations

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from backjac._torch import Edge
from backjac.blocks.cost import slices
from backjac.engine import Columns, Linearization, Objective, class_axes, columns_per_chunk, without_autocast
from backjac.errors import UnsupportedError


@torch.no_grad()
@without_autocast()
def dots_by_position(objective: Objective, vectors: Mapping[Tensor, Tensor]) -> Tensor:
    """The inner products of the samples' gradients with K ``vectors``, split over T positions: ``[K, N, T]``.

    It takes one forward-mode sweep for each vector, and so covers every parameter, however the model uses it.
    """
    objective.check()
    objective.require_outputs()
    objective.require_samples()
    objective.jacobian()  # refuses coupled samples
    edges, stacks = list(objective.owners), list(vectors.values())
    gradients, model = objective.gradients(edges), Linearization(edges, list(vectors), plain=True)
    chunks = []
    for columns in slices(len(stacks[0]), columns_per_chunk(model.graph)):
        parts, count = [], columns.stop - columns.start
        for edge, gradient, tangent in zip(edges, gradients, model.jvp([stack[columns] for stack in stacks])):
            if gradient is not None:
                wide = gradient.to(stacks[0].dtype)
                terms = wide.new_zeros(count, *wide.shape[1:]) if tangent is None else wide * tangent
                parts.append(_by_position(terms, edge, objective).to(stacks[0].device))
        _length_of(parts)
        chunks.append(torch.stack(parts).sum(0))
    return torch.cat(chunks)


class GradientByPosition:
    """A seed with a column for each position: the gradient of the loss by the outputs at that position alone."""

    def columns(self, objective: Objective, independent: bool) -> list[Columns]:
        gradients = objective.gradients(edges := list(objective.owners))
        found = [None if each is None else _positions_in(each, edge, objective) for edge, each in zip(edges, gradients)]

        def chunk(start: int, stop: int) -> list[Tensor | None]:
            return [
                None if g is None or at is None else torch.cat([g.where(at[0] == t, 0) for t in range(start, stop)])
                for g, at in zip(gradients, found)
            ]

        return [Columns(objective.jacobian(independent), _length_of([at[1] for at in found if at]), chunk)]


@torch.enable_grad()
def _positions_in(like: Tensor, edge: Edge, objective: Objective) -> tuple[Tensor, Tensor]:
    """The position of each entry of an output, and a `_by_position` result whose shape gives the number of them."""
    entries = torch.zeros_like(like, dtype=torch.float32, requires_grad=True)
    sums = _by_position(entries, edge, objective)
    return torch.autograd.grad((sums * torch.arange(sums.shape[2], device=like.device)).sum(), entries)[0], sums


def _length_of(parts: list[Tensor]) -> int:
    if len(lengths := sorted({part.shape[2] for part in parts})) != 1:
        raise UnsupportedError(
            f"per_token needs one number of positions, but the outputs that the loss reads have {lengths}. "
            "Score a loss on one of them at a time."
        )
    return lengths[0]


def _by_position(terms: Tensor, edge: Edge, objective: Objective) -> Tensor:
    """Sum an output's terms by sample and position: ``[K, *output.shape] -> [K, N, T]``."""
    owners, shape = objective.owners[edge], terms.shape[1:]
    axis = owners.axis(shape)
    if owners.samples == 1 and owners.ids is None and shape:  # One sample owns everything, whatever its axis is.
        axis = shape.index(1) if 1 in shape else 0
    if axis is not None and (owners.ids is not None or shape[axis] != owners.samples):  # a sample's rows, in order
        rows = F.pad(terms.movedim(axis + 1, 1)[..., None].flatten(2).sum(2), (0, 1))
        return rows[:, owners.moved(shape, axis, [shape[axis]], 0).table(shape[axis], terms.device)]
    others = [other for other in range(len(shape)) if other != axis]
    has_classes = bool(others) and others[0] in class_axes(edge, objective, len(shape))
    if axis is None or len(others) <= has_classes:
        raise UnsupportedError(
            f"per_token splits a score over the positions of the model's output, but that has the shape {list(shape)}, "
            "with no axis of positions. It needs a loss for each position, as a language model or a tagger has."
        )
    terms = terms.movedim(axis + 1, 1)
    return terms.sum(2).flatten(2) if has_classes else terms[..., None].flatten(3).sum(3)
