"""Allocation of large results, the size of a chunk, and the memory limit."""

from __future__ import annotations

import ctypes
import functools
import math
import mmap
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from backjac.errors import MemoryLimitError

HUGE_PAGE = 2 << 20
_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_NOT_WORTH_A_DRIVER_CALL = 64 << 20

_limit: int | None = None


def empty(shape: Sequence[int], like: Tensor) -> Tensor:
    """An uninitialised tensor with the dtype and device of ``like``, for a result that may be very large.

    Page faults dominate the first write to such a tensor, so on Linux it asks for huge pages, which fault less often.
    """
    result = torch.empty(tuple(shape), dtype=like.dtype, device=like.device)
    if result.nbytes > HUGE_PAGE and result.is_cpu and (advise := _huge_page_adviser()):
        start = result.data_ptr()
        advise(start - start % mmap.PAGESIZE, result.nbytes, mmap.MADV_HUGEPAGE)
    return result


@functools.cache
def _huge_page_adviser() -> Callable[[int, int, int], object] | None:
    """The C function ``madvise(address, length, advice)``, or None on a system without huge pages."""
    if sys.platform != "linux" or not hasattr(mmap, "MADV_HUGEPAGE"):
        return None
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return madvise


@functools.cache
def working_bytes(device: torch.device) -> int:
    """The bytes in a chunk of work: within the cache on a CPU, enough to occupy every core of an accelerator."""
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


def require_entries(entries: Mapping[Tensor, float], what: str, remedy: str) -> None:
    """`require_room` for a number of ``entries`` for each parameter, on its device and in at least float32."""
    sizes: dict[torch.device, float] = {}
    for parameter, count in entries.items():
        sizes[parameter.device] = sizes.get(parameter.device, 0) + count * max(4, parameter.element_size())
    for device, size in sizes.items():
        require_room(math.ceil(size), device, what, remedy)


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
    for path in _cgroup_limit_files():
        if os.access(path, os.R_OK) and (text := path.read_text().strip()).isdigit():
            limits.append(int(text))
    return min(limits)


def _cgroup_limit_files() -> Iterator[Path]:
    """Where this process's cgroups, and every group above them, may state a memory limit: in version 2 or 1."""
    lines = _OWN_CGROUPS.read_text().splitlines() if os.access(_OWN_CGROUPS, os.R_OK) else []
    groups = {name: path for _, names, path in (line.split(":", 2) for line in lines) for name in names.split(",")}
    for controller, file in ("", "memory.max"), ("memory", "memory.limit_in_bytes"):
        group = Path(groups.get(controller, "/").lstrip("/"))
        yield from (_CGROUP_ROOT / controller / each / file for each in (group, *group.parents))


def _readable(n_bytes: float) -> str:
    units = ("bytes", "kB", "MB", "GB", "TB", "PB")
    power = min(int(math.log10(max(n_bytes, 1))) // 3, len(units) - 1)
    return f"{n_bytes / 1000**power:.{1 if power else 0}f} {units[power]}"
