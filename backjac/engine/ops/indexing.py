"""Operations that move entries by integers, and lookups in a table."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from backjac import _torch
from backjac._torch import Node, can_save, option, saved
from backjac.derivatives import Derivatives
from backjac.derivatives.embedding import EmbeddingBagDerivatives, EmbeddingDerivatives, IndexedTableDerivatives
from backjac.engine.ops.along import AlongDim
from backjac.engine.ops.layer import INPUT, Binding, Layered, bind_class
from backjac.engine.ops.op import BILINEAR, LINEAR, Axis, NoAxis, Op, StepLike
from backjac.engine.ops.stacks import Stacks, by_column


class Indexer(NamedTuple):
    """The indices of a call, as a map from the whole tensor to the part that is read or written.

    Attributes:
        take: Applies the indices to a tensor, which may lack some of the trailing axes.
        trailing: Given the shape of the whole tensor, the number of its last axes that the indices leave as they are.
    """

    take: Callable[[Tensor], Tensor]
    trailing: Callable[[torch.Size], int]


def advanced(node: Node) -> Indexer:
    """The indexer of ``tensor[indices]``."""
    indices = saved(node, "indices")
    consumed = sum(_axes_consumed(index) for index in indices)
    where = tuple(slice(None) if index is None else index for index in indices)
    return Indexer(lambda tensor: tensor[where], lambda shape: len(shape) - consumed)


def _axes_consumed(index: Tensor | None) -> int:
    return index.dim() if index is not None and index.dtype in (torch.bool, torch.uint8) else 1


def untouched_axes(node: Node) -> int:
    """How many first axes of ``tensor[:, :, indices]`` stay in place. No value is read."""
    if _torch.has_saved_tensor_hooks(node):
        return 0
    given = [position for position, index in enumerate(saved(node, "indices")) if index is not None]
    are_adjacent = given and given[-1] - given[0] < len(given)  # or else their axes move to the front
    return given[0] if are_adjacent else 0


def along_axis(node: Node) -> Indexer | None:
    """The indexer of `index_select`; None for a scalar, or if the node has no index."""
    index, dim = saved(node, "index"), option(node, "dim")
    rank = len(_torch.layouts(node)[0].shape)
    if not rank or index is None:
        return None
    return Indexer(lambda tensor: tensor.index_select(dim % rank, index), lambda shape: rank - 1 - dim % rank)


def by_entry(node: Node) -> Indexer | None:
    """The indexer of `gather`; None if the index is missing, empty or a scalar. One that was expanded picks rows."""
    index, dim = saved(node, "index"), option(node, "dim")
    if index is None or not index.dim() or not index.numel():
        return None
    dim %= index.dim()

    def trailing(shape: torch.Size) -> int:
        axes = range(index.dim() - 1, dim, -1)
        whole = [index.shape[axis] == shape[axis] and (shape[axis] == 1 or not index.stride(axis)) for axis in axes]
        return [*whole, False].index(False)

    return Indexer(lambda tensor: tensor.gather(dim, index[(..., *[0] * (index.dim() - tensor.dim()))]), trailing)


class Indexed(AlongDim):
    """Reads or writes by the indices that ``indexer`` finds on its node."""

    indexer: ClassVar[Callable[[Node], Indexer | None]] = by_entry
    linear = LINEAR


class Read(Indexed, names="Gather"):
    selects = looks_up = True

    @functools.cached_property
    def _indices(self) -> Indexer | None:
        return type(self).indexer(self.step.node)

    def jvp(self, stacks: Stacks) -> Stacks | None:
        return None if self._indices is None else self._as_output(by_column(self._indices.take, stacks[0]))


class IndexSelect(Read, Layered, names="IndexSelect"):
    """``x.index_select(dim, index)``. On the rows of a bare parameter, it is treated as an embedding."""

    indexer = along_axis

    @classmethod
    def settings_reader(cls, node: Node) -> Callable[[Node], Hashable]:
        return lambda node: (_indexes_a_table(node), option(node, "dim"))

    @classmethod
    def binding(cls, step: StepLike) -> Binding | None:
        return _bind_lookup(step, IndexedTableDerivatives) if _indexes_a_table(step.node) else None


class Index(IndexSelect, names="Index"):
    """``x[:, indices]``, which keeps the axes before its indices."""

    indexer, mixes_other_axes = advanced, False

    @staticmethod
    def axis(at: Axis) -> int | NoAxis:
        return at.kept_if(at.number < untouched_axes(at.step.node))

    @classmethod
    def settings_reader(cls, node: Node) -> Callable[[Node], Hashable]:
        return lambda node: (_indexes_a_table(node), untouched_axes(node))


def _indexes_a_table(node: Node) -> bool:
    """Whether the node is ``table[indices]`` or ``table.index_select(0, indices)`` on a bare parameter."""
    table = getattr(node.next_functions[0][0], "variable", None)
    if not isinstance(table, nn.Parameter) or not table.dim() or option(node, "dim", 0) % table.dim():
        return False
    indices, *others = saved(node, "indices") if can_save(node, "indices") else [saved(node, "index")]
    return not others and indices is not None and indices.dtype in (torch.int, torch.long)


class Write(Indexed, names="ScatterAdd"):
    """Adds its second operand into its first, whose entries stay where they are."""

    mixes_other_axes = False

    @staticmethod
    def axis(at: Axis) -> int | NoAxis:
        return AlongDim.axis(at) if at.slot else at.number


Write.also("IndexAdd", indexer=along_axis)
Write.also("IndexReduce", indexer=along_axis, linear=(), vmap=False)
Write.also("ScatterReduce", linear=(), vmap=False)


class Overwrite(Write, names="Scatter"):
    """Replaces entries of its first operand by those of its second, unless its setting ``accumulate`` is true."""

    axis, selects, vmap = staticmethod(AlongDim.axis), True, False


Overwrite.also("IndexCopy", indexer=along_axis)
Overwrite.also("IndexPut IndexPutImpl", indexer=advanced, axis=Op.axis)


class Take(Op, names="Take"):
    """Picks from the flattened tensor, so that a constant decides how many entries come out."""


Take.also("MaskedSelect", moves=True, linear=LINEAR)


class Embedding(Layered, names="Embedding"):
    looks_up, linear, settings = True, LINEAR, ("scale_grad_by_freq", "sparse")

    @classmethod
    def binding(cls, step: StepLike) -> Binding | None:
        return None if option(step.node, "scale_grad_by_freq") else _bind_lookup(step, EmbeddingDerivatives)


class EmbeddingBag(Layered, names="EmbeddingBag embedding_bag_forward_only"):
    looks_up, linear, kinked, needs_class, settings = True, BILINEAR, True, True, Embedding.settings

    @classmethod
    def binding(cls, step: StepLike) -> Binding | None:
        by_frequency = option(step.node, "scale_grad_by_freq")
        return None if by_frequency else bind_class(step, EmbeddingBagDerivatives, {0: "weight", 1: INPUT})


def _bind_lookup(step: StepLike, cls: type[Derivatives]) -> Binding:
    shape, entry = step.layouts[0].shape, step.operands[0][1].layout.shape[1:]
    rows = math.prod(shape[: len(shape) - len(entry)])
    return bind_class(step, cls, {0: "weight"}, (rows, math.prod(entry)), "Embedding")
