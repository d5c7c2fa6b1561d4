"""Marks on the autograd graph that say: this tensor is an output, and these are its samples.

`per_sample` and the hooks of `extend` leave the same marks. They live in ``node.metadata`` and die with the graph, so
nothing here may hold a node, or a tensor that has one: no garbage collector sees a cycle through the graph.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution
from torch.nn.utils.rnn import PackedSequence

from backjac import _torch
from backjac._torch import Edge, Node, runtime
from backjac._trees import Template, broadcast_parts, instances_in, template_of, tensors_in
from backjac.engine import ops
from backjac.engine.graph.trace import NESTED
from backjac.engine.samples.flows import Escape, Source
from backjac.engine.samples.sample_index import SampleIndex
from backjac.losses import LossHessian

# Keys in ``node.metadata``. What a module inside a model returns seldom counts, so under INNER it gets only the
# arguments of a `Call`. Read them with `marks_on`.
OUTPUTS, INNER, LOSS, PENALTY = "backjac.outputs", "backjac.inner", "backjac.loss", "backjac.penalty"

# So much of each thread's latest outputs is kept, in case a likelihood is applied to them.
_KEPT_BYTES, _KEPT_CALLS = 16 << 20, 256


class Returned(NamedTuple):
    """What a call returned, kept for a likelihood: the structure, and its tensors without their graph."""

    template: Template
    values: list[Tensor]
    versions: list[int]
    originals: list[weakref.ref[Tensor] | None]  #: None for a constant
    has_distribution: bool


class Argument(NamedTuple):
    """A tensor that an outermost call was given.

    Attributes:
        piece: If it is some of the rows of a larger tensor, that one's `id` and its own offset.
    """

    source: Source
    tensor: weakref.ref[Tensor]
    piece: tuple[int, int] | None


class Call:
    """One call of an extended module or, with no module, of `per_sample`.

    Attributes:
        batch_dim: The axis of its outputs that was stated to count the samples, if one was.
        is_loss: It returned only a loss, computed from what it was given.
        wraps_model: It returned only a loss, and the model is among the modules that it called.
        returns_loss: It returned a scalar, with or without outputs.
        is_split: Whether `nn.DataParallel` has split its batch.
        arguments: Those that may hold the batch. Only for an outermost call.
        results: One for each tensor that it returned, if the loss was followed from there.
        escapes: What it has read into Python, and may have computed with.
        continues: Whether one of its arguments was computed in the graph.
        returned: None unless the call is outermost, and its outputs are wanted, or small and recent.
        hooks_before: How many hooks the process had registered when it began.
    """

    is_loss = wraps_model = returns_loss = is_split = continues = False
    thread = 0
    arguments: Sequence[Argument] = ()
    results: Sequence[Source] = ()
    escapes: Sequence[Escape] = ()
    returned: Returned | None = None

    def __init__(self, module: Callable[[], nn.Module | None], parent: Call | None, batch_dim: int | None) -> None:
        self.module, self.parent, self.batch_dim = module, parent, batch_dim
        self.hooks_before: int = parent.hooks_before if parent else _torch.hooks_registered()

    def is_outermost(self, through_losses: bool = False) -> bool:
        """With ``through_losses``, callers that return a loss do not count even if they return outputs too."""
        parent = self.parent
        if parent is None:
            return True
        return (parent.wraps_model or (through_losses and parent.returns_loss)) and parent.is_outermost(through_losses)

    @property
    def is_inside_loss(self) -> bool:
        return self.parent is not None and (self.parent.is_loss or self.parent.is_inside_loss)

    @property
    def top(self) -> Call:
        return self if self.parent is None else self.parent.top


class Statement(Call):
    """One call of `per_sample`."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(lambda: None, None, 0)
        self.thread = threading.get_ident()
        self.stand_in: nn.Module | None = None  # holds the parameters of a model that is not extended
        self._witness, self._version = tensor.detach(), _torch.version(tensor)
        self._witness.data = tensor.new_empty(0)  # it shares the count of changes, but no memory
        statements.add(self)

    @property
    def was_changed(self) -> bool:
        """Whether the tensor has been changed in place since."""
        return _torch.version(self._witness) != self._version


class Output(NamedTuple):
    """Marks output ``index`` of a node as returned by ``call``.

    Attributes:
        position: Among the tensors that the call returned. None for the base of one that is a view.
        owners: Its samples. None if they are followed, or are on the call's ``batch_dim``. Else why it has none.
        normalized: Whether it holds the logits of a Categorical, from which that has subtracted their logsumexp.
    """

    index: int  # type: ignore[assignment]
    call: Call
    position: int | None = None
    owners: SampleIndex | str | None = None
    normalized: bool = False


def marks_on(node: Node) -> list[Output]:
    """The innermost first."""
    metadata = node.metadata
    marks: list[Output] = metadata.get(OUTPUTS, [])
    if INNER not in metadata:
        return marks
    outputs = [index for index, layout in enumerate(_torch.layouts(node)) if layout.shape]
    return [Output(index, Call(*arguments)) for arguments in metadata[INNER] for index in outputs] + marks


class LossMark(NamedTuple):
    """Marks a node as the result of an extended loss, with its Hessian by the first input if one is registered."""

    call: Call
    inputs: list[Edge]
    hessian: Callable[[], LossHessian] | None


class _State(threading.local):
    def __init__(self) -> None:
        self.disabled = self.keeps_outputs = False
        self.kept: weakref.WeakKeyDictionary[Call, int] = weakref.WeakKeyDictionary()  # their bytes, the oldest first


