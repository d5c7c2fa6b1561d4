"""Which tensors of a loss may have been computed from values that it has read of the batch into Python or NumPy.

Such a value cannot be followed. Most are only logged, so a tensor counts only once something comes back that could be
one: a real number that is longer than people write them or, after a read of several values, one of NumPy's arrays.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from backjac._torch import has_storage
from backjac._trees import instances_in, tensors_in
from backjac.engine.record import Record, is_in_graph
from backjac.engine.samples.flows import Escape

_escapes = WeakIdKeyDictionary()  #: see `escapes_behind`


class Reads:
    """What the loss of one batch has read so far. Reads before the first call of a model are of an earlier batch."""

    def __init__(self) -> None:
        self._escapes: list[Escape] = []
        self._given: Sequence[Escape] = ()  # those behind the arguments of the model that is running
        self._has_begun = self._has_arrays = False

    def note(self, function: Any, record: Record) -> None:
        """Take over what this call of ``function`` has read."""
        if (escapes := record.take_escapes()) and self._has_begun:
            self._escapes += escapes
            self._has_arrays |= function in (Tensor.numpy, Tensor.__array__, Tensor.tolist)

    def begin_call(self, arguments: Any, record: Record) -> None:
        self._has_begun, self._given = True, self.behind(arguments, record)

    def end_call(self, result: Any, own: Sequence[Escape]) -> None:
        """Mark the result of a model, which has computed with its ``own`` reads."""
        self._escapes += own
        if own or self._given:
            mark_computed(result, [*self._given, *own])

    def behind(self, arguments: Any, record: Record) -> Sequence[Escape]:
        """The reads that the result of a call with these arguments may depend on."""
        if not self._escapes:
            return ()
        tensors = tensors_in(arguments)
        numbers: list[Any] = instances_in(arguments, (float, np.floating))
        constants = (each for each in tensors if not (is_in_graph(each) or record.noted(each)))
        has_array = self._has_arrays and (instances_in(arguments, np.ndarray) or any(map(_is_array, constants)))
        if has_array or any(map(_is_long, numbers)):
            return list(self._escapes)
        return list({id(each): each for tensor in tensors for each in escapes_behind(tensor)}.values())


def mark_computed(tensors: Any, escapes: Sequence[Escape]) -> None:
    _escapes.update(dict.fromkeys(tensors_in(tensors), escapes))


def escapes_behind(tensor: Any) -> Sequence[Escape]:
    """The values that the loss has read into Python, as by ``.item()``, and may have computed this tensor with."""
    escapes: Sequence[Escape] = _escapes.get(tensor, ()) if isinstance(tensor, Tensor) else ()
    return escapes


def _is_long(number: float) -> bool:
    return math.isfinite(number) and not math.isclose(number, float(f"{number:.3g}"), rel_tol=1e-12)


def _is_array(tensor: Tensor) -> bool:
    """Whether NumPy owns its memory, as after `torch.from_numpy`, which no mode sees."""
    if not (tensor.is_cpu and tensor.layout == torch.strided and has_storage(tensor)):
        return False
    return not (tensor.untyped_storage().resizable() or tensor.is_shared())
