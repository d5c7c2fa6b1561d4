"""The eigendecomposition of a curvature factor."""

from __future__ import annotations

import contextlib
import math

import torch
from torch import Tensor


def decompose(factor: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues, ascending and never negative, and the eigenvectors of a positive semi-definite matrix.

    LAPACK may fail on a rank-deficient or badly scaled matrix, so this scales it, and if need be tries again in
    float64 and then with a shift, which leaves the eigenvectors as they are. If all that fails, both are NaN.
    """
    wide = factor.to(torch.promote_types(factor.dtype, torch.float32))
    scale = wide.diagonal().amax().clamp_min(torch.finfo(wide.dtype).tiny)
    for dtype, shift in ((wide.dtype, 0.0), (torch.float64, 0.0), (torch.float64, 1e-3)):
        matrix = wide.to(dtype) / scale
        matrix.diagonal().add_(shift)
        with contextlib.suppress(torch.linalg.LinAlgError):  # type: ignore[attr-defined]
            values, vectors = torch.linalg.eigh(matrix)
            if (values.sum() + vectors.sum()).isfinite():
                return ((values - shift).clamp_min(0) * scale).to(wide.dtype), vectors.to(wide.dtype).contiguous()
    return wide.new_full(wide.shape[:1], math.nan), torch.full_like(wide, math.nan)
