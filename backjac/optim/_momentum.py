"""Momentum and updates of all parameters at once, each in a kernel or two on a GPU."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from backjac._torch import foreach

Groups = Mapping[Tensor, dict[str, Any]]  #: the group of each parameter


def averaged(
    states: Mapping[Tensor, Any], groups: Groups, gradients: Sequence[Tensor]
) -> tuple[list[Tensor], list[float]]:
    """The next running means of the gradients, and the total weight of each one's terms. No state is changed."""
    known = [states.get(parameter, {}) for parameter in groups]
    decays = [group["momentum"] for group in groups.values()]
    masses = [decay * state.get("mass", 0.0) + 1 - decay for state, decay in zip(known, decays)]
    means = [state.get("mean", gradient) for state, gradient in zip(known, gradients)]
    weights = [(1 - decay) / mass for decay, mass in zip(decays, masses)]
    return list(foreach.lerp(means, list(gradients), weights)), masses


def move(groups: Groups, directions: Sequence[Tensor], sizes: Sequence[float]) -> None:
    """Decay each parameter, and add its direction times its size."""
    parameters = [parameter.detach() for parameter in groups]
    if any(group["weight_decay"] for group in groups.values()):
        foreach.mul_(parameters, [1 - group["lr"] * group["weight_decay"] for group in groups.values()])
    steps = foreach.mul(list(directions), list(sizes))
    foreach.add_(parameters, cast(steps, [parameter.dtype for parameter in parameters]))


def cast(tensors: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    """Each tensor in its dtype: itself if it has that already."""
    results = [t if t.dtype == dtype else torch.empty_like(t, dtype=dtype) for t, dtype in zip(tensors, dtypes)]
    if pairs := [(new, old) for new, old in zip(results, tensors) if new is not old]:
        foreach.copy_([new for new, _ in pairs], [old for _, old in pairs])
    return results


def dot(some: Mapping[Tensor, Tensor], every: Mapping[Tensor, Tensor]) -> Tensor:
    """The inner product over the keys of ``some``."""
    like, kinds = next(iter(every.values())), defaultdict(list)
    for key, value in some.items():
        kinds[value.device, value.dtype].append(key)
    total = like.new_zeros(())
    for keys in kinds.values():
        products = foreach.mul([some[key] for key in keys], [every[key] for key in keys])
        total = total + torch.cat([product.flatten() for product in products]).sum().to(like)
    return total
