"""Kronecker factors of each parameter's block of the GGN."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from backjac._checks import check_count
from backjac._memory import require_entries
from backjac._messages import warn_of_passes
from backjac._shards import is_shard, on_whole
from backjac._torch import fsdp
from backjac.blocks import Block, KroneckerSums, Sharing
from backjac.blocks.kronecker import check_sharing, factor_entries
from backjac.engine import ExactRoot, Likelihood, Objective, SampledRoot, pure
from backjac.extensions.base import Extension, Result, Sampled

MAX_FACTOR_SIZE = 4096


def require_factors(
    what: str,
    models: Sequence[nn.Module],
    rows: Mapping[Tensor, Callable[[int], int]],
    max_size: int,
    option: str = "max_size",
) -> None:
    """Raise if the Kronecker factors of the parameters in ``rows`` cannot fit in memory. See `factor_entries`."""
    is_table, sharded = dict[Tensor, bool](), fsdp.sharded_parameters(models)
    for module in (module for model in models for module in model.modules()):
        for p in (same for held in module.parameters(recurse=False) for same in sharded.get(held, [held])):
            is_table[p] = is_table.get(p, True) and isinstance(module, nn.Embedding | nn.EmbeddingBag)
    entries = {p: factor_entries(p.shape, max_size, own, is_table.get(p, False)) for p, own in rows.items()}
    require_entries(entries, what, f"Lower {option} from {max_size}, or choose fewer parameters.")


class KroneckerExtension(Extension):
    """The base class of KFAC, KFLR and KFRA, which store a list of Kronecker factors on each parameter."""

    sees_all_uses = True  # the input factor is a mean over them
    _is_pooled = True

    def __init__(self, sharing: Sharing = "expand", max_size: int = MAX_FACTOR_SIZE) -> None:
        check_sharing(sharing)
        self.sharing, self.max_size = sharing, check_count("max_size", max_size)

    @property
    def _pure_settings(self) -> Hashable:
        return self.sharing, self.max_size

    def check(self, objective: Objective, columns: int) -> None:
        rows = {p: functools.partial(_own_rows, p) for p in objective.parameters.values()}
        require_factors(f"The factors of {type(self).__name__}", objective.models, rows, self.max_size)

    @pure
    def reduce(self, parameter: Tensor, block: Block, previous: KroneckerSums | None) -> KroneckerSums:
        block = block.as_in_backpack() if self.sharing == "backpack" else block
        return block.kronecker(self.sharing, self.max_size, previous)

    def result(self, parameter: Tensor, value: KroneckerSums, samples: int) -> Result:
        return self._result_of(value, samples)

    def merge(self, old: Result, new: Result) -> Result:
        return self._result_of(old.extra.joined(new.extra), old.samples + new.samples)

    def _scaled(self, result: Result, factor: float) -> Result:
        return self._result_of(result.extra.scaled(factor), result.samples)

    def _result_of(self, sums: KroneckerSums, samples: int) -> Result:
        factors = sums.factors() if len(sums.products) == 1 else on_whole(KroneckerSums.factors, sums)
        return Result(factors, samples, sums)


class KFAC(Sampled, KroneckerExtension):
    """``kfac``: ``[B, A]`` for a weight, whose block of the GGN is about ``kron(B, A)``; ``[B]`` for a bias.

    A is the mean of a aᵀ over the layer's inputs. B is the sum of g gᵀ over its output gradients, here for
    ``mc_samples`` labels drawn from the model (Martens and Grosse, 2015), and carries the scale of the loss.
    The optimizer of this name is `backjac.optim.KFAC`.

    Args:
        mc_samples: Draws per sample.
        sharing: How the positions of a convolution or a sequence enter: "expand", "reduce" or "backpack".
            Only "expand" lets samples be coupled, as by BatchNorm in training mode. With "backpack", the factors of
            a transposed convolution are those of ``weight.transpose(0, 1)``, as in BackPACK.
        max_size: A larger factor is reduced to its diagonal, a 1-D tensor.
        generator: The source of the draws.
        likelihood: A function from the model's outputs to the distribution that the labels are drawn from.
    """

    attribute = "kfac"
    degree = 1

    def __init__(
        self,
        mc_samples: int = 1,
        sharing: Sharing = "expand",
        max_size: int = MAX_FACTOR_SIZE,
        generator: torch.Generator | None = None,
        *,
        likelihood: Likelihood | None = None,
    ) -> None:
        if isinstance(mc_samples, nn.Module):
            raise ValueError("This KFAC is the extension, which takes no model. The optimizer is backjac.optim.KFAC.")
        super().__init__(sharing, max_size)
        self.seed = self._draws = SampledRoot(mc_samples, generator, likelihood)
        self.independent = sharing != "expand"


class KFLR(KroneckerExtension):
    """``kflr``: as `KFAC`, with B from an exact root of the loss Hessian (Botev et al., 2017)."""

    attribute = "kflr"
    degree = 1
    seed = ExactRoot()

    def check(self, objective: Objective, columns: int) -> None:
        super().check(objective, columns)
        warn_of_passes(type(self).__name__, columns, "KFAC estimates it from one")


def _own_rows(parameter: Any, size: int) -> int:
    """How many rows of a factor of that ``size`` this rank stores: all, or under FSDP its share."""
    return math.ceil(size / parameter.device_mesh.size(-1)) if is_shard(parameter) else size
