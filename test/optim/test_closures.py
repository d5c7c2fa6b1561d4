"""What KFAC and HessianFree promise for a closure, which they call several times."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from backjac.errors import NondeterminismError
from backjac.optim import KFAC, HessianFree
from test.optim.training import Centre, batch, flat, mlp

pytestmark = pytest.mark.parametrize("make", [KFAC, HessianFree])


class Table(nn.Module):
    """Grows a cache on its first call."""

    def __init__(self):
        super().__init__()
        self.size = 1
        self.register_buffer("table", torch.zeros(1, 1))

    def forward(self, x):
        if len(x) > self.size:
            self.size, self.table = len(x), torch.linspace(0, 1, len(x)).to(x)[:, None]
        return x + self.table


@pytest.mark.parametrize("layer", [lambda: nn.utils.spectral_norm(nn.Linear(4, 4)), Centre, Table])
def test_trials_start_from_the_buffers_of_the_first_call(make, layer, device):
    model, (x, y) = nn.Sequential(layer(), mlp()).to(device, torch.float64), batch(device)
    untouched, calls = copy.deepcopy(model), []

    def closure():
        calls.append((flat(model), model(x)))
        return F.cross_entropy(calls[-1][1], y)

    make(model).step(closure)
    assert len(calls) > 1
    for values, output in reversed(calls):
        twin = copy.deepcopy(untouched)
        nn.utils.vector_to_parameters(values, twin.parameters())
        torch.testing.assert_close(output, twin(x))
    torch.testing.assert_close(list(model.buffers()), list(twin.buffers()))


@pytest.mark.parametrize("returned", [sum, lambda losses: losses[-1]], ids=["unscaled", "last"])
def test_the_returned_loss_must_be_the_differentiated_one(make, returned, device):
    model, (x, y) = mlp(device), batch(device)

    def closure():
        losses = [F.cross_entropy(model(a), b) for a, b in zip(x.chunk(2), y.chunk(2))]
        for loss in losses:
            (loss / 2).backward()
        return returned(losses)

    with pytest.raises(ValueError, match="called backward on a total"):
        make(model).step(closure)
    assert torch.equal(flat(model), flat(mlp(device)))


@pytest.mark.parametrize("beside", ["a penalty", "another model"])
def test_backward_may_be_called_in_parts(make, beside, device):
    def run(in_parts):
        model, other, (x, y) = mlp(device), mlp(device), batch(device)

        def closure():
            count = 3 if in_parts else 1
            losses = [F.cross_entropy(model(a), b) / count for a, b in zip(x.chunk(count), y.chunk(count))]
            extra = (model if beside == "a penalty" else other)[0].weight.square().sum() / 1000
            for part in [*losses, extra] if in_parts else []:
                part.backward(retain_graph=True)
            return sum(losses) + (extra if beside == "a penalty" else 0)

        optimizer = make(model, **({"fisher": "exact"} if make is KFAC else {"precondition": False}))
        optimizer.step(closure)
        assert optimizer.accepted
        return flat(model)

    torch.testing.assert_close(run(True), run(False))


def test_parts_may_add_up_with_rounding(make, device):
    model, (x, y) = mlp(device, torch.bfloat16), batch(device, dtype=torch.bfloat16)

    def closure():
        losses = [F.cross_entropy(model(a), b) for a, b in zip(x.chunk(12), y.chunk(12))]
        for loss in losses:
            (loss / 12).backward()
        return sum(losses) / 12

    assert make(model).step(closure) > F.cross_entropy(model(x), y)


def test_an_unreduced_loss_is_refused(make):
    model, (x, y) = mlp(), batch()
    with pytest.raises(ValueError, match="one loss"):
        make(model).step(lambda: F.cross_entropy(model(x), y, reduction="none"))


def test_a_closure_that_draws_its_batch_is_refused(make, device):
    model, batches = mlp(device), (batch(device, seed=seed) for seed in range(100))

    def closure():
        x, y = next(batches)
        return F.cross_entropy(model(x), y)

    with pytest.raises(NondeterminismError, match="Draw the batch outside"):
        make(model).step(closure)
    assert torch.equal(flat(model), flat(mlp(device)))


def test_a_closure_may_initialise_a_lazy_layer_before_dropout(make, device):
    model, (x, y) = nn.Sequential(nn.LazyLinear(4), nn.Dropout(0.1), mlp()).to(device, torch.float64), batch(device)
    optimizer = make(model)
    optimizer.step(lambda: F.cross_entropy(model(x), y))
    assert optimizer.steps == 1


@pytest.mark.parametrize("strength", [0.1, 100.0])
def test_a_weight_penalty_in_the_loss_leads_to_its_minimum(make, strength, device):
    """The GGN lacks the penalty's curvature, but the gradient and the trials have the penalty."""
    model, (x, _) = nn.Linear(4, 1, bias=False).to(device, torch.float64), batch(device)
    optimizer, y = make(model), x[:, :1].sin()
    for _ in range(40):
        optimizer.step(lambda: (model(x) - y).square().sum() + strength * model.weight.square().sum())
    expected = torch.linalg.solve(x.T @ x + strength * torch.eye(4).to(x), x.T @ y)
    torch.testing.assert_close(model.weight.detach().T, expected, rtol=1e-5, atol=1e-7)
