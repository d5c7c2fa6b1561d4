"""What a forward pass changes beside its result, and how to undo it: random numbers, buffers and frozen parameters."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from backjac._random import RandomState
from backjac._torch.buffers import before_each_module, spare_buffers


@contextlib.contextmanager
def thawed(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Frozen parameters require grad in the block."""
    with contextlib.ExitStack() as stack:
        for parameter in parameters:
            if not parameter.requires_grad:
                stack.callback(parameter.requires_grad_().requires_grad_, False)
        yield


class Rerun:
    """Lets a closure run again without a trace, from the random numbers and buffers that there are now.

    Attributes:
        modules: Those of ``model`` and those that were noticed, each with the values that its own buffers start from.
    """

    def __init__(self, model: nn.Module, parameters: Sequence[Tensor]) -> None:
        self._parameters = list(dict.fromkeys([*parameters, *model.parameters()]))
        self._start = RandomState(parameter.device for parameter in self._parameters)
        self._start.restore()
        self.modules: dict[nn.Module, dict[str, Tensor]] = {}
        self._include(model)

    def noticing(self) -> contextlib.AbstractContextManager[None]:
        """Include each module that this thread calls in the block, as it is just before its first call."""
        return before_each_module(self._include)

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        """Rewind the generators and the buffers; afterwards restore them and the gradients."""
        with self._start.borrowed(), spare_buffers(self.modules), contextlib.ExitStack() as stack:
            for parameter in self._parameters:
                stack.callback(setattr, parameter, "grad", parameter.grad)
                parameter.grad = None
            self.rewind()
            yield

    def rewind(self) -> None:
        """Put the generators and the buffers back to the start."""
        self._start.restore()
        # A forward pass may read what it updates, as spectral normalisation does. A cache that grew stays.
        for module, values in self.modules.items():
            for name, value in values.items():
                if (buffer := getattr(module, name)) is not None and value.shape == buffer.shape:
                    buffer.data = value.to(buffer.data, copy=True)

    def _include(self, model: nn.Module) -> None:
        for module in () if model in self.modules else model.modules():
            if module not in self.modules:
                buffers = module.named_buffers(recurse=False, remove_duplicate=False)
                self.modules[module] = {name: each.detach().clone() for name, each in buffers if _is_writable(each)}


def _is_writable(buffer: Tensor) -> bool:
    """Sparse, expanded and inference buffers are constants, and a lazy one has no values yet."""
    if nn.parameter.is_lazy(buffer):
        return False
    return buffer.layout == torch.strided and 0 not in buffer.stride() and not buffer.is_inference()
