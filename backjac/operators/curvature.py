"""The GGN, the Hessian and the Fisher matrix of the loss over all the data."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from backjac import extensions
from backjac.blocks.algebra import wide_dtype
from backjac.engine import Curvature, Likelihood, Linearization, Objective, without_autocast
from backjac.errors import IndefiniteLossError
from backjac.extensions.base import Extension
from backjac.model import Data, Params
from backjac.operators._draws import Draws, ExactDiagonal
from backjac.operators._problem import Options, Problem
from backjac.operators._vectors import Stacks
from backjac.operators.approximations import Kronecker
from backjac.operators.matrix_free import MatrixFree, Product

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Default(str):
    """A value that the caller did not choose."""


_EMPIRICAL: Any = _Default("empirical")


class _OfLoss(MatrixFree):
    """A matrix that the loss alone defines."""

    def __init__(
        self,
        model: Callable[..., Any],
        lossfunc: Callable[..., Tensor],
        data: Data,
        params: Params = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(Problem(model, lossfunc, data, params, **options))
        self._options = options


class GGN(_OfLoss):
    """The generalised Gauss-Newton matrix Jᵀ H J of ``lossfunc(model(x), y)``, added up over the batches.

    J is the Jacobian of what enters the loss, and H the Hessian of the loss by that. Samples may be coupled. One batch
    is linearised once, and again only after it or the model has changed; several take a forward pass in each product.

    Args:
        model: A module, or a function together with ``params``. Under `DistributedDataParallel` or FSDP2, the
            operator sums over the ranks' data.
        lossfunc: A module or a function, from the model's output and y to one number.
        data: One batch ``(x, y)``, or a `DataLoader` or list of them. A tuple x holds the model's positional
            arguments, and a dict its keyword arguments. A batch may also be that dict alone; y is then its "labels".
        params: Parameters or their names. By default, all that are trainable.
        **options: ``reduction`` is "sum", "mean" or a function ``(x, y) -> denominator``, for a loss that cannot be
            found out. ``check_deterministic=False`` accepts dropout and augmentation. ``progress`` says whether to
            show how far the work has come; by default long work does so on a terminal. ``group`` is a process
            group to sum over. ``summed=True`` gives the matrix of the loss's sum even if it is a mean.
    """

    def _ekfac(self) -> Kronecker:
        """The approximation of this matrix that serves as its preconditioner."""
        problem = self._problem
        arguments = problem.model.function, problem.model.lossfunc, problem._batches, problem.parameters
        return Kronecker(*arguments, ekfac=True, **self._options | {"group": problem.ranks.group})

    def _product(self, objective: Objective, generator: torch.Generator) -> Product:
        return Curvature(objective, self._parameters).ggn

    def _diagonal(self, generator: torch.Generator) -> Extension:
        return ExactDiagonal()


class Hessian(_OfLoss):
    """The Hessian of the loss, weight penalties included. It may be indefinite. The arguments are those of `GGN`."""

    def _product(self, objective: Objective, generator: torch.Generator) -> Product:
        return Curvature(objective, self._parameters).hessian

    def _diagonal(self, generator: torch.Generator) -> Extension:
        return extensions.DiagHessian()


class Fisher(MatrixFree):
    """Outer products of per-sample gradients, reduced as the loss is.

    For a loss ``Σ_n ℓ_n / D``, the empirical Fisher is ``Σ_n ∇ℓ_n ∇ℓ_nᵀ / D``; a sum has D = 1. The sampled Fisher has
    random vectors in place of the gradients by the outputs, such as those for labels drawn from the model, and its
    expectation is the `GGN`. Every product uses the same draws. Arguments not listed here are those of `GGN`.

    Args:
        kind: "empirical" or "sampled". With a likelihood, the default is "sampled".
        mc_samples: Draws per sample.
        generator: The source of their seed. The global one, by default, is read but not advanced.
        likelihood: A function from the model's outputs to a `torch.distributions.Distribution`. The labels are drawn
            from that, which gives its Fisher matrix whatever the loss is, scaled by the loss's sum or mean.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        lossfunc: Callable[..., Tensor],
        data: Data,
        params: Params = None,
        *,
        kind: Literal["empirical", "sampled"] = _EMPIRICAL,
        mc_samples: int = 1,
        generator: torch.Generator | None = None,
        likelihood: Likelihood | None = None,
        **options: Unpack[Options],
    ) -> None:
        if likelihood is not None and isinstance(kind, _Default):
            kind = "sampled"
        self._draws = Draws(kind, ("empirical", "sampled"), mc_samples, generator, likelihood)
        problem = Problem(model, lossfunc, data, params, kind == "empirical", generator, kind == "sampled", **options)
        problem.functions.append(likelihood)
        super().__init__(problem)

    @without_autocast()
    def _product(self, objective: Objective, generator: torch.Generator) -> Product:
        objective.check()
        columns, *negative = self._draws.seed(generator).columns(objective, independent=False)
        if negative:
            raise IndefiniteLossError(
                "The loss's Hessian by the model's outputs has negative eigenvalues, so nothing can be drawn from it. "
                'State the distribution with likelihood=, or use GGN or kind="empirical".'
            )
        edges, owners = zip(*columns.jacobian.outputs)
        model, roots = Linearization(edges, self._parameters, plain=True), columns.whole()
        owner_of = [None if root is None else o.each(root.shape[1:], root.device) for root, o in zip(roots, owners)]

        @without_autocast()
        def product(stacks: Stacks) -> Stacks:
            model.graph.check_intact()
            parts = zip(model.jvp(stacks), roots, owner_of)
            pulled = model.vjp(_project(list(parts), objective.samples))
            return [torch.zeros_like(stack) if found is None else found for stack, found in zip(stacks, pulled)]

        return product

    def _diagonal(self, generator: torch.Generator) -> Extension:
        return self._draws.diagonal(generator)


def _project(parts: list[tuple[Any, Any, Any]], samples: int) -> list[Tensor | None]:
    """``Σ_m s_mn ⟨s_mn, u_n⟩`` for each sample n, from each output's u ``[V, ...]``, s ``[M, ...]`` and owners."""
    live = {index: part for index, part in enumerate(parts) if part[0] is not None and part[1] is not None}
    results: dict[int, Tensor] = {}
    for draw in range(max((len(root) for _, root, _ in live.values()), default=0)):
        dots: Any = 0
        for stack, root, owner in live.values():
            terms = (stack * root[draw]).to(wide_dtype(stack.dtype)).reshape(len(stack), -1)
            dots = dots + terms.new_zeros(len(stack), samples + 1).index_add_(1, owner.flatten() % (samples + 1), terms)
        for index, (_, root, owner) in live.items():
            results[index] = dots[:, owner] * root[draw] + results.get(index, 0)
    return [results.get(index) for index in range(len(parts))]
