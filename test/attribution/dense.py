"""Scores from plain autograd: each sample runs alone, and the curvature is a dense matrix."""

import torch
from torch import nn


def flat_gradient(loss, parameters):
    grads = torch.autograd.grad(loss, list(parameters), retain_graph=True, materialize_grads=True)
    return torch.cat([grad.to_dense().flatten() for grad in grads])


def gradients(model, lossfunc, x, y, parameters=None):
    """``[N, P]``."""
    parameters = list(parameters or (p for p in model.parameters() if p.requires_grad))
    return torch.stack([flat_gradient(lossfunc(model(a[None]), b[None]), parameters) for a, b in zip(x, y)])


def inverse(operator, damping):
    identity = torch.eye(operator.shape[0], dtype=torch.float64, device=operator.device)
    return torch.linalg.inv(operator @ identity + damping * identity)


def assert_close(found, expected, tolerance=1e-8):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance * float(expected.abs().max()))


def batched(x, y, size):
    return list(zip(x.split(size), y.split(size)))


def classifier(device="cpu"):
    model = nn.Sequential(nn.Linear(4, 5), nn.LayerNorm(5), nn.Tanh(), nn.Linear(5, 3)).double().to(device)
    return model, torch.randn(7, 4, dtype=torch.float64, device=device), torch.randint(3, (7,), device=device)


class LanguageModel(nn.Module):
    """Causal, with a position table, a norm and a head that is tied to the embedding."""

    def __init__(self, vocab=6, width=4):
        super().__init__()
        self.embed, self.places = nn.Embedding(vocab, width), nn.Parameter(torch.randn(8, width))
        self.mix, self.norm = nn.Linear(width, width), nn.LayerNorm(width)
        self.double()

    def forward(self, ids):
        h = self.embed(ids) + self.places[: ids.shape[1]]
        mixed = nn.functional.scaled_dot_product_attention(*[self.mix(h)[:, None]] * 3, is_causal=True)[:, 0]
        return nn.functional.linear(self.norm(h + mixed), self.embed.weight)


def text(samples=5, length=5, device="cpu"):
    """Token ids, and labels that are padded with -100 to differing lengths."""
    ids = torch.randint(6, (samples, length), device=device)
    lengths = 2 + torch.arange(samples, device=device) % (length - 1)
    return ids, ids.masked_fill(torch.arange(length, device=device) >= lengths[:, None], -100)
