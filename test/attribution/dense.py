"""The parts of a score: gradients of samples that run alone, the curvature as a dense matrix, and small models."""

import torch
from torch import nn

from test import reference


def gradients(model, lossfunc, x, y, parameters=None):
    """``[N, P]``."""
    parts = reference.gradients((lossfunc(model(a[None]), b[None]) for a, b in zip(x, y)), parameters or model)
    return torch.cat([part.reshape(len(x), -1) for part in parts], 1)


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
