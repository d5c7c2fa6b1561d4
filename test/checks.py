"""What the tests of `extract` share: small models, one pass, and comparisons with the oracle."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import backjac
from backjac.extensions import BatchGrad
from test.reference import loop, trainable


def randn(device, *shape):
    return torch.randn(*shape, dtype=torch.float64).to(device)


def plain_mlp(device, sizes=(3, 5, 4), activation=nn.Tanh):
    layers = [layer for pair in zip(sizes, sizes[1:]) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1]).to(device, torch.float64)


def mlp(device, *middle):
    """An extended classifier with a batch of 5."""
    model = nn.Sequential(nn.Linear(3, 6), *(middle or [nn.Tanh()]), nn.Linear(6, 4)).to(device, torch.float64)
    return backjac.extend(model), torch.randn(5, 3, dtype=torch.float64).to(device), torch.randint(4, (5,)).to(device)


def shares_of(output, y):
    return F.cross_entropy(output, y, reduction="none") / len(y)


def stored(model, quantity="grad_batch"):
    """``{name: value}`` for an extension, or for the name of an attribute."""
    return {name: getattr(p, getattr(quantity, "attribute", quantity)) for name, p in trainable(model).items()}


def extracted(model, scalar, extension):
    """``{name: value}`` from one backward pass of ``scalar()``."""
    backjac.extend(model)
    loss = scalar()
    with backjac.extract(extension):
        loss.backward()
    return stored(model, extension)


def assert_same(actual, expected, tolerance=1e-10):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def relative_error(actual, expected):
    """The largest among the parameters."""
    return max(float((actual[name] - value).norm() / value.norm()) for name, value in expected.items())


def assert_batch_grad(model, shares, loss=None, tolerance=1e-10):
    """Backpropagate ``loss``, by default the sum of ``shares``, and compare with the loop over those."""
    expected = loop(shares, model)
    with backjac.extract(BatchGrad()):
        (shares.sum() if loss is None else loss).backward()
    assert_same(stored(model), expected, tolerance)


def assert_refused(model, loss, error, match, extension=None):
    """The pass raises, writes nothing, and leaves autograd as it found it."""
    with pytest.raises(error, match=match), backjac.extract(extension or BatchGrad()):
        loss.backward()
    assert all(p.grad is None and not vars(p) for p in model.parameters())
    assert torch.autograd._engine_run_backward is torch.autograd.graph._engine_run_backward
