"""Allocation of large results, the size of a chunk, and the memory limit."""

from __future__ import annotations

import ctypes
import functools
import math
import mmap
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from backjac.errors import MemoryLimitError

_HUGE_PAGE = 2 << 20
_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
_NOT_WORTH_A_DRIVER_CALL = 64 << 20

_limit: int | None = None


def empty(shape: Sequence[int], like: Tensor) -> Tensor:
    """An uninitialised tensor with the dtype and device of ``like``, for a result that may be large.

    Page faults dominate the first write to a large tensor, so on Linux it asks for huge pages.
    """
    result = torch.empty(tuple(shape), dtype=like.dtype, device=like.device)
    if result.is_cpu and result.nbytes > _HUGE_PAGE and (advise := _huge_page_adviser()):
        start = result.data_ptr()
        advise(start - start % mmap.PAGESIZE, result.nbytes)
    return result


@functools.cache
def _huge_page_adviser() -> Callable[[int, int], object] | None:
    """``madvise(address, length, MADV_HUGEPAGE)`` where there is one. It is only a hint, so it may fail."""
    advice = getattr(mmap, "MADV_HUGEPAGE", None)
    if sys.platform != "linux" or advice is None:
        return None
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return lambda address, length: madvise(address, length, advice)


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
    if device.type == "meta":
        return
    limit: float
    if _limit is not None:
        limit, source = _limit, "the limit given to backjac.set_memory_limit"
    elif device.type == "cpu":
        limit, source = _host_bytes(), "this machine's memory"
    elif device.type == "cuda" and n_bytes > _NOT_WORTH_A_DRIVER_CALL:
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        limit, source = torch.cuda.mem_get_info(device)[0] + cached, f"the free memory of {device}"
    else:
        return
    if n_bytes > limit:
        raise MemoryLimitError(f"{what} would take {_readable(n_bytes)}, but {source} is {_readable(limit)}. {remedy}")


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
