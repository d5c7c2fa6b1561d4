"""The networks that the optimizers are compared on. Of `HELD_OUT`, some defaults were tuned on vit, heat and adding."""

from __future__ import annotations

import gzip
import math
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from sklearn.datasets import load_diabetes, load_digits, make_friedman1
from torch import Tensor, nn

Data = tuple[Tensor, Tensor]


@dataclass
class Problem:
    """A model, its data, and the steps in which AdamW sets the target."""

    model: Callable[[], nn.Module]
    loss: Callable[[Tensor, Tensor], Tensor]
    train: Data
    test: Data
    batch: int
    steps: int
    rate: float = 1e-2  # where the search for a peer's learning rate starts
    probe: int = 2048  # the training loss is measured on this many training samples
    share: float = 1 / 2  # of AdamW's steps, for its rivals
    by_test: bool = False  # whether the held-out loss decides, and not the training loss
    other_share: float | None = None  # of AdamW's steps, for KFAC at other rates than its default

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
    """Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) with a 784-256-128-10 MLP, for 10 epochs."""

    def read(name: str, header: int) -> Tensor:
        return torch.frombuffer(bytearray(gzip.decompress((folder / name).read_bytes())), dtype=torch.uint8)[header:]

    train, test = (
        (read(f"{part}-images-idx3-ubyte.gz", 16).view(-1, 784) / 255, read(f"{part}-labels-idx1-ubyte.gz", 8).long())
        for part in ("train", "t10k")
    )
    model = lambda: _mlp([784, 256, 128, 10], nn.ReLU)  # noqa: E731
    return Problem(model, F.cross_entropy, train, test, 512, 10 * (60000 // 512), 5e-3, 10000)


def _digits() -> tuple[Data, Data]:
    """Scikit-learn's 8x8 digits (Alpaydin and Kaynak, 1998), split at random."""
    x, y = map(torch.as_tensor, load_digits(return_X_y=True))
    train, test = torch.randperm(len(x), generator=torch.Generator().manual_seed(0)).split(1536)
    return (x[train].float() / 16, y[train]), (x[test].float() / 16, y[test])


def autoencoder() -> Problem:
    """Eight tanh layers that squeeze digits through 8 numbers, under a mean squared error."""
    (train, _), (test, _) = _digits()
    model = lambda: _mlp([64, 96, 48, 24, 8, 24, 48, 96, 64], nn.Tanh)  # noqa: E731
    return Problem(model, F.mse_loss, (train, train), (test, test), 256, 1500)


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
    return Problem(model, F.cross_entropy, (train[0][order], train[1][order]), test, 256, 450, 0.05)


class Decoder(nn.Module):
    def __init__(self, width: int, heads: int, expansion: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = _mlp([width, expansion * width, width], nn.GELU)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.project(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))  # type: ignore[no-any-return]


class LanguageModel(nn.Module):
    def __init__(self, vocabulary: int, length: int, width: int = 32, depth: int = 2, expansion: int = 2) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.blocks = nn.Sequential(*[Decoder(width, width // 16, expansion) for _ in range(depth)])
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        return self.head(self.norm(self.blocks(x)))  # type: ignore[no-any-return]


def transformer(length: int = 16) -> Problem:
    """A two-block decoder that predicts the next character of the language reference that ships with Python."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).lower().split())
    alphabet = 'abcdefghijklmnopqrstuvwxyz .,"()'
    ids = torch.tensor([alphabet.index(character) for character in text if character in alphabet])
    model = lambda: LanguageModel(len(alphabet), length)  # noqa: E731
    return Problem(model, token_loss, *windows(ids, length, 512), 64, 600, probe=512)


def language(length: int = 32) -> Problem:
    """Three blocks of width 48, tied and initialised as GPT-2, predict the next byte of Python's standard library."""

    def model() -> nn.Module:
        gpt = LanguageModel(128, length, width=48, depth=3, expansion=4)
        gpt.head.weight, gpt.head.bias = gpt.tokens.weight, None
        for name, parameter in gpt.named_parameters():
            if "norm" not in name:
                nn.init.normal_(parameter, std=0.02 if parameter.dim() == 2 else 0.0)
        return gpt

    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    text = b" ".join(b" ".join(file.read_bytes() for file in files).split())
    ids = torch.frombuffer(bytearray(text), dtype=torch.uint8).long().clamp_max(127)
    return Problem(
        model, token_loss, *windows(ids, length, 512), 32, 900, 6e-3, 32, 1 / 3, by_test=True, other_share=1 / 2
    )


def windows(ids: Tensor, length: int, held_out: int) -> tuple[Data, Data]:
    """Windows that do not overlap, each with its next tokens, split at random."""
    windows = ids.unfold(0, length + 1, length + 1)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
    train, test = ((part[:, :-1], part[:, 1:]) for part in (windows[held_out:], windows[:held_out]))
    return train, test


def token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def _split(x: Tensor, y: Tensor, count: int) -> tuple[Data, Data]:
    return (x[:count], y[:count]), (x[count:], y[count:])


def friedman(scale: float = 1.0, batch: int = 64) -> Problem:
    """Friedman's first regression problem with a ReLU MLP. The targets have the standard deviation ``scale``."""
    x, y = (torch.tensor(array).float() for array in make_friedman1(2500, noise=0.5, random_state=0))
    x, y = (x - 0.5) * 12**0.5, scale * ((y - y.mean()) / y.std())[:, None]
    return Problem(partial(_mlp, [10, 64, 64, 1], nn.ReLU), F.mse_loss, *_split(x, y, 2000), batch, 800)


def diabetes() -> Problem:
    """The diabetes data (Efron et al., 2004) as scikit-learn ships them: targets from 25 to 346."""
    x, y = (torch.tensor(array).float() for array in load_diabetes(return_X_y=True))
    return Problem(partial(_mlp, [10, 64, 64, 1], nn.ReLU), F.mse_loss, *_split(x, y[:, None], 352), 32, 800, 0.1)


class Adder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gru, self.head = nn.GRU(2, 24, batch_first=True), nn.Linear(24, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.gru(x)[0][:, -1])  # type: ignore[no-any-return]


def adding() -> Problem:
    """A GRU adds the two marked numbers among 16."""
    generator = torch.Generator().manual_seed(0)
    values, order = (torch.rand(2500, 16, generator=generator) for _ in range(2))
    marks = torch.zeros_like(values).scatter(1, order.argsort(1)[:, :2], 1.0)
    x, y = torch.stack([values, marks], 2), (values * marks).sum(1, keepdim=True)
    return Problem(Adder, F.mse_loss, *_split(x, y, 2000), 64, 400, 0.04)


class VisionTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patch = nn.Conv2d(1, 24, 4, 4)
        self.token, self.position = nn.Parameter(torch.zeros(1, 1, 24)), nn.Parameter(0.02 * torch.randn(1, 5, 24))
        block = partial(nn.TransformerEncoderLayer, 24, 2, 48, 0.0, "gelu", batch_first=True, norm_first=True)
        self.blocks = nn.Sequential(block(), block())
        self.head = nn.Sequential(nn.LayerNorm(24), nn.Linear(24, 10))

    def forward(self, x: Tensor) -> Tensor:
        x = torch.cat([self.token.expand(len(x), -1, -1), self.patch(x).flatten(2).mT], 1)
        return self.head(self.blocks(x + self.position)[:, 0])  # type: ignore[no-any-return]


def vit() -> Problem:
    """Two blocks and a class token, on 4x4 patches of the digits."""
    x, y = (torch.cat(parts) for parts in zip(*_digits()))
    return Problem(VisionTransformer, F.cross_entropy, *_split(x.view(-1, 1, 8, 8), y, 1024), 64, 300)


class HeatResidual(nn.Module):
    """For rows (x, t, on the edge): ``u_t - u_xx / 4`` inside, and u itself on the edge."""

    def __init__(self) -> None:
        super().__init__()
        self.u = _mlp([2, 50, 50, 50, 1], nn.Tanh)

    @torch.enable_grad()
    def forward(self, rows: Tensor) -> Tensor:
        points = rows[:, :2].clone().requires_grad_()
        u = self.u(points)
        (first,) = torch.autograd.grad(u.sum(), points, create_graph=True)
        (second,) = torch.autograd.grad(first[:, 0].sum(), points, create_graph=True)
        return torch.where(rows[:, 2:] > 0, u, first[:, 1:] - second[:, :1] / 4)


def heat() -> Problem:
    """A physics-informed network for the heat equation, on one batch of 400 interior and 90 boundary points."""

    def points(seed: int) -> Data:
        rows = torch.rand(490, 3, generator=torch.Generator().manual_seed(seed))
        rows[:400, 2], rows[400:, 2], rows[400:430, 1], rows[430:460, 0], rows[460:, 0] = 0, 1, 0, 0, 1
        x, t, edge = rows.split(1, 1)
        return rows, edge * (math.pi * x).sin() * (-(math.pi**2) / 4 * t).exp()

    return Problem(HeatResidual, F.mse_loss, points(0), points(1), 490, 400)


TUNING = {"language": language, "autoencoder": autoencoder, "cnn": cnn, "transformer": transformer}
HELD_OUT = {
    "vit": vit,
    "adding": adding,
    "heat": heat,
    "diabetes": diabetes,
    "friedman": friedman,
    "friedman-x100": partial(friedman, scale=100),
    "friedman-x0.01": partial(friedman, scale=0.01),
    "friedman-batch-8": partial(friedman, batch=8),
    "friedman-full-batch": partial(friedman, batch=2000),
}
