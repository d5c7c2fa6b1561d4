"""Recording the tensor calls of some Python code, so that they can be repeated on other tensors without that code.

A recording holds without grad mode, for inputs with the same `signature`. Code may branch on the truth of a tensor,
which each run then tests again. Code that reads any other value cannot be recorded. It must not change its inputs.

It is a Python function without loops, in which ``x`` are the inputs, ``k`` the constants, and ``t0, t1, ...`` the
results of calls. Its text holds no value, so code that differs only in its sizes is compiled once.
"""

from __future__ import annotations

import enum
import functools
import re
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from backjac._torch import is_alias, version
from backjac._trees import tensors_in

MOST_CALLS = 256  #: longer code loops over large tensors, so its time in Python does not matter

#: The calls that may return something other than tensors, since they read no values. ``__get__`` is any property.
_METADATA = {"__get__", "__len__", "dim", "element_size", "is_contiguous", "numel", "size", "stride"}
_METADATA |= {"promote_types"}
#: The calls that may take or return integers and booleans. In any other, their values could decide a shape.
_COUNTING = {"__bool__", "__eq__", "__invert__", "__or__", "add", "all", "any", "clamp_min", "div", "flatten", "gt"}
_COUNTING |= {"sum", "view", "where"}
_CONSTANTS = type(None) | type(...) | int | float | str | range | enum.Enum
_CONSTANTS |= torch.dtype | torch.device | torch.memory_format
_RESULT = re.compile(r"\bt\d+\b")


def signature(inputs: Iterable[Any]) -> tuple[Hashable, ...]:
    """The inputs, with each tensor's class, dtype, device, shape and strides in its place."""
    found: list[Hashable] = []
    for each in inputs:
        if isinstance(each, Tensor):
            strides = each.layout is torch.strided and each.stride()
            found.append((type(each), each.dtype, each.device, each.shape, strides))
        else:
            found.append(signature(each) if type(each) is tuple else each)
    return tuple(found)


class Recording(NamedTuple):
    """The recorded calls, compiled to one function, and its constants. It holds no tensor."""

    function: Callable[[Sequence[Any], Sequence[Any]], Any]
    constants: Sequence[Any]

    def __call__(self, inputs: Sequence[Any]) -> Any:
        """Repeat the calls on these inputs. Returns None if the code would take another branch for them."""
        return self.function(self.constants, inputs)


class _Line(NamedTuple):
    target: str | None  #: the name that it assigns. Without one, it is a test, or changes a tensor, or returns
    code: str


def _tests_first(lines: Sequence[_Line]) -> list[_Line]:
    """Move each branch test to the front, with the lines it needs, unless a tensor it reads was changed in place."""
    sources: dict[str, set[int]] = {}  # for each name, the lines that it comes from
    early: set[int] = set()
    changed: set[int] = set()
    for number, (target, code) in enumerate(lines):
        used = {number}.union(*map(sources.__getitem__, _RESULT.findall(code)))
        if target:
            sources[target] = used
        elif not code.startswith("if "):
            changed |= {each for each in used if not lines[each].code.startswith("x[")}  # no call changes an input
        elif used.isdisjoint(changed):
            early |= used
    return [lines[number] for number in sorted(range(len(lines)), key=lambda number: number not in early)]


@functools.lru_cache(maxsize=256)
def _compiled(lines: tuple[_Line, ...]) -> Any:
    """Compile the lines to a function. It skips calls whose results are unused, and frees each result after use."""
    needed: set[str] = set()
    text: list[str] = []
    for target, code in reversed(_tests_first(lines)):
        if target is None or target in needed:
            last_uses = set(_RESULT.findall(code)) - needed
            needed |= last_uses
            text += [f"del {name}" for name in last_uses]
            text.append(f"{target} = {code}" if target else code)
    namespace: dict[str, Any] = {}
    exec(compile("\n    ".join(["def replay(k, x):", *reversed(text)]), "<recording>", "exec"), namespace)
    return namespace["replay"]


class _Known(NamedTuple):
    """A tensor that the recorder has seen."""

    tensor: weakref.ref[Tensor]
    name: str
    base: str  #: the name of the tensor that it is a view of, from the same start
    base_shape: torch.Size | None  #: None unless the base is contiguous


class _Unrecordable(Exception):
    pass


