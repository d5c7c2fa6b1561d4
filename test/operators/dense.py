"""An operator as a dense matrix, and small problems to compare on."""

import torch
from torch import nn

from test.zoo import Case


def matrix(operator):
    return operator @ torch.eye(operator.shape[0], dtype=operator.dtype, device=operator.device)


def small(device, hidden=5, samples=7):
    """A float64 classifier with 3 inputs and 4 classes."""
    model = nn.Sequential(nn.Linear(3, hidden), nn.Tanh(), nn.Linear(hidden, 4)).double()
    return Case(model, torch.randn(samples, 3).double(), torch.randint(4, (samples,)), nn.CrossEntropyLoss()).to(device)


def batches(case, size=2):
    return list(zip(case.x.split(size), case.y.split(size)))


def build(kind, case, data=None, /, **options):
    return kind(case.model, case.loss, (case.x, case.y) if data is None else data, **options)


def close(actual, expected, tolerance=1e-9):
    """Relative to the largest entry."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * float(expected.abs().max()))
