"""Jacobians, Hessians and tangent kernels, each in one call."""

from backjac.jacobians.kernel import ntk
from backjac.jacobians.models import input_jacobian, jvp, param_jacobian, vjp
from backjac.jacobians.tensors import batch_hessian, batch_jacobian, hessian, jacobian

__all__ = [
    "batch_hessian",
    "batch_jacobian",
    "hessian",
    "input_jacobian",
    "jacobian",
    "jvp",
    "ntk",
    "param_jacobian",
    "vjp",
]
