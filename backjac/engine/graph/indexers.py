"""What the operations that move entries by integers have in common. See `Rule.indexer`."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from backjac import _torch
from backjac._torch import Node, option, saved


class Indexer(NamedTuple):
    """The indices of a call, as a map from the whole tensor to the part that is read or written.

    Attributes:
        take: That map. It also serves a tensor that lacks some of the trailing axes.
        trailing: From the shape of the whole, how many of its last axes the indices leave as they are.
    """

    take: Callable[[Tensor], Tensor]
    trailing: Callable[[torch.Size], int]


def advanced(node: Node) -> Indexer:
    """``tensor[indices]``."""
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
    """`index_select`."""
    index, dim = saved(node, "index"), option(node, "dim")
    rank = len(_torch.layouts(node)[0].shape)
    if not rank or index is None:
        return None
    return Indexer(lambda tensor: tensor.index_select(dim % rank, index), lambda shape: rank - 1 - dim % rank)


def by_entry(node: Node) -> Indexer | None:
    """`gather`. An index that was expanded along the last axes picks whole rows."""
    index, dim = saved(node, "index"), option(node, "dim")
    if index is None or not index.dim() or not index.numel():
        return None
    dim %= index.dim()

    def trailing(shape: torch.Size) -> int:
        axes = range(index.dim() - 1, dim, -1)
        whole = [index.shape[axis] == shape[axis] and (shape[axis] == 1 or not index.stride(axis)) for axis in axes]
        return [*whole, False].index(False)

    return Indexer(lambda tensor: tensor.gather(dim, index[(..., *[0] * (index.dim() - tensor.dim()))]), trailing)
