"""Which backward passes count as one batch, and storing their joined results on the parameters."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from backjac._torch import version
from backjac.engine import Objective, Results
from backjac.engine.marks import Statement
from backjac.errors import UnsupportedError
from backjac.extensions.base import Extension, Result
from backjac.extensions.precision import check_range, narrows_range, read_all, round_all, unrounded


@dataclass(eq=False, slots=True)
class Batch:
    """The passes whose results were joined. The values are on the parameters alone, so ``del p.variance`` frees them.

    Attributes:
        forward_passes: For each backward pass, the calls of extended modules that made its graph.
        members: The records that were written for it. Some may have moved on to a later batch.
        details: What `Extension.merge` needs beside the stored value, unless that is just ``samples``.
    """

    extensions: Sequence[Extension]
    dtype: torch.dtype | None
    samples: int
    forward_passes: list[frozenset[object]]
    models: list[weakref.ref[nn.Module]]
    members: list[_Record] = field(default_factory=list)
    details: dict[tuple[_Record, str], Result] = field(default_factory=dict)

    def records(self) -> dict[Tensor, _Record]:
        return {p: each for each in self.members if each.batch is self and (p := each.parameter()) is not None}

    def result(self, parameter: Tensor, record: _Record, attribute: str) -> Result:
        _, samples, extra, _ = self.details.get((record, attribute)) or Result(None, self.samples)
        return Result(unrounded(getattr(parameter, attribute)), samples, extra)


@dataclass(eq=False, slots=True)
class _Record:
    """A parameter's batch, and how the last pass of that batch left the parameter and its ``.grad``."""

    parameter: weakref.ref[Tensor]
    batch: Batch | None = None
    version: int = 0
    grad: weakref.ref[Tensor] | None = None
    grad_version: int = 0
    is_reduced: bool = False  #: whether the values are now those of all ranks


_records = WeakIdKeyDictionary()


class Earlier(NamedTuple):
    """What a pass continues. By default, nothing."""

    results: dict[str, dict[Tensor, Result]] = {}
    parameters: Collection[Tensor] = ()
    samples: int = 0
    forward_passes: Sequence[frozenset[object]] = ()


def forward_pass(objective: Objective) -> frozenset[object]:
    """What tells its forward pass from others. Two terms of one forward pass may each state their samples anew."""
    calls = frozenset(objective.calls)
    return frozenset(call for call in calls if not isinstance(call, Statement)) or calls


def batches_of(parameters: Sequence[Tensor]) -> list[Batch]:
    return list(dict.fromkeys(record.batch for record in _records_of(parameters) if record.batch))


def was_stepped(records: dict[Tensor, _Record]) -> bool:
    """Whether any of these parameters has changed since its last pass."""
    return any(version(parameter) != record.version for parameter, record in records.items())


def was_cleared(records: dict[Tensor, _Record]) -> bool:
    """Whether ``zero_grad`` has been called on any of these parameters since its last pass.

    With ``set_to_none=False`` it shows as gradients that have changed, to zeros. Clipping or averaging changes
    gradients too, and one may be zero by itself. So zeros count if all changed gradients are, or after a step.
    """
    zeros, stepped = [], []
    for parameter, record in records.items():
        if record.grad is not None:
            if (grad := parameter.grad) is None:
                return True
            if (record.grad() is not grad or record.grad_version != version(grad)) and not grad.is_meta:
                zeros.append(~grad.any())
                stepped.append(version(parameter) != record.version)
    found = read_all(zeros) if zeros else [False]
    return all(found) or any(is_zero and is_stepped for is_zero, is_stepped in zip(found, stepped))


