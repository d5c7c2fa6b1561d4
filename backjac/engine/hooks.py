"""The forward hooks of an extended model. All they do is leave marks on the autograd graph, which die with it.

Pickled models refer to `Recorder` and its two hooks by name, so those names and its attributes are a stored format.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from backjac.engine import _torch
from backjac.engine._torch import Edge
from backjac.engine._trees import tensors_in
from backjac.engine.graph.registered_calls import has_own_rule, record_registered_call
from backjac.engine.graph.steps import MODULE_LABEL
from backjac.engine.samples.sample_index import SampleIndex
from backjac.losses import LossHessian
from backjac.losses.registry import HESSIANS

Module = TypeVar("Module", bound=nn.Module)

OUTPUTS, LOSS = "backjac.outputs", "backjac.loss"  #: keys in ``node.metadata``
_ATTRIBUTE = "_backjac_recorder"


@dataclass(eq=False, slots=True)
class Call:
    """One call of an extended module. It holds nothing strongly that could hold the graph."""

    module: weakref.ref[nn.Module]
    parent: Call | None
    thread: int
    inputs: list[weakref.ref[Tensor]] = field(default_factory=list)
    is_loss: bool = False  #: it returned only a loss, computed from what it was given
    wraps_model: bool = False  #: it returned only a loss, and the model is among the modules that it called

    @property
    def is_outermost(self) -> bool:
        return self.parent is None or (self.parent.wraps_model and self.parent.is_outermost)

    @property
    def is_inside_loss(self) -> bool:
        return self.parent is not None and (self.parent.is_loss or self.parent.is_inside_loss)

    @property
    def top(self) -> Call:
        return self if self.parent is None else self.parent.top


class Output(NamedTuple):
    """Marks output ``index`` of a node as returned by ``call``. It has no owners if it lacks the sample axis."""

    index: int  # type: ignore[assignment]
    call: Call
    owners: SampleIndex | None


class Loss(NamedTuple):
    """Marks a node as the result of an extended loss, with its Hessian by the first input if one is registered."""

    call: Call
    inputs: list[Edge]
    hessian: Callable[[], LossHessian] | None


class _State(threading.local):
    def __init__(self) -> None:
        self.calls: list[tuple[Call, FrameType]] = []
        self.disabled = False


_state = _State()


class Recorder:
    """The pair of hooks on one module."""

    def __init__(self, module: nn.Module, name: str, batch_dim: int) -> None:
        kind = type(module).__name__
        self.label = f"module '{name}' ({kind})" if name else f"the model ({kind})"
        self.batch_dim = batch_dim
        self.handles = [
            module.register_forward_pre_hook(self.before, prepend=True),
            module.register_forward_hook(self.after, with_kwargs=True, always_call=True),
        ]
        if has_own_rule(module):  # first, since the rule does not describe what the user's hooks do to the output
            self.handles.append(module.register_forward_hook(self.span, with_kwargs=True, prepend=True))

    def remove(self) -> None:
        for handle in self.handles:
            handle.remove()

    def before(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or not _is_recording():
            return
        calls, frame = _state.calls, sys._getframe(1)
        while calls and not _encloses(calls[-1][1], frame):  # left behind by a KeyboardInterrupt
            calls.pop()
        if not calls:
            _torch.run_hook_last(module, self.handles[1])
        parent = calls[-1][0] if calls else None
        calls.append((Call(weakref.ref(module), parent, threading.get_ident()), frame))

    def after(self, module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        if torch.compiler.is_compiling() or not _state.calls or _state.calls[-1][0].module() is not module:
            return
        call = _state.calls.pop()[0]
        tensors = [tensor for tensor in tensors_in(result) if tensor.grad_fn is not None]
        outputs = [] if _torch.is_loss_module(module) else [tensor for tensor in tensors if tensor.dim()]
        if call.parent is None:
            call.inputs = [weakref.ref(tensor) for tensor in tensors_in((args, kwargs))]
        for output in outputs:
            self._mark(output, call)
        if tensors and not outputs:
            call.wraps_model = any(p.requires_grad for child in module.children() for p in child.parameters())
            call.is_loss = not call.wraps_model
        if call.is_loss:
            _mark_loss(tensors, call, module, args, kwargs)

    def span(self, module: nn.Module, args: Any, kwargs: Any, result: Any) -> Any:
        if torch.compiler.is_compiling() or not _is_recording():
            return result
        return record_registered_call(module, args, kwargs, result)

    def _mark(self, output: Tensor, call: Call) -> None:
        node, index = _torch.edge_of(output)
        rank, metadata = output.dim(), node.metadata
        has_axis = -rank <= self.batch_dim < rank and not output.is_nested
        owners = SampleIndex.along(output.shape, self.batch_dim % rank) if has_axis else None
        metadata.setdefault(OUTPUTS, []).append(Output(index, call, owners))
        metadata.setdefault(MODULE_LABEL, self.label)
        # An in-place operation on a view drops the view's node from the graph, but keeps that of its base.
        base = _torch.base_of(output) if owners and call.parent is None else None
        if owners and base is not None and base.grad_fn is not None and base.is_contiguous():
            stride = output.stride(self.batch_dim)
            if stride and (base.numel() == output.numel() or base.numel() == stride * owners.samples):
                node, index = _torch.edge_of(base)
                node.metadata.setdefault(OUTPUTS, []).append(Output(index, call, SampleIndex(owners.samples, stride)))


def _mark_loss(results: list[Tensor], call: Call, module: nn.Module, args: Any, kwargs: Any) -> None:
    given = [tensor for tensor in tensors_in((args, kwargs)) if tensor.grad_fn is not None]
    inputs, hessian = [_torch.edge_of(tensor) for tensor in given], None
    has_one_input = len(given) == 1 and bool(args) and given[0] is args[0]
    if type(module) in HESSIANS and has_one_input and [result.dim() for result in results] == [0]:
        hessian = functools.partial(HESSIANS[type(module)], module, args[0].detach(), *args[1:], **kwargs)
    for node in {_torch.edge_of(result)[0] for result in results} - {node for node, _ in inputs}:
        node.metadata[LOSS] = Loss(call, inputs, hessian)


def _is_recording() -> bool:
    return torch.is_grad_enabled() and not _state.disabled and not _torch.is_transformed()


def _encloses(outer: FrameType, frame: FrameType | None) -> bool:
    while frame is not None and frame is not outer:
        frame = frame.f_back
    return frame is not None


def extend(module: Module, debug: bool = False, use_converter: bool = False, *, batch_dim: int = 0) -> Module:
    """Make a model or a loss known to `extract`. It stays the same object, and behaves as before.

    Args:
        module: Extended in place, with all its submodules.
        debug: Accepted for BackPACK's sake; see `explain`.
        use_converter: Accepted for BackPACK's sake. No model needs converting.
        batch_dim: The axis of the module's outputs that counts the samples.
    """
    _require_module(module, "extend")
    if not isinstance(batch_dim, int):
        raise TypeError(f"batch_dim must be the number of an axis, but got {batch_dim!r}.")
    unextend(module)
    for name, part in _hookable(module):
        setattr(part, _ATTRIBUTE, Recorder(part, name, batch_dim))
    return module


def unextend(module: Module) -> Module:
    """Undo `extend`, in place. Results that were stored on the parameters stay."""
    _require_module(module, "unextend")
    for part in module.modules():
        if recorder := vars(part).pop(_ATTRIBUTE, None):
            recorder.remove()
    return module


def batch_dim_of(module: nn.Module | None) -> int:
    """The axis of the samples that the module was extended with; 0 if it was not."""
    recorder: Recorder | None = getattr(module, _ATTRIBUTE, None)
    return recorder.batch_dim if recorder else 0


@contextlib.contextmanager
def disable() -> Iterator[None]:
    """Forward passes that this thread makes in the block are not recorded, as if no model were extended."""
    previous, _state.disabled = _state.disabled, True
    try:
        yield
    finally:
        _state.disabled = previous


def attach(*modules: Any) -> list[Recorder]:
    """Record, until the recorders are removed, whatever is not extended among these modules or their methods."""
    owners = [getattr(module, "__self__", module) for module in modules]
    parts = {part: name for owner in owners if isinstance(owner, nn.Module) for name, part in _hookable(owner)}
    return [Recorder(part, name, 0) for part, name in parts.items() if _ATTRIBUTE not in vars(part)]


@contextlib.contextmanager
def recording(*modules: Any) -> Iterator[None]:
    """Forward passes of these modules in the block are recorded, with grad mode on. Other callables are ignored."""
    recorders = attach(*modules)
    previous, _state.disabled, _state.calls = (_state.disabled, _state.calls), False, []
    try:
        with torch.enable_grad():
            yield
    finally:
        _state.disabled, _state.calls = previous
        for recorder in recorders:
            recorder.remove()


def _hookable(module: nn.Module) -> list[tuple[str, nn.Module]]:
    # What a parametrization returns is a weight, even when it is read outside the model.
    lists = (part for part in module.modules() if isinstance(part, ParametrizationList))
    skipped = {part for parametrizations in lists for part in parametrizations.modules()}
    parts = module.named_modules()
    return [
        (name, part) for name, part in parts if part not in skipped and not isinstance(part, torch.jit.ScriptModule)
    ]


def _require_module(module: Any, function: str) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"{function} takes an instance of nn.Module, but got {module!r}. If that is a class, call it first. "
            "A loss written as a function needs no extend."
        )
