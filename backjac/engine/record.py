"""Which tensors of a running forward pass are data, and how each was computed from the model's arguments."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from backjac import _torch
from backjac._torch import Edge, Node, layout_of, modes
from backjac._trees import tensors_in
from backjac.engine import ops
from backjac.engine.samples.flows import (
    ENTERED_KINDS,
    ENTRIES,
    DataStep,
    Escape,
    Flow,
    Operand,
    Source,
    layout_of_tensor,
)
from backjac.engine.samples.labelling import Labeller
from backjac.engine.samples.labels import Label
from backjac.errors import ModifiedValueError, UnsupportedError

_COPY = "backjac.copy"  #: the key in ``node.metadata`` of the `Flow` that stands for each output of the node

_returned = WeakIdKeyDictionary()  #: see `returned_label`


class Record:
    """Serves one outermost call of a model. The first result that has a node gets its flow in ``node.metadata``.

    Args:
        start: The `creation_order` of the first node that counts as its own; by default the next.

    Attributes:
        flows: By `id`, each tensor that is data, or was when it was last looked at, with the `count` of that time.
        detached: By `id`, each tensor that was detached, and the one whose memory it shares.
        arrays: The arguments that are no tensors, as tensors. See `recognise`.
        where: The module that is running, for messages.
        count: Grows with each tensor that is noted.
    """

    def __init__(self, arguments: Iterable[tuple[Tensor, Source]], where: str, start: int | None = None) -> None:
        self.flows: dict[int, tuple[weakref.ref[Tensor], Flow | None, int]] = {}
        self.detached: dict[int, tuple[weakref.ref[Tensor], weakref.ref[Tensor]]] = {}
        self.where = where
        self.count = 0
        self._start = modes.next_creation_order() if start is None else start
        self._given: dict[Edge, Flow] = {}  # the data that were in the graph from the start
        self._later: dict[int, Edge] = {}  # see `note_like`
        self._escapes: list[tuple[Escape, int]] = []  # each with the `creation_order` of the next node
        self._numbers: list[tuple[int, int]] = []  # and so are these
        self.arrays: Sequence[tuple[Tensor, Source]] = ()
        for tensor, source in arguments:
            self.note(tensor, Flow(source))
            self.flow_of(tensor)

    def note(self, tensor: Tensor, flow: Flow | None) -> None:
        """Without a flow it is no data, but calls that take it are looked at."""
        self.flows[id(tensor)] = weakref.ref(tensor), flow, self.count
        self._later.pop(id(tensor), None)
        self.count += flow is not None

    def note_like(self, tensor: Tensor, activation: Tensor) -> None:
        """``tensor`` has the label of ``activation``. Copying its graph is put off, since most are never used."""
        self.note(tensor, None)
        self._later[id(tensor)] = _torch.edge_of(activation)
        self.count += 1

    def note_number(self, value: int) -> int:
        """A whole number or a truth value of the data, which Python has got."""
        self._numbers.append((value, modes.next_creation_order()))
        self.count += 1
        return value

    @property
    def numbers(self) -> list[int]:
        """Those after which the call went on to compute in the graph."""
        return [value for value, order in self._numbers if order < modes.next_creation_order()]

    def note_escape(self, flow: Flow) -> None:
        """Its values go to Python or NumPy, where they cannot be followed."""
        self._escapes.append((Escape(flow, self.where), modes.next_creation_order()))
        self.count += 1

    def take_escapes(self) -> list[Escape]:
        """Return those that were noted since the last call of this."""
        taken, self._escapes = self._escapes, []
        return [escape for escape, _ in taken]

    def recognise(self, tensors: Iterable[Tensor]) -> None:
        """A tensor with the values of one of the `arrays` is that argument, however the model has converted it."""
        for tensor, (array, source) in itertools.product(tensors, self.arrays):
            is_new = not (tensor.requires_grad or tensor.is_meta or tensor.is_nested or self.noted(tensor))
            if is_new and tensor.shape == array.shape and torch.equal(tensor.to_dense(), array.to(tensor)):
                self.note(tensor, Flow(source))

    def noted(self, tensor: Tensor) -> Flow | None:
        reference, flow, _ = self.flows.get(id(tensor), (None, None, 0))
        if not reference or reference() is not tensor:
            return None
        if flow is None and id(tensor) in self._later:
            self.note(tensor, flow := self.copy_of(self._later[id(tensor)]))
        return flow

    def base_of(self, tensor: Tensor) -> Tensor | None:
        """The tensor that this one is a view of, or was detached from."""
        reference, origin = self.detached.get(id(tensor), (None, None))
        if not (reference and origin and reference() is tensor) or (found := origin()) is None:
            return _torch.base_of(tensor)
        return found if (base := _torch.base_of(found)) is None else base

    def later_write(self, view: Tensor) -> Flow | None:
        """The flow of the base of a noted tensor, if that was changed since."""
        flow = None if (base := self.base_of(view)) is None else self.noted(base)
        return flow if flow and self.flows[id(base)][2] > self.flows[id(view)][2] else None

    def flow_of(self, tensor: Tensor) -> Flow | None:
        """None unless the tensor is data. If it has got into the graph since, this marks its node."""
        flow = self.noted(tensor)
        if flow is None or not is_in_graph(tensor):
            return flow
        del self.flows[id(tensor)]
        node, output = edge = _torch.edge_of(tensor)
        is_leaf, is_argument = tensor.grad_fn is None, isinstance(flow.step, Source)
        entries = node.metadata.setdefault(ENTRIES, {})
        ENTERED_KINDS.add(_torch.kind_of(node))
        if is_leaf or is_argument:
            self._given[edge] = flow
        if is_leaf or not (is_argument and output in entries):  # a leaf's node serves many passes
            entries[output] = flow
        return None

    def keep_rows(self, given: Tensor, result: Tensor) -> None:
        """State that row n of ``result`` was computed from row n of ``given``."""
        is_leaving = not result.requires_grad and is_in_graph(given)
        if flow := self.copy_of(_torch.edge_of(given)) if is_leaving else self.flow_of(given):
            operands, layouts = [Operand(layout_of_tensor(given), flow)], [layout_of_tensor(result)]
            self.note(result, Flow(DataStep("the layer", ops.ByRows, None, layouts, operands, self.where)))
            self.flow_of(result)

    def finish(self, result: Any) -> list[Escape]:
        """With what the call has returned. Gives the escapes after which it went on to compute in the graph."""
        tensors = tensors_in(result)
        flows = [self.flow_of(tensor) for tensor in tensors]
        if torch.is_grad_enabled() and not any(tensor.requires_grad for tensor in tensors):
            labeller = Labeller()
            for tensor, flow in zip(tensors, flows):
                if flow and (label := labeller.of_flow(flow)) and (label.owners or label.mixer):
                    hand_over(tensor, label)
        return [escape for escape, order in self._escapes if order < modes.next_creation_order()]

    def stand_in(self, tensor: Tensor, flow: Flow) -> None:
        """Let ``flow`` stand for the graph under a tensor, which is then not copied."""
        node, output = _torch.edge_of(tensor)
        node.metadata.setdefault(_COPY, {})[output] = flow

    def copy_of(self, edge: Edge) -> Flow | None:
        """The graph under a tensor that leaves it, as far as this call has made it. Its nodes may soon be freed."""
        todo = [edge[0]]
        while todo:
            node = todo[-1]
            if not self._is_missing(node):
                todo.pop()
            elif missing := [source for source, _ in node.next_functions if self._is_missing(source)]:
                todo += missing
            else:
                step = self._copied(node)
                node.metadata[_COPY] = {index: Flow(step, index) for index in range(len(step.layouts))} if step else {}
        return self._known(edge)

    def _is_own(self, node: Node) -> bool:
        return node is not None and bool(node.next_functions) and _torch.creation_order(node) >= self._start

    def _is_missing(self, node: Node) -> bool:
        return self._is_own(node) and _COPY not in node.metadata

    def _known(self, edge: Edge) -> Flow | None:
        if not self._is_own(edge[0]):
            return self._given.get(edge)
        flow: Flow | None = edge[0].metadata[_COPY].get(edge[1])
        return flow

    def _copied(self, node: Node) -> DataStep | None:
        if any(_torch.has_nested_output(each) for each in (node, *(source for source, _ in node.next_functions))):
            return None
        op, layouts = ops.op_of(node), _torch.layouts(node)
        edges = op.edges(node)
        inputs = [Operand(layout_of(e) if e[0] else layouts[0], self._known(e)) for e in edges]
        arguments = {name: value for name in op.settings if (value := _torch.option(node, name, None)) is not None}
        if issubclass(op, ops.Indexed):
            indices = _indices_of(node)
            op, arguments = op if indices else ops.Op, arguments | indices
        view, entries = modes.CallView(arguments, layouts), dict(node.metadata.get(ENTRIES, {}))
        step = DataStep(_torch.kind_of(node), op, view, layouts, inputs, self.where, entries=entries, is_detached=True)
        return step if step.flows() else None


def _indices_of(node: Node) -> dict[str, Any]:
    """None of them if they would have to be recomputed, or are gone. That is no error in a forward pass."""
    with contextlib.suppress(ModifiedValueError, UnsupportedError):
        if not _torch.has_saved_tensor_hooks(node):
            names = (name for name in ("index", "indices") if _torch.can_save(node, name))
            return {name: kept_copy(_torch.saved(node, name)) for name in names}
    return {}


def kept_copy(indices: Any) -> Any:
    """Of a tensor or a sequence of them, which the model may change later. What was expanded stays so."""
    if not isinstance(indices, Tensor):
        return indices and tuple(map(kept_copy, indices))
    distinct = [size if stride else min(size, 1) for size, stride in zip(indices.shape, indices.stride())]
    return indices.as_strided(distinct, indices.stride()).clone().expand(indices.shape)


def hand_over(tensor: Tensor, label: Label) -> None:
    """For a later call that takes this tensor."""
    _returned[_identity(tensor)] = label


def returned_label(tensor: Tensor) -> Label | None:
    """The label of what a frozen module has returned, also if that was reshaped or detached since."""
    label: Label | None = _returned.get(_identity(tensor)) if _returned else None
    return label


def _identity(tensor: Tensor) -> Any:
    """What stands for a tensor and all others with the same entries in the same order."""
    is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and _torch.has_storage(tensor)
    is_whole = is_plain and tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
    return tensor.untyped_storage() if is_whole else tensor


def is_parameter(tensor: Tensor) -> bool:
    """Or a view of one."""
    return isinstance(tensor, nn.Parameter) or isinstance(_torch.base_of(tensor), nn.Parameter)


def is_activation(tensor: Tensor) -> bool:
    return is_in_graph(tensor) and not is_parameter(tensor)


def is_in_graph(tensor: Tensor) -> bool:
    """A view that was taken under ``no_grad`` claims to require grad, but is in no graph. A sparse leaf stays data."""
    if not tensor.requires_grad or _torch.grad_fn_of(tensor) is not None:
        return tensor.requires_grad
    return tensor.layout == torch.strided and ((base := _torch.base_of(tensor)) is None or not base.requires_grad)
