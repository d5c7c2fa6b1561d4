"""More out of a backward pass: per-sample gradients and Jacobians, curvature, and second-order optimizers."""

from backjac import derivatives, distributed, errors, extensions, losses, operators, optim, privacy
from backjac._memory import set_memory_limit
from backjac.attribution import GradientIndex, influence, self_influence
from backjac.derivatives import check_derivatives, derivatives_of, register
from backjac.diagnostics import explain, verify
from backjac.engine import disable, extend, penalty, per_sample, unextend
from backjac.extensions.extraction import extract
from backjac.jacobians import (
    batch_hessian,
    batch_jacobian,
    hessian,
    input_jacobian,
    jacobian,
    jvp,
    ntk,
    param_jacobian,
    vjp,
)
from backjac.losses import register_loss
from backjac.noise import gradient_noise_scale

__version__ = "0.1.0"

backpack = extract

__all__ = [
    "GradientIndex",
    "backpack",
    "batch_hessian",
    "batch_jacobian",
    "check_derivatives",
    "derivatives",
    "derivatives_of",
    "disable",
    "distributed",
    "errors",
    "explain",
    "extend",
    "extensions",
    "extract",
    "gradient_noise_scale",
    "hessian",
    "influence",
    "input_jacobian",
    "jacobian",
    "jvp",
    "losses",
    "ntk",
    "param_jacobian",
    "operators",
    "optim",
    "penalty",
    "per_sample",
    "privacy",
    "register",
    "register_loss",
    "self_influence",
    "set_memory_limit",
    "unextend",
    "verify",
    "vjp",
]
