"""Following the batch from a model's arguments into the autograd graph.

Data has no nodes. So a mode watches the calls of the forward pass, and records those that take data, in ATen's terms.
The first result that has a node gets that record in ``node.metadata``. No tensor is changed or replaced.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils.weak import WeakIdKeyDictionary

from backjac import _torch
from backjac._torch import Edge, Node, modes
from backjac._torch.runtime import DispatchMode
from backjac._trees import tensors_in
from backjac.engine.graph import axes
from backjac.engine.graph.rule import Rule
from backjac.engine.graph.table import rule_of, rule_of_operator
from backjac.engine.samples.flows import ENTERED_KINDS, ENTRIES, DataStep, Flow, Operand, Source, layout_of_tensor
from backjac.engine.samples.labelling import Labeller

_COPY = "backjac.copy"  #: the key in ``node.metadata`` of the node as a `DataStep`

#: They return the values of a tensor without its graph.
_DETACHING = {torch.detach, Tensor.detach, Tensor.data.__get__}  # type: ignore[attr-defined]
_LEAVING_THE_GRAPH = {*_DETACHING, torch.argmax, torch.argmin, Tensor.argmax, Tensor.argmin}
_INDICES = {"index", "indices", "lengths", "offsets"}  #: ATen's names for arguments that pick entries

#: The label of each tensor that a frozen module returned, for the module that it is passed to.
returned_data = WeakIdKeyDictionary()


class Follower(modes.FunctionMode):
    """Serves one outermost call of a model.

    Attributes:
        where: The module that is running, for messages.
        steps: How many operations on data it has recorded.
    """

    def __init__(self, arguments: Iterable[tuple[Tensor, Source]], where: str) -> None:
        super().__init__()
        self.where, self.steps, self._start = where, 0, modes.next_creation_order()
        self._data: dict[int, tuple[weakref.ref[Tensor], Flow]] = {}
        self._given: dict[Edge, Flow] = {}  # the data that were in the graph from the start
        for tensor, source in arguments:
            self._set(tensor, Flow(source))
            self.flow_of(tensor)

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        data = self._data
        for argument in (*args, *kwargs.values()) if kwargs else args:  # every call comes here, so this is kept short
            if id(argument) in data or (
                type(argument) in (list, tuple) and not data.keys().isdisjoint(map(id, argument))
            ):
                break
        else:
            if torch.is_grad_enabled() and func not in _LEAVING_THE_GRAPH:
                return func(*args, **kwargs) if kwargs else func(*args)
        return self._follow(func, args, kwargs or {})

    def flow_of(self, tensor: Tensor) -> Flow | None:
        """None unless the tensor is data. If it has got into the graph since, this marks its node."""
        reference, flow = self._data.get(id(tensor), (None, None))
        if reference is None or flow is None or reference() is not tensor:
            return None
        if not _is_in_graph(tensor):
            return flow
        del self._data[id(tensor)]
        node, output = edge = _torch.edge_of(tensor)
        is_leaf, entries = tensor.grad_fn is None, node.metadata.setdefault(ENTRIES, {})
        ENTERED_KINDS.add(_torch.kind_of(node))
        if is_leaf or isinstance(flow.step, Source):
            self._given[edge] = flow
        if is_leaf or not (isinstance(flow.step, Source) and output in entries):  # a leaf's node serves many passes
            entries[output] = flow
        return None

    def keep_rows(self, given: Tensor, result: Tensor) -> None:
        """State that row n of ``result`` was computed from row n of ``given``."""
        is_leaving = not result.requires_grad and _is_in_graph(given)
        if flow := self.copy_of(_torch.edge_of(given)) if is_leaving else self.flow_of(given):
            operands, layouts = [Operand(layout_of_tensor(given), flow)], [layout_of_tensor(result)]
            self._set(
                result,
                Flow(self._count(DataStep("the layer", Rule(axis=axes.rows), None, layouts, operands, self.where))),
            )
            self.flow_of(result)

    def finish(self, result: Any) -> None:
        """After the call, and with the mode removed."""
        tensors = tensors_in(result)
        flows = [self.flow_of(tensor) for tensor in tensors]
        if not any(tensor.requires_grad for tensor in tensors):
            labeller = Labeller()
            for tensor, flow in zip(tensors, flows):
                if flow and (label := labeller.of_flow(flow)) and (label.owners or label.mixer):
                    returned_data[tensor] = label

    def _set(self, tensor: Tensor, flow: Flow) -> None:
        self._data[id(tensor)] = weakref.ref(tensor), flow

    def _count(self, step: DataStep) -> DataStep:
        self.steps += 1
        return step

    def _follow(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # A mask says nothing of whose the attention's result is, and most layers are given no other data.
        named = (value for name, value in kwargs.items() if name != "attn_mask")
        tensors = [each for value in (*args, *named) for each in _tensors(value)]
        has_data = any([self.flow_of(tensor) for tensor in tensors])  # noqa: C419 - each may have a node to mark
        leaving: dict[int, Edge] = {}
        if (func in _LEAVING_THE_GRAPH or not torch.is_grad_enabled()) and not modes.in_custom_forward():
            leaving = {id(x): _torch.edge_of(x) for x in tensors if not isinstance(x, nn.Parameter) and _is_in_graph(x)}
        if not (has_data or leaving):
            return func(*args, **kwargs)
        recorder = _AtenRecorder(self, leaving)
        if func in _DETACHING:
            result = func(*args, **kwargs)
            if flow := recorder.operand(tensors[0]).flow:
                self.steps += 1
                self._set(result, flow)
            return result
        recorder.push()
        try:
            return func(*args, **kwargs)
        finally:
            recorder.pop()
            for tensor in recorder.results:
                self.flow_of(tensor)

    def copy_of(self, edge: Edge) -> Flow | None:
        """The graph under a tensor that leaves it, as far as this call has made it."""
        todo = [edge[0]]
        while todo:
            node = todo[-1]
            if not self._is_own(node) or _COPY in node.metadata:
                todo.pop()
            elif missing := [
                each for each, _ in node.next_functions if self._is_own(each) and _COPY not in each.metadata
            ]:
                todo += missing
            else:
                node.metadata[_COPY] = self._copied(node)
        return self._known(edge)

    def _is_own(self, node: Node) -> bool:
        return node is not None and bool(node.next_functions) and _torch.creation_order(node) >= self._start

    def _known(self, edge: Edge) -> Flow | None:
        if not self._is_own(edge[0]):
            return self._given.get(edge)
        step = edge[0].metadata[_COPY]
        return step and Flow(step, edge[1])

    def _copied(self, node: Node) -> DataStep | None:
        rule, layouts = rule_of(kind := _torch.kind_of(node)), _torch.layouts(node)
        edges = rule.edges(node) if rule.edges else node.next_functions
        inputs = [Operand(_torch.layouts(e[0])[e[1]] if e[0] else layouts[0], self._known(e)) for e in edges]
        view, entries = modes.CallView.of(node, rule.settings, bool(rule.indexer)), node.metadata.get(ENTRIES, {})
        if rule.indexer and _torch.has_saved_tensor_hooks(node):
            rule = Rule()
        step = DataStep(kind, rule, view, layouts, inputs, self.where, entries=entries, is_detached=True)
        return step if step.flows() else None


def applied_by_rows(function: Callable[[Tensor], Any], rows: Tensor) -> tuple[Any, str | None]:
    """``function(rows)``, and the operation in it that lets rows meet, if there is one."""
    with Follower([(rows, Source(rows.shape, len(rows)))], "that function") as follower:
        result = function(rows)
    flow = follower.flow_of(result) if isinstance(result, Tensor) else None
    label = flow and Labeller().of_flow(flow)
    return result, label.mixer.where if label and label.mixer else None


class _AtenRecorder(DispatchMode):
    """Active for one call that takes data. ATen's operators are few, and have one signature each."""

    def __init__(self, follower: Follower, leaving: dict[int, Edge]) -> None:
        super().__init__()
        self._follower, self._leaving = follower, leaving
        self.results: list[Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if (outputs := _tensors(result)) and (rule := _rule_of(func)) and id(outputs[0]) not in self._leaving:
            name, names, defaults = modes.signature(func)
            arguments = defaults | dict(zip(names, args)) | (kwargs or {})
            self._record(name, rule, func, {name: arguments[name] for name in names if name in arguments}, outputs)
        return result

    def operand(self, tensor: Tensor) -> Operand:
        if id(tensor) in self._leaving:
            flow = self._follower.copy_of(self._leaving[id(tensor)])
        else:
            reference, flow = self._follower._data.get(id(tensor), (None, None))
            flow = flow if reference and reference() is tensor and tensor.grad_fn is None else None
        return Operand(layout_of_tensor(tensor), flow)

    def _record(self, kind: str, rule: Rule, func: Any, arguments: dict[str, Any], outputs: list[Tensor]) -> None:
        if any(tensor.is_nested for value in (outputs, *arguments.values()) for tensor in _tensors(value)):
            return
        inputs, indices, first = list[Operand](), list[Operand](), next(iter(arguments.values()))
        for name, value in arguments.items():
            if tensors := _tensors(value):
                picks = (name in _INDICES or name == "mask") and (rule.moves or rule.looks_up or rule.indexer)
                operands = list(map(self.operand, tensors))
                (indices if picks else inputs).extend(operands)
                if not picks:
                    arguments[name] = operands[0] if isinstance(value, Tensor) else operands
        if kind == "copy_":  # what was there is gone
            inputs[0].flow = None
        layouts = list(map(layout_of_tensor, outputs))
        step = DataStep(kind, rule, modes.CallView(arguments, layouts), layouts, inputs, self._follower.where, indices)
        if not (flows := step.flows()):
            return
        step.is_detached = any(isinstance(flow.step, DataStep) and flow.step.is_detached for flow in flows)
        step.call = (func, arguments) if (rule.moves or rule.repeats) and not rule.reshapes else None
        self._follower._count(step)
        for output, tensor in enumerate(outputs):
            self._note(tensor, Flow(step, output))
        if outputs[0] is first and (base := _torch.base_of(first)) is not None and base.is_contiguous():
            self._write_through(step, first, base)

    def _write_through(self, step: DataStep, view: Tensor, base: Tensor) -> None:
        """A change in place to a view changes its base."""
        operands = [self.operand(base), Operand(step.layouts[0], Flow(step))]
        geometry = view.shape, view.stride(), view.storage_offset() - base.storage_offset()
        write = replace(step, rule=rule_of("Clone"), layouts=[operands[0].layout], inputs=operands, indices=())
        self._note(base, Flow(replace(write, call=None, view=geometry)))  # type: ignore[arg-type]

    def _note(self, tensor: Tensor, flow: Flow) -> None:
        self._follower._set(tensor, flow)
        self.results.append(tensor)


@functools.cache
def _rule_of(operator: Any) -> Rule | None:
    """None for an operator that reads only the shape of its operand."""
    name, arguments, _ = modes.signature(operator)
    if not name or name.startswith("new_") or name.endswith("_like"):
        return None
    return rule_of_operator(name, arguments, modes.is_pointwise(operator))


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [each for each in value if isinstance(each, Tensor)] if isinstance(value, (list, tuple)) else []


def _is_in_graph(tensor: Tensor) -> bool:
    """A view that was taken under ``no_grad`` claims to require grad, but is in no graph."""
    if not tensor.requires_grad or tensor.grad_fn is not None:
        return tensor.requires_grad
    return (base := _torch.base_of(tensor)) is None or not base.requires_grad
