"""Whether tensors have changed. Fused optimizers and writes to ``.data`` count no version, so values are read."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from backjac._torch import version

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Fingerprint:
    """Of some tensors as they are now. It takes two sums over each, and keeps two numbers for each row."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = [tensor for tensor in dict.fromkeys(tensors) if not is_lazy(tensor)]
        self._versions, self._sums = self._read()

    def holds(self) -> bool:
        """Whether they are all unchanged."""
        versions, sums = self._read()
        is_alike = [each.device for each in sums] == [each.device for each in self._sums]
        return versions == self._versions and is_alike and all(map(torch.equal, sums, self._sums))

    def _read(self) -> tuple[list[int], list[Tensor]]:
        by_device: dict[torch.device, list[Tensor]] = {}
        for tensor in self._tensors:
            if tensor.layout == torch.strided and tensor.numel() and not (tensor.is_meta or tensor.is_complex()):
                by_device.setdefault(tensor.device, []).extend(_row_sums(tensor.detach()))
        versions = [version(tensor) for tensor in self._tensors if not tensor.is_inference()]
        return versions, [torch.cat(sums) for sums in by_device.values()]


def _row_sums(tensor: Tensor) -> list[Tensor]:
    """As bytes. No rounding hides a change from the sum of the bits. Signs may cancel there, but not in the other."""
    rows, integer = tensor.reshape(tensor.shape[:1].numel(), -1), _INTEGERS[tensor.element_size()]
    sums = [rows.view(integer).sum(1, dtype=integer), *([rows.sum(1)] if tensor.element_size() > 1 else [])]
    return [each.view(torch.uint8) for each in sums]
