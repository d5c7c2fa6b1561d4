"""Damped inverses of Kronecker products, kept in the state of each layer's weight.

With factors of mean eigenvalues a and b, a damping λ adds ``sqrt(λ / (a b))`` times its mean eigenvalue to each,
which is the factored damping of Martens and Grosse (2015). A lone factor counts as a product with the number 1.

| Key | Value |
|---|---|
| factors | The running factors. A 1-D factor is a diagonal |
| inverses | K-FAC: the inverse of each damped factor |
| bases | EKFAC: each factor's eigenvectors, or None for a diagonal |
| moments | EKFAC: the running second moments in that basis |
| shifts | EKFAC: what factored damping adds to each of them |
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from backjac.blocks.kronecker_product import KroneckerProduct, decompose, diagonal_of
from backjac.optim._base import all_finite
from backjac.optim._ranks import Ranks

State = dict[str, Any]

_RETRY_SHIFTS = (0.0, 1e-6, 1e-4, 1e-2)
"""What is added to a normalised factor, in float64, after its decomposition has failed."""


def refresh(states: Sequence[State], damping: float, eigen: bool, ranks: Ranks) -> float | None:
    """Decompose all factors, each on one rank, with ``damping`` times the mean eigenvalue of the whole matrix.

    Returns:
        That mean eigenvalue, or None if a decomposition failed. Unless it is positive, no state has changed.
    """
    factors = [factor for state in states for factor in state["factors"]]
    if not factors:
        return 0.0
    flat = iter(torch.stack([diagonal_of(factor).mean().to(factors[0].device) for factor in factors]).tolist())
    means = [[next(flat) for _ in state["factors"]] for state in states]
    sizes = [math.prod(map(len, state["factors"])) for state in states]
    overall = sum(math.prod(mean) * size for mean, size in zip(means, sizes)) / sum(sizes)
    if not overall > 0:
        return 0.0

    # A layer without curvature, as behind a weight that starts at zero, gets no decomposition: see `precondition`.
    live = [(state, mean) for state, mean in zip(states, means) if math.prod(mean) > 1e-20 * overall]
    jobs, roots = [], []
    for state, mean in live:
        roots.append(root := math.sqrt(damping * overall / math.prod(mean)))
        shift = None if eigen and len(mean) == 2 else root if len(mean) == 2 else root + root**2
        jobs += [(factor, scale, shift) for factor, scale in zip(state["factors"], mean)]
    results = _decompose_all(jobs, ranks)
    if results is None:
        return None

    parts = iter(results)
    for (state, mean), root in zip(live, roots):
        own = [next(parts) for _ in mean]
        if eigen and len(mean) == 2:
            _change_basis(state, own, mean, root)
        else:
            state["inverses"] = own
    return float(overall)


def precondition(state: State, matrix: Tensor, mean_eigenvalue: float) -> Tensor:
    """Solve with a layer's damped curvature. Until it has any, the model's mean eigenvalue stands in."""
    if "inverses" in state:
        return KroneckerProduct(state["inverses"]).multiply(matrix)
    if "bases" in state:
        return _corrected(state).solve(matrix, state["shifts"])
    return matrix / mean_eigenvalue


def _decompose_all(jobs: Sequence[tuple[Tensor, float, float | None]], ranks: Ranks) -> list[Tensor] | None:
    mine = ranks.share_out([len(factor) ** 3 if factor.dim() == 2 else 0 for factor, _, _ in jobs])
    results = [
        _decompose(factor, scale, shift) if own else torch.zeros_like(factor)
        for (factor, scale, shift), own in zip(jobs, mine)
    ]
    for extra in _RETRY_SHIFTS:
        if all_finite(results):
            break
        for index, (factor, scale, shift) in enumerate(jobs):
            if not all_finite([results[index]]):
                results[index] = _decompose(factor.double(), scale, shift, extra).to(factor.dtype)
    results = ranks.sum(results)  # a failure travels as NaN, so all ranks agree on it
    return results if all_finite(results) else None


def _decompose(factor: Tensor, scale: float, shift: float | None, extra: float = 0.0) -> Tensor:
    """The inverse of ``factor + shift * scale * I``, or its eigenvectors if there is no shift. NaN on failure."""
    shifted = factor / scale  # normalised, so that the scale of the loss cannot overflow anything
    diagonal_of(shifted).add_((shift or 0.0) + extra)
    if factor.dim() == 1:
        return shifted if shift is None else shifted.reciprocal() / scale
    if shift is None:
        return decompose(shifted)[1]
    root, failed = torch.linalg.cholesky_ex(shifted)
    root = root.masked_fill_(failed != 0, math.nan)
    return torch.cholesky_inverse(root).div_(scale).mT.contiguous()


def _change_basis(state: State, vectors: Sequence[Tensor], means: Sequence[float], root: float) -> None:
    """Move EKFAC's moments to new eigenvectors, as those of a matrix that was diagonal in the old ones."""
    bases = [basis if basis.dim() == 2 else None for basis in vectors]
    left, right = (
        factor if basis is None else (factor @ basis * basis).sum(0).clamp_min(0)
        for factor, basis in zip(state["factors"], bases)
    )
    moments = _corrected(state).spectrum_in(bases) if "bases" in state else torch.outer(left, right)
    shifts = root * (left[:, None] * means[1] + right * means[0] + root * math.prod(means))
    state.update(bases=bases, moments=[moments], shifts=shifts)


def _corrected(state: State) -> KroneckerProduct:
    return KroneckerProduct(state["factors"], bases=state["bases"], spectrum=state["moments"][0], corrected=True)
