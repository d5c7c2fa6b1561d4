"""A score split over positions: the term of position t is ``⟨∂ℓ/∂z_t, J_t v⟩``, for the model's output z."""

from __future__ import annotations

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from backjac._torch import Edge
from backjac.blocks.cost import slices
from backjac.engine import Linearization, Objective, class_axes, columns_per_chunk, without_autocast
from backjac.errors import UnsupportedError


@torch.no_grad()
@without_autocast()
def dots_by_position(objective: Objective, vectors: Mapping[Tensor, Tensor]) -> Tensor:
    """``[K, N, T]``, which sums over T to the inner products of the samples' gradients with the K ``vectors``.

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
        if len(lengths := sorted({part.shape[2] for part in parts})) != 1:
            raise UnsupportedError(
                f"per_token needs one number of positions, but the outputs that the loss reads have {lengths}. "
                "Score a loss on one of them at a time."
            )
        chunks.append(torch.stack(parts).sum(0))
    return torch.cat(chunks)


def _by_position(terms: Tensor, edge: Edge, objective: Objective) -> Tensor:
    """``[K, *output.shape] -> [K, N, T]``."""
    owners, shape = objective.owners[edge], terms.shape[1:]
    axis = owners.axis(shape)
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
