"""Watching the calls of a forward pass, and keeping one of them in the form of a node of the autograd graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from backjac._torch.graph import Layout
from backjac._torch.support import private

_push = private("torch._C._push_on_torch_function_stack")
_pop = private("torch._C._pop_torch_function_stack")
_count = private("torch._C._len_torch_function_stack")
_mode_at = private("torch._C._get_function_stack_at")
_is_forward_mode_enabled = private("torch._C._is_fwd_grad_enabled")
_default_device = private("torch._GLOBAL_DEVICE_CONTEXT")
_HigherOrderOperator = private("torch._ops.HigherOrderOperator")

#: The `creation_order` of the next node that this thread makes.
next_creation_order: Callable[[], int] = private("torch._C._autograd._get_sequence_nr")


class FunctionMode(TorchFunctionMode):
    """Sees each call of PyTorch's Python interface in this thread between `push` and `pop`."""

    def push(self) -> None:  # type: ignore[override]
        _push(self)

    def push_beneath(self) -> None:
        """Under the modes that are on, which can then end first. That of the default device must stay the lowest."""
        modes = [_pop() for _ in range(_count())][::-1]
        modes.insert(bool(modes) and modes[0] is getattr(_default_device, "device_context", None), self)
        for mode in modes:
            _push(mode)

    def pop(self) -> bool:
        """False, and nothing happens, unless it is the innermost mode."""
        is_innermost = (count := _count()) and _mode_at(count - 1) is self
        if is_innermost:
            _pop()
        return bool(is_innermost)

    def remove(self) -> None:
        """`pop` from any place."""
        for mode in reversed([_pop() for _ in range(_count())]):
            if mode is not self:
                _push(mode)


def in_custom_forward() -> bool:
    """Whether the ``forward`` of an `autograd.Function` is running, whose results will be in the graph after all."""
    return not _is_forward_mode_enabled()


@functools.cache
def signature(operator: Any) -> tuple[str, tuple[str, ...], dict[str, Any]]:
    """Of an ATen operator: its name, its arguments' names and their defaults. Any other has no name."""
    arguments = operator._schema.arguments if hasattr(operator, "_schema") else ()
    name = operator._schema.name.removeprefix("aten::") if arguments else ""
    defaults = {each.name: each.default_value for each in arguments if each.has_default_value()}
    return name, tuple(each.name for each in arguments), defaults


def is_pointwise(operator: Any) -> bool:
    return torch.Tag.pointwise in getattr(operator, "tags", ())


@functools.cache
def is_view_in_place(operator: Any) -> bool:
    """Whether it changes the shape of its first operand, as ``transpose_`` does."""
    return torch.Tag.inplace_view in getattr(operator, "tags", ())


@functools.cache
def composite_kernel(operator: Any) -> Callable[..., Any] | None:
    """For an ATen operator that is written in terms of others on all devices, as ``linear`` is."""
    keys = torch.DispatchKey
    has_kernel = operator.has_kernel_for_dispatch_key
    if not has_kernel(keys.CompositeImplicitAutograd) or has_kernel(keys.CPU) or has_kernel(keys.CUDA):
        return None
    return functools.partial(operator._op_dk, keys.CompositeImplicitAutograd)


def is_higher_order(function: Any) -> bool:
    """Whether it takes functions, as `torch.cond` does. It would refuse to run under a `DispatchMode`."""
    return isinstance(function, _HigherOrderOperator)


class CallView:
    """What `option`, `saved` and `layouts` read of a node, for a call that has none. It holds no graph."""

    _raw_saved_index = _raw_saved_indices = None

    def __init__(self, arguments: Mapping[str, Any], outputs: Sequence[Layout]) -> None:
        self._arguments, self._input_metadata = arguments, outputs

    def __getattr__(self, name: str) -> Any:
        if (argument := name.removeprefix("_saved_")) == name or argument not in self._arguments:
            raise AttributeError(name)
        value = self._arguments[argument]
        return tuple(value) if type(value) is list else value
