"""The state of PyTorch's default generators, and seeds drawn from a user's own."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import torch

_CPU = torch.device("cpu")


class RandomState:
    """The state of the default generators of the CPU and of ``devices``: the present one, or that of a ``seed``."""

    def __init__(self, devices: Iterable[torch.device], seed: int | None = None) -> None:
        self.devices = [device for device in dict.fromkeys(devices) if device.type not in ("cpu", "meta")]
        if seed is None:
            self._states = [torch.get_rng_state(), *(torch.get_device_module(d).get_rng_state(d) for d in self.devices)]
        else:
            self._states = [torch.Generator(device).manual_seed(seed).get_state() for device in (_CPU, *self.devices)]

    def restore(self) -> None:
        """Set the generators to this state. Call it before a first run too: only this reseeds cuDNN's RNN dropout."""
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


def seed_from(generator: torch.Generator | None) -> int:
    """Draw a seed for another generator, which may be on any device. None stands for the CPU's default one."""
    return int(torch.randint(1 << 62, (), generator=generator, device=generator.device if generator else "cpu"))
