import copy
import io
import itertools
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from backjac.errors import BackjacError, NondeterminismError
from backjac.optim import LevenbergMarquardt, SkippedStepWarning
from test.optim.training import Centre, batch, flat, mlp

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def vector(device):
    return lambda *values: torch.tensor(values, dtype=torch.float64, device=device)


def solve(parameters, closure, steps=200, **options):
    optimizer = LevenbergMarquardt(parameters, **options)
    for _ in range(steps):
        optimizer.step(closure)
        if optimizer.converged:
            return optimizer
    raise AssertionError("It did not converge.")


def rosenbrock(b):
    return torch.stack([10 * (b[1] - b[0] ** 2), 1 - b[0]])


def fit(model, optimizer, steps, size=30):
    like = next(model.parameters())
    for step in steps:
        x, _ = batch(like.device, size, step, like.dtype)
        optimizer.step(lambda x=x: model(x) - x[:, :3].sin())
    return flat(model)


@pytest.mark.parametrize("scaling", ["auto", "entry", "tensor", "none"])
def test_rosenbrock(scaling, vector):
    b = vector(-1.2, 1).requires_grad_()
    optimizer = solve([b], lambda: rosenbrock(b), 50, scaling=scaling)
    torch.testing.assert_close(b.detach(), vector(1, 1), rtol=0, atol=1e-14)
    assert not optimizer.accepted and b.grad is None


@pytest.mark.parametrize("lr", [1.0, 0.25])
@pytest.mark.parametrize(("rows", "space"), [(30, "parameter"), (3, "sample")])
def test_one_step_is_the_damped_solution(rows, space, lr, device):
    matrix, target, b = (torch.randn(*shape, dtype=torch.float64).to(device) for shape in [(rows, 5), (rows,), (5,)])
    start, residual = b.clone(), matrix @ b - target
    optimizer = LevenbergMarquardt([b.requires_grad_()], lr, damping=0.3)
    loss = optimizer.step(lambda: matrix @ b - target)
    squares = matrix.square().sum(0)
    scales = squares if space == "parameter" else squares.mean().expand(5)
    expected = start - lr * torch.linalg.solve(matrix.T @ matrix + 0.3 * scales.diag(), matrix.T @ residual)
    torch.testing.assert_close(b.detach(), expected)
    torch.testing.assert_close(loss, residual.square().sum() / 2)
    assert optimizer.loss == pytest.approx(float((matrix @ expected - target).square().sum() / 2))
    assert optimizer.reduction_ratio == pytest.approx(1) and optimizer.damping < 0.3
    assert (optimizer.space, optimizer.steps, optimizer.accepted, optimizer.rejections) == (space, 1, True, 0)


def test_a_parameter_does_not_evaporate(vector):
    """NIST's BoxBOD, from its far start, with its certified values."""
    x, y, b = vector(1, 2, 3, 5, 7, 10), vector(109, 149, 149, 191, 213, 224), vector(1, 1).requires_grad_()
    solve([b], lambda: b[0] * (1 - torch.exp(-b[1] * x)) - y)
    torch.testing.assert_close(b.detach(), vector(2.1380940889e02, 5.4723748542e-01), rtol=1e-10, atol=0)


def test_a_condition_number_beyond_the_normal_equations(device):
    matrix = torch.vander(torch.linspace(0, 1, 40, dtype=torch.float64, device=device), 15)
    assert torch.linalg.cond(matrix) > 1e10
    b = torch.zeros_like(matrix[0], requires_grad=True)
    solve([b], lambda: matrix @ b - matrix.sum(1))
    assert (b - 1).abs().max() < 1e-4


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_redundant_and_idle_parameters_stay_put(dtype, device):
    x, y = torch.randn(2, 50).to(device, dtype)
    b, unused = x.new_zeros(3).requires_grad_(), x.new_ones(2).requires_grad_()
    solve([b, unused], lambda: b[0] * x + b[1] * x / 3 - y)
    slope = x @ y / (x @ x)
    torch.testing.assert_close(b.detach(), slope * x.new_tensor([0.5, 1.5, 0]), rtol=1e-3, atol=0)
    assert unused.tolist() == [1, 1]


def test_units_do_not_matter(vector):
    units, b = vector(2.0**-30, 2.0**40), vector(-1.2, 1).requires_grad_()
    c = (b.detach() * units).requires_grad_()
    plain, scaled = LevenbergMarquardt([b]), LevenbergMarquardt([c])
    for _ in range(5):
        plain.step(lambda: rosenbrock(b))
        scaled.step(lambda: 2.0**-50 * rosenbrock(c / units))
    torch.testing.assert_close(c / units, b)


def test_too_much_damping_is_no_convergence(vector):
    b = vector(3).requires_grad_()
    solve([b], lambda: b - 1, damping=1e25)
    assert b.item() == pytest.approx(1, abs=1e-14)


