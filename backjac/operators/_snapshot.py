"""Telling whether a model has changed, at a small cost for each of its many modules and tensors."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from backjac.engine import without_autocast
from backjac.engine._torch import version

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_SMALL = 1 << 14  # entries: it is cheaper to copy such tensors all together than to add up each one's bits


class Snapshot:
    """Equal to an earlier one unless a module, its mode, a setting or a tensor has changed.

    A change through ``.data`` leaves no other trace than the values, so those are read too.
    """

    @torch.no_grad()
    def __init__(self, modules: list[nn.Module], tensors: Iterable[Tensor], settings: list[Any]) -> None:
        versions, large, small = [], [], defaultdict(list)
        for tensor in tensors:
            if tensor.is_meta or nn.parameter.is_lazy(tensor):
                continue
            versions.append(0 if tensor.is_inference() else version(tensor))
            if tensor.layout != torch.strided:  # sparse
                tensor = tensor._values() if tensor.is_sparse else tensor.values()
            if tensor.is_nested or tensor.is_quantized:
                continue
            if tensor.numel() <= _SMALL:
                small[tensor.device, tensor.dtype].append(tensor.flatten())
            else:
                large.append(torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor)
        modes = [module.training for module in modules]
        self._summary = modules, modes, settings, versions, list(small), checksums(large), _projections(large)
        self._bits = [torch.cat(group).view(torch.uint8) for group in small.values()]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Snapshot) or self._summary != other._summary:
            return False
        return all(map(torch.equal, self._bits, other._bits))


def own_tensors(
    modules: Sequence[nn.Module],
) -> dict[Tensor, None]:
    """The parameters and buffers of these modules. The public iterators take ten times as long."""
    registries = (registry for module in modules for registry in (module._parameters, module._buffers))
    return {tensor: None for registry in registries for tensor in registry.values() if tensor is not None}


def checksums(tensors: Sequence[Tensor]) -> list[int]:
    """The sum of each tensor's bits, read as integers, which no rounding can hide a change from."""
    sums = []
    for tensor in tensors:
        integer = _INTEGERS.get(tensor.element_size(), torch.int64)
        sums.append(tensor.detach().view(integer).sum(dtype=integer).to(tensors[0].device, torch.int64))
    return torch.stack(sums).tolist() if sums else []


@without_autocast()
def _projections(tensors: Sequence[Tensor]) -> list[int]:
    """The bits of ``aᵀ T b`` for each tensor T and fixed, irregular a and b.

    They show what a checksum misses: a new order, and changes of sign or by powers of two, which add up to its modulus.
    """
    found = []
    for tensor in tensors:
        dtype = torch.float64 if tensor.dtype == torch.float64 else torch.float32
        matrix = tensor.reshape(len(tensor), -1).to(dtype)
        left, right = (_irregular(size, dtype, tensor.device) for size in matrix.shape)
        found.append(left.dot(matrix.mv(right)).to(tensors[0].device, torch.float64))
    return torch.stack(found).view(torch.int64).tolist() if found else []


@functools.lru_cache(maxsize=64)
def _irregular(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.arange(size, dtype=dtype, device=device).sin() + 2
