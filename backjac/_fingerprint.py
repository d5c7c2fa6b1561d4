"""Whether tensors have changed. Fused optimizers and writes to ``.data`` count no version, so values are read."""

from __future__ import annotations

import hashlib
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from backjac._torch import flat_copy, stored_values, version

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_SMALL = 1 << 14  # entries: it is cheaper to copy such tensors all together than to add up each one's bits


class Fingerprint:
    """A record of some tensors' present values: copies of the small ones, and row and column sums of the others."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = [tensor for tensor in dict.fromkeys(tensors) if not (tensor.is_meta or is_lazy(tensor))]
        self._versioned = [tensor for tensor in self._tensors if not tensor.is_inference()]
        self._large: list[Tensor] = []
        self._small: defaultdict[Hashable, list[Tensor]] = defaultdict(list)
        for tensor in self._tensors:
            if not (tensor.is_nested or tensor.is_quantized):
                is_small = tensor.layout == torch.strided and tensor.numel() <= _SMALL
                (self._small[tensor.device, tensor.dtype] if is_small else self._large).append(tensor)
        self._outline, self._bytes = self._read_outline(), self._read_bytes()

    def holds(self) -> bool:
        """Whether all the tensors are unchanged."""
        return self._read_outline() == self._outline and all(map(torch.equal, self._read_bytes(), self._bytes))

    def _read_outline(self) -> list[Hashable]:
        return [*map(version, self._versioned), *[(tensor.dtype, tensor.device) for tensor in self._tensors]]

    @torch.no_grad()
    def _read_bytes(self) -> list[Tensor]:
        sums: defaultdict[Hashable, list[Tensor]] = defaultdict(list)
        for tensor in self._large:
            for each in _sums(tensor):
                sums[each.device, each.dtype].append(each)
        return [flat_copy(group).view(torch.uint8) for group in (*self._small.values(), *sums.values())]


def checksums(tensors: Sequence[Tensor]) -> list[int]:
    """The sum of each tensor's bits, as numbers that ranks can compare."""
    sums = [bits.sum(dtype=bits.dtype).to(tensors[0].device, torch.int64) for bits in map(_bits, tensors)]
    return torch.stack(sums).tolist() if sums else []


@torch.no_grad()
def digest(tensors: Iterable[Tensor]) -> str:
    """A hash of the tensors' shapes and float32 values, for keeping in a file. It is the same on every device.

    A hash of every byte would take longer than a model's gradient. The sums of the bits in each row and each column
    show a change to a few entries, and some hundreds of the values show a change to all, whose sums may wrap around.
    """
    state = hashlib.sha256()
    for tensor in tensors:
        state.update(repr(list(tensor.shape)).encode())
        values = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
        bits = _bits((torch.view_as_real(values) if values.is_complex() else values).float())
        matrix = bits.reshape(bits.shape[:1].numel(), bits.shape[1:].numel())
        sums = [matrix.sum(axis, dtype=torch.int32) for axis in (0, 1)]
        state.update(torch.cat([*sums, matrix.flatten()[:: matrix.numel() // 509 | 1]]).cpu().numpy().data)
    return state.hexdigest()[:32]


def _sums(tensor: Tensor) -> list[Tensor]:
    """The sums of the bits in each row, in which no rounding can hide a change, and of the values in each column.

    The second show what the first miss: a new order, and changes of sign or by powers of two, which wrap around.
    """
    values = tensor if tensor.layout == torch.strided else stored_values(tensor)
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    rows, width = values.shape[:1].numel(), values.shape[1:].numel()
    together = math.gcd(rows, 256) if width < 32 else 1  # short rows are slow to add up
    matrix = values.reshape(rows // together, width * together)
    bits = _bits(matrix)
    columns = matrix if matrix.is_floating_point() and matrix.element_size() > 1 else bits
    return [bits.sum(1, dtype=bits.dtype), columns.sum(0, dtype=columns.dtype)]


def _bits(tensor: Tensor) -> Tensor:
    return tensor.detach().view(_INTEGERS.get(tensor.element_size(), torch.int64))
