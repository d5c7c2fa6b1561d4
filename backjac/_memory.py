"""Allocation of large results, the size of a chunk, and the memory limit."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import mmap
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from backjac.errors import MemoryLimitError

_HUGE_PAGE = 2 << 20
_MADV_FREE = getattr(mmap, "MADV_FREE", 8)  # Linux's number: a Python built on old headers lacks the name
_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
_NOT_WORTH_A_DRIVER_CALL = 64 << 20

_limit: int | None = None


def empty(shape: Sequence[int], like: Tensor) -> Tensor:
    """An uninitialised tensor with the dtype and device of ``like``, for a result that may be very large.

    Page faults dominate the first write to such a tensor, so on Linux it takes over the pages of an earlier one
    that has died. Then, like a tensor that came from NumPy, it cannot be resized to hold more.
    """
    size = math.prod(shape) * like.element_size()
    if not (like.is_cpu and size >= 2 * _HUGE_PAGE and _huge_page_adviser()):
        return fresh(shape, like)
    storage = torch.frombuffer(_POOL.lend(size), dtype=like.dtype).untyped_storage()
    return torch.empty(0, dtype=like.dtype, device=like.device).set_(storage, 0, tuple(shape))  # type: ignore[call-overload,no-any-return]


def fresh(shape: Sequence[int], like: Tensor) -> Tensor:
    """`empty`, but from PyTorch's own allocator. On Linux it asks for huge pages, which fault less often."""
    result = torch.empty(tuple(shape), dtype=like.dtype, device=like.device)
    if result.is_cpu and result.nbytes > _HUGE_PAGE and (advise := _huge_page_adviser()):
        start = result.data_ptr()
        advise(start - start % mmap.PAGESIZE, result.nbytes, mmap.MADV_HUGEPAGE)
    return result


class _Pool:
    """Anonymous mappings, kept for reuse: never more than were in use at once.

    The kernel is told that it may take back an idle mapping's pages whenever it needs them. A mapping comes back
    from a finalizer, at any moment in any thread, so each change to the two tables is one atomic operation.
    """

    def __init__(self) -> None:
        self._idle: dict[mmap.mmap, int] = {}
        self._lent: dict[mmap.mmap, int] = {}
        self._peak = 0

    def lend(self, size: int) -> memoryview:
        """``size`` bytes, which are the borrower's until the view dies."""
        length = -(-size // _HUGE_PAGE) * _HUGE_PAGE
        newest_first = reversed(self._idle.copy().items())
        idle = (mapping for mapping, its in newest_first if its == length and self._idle.pop(mapping, 0))
        if (mapping := next(idle, None)) is None:
            try:
                mapping = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE)
            except OSError as error:
                raise MemoryLimitError(f"The system has no room for a result of {_readable(size)}.") from error
            _advise(mapping, mmap.MADV_HUGEPAGE)
        self._lent[mapping] = length
        self._peak = max(self._peak, sum(self._lent.copy().values()))
        view = memoryview(mapping)[:size]
        weakref.finalize(view, self._take_back, mapping).atexit = False
        return view

    def _take_back(self, mapping: mmap.mmap) -> None:
        length = self._lent.pop(mapping)
        if _advise(mapping, _MADV_FREE):
            self._idle[mapping] = length
        idle = self._idle.copy()
        excess = sum(idle.values()) - self._peak
        for oldest in idle:
            if excess > 0:
                excess -= self._idle.pop(oldest, 0)


_POOL = _Pool()


def _advise(mapping: mmap.mmap, advice: int) -> bool:
    """Whether the kernel took the hint."""
    with contextlib.suppress(OSError):
        mapping.madvise(advice)
        return True
    return False


@functools.cache
def _huge_page_adviser() -> Callable[[int, int, int], object] | None:
    """``madvise(address, length, advice)``, where it knows of huge pages. That is only a hint, so it may fail."""
    if sys.platform != "linux" or not hasattr(mmap, "MADV_HUGEPAGE"):
        return None
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return madvise


def working_bytes(device: torch.device) -> int:
    """The size of a chunk: within the cache on a CPU, enough to occupy every core of an accelerator."""
    return 8 << 20 if device.type == "cpu" else 256 << 20


def set_memory_limit(n_bytes: int | None) -> None:
    """Refuse, with a `MemoryLimitError`, any result larger than ``n_bytes``.

    Args:
        n_bytes: The limit in bytes. ``None`` restores the default, which is what the device can hold.
    """
    global _limit
    if n_bytes is not None and (isinstance(n_bytes, bool) or not isinstance(n_bytes, int | float) or not n_bytes > 0):
        raise ValueError(f"The memory limit must be a positive number of bytes, or None, but got {n_bytes!r}.")
    _limit = n_bytes


def require_room(n_bytes: int, device: torch.device, what: str, remedy: str) -> None:
    """Raise `MemoryLimitError` if ``n_bytes`` for ``what`` exceed the limit on ``device``."""
    if device.type == "meta" or (device.type == "cuda" and _limit is None and n_bytes <= _NOT_WORTH_A_DRIVER_CALL):
        return
    if n_bytes > (limit := room(device)):
        source = "this machine's memory" if device.type == "cpu" else f"the free memory of {device}"
        source = source if _limit is None else "the limit given to backjac.set_memory_limit"
        raise MemoryLimitError(f"{what} would take {_readable(n_bytes)}, but {source} is {_readable(limit)}. {remedy}")


def room(device: torch.device) -> float:
    """The bytes that one result may take on ``device``; infinite where that is not known."""
    if _limit is not None:
        return _limit
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return _host_bytes() if device.type == "cpu" else math.inf


@functools.cache
def _host_bytes() -> float:
    """Physical memory or the container's share of it; unlimited where the system does not say."""
    limits = [math.inf]
    if "SC_PHYS_PAGES" in getattr(os, "sysconf_names", ()):
        limits.append(os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE)
    for path in _CGROUP_LIMITS:
        if os.access(path, os.R_OK) and (text := path.read_text().strip()).isdigit():
            limits.append(int(text))
    return min(limits)


def _readable(n_bytes: float) -> str:
    units = ("bytes", "kB", "MB", "GB", "TB", "PB")
    power = min(int(math.log10(max(n_bytes, 1))) // 3, len(units) - 1)
    return f"{n_bytes / 1000**power:.{1 if power else 0}f} {units[power]}"
