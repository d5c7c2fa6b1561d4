"""The Jacobian of a residual tensor, by the cheapest sweeps that are right for it."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from backjac._memory import require_room
from backjac.blocks import Block
from backjac.engine import Linearization, SampleIndex, SampleJacobian, columns_per_chunk, without_autocast
from backjac.errors import CoupledSamplesError, NonFiniteError, SlowPathWarning

_PROOF_COST = 16  # proving that samples are independent costs about as much as sweeping this many columns


class ResidualJacobian:
    """The Jacobian J ``[M, P]`` of the flat residual by the flat parameters. Results are in float64.

    If axis 0 of the residual holds independent samples, one column for each entry of a sample yields all rows.
    Otherwise it takes a column for each parameter (forward) or for each residual (backward).

    Attributes:
        shape: M and P.
        eps: The rounding unit of float64 if the residual and all parameters are float64, and otherwise of float32.
    """

    def __init__(self, residual: Tensor, parameters: Sequence[Tensor]) -> None:
        self._residual, self._parameters = residual, parameters
        self.sizes = [parameter.numel() for parameter in parameters]
        self.shape = residual.numel(), sum(self.sizes)
        is_double = all(tensor.dtype == torch.float64 for tensor in (residual, *parameters))
        self.eps = torch.finfo(torch.float64 if is_double else torch.float32).eps
        self._backward = Linearization([self._residual], parameters)
        self._backward.graph.check_intact()
        self._by_sample = self._sample_jacobian()
        self._dense: Tensor | None = None

    @property
    def is_connected(self) -> bool:
        """Whether the residual was computed from any of the parameters."""
        return any(self._backward.graph.targets)

    @torch.no_grad()
    @without_autocast()
    def dense(self) -> Tensor:
        """J as a matrix ``[M, P]``, which is formed once."""
        if self._dense is None:
            self._require_room("Jacobian", *self.shape)
            self._dense = self._from_blocks(self._by_sample) if self._by_sample else self._from_sweeps()
        return self._dense

    def kernels(self) -> Iterator[tuple[int, Tensor]]:
        """The index of each parameter, with its term ``[M, M]`` of J Jᵀ. Layers keep their Jacobians factored."""
        self._require_room("kernel", self.shape[0], self.shape[0])
        if self._by_sample is None:
            yield from enumerate(part @ part.mT for part in self.dense().split_with_sizes(self.sizes, 1))
            return
        for index, block in self._blocks(self._by_sample, range(self._width)):
            yield index, rearrange(block.gram(block), "v n w m -> (n v) (m w)").to(self._residual.device, torch.float64)

    @torch.no_grad()
    @without_autocast()
    def vjp(self, vector: Tensor) -> Tensor:
        """Jᵀ vector."""
        if self._dense is not None:
            return vector @ self._dense
        return self._vjps(vector[None])[0]

    @property
    def _width(self) -> int:
        """The number of residuals for each sample."""
        return self._residual.shape[1:].numel()

    def _sample_jacobian(self) -> SampleJacobian | None:
        if min(self.shape) <= _PROOF_COST + self._width:
            return None
        outputs = [(self._residual, SampleIndex.along(self._residual.shape, 0))]
        try:
            jacobian = SampleJacobian(outputs, {str(index): p for index, p in enumerate(self._parameters)})
        except (CoupledSamplesError, NonFiniteError):  # plain sweeps need no proof, and give the same matrix
            return None
        is_slow = bool(jacobian.plan.routing.last_resorts)
        return None if is_slow and self.shape[1] <= self.shape[0] else jacobian

    def _blocks(self, jacobian: SampleJacobian, columns: range) -> list[tuple[int, Block]]:
        residual = self._residual
        units = self._units(columns, self._width).to(residual).view(len(columns), 1, *residual.shape[1:])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SlowPathWarning)  # it was chosen as the fastest way there is
            return [(int(name), block) for name, block in jacobian.blocks([units.expand(-1, *residual.shape)])]

    def _from_blocks(self, jacobian: SampleJacobian) -> Tensor:
        result = self._residual.new_empty(jacobian.samples, self._width, self.shape[1], dtype=torch.float64)
        for columns in _chunks(self._width, jacobian.chunk_size):
            parts = result[:, columns.start : columns.stop].transpose(0, 1).split_with_sizes(self.sizes, 2)
            for index, block in self._blocks(jacobian, columns):
                parts[index].copy_(block.dense().reshape(parts[index].shape))
        return result.view(self.shape)

    def _from_sweeps(self) -> Tensor:
        rows, columns = self.shape
        size = columns_per_chunk(self._backward.graph)
        if columns < rows:
            try:
                forward = Linearization([self._residual], self._parameters, plain=True)
                return torch.cat([self._jvps(forward, self._units(c, columns)) for c in _chunks(columns, size)]).mT
            except NotImplementedError:  # an operation has no forward derivative; backward sweeps give the same matrix
                pass
        return torch.cat([self._vjps(self._units(chunk, rows)) for chunk in _chunks(rows, size)])

    def _jvps(self, forward: Linearization, vectors: Tensor) -> Tensor:
        parts = zip(vectors.split_with_sizes(self.sizes, 1), self._parameters)
        (stack,) = forward.jvp([part.to(p).reshape(len(vectors), *p.shape) for part, p in parts])
        return _rows(stack, self.shape[0], vectors)

    def _vjps(self, vectors: Tensor) -> Tensor:
        stacks = self._backward.vjp([vectors.to(self._residual).view(len(vectors), *self._residual.shape)])
        return torch.cat([_rows(stack, size, vectors) for stack, size in zip(stacks, self.sizes)], 1)

    def _units(self, rows: range, size: int) -> Tensor:
        """The given ``rows`` of the identity matrix of this ``size``."""
        return F.one_hot(torch.arange(rows.start, rows.stop, device=self._residual.device), size).double()

    def _require_room(self, what: str, rows: int, columns: int) -> None:
        remedy = "Fit fewer residuals in each step, or use HessianFree, which forms no matrix."
        require_room(8 * rows * columns, self._residual.device, f"The {rows} x {columns} {what}", remedy)


def _chunks(count: int, size: int) -> list[range]:
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


def _rows(stack: Tensor | None, size: int, like: Tensor) -> Tensor:
    return like.new_zeros(len(like), size) if stack is None else stack.to_dense().reshape(len(like), size).to(like)
