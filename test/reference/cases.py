"""What each quantity is for a case of the zoo. Call these on a case that no library has extended.

A dictionary has the trainable parameters by name: tied ones once, and unused ones with zeros. A matrix has their P
entries in that order.
"""

import copy
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from test.reference.derivatives import gradient, hessian, hessian_at, loop, trainable


def _weight_norm(v, g, dim=0):
    # torch 2.13's fused torch._weight_norm has a wrong second derivative (gradgradcheck fails).
    return v * g / torch.norm_except_dim(v, 2, dim)


@contextmanager
def twice_differentiable(model):
    """The same function, without fused kernels and without checkpointing."""
    switched = [m for m in model.modules() if getattr(m, "checkpointing", False)]
    for m in switched:
        m.checkpointing = False
    try:
        without_cudnn = torch.backends.cudnn.flags(enabled=False, allow_tf32=False)
        with sdpa_kernel(SDPBackend.MATH), without_cudnn, mock.patch.object(torch, "_weight_norm", _weight_norm):
            yield
    finally:
        for m in switched:
            m.checkpointing = True


def denominator(loss, output, y):
    """What the loss divides the sum of its unreduced terms by."""
    if loss.reduction == "sum":
        return 1
    assert loss.reduction == "mean"
    if not isinstance(loss, (nn.CrossEntropyLoss, nn.NLLLoss)):
        return output.numel()
    if y.is_floating_point():  # soft targets: class weights do NOT enter the mean
        return output.numel() // output.shape[1]
    kept = y[y != loss.ignore_index]
    return kept.numel() if loss.weight is None else loss.weight[kept].sum()


def loss_shares(loss, output, y):
    """[N]: each sample's share of the reduced loss. They sum to ``loss(output, y)``."""
    unreduced = copy.deepcopy(loss)
    unreduced.reduction = "none"
    return unreduced(output, y).reshape(len(output), -1).sum(1) / denominator(loss, output, y)


def batch_grad(case):
    """{name: [N, *p.shape]}: the gradient of each sample's share. It sums over axis 0 to ``.grad``."""
    with twice_differentiable(case.model):
        return loop(loss_shares(case.loss, case.model(case.x), case.y), case.model)


def param_jacobian(model, x):
    """{name: [N, *out, *p.shape]}"""
    with twice_differentiable(model):
        output = model(x)
        return {name: J.reshape(output.shape + J.shape[1:]) for name, J in loop(output.flatten(), model).items()}


def jacobians(case):
    """{name: [N, outputs of a sample, *p.shape]}"""
    with twice_differentiable(case.model):
        output = case.model(case.x)
        return {name: J.unflatten(0, (len(output), -1)) for name, J in loop(output.flatten(), case.model).items()}


def ggn_parts(case):
    """J, [N * outputs, P], and the loss's Hessian H. A closing LogSoftmax belongs to the NLLLoss after it."""
    if isinstance(case.loss, nn.NLLLoss):
        log_softmax, nll = case.model[-1], case.loss
        case = replace(case, model=case.model[:-1], loss=lambda f, y: nll(log_softmax(f), y))
    H = hessian_at(lambda f: case.loss(f, case.y), case.model(case.x))
    return torch.cat([J.reshape(len(H), -1) for J in jacobians(case).values()], 1), H


def ggn_matrix(case):
    """[P, P]: Jᵀ H J."""
    J, H = ggn_parts(case)
    return J.T @ H @ J


def diag_ggn(case):
    """{name: [*p.shape]}"""
    (J, H), parameters = ggn_parts(case), trainable(case.model)
    parts = (J * (H @ J)).sum(0).split([p.numel() for p in parameters.values()])
    return {name: part.view(p.shape) for (name, p), part in zip(parameters.items(), parts)}


def hessian_matrix(case):
    """[P, P]"""
    with twice_differentiable(case.model):
        return hessian(case.loss(case.model(case.x), case.y), case.model)


def hessian_times(case, matrix):
    """[P, K], for a matrix [P, K]."""
    with twice_differentiable(case.model):
        slope = gradient(case.loss(case.model(case.x), case.y), case.model, create_graph=True)
        return torch.stack([gradient(slope @ column, case.model) for column in matrix.T], 1)


def diag_hessian(case):
    """{name: [*p.shape]}"""
    with twice_differentiable(case.model):
        loss = case.loss(case.model(case.x), case.y)
        return {name: hessian(loss, p).diagonal().view(p.shape) for name, p in trainable(case.model).items()}


def fisher_root(case):
    """[N, P]: R with the empirical Fisher Rᵀ R."""
    shares = torch.cat([part.reshape(len(part), -1) for part in batch_grad(case).values()], 1)
    return shares * denominator(case.loss, case.model(case.x), case.y) ** 0.5


def fisher_matrix(case):
    """[P, P]"""
    root = fisher_root(case)
    return root.T @ root
