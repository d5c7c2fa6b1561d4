"""Eigenvalues, traces and spectral densities, against dense float64 algebra."""

import sys

import pytest
import torch
from torch import nn

from backjac.errors import CoupledSamplesError, NonFiniteError, UnsupportedError
from backjac.linalg import spectra
from backjac.operators import GGN, Diagonal, Hessian, Kronecker
from test import reference
from test.operators import dense

pytestmark = pytest.mark.filterwarnings("error")


def top_eigenpairs(multiply, k, like):
    return spectra.top_eigenpairs(multiply, k, like, torch.finfo(like.dtype).eps ** 0.7)[:2]


@pytest.fixture
def case(device):
    return dense.small(device, hidden=9, samples=5)  # 76 parameters


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def with_spectrum(values, device):
    vectors = torch.linalg.qr(torch.randn(len(values), len(values), dtype=torch.float64)).Q
    return (vectors * values @ vectors.T).to(device)


SPECTRA = {
    "even, so that it restarts": torch.linspace(-1, 1, 300),
    "repeated": torch.cat([torch.tensor([5.0] * 4 + [3.0] * 3), torch.linspace(0, 1, 93)]),
    "identity": torch.ones(100),
    "rank two": torch.cat([torch.tensor([2.0, 1.0]), torch.zeros(98)]),
    "negative": -torch.logspace(0, 2, 100),
}


@pytest.mark.parametrize(("dtype", "scale"), [(torch.float64, 1.0), (torch.float32, 1e-25), (torch.float32, 1e25)])
@pytest.mark.parametrize("name", SPECTRA)
def test_top_eigenpairs(name, dtype, scale, device):
    spectrum = SPECTRA[name].double() * scale
    matrix = with_spectrum(spectrum, device).to(dtype)
    values, vectors = (each.double() for each in top_eigenpairs(matrix.mv, 6, matrix[0]))
    tolerance = torch.finfo(dtype).eps ** 0.7 * 3
    assert (values.cpu() - spectrum.topk(6).values).abs().max() < tolerance * spectrum.abs().max()
    assert (matrix.double() @ vectors - vectors * values).norm(dim=0).max() < tolerance * spectrum.abs().max()
    dense.close(vectors.T @ vectors, torch.eye(6).to(vectors), tolerance)


def test_products_in_bfloat16_do_not_stall_the_search(device):
    spectrum, calls = torch.linspace(-1, 1, 300).double(), []
    matrix = with_spectrum(spectrum, device).float()
    values, _ = top_eigenpairs(lambda v: calls.append(1) or (matrix @ v).bfloat16().float(), 10, matrix[0])
    assert (values.cpu() - spectrum.topk(10).values).abs().max() < 2e-3 and len(calls) < 500


def test_eigenpairs_need_no_scipy_and_leave_the_random_numbers(case, monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy.sparse.linalg", None)
    operator, state = dense.build(Hessian, case), torch.get_rng_state()
    values, vectors = operator.eigenpairs(3)
    dense.close(values, torch.linalg.eigvalsh(reference.hessian_matrix(case)).flip(0)[:3])
    assert vectors.device == operator.device and torch.equal(torch.get_rng_state(), state)


def test_eigenpairs_that_do_not_converge_say_so(case, monkeypatch):
    monkeypatch.setattr(spectra, "_MAX_RESTARTS", 1)
    monkeypatch.setattr(spectra, "basis_size", lambda k: 4)
    with pytest.raises(UnsupportedError, match="eigenpairs"):
        dense.build(Hessian, case).eigenpairs()
    with pytest.raises(NonFiniteError):
        top_eigenpairs(lambda v: v / 0, 1, torch.ones(70))


@pytest.mark.parametrize("options", [{}, {"ekfac": True}, None])
def test_all_eigenvalues(options, case):
    operator = (
        dense.build(Diagonal, case, kind="hessian") if options is None else dense.build(Kronecker, case, **options)
    )
    dense.close(operator.eigenvalues(), torch.linalg.eigvalsh(dense.matrix(operator)).flip(0))
    assert operator.trace(samples=1) == operator.trace()


def test_the_estimated_trace(case):
    operator, matrix = dense.build(Hessian, case, dense.batches(case)), reference.hessian_matrix(case)
    deviation = (2 * (matrix.square().sum() - matrix.diagonal().square().sum()) / 4000).sqrt()
    assert 0 < (operator.trace(samples=4000, generator=seeded()) - matrix.trace()).abs() < 4 * deviation
    assert operator.trace(2, seeded()) == operator.trace(2, seeded()) != operator.trace(2, seeded(1))


def test_a_dear_exact_trace_names_the_estimate(device, monkeypatch):
    monkeypatch.setattr("backjac.operators.iterative.AFFORDABLE_COLUMNS", 10)
    model, x = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).to(device), torch.randn(6, 3, device=device)
    operator = Hessian(model, nn.MSELoss(), (x, x))
    with pytest.raises(CoupledSamplesError, match=r'trace\(samples=.*"hutchinson"'):
        operator.trace()
    assert operator.trace(samples=2).isfinite()


