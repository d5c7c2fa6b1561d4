"""Square roots S of the loss Hessian, H = Σ ± S Sᵀ, whose columns serve all samples at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from backjac._memory import require_room, working_bytes
from backjac._torch import Edge, Layout, layout_of
from backjac.blocks.algebra import wide_dtype
from backjac.engine import ops
from backjac.engine.backward.heads import owners_of_heads
from backjac.engine.backward.loops import term_roots
from backjac.engine.backward.loss import LossCurvature
from backjac.engine.backward.objective import Objective
from backjac.engine.backward.root_types import EdgeStacks, Root, TermRoot, coupled_loss
from backjac.engine.graph.steps import Graph
from backjac.engine.samples.coordinates import JointCoordinates
from backjac.engine.samples.forward import owners_above
from backjac.engine.samples.labelling import Labeller
from backjac.engine.samples.sample_index import NOBODY, SampleIndex
from backjac.losses import DiagonalHessian
from backjac.losses.hessians import random_signs

Multiply = Callable[[Sequence[Tensor | None]], Sequence[Tensor | None]]


class _DenseRoot(Root):
    def __init__(self, coordinates: JointCoordinates, factor: Tensor, sign: int) -> None:
        self._coordinates, self._factor = coordinates, factor  # [columns, N, D]
        self.owners, self.count, self.sign = coordinates.owners, len(factor), sign

    def columns(self, start: int, stop: int) -> EdgeStacks:
        return self._coordinates.scatter(self._factor[start:stop])

    def sample(self, generator: torch.Generator | None) -> EdgeStacks:
        signs = random_signs((*self._factor.shape[:2], 1), self._factor, generator)
        return self._coordinates.scatter((signs * self._factor).sum(0, keepdim=True))


def loss_roots(objective: Objective, independent: bool, curvature: LossCurvature | None = None) -> list[Root]:
    """The roots of the objective's loss Hessian; at least one has a positive sign. Raises if it couples samples."""
    curvature = curvature or LossCurvature(objective)
    if curvature.terms:
        return term_roots(curvature.terms, objective, lambda edge: owners_at(edge, objective, independent))
    owners = {edge: owners_at(edge, objective, independent) for edge in curvature.edges}
    return measured_roots(curvature.multiply, owners, objective)


def measured_roots(multiply: Multiply, owners: dict[Edge, SampleIndex], objective: Objective) -> list[Root]:
    """Roots of a symmetric map on these tensors that is known only by its products: diagonal, or dense by sample."""
    layouts, samples = [layout_of(edge) for edge in owners], next(iter(owners.values())).samples
    sizes = [layout.shape.numel() for layout in layouts]
    eps = max(torch.finfo(layout.dtype).eps for layout in layouts)
    entries = torch.split(torch.arange(sum(sizes), device=layouts[0].device), sizes)
    if _stays_apart(multiply, layouts, [e.view(x.shape) for e, x in zip(entries, layouts)], sum(sizes)):
        diagonals = multiply([layout.zeros(1) + 1 for layout in layouts])
        return [
            TermRoot(edge, DiagonalHessian(part), owners[edge], sign)
            for edge, layout, diagonal in zip(owners, layouts, diagonals)
            for sign, part in _signed_parts(layout.zeros() if diagonal is None else diagonal[0], eps)
        ]
    sample_ids = [each.each(layout.shape, layout.device) for each, layout in zip(owners.values(), layouts)]
    if not _stays_apart(multiply, layouts, sample_ids, samples):
        raise coupled_loss(objective.coupling_above(objective.owners))
    return _dense_roots(multiply, JointCoordinates(owners), samples, eps)


def _dense_roots(multiply: Multiply, coordinates: JointCoordinates, samples: int, eps: float) -> list[Root]:
    size, like = sum(coordinates.sizes), coordinates.parts[0].layout
    dtype = wide_dtype(like.dtype)
    what = f"The Hessians of a loss without a closed form, {samples} of size {size} by {size},"
    remedy = "Write the loss with F.cross_entropy, or as a sum over entries, or use backjac.register_loss."
    require_room(3 * samples * size**2 * dtype.itemsize, like.device, what, remedy)
    units = torch.eye(size, dtype=dtype, device=like.device)[:, None].expand(-1, samples, -1)
    chunks = torch.split(units, max(1, working_bytes(like.device) // (samples * size * dtype.itemsize)))
    rows = [coordinates.gather(multiply(list(coordinates.scatter(chunk).values())), len(chunk)) for chunk in chunks]
    blocks = torch.cat(rows).transpose(0, 1).to(dtype)
    finite = blocks.isfinite().all(1, keepdim=True).all(2, keepdim=True)
    values, vectors = _eigh(blocks.where(finite, 0))
    vectors = vectors.where(finite, torch.nan)
    return [
        _DenseRoot(coordinates, (vectors * part.sqrt()[:, None]).permute(2, 0, 1), sign)
        for sign, part in _signed_parts(values, eps)
    ]


def _eigh(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """``eigh`` in float64 and in chunks. CUDA's batched solver is only as exact as its dtype, and limits the batch."""
    count = max(1, min(4096, working_bytes(blocks.device) // (8 * blocks[0].numel())))
    parts = [torch.linalg.eigh((part + part.mT).double() / 2) for part in torch.split(blocks, count)]
    values, vectors = (torch.cat([tensor.to(blocks.dtype) for tensor in each]) for each in zip(*parts))
    return values, vectors


def _signed_parts(values: Tensor, eps: float) -> list[tuple[int, Tensor]]:
    """By sign, the positive part of ``values``, and the negative one unless it is rounding at precision ``eps``."""
    sizes = values.nan_to_num(0, 0, 0)
    indefinite = -sizes.min() > eps**0.75 * sizes.max()
    return [(sign, (sign * values).clamp(min=0)) for sign in ((1, -1) if indefinite else (1,))]


def _stays_apart(multiply: Multiply, layouts: Sequence[Layout], labels: Sequence[Tensor], count: int) -> bool:
    """Whether a symmetric map never mixes entries whose labels, all below ``count``, differ in some bit."""
    generator = torch.Generator().manual_seed(0)
    noise = [layout.noise(generator) for layout in layouts]
    for bit in range((count - 1).bit_length()):
        results = multiply([each * (label >> bit & 1) * (label != NOBODY) for each, label in zip(noise, labels)])
        for result, label in zip(results, labels):
            if result is not None and ((result != 0) & result.isfinite() & (label >> bit & 1 == 0)).any():
                return False
    return True


def owners_at(edge: Edge, objective: Objective, independent: bool) -> SampleIndex:
    """The owners of a tensor near the outputs: one of them, one computed from them, or one just before them."""
    if edge in objective.owners:
        return objective.owners[edge]
    if objective.samples == 1:
        return SampleIndex(1, 1)
    if Graph([edge], list(objective.owners), stop=objective.owners).roots[0] is None:
        plan = objective.jacobian(independent).plan
        found = [owners[edge[1]] for step, owners in plan.owners.items() if step.node is edge[0]]
        return found[0] if found else SampleIndex(objective.samples, layout_of(edge).shape.numel() // objective.samples)
    at_head = ops.is_recomputed_head(edge[0]) and owners_of_heads([edge], objective.owners, Labeller())[edge]
    if (owners := at_head or owners_above(edge, objective.owners)) is None:
        raise coupled_loss(objective.coupling_above(objective.owners))
    return owners
