"""Squared norms from Gram matrices lose their digits where the terms of a gradient nearly cancel.

If ``g = sum of terms`` is k times shorter than its terms, forming g magnifies rounding by k, but ``sum over t, s of
<term t, term s>`` magnifies it by k². A block tests for that on its device, and if need be forms its values.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from backjac._memory import working_bytes
from backjac.blocks import cost
from backjac.blocks.base import Block

_HALF_LIMIT = 256  # for k². Tensor cores add with an error of about 3e-5, and a weighted operand is rounded to 2e-3.
_WAITING_CHUNKS = 4
_WAITING_ON_CPU = 2**19  # bytes. For small layers, reading each check by itself costs as much as making it.


def cancellation(norms: Tensor, terms: Tensor, dtype: torch.dtype) -> Tensor:
    """A tensor like ``norms``, positive where a squared norm has lost more than half of its digits.

    Args:
        norms: The squared norms, computed from Gram matrices.
        terms: For each norm, the sum of the squared norms of its terms.
        dtype: The dtype in which the operands were multiplied.
    """
    return terms.sub(norms, alpha=_HALF_LIMIT if dtype in cost.HALF else torch.finfo(dtype).eps ** -0.5)


class CancellationChecks:
    """Reads the checks of many blocks from a GPU at once, where `Block.norms` would wait for it every time.

    A block keeps its operands alive until its check is read, so their size is limited. The limit starts low, since
    memory peaks early in a backward pass, and grows to a gigabyte as the operands of earlier blocks are released.
    """

    def __init__(self) -> None:
        self._waiting: list[tuple[Tensor, Callable[[bool], object]]] = []
        self._held_bytes = self._released_bytes = 0

    def after(self, block: Block, action: Callable[[], object]) -> None:
        """Call ``action`` once the block's prepared norms are known to be right: now, or in `finish` at the latest."""
        if block._cancellation is None or cost.on_cpu(block.device):
            action()
            return

        def settle(cancelled: bool) -> None:
            block._resolve_check(cancelled)
            action()

        self.read(block._cancellation, block._n_bytes, settle)

    def read(self, check: Tensor, n_bytes: int, action: Callable[[bool], object]) -> None:
        """Call ``action``, now or later, with whether ``check`` is positive anywhere. It keeps ``n_bytes`` alive."""
        if self._waiting and self._waiting[0][0].shape != check.shape:
            self.finish()
        self._waiting.append((check, action))
        self._held_bytes += n_bytes
        limit = _WAITING_ON_CPU
        if not cost.on_cpu(check.device):
            chunk = working_bytes(check.device)
            limit = min(max(chunk // 4, self._released_bytes), _WAITING_CHUNKS * chunk)
        if self._held_bytes > limit:
            self.finish()

    def finish(self) -> None:
        """Read every check that waits, and call their actions in order."""
        self._released_bytes += self._held_bytes
        waiting, self._waiting, self._held_bytes = self._waiting, [], 0
        if not waiting:
            return
        checks = torch.stack([each.to(waiting[0][0].device) for each, _ in waiting])
        flags = [False] * len(waiting) if checks.is_meta else (checks.cpu() > 0).any((1, 2)).tolist()
        for (_, action), cancelled in zip(waiting, flags):
            action(cancelled)
