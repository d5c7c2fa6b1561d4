"""PyTorch's private interface to the autograd graph: reading its nodes and what they saved, and calling them."""

from __future__ import annotations

import contextlib
import functools
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from backjac._buffers import spare_buffers
from backjac._memory import require_room
from backjac._torch import checkpoints
from backjac._torch.functions import call_backward
from backjac.errors import ModifiedValueError, UnsupportedError

T = TypeVar("T")
Node = Any  # autograd generates a class for each operation, and they share no static type
Edge = tuple[Node, int]  # a tensor in the graph: the node that made it, and which of its outputs it is

MEAN = 1  # how ATen writes reduction="mean"
_SPARSE = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc

_C: Any = torch._C
_autograd: Any = torch.autograd

AccumulateGrad: Any = _C._functions.AccumulateGrad  #: the node of a leaf, which it holds as ``variable``


class Layout(NamedTuple):
    """What is known of a tensor whose values may be gone."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def zeros(self, *leading: int) -> Tensor:
        return torch.zeros((*leading, *self.shape), dtype=self.dtype, device=self.device)

    def noise(self, generator: torch.Generator) -> Tensor:
        """A stack of one random vector with no entry near zero."""
        values = torch.rand((1, *self.shape), generator=generator, dtype=self.dtype, device=generator.device)
        return (values + 0.5).to(self.device)

    def placeholder(self) -> Tensor:
        """Zeros that take no memory."""
        return torch.zeros((), dtype=self.dtype, device=self.device).expand(self.shape)


# ---- reading the graph ----


def edge_of(tensor: Tensor | GradientEdge) -> Edge:
    if isinstance(tensor, Tensor):
        if tensor.grad_fn is not None:
            return tensor.grad_fn, tensor.output_nr
        tensor = torch.autograd.graph.get_gradient_edge(tensor)
    return tensor.node, tensor.output_nr


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that ``tensor`` is a view of."""
    return tensor._base


def flat_copy(tensors: Sequence[Tensor]) -> Tensor:
    """The entries of tensors with one dtype and device, one after another, for the cost of a single call."""
    flat: Tensor = torch._utils._flatten_dense_tensors(tensors)
    return flat.clone() if len(tensors) == 1 else flat


def version(tensor: Tensor) -> int:
    """How often the tensor has been changed in place."""
    return tensor._version


def is_alias(first: Tensor, second: Tensor) -> bool:
    """Whether the two share their storage."""
    return _C._is_alias_of(first, second)  # type: ignore[no-any-return]


def creation_order(node: Node) -> int:
    """Larger for a node that its thread made later."""
    return node._sequence_nr()  # type: ignore[no-any-return]


def layouts(node: Node) -> list[Layout]:
    """Of each output of the node's forward operation."""
    return [Layout(torch.Size(meta.shape), meta.dtype, meta.device) for meta in node._input_metadata]


def flat_layouts(nodes: Sequence[Node], only: Mapping[int, int]) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    """All `layouts` in one tuple, which is quicker to make and to compare, and where each node's part of it ends.

    Of the nodes whose index is in ``only``, it has just that output.
    """
    flat: list[Any] = []
    ends: list[int] = []
    for node in nodes:
        outputs = node._input_metadata
        for meta in outputs if len(outputs) == 1 or len(ends) not in only else [outputs[only[len(ends)]]]:
            flat += meta.shape
            flat += meta.dtype, meta.device
        ends.append(len(flat))
    return tuple(flat), tuple(ends)


def parse_layouts(part: Sequence[Any]) -> list[Layout]:
    """From one node's part of `flat_layouts`."""
    ends = [index + 2 for index, each in enumerate(part) if isinstance(each, torch.dtype)]
    return [Layout(torch.Size(part[a : b - 2]), *part[b - 2 : b]) for a, b in zip([0, *ends], ends)]


def is_custom(node: Node) -> bool:
    """Whether the node belongs to an `autograd.Function` written in Python."""
    return isinstance(node, BackwardCFunction)


def has_custom(nodes: Iterable[Node]) -> bool:
    return any(issubclass(cls, BackwardCFunction) for cls in set(map(type, nodes)))


def aligned_edges(node: Node) -> list[Edge]:
    """For a custom function that returns its last arguments: the edge of each output. Only tensors have edges."""
    edges = (edge for edge in node.next_functions if edge[0] is not None)
    by_argument = [next(edges) if needed else (None, 0) for needed in node.needs_input_grad]
    return by_argument[len(by_argument) - len(node._input_metadata) :]


