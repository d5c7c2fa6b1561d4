"""What some code reads by name: its globals, its closure, and their attributes and items.

An operator keeps its graph between products, and must record it again once one of these has changed. Watching too many
costs only that time. The code is not run, so what it reads from a file, or by a name that it computes, is not seen. Nor
is the state of an installed package, since the search would go on through most of that package.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from inspect import ismemberdescriptor
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from backjac._torch import version

_MOST_ITEMS = 1024  # of an array, or of a container with those inside it. More are data, and no settings
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
_IMPLICIT = frozenset(["__call__", "__getattr__", "__getitem__"])  # code calls these without naming them

#: The attributes through which each kind of callable leads to its code and its arguments.
_CALLABLES = {
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


class NamedValues:
    """The values that some functions, and the functions that they name, can reach by the names in all that code."""

    def __init__(self, functions: Sequence[Any]) -> None:
        self._names, count = set(_IMPLICIT), 0
        while count < len(self._names):  # a helper's names also apply to the objects that its caller passes it
            count = len(self._names)
            self._search(functions)
        self._objects, self._changes = self._read_objects(), self._read_changes()

    def are_same(self) -> bool:
        """Whether each place still holds the same object, and no tensor or array among them was written to."""
        objects = self._read_objects()
        is_same = len(objects) == len(self._objects) and all(map(operator.is_, objects, self._objects))
        return is_same and self._read_changes() == self._changes

    @property
    def small_tensors(self) -> list[Tensor]:
        """The tensors that are cheap to compare by value, which also shows a write through ``.data``."""
        plain = (each for each in self._tensors if type(each) is Tensor and each.layout == torch.strided)
        return [each for each in plain if each.numel() <= _MOST_ITEMS]

    def _read_objects(self) -> list[Any]:
        return [value for place in self._places for value in place()]

    def _read_changes(self) -> list[Hashable]:
        return [*map(version, self._tensors), *(array.tobytes() for array in self._arrays)]

    def _search(self, functions: Sequence[Any]) -> None:
        self._places: list[Callable[[], Iterable[Any]]] = []  # each gives the values that it holds when it is called
        self._tensors: list[Tensor] = []
        self._arrays: list[Any] = []
        todo, seen = [(function, _MOST_ITEMS) for function in functions], set[int]()
        for value, room in todo:
            if id(value) not in seen:
                seen.add(id(value))
                items = self._watch_items(value, room)
                todo += [(item, room // len(items)) for item in items]
                todo += [(part, room) for part in self._watch(value)]

    def _watch(self, value: Any) -> list[Any]:
        """Note the places in ``value``, and return the parts of it that the code can go on to."""
        kind = type(value)
        if issubclass(kind, Tensor):
            self._tensors += [] if is_lazy(value) or value.requires_grad or value.is_inference() else [value]
        elif kind is np.ndarray:
            self._arrays += [value] if value.size <= _MOST_ITEMS else []
        elif kind in _CALLABLES:
            return [getattr(value, name) for name in _CALLABLES[kind]]
        elif kind is FunctionType:
            return [] if _package_of(value.__module__) in ("torch", "backjac") else self._watch_function(value)
        elif issubclass(kind, ModuleType):
            return [] if _is_installed(vars(value).get("__name__")) else self._watch_keys(vars(value))
        elif issubclass(kind, type):
            return self._watch_keys(vars(value), _IMPLICIT if _is_installed(value.__module__) else None)
        else:
            return self._watch_attributes(value)
        return []

    def _watch_function(self, function: FunctionType) -> list[Any]:
        names = _names_in(function.__code__)
        self._names |= names
        cells = self._watch_place(functools.partial(map, _contents, function.__closure__ or ()))
        is_installed = _is_installed(function.__globals__.get("__name__"))
        variables = [] if is_installed else self._watch_keys(function.__globals__, names)
        return [*cells, *variables, *self._watch_keys(vars(function)), function.__defaults__, function.__kwdefaults__]

    def _watch_items(self, value: Any, room: int) -> list[Any]:
        if not issubclass(kind := type(value), dict | list | tuple | deque):
            return []
        items = dict.values(value) if issubclass(kind, dict) else value
        return self._watch_place(items.__iter__) if len(items) <= room else []

    def _watch_attributes(self, value: Any) -> list[Any]:
        classes = type(value).__mro__
        own = [cls for cls in classes if not _is_installed(cls.__module__)]
        slots = [name for cls in own for name in self._names & vars(cls).keys() if ismemberdescriptor(vars(cls)[name])]
        found = self._watch_place(lambda: [getattr(value, name, None) for name in slots]) if slots else []
        has_dict = any("__dict__" in vars(cls) for cls in classes)
        return [*found, *(self._watch_keys(vars(value)) if has_dict else ()), *classes]

    def _watch_keys(self, mapping: Mapping[str, Any], names: Iterable[str] | None = None) -> list[Any]:
        keys = mapping.keys() & (self._names if names is None else names)
        return self._watch_place(functools.partial(map, mapping.get, list(keys))) if keys else []

    def _watch_place(self, place: Callable[[], Iterable[Any]]) -> list[Any]:
        self._places.append(place)
        return list(place())


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> frozenset[str]:
    """The globals and attributes that this code names. Its strings count too, since `getattr` may take them."""
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    strings = (each for each in code.co_consts if isinstance(each, str))
    return frozenset(code.co_names).union(strings, *inner)


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # its variable has no value yet
        return None


def _package_of(module: str | None) -> str:
    return str(module).partition(".")[0]


@functools.cache
def _is_installed(module: str | None) -> bool:
    """Whether the module of this name is a part of Python or of an installed package."""
    file = Path(getattr(sys.modules.get(str(module)), "__file__", None) or "")
    return _package_of(module) in sys.stdlib_module_names or not _PACKAGE_FOLDERS.isdisjoint(file.parts)
