"""Kronecker and Diagonal: their values, their algebra and their state."""

import io
from unittest import mock

import pytest
import torch
from torch import nn

from backjac.errors import NondeterminismError, NonFiniteError, SlowPathWarning
from backjac.operators import GGN, Diagonal, Kronecker
from test import reference
from test.operators import dense
from test.zoo import CASES, Case

VARIANTS = {
    "kfac": (Kronecker, {}),
    "ekfac": (Kronecker, {"ekfac": True}),
    "diagonal factors": (Kronecker, {"max_size": 4, "ekfac": True, "kind": "empirical"}),
    "diagonal": (Diagonal, {}),
}


@pytest.fixture
def case(device):
    return dense.small(device)


@pytest.fixture(params=VARIANTS)
def operator(request, case):
    kind, options = VARIANTS[request.param]
    return dense.build(kind, case, dense.batches(case, 4), **options)


def blocks(matrix, operator):
    sizes = [shape.numel() for shape in operator.shapes.values()]
    return [rows.split(sizes, 1)[index] for index, rows in enumerate(matrix.split(sizes))]


@pytest.mark.parametrize(("kind", "matrix_of"), [("ggn", reference.ggn_matrix), ("empirical", reference.fisher_matrix)])
def test_kronecker_follows_its_definition(kind, matrix_of, case):
    exact, operator = matrix_of(case), dense.build(Kronecker, case, dense.batches(case), kind=kind)
    _, first, _, second = blocks(exact, operator)  # a bias's block is its layer's B
    a, b = (x.T @ x / len(x) for x in (case.x, case.model[:2](case.x).detach()))
    expected = [torch.kron(first.contiguous(), a), first, torch.kron(second.contiguous(), b), second]
    dense.close(dense.matrix(operator), torch.block_diag(*expected))
    dense.close(operator.factors["0.weight"][1], a)


@pytest.mark.parametrize(("kind", "exact"), [("ggn", reference.ggn_matrix), ("empirical", reference.fisher_matrix)])
def test_ekfac_has_the_exact_diagonal_in_the_kronecker_basis(kind, exact, device):
    case = CASES["conv/circular"]().to(device)
    operator = dense.build(Kronecker, case, dense.batches(case), kind=kind, ekfac=True)
    values, vectors = operator.eigenpairs(operator.shape[0])
    dense.close(values, (vectors * (exact(case) @ vectors)).sum(0))
    rotated = vectors.T @ dense.matrix(dense.build(Kronecker, case, kind=kind)) @ vectors
    dense.close(rotated, rotated.diagonal().diag())


@pytest.mark.parametrize(
    ("kind", "exact"),
    [("ggn", reference.ggn_matrix), ("empirical", reference.fisher_matrix), ("hessian", reference.hessian_matrix)],
)
def test_exact_diagonals(kind, exact, case):
    dense.close(dense.matrix(dense.build(Diagonal, case, dense.batches(case), kind=kind)), exact(case).diag().diag())


@pytest.mark.parametrize(
    ("operator_class", "kind", "exact"),
    [(Diagonal, "sampled", "ggn"), (Diagonal, "hutchinson", "hessian"), (Kronecker, "sampled", "ggn")],
)
def test_estimates_converge(operator_class, kind, exact, case):
    draws = 4000 if kind == "hutchinson" else 500
    found = dense.matrix(dense.build(operator_class, case, dense.batches(case, 4), kind=kind, mc_samples=draws))
    expected = dense.matrix(dense.build(operator_class, case, kind=exact))
    assert (found - expected).norm() < 0.1 * expected.norm()


def test_algebra(operator):
    matrix = dense.matrix(operator)
    damped, vectors = matrix + 0.01 * torch.eye(44).to(matrix), torch.randn(44, 2).to(matrix)
    dense.close(operator.diagonal(), matrix.diagonal())
    dense.close(operator.solve(vectors, 0.01), torch.linalg.solve(damped, vectors))
    dense.close(operator.logdet(0.01), damped.logdet())
    values, vectors = operator.eigenpairs(5)
    dense.close(values, torch.linalg.eigvalsh(matrix).flip(0)[:5])
    dense.close(matrix @ vectors, vectors * values)


@pytest.mark.parametrize("kind", ["ggn", "empirical"])
@pytest.mark.parametrize("operator_class", [Kronecker, Diagonal])
def test_without_the_checks_it_takes_one_pass(operator_class, kind, case):
    expected, calls = dense.matrix(dense.build(operator_class, case, kind=kind)), []
    case.model.register_forward_hook(lambda *_: calls.append(1))
    operator = dense.build(operator_class, case, dense.batches(case, 3), kind=kind, check_deterministic=False)
    dense.close(dense.matrix(operator), expected)
    assert len(calls) == 3


