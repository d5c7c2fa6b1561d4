"""Checks of a model with fused kernels against a plain float64 twin."""

import torch

import backjac
from backjac.engine.graph.trace import walk
from backjac.operators import GGN, Hessian
from test import reference


def half_squares(out, _=None):
    return out.to(torch.promote_types(out.dtype, torch.float32)).square().sum() / 2


def trainable(model):
    return list(reference.trainable(model).values())


def jacobian(out, parameters):
    """``[N, C, P]``."""
    return reference.jacobian(out, parameters).unflatten(0, (len(out), -1))


def assert_near(found, expected, tolerance):
    found, expected = (t.detach().to("cpu", torch.float64).flatten() for t in (found, expected))
    assert (found - expected).norm() <= tolerance * expected.norm()


def assert_has_node(out, word):
    assert any(word in type(node).__name__ for node in walk([out.grad_fn]))


def assert_sweeps(model, x, out, parameters, tolerance, per_sample=True):
    """Jacobians and curvature products, where ``out`` is the twin's output and ``parameters`` are the twin's."""
    J = jacobian(out, parameters)
    if per_sample:
        assert_near(torch.cat([j.flatten(2) for j in backjac.param_jacobian(model, x).values()], 2), J, tolerance)
        assert "last resort" not in {handling.path for handling in backjac.explain(model, x).values()}
    v, J = torch.randn(J.shape[2]).to(J), J.flatten(0, 1)
    own = v.to(trainable(model)[0])
    assert_near(GGN(model, half_squares, (x, None), reduction="sum") @ own, J.T @ (J @ v), tolerance)
    expected = reference.gradient(reference.gradient(half_squares(out), parameters, create_graph=True) @ v, parameters)
    assert_near(Hessian(model, half_squares, (x, None), reduction="sum") @ own, expected, tolerance)
