"""The columns of a sweep: which entries they stand for, how many go at once, and where their results land."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from backjac import _progress
from backjac._checks import check_count
from backjac._memory import empty, require_room
from backjac._messages import shown
from backjac.blocks.cost import slices
from backjac.engine import Graph, require_differentiable, without_autocast

Outputs = int | slice | Sequence[int] | Tensor | None
Product = Callable[[Tensor], Tensor | None]  #: a linear map on stacks; None stands for zeros


class Entries:
    """Chosen entries of ``tensor``, as indices into its flattened axes; with ``batched``, into those of each sample.

    Attributes:
        shape: The entries' axes in a result: the tensor's own, ``[K]`` for K chosen ones, or none for a single index.
    """

    def __init__(self, tensor: Tensor, batched: bool, chosen: Outputs = None) -> None:
        start = 1 if batched else 0
        self._tensor, self._leading, self.shape = tensor, tensor.shape[:start], tensor.shape[start:]
        self._size, self._indices = self.shape.numel(), None
        if chosen is not None:
            indices = _indices(chosen, self._size)
            self.shape, self._indices = indices.shape, indices.flatten().to(tensor.device)

    def __len__(self) -> int:
        return self.shape.numel()

    def basis(self, columns: slice) -> Tensor:
        """``[V, *tensor.shape]``: the unit vectors of the entries in ``columns``, the same for every sample."""
        part = range(len(self))[columns]
        stack = self._tensor.new_zeros(len(part), self._leading.numel(), self._size, layout=torch.strided)
        if self._indices is None:
            stack.diagonal(part.start, 0, 2).fill_(1)
        else:
            stack.scatter_(2, self._indices[columns, None, None].expand(-1, stack.shape[1], 1), 1)
        return stack.view(len(part), *self._tensor.shape)

    def pick(self, stack: Tensor) -> Tensor:
        """``[V, *tensor.shape] -> [V, N, K]``: select the chosen entries. Without ``batched``, it gives ``[V, K]``."""
        flat = stack.reshape(len(stack), *self._leading, self._size)
        return flat if self._indices is None else flat.index_select(-1, self._indices)

    def place(self, stack: Tensor) -> Tensor:
        """The transpose of `pick`."""
        if self._indices is None:
            return stack
        flat = stack.reshape(len(stack), *self._leading, len(self))
        placed = flat.new_zeros(*flat.shape[:-1], self._size).index_add(-1, self._indices, flat)
        return placed.view(len(stack), *self._tensor.shape)


def _indices(chosen: int | slice | Sequence[int] | Tensor, size: int) -> Tensor:
    if isinstance(chosen, slice):
        steps = range(size)[chosen]
        return steps.start + steps.step * torch.arange(len(steps), device="cpu")
    indices = torch.as_tensor(chosen, device="cpu")
    is_integer = not (indices.is_floating_point() or indices.is_complex() or indices.dtype == torch.bool)
    if indices.dim() > 1 or (indices.numel() and not is_integer):
        raise TypeError(
            "outputs= takes indices into the flattened output: an integer, a slice, or a list or 1-D tensor of "
            f"integers, but got {shown(chosen)}."
        )
    indices = indices.long()
    outside = indices[(indices < -size) | (indices >= size)]
    if len(outside):
        raise IndexError(f"outputs= has the index {int(outside[0])}, but the flattened output has {size} entries.")
    return torch.where(indices < 0, indices + size, indices)


@dataclass(frozen=True)
class Sweeps:
    """The options that all Jacobian functions share, and the ``name`` of the function that was called."""

    name: str
    chunk_size: int | None
    create_graph: bool
    progress: bool | None

    def __post_init__(self) -> None:
        if self.chunk_size is not None:
            check_count("chunk_size", self.chunk_size)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """A context with grad mode set to ``create_graph``, and without autocast or inference mode."""
        with torch.inference_mode(False), torch.set_grad_enabled(self.create_graph), without_autocast():
            yield

    def check(self, graph: Graph) -> None:
        """With ``create_graph``, raise if the graph's products cannot be differentiated."""
        if self.create_graph:
            require_differentiable(graph)

    def chunks(self, columns: int, default: int) -> Iterable[slice]:
        return _progress.progress(slices(columns, self.chunk_size or default), self.progress, self.name)

    def fill(self, target: Tensor, product: Product, vectors: Callable[[slice], Tensor], default: int) -> None:
        """Set ``target[columns]`` to ``product(vectors(columns))``, chunk by chunk. ``target`` may be a view."""
        for columns in self.chunks(len(target), default):
            write(target[columns], product(vectors(columns)))


def write(target: Tensor, stack: Tensor | None) -> None:
    """Copy ``stack`` into ``target``, or fill that with zeros if ``stack`` is None."""
    if stack is None:
        target.zero_()
    else:
        target.copy_(stack)


def allocate(shapes: Sequence[Sequence[int]], likes: Sequence[Tensor], what: str, remedy: str) -> list[Tensor]:
    """Uninitialised results of these shapes, with the dtypes and devices of ``likes``. Raises if they cannot fit."""
    n_bytes = sum(math.prod(shape) * like.element_size() for shape, like in zip(shapes, likes))
    require_room(n_bytes, likes[0].device, what, remedy)
    return [empty(shape, like) for shape, like in zip(shapes, likes)]
