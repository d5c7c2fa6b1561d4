"""Following the batch from a model's arguments into the autograd graph.

Data has no nodes. So a mode watches the calls of the forward pass, and puts those that take data into a `Record`, in
ATen's terms. No tensor is changed or replaced.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from backjac import _torch
from backjac._torch import Edge, modes
from backjac._torch.runtime import DispatchMode
from backjac.engine import ops
from backjac.engine.record import Record, is_in_graph, is_parameter, kept_copy
from backjac.engine.samples.flows import DataStep, Flow, Operand, Source, layout_of_tensor
from backjac.engine.samples.labelling import Labeller

#: They return the values of a tensor without its graph.
_DETACHING = {torch.detach, Tensor.detach, Tensor.data.__get__}  # type: ignore[attr-defined]
_CHOOSING = "argmax", "argmin", "argsort", "gt", "ge", "lt", "le"
_LEAVING_THE_GRAPH = {*_DETACHING, *(getattr(owner, name) for owner in (torch, Tensor) for name in _CHOOSING)}
_WRITING = {Tensor.copy_, Tensor.add_, Tensor.sub_, Tensor.mul_, Tensor.div_, Tensor.lerp_, Tensor.__setitem__}
_INDICES = {"index", "indices", "lengths", "mask", "offsets"}  #: ATen's names for arguments that pick entries


class Follower(modes.FunctionMode):
    """Lets every call pass that neither takes data nor leaves the graph."""

    def __init__(self, record: Record) -> None:
        super().__init__()
        self.record = record

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():
            return func(*args, **kwargs)
        flows = self.record.flows
        for argument in (*args, *kwargs.values()):  # every call comes here, so this is kept short
            is_list = type(argument) is list or type(argument) is tuple
            if id(argument) in flows or (is_list and not flows.keys().isdisjoint(map(id, argument))):
                return self._follow(func, args, kwargs)
        if func in _LEAVING_THE_GRAPH or not torch.is_grad_enabled():
            return self._follow(func, args, kwargs)
        return func(*args, **kwargs)

    def _follow(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # A mask says nothing of whose the attention's result is, and most layers are given no other data.
        named = (value for name, value in kwargs.items() if name != "attn_mask")
        tensors = [each for value in (*args, *named) for each in _tensors(value)]
        flows = [self.record.flow_of(tensor) for tensor in tensors]
        leaving: dict[int, Edge] = {}
        writes_past_graph = func in _WRITING and id(args[0]) in self.record.detached
        is_leaving = func in _LEAVING_THE_GRAPH or writes_past_graph or not torch.is_grad_enabled()
        if is_leaving and not modes.in_custom_forward():
            leaving = {id(x): _torch.edge_of(x) for x in tensors if not is_parameter(x) and is_in_graph(x)}
        recorder = _AtenRecorder(self.record, leaving)
        if func in _DETACHING:
            result = func(*args, **kwargs)
            self.record.detached[id(result)] = weakref.ref(result), weakref.ref(tensors[0])
            has_rows = (flows[0] or leaving) and not result.is_nested
            self.record.note(result, recorder.operand(tensors[0]).flow if has_rows else None)
            return result
        if not (any(flows) or leaving) or modes.is_higher_order(func):
            return func(*args, **kwargs)
        recorder.push()
        try:
            return func(*args, **kwargs)
        finally:
            recorder.pop()
            for tensor in recorder.results:  # only now do they have their nodes
                self.record.flow_of(tensor)


def applied_by_rows(function: Callable[[Tensor], Any], rows: Tensor) -> tuple[Any, str | None]:
    """``function(rows)``, and the operation in it that lets rows meet, if there is one."""
    with Follower(record := Record([(rows, Source(rows.shape, len(rows)))], "that function")):
        result = function(rows)
    flow = record.flow_of(result) if isinstance(result, Tensor) else None
    label = flow and Labeller().of_flow(flow)
    return result, label.mixer.where if label and label.mixer else None


class _AtenRecorder(DispatchMode):
    """Active for one call. ATen's operators are few, and have one signature each.

    Args:
        leaving: By `id`, the call's tensors that are in the graph while its results will not be.
    """

    def __init__(self, record: Record, leaving: dict[int, Edge]) -> None:
        super().__init__()
        self._record, self._leaving = record, leaving
        self.results: list[Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if torch.is_inference_mode_enabled() and (parts := modes.composite_kernel(func)):
            self.push()  # autograd would have taken it apart
            try:
                return parts(*args, **(kwargs or {}))
            finally:
                self.pop()
        old_layout = layout_of_tensor(args[0]) if modes.is_view_in_place(func) and not args[0].is_nested else None
        result = func(*args, **(kwargs or {}))
        if (outputs := _tensors(result)) and (op := _op_of(func)) and id(outputs[0]) not in self._leaving:
            _, names, defaults = modes.signature(func)
            arguments = defaults | dict(zip(names, args)) | (kwargs or {})
            if step := self._step(func, op, {name: arguments[name] for name in names}, outputs):
                for output, tensor in enumerate(outputs):
                    self._note(tensor, Flow(step, output))
                if old_layout:
                    step.inputs[0].layout = old_layout
                elif outputs[0] is args[0]:
                    self._write_through(step, args[0])
        return result

    def operand(self, tensor: Tensor) -> Operand:
        if id(tensor) in self._leaving:
            return Operand(layout_of_tensor(tensor), self._record.copy_of(self._leaving[id(tensor)]))
        flow = self._record.noted(tensor)
        if flow and _torch.grad_fn_of(tensor) is not None:
            flow = None
        if flow and (write := self._record.later_write(tensor)):
            flow = self._touched(tensor, flow, write)
        return Operand(layout_of_tensor(tensor), flow)

    def _touched(self, tensor: Tensor, flow: Flow, write: Flow) -> Flow:
        """After a write into the same memory. The rows count as kept, but those that met in it have met here too."""
        layout = layout_of_tensor(tensor)
        inputs, others = [Operand(layout, flow)], [Operand(layout, write)]
        return Flow(DataStep("a write in place", ops.Clone, None, [layout], inputs, self._record.where, others))

    def _step(self, func: Any, op: type[ops.Op], arguments: dict[str, Any], outputs: list[Tensor]) -> DataStep | None:
        """None if it reads no data. It keeps no tensor but indices."""
        inputs, indices, kind = list[Operand](), list[Operand](), modes.signature(func)[0]
        is_moving = op.moves or issubclass(op, ops.Indexed)
        for name, value in arguments.items():
            if not (tensors := _tensors(value)):
                continue
            if tensors[0].is_nested or outputs[0].is_nested:
                return None
            operands = list(map(self.operand, tensors))
            if name in _INDICES and (is_moving or op.looks_up):
                indices += operands
                arguments[name] = kept_copy(value) if is_moving else value
            else:
                inputs += operands
                arguments[name] = operands[0] if isinstance(value, Tensor) else operands
        if op is ops.Copy:  # what was there is gone
            inputs[0].flow = None
        layouts = list(map(layout_of_tensor, outputs))
        step = DataStep(kind, op, modes.CallView(arguments, layouts), layouts, inputs, self._record.where, indices)
        flows = step.flows()
        step.is_detached = any(isinstance(flow.step, DataStep) and flow.step.is_detached for flow in flows)
        step.call = (func, arguments) if (op.moves or op.repeats) and not op.reshapes else None
        return step if flows else None

    def _write_through(self, step: DataStep, view: Tensor) -> None:
        """A change in place to a view changes its base."""
        if (base := self._record.base_of(view)) is None or base.layout != torch.strided:
            return
        operands = [self.operand(base), Operand(step.layouts[0], Flow(step))]
        if base.is_contiguous():
            write = replace(step, op=ops.Clone, layouts=[operands[0].layout], inputs=operands, indices=())
            write.call, write.view = None, (view.shape, view.stride(), view.storage_offset() - base.storage_offset())  # type: ignore[assignment]
            self._note(base, Flow(write))
        elif operands[0].flow:
            self._note(base, self._touched(base, operands[0].flow, Flow(step)))

    def _note(self, tensor: Tensor, flow: Flow) -> None:
        if not is_parameter(tensor):  # which outlives this batch, even if that has initialised it
            self._record.note(tensor, flow)
            self.results.append(tensor)


@functools.cache
def _op_of(operator: Any) -> type[ops.Op] | None:
    """None for an operator that reads only the shape of its operand."""
    name, arguments, _ = modes.signature(operator)
    if not name or name.startswith("new_") or name.endswith("_like"):
        return None
    return ops.op_of_operator(name, arguments, modes.is_pointwise(operator))


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [each for each in value if isinstance(each, Tensor)] if isinstance(value, (list, tuple)) else []
