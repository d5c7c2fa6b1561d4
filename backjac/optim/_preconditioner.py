"""Damped inverses of Kronecker products, kept in the state of each layer's weight.

Each factor is damped by a multiple of its own mean eigenvalue. For a damping λ of the whole matrix and factors of mean
eigenvalues a and b, that multiple is ``sqrt(λ / (a b))``: the factored damping of Martens and Grosse (2015). A lone
factor counts as a product with the number 1. Without a λ, each factor has a multiple of its own: see `cross_validate`.

| Key | Value |
|---|---|
| factors | The running factors. A 1-D factor is a diagonal |
| dampings | Each factor's own multiple, once it has been adapted |
| inverses | K-FAC: the inverse of each damped factor |
| roots | K-FAC on bfloat16 weights: in bfloat16, a matrix R for each inverse ``RᵀR`` |
| bases | EKFAC: each factor's eigenvectors, or None for a diagonal |
| moments | EKFAC: the running second moments in that basis |
| shifts | EKFAC: what factored damping adds to each of them |
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from backjac.blocks.kronecker_product import KroneckerProduct, decompose, diagonal_of
from backjac.optim._base import all_finite
from backjac.optim._ranks import Ranks
from backjac.optim._stacks import State, stacked

Job = tuple[Tensor, float, float | None]
"""A factor, its mean eigenvalue, and the multiple of that to damp it by; None asks for its eigenvectors."""

_RETRY_SHIFTS = (0.0, 1e-6, 1e-4, 1e-2)
"""What is added to a normalised factor, in float64, after its decomposition has failed."""


def refresh(states: Sequence[State], damping: float | None, eigen: bool, ranks: Ranks) -> float | None:
    """Decompose all factors, each on one rank, with ``damping`` times the mean eigenvalue of the whole matrix.

    If ``damping`` is None, each factor gets its own.

    Returns:
        That mean eigenvalue, or None if a decomposition failed. Unless it is positive, no state has changed.
    """
    factors = [factor for state in states for factor in state["factors"]]
    if not factors:
        return 0.0
    flat = iter(_read([diagonal_of(factor).mean() for factor in factors]).tolist())
    means = [[next(flat) for _ in state["factors"]] for state in states]
    sizes = [math.prod(map(len, state["factors"])) for state in states]
    overall = sum(math.prod(mean) * size for mean, size in zip(means, sizes)) / sum(sizes)
    if not overall > 0:
        return 0.0

    # A layer without curvature, as behind a weight that starts at zero, gets no decomposition: see `Stack.solve`.
    live = [(state, mean) for state, mean in zip(states, means) if math.prod(mean) > 1e-20 * overall]
    jobs, shifts = [], []
    for state, mean in live:
        if damping is None:
            shifts.append(own_dampings(state))
        else:
            root = math.sqrt(damping * overall / math.prod(mean))
            shifts.append([root, root] if len(mean) == 2 else [root + root**2])
        is_rotated = eigen and len(mean) == 2
        jobs += [
            (f, scale, None if is_rotated else shift) for f, scale, shift in zip(state["factors"], mean, shifts[-1])
        ]
    results = _decompose_all(jobs, ranks)
    if results is None:
        return None

    parts = iter(results)
    for (state, mean), shift in zip(live, shifts):
        own = [next(parts) for _ in mean]
        if eigen and len(mean) == 2:
            _change_basis(state, own, mean, shift)
        else:
            state["inverses"] = [root.mT @ root if root.dim() == 2 else root.square() for root in own]
            state.pop("roots", None)
            # A rounded inverse would be indefinite. Rounded roots err about as much as such weights' gradients do.
            if damping is None and state.get("is_bfloat16"):
                state["roots"] = [root.bfloat16() for root in own]
    return float(overall)


def own_dampings(state: State) -> list[float]:
    """What each factor is damped by, as a multiple of its mean eigenvalue. A diagonal gets much: it knows little."""
    return state.get("dampings") or [0.1 if factor.dim() == 2 else 1.0 for factor in state["factors"]]


def cross_validate(states: Sequence[State], batches: Sequence[Sequence[Tensor]], least: float) -> None:
    """Adapt each dense factor's damping to how well it predicted the factors of a new batch.

    With P the damped inverse, ``tr(P new) / tr(P old)`` is about 1 if the old factor was right, once both have the same
    trace. It is large if the batch has weight in directions that the old factor took to be flat. The damping seeks a
    ratio of 1.3. It exceeds 0.1 only where a batch has few rows for the factor's size, since it does not help against
    the other cause, a model that has changed.

    Args:
        states: Those of the measured parameters.
        batches: For each, its `Factors.summands`.
        least: The lower limit.
    """
    places, terms = [], []
    for state, (counts, *batch) in zip(states, batches):
        if len(state.get("inverses", ())) != 2 or [f.shape for f in state["factors"]] != [f.shape for f in batch]:
            continue
        rows = counts.max()
        for axis, (inverse, old, new) in enumerate(zip(state["inverses"], state["factors"], batch)):
            if inverse.dim() == 2:
                places.append((state, axis))
                terms += [rows, new.trace(), old.trace(), *(inverse.flatten() @ each.flatten() for each in (new, old))]
    for (state, axis), figures in zip(places, _read(terms).view(-1, 5).tolist() if terms else []):
        rows, new_trace, old_trace, new_weight, old_weight = figures
        if all(0 < figure < math.inf for figure in figures):
            ratio = new_weight / old_weight * old_trace / new_trace
            most = min(max(0.3 * len(state["factors"][axis]) / rows, 0.1), 1.0)
            dampings = state["dampings"] = own_dampings(state)
            dampings[axis] = min(max(dampings[axis] * min(max(ratio / 1.3, 0.5), 2) ** 2, least), most)


def _read(scalars: Sequence[Tensor]) -> Tensor:
    """Scalars from any devices as one vector."""
    return torch.stack([scalar.to(scalars[0].device) for scalar in scalars])


def _decompose_all(jobs: Sequence[Job], ranks: Ranks) -> list[Tensor] | None:
    mine = ranks.share_out([len(factor) ** 3 if factor.dim() == 2 else 0 for factor, _, _ in jobs])
    kinds = defaultdict(list)
    solved: dict[int, Tensor] = {}
    for index, ((factor, _, shift), own) in enumerate(zip(jobs, mine)):
        if own:
            kinds[factor.shape, factor.dtype, factor.device, shift is None].append(index)
    for indices in kinds.values():
        solved.update(zip(indices, _decompose([jobs[index] for index in indices])))
    results = [solved[index] if index in solved else torch.zeros_like(job[0]) for index, job in enumerate(jobs)]
    for extra in _RETRY_SHIFTS:
        if all_finite(results):
            break
        for index, (factor, scale, shift) in enumerate(jobs):
            if not all_finite([results[index]]):
                results[index] = _decompose([(factor.double(), scale, shift)], extra)[0].to(factor.dtype)
    results = ranks.sum(results)  # a failure travels as NaN, so all ranks agree on it
    return results if all_finite(results) else None


def _decompose(jobs: Sequence[Job], extra: float = 0.0) -> Sequence[Tensor]:
    """For jobs of one kind and shape, the eigenvectors or a root R of the damped inverse ``RᵀR``. NaN on failure."""
    (first, _, shift), *_ = jobs
    shifted = stacked([factor for factor, _, _ in jobs])
    scales = first.new_tensor([scale for _, scale, _ in jobs]).view(-1, *[1] * first.dim())
    shifted = shifted / scales  # normalised, so that the scale of the loss cannot overflow anything
    diagonals = shifted if first.dim() == 1 else shifted.diagonal(dim1=1, dim2=2)
    diagonals.add_(first.new_tensor([[(shift or 0.0) + extra] for _, _, shift in jobs]))
    if first.dim() == 1:
        return (shifted if shift is None else shifted.rsqrt() / scales.sqrt()).unbind()
    if shift is None:
        return [decompose(matrix)[1] for matrix in shifted]  # a batch would not be faster
    roots, failed = torch.linalg.cholesky_ex(shifted.squeeze(0))
    roots = roots.masked_fill_(failed[..., None, None] != 0, math.nan)
    identity = torch.eye(len(first), dtype=first.dtype, device=first.device)
    inverses: Tensor = torch.linalg.solve_triangular(roots, identity, upper=False)
    return (inverses / scales.sqrt()).contiguous().unbind()


def _change_basis(state: State, vectors: Sequence[Tensor], means: Sequence[float], dampings: Sequence[float]) -> None:
    """Move EKFAC's moments to new eigenvectors, as those of a matrix that was diagonal in the old ones."""
    bases = [basis if basis.dim() == 2 else None for basis in vectors]
    left, right = (
        factor if basis is None else (factor @ basis * basis).sum(0).clamp_min(0)
        for factor, basis in zip(state["factors"], bases)
    )
    moments = _corrected(state).spectrum_in(bases) if "bases" in state else torch.outer(left, right)
    on_left, on_right = (mean * damping for mean, damping in zip(means, dampings))
    state.update(bases=bases, moments=[moments], shifts=left[:, None] * on_right + (right + on_right) * on_left)


def _corrected(state: State) -> KroneckerProduct:
    return KroneckerProduct(state["factors"], bases=state["bases"], spectrum=state["moments"][0], corrected=True)
