"""The sampling, the noise and the budget."""

import copy
import io
import json
import math
import random

import pytest
import torch
from opacus.accountants import PRVAccountant
from scipy import stats
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.flop_counter import FlopCounterMode

import backjac
from backjac.errors import UnsupportedError
from backjac.extensions import ClippedGradSum
from backjac.privacy import PrivateTraining, Step
from test.privacy.common import classify, mlp, points, private
from test.reference.private import flat


def total(model, x):
    return model(x).sum()


def gradients(model, training):
    return torch.stack([flat(p.grad for p in model.parameters()) for _ in training])


def noise_of(steps=1, state=None, dtype=torch.float32, **options):
    """The samples have no gradient, so each step is its noise: here with a deviation of 3 * 2 / 4."""
    model = nn.Linear(200, 100, bias=False, dtype=dtype)
    settings = {"batch_size": 4, "steps": steps, "max_norm": 2.0, "noise_multiplier": 3.0} | options
    training = private(model, total, torch.zeros(12, 200, dtype=dtype), 0.0, **settings)
    if state:
        training.load_state_dict(state)
    return gradients(model, training), training


@pytest.mark.parametrize("options", [{}, {"micro_batch_size": 1}, {"micro_batch_size": 2}, {"dtype": torch.bfloat16}])
def test_noise_has_the_stated_deviation(options):
    noise, _ = noise_of(3, **options)
    assert noise.std(1).tolist() == pytest.approx([1.5] * 3, rel=0.02)
    assert stats.kstest(noise.flatten() / 1.5, "norm").statistic < 0.01
    assert (noise.corrcoef() - torch.eye(3)).abs().max() < 0.03


def test_only_a_generator_of_ones_own_makes_the_noise_repeat():
    def run(**options):
        torch.manual_seed(0), random.seed(0)
        return noise_of(**options)[0]

    assert torch.equal(run(), run())  # the helper passes one
    assert not torch.equal(run(generator=None), run(generator=None))
    with pytest.raises(ValueError, match="predictable"):
        run(generator=torch.manual_seed(0))


def test_the_global_generators_show_nothing_of_the_batches():
    training = private(mlp(nn.Dropout()), classify, points(), batch_size=6, steps=2)
    before = torch.get_rng_state()
    list(training)
    assert torch.equal(before, torch.get_rng_state())


def test_items_are_drawn_independently():
    """Item n has the n-th unit vector as its gradient. The sum is divided by the expected size, not the actual one."""
    model, steps = nn.Linear(12, 1, bias=False), 400
    drawn = 2 * gradients(model, private(model, total, torch.eye(12), batch_size=2, steps=steps, micro_batch_size=1))
    assert set(drawn.flatten().tolist()) == {0, 1}
    observed = drawn.sum(1).long().clamp(max=5).bincount()
    expected = [*stats.binom.pmf(range(5), 12, 1 / 6), stats.binom.sf(4, 12, 1 / 6)]
    assert stats.chisquare(observed, [steps * each for each in expected]).pvalue > 0.01
    assert stats.chisquare(drawn.sum(0)).pvalue > 0.01
    assert (drawn.T.corrcoef() - torch.eye(12)).abs().max() < 0.2


def test_an_empty_batch_makes_its_noisy_step():
    noise, _ = noise_of(12, batch_size=1, non_private_loss=True)
    assert noise.std(1).tolist() == pytest.approx([6.0] * 12, rel=0.03)
    steps = list(private(mlp(), classify, points(), batch_size=1, steps=12, non_private_loss=True))
    assert any(math.isnan(step.non_private_loss) for step in steps)


@pytest.mark.parametrize("scale", [1.0, 1e4, 1e200, math.nan])
def test_a_canary_moves_a_step_by_no_more_than_its_bound(scale):
    model, (x, y) = mlp(), points().tensors
    x[0] *= scale

    def clipped_sum(data):
        return len(data) * gradients(model, private(model, classify, data, 0.0, max_norm=0.1, micro_batch_size=5))

    assert (clipped_sum(TensorDataset(x, y)) - clipped_sum(TensorDataset(x[1:], y[1:]))).norm() <= 0.1 * (1 + 1e-9)


def test_a_step_holds_the_loss_only_by_that_name():
    model, data = mlp(), points()
    assert list(private(model, classify, data, 0.0, steps=2)) == [Step(1, None), Step(2, None)]
    (step,) = private(model, classify, data, 0.0, non_private_loss=True, micro_batch_size=5)
    assert step.non_private_loss == pytest.approx(classify(model, data.tensors).item())


def after(runs, **options):
    """Without taking the steps."""
    training = private(mlp(), classify, points(100), **{"batch_size": 1, "steps": 1} | options)
    training.load_state_dict({"format": 1, "runs": runs})
    return training


@pytest.mark.parametrize("runs", [[(0.01, 1.0, 500)], [(0.002, 2.0, 100)], [(0.2, 0.8, 30), (1.0, 5.0, 3)]])
@pytest.mark.filterwarnings("ignore:Optimal order", "ignore::RuntimeWarning")
def test_epsilon_is_that_of_opacus(runs):
    theirs = PRVAccountant()
    theirs.history = [(noise, rate, steps) for rate, noise, steps in runs]
    assert after(runs).epsilon(1e-5) == pytest.approx(theirs.get_epsilon(1e-5), rel=0.02)


