"""The backward pass of a batch, which clips and adds up the gradients of its samples."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from backjac.blocks import DenseBlock, weighted_totals
from backjac.blocks.algebra import wide_dtype
from backjac.engine import Backward, Objective, Request, Results, run
from backjac.extensions import ClippedGradSum
from backjac.extensions.sharding import Shards
from backjac.privacy._placement import Placement


class Clipping(ClippedGradSum):
    """The clipped sum for one pass, with ``penalty`` added to each sample's gradient. ``norms`` keeps their norms."""

    def __init__(self, bound: float, penalty: dict[Tensor, Tensor], placement: Placement) -> None:
        super().__init__(bound)
        self._penalty = penalty
        self._leaves = placement.leaves()
        self._placement = placement
        self.norms = torch.zeros(0)

    def run(self, objective: Objective, shards: Shards | None) -> dict[Tensor, Tensor]:
        def differentiate(roots: Any, grads: Any, retain_graph: bool) -> None:
            if self._placement.is_sharded:  # FSDP then frees each whole gradient as it goes
                torch.autograd.backward(roots, grads, retain_graph)
            else:
                torch.autograd.grad(roots, list(self._leaves), grads, retain_graph, allow_unused=True)

        found: list[Results] = []
        quantity = shards.clipping(self) if shards else self if self._penalty else self._for_pass(objective)
        roots = [GradientEdge(*edge) for edge in objective.roots]
        is_wanted = self._placement.is_sharded  # FSDP's hooks wait for the parameters' gradients
        backward = Backward(roots, objective.grads, False, False, (), False, differentiate, is_wanted)
        run(backward, [Request(objective, [quantity], found.extend)])
        sums = {p: found[0][leaf].value if shards else found[0][leaf] for leaf, p in self._leaves.items()}
        return {p: each.to(wide_dtype(p.dtype)) for p, each in sums.items()}  # as on a rank without samples

    def _standing_for(self, parameters: Mapping[Tensor, Tensor]) -> ClippedGradSum:
        return self  # it has no groups

    def check(self, objective: Objective, columns: int) -> None:
        """Do nothing: `Passes` checked the objective before it replaced the objective's gradients."""

    def finish(self, partials: Results, objective: Objective) -> Results:
        squares = {leaf: partials[leaf].norms()[0] for leaf in self._leaves}
        for leaf, shared in self._penalty.items():
            apart = squares[leaf] + shared.square().sum()
            products = partials[leaf].column_gram(DenseBlock(shared[None, None]))[0, :, 0]
            # The two may cancel, and the norm must not come out too small.
            squares[leaf] = (apart + 2 * products).clamp(min=0) + 8 * torch.finfo(apart.dtype).eps * apart
        weights, sums = self._weights(squares), {}
        for leaf, total in weighted_totals({leaf: partials.pop(leaf) for leaf in self._leaves}, weights):
            if leaf in self._penalty:
                total = total + weights[leaf].sum() * self._penalty[leaf]
            sums[leaf] = total
        return sums

    def _weights(self, squares: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        """The clipping weights. Parameters that the optimizer lacks, which an FSDP pass also has, do not count."""
        squares = {leaf: each if leaf in self._leaves else torch.zeros_like(each) for leaf, each in squares.items()}
        self.norms = torch.stack([each.to(self._placement.devices[0]) for each in squares.values()]).sum(0).sqrt()
        return super()._weights(squares)
