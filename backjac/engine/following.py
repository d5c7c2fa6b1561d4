"""Following the batch from a model's arguments into the autograd graph.

Data has no nodes. So a mode watches the calls of the forward pass, and puts those that take data or leave the graph
into a `Record`. No tensor is changed or replaced.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from backjac import _torch
from backjac._torch import Edge, modes, runtime
from backjac.engine.aten_recorder import AtenRecorder, tensors_of
from backjac.engine.record import Record, is_activation, is_parameter
from backjac.engine.samples.flows import Source
from backjac.engine.samples.labelling import Labeller


def _functions(names: str) -> set[Any]:
    return {getattr(owner, name) for owner in (torch, Tensor) for name in names.split() if hasattr(owner, name)}


#: They return the values of a tensor without its graph.
_DETACHING = {*_functions("detach"), Tensor.data.__get__}  # type: ignore[attr-defined]
_ASSIGNING = Tensor.data.__set__  # type: ignore[attr-defined]
_READING = _functions("item tolist numpy __array__ __float__")  #: they hand the values to Python
_COUNTING = _functions("item __bool__ __int__ __index__")
_COMPARING = _functions("eq ne gt ge lt le __eq__ __ne__")
_CHOOSING = _functions("argmax argmin argsort bucketize count_nonzero multinomial nonzero")
_LEAVING_THE_GRAPH = _DETACHING | _READING | _COMPARING | _CHOOSING
#: They may return integers, one for each entry of a tensor that stays in the graph.
_ENUMERATING = _functions("max min topk sort median kthvalue mode cummax cummin to type long int bool")
#: They read no values, and are half the calls of many a model's own code.
_DESCRIBING = {getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim")} | _functions("size dim")
DIFFERENTIATING = {Tensor.backward, torch.autograd.backward}


class Follower(modes.FunctionMode):
    """Lets every call pass that neither takes data nor leaves the graph."""

    def __init__(self, record: Record) -> None:
        super().__init__()
        self.record = record

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling() or func in _DESCRIBING:
            return func(*args, **kwargs)
        flows = self.record.flows
        if self.record.arrays:
            self.record.recognise(each for value in (*args, *kwargs.values()) for each in tensors_of(value))
        if func is Tensor.__getitem__:
            self._note_bounds(args[1] if type(args[1]) is tuple else args[1:])
        for argument in (*args, *kwargs.values()):  # every call comes here, so this is kept short
            is_list = type(argument) is list or type(argument) is tuple
            if id(argument) in flows or (is_list and not flows.keys().isdisjoint(map(id, argument))):
                return self._follow(func, args, kwargs)
        if func in _LEAVING_THE_GRAPH or not torch.is_grad_enabled() or runtime.is_transformed():
            return self._follow(func, args, kwargs)
        result = func(*args, **kwargs)
        if func in _ENUMERATING and args and not _is_routing(func, args, kwargs):
            values, integers = result if isinstance(result, tuple) else (args[0], result)
            if isinstance(integers, Tensor) and not integers.requires_grad and is_activation(values):
                self.record.note_like(integers, values)
        return result

    def _note_bounds(self, index: Sequence[Any]) -> None:
        """A slice reads a tensor as a number, as in ``x[:, :lengths.max()]``."""
        for bound in (bound for part in index if type(part) is slice for bound in (part.start, part.stop)):
            if isinstance(bound, Tensor) and self.record.noted(bound):
                self.record.note_number(int(bound))

    def _follow(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # A mask says nothing of whose the attention's result is, and most layers are given no other data.
        named = (value for name, value in kwargs.items() if name != "attn_mask")
        tensors = [_torch.unwrapped(each) for value in (*args, *named) for each in tensors_of(value)]
        flows = [self.record.flow_of(tensor) for tensor in tensors]
        leaving: dict[int, Edge] = {}
        writes_past_graph = bool(args) and id(args[0]) in self.record.detached and is_in_place(func)
        is_leaving = func in _LEAVING_THE_GRAPH or writes_past_graph or not torch.is_grad_enabled()
        if is_leaving and not modes.in_custom_forward():
            leaving = {id(x): _torch.edge_of(x) for x in tensors if is_activation(x)}
        recorder = AtenRecorder(self.record, leaving)
        if func in _DETACHING:
            result = func(*args, **kwargs)
            whole = _torch.unwrapped(result)
            self.record.detached[id(whole)] = weakref.ref(whole), weakref.ref(tensors[0])
            has_rows = (flows[0] or leaving) and not whole.is_nested
            self.record.note(whole, recorder.operand(tensors[0]).flow if has_rows else None)
            return result
        if func == _ASSIGNING and not is_parameter(args[0]):
            self.record.note(args[0], flows[1])
        if not (any(flows) or leaving) or func in DIFFERENTIATING or modes.is_higher_order(func):
            return func(*args, **kwargs)
        if func in _COUNTING and flows[0] and not (func in _READING and tensors[0].is_floating_point()):
            return self.record.note_number(func(*args, **kwargs))
        if func in _READING:  # whole numbers are taken for sizes, and truth values for checks
            if tensors[0].is_floating_point() and (flow := recorder.operand(tensors[0]).flow):
                self.record.note_escape(flow)
            return func(*args, **kwargs)
        recorder.push()
        try:
            return func(*args, **kwargs)
        finally:
            recorder.pop()
            for tensor in recorder.results:  # only now do they have their nodes
                self.record.flow_of(tensor)


def _is_routing(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether this picks the best entries of each row. Following a router would make a model several times as slow."""
    if func not in (torch.topk, Tensor.topk):
        return False
    rank = args[0].dim()
    dim = args[2] if len(args) > 2 else kwargs.get("dim", -1)
    return rank > 1 and dim in (-1, rank - 1)


def is_in_place(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    return name.startswith(("__i", "__setitem")) or (name.endswith("_") and not name.endswith("__"))


def applied_by_rows(function: Callable[[Tensor], Any], rows: Tensor) -> tuple[Any, str | None]:
    """``function(rows)``, and the operation in it that lets rows meet, if there is one."""
    with Follower(record := Record([(rows, Source(rows.shape, len(rows)))], "that function")):
        result = function(rows)
    flow = record.flow_of(result) if isinstance(result, Tensor) else None
    label = flow and Labeller().of_flow(flow)
    return result, label.mixer.where if label and label.mixer else None