class Recorder(TorchFunctionMode):
    """Records the calls in its block. If it meets one that it cannot repeat, it lets the rest run, and gives nothing.

    Args:
        inputs: The tensors that the code starts from, among other values. It may add to them as it runs.
        classes: The classes whose instances the result may hold. Those are rebuilt from their attributes.
    """

    def __init__(self, inputs: Mapping[str, Any], classes: tuple[type, ...] = ()) -> None:
        super().__init__()
        self._inputs, self._classes = inputs, classes
        self._constants: list[Any] = []
        self._lines: list[_Line] = []
        self._known: dict[int, _Known] = {}
        self._views: dict[Hashable, str] = {}  # the names, by base, shape and strides
        self._has_failed = False

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._has_failed:
            return func(*args, **kwargs)
        if func.__name__ in _METADATA:  # most calls
            if not isinstance(result := func(*args, **kwargs), Tensor):
                return result
            may_be_view = True
        else:
            has_version = bool(args) and isinstance(args[0], Tensor) and not args[0].is_inference()
            before = has_version and version(args[0])
            result = func(*args, **kwargs)
            may_be_view = has_version and version(args[0]) == before
        try:
            may_be_view = may_be_view and isinstance(result, Tensor) and is_alias(result, args[0])
            # If an argument is no constant, values could decide on the view.
            if not (may_be_view and _is_constant((*args[1:], *kwargs.values())) and self._record_view(args[0], result)):
                self._record(func, args, kwargs, result)
        except _Unrecordable:
            self._has_failed = True
        return result

    def finish(self, result: Any) -> Recording | None:
        """The recording that makes ``result`` from a list like the values of ``inputs``; None if recording failed."""
        try:
            self._add(_Line(None, f"return {self._code(result)}"))
        except _Unrecordable:
            return None
        tensors = [id(each) for each in self._inputs.values() if isinstance(each, Tensor)]
        if self._has_failed or len(set(tensors)) < len(tensors):  # two inputs may be one tensor only this time
            return None
        return Recording(_compiled(tuple(self._lines)), self._constants)

    def _record_view(self, source: Tensor, view: Tensor) -> bool:
        """Record a chain of views as one call on its base, if that is right for any strides. Returns whether it was."""
        _, _, base, base_shape = self._look_up(source)
        if view is source:  # as from a cast to its own dtype
            return True
        if view.dtype != source.dtype or view.storage_offset() != source.storage_offset():
            return False
        size, is_input = tuple(view.shape), base.startswith("x")  # the strides of an input are in the signature
        if not (is_input or (base_shape is not None and view.numel() == base_shape.numel() and view.is_contiguous())):
            return False
        if (key := (base, size, is_input and view.stride())) not in self._views:
            if is_input:
                arguments = f"as_strided({self._constant(size)}, {self._constant(view.stride())})"
            else:
                arguments = f"reshape({'*' if size else ''}{self._constant(size)})"  # single numbers are parsed sooner
            self._views[key] = base if size == base_shape and not is_input else self._assign(f"{base}.{arguments}")
        self._known[id(view)] = _Known(weakref.ref(view), self._views[key], base, base_shape)
        return True

    def _record(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        if func.__name__ not in _COUNTING:
            is_slicing = func is Tensor.__getitem__ and _is_constant(args[1])
            if not (is_slicing or all(each.is_floating_point() for each in tensors_in((args, kwargs, result)))):
                raise _Unrecordable
        if func is Tensor.__bool__:
            self._add(_Line(None, f"if bool({self._code(args[0])}) != {result}: return None"))
            return
        arguments = [*map(self._code, args), *(f"{name}={self._code(each)}" for name, each in kwargs.items())]
        call = f"{self._constant(func)}({', '.join(arguments)})"
        if result is None or any(result is each for each in (*args, *kwargs.values())):
            self._add(_Line(None, call))
        elif isinstance(result, tuple | list):
            name = self._assign(call)
            for index, each in enumerate(result):
                if each is not None:
                    self._remember(each, self._assign(f"{name}[{index}]"))
        else:
            self._remember(result, self._assign(call))

    def _remember(self, tensor: Any, name: str) -> _Known:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_complex():
            raise _Unrecordable
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_inference():
            raise _Unrecordable
        shape = tensor.shape if tensor.is_contiguous() else None
        self._known[id(tensor)] = known = _Known(weakref.ref(tensor), name, name, shape)
        return known

    def _look_up(self, tensor: Tensor) -> _Known:
        if (known := self._known.get(id(tensor))) and known.tensor() is tensor:
            return known
        for index, each in enumerate(self._inputs.values()):
            if each is tensor:
                return self._remember(tensor, f"x[{index}]")
        raise _Unrecordable

    def _code(self, value: Any) -> str:
        """An expression for ``value``, or for what stands in its place in a later run."""
        if isinstance(value, Tensor):
            return self._look_up(value).name
        if _is_constant(value):
            return self._constant(value)
        if type(value) is list or isinstance(value, tuple):
            items = "".join([f"{self._code(each)}, " for each in value])
            if type(value) is list:
                return f"[{items}]"
            return f"{self._constant(type(value)) if hasattr(value, '_fields') else ''}({items})"
        is_instance = isinstance(value, self._classes)
        entries = vars(value) if is_instance else value
        if type(entries) is not dict or not _is_constant(tuple(entries)):
            raise _Unrecordable
        fixed = {key: each for key, each in entries.items() if _is_constant(each)}
        items = ", ".join([f"{self._constant(key)}: {self._code(entries[key])}" for key in entries if key not in fixed])
        code = f"{{**{self._constant(fixed)}, {items}}}"
        return f"{self._constant(functools.partial(_instance, type(value)))}({code})" if is_instance else code

    def _constant(self, value: Any) -> str:
        self._constants.append(value)
        return f"k[{len(self._constants) - 1}]"

    def _assign(self, code: str) -> str:
        self._add(_Line(name := f"t{len(self._lines)}", code))
        return name

    def _add(self, line: _Line) -> None:
        if len(self._lines) == MOST_CALLS:
            raise _Unrecordable
        self._lines.append(line)


def _is_constant(value: Any) -> bool:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    return all(map(_is_constant, value)) if isinstance(value, tuple) else isinstance(value, _CONSTANTS)


def _instance(cls: type, attributes: dict[str, Any]) -> Any:
    instance: Any = object.__new__(cls)
    object.__setattr__(instance, "__dict__", attributes)  # it may be frozen
    return instance
