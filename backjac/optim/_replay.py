"""Running a closure again, as the same function of the parameters."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn


class Replay:
    """Lets a closure run again without a trace, from the random numbers and buffers that there are now."""

    def __init__(self, model: nn.Module, parameters: Sequence[Tensor]) -> None:
        self._model, self._parameters = model, list(dict.fromkeys([*parameters, *model.parameters()]))
        self._devices = list({p.device for p in self._parameters if p.device.type != "cpu"})
        self._start = self._random_states()
        self._set_random_states(self._start)  # cuDNN keeps a state for dropout, which it seeds anew only after this
        self._values = {place: buffer.detach().clone() for place, buffer in self._buffers().items()}

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        """Rewind the generators and the buffers; afterwards restore them and the gradients."""
        states, gradients = self._random_states(), [parameter.grad for parameter in self._parameters]
        buffers = [(place, buffer, buffer.data) for place, buffer in self._buffers().items()]
        try:
            for parameter in self._parameters:
                parameter.grad = None
            self.rewind()
            yield
        finally:
            self._set_random_states(states)
            for parameter, gradient in zip(self._parameters, gradients):
                parameter.grad = gradient
            for (module, name), buffer, data in buffers:
                buffer.data = data
                if getattr(module, name) is not buffer:
                    setattr(module, name, buffer)

    def rewind(self) -> None:
        """Put the generators and the buffers back to the start."""
        self._set_random_states(self._start)
        # A forward pass may read what it updates, as spectral normalisation does. A cache that grew stays.
        for place, buffer in self._buffers().items():
            value = self._values.get(place, buffer.data)
            buffer.data = (value if value.shape == buffer.shape else buffer.data).to(buffer.data, copy=True)

    def _buffers(self) -> dict[tuple[nn.Module, str], Tensor]:
        return {
            (module, name): buffer
            for module in self._model.modules()
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
            if _is_writable(buffer)
        }

    def _random_states(self) -> list[Tensor]:
        return [torch.get_rng_state(), *(torch.get_device_module(d).get_rng_state(d) for d in self._devices)]

    def _set_random_states(self, states: Sequence[Tensor]) -> None:
        torch.set_rng_state(states[0])
        for device, state in zip(self._devices, states[1:]):
            torch.get_device_module(device).set_rng_state(state, device)


def _is_writable(buffer: Tensor) -> bool:
    """Sparse, expanded and inference buffers are constants, and a lazy one has no values yet."""
    if nn.parameter.is_lazy(buffer):
        return False
    return buffer.layout == torch.strided and 0 not in buffer.stride() and not buffer.is_inference()
