"""Dense curvature matrices from plain autograd, and small problems to compare on."""

from dataclasses import replace

import torch
from torch import nn

from test import reference
from test.zoo import Case


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def ggn_parts(case):
    """J and H."""
    if isinstance(case.loss, nn.NLLLoss):
        log_softmax, nll = case.model[-1], case.loss
        case = replace(case, model=case.model[:-1], loss=lambda f, y: nll(log_softmax(f), y))
    hessian = reference.loss_hessian(case)
    return torch.cat([part.reshape(len(hessian), -1) for part in reference.jacobians(case).values()], 1), hessian


def ggn(case):
    jacobian, hessian = ggn_parts(case)
    return jacobian.T @ hessian @ jacobian


def hessian_times(case, matrix):
    params = reference.trainable(case.model)
    with reference._plain(case.model):
        gradient = flat(reference._grad(case.loss(case.model(case.x), case.y), params, create_graph=True).values())
        return torch.stack([flat(reference._grad(gradient @ column, params).values()) for column in matrix.T], 1)


def hessian(case):
    parameters = flat(reference.trainable(case.model).values())
    return hessian_times(case, torch.eye(len(parameters)).to(parameters))


def fisher_root(case):
    """R with the empirical Fisher Rᵀ R."""
    shares = torch.cat([part.reshape(len(part), -1) for part in reference.batch_grad(case).values()], 1)
    return shares * reference.denominator(case.loss, case.model(case.x), case.y) ** 0.5


def fisher(case):
    root = fisher_root(case)
    return root.T @ root


def matrix(operator):
    return operator @ torch.eye(operator.shape[0], dtype=operator.dtype, device=operator.device)


def small(device, hidden=5, samples=7):
    """A float64 classifier with 3 inputs and 4 classes."""
    model = nn.Sequential(nn.Linear(3, hidden), nn.Tanh(), nn.Linear(hidden, 4)).double()
    return Case(model, torch.randn(samples, 3).double(), torch.randint(4, (samples,)), nn.CrossEntropyLoss()).to(device)


def batches(case, size=2):
    return list(zip(case.x.split(size), case.y.split(size)))


def build(kind, case, data=None, /, **options):
    return kind(case.model, case.loss, (case.x, case.y) if data is None else data, **options)


def close(actual, expected, tolerance=1e-9):
    """Relative to the largest entry."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * float(expected.abs().max()))
