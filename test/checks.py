"""Small models, and per-sample gradients by plain autograd."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import backjac
from backjac.extensions import BatchGrad


def mlp(device, *middle):
    """An extended classifier with a batch of 5."""
    model = nn.Sequential(nn.Linear(3, 6), *(middle or [nn.Tanh()]), nn.Linear(6, 4)).to(device, torch.float64)
    return backjac.extend(model), torch.randn(5, 3, dtype=torch.float64).to(device), torch.randint(4, (5,)).to(device)


def shares_of(output, y):
    return F.cross_entropy(output, y, reduction="none") / len(y)


def loop(shares, model, create_graph=False):
    """{name: [N, *p]}, the gradient of each entry of ``shares``."""
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    options = {"retain_graph": True, "materialize_grads": True, "create_graph": create_graph}
    rows = [torch.autograd.grad(share, list(named.values()), **options) for share in shares]
    return {name: torch.stack(column) for name, column in zip(named, zip(*rows))}


def stored(model, attribute="grad_batch"):
    return {name: getattr(p, attribute) for name, p in model.named_parameters() if p.requires_grad}


def assert_batch_grad(model, shares, loss=None, tolerance=1e-10):
    """Backpropagate ``loss``, by default the sum of ``shares``, and compare with the loop over those."""
    expected = loop(shares, model)
    with backjac.extract(BatchGrad()):
        (shares.sum() if loss is None else loss).backward()
    torch.testing.assert_close(stored(model), expected, rtol=tolerance, atol=tolerance)


def assert_refused(model, loss, error, match, extension=None):
    """The pass raises, writes nothing, and leaves autograd as it found it."""
    with pytest.raises(error, match=match), backjac.extract(extension or BatchGrad()):
        loss.backward()
    assert all(p.grad is None and not vars(p) for p in model.parameters())
    assert torch.autograd._engine_run_backward is torch.autograd.graph._engine_run_backward
