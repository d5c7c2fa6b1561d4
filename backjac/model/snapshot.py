"""Telling whether a model has changed, at a small cost for each of its many modules and tensors."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from backjac._torch import flat_copy, stored_values, version
from backjac.engine import without_autocast

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_PLAIN = {bool, int, float, str}
_SMALL = 1 << 14  # entries: it is cheaper to copy such tensors all together than to add up each one's bits


class Parts(NamedTuple):
    """What a forward pass reads."""

    modules: list[nn.Module]
    tensors: list[Tensor]
    lossfunc: Any

    def outline(self) -> list[Any]:
        """All but the tensors' values. A module's plain settings include its mode."""
        tensors = [(id(tensor), tensor.dtype, tensor.device) for tensor in self.tensors]
        holders = [getattr(each, "__dict__", {}) for each in (*self.modules, self.lossfunc)]
        return [self.modules, tensors, [value for each in holders for value in each.values() if type(value) in _PLAIN]]


class Snapshot:
    """The parts of a model as they are now. A change through ``.data`` shows only in the values, so those are read."""

    def __init__(self, parts: Parts) -> None:
        self._parts, self._outline = parts, parts.outline()  # while the tensors live, their ids are theirs alone
        tensors = [t for t in dict.fromkeys(parts.tensors) if not (t.is_meta or nn.parameter.is_lazy(t))]
        self._versioned = [tensor for tensor in tensors if not tensor.is_inference()]
        self._large: list[Tensor] = []
        self._small: defaultdict[Hashable, list[Tensor]] = defaultdict(list)
        for tensor in tensors:
            if not (tensor.is_nested or tensor.is_quantized):
                is_small = tensor.layout == torch.strided and tensor.numel() <= _SMALL
                (self._small[tensor.device, tensor.dtype] if is_small else self._large).append(tensor)
        self._numbers, self._bits = self._read()

    def has_outline(self, parts: Parts) -> bool:
        """Whether these are the same parts, whatever the tensors' values."""
        return parts.outline() == self._outline

    def holds(self, parts: Parts) -> bool:
        """Whether these are the same parts, unchanged."""
        if not self.has_outline(parts):
            return False
        numbers, bits = self._read()
        return numbers == self._numbers and all(map(torch.equal, bits, self._bits))

    @torch.no_grad()
    def _read(self) -> tuple[list[Any], list[Tensor]]:
        large = [values for values in map(_real_values, self._large) if values.numel()]
        bits = [flat_copy(group).view(torch.uint8) for group in self._small.values()]
        return [list(map(version, self._versioned)), checksums(large), _projections(large)], bits


def _real_values(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided:
        tensor = stored_values(tensor)
    return torch.atleast_1d(torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor)  # type: ignore[no-any-return]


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
