"""What the tests of the optimizers share: small models, loops and a comparison of states."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from backjac.optim import KFAC, DiagonalNewton

both_classes = pytest.mark.parametrize("make", [KFAC, DiagonalNewton])


def mlp(device="cpu", dtype=torch.float64):
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)).to(device, dtype)


def batch(device="cpu", size=12, seed=0, dtype=torch.float64):
    x = torch.randn(size, 4, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return x.to(device, dtype), x[:, :3].argmax(1).to(device)


def flat(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def train(model, optimizer, steps, scale=1.0, closure=False):
    """Train on the batches whose seeds are ``steps``, and return the parameters."""
    like = next(model.parameters())
    for step in steps:
        x, y = batch(like.device, seed=step, dtype=like.dtype)

        def evaluate(x=x, y=y):
            optimizer.zero_grad()
            loss = scale * F.cross_entropy(model(x), y)
            loss.backward()
            return loss

        if closure:
            optimizer.step(evaluate)
        else:
            evaluate()
            optimizer.step()
    return flat(model)


def run(make, device, steps=6, **options):
    model = mlp(device)
    return train(model, make(model), range(steps), **options)


def assert_identical(left, right):
    if isinstance(left, dict):
        assert left.keys() == right.keys()
        left, right = list(left.values()), [right[key] for key in left]
    if isinstance(left, list | tuple):
        for pair in zip(left, right, strict=True):
            assert_identical(*pair)
    else:
        assert torch.equal(left, right) if torch.is_tensor(left) else left == right


class Centre(nn.Module):
    """Reads a buffer that it replaces."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        self.mean = (self.mean + x.detach().mean(0)) / 2
        return x - self.mean
