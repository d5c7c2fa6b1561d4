"""A square root of a loss Hessian, and that of one term in closed form."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from backjac._torch import Edge, Layout, layout_of
from backjac.engine.samples.coordinates import Coordinates
from backjac.engine.samples.sample_index import NOBODY, SampleIndex
from backjac.errors import CoupledSamplesError
from backjac.losses.hessians import LossHessian, RecomputedHessian

EdgeStacks = dict[Edge, Tensor]


class Root(ABC):
    """One S of H = Σ ± S Sᵀ, with its ``sign``. It has ``count`` columns, which span the tensors in ``owners``."""

    owners: dict[Edge, SampleIndex]
    count: int
    sign: int
    is_recomputed = False  #: whether it holds nothing large, and makes its one tensor's stacks from a checkpoint

    @abstractmethod
    def columns(self, start: int, stop: int) -> EdgeStacks:
        """Columns ``start`` to ``stop`` of S, as ``[stop - start, *shape]`` for each tensor."""

    @abstractmethod
    def sample(self, generator: torch.Generator | None) -> EdgeStacks:
        """``[1, *shape]`` for each tensor: a random s with E[s sᵀ] = S Sᵀ."""

    def weighted_samples(self) -> Tensor:
        """``[N]``: whether each sample has any curvature here. The random state stays as it is."""
        stacks = self.sample(torch.Generator().manual_seed(0))
        return samples_with_entries(stacks.values(), [self.owners[edge] for edge in stacks])


def summed(stacks: Iterable[tuple[Edge, Tensor]]) -> EdgeStacks:
    """The sum of the stacks that are given for each edge."""
    total: EdgeStacks = {}
    for edge, stack in stacks:
        total[edge] = total[edge] + stack if edge in total else stack
    return total


def samples_with_entries(stacks: Iterable[Tensor | None], owners: Sequence[SampleIndex]) -> Tensor:
    """``[N]``, on the CPU: whether a sample owns an entry of these stacks that is not zero."""
    found = torch.zeros(owners[0].samples, dtype=torch.bool, device="cpu")
    for stack, each in zip(stacks, owners):
        if stack is not None and stack.numel():
            values = Coordinates(Layout(stack.shape[1:], stack.dtype, stack.device), each).gather(stack)
            found |= True if stack.is_meta else values.any((0, 2)).cpu()
    return found


class TermRoot(Root):
    """The root of one closed-form term. Each of a sample's blocks, one per token or pixel, gets columns of its own."""

    def __init__(self, edge: Edge, hessian: LossHessian, owners: SampleIndex, sign: int = 1) -> None:
        self._edge, self._hessian, self.owners, self.sign = edge, hessian, {edge: owners}, sign
        weights, self.is_recomputed = hessian.weights, isinstance(hessian, RecomputedHessian)
        self._block_owners = _block_owners(owners, layout_of(edge), hessian.axis)
        self._table = self._block_owners.table(weights.numel(), weights.device)
        self.count = self._table.shape[1] * hessian.rank

    def columns(self, start: int, stop: int) -> EdgeStacks:
        hessian, weights = self._hessian, self._hessian.weights
        index = torch.arange(start, stop, device=weights.device)
        stack = hessian.root(index % hessian.rank)
        if self._table.shape[1] > 1:
            chosen = torch.zeros(len(index), weights.numel() + 1, dtype=torch.bool, device=weights.device)
            chosen.scatter_(1, self._table[:, index // hessian.rank].T % (weights.numel() + 1), True)
            stack = torch.where(chosen[:, :-1].reshape(len(index), *weights.shape), stack, 0)
        return {self._edge: stack}

    def sample(self, generator: torch.Generator | None) -> EdgeStacks:
        return {self._edge: self._hessian.sample(generator)[None]}

    def weighted_samples(self) -> Tensor:
        weights, owners = self._hessian.weights, self._block_owners
        if owners.ids is None and (weights.is_meta or weights.all()):  # as in most passes
            return torch.ones(owners.samples, dtype=torch.bool, device="cpu")
        return samples_with_entries([weights[None]], [owners])


def _block_owners(owners: SampleIndex, layout: Layout, axis: int | None) -> SampleIndex:
    """The owners of the lines along ``axis``, in row-major order of the other axes."""
    if axis is None or owners.samples == 1:
        return owners
    sample_axis = owners.axis(layout.shape)
    if sample_axis not in (None, axis):
        lines = *layout.shape[:axis], 1, *layout.shape[axis + 1 :]
        return owners.moved(layout.shape, sample_axis, lines, sample_axis)
    owner = owners.each(layout.shape, layout.device)
    if ((owner != owner.amax(axis, keepdim=True)) & (owner != NOBODY)).any():
        raise coupled_loss("a softmax across the batch")
    return SampleIndex(owners.samples, 1, owner.amax(axis).flatten())


def coupled_loss(operation: str | None) -> CoupledSamplesError:
    where = f" through {operation}" if operation else ""
    return CoupledSamplesError(
        f"The loss couples the samples{where}, so its curvature is no sum over samples. Make rows that belong "
        "together, such as a preference pair, one sample with backjac.per_sample(outputs, ids). Write a squared norm "
        "as x.square().sum(). For any other loss, use backjac.operators.GGN or Hessian."
    )
