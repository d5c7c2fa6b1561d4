"""Putting the hooks on modules and taking them off: for good by `extend`, or for a while by `attach`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.parametrize import ParametrizationList
from torch.utils.hooks import RemovableHandle

from backjac._messages import shown
from backjac._torch.compiler import Eager
from backjac._trees import tensors_in
from backjac.derivatives.registry import has_own_rule
from backjac.engine.calls import apart, current
from backjac.engine.graph.trace import MODULE_LABEL
from backjac.engine.hooks import ATTRIBUTE, Recorder, label_of, recorders_of
from backjac.engine.ops import watch_heads

Module = TypeVar("Module", bound=nn.Module)


def extend(module: Module, debug: bool = False, use_converter: bool = False, *, batch_dim: int | None = None) -> Module:
    """Make a model or a loss known to `extract`. It stays the same object, and behaves as before.

    A sample is a row of the model's input, and is followed from there to the loss.

    Args:
        module: Extended in place, with all its submodules.
        debug: Accepted for BackPACK's sake; see `explain`.
        use_converter: Accepted for BackPACK's sake. No model needs converting.
        batch_dim: States that the samples are the indices on this axis of the module's outputs.
    """
    _require_module(module, "extend")
    if not isinstance(batch_dim, int | None):
        raise TypeError(f"batch_dim must be the number of an axis, but got {shown(batch_dim)}.")
    unextend(module)
    for part, name in _hookable(module).items():
        if watched := recorders_of(part):
            watched[0].install(part, name, batch_dim)
        setattr(part, ATTRIBUTE, watched[0] if watched else Recorder(part, name, batch_dim))
    return module


def unextend(module: Module) -> Module:
    """Undo `extend`, in place. Results that were stored on the parameters stay.

    It also removes the hooks from a copy of a model that an optimizer was watching.
    """
    _require_module(module, "unextend")
    for part in module.modules():
        vars(part).pop(ATTRIBUTE, None)
        for recorder in recorders_of(part):
            if not recorder.watchers:
                recorder.uninstall()
    return module


def batch_dim_of(module: nn.Module | None) -> int:
    """The axis of the samples that the module was extended with; 0 if it was not."""
    recorder: Recorder | None = getattr(module, ATTRIBUTE, None)
    return (recorder and recorder.stated_axis) or 0


def disable() -> contextlib.AbstractContextManager[None]:
    """Forward passes that this thread makes in the block are not recorded, as if no model were extended."""
    return apart(disabled=True)


def attach(*modules: Any) -> list[Recorder]:
    """Record these modules, or those that these methods are bound to, until each recorder's `remove` is called."""
    return [_watch(part, name) for part, name in _hookable(*modules).items()]


def _watch(module: nn.Module, name: str) -> Recorder:
    recorder = next(iter(recorders_of(module)), None) or Recorder(module, name, None)
    recorder.belong_to(module, recorder.is_root or not name)
    recorder.watchers += 1
    return recorder


@contextlib.contextmanager
def recording(*modules: Any, has_loss: bool = True) -> Iterator[None]:
    """Forward passes of these modules in the block are recorded, with grad mode on. Other callables are ignored.

    Without ``has_loss``, only the outermost modules' outputs are marked, and most layers just leave their name.
    """
    handles: list[Recorder | RemovableHandle] = []
    for part, name in _hookable(*modules).items():
        if has_loss or not name or isinstance(part, nn.TransformerEncoder) or has_own_rule(part):
            handles.append(_watch(part, name))
        elif ATTRIBUTE not in vars(part):
            handles.append(part.register_forward_hook(functools.partial(_leave_name, name)))
    watch_heads(handles, True)
    try:
        with apart(disabled=False, keeps_outputs=True), torch.enable_grad(), Eager():
            yield
    finally:
        watch_heads(handles, False)
        for handle in handles:
            handle.remove()


def _leave_name(name: str, module: nn.Module, args: Any, result: Any) -> None:
    """A forward hook that only writes the module's name on its outputs' nodes, for use in messages."""
    if is_dynamo_compiling() or not (follower := current.stack.follower):
        return
    was_watched = follower.pop()
    for tensor in tensors_in(result):
        if (node := tensor.grad_fn) is not None:
            metadata: Any = node.metadata
            metadata.setdefault(MODULE_LABEL, label_of(module, name))
    if was_watched:
        follower.push()


def _hookable(*modules: Any) -> dict[nn.Module, str]:
    """The parts of these modules, or of those that these methods are bound to, with their names."""
    parts: dict[nn.Module, str] = {}
    owners = [getattr(module, "__self__", module) for module in modules]
    for owner in dict.fromkeys([owner for owner in owners if isinstance(owner, nn.Module)]):
        parts |= {part: name for name, part in owner.named_modules() if not isinstance(part, torch.jit.ScriptModule)}
    # What a parametrization returns is a weight, even when it is read outside the model.
    for parametrizations in [part for part in parts if isinstance(part, ParametrizationList)]:
        for part in parametrizations.modules():
            parts.pop(part, None)
    return parts


def _require_module(module: Any, function: str) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"{function} takes an instance of nn.Module, but got {shown(module)}. If that is a class, call it first. "
            "A loss written as a function needs no extend."
        )
