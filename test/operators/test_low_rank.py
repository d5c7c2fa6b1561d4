"""Factors from few rows stay of low rank, and the default damping follows each block's scale."""

import io

import pytest
import torch
from torch import nn

import backjac
from backjac._trees import tensors_in
from backjac.operators import GGN, Diagonal, Kronecker
from test import reference
from test.operators import dense
from test.zoo import Case


def wide(device, samples):
    """A hidden layer of 12, so that the factors pass from rows to tensors as the samples grow in number."""
    return dense.small(device, hidden=12, samples=samples)


def kfac(case):
    """The empirical KFAC of `wide` under a mean, from each layer's inputs and output gradients."""
    hidden = case.model[0](case.x)
    output = case.model[2](hidden.tanh())
    blocks, count = [], len(case.x)
    for inputs, gradients in zip(
        (case.x, hidden.tanh()), torch.autograd.grad(case.loss(output, case.y), [hidden, output])
    ):
        factor = gradients.T @ gradients * count
        blocks += [torch.kron(factor, inputs.T @ inputs / count), factor]
    return torch.block_diag(*blocks).detach()


@pytest.mark.parametrize("samples", [1, 5, 9, 14])
@pytest.mark.parametrize("batch_size", [2, 14])
def test_the_algebra_at_any_rank(samples, batch_size, device):
    case = wide(device, samples)
    operator, expected = dense.build(Kronecker, case, dense.batches(case, batch_size), kind="empirical"), kfac(case)
    vector, damped = torch.randn(len(expected)).to(expected), expected + 0.01 * torch.eye(len(expected)).to(expected)
    dense.close(dense.matrix(operator), expected)
    dense.close(dense.matrix(-2 * operator), -2 * expected)
    dense.close(operator.diagonal(), expected.diagonal())
    dense.close(operator.solve(vector, 0.01), torch.linalg.solve(damped, vector))
    dense.close(operator.logdet(0.01), damped.logdet())
    values, vectors = operator.eigenpairs(len(expected))
    dense.close(vectors * values @ vectors.T, expected)
    dense.close(vectors @ vectors.T, torch.eye(len(expected)).to(expected))
    jacobian = reference.ggn_parts(case)[0].view(samples, 4, -1)
    dense.close(operator.predictive_variance(case.model, case.x, 0.01), jacobian @ damped.inverse() @ jacobian.mT)
    grads = reference.fisher_root(case) * samples**0.5
    arguments, scores = (case.model, case.loss, (case.x, case.y)), grads @ damped.inverse() @ grads.T
    dense.close(backjac.influence(*arguments, arguments[2], curvature=operator, damping=0.01), scores)
    dense.close(backjac.self_influence(*arguments, curvature=operator, damping=0.01), scores.diagonal())


@pytest.mark.parametrize("samples", [3, 9])
def test_ekfac_is_the_exact_diagonal_in_its_basis(samples, device):
    case = wide(device, samples)
    values, vectors = dense.build(Kronecker, case, kind="empirical", ekfac=True).eigenpairs(100)
    dense.close(values, (vectors.T @ reference.fisher_matrix(case) @ vectors).diagonal())


def test_no_square_matrix_is_made_or_saved(device):
    case = dense.small(device, hidden=200)
    operator = dense.build(Kronecker, case, dense.batches(case), ekfac=True)
    torch.save(operator.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert max(tensor.numel() for tensor in tensors_in(state)) == 7 * 200
    vector = torch.randn(operator.shape[0]).to(case.x)
    assert torch.equal(Kronecker.from_state_dict(state).solve(vector), operator.solve(vector))
    assert operator.factors["2.weight"][1].shape == (200, 200)


@pytest.mark.parametrize("kind", [Kronecker, Diagonal])
def test_the_default_damping_is_a_tenth_of_each_blocks_mean_eigenvalue(kind, device):
    case = wide(device, 3)
    case.x = case.x / 100  # so that the blocks differ in scale
    operator = dense.build(kind, case)
    matrix, vector = dense.matrix(operator), torch.randn(100).to(case.x)
    shifts = torch.cat([part.mean().expand(len(part)) / 10 for part in matrix.diagonal().split([36, 12, 48, 4])])
    expected = torch.linalg.solve(matrix + shifts.diag(), vector)
    dense.close(operator.solve(vector), expected)
    dense.close((1e-9 * operator).solve(vector), 1e9 * expected)
    dense.close((operator + operator).solve(vector), expected / 2, 1e-7)
    damping, batch = operator.relative_damping(), (case.x, case.y)
    options = {"curvature": operator}, {"curvature": operator, "damping": damping}
    dense.close(*(backjac.influence(case.model, case.loss, batch, batch, **each) for each in options))


def test_a_block_without_curvature_takes_the_mean_of_all(device):
    case = wide(device, 3)
    nn.init.zeros_(case.model[2].weight)  # as LoRA starts
    operator = dense.build(Kronecker, case)
    dense.close(operator.relative_damping(1.0)[:2], (operator.trace() / 100).expand(2))


def test_a_matrix_free_solve_is_undamped_by_default(device):
    case = Case(nn.Linear(2, 1).double(), *torch.randn(9, 3).double().split(2, 1), nn.MSELoss()).to(device)
    vector = torch.randn(3).to(case.x)
    dense.close(dense.build(GGN, case).solve(vector), torch.linalg.solve(reference.ggn_matrix(case), vector))
