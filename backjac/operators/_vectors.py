"""The vectors that an operator acts on: flat, or as one tensor for each parameter."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from backjac._memory import empty, working_bytes
from backjac._random import seed_from
from backjac.blocks.cost import PANEL_CHUNKS, slices
from backjac.losses.hessians import random_signs

Vector = Tensor | Sequence[Tensor]
Stacks = list[Tensor]  #: ``[V, *p.shape]`` for each parameter


class VectorSpace:
    """Knows the parameters' shapes, dtype and devices, and converts vectors between their forms."""

    def _describe(self, shapes: Mapping[str, Sequence[int]], tensors: Sequence[Tensor]) -> None:
        """Set the attributes, given a tensor on each parameter's device and in its dtype."""
        self.shapes = {name: torch.Size(shape) for name, shape in shapes.items()}
        self._sizes = [shape.numel() for shape in self.shapes.values()]
        self._devices = [t.device for t in tensors]
        self.shape, self.device = (sum(self._sizes), sum(self._sizes)), tensors[0].device
        self.dtype = torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32

    def _rows(self, vector: Tensor) -> Tensor:
        """``[V, P]``, from a vector or from columns."""
        if vector.dim() not in (1, 2) or len(vector) != self.shape[0] or not vector.numel():
            size = self.shape[0]
            raise ValueError(f"Expected a vector [{size}] or a matrix [{size}, K], but got {list(vector.shape)}.")
        return _real(vector[None] if vector.dim() == 1 else vector.mT).to(self.device, self.dtype)

    def _stacks(self, vector: Vector) -> Stacks:
        if isinstance(vector, Tensor):
            return self._split(self._rows(vector).contiguous())
        if not isinstance(vector, Sequence) or not all(isinstance(part, Tensor) for part in vector):
            raise TypeError("Expected a tensor, or a list with a tensor for each parameter. For NumPy use to_scipy().")
        if len(vector) != len(self.shapes):
            raise ValueError(f"Expected a tensor for each of {len(self.shapes)} parameters, but got {len(vector)}.")
        for part, (name, shape) in zip(vector, self.shapes.items()):
            if part.shape != shape:
                raise ValueError(f"Parameter '{name}' has shape {list(shape)}, but its tensor has {list(part.shape)}.")
        return self._placed([part.unsqueeze(0) for part in vector])

    def _split(self, rows: Tensor) -> Stacks:
        """From ``[V, P]``."""
        count, parts = len(rows), zip(rows.split_with_sizes(self._sizes, 1), self.shapes.values())
        return self._placed([part.reshape(count, *shape) for part, shape in parts])

    def _joined(self, stacks: Stacks) -> Tensor:
        """``[V, P]``."""
        rows = empty((len(stacks[0]), self.shape[0]), stacks[0].new_empty(0, dtype=self.dtype, device=self.device))
        for part, stack in zip(rows.split_with_sizes(self._sizes, 1), stacks):
            part.view(stack.shape).copy_(stack)
        return rows

    def _placed(self, stacks: Stacks) -> Stacks:
        if all(stack.dtype == self.dtype and stack.device == device for stack, device in zip(stacks, self._devices)):
            return stacks
        return [_real(stack).to(device, self.dtype) for stack, device in zip(stacks, self._devices)]

    def _shifts(self, dampings: Tensor) -> Tensor:
        """``[P]``: what is added to the diagonal, from one damping or one for each parameter."""
        dampings = dampings.to(self.device, self.dtype)
        if len(dampings) == 1:
            return dampings.expand(self.shape[0])
        return dampings.repeat_interleave(torch.tensor(self._sizes, device=self.device))

    # Random vectors.

    def _generator(self, source: torch.Generator | None) -> torch.Generator:
        """One on this operator's device, wherever the source is."""
        return torch.Generator(self.device).manual_seed(seed_from(source))

    def _probes(self, count: int, source: torch.Generator | None) -> Iterator[Tensor]:
        """``count`` vectors of random signs, as many at a time as an iteration can hold."""
        generator, like = self._generator(source), torch.empty(0, dtype=self.dtype, device=self.device)
        for rows in slices(count, max(1, self._rows_per_panel() // 4)):
            yield random_signs((rows.stop - rows.start, self.shape[0]), like, generator)

    def _rows_per_panel(self) -> int:
        return PANEL_CHUNKS * working_bytes(self.device) // max(1, self.shape[0] * self.dtype.itemsize)


def _real(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        raise TypeError("The vector is complex, and the operator real. Pass its real and imaginary parts in turn.")
    return tensor