def test_epsilon_of_full_batches_is_that_of_one_gaussian():
    """Balle and Wang (2018) give its δ in closed form."""
    epsilon, mu = after([(1.0, 4.0, 9)]).epsilon(1e-5), 3 / 4
    delta = stats.norm.cdf(mu / 2 - epsilon / mu) - math.exp(epsilon) * stats.norm.cdf(-mu / 2 - epsilon / mu)
    assert 0.8e-5 < delta <= 1e-5


def test_epsilon_at_the_ends():
    assert after([]).epsilon() == 0 and after([(0.1, 0.0, 1)]).epsilon() == math.inf
    assert 200 < after([(0.5, 0.05, 10)]).epsilon(1e-5) < math.inf
    with pytest.raises(ValueError, match="delta="):
        after([(0.1, 1.0, 1)]).epsilon()


BUDGET = {"epsilon": 1.0, "delta": 1e-3, "noise_multiplier": None}


def test_a_run_spends_its_budget_once():
    training = private(mlp(), classify, points(), batch_size=3, steps=4, **BUDGET)
    next(iter(training))
    early, spent = training.state_dict(), training.epsilon()
    assert [step.number for step in training] == [2, 3, 4]
    training.load_state_dict(early)
    assert not list(training) and 0 < spent < 0.995 <= training.epsilon() <= 1


def test_a_resumed_run_keeps_the_budget_and_draws_new_noise():
    whole, _ = noise_of(4)
    _, first = noise_of(2)
    state = json.loads(json.dumps(first.state_dict()))
    (again, second), (once_more, _) = noise_of(4, state), noise_of(4, state)
    assert second.state_dict()["runs"] == [[1 / 3, 3.0, 4]]
    assert (torch.cat([whole, again, once_more]).corrcoef() - torch.eye(8)).abs().max() < 0.03


def test_other_settings_share_what_is_left():
    training = after([(0.1, 2.0, 10)], steps=13, batch_size=20, **BUDGET)
    assert len(list(training)) == 3 and 0.995 <= training.epsilon() <= 1
    with pytest.raises(ValueError, match="leaves nothing"):
        after(training.state_dict()["runs"], steps=14, **BUDGET)
    with pytest.raises(ValueError, match="another run"):
        training.load_state_dict({"format": 1, "runs": [(0.5, 1.0, 1)]})


def test_progress_shows_epsilon(capsys):
    list(private(mlp(), classify, points(), batch_size=3, steps=4, progress=True, **BUDGET))
    assert "Private steps, ε = 0.00 after 0: 0 of 4" in capsys.readouterr().err


def test_the_model_is_left_as_it_was():
    model = mlp()
    list(private(model, classify, points()))
    torch.save(model, stored := io.BytesIO())
    assert b"backjac" not in stored.getvalue()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"epsilon": 1.0}, ValueError, "either"),
        ({"noise_multiplier": None}, ValueError, "either"),
        ({"noise_multiplier": None, "epsilon": 1.0}, ValueError, "needs delta"),
        ({"noise_multiplier": -1.0}, ValueError, "noise_multiplier"),
        ({"delta": 1.0}, ValueError, "between 0 and 1"),
        ({"max_norm": math.inf}, ValueError, "finite"),
        ({"max_norm": [1.0]}, TypeError, "a number"),
        ({"batch_size": 13}, ValueError, "only 12 items"),
        ({"steps": 2.5}, ValueError, "integer"),
        ({"generator": 3}, TypeError, "torch.Generator"),
        ({"dataset": DataLoader([1])}, TypeError, "its .dataset"),
        ({"dataset": []}, ValueError, "empty"),
        ({"loss": nn.MSELoss()}, TypeError, "calls the model"),
        ({"loss": lambda batch: {}}, TypeError, "must return a tensor"),
        ({"loss": lambda batch: batch[0].sum()}, ValueError, "no gradient"),
        ({"optimizer": lambda model: torch.optim.LBFGS(model.parameters())}, UnsupportedError, "LBFGS"),
        ({"optimizer": backjac.optim.KFAC}, UnsupportedError, "KFAC"),
    ],
)
def test_wrong_arguments(options, error, message):
    model = mlp()
    settings = {"dataset": points(), "loss": lambda batch: classify(model, batch), "batch_size": 4, "steps": 1}
    settings |= {"max_norm": 1.0, "noise_multiplier": 1.0} | options
    optimizer = settings.pop("optimizer", lambda model: torch.optim.SGD(model.parameters()))(model)
    with pytest.raises(error, match=message):
        list(PrivateTraining(model, optimizer, **settings))


def test_a_step_costs_what_the_clipped_sum_does_without_the_plain_gradient():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 8))
        x, twin = torch.randn(32, 20, 64), backjac.extend(copy.deepcopy(model))

    def flops(work):
        with FlopCounterMode(display=False) as counter:
            work()
        return counter.get_total_flops()

    gradient = flops(lambda: twin(x).square().sum().backward())
    with backjac.extract(ClippedGradSum(1.0)):
        clipped = flops(lambda: twin(x).square().sum().backward())
    step = flops(lambda: list(private(model, lambda model, x: model(x).square().mean(), x, noise_multiplier=1.0)))
    of_weights = 2 * 32 * 20 * (64 * 256 + 256 * 8)
    assert step <= clipped - of_weights + 0.1 * gradient
