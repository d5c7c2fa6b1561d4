"""Kronecker factors of ``sum over v, n of vec(g) vec(g)ᵀ``, accumulated over chunks of columns."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from backjac._checks import check_choice
from backjac.blocks.algebra import scaled
from backjac.blocks.kronecker_product import KroneckerProduct, diagonal_of

Sharing = Literal["expand", "reduce", "backpack"]
"""How the positions that share a weight enter its factors, with inputs a and output gradients g.

| sharing | A | B |
|---|---|---|
| expand | mean over n, t of a aᵀ | sum over v, n, t of g gᵀ |
| reduce | mean over n of ā āᵀ, with ā the mean over t | sum over v, n of s sᵀ, with s the sum of g over t |
| backpack | mean over n of the sum over t of a aᵀ | as for reduce |

Means count neither padding nor samples that never reached the layer. In a sequence, a position is padding if its
g is zero in every column. Expand and reduce follow
Eschenhagen et al. (2023), "Kronecker-Factored Approximate Curvature for Modern Neural Network Architectures".
"""


def check_sharing(sharing: str) -> None:
    """Refuse an unknown convention."""
    check_choice("sharing", sharing, get_args(Sharing))


def factor_entries(shape: torch.Size, max_size: int, rows: Callable[[int], int] = int, is_table: bool = False) -> int:
    """About how many entries the Kronecker factors of a parameter have.

    Args:
        shape: The shape of the parameter.
        max_size: A larger factor is a diagonal.
        rows: Maps the size of a full factor to the number of rows that are stored. By default all are.
        is_table: Whether the parameter's rows are looked up, so that their factor is a diagonal too.
    """
    first, *second = [shape[0], shape[1:].numel()] if len(shape) > 1 else [shape.numel()]
    diagonal, others = (first, second) if is_table else (0, [first, *second])
    return diagonal + sum(size * rows(size) if size <= max_size else size for size in others)


@dataclass(frozen=True)
class KroneckerSums:
    """The factors so far: one product for each way in which the parameter is used.

    Attributes:
        products: One for each `Block.use`. The key None holds the zeros of a parameter that nothing has reached yet.
        reached: For each use, a mask ``[N, T]`` of the positions that have had a gradient, or None if all have. A block
            that is made of parts keeps one such mapping for each.
    """

    products: Mapping[Hashable, KroneckerProduct]
    reached: Mapping[Hashable, Any] = field(default_factory=dict)

    @classmethod
    def after(
        cls,
        previous: KroneckerSums | None,
        products: Mapping[Hashable, KroneckerProduct],
        reached: Mapping[Hashable, Any] | None = None,
    ) -> KroneckerSums:
        """``products``, with the gradient factors of the ``previous`` columns added."""
        if previous is None:
            return cls(products, reached or {})
        merged = cls(products)._merged(previous, KroneckerProduct.plus_columns).products
        return cls(
            {use: merged[use] for use in (*previous.products, *products) if use in merged},
            {**previous.reached, **(reached or {})},
        )

    @classmethod
    def part(cls, previous: KroneckerSums | None, key: Hashable) -> KroneckerSums | None:
        """The ``previous`` to pass to the part ``key`` of a block: no factors, only the positions it has reached."""
        return cls({}, previous.reached[key]) if previous and key in previous.reached else None

    def joined(self, other: KroneckerSums) -> KroneckerSums:
        """The factors for these samples and those of ``other``, another batch, together."""
        return self._merged(other, KroneckerProduct.joined)

    def _merged(self, other: KroneckerSums, merge: Callable[..., KroneckerProduct]) -> KroneckerSums:
        merged = dict(self.products)
        for use, new in other.products.items():
            merged[use] = merge(merged[use], new) if use in merged else new
        if len(merged) > 1:
            merged.pop(None, None)
        if len({tuple(product.sizes) for product in merged.values()}) > 1:
            raise ValueError("These Kronecker factors differ in size from the earlier ones of the same parameter.")
        return KroneckerSums(merged)

    @property
    def input_axis(self) -> int | None:
        """Where in `factors` the input factor stands; None if there is no single one."""
        first, *others = self.products.values()
        return None if others else first.input_axis

    def scaled(self, scale: float) -> KroneckerSums:
        """The factors for a loss that is multiplied by ``scale``."""
        return KroneckerSums({use: product.scaled(scale) for use, product in self.products.items()})

    def factors(self) -> list[Tensor]:
        """The factors of `product`, as tensors."""
        return self.product().dense_factors()

    def product(self) -> KroneckerProduct:
        """The one product that approximates the block of the row-major flattened parameter.

        Several products ``L_k ⊗ R_k`` become the one with the same partial traces as their sum:
        ``(Σ tr(R_k) L_k) ⊗ (Σ tr(L_k) R_k) / Σ tr(L_k) tr(R_k)``.
        """
        if len(self.products) == 1:
            return next(iter(self.products.values()))
        products = [product.dense_factors() for product in self.products.values()]
        left = _sum([scaled(left, _trace(right)) for left, right in products])
        right = _sum([scaled(right, _trace(left)) for left, right in products])
        return KroneckerProduct([left, right / _trace(left).clamp_min(torch.finfo(left.dtype).tiny)])


def _trace(factor: Tensor) -> Tensor:
    return diagonal_of(factor).sum()


def _sum(factors: list[Tensor]) -> Tensor:
    """Add up fresh factors, dense or diagonal."""
    total, *others = sorted(factors, key=Tensor.dim, reverse=True)
    for factor in others:
        (total if factor.dim() == total.dim() else total.diagonal()).add_(factor)
    return total
