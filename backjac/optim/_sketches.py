"""A wide factor F as a sketch ``[1 + RANK, n]``: its diagonal, and then ``P F`` for fixed random signs P.

A sketch is linear in F, so it adds up and averages as F would. It gives F's Nyström approximation, which holds the
largest eigenvalues, and the diagonal of what that leaves. It is measured, inverted and applied in O(n).
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from backjac.blocks.kronecker_product import decompose
from backjac.blocks.low_rank import Factor

RANK = 64
WIDE = 320  # up to this size a dense factor is hardly dearer


def is_sketch(factor: Tensor) -> bool:
    """Whether a factor or its inverse is held in this form, and not as a square matrix or a diagonal."""
    return factor.dim() == 2 and factor.shape[0] < factor.shape[1]


def diagonal_in(factor: Tensor) -> Tensor:
    """The diagonal of a factor in any form."""
    return factor if factor.dim() == 1 else factor[0] if is_sketch(factor) else factor.diagonal()


def sketch(factor: Factor, border: Tensor | None = None) -> Tensor:
    """The sketch of ``factor`` or, with a ``border`` m, of ``[[factor, m], [mᵀ, 1]]``."""
    diagonal = factor.diagonal()
    if border is None:
        return torch.cat([diagonal[None], _probes(len(factor), diagonal) @ factor])
    probes = _probes(len(factor) + 1, diagonal)
    inner, last = probes[:, :-1], probes[:, -1:]
    rows = torch.cat([inner @ factor + last * border, inner @ border[:, None] + last], 1)
    return torch.cat([F.pad(diagonal, (0, 1), value=1.0)[None], rows])


def inverse(factor: Tensor, scale: float, shift: float) -> Tensor:
    """The rows ``[d, *V]`` with ``diag(d) - VᵀV ≈ (F + shift * scale)⁻¹``, by Woodbury's identity. NaN on failure."""
    diagonal, rows = factor[0].double() / scale, factor[1:].double() / scale
    core = rows @ _probes(len(diagonal), rows).mT
    values, vectors = decompose((core + core.mT) / 2)
    # The factor's rank may be lower than the sketch's. What rounding leaves there shows in the core's asymmetry.
    noise = 1e-5 * values.sum() + torch.linalg.matrix_norm(core - core.mT)
    leading = (vectors / (values + noise).sqrt()).mT @ rows
    rest = (diagonal - leading.square().sum(0)).clamp_min(0) + shift
    core = leading / rest @ leading.mT
    core.diagonal().add_(1)
    root, failed = torch.linalg.cholesky_ex(core)
    taken = torch.linalg.solve_triangular(root.masked_fill(failed != 0, math.nan), leading / rest, upper=False)
    return torch.cat([1 / (rest * scale)[None], taken / scale**0.5]).to(factor.dtype)


def multiply(inverses: Tensor, matrices: Tensor, axis: int) -> Tensor:
    """A stack of results of `inverse` times ``[L, rows, columns]``, along the rows (0) or the columns (1)."""
    diagonals, rows = inverses[:, :1], inverses[:, 1:]
    if axis:
        return (matrices * diagonals).baddbmm_(matrices @ rows.mT, rows, alpha=-1)
    return (matrices * diagonals.mT).baddbmm_(rows.mT, rows @ matrices, alpha=-1)


def _probes(size: int, like: Tensor) -> Tensor:
    """The signs P, ``[RANK, size]``. They are hashed, since a checkpoint needs the same on any device and release."""
    prime = 2**31 - 1
    numbers = torch.arange(1, RANK + size, device=like.device) * 1_103_515_245 % prime
    signs = (numbers * numbers % prime % 2 * 2 - 1).to(like.dtype)
    return signs.unfold(0, size, 1).contiguous()  # each row is the one before, shifted
