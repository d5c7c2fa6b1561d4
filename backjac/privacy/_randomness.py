"""The random numbers of private steps. Whoever knows them can take the noise out, so nothing stores them."""

from __future__ import annotations

import contextlib
import random
import secrets
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from backjac._checks import check_generator
from backjac._optional import require
from backjac._random import RandomState
from backjac.blocks.algebra import wide_dtype


class Randomness:
    """The stream of random numbers for batches and noise, seeded by the operating system or the user's ``generator``.

    It is NumPy's, since PyTorch's generator on a CPU keeps only 32 bits of its seed, and those can be tried out.
    """

    def __init__(self, generator: torch.Generator | None) -> None:
        self._numpy = require("numpy.random", extra="privacy")
        if generator is None:
            self.reseed()
        else:
            key = torch.randint(2**62, (4,), generator=generator, device=generator.device)
            self._stream = self._numpy.default_rng(key.tolist())

    @staticmethod
    def check(generator: Any) -> None:
        check_generator(generator)
        if any(generator is each for each in (torch.default_generator, *torch.cuda.default_generators)):
            raise ValueError("torch.manual_seed would make this generator's noise predictable. Leave generator= out.")

    def reseed(self) -> None:
        """Reseed from the operating system, so that no earlier run's numbers repeat."""
        self._stream = self._numpy.default_rng(secrets.randbits(256))

    def poisson_batch(self, size: int, rate: float) -> list[int]:
        """Draw a batch that has each of ``size`` indices with probability ``rate``, independently of the others."""
        indices: list[int] = self._stream.choice(size, self._stream.binomial(size, rate), replace=False).tolist()
        return indices

    def seed(self) -> int:
        return int(self._stream.integers(2**62))

    def normal(self, like: Tensor) -> Tensor:
        """Standard normal numbers for a whole parameter, in float32 or wider."""
        dtype, device = wide_dtype(like.dtype), like.device
        if device.type == "cpu":
            name = str(dtype).removeprefix("torch.")
            return torch.from_numpy(self._stream.standard_normal(like.shape.numel(), dtype=name)).view(like.shape)
        generator = None if like.is_meta else torch.Generator(device).manual_seed(self.seed())
        return torch.randn(like.shape, dtype=dtype, device=device, generator=generator)


@contextlib.contextmanager
def seeded(seed: int, devices: Iterable[torch.device]) -> Iterator[None]:
    """Seed the global generators of PyTorch, NumPy and Python for the block, and restore them afterwards.

    Trainers store their states, which would otherwise show how many numbers the batches needed.
    """
    numpy = require("numpy.random", extra="privacy")
    before = random.getstate(), numpy.get_state()
    random.seed(seed)
    numpy.seed(divmod(seed, 2**32))
    try:
        with RandomState(devices, seed).borrowed():
            yield
    finally:
        random.setstate(before[0])
        numpy.set_state(before[1])


def drawn_outside_torch() -> tuple[Any, ...]:
    """The state of Python's and NumPy's global generators, which shows whether either has been drawn from."""
    _, key, *position = require("numpy.random", extra="privacy").get_state()
    return random.getstate(), key.tobytes(), *position
