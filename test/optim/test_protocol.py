"""The optimizers as training frameworks call them: closures, scalers, hooks and distributed checkpoints."""

import copy
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributions import Categorical

from backjac.errors import UnsupportedError
from backjac.optim import KFAC, DiagonalNewton, HessianFree, SkippedStepWarning, _kronecker
from test.optim.training import assert_identical, batch, both_classes, flat, mlp, run, train
from test.test_stored import OPTIMIZERS, step


def micro_batches(model, seed):
    x, y = batch(next(model.parameters()).device, seed=seed)
    return [lambda a=a, b=b: F.cross_entropy(model(a), b) / 2 for a, b in zip(x.chunk(2), y.chunk(2))]


@both_classes
@pytest.mark.parametrize("inside", [0, 1, 2])
@pytest.mark.parametrize("returned", [torch.Tensor.detach, torch.Tensor.item, lambda _: None])
def test_a_closure_without_a_graph_gets_an_ordinary_step(make, inside, returned, device):
    """The last ``inside`` of two micro-batches run in the closure."""
    model, twin = mlp(device), mlp(device)
    optimizer, plain = make(model), make(twin)
    for seed in range(3):
        plain.zero_grad()
        for loss in micro_batches(twin, seed):
            loss().backward()
        plain.step()

        losses, results = micro_batches(model, seed), []

        def closure(losses=losses, results=results):
            value = torch.zeros(())
            for loss in losses[2 - inside :]:
                (value := loss()).backward()
            results.append(returned(value))
            return results[-1]

        if inside < 2:
            model.zero_grad()
        for loss in losses[: 2 - inside]:
            loss().backward()
        assert [optimizer.step(closure)] == results
    assert torch.equal(flat(model), flat(twin))


@both_classes
def test_a_closure_that_skips_its_batch_makes_no_step(make, device):
    model = mlp(device)
    optimizer = make(model)
    before = train(model, optimizer, [0])
    assert optimizer.step(lambda: None) is None
    assert not optimizer.accepted and torch.equal(flat(model), before)


@pytest.mark.parametrize("make", [KFAC, HessianFree])
@pytest.mark.parametrize("calls_backward", [False, True])
def test_a_step_on_the_returned_loss_ignores_earlier_gradients(make, calls_backward, device):
    def result(earlier):
        model, (x, y) = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), mlp()).to(device, torch.float64), batch(device)
        optimizer = make(model)

        def closure():
            loss = F.cross_entropy(model(x), y)
            if calls_backward:
                loss.backward()
            return loss

        if earlier:
            model[2](x).square().sum().backward()
        optimizer.step(closure)
        return flat(model), list(model.buffers())

    torch.testing.assert_close(result(True), result(False), rtol=0, atol=0)


def test_closures_of_both_kinds_may_alternate(device):
    model, twin = mlp(device), mlp(device)
    optimizer, plain = KFAC(model), KFAC(twin)
    optimizer.step(lambda: F.cross_entropy(model(batch(device)[0]), batch(device)[1]).backward())
    train(twin, plain, [0])
    assert torch.equal(train(model, optimizer, [1], closure=True), train(twin, plain, [1], closure=True))


class FusedDropout(torch.autograd.Function):
    """Its node says what that of CUDA's fused attention does."""

    @staticmethod
    def forward(ctx, x):
        ctx._saved_dropout_p = 0.1
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        raise AssertionError("the fused kernel was differentiated")


@pytest.mark.parametrize("make", [KFAC, HessianFree])
def test_a_closure_leaves_kernels_that_hide_their_dropout(make, device):
    model, twin, (x, y) = mlp(device), mlp(device), batch(device)

    def closure():
        fused = torch.backends.cuda.mem_efficient_sdp_enabled() or torch.backends.cudnn.enabled
        return F.cross_entropy(FusedDropout.apply(model(x)) if fused else model(x), y)

    make(model).step(closure)
    assert torch.equal(flat(model), train(twin, make(twin), [0], closure=True))
    assert torch.backends.cuda.mem_efficient_sdp_enabled() and torch.backends.cudnn.enabled


@both_classes
def test_an_overflow_that_clipping_hides_skips_the_step(make, device):
    model, scaler = mlp(device, torch.float32), torch.amp.GradScaler(device.type)
    optimizer, before, (x, y) = make(model, grad_scaler=scaler), flat(model), batch(device, dtype=torch.float32)
    scaler.scale(F.cross_entropy(model(x), y)).backward()
    model[0].weight.grad[0, 0] = torch.inf
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_value_(model.parameters(), 1.0)
    scaler.step(optimizer)
    assert not optimizer.accepted and torch.equal(flat(model), before)


