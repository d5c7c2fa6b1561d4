"""Matrices ``[n, n]`` that are held as r < n vectors: a factor from few rows, and its eigenvectors.

They offer as much of a tensor's interface as Kronecker products and blocks use, in O(n r) for each vector.
"""

from __future__ import annotations

import dataclasses
from typing import Any, TypeVar

import torch
from torch import Tensor

from backjac.blocks.algebra import SymmetricSum

Self = TypeVar("Self", bound="_Thin")


@dataclasses.dataclass(frozen=True, eq=False)
class _Thin:
    rows: Tensor  #: ``[r, n]``

    def __len__(self) -> int:
        return self.rows.shape[1]

    def dim(self) -> int:
        return 2

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self), len(self)))

    @property
    def dtype(self) -> torch.dtype:
        return self.rows.dtype

    @property
    def device(self) -> torch.device:
        return self.rows.device

    def to(self: Self, *args: Any, **kwargs: Any) -> Self:
        moved = {name: part.to(*args, **kwargs) for name, part in vars(self).items() if isinstance(part, Tensor)}
        return dataclasses.replace(self, **moved)


@dataclasses.dataclass(frozen=True, eq=False)
class LowRank(_Thin):
    """``scale * rowsᵀ rows``. Adding needs positive scales, and gives a dense tensor once there are n rows."""

    scale: float = 1.0

    @classmethod
    def of(cls, rows: Tensor, scale: float = 1.0) -> LowRank:
        """Build one from a copy of ``rows``, ``[r, n]``, leaving out rows of zeros such as padding."""
        return cls(rows.detach()[rows.any(1)], scale)

    @property
    def mT(self) -> LowRank:
        return self

    def __mul__(self, number: float | Tensor) -> LowRank:
        return LowRank(self.rows, self.scale * float(number))

    def __truediv__(self, number: float | Tensor) -> LowRank:
        return LowRank(self.rows, self.scale / float(number))

    def __add__(self, other: Factor) -> Factor:
        if isinstance(other, Tensor):
            return (other.diag() if other.dim() == 1 else other).addmm(self.rows.mT, self.rows, alpha=self.scale)
        total = LowRank(torch.cat([each.rows * each.scale**0.5 for each in (self, other)]))
        return total if len(total.rows) < len(total) else total.to_dense()

    __radd__ = __add__

    def __matmul__(self, columns: Tensor) -> Tensor:
        return self.rows.mT @ (self.rows @ columns * self.scale)

    def __rmatmul__(self, vectors: Tensor) -> Tensor:
        return vectors @ self.rows.mT * self.scale @ self.rows

    def diagonal(self) -> Tensor:
        return self.rows.square().sum(0) * self.scale

    def to_dense(self) -> Tensor:
        squares = SymmetricSum(1, len(self), len(self.rows), self.rows, self.scale)
        squares.add(self.rows[None])
        return squares.result()[0]


@dataclasses.dataclass(frozen=True, eq=False)
class Reflections(_Thin):
    """The orthogonal ``I - rowsᵀ mixing rows``: r Householder reflections in one (Schreiber and Van Loan, 1989)."""

    mixing: Tensor  #: ``[r, r]``

    @classmethod
    def onto(cls, columns: Tensor) -> Reflections:
        """A basis that starts with the directions of these orthogonal ``columns``, ``[n, r]``, up to their signs."""
        rows = torch.geqrf(columns)[0].mT.triu(1).contiguous()
        rows.diagonal().fill_(1)
        inverse = (rows.double() @ rows.double().mT).triu_()  # so the basis is orthogonal for the rounded rows
        inverse.diagonal().div_(2)
        identity = torch.eye(len(rows), dtype=torch.float64, device=rows.device)
        return cls(rows, torch.linalg.solve_triangular(inverse, identity, upper=True).to(rows.dtype))

    @property
    def mT(self) -> Reflections:
        return Reflections(self.rows, self.mixing.mT)

    def __matmul__(self, columns: Tensor) -> Tensor:
        return columns - self.rows.mT @ (self.mixing @ (self.rows @ columns))

    def __rmatmul__(self, vectors: Tensor) -> Tensor:
        return vectors - vectors @ self.rows.mT @ self.mixing @ self.rows

    def to_dense(self) -> Tensor:
        matrix = self.rows.mT @ -self.mixing @ self.rows
        matrix.diagonal().add_(1)
        return matrix


Factor = Tensor | LowRank
Basis = Tensor | Reflections
