"""Operations on the tensors of all parameters at once, each in a kernel or two on a GPU."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from backjac._torch import foreach


def all_finite(tensors: Iterable[Tensor]) -> bool:
    """Whether no entry is NaN or infinite. Waits for the device once."""
    # The extremes show any such entry, and need no mask as large as the tensor. A CPU finds them faster than a norm.
    filled = [tensor.detach() for tensor in tensors if tensor.numel() and not tensor.is_meta]
    extremes = [extreme for tensor in filled if tensor.is_cpu for extreme in torch.aminmax(tensor)]
    if others := [tensor for tensor in filled if not tensor.is_cpu]:
        extremes += foreach.norm(others, math.inf)
    return not extremes or bool(joined(extremes).isfinite().all())


def joined(scalars: Sequence[Tensor]) -> Tensor:
    """Stack scalars from any devices into one vector."""
    device = scalars[-1].device
    return torch.stack([scalar if scalar.device == device else scalar.to(device) for scalar in scalars])


def stacked(tensors: Sequence[Tensor]) -> Tensor:
    """`torch.stack`, which copies nothing if there is one tensor."""
    return tensors[0][None] if len(tensors) == 1 else torch.stack(list(tensors))


def cast(tensors: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    """Convert each tensor to its dtype. One that has that dtype already is not copied."""
    results = [t if t.dtype == dtype else torch.empty_like(t, dtype=dtype) for t, dtype in zip(tensors, dtypes)]
    if pairs := [(new, old) for new, old in zip(results, tensors) if new is not old]:
        foreach.copy_([new for new, _ in pairs], [old for _, old in pairs])
    return results


def inner_products(left: Tensor, right: Tensor) -> Tensor:
    """The inner products ``[L]`` of matching matrices in two stacks ``[L, rows, columns]``."""
    if _is_large_on_cpu(left[0]):
        return torch.stack([one.flatten() @ other.flatten() for one, other in zip(left, right)])
    return (left * right).sum((1, 2))


def _is_large_on_cpu(tensor: Tensor) -> bool:
    """Whether a temporary of the tensor's size would cost more than handling that tensor in a call of its own."""
    return tensor.is_cpu and tensor.numel() > 2**16


def dot(pairs: Iterable[tuple[Tensor, Tensor]], like: Tensor) -> Tensor:
    """The sum of the pairs' inner products, with the dtype and device of ``like``."""
    kinds, total = defaultdict(list), like.new_zeros(())
    for left, right in pairs:
        if _is_large_on_cpu(left):
            total = total + (left.flatten() @ right.flatten()).to(like)
        else:
            kinds[left.device, left.dtype].append((left, right))
    for alike in kinds.values():
        products = foreach.mul(*zip(*alike))
        total = total + torch.cat([product.flatten() for product in products]).sum().to(like)
    return total


def flatten(tensors: Sequence[Tensor], like: Tensor) -> Tensor:
    """All entries in one vector, with the dtype and device of ``like``."""
    return torch.cat([tensor.detach().reshape(-1).to(like) for tensor in tensors])


def unflatten(vector: Tensor, likes: Sequence[Tensor]) -> list[Tensor]:
    """Views of the vector's parts, in the shapes of ``likes``."""
    parts = vector.split_with_sizes([like.numel() for like in likes])
    return [part.view(like.shape) for part, like in zip(parts, likes)]
