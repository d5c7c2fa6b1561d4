"""Writing a batch's results to BackPACK's attributes, reading them back, and removing those that are out of date."""

from __future__ import annotations

import math
import weakref
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from backjac.engine import ForwardPass, recorded_models
from backjac.extensions.base import Extension, Result
from backjac.extensions.precision import check_range, round_all, unrounded
from backjac.extensions.results import BatchResults
from backjac.extensions.training_state import TrainingState


@dataclass(eq=False, slots=True)
class _Slot:
    """Says which batch a parameter holds the results of."""

    parameter: weakref.ref[Tensor]
    batch: StoredBatch | None = None
    is_reduced: bool = False  #: whether they are now those of all ranks


_slots = WeakIdKeyDictionary()


@dataclass(eq=False, slots=True)
class StoredBatch:
    """`BatchResults` that are on the parameters. The values are there alone, so that ``del p.variance`` frees them.

    Attributes:
        state: The parameters and their ``.grad`` at the batch's last pass.
        block: A token for the `extract` block of that pass.
        dtype: The ``dtype`` that `extract` was given.
        loss_scale: The factor by which a `GradScaler` has multiplied the loss, if any.
        is_all_of_grad: Whether ``.grad`` got nothing but the samples' gradients, apart from what was there before.
        grads_before: The `grad_sizes` before its first pass, if ``is_all_of_grad``.
        unscaled_by: The factor on the loss by which a callback rescaled the results at the end of the step, or None.
    """

    state: TrainingState
    grads_before: Sequence[Tensor]
    block: object
    dtype: torch.dtype | None
    loss_scale: Tensor | None
    is_all_of_grad: bool
    unscaled_by: float | None = None
    extensions: Sequence[Extension] = ()
    samples: int = 0
    counted: float | Tensor = math.nan
    forward_passes: Sequence[ForwardPass] = ()
    _slots: Sequence[_Slot] = ()
    _attributes: frozenset[str] = frozenset()  # also those that earlier passes of the same step have left
    _details: dict[tuple[int, str], tuple[int, Any]] = field(default_factory=dict)  # of a `Result`, by parameter's id

    @property
    def parameters(self) -> list[Tensor | None]:
        """The parameters in the order of `state`, with None for one that was freed or now belongs to a later batch."""
        return [slot.parameter() if slot.batch is self else None for slot in self._slots]

    @property
    def reduced(self) -> list[Tensor]:
        """The parameters whose results are those of all ranks."""
        return [
            p for slot in self._slots if slot.is_reduced and slot.batch is self and (p := slot.parameter()) is not None
        ]

    @property
    def holds_results(self) -> bool:
        """Whether any parameter still has one of the batch's results, which the user may delete."""
        return any(hasattr(p, extension.attribute) for p in self.parameters for extension in self.extensions)

    def read(self) -> BatchResults:
        """The results that are still on the parameters. Sums that may be continued come unrounded."""
        parameters = [p for p in self.parameters if p is not None]
        usual = self.samples, None
        values = {
            name: {
                parameter: Result(unrounded(value), *self._details.get((id(parameter), name), usual))
                for parameter in parameters
                if (value := getattr(parameter, name, None)) is not None
            }
            for name in (extension.attribute for extension in self.extensions)
        }
        return BatchResults(self.extensions, parameters, self.samples, values, self.forward_passes, self.counted)

    def write(self, results: BatchResults, models: Sequence[nn.Module], is_restricted: bool, may_go_on: bool) -> None:
        """Store the results on the parameters, in place of earlier ones. If one does not fit its dtype, store none.

        Args:
            results: The results for the parameters of `state`, in that order.
            models: The models that the last pass went through.
            is_restricted: Whether that pass was given ``inputs=``, and so is meant to leave the other parameters alone.
            may_go_on: Whether later passes may add to the sums, which then need all their digits.
        """
        rounded = self._rounded(results, may_go_on)
        self.extensions, self.samples, self.forward_passes = results.extensions, results.samples, results.forward_passes
        self.counted = results.counted
        self._slots, self._attributes = _slots_of(results.parameters), frozenset(results.values)
        earlier = {slot.batch for slot in self._slots}
        if not set(recorded_models()).issuperset(models):  # only parts were called, so others may be idle
            earlier.update(stored_on(_relatives(results.parameters)))
        for batch in filter(None, earlier):
            self._remove_stale(batch, results, models, is_restricted)
        for slot in self._slots:
            slot.batch, slot.is_reduced = self, False
        self._set(results, rounded)

    def rewrite(self, results: BatchResults, is_reduced: bool = False) -> None:
        """Replace some results by others for the same step. ``is_reduced`` says that they are those of all ranks."""
        self._set(results, self._rounded(results, False))
        for parameter in results.parameters if is_reduced else ():
            _slots[parameter].is_reduced = True

    def _remove_stale(
        self, old: StoredBatch, results: BatchResults, models: Sequence[nn.Module], is_restricted: bool
    ) -> None:
        """Remove those results of the batch ``old`` that would be out of date beside the new ``results``."""
        if old._slots is self._slots and old._attributes <= results.values.keys():
            return
        parameters, renewed = old.parameters, set(results.parameters)
        if old.state.was_stepped(parameters, models):
            _remove(parameters, old._attributes)
        elif not renewed.isdisjoint(parameters):
            self._attributes |= old._attributes
            idle = (p for p in parameters if p is not None and p not in renewed)
            _remove((p for p in idle if not (is_restricted and p.requires_grad)), results.values)

    def _rounded(self, results: BatchResults, may_go_on: bool) -> dict[str, dict[Tensor, Any]]:
        """Rounded values, by attribute, for the extensions whose results lack the right dtype: mostly none."""
        unfit = [
            e for e in results.extensions if e._stays_wide or not _have_dtype(results.values[e.attribute], self.dtype)
        ]
        values = {e.attribute: {p: result.value for p, result in results.values[e.attribute].items()} for e in unfit}
        narrow = [extension.attribute for extension in unfit if not extension._stays_wide]
        check_range([(name, p, value) for name in narrow for p, value in values[name].items()], self.dtype)
        for extension in unfit:
            remember = may_go_on and not extension._concatenates
            round_all(values[extension.attribute], self.dtype, extension._stays_wide, remember)
        return values

    def _set(self, results: BatchResults, rounded: dict[str, dict[Tensor, Any]]) -> None:
        for name, each in results.values.items():
            for parameter, (value, samples, extra) in each.items():
                setattr(parameter, name, rounded[name][parameter] if name in rounded else value)
                if extra is not None or samples != self.samples:
                    self._details[id(parameter), name] = samples, extra


