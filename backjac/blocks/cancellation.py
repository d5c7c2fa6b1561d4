"""Squared norms from Gram matrices lose their digits where the terms of a gradient nearly cancel.

If ``g = sum of terms`` is k times shorter than they are, forming g loses the digits of k, but ``sum over t, s of
<term t, term s>`` loses those of k². A block notes on its device when that has happened, and then forms its values.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from backjac._memory import working_bytes
from backjac.blocks import cost
from backjac.blocks.base import Block

_HALF_LIMIT = 256  # Of k². Tensor cores add with an error of about 3e-5, and a weighted operand is rounded to 2e-3.
_WAITING_CHUNKS = 4
_WAITING_ON_CPU = 2**19  # bytes. For small layers, reading each check by itself costs as much as making it.


def cancellation(norms: Tensor, terms: Tensor, dtype: torch.dtype) -> Tensor:
    """Positive for those of the squared ``norms`` that have lost more than half of their digits.

    Args:
        norms: As Gram matrices gave them.
        terms: For each, the sum of the squared norms of its terms.
        dtype: That of the operands in the products.
    """
    return terms.sub(norms, alpha=_HALF_LIMIT if dtype in cost.HALF else torch.finfo(dtype).eps ** -0.5)


class CancellationChecks:
    """Reads the checks of many blocks from a GPU at once, where `Block.norms` would wait for it every time.

    A block keeps its operands until then, so a gigabyte of those ends the wait.
    """

    def __init__(self) -> None:
        self._waiting: list[tuple[Tensor, Callable[[bool], object]]] = []
        self._bytes = 0

    def after(self, block: Block, action: Callable[[], object]) -> None:
        """Call ``action`` once the block's prepared norms are known to be right: now, or in `finish` at the latest."""
        if block._cancellation is None or cost.on_cpu(block.device):
            action()
            return

        def settle(cancelled: bool) -> None:
            block._settle(cancelled)
            action()

        self.read(block._cancellation, block._n_bytes, settle)

    def read(self, check: Tensor, n_bytes: int, action: Callable[[bool], object]) -> None:
        """Tell ``action``, which keeps that many bytes alive, whether a `cancellation` is positive anywhere."""
        if self._waiting and self._waiting[0][0].shape != check.shape:
            self.finish()
        self._waiting.append((check, action))
        self._bytes += n_bytes
        device = check.device
        if self._bytes > (_WAITING_ON_CPU if cost.on_cpu(device) else _WAITING_CHUNKS * working_bytes(device)):
            self.finish()

    def finish(self) -> None:
        """Read every check that waits, and call their actions in order."""
        waiting, self._waiting, self._bytes = self._waiting, [], 0
        if not waiting:
            return
        flags = (torch.stack([each.to(waiting[0][0].device) for each, _ in waiting]) > 0).any((1, 2))
        for (_, action), cancelled in zip(waiting, [False] * len(flags) if flags.is_meta else flags.tolist()):
            action(cancelled)
