"""The forward hooks of an extended model. All they do is leave `marks` on the autograd graph.

Pickled models refer to `Recorder` and its hooks by name, so those names and its attributes are a stored format.
"""

from __future__ import annotations

import functools
import itertools
import math
import sys
import weakref
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.utils.hooks import RemovableHandle

from backjac import _torch
from backjac._torch import runtime
from backjac._trees import instances_in, tensors_in
from backjac.derivatives.registry import has_own_rule
from backjac.engine.calls import CallStack, Running, current, follow, is_fused, spare_encoders
from backjac.engine.graph.trace import MODULE_LABEL
from backjac.engine.loss_following import may_mix_without_grad
from backjac.engine.marks import INNER, LOSS, Call, LossMark, is_recording, mark_outputs, state
from backjac.engine.ops import watch_heads
from backjac.engine.ops.registered import record_registered_call
from backjac.losses.registry import HESSIANS

ATTRIBUTE = "_backjac_recorder"  #: under which an extended module holds its `Recorder`


class Recorder:
    """The hooks on one module, shared by `extend` and by all who watch the module for a while.

    Attributes:
        stated_axis: The ``batch_dim`` that the user gave.
        depth: How many modules lie above it.
        quiet: For each kind of call that was watched, whether it touched no data. See `CallStack`.
        rank: Its place among all modules, by the time that each first returned.
    """

    watchers = rank = 0  # a copy has no watchers
    is_root = False
    _module: Callable[[], nn.Module | None] | None = None  # a model stored in format 1 learns it in its first call

    def __init__(self, module: nn.Module, name: str, batch_dim: int | None) -> None:
        self.handles: list[RemovableHandle] = []
        self.install(module, name, batch_dim)

    def install(self, module: nn.Module, name: str, batch_dim: int | None) -> None:
        self.uninstall()
        self.label = label_of(module, name)
        self.stated_axis = batch_dim
        self.depth = _depth_of(self.label)
        self.quiet = dict[Hashable, bool]()
        self.belong_to(module, not name)
        self._hook(module)

    def _hook(self, module: nn.Module) -> None:
        self.handles = [
            module.register_forward_pre_hook(self.before, prepend=True, with_kwargs=True),
            module.register_forward_hook(self.after, with_kwargs=True, always_call=True),
        ]
        if has_own_rule(module):  # first, since the rule does not describe what the user's hooks do to the output
            self.handles.append(module.register_forward_hook(self.span, with_kwargs=True, prepend=True))

    def uninstall(self) -> None:
        for handle in self.handles:
            handle.remove()
        _roots.pop(self, None)

    def belong_to(self, module: nn.Module, is_root: bool) -> Callable[[], nn.Module | None]:
        self._module, self.is_root = weakref.ref(module), is_root
        if is_root:
            _roots[self] = None
        return self._module

    def remove(self) -> None:
        """End one watch. The hooks stay while the module is extended, or watched by another."""
        self.watchers -= 1
        module = self._module() if self._module else None
        if not self.watchers and (module is None or vars(module).get(ATTRIBUTE) is not self):
            self.uninstall()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "watchers": 0, "quiet": {}, "_module": self._module and self._module()}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        vars(self).update(stored, _module=None)
        if "batch_dim" in stored:  # formats 1 and 2, in which 0 was the default and the first hook got no keywords
            self.stated_axis = vars(self).pop("batch_dim") or None
            self.depth = _depth_of(self.label)
            self.quiet = {}
            runtime.give_keywords(self.handles[0])
        if stored.get("_module") is not None:
            self.belong_to(stored["_module"], self.is_root)

    def before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if is_dynamo_compiling() or (stack := current.stack).quiet_depth < self.depth or is_compiling():
            return
        stack.forget_interrupted()
        if stack.running:
            self._enter(stack, module, args, kwargs, sys._getframe(1))
        # Within a backward pass, a checkpoint repeats an earlier call. But an operator's backward makes a new one.
        elif is_recording(bool(stack.of_the_loss)) and (state.keeps_outputs or not _torch.in_backward()):
            self._enter_outermost(stack, module, args, kwargs, sys._getframe(1))

    def after(self, module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        if is_dynamo_compiling() or (stack := current.stack).quiet_depth < self.depth or is_compiling():
            return
        if not stack.running or stack.running[-1].module is not module or not (follower := stack.follower):
            return
        running = stack.running.pop()
        self.rank, stack.quiet_depth = self.rank or next(_ranks), running.quiet_depth
        if result is not None and is_fused(module, args, kwargs):
            follower.record.keep_rows(args[0] if args else kwargs["src"], result)
        if not stack.running:
            stack.forget_interrupted()
            running.call.escapes = follower.record.finish(result)
            self._record(running.call, module, args, kwargs, result)
            if stack.of_the_loss:
                stack.of_the_loss.resume(running.call, follower.record, result)
            return
        follower.pop()
        if runtime.is_loss_module(module) or not self._mark_inner(running.call.parent, result):
            self._record(running.call, module, args, kwargs, result)
            follower.record.count += running.call.returns_loss  # its callers may be cut open, and so are not quiet
        if running.kind and result is not None:
            # What passes its input on may only be switched off for now. Compiled code reads data unseen.
            is_idle = bool(args) and result is args[0] and not type(module).__module__.startswith("torch.")
            follower.record.count += is_idle or any(running.kind[1:2])
            self.quiet.setdefault(running.kind, follower.record.count == running.count)
        follower.record.where = running.where
        if running.was_watched:
            follower.push()

    def after_layer(self, module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        """The only hook of a layer in format 2. It gets today's hooks, and this one call counts as it did then."""
        if not is_compiling():
            for handle in self.handles:
                handle.remove()
            self._hook(module)
            self.before(module, args, kwargs)
            if len(running := current.stack.running) == 1 and running[0].module is module:
                running[0].call.batch_dim = self.stated_axis or 0
            self.after(module, args, kwargs, result)

    def span(self, module: nn.Module, args: Any, kwargs: Any, result: Any) -> Any:
        """The hook of a layer that the user registered."""
        if is_compiling() or not is_recording():
            return result
        recorded = record_registered_call(module, args, kwargs, result)
        if recorded is not result and (follower := current.stack.follower):
            follower.record.keep_rows(tensors_in((args, kwargs))[0], recorded)
        return recorded

    def _enter_outermost(self, stack: CallStack, module: nn.Module, args: Any, kwargs: Any, frame: FrameType) -> None:
        if stack.of_the_loss:
            stack.of_the_loss.pause((args, kwargs))
        call = Call(self._reference(module), None, self.stated_axis)
        call.is_split = runtime.is_data_parallel(module)
        runtime.run_hook_last(module, self.handles[1])
        watch_heads(stack, True)
        spare_encoders(stack, True)
        stack.follower = follow(call, module, args, kwargs, self.label)
        stack.running.append(Running(call, module, frame, None, 0, self.label, math.inf, False))
        if not (torch.is_grad_enabled() or may_mix_without_grad(module)):
            stack.quiet_depth = self.depth
        elif not (runtime.is_loss_module(module) or is_fused(module, args, kwargs)):
            stack.follower.push()

    def _enter(self, stack: CallStack, module: nn.Module, args: Any, kwargs: Any, frame: FrameType) -> None:
        follower, kind = stack.follower, None
        assert follower
        record, was_watched, quiet_depth = follower.record, follower.pop(), stack.quiet_depth
        if was_watched and torch.is_grad_enabled() and not state.keeps_outputs:
            given = instances_in((*args, *kwargs.values()), Tensor)
            kind = module.training, *[id(each) in record.flows and bool(record.flow_of(each)) for each in given]
        if is_quiet := self.quiet.get(kind, False):
            stack.quiet_depth = self.depth
        call = Call(self._reference(module), stack.running[-1].call, self.stated_axis)
        kind = None if is_quiet else kind
        stack.running.append(Running(call, module, frame, kind, record.count, record.where, quiet_depth, was_watched))
        record.where = self.label
        is_trusted = is_quiet and not stack.of_the_loss  # under clipping, it must not begin to detach unseen
        if was_watched and not (is_trusted or is_fused(module, args, kwargs)):
            follower.push()

    def _reference(self, module: nn.Module) -> Callable[[], nn.Module | None]:
        if self._module is None:
            return self.belong_to(module, self.label.startswith("the model"))
        # A shallow copy shares its hooks with the original. So does a replica, which is gone before the backward pass.
        return self._module if self._module() is module or runtime.is_data_parallel(module) else weakref.ref(module)

    def _mark_inner(self, parent: Call | None, result: Any) -> bool:
        """Leave the light mark on a tensor, or a plain tuple of them. False if ``result`` needs a closer look."""
        for tensor in result if type(result) is tuple else (result,):
            if type(tensor) is Tensor and tensor.ndim:
                if (node := tensor.grad_fn) is not None:
                    metadata: Any = node.metadata
                    metadata.setdefault(INNER, []).append((self._module, parent, self.stated_axis))
                    metadata.setdefault(MODULE_LABEL, self.label)
            elif tensor is not None:
                return False
        return True

    def _record(self, call: Call, module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        tensors = [tensor for tensor in tensors_in(result) if tensor.grad_fn is not None]
        if not tensors:
            return
        call.returns_loss = any(not tensor.dim() for tensor in tensors)
        if any(tensor.dim() for tensor in tensors) and not runtime.is_loss_module(module):
            mark_outputs(call, result, (MODULE_LABEL, self.label))
            return
        call.wraps_model = any(p.requires_grad for child in module.children() for p in child.parameters())
        call.is_loss = not call.wraps_model
        if call.is_loss:
            _mark_loss(tensors, call, module, args, kwargs)


_roots: weakref.WeakKeyDictionary[Recorder, None] = weakref.WeakKeyDictionary()


def _depth_of(label: str) -> int:
    return label.count(".") + label.startswith("module")


def rank_of(module: nn.Module) -> int:
    """`Recorder.rank`, or 0 for a module that has not run."""
    return max((recorder.rank for recorder in recorders_of(module)), default=0)


_ranks = itertools.count(1)


def recorded_models() -> list[nn.Module]:
    """Every module that is extended or watched as a whole, and not as a part of another."""
    recorders = (reference() for reference in _roots.keyrefs())  # a copy that no other thread can interrupt
    found = (recorder._module() for recorder in recorders if recorder and recorder._module)
    return [module for module in found if module is not None]


def name_of(parameter: Tensor) -> str:
    """For messages: with its name in a recorded model, if it has one."""
    names = (name for model in recorded_models() for name, each in model.named_parameters() if each is parameter)
    name = next(names, None)
    return ("a parameter" if name is None else f"parameter '{name}'") + f" of shape {list(parameter.shape)}"


def _mark_loss(results: list[Tensor], call: Call, module: nn.Module, args: Any, kwargs: Any) -> None:
    given = [tensor for tensor in tensors_in((args, kwargs)) if tensor.grad_fn is not None]
    inputs, hessian = [_torch.edge_of(tensor) for tensor in given], None
    has_one_input = len(given) == 1 and bool(args) and given[0] is args[0]
    if type(module) in HESSIANS and has_one_input and [result.dim() for result in results] == [0]:
        hessian = functools.partial(HESSIANS[type(module)], module, args[0].detach(), *args[1:], **kwargs)
    for node in {_torch.edge_of(result)[0] for result in results} - {node for node, _ in inputs}:
        node.metadata[LOSS] = LossMark(call, inputs, hessian)


def recorders_of(module: nn.Module) -> list[Recorder]:
    """Those whose hooks are on this module."""
    owners = (getattr(hook, "__self__", None) for hook in runtime.forward_hooks(module))
    return list(dict.fromkeys(owner for owner in owners if isinstance(owner, Recorder)))


def label_of(module: nn.Module, name: str) -> str:
    """For messages. The model itself has the empty ``name``."""
    return f"module '{name}' ({type(module).__name__})" if name else f"the model ({type(module).__name__})"