def test_a_differential_equation(device):
    net = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1)).to(device, torch.float64)
    t = torch.linspace(0, 1, 30, dtype=torch.float64, device=device)[:, None].requires_grad_()

    def residual():
        u = net(t)
        return torch.cat([torch.autograd.grad(u.sum(), t, create_graph=True)[0] + u, net(t[:1]) - 1])

    optimizer = LevenbergMarquardt(net.parameters())
    losses = [float(optimizer.step(residual)) for _ in range(30)]
    assert losses == sorted(losses, reverse=True)
    assert (net(t) - (-t).exp()).abs().max() < 1e-6


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_wide_network_interpolates(dtype, device):
    net = nn.Sequential(nn.Linear(4, 40), nn.Tanh(), nn.Linear(40, 3)).to(device, dtype)
    x, _ = batch(device, 20, dtype=dtype)
    optimizer = solve(net.parameters(), lambda: net(x) - x[:, :3].sin(), 60)
    assert optimizer.space == "sample" and (net(x) - x[:, :3].sin()).abs().max() < 1000 * torch.finfo(dtype).eps


def test_complex_and_scalar_residuals(vector):
    b = vector(1, 1).requires_grad_()
    solve([b], lambda: (torch.complex(b[0], b[1]) ** 2 - (3 + 4j)).conj())
    torch.testing.assert_close(b.detach(), vector(2, 1))
    c = vector(1)[0].requires_grad_()
    solve([c], lambda: c**2 - 2)
    assert c.item() == pytest.approx(math.sqrt(2), abs=1e-14)


def test_trials_that_are_not_finite_are_rejected(vector):
    b = vector(10).requires_grad_()
    optimizer = LevenbergMarquardt([b])
    optimizer.step(lambda: b.log())
    assert optimizer.accepted and optimizer.rejections and 0 < b.item() < 10


@pytest.mark.parametrize(
    ("residual", "cause"), [(lambda b: b / 0, "the residual"), (lambda b: (b - b.detach()).sqrt() + 1, "the Jacobian")]
)
@pytest.mark.parametrize("size", [5, 30])
def test_values_that_are_not_finite_change_nothing(residual, cause, size, device):
    model = mlp(device)
    optimizer = LevenbergMarquardt(model.parameters())
    before, state = fit(model, optimizer, range(2), size), optimizer.state_dict()
    with pytest.warns(SkippedStepWarning, match=cause):
        optimizer.step(lambda: residual(model(batch(device, size)[0])))
    assert torch.equal(flat(model), before) and not optimizer.accepted and not optimizer.converged
    torch.testing.assert_close(optimizer.state_dict()["state"], state["state"], rtol=0, atol=0)
    assert optimizer.damping == state["shared"]["damping"]


def test_failed_factorisations(vector):
    b = vector(3, 4).requires_grad_()
    optimizer = LevenbergMarquardt([b])
    with mock.patch("torch.linalg.cholesky_ex", lambda matrix: (matrix, torch.ones(()))):
        with (
            mock.patch("torch.linalg.svd", side_effect=torch.linalg.LinAlgError),
            pytest.warns(SkippedStepWarning, match="no damping"),
        ):
            optimizer.step(lambda: b)
        assert b.tolist() == [3, 4] and optimizer.damping == 1e-2
        optimizer.step(lambda: b)
    torch.testing.assert_close(b.detach(), vector(3, 4) / 101)


def test_an_error_in_a_trial_restores_the_parameters(vector):
    b = vector(3, 4).requires_grad_()
    with pytest.raises(KeyboardInterrupt):
        LevenbergMarquardt([b]).step(mock.Mock(side_effect=[b * 2, KeyboardInterrupt]))
    assert b.tolist() == [3, 4]


def test_trials_see_the_same_random_numbers(vector):
    b, masks = vector(*range(1, 21)).requires_grad_(), []

    def residual():
        masks.append(F.dropout(torch.ones_like(b)))
        return masks[-1] * b

    optimizer = LevenbergMarquardt([b])
    optimizer.step(residual)
    assert len(masks) > 1 and all(torch.equal(mask, masks[0]) for mask in masks)
    optimizer.step(residual)
    assert not torch.equal(masks[-1], masks[0])


@pytest.mark.parametrize("size", [8, 30])
def test_autocast(size, device):
    model = mlp(device, torch.float32)
    optimizer = LevenbergMarquardt(model.parameters())
    x, _ = batch(device, size, dtype=torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        losses = [optimizer.step(lambda: model(x) - x[:, :3]) for _ in range(10)]
    assert losses[-1] < losses[0] / 30


def test_checkpointed_layers_are_fitted_or_refused(device):
    model, plain, x = mlp(device), mlp(device), batch(device, 30)[0].requires_grad_()
    LevenbergMarquardt(model.parameters()).step(lambda: model[1:](checkpoint(model[0], x, use_reentrant=False)))
    LevenbergMarquardt(plain.parameters()).step(lambda: plain(x))
    torch.testing.assert_close(flat(model), flat(plain))
    with pytest.raises(BackjacError, match="use_reentrant"):
        LevenbergMarquardt(model.parameters()).step(lambda: model[1:](checkpoint(model[0], x, use_reentrant=True)))


def test_groups_and_schedulers(vector):
    fast, slow, fixed, frozen = *(vector(1).requires_grad_() for _ in range(3)), vector(1)
    groups = [{"params": [fast, frozen]}, {"params": [slow], "lr": 0.25}, {"params": [fixed], "lr": 0}]
    optimizer = LevenbergMarquardt(groups, damping=1.0)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.0 if step else 0.5)
    for _ in range(2):
        optimizer.step(lambda: torch.cat([fast, slow, fixed, frozen]))
        assert [fast.item(), slow.item(), fixed.item(), frozen.item()] == pytest.approx([0.75, 0.9, 1, 1])
        scheduler.step()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("sizes", [(30, 30), (8, 8), (30, 8)])
