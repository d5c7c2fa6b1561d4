"""Plain autograd, one entry at a time."""

import copy

import torch

from test import reference
from test.zoo import FLOAT32_INSIDE, Case


def assert_close(actual, expected, name=""):
    tolerance = 1e-5 if name in FLOAT32_INSIDE else 1e-9
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def jacobian(output, input, create_graph=False):
    """[*output.shape, *input.shape]"""
    options = {"retain_graph": True, "create_graph": create_graph, "materialize_grads": True}
    rows = [torch.autograd.grad(entry, input, **options)[0] for entry in output.flatten()]
    return torch.stack(rows).reshape(output.shape + input.shape)


def batch_jacobian(output, input, create_graph=False):
    """[N, *out, *in]"""
    full = jacobian(output, input, create_graph)
    return torch.stack([full[n].select(output.dim() - 1, n) for n in range(len(output))])


def input_jacobian(model, x):
    x = x.clone().requires_grad_()
    return batch_jacobian(model(x.clone()), x)


def param_jacobian(model, x):
    """{name: [N, *out, *p.shape]}"""
    shape, flat = copy.deepcopy(model)(x.clone()).shape, reference.jacobians(Case(model, x, None, None))
    return {name: J.reshape(shape + J.shape[2:]) for name, J in flat.items()}


def kernel(first, second=None):
    """[N1, N2, C, C], from two dictionaries of [N, C, *p]."""
    pairs = zip(first.values(), (second or first).values())
    return sum(
        torch.einsum("ncp,mdp->nmcd", a.reshape(*a.shape[:2], -1), b.reshape(*b.shape[:2], -1)) for a, b in pairs
    )
