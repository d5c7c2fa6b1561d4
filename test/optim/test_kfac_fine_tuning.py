"""K-FAC on models that have been trained before, and on layers that are wide for their batch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from backjac.optim import KFAC
from test.optim.training import flat

FEATURES = torch.randn(16, 6, generator=torch.Generator().manual_seed(0)) / 4


def task(size, classes):
    """The label is the largest of these of six hidden features."""
    x = torch.randn(size, 16)
    return x, (x @ FEATURES).abs()[:, classes].argmax(1)


def fit(model, optimizer, steps, batch):
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        x, y = batch()
        (F.mse_loss if y.is_floating_point() else F.cross_entropy)(model(x), y).backward()
        optimizer.step()
        schedule.step()


@pytest.fixture(scope="module")
def pretrained():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 6))
    fit(model, torch.optim.AdamW(model.parameters(), 0.01), 400, lambda: task(128, slice(6)))
    return model


def first_loss(model):
    torch.manual_seed(1)
    x, y = task(2000, slice(6))
    return F.cross_entropy(model(x), y).item()


@pytest.mark.parametrize("lr", [0.15, 0.45])
def test_a_new_head_learns_and_the_body_keeps_what_it_knew(pretrained, lr):
    model = copy.deepcopy(pretrained)
    tuned = nn.Sequential(model[:-1], nn.Linear(64, 3))
    fit(tuned, KFAC(tuned, lr), 50, lambda: task(8, slice(3)))
    x, y = task(2000, slice(3))
    assert F.cross_entropy(tuned(x), y) < 0.4  # chance is 1.1
    assert first_loss(model) < 0.45  # it was 0.09, and chance is 1.8
    assert (flat(tuned[0]) - flat(pretrained[:-1])).norm() < 0.15 * flat(tuned[0]).norm()


def test_small_batches_of_its_own_task_disturb_a_model_less_than_adamw_does(pretrained):
    model = copy.deepcopy(pretrained)
    fit(model, KFAC(model), 100, lambda: task(4, slice(6)))
    rival = copy.deepcopy(pretrained)
    fit(rival, torch.optim.AdamW(rival.parameters(), 0.003), 100, lambda: task(4, slice(6)))
    assert first_loss(model) < first_loss(rival)


def test_distant_targets_widen_the_bounds_of_the_head_alone(pretrained):
    tuned, x = nn.Sequential(copy.deepcopy(pretrained[:-1]), nn.Linear(64, 1)), torch.randn(256, 16)
    y = 1000 + (x @ FEATURES).abs()[:, :1]
    fit(tuned, KFAC(tuned), 80, lambda: (x, y))
    assert (tuned(x) - y).abs().mean() < 50
    assert (flat(tuned[0]) - flat(pretrained[:-1])).norm() < 0.3 * flat(tuned[0]).norm()


@pytest.mark.parametrize("shape", [(2, 3), (8, 500), (64, 64), (600, 20), (16, 8, 3, 3)])
@pytest.mark.parametrize("draw", ["normal_", "xavier_uniform_", "trunc_normal_", "orthogonal_", "zeros_"])
def test_random_weights_do_not_count_as_trained(shape, draw):
    model = nn.Linear(shape[1], shape[0])
    model.weight.data = getattr(nn.init, draw)(torch.empty(shape))
    model.forward = lambda x: x @ model.weight.flatten(1).T
    optimizer = KFAC(model)
    fit(model, optimizer, 1, lambda: (torch.randn(4, model.weight[0].numel()), torch.arange(4) % 2))
    assert not optimizer.state[model.weight]["is_trained"]


@pytest.mark.parametrize("bias", [False, True])
def test_a_sketch_gives_the_natural_gradient_of_a_factor_of_low_rank(bias, device):
    """In two passes, of which one has more rows than the layer has inputs."""
    model = nn.Linear(400, 1, bias=bias).to(device, torch.float64)
    x, y = (
        (torch.randn(420, 8).double() @ torch.randn(8, 400).double()).to(device),
        torch.randn(420, 1).to(model.weight),
    )
    optimizer, start = KFAC(model, fisher="exact"), flat(model)
    for inputs, targets in zip(x.split(410), y.split(410)):
        F.mse_loss(model(inputs), targets, reduction="sum").backward()
    gradient, x = torch.cat([p.grad.flatten() for p in model.parameters()]), F.pad(x, (0, int(bias)), value=1.0)
    optimizer.step()
    factor = x.T @ x
    expected = torch.linalg.solve(factor + 0.3 * factor.diagonal().mean() * torch.ones_like(x[0]).diag(), gradient)
    assert F.cosine_similarity(start - flat(model), expected, 0) > 0.99
    assert all(len(factor) < 100 for factor in optimizer.state[model.weight]["factors"])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("rows", "width"), [(4, 400), (512, 400), (64, 32)])
def test_sketched_and_evened_layers_are_trained_in_bfloat16(rows, width, autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    model = nn.Sequential(nn.Linear(16, width), nn.ReLU(), nn.LayerNorm(width), nn.Linear(width, 3)).to(dtype)
    optimizer, (x, y), losses = KFAC(model), task(rows, slice(3)), []
    for _ in range(8):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            losses.append(F.cross_entropy(model(x.to(dtype)), y))
            losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.95 * losses[0]


@pytest.mark.parametrize(("rows", "is_dense"), [(32, False), (900, True)])
def test_a_wide_factor_is_dense_for_large_batches_and_resumes_either_way(rows, is_dense):
    model, data = nn.Linear(400, 3), (torch.randn(rows, 400), torch.randint(3, (rows,)))
    twin, optimizer = copy.deepcopy(model), KFAC(model)
    resumed = KFAC(twin)
    for step in range(4):
        if step == 1:
            twin.load_state_dict(model.state_dict())
            resumed.load_state_dict(optimizer.state_dict())
        for each, own in [(model, optimizer), (twin, resumed)]:
            own.zero_grad()
            F.cross_entropy(each(data[0]), data[1]).backward()
            own.step()
    assert torch.equal(flat(model), flat(twin))
    assert (optimizer.state[model.weight]["factors"][1].shape == (401, 401)) == is_dense
