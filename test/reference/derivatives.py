"""Derivatives of any tensors. ``by`` is a tensor, several tensors, or a model for its trainable parameters.

P is the number of entries of ``by``. What does not depend on a tensor has the derivative zero.
"""

import torch
from torch import nn


def trainable(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def _listed(by):
    if isinstance(by, nn.Module):
        return list(trainable(by).values())
    return [by] if torch.is_tensor(by) else list(by)


def _gradient(scalar, tensors, create_graph):
    if not scalar.requires_grad:
        return [torch.zeros_like(tensor) for tensor in tensors]
    parts = torch.autograd.grad(scalar, tensors, retain_graph=True, create_graph=create_graph, materialize_grads=True)
    return [part.to_dense() for part in parts]


def gradient(scalar, by, create_graph=False):
    """[P]"""
    return flat(_gradient(scalar, _listed(by), create_graph))


def gradients(scalars, by, create_graph=False):
    """[N, *t.shape] for each tensor t of ``by``: the gradient of each of N scalars."""
    tensors = _listed(by)
    return [torch.stack(column) for column in zip(*(_gradient(scalar, tensors, create_graph) for scalar in scalars))]


def loop(scalars, model, create_graph=False):
    """{name: [N, *p.shape]}"""
    return dict(zip(trainable(model), gradients(scalars, model, create_graph)))


def jacobian(output, by, create_graph=False):
    """[output.numel(), P]"""
    return torch.cat([part.reshape(output.numel(), -1) for part in gradients(output.flatten(), by, create_graph)], 1)


def hessian(scalar, by):
    """[P, P]"""
    tensors = _listed(by)
    return jacobian(gradient(scalar, tensors, create_graph=True), tensors)


def hessian_at(loss, output):
    """[output.numel(), output.numel()]: the Hessian of the function ``loss``, without what led to ``output``."""
    cut = output.detach().requires_grad_()
    return hessian(loss(cut), cut)


def ggn(output, loss, by):
    """[P, P]: Jᵀ H J, where H is the Hessian of the function ``loss`` at ``output``."""
    J = jacobian(output, by)
    return J.T @ hessian_at(loss, output) @ J


def hessian_blocks(model, scalar):
    """{name: [p.numel(), p.numel()]}"""
    return {name: hessian(scalar, p) for name, p in trainable(model).items()}


def ggn_blocks(model, output, loss):
    """{name: [p.numel(), p.numel()]}"""
    H = hessian_at(loss, output)
    parts = {name: J.reshape(len(H), -1) for name, J in loop(output.flatten(), model).items()}
    return {name: J.T @ H @ J for name, J in parts.items()}


def diagonals(model, blocks):
    """{name: [*p.shape]}"""
    return {name: blocks[name].diagonal().view(p.shape) for name, p in trainable(model).items()}


def shaped_jacobian(output, input, create_graph=False):
    """[*output.shape, *input.shape]"""
    return jacobian(output, input, create_graph).reshape(output.shape + input.shape)


def batch_jacobian(output, input, create_graph=False):
    """[N, *out, *in]"""
    full = shaped_jacobian(output, input, create_graph)
    return torch.stack([full[n].select(output.dim() - 1, n) for n in range(len(output))])


def input_jacobian(model, x):
    """[N, *out, *in]"""
    x = x.clone().requires_grad_()
    return batch_jacobian(model(x.clone()), x)


def kernel(first, second=None):
    """[N1, N2, C, C], from two dictionaries of Jacobians [N, C, *p.shape]."""
    pairs = zip(first.values(), (second or first).values())
    return sum(
        torch.einsum("ncp,mdp->nmcd", a.reshape(*a.shape[:2], -1), b.reshape(*b.shape[:2], -1)) for a, b in pairs
    )
