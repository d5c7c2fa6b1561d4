"""A model under `fully_shard` as an ordinary one, whose weights are gathered when an operation reads them.

An all-gather needs every rank. But ranks do not run the same operations: their batches give them other numbers of
columns and of sweeps, and one may have a plan in its cache that another must measure. So they meet in *rounds*. A rank
that needs a weight, has a result to share or has finished calls a round, and waits there. All say what they want, and
all then do the same. Ranks that do the same work meet once for each message.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from backjac._ranks import Ranks
from backjac._torch import fsdp
from backjac._trees import map_tensors, tensors_in
from backjac.errors import BackjacError, UnsupportedError

T = TypeVar("T")


class _Wish(NamedTuple):
    units: list[int]
    offers: list[Hashable]
    has_finished: bool
    error: Exception | None


class Gathering:
    """Gathers the weights of some sharded ``models`` on demand, together with the other ranks."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        self._models = models
        widest = max(fsdp.units_of(models), key=lambda unit: unit.mesh.size())
        self._mesh, self._device = widest.mesh, widest.device
        self._axes = [Ranks(group, self._device) for group in self._mesh.get_all_groups()]
        self._units: list[fsdp.Unit] = []
        self._gathered: list[int] = []  # the same on every rank, the latest first
        self._offers: dict[Hashable, Callable[[], None]] = {}
        self._error: Exception | None = None  # one that all ranks know of

    @classmethod
    def of(cls, models: Sequence[nn.Module]) -> Gathering | None:
        """A `Gathering`, or None if nothing is sharded. Every rank must call it, as the models may not have run yet."""
        if not fsdp.units_of(models):
            return None
        fsdp.make_leaves(models)
        return cls(models)

    def group(self, group: dist.ProcessGroup | None = None) -> dist.ProcessGroup:
        """The process group of the models' mesh. A given ``group`` is checked to have the same ranks."""
        group = group or (self._mesh.get_group() if self._mesh.ndim == 1 else dist.group.WORLD)
        if sorted(dist.get_process_group_ranks(group)) != sorted(self._mesh.mesh.flatten().tolist()):
            raise UnsupportedError(
                "The model is sharded by FSDP, so this sums over all ranks of its mesh. Pass an operator a group= of "
                "just those. An optimizer needs a mesh with one axis, or one of all processes."
            )
        return group  # type: ignore[return-value]

    def ranks(self, group: dist.ProcessGroup | None) -> Ranks:
        """The `Ranks` of `group`, whose messages may also be sent inside `whole`."""
        return _Settling(self.group(group), self._device)

    def gather(self, value: T) -> list[T]:
        """Every rank's small Python value. Not for use inside `whole`."""
        found = [value]
        for ranks in self._axes:
            found = [each for part in ranks.gather(found) for each in part]
        return found

    @contextlib.contextmanager
    def whole(self) -> Iterator[None]:
        """In the block, the modules hold plain parameters. Beside what FSDP has left gathered, two units have values.

        Every rank must enter it, and may communicate there only by `offer` or by `ranks`. If one raises, all do.
        """
        if _open and set(self._models) <= set(_open[-1]._models):
            yield
            return
        _settle()
        with contextlib.ExitStack() as stack:
            _open.append(self)
            stack.callback(_open.pop)
            self._units = fsdp.suspend(self._models, stack)
            self._gathered = []
            self._offers = {}
            self._error = None
            try:
                with fsdp.OnDemand(self._units, self._need) if self._units else contextlib.nullcontext():
                    yield
            except Exception as error:
                if self._error is None:
                    self.gather(_Wish([], [], True, _portable(error)))
                raise
            _settle()

    def offer(self, key: Hashable, exchange: Callable[[], None]) -> None:
        """Have ``exchange`` called on all ranks together, once each has offered this key."""
        self._offers[key] = exchange
        self._round()

    def _need(self, units: Collection[int]) -> None:
        while not set(units).issubset(self._gathered):
            self._round(units)

    def _round(self, units: Collection[int] = (), has_finished: bool = False) -> bool:
        """Meet all ranks once, to gather wanted units or run common offers. Returns whether all have finished."""
        if self._error:  # it was caught on this rank, and the others have left
            raise self._error
        wishes = self.gather(_Wish(sorted(units), list(self._offers), has_finished, None))
        if errors := [wish.error for wish in wishes if wish.error]:
            self._error = errors[0]
            raise self._error
        if wanted := max(wish.units for wish in wishes):  # in a backward sweep, that lets the hindmost rank catch up
            kept = list(dict.fromkeys([*wanted, *self._gathered]))[: max(2, len(wanted))]
            for place in set(self._gathered).difference(kept):
                self._units[place].free()
            for place in wanted:
                self._units[place].gather()
            self._gathered = kept
        else:
            for key in wishes[0].offers:
                if all(key in wish.offers for wish in wishes):
                    self._offers.pop(key)()
        return all(wish.has_finished for wish in wishes)


