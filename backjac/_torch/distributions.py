"""What the objects of `torch.distributions` keep under private names."""

from __future__ import annotations

from typing import Any

import torch
from torch.distributions import Distribution, MixtureSameFamily, Transform

from backjac._torch.support import private

#: The attributes that are kept without their batch axes, with the number of axes that are left.
UNBROADCAST = {
    "_unbroadcasted_scale_tril": 2,
    "_unbroadcasted_cov_factor": 2,
    "_unbroadcasted_cov_diag": 1,
    "_capacitance_tril": 2,
}

_Inverse = private("torch.distributions.transforms._InverseTransform")


def attributes_of(holder: Distribution | Transform) -> dict[str, Any]:
    """The object's attributes, without the inverse that a transform caches, which refers back to it."""
    caches_inverse = isinstance(holder, Transform) and not isinstance(holder, _Inverse)
    return {**vars(holder), "_inv": None} if caches_inverse else vars(holder)


def set_batch_shape(distribution: Distribution, shape: torch.Size) -> None:
    distribution._batch_shape = shape


def broadcast_weights(mixture: MixtureSameFamily) -> None:
    """Give the batch axes, in place, to the weights of the components."""
    if mixture.mixture_distribution.batch_shape != mixture.batch_shape:
        mixture._mixture_distribution = mixture.mixture_distribution.expand(mixture.batch_shape)
