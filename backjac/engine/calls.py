"""The calls of extended modules that are running in each thread, and the `Follower` of the outermost."""

from __future__ import annotations

import contextlib
import inspect
import math
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.utils.rnn import PackedSequence

from backjac import _torch
from backjac._trees import instances_in, tensors_in
from backjac.engine._wrapping import Wrapping
from backjac.engine.following import Follower
from backjac.engine.loss_following import LossFollower
from backjac.engine.marks import Argument, Call, packed_rows, state
from backjac.engine.ops import watch_heads
from backjac.engine.record import Record, returned_label
from backjac.engine.samples.flows import Source
from backjac.engine.samples.labels import Label


class Running(NamedTuple):
    """One call of a module.

    Attributes:
        frame: Of PyTorch's code that runs its hooks.
        kind: The module's mode and which arguments are data, if it is watched to find out whether it is quiet.
        count, where, quiet_depth: Those of the `Record` and the `CallStack`, as the call found them.
        was_watched: Whether the follower was on before.
    """

    call: Call
    module: nn.Module
    frame: FrameType
    kind: tuple[bool, ...] | None
    count: int  # type: ignore[assignment]
    where: str
    quiet_depth: float
    was_watched: bool


@dataclass(slots=True)
class CallStack:
    """Watching a call costs time. A module that has touched no data is *quiet*, and only clipping watches alike calls.

    Attributes:
        running: The outermost first.
        quiet_depth: How deep in its model the running quiet module lies. The hooks of deeper ones do nothing.
        of_the_loss: Inside `following_losses`, the follower that is on while no call is running.
    """

    running: list[Running] = field(default_factory=list)
    follower: Follower | None = None
    quiet_depth: float = math.inf
    of_the_loss: LossFollower | None = None

    def forget_interrupted(self) -> None:
        """No hook runs after a KeyboardInterrupt, so a call is running only if its frame is still on the stack."""
        while self.running:
            frame: FrameType | None = sys._getframe()
            while frame is not None and frame is not self.running[-1].frame:
                frame = frame.f_back
            if frame is not None:
                return
            self.quiet_depth = self.running.pop().quiet_depth
        if self.follower:
            self.follower.remove()
            self.follower = None
            watch_heads(self, False)
            spare_encoders(self, False)


class _Current(threading.local):
    def __init__(self) -> None:
        self.stack = CallStack()


current = _Current()


@contextlib.contextmanager
def apart(disabled: bool, keeps_outputs: bool = False) -> Iterator[None]:
    """Calls in the block are outermost ones, even inside the forward pass of another model."""
    previous = current.stack, state.disabled, state.keeps_outputs
    current.stack, state.disabled, state.keeps_outputs = CallStack(), disabled, keeps_outputs
    try:
        yield
    finally:
        current.stack.forget_interrupted()
        current.stack, state.disabled, state.keeps_outputs = previous


@contextlib.contextmanager
def following_losses() -> Iterator[None]:
    """In the block, the batch is also followed from the models' outputs into the loss."""
    stack = current.stack
    if stack.of_the_loss:
        yield
        return
    stack.of_the_loss = follower = LossFollower()
    spare_encoders(follower, True)
    try:
        yield
    finally:
        spare_encoders(follower, False)
        stack.of_the_loss = None
        follower.remove()


def follow(call: Call, module: nn.Module, args: Any, kwargs: dict[str, Any], where: str) -> Follower:
    """The follower of an outermost call, which also learns its arguments."""
    given = [*args, *_in_signature_order(module, kwargs)]
    tensors = _with_rows(given) or _with_rows([vars(each) for each in given if _is_plain_object(each)])
    tensors = [x for x in tensors if not isinstance(x, nn.Parameter)] or tensors[:1]
    arrays = [] if tensors else _with_rows(list(_arrays_in(given)))
    tensors = tensors or arrays
    call.thread, call.continues = threading.get_ident(), any(x.grad_fn is not None for x in tensors)
    # What was computed from parameters may be shared by the samples. If it is not, it has its label already.
    tensors = [x for x in tensors if x.grad_fn is None or x is tensors[0]]
    known: dict[Tensor, Label] = {x: label for x in tensors if (label := returned_label(x))}
    for packed in instances_in(given, PackedSequence):
        owners = packed_rows(packed)
        known[packed.data] = Label(owners.samples, 0, owners)
    items = {x: (index, len(each)) for each in _lists_in(given) for index, x in enumerate(each)}
    first_rows = next((known[x].samples if x in known else len(x) for x in tensors), 0)
    sources = [Source(x.shape, first_rows, items.get(x), known.get(x), x is tensors[0]) for x in tensors]
    call.arguments = [Argument(source, weakref.ref(x), _piece_of(x)) for source, x in zip(sources, tensors)]
    record = Record(zip(tensors, sources), where)
    record.arrays = list(zip(arrays, sources))
    return Follower(record)


