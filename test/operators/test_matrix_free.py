"""The interface of GGN, Hessian and Fisher, against dense matrices."""

import pytest
import torch
from torch import nn

from backjac.errors import ConvergenceWarning, IndefiniteLossError, NonFiniteError, UnsupportedError
from backjac.operators import GGN, Fisher, Hessian, Kronecker
from test import reference
from test.operators import dense
from test.zoo import Case

REFERENCES = {GGN: reference.ggn_matrix, Hessian: reference.hessian_matrix, Fisher: reference.fisher_matrix}
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def case(device):
    return dense.small(device, hidden=9, samples=5)  # 76 parameters: too many for the dense eigensolver


def test_forms_of_a_vector(case):
    operator, matrix = dense.build(GGN, case), reference.ggn_matrix(case)
    tensors = [torch.randn_like(p) for p in case.model.parameters()]
    vector = reference.flat(tensors)
    assert operator.shape == (76, 76) and "GGN(shape=(76, 76)" in repr(operator)
    assert torch.equal(operator.flatten(tensors), vector)
    torch.testing.assert_close(operator.unflatten(vector), tensors)
    torch.testing.assert_close(operator @ tensors, operator.unflatten(matrix @ vector))
    dense.close(operator @ vector[:, None], matrix @ vector[:, None])
    assert not (operator @ vector).requires_grad


def test_wide_matrices_go_in_chunks(case, monkeypatch):
    monkeypatch.setattr("backjac.operators.matrix_free.columns_per_chunk", lambda _: 30)
    dense.close(dense.matrix(dense.build(GGN, case)), reference.ggn_matrix(case))


def test_scipy(case):
    operator, matrix = dense.build(Hessian, case).to_scipy(), reference.hessian_matrix(case).cpu()
    vectors = torch.randn(76, 2, dtype=torch.complex128)
    dense.close(torch.from_numpy(operator @ vectors.numpy()), matrix.to(vectors) @ vectors)
    dense.close(torch.from_numpy(operator.T @ vectors.real.numpy()[::-1, 0]), matrix @ vectors.real[:, 0].flip(0))


@pytest.mark.parametrize("kind", REFERENCES)
def test_diagonal_trace_and_solve(kind, case):
    operator, matrix = dense.build(kind, case), REFERENCES[kind](case)
    dense.close(operator.diagonal(), matrix.diagonal())
    dense.close(operator.trace(), matrix.trace())
    damped, vectors = matrix + 0.05 * torch.eye(76).to(matrix), torch.randn(76, 2).to(matrix)
    vectors[:, 1] = 0
    assert (torch.linalg.eigvalsh(damped)[0] < 0) == (kind is Hessian)
    dense.close(operator.solve(vectors, 0.05), torch.linalg.solve(damped, vectors), 1e-8)


def test_an_exact_preconditioner_solves_in_one_step(device):
    case = Case(nn.Linear(6, 3, bias=False), torch.randn(9, 6), torch.randn(9, 3), nn.MSELoss()).to(device)
    vector, exact = torch.randn(18, device=device), dense.build(Kronecker, case, kind="ggn")
    solution = dense.build(GGN, case).solve(vector, 0.1, max_iter=1, preconditioner=exact)
    dense.close(reference.ggn_matrix(case) @ solution + 0.1 * solution, vector, 1e-4)


@pytest.mark.parametrize("options", [{"damping": 1e-3, "max_iter": 2}, {"max_iter": 60}])
def test_no_convergence_is_reported(options, case):
    vector = torch.randn(76).to(case.x)
    with pytest.warns(ConvergenceWarning, match="relative residual") as caught:
        assert dense.build(GGN, case).solve(vector, **options).isfinite().all()
    assert caught[0].filename == __file__


def test_a_solve_that_ends_far_from_a_solution_is_refused(case):
    with pytest.raises(UnsupportedError, match="Raise the damping"):
        dense.build(GGN, case).solve(torch.randn(76).to(case.x))  # singular


