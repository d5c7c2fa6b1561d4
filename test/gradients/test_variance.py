"""`Variance` in float32 where the gradients are so alike that mean(g²) - mean(g)² has no digits left."""

import copy

import pytest
import torch
from torch import nn

import backjac
from backjac.blocks import Block
from backjac.extensions import BatchGrad, BatchL2Grad, ClippedGradSum, SumGradSquared, Variance
from test.checks import stored
from test.reference import loop
from test.zoo import Net

TOKENS = torch.tensor([0, 2, 2, 4])


def tied():
    return Net(
        lambda m, x: (m.table(TOKENS.to(x.device).expand(len(x), -1)) * x) @ m.table.weight.T, table=nn.Embedding(5, 3)
    )


def lookup():
    return Net(lambda m, x: m.table(TOKENS.to(x.device).expand(len(x), -1)) * x, table=nn.Embedding(6, 3))


def deep():
    """Alike layers, which are replayed. They are orthogonal, or the samples would end up equal in float32."""
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(8)))
    for layer in model:
        nn.init.orthogonal_(layer.weight)
    return model


MODELS = {
    "linear": (lambda: nn.Linear(4, 3), (4,)),
    "sequence": (lambda: nn.Linear(4, 3), (5, 4)),
    "convolution": (lambda: nn.Conv2d(2, 3, 2), (2, 4, 4)),
    "normalisation": (lambda: nn.LayerNorm(4), (3, 4)),
    "embedding": (lookup, (4, 3)),
    "tied": (tied, (4, 3)),
    "replayed": (deep, (4,)),
}


def alike(name, samples, device, spread=3e-4):
    """The model, a batch, each sample's loss as a function, and the variances in float64."""
    make, shape = MODELS[name]
    model, x = make().to(device), (torch.randn(shape) + spread * torch.randn(samples, *shape)).to(device)
    wide, losses = copy.deepcopy(model).double(), lambda model, x: model(x).flatten(1).square().sum(1)
    grads = loop(losses(wide, x.double()), wide)
    return backjac.extend(model), x, losses, {name: g.var(0, correction=0) for name, g in grads.items()}


def assert_digits(model, expected):
    for name, variance in stored(model, "variance").items():
        assert (variance - expected[name]).norm() <= 0.02 * expected[name].norm(), name
        assert (variance >= 0).all()


@pytest.mark.parametrize("samples", [3, 16])
@pytest.mark.parametrize("others", [(), (BatchL2Grad(), SumGradSquared(), ClippedGradSum(1.0)), (BatchGrad(),)])
@pytest.mark.parametrize("name", MODELS)
def test_alike_gradients(name, others, samples, device):
    model, x, losses, expected = alike(name, samples, device)
    for _ in range(2):
        with backjac.extract(Variance(), *others):
            losses(model, x).sum().backward()
        assert_digits(model, expected)


@pytest.mark.parametrize("size", [1, 2, 7])
@pytest.mark.parametrize("name", MODELS)
def test_micro_batches(name, size, device):
    model, x, losses, expected = alike(name, 16, device)
    with backjac.extract(Variance(), accumulate=True):
        for part in x.split(size):
            losses(model, part).sum().backward()
    assert_digits(model, expected)


def test_one_alike_entry_among_others(device):
    model, x = backjac.extend(nn.Linear(4, 1, bias=False).to(device)), torch.randn(32, 4, device=device)
    x[:, 2] = 100 + 0.01 * x[:, 2]
    with backjac.extract(Variance()):
        model(x).sum().backward()
    torch.testing.assert_close(model.weight.variance[0].double(), x.double().var(0, correction=0), rtol=1e-4, atol=0)


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize(("samples", "spread"), [(3, 1.0), (8, 1.0), (8, 5e-5)])
def test_it_is_differentiable_on_every_route(samples, spread, device):
    model, x, losses, _ = alike("sequence", samples, device, spread)
    model, x = model.double(), x.double()
    expected = loop(losses(model, x), model, create_graph=True)["weight"].var(0, correction=0)
    with backjac.extract(Variance()):
        losses(model, x).sum().backward(create_graph=True)
    found, right = (torch.autograd.grad(each.sum(), model.weight)[0] for each in (model.weight.variance, expected))
    assert (found - right).norm() < 1e-6 * right.norm()


@pytest.mark.parametrize("name", MODELS)
def test_ordinary_gradients_take_no_second_pass(name, device, monkeypatch):
    monkeypatch.setattr(Block, "_variance_by_values", lambda _: pytest.fail("the values were formed again"))
    model, x, losses, expected = alike(name, 16, device, spread=30.0)
    with backjac.extract(Variance()):
        losses(model, x).sum().backward()
    assert_digits(model, expected)
