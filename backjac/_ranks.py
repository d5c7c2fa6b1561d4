"""Communication between the processes of `torch.distributed`."""

from __future__ import annotations

import contextlib
import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

T = TypeVar("T")


class Ranks:
    """The processes that share one model. With no group it is this one alone, and nothing is sent.

    NCCL sends Python objects from the current device, which is the first unless the user has set it. So they are sent
    from ``device``, that of the model.
    """

    def __init__(self, group: dist.ProcessGroup | None = None, device: torch.device | None = None) -> None:
        self.group, self.device = group, device
        self.rank, self.size = (0, 1) if group is None else (dist.get_rank(group), dist.get_world_size(group))

    def on(self, device: torch.device) -> Ranks:
        """The same ranks, sending their messages from ``device``."""
        return Ranks(self.group, device)

    def sum(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Each tensor's sum over the ranks, in one message for each device and dtype."""
        totals = list(tensors)
        if self.size == 1:
            return totals
        buckets = defaultdict(list)
        for index, tensor in enumerate(tensors):
            buckets[tensor.device, tensor.dtype].append(index)
        for indices in buckets.values():
            flat = torch.cat([tensors[index].flatten() for index in indices])
            dist.all_reduce(flat, group=self.group)
            for index, part in zip(indices, flat.split_with_sizes([tensors[index].numel() for index in indices])):
                totals[index] = part.view(tensors[index].shape).clone()
        return totals

    def gather(self, value: T) -> list[T]:
        """Every rank's small Python value, in the order of the ranks."""
        values = [value] * self.size
        if self.size > 1:
            with _current(self.device):
                dist.all_gather_object(values, value, group=self.group)
        return values

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If a rank raises in the block, all raise the error of the first that did, so that none is left waiting."""
        own = None
        try:
            yield
        except (RuntimeError, ValueError, TypeError, LookupError, OSError) as error:
            own = error
        errors = self.gather(own)
        errors[self.rank] = own  # with its traceback and its cause, which a copy lacks
        try:
            if any(errors):
                raise next(filter(None, errors))
        finally:
            del own, errors  # or a cycle through the traceback would keep the graph

    def broadcast(self, value: T, rank: int, device: torch.device | None) -> T:
        """Send ``value`` from ``rank`` to all ranks, and return it. Its tensors arrive on ``device``."""
        if self.size == 1:
            return value
        packed = io.BytesIO()
        if rank == self.rank:
            torch.save(value, packed)
        message = [packed.getvalue()]
        with _current(device):
            dist.broadcast_object_list(message, group=self.group, group_src=rank)
        return value if rank == self.rank else torch.load(io.BytesIO(message[0]), device, weights_only=False)

    def each(self, value: T, device: torch.device | None) -> Iterator[T]:
        """Yield every rank's value, one at a time, since they may be large."""
        return (self.broadcast(value, rank, device) for rank in range(self.size))


def deal(costs: Sequence[float], loads: list[float]) -> list[int]:
    """Assign a rank to each job, the most costly first, each to the least loaded rank. ``loads`` is updated."""
    ranks = [0] * len(costs)
    for job in sorted(range(len(costs)), key=lambda job: -costs[job]):
        ranks[job] = loads.index(min(loads))
        loads[ranks[job]] += costs[job]
    return ranks


def is_distributed() -> bool:
    """Whether this process is one of several."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def ranks_of(model: object, group: dist.ProcessGroup | None) -> Ranks:
    """The ranks of ``group``, or else of the model's `DistributedDataParallel`, or else all processes."""
    if isinstance(model, DistributedDataParallel):
        group = group or model.process_group
    return Ranks(group or (dist.group.WORLD if dist.is_available() and dist.is_initialized() else None))


def _current(device: torch.device | None) -> torch.accelerator.device_index:
    return torch.accelerator.device_index(None if device is None or device.type == "cpu" else device.index)
