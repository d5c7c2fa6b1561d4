"""Telling whether a model has changed, at a small cost for each of its many modules and tensors."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor, nn

from backjac._fingerprint import Fingerprint
from backjac.model.named_values import NamedValues

_PLAIN = {bool, int, float, str}


class Parts(NamedTuple):
    """What a forward pass runs and reads."""

    modules: list[nn.Module]
    tensors: list[Tensor]
    functions: list[Any]

    def outline(self) -> list[Any]:
        """Which modules and tensors there are, and the plain settings. Those of a module include its mode."""
        holders = [getattr(each, "__dict__", {}) for each in (*self.modules, *self.functions)]
        settings = [value for each in holders for value in each.values() if type(value) in _PLAIN]
        return [self.modules, list(map(id, self.tensors)), settings]


class Snapshot:
    """The parts of a model as they are now, with the values that their code names."""

    def __init__(self, parts: Parts) -> None:
        self._parts, self._outline = parts, parts.outline()  # while the tensors live, their ids are theirs alone
        self._named = NamedValues([*parts.functions, *(module.forward for module in parts.modules)])
        self._fingerprint = Fingerprint([*parts.tensors, *self._named.small_tensors])

    def has_outline(self, parts: Parts) -> bool:
        """Whether these are the same parts, whatever the tensors' values."""
        return parts.outline() == self._outline and self._named.are_same()

    def holds(self, parts: Parts) -> bool:
        """Whether these are the same parts, unchanged."""
        return self.has_outline(parts) and self._fingerprint.holds()
