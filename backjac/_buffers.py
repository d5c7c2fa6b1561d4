"""Running a model without changing its running statistics."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import nn


@contextlib.contextmanager
def spare_buffers(modules: Iterable[nn.Module]) -> Iterator[None]:
    """In the block, these modules (not their children) work on copies of their buffers.

    The buffers are swapped, since writing old values back would spoil a graph that has saved them.
    """
    buffers = [
        (module, name, buffer)
        for module in modules
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        if not nn.parameter.is_lazy(buffer)
    ]
    with torch.inference_mode(False):
        copies = {buffer: buffer.clone() for _, _, buffer in buffers}
    try:
        for module, name, buffer in buffers:
            setattr(module, name, copies[buffer])
        yield
    finally:
        for module, name, buffer in buffers:
            if getattr(getattr(module, name), "shape", None) == buffer.shape:  # or else it is a cache that has grown
                setattr(module, name, buffer)
