"""The communication of the optimizers: among the replicas of DDP, or among the owners of an FSDP model's layers."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from backjac import _ranks
from backjac._owners import Owners
from backjac._shards import Gathering, is_shard, own_shards
from backjac._torch import fsdp
from backjac.blocks.algebra import wide_dtype
from backjac.errors import UnsupportedError
from backjac.optim._base import State
from backjac.optim._checkpoints import copied

Sums = dict[Tensor | None, list[Tensor]]
"""Measurements that add up over batches and ranks, by parameter. None stands for the loss itself."""

_MAX_SUMMANDS = 4  # for one key: K-FAC's counts, two factors and squares


class Ranks(_ranks.Ranks):
    """The processes that train one model."""

    def mean(self, tensor: Tensor) -> Tensor:
        """The mean over the ranks."""
        return self.sum([tensor])[0] / self.size

    def pool(self, sums: Sums, likes: Mapping[Tensor | None, Tensor]) -> Sums:
        """Add up measurements, although a rank lacks those of the parameters that its batch did not reach.

        Args:
            sums: At most `_MAX_SUMMANDS` vectors or matrices for each key.
            likes: For every key, in the same order on all ranks, a tensor on the device of its measurements, whose
                `wide_dtype` they have.
        """
        if self.size == 1:
            return sums
        mine = torch.zeros(self.size, len(likes), _MAX_SUMMANDS, 2, dtype=torch.long, device="cpu")
        for index, key in enumerate(likes):
            if tensors := sums.get(key):
                mine[self.rank, index, : len(tensors)] = mine.new_tensor([[*each.shape, 0][:2] for each in tensors])
        tables = self.sum([mine.to(next(iter(likes.values())).device)])[0].transpose(0, 1).tolist()
        pooled = {}
        for (key, like), table in zip(likes.items(), tables):
            layout = max(table)
            shapes = [[size for size in sizes if size] for sizes in layout if sizes[0]]
            if shapes:
                zeros = (like.new_zeros(shape, dtype=wide_dtype(like.dtype)) for shape in shapes)
                pooled[key] = sums[key] if table[self.rank] == layout else list(zeros)
        totals = iter(self.sum([tensor for tensors in pooled.values() for tensor in tensors]))
        return {key: [next(totals) for _ in tensors] for key, tensors in pooled.items()}

    def share_out(self, costs: Sequence[float]) -> list[bool]:
        """Divide jobs with these costs among the ranks. Returns for each job whether this rank does it."""
        return [rank == self.rank for rank in _ranks.deal(costs, [0.0] * self.size)]


class StateOwners(Owners):
    """Under FSDP, a layer's owner holds its state, gets its whole gradient and computes its step.

    Every rank runs the whole chain. For another's layer it has vectors with no entries, and the `outline` of the state.
    """

    ranks: Ranks

    def __init__(self, model: nn.Module | None = None) -> None:
        self.units = fsdp.units_of([model] if model is not None else [])
        if model is not None and self.units:
            fsdp.reshard(model)
            super().__init__(Ranks(Gathering([model]).group(), self.units[0].device), model.modules())
        else:
            super().__init__()

    def can_own(self, parameter: Any) -> bool:
        """Whether FSDP has sharded the parameter over all the ranks."""
        return is_shard(parameter) and parameter in self._layers and parameter.device_mesh.size() == self.ranks.size

    @property
    def divisor(self) -> float:
        """What FSDP divides the sum of the ranks' gradients by."""
        divisor, *others = {unit.divisor for unit in self.units} or {1.0}
        if others:
            raise UnsupportedError("The modules differ in their set_gradient_divide_factor. Give all the same one.")
        return divisor

    def pool(self, parameter: Tensor, summands: list[Tensor]) -> list[Tensor] | None:
        """Sum a parameter's summands over the ranks. Returns the total on its owner, else ``[]``; None if empty."""
        total = self.ranks.pool({parameter: summands}, {parameter: own_shards([parameter])[0]}).get(parameter)
        return total if total is None or self.owns(parameter) else []

    def publish(self, states: Mapping[Tensor, State]) -> None:
        """Send the `outline` of each state that this rank owns to the other ranks, and receive theirs."""
        if not self.is_sharded:
            return
        parameters = list(self._owners)
        own = {index: outline(states[p]) for index, p in enumerate(parameters) if p in states and self.owns(p)}
        for outlines in self.ranks.each(own, parameters[0].device):
            for index, state in outlines.items() if outlines is not own else ():
                states[parameters[index]].clear()
                states[parameters[index]].update(state)


def outline(state: State) -> State:
    """What other ranks keep of a layer's state: empty vectors, and meta tensors for the curvature, which is in lists.

    EKFAC's bases stay, since each rank measures its own samples in them.
    """
    outlined = {name: copied(value, lambda tensor: tensor.to("meta")) for name, value in state.items()}
    outlined.update({name: value.new_empty(0) for name, value in state.items() if isinstance(value, Tensor)})
    return outlined | {name: value for name, value in state.items() if name == "bases"}


class RankSearch:
    """Finds the ranks that train a model.

    The model may be the module inside a `DistributedDataParallel`. Unless that wrapper is found, the ranks would drift
    apart in silence. So until the first step, every module that is called is looked at.

    Attributes:
        ranks: The ranks found so far, or else this process alone.
    """

    def __init__(self, model: nn.Module, parameters: Callable[[], Sequence[Tensor]]) -> None:
        found, this = ranks_among(model.modules(), parameters()), weakref.proxy(self)
        self.ranks, self._was_distributed = found or Ranks(), _ranks.is_distributed()
        self._unhook: Callable[[], object] | None = None

        def notice(module: nn.Module, _: object) -> None:
            this.ranks = ranks_among([module], parameters()) or this.ranks

        if self._was_distributed and not found:
            self._unhook = weakref.finalize(self, register_module_forward_pre_hook(notice).remove)

    def stop(self) -> None:
        """Look no further. This also happens when the search is deleted."""
        if self._unhook is not None:
            self._unhook()

    def settled(self, optimizer: str) -> Ranks:
        """End the search and return the ranks. ``optimizer`` is the name to use in an error."""
        self.stop()
        if _ranks.is_distributed() and not self._was_distributed:
            raise UnsupportedError(
                f"{optimizer} was built before init_process_group, so it cannot tell which ranks share its model. "
                "Build it afterwards."
            )
        return self.ranks


def ranks_among(modules: Iterable[nn.Module], parameters: Sequence[Tensor]) -> Ranks | None:
    """The ranks of the first `DistributedDataParallel` among ``modules`` that has any of the parameters, or None."""
    for module in modules:
        if isinstance(module, DistributedDataParallel) and set(module.parameters()) & set(parameters):
            return Ranks(module.process_group, parameters[0].device)
    return None
