"""Each quantity twice: by backjac, and by its definition in plain autograd. The parameters lie along the last axis."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from backjac import extensions, operators
from backjac.extensions.extraction import extract
from backjac.jacobians import ntk
from backjac.selftest.problems import Problem, summed_cross_entropy

MAX_NORM = 0.1


def gradient(problem: Problem) -> Tensor:
    """The flat gradient ``[P]`` of the loss, by plain autograd."""
    return _derivative(problem.loss(), problem)


def _extracted(extension: extensions.Extension, problem: Problem) -> Tensor:
    problem.model.zero_grad()
    with extract(extension):
        problem.loss().backward()
    values = [getattr(parameter, extension.attribute) for parameter in problem.model.parameters()]
    if isinstance(extension, extensions.BatchL2Grad):
        return torch.stack(values).sum(0)
    return _joined(values, kept_axes=isinstance(extension, extensions.BatchGrad))


def _product(kind: type[operators.GGN | operators.Hessian], problem: Problem) -> Tensor:
    product: Tensor = kind(problem.model, summed_cross_entropy, (problem.x, problem.y)) @ problem.vector
    return product


QUANTITIES: dict[str, Callable[[Problem], Tensor]] = {
    "BatchGrad": functools.partial(_extracted, extensions.BatchGrad()),
    "BatchL2Grad": functools.partial(_extracted, extensions.BatchL2Grad()),
    "Variance": functools.partial(_extracted, extensions.Variance()),
    "ClippedGradSum": functools.partial(_extracted, extensions.ClippedGradSum(MAX_NORM)),
    "DiagGGNExact": functools.partial(_extracted, extensions.DiagGGNExact()),
    "GGN @ v": functools.partial(_product, operators.GGN),
    "Hessian @ v": functools.partial(_product, operators.Hessian),
    "ntk": lambda problem: ntk(problem.model, problem.x),
}


@sdpa_kernel(SDPBackend.MATH)  # the others have no second derivative
def definitions(problem: Problem) -> dict[str, Tensor]:
    """The value of each of the `QUANTITIES`, and of "gradient", by plain autograd."""
    logits = problem.model(problem.x)
    jacobian = torch.stack([_derivative(logit, problem) for logit in logits.flatten()]).unflatten(0, logits.shape)
    grads = torch.stack([_derivative(summed_cross_entropy(*row), problem) for row in zip(logits, problem.y)])
    chances = logits.detach().softmax(1)
    weighted = (chances.diag_embed() - chances[:, :, None] * chances[:, None]) @ jacobian  # H J, [N, C, P]
    total = _derivative(summed_cross_entropy(logits, problem.y), problem, create_graph=True)
    return {
        "gradient": total.detach(),
        "BatchGrad": grads,
        "BatchL2Grad": grads.square().sum(1),
        "Variance": grads.var(0, correction=0),
        "ClippedGradSum": (MAX_NORM / grads.norm(dim=1)).clamp(max=1) @ grads,
        "DiagGGNExact": (jacobian * weighted).sum((0, 1)),
        "GGN @ v": torch.einsum("ncp,nc->p", jacobian, weighted @ problem.vector),
        "Hessian @ v": _derivative(total @ problem.vector, problem),
        "ntk": torch.einsum("ncp,mdp->nmcd", jacobian, jacobian),
    }


def _derivative(scalar: Tensor, problem: Problem, create_graph: bool = False) -> Tensor:
    parameters = list(problem.model.parameters())
    return _joined(torch.autograd.grad(scalar, parameters, retain_graph=True, create_graph=create_graph))


def _joined(values: Iterable[Tensor], kept_axes: int = 0) -> Tensor:
    return torch.cat([value.flatten(int(kept_axes)) for value in values], -1)
