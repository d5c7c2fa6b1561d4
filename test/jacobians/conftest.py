import pytest
import torch
from torch import nn


@pytest.fixture
def randn(device):
    return lambda *shape, **options: torch.randn(shape, dtype=torch.float64, device=device, **options)


@pytest.fixture
def build(device):
    return lambda *layers: nn.Sequential(*layers).double().to(device)


@pytest.fixture
def model(build):
    """[N, 3] -> [N, 2, 2]"""
    return build(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 4), nn.Unflatten(1, (2, 2)))


@pytest.fixture
def x(randn):
    return randn(6, 3)
