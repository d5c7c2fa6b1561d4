"""A curvature backend for laplace-torch: ``Laplace(model, likelihood, backend=BackjacGGN)``."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from backjac._optional import require
from backjac.blocks import KroneckerProduct
from backjac.extensions.kronecker import MAX_FACTOR_SIZE
from backjac.jacobians import param_jacobian
from backjac.operators import Diagonal, Kronecker

if not TYPE_CHECKING:
    require("laplace", extra="laplace")

from laplace.curvature import GGNInterface
from laplace.likelihoods import BernoulliLikelihood, CategoricalLikelihood, GaussianLikelihood
from laplace.utils import Kron

__all__ = ["BackjacGGN"]


class BackjacGGN(GGNInterface):  # type: ignore[misc]
    """The GGN of any model, for the "diag", "kron" and "full" structures, over all weights or the last layer.

    Embeddings, norms and tied weights get their curvature too. "diag" and "kron" build no Jacobian; "full" and
    laplace-torch's predictions do. With ``backend_kwargs={"stochastic": True}``, ``num_samples`` labels drawn from the
    model stand in for the sweep for each output, as a language model needs.
    """

    def diag(self, x: Any, y: Tensor, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """One batch's loss, and the diagonal ``[P]`` of its GGN."""
        f, operator = self._operator(Diagonal, x, y)
        diagonal = operator.diagonal().to(f.dtype)
        chosen = diagonal if self.subnetwork_indices is None else diagonal[self.subnetwork_indices]
        return self.factor * self.likelihood.loss(f, y), chosen

    def kron(self, x: Any, y: Tensor, N: int, **kwargs: Any) -> tuple[Tensor, Kron]:
        """One batch's loss, and its Kronecker factors, scaled to add up over batches with N samples in all."""
        largest = max(MAX_FACTOR_SIZE, *(size for p in self.params for size in _sizes(p)))
        f, operator = self._operator(Kronecker, x, y, max_size=largest)
        rows, blocks = self.likelihood.n_observations(f, y), []
        for parameter, product in zip(self.params, operator._products):
            factors, input_axis = _in_layout(product, _sizes(parameter))
            # laplace-torch adds up the batches' first factors, and averages the second ones over their rows.
            scales = [1] if len(factors) == 1 else [rows, 1 / N] if input_axis == 0 else [1, rows / N]
            blocks.append([(factor * scale).to(parameter.dtype) for factor, scale in zip(factors, scales)])
        return self.factor * self.likelihood.loss(f, y), Kron(blocks)

    def jacobians(self, x: Any, enable_backprop: bool = False) -> tuple[Tensor, Tensor]:
        """The Jacobian ``[N, ..., C, P]`` by the parameters, and the outputs ``[N, ..., C]``."""
        parts = param_jacobian(self.model, x, params=self.params_dict, create_graph=enable_backprop)
        with torch.set_grad_enabled(enable_backprop):
            f = self.model(x)
            jacobian = torch.cat([part.reshape(*f.shape, -1) for part in parts.values()], -1)
            return jacobian if self.subnetwork_indices is None else jacobian[..., self.subnetwork_indices], f

    def _operator(self, kind: type[Diagonal | Kronecker], x: Any, y: Tensor, **options: Any) -> tuple[Tensor, Any]:
        """The outputs, and the operator of their loss."""
        outputs: list[Tensor] = []

        def lossfunc(f: Tensor, y: Tensor) -> Tensor:
            outputs[:] = [f.detach()]
            if type(self.likelihood) in (GaussianLikelihood, CategoricalLikelihood, BernoulliLikelihood):
                return self.factor * self.likelihood.loss(f, y)  # type: ignore[no-any-return]
            # Any other likelihood states its curvature, which need not be the Hessian of its loss.
            return torch.einsum("...c,...ck,...k->", f, self.likelihood.output_hessian(f.detach(), y), f) / 2

        if self.stochastic:  # from the global generator, which has to advance from one batch to the next
            options.update(mc_samples=self.num_samples, generator=torch.default_generator)
        options.update(kind="sampled" if self.stochastic else "ggn", reduction="sum", check_deterministic=False)
        operator = kind(self.model, lossfunc, ((x,), y), self.params, **options)
        return outputs[0], operator


def _sizes(parameter: Tensor) -> list[int]:
    """The sizes of the Kronecker factors that laplace-torch keeps for a parameter."""
    return [parameter.numel()] if parameter.dim() < 2 else [len(parameter), parameter.shape[1:].numel()]


def _in_layout(product: KroneckerProduct, sizes: list[int]) -> tuple[list[Tensor], int | None]:
    """Dense factors of these sizes, and which of them is a mean over the inputs.

    A block that has no such factors, as that of a table of positions, becomes the product with its partial traces.
    """
    factors = product.dense_factors()
    if product.sizes == sizes:
        return [_dense(factor) for factor in factors], product.input_axis
    if len(sizes) == 1:
        return [functools.reduce(torch.kron, [_dense(factor).contiguous() for factor in factors])], None
    if len(factors) == 1 and factors[0].dim() == 2:
        matrix = factors[0].view(*sizes, *sizes)
        left, right = torch.einsum("ijkj->ik", matrix), torch.einsum("ijik->jk", matrix)
    else:
        diagonal = product.diagonal().view(sizes)
        left, right = diagonal.sum(1).diag(), diagonal.sum(0).diag()
    return [left, right / right.trace().clamp_min(torch.finfo(right.dtype).tiny)], 1


def _dense(factor: Tensor) -> Tensor:
    return factor.diag() if factor.dim() == 1 else factor
