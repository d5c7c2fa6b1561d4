import copy
import io
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from backjac.optim import HessianFree, SkippedStepWarning
from test import processes, reference
from test.optim.training import batch, flat, mlp, train

EXACT = {"max_iterations": 100, "tolerance": 0.0}


class Point(nn.Module):
    def __init__(self, *values, device):
        super().__init__()
        self.value = nn.Parameter(torch.tensor(values, dtype=torch.float64, device=device))

    def forward(self):
        return self.value[None] * 1


@pytest.mark.parametrize("precondition", [True, False])
@pytest.mark.parametrize("curvature", ["ggn", "hessian"])
def test_a_step_solves_the_damped_system(curvature, precondition, device):
    model, (x, y) = mlp(device), batch(device)
    start, gradient = flat(model), reference.gradient(F.cross_entropy(model(x), y), model)
    if curvature == "ggn":
        matrix = reference.ggn(model(x), lambda out: F.cross_entropy(out, y), model)
    else:
        matrix = reference.hessian(F.cross_entropy(model(x), y), model)
    damped = matrix + 5 * (matrix @ gradient).norm() / gradient.norm() * torch.eye(len(start)).to(matrix)
    expected = -torch.linalg.solve(damped, gradient)

    optimizer = HessianFree(model, damping=5.0, curvature=curvature, precondition=precondition, **EXACT)
    before = optimizer.step(lambda: F.cross_entropy(model(x), y))
    torch.testing.assert_close(flat(model) - start, expected)
    decrease = (before - F.cross_entropy(model(x), y)).item()
    assert optimizer.reduction_ratio == pytest.approx(decrease / float(-gradient @ expected / 2))
    assert optimizer.accepted and optimizer.step_size == 1 and optimizer.damping == 5 / 1.5


@pytest.mark.parametrize("curvature", ["ggn", "hessian"])
def test_it_fits_a_batch(curvature, device):
    model, (x, y) = mlp(device), batch(device)
    optimizer = HessianFree(model, curvature=curvature, max_iterations=10)
    losses = [float(optimizer.step(lambda: F.cross_entropy(model(x), y))) for _ in range(20)]
    assert losses == sorted(losses, reverse=True) and losses[-1] < losses[0] / 100


def test_backward_in_the_closure_and_the_scale_of_the_loss_do_not_matter(device):
    plain, scaled = mlp(device), mlp(device)
    optimizer = HessianFree(plain, max_iterations=4, seed=0)
    for step in range(3):
        x, y = batch(device, seed=step)
        optimizer.step(lambda x=x, y=y: F.cross_entropy(plain(x), y))
    other = HessianFree(scaled, max_iterations=4, seed=0)
    torch.testing.assert_close(train(scaled, other, range(3), scale=2.0**-40, closure=True), flat(plain))


def test_warm_start_preconditioner_and_stopping(device):
    x = torch.randn(200, 30, dtype=torch.float64).to(device) * torch.logspace(0, -2, 30).to(device)

    def run(steps, **options):
        model = nn.Linear(30, 1, bias=False).to(x)
        nn.init.ones_(model.weight)
        optimizer = HessianFree(model, damping=1e-9, **options)
        for _ in range(steps):
            optimizer.step(lambda: (model(x) - x.sum(1, keepdim=True) * 2).square().mean())
        return float((model.weight.detach() - 2).norm()), optimizer.iterations

    assert run(1, max_iterations=15)[0] < run(1, max_iterations=15, precondition=False)[0] / 10
    assert 10 < run(1, max_iterations=1000, precondition=False)[1] < 50
    slow = {"lr": 0.05, "max_iterations": 3, "precondition": False}
    assert run(10, **slow)[0] < run(10, momentum=0.0, **slow)[0]


def test_a_long_step_is_shortened(device):
    model = Point(4.0, -3.0, device=device)
    optimizer = HessianFree(model, damping=1e-6, precondition=False)
    before = optimizer.step(lambda: model().cosh().log().sum())
    assert 0 < optimizer.step_size < 1 and optimizer.damping > 1e-6
    assert model().cosh().log().sum() < before


def test_an_earlier_iterate_is_preferred_if_it_is_better(device):
    model = Point(1.0, 1.0, device=device)
    optimizer = HessianFree(model, damping=1e-9, precondition=False)
    optimizer.step(lambda: model()[0, 0] ** 2 + 1e-3 * model()[0, 1] ** 2 + 9 * (0.5 - model()[0, 1]).relu())
    assert optimizer.step_size == 1 and model.value.tolist() == pytest.approx([0, 1], abs=2e-3)


def test_negative_curvature_and_none(device):
    model = Point(0.1, device=device)
    optimizer = HessianFree(model, curvature="hessian", damping=0.1)
    for _ in range(25):
        optimizer.step(lambda: ((model() ** 2 - 1) ** 2).sum())
    assert model.value.item() == pytest.approx(1)
    before = HessianFree(model, curvature="hessian").step(lambda: (model() - 5).abs().sum())
    assert (model() - 5).abs().sum() < before


def test_dropout_and_batch_norm_see_one_pass(device):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3)).to(device, torch.float64)
    (x, y), masks = batch(device), []
    model[2].register_forward_hook(lambda module, args, out: masks.append(out == 0))
    optimizer = HessianFree(model, max_iterations=3)
    optimizer.step(lambda: F.cross_entropy(model(x), y))
    assert optimizer.accepted and len(masks) > 1 and all(torch.equal(mask, masks[0]) for mask in masks)
    assert model[1].num_batches_tracked == 1


