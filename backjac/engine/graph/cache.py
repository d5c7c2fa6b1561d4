"""A cache for what is compiled from a graph, bounded by the size of the graphs that it describes."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class GraphCache(Generic[T]):
    """Drops the least recently used entries once their steps add up to more than ``capacity``. Threads may share it."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.steps = capacity, 0
        self._entries: OrderedDict[Hashable, tuple[T, int, Hashable]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: tuple[Hashable, ...], steps: int, make: Callable[[], T]) -> T:
        """The entry for ``key``, from ``make()`` if it is missing. It weighs ``steps + 1``. The newest always stays."""
        hashed = _Hashed(key)
        with self._lock:
            entry = self._entries.get(hashed)
            if entry is None:
                entry = self._entries[hashed] = make(), steps + 1, hashed
                self.steps += entry[1]
            self._entries.move_to_end(entry[2])  # by the stored key, which need not be compared entry by entry again
            while self.steps > self.capacity and len(self._entries) > 1:
                self.steps -= self._entries.popitem(last=False)[1][1]
            return entry[0]

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self.steps = 0


class _Hashed(tuple[Hashable, ...]):
    """A tuple that is hashed once. A key describes a whole graph, so hashing it at every lookup would be slow."""

    def __init__(self, _: tuple[Hashable, ...]) -> None:
        self._hash = super().__hash__()

    def __hash__(self) -> int:
        return self._hash
