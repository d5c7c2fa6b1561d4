"""Under FSDP, what is computed from a whole layer, such as its Kronecker factors, is held by one rank alone."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from torch import Tensor, nn

from backjac._ranks import Ranks, deal
from backjac._shards import scattered, whole_tensor

T = TypeVar("T")


class Owners:
    """The rank that owns each parameter. By default there is this one alone, which owns all, and nothing is sent.

    Args:
        ranks: The ranks that a model is sharded over. All of them make the same calls.
        modules: That model's modules. The parameters of one module have one owner.
    """

    def __init__(self, ranks: Ranks | None = None, modules: Iterable[nn.Module] = ()) -> None:
        self.ranks, self.is_sharded = ranks or Ranks(), ranks is not None
        self._owners: dict[Tensor, int] = {}
        self._loads = {is_trained: [0.0] * self.ranks.size for is_trained in (False, True)}
        self._layers: dict[Tensor, list[Tensor]] = {}
        for module in modules:
            layer = list({tied: None for p in module.parameters(recurse=False) for tied in self._layers.get(p, [p])})
            self._layers.update(dict.fromkeys(layer, layer))

    def add(self, parameters: Iterable[Tensor], size_of: Callable[[Tensor], int]) -> None:
        """Give each new layer an owner, balancing their sizes. Frozen ones count apart, as they may take no room."""
        new = {id(layer): layer for p in parameters if p not in self._owners and (layer := self._layers.get(p))}
        for is_trained, loads in self._loads.items():
            layers = [layer for layer in new.values() if any(p.requires_grad for p in layer) == is_trained]
            for layer, rank in zip(layers, deal([sum(map(size_of, layer)) for layer in layers], loads)):
                self._owners.update(dict.fromkeys(layer, rank))

    def of(self, parameter: Tensor) -> int:
        """The rank that owns the parameter."""
        return self._owners.get(parameter, 0)

    def owns(self, parameter: Tensor) -> bool:
        """Whether this rank owns the parameter."""
        return self.of(parameter) == self.ranks.rank

    def total(self, number: float) -> float:
        """The sum of a number over the ranks, which turns a sum over this rank's layers into one over all."""
        return sum(self.ranks.gather(number))

    def any(self, holds: bool) -> bool:
        """Whether ``holds`` is true on any rank."""
        return any(self.ranks.gather(holds))

    def gathered(self, parameters: Iterable[Tensor], shards: Sequence[Tensor]) -> Sequence[Tensor]:
        """Gather each parameter's sharded value. Its owner gets the whole tensor, and other ranks an empty one."""
        if not self.is_sharded:
            return shards
        return [each if self.owns(p) else each.new_empty(0) for p, each in zip(parameters, map(whole_tensor, shards))]

    def scattered(self, parameters: Iterable[Tensor], values: Sequence[Tensor]) -> Sequence[Tensor]:
        """Undo `gathered`."""
        if not self.is_sharded:
            return values
        return [scattered(each if self.owns(p) else each.new_zeros(p.shape), p) for p, each in zip(parameters, values)]
