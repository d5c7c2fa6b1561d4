"""The stored format of all optimizers, and the migration of earlier ones.

`torch.distributed.checkpoint` keeps only ``state`` and ``param_groups``, and reads only the keys that a fresh optimizer
has already. It lets shapes change only inside a tuple. So each parameter's state is stored as one tuple of fixed
length, a JSON text and the tensors that it refers to, and so is all that belongs to no parameter:

    {"state": {key: {"backjac": tuple}, ...}, "param_groups": [{..., "backjac": tuple}, ...]}
"""

from __future__ import annotations

import io
import json
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

VERSION = 3
_PACKED, _SLOTS = "backjac", 16  # no state has more tensors


def pack(saved: dict[str, Any]) -> dict[str, Any]:
    """The layout above, from PyTorch's with our own entries beside ``state`` and ``param_groups``."""
    own, empty = dict(saved), torch.empty(0, device="cpu")

    def closed(value: Any) -> tuple[Any, ...]:
        tensors: list[Tensor] = []

        def refer(tensor: Tensor) -> dict[str, int]:
            tensors.append(tensor)
            return {"tensor": len(tensors) - 1}

        return json.dumps(value, default=refer, sort_keys=True), *tensors, *[empty] * (_SLOTS - len(tensors))

    state, (first, *groups) = own.pop("state"), own.pop("param_groups")
    packed = {key: {_PACKED: closed(state.get(key, {}))} for group in (first, *groups) for key in group["params"]}
    return {"state": packed, "param_groups": [{**first, _PACKED: closed(own)}, *groups]}


def unpack(saved: dict[str, Any]) -> dict[str, Any]:
    """Undo `pack`. Versions 1 and 2 were not packed, but for distributed checkpoints, with bytes in place of tuples."""

    def opened(value: Any) -> Any:
        if isinstance(value, bytes):
            return torch.load(io.BytesIO(value), "cpu", weights_only=True) or {}
        return json.loads(value[0], object_hook=lambda item: value[1 + item["tensor"]] if "tensor" in item else item)

    first, *groups = map(dict, saved.get("param_groups") or [{}])
    if _PACKED not in first or "state" not in saved:
        return saved
    own, entries = opened(first.pop(_PACKED)), saved["state"]
    # Where the keys are numbers, PyTorch puts what it has read beside them, under their strings.
    found = {key: entries.get(str(key), entries.get(key)) for group in (first, *groups) for key in group["params"]}
    state = {key: opened(entry[_PACKED]) for key, entry in found.items() if entry}
    return {**own, "state": state, "param_groups": [first, *groups]}


def migrated(saved: dict[str, Any]) -> dict[str, Any]:
    """An unpacked state of version 1 or 2 in the present one. That of each parameter has not changed."""
    if saved["version"] not in (1, 2):
        return saved
    shared = dict(saved["shared"])
    if saved["format"] != "LevenbergMarquardt":
        shared["has_likelihood"] = False  # not known, so none is demanded
    if saved["format"] == "KFAC":
        shared = {"rate": 0.0, "caution": 1.0, **shared}  # version 1 had neither
        if shared.pop("own_damping", False):
            shared.update(damping=None, inverted_damping=None)
    return {**saved, "version": VERSION, "shared": shared}


def copied(value: Any, copy: Callable[[Tensor], Tensor] = Tensor.clone) -> Any:
    """A copy of nested containers, with ``copy`` applied to their tensors.

    A NumPy scalar, as a sweep or a schedule may give, becomes Python's own, which loads with ``weights_only=True``.
    """
    if isinstance(value, Tensor):
        return copy(value.detach())
    if isinstance(value, dict):
        return {key: copied(item, copy) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(copied(item, copy) for item in value)
    return value.item() if type(value).__module__ == "numpy" and not value.shape else value


def first_non_finite(value: Any, place: str = "") -> str | None:
    """Where nested containers hold a NaN or an infinity, such as ``['state'][0]['mean']``."""
    if isinstance(value, Tensor):
        return None if value.is_meta or value.isfinite().all() else place
    if isinstance(value, (dict, list, tuple)):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return next(filter(None, (first_non_finite(item, f"{place}[{key!r}]") for key, item in items)), None)
    return place if isinstance(value, float) and not math.isfinite(value) else None