state = _State()
statements: weakref.WeakSet[Statement] = weakref.WeakSet()  #: those whose graphs are alive; mostly none
_keepers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def keep_outputs_for(user: Any) -> None:
    """While ``user`` is alive, forward passes keep their outputs until the graph is freed, however large they are."""
    _keepers[id(user)] = user


def is_recording(also_without_grad: bool = False) -> bool:
    return (also_without_grad or torch.is_grad_enabled()) and not state.disabled and not runtime.is_transformed()


def mark_outputs(call: Call, result: Any, label: tuple[str, str]) -> None:
    """Mark every tensor of a module's ``result`` that is no scalar. ``label`` is a key and a value for its node."""
    outermost = call.parent is None
    structures: list[Any] = instances_in(result, (Distribution, PackedSequence))
    owners: dict[int, SampleIndex] = {}
    normalized: set[int] = set()
    for structure in structures:
        if isinstance(structure, PackedSequence):
            owners[id(structure.data)] = packed_rows(structure)
            continue
        if outermost:
            broadcast_parts(structure)
        normalized.update(id(vars(each).get("logits")) for each in instances_in(structure, Categorical))
    tensors = tensors_in(result)
    if type(call.module()) in (nn.RNN, nn.GRU, nn.LSTM):  # whatever batch_first is, its states are [layers, N, width]
        owners |= {
            id(tensor): SampleIndex.along(tensor.shape, 1) for tensor in tensors_in(result[1]) if tensor.dim() == 3
        }
    for position, tensor in enumerate(tensors):
        if tensor.grad_fn is not None and tensor.dim():
            own = f"The model {NESTED}" if tensor.is_nested else owners.get(id(tensor))
            mark_tensor(tensor, Output(tensor.output_nr, call, position, own, id(tensor) in normalized), outermost)
            _torch.edge_of(tensor)[0].metadata.setdefault(*label)
    if outermost:
        keep_outputs(call, result, tensors, any(isinstance(each, Distribution) for each in structures))


def packed_rows(packed: PackedSequence) -> SampleIndex:
    """Its rows go through time, and at each time through the sequences that are still running, the longest first."""
    sizes, data = packed.batch_sizes, packed.data
    ranks = (torch.arange(int(sizes[0]), device="cpu") < sizes[:, None]).nonzero()[:, 1].to(data.device)
    ids = ranks if packed.sorted_indices is None else packed.sorted_indices[ranks]
    return SampleIndex(int(sizes[0]), math.prod(data.shape[1:]), ids)


def mark_tensor(tensor: Tensor, mark: Output, with_sources: bool = True) -> None:
    """``with_sources`` also marks what the loss may read in the tensor's place."""
    node = tensor.grad_fn
    _add((node, mark.index), mark)
    if not with_sources:
        return
    is_stated = isinstance(mark.call, Statement)
    # Mixed-precision wrappers return a float32 copy of the logits, and the loss was computed from the original.
    if not is_stated and ops.op_of(node) is ops.Cast and node is not None:
        _add(node.next_functions[0], mark)
    # An in-place operation on a view drops the view's node from the graph, but keeps that of its base.
    base = _torch.base_of(tensor)
    if base is not None and base.grad_fn is not None:
        is_followed = mark.owners is None and mark.call.batch_dim is None
        owners = None if is_followed else _rows_of_base(tensor, base, mark)
        if owners or is_followed:
            _add(_torch.edge_of(base), mark._replace(position=None, owners=owners))
        elif is_stated:
            reason = "A view of a larger tensor was changed in place after per_sample. Change a clone of it."
            _add(_torch.edge_of(base), mark._replace(position=None, owners=reason))


def _add(edge: tuple[Node, int], mark: Output) -> None:
    node, index = edge
    if node.next_functions:  # the node of a parameter outlives the graph
        node.metadata.setdefault(OUTPUTS, []).append(mark._replace(index=index))


def _rows_of_base(view: Tensor, base: Tensor, mark: Output) -> SampleIndex | None:
    axis = (mark.owners is None and mark.call.batch_dim) or 0
    if isinstance(mark.owners, str) or not -view.dim() <= axis < view.dim() or not base.is_contiguous():
        return None
    rows, stride = view.shape[axis], view.stride(axis)
    if mark.owners and (mark.owners.period != rows or mark.owners.inner != math.prod(view.shape[1:])):
        return None
    if not stride or base.numel() not in (view.numel(), stride * rows):
        return None
    return SampleIndex(mark.owners.samples, stride, mark.owners.ids) if mark.owners else SampleIndex(rows, stride)


def keep_outputs(call: Call, result: Any, tensors: list[Tensor], has_distribution: bool = False) -> None:
    """Autograd frees most outputs before the backward pass begins, and a likelihood needs their values then."""
    if not (has_distribution or state.keeps_outputs or len(_keepers)):
        size = max(4096, sum(tensor.numel() * tensor.element_size() for tensor in tensors))
        if size > _KEPT_BYTES:
            return
        # Graphs may outlive their backward pass, as they do in a running sum of losses.
        state.kept[call] = size
        while len(state.kept) > _KEPT_CALLS or sum(state.kept.values()) > _KEPT_BYTES:
            oldest = next(iter(state.kept))
            del state.kept[oldest]
            oldest.returned = None
    call.returned = Returned(
        template_of(result),
        [tensor.detach() for tensor in tensors],
        [_torch.version(tensor) if tensor.requires_grad else 0 for tensor in tensors],
        [weakref.ref(tensor) if tensor.requires_grad else None for tensor in tensors],
        has_distribution,
    )
