"""Telling from their values whether weights have been trained before, and so have something to lose."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from backjac._shards import whole_tensor

_SAMPLE = 384  # rows and columns that are looked at
_SIGNIFICANT = 6.0  # standard deviations


def is_matrix(weight: Tensor) -> bool:
    """Whether the weight has two axes or more. The values of a bias or a scale do not show whether it was trained."""
    return not nn.parameter.is_lazy(weight) and weight.numel() > 0 and weight.dim() > 1


def is_trained_model(model: nn.Module) -> bool:
    """Whether most of the model's matrix entries, frozen or not, are trained. Quantised weights count as trained."""
    votes = [(p, not p.is_floating_point()) for p in model.parameters() if is_matrix(p) or not p.is_floating_point()]
    return sum(p.numel() if is_quantised or is_trained(p) else -p.numel() for p, is_quantised in votes) > 0


def is_trained(weight: Tensor) -> bool:
    """Whether a matrix's singular values or its entries have heavier tails than random initialisation gives.

    For a Gaussian W of shape ``[m, n]`` with a mean square of 1, ``‖W Wᵀ‖² / (m n (m + n + 1))`` is 1 with a standard
    deviation of at most ``2 / sqrt(m n)``. The mean fourth power of its entries is 3, with one of ``sqrt(24 / (m n))``.
    Uniform, truncated and orthogonal draws have less of both.
    """
    matrix = torch.atleast_2d(whole_tensor(weight.detach()).squeeze()).flatten(1)
    matrix = matrix[:: -(-len(matrix) // _SAMPLE), :_SAMPLE].double()
    matrix, (m, n) = matrix / matrix.square().mean().sqrt(), matrix.shape  # NaN for zeros, which then show nothing
    spectrum = ((matrix @ matrix.mT).square().sum() / (m * n * (m + n + 1)) - 1) / 2
    entries = (matrix.pow(4).mean() - 3) / 24**0.5
    return bool(spectrum.maximum(entries) * (m * n) ** 0.5 > _SIGNIFICANT)
