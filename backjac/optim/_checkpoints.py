"""The stored format of all optimizers, and the migration of earlier ones.

It is PyTorch's layout, with our own entries beside ``state`` and ``param_groups``. `torch.distributed.checkpoint` drops
those, and reads only the keys that the loading optimizer has already. It lets shapes change only inside a tuple. So
each parameter's state, and the first group, have one more entry, ``"backjac"``: all of their content as a tuple of
fixed length, a JSON text and the tensors that it refers to. A parameter's scalars are only there, since loading with
``full_state_dict=True`` fails on a scalar under a new key.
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
    """Add the ``"backjac"`` tuples to a state dict. They share its tensors.

    Before the first step only the tuples are stored, so that a new optimizer has no key that a checkpoint may lack.
    """
    own, is_new = dict(saved), not saved["shared"]["steps"]
    entries, (first, *groups) = own.pop("state"), own.pop("param_groups")
    state = {}
    for key in (key for group in (first, *groups) for key in group["params"]):
        entry = entries.get(key, {})
        state[key] = {name: value for name, value in entry.items() if _is_array(value) and not is_new} | _encoded(entry)
    return {**({} if is_new else own), "state": state, "param_groups": [first | _encoded(own), *groups]}


def unpack(saved: dict[str, Any]) -> dict[str, Any]:
    """Undo `pack`. Reads the plain entries, which a user may have edited, or a distributed checkpoint's tuples."""
    first, *groups = map(dict, saved.get("param_groups") or [{}])
    if _PACKED not in first or "state" not in saved:
        return saved
    entries, keys = saved["state"], [key for group in (first, *groups) for key in group["params"]]
    own = _decoded(first.pop(_PACKED))
    if all(isinstance(key, int) and str(key) not in entries for key in keys):  # as `pack` left it
        state = {key: _merged(entry, "format" in saved) for key, entry in entries.items()}
        return {**({} if "format" in saved else own), **saved, "state": state, "param_groups": [first, *groups]}
    # Where the keys are numbers, a distributed checkpoint puts what it has read beside them, under their strings.
    state = {key: _decoded(entries[str(key)][_PACKED]) for key in keys if str(key) in entries}
    return {**own, "state": state, "param_groups": [first, *groups]}


def _merged(entry: dict[str, Any], had_arrays: bool) -> dict[str, Any]:
    """A parameter's state: its plain entries, completed by those that are stored only in its tuple."""
    entry = dict(entry)
    packed = _decoded(entry.pop(_PACKED)) if _PACKED in entry else {}
    return {name: value for name, value in packed.items() if not (had_arrays and _is_array(value))} | entry


def _encoded(value: dict[str, Any]) -> dict[str, tuple[Tensor, ...]]:
    tensors: list[Tensor] = []

    def refer(tensor: Tensor) -> dict[str, int]:
        tensors.append(tensor)
        return {"tensor": len(tensors)}

    text = torch.frombuffer(bytearray(json.dumps(value, default=refer, sort_keys=True), "ascii"), dtype=torch.uint8)
    return {_PACKED: (text.clone(), *tensors, *[text.new_empty(0)] * (_SLOTS - len(tensors)))}


def _decoded(packed: tuple[Any, ...] | bytes) -> Any:
    if isinstance(packed, bytes):  # from a distributed checkpoint of version 2
        return torch.load(io.BytesIO(packed), "cpu", weights_only=True) or {}
    return json.loads(bytes(packed[0].tolist()), object_hook=lambda at: packed[at["tensor"]] if "tensor" in at else at)


def _is_array(value: Any) -> bool:
    """Whether ``value`` is a tensor with at least one axis, or a list of such tensors."""
    return all(isinstance(each, Tensor) and each.dim() for each in (value if isinstance(value, list) else [value]))


def migrated(saved: dict[str, Any]) -> dict[str, Any]:
    """Convert an unpacked state of version 1 or 2 to the present version. Only the shared state differs."""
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
    """The path to the first NaN or infinity in nested containers, such as ``['state'][0]['mean']``, or None."""
    if isinstance(value, Tensor):
        return None if value.is_meta or value.isfinite().all() else place
    if isinstance(value, (dict, list, tuple)):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return next(filter(None, (first_non_finite(item, f"{place}[{key!r}]") for key, item in items)), None)
    return place if isinstance(value, float) and not math.isfinite(value) else None
