"""Operations along an axis, which their setting ``dim`` names: scans, sorts and reductions."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import ClassVar

from backjac._torch import Node, kind_of, option
from backjac.engine.ops.op import LINEAR, Axis, NoAxis, Op
from backjac.engine.ops.stacks import Stacks


class AlongDim(Op):
    """Acts along ``dim``, and keeps the other axes where they are."""

    settings: ClassVar[Sequence[str]] = "dim", "dims", "dimension"
    mixes_other_axes = vmap = True

    @staticmethod
    def axis(at: Axis) -> int | NoAxis:
        return at.kept_if(at.number < at.operand_rank and at.number not in _dims(at))

    @functools.cached_property
    def _axis(self) -> int:
        """``dim`` as an axis of the operand's stack."""
        return int(option(self.step.node, "dim") % len(self.inputs[0].shape) + 1)


def _dims(at: Axis) -> set[int]:
    """The axes that the step acts along, counted from 0. All of them, if it names none."""
    node = at.step.node
    dims = next((d for name in ("dim", "dims", "dimension") if (d := option(node, name, None)) is not None), ())
    return {dim % at.operand_rank for dim in ((dims,) if isinstance(dims, int) else dims)} or {*range(at.operand_rank)}


AlongDim.also("Cumsum", linear=LINEAR)
AlongDim.also("Cumprod Glu Logcumsumexp fft_r2c fft_c2r fft_c2c", vmap=False)
AlongDim.also("Sort", linear=LINEAR, kinked=True)
AlongDim.also("Topk", linear=LINEAR, kinked=True, selects=True)


class Reduction(AlongDim, names="Var Std VarMean StdMean"):
    """Removes ``dim``, unless ``keepdim`` is set."""

    @staticmethod
    def axis(at: Axis) -> int | NoAxis:
        if at.rank >= at.operand_rank:
            return AlongDim.axis(at)
        dims = _dims(at)
        return [kept for kept in range(at.operand_rank) if kept not in dims][at.number]


Reduction.also("Max Min Amax Amin", linear=LINEAR, kinked=True)
Reduction.also("Prod", vmap=False)
Reduction.also("Nansum", linear=LINEAR)


def is_statistic(node: Node) -> bool:
    """Whether the node compares the entries that it reduces, as a maximum or a variance does."""
    return kind_of(node) in ("Max", "Min", "Amax", "Amin", "Median", "Var", "Std", "Logsumexp")


class Norm(Reduction, names="LinalgVectorNorm Norm"):
    @staticmethod
    def is_euclidean(node: Node) -> bool:
        return 2 in (option(node, "ord", None), option(node, "p", None))


class Sum(Reduction, names="Sum"):
    linear, uniform = LINEAR, True

    def jvp(self, stacks: Stacks) -> Stacks | None:
        output, rank = self.outputs[0], len(self.inputs[0].shape)
        if not rank:
            return None
        axes = [dim % rank + 1 for dim in option(self.step.node, "dim", None) or range(rank)]
        reduce = stacks[0].mean if isinstance(self, Mean) else stacks[0].sum
        return {0: reduce(axes, len(output.shape) == rank, dtype=output.dtype)}


class Mean(Sum, names="Mean"):
    """A sum, divided by the number of its terms."""


class Unique(Op, names="unique unique2"):
    """Finds the distinct values of its operand."""


class UniqueAlongDim(Unique, Reduction, names="unique_dim"):
    """Finds the distinct slices of its operand along ``dim``."""
