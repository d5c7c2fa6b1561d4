"""Full float32 products on a GPU."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """cuDNN rounds float32 to 10 bits by default, which is too coarse to check a result against a tolerance."""
    backends: Any = torch.backends
    with contextlib.ExitStack() as stack:
        for backend in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn):
            if backend.fp32_precision == "tf32":
                stack.callback(setattr, backend, "fp32_precision", "tf32")
                backend.fp32_precision = "ieee"
        yield
