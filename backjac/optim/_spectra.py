"""Evening out a layer's natural gradient, so that no few directions take up its whole step.

Factors age quickly while a model learns from scratch. A direction that has become steep since they were measured then
dominates the natural gradient, and a bound on the whole step starves all others. So the large singular values of the
whitened gradient are cut, by two rounds of the Newton-Schulz iteration of Muon (Jordan et al., 2024).
"""

from __future__ import annotations

import torch
from torch import Tensor

SMALLEST = 16  # a matrix with fewer rows or columns has too few singular values to even out
_ROUNDS = 2
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.775, 2.0315


def evened(solved: Tensor, matrices: Tensor) -> Tensor:
    """``B^-½ c p(X) A^-½``, given the gradients M and ``solved``, ``D = B⁻¹ M A⁻¹``. All are ``[L, rows, columns]``.

    X is ``B^-½ M A^-½`` over its norm, p acts on its singular values, and c is the best length for the quadratic model.
    No roots are needed, as ``D Mᵀ`` is similar to ``X Xᵀ``.
    """
    if solved.shape[1] > solved.shape[2]:
        return evened(solved.mT, matrices.mT).mT
    first = solved @ matrices.mT
    gram = first = first / _trace(first)
    total = None
    for _ in range(_ROUNDS):
        gain = torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
        gain.diagonal(dim1=1, dim2=2).add_(_LINEAR)
        gram, total = gain @ gain @ gram, gain if total is None else gain @ total
    assert total is not None
    return total * (_trace(total @ first) / _trace(gram)) @ solved


def _trace(matrices: Tensor) -> Tensor:
    """Each matrix's trace, ``[L, 1, 1]``, clamped above zero so that a gradient of zeros gives no NaN."""
    return matrices.diagonal(dim1=1, dim2=2).sum(1)[:, None, None].clamp_min(torch.finfo(matrices.dtype).tiny)
