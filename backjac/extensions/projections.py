"""Each per-sample gradient g_n, seen along a few directions: given ones, or random ones."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from numbers import Integral

import torch
from torch import Tensor

from backjac._checks import check_count
from backjac._memory import require_entries
from backjac._messages import shown
from backjac.blocks import Block, linear_maps
from backjac.engine import Objective, name_of, pure
from backjac.extensions.base import PerSample


class GradDot(PerSample):
    """``grad_dot``, ``[N, K]``: the inner products ⟨g_n, v_k⟩ with K vectors, without holding the g_n.

    Sum it over the parameters for the inner products of the whole gradients.

    Args:
        vectors: ``[K, *p.shape]`` for each parameter p, as ``{p: tensor}``. A parameter that is left out gets zeros.
    """

    attribute = "grad_dot"
    degree = 1

    def __init__(self, vectors: Mapping[Tensor, Tensor]) -> None:
        form = "GradDot takes a dictionary from each parameter p to its vectors [K, *p.shape]"
        if not isinstance(vectors, Mapping):
            raise TypeError(f"{form}, but got a {type(vectors).__name__}. Pass dict(zip(model.parameters(), vectors)).")
        for parameter, stack in vectors.items():
            if not isinstance(parameter, Tensor):
                raise TypeError(f"{form}, but has the key {shown(parameter)}. Use the parameter itself, not its name.")
            if not isinstance(stack, Tensor) or stack.is_complex():
                raise TypeError(f"{form}, but the value for {name_of(parameter)} is no real tensor.")
            if not stack.dim() or stack.shape[1:] != parameter.shape:
                raise ValueError(
                    f"{form}, but {name_of(parameter)} got {list(stack.shape)}. For one vector v, pass v[None]."
                )
        if len(counts := sorted({len(stack) for stack in vectors.values()})) != 1:
            raise ValueError(
                f"{form}, with the same K for all, but " + (f"K is {counts}." if counts else "it is empty.")
            )
        self.vectors, self._count = dict(vectors), counts[0]

    def check(self, objective: Objective, columns: int) -> None:
        if self.vectors.keys().isdisjoint(objective.parameters.values()):
            raise ValueError(
                "None of the keys of GradDot's vectors is a trainable parameter of this model. Use the tensors of its "
                "parameters(), not copies or those of another model."
            )
        entries = dict.fromkeys(objective.parameters.values(), objective.samples * self._count)
        require_entries(entries, "GradDot", "Pass fewer vectors, or use a smaller batch.")

    @property
    def _pure_settings(self) -> Hashable:
        return self._count

    @property
    def _pure_operands(self) -> Mapping[Tensor, Tensor]:
        return self.vectors

    @pure
    def reduce(self, parameter: Tensor, block: Block, previous: None) -> Tensor:
        if parameter not in self.vectors:
            return torch.zeros(block.samples, self._count, dtype=block.dtype, device=block.device)
        return linear_maps.dots(block, self.vectors[parameter].to_dense().to(block.device))[0]


class ProjectedGrad(PerSample):
    """``projected_grad``, ``[N, at most size]``: a random projection of each g_n, with unbiased inner products.

    Neither the g_n nor a matrix ``[size, P]`` is held. A parameter with at most ``size`` entries keeps its exact g_n.

    Args:
        size: How many numbers to keep of each parameter's gradient.
        seed: Fixes the projection, along with the parameter's shape and ``size``, in every pass, process and device.
    """

    attribute = "projected_grad"
    degree = 1

    def __init__(self, size: int, seed: int = 0) -> None:
        self.size = check_count("size", size)
        if not isinstance(seed, int | Integral):
            raise TypeError(f"seed must be an integer, but got {shown(seed)}.")
        self._projection_seed = int(seed)  # `seed` is what the sweep starts from

    def check(self, objective: Objective, columns: int) -> None:
        entries = {p: objective.samples * min(self.size, p.numel()) for p in objective.parameters.values()}
        require_entries(entries, "ProjectedGrad", "Pass a smaller size, or use a smaller batch.")

    @property
    def _pure_settings(self) -> Hashable:
        return self.size, self._projection_seed

    @pure
    def reduce(self, parameter: Tensor, block: Block, previous: None) -> Tensor:
        return linear_maps.projected(block, self.size, self._projection_seed)[0]
