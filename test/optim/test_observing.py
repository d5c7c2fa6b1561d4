"""What KFAC and DiagonalNewton both promise."""

import copy
import gc
import io
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from backjac import extend, extract
from backjac.errors import IndefiniteLossError, NotExtendedError, UnsupportedError
from backjac.extensions import BatchGrad
from backjac.optim import KFAC, DiagonalNewton, SkippedStepWarning
from test.optim.training import assert_identical, batch, both_classes, flat, mlp, run, train

OPTIMIZERS = {
    "kfac": KFAC,
    "ekfac": partial(KFAC, ekfac=True),
    "ggn diagonal": partial(DiagonalNewton, lr=0.01),
    "hessian diagonal": partial(DiagonalNewton, lr=0.01, curvature="hessian"),
}
every_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)


@every_optimizer
@pytest.mark.parametrize("closure", [False, True])
def test_learns(make, closure, device):
    model, (x, y) = mlp(device), batch(device, size=200, seed=999)
    optimizer, before = make(model), F.cross_entropy(model(x), y)
    train(model, optimizer, range(50), closure=closure)
    assert F.cross_entropy(model(x), y) < 0.5 * before
    assert optimizer.steps == 50


@every_optimizer
@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.parametrize("scale", [1e-8, 1e6])
def test_the_scale_of_the_loss_does_not_matter(make, closure, scale, device):
    torch.testing.assert_close(run(make, device, scale=scale, closure=closure), run(make, device, closure=closure))


@every_optimizer
@pytest.mark.parametrize(("dtype", "closure"), [(torch.float32, False), (torch.bfloat16, False), (torch.float32, True)])
def test_resumes_bit_for_bit(make, dtype, closure, device):
    model, file = mlp(device, dtype), io.BytesIO()
    optimizer = make(model, damping=0.03, seed=5)
    train(model, optimizer, range(13), closure=closure)
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    expected = train(model, optimizer, range(13, 18), closure=closure)

    resumed = mlp(device, dtype)
    second = make(resumed)
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True, map_location="cpu")
    resumed.load_state_dict(weights)
    second.load_state_dict(state)
    assert torch.equal(train(resumed, second, range(13, 18), closure=closure), expected)
    assert_identical(second.state_dict(), optimizer.state_dict())


@both_classes
def test_a_copy_goes_on_by_itself(make, device):
    model = mlp(device)
    optimizer = make(model)
    train(model, optimizer, range(3))
    copies = copy.deepcopy((model, optimizer))
    assert torch.equal(train(*copies, range(3, 6)), train(model, optimizer, range(3, 6)))


def test_foreign_checkpoints_are_refused():
    optimizer = KFAC(mlp())
    with pytest.raises(ValueError, match="format"):
        optimizer.load_state_dict(DiagonalNewton(mlp()).state_dict())
    with pytest.raises(ValueError, match="version"):
        optimizer.load_state_dict({**optimizer.state_dict(), "version": 99})
    with pytest.raises(ValueError, match="other shapes"):
        optimizer.load_state_dict(KFAC(nn.Linear(2, 2)).state_dict())


@every_optimizer
def test_sampling_has_its_own_seed(make, device):
    model = mlp(device)
    before = torch.get_rng_state()
    first = train(model, make(model, seed=1), range(3))
    assert torch.equal(torch.get_rng_state(), before)
    assert torch.equal(first, run(partial(make, seed=1), device, 3))
    assert not torch.equal(first, run(partial(make, seed=2), device, 3))


@every_optimizer
def test_the_user_may_extract_meanwhile(make, device):
    model = extend(mlp(device))
    optimizer = make(model)
    for step in range(3):
        x, y = batch(device, seed=step)
        optimizer.zero_grad()
        with extract(BatchGrad()):
            F.cross_entropy(model(x), y).backward()
        for parameter in model.parameters():
            torch.testing.assert_close(parameter.grad_batch.sum(0), parameter.grad)
        optimizer.step()
    torch.testing.assert_close(flat(model), run(make, device, 3))


@both_classes
@pytest.mark.parametrize("owner", ["model", "optimizer"])
def test_curvature_is_forgotten_with_its_gradients(make, owner, device):
    model = mlp(device)
    optimizer, (x, y) = make(model), batch(device)
    model(x).square().sum().backward()
    (model if owner == "model" else optimizer).zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
    assert torch.equal(flat(model), run(make, device, 1))


