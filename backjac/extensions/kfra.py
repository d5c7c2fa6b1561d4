"""Kronecker factors from a curvature matrix that is averaged over the batch at every layer."""

from __future__ import annotations

from dataclasses import replace

from backjac.blocks import KroneckerSums
from backjac.engine import Objective, Results
from backjac.engine.second_order.averaged import Chain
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
        sums: dict[int, Results] = {1: {}, -1: {}}
        for name, sign, block in Chain(objective).blocks():
            parameter = objective.parameters[name]
            sums[sign][parameter] = self.reduce(parameter, block, sums[sign].get(parameter))
        return sums[1] | {p: _difference(sums[1][p], negative) for p, negative in sums[-1].items()}


def _difference(positive: KroneckerSums, negative: KroneckerSums) -> KroneckerSums:
    """Gradient factors subtract, and the input factor is the same on both sides."""
    products = {}
    for use, product in positive.products.items():
        pairs = enumerate(zip(product.factors, negative.products[use].factors))
        products[use] = product._replace(factors=[a if axis == product.input_axis else a - b for axis, (a, b) in pairs])
    return replace(positive, products=products)
