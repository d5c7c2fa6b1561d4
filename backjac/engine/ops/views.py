"""Views and copies: operations that take entries to places which their settings decide."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from backjac._torch import Layout, Node, option
from backjac.blocks import Block, StackedBlock
from backjac.derivatives import ConstantPadDerivatives
from backjac.engine.ops.along import AlongDim, Reduction
from backjac.engine.ops.layer import Layered
from backjac.engine.ops.op import EVERY, LINEAR, Axis, NoAxis, Op, StepLike
from backjac.engine.ops.stacks import Stacks, shaped


class Move(Op, names="AsStrided Diagonal MaskedScatter PackPaddedSequence"):
    moves, linear = True, LINEAR


Move.also("SelectBackward SliceBackward", vmap=True)
AlongDim.also("Flip Roll", moves=True, linear=LINEAR)
Op.also("CopySlices", moves=True)  # any operation in place on a view, most often ``out[:, t] = h``
Op.also("Repeat", broadcasts=EVERY, repeats=True, linear=LINEAR, vmap=True)


class Reshape(Move, names="View UnsafeView ReshapeAlias ReshapeCopy Squeeze Unsqueeze Alias"):
    """Entries keep their order. Calling the node would cost more than the products do."""

    reshapes = keeps_factors = uniform = True

    def vjp(self, stacks: Stacks, slots: Sequence[int]) -> Stacks:
        return self._into(stacks[0], self.inputs[0])

    def jvp(self, stacks: Stacks) -> Stacks:
        return self._into(stacks[0], self.outputs[0])

    def vjp_block(self, block: Block) -> Block | None:
        return block.reshaped(self.inputs[0].shape) if block.device == self.inputs[0].device else None

    def _into(self, stack: Tensor, layout: Layout) -> Stacks:
        stack = shaped(stack, layout.shape)
        fits = stack.dtype is layout.dtype and stack.device == layout.device
        return {0: stack if fits else stack.to(layout.device, layout.dtype)}


Reshape.also("detach lift_fresh to_dense to_sparse to_sparse_csr coalesce")


class Clone(Reshape, names="Clone"):
    """A copy of the same shape."""


class Cast(Clone, names="ToCopy"):
    """A copy in another dtype, or on another device."""


class Permutation(Move, names="Permute Transpose"):
    """The axes change places, as between a Linear layer and its weight."""

    settings, uniform, vmap = ("dims", "dim0", "dim1"), True, True

    @staticmethod
    def axis(at: Axis) -> int | NoAxis:
        return _order(at.step.node, at.rank)[at.number]

    @classmethod
    def passes_factors(cls, step: StepLike) -> bool:
        return len(step.layouts[0].shape) <= 2

    @functools.cached_property
    def _axes(self) -> list[int]:
        """The permutation of a stack: for each axis of the output's stack, the axis of the operand's."""
        return [0, *(axis + 1 for axis in _order(self.step.node, len(self.outputs[0].shape)))]

    def vjp_unsummed(self, stacks: Stacks, slots: Sequence[int]) -> Stacks:
        return {0: stacks[0].permute([*map(self._axes.index, range(len(self._axes)))])}

    def jvp(self, stacks: Stacks) -> Stacks:
        return {0: stacks[0].permute(self._axes)}

    def vjp_block(self, block: Block) -> Block | None:
        if self._axes == sorted(self._axes):
            return block
        of_experts = self._axes == [0, 1, 3, 2] and isinstance(block, StackedBlock) and block.holds_matrices
        return block.transposed() if of_experts or self._axes == [0, 2, 1] else None


def _order(node: Node, rank: int) -> list[int]:
    """For each axis of a permutation's output, the axis of the operand that it comes from."""
    if (dims := option(node, "dims", None)) is not None:
        return [dim % rank for dim in dims]
    order = [*range(rank)]
    if rank > 1:
        first, second = option(node, "dim0", 0), option(node, "dim1", -1)
        order[first], order[second] = order[second], order[first]
    return order


class MatrixTranspose(Permutation, names="T"):
    """``weight.t()``, which is so common that it has a shortcut."""

    keeps_factors, _axes = True, [0, 2, 1]

    @classmethod
    def serving(cls, step: StepLike) -> type[Op]:
        return super().serving(step) if len(step.layouts[0].shape) == 2 else Op

    def jvp(self, stacks: Stacks) -> Stacks:
        return {0: stacks[0].mT}

    def vjp_block(self, block: Block) -> Block:
        return block.transposed()


