"""Damped inverses of Kronecker products, kept in the state of each layer's weight.

| Key | Value |
|---|---|
| factors | The running factors. A 1-D factor is a diagonal, and one that is not square a sketch |
| input_power | The trace of the input factor: the mean of the inputs' squared norm |
| inverses | K-FAC: the inverse of each damped factor, in the same form |
| roots | K-FAC on bfloat16 weights: in bfloat16, a matrix R for each inverse ``RᵀR`` |
| bases | EKFAC: each factor's eigenvectors, or None for a diagonal |
| moments | EKFAC: the running second moments in that basis |
| shifts | EKFAC: what damping the factors adds to each of them |
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from backjac._owners import Owners
from backjac.blocks.kronecker_product import KroneckerProduct, decompose, inverse_roots
from backjac.optim import _sketches
from backjac.optim._base import Skip, State
from backjac.optim._damping import multiples
from backjac.optim._ranks import Ranks
from backjac.optim._tensors import all_finite, joined, stacked

Job = tuple[Tensor, float, float | None]
"""A factor, its mean eigenvalue, and the multiple of that to damp it by; None asks for its eigenvectors."""

_RETRY_SHIFTS = (0.0, 1e-6, 1e-4, 1e-2)
"""What is added to a normalised factor, in float64, after its decomposition has failed."""


def refresh(states: Sequence[State], damping: float | None, eigen: bool, ranks: Ranks, owners: Owners) -> float:
    """Invert all factors, or for EKFAC (``eigen``) find their eigenvectors, and store the results in ``states``.

    ``damping`` is a multiple of the whole matrix's mean eigenvalue; with None, each factor has its own. The replicas in
    ``ranks`` share the work. Under FSDP, ``states`` are this rank's layers, and the other ``owners`` have the rest.

    Returns:
        The whole matrix's mean eigenvalue. If it is 0, no state has changed.
    """
    scalars = [_sketches.diagonal_in(factor).mean() for state in states for factor in state["factors"]]
    flat = iter(joined(scalars).tolist() if scalars else ())
    means = [[next(flat) for _ in state["factors"]] for state in states]
    sizes = [math.prod(factor.shape[-1] for factor in state["factors"]) for state in states]
    trace = owners.total(sum(math.prod(mean) * size for mean, size in zip(means, sizes)))
    overall = trace / (owners.total(sum(sizes)) or 1)
    if not overall > 0:
        return 0.0
    # A layer without curvature, as behind a weight that starts at zero, gets no decomposition: see `Stack.solve`.
    live = [
        (state, mean, multiples(state, damping and damping * overall / math.prod(mean)), eigen and len(mean) == 2)
        for state, mean in zip(states, means)
        if math.prod(mean) > 1e-20 * overall
    ]
    jobs = [
        (factor, scale, None if is_rotated else shift)
        for state, mean, shifts, is_rotated in live
        for factor, scale, shift in zip(state["factors"], mean, shifts)
    ]
    decomposed = _decompose_all(jobs, ranks)
    if owners.any(not all_finite(decomposed)):
        raise Skip("a factor could not be decomposed, even in float64 with more damping. Check the model's values.")
    results = iter(decomposed)
    for state, mean, shifts, is_rotated in live:
        own = [next(results) for _ in mean]
        if (axis := state.get("input_axis")) is not None:
            state["input_power"] = mean[axis] * state["factors"][axis].shape[-1]
        if is_rotated:
            _change_basis(state, own, [scale * shift for scale, shift in zip(mean, shifts)])
            continue
        state["inverses"] = [_squared(root) for root in own]
        state.pop("roots", None)
        # A rounded inverse would be indefinite. Rounded roots err about as much as such weights' gradients do.
        if damping is None and state.get("is_bfloat16") and not any(map(_sketches.is_sketch, own)):
            state["roots"] = [root.bfloat16() for root in own]
    return overall


def _squared(root: Tensor) -> Tensor:
    return root if _sketches.is_sketch(root) else root.mT @ root if root.dim() == 2 else root.square()


def _decompose_all(jobs: Sequence[Job], ranks: Ranks) -> list[Tensor]:
    """The result of `_decompose` for every job. Each runs on one rank, batched with the others of its shape."""
    mine = ranks.share_out([len(factor) * factor.numel() if factor.dim() == 2 else 0 for factor, _, _ in jobs])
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
                results[index] = _decompose([(factor.double(), scale, shift and shift + extra)])[0].to(factor.dtype)
    return ranks.sum(results)  # a failure travels as NaN, so all ranks agree on it


def _decompose(jobs: Sequence[Job]) -> Sequence[Tensor]:
    """Each factor's eigenvectors, or a root R of its damped inverse ``RᵀR``; NaN on failure. The jobs are alike."""
    factors, means, shifts = zip(*jobs)
    if shifts[0] is None:  # a batch would not be faster
        return [factor if factor.dim() == 1 else decompose(factor / mean)[1] for factor, mean in zip(factors, means)]
    if _sketches.is_sketch(factors[0]):
        return [_sketches.inverse(*job) for job in zip(factors, means, shifts)]
    return inverse_roots(stacked(factors), means, shifts).unbind()


def _change_basis(state: State, vectors: Sequence[Tensor], dampings: Sequence[float]) -> None:
    """Move EKFAC's moments to new eigenvectors, as those of a matrix that was diagonal in the old ones."""
    bases = [basis if basis.dim() == 2 else None for basis in vectors]
    left, right = (
        factor if basis is None else (factor @ basis * basis).sum(0).clamp_min(0)
        for factor, basis in zip(state["factors"], bases)
    )
    if "bases" in state:
        earlier = KroneckerProduct(state["factors"], bases=state["bases"], spectrum=state["moments"][0], corrected=True)
        moments = earlier.spectrum_in(bases)
    else:
        moments = torch.outer(left, right)
    on_left, on_right = dampings
    state.update(bases=bases, moments=[moments], shifts=left[:, None] * on_right + (right + on_right) * on_left)
