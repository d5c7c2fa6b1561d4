"""Recording the tensor calls of some Python code, so that they can be repeated on other tensors without that code.

A recording holds without grad mode, for inputs with the same `signature`. Code may branch on the truth of a tensor,
which each run then tests again. Code that reads any other value cannot be recorded. None may change its inputs.
"""

from __future__ import annotations

import enum
import functools
import operator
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
#: The calls that may take or return integers and booleans. In any other, their values could decide a shape.
_COUNTING = {"__bool__", "__eq__", "__invert__", "__or__", "add", "all", "any", "clamp_min", "div", "flatten", "gt"}
_COUNTING |= {"sum", "view", "where"}
_CONSTANTS = type(None) | type(...) | int | float | str | range | enum.Enum
_CONSTANTS |= torch.dtype | torch.device | torch.memory_format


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


class Recording:
    """Straight-line code on numbered registers, of which the last are its inputs. It holds no tensor."""

    def __init__(self, registers: list[Any], calls: Sequence[_Call], result: int) -> None:
        self._registers, self._result, self._calls = registers, result, []
        needed = {result}
        for function, arguments, target, mutates in reversed(calls):
            if mutates or target in needed:
                last_uses = [each for each in {target, *arguments} - needed if each >= 0 and registers[each] is None]
                needed.update(arguments)
                self._calls.append((function, _getter(arguments), target, last_uses))
        self._calls.reverse()

    def __call__(self, inputs: Sequence[Any]) -> Any:
        """None if the code would take another branch for these inputs."""
        registers = [*self._registers, *reversed(inputs)]
        try:
            for function, arguments, target, last_uses in self._calls:
                registers[target] = function(*arguments(registers))
                for register in last_uses:
                    registers[register] = None
        except _OtherBranch:
            return None
        return registers[self._result]


class _Call(NamedTuple):
    function: Callable[..., Any]
    arguments: Sequence[int]
    target: int
    mutates: bool


class _Known(NamedTuple):
    """A tensor that the recorder has seen."""

    tensor: weakref.ref[Tensor]
    register: int
    base: int  #: the register of the tensor that it is a view of, from the same start; negative for an input
    base_shape: torch.Size | None  #: None unless the base is contiguous


class _Unrecordable(Exception):
    pass


class _OtherBranch(Exception):
    pass


def _expect(truth: bool, tensor: Tensor) -> None:
    if bool(tensor) != truth:
        raise _OtherBranch