@every_optimizer
@pytest.mark.parametrize("style", ["zeroed", "logged before", "logged after", "assigned"])
def test_curvature_belongs_to_the_gradients_that_are_used(make, style, device):
    model, (x, y) = mlp(device), batch(device)
    optimizer, parameters = make(model), list(model.parameters())
    if style == "zeroed":
        model(x).square().sum().backward()
        model.zero_grad(set_to_none=False)
    if style == "logged before":
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter)
        torch.autograd.grad(model(x).square().sum(), parameters)
    loss = F.cross_entropy(model(x), y)
    if style == "assigned":
        for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters)):
            parameter.grad = gradient
    else:
        loss.backward()
    if style == "logged after":
        torch.autograd.grad(model(x).square().sum(), parameters)
    optimizer.step()
    assert torch.equal(flat(model), run(make, device, 1))


@every_optimizer
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_non_finite_batch_leaves_no_trace(make, value, device):
    model = mlp(device)
    optimizer = make(model)
    before, state = train(model, optimizer, range(3)), optimizer.state_dict()
    x, y = batch(device)
    x[0, 0] = value
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    with pytest.warns(SkippedStepWarning, match="not finite"):
        optimizer.step()
    assert not optimizer.accepted
    assert torch.equal(flat(model), before)
    assert_identical(optimizer.state_dict()["state"], state["state"])
    assert torch.equal(train(model, optimizer, range(3, 6)), run(make, device))


@both_classes
def test_curvature_that_overflows_is_left_out(make, device):
    model = nn.Linear(4, 3).to(device)
    optimizer, (x, _) = make(model), batch(device, dtype=torch.float32)
    train(model, optimizer, range(2))
    optimizer.zero_grad()
    out = model(1e25 * x)
    F.mse_loss(out, out.detach()).backward()  # the gradient is zero
    with pytest.warns(SkippedStepWarning, match="measurement"):
        optimizer.step()
    assert train(model, optimizer, range(3)).isfinite().all()


@every_optimizer
@pytest.mark.parametrize("unscale", [False, True])
def test_a_grad_scaler_changes_nothing(make, unscale, device):
    model, scaler = mlp(device, torch.float32), torch.amp.GradScaler(device.type, growth_interval=2)
    optimizer = make(model)
    for step, factor in [(0, 1), (1, 1), (2, 1e38), (2, 1), (3, 1), (4, 1)]:
        x, y = batch(device, seed=step, dtype=torch.float32)
        optimizer.zero_grad()
        scaler.scale(factor * F.cross_entropy(model(x), y)).backward()
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    plain = mlp(device, torch.float32)
    torch.testing.assert_close(flat(model), train(plain, make(plain), range(5)), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "scaled",
    [
        lambda scale, loss: scale(loss * 2) * loss.new_tensor(0.5),
        lambda scale, loss: (scale(loss) + scale(loss)) * loss.new_tensor(0.5),
        lambda scale, loss: scale(loss * 2) / 2,
    ],
)
def test_unscaling_needs_the_scaler_if_the_loss_does_not_show_its_scale(scaled, device):
    model, scaler = mlp(device, torch.float32), torch.amp.GradScaler(device.type)
    optimizer, (x, y) = KFAC(model), batch(device, dtype=torch.float32)
    scaled(scaler.scale, F.cross_entropy(model(x), y)).backward()
    scaler.unscale_(optimizer)
    with pytest.raises(UnsupportedError, match="grad_scaler=scaler"):
        scaler.step(optimizer)
    optimizer.grad_scaler = scaler
    scaler.step(optimizer)  # nothing was lost
    plain = mlp(device, torch.float32)
    torch.testing.assert_close(flat(model), train(plain, KFAC(plain), [0]), rtol=1e-4, atol=1e-5)


@every_optimizer
def test_autocast(make, device):
    model = mlp(device, torch.float32)
    optimizer, (x, y) = make(model), batch(device, size=200, seed=999, dtype=torch.float32)
    before = F.cross_entropy(model(x), y)
    for _ in range(30):
        with torch.autocast(device.type, torch.bfloat16):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    assert F.cross_entropy(model(x), y) < 0.6 * before


