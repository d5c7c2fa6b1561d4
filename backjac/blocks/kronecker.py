"""Kronecker factors of ``sum over v, n of vec(g) vec(g)ᵀ``, accumulated over chunks of columns."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

Sharing = Literal["expand", "reduce", "backpack"]
"""How the positions that share a weight enter its factors, with inputs a and output gradients g.

| sharing | A | B |
|---|---|---|
| expand | mean over n, t of a aᵀ | sum over v, n, t of g gᵀ |
| reduce | mean over n of ā āᵀ, with ā the mean over t | sum over v, n of s sᵀ, with s the sum of g over t |
| backpack | mean over n of the sum over t of a aᵀ | as for reduce |

Means count neither padding nor samples that never reached the layer. Expand and reduce follow
Eschenhagen et al. (2023), "Kronecker-Factored Approximate Curvature for Modern Neural Network Architectures".
"""


def check_sharing(sharing: str) -> None:
    """Refuse an unknown convention."""
    if sharing not in get_args(Sharing):
        raise ValueError(f"sharing must be one of {get_args(Sharing)}, but got {sharing!r}.")


class Product(NamedTuple):
    """One Kronecker product. A 1-D factor is a diagonal. The input factor is a mean over ``rows`` rows."""

    factors: list[Tensor]
    input_axis: int | None = None
    input_mean: Tensor | None = None
    rows: Tensor | int = 0


@dataclass(frozen=True)
class KroneckerSums:
    """The factors so far: one product for each way in which the parameter is used.

    Attributes:
        products: By kind of use. The key None holds the zeros of a parameter that nothing has reached yet.
    """

    products: Mapping[Hashable, Product]

    @classmethod
    def after(cls, previous: KroneckerSums | None, products: Mapping[Hashable, Product]) -> KroneckerSums:
        """``products``, with the gradient factors of the ``previous`` columns added."""
        return cls(products) if previous is None else previous._merged(products, 0.0)

    def joined(self, other: KroneckerSums, share: float | None = None) -> KroneckerSums:
        """The factors for these samples and those of ``other`` together.

        Args:
            other: The same parameter's factors for another batch.
            share: The weight of its input factors in their mean. By default, its share of the rows.
        """
        return self._merged(other.products, share)

    def _merged(self, products: Mapping[Hashable, Product], share: float | None) -> KroneckerSums:
        merged = dict(self.products)
        for use, new in products.items():
            merged[use] = _merged(merged[use], new, share) if use in merged else new
        if len(merged) > 1:
            merged.pop(None, None)
        if len({tuple(map(len, product.factors)) for product in merged.values()}) > 1:
            raise ValueError("These Kronecker factors differ in size from the earlier ones of the same parameter.")
        return KroneckerSums(merged)

    @property
    def input_axis(self) -> int | None:
        """Where in `factors` the input factor stands; None if there is no single one."""
        first, *others = self.products.values()
        return None if others else first.input_axis

    @property
    def input_mean(self) -> Tensor | None:
        """The mean m for which ``[[A, m], [mᵀ, 1]]`` is the input factor with a bias folded in, if there is one."""
        first, *others = self.products.values()
        return None if others else first.input_mean

    def factors(self) -> list[Tensor]:
        """Factors whose Kronecker product approximates the block of the row-major flattened parameter.

        Several products ``L_k ⊗ R_k`` become the one with the same partial traces as their sum:
        ``(Σ tr(R_k) L_k) ⊗ (Σ tr(L_k) R_k) / Σ tr(L_k) tr(R_k)``.
        """
        products = [product.factors for product in self.products.values()]
        if len(products) == 1:
            return list(products[0])
        left = _sum([left * _trace(right) for left, right in products])
        right = _sum([right * _trace(left) for left, right in products])
        return [left, right / _trace(left).clamp_min(torch.finfo(left.dtype).tiny)]


def _merged(old: Product, new: Product, share: float | None) -> Product:
    """Add the gradient factors, and move the input factor by ``share`` of the way to the new one."""
    rows = old.rows if share == 0 else old.rows + new.rows

    def mean(first: Tensor, second: Tensor) -> Tensor:
        if share is None:
            return first + (second - first) * new.rows / (rows + (rows == 0))
        return first.lerp(second, share) if share else first

    pairs = enumerate(zip(old.factors, new.factors))
    factors = [mean(first, second) if axis == old.input_axis else first + second for axis, (first, second) in pairs]
    means = None if old.input_mean is None or new.input_mean is None else mean(old.input_mean, new.input_mean)
    return Product(factors, old.input_axis, means, rows)


def _trace(factor: Tensor) -> Tensor:
    return (factor if factor.dim() == 1 else factor.diagonal()).sum()


def _sum(factors: list[Tensor]) -> Tensor:
    """Add up fresh factors, dense or diagonal."""
    total, *others = sorted(factors, key=Tensor.dim, reverse=True)
    for factor in others:
        (total if factor.dim() == total.dim() else total.diagonal()).add_(factor)
    return total