def test_micro_batches_add_up(device):
    whole, parts, (x, y) = mlp(device), mlp(device), batch(device)

    def accumulate():
        losses = [F.cross_entropy(parts(a), b) / 2 for a, b in zip(x.chunk(2), y.chunk(2))]
        for loss in losses:
            loss.backward()
        return sum(losses)

    HessianFree(whole, max_iterations=5, precondition=False).step(lambda: F.cross_entropy(whole(x), y))
    HessianFree(parts, max_iterations=5, precondition=False).step(accumulate)
    torch.testing.assert_close(flat(parts), flat(whole))


def test_autocast(device):
    model, (x, y) = mlp(device, torch.float32), batch(device, dtype=torch.float32)
    optimizer = HessianFree(model, max_iterations=5)
    with torch.autocast(device.type, torch.bfloat16):
        losses = [optimizer.step(lambda: F.cross_entropy(model(x), y)) for _ in range(8)]
    assert losses[-1] < losses[0] / 3


def test_groups_schedulers_and_weight_decay(device):
    changes = []
    for factor, decay in [(1.0, 0.0), (0.5, 0.0), (1.0, 0.1)]:
        model = mlp(device)
        groups = [{"params": [model[0].weight], "weight_decay": decay}, {"params": [model[0].bias], "lr": 0.0}]
        optimizer = HessianFree(model, params=groups, max_iterations=3, seed=0)
        torch.optim.lr_scheduler.ConstantLR(optimizer, factor)
        start = flat(model)
        changes.append(train(model, optimizer, [0], closure=True) - start)
    assert changes[0][:24].all() and not changes[0][24:].any()
    torch.testing.assert_close(changes[1], changes[0] / 2)
    torch.testing.assert_close((start + changes[2])[:24], 0.9 * (start + changes[0])[:24])


@pytest.mark.parametrize("cause", ["a gradient", "the loss", "a product"])
def test_values_that_are_not_finite_change_nothing(cause, device):
    model, (x, _) = mlp(device), batch(device)
    optimizer = HessianFree(model, max_iterations=3, precondition=False)
    before, state = train(model, optimizer, [0], closure=True), optimizer.state_dict()
    losses = {
        "a gradient": lambda out: math.nan * out.sum(),
        "the loss": lambda out: math.inf + out.sum(),
        "a product": lambda out: out.sum() + (out - out.detach()).pow(1.5).sum(),
    }
    with pytest.warns(SkippedStepWarning, match=cause):
        optimizer.step(lambda: losses[cause](model(x)))
    assert torch.equal(flat(model), before) and not optimizer.accepted
    torch.testing.assert_close(optimizer.state_dict()["state"], state["state"], rtol=0, atol=0)
    assert optimizer.damping == state["shared"]["damping"]


def test_a_step_with_no_good_trial_is_rejected(device):
    model = Point(1.0, device=device)
    optimizer = HessianFree(model)
    optimizer.step(lambda: model().square().sum() + (0 if model.value.item() == 1 else math.nan))
    assert model.value.item() == 1 and not optimizer.accepted and optimizer.damping == 4
    with pytest.raises(KeyboardInterrupt):
        optimizer.step(mock.Mock(side_effect=[model().square().sum(), KeyboardInterrupt]))
    optimizer.step(lambda: (model() - 1).square().sum())
    assert model.value.item() == 1 and not optimizer.accepted


def test_resuming_is_exact(device):
    model = mlp(device, torch.float32)
    optimizer = HessianFree(model, max_iterations=3, min_damping=0.4)
    train(model, optimizer, range(2), closure=True)
    file, twin = io.BytesIO(), mlp(device, torch.float32)
    twin.load_state_dict(copy.deepcopy(model.state_dict()))
    torch.save(optimizer.state_dict(), file)
    resumed = HessianFree(twin, seed=99)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(train(model, optimizer, [2, 3], closure=True), train(twin, resumed, [2, 3], closure=True))
    assert resumed.damping == 0.4


@pytest.mark.parametrize(
    "options",
    [
        {"lr": -1},
        {"momentum": 1},
        {"damping": 0},
        {"min_damping": 2},
        {"curvature": "fisher"},
        {"max_iterations": 0},
        {"tolerance": -1},
        {"precondition": "diagonal"},
    ],
    ids=str,
)
def test_bad_hyperparameters(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        HessianFree(mlp(), **options)


def test_bad_closures():
    model = mlp()
    with pytest.raises(TypeError, match="needs a closure"):
        HessianFree(model).step()
    with pytest.raises(ValueError, match="detached"):
        HessianFree(model).step(lambda: model(batch()[0]).sum().item())


def run_shard(rank=None, folder=None):
    model, (x, y) = mlp(), batch()
    if rank is not None:
        processes.join(rank, folder)
        model, x, y = DistributedDataParallel(model), x.split([3, 9])[rank], y.split([3, 9])[rank]
    optimizer = HessianFree(model, **EXACT)
    for _ in range(2):
        optimizer.step(lambda: F.cross_entropy(model(x), y, reduction="sum") / (12 if rank is None else 6))
    if rank is not None:
        torch.save(flat(model), folder / f"{rank}.pt")
    return flat(model)


@pytest.mark.skipif(not dist.is_available() or not dist.is_gloo_available(), reason="needs gloo")
def test_two_processes_with_uneven_shards(tmp_path):
    processes.spawn(run_shard, tmp_path)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert torch.equal(first, second)
    torch.testing.assert_close(first, run_shard(), rtol=0, atol=1e-5)
