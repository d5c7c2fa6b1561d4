"""The diagonal of the Hessian of the scalar that is backpropagated."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from backjac._memory import working_bytes
from backjac.blocks.algebra import wide_dtype
from backjac.engine import Curvature, HessianDiagonal, Objective, Results, SampledRoot, columns_per_chunk
from backjac.extensions.base import PerSample, Sampled, Summed, require_copies
from backjac.extensions.subsampling import Subsampled
from backjac.losses.hessians import random_signs


class DiagHessian(Subsampled, Summed):
    """``diag_h``, ``[*p.shape]``: the exact diagonal of the Hessian, weight penalties included.

    Under ReLUs it costs as much as `DiagGGNExact`. A smooth activation adds one column for each of a sample's units,
    and a parameter under normalisation, attention or gating takes Hessian products; see `DiagHessianMC`.
    With ``subsampling`` it is the sum of those samples' shares, without the penalties.
    """

    attribute = "diag_h"
    degree = 1
    seed = None

    def finish(self, partials: Results, objective: Objective) -> Results:
        return HessianDiagonal(objective, False, self.subsampling).compute()


class BatchDiagHessian(Subsampled, PerSample):
    """``diag_h_batch``, ``[N, *p.shape]``: each sample's share of `DiagHessian`. Weight penalties are left out."""

    attribute = "diag_h_batch"
    degree = 1
    seed = None

    def check(self, objective: Objective, columns: int) -> None:
        require_copies(self, objective, self._count_selected(objective), "DiagHessian")

    def finish(self, partials: Results, objective: Objective) -> Results:
        return HessianDiagonal(objective, True, self.subsampling).compute()

    def _zeros(self, parameters: Sequence[Tensor], samples: int, objective: Objective) -> Results:
        return {parameter: parameter.new_zeros(samples, *parameter.shape) for parameter in parameters}


class DiagHessianMC(Sampled, Subsampled, Summed):
    """``diag_h_mc``, ``[*p.shape]``: Hutchinson's unbiased estimate of the Hessian's diagonal.

    It is the mean of z * (H z) over ``mc_samples`` vectors z of random signs, at the cost of one Hessian product each.
    Weight penalties are included, and samples may be coupled. ``subsampling`` leaves out the penalties, and needs
    independent samples.
    """

    attribute = "diag_h_mc"
    degree = 1
    seed = None

    def __init__(
        self, mc_samples: int = 1, generator: torch.Generator | None = None, subsampling: Iterable[int] | None = None
    ) -> None:
        super().__init__(subsampling)
        self._draws = SampledRoot(mc_samples, generator)

    def finish(self, partials: Results, objective: Objective) -> Results:
        parameters, count = list(objective.parameters.values()), self._draws.mc_samples
        multiply, chunk_size = self._hessian(objective, parameters)
        sums = [torch.zeros_like(p, dtype=wide_dtype(p.dtype)) for p in parameters]
        fitting = working_bytes(parameters[0].device) // max(1, sum(p.nbytes for p in parameters))
        size = max(1, min(fitting, chunk_size))
        for start in range(0, count, size):
            columns = min(size, count - start)
            signs = [random_signs((columns, *t.shape), t, self._draws.generator) for t in sums]
            for total, z, product in zip(sums, signs, multiply(signs)):
                if product is not None:
                    total.add_((z * product).sum(0), alpha=1 / count)
        return dict(zip(parameters, sums))

    def _hessian(
        self, objective: Objective, parameters: Sequence[Tensor]
    ) -> tuple[Callable[[Sequence[Tensor]], Sequence[Tensor | None]], int]:
        """A function that multiplies stacks by the Hessian, and how many columns to pass to it at once."""
        if self.subsampling is None:
            curvature = Curvature(objective, parameters)
            return curvature.hessian, curvature.chunk_size
        hessian = HessianDiagonal(objective, False, self.subsampling).linearized(parameters)
        return hessian.vjp, columns_per_chunk(hessian.graph)