@pytest.mark.parametrize(("kind", "k", "largest"), [(GGN, 17, True), (Hessian, 2, False), (Fisher, 76, True)])
def test_eigenpairs(kind, k, largest, case):
    matrix = REFERENCES[kind](case)  # the GGN has rank 15
    values, vectors = dense.build(kind, case).eigenpairs(k, largest)
    dense.close(values, torch.linalg.eigvalsh(matrix).topk(k, largest=largest).values)
    dense.close(matrix @ vectors, vectors * values)
    dense.close(vectors.T @ vectors, torch.eye(k).to(matrix))


def test_repeated_eigenvalues_in_float32(device):
    case = Case(nn.Linear(40, 5), torch.randn(50, 40), torch.randn(50, 5), nn.MSELoss()).to(device)
    values, vectors = dense.build(GGN, case).eigenpairs(7)
    dense.close(values, torch.linalg.eigvalsh(reference.ggn_matrix(case)).flip(0)[:7], 1e-4)
    dense.close(vectors.T @ vectors, torch.eye(7, device=device), 1e-3)


@pytest.mark.parametrize("width", [1, 70])
def test_eigenpairs_of_a_zero_matrix(width, device):
    case = Case(nn.Linear(width, 1, bias=False), torch.ones(2, width), torch.ones(2, 1), nn.L1Loss()).to(device)
    values, vectors = dense.build(Hessian, case).eigenpairs()
    assert values.tolist() == [0] and vectors.norm() == 1


def test_the_sampled_fisher_is_one_matrix_that_converges_to_the_ggn(case):
    def sampled(seed, draws):
        generator = torch.Generator().manual_seed(seed)
        return dense.build(Fisher, case, dense.batches(case, 3), kind="sampled", mc_samples=draws, generator=generator)

    operator, exact = sampled(0, 400), reference.ggn_matrix(case)
    matrix = dense.matrix(operator)
    assert (matrix - exact).norm() < 0.08 * exact.norm()
    dense.close(operator.diagonal(), matrix.diagonal())
    assert torch.equal(sampled(1, 2).diagonal(), sampled(1, 2).diagonal())
    assert not torch.equal(sampled(1, 2).diagonal(), sampled(2, 2).diagonal())


def test_nothing_is_drawn_from_an_indefinite_loss(case):
    case.loss = lambda f, y: f.sin().sum()
    with pytest.raises(IndefiniteLossError):
        dense.matrix(dense.build(Fisher, case, kind="sampled"))


@pytest.mark.parametrize(
    ("misuse", "error", "match"),
    [
        (lambda op, v: op @ v[1:], ValueError, r"vector \[76\]"),
        (lambda op, v: op @ [v], ValueError, "4 parameters"),
        (lambda op, v: op @ ([v] * 4), ValueError, "'0.weight' has shape"),
        (lambda op, v: op @ v.tolist(), TypeError, "Expected a tensor"),
        (lambda op, v: op @ (v * 1j), TypeError, "complex"),
        (lambda op, v: op.solve(v, -1.0), ValueError, "damping"),
        (lambda op, v: op.solve(v, 1.0, rtol=0), ValueError, "rtol"),
        (lambda op, v: op.solve(v / 0, 1.0), NonFiniteError, "right-hand side"),
        (lambda op, v: op.eigenpairs(77), ValueError, "from 1 to 76"),
        (lambda op, v: op.logdet(1.0), UnsupportedError, "Kronecker"),
    ],
)
def test_misuse(misuse, error, match, case):
    with pytest.raises(error, match=match):
        misuse(dense.build(GGN, case), torch.ones(76).to(case.x))


@pytest.mark.parametrize("options", [{"kind": "true"}, {"mc_samples": 3}, {"kind": "sampled", "mc_samples": 0}])
def test_bad_options(options, case):
    with pytest.raises(ValueError, match="kind|mc_samples"):
        dense.build(Fisher, case, **options)