class Recorder(TorchFunctionMode):
    """Records the calls in its block. If it meets one that it cannot repeat, it lets the rest run, and gives nothing.

    Args:
        inputs: The tensors that the code starts from, among other values. It may add to them as it runs.
        classes: Those whose instances the result may hold. They are rebuilt from their attributes.
    """

    def __init__(self, inputs: Mapping[str, Any], classes: tuple[type, ...] = ()) -> None:
        super().__init__()
        self._inputs, self._classes = inputs, classes
        self._registers: list[Any] = []
        self._calls: list[_Call] | None = []
        self._known: dict[int, _Known] = {}
        self._late: set[int] = (
            set()
        )  # the registers of all calls but the tests of the inputs, which waste least if first

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        first = args[0] if args and isinstance(args[0], Tensor) else None
        before = None if first is None or first.is_inference() else version(first)
        result = func(*args, **(kwargs or {}))
        if self._calls is not None and (isinstance(result, Tensor) or func.__name__ not in _METADATA):
            try:
                is_fixed = _is_constant((*args[1:], *(kwargs or {}).values()))  # or values could decide on the view
                is_intact = first is not None and before is not None and version(first) == before
                if not (is_fixed and is_intact and self._record_view(args[0], result)):
                    self._record(func, args, kwargs or {}, result)
            except _Unrecordable:
                self._calls = None
        return result

    def finish(self, result: Any) -> Recording | None:
        """After the block: what makes ``result`` from a list like the values of ``inputs``."""
        try:
            register = self._register(result)
        except _Unrecordable:
            return None
        tensors = [id(each) for each in self._inputs.values() if isinstance(each, Tensor)]
        if self._calls is None or len(set(tensors)) < len(tensors):  # two inputs may be one tensor only this time
            return None
        return Recording(self._registers, sorted(self._calls, key=lambda call: call.target in self._late), register)

    def _record_view(self, source: Tensor, view: Any) -> bool:
        """Any chain of views becomes one call, where that is right whichever layout a kernel gives its result."""
        known = self._look_up(source)
        if view is source:  # as from a cast to its own dtype
            return True
        if not (isinstance(view, Tensor) and is_alias(view, source) and view.dtype == source.dtype):
            return False
        if view.storage_offset() != source.storage_offset():
            return False
        size, stride = tuple(view.shape), view.stride()
        if known.base < 0:  # an input, whose strides are in the signature
            arguments = [known.base, self._register(size), self._register(stride)]
            register = self._call(Tensor.as_strided, arguments, is_test=True)
        elif known.base_shape is None or view.numel() != known.base_shape.numel() or not view.is_contiguous():
            return False
        elif size == known.base_shape:
            register = known.base
        else:
            register = self._call(Tensor.reshape, [known.base, self._register(size)])
        self._known[id(view)] = known._replace(tensor=weakref.ref(view), register=register)
        return True

    def _record(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        if func.__name__ not in _COUNTING:
            is_slicing = func is Tensor.__getitem__ and _is_constant(args[1])
            if not (is_slicing or all(each.is_floating_point() for each in tensors_in((args, kwargs, result)))):
                raise _Unrecordable
        if func is Tensor.__bool__:
            self._call(_expect, [self._register(result), self._register(args[0])], mutates=True, is_test=True)
            return
        mutates = result is None or any(result is each for each in (*args, *kwargs.values()))
        if _is_constant(tuple(kwargs.values())):
            function = functools.partial(func, **kwargs) if kwargs else func
            is_test = isinstance(result, Tensor) and result.dtype == torch.bool
            register = self._call(function, list(map(self._register, args)), mutates, is_test)
        else:
            arguments = [self._register(tuple(args)), self._register(kwargs)]
            register = self._call(lambda args, kwargs: func(*args, **kwargs), arguments, mutates)
        if isinstance(result, tuple | list):
            for index, each in enumerate(result):
                if each is not None:
                    self._remember(each, self._call(operator.itemgetter(index), [register]))
        elif not mutates:
            self._remember(result, register)

    def _remember(self, tensor: Any, register: int) -> _Known:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_complex():
            raise _Unrecordable
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_inference():
            raise _Unrecordable
        shape = tensor.shape if tensor.is_contiguous() else None
        self._known[id(tensor)] = known = _Known(weakref.ref(tensor), register, register, shape)
        return known

    def _look_up(self, tensor: Tensor) -> _Known:
        if (known := self._known.get(id(tensor))) and known.tensor() is tensor:
            return known
        for index, each in enumerate(self._inputs.values()):
            if each is tensor:
                return self._remember(tensor, -1 - index)
        raise _Unrecordable

    def _register(self, value: Any) -> int:
        """The register that will hold ``value``, or what stands in its place in a later run."""
        if isinstance(value, Tensor):
            return self._look_up(value).register
        if _is_constant(value):
            self._registers.append(value)
            return len(self._registers) - 1
        if type(value) is list or isinstance(value, tuple):
            pack = type(value) if hasattr(value, "_fields") else _list if type(value) is list else _tuple
            return self._call(pack, list(map(self._register, value)))
        is_instance = isinstance(value, self._classes)
        entries = vars(value) if is_instance else value
        if type(entries) is not dict or not _is_constant(tuple(entries)):
            raise _Unrecordable
        fixed = {key: each for key, each in entries.items() if _is_constant(each)}
        keys = [key for key in entries if key not in fixed]
        build = functools.partial(_filled, type(value) if is_instance else None, fixed, keys)
        return self._call(build, [self._register(entries[key]) for key in keys])

    def _call(
        self, function: Callable[..., Any], arguments: Sequence[int], mutates: bool = False, is_test: bool = False
    ) -> int:
        if self._calls is None or len(self._calls) == MOST_CALLS:
            raise _Unrecordable
        if not (is_test and self._late.isdisjoint(arguments)):
            self._late.add(len(self._registers))
        self._calls.append(_Call(function, arguments, len(self._registers), mutates))
        self._registers.append(None)
        return len(self._registers) - 1


def _is_constant(value: Any) -> bool:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    return all(map(_is_constant, value)) if isinstance(value, tuple) else isinstance(value, _CONSTANTS)


def _getter(registers: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    """`itemgetter`, but with a sequence for its result however many registers there are."""
    if len(registers) > 1:
        return operator.itemgetter(*registers)
    return operator.itemgetter(slice(registers[0], registers[0] + 1 or None) if registers else slice(0))


def _tuple(*items: Any) -> tuple[Any, ...]:
    return items


def _list(*items: Any) -> list[Any]:
    return list(items)


def _filled(cls: type | None, fixed: dict[Any, Any], keys: Sequence[Any], *values: Any) -> Any:
    """A dict, or an instance of ``cls`` with these attributes."""
    entries = fixed | dict(zip(keys, values))
    if cls is None:
        return entries
    instance: Any = object.__new__(cls)
    vars(instance).update(entries)
    return instance