@pytest.mark.parametrize("reorthogonalize", [False, True])
@pytest.mark.parametrize("name", SPECTRA)
def test_quadrature_is_exact_for_polynomials(name, reorthogonalize, device):
    matrix = with_spectrum(SPECTRA[name].double(), device)
    probes = torch.randn(3, len(matrix)).sign().to(matrix)
    nodes, weights = spectra.quadrature(lambda rows: rows @ matrix, probes, 5, reorthogonalize)
    for power in range(10):
        expected = (probes @ matrix.matrix_power(power) * probes).sum().cpu() / len(matrix)
        assert (weights @ nodes**power - expected).abs() < 1e-10 * matrix.norm() ** power


@pytest.mark.parametrize("panel", [1000000, 8])
@pytest.mark.parametrize("kind", [Hessian, GGN, Kronecker])
def test_spectral_density(kind, panel, case, monkeypatch):
    monkeypatch.setattr(kind, "_rows_per_panel", lambda _: panel)
    operator, samples = dense.build(kind, case), 200 if panel > 8 else 5
    spectrum = torch.linalg.eigvalsh(dense.matrix(operator))
    nodes, weights = operator.spectral_density(steps=100, samples=samples, generator=seeded())
    assert nodes.shape == weights.shape and (weights >= 0).all() and (nodes.diff() >= 0).all()
    dense.close(weights.sum(), weights.new_ones(()))
    dense.close(nodes[[0, -1]], spectrum[[0, -1]])
    edges = torch.linspace(-0.95, 0.95, 20).to(nodes)[:, None] * spectrum[-1]
    shares = (nodes < edges).to(weights) @ weights, (spectrum < edges).to(weights).mean(1)
    assert (shares[0] - shares[1]).abs().max() < 0.3 / samples**0.5


def test_the_density_of_a_zero_matrix(device):
    model, x = nn.Linear(3, 1).to(device), torch.ones(2, 3, device=device)
    nodes, weights = Hessian(model, nn.L1Loss(), (x, x[:, :1])).spectral_density(samples=2)
    assert nodes.tolist() == [0, 0] and weights.tolist() == [0.5, 0.5]


def test_estimates_follow_the_parameters(case):
    operator = dense.build(Hessian, case)
    operator.trace(1)
    for estimate in lambda op: op.trace(2, seeded()), lambda op: op.spectral_density(3, 1, seeded())[0]:
        case.model[0].weight.data.mul_(2)
        dense.close(estimate(operator), estimate(dense.build(Hessian, case)))


@pytest.mark.parametrize(
    ("misuse", "error", "match"),
    [
        (lambda op: op.trace(samples=0), ValueError, "samples"),
        (lambda op: op.trace(samples=1.5), ValueError, "samples"),
        (lambda op: op.spectral_density(steps=0), ValueError, "steps"),
        (lambda op: op.spectral_density(generator=1), TypeError, "generator"),
        (lambda op: op.eigenvalues(), UnsupportedError, "spectral_density"),
    ],
)
def test_misuse(misuse, error, match, case):
    with pytest.raises(error, match=match):
        misuse(dense.build(GGN, case))