class Part(Move, AlongDim):
    """Each output is a range of the indices on ``dim``."""

    selects = True

    @staticmethod
    def indices(node: Node, output: int, whole: range) -> range:
        """The indices on ``dim`` that an output holds, out of the ``whole`` range of that axis."""
        raise NotImplementedError


class Slice(Part, names="Slice"):
    settings, mixes_other_axes, uniform = (), False, True

    @staticmethod
    def axis(at: Axis) -> int | NoAxis:
        return at.number  # if the sizes agree, it took the whole axis

    @staticmethod
    def indices(node: Node, output: int, whole: range) -> range:
        return whole[_slice(node)]

    def jvp(self, stacks: Stacks) -> Stacks:
        return {0: stacks[0][(*[slice(None)] * self._axis, _slice(self.step.node))]}


def _slice(node: Node) -> slice:
    return slice(option(node, "start"), option(node, "end"), option(node, "step"))


class Select(Part, Reduction, names="Select"):
    uniform = True

    @staticmethod
    def indices(node: Node, output: int, whole: range) -> range:
        return whole[option(node, "index") :][:1]

    def jvp(self, stacks: Stacks) -> Stacks:
        return {0: stacks[0].select(self._axis, option(self.step.node, "index"))}

    def vjp_block(self, block: Block) -> Block | None:
        """The block of ``weights`` from that of ``weights[e]``, as for experts that are stored in one tensor."""
        shape = self.inputs[0].shape
        if len(shape) < 2 or self._axis != 1:
            return None
        return StackedBlock({option(self.step.node, "index") % shape[0]: block}, shape[0])


class Unbind(Part, Reduction, names="Unbind"):
    selects = False

    @staticmethod
    def indices(node: Node, output: int, whole: range) -> range:
        return whole[output : output + 1]

    def jvp(self, stacks: Stacks) -> Stacks:
        return dict(enumerate(stacks[0].unbind(self._axis)))


class Chunks(Part, names="Split SplitWithSizes UnsafeSplit UnsafeSplitWithSizes"):
    @staticmethod
    def indices(node: Node, output: int, whole: range) -> range:
        sizes = option(node, "split_sizes", None) or [option(node, "split_size")] * (output + 1)
        return whole[sum(sizes[:output]) :][: sizes[output]]

    def jvp(self, stacks: Stacks) -> Stacks:
        sizes = [layout.shape[self._axis - 1] for layout in self.outputs]
        return dict(enumerate(stacks[0].split_with_sizes(sizes, self._axis)))


AlongDim.also("Unfold", selects=True, linear=LINEAR, vmap=False)


class Join(Move, AlongDim, names="Cat"):
    """The operands lie one after another along ``dim``."""

    @functools.cached_property
    def _axis(self) -> int:
        return int(option(self.step.node, "dim") % len(self.outputs[0].shape) + 1)

    def jvp(self, stacks: Stacks) -> Stacks | None:
        rank, count = len(self.outputs[0].shape), len(self.step.inputs)
        if len(stacks) < count:  # the node does not tell the sizes of constant operands
            return None
        parts = [stacks[slot] for slot in range(count) if stacks[slot].dim() > rank]
        return self._as_output(torch.cat(parts, self._axis))


class Stack(Join, names="Stack"):
    mixes_other_axes = False

    @staticmethod
    def axis(at: Axis) -> int | NoAxis:
        dim = option(at.step.node, "dim") % at.rank
        return NoAxis.UNKNOWN if at.number == dim else at.number - (at.number > dim)

    def jvp(self, stacks: Stacks) -> Stacks:
        count, some = len(self.step.inputs), next(iter(stacks.values()))
        zeros = torch.zeros_like(some) if len(stacks) < count else some
        return self._as_output(torch.stack([stacks.get(slot, zeros) for slot in range(count)], self._axis))


class ConstantPad(Move, Layered, names="ConstantPadNd reflection_pad1d replication_pad1d"):
    derivatives, settings, uniform, vmap = ConstantPadDerivatives, ("pad",), True, True

    @staticmethod
    def axis(at: Axis) -> int | NoAxis:
        widths = option(at.step.node, "padding", None) or option(at.step.node, "pad")
        return at.kept_if(not any(widths[2 * (at.rank - 1 - at.number) :][:2]))
