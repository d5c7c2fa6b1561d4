"""The solvers and the eigendecomposition that the operators and the optimizers share."""

import itertools

import pytest
import torch

from backjac.blocks.kronecker_product import decompose
from backjac.linalg.solvers import conjugate_gradients, minimal_residuals
from test.operators import dense


@pytest.fixture
def system(device):
    root = torch.randn(6, 6, device=device).double()
    return root @ root.T + torch.eye(6).to(root), root[0]


def test_conjugate_gradients(system):
    matrix, b = system
    iterates = list(itertools.islice(conjugate_gradients(matrix.mv, b, b, lambda r: r / matrix.diag()), 7))
    for x, residual, value, _ in iterates:
        torch.testing.assert_close(residual, b - matrix @ x)
        assert value == pytest.approx(float(x @ matrix @ x / 2 - b @ x))
    assert all(new.value < old.value for old, new in itertools.pairwise(iterates))
    dense.close(iterates[-1].solution, torch.linalg.solve(matrix, b))


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_no_scale_underflows_or_overflows(scale, system):
    matrix, b = (part.float() for part in system)
    *_, last = itertools.islice(conjugate_gradients((scale * matrix).mv, scale * b), 10)
    dense.close(last.solution, torch.linalg.solve(matrix, b), 1e-4)


def test_negative_curvature(system):
    matrix, b = system
    matrix = matrix - matrix.diag().mean() * torch.eye(6).to(b)
    *_, last = conjugate_gradients(matrix.mv, b)
    assert last.flat_direction @ matrix @ last.flat_direction <= 0 < last.flat_direction @ last.residual
    for x, residual in itertools.islice(minimal_residuals(matrix.mv, b), 6):
        assert residual == pytest.approx(float((b - matrix @ x).norm()), abs=1e-9)
    dense.close(x, torch.linalg.solve(matrix, b))
    assert not list(minimal_residuals(torch.zeros_like, b))


@pytest.mark.parametrize("failures", [0, 1, 2, 3])
def test_decompose_tries_again(failures, device, monkeypatch):
    root, eigh, calls = 1e-12 * torch.randn(8, 2, device=device), torch.linalg.eigh, itertools.count()

    def failing(matrix):
        if next(calls) < failures:
            raise torch.linalg.LinAlgError
        return eigh(matrix)

    monkeypatch.setattr(torch.linalg, "eigh", failing)
    values, vectors = decompose(root @ root.T)
    if failures == 3:
        assert values.isnan().all() and vectors.isnan().all()
    else:
        assert values.min() >= 0
        dense.close(vectors * values @ vectors.T, root @ root.T, 1e-5)
