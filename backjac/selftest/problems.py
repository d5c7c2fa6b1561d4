"""Three small classifiers. They are smooth, since rounding may flip a ReLU or a maximum."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CLASSES, TOKENS, LENGTH = 3, 11, 8


class Problem(NamedTuple):
    """A model, a batch, and a vector ``[P]`` for products."""

    model: nn.Module
    x: Tensor
    y: Tensor
    vector: Tensor

    def to(self, device: torch.device | str, dtype: torch.dtype) -> Problem:
        """A copy of the problem on this device and in this dtype."""
        x = self.x.to(device, dtype if self.x.is_floating_point() else None)
        return Problem(copy.deepcopy(self.model).to(device, dtype), x, self.y.to(device), self.vector.to(device, dtype))

    def loss(self) -> Tensor:
        return summed_cross_entropy(self.model(self.x), self.y)


def summed_cross_entropy(logits: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(logits, y, reduction="sum")


class Convolutional(nn.Sequential):
    def __init__(self, width: int) -> None:
        first, second = nn.Conv2d(3, width, 3, padding=1), nn.Conv2d(width, width, 3, stride=2, groups=2)
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, CLASSES)
        super().__init__(first, nn.GroupNorm(2, width), nn.GELU(), second, nn.Tanh(), *head)


class Transformer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(TOKENS, width)
        self.positions = nn.Parameter(torch.randn(LENGTH, width))
        self.layer = nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0, activation="gelu", batch_first=True)
        self.head = nn.Linear(width, CLASSES)

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.head(self.layer(self.embedding(tokens) + self.positions).mean(1))
        return logits


class Recurrent(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(3, width, batch_first=True), nn.Linear(width, CLASSES)

    def forward(self, steps: Tensor) -> Tensor:
        logits: Tensor = self.head(self.lstm(steps)[0][:, -1])
        return logits


#: Two functions for each: one builds the model for a width, and one draws its input for a number of samples.
MODELS: dict[str, tuple[Callable[[int], nn.Module], Callable[[int], Tensor]]] = {
    "CNN": (Convolutional, lambda samples: torch.randn(samples, 3, 16, 16)),
    "transformer": (Transformer, lambda samples: torch.randint(TOKENS, (samples, LENGTH))),
    "LSTM": (Recurrent, lambda samples: torch.randn(samples, LENGTH, 3)),
}


def problem(name: str, width: int, samples: int) -> Problem:
    """Build the problem for one of the `MODELS`, on the CPU and from a fixed seed."""
    build, draw = MODELS[name]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = build(width)
        size = sum(parameter.numel() for parameter in model.parameters())
        return Problem(model, draw(samples), torch.randint(CLASSES, (samples,)), torch.randn(size))