def kind_of(node: Node) -> str:
    """The operation's name: "Addmm" for AddmmBackward0, "Cube.apply" for a custom function."""
    return f"{_stem(type(node).__name__)}.apply" if is_custom(node) else _stem(type(node).__name__)


@functools.cache
def _stem(name: str) -> str:
    return re.sub(r"Backward\d*$", "", name)


def option(node: Node, name: str, default: Any = ...) -> Any:
    """An argument of the forward operation that is no tensor. Give a ``default`` only where it may be absent."""
    value = getattr(node, f"_saved_{name}", default)
    if value is ...:
        raise UnsupportedError(
            f"torch {torch.__version__} does not record {name!r} for {kind_of(node)}, which backjac needs. "
            "Upgrade backjac, or use a release of torch that its README names."
        )
    return tuple(map(_signed, value)) if isinstance(value, tuple) else _signed(value)


def _signed(value: Any) -> Any:
    # Autograd hands negative integers over as unsigned ones.
    return value - 2**64 if isinstance(value, int) and value >= 2**63 else value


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
    """Whether nodes of this type ever do."""
    return bool(_tensor_names(node))


def can_save(node: Node, name: str) -> bool:
    return name in _tensor_names(node)


def _has_hook(node: Node, raw: Any) -> bool:
    if raw is None or (type(raw) is not tuple and raw.unpack_hook is None):
        return False
    hooks = [item.unpack_hook for item in (raw if isinstance(raw, tuple) else [raw]) if item and item.unpack_hook]
    if any(map(_is_selective, hooks)):
        raise UnsupportedError(
            f"{kind_of(node)} ran under selective checkpointing, which can recompute its region only once, and this "
            "may need it again. Call checkpoint(..., use_reentrant=False) without context_fn."
        )
    return bool(hooks)


def _is_selective(unpack_hook: Any) -> bool:
    """A second recomputation is no way to find out: torch 2.11 may hand it the cached result of another operation."""
    recompute = getattr(_captured(unpack_hook, "frame"), "recompute_fn", None)
    return isinstance(_captured(recompute, "recompute_context"), torch.utils.checkpoint._CachedTorchDispatchMode)


def _captured(function: Any, name: str) -> Any:
    """A variable in the closure of ``function``, or None."""
    names = function.__code__.co_freevars if isinstance(function, FunctionType) else ()
    return function.__closure__[names.index(name)].cell_contents if name in names else None


def _read(node: Node, name: str) -> Any:
    with _INTACT:
        return getattr(node, "saved_tensors" if is_custom(node) else f"_saved_{name}")


def saved(node: Node, name: str) -> Any:
    """A tensor that the forward operation saved, still attached to the graph; None if none was needed."""
    packed, unpacked = _tensor_names(node)[name]
    with _INTACT:
        if not _has_hook(node, getattr(node, packed)):
            return getattr(node, unpacked)
    value = _with_saved_tensors(node, functools.partial(_read, node, name))
    return _written_out(node, value) if isinstance(value, Tensor) and value.layout in _SPARSE else value


def _written_out(node: Node, sparse: Tensor) -> Tensor:
    """A hook hides a tensor's layout from the walk over the graph, which so has chosen the rule for dense ones."""
    require_room(
        sparse.numel() * sparse.element_size(),
        sparse.device,
        f"The dense form of a sparse operand of {kind_of(node)}",
        "Move that operation out of the checkpointed region, or out of the block with hooks for saved tensors.",
    )
    return sparse.to_dense()


def _with_saved_tensors(node: Node, work: Callable[[], T]) -> T:
    """`_in_own_task` for work that reads what a hook supplies. Recomputed layers update no running statistics."""
    with _INTACT:
        packed = [getattr(node, name) for name, _ in _tensor_names(node).values()]
    items = [item for raw in packed for item in (raw if type(raw) is tuple else [raw]) if item]
    frames = [(_captured(item.unpack_hook, "frame"), item) for item in items]
    slots = [checkpoints.Slot(frame, item.data, item.unpack_hook) for frame, item in frames if _is_region(frame)]
    with _sparing_buffers():
        if not slots:
            return _in_own_task(work)
        tensors = checkpoints.tensors_of(slots, _in_new_task)
        return _in_new_task(functools.partial(checkpoints.with_lent, slots, tensors, work))


def _is_region(frame: Any) -> bool:
    return isinstance(frame, torch.utils.checkpoint._CheckpointFrame)


