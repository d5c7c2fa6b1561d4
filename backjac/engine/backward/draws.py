"""Drawing from a distribution, and taking the ``log_prob`` of the draw, whose gradient is a score."""

from __future__ import annotations

import contextlib

import torch
from torch import Tensor
from torch.distributions import ComposeTransform, Distribution, Independent, TransformedDistribution

from backjac._random import RandomState, seed_from
from backjac._trees import instances_in


@torch.enable_grad()
def log_prob_of_a_draw(distribution: Distribution) -> Tensor:
    log_prob: Tensor = distribution.log_prob(distribution.sample().clone())  # a transform may have cached the draw
    return log_prob


def example_log_prob(distribution: Distribution, seed: int = 0) -> Tensor:
    """The ``log_prob`` of one draw, made only for its graph."""
    with _seeded(distribution, seed):
        return log_prob_of_a_draw(distribution)


@torch.enable_grad()
def untransformed(distribution: Distribution) -> Distribution:
    """The distribution under a fixed bijection. It has the same Fisher matrix, and no tanh saturates its draws."""
    if type(distribution) is Independent:
        return Independent(untransformed(distribution.base_dist), distribution.reinterpreted_batch_ndims)
    if not isinstance(distribution, TransformedDistribution):
        return distribution
    base, bijection = distribution.base_dist, ComposeTransform(distribution.transforms)
    is_plain = type(distribution).log_prob is TransformedDistribution.log_prob and bijection.bijective
    if not is_plain or base.batch_shape != distribution.batch_shape:
        return distribution
    with _seeded(distribution, 0):
        return distribution if bijection(base.sample()).requires_grad else untransformed(base)


def _seeded(distribution: Distribution, seed: int) -> contextlib.AbstractContextManager[None]:
    """A block in which this distribution draws from a seed, and the random state stays as it is."""
    devices = [tensor.device for tensor in instances_in(distribution, Tensor)]
    return drawing_from(torch.Generator().manual_seed(seed), devices[0] if devices else torch.device("cpu"))


def drawing_from(generator: torch.Generator | None, device: torch.device) -> contextlib.AbstractContextManager[None]:
    """A block in which distributions draw from a seed of ``generator``. The global generators are then put back."""
    return RandomState([device], seed_from(generator)).borrowed() if generator else contextlib.nullcontext()
