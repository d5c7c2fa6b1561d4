"""Posteriors under a mean loss, between samples, and with the prior that the data choose."""

import functools

import pytest
import torch
import torch.nn.functional as F

from backjac.operators import GGN, Diagonal, Fisher, Hessian, Kronecker
from test import reference
from test.operators import dense


@pytest.fixture
def case(device):
    return dense.small(device)


@pytest.mark.parametrize("size", [3, 7])
def test_summed_undoes_a_mean_over_the_labels_that_count(size, case):
    case.y[0] = -100
    total = functools.partial(F.cross_entropy, reduction="sum")
    for kind, expected in (
        (GGN, reference.ggn_matrix(case)),
        (Hessian, reference.hessian_matrix(case)),
        (Fisher, reference.fisher_matrix(case)),
    ):
        for loss in case.loss, total:
            dense.close(dense.matrix(kind(case.model, loss, dense.batches(case, size), summed=True)), 6 * expected)
    for kind, options in (Diagonal, {}), (Kronecker, {"kind": "ggn", "ekfac": True}):
        operator = dense.build(kind, case, dense.batches(case, size), summed=True, **options)
        dense.close(operator.trace(), 6 * reference.ggn_matrix(case).trace())


@pytest.mark.parametrize("kind", [GGN, Kronecker, Diagonal])
def test_the_joint_covariance(kind, case):
    operator, jacobian = dense.build(kind, case), reference.ggn_parts(case)[0]
    expected = jacobian @ torch.linalg.solve(dense.matrix(operator) + 0.1 * torch.eye(44).to(case.x), jacobian.T)
    dense.close(operator.predictive_variance(case.model, case.x, 0.1, joint=True), expected.view(7, 4, 7, 4), 1e-7)
    with pytest.raises(ValueError, match="diagonal=True or joint=True"):
        operator.predictive_variance(case.model, case.x, 0.1, joint=True, diagonal=True)


@pytest.mark.parametrize("kind", [Kronecker, Diagonal])
def test_the_default_prior_maximises_the_marginal_likelihood(kind, case):
    operator = kind.from_state_dict(dense.build(kind, case, summed=True).state_dict())
    prior, weights = operator.likeliest_prior(), reference.flat(case.model.parameters()).detach()
    log_prior = prior.log().requires_grad_()
    shifts = log_prior.exp().repeat_interleave(torch.tensor([15, 5, 20, 4], device=prior.device))
    cost = (dense.matrix(operator) + shifts.diag()).logdet() - shifts.log().sum() + shifts @ weights.square()
    assert torch.autograd.grad(cost, log_prior)[0].abs().max() < 1e-4
    dense.close(*(operator.predictive_variance(case.model, case.x, each) for each in (None, prior)))
    dense.close(*(operator.sample(2, each, torch.Generator().manual_seed(0)) for each in (None, prior)))


def test_a_tensor_of_zeros_takes_the_others_prior(case):
    torch.nn.init.zeros_(case.model[0].bias)
    prior = dense.build(Kronecker, case, summed=True).likeliest_prior()
    assert prior[1] == prior[[0, 2, 3]].median()


@pytest.mark.parametrize("size", [3, 7])
def test_a_prior_is_chosen_only_for_a_sum(size, case):
    data = dense.batches(case, size)
    mean, total = dense.build(Diagonal, case, data), dense.build(Diagonal, case, data, summed=True)
    state = total.state_dict() | {"version": 1}
    del state["squared_norms"]
    for operator in mean, mean + total, Diagonal.from_state_dict(state), dense.build(GGN, case, summed=True):
        with pytest.raises(ValueError, match="summed=True.*pass damping="):
            operator.predictive_variance(case.model, case.x)
    case.loss.reduction = "sum"
    dense.close(dense.build(Diagonal, case, data).likeliest_prior(), total.likeliest_prior())
