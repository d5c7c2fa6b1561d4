"""The generalised Gauss-Newton matrix G = Σ_n J_nᵀ H_n J_n of the scalar that is backpropagated.

J is the Jacobian of what enters the extended loss or, with none extended, of the model's output. H is the Hessian of
the scalar with respect to it. The sampled extensions take a ``likelihood``, a function from the model's outputs to a
distribution, and G is then the Fisher matrix of that distribution.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from backjac._messages import warn_of_passes
from backjac.blocks import Block, Moment
from backjac.engine import ExactRoot, Likelihood, Objective, Results, SampledRoot, pure
from backjac.extensions.base import PerSample, Result, Sampled, Summed, plus, require_copies
from backjac.extensions.subsampling import Subsampled


class _SampledSubset(Sampled, Subsampled):
    def __init__(
        self,
        mc_samples: int = 1,
        generator: torch.Generator | None = None,
        subsampling: Iterable[int] | None = None,
        *,
        likelihood: Likelihood | None = None,
    ) -> None:
        super().__init__(subsampling)
        self.seed = self._draws = SampledRoot(mc_samples, generator, likelihood)


class _Diagonal(Subsampled, Summed):
    moments = Moment.SQUARES

    @pure
    def reduce(self, parameter: Tensor, block: Block, previous: Tensor | None) -> Tensor:
        return plus(previous, self._selected(block).squares())


class DiagGGNExact(_Diagonal):
    """``diag_ggn_exact``, ``[*p.shape]``: the diagonal of G, or of its sum over the samples in ``subsampling``."""

    attribute = "diag_ggn_exact"
    degree = 1
    seed = ExactRoot()
    signed = True

    def check(self, objective: Objective, columns: int) -> None:
        super().check(objective, columns)
        warn_of_passes(type(self).__name__, columns, "DiagGGNMC estimates it from one")


class DiagGGNMC(_SampledSubset, _Diagonal):
    """``diag_ggn_mc``, ``[*p.shape]``: an unbiased estimate of `DiagGGNExact`, from ``mc_samples`` draws per sample."""

    attribute = "diag_ggn_mc"
    degree = 1


class _BatchDiagonal(Subsampled, PerSample):
    def check(self, objective: Objective, columns: int) -> None:
        require_copies(self, objective, self._count_selected(objective), type(self).__name__.removeprefix("Batch"))

    def reduce(self, parameter: Tensor, block: Block, previous: Tensor | None) -> Tensor:
        squares = self._selected(block).sample_squares()
        return squares if previous is None else previous.add_(squares)


class BatchDiagGGNExact(_BatchDiagonal):
    """``diag_ggn_exact_batch``, ``[N, *p.shape]``: the diagonal of each J_nᵀ H_n J_n, or those in ``subsampling``."""

    attribute = "diag_ggn_exact_batch"
    degree = 1
    seed = ExactRoot()
    signed = True

    def check(self, objective: Objective, columns: int) -> None:
        super().check(objective, columns)
        warn_of_passes(type(self).__name__, columns, "BatchDiagGGNMC estimates it from one")


class BatchDiagGGNMC(_SampledSubset, _BatchDiagonal):
    """``diag_ggn_mc_batch``, ``[N, *p.shape]``: an unbiased estimate of `BatchDiagGGNExact`."""

    attribute = "diag_ggn_mc_batch"
    degree = 1


class _Root(Subsampled):
    separates_samples = _counts_samples = _concatenates = True

    def check(self, objective: Objective, columns: int) -> None:
        cheaper = "DiagGGNExact, DiagGGNMC or the products of backjac.operators.GGN"
        require_copies(self, objective, columns * self._count_selected(objective), cheaper)

    def reduce(self, parameter: Tensor, block: Block, previous: list[Tensor] | None) -> list[Tensor]:
        return [*(previous or ()), self._selected(block).dense()]

    def finish(self, partials: Results, objective: Objective) -> Results:
        return {parameter: torch.cat(partials.pop(parameter)) for parameter in list(partials)}

    def merge(self, old: Result, new: Result) -> Result:
        columns = max(len(old.value), len(new.value))  # sequences of other lengths have other numbers of columns
        parts = [F.pad(part, (0, 0) * (part.dim() - 1) + (0, columns - len(part))) for part in (old.value, new.value)]
        return Result(torch.cat(parts, 1), old.samples + new.samples)


class SqrtGGNExact(_Root):
    """``sqrt_ggn_exact``, ``[columns, N, *p.shape]``: a root S with G = Sᵀ S, for S as a matrix ``[columns N, P]``."""

    attribute = "sqrt_ggn_exact"
    degree = 0.5
    seed = ExactRoot()

    def check(self, objective: Objective, columns: int) -> None:
        super().check(objective, columns)
        warn_of_passes(type(self).__name__, columns, "SqrtGGNMC estimates it from one")


class SqrtGGNMC(Sampled, _Root):
    """``sqrt_ggn_mc``, ``[mc_samples, N, *p.shape]``: a random S with G = E[Sᵀ S]."""

    attribute = "sqrt_ggn_mc"
    degree = 0.5

    def __init__(
        self,
        mc_samples: int = 1,
        subsampling: Iterable[int] | None = None,
        generator: torch.Generator | None = None,
        *,
        likelihood: Likelihood | None = None,
    ) -> None:
        super().__init__(subsampling)
        self.seed = self._draws = SampledRoot(mc_samples, generator, likelihood)
