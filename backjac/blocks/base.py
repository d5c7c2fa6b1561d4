"""The interface of a block: one parameter's per-sample Jacobian products, kept factored.

A block stands for a tensor ``g[v, n, *shape]``: column ``v`` of a stack, pulled back to
a parameter of that shape through sample ``n`` alone.
"""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod

import torch
from torch import Tensor


class Moment(enum.Flag):
    """Reductions that one pass over a block can produce together."""

    NONE = 0
    DENSE = enum.auto()
    TOTAL = enum.auto()
    SQUARES = enum.auto()
    NORMS = enum.auto()


class Block(ABC):
    """``g[v, n, *shape]`` for ``columns`` values of v and ``samples`` values of n."""

    columns: int
    samples: int
    shape: torch.Size

    @abstractmethod
    def dense(self) -> Tensor:
        """``[V, N, *shape]``: g itself."""
