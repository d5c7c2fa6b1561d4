"""Slow, plain-autograd references. Call them on a case that no library has extended.

Each function returns ``{parameter name: tensor}`` over the trainable parameters (tied
ones once, unused ones as zeros) and leaves ``.grad`` alone.
"""

import copy
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel


def trainable(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def _weight_norm(v, g, dim=0):
    # torch 2.13's fused torch._weight_norm has a wrong second derivative (gradgradcheck fails).
    return v * g / torch.norm_except_dim(v, 2, dim)


@contextmanager
def _plain(model):
    """Same function, but twice differentiable: no fused kernels, no checkpointing."""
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


def _grad(scalar, params, create_graph=False):
    if not scalar.requires_grad:
        return {name: torch.zeros_like(p) for name, p in params.items()}
    grads = torch.autograd.grad(
        scalar, list(params.values()), retain_graph=True, create_graph=create_graph, materialize_grads=True
    )
    return dict(zip(params, grads))


def _stacked_grads(scalars, params):
    rows = [_grad(s, params) for s in scalars]
    return {name: torch.stack([row[name] for row in rows]) for name in params}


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


def unreduced(loss):
    loss = copy.deepcopy(loss)
    loss.reduction = "none"
    return loss


def loss_shares(loss, output, y):
    """[N]: each sample's share of the reduced loss. They sum to ``loss(output, y)``."""
    terms = unreduced(loss)(output, y)
    return terms.reshape(len(output), -1).sum(1) / denominator(loss, output, y)


def batch_grad(case):
    """[N, *p.shape]: gradient of each sample's share. Sums over axis 0 to ``.grad``."""
    with _plain(case.model):
        shares = loss_shares(case.loss, case.model(case.x), case.y)
        return _stacked_grads(shares, trainable(case.model))


def jacobians(case):
    """[N, outputs per sample (flattened), *p.shape]: d output / d parameter."""
    with _plain(case.model):
        output = case.model(case.x)
        flat = _stacked_grads(output.flatten(), trainable(case.model))
    return {name: J.unflatten(0, (len(output), -1)) for name, J in flat.items()}


def loss_hessian(case):
    """[N * outputs, N * outputs]: Hessian of the reduced loss wrt the model output."""
    output = case.model(case.x).detach()
    H = torch.autograd.functional.hessian(lambda f: case.loss(f, case.y), output)
    return H.reshape(output.numel(), output.numel())


def diag_ggn(case):
    """[*p.shape]: diagonal of J^T H J. A closing LogSoftmax belongs to the NLLLoss after it."""
    if isinstance(case.loss, nn.NLLLoss):
        log_softmax, nll = case.model[-1], case.loss
        case = replace(case, model=case.model[:-1], loss=lambda f, y: nll(log_softmax(f), y))
    H = loss_hessian(case)
    result = {}
    for name, J in jacobians(case).items():
        shape, J = J.shape[2:], J.reshape(len(H), -1)
        result[name] = (J * (H @ J)).sum(0).reshape(shape)
    return result


def diag_hessian(case):
    """[*p.shape]: diagonal of the Hessian of the reduced loss, one entry at a time."""
    params = trainable(case.model)
    result = {}
    with _plain(case.model):
        grads = _grad(case.loss(case.model(case.x), case.y), params, create_graph=True)
        for name, p in params.items():
            entries = [_grad(g, {name: p})[name].flatten()[i] for i, g in enumerate(grads[name].flatten())]
            result[name] = torch.stack(entries).reshape(p.shape)
    return result
