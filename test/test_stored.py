"""What earlier releases stored still opens, whole.

When a format changes, keep the files in ``stored/`` and add one: ``python -m test.test_stored test/stored/5.pt``.
"""

import copy
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import backjac
from backjac import operators, optim
from backjac._trees import tensors_in
from backjac.extensions import KFLR, BatchGrad
from test.checks import assert_batch_grad, shares_of

OPTIMIZERS = {
    "KFAC": optim.KFAC,
    "EKFAC": lambda model: optim.KFAC(model, ekfac=True),
    "DiagonalNewton": optim.DiagonalNewton,
    "HessianFree": optim.HessianFree,
    "LevenbergMarquardt": lambda model: optim.LevenbergMarquardt(model.parameters()),
}
OPERATORS = {
    "Diagonal": (operators.Diagonal, {}),
    "Kronecker": (operators.Kronecker, {}),
    "EKFAC": (operators.Kronecker, {"ekfac": True}),
}


def step(optimizer, model, x, y):
    if isinstance(optimizer, optim.LevenbergMarquardt):
        optimizer.step(lambda: model(x).softmax(1) - F.one_hot(y, 3))
    elif isinstance(optimizer, optim.HessianFree):
        optimizer.step(lambda: F.cross_entropy(model(x), y))
    else:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()


def write(path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 3)).double()
    x, y, vector = torch.randn(8, 2).double(), torch.randint(3, (8,)), torch.randn(51).double()
    content = {"data": (x, y), "vector": vector, "optimizers": {}, "operators": {}}
    for name, make in OPTIMIZERS.items():
        optimizer = make(trained := copy.deepcopy(model))
        for _ in range(2):
            step(optimizer, trained, x, y)
        content["optimizers"][name] = trained.state_dict(), optimizer.state_dict()
    for name, (kind, options) in OPERATORS.items():
        operator = kind(model, nn.CrossEntropyLoss(), (x[:3], y[:3]), **options)  # of low rank
        content["operators"][name] = operator.state_dict(), operator @ vector
    with backjac.extract(BatchGrad(), KFLR()):
        F.cross_entropy(backjac.extend(model)(x), y).backward()
    torch.save({**content, "model": model}, path)


@pytest.fixture(params=sorted(Path(__file__).with_name("stored").glob("*.pt")), ids=lambda path: path.stem)
def stored(request):
    return torch.load(request.param, weights_only=False)


def test_an_extended_model(stored):
    model, (x, y) = stored["model"], stored["data"]
    kept = [parameter.grad_batch for parameter in model.parameters()]
    assert_batch_grad(model, shares_of(model(x), y))
    torch.testing.assert_close(kept, [parameter.grad_batch for parameter in model.parameters()])
    assert not backjac.unextend(model)._forward_hooks


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer(name, stored):
    model, (weights, state) = backjac.unextend(stored["model"]), stored["optimizers"][name]
    model.load_state_dict(weights)
    optimizer = OPTIMIZERS[name](model)
    optimizer.load_state_dict(state)
    loaded = tensors_in(optimizer.state_dict())
    assert all(any(torch.equal(old, new) for new in loaded if new.dtype == old.dtype) for old in tensors_in(state))
    x, y = stored["data"]
    before = F.cross_entropy(model(x), y)
    for _ in range(3):
        step(optimizer, model, x, y)
    assert optimizer.steps == 5 and F.cross_entropy(model(x), y) < before


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator(name, stored):
    state, product = stored["operators"][name]
    torch.testing.assert_close(OPERATORS[name][0].from_state_dict(state) @ stored["vector"], product)


if __name__ == "__main__":
    write(sys.argv[1])
