"""Full float32 products on a GPU.

PyTorch has two sets of switches for TF32. A new one, ``fp32_precision``, follows its parent unless it was set itself.
An old one, such as ``allow_tf32``, writes the new ones below it, and cannot be read while it disagrees with them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from backjac._torch.runtime import thawed_flags

_backends: Any = torch.backends
_cudnn = _backends.cudnn
_MATMUL = _backends.cuda.matmul, _backends.mkldnn.matmul
_CUDNN = _cudnn.conv, _cudnn.rnn


@contextlib.contextmanager
def without_tf32(runs_model: bool = False) -> Iterator[None]:
    """Turn TF32 off in the block. It rounds float32 to 10 bits, which is too coarse for checks against a tolerance.

    Args:
        runs_model: Whether the block runs a forward pass, which may read the old switches, as ``cudnn.flags`` does.
    """
    with thawed_flags(), contextlib.ExitStack() as undo:
        for parent in (_backends, _cudnn):  # from here on, each new switch shows its own setting
            _set(undo, parent, "none")
        if (precision := _old_switch(torch.get_float32_matmul_precision)) is not None:
            _set_both(undo, _MATMUL, torch.set_float32_matmul_precision, precision, "highest")
        _set(undo, _backends.cuda.matmul, "ieee")
        _switch_cudnn(undo, runs_model)
        yield


def _switch_cudnn(undo: contextlib.ExitStack, runs_model: bool) -> None:
    # From torch 2.13 on, cuDNN's switches start as "tf32 unless the parent is set", and no write can bring that back.
    allowed = _old_switch(lambda: _cudnn.allow_tf32)
    if unwritten := _unwritten():
        if runs_model and allowed is not None:
            _set(undo, _cudnn, False, "enabled")
            return
        _set(undo, _cudnn, "ieee")
    elif allowed is not None:
        _set_both(undo, _CUDNN, lambda value: setattr(_cudnn, "allow_tf32", value), allowed, False)
    for switch in _CUDNN:
        if switch not in unwritten:
            _set(undo, switch, "ieee")


def _unwritten() -> list[Any]:
    allowing = [switch for switch in _CUDNN if switch.fp32_precision == "tf32"]
    with contextlib.ExitStack() as undo:
        _set(undo, _cudnn, "ieee")
        return [switch for switch in allowing if switch.fp32_precision == "ieee"]


def _old_switch(read: Callable[[], Any]) -> Any:
    """Read an old switch. Returns None if the user's own settings have made it unreadable."""
    try:
        return read()
    except RuntimeError:
        return None


def _set(undo: contextlib.ExitStack, owner: Any, value: Any, name: str = "fp32_precision") -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _set_both(undo: contextlib.ExitStack, new: Any, write: Callable[[Any], None], before: Any, value: Any) -> None:
    """Write an old switch. The ``new`` ones below it are put back after it."""
    for switch in new:
        undo.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
    undo.callback(write, before)
    write(value)
