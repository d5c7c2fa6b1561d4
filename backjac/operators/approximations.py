"""Kronecker-factored and diagonal approximations of the curvature."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from backjac import extensions
from backjac.blocks import Block, KroneckerProduct, KroneckerSums, Sharing
from backjac.blocks.kronecker_product import dense_together
from backjac.blocks.low_rank import LowRank
from backjac.engine import ExactRoot, Likelihood, Objective, without_autocast
from backjac.extensions.base import Result, Summed, plus
from backjac.extensions.kronecker import MAX_FACTOR_SIZE
from backjac.model import Data, Params
from backjac.operators._arguments import Draws, warn_of_passes
from backjac.operators._problem import Options, Problem, Totals
from backjac.operators.stored import Stored

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Kronecker(Stored):
    """One block ``kron(B, A)`` for each weight, and ``B`` for each bias, as `backjac.extensions.KFAC` defines them.

    It is computed once, for the parameters at that time. Arguments not listed here are those of `GGN`.

    Args:
        kind: What is approximated: the "sampled" Fisher (KFAC), the exact "ggn" (KFLR) or the "empirical" Fisher.
        ekfac: Keep the eigenvectors, and measure the exact diagonal in that basis in a second pass (George et al.,
            2018). It needs independent samples.
        mc_samples: Draws per sample.
        sharing: How the positions of a convolution or a sequence enter: "expand", "reduce" or "backpack".
        max_size: A larger factor, such as that of a vocabulary, is reduced to its diagonal. One that has fewer rows
            than its size is kept as those, and decomposed through their Gram matrix.
        generator: As for `Fisher`.
        likelihood: As for `Fisher`. With ``kind="ggn"``, its Fisher matrix is taken exactly, without draws.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        lossfunc: Callable[..., Tensor],
        data: Data,
        params: Params = None,
        *,
        kind: Literal["sampled", "ggn", "empirical"] = "sampled",
        ekfac: bool = False,
        mc_samples: int = 1,
        sharing: Sharing = "expand",
        max_size: int = MAX_FACTOR_SIZE,
        generator: torch.Generator | None = None,
        likelihood: Likelihood | None = None,
        **options: Unpack[Options],
    ) -> None:
        draws = Draws(kind, ("sampled", "ggn", "empirical"), mc_samples, generator, likelihood)
        factors = _Factors(sharing, max_size)
        factors.independent = ekfac or kind != "sampled" or sharing != "expand"
        problem = Problem(model, lossfunc, data, params, kind == "empirical", generator, **options)
        totals, parameters = Totals(draws.seeding(factors)), problem.parameters
        factors.earlier, self._progress = totals.results, not problem.ranks.rank and problem.progress
        scale = problem.first_visit(totals.add, "Summing the factors", another_follows=ekfac)
        products = {}
        for parameter in parameters.values():
            own = totals.results.pop(parameter).value if parameter in totals.results else None
            shards = filter(None, problem.ranks.each(own, parameter.device))
            with without_autocast():
                products[parameter] = functools.reduce(KroneckerSums.joined, shards).scaled(scale).product()
        self._store({name: p.shape for name, p in parameters.items()}, list(products.values()))
        self._note_weights(problem)
        if ekfac:
            products = dict(zip(products, self._decomposed(bases_only=True)))
            moments = Totals(draws.seeding(_Moments(products)))
            problem.visit(moments.add, "Correcting the eigenvalues")
            pairs = zip(self._products, problem.over_ranks(moments.values, lambda parameter: products[parameter].sizes))
            self._products = [product._replace(spectrum=spectrum, corrected=True) for product, spectrum in pairs]

    @property
    @without_autocast()
    def factors(self) -> dict[str, list[Tensor]]:
        """Each parameter's factors, by its name. A 1-D factor is a diagonal."""
        return dict(zip(self.shapes, dense_together(self._products)))


class _Factors(extensions.KFLR):
    """Always in the order of the parameter's own axes, which products with vectors need."""

    earlier: Mapping[Tensor, Result]  #: of the batches so far

    def check(self, objective: Objective, columns: int) -> None:
        if isinstance(self.seed, ExactRoot):
            warn_of_passes('Kronecker(kind="ggn")', columns, 'kind="sampled" estimates it from one')

    def reduce(self, parameter: Tensor, block: Block, previous: KroneckerSums | None) -> KroneckerSums:
        # Rows are no use to factors that have become dense.
        total = self.earlier[parameter].value if parameter in self.earlier else previous
        factors = [factor for product in total.products.values() for factor in product.factors] if total else []
        low_rank = not factors or any(isinstance(factor, LowRank) for factor in factors)
        return block.kronecker(self.sharing, self.max_size, previous, low_rank)

    def _result_of(self, sums: KroneckerSums, samples: int) -> Result:
        """The factors are formed once, after the last batch."""
        return Result(sums, samples, sums)


class _Moments(Summed):
    """The sum of g² in the eigenbasis of each parameter's product."""

    def __init__(self, products: Mapping[Tensor, KroneckerProduct]) -> None:
        self._products = products

    def reduce(self, parameter: Tensor, block: Block, previous: Tensor | None) -> Tensor:
        product = self._products[parameter]
        return plus(previous, block.eigenbasis_squares(product.bases).reshape(product.sizes))


class Diagonal(Stored):
    """The diagonal of a curvature matrix, computed once. Arguments not listed here are those of `GGN`.

    Args:
        kind: The exact "ggn" or "hessian", their estimates "sampled" and "hutchinson", or the "empirical" `Fisher`.
        mc_samples: The number of draws, for an estimate.
        generator: As for `Fisher`.
        likelihood: As for `Fisher`. With ``kind="ggn"``, its Fisher matrix is taken exactly, without draws.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        lossfunc: Callable[..., Tensor],
        data: Data,
        params: Params = None,
        *,
        kind: Literal["ggn", "sampled", "empirical", "hessian", "hutchinson"] = "ggn",
        mc_samples: int = 1,
        generator: torch.Generator | None = None,
        likelihood: Likelihood | None = None,
        **options: Unpack[Options],
    ) -> None:
        kinds = "ggn", "sampled", "empirical", "hessian", "hutchinson"
        draws = Draws(kind, kinds, mc_samples, generator, likelihood)
        problem = Problem(model, lossfunc, data, params, kind == "empirical", generator, **options)
        totals = Totals(draws.diagonal)
        scale = problem.first_visit(totals.add, "Summing the diagonal")
        shapes = {name: p.shape for name, p in problem.parameters.items()}
        self._store(shapes, [KroneckerProduct([scale * each.flatten()]) for each in problem.over_ranks(totals.values)])
        self._note_weights(problem)
