"""What a forward pass changes beside its result, and how to undo it: random numbers, buffers and frozen parameters."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from backjac._torch.buffers import spare_buffers

_CPU = torch.device("cpu")


class RandomState:
    """That of the default generators of the CPU and of these devices: as it is now, or as a ``seed`` gives it."""

    def __init__(self, devices: Iterable[torch.device], seed: int | None = None) -> None:
        self.devices = [device for device in dict.fromkeys(devices) if device.type not in ("cpu", "meta")]
        if seed is None:
            self._states = [torch.get_rng_state(), *(torch.get_device_module(d).get_rng_state(d) for d in self.devices)]
        else:
            self._states = [torch.Generator(device).manual_seed(seed).get_state() for device in (_CPU, *self.devices)]

    def restore(self) -> None:
        """Only this makes cuDNN seed the dropout of an RNN anew, so call it before a first run too."""
        torch.set_rng_state(self._states[0])
        for device, state in zip(self.devices, self._states[1:]):
            torch.get_device_module(device).set_rng_state(state, device)

    def is_current(self) -> bool:
        """Whether the generators are in this state, as they are if nothing was drawn since."""
        return all(map(torch.equal, self._states, RandomState(self.devices)._states))

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        """The block draws from this state, and the generators then go on as if it had not run."""
        before = RandomState(self.devices)
        self.restore()
        try:
            yield
        finally:
            before.restore()


@contextlib.contextmanager
def thawed(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Frozen parameters require grad in the block."""
    with contextlib.ExitStack() as stack:
        for parameter in parameters:
            if not parameter.requires_grad:
                stack.callback(parameter.requires_grad_().requires_grad_, False)
        yield


class Replay:
    """Lets a closure run again without a trace, from the random numbers and buffers that there are now."""

    def __init__(self, model: nn.Module, parameters: Sequence[Tensor]) -> None:
        self._model, self._parameters = model, list(dict.fromkeys([*parameters, *model.parameters()]))
        self._start = RandomState(parameter.device for parameter in self._parameters)
        self._start.restore()
        self._values = {name: buffer.detach().clone() for name, buffer in self._buffers()}

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        """Rewind the generators and the buffers; afterwards restore them and the gradients."""
        with self._start.borrowed(), spare_buffers(self._model.modules()), contextlib.ExitStack() as stack:
            for parameter in self._parameters:
                stack.callback(setattr, parameter, "grad", parameter.grad)
                parameter.grad = None
            self.rewind()
            yield

    def rewind(self) -> None:
        """Put the generators and the buffers back to the start."""
        self._start.restore()
        # A forward pass may read what it updates, as spectral normalisation does. A cache that grew stays.
        for name, buffer in self._buffers():
            if (value := self._values.get(name)) is not None and value.shape == buffer.shape:
                buffer.data = value.to(buffer.data, copy=True)

    def _buffers(self) -> Iterator[tuple[str, Tensor]]:
        return (pair for pair in self._model.named_buffers(remove_duplicate=False) if _is_writable(pair[1]))


def _is_writable(buffer: Tensor) -> bool:
    """Sparse, expanded and inference buffers are constants, and a lazy one has no values yet."""
    if nn.parameter.is_lazy(buffer):
        return False
    return buffer.layout == torch.strided and 0 not in buffer.stride() and not buffer.is_inference()
