"""DiagHessian, BatchDiagHessian and DiagHessianMC, around the backward pass."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import backjac
from backjac.engine.graph import linearization
from backjac.engine.second_order import diagonal, entries
from backjac.errors import CoupledSamplesError, MemoryLimitError, NonFiniteError, SlowPathWarning, UnsupportedError
from backjac.extensions import BatchDiagHessian, DiagGGNExact, DiagHessian, DiagHessianMC
from test import reference
from test.checks import assert_same, extracted, plain_mlp, randn, relative_error, stored
from test.reference import diagonals, hessian_blocks
from test.zoo import Net
from test.zoo.graphs import OpaqueCube

L = nn.Linear

#: One model for each way of finding the diagonal, all from [N, 3] to [N, 4].
MODELS = {
    "piecewise_linear": lambda: nn.Sequential(L(3, 5), nn.ReLU(), L(5, 4)),
    "entrywise": lambda: nn.Sequential(L(3, 5), nn.Tanh(), L(5, 6), nn.ELU(), L(6, 4), nn.Sigmoid()),
    "normalised": lambda: nn.Sequential(L(3, 5), nn.LayerNorm(5), nn.Tanh(), L(5, 4)),
    "used_twice": lambda: Net(lambda m, x: m.b(m.a(m.a(x).tanh())), a=L(3, 3), b=L(3, 4)),
    "used_twice_with_nothing_between": lambda: Net(lambda m, x: m.b(m.a(m.a(x))), a=L(3, 3), b=L(3, 4)),
    "used_side_by_side": lambda: Net(lambda m, x: m.a(x).sin() + m.a(x.flip(1)).cos(), a=L(3, 4)),
    "curved_weight": lambda: Net(lambda m, x: F.linear(x, m.a.weight.exp(), m.a.bias).tanh(), a=L(3, 4)),
    "complex_inside": lambda: Net(lambda m, x: torch.fft.fft(m.a(x)).abs(), a=L(3, 4)),
    "gated": lambda: Net(lambda m, x: m.b(m.a(x) * m.a(x).sigmoid()), a=L(3, 2), b=L(2, 4)),
}


@pytest.fixture(params=MODELS)
def model(request, device):
    return MODELS[request.param]().to(device, torch.float64)


@pytest.fixture
def data(device):
    return randn(device, 5, 3), torch.tensor([0, 3, 1, 1, 2], device=device)


def exact(model, scalar):
    return diagonals(model, hessian_blocks(model, scalar))


def exact_by_sample(model, shares):
    rows = [exact(model, share) for share in shares]
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}


def check_both(model, shares, penalty=lambda: 0):
    """The scalar is ``shares().sum() + penalty()``."""
    expected, by_sample = exact(model, shares().sum() + penalty()), exact_by_sample(model, shares())
    assert_same(extracted(model, lambda: shares().sum() + penalty(), DiagHessian()), expected)
    assert_same(extracted(model, lambda: shares().sum() + penalty(), BatchDiagHessian()), by_sample)


@pytest.mark.parametrize("samples", [1, 5])
def test_every_entry(model, data, samples):
    x, y = (part[:samples] for part in data)
    check_both(model, lambda: 3 * F.cross_entropy(model(x), y, reduction="none"))


LOSSES = {
    "linear": lambda f, y: f[:, 0],
    "indefinite": lambda f, y: f.sin().sum(1),
    "indefinite_and_dense": lambda f, y: f[:, 0] * f[:, 1] + f.logsumexp(1),
    "two_terms": lambda f, y: F.cross_entropy(f, y, reduction="none") + 0.3 * f[:, 1],
}


@pytest.mark.parametrize("loss", LOSSES)
def test_any_loss(model, data, loss):
    check_both(model, lambda: LOSSES[loss](model(data[0]), data[1]))


def test_two_forward_passes(model, data):
    x, y = data
    check_both(
        model, lambda: F.cross_entropy(model(x), y, reduction="none") + (model(x) - model(2 * x)).square().sum(1)
    )


@pytest.mark.parametrize(
    "glue", [torch.tanh, lambda f: f.softmax(1), lambda f: f.T.sin().T], ids=["tanh", "softmax", "T"]
)
def test_glue_before_an_extended_loss(model, data, glue):
    x, target, loss = data[0], randn(data[0].device, 5, 4), nn.MSELoss(reduction="sum")
    by_sample = exact_by_sample(model, (glue(model(x)) - target).square().sum(1))
    backjac.extend(loss)
    assert_same(extracted(model, lambda: loss(glue(model(x)), target), BatchDiagHessian()), by_sample)


def test_a_second_output_that_enters_linearly(data, device):
    model = Net(lambda m, x: (m.b(hidden := m.a(x).tanh()), hidden.square()), a=L(3, 5), b=L(5, 4))
    model.to(device, torch.float64)

    def shares():
        logits, hidden = model(data[0])
        return F.cross_entropy(logits, data[1], reduction="none") + hidden.sum(1)

    check_both(model, shares)


PENALTIES = {
    "squares": lambda p: p.square().sum(),
    "squared_norm": lambda p: p.norm() ** 2,
    "norm": lambda p: p.norm(),
    "sum": lambda p: p.sum(),
    "two_entries": lambda p: (p.flatten()[0] + p.flatten()[1]) ** 2,
}


@pytest.mark.parametrize("penalty", PENALTIES)
def test_a_penalty_enters_the_sum_but_no_sample(data, penalty, device):
    model, (x, y) = plain_mlp(device), data
    check_both(
        model,
        lambda: F.cross_entropy(model(x), y, reduction="none"),
        lambda: 0.3 * sum(map(PENALTIES[penalty], model.parameters())),
    )


def test_small_chunks(model, data, monkeypatch):
    for module in (linearization, entries):
        monkeypatch.setattr(module, "working_bytes", lambda device: 600)
    check_both(
        model,
        lambda: F.cross_entropy(model(data[0]), data[1], reduction="none"),
        lambda: sum((p + 1).norm() for p in model.parameters()),
    )


def test_under_relus_it_is_the_ggn_diagonal(data, device):
    model, (x, y) = plain_mlp(device, activation=nn.ReLU), data
    found = [extracted(model, lambda: F.cross_entropy(model(x), y), each()) for each in (DiagHessian, DiagGGNExact)]
    assert_same(*found)


def test_dropout_in_training(data, device):
    model, (x, y) = backjac.extend(nn.Sequential(L(3, 8), nn.Dropout(0.4), nn.Tanh(), L(8, 4)).to(data[0])), data
    loss = F.cross_entropy(model(x), y)
    expected = exact(model, loss)
    assert_same(extracted(model, lambda: loss, DiagHessian()), expected)


@pytest.mark.parametrize("inner", ["attention", "lstm", "weight_norm"])
def test_fused_float32_kernels(inner, device):
    build = {
        "attention": lambda: Net(lambda m, x: F.scaled_dot_product_attention(*[m.a(x)[:, None]] * 3), a=L(4, 8)),
        "lstm": lambda: Net(lambda m, x: m.a(x)[0], a=nn.LSTM(4, 2, batch_first=True)),
        "weight_norm": lambda: nn.utils.parametrizations.weight_norm(L(4, 2)),
    }
    model, x = build[inner]().to(device, torch.float64), randn(device, 2, 3, 4)
    with reference.twice_differentiable(model), torch.backends.cudnn.flags(enabled=False):
        expected = exact(model, model(x).square().sum())
    found = extracted(model.float(), lambda: model(x.float()).square().sum(), DiagHessian())
    assert relative_error(found, expected) < 1e-4


@pytest.mark.parametrize("extension", [DiagHessian, BatchDiagHessian])
def test_micro_batches(model, data, extension):
    (x, y), extension = data, extension()
    whole = extracted(model, lambda: F.cross_entropy(model(x), y), extension)
    model.zero_grad()
    with backjac.extract(extension, accumulate=True):
        for part in (slice(2), slice(2, 5)):
            (F.cross_entropy(model(x[part]), y[part], reduction="sum") / 5).backward()
    assert_same(stored(model, extension), whole)


@pytest.mark.parametrize("name", ["entrywise", "normalised"])
def test_nan_stays_in_its_sample(name, data):
    model, (x, y) = MODELS[name]().to(data[0]), data
    clean = exact_by_sample(model, F.cross_entropy(model(x), y, reduction="none"))
    x[2, 0] = torch.nan
    for key, value in extracted(
        model, lambda: F.cross_entropy(model(x), y, reduction="sum"), BatchDiagHessian()
    ).items():
        assert value[2].isnan().any()
        assert_same(value[[0, 1, 3, 4]], clean[key][[0, 1, 3, 4]])


def test_nan_is_refused_where_it_would_spread(data):
    model, (x, y) = MODELS["used_twice"]().to(data[0]), data
    x[2, 0] = torch.nan
    with pytest.raises(NonFiniteError, match="a.weight"):
        extracted(model, lambda: F.cross_entropy(model(x), y), BatchDiagHessian())


@pytest.mark.parametrize("extension", [DiagHessian, BatchDiagHessian])
def test_coupled_samples_are_refused(extension, data, device):
    x, y = data
    normalised, plain = nn.Sequential(L(3, 4), nn.BatchNorm1d(4)).to(x), plain_mlp(device)
    with pytest.raises(CoupledSamplesError, match="BatchNorm"):
        extracted(normalised, lambda: F.cross_entropy(normalised(x), y), extension())
    with pytest.raises(CoupledSamplesError, match="loss couples"):
        extracted(plain, lambda: plain(x).mean(0).square().sum(), extension())
    assert all(p.grad is None for p in [*normalised.parameters(), *plain.parameters()])


def test_a_result_that_cannot_fit_is_refused(data, device):
    model = plain_mlp(device)
    backjac.set_memory_limit(1000)
    try:
        with pytest.raises(MemoryLimitError, match="Ask for DiagHessian"):
            extracted(model, lambda: F.cross_entropy(model(data[0]), data[1]), BatchDiagHessian())
    finally:
        backjac.set_memory_limit(None)


@pytest.mark.parametrize(
    ("name", "penalty", "warning"),
    [
        ("entrywise", "squares", None),
        ("entrywise", "squared_norm", None),
        ("entrywise", "norm", "penalty on"),
        ("used_twice", "sum", "a.weight.*DiagHessianMC"),
        ("normalised", "sum", "0.weight.*DiagHessianMC"),
    ],
)
def test_only_many_products_draw_a_warning(name, penalty, warning, data, monkeypatch):
    monkeypatch.setattr(diagonal, "MANY_PRODUCTS", 4)
    model, (x, y) = MODELS[name]().to(data[0]), data
    with pytest.warns(SlowPathWarning, match=warning) if warning else warnings.catch_warnings():
        if not warning:
            warnings.simplefilter("error", SlowPathWarning)
        scalar = lambda: F.cross_entropy(model(x), y) + sum(map(PENALTIES[penalty], model.parameters()))  # noqa: E731
        extracted(model, scalar, DiagHessian())


@pytest.mark.parametrize("name", ["entrywise", "normalised", "used_twice"])
def test_autocast(name, data, device):
    model, (x, y) = MODELS[name]().to(data[0]), data
    expected = exact(model, F.cross_entropy(model(x), y))
    with torch.autocast(device.type, torch.bfloat16):
        found = extracted(model.float(), lambda: F.cross_entropy(model(x.float()), y), DiagHessian())
    assert all(value.dtype == torch.float32 for value in found.values())
    assert relative_error(found, expected) < 0.1


@pytest.mark.parametrize("extension", [DiagHessian, BatchDiagHessian, DiagHessianMC])
@pytest.mark.parametrize("name", ["entrywise", "normalised", "used_twice"])
def test_meta_device(name, extension):
    model, x, y = MODELS[name]().to("meta"), torch.empty(5, 3, device="meta"), torch.empty(5, 4, device="meta")
    scalar = lambda: F.mse_loss(model(x), y) + sum(p.square().sum() for p in model.parameters())  # noqa: E731
    assert all(value.is_meta for value in extracted(model, scalar, extension()).values())


def test_hutchinson_converges_with_a_penalty_and_coupled_samples(data, device):
    model, (x, y) = Net(lambda m, x: m.b((h := m.a(x).tanh()) - h.mean(0) / 2), a=L(3, 5), b=L(5, 4)).to(data[0]), data

    def scalar():
        return 3 * F.cross_entropy(model(x), y) + 0.1 * sum(p.square().sum() for p in model.parameters())

    expected = exact(model, scalar())
    assert relative_error(extracted(model, scalar, DiagHessianMC(20_000)), expected) < 0.05


def test_hutchinson_draws_from_its_generator_alone(data, device):
    model, (x, y) = plain_mlp(device), data
    state = torch.get_rng_state()
    first, same, other = (
        extracted(model, lambda: F.cross_entropy(model(x), y), DiagHessianMC(2, torch.Generator().manual_seed(seed)))
        for seed in (1, 1, 2)
    )
    assert_same(first, same)
    assert relative_error(other, first) > 0.01
    assert torch.equal(torch.get_rng_state(), state)


def test_hutchinson_checks_its_arguments():
    with pytest.raises(ValueError, match="mc_samples"):
        DiagHessianMC(0)
    with pytest.raises(TypeError, match="generator"):
        DiagHessianMC(generator=3)


@pytest.mark.parametrize("extension", [DiagHessian, BatchDiagHessian, DiagHessianMC])
@pytest.mark.parametrize("where", ["model", "loss"])
def test_a_backward_with_no_derivative_is_refused(where, extension, data):
    inner, outer = (OpaqueCube.apply, torch.clone)[:: 1 if where == "model" else -1]
    model = Net(lambda m, x: inner(m.a(x)), a=L(3, 4)).to(data[0])
    with pytest.raises(UnsupportedError, match="once_differentiable"):
        extracted(model, lambda: outer(model(data[0])).sum(), extension())
