"""Layers that only change the shape."""

from __future__ import annotations

from torch import Tensor, nn

from backjac.derivatives.base import Derivatives
from backjac.derivatives.registry import register_by_nodes


@register_by_nodes(nn.Flatten, nn.Unflatten, nn.Identity)
class ReshapeDerivatives(Derivatives):
    """A change of shape: J = I. As with `torch.reshape`, a product may be a view of its stack.

    In a pass, these layers are views. `explain` names `Reshape` for them, through which a block stays factored.
    """

    reads_input = False

    def jac_mat_prod(self, mat: Tensor) -> Tensor:
        return mat.reshape(len(mat), *self.output.shape)

    def jac_t_mat_prod(self, mat: Tensor) -> Tensor:
        return mat.reshape(len(mat), *self.input.shape)