def stored_tensors(node: Node) -> list[Tensor]:
    """The saved tensors that cost nothing to read. Raises if one was freed or changed in place."""
    found: list[Tensor] = []
    try:  # as ``with _INTACT``, which would double the time
        for packed, unpacked in (_BUILT_IN.get(type(node)) or _tensor_names(node)).values():
            raw = getattr(node, packed)
            if type(raw) is tuple:
                found += () if _has_hook(node, raw) else [each for each in getattr(node, unpacked) if each is not None]
            elif raw is not None and raw.unpack_hook is not None:
                _has_hook(node, raw)  # which refuses some
            elif (value := getattr(node, unpacked)) is not None:
                found += value if type(value) is tuple else (value,)
    except RuntimeError:
        with _INTACT:
            raise
    return found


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
                f"This needs a derivative that PyTorch lacks: {error}. If it is a second derivative, ask for a "
                "first-order quantity, or write that operation in plain ones."
            ) from error


_INTACT = _Intact()


# ---- calling nodes ----


def call(node: Node, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    """One gradient per entry of ``node.next_functions``, before any sum over broadcast axes."""
    with _INTACT:
        if is_custom(node):
            return call_backward(node, grads)
        results = node(*grads)
    results = results if isinstance(results, tuple) else (results,)
    return [result.to_dense() if result is not None and result.is_sparse else result for result in results]


def in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def _in_own_task(work: Callable[[], T]) -> T:
    """Run ``work`` clear of any running backward pass, in which a node skips the gradients that the pass can spare."""
    return _in_new_task(work) if in_backward() else work()


def _in_new_task(work: Callable[[], T]) -> T:
    results: list[T] = []
    grad_mode = torch.is_grad_enabled()

    def hook(_: Tensor) -> None:
        with torch.set_grad_enabled(grad_mode):
            results.append(work())

    trigger = torch.zeros((), device="cpu", requires_grad=True)
    trigger.register_hook(hook)
    run_backward((trigger,), (trigger.detach(),), False, False, (), True, True)
    return results.pop()


@contextlib.contextmanager
def _sparing_buffers() -> Iterator[None]:
    """Each module that this thread calls in the block works on copies of its buffers."""
    thread = threading.get_ident()
    with contextlib.ExitStack() as stack:

        def spare(module: nn.Module, _: Any) -> None:
            if module._buffers and threading.get_ident() == thread:
                stack.enter_context(spare_buffers([module]))

        stack.enter_context(nn.modules.module.register_module_forward_pre_hook(spare))
        yield


def call_stacked(node: Node, stacks: Sequence[Tensor | None], slots: Sequence[int], vmap: bool) -> list[Tensor | None]:
    """`call` for each column of the stacks, for the entries ``slots``. Only some nodes can run under ``vmap``."""
    present = {index: stack for index, stack in enumerate(stacks) if stack is not None}

    def column(grads: dict[int, Tensor]) -> dict[int, Tensor]:
        results = call(node, [grads.get(index) for index in range(len(stacks))])
        return {slot: result for slot in slots if (result := results[slot]) is not None}

    count = len(next(iter(present.values())))
    recomputes = has_saved_tensor_hooks(node) or type(node) is _C._functions.CopySlices  # which hides what it saved
    if vmap and count > 1 and not recomputes:
        results: dict[int, Tensor] = _in_own_task(lambda: torch.vmap(column)(present))
    else:
        run: Any = functools.partial(_with_saved_tensors, node) if recomputes else _in_own_task
        columns = [
            run(functools.partial(column, {i: _column(stack, v) for i, stack in present.items()})) for v in range(count)
        ]
        results = {s: torch.stack([c[s] for c in columns]) if count > 1 else g[None] for s, g in columns[0].items()}
    return [results.get(slot) for slot in slots]


def _column(stack: Tensor, index: int) -> Tensor:
    return stack.squeeze(0) if len(stack) == 1 else stack[index]  # a squeeze costs nothing to differentiate


def has_saved_tensor_hooks(node: Node) -> bool:
    """Whether a hook supplies some saved tensor, as under checkpointing."""
    with _INTACT:
        return any(_has_hook(node, getattr(node, packed)) for packed, _ in _tensor_names(node).values())


# ---- the backward pass ----

#: (roots, their gradients, retain_graph, create_graph, inputs, allow_unreachable, accumulate_grad)
run_backward: Callable[..., Any] = _autograd._engine_run_backward


def is_batched(tensor: Tensor) -> bool:
    """Whether ``tensor`` hides a stack, as under ``autograd.grad(is_grads_batched=True)``."""
    return bool(_C._functorch.is_legacy_batchedtensor(tensor))
