"""Undoing what a forward pass leaves in the model. That is neither clipped nor noised, so it must hold no data."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from backjac._fingerprint import Fingerprint
from backjac._torch import version
from backjac._trees import tensors_in
from backjac.errors import CoupledSamplesError


class Slot(NamedTuple):
    """A name in a module. It goes by the module's identity, since the hash of a metric changes with its state."""

    module: nn.Module
    name: str

    def __hash__(self) -> int:
        return hash((id(self.module), self.name))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Slot) and self.module is other.module and self.name == other.name


Values = dict[Slot, Any]

_VALUES = int, float, Tensor
_BUILT_IN = set(vars(nn.Module())) - {"training"}


class State:
    """A snapshot of some modules: their parameters, their buffers, and attributes that are tensors or numbers.

    Args:
        models: The modules to record, with their submodules.
        is_sharded: FSDP exchanges the parameters in every pass, so they are then left out.
    """

    def __init__(self, models: Sequence[nn.Module], is_sharded: bool) -> None:
        named = {id(module): (module, name) for model in models[::-1] for name, module in model.named_modules()}
        self._modules, self._names = [module for module, _ in named.values()], named
        self._attributes = self._listed_attributes()
        self._containers = {slot: copy.copy(each) for slot, each in self._attributes.items() if _is_container(each)}
        self._buffers, self._values = set(self._listed_buffers()), self._read(self._attributes)
        tensors = [value for value in self._values.values() if isinstance(value, Tensor)]
        self._copies = {each: each.detach().clone() for each in tensors}
        self._fingerprint = Fingerprint(tensors)
        own = ((Slot(module, name), p) for module in self._modules for name, p in module.named_parameters("", False))
        self._weights = {} if is_sharded else {slot: (p, p.data, version(p)) for slot, p in own}

    @property
    def weights(self) -> dict[str, Tensor]:
        return {self.name(slot): parameter for slot, (parameter, _, _) in self._weights.items()}

    def name(self, slot: Slot) -> str:
        return f"{self._names[id(slot.module)][1]}.{slot.name}".lstrip(".")

    @contextlib.contextmanager
    def undone(self) -> Iterator[Values]:
        """Restore the snapshot after the block. The yielded dictionary then holds the values that the block left."""
        changes: Values = {}
        try:
            yield changes
        finally:
            changes |= self._changes()
            for slot in changes:
                self.put_back(slot)
            replaced, filled = self._put_back_weights(), self._put_back_containers()
        if filled:
            _refuse_statistics(f"Attribute '{filled[0]}'")
        if replaced:
            refuse_weight(replaced[0])

    def put_back(self, slot: Slot) -> None:
        module, name = slot
        if slot not in self._values and name in vars(module) and slot not in self._attributes:
            return delattr(module, name)
        value = self._values.get(slot, self._attributes.get(slot))
        if isinstance(value, Tensor) and not _same(value, self._copies[value]):
            value.data = self._copies[value].clone()
        return setattr(module, name, value)

    def require_no_statistics(self, changes: Values, free: set[Slot]) -> None:
        """Refuse a changed buffer that is not ``free``, unless its shape has changed, which marks a cache."""
        for slot in self._buffers.intersection(changes) - free:
            if changes[slot].shape == self._values[slot].shape:
                _refuse_statistics(f"Buffer '{self.name(slot)}'")

    def alike(self, first: Values, second: Values, slots: set[Slot]) -> set[Slot]:
        """The ``slots`` that two passes have changed in the same way, up to rounding."""
        return {slot for slot in slots if _same(first.get(slot), second.get(slot), 1e-5)}

    def free_of_data(self, runs: Sequence[Callable[[], Tensor]], tolerance: float, repeats: bool) -> set[Slot]:
        """The slots that passes on different data all change alike, as they do a counter. Refuses statistics.

        Each run returns its loss. If ``repeats``, it meets the same batch each time, so any memory shows in that loss.
        """
        found = []
        for run in runs:
            with self.undone() as changes:
                loss = run()
            found.append(changes)
        free = {slot for slot, value in found[0].items() if all(_same(value, each.get(slot)) for each in found)}
        free = {slot for slot in free if not _is_metric(slot.module)}
        for changes in found:
            self.require_no_statistics(changes, free)
        if not repeats:
            return free
        with self.undone() as after_others:
            for run in runs:
                for slot in free:
                    self.put_back(slot)
                again = run()
        for slot, value in changes.items():
            is_alike = getattr(value, "shape", None) == getattr(after_others.get(slot), "shape", None)
            is_statistic = isinstance(value, Tensor | float) and is_alike and not _is_metric(slot[0])
            if is_statistic and not _same(value, after_others.get(slot), tolerance):
                _refuse_statistics(f"Attribute '{self.name(slot)}'")
        if not _same(loss, again, tolerance):
            raise CoupledSamplesError(
                "A sample has another loss after others have run, so the model or the loss remembers "
                "something. Keep no statistics, count steps outside the loss, and draw random numbers from PyTorch."
            )
        return free

    def _listed_buffers(self) -> Values:
        return {Slot(module, name): each for module in self._modules for name, each in module.named_buffers("", False)}

    def _listed_attributes(self) -> Values:
        return {Slot(each, name): vars(each)[name] for each in self._modules for name in vars(each).keys() - _BUILT_IN}

    def _read(self, attributes: Values) -> Values:
        return {slot: each for slot, each in attributes.items() if isinstance(each, _VALUES)} | self._listed_buffers()

    def _put_back_containers(self) -> list[str]:
        """Restore lists, dictionaries and arrays. Returns the names of those that gathered real numbers."""
        names = []
        for slot, before in self._containers.items():
            original, now = self._attributes[slot], vars(slot.module).get(slot.name)
            if isinstance(before, list):
                if not (isinstance(now, list) and any(map(_is_real, now[len(before) :]))):
                    continue
                gathers, original[:] = True, before
            elif isinstance(before, dict):
                if not (isinstance(now, dict) and any(_is_real(v) and v is not before.get(k) for k, v in now.items())):
                    continue
                # New keys are taken for a cache.
                gathers = any(_is_real(now.get(key)) and now[key] is not old for key, old in before.items())
                original.clear()
                original.update(before)
            elif gathers := _is_array(now) and now.tobytes() != before.tobytes():  # type: ignore[union-attr]
                original[...] = before
            else:
                continue
            setattr(*slot, original)
            names += [self.name(slot)] if gathers and not _is_metric(slot.module) else []
        return names

    def _changes(self) -> Values:
        holds, changes = self._fingerprint.holds(), {}
        for slot, value in self._read(self._listed_attributes()).items():
            is_kept = self._values.get(slot, self) is value
            if not is_kept or not (holds or _same(value, self._copies.get(value, value))):
                changes[slot] = value.detach().clone() if isinstance(value, Tensor) else value
        return changes

    def _put_back_weights(self) -> list[str]:
        names = []
        for slot, (parameter, data, count) in self._weights.items():
            if getattr(*slot) is not parameter or parameter.data_ptr() != data.data_ptr() or version(parameter) > count:
                parameter.data = data
                setattr(*slot, parameter)
                names.append(self.name(slot))
        return names


