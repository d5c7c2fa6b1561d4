"""Small models and loops for the optimizers that watch the user's backward pass."""

import torch
import torch.nn.functional as F
from torch import nn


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