def stored_on(parameters: Collection[Tensor]) -> list[StoredBatch]:
    """The distinct batches whose results these parameters hold. Mostly there is one."""
    slots = _same_slots(parameters) or filter(None, map(_slots.get, parameters))
    return list(filter(None, dict.fromkeys(slot.batch for slot in slots)))


def _slots_of(parameters: Collection[Tensor]) -> Sequence[_Slot]:
    return _same_slots(parameters) or [_slots.get(p) or _slots.setdefault(p, _Slot(weakref.ref(p))) for p in parameters]


def _same_slots(parameters: Collection[Tensor]) -> Sequence[_Slot]:
    """The slots of the first parameter's batch if it had exactly these parameters, or else (). Saves slow lookups."""
    first = _slots.get(next(iter(parameters))) if parameters else None
    known = first.batch._slots if first and first.batch else ()
    is_same = len(known) == len(parameters) and all(slot.parameter() is p for slot, p in zip(known, parameters))
    return known if is_same else ()


def _have_dtype(results: dict[Tensor, Result], dtype: torch.dtype | None) -> bool:
    return all(
        type(each) is Tensor and each.dtype is (dtype or parameter.dtype)
        for parameter, (value, _, _) in results.items()
        for each in (value if type(value) is list else (value,))
    )


def _remove(parameters: Iterable[Tensor | None], attributes: Collection[str]) -> None:
    for parameter in parameters:
        for name in attributes if parameter is not None else ():
            vars(parameter).pop(name, None)


def _relatives(parameters: Collection[Tensor]) -> set[Tensor]:
    """All parameters of the extended models that these belong to."""
    wholes, own = (set(model.parameters()) for model in recorded_models()), set(parameters)
    return {parameter for whole in wholes if not own.isdisjoint(whole) for parameter in whole}
