import pytest
import torch
import torch.nn.functional as F
from torch import nn

from backjac.optim import DiagonalNewton
from test import reference
from test.optim.training import batch, flat, mlp, train


def test_an_unclipped_step_divides_by_the_ggn_diagonal(device):
    model, (x, y) = mlp(device), batch(device)
    diagonal, start = reference.ggn(model(x), lambda out: F.cross_entropy(out, y), model).diagonal(), flat(model)
    optimizer = DiagonalNewton(model, lr=1e3, rho=1e3, damping=0.1, mc_samples=2000)
    step = start - train(model, optimizer, [0])
    gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    torch.testing.assert_close(step, gradient / (diagonal + 0.1 * diagonal.mean()), rtol=0.05, atol=0)
    assert optimizer.clipped_fraction == 0 and optimizer.damping == 0.1


@pytest.mark.parametrize("passes", [1, 2])
def test_entries_are_clipped_one_by_one(passes, device):
    """Hutchinson's estimate of a diagonal Hessian is exact."""
    model = nn.Linear(4, 1, bias=False).to(device, torch.float64)
    x = torch.eye(4).to(model.weight)
    curvature, slope = x.new_tensor([2.0, 2.0, -1.0, 0.0]), x.new_tensor([0.5, -3.0, 0.1, 0.0])
    nn.init.zeros_(model.weight)
    optimizer = DiagonalNewton(model, lr=0.1, rho=0.5, damping=0.0, curvature="hessian")
    for _ in range(passes):
        out = model(x)[:, 0]
        ((curvature * out**2 / 2 + slope * out).sum() / passes).backward()
    optimizer.step()
    torch.testing.assert_close(flat(model), x.new_tensor([-0.05, 0.1, -0.1, 0.0]))
    assert optimizer.clipped_fraction == 0.5


def test_the_diagonal_keeps_its_period(device):
    model = mlp(device)
    optimizer, changes = DiagonalNewton(model, period=3), []
    for step in range(28):
        before = optimizer.state[model[0].weight].get("diagonal")
        train(model, optimizer, [step])
        changes += [step] * (optimizer.state[model[0].weight]["diagonal"] is not before)
    assert changes == [*range(10), *range(10, 20, 2), 21, 24, 27]


@pytest.mark.parametrize("curvature", ["ggn", "hessian"])
def test_batch_norm_in_training_mode(curvature, device):
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3)).to(device, torch.float64)
    x, y = batch(device, size=200, seed=999)
    before = F.cross_entropy(model(x), y)
    train(model, DiagonalNewton(model, lr=0.01, curvature=curvature), range(50))
    assert F.cross_entropy(model(x), y) < 0.6 * before
