"""The networks that the optimizers are compared on, each with real data."""

from __future__ import annotations

import gzip
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

Data = tuple[Tensor, Tensor]


@dataclass
class Problem:
    """A model, its data, and the budget in which Adam sets the target."""

    model: Callable[[], nn.Module]
    loss: Callable[[Tensor, Tensor], Tensor]
    train: Data
    test: Data
    batch: int
    steps: int
    adam_rates: tuple[float, ...]
    probe: int = 2048  # the training loss is measured on this many training samples
    patience: float = 2.0  # a rival's time limit, as a multiple of Adam's time

    def batches(self, seed: int, device: str) -> Iterator[Data]:
        """Shuffled full batches, without end."""
        x, y = (tensor.to(device) for tensor in self.train)
        generator = torch.Generator().manual_seed(seed)
        while True:
            order = torch.randperm(len(x), generator=generator).to(device)
            for index in order[: len(x) - len(x) % self.batch].split(self.batch):
                yield x[index], y[index]


def _mlp(widths: list[int], activation: type[nn.Module]) -> nn.Sequential:
    layers = [layer for pair in zip(widths, widths[1:]) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def fashion(folder: Path) -> Problem:
    """Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) with a 784-256-128-10 MLP, for 20 epochs."""

    def read(name: str, header: int) -> Tensor:
        return torch.frombuffer(bytearray(gzip.decompress((folder / name).read_bytes())), dtype=torch.uint8)[header:]

    train, test = (
        (read(f"{part}-images-idx3-ubyte.gz", 16).view(-1, 784) / 255, read(f"{part}-labels-idx1-ubyte.gz", 8).long())
        for part in ("train", "t10k")
    )
    model = lambda: _mlp([784, 256, 128, 10], nn.ReLU)  # noqa: E731
    return Problem(
        model, F.cross_entropy, train, test, 512, 20 * (60000 // 512), (3e-4, 1e-3, 3e-3), 10000, patience=1.0
    )


def _digits() -> tuple[Data, Data]:
    """Scikit-learn's 8x8 digits (Alpaydin and Kaynak, 1998), split at random."""
    x, y = map(torch.as_tensor, load_digits(return_X_y=True))
    train, test = torch.randperm(len(x), generator=torch.Generator().manual_seed(0)).split(1536)
    return (x[train].float() / 16, y[train]), (x[test].float() / 16, y[test])


def autoencoder() -> Problem:
    """Eight tanh layers that squeeze digits through 8 numbers, under a mean squared error."""
    (train, _), (test, _) = _digits()
    model = lambda: _mlp([64, 96, 48, 24, 8, 24, 48, 96, 64], nn.Tanh)  # noqa: E731
    return Problem(model, F.mse_loss, (train, train), (test, test), 256, 1500, (1e-3, 3e-3, 1e-2))


def cnn() -> Problem:
    """Three convolutions with BatchNorm in training mode, on digits shifted by up to one pixel each way."""

    def shifted(x: Tensor, y: Tensor) -> Data:
        windows = F.pad(x.view(-1, 8, 8), (1, 1, 1, 1)).unfold(1, 8, 1).unfold(2, 8, 1)
        return windows.reshape(-1, 64), y.repeat_interleave(9)

    def model() -> nn.Module:
        layers: list[nn.Module] = [nn.Unflatten(1, (1, 8, 8))]
        for c_in, c_out, stride in [(1, 8, 1), (8, 16, 2), (16, 16, 1)]:
            layers += [nn.Conv2d(c_in, c_out, 3, stride, 1, bias=False), nn.BatchNorm2d(c_out), nn.ReLU()]
        return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))

    train, test = (shifted(*part) for part in _digits())
    order = torch.randperm(len(train[0]), generator=torch.Generator().manual_seed(0))
    return Problem(model, F.cross_entropy, (train[0][order], train[1][order]), test, 256, 450, (0.01, 0.03, 0.1, 0.3))


class Decoder(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = _mlp([width, 2 * width, width], nn.GELU)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.project(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))  # type: ignore[no-any-return]


class LanguageModel(nn.Module):
    def __init__(self, vocabulary: int, length: int, width: int = 32, depth: int = 2) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.blocks = nn.Sequential(*[Decoder(width, 2) for _ in range(depth)])
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        return self.head(self.norm(self.blocks(x)))  # type: ignore[no-any-return]


def transformer(length: int = 16) -> Problem:
    """A two-block decoder that predicts the next character of the language reference that ships with Python."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).lower().split())
    alphabet = 'abcdefghijklmnopqrstuvwxyz .,"()'
    ids = torch.tensor([alphabet.index(character) for character in text if character in alphabet])
    windows = ids.unfold(0, length + 1, length + 1)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
    train, test = ((part[:, :-1], part[:, 1:]) for part in (windows[512:], windows[:512]))

    def loss(logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    model = lambda: LanguageModel(len(alphabet), length)  # noqa: E731
    return Problem(model, loss, train, test, 64, 600, (3e-3, 1e-2, 3e-2), probe=512)