def test_resuming_is_exact(sizes, dtype, device):
    model = mlp(device, dtype)
    optimizer = LevenbergMarquardt(model.parameters(), scaling="entry")
    fit(model, optimizer, range(3), sizes[0])
    file, twin = io.BytesIO(), copy.deepcopy(model)
    torch.save(optimizer.state_dict(), file)
    resumed = LevenbergMarquardt(twin.parameters())
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(fit(model, optimizer, range(3, 6), sizes[1]), fit(twin, resumed, range(3, 6), sizes[1]))


@pytest.mark.parametrize(
    "options", [{"lr": -1}, {"lr": 2}, {"damping": 0}, {"damping": math.nan}, {"scaling": "jac"}], ids=str
)
def test_bad_hyperparameters(options, vector):
    (name,) = options
    with pytest.raises(ValueError, match=name):
        LevenbergMarquardt([vector(1)], **options)
    with pytest.raises(ValueError, match=name):
        LevenbergMarquardt([{"params": [vector(1)], **options}])


def test_bad_use(vector):
    b = vector(1, 2).requires_grad_()
    optimizer = LevenbergMarquardt([b])
    optimizer.damping = 2
    assert optimizer.damping == 2
    with pytest.raises(ValueError, match="real"):
        optimizer.add_param_group({"params": [vector(1) * 1j]})
    for closure, error, message in [
        (None, TypeError, "needs a closure"),
        (lambda: [b, b], TypeError, "torch.cat"),
        (lambda: b[:0], ValueError, "empty"),
        (lambda: b.detach(), ValueError, "not computed from"),
        (lambda: vector(1).requires_grad_(), ValueError, "not computed from"),
        (lambda: b[b >= 1], ValueError, "had shape"),
    ]:
        with pytest.raises(error, match=message):
            optimizer.step(closure)
    assert b.tolist() == [1, 2] and len(optimizer.param_groups) == 1


def test_a_closure_that_changes_is_no_convergence(vector):
    b, calls = vector(1, 2).requires_grad_(), itertools.count()
    optimizer = LevenbergMarquardt([b])
    with pytest.raises(NondeterminismError, match="another result"):
        optimizer.step(lambda: b + 100 * next(calls))
    assert not optimizer.converged and b.tolist() == [1, 2]


@pytest.mark.parametrize("call", ["module", "forward", "a part first", "compiled"])
@pytest.mark.parametrize("layer", [lambda: nn.BatchNorm1d(4), lambda: nn.utils.spectral_norm(nn.Linear(4, 4)), Centre])
def test_trials_start_from_the_buffers_of_the_first_call_and_leave_none(layer, call, device):
    model, (x, _) = nn.Sequential(layer(), mlp()).to(device, torch.float64), batch(device)
    untouched, calls = copy.deepcopy(model), []
    run = {
        "module": lambda each: each(x),
        "forward": lambda each: each.forward(x),
        "a part first": lambda each: each[0](x).detach()[:, :3] * 0 + each(x),
        "compiled": lambda each: (torch.compile(each, backend="eager") if each is model else each)(x),
    }[call]

    def closure():
        calls.append((flat(model), run(model)))
        return calls[-1][1] - x[:, :3]

    (optimizer := LevenbergMarquardt(model.parameters())).step(closure)
    assert optimizer.accepted
    for values, output in reversed(calls):
        twin = copy.deepcopy(untouched)
        nn.utils.vector_to_parameters(values, twin.parameters())
        torch.testing.assert_close(output, run(twin))
    torch.testing.assert_close(list(model.buffers()), list(twin.buffers()))


def test_a_closure_that_draws_its_batch_is_refused(device):
    model, batches = mlp(device), (batch(device, seed=seed)[0] for seed in itertools.count())
    with pytest.raises(NondeterminismError, match="Draw the batch outside"):
        solve(model.parameters(), lambda: model(x := next(batches)) - x[:, :3], steps=3)


def test_a_closure_for_another_optimizer_is_explained(vector):
    b = vector(1, 2).requires_grad_()

    def closure():
        loss = b.square().sum()
        loss.backward()
        return loss

    with pytest.raises(BackjacError, match="the residual, not a loss"):
        LevenbergMarquardt([b]).step(closure)
