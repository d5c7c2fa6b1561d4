"""Running a model without changing its running statistics."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook


@contextlib.contextmanager
def spare_buffers(modules: Iterable[nn.Module]) -> Iterator[None]:
    """In the block, these modules (not their children) work on copies of their buffers.

    The buffers are swapped, since writing old values back would spoil a graph that has saved them.
    """
    buffers = [
        (module._buffers, name, buffer)  # setattr takes many times as long as an entry here
        for module in modules
        for name, buffer in module._buffers.items()
        if buffer is not None and not nn.parameter.is_lazy(buffer)
    ]
    with torch.inference_mode(False) if buffers else contextlib.nullcontext():
        copies = {buffer: buffer.clone() for _, _, buffer in buffers}
    try:
        for registry, name, buffer in buffers:
            registry[name] = copies[buffer]
        yield
    finally:
        for registry, name, buffer in buffers:
            if name in registry and getattr(registry[name], "shape", None) == buffer.shape:  # else a cache has grown
                registry[name] = buffer


@contextlib.contextmanager
def before_each_module(notice: Callable[[nn.Module], None]) -> Iterator[None]:
    """``notice(module)`` comes before each call of any module that this thread makes in the block."""
    thread = threading.get_ident()

    def hook(module: nn.Module, _: object) -> None:
        if threading.get_ident() == thread:
            notice(module)

    with register_module_forward_pre_hook(hook), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*when there are global hooks")  # it fires for a compiled wrapper too
        yield
