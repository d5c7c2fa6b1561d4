"""Reading what a checkpointed region saved, without recomputing the region for each tensor.

PyTorch recomputes a region once for each backward pass, gives each tensor out once, and keeps the others until their
nodes are freed. A read outside a pass counts as a pass of its own, so a sweep would recompute, and keep, a whole region
for every step. Instead a node is lent tensors that exist already: those of the running pass, or of the one region that
this thread recomputed last. All of this is PyTorch's private interface.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor

from backjac._torch.passes import current_task, in_new_task
from backjac._torch.support import changed, private, relying_on
from backjac.errors import UnsupportedError

T = TypeVar("T")

_PIECE = "the state of a region of torch.utils.checkpoint"
_C: Any = torch._C
_map_only = private("torch.utils._pytree.tree_map_only")


class Slot(NamedTuple):
    """One saved tensor: the state of its region, its placeholder, and the hook that trades that for the tensor."""

    frame: Any
    holder: Any
    unpack: Callable[[Any], Tensor]


class _Region(threading.local):
    def __init__(self) -> None:
        self.tensors: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()  # they die with the graph


_last = _Region()


def slot_of(packed: Any) -> Slot | None:
    """The `Slot` of a node's packed saved tensor, or None if no checkpoint packed it."""
    frame = _frame_of(packed.unpack_hook)
    return None if frame is None else Slot(frame, packed.data, packed.unpack_hook)


class _Rewinding(contextlib.AbstractContextManager[Any]):
    """A selective checkpoint's context uses up the results that it kept. This gives it new aliases each time."""

    def __init__(self, context: Any) -> None:
        self._context, self._kept = context, dict(context.storage)

    def __enter__(self) -> Any:
        self._context.storage = _map_only(private("torch.utils.checkpoint._VersionWrapper"), _alias, self._kept)
        return self._context.__enter__()

    def __exit__(self, *exception: Any) -> Any:
        return self._context.__exit__(*exception)


def _alias(kept: Any) -> Any:
    """A copy of a kept result with a detached tensor, since autograd attaches a node to the tensor that it gets."""
    kept = copy.copy(kept)
    kept.val = kept.val.detach() if isinstance(kept.val, Tensor) else kept.val
    return kept


def make_repeatable(unpack_hook: Any) -> None:
    """Let the hook's region be recomputed any number of times, if it is that of a selective checkpoint."""
    context = _context_of(frame := _frame_of(unpack_hook))
    if context is None or not isinstance(context, private("torch.utils.checkpoint._CachedTorchDispatchMode")):
        return
    with relying_on(_PIECE):
        if context.allow_cache_entry_mutation or any(frame.is_recomputed.values()):
            raise UnsupportedError(
                "This must recompute a region of selective checkpointing, but the results that it kept may have been "
                "changed, or an earlier backward pass has used them up. Leave out allow_cache_entry_mutation=True, and "
                "that pass, or call checkpoint(...) without context_fn."
            )
        _cell(frame.recompute_fn, "recompute_context").cell_contents = _Rewinding(context)


def _frame_of(unpack_hook: Any) -> Any:
    if getattr(unpack_hook, "__module__", None) != "torch.utils.checkpoint" or not unpack_hook.__closure__:
        return None  # the hook of a recomputation has no closure, and hands back what it was given
    if (frame := _captured(unpack_hook, "frame")) is None:
        raise changed(_PIECE)
    return frame


def _context_of(frame: Any) -> Any:
    """The context manager under which the region is recomputed, or None."""
    return _captured(getattr(frame, "recompute_fn", None), "recompute_context")


def _captured(function: Any, name: str) -> Any:
    """A variable in the closure of ``function``, or None."""
    return cell.cell_contents if (cell := _cell(function, name)) else None


def _cell(function: Any, name: str) -> Any:
    names = function.__code__.co_freevars if isinstance(function, FunctionType) else ()
    return function.__closure__[names.index(name)] if name in names else None


def forget() -> None:
    """Free the region that this thread recomputed last."""
    _last.tensors.clear()


@relying_on(_PIECE)
def tensors_of(slots: Sequence[Slot]) -> list[Tensor]:
    """The saved tensors for one node's ``slots``. Their region is recomputed only if they do not exist already."""
    running, found = _current_pass(), []
    for slot in slots:
        if (handle := slot.holder.handles.get(running)) is not None:
            found.append(slot.frame.recomputed[running][handle])
            continue
        if slot.holder not in _last.tensors:
            forget()
            region = in_new_task(functools.partial(_recomputed, slot))
            # A running pass is about to recompute the region itself, and two copies would double its memory.
            wanted = region if running == -1 else [each.holder for each in slots if each.holder in region]
            _last.tensors.update({holder: region[holder] for holder in wanted})
        found.append(_last.tensors[slot.holder])
    return found


@relying_on(_PIECE)
def with_lent(slots: Sequence[Slot], tensors: Sequence[Tensor], work: Callable[[], T]) -> T:
    """Run ``work``, which may read each slot once, as if the current pass had recomputed ``tensors``."""
    key = _current_pass()
    before = [(slot.holder.handles.get(key), slot.frame.is_recomputed.get(key, False)) for slot in slots]
    for (frame, holder, _), tensor in zip(slots, tensors):
        holder.handles[key] = handle = torch.utils.checkpoint._Handle()
        frame.recomputed[key][handle], frame.is_recomputed[key] = tensor, True
    del handle  # it keeps its tensor alive
    try:
        return work()
    finally:
        for (frame, holder, _), (earlier, was_recomputed) in zip(slots, before):
            if was_recomputed:  # under GraphExecGroup, all passes have one key
                holder.handles[key] = earlier
            else:
                _erase(frame, [holder], key)


def _recomputed(slot: Slot) -> dict[Any, Tensor]:
    """All that the slot's region saved, by placeholder. The current pass is left with no trace of it."""
    key, frame = _current_pass(), slot.frame
    if isinstance(_context_of(frame), contextlib._GeneratorContextManager):
        raise UnsupportedError(
            "This must recompute a checkpointed region whose context can be entered only once. Call checkpoint(...) "
            "without debug=True, and let a context_fn return instances of a class, not of a @contextmanager."
        )
    holders = [holder for reference in frame.weak_holders if (holder := reference()) is not None]
    region = {slot.holder: slot.unpack(slot.holder)}
    region |= {each: frame.recomputed[key][handle] for each in holders if (handle := each.handles.get(key)) is not None}
    _erase(frame, holders, key)
    return region


def _erase(frame: Any, holders: Sequence[Any], key: object) -> None:
    for table in (frame.recomputed, frame.is_recomputed, frame.recomp_counter, *(each.handles for each in holders)):
        table.pop(key, None)


def _current_pass() -> object:
    """The key under which a checkpoint keeps the running pass's recomputed tensors; -1 outside a backward pass."""
    group = _C._get_graph_exec_group() if hasattr(_C, "_get_graph_exec_group") else None
    return current_task() if group is None else group
