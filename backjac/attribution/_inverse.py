"""``(A + damping I)⁻¹`` for an A with one block for each parameter, applied to the factors of per-sample gradients."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from backjac.blocks import Block, KroneckerProduct, linear_maps
from backjac.blocks.quadratic import add_quadratic_forms
from backjac.operators.stored import Stored


class BlockInverse:
    """Of a `Kronecker`, a `Diagonal`, or the identity for None. Its methods take one parameter's block of gradients."""

    def __init__(self, curvature: Stored | None, parameters: Sequence[Tensor], dampings: list[float]) -> None:
        self._dampings = dict(zip(parameters, dampings))
        self._products: dict[Tensor, KroneckerProduct] = {}
        if curvature is not None:
            products = curvature._decomposed()
            curvature._require(
                [(p.eigenvalues() + d != 0).all() for p, d in zip(products, dampings)], "singular", dampings
            )
            self._products = dict(zip(parameters, products))

    def solve(self, parameter: Tensor, block: Block) -> Tensor:
        """``[N, *p.shape]``: ``(A + damping I)⁻¹ g_n``."""
        if parameter not in self._products:
            return block.dense()[0] / (1 + self._dampings[parameter])
        product = self._products[parameter]
        coordinates = linear_maps.in_eigenbasis(block, product).div_(product.eigenvalues() + self._dampings[parameter])
        return product.from_eigenbasis(coordinates).reshape(block.samples, *block.shape).to(block.dtype)

    def quadratic_form(self, parameter: Tensor, block: Block) -> Tensor:
        """``[N]``: ``g_nᵀ (A + damping I)⁻¹ g_n``."""
        if parameter not in self._products:
            return block.norms()[0] / (1 + self._dampings[parameter])
        product = self._products[parameter]
        forms = torch.zeros(block.samples, 1, dtype=block.dtype, device=block.device)
        add_quadratic_forms(forms, block, product, (product.eigenvalues() + self._dampings[parameter]).reciprocal_())
        return forms[:, 0]
