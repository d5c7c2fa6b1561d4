"""Reading the tensors that a node saved, whether it holds them itself or a hook supplies them."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from backjac._memory import require_room
from backjac._messages import quoted
from backjac._torch import checkpoints
from backjac._torch.buffers import before_each_module, spare_buffers
from backjac._torch.graph import Node, is_custom, kind_of
from backjac._torch.passes import in_new_task, in_own_task
from backjac._torch.support import private
from backjac.errors import ModifiedValueError, UnsupportedError

T = TypeVar("T")

_without_modes = private("torch.utils._python_dispatch._disable_current_modes")

_SPARSE = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc

#: By type of node: for each tensor that it can save, the attributes that hold it packed and unpacked.
_BUILT_IN: dict[type, dict[str, tuple[str, str]]] = {}
_CUSTOM = {"tensors": ("_raw_saved_tensors", "saved_tensors")}


def _tensor_names(node: Node) -> dict[str, tuple[str, str]]:
    if (cls := node.__class__) in _BUILT_IN:
        return _BUILT_IN[cls]
    if not is_custom(node):
        names = [name.removeprefix("_raw_saved_") for name in dir(cls) if name.startswith("_raw_saved_")]
        return _BUILT_IN.setdefault(cls, {name: (f"_raw_saved_{name}", f"_saved_{name}") for name in names})
    if getattr(node._forward_cls, "clear_saved_tensors_on_access", False):
        raise UnsupportedError(
            f"{kind_of(node)} lets its saved tensors be read only once, and backjac reads them too. "
            "Set clear_saved_tensors_on_access = False on that Function."
        )
    return _CUSTOM


def saves_tensors(node: Node) -> bool:
    """Whether nodes of this type can save any tensor."""
    return bool(_tensor_names(node))


def can_save(node: Node, name: str) -> bool:
    return name in _tensor_names(node)


def _has_hook(node: Node, raw: Any) -> bool:
    if raw is None or (type(raw) is not tuple and raw.unpack_hook is None):
        return False
    hooks = [item.unpack_hook for item in (raw if isinstance(raw, tuple) else [raw]) if item and item.unpack_hook]
    for hook in hooks:
        checkpoints.make_repeatable(hook)
    return bool(hooks)


def _read(node: Node, attribute: str) -> Any:
    with INTACT:
        return getattr(node, attribute)


def saved(node: Node, name: str) -> Any:
    """A tensor that the forward operation saved, still attached to the graph; None if none was needed."""
    packed, unpacked = _tensor_names(node)[name]
    try:
        if not _has_hook(node, getattr(node, packed)):
            return getattr(node, unpacked)
    except RuntimeError:
        with INTACT:
            raise
    value = with_saved_tensors(node, functools.partial(_read, node, unpacked))
    return _written_out(node, value) if isinstance(value, Tensor) and value.layout in _SPARSE else value


def _written_out(node: Node, sparse: Tensor) -> Tensor:
    """A sparse saved tensor as a dense one. A hook hid its layout, so the rule for dense operands was chosen."""
    require_room(
        sparse.numel() * sparse.element_size(),
        sparse.device,
        f"The dense form of a sparse operand of {kind_of(node)}",
        "Move that operation out of the checkpointed region, or out of the block with hooks for saved tensors.",
    )
    return sparse.to_dense()


def with_saved_tensors(node: Node, work: Callable[[], T]) -> T:
    """`in_own_task` for work that reads what a hook supplies. Recomputed layers update no running statistics."""
    with INTACT:
        packed = [getattr(node, name) for name, _ in _tensor_names(node).values()]
    items = [item for raw in packed for item in (raw if type(raw) is tuple else [raw]) if item]
    slots = [slot for slot in map(checkpoints.slot_of, items) if slot]
    with _sparing_buffers():
        if not slots:
            return in_own_task(work)
        tensors = checkpoints.tensors_of(slots)
        return in_new_task(functools.partial(checkpoints.with_lent, slots, tensors, work))


def stored_tensors(node: Node) -> list[Tensor]:
    """The saved tensors that cost nothing to read. Raises if one was freed or changed in place."""
    found: list[Tensor] = []
    try:  # as ``with INTACT``, which would double the time
        for packed, unpacked in (_BUILT_IN.get(type(node)) or _tensor_names(node)).values():
            raw = getattr(node, packed)
            if type(raw) is tuple:
                found += () if _has_hook(node, raw) else [each for each in getattr(node, unpacked) if each is not None]
            elif raw is not None and raw.unpack_hook is not None:
                _has_hook(node, raw)  # which prepares some, and refuses others
            elif (value := getattr(node, unpacked)) is not None:
                found += value if type(value) is tuple else (value,)
    except RuntimeError:
        with INTACT:
            raise
    return found


def has_saved_tensor_hooks(node: Node) -> bool:
    """Whether a hook supplies some saved tensor, as under checkpointing."""
    with INTACT:
        return any(_has_hook(node, getattr(node, packed)) for packed, _ in _tensor_names(node).values())


@contextlib.contextmanager
def _sparing_buffers() -> Iterator[None]:
    """Each module that this thread calls in the block works on copies of its buffers."""
    with contextlib.ExitStack() as stack:

        def spare(module: nn.Module) -> None:
            if module._buffers:
                with _without_modes():  # a selective checkpoint counts the operators of its region
                    stack.enter_context(spare_buffers([module]))

        stack.enter_context(before_each_module(spare))
        yield


class _Intact(contextlib.AbstractContextManager[None]):
    """Rewords the errors of autograd that have a cause and a remedy."""

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if not isinstance(error, RuntimeError):
            return
        if "modified by an inplace operation" in str(error):
            raise ModifiedValueError(
                "A tensor that its derivative needs was changed in place after it was used. Change a copy, make "
                "the change (an optimizer step, for one) after the backward pass, or run the forward pass again."
            ) from error
        if "already been freed" in str(error):
            raise ModifiedValueError(
                "An earlier backward pass freed the tensors that its derivative needs. Pass retain_graph=True "
                "to that pass, or run the forward pass again."
            ) from error
        if re.match(r"(the )?derivative for .* is not implemented", str(error)):
            raise UnsupportedError(
                f"This needs a derivative that PyTorch lacks: {quoted(error)}. If it is a second derivative, ask for "
                "a first-order quantity, or write that operation in plain ones."
            ) from error


INTACT = _Intact()
