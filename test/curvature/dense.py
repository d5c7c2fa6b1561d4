"""What the tests of the second-order extensions share: one pass under `extract`, and dense autograd references."""

import torch
from torch import nn
from torch.testing import assert_close

import backjac
from test.reference import trainable


def mlp(device, sizes=(3, 5, 4), activation=nn.Tanh):
    layers = [layer for pair in zip(sizes, sizes[1:]) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1]).to(device, torch.float64)


def randn(device, *shape):
    return torch.randn(*shape, dtype=torch.float64).to(device)


def stored(model, extension):
    return {name: getattr(p, extension.attribute) for name, p in trainable(model).items()}


def extracted(model, scalar, extension):
    """``{name: value}`` from one backward pass of ``scalar()``."""
    backjac.extend(model)
    loss = scalar()
    with backjac.extract(extension):
        loss.backward()
    return stored(model, extension)


def jacobian(output, by):
    """[output.numel(), t.numel()] for each tensor t in ``by``."""
    if not output.requires_grad:
        return [t.new_zeros(output.numel(), t.numel()) for t in by]
    units = torch.eye(output.numel(), dtype=output.dtype, device=output.device).view(-1, *output.shape)
    rows = torch.autograd.grad(output, by, units, retain_graph=True, allow_unused=True, is_grads_batched=True)
    return [t.new_zeros(len(units), t.numel()) if J is None else J.reshape(len(units), -1) for t, J in zip(by, rows)]


def hessian(scalar, by):
    (gradient,) = torch.autograd.grad(scalar, by, create_graph=True, materialize_grads=True)
    return jacobian(gradient, [by])[0]


def hessian_blocks(model, scalar):
    return {name: hessian(scalar, p) for name, p in trainable(model).items()}


def ggn_blocks(model, output, loss):
    """Each parameter's block of Jᵀ H J, where H is the Hessian of ``loss`` at ``output``."""
    cut, parameters = output.detach().requires_grad_(), trainable(model)
    H = hessian(loss(cut), cut)
    return {name: J.T @ H @ J for name, J in zip(parameters, jacobian(output, list(parameters.values())))}


def diagonals(model, blocks):
    return {name: blocks[name].diagonal().view(p.shape) for name, p in trainable(model).items()}


def assert_same(actual, expected, tolerance=1e-10):
    assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def relative_error(actual, expected):
    """The largest among the parameters."""
    return max(float((actual[name] - value).norm() / value.norm()) for name, value in expected.items())
