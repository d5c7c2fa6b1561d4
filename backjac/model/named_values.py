"""What some code reads by name: its globals, its closure, and their attributes and items.

An operator keeps its graph between products, and must record it again once one of these has changed. Watching too many
costs only that time. The code is not run, so what it reads from a file or the environment is not seen.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor

_MOST_ITEMS = 4096  # a longer container holds data, and no settings
_LIBRARIES = "torch", "backjac", "builtins", "logging", "numpy"

Names = frozenset[str]


class NamedValues:
    """The values that these functions, and the functions that they name, can reach now.

    Attributes:
        tensors: Those among them that have no gradient. `are_same` does not look at their entries.
    """

    def __init__(self, functions: Iterable[Any]) -> None:
        self._readers: list[Callable[[], Iterable[Any]]] = []  # each gives the values in one place, as they are then
        self.tensors: list[Tensor] = []
        todo, seen = [(function, Names(["__call__"])) for function in functions], set()
        for value, names in todo:
            code = getattr(value, "__code__", None) if type(value) in (FunctionType, MethodType) else None
            names = _names_in(code) if code else names
            if (id(value), names) not in seen:
                seen.add((id(value), names))
                todo += [(part, names) for part in self._watch(value, names)]
        self._values = self._read()

    def are_same(self) -> bool:
        """Whether each place still holds the same object."""
        values = self._read()
        return len(values) == len(self._values) and all(map(operator.is_, values, self._values))

    def _read(self) -> list[Any]:
        return [value for reader in self._readers for value in reader()]

    def _watch(self, value: Any, names: Names) -> list[Any]:
        """Note the places in ``value``, and return the parts of it that code with these ``names`` can go on to."""
        kind = type(value)
        if issubclass(kind, Tensor):
            self.tensors += [] if value.requires_grad else [value]
            return []
        if kind is MethodType:
            return [] if _is_library(value) else [value.__func__, value.__self__]
        if kind is functools.partial:
            return [value.func, value.args, value.keywords]
        if kind is FunctionType:
            return [] if _is_library(value) else self._watch_function(value, names)
        if issubclass(kind, dict | list | tuple):
            items = dict.values(value) if issubclass(kind, dict) else value
            return self._watch_place(items.__iter__) if len(items) <= _MOST_ITEMS else []
        if issubclass(kind, ModuleType | type):
            return self._watch_keys(vars(value), names)
        return self._watch_object(value, names) if hasattr(value, "__dict__") else []

    def _watch_function(self, function: FunctionType, names: Names) -> list[Any]:
        cells = self._watch_place(functools.partial(map, _contents, function.__closure__ or ()))
        return [*cells, *self._watch_keys(function.__globals__, names), function.__defaults__, function.__kwdefaults__]

    def _watch_object(self, value: Any, names: Names) -> list[Any]:
        """Every attribute is watched, since the code may pass the object on. Only the named ones are followed."""
        attributes = vars(value)
        self._watch_place(attributes.values)
        classes = [cls for cls in type(value).__mro__ if not _is_library(cls)]
        return [*(attributes[name] for name in names if name in attributes), *classes]

    def _watch_keys(self, mapping: Mapping[str, Any], names: Names) -> list[Any]:
        return self._watch_place(functools.partial(map, mapping.get, [name for name in names if name in mapping]))

    def _watch_place(self, reader: Callable[[], Iterable[Any]]) -> list[Any]:
        self._readers.append(reader)
        return list(reader())


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> Names:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return Names(code.co_names).union(*inner)


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # its variable has no value yet
        return None


def _is_library(function_or_class: Any) -> bool:
    return str(getattr(function_or_class, "__module__", "")).partition(".")[0] in _LIBRARIES
