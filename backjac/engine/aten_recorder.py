"""Putting one call that takes data into the `Record`, in ATen's terms."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from backjac import _torch
from backjac._torch import Edge, modes
from backjac._torch.runtime import DispatchMode
from backjac.engine import ops
from backjac.engine.record import Record, is_parameter, kept_copy
from backjac.engine.samples.flows import DataStep, Flow, Operand, layout_of_tensor

_INDICES = {"index", "indices", "lengths", "mask", "offsets"}  #: ATen's names for arguments that pick entries


class AtenRecorder(DispatchMode):
    """Records the ATen operators inside one call of PyTorch. They are few, and have one signature each.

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
        if type(result) in (int, bool) and args and isinstance(args[0], Tensor) and self._record.noted(args[0]):
            self._record.note_number(result)  # as `arange` and `narrow` read a tensor
        if (outputs := tensors_of(result)) and (op := _op_of(func)) and id(outputs[0]) not in self._leaving:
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
        """The flow of ``tensor`` after a ``write`` into its memory: the same rows, mixed if the written ones were."""
        layout = layout_of_tensor(tensor)
        inputs, others = [Operand(layout, flow)], [Operand(layout, write)]
        return Flow(DataStep("a write in place", ops.Clone, None, [layout], inputs, self._record.where, others))

    def _step(self, func: Any, op: type[ops.Op], arguments: dict[str, Any], outputs: list[Tensor]) -> DataStep | None:
        """The record of one ATen call, which keeps no tensor but indices; None if the call reads no data."""
        inputs, indices, kind = list[Operand](), list[Operand](), modes.signature(func)[0]
        is_moving = op.moves or issubclass(op, ops.Indexed)
        for name, value in arguments.items():
            if not (tensors := tensors_of(value)):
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
        """Record that ``step``, by changing ``view`` in place, has changed its base."""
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
    """The class for an ATen operator; None if the operator reads only the shape of its operand."""
    name, arguments, _ = modes.signature(operator)
    if not name or name.startswith("new_") or name.endswith("_like"):
        return None
    return ops.op_of_operator(name, arguments, modes.is_pointwise(operator))


def tensors_of(value: Any) -> list[Tensor]:
    """The tensors in one argument or result of an ATen call, which is a tensor, a sequence or neither."""
    if isinstance(value, Tensor):
        return [value]
    return [each for each in value if isinstance(each, Tensor)] if isinstance(value, (list, tuple)) else []