@both_classes
def test_a_measurement_that_is_missed_draws_a_warning(make, device):
    model, (x, y) = mlp(device), batch(device)
    optimizer = make(model)
    train(model, optimizer, [0])
    F.cross_entropy(F.linear(x, model[0].weight), y).backward()
    with pytest.warns(SkippedStepWarning, match="no backward pass"):
        optimizer.step()


def spoil(*path, value=None):
    def change(state):
        for key in path[:-1]:
            state = state[key]
        if value is None:
            del state[path[-1]]
        else:
            state[path[-1]] = state[path[-1]] * value

    return change


@both_classes
@pytest.mark.parametrize(
    ("change", "message"),
    [
        *[(spoil(name), f"lacks the entry '{name}'") for name in ("state", "shared", "shapes", "param_groups")],
        (spoil("shared", "steps"), "'steps'"),
        (spoil("param_groups", 0, "lr"), "'lr'"),
        (spoil("state", 2, "mean", value=torch.nan), r"\['state'\]\[2\]\['mean'\]"),
        (spoil("shared", "damping", value=torch.inf), "damping"),
        (spoil("param_groups", 0, "lr", value=torch.nan), "lr"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(make, change, message, device):
    model, other = mlp(device), mlp(device)
    optimizer, writer = make(model), make(other, lr=0.02, damping=0.1)
    train(model, optimizer, range(2))
    train(other, writer, [7])
    change(state := writer.state_dict())
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(state)
    assert torch.equal(train(model, optimizer, range(2, 4)), run(make, device, 4))


@both_classes
@pytest.mark.parametrize("dtypes", [(torch.float32, torch.float64), (torch.float64, torch.float32)])
def test_the_state_follows_the_dtype(make, dtypes, device):
    model = mlp(device, dtypes[0])
    optimizer = make(model)
    train(model, optimizer, range(3))
    other = mlp(device, dtypes[1])
    other.load_state_dict(model.state_dict())
    resumed = make(other)
    resumed.load_state_dict(optimizer.state_dict())
    assert resumed.state[other[0].weight]["mean"].dtype == dtypes[1]
    assert train(other, resumed, [3]).isfinite().all() and resumed.steps == 4


def test_hooks_see_and_change_the_whole_state(device):
    model, seen = mlp(device), []
    optimizer, resumed = KFAC(model), KFAC(mlp(device))
    train(model, optimizer, range(2))
    expected = optimizer.state_dict()
    optimizer.register_state_dict_post_hook(lambda _, state: {"wrapped": state})
    resumed.register_load_state_dict_pre_hook(lambda _, state: state["wrapped"])
    resumed.register_load_state_dict_post_hook(lambda own: seen.append(own.state_dict()))
    resumed.load_state_dict(optimizer.state_dict())
    assert_identical(seen, [expected])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("how", ["by name", "full", "stateful"])
@pytest.mark.parametrize("has_stepped", [False, True])
def test_a_distributed_checkpoint_resumes_an_optimizer(name, how, has_stepped, tmp_path):
    model, data = mlp(), batch()
    optimizer = OPTIMIZERS[name](model)
    for _ in range(2):
        step(optimizer, model, *data)
    twin = mlp()
    resumed = OPTIMIZERS[name](twin)
    if has_stepped:
        step(resumed, twin, *batch(seed=5))
    twin.load_state_dict(copy.deepcopy(model.state_dict()))
    if how == "stateful":
        dcp.save({"optimizer": optimizer}, checkpoint_id=tmp_path)
        dcp.load({"optimizer": resumed}, checkpoint_id=tmp_path)
    elif how == "full":
        options = StateDictOptions(full_state_dict=True)
        saved = get_optimizer_state_dict(model, optimizer, options=options)
        set_optimizer_state_dict(twin, resumed, saved, options=options)
    else:
        dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path)
        dcp.load(saved := get_optimizer_state_dict(twin, resumed), checkpoint_id=tmp_path)
        set_optimizer_state_dict(twin, resumed, saved)
    assert_identical(resumed.state_dict(), optimizer.state_dict())
    step(optimizer, model, *data)
    step(resumed, twin, *data)
    assert torch.equal(flat(twin), flat(model))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@both_classes
def test_a_distributed_checkpoint_needs_only_the_packed_entries(make, tmp_path):
    model, twin = mlp(), mlp()
    optimizer, resumed = make(model), make(twin)
    train(model, optimizer, range(3))
    state = get_optimizer_state_dict(model, optimizer)
    state["state"] = {name: {"backjac": entry["backjac"]} for name, entry in state["state"].items()}
    dcp.save(state, checkpoint_id=tmp_path)
    dcp.load(saved := get_optimizer_state_dict(twin, resumed), checkpoint_id=tmp_path)
    set_optimizer_state_dict(twin, resumed, saved)
    assert_identical(resumed.state_dict(), optimizer.state_dict())


@pytest.fixture
def _schedules_of_version_2(monkeypatch):
    """The momentum and the periods of that release, so that a state that opens whole takes the very steps it took."""
    monkeypatch.setattr(KFAC, "_max_momentum", lambda _: 1.0)
    monkeypatch.setattr(_kronecker, "is_due_under_bounds", lambda step, _: _kronecker.is_due(step, None))


@pytest.mark.usefixtures("_schedules_of_version_2")
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_of_version_2_resumes(tmp_path):
    """``kfac_2.pt`` holds what `get_optimizer_state_dict` gave after 3 steps, and the weights then and after 3 more."""
    weights, state, expected = torch.load(Path(__file__).with_name("kfac_2.pt"), weights_only=True)
    dcp.save(state, checkpoint_id=tmp_path)
    model = mlp()
    model.load_state_dict(weights)
    optimizer = KFAC(model)
    dcp.load(saved := get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path)
    set_optimizer_state_dict(model, optimizer, saved)
    torch.testing.assert_close(train(model, optimizer, range(3, 6)), expected, rtol=1e-9, atol=1e-9)


@pytest.mark.usefixtures("_schedules_of_version_2")
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_of_version_2_resumes_a_stateful_optimizer(tmp_path):
    weights, state, expected = torch.load(Path(__file__).with_name("kfac_2.pt"), weights_only=True)
    state["state"] = dict(enumerate(state["state"].values()))
    state["param_groups"][0]["params"] = list(state["state"])
    dcp.save({"optimizer": state}, checkpoint_id=tmp_path)
    model = mlp()
    model.load_state_dict(weights)
    dcp.load({"optimizer": (optimizer := KFAC(model))}, checkpoint_id=tmp_path)
    torch.testing.assert_close(train(model, optimizer, range(3, 6)), expected, rtol=1e-9, atol=1e-9)


@both_classes
def test_a_state_can_be_read_and_edited(make, tmp_path):
    model = mlp()
    optimizer, parameters = make(model), list(model.parameters())
    train(model, optimizer, range(3))
    torch.save(optimizer.state_dict(), tmp_path / "state")
    saved = torch.load(tmp_path / "state", weights_only=True)
    assert torch.equal(saved["state"][0]["mean"], optimizer.state[parameters[0]]["mean"])
    saved["state"][0]["mean"] = torch.ones_like(parameters[0])
    del saved["state"][1]["mean"]
    saved["shared"]["damping"] = 0.5
    optimizer.load_state_dict(saved)
    assert (optimizer.state[parameters[0]]["mean"] == 1).all() and "mean" not in optimizer.state[parameters[1]]
    assert optimizer.damping == 0.5
    saved["state"][0]["mean"].fill_(torch.nan)
    with pytest.raises(ValueError, match="NaN"):
        optimizer.load_state_dict(saved)


@both_classes
def test_a_state_asks_for_its_likelihood(make):
    likelihood = lambda logits: Categorical(logits=logits)  # noqa: E731
    state = make(mlp(), likelihood=likelihood).state_dict()
    with pytest.raises(ValueError, match="likelihood=...\\) again"):
        make(mlp()).load_state_dict(state)
    make(mlp(), likelihood=likelihood).load_state_dict(state)


@pytest.mark.parametrize("make", [KFAC, DiagonalNewton, HessianFree])
def test_a_grad_scaler_may_not_pass_a_closure_on(make):
    """Accelerate passes it by position, which the scaler's own check misses."""
    model, scaler, (x, y) = mlp(dtype=torch.float32), torch.amp.GradScaler("cpu"), batch(dtype=torch.float32)
    optimizer, before = make(model), flat(model)
    scaler.scale(F.cross_entropy(model(x), y)).backward()
    with pytest.raises(UnsupportedError, match="cannot serve a closure"):
        scaler.step(optimizer, lambda: F.cross_entropy(model(x), y))
    assert torch.equal(flat(model), before)
    if make is not HessianFree:  # the remedy works at once
        scaler.step(optimizer)
        plain = mlp(dtype=torch.float32)
        torch.testing.assert_close(flat(model), train(plain, make(plain), [0]), rtol=1e-4, atol=1e-5)


def test_diagonal_newton_keeps_earlier_micro_batches_beside_an_attached_loss(device):
    model, twin = mlp(device), mlp(device)
    optimizer, (first, second) = DiagonalNewton(model), micro_batches(model, 0)
    first().backward()
    optimizer.step(lambda: ((loss := second()).backward(), loss)[1])
    sum(loss() for loss in micro_batches(twin, 0)).backward()
    torch.testing.assert_close(model[0].weight.grad, twin[0].weight.grad)