def is_fused(module: nn.Module, args: Any, kwargs: Any) -> bool:
    """Whether this call is of a frozen encoder. Under a mode it would leave its fast path, which pads with zeros."""
    return type(module).forward is nn.TransformerEncoder.forward and _has_fast_path(module, args, kwargs)


def _has_fast_path(encoder: nn.Module, args: Any, kwargs: Any) -> bool:
    source = args[0] if args else kwargs.get("src")
    if encoder.training or not getattr(encoder, "use_nested_tensor", False) or not isinstance(source, Tensor):
        return False
    needs_graph = torch.is_grad_enabled() and any(x.requires_grad for x in (source, *encoder.parameters()))
    return source.dim() == 3 and not needs_graph


def _encode_unfollowed(forward: Callable[..., Tensor], encoder: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    """Turn the follower off for a frozen encoder that has no hooks to do so. Its rows stay apart."""
    follower = None if is_compiling() else current.stack.follower or current.stack.of_the_loss
    if not (follower and _has_fast_path(encoder, args, kwargs) and follower.pop()):
        return forward(encoder, *args, **kwargs)
    try:
        result = forward(encoder, *args, **kwargs)
        follower.record.keep_rows(args[0] if args else kwargs["src"], result)
    finally:
        follower.push()
    return result


spare_encoders = Wrapping(nn.TransformerEncoder, "forward", _encode_unfollowed).set_for


def _with_rows(tree: Any) -> list[Tensor]:
    return [x for x in dict.fromkeys(tensors_in(tree)) if x.dim() and not x.is_nested]


def _arrays_in(arguments: Iterable[Any]) -> Iterator[Tensor]:
    """The NumPy arrays and the lists of numbers, bare or in a dictionary."""
    for argument in arguments:
        if isinstance(argument, dict):
            yield from _arrays_in(argument.values())
        elif isinstance(argument, list) or hasattr(argument, "__array_interface__"):
            if isinstance(argument, list):  # PyTorch warns of a list of arrays
                argument = [row.tolist() if hasattr(row, "tolist") else row for row in argument]
            with contextlib.suppress(TypeError, ValueError):  # ragged, or no numbers
                yield torch.tensor(argument, dtype=torch.float64, device="cpu")


def _in_signature_order(module: nn.Module, kwargs: dict[str, Any]) -> list[Any]:
    """So that the order of a dictionary's keys does not matter."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None) if len(kwargs) > 1 else None
    names = code.co_varnames[: code.co_argcount] if code else ()
    return list(({name: kwargs[name] for name in names if name in kwargs} | kwargs).values())


def _is_plain_object(argument: Any) -> bool:
    return hasattr(argument, "__dict__") and not callable(argument)


def _lists_in(tree: Any) -> Iterator[list[Tensor] | tuple[Tensor, ...]]:
    """Those that hold nothing but tensors."""
    for part in tree.values() if isinstance(tree, dict) else tree:
        if type(part) in (list, tuple) and all(isinstance(each, Tensor) for each in part):
            yield part
        elif isinstance(part, (list, tuple, dict)):
            yield from _lists_in(part)


def _piece_of(tensor: Tensor) -> tuple[int, int] | None:
    """For some of the rows of a larger tensor: which tensor that is, and where they begin."""
    base = _torch.base_of(tensor)
    is_piece = base is not None and base.dim() == tensor.dim() and base.shape[1:] == tensor.shape[1:]
    return (id(base), int(tensor.storage_offset())) if is_piece else None