def refuse_weight(name: str) -> NoReturn:
    raise CoupledSamplesError(
        f"The forward pass writes into parameter '{name}', as an embedding with max_norm or a codebook does, and what "
        "it writes is neither clipped nor noised. Turn that off. What needs no data can be done between the steps."
    )


def _refuse_statistics(what: str) -> NoReturn:
    raise CoupledSamplesError(
        f"{what} keeps statistics of the data, which are neither clipped nor noised. Call .eval() on a BatchNorm, or "
        "use GroupNorm or LayerNorm. Give an InstanceNorm track_running_stats=False. Gather no losses or outputs in "
        "the model."
    )


def _same(first: Any, second: Any, tolerance: float = 0) -> bool:
    if not (isinstance(first, _VALUES) and isinstance(second, _VALUES)):
        return first is second
    first, second = (x.to_dense() if isinstance(x, Tensor) else _number(x) for x in (first, second))
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    return bool(first.is_meta or torch.allclose(first, second, tolerance, 0, equal_nan=True))


def _number(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float64)


def _is_container(value: Any) -> bool:
    return isinstance(value, list | dict) or (_is_array(value) and value.flags.writeable)


def _is_array(value: Any) -> bool:
    return type(value).__name__ == "ndarray"


def _is_real(value: Any) -> bool:
    """Whether the value holds floating-point data, as opposed to a size, an index or a parameter."""
    is_float = any(each.is_floating_point() and not isinstance(each, nn.Parameter) for each in tensors_in(value))
    return is_float or isinstance(value, float) or _is_array(value)


def _is_metric(module: nn.Module) -> bool:
    """Whether the module is from torchmetrics. It only reports, so its state may be undone without an error."""
    return any(kind.__module__.startswith("torchmetrics") for kind in type(module).__mro__)