def continued(batches: Sequence[Batch], extensions: Sequence[Extension]) -> Earlier:
    """The results of these batches, for a pass that adds to them."""
    records = {parameter: (batch, record) for batch in batches for parameter, record in batch.records().items()}
    if any(record.is_reduced for _, record in records.values()):
        raise UnsupportedError(
            "accumulate=True cannot continue results that were reduced across ranks. Call all_reduce after the "
            "last micro-batch, and zero_grad() to start a new batch."
        )
    if len(batches) > 1 and any(extension._counts_samples for extension in extensions):
        raise UnsupportedError(
            "accumulate=True cannot continue here: the parameters of this pass hold results for different batches, so "
            "their samples would not line up. Call zero_grad() to start a new batch."
        )
    computed = {batch: {extension.attribute for extension in batch.extensions} for batch in batches}
    for batch, names in computed.items():
        missing = [extension.attribute for extension in extensions if extension.attribute not in names]
        if missing and any(hasattr(parameter, name) for parameter in batch.records() for name in names):
            raise UnsupportedError(
                f"accumulate=True cannot continue '{missing[0]}', which the earlier micro-batches did not compute. "
                "Ask each micro-batch for the same extensions, or call zero_grad() to start a new batch."
            )
    results = {
        name: {
            parameter: batch.result(parameter, record, name)
            for parameter, (batch, record) in records.items()
            if name in computed[batch] and hasattr(parameter, name)
        }
        for name in (extension.attribute for extension in extensions)
    }
    if not any(results.values()):
        return Earlier()
    forward_passes = [each for batch in batches for each in batch.forward_passes]
    return Earlier(results, records.keys(), sum(batch.samples for batch in batches), forward_passes)


class _Values(NamedTuple):
    """One extension's results by parameter, sorted by what storing them takes."""

    unrounded: Results
    final: Results
    details: dict[Tensor, Result]


class Pass(NamedTuple):
    """One backward pass under `extract`.

    Attributes:
        is_restricted: Whether it was given ``inputs=``, and so is meant to leave the other parameters alone.
    """

    objective: Objective
    samples: int
    extensions: Sequence[Extension]
    dtype: torch.dtype | None
    accumulates: bool
    is_restricted: bool
    earlier: Earlier

    def store(self, found: Sequence[Results]) -> Batch:
        """Join what each extension found with the earlier results, and put it on the parameters: all, or nothing."""
        values = [self._sorted(extension, each) for extension, each in zip(self.extensions, found)]
        check_range(
            [
                (e.attribute, p, value)
                for e, each in zip(self.extensions, values)
                for p, value in each.unrounded.items()
            ],
            self.dtype,
        )
        batch = Batch(
            self.extensions,
            self.dtype,
            self.earlier.samples + self.samples,
            [*self.earlier.forward_passes, forward_pass(self.objective)],
            [weakref.ref(model) for model in self.objective.models],
        )
        parameters = list(self.objective.parameters.values())
        if self.earlier.parameters:
            parameters = list(dict.fromkeys([*parameters, *self.earlier.parameters]))
        replaced = _enrol(parameters, batch)
        for extension, (wide, final, details) in zip(self.extensions, values):
            name = extension.attribute
            round_all(wide, self.dtype, remember=self.accumulates and not extension._concatenates)
            for parameter, value in (*wide.items(), *final.items()):
                setattr(parameter, name, value)
            batch.details.update({(_records[parameter], name): result for parameter, result in details.items()})
        for each in replaced:
            self._forget_rest(each, parameters)
        return batch

    def _sorted(self, extension: Extension, found: Results) -> _Values:
        is_plain = type(extension).result is Extension.result and all(type(each) is Tensor for each in found.values())
        if is_plain and not self.earlier.results:  # nearly every pass, so this is kept short
            return _Values(found, {}, {})
        values = _Values({}, {}, {})
        for parameter, (value, samples, extra, is_unrounded) in self._joined(extension, found).items():
            (values.unrounded if is_unrounded else values.final)[parameter] = value
            if extra is not None or samples != self.earlier.samples + self.samples:
                values.details[parameter] = Result(None, samples, extra)
        return values

    def _joined(self, extension: Extension, values: Results) -> dict[Tensor, Result]:
        results = {p: v if isinstance(v, Result) else extension.result(p, v, self.samples) for p, v in values.items()}
        values.clear()
        earlier = self.earlier.results.get(extension.attribute)
        if not earlier:
            return results
        if extension._counts_samples:  # a parameter that sat out some passes has zeros for their samples
            joining = [p for p in results if p not in self.earlier.parameters]
            earlier = earlier | self._zeros(extension, joining, self.earlier.samples)
            results |= self._zeros(extension, [p for p in earlier if p not in results], self.samples)
        for parameter, old in earlier.items():
            new = results.get(parameter)
            dtype = self.dtype or parameter.dtype
            if new and new.is_unrounded and extension._concatenates and new.value.dtype != dtype:
                is_safe = not narrows_range(new.value.dtype, dtype)  # or all earlier rows are widened for the check
                new = new._replace(value=new.value.to(dtype)) if is_safe else new
            value, samples, extra, _ = old if new is None else extension.merge(old, new)
            results[parameter] = Result(value, samples, extra, new is None or new.is_unrounded)
        return results

    def _zeros(self, extension: Extension, parameters: Sequence[Tensor], samples: int) -> dict[Tensor, Result]:
        values = extension._zeros(parameters, samples, self.objective) if parameters else {}
        return {parameter: extension.result(parameter, value, samples) for parameter, value in values.items()}

    def _forget_rest(self, old: Batch, renewed: Collection[Tensor]) -> None:
        """Parameters that this pass did not renew must not hold ``old``'s results beside those that it did."""
        if not (rest := old.records()):
            return
        models = [set(model.parameters()) for reference in old.models if (model := reference()) is not None]
        related = {parameter for parameters in models if not parameters.isdisjoint(renewed) for parameter in parameters}
        is_over = was_cleared(rest)
        for parameter, record in rest.items():
            is_spared = self.is_restricted and parameter.requires_grad
            is_stale = not is_spared and (parameter in related or (is_over and self.accumulates))
            for extension in self.extensions if is_stale else ():
                vars(parameter).pop(extension.attribute, None)
            if is_stale or is_over:
                record.batch = None


