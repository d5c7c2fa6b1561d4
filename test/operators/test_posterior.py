"""Predictive variances, draws and marginal likelihoods, against dense float64 algebra."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

from backjac.errors import CoupledSamplesError, NondeterminismError
from backjac.operators import GGN, Diagonal, Fisher, Hessian, Kronecker
from test import reference
from test.operators import dense
from test.zoo import CASES, Case

pytestmark = pytest.mark.filterwarnings("error")

STORED = {
    "kfac": (Kronecker, {"kind": "ggn"}),
    "ekfac": (Kronecker, {"ekfac": True}),
    "diagonal factors": (Kronecker, {"max_size": 4, "kind": "empirical"}),
    "diagonal": (Diagonal, {}),
}
VARIANTS = {**STORED, "ggn": (GGN, {}), "fisher": (Fisher, {})}
LAYERWISE = torch.tensor([0.5, 2.0, 0.1, 1.0], dtype=torch.float64)


@pytest.fixture
def case(device):
    return dense.small(device)


def build(variant, case, **more):
    kind, options = VARIANTS[variant]
    return dense.build(kind, case, **options, **more)


def damped(operator, damping):
    sizes = torch.tensor([shape.numel() for shape in operator.shapes.values()])
    shifts = torch.as_tensor(damping, dtype=torch.float64).expand(len(sizes)).repeat_interleave(sizes)
    return dense.matrix(operator).double() + shifts.diag().to(operator.device)


def covariances(output, parameters, precision):
    jacobian = reference.jacobian(output, parameters).view(len(output), -1, len(precision))
    return jacobian @ precision.inverse() @ jacobian.mT


def assert_variances(operator, model, x, damping, output, tolerance=1e-9, **options):
    parameters = [model.get_parameter(name) for name in operator.shapes]
    expected = covariances(output, parameters, damped(operator, damping))
    dense.close(operator.predictive_variance(model, x, damping, **options), expected, tolerance)
    variances = operator.predictive_variance(model, x, damping, diagonal=True, **options)
    dense.close(variances, expected.diagonal(0, 1, 2), tolerance)


@pytest.mark.parametrize("damping", [0.3, LAYERWISE], ids=["number", "layerwise"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_predictive_variance_and_solve(variant, damping, case):
    operator, x = build(variant, case), torch.randn(4, 3).to(case.x)  # as many samples as classes
    assert_variances(operator, case.model, x, damping, case.model(x))
    vector = torch.randn(44).to(x)
    dense.close(operator.solve(vector, damping), damped(operator, damping).inverse() @ vector, 1e-8)
    assert all(parameter.grad is None for parameter in case.model.parameters())


def test_predictive_variance_by_iteration(case):
    operator, options = build("ggn", case), {"preconditioner": build("kfac", case)}
    assert_variances(operator, case.model, case.x[:2], LAYERWISE, case.model(case.x[:2]), 1e-8, **options)


class Tied(nn.Module):
    """A table that is also the output layer, positions, a norm, and a parameter that is never used."""

    def __init__(self):
        super().__init__()
        self.table, self.other = nn.Embedding(6, 4), nn.Embedding(6, 4, padding_idx=0)
        self.mix, self.norm, self.unused = nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(2, 2)

    def forward(self, ids):
        return self.norm(self.mix(self.table(ids) + self.other(ids)).tanh().mean(1)) @ self.table.weight.T


def _architecture(name):
    if name == "tied":
        return Case(Tied().double(), torch.randint(6, (3, 5)), torch.randint(6, (3,)), nn.CrossEntropyLoss())
    layers = nn.Conv2d(2, 4, 2), nn.Tanh(), nn.Conv2d(4, 4, 2, groups=2), nn.ConvTranspose2d(4, 2, 2), nn.Flatten()
    x, y = torch.randn(3, 2, 3, 3).double(), torch.randn(3, 8).double()
    return Case(nn.Sequential(*layers).double(), x, y, nn.MSELoss())


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize("variant", STORED)
@pytest.mark.parametrize("name", ["convolutions", "tied"])
def test_every_kind_of_block(name, variant, tiled, device, monkeypatch):
    case = _architecture(name).to(device)
    operator = build(variant, case)
    if tiled:
        monkeypatch.setattr("backjac.blocks.cost.items_per_chunk", lambda *_: 2)
        monkeypatch.setattr("backjac.engine.SampleJacobian.chunk_size", 1)
        monkeypatch.setattr("backjac.operators._predictive.PANEL_CHUNKS", 1)
        monkeypatch.setattr("backjac.operators._predictive._FEWEST_COLUMNS", 2)
    assert_variances(operator, case.model, case.x, 0.1, case.model(case.x))


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.untyped_storage().nbytes() // result.element_size())
        return result


@pytest.mark.parametrize("kind", [Kronecker, Diagonal])
def test_a_wide_last_layer_builds_no_jacobian(kind, device):
    samples, features, classes = 20, 64, 300
    model, x = nn.Linear(features, classes).to(device), torch.randn(samples, features, device=device)
    operator = kind(model, nn.CrossEntropyLoss(), (x, torch.randint(classes, (samples,))), kind="sampled")
    with Largest() as largest:
        full = operator.predictive_variance(model, x, 1.0)
    assert largest.size <= samples * classes**2  # the result; one sample's Jacobian is three times as large
    with FlopCounterMode(display=False) as counter:
        dense.close(operator.predictive_variance(model, x, 1.0, diagonal=True), full.diagonal(0, 1, 2), 1e-5)
    assert counter.get_total_flops() < 6 * classes**3  # one rotation for each parameter, not one for each sample


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.layer = nn.BatchNorm1d(3), nn.Linear(3, 2)

    def forward(self, a, b):
        return {"logits": self.layer(self.norm(a) * b), "hidden": a}


@pytest.mark.parametrize("kind", [Kronecker, GGN])
def test_forms_of_model_and_input(kind, device):
    model, (a, b) = TwoInputs().double().eval().to(device), torch.randn(2, 5, 3, dtype=torch.float64, device=device)
    operator = kind(model, lambda f, _: f["logits"].square().mean(), ((a, b), None), ["layer.bias", "layer.weight"])
    assert_variances(operator, model, (a, b), 0.1, model(a, b)["logits"])
    expected, chosen = operator.predictive_variance(model, (a, b), 0.1), [model.layer.bias, model.layer.weight]
    frozen = copy.deepcopy(model).requires_grad_(False)
    with torch.inference_mode():
        dense.close(operator.predictive_variance(frozen, {"b": b.cpu(), "a": a.clone()}, 0.1), expected)
    dense.close(operator.predictive_variance(lambda x: model(x, b), a, 0.1, params=chosen), expected)
    dense.close(operator.predictive_variance(lambda x: model(x, b), a, 0.1), expected)
    for unclear in lambda x: (model(x, b), frozen(x, b))[0], model.layer:
        with pytest.raises(ValueError, match="'layer.bias'.*params="):
            operator.predictive_variance(unclear, a, 0.1)
    with pytest.raises(ValueError, match="other parameters than this model's: it"):
        operator.predictive_variance(model, (a, b), 0.1, params=chosen[::-1])


@pytest.mark.parametrize("kind", [Kronecker, Diagonal, GGN])
def test_a_model_in_bfloat16(kind, case):
    options = {} if kind is GGN else {"kind": "ggn"}
    expected = dense.build(kind, case, **options).predictive_variance(case.model, case.x, 1.0)
    case.model, case.x = case.model.bfloat16(), case.x.bfloat16()
    found = dense.build(kind, case, **options).predictive_variance(case.model, case.x, 1.0)
    assert found.dtype == torch.float32
    dense.close(found.double(), expected, 4 * torch.finfo(torch.bfloat16).eps)


def test_the_sweeps_of_a_solve_run_without_tf32(case, monkeypatch, request):
    backend, seen = torch.backends.cudnn.conv, {"forward": set(), "sweep": set()}
    request.addfinalizer(functools.partial(setattr, backend, "fp32_precision", backend.fp32_precision))
    backend.fp32_precision = "tf32"
    monkeypatch.setattr("backjac.engine.Curvature.ggn", lambda _, v: seen["sweep"].add(backend.fp32_precision) or v)
    case.model.register_forward_hook(lambda *_: seen["forward"].add(backend.fp32_precision))
    dense.build(GGN, case, dense.batches(case)).solve(case.x.new_ones(44))
    assert seen == {"forward": {"tf32"}, "sweep": {"ieee"}} and backend.fp32_precision == "tf32"


def test_coupled_samples_have_no_variance_of_their_own(device):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).to(device)
    x = torch.randn(5, 3, device=device)
    with pytest.raises(CoupledSamplesError):
        GGN(model, nn.MSELoss(), (x, x)).predictive_variance(model, x, 1.0)
    assert model[1].num_batches_tracked == 0


def test_a_transformer(device):
    case = CASES["hf/bert"]().to(device)
    operator = Kronecker(case.model, case.loss, (case.x, case.y))
    parameters = [case.model.get_parameter(name) for name in operator.shapes]
    row = reference.gradient(case.model(case.x)[1].flatten()[0], parameters)
    variance = operator.predictive_variance(case.model, case.x, 0.1, diagonal=True)
    dense.close(variance[1, 0], row @ operator.solve(row, 0.1))


@pytest.mark.parametrize("variant", VARIANTS)
def test_draws_have_the_covariance(variant, case):
    operator = build(variant, case)
    draws = operator.sample(20000, LAYERWISE / 10, torch.Generator().manual_seed(0))
    white = draws @ torch.linalg.cholesky(damped(operator, LAYERWISE / 10))
    assert (white.T @ white / len(white) - torch.eye(44).to(white)).abs().max() < 0.05
    assert white.mean(0).abs().max() < 0.04 and abs(white.pow(4).mean() - 3) < 0.05


def test_draws_by_iteration_are_the_inverse_root_of_the_noise(case, monkeypatch):
    monkeypatch.setattr("backjac.operators.iterative.AFFORDABLE_COLUMNS", 0)
    operator, noise = build("ggn", case), torch.randn(2, 44).to(case.x)
    monkeypatch.setattr(torch, "randn", lambda *_, **__: noise.clone())
    values, vectors = torch.linalg.eigh(damped(operator, LAYERWISE / 100))
    dense.close(operator.sample(2, LAYERWISE / 100), noise @ vectors * values.rsqrt() @ vectors.T, 1e-8)


def test_draws_follow_their_generator(case):
    operator, generator = build("kfac", case), torch.Generator()
    assert not torch.equal(operator.sample(1, 1.0), operator.sample(1, 1.0))
    state = torch.get_rng_state()
    first, second = (operator.sample(3, 1.0, generator.manual_seed(1)) for _ in range(2))
    assert torch.equal(first, second) and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("columns", [0, 4096])
def test_an_indefinite_matrix_is_no_precision(columns, case, monkeypatch):
    monkeypatch.setattr("backjac.operators.iterative.AFFORDABLE_COLUMNS", columns)
    case.loss = lambda f, y: -f.square().sum()
    for operator in dense.build(Hessian, case), dense.build(Diagonal, case, kind="hessian"):
        with pytest.raises(ValueError, match="indefinite.*larger damping"):
            operator.sample(1, 0.1)
        with pytest.raises(ValueError, match="indefinite.*larger damping"):
            operator.predictive_variance(case.model, case.x[:1], 0.1)


@pytest.mark.parametrize(
    "damping", [torch.tensor(0.3), torch.tensor([0.3]), LAYERWISE], ids=["0-D", "1-D", "layerwise"]
)
@pytest.mark.parametrize("variant", STORED)
def test_logdet_is_differentiable_in_the_damping(variant, damping, case):
    operator, damping = build(variant, case), damping.double().clone().requires_grad_()
    results = []
    for value in operator.logdet(damping), damped(operator, damping).logdet():
        (slope,) = torch.autograd.grad(value, damping, create_graph=True)
        results.append([value, slope, *torch.autograd.grad(slope.sum(), damping)])
    torch.testing.assert_close(*results)


def test_a_list_of_dampings_keeps_its_gradients(case):
    operator, prior = build("kfac", case), torch.tensor(2.0, dtype=torch.float64, requires_grad=True)
    stacked = torch.stack([prior, prior.new_ones(()), prior, prior.new_ones(())])
    values = operator.logdet([prior, 1.0, prior, 1]), damped(operator, stacked).logdet()
    torch.testing.assert_close(*(torch.autograd.grad(value, prior) for value in values))


@pytest.mark.parametrize(
    ("misuse", "error", "match"),
    [
        (lambda op, c: op.logdet(torch.ones(3)), ValueError, "damping.*each of the 4"),
        (lambda op, c: op.logdet(-LAYERWISE), ValueError, "damping.*not negative"),
        (lambda op, c: op.logdet(torch.tensor(torch.nan)), ValueError, "damping.*finite"),
        (lambda op, c: op.logdet(None), TypeError, "damping"),
        (lambda op, c: op.logdet("1"), TypeError, "damping"),
        (lambda op, c: op.sample(0, 1.0), ValueError, "n must"),
        (lambda op, c: op.sample(1, 1.0, 0), TypeError, "generator"),
        (lambda op, c: op.predictive_variance(c.x, c.model, 1.0), TypeError, "model must"),
        (lambda op, c: op.predictive_variance(c.model, DataLoader(c.x), 1.0), TypeError, "one batch.*a DataLoader"),
        (lambda op, c: op.predictive_variance(c.model, {"input_ids": [[1]]}, 1.0), TypeError, "one batch.*lists"),
        (lambda op, c: op.predictive_variance(c.model, c.x, 1.0, diag=True), TypeError, "'diag'"),
    ],
)
def test_misuse(misuse, error, match, case):
    with pytest.raises(error, match=match):
        misuse(build("kfac", case), case)


@pytest.mark.parametrize("variant", ["kfac", "diagonal", "ggn"])
@pytest.mark.parametrize("source", ["dropout", "always dropout", "a generator of its own"])
def test_a_random_prediction_is_refused(source, variant, case):
    operator, generator = build(variant, case), torch.Generator(case.x.device)
    noisy = {
        "dropout": nn.Dropout(0.5),
        "always dropout": functools.partial(nn.functional.dropout, training=True),
        "a generator of its own": lambda f: f * torch.empty_like(f).normal_(generator=generator),
    }[source]
    arguments, params = (lambda x: noisy(case.model(x)), case.x, 1.0), case.model.parameters
    with pytest.raises(NondeterminismError, match=r"model\.eval"):
        operator.predictive_variance(*arguments, params=params())
    assert operator.predictive_variance(*arguments, params=params(), check_deterministic=False).shape == (7, 4, 4)
