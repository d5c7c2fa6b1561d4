"""Products of matrices, and what else acts on whole matrices."""

from __future__ import annotations

import functools
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from backjac._torch import Node, option, saved
from backjac.derivatives.linear import LinearDerivatives, MatrixVectorDerivatives
from backjac.engine.ops.layer import INPUT, Binding, Layered, bind_class
from backjac.engine.ops.op import BILINEAR, Axis, ByRows, Fused, NoAxis, Op, StepLike
from backjac.engine.ops.stacks import Stacks, aligned, by_column


class MatrixProduct(Op, names="Bmm"):
    """``beta * c + alpha * a @ b``. The factors are its last two operands."""

    factors: ClassVar[tuple[str, str]] = "self", "mat2"  #: the names under which its node saves them
    linear, mixes_other_axes, vmap = BILINEAR, True, True

    @staticmethod
    def axis(at: Axis) -> int | NoAxis:
        left = at.slot == len(at.step.inputs) - 2
        return NoAxis.FACTOR if at.number == (at.rank - 1 if left else at.rank - 2) else at.number

    @functools.cached_property
    def _saved(self) -> tuple[Tensor, Tensor, float, float, int]:
        """a, b, alpha, beta, and the slot of a."""
        node, (a, b), left = self.step.node, self.factors, len(self.step.inputs) - 2
        return saved(node, a), saved(node, b), option(node, "alpha", 1), option(node, "beta", 1), left

    def jvp(self, stacks: Stacks) -> Stacks:
        (a, b, alpha, beta, left), rank = self._saved, len(self.outputs[0].shape)
        total = stacks.get(0) if left else None
        if total is not None:
            total = aligned(total if beta == 1 else beta * total, rank)
        for stack, is_left in (stacks.get(left), True), (stacks.get(left + 1), False):
            if stack is None:
                continue
            if len(stack) == 1:  # one kernel multiplies and adds
                first, second = (stack[0], b) if is_left else (a, stack[0])
                if total is not None and total.dtype == first.dtype:
                    total = (torch.addmm if rank == 2 else torch.baddbmm)(total[0], first, second, alpha=alpha)[None]
                    continue
                term = (first @ second)[None]
            else:
                term = stack @ b if is_left else a @ stack
            term = term if alpha == 1 else alpha * term
            total = term if total is None else total + term
        assert total is not None
        return self._as_output(total)


class Linear(MatrixProduct, Layered, names="Mm"):
    """A product of two matrices, whose right factor counts as the transposed weight of a layer."""

    uniform = True

    @classmethod
    def binding(cls, step: StepLike) -> Binding | None:
        if option(step.node, "alpha", 1) != 1 or option(step.node, "beta", 1) != 1:
            return None
        *bias, _, _ = step.inputs
        roles = {len(bias): INPUT, len(bias) + 1: "weight"}
        if bias and bias[0] and bias[0].layout.shape == step.layouts[0].shape[1:]:
            roles[0] = "bias"
        return bind_class(step, LinearDerivatives, roles, any_leading_axes=True)._replace(transposed=len(bias) + 1)


_BIASED = {"broadcasts": {0}, "linear": ({0, 1}, {0, 2}), "settings": ("alpha", "beta")}
Linear.also("Addmm sparse_addmm", factors=("mat1", "mat2"), **_BIASED)
MatrixProduct.also("Baddbmm", factors=("batch1", "batch2"), **_BIASED)
Op.also("Dot", linear=BILINEAR, vmap=True)
ByRows.also("Trilinear")


class MatrixVector(ByRows, Layered, names="Mv"):
    linear, mixes_other_axes, vmap = BILINEAR, True, True

    @classmethod
    def binding(cls, step: StepLike) -> Binding:
        shape = *step.layouts[0].shape, 1
        return bind_class(step, MatrixVectorDerivatives, {0: INPUT, 1: "weight"}, shape, "Linear")


class GroupedProduct(Fused, names="GroupedMm"):
    """``grouped_mm``. It has rules in the form of experts: runs of rows of ``x [R, I]``, each times one ``[I, O]``."""

    linear = BILINEAR

    @staticmethod
    def axis(at: Axis) -> int | NoAxis:
        return at.kept_if(at.number == 0 and at.slot == 0 and at.rank == at.operand_rank == 2)

    @staticmethod
    def write_out(node: Node) -> list[Tensor] | None:
        x, weights = saved(node, "self"), saved(node, "mat2")
        if weights is None:  # not saved, since x is a constant
            weights = getattr(node.next_functions[1][0], "variable", None)
        if x is None or weights is None or (x.dim(), weights.dim()) != (2, 3):
            return None
        *runs, rest = x.tensor_split(saved(node, "offs").tolist())
        products = [run @ weights[expert] for expert, run in enumerate(runs)]
        return [torch.cat([*products, x.new_zeros(len(rest), weights.shape[2])])]

    def jvp(self, stacks: Stacks) -> Stacks:
        a, b, offsets = (saved(self.step.node, name) for name in ("self", "mat2", "offs"))

        def product(slot: int, column: Tensor) -> Tensor:
            # The kernel wants the strides that it had in the forward pass.
            strides = option(self.step.node, ("self_sym_strides", "mat2_sym_strides")[slot])
            column = column.new_empty_strided(column.shape, strides).copy_(column)
            return F.grouped_mm(*((a, column) if slot else (column, b)), offs=offsets)

        terms = [by_column(functools.partial(product, slot), stack) for slot, stack in stacks.items()]
        return self._as_output(functools.reduce(torch.add, terms))


class Distances(Op, names="Cdist EuclideanDist cdist_forward"):
    """The distances between each row of the first operand and each row of the second."""

    @staticmethod
    def axis(at: Axis) -> int | NoAxis:
        if at.number < at.rank - 2:
            return at.kept_if(at.operand_rank == at.rank)
        return at.operand_rank - 2 if at.number == at.rank - 2 + at.slot else NoAxis.UNKNOWN


class OnMatrices(Op):
    """Acts on each of a batch of matrices."""

    mixes_other_axes = True

    @staticmethod
    def axis(at: Axis) -> int | NoAxis:
        return at.kept_if(at.number < at.operand_rank - 2)


OnMatrices.also(
    """linalg_cholesky_ex linalg_det linalg_eig linalg_eigh linalg_inv_ex linalg_matrix_exp linalg_pinv linalg_qr
    linalg_svd"""
)


class LogDeterminant(OnMatrices, names="LinalgSlogdet"):
    """The sign of each matrix's determinant, and the logarithm of its size."""