def _enrol(parameters: Sequence[Tensor], batch: Batch) -> list[Batch]:
    """Make the parameters members of ``batch``. Returns the batches that they left."""
    batch.members = _records_of(parameters)
    left = dict.fromkeys(record.batch for record in batch.members)
    for parameter, record in zip(parameters, batch.members):
        record.batch, record.version, record.is_reduced = batch, version(parameter), False
        grad = parameter.grad
        record.grad, record.grad_version = (None, 0) if grad is None else (weakref.ref(grad), version(grad))
    return [each for each in left if each]


def _records_of(parameters: Sequence[Tensor]) -> list[_Record]:
    """Looking each up would be half the cost of storing, and mostly they are those of the first one's last batch."""
    first = _records.get(parameters[0])
    known = first.batch.members if first and first.batch else []
    if len(known) == len(parameters) and all(each.parameter() is p for each, p in zip(known, parameters)):
        return known
    return [_records.get(p) or _records.setdefault(p, _Record(weakref.ref(p))) for p in parameters]


def unreduced_results(parameters: Iterable[Tensor]) -> list[tuple[Tensor, Extension, Result]]:
    """What the last batch left on these parameters, unless `store_reduced` has replaced it. Sums come unrounded."""
    return [
        (parameter, extension, record.batch.result(parameter, record, extension.attribute))
        for parameter in parameters
        if (record := _records.get(parameter)) and record.batch and not record.is_reduced
        for extension in record.batch.extensions
        if getattr(parameter, extension.attribute, None) is not None
    ]


def has_its_gradient(parameter: Tensor) -> bool:
    """Whether ``.grad`` is as the parameter's last pass under `extract` left it."""
    record, grad = _records.get(parameter), parameter.grad
    if record is None or record.grad is None:
        return record is not None and grad is None
    return grad is not None and record.grad() is grad and record.grad_version == version(grad)


def rewrite(parameter: Tensor, extension: Extension, result: Result) -> None:
    """Replace a result of the last batch, together with what `Extension.merge` needs of it."""
    record = _records[parameter]
    record.batch.details[record, extension.attribute] = result._replace(value=None)
    round_all(values := {parameter: result.value}, record.batch.dtype)
    setattr(parameter, extension.attribute, values[parameter])


def store_reduced(results: Sequence[tuple[Tensor, Extension, Any]]) -> None:
    """Store values that belong to all ranks, in the dtype that `extract` was given. No pass can continue them."""
    dtype = _records[results[0][0]].batch.dtype if results else None
    check_range([(extension.attribute, parameter, value) for parameter, extension, value in results], dtype)
    for parameter, extension, value in results:
        round_all(values := {parameter: value}, dtype)
        setattr(parameter, extension.attribute, values[parameter])
        _records[parameter].is_reduced = True