_open: list[Gathering] = []  # those inside `whole`, the innermost last


def _settle() -> None:
    """Serve the other ranks until they have all come this far."""
    while _open and not _open[-1]._round(has_finished=True):
        pass


class _Settling(Ranks):
    """`Ranks` that wait in rounds before each message, since another rank may still need weights."""

    def sum(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        _settle()
        return super().sum(tensors)

    def gather(self, value: T) -> list[T]:
        _settle()
        return super().gather(value)

    def broadcast(self, value: T, rank: int, device: torch.device | None) -> T:
        _settle()
        return super().broadcast(value, rank, device)


def _portable(error: Exception) -> Exception:
    """A copy of the error for the other ranks, which may be unable to unpickle a class of the user's."""
    is_plain = isinstance(error, BackjacError) or type(error).__module__ == "builtins"
    return (type(error) if is_plain else RuntimeError)(f"On another rank: {error}")


def is_shard(tensor: object) -> bool:
    """Whether ``tensor`` is a `DTensor`, told without importing that class, which takes a second."""
    return hasattr(tensor, "device_mesh")


def whole_tensor(tensor: Any) -> Tensor:
    """A plain tensor with all the values of ``tensor``. For a `DTensor`, every rank must call it."""
    return tensor.full_tensor() if is_shard(tensor) else tensor  # type: ignore[no-any-return]


def whole_zeros(parameter: Tensor) -> Tensor:
    """Plain zeros in the whole shape of a parameter, which may be sharded, and in at least float32."""
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    return torch.zeros(parameter.shape, dtype=dtype, device=parameter.device)


@torch.no_grad()
def own_shards(tensors: Sequence[Any]) -> list[Tensor]:
    """This rank's local part of each tensor, or the tensor itself if it is plain. The same object in every call."""
    return [tensor.to_local() if is_shard(tensor) else tensor for tensor in tensors]


def scattered(value: Tensor, parameter: Any, by_rows: bool = False) -> Tensor:
    """This rank's shard of the sum of all ranks' values: cut as the sharded ``parameter`` is, or else ``by_rows``."""
    from torch.distributed.tensor import DTensor, Partial, Shard

    mesh, placements = parameter.device_mesh, parameter.placements
    parts = DTensor.from_local(value.contiguous(), mesh, [Partial()] * mesh.ndim, run_check=False)
    return parts.redistribute(mesh, [Shard(0) if by_rows and each.is_shard() else each for each in placements])


def on_whole(function: Callable[[T], list[Tensor]], value: T) -> list[Tensor]:
    """``function(value)``. If ``value`` holds shards, it gets them whole, and its results are cut alike."""
    like: Any = next(filter(is_shard, tensors_in(value)), None)
    if like is None:
        return function(value)
    from torch.distributed.tensor import distribute_tensor

    results = function(map_tensors(whole_tensor, value))
    return [distribute_tensor(each, like.device_mesh, like.placements, src_data_rank=None).clone() for each in results]
