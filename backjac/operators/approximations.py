"""Kronecker-factored and diagonal approximations of the curvature."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from backjac import extensions
from backjac._memory import require_room, room
from backjac._messages import warn_of_passes
from backjac._owners import Owners
from backjac.blocks import Block, KroneckerProduct, KroneckerSums, Sharing
from backjac.blocks.kronecker import factor_entries
from backjac.blocks.kronecker_product import dense_together
from backjac.blocks.low_rank import LowRank
from backjac.engine import ExactRoot, Likelihood, Objective, without_autocast
from backjac.extensions.base import Result, Summed, plus
from backjac.extensions.kronecker import MAX_FACTOR_SIZE, require_factors
from backjac.model import Data, Params
from backjac.operators._draws import Draws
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
        parameters = list(problem.parameters.values())
        self._progress = not problem.ranks.rank and problem.progress
        sizes = {p: factor_entries(p.shape, max_size) * max(4, p.itemsize) for p in parameters}
        owners = problem.owners(sizes.__getitem__)
        self._ranks, self._places = owners.ranks, [i for i, p in enumerate(parameters) if owners.owns(p)]
        shares, products = _shares(sizes, owners, problem.device), {}
        for share in shares:
            totals, scale = Totals(draws.seeding(factors)), 1.0
            factors.begin(share, totals.results, operator.length_hint(problem._batches, 1))
            if share is shares[0]:
                scale = problem.first_visit(totals.add, "Summing the factors", ekfac or len(shares) > 1)
            else:
                problem.visit(totals.add, "Summing more factors")
            for parameter in share:
                own = totals.results.pop(parameter).value if parameter in totals.results else None
                parts = filter(None, problem.ranks.each(own, parameter.device))
                with without_autocast():
                    product = functools.reduce(KroneckerSums.joined, parts).scaled(scale).product()
                if owners.owns(parameter):
                    products[parameter] = product
        shapes = {name: p.shape for name, p in problem.parameters.items()}
        self._store(shapes, [products.pop(parameters[place]) for place in self._places])
        self._note_weights(problem)
        if ekfac:
            self._decompose(bases_only=True)
            for share in shares:
                self._correct(problem, draws, share)

    def _correct(self, problem: Problem, draws: Draws, share: Collection[Tensor]) -> None:
        """Measure the eigenvalues of these parameters' blocks."""
        parameters = list(problem.parameters.values())
        found = self._each(lambda product, parameter: product if parameter in share else None, parameters)
        products = {parameter: product for parameter, product in zip(parameters, found) if product}
        moments = Totals(draws.seeding(_Moments(products)))
        problem.visit(moments.add, "Correcting the eigenvalues")
        spectra = problem.over_ranks(moments.values, lambda p: products[p].sizes if p in products else [0])
        for index, place in enumerate(self._places or ()):
            if parameters[place] in share:
                self._products[index] = self._products[index]._replace(spectrum=spectra[place], corrected=True)

    @property
    @without_autocast()
    def factors(self) -> dict[str, list[Tensor]]:
        """Each parameter's factors, by its name. A 1-D factor is a diagonal."""
        products = self._blocks()
        size = self.dtype.itemsize * sum(len(f) ** 2 for p in products for f in p.factors if isinstance(f, LowRank))
        require_room(size, self.device, "The dense factors", "Use the operator's own methods, which need none.")
        return dict(zip(self.shapes, dense_together(products)))


def _shares(sizes: Mapping[Tensor, int], owners: Owners, device: torch.device) -> list[Collection[Tensor]]:
    """The parameters of each pass. A rank adds up all their factors for its own data, so it needs room for them."""
    wanted = math.ceil(3 * sum(sizes.values()) / min(owners.ranks.gather(room(device))))
    passes = min(max(wanted, 1), owners.ranks.size)
    shares = ({p: None for p in sizes if owners.of(p) % passes == index} for index in range(passes))
    return [share for share in shares if share]


class _Factors(extensions.KFLR):
    """Always in the order of the parameter's own axes, which products with vectors need."""

    def begin(self, share: Collection[Tensor], earlier: Mapping[Tensor, Result], batches: int) -> None:
        """Start a pass for these parameters. ``earlier`` will have the results of the batches so far."""
        self._share, self._earlier, self._batches, self._rows = share, earlier, batches, 0

    def check(self, objective: Objective, columns: int) -> None:
        self._models = objective.models
        if isinstance(self.seed, ExactRoot):
            warn_of_passes('Kronecker(kind="ggn")', columns, 'kind="sampled" estimates it from one')

    def reduce(self, parameter: Tensor, block: Block, previous: KroneckerSums | None) -> KroneckerSums:
        if parameter not in self._share:
            return KroneckerSums({})
        # A factor is held in its rows while those are few, and the first layers show how many there will be.
        if (rows := self._batches * block.samples * (block.positions if self.sharing == "expand" else 1)) > self._rows:
            self._rows, heights = rows, dict.fromkeys(self._share, functools.partial(min, rows))
            require_factors("The Kronecker factors", self._models, heights, self.max_size)
        # Rows are no use to factors that have become dense.
        total = self._earlier[parameter].value if parameter in self._earlier else previous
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
        if (product := self._products.get(parameter)) is None:
            return parameter.new_zeros(0)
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
