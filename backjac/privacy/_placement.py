"""Where the parameters and the samples are: in one process, on the replicas of DDP, or in the shards of FSDP2."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from backjac._fingerprint import checksums
from backjac._ranks import Ranks, ranks_of
from backjac._shards import is_shard, scattered, whole_zeros
from backjac._torch import fsdp
from backjac._torch.runtime import is_data_parallel
from backjac.errors import UnsupportedError

T = TypeVar("T")


class Placement:
    """How the ``parameters`` that one step trains, and its samples, are spread over the ranks.

    Attributes:
        model: The user's model, unwrapped. ``wrapper`` is what was passed, which may be its DDP.
        names: Each parameter's name, for messages.
    """

    def __init__(self, model: nn.Module, group: dist.ProcessGroup | None, micro_batch_size: int) -> None:
        self.wrapper = model
        self._ranks = ranks_of(model, group)
        self.micro_batch_size = micro_batch_size
        self.model: nn.Module = model.module if isinstance(model, DistributedDataParallel) else model
        self.is_sharded = bool(fsdp.sharded_parameters([self.model]))
        if not self.is_sharded:
            fsdp.refuse_sharded(self.model)
        if any(map(is_data_parallel, model.modules())):
            raise UnsupportedError("Private training cannot use nn.DataParallel. Use DistributedDataParallel.")
        self.parameters: Sequence[Tensor] = ()
        self.names: dict[Tensor, str] = {}
        self.devices: list[torch.device] = []

    @property
    def ranks(self) -> Ranks:
        return self._ranks.on(self.devices[0])

    @property
    def has_values(self) -> bool:
        return self.devices[0].type != "meta"

    def micro_batches(self, indices: list[int]) -> list[list[int]]:
        """This rank's part of ``indices``, in micro-batches. All ranks get as many, and the last may be empty."""
        rank, size, width = self._ranks.rank, self._ranks.size, self.micro_batch_size * self._ranks.size
        return [indices[start : start + width][rank::size] for start in range(0, len(indices), width)]

    @contextlib.contextmanager
    def step(self, parameters: Sequence[Tensor]) -> Iterator[None]:
        """The block of one step on ``parameters``. DDP is bypassed, since ranks make different numbers of passes."""
        fsdp.reshard(self.model)
        named: dict[Tensor, str] = {parameter: name for name, parameter in self.model.named_parameters()}
        self.parameters, self.names = parameters, {p: named.get(p, f"#{i}") for i, p in enumerate(parameters)}
        self.devices = list(dict.fromkeys(parameter.device for parameter in (*parameters, *named)))
        with contextlib.ExitStack() as stack:
            if self.wrapper is not self.model:
                vars(self.wrapper)["forward"] = self.model
                stack.callback(vars(self.wrapper).pop, "forward")
            if self.is_sharded:
                stack.callback(self.model.zero_grad)  # FSDP has put the gradients there without clipping
                stack.callback(fsdp.reshard, self.model)
            yield

    def require_alike(self, settings: object) -> None:
        """Raise unless all ranks have the same ``settings`` and parameters, as they must to pool their gradients."""
        whole = [p for p in self.parameters if not (is_shard(p) or p.is_meta)] if self.ranks.size > 1 else []
        first, *others = self.ranks.gather((settings, self.micro_batch_size, checksums(whole)))
        if any(each != first for each in others):
            raise ValueError(
                "The ranks differ in their parameters, their settings, the steps taken or the length of the data set. "
                "Give each the whole data set and the same model, or pass group= for ranks that train apart."
            )

    # ---- FSDP, whose ranks must make the same passes ----

    def of_shards(self, value: T) -> list[T]:
        """Under FSDP, where all ranks must decide alike, every rank's value. Otherwise ``[value]``."""
        return self.ranks.gather(value) if self.is_sharded else [value]

    def shards_together(self) -> contextlib.AbstractContextManager[None]:
        """Under FSDP, a block in which all ranks raise if one does. Otherwise it does nothing."""
        return self.ranks.together() if self.is_sharded else contextlib.nullcontext()

    def leaves(self) -> dict[Tensor, Tensor]:
        """A map from each leaf of the graph to the parameter that it stands for. Call it after a forward pass."""
        leaf_of = dict(fsdp.sharded_parameters([self.model]).values()) if self.is_sharded else {}
        return {leaf_of.get(parameter, parameter): parameter for parameter in self.parameters}

    def scattered(self, parameter: Any, value: Tensor) -> Tensor:
        """This rank's shard of the sum of all ranks' values if the parameter is sharded, and otherwise ``value``."""
        return scattered(value, parameter) if is_shard(parameter) else value

    def stored(self, values: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        """Lay out whole values as their parameters are stored, by `scattered`. A missing value counts as zero."""
        return {p: self.scattered(p, values.pop(p) if p in values else whole_zeros(p)) for p in self.parameters}

    def pooled(self, values: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        """Sum `stored` values over the ranks. Sharded ones are sums already."""
        whole = [parameter for parameter in self.parameters if not is_shard(parameter)]
        return values | dict(zip(whole, self.ranks.sum([values[parameter] for parameter in whole])))
