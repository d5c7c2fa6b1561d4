"""The registry of cases, and the helpers that build them."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

N = 3  # batch size, unless a case says 5
C = 4  # number of classes


@dataclass
class Case:
    model: nn.Module
    x: torch.Tensor
    y: torch.Tensor
    loss: nn.Module

    def to(self, device):
        """Move the model, the data and the loss to ``device``, in place."""
        self.model, self.x, self.y, self.loss = (part.to(device) for part in (self.model, self.x, self.y, self.loss))
        for module in self.model.modules():
            if isinstance(module, nn.RNNBase) and not module.dropout and self.x.is_cuda:
                module.train()  # the same function, but cuDNN has no backward pass in evaluation mode
        return self


CASES: dict[str, Callable[[], Case]] = {}

#: Cases whose model casts to float32 inside: compare at about 1e-5, not 1e-9.
FLOAT32_INSIDE = {"hf/llama"}


def add(name, build):
    """Register ``build`` so that it runs seeded and with float64 as the default."""

    def make():
        previous = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(zlib.crc32(name.encode()))
                built = build()
                _roughen(built.model)
        finally:
            torch.set_default_dtype(previous)
        built.model.double().eval()
        return built

    assert name not in CASES, name
    CASES[name] = make


def case(name):
    return lambda build: add(name, build)


@torch.no_grad()
def _roughen(model):
    """Move constant initialisations (ones, zeros) off values that hide mistakes."""
    for p in model.parameters():
        if p.min() == p.max():
            p.add_(0.3 * torch.randn_like(p))
    for m in model.modules():
        if getattr(m, "running_mean", None) is not None:
            m.running_mean.normal_()
            m.running_var.uniform_(0.5, 2.0)


class Net(nn.Module):
    """A module whose forward is ``fn(self, x)``; keywords become attributes."""

    def __init__(self, fn, **parts):
        super().__init__()
        self.fn = fn
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x, *others):
        return self.fn(self, x, *others)


L, Seq, randn = nn.Linear, nn.Sequential, torch.randn


def classify(model, x):
    return Case(model, x, torch.randint(C, (len(x),)), nn.CrossEntropyLoss())


def chain(x, *layers):
    """``layers``, Flatten and a Linear head, under mean cross-entropy."""
    with torch.no_grad():
        width = Seq(*layers).eval()(x.clone())[0].numel()
    return classify(Seq(*layers, nn.Flatten(), L(width, C)), x)


def spatial(name, size, layer, channels=2):
    """Test ``layer()`` behind a 1x1 convolution, so its input Jacobian matters too."""
    stem = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}[len(size)]
    add(name, lambda: chain(randn(N, 2, *size), stem(2, channels, 1), nn.Tanh(), layer()))


def dense(name, layer, width=6):
    """Test ``layer()`` between two Linear layers."""
    add(name, lambda: chain(randn(5, 4), L(4, width), layer()))


def sequence(name, layer, length=4, width=4):
    """Test ``layer()`` on a [N, length, width] activation."""
    add(name, lambda: chain(randn(N, length, 2), L(2, width), layer(), nn.Tanh()))


def tokens(length, vocab=7):
    return torch.randint(vocab, (N, length))
