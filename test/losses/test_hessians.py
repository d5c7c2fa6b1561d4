"""The closed forms, against autograd's Hessian."""

import pytest
import torch
from torch import nn

import backjac
from backjac.losses import DiagonalHessian, SoftmaxHessian
from test.checks import assert_same, randn
from test.reference import hessian


def softmax_case(device, shape, axis, scale=1):
    logits, targets = (scale * randn(device, *shape)).requires_grad_(), randn(device, *shape).abs()
    closed = SoftmaxHessian(logits.detach().log_softmax(axis), axis, targets.sum(axis, keepdim=True))
    return closed, hessian(-(targets * logits.log_softmax(axis)).sum(), logits), shape


def diagonal_case(device):
    diagonal = randn(device, 2, 3).abs()
    return DiagonalHessian(diagonal), diagonal.flatten().diag(), (2, 3)


FORMS = {
    "classes_last": lambda device: softmax_case(device, (2, 4), -1),
    "classes_between": lambda device: softmax_case(device, (2, 3, 2), 1),
    "classes_first": lambda device: softmax_case(device, (3, 2), 0),
    "one_class": lambda device: softmax_case(device, (3, 1), 1),
    "saturated": lambda device: softmax_case(device, (4, 3), 1, scale=2000),
    "diagonal": diagonal_case,
}


@pytest.mark.parametrize("form", FORMS)
def test_products_and_roots(form, device):
    closed, expected, shape = FORMS[form](device)
    assert_same(closed.mat_prod(torch.eye(len(expected)).to(expected).view(-1, *shape)).flatten(1), expected)
    block = torch.arange(closed.weights.numel(), device=device).view(closed.weights.shape).expand(shape).flatten()
    root = closed.root(torch.arange(closed.rank, device=device)).flatten(1)
    assert_same(root.T @ root * (block[:, None] == block), expected)


@pytest.mark.parametrize("form", ["classes_between", "diagonal"])
def test_draws_have_the_hessian_as_their_covariance(form, device):
    closed, expected, _ = FORMS[form](device)
    generator = torch.Generator().manual_seed(0)
    draws = torch.stack([closed.sample(generator).flatten() for _ in range(4000)])
    assert (draws.T @ draws / len(draws) - expected).norm() < 0.08 * expected.norm()


def test_a_draw_needs_no_matrix_of_classes_by_classes(device):
    log_probabilities = torch.randn(2, 1_000_000, device=device).log_softmax(1)  # such a matrix would take 4 TB
    draw = SoftmaxHessian(log_probabilities, 1, torch.ones(2, 1, device=device)).sample(None)
    assert (draw < 0).sum(1).tolist() == [1, 1]


@pytest.mark.parametrize("wrong", [nn.MSELoss(), torch.sum, int])
def test_register_loss_takes_a_module_class(wrong):
    with pytest.raises(TypeError, match=r"register_loss\(MyLoss\)"):
        backjac.register_loss(wrong)
