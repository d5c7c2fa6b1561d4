"""Kronecker factors from a curvature matrix that is averaged over the batch at every layer."""

from __future__ import annotations

from backjac.engine import Chain, Objective, Results
from backjac.extensions.base import Extension
from backjac.extensions.kronecker import KroneckerExtension


class KFRA(KroneckerExtension):
    """``kfra``: as `KFLR`, with B from a recursion that averages over the batch at each step (Botev et al., 2017).

    It starts from G = Σ_n H_n and passes G ← mean over n of J_nᵀ G J_n down the model, which must be a chain of
    layers. G is a square matrix over one sample's activations, so wide convolutions make it large.
    """

    attribute = "kfra"
    seed = None
    merge = Extension.merge  # the recursion is not linear in the samples

    def finish(self, partials: Results, objective: Objective) -> Results:
        sums: Results = {}
        for name, sign, block in Chain(objective).blocks():
            p = objective.parameters[name]
            block.may_be_padded = False  # Its columns are spread over the samples, and belong to none.
            if sign > 0:
                sums[p] = self.reduce(p, block, sums.get(p))
            else:  # B - b = -(-B + b)
                sums[p] = self.reduce(p, block, sums[p].scaled(-1)).scaled(-1)
        return sums
