"""Following the batch on from a model's outputs, so that clipping sees what the loss detaches or compares."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from backjac._trees import instances_in, tensors_in
from backjac.engine.following import DIFFERENTIATING, Follower, is_in_place
from backjac.engine.marks import Call
from backjac.engine.record import Record, hand_over, is_in_graph
from backjac.engine.samples.flows import LOSS, Escape, Flow, Source
from backjac.engine.samples.labelling import Labeller
from backjac.engine.samples.labels import Label, Mixing

_used_escapes = WeakIdKeyDictionary()  #: see `escapes_behind`


class LossFollower(Follower):
    """Follows the batch between the calls of models, from what those take and return, up to a backward pass."""

    def __init__(self) -> None:
        super().__init__(Record((), LOSS, start=0))
        self._logged: int | None = None  # how many escapes came before the record's first call, if it has had one
        self._given: Sequence[Escape] = ()  # those behind the arguments of the model that is running

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func in DIFFERENTIATING:
            self.record, self._logged = Record((), LOSS, start=0), None
        escapes = self._escapes_in((args, kwargs))
        result = super().__torch_function__(func, types, args, kwargs)
        if escapes:
            written = tensors_in(args[:1]) if is_in_place(func) else []
            changed = tensors_in([result, written, [self.record.base_of(each) for each in written]])
            _used_escapes.update(dict.fromkeys(changed, escapes))
        return result

    def _escapes_in(self, arguments: Any) -> Sequence[Escape]:
        """What was read of this batch into Python, if a real constant among these arguments could come from it."""
        if self._logged is None or not (escapes := self.record.escapes[self._logged :]):
            return ()
        has_number = any(number not in (0, 1) for number in instances_in(arguments, float))
        return escapes if has_number or any(map(self._may_hold_escape, tensors_in(arguments))) else ()

    def _may_hold_escape(self, tensor: Tensor) -> bool:
        is_constant = tensor.is_floating_point() and not (is_in_graph(tensor) or self.record.noted(tensor))
        return is_constant or tensor in _used_escapes

    def pause(self, arguments: Any) -> None:
        """Before a model's call. An argument whose rows have met is known to that call as such."""
        self.remove()
        if self._logged is None:
            self._logged = len(self.record.escapes)
        self._given = self._escapes_in(arguments)
        labeller = Labeller(reads_loss=True)
        for tensor in tensors_in(arguments):
            label = (flow := self.record.flow_of(tensor)) and labeller.of_flow(flow)
            if label and label.mixer and label.owners and label.owners.axis(tensor.shape) == 0:
                hand_over(tensor, label)

    def resume(self, call: Call, record: Record, result: Any) -> None:
        """After that call, which has this record."""
        rows = call.arguments[0].source.first_rows if call.arguments else 0
        for argument in call.arguments:
            if (tensor := argument.tensor()) is not None and not (is_in_graph(tensor) or self.record.noted(tensor)):
                self.record.note(tensor, Flow(Source(tensor.shape, rows, is_of_loss=True)))
        call.results = [self._source(tensor, record, rows) for tensor in tensors_in(result)]
        if self._given:
            _used_escapes.update(dict.fromkeys(tensors_in(result), self._given))
        self.push_beneath()

    def _source(self, output: Tensor, record: Record, rows: int) -> Source:
        label = (flow := record.noted(output)) and Labeller().of_flow(flow)
        shape = torch.Size() if output.is_nested else output.shape
        source = Source(shape, rows, known=label, is_of_loss=not _has_batch_statistics(label))
        if output.grad_fn is not None:
            self.record.stand_in(output, Flow(source))
        elif not is_in_graph(output):
            self.record.note(output, Flow(source))
        return source


def escapes_behind(tensor: Any) -> Sequence[Escape]:
    """The values that the loss has read into Python, as by ``.item()``, and may have computed this tensor with."""
    escapes: Sequence[Escape] = _used_escapes.get(tensor, ()) if isinstance(tensor, Tensor) else ()
    return escapes


def may_mix_without_grad(module: nn.Module) -> bool:
    """Following a call under ``no_grad`` takes several times as long, so that is done only for batch statistics."""
    return any(part.training and hasattr(part, "running_mean") for part in module.modules())


def _has_batch_statistics(label: Label | None) -> bool:
    return bool(label and label.mixer and label.mixer.mixing is Mixing.OF_STATISTICS)
