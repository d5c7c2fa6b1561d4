"""Copying and checking an optimizer's nested state, and packing it for `torch.distributed.checkpoint`.

That package keeps only ``state`` and ``param_groups``, and reads only the tensors that a fresh optimizer has already.
The shapes of K-FAC's factors are not known before a backward pass. So it gets the state as bytes, which it stores and
replaces as a whole.
"""

from __future__ import annotations

import io
import math
import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_PACKED = "backjac"


def copied(value: Any, copy: Callable[[Tensor], Tensor] = Tensor.clone) -> Any:
    """A copy of nested containers, with ``copy`` applied to their tensors."""
    if isinstance(value, Tensor):
        return copy(value.detach())
    if isinstance(value, dict):
        return {key: copied(item, copy) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(copied(item, copy) for item in value)
    return plain(value)


def plain(value: Any) -> Any:
    """A NumPy scalar, as a sweep or a schedule may give, as Python's own, which loads with ``weights_only=True``."""
    return value.item() if type(value).__module__ == "numpy" and not value.shape else value


def first_non_finite(value: Any, place: str = "") -> str | None:
    """Where nested containers hold a NaN or an infinity, such as ``['state'][0]['mean']``."""
    if isinstance(value, Tensor):
        return None if value.is_meta or value.isfinite().all() else place
    if isinstance(value, (dict, list, tuple)):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return next(filter(None, (first_non_finite(item, f"{place}[{key!r}]") for key, item in items)), None)
    return place if isinstance(value, float) and not math.isfinite(value) else None


def in_distributed_checkpoint() -> bool:
    """Whether `torch.distributed.checkpoint` is among the callers. It calls ``state_dict`` as anyone else does."""
    modules = (frame.f_globals.get("__name__") or "" for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(module.startswith("torch.distributed.checkpoint") for module in modules)


def pack(saved: dict[str, Any]) -> dict[str, Any]:
    """A state dict whose keys and tensors are the same before the first step and after any."""
    rest = dict(saved)
    state, (first, *groups) = rest.pop("state"), rest.pop("param_groups")
    keys = [key for group in (first, *groups) for key in group["params"]]
    # PyTorch wants to find a tensor to take the device from.
    packed = {key: {"index": torch.tensor([i]), _PACKED: _dumps(state.get(key))} for i, key in enumerate(keys)}
    return {"state": packed, "param_groups": [{**first, _PACKED: _dumps(rest)}, *groups]}


def unpack(saved: dict[str, Any]) -> dict[str, Any]:
    """Undo `pack`, if that made it."""
    first, *groups = map(dict, saved.get("param_groups") or [{}])
    if _PACKED not in first:
        return saved
    rest, entries = _loads(first.pop(_PACKED)), saved["state"]
    # Where the keys are numbers, PyTorch puts what it has read beside them, under their strings.
    found = {key: entries.get(str(key), entries.get(key)) for group in (first, *groups) for key in group["params"]}
    state = {key: own for key, entry in found.items() if entry and (own := _loads(entry[_PACKED])) is not None}
    return {**rest, "state": state, "param_groups": [first, *groups]}


def _dumps(value: Any) -> bytes:
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def _loads(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
