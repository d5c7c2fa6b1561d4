"""Following the batch on from a model's outputs, so that clipping sees what the loss detaches or compares."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from backjac._trees import tensors_in
from backjac.engine.following import DIFFERENTIATING, Follower, is_in_place
from backjac.engine.marks import Call
from backjac.engine.python_reads import Reads, mark_computed
from backjac.engine.record import Record, hand_over, is_in_graph
from backjac.engine.samples.flows import LOSS, Flow, Source
from backjac.engine.samples.labelling import Labeller
from backjac.engine.samples.labels import Label, Mixing


class LossFollower(Follower):
    """Follows the batch between the calls of models, from what those take and return, up to a backward pass."""

    def __init__(self) -> None:
        super().__init__(Record((), LOSS, start=0))
        self._reads = Reads()

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func in DIFFERENTIATING:
            self.record, self._reads = Record((), LOSS, start=0), Reads()
        escapes = self._reads.behind((args, kwargs), self.record)
        result = super().__torch_function__(func, types, args, kwargs)
        self._reads.note(func, self.record)
        if escapes:
            written = tensors_in(args[:1]) if is_in_place(func) else []
            mark_computed([result, written, [self.record.base_of(each) for each in written]], escapes)
        return result

    def pause(self, arguments: Any) -> None:
        """Before a model's call. An argument whose rows have met is known to that call as such."""
        self.remove()
        self._reads.begin_call(arguments, self.record)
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
        self._reads.end_call(result, call.escapes)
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


def may_mix_without_grad(module: nn.Module) -> bool:
    """Following a call under ``no_grad`` takes several times as long, so that is done only for batch statistics."""
    return any(part.training and hasattr(part, "running_mean") for part in module.modules())


def _has_batch_statistics(label: Label | None) -> bool:
    return bool(label and label.mixer and label.mixer.mixing is Mixing.OF_STATISTICS)
