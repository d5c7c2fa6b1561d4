"""K-FAC's use of a closure: the best step in a subspace, and a trial of it on the same batch."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from backjac.blocks.algebra import widened
from backjac.engine import Curvature
from backjac.optim._base import Vectors
from backjac.optim._ranks import Ranks
from backjac.optim._tensors import flatten
from backjac.optim._trials import Trials


def subspace_step(
    loss: Tensor,
    gradients: Vectors,
    directions: Sequence[Vectors],
    damping: float,
    fraction: float,
    ranks: Ranks,
) -> tuple[Vectors, float]:
    """Minimise ``gᵀs + sᵀ(G + damping I)s / 2`` over the span of ``directions``, with the batch's exact GGN G.

    Returns:
        ``fraction`` of the minimiser, and the decrease that the model predicts for that.
    """
    parameters = list(gradients)
    stacks = [torch.stack([direction[p] for direction in directions]) for p in parameters]
    products = Curvature(loss, parameters).ggn([stack.to(p.dtype) for p, stack in zip(parameters, stacks)])
    terms = []
    for parameter, stack, product in zip(parameters, stacks, products):
        basis = stack.reshape(len(directions), -1)
        curved = widened(product).reshape(basis.shape) + damping * basis
        terms.append((basis @ torch.cat([curved, gradients[parameter].reshape(1, -1)]).mT).to(parameters[0].device))
    system = ranks.mean(torch.stack(terms).sum(0)).cpu().double()
    if not system.isfinite().all():
        return {}, 0.0
    matrix, slopes = (system[:, :-1] + system[:, :-1].mT) / 2, system[:, -1]
    # The directions differ in length, and may be parallel or zero.
    scales = matrix.diagonal().where(matrix.diagonal() > 0, torch.inf).rsqrt()
    inverse = torch.linalg.pinv(scales[:, None] * matrix * scales, rtol=1e-5, hermitian=True)
    weights = -fraction * scales * (inverse @ (scales * slopes))
    step = {p: torch.tensordot(weights.to(stack), stack, 1) for p, stack in zip(parameters, stacks)}
    return step, -float(weights @ (slopes + matrix @ weights / 2))


def backtrack(trials: Trials, loss: Tensor, step: Sequence[Tensor], ranks: Ranks) -> tuple[float, float]:
    """Return the first of the fractions 1, 1/4, 1/16 of ``step`` that lowers the loss, or 0, and the decrease at 1."""
    whole, decreases = flatten(step, step[0]), []
    for fraction in (1.0, 1 / 4, 1 / 16):
        trial = trials.evaluate(fraction * whole)
        decreases.append(float(ranks.mean(flatten([loss - (torch.inf if trial is None else trial)], whole))))
        if decreases[-1] > 0:
            return fraction, decreases[0]
    return 0.0, decreases[0]