@both_classes
def test_groups_and_schedulers_scale_the_step(make, device):
    start, model = flat(mlp(device)), mlp(device)
    full = run(partial(make, lr=0.1), device, 1) - start
    groups = [{"params": model[0].parameters(), "lr": 0.02}, {"params": model[2].parameters(), "weight_decay": 0.5}]
    optimizer = make(model, lr=0.1, params=groups)
    torch.optim.lr_scheduler.ConstantLR(optimizer, factor=0.5)
    expected = torch.cat([0.1 * full[:30], 0.5 * full[30:] - 0.05 * 0.5 * start[30:]])
    torch.testing.assert_close(train(model, optimizer, [0]) - start, expected)


@every_optimizer
def test_parameters_may_join_and_leave(make, device):
    model = mlp(device)
    optimizer = make(model, params=model[2].parameters())
    start = flat(model)
    first = train(model, optimizer, range(11))
    assert torch.equal(first[:30], start[:30])
    optimizer.add_param_group({"params": model[0].parameters()})
    second = train(model, optimizer, range(11, 14))
    assert (second != first).all()
    model[0].weight.requires_grad_(False)
    model[2].bias.requires_grad_(False)
    third = train(model, optimizer, range(14, 17))
    assert (third == second).tolist() == [True] * 24 + [False] * 24 + [True] * 3


@both_classes
def test_a_closure_need_not_call_backward(make, device):
    model, (x, y) = mlp(device), batch(device)
    expected = F.cross_entropy(model(x), y)
    optimizer = make(model)
    assert optimizer.step(lambda: F.cross_entropy(model(x), y)) == expected
    assert torch.equal(flat(model), run(make, device, 1, closure=True))
    with pytest.raises(ValueError, match="not detached"):
        optimizer.step(lambda: 1.0)


@both_classes
def test_sampling_refuses_a_loss_that_is_not_convex(make, device):
    model, (x, _) = mlp(device), batch(device)
    optimizer = make(model)
    with pytest.raises(IndefiniteLossError):
        model(x).cos().sum().backward()
    optimizer.step()
    assert not optimizer.accepted


@both_classes
def test_a_step_needs_a_watched_pass(make, device):
    model, (x, y) = mlp(device), batch(device)
    F.cross_entropy(model(x), y).backward()
    with pytest.raises(NotExtendedError, match="before the forward pass"):
        make(model).step()


@both_classes
@pytest.mark.parametrize("how", ["close", "delete"])
def test_the_model_is_let_go(make, how, device):
    model = mlp(device)
    optimizer = make(model)
    train(model, optimizer, range(2))
    if how == "close":
        optimizer.close()
    else:
        reference = weakref.ref(optimizer)
        del optimizer
        gc.collect()
        assert reference() is None
    assert not any(module._forward_hooks for module in model.modules())


@pytest.mark.parametrize(
    ("make", "name", "value"),
    [
        *[
            (make, *option)
            for make in (KFAC, DiagonalNewton)
            for option in [("lr", -1), ("lr", float("nan")), ("momentum", 1), ("weight_decay", -1), ("seed", 0.5)]
        ],
        *[(KFAC, name, 0) for name in ["damping", "norm_constraint", "factor_period", "inverse_period", "mc_samples"]],
        *[(KFAC, *option) for option in [("factor_decay", 1), ("fisher", "true"), ("max_factor_size", 2.5)]],
        *[(DiagonalNewton, name, 0) for name in ["rho", "period", "curvature", "mc_samples"]],
        *[(DiagonalNewton, name, -1) for name in ["damping", "curvature_decay"]],
    ],
)
def test_bad_hyperparameters(make, name, value):
    model = mlp()
    with pytest.raises(ValueError, match=name):
        make(model, **{name: value})
    with pytest.raises(ValueError, match=name):
        make(model, params=[{"params": model.parameters(), name: value}])


@both_classes
def test_bad_parameters(make):
    with pytest.raises(ValueError, match="model first"):
        make(mlp().parameters())
    with pytest.raises(UnsupportedError, match="complex"):
        make(nn.Linear(2, 2, dtype=torch.complex64))