def test_the_two_passes_of_ekfac_check_each_other(case):
    class Augmenting:
        def __iter__(self):
            return ((x + torch.rand_like(x), y) for x, y in dense.batches(case, 4))

    calls = []
    case.model.register_forward_hook(lambda *_: calls.append(1))
    with pytest.raises(NondeterminismError, match="augmentation"):
        dense.build(Kronecker, case, Augmenting(), ekfac=True)
    assert len(calls) == 2 * 2 + 1  # the first batch runs once more, to show dropout


@pytest.mark.parametrize(
    ("ask", "remedy"),
    [
        (lambda c: dense.build(Kronecker, c, kind="ggn"), 'kind="sampled"'),
        (lambda c: dense.build(Diagonal, c), 'kind="sampled"'),
        (lambda c: dense.build(GGN, c).trace(), "samples="),
        (lambda c: dense.build(Kronecker, c).predictive_variance(c.model, c.x, 1.0), "picks the outputs"),
    ],
)
def test_too_many_passes_name_the_cheaper_way(ask, remedy, case, monkeypatch):
    monkeypatch.setattr("backjac._messages.MANY_PASSES", 2)
    with pytest.warns(SlowPathWarning, match=remedy):
        ask(case)


def test_a_bias_shares_its_decomposition_with_its_weight(case):
    operator = dense.build(Kronecker, case)
    with mock.patch.object(torch.linalg, "eigh", wraps=torch.linalg.eigh) as eigh:
        operator.logdet(1.0), operator.eigenvalues()
    assert sorted(len(call.args[0]) for call in eigh.call_args_list) == [3, 4, 5, 5]


def test_rank_deficient_float32_factors(device):
    case = Case(nn.Linear(60, 10), 100 * torch.randn(3, 60), torch.randn(3, 10), nn.MSELoss()).to(device)
    operator = dense.build(Kronecker, case, params="weight", kind="ggn")
    x, vector = case.x.double(), torch.randn(600, device=device)
    damped = torch.kron(torch.eye(10).to(x) / 5, x.T @ x / 3) + 1e-3 * torch.eye(600).to(x)
    dense.close(operator.logdet(1e-3).double(), damped.logdet(), 1e-5)
    dense.close(operator.solve(vector, 1e-3).double(), torch.linalg.solve(damped, vector.double()), 1e-4)
    assert operator.logdet() == -torch.inf
    with pytest.raises(ValueError, match="'weight' is singular"):
        operator.solve(vector, 0)


def test_an_indefinite_diagonal(case):
    case.loss = lambda f, y: -f.square().sum()
    operator = dense.build(Diagonal, case, kind="hessian")
    dense.close(operator.solve(operator.diagonal(), 0), torch.ones(44).to(case.x))
    with pytest.raises(ValueError, match="indefinite"):
        operator.logdet(1e-3)
    with pytest.raises(TypeError, match="'tol'"):
        operator.solve(operator.diagonal(), tol=1)


def test_state_dict(operator, case):
    file = io.BytesIO()
    torch.save(operator.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    loaded = type(operator)(case.model, case.loss, (case.x[:1], case.y[:1]))
    loaded.logdet(1.0)
    loaded.load_state_dict(state)
    for restored in (loaded, type(operator).from_state_dict(state)):
        assert torch.equal(dense.matrix(restored), dense.matrix(operator))
        assert restored.logdet(0.1) == operator.logdet(0.1)


def test_a_bad_state_changes_nothing(case):
    operator = dense.build(Diagonal, case)
    before, state = operator.diagonal(), operator.state_dict()
    for bad, match in [
        (state | {"version": 3}, "version 3"),
        (dense.build(Kronecker, case).state_dict(), "got Kronecker"),
        (dense.build(Diagonal, case, params="0.bias").state_dict(), "other names"),
        (state | {"blocks": state["blocks"][::-1]}, "do not fit"),
    ]:
        with pytest.raises(ValueError, match=match):
            operator.load_state_dict(bad)
    assert torch.equal(operator.diagonal(), before)


def test_overflowing_factors_are_refused(device):
    case = Case(nn.Linear(2, 2), torch.full((2, 2), 1e25), torch.tensor([0, 1]), nn.CrossEntropyLoss()).to(device)
    with pytest.raises(NonFiniteError, match="'weight'"):
        dense.build(Kronecker, case)
