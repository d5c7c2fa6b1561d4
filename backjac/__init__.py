"""More out of a backward pass: per-sample gradients and Jacobians, curvature, and second-order optimizers."""

from backjac import derivatives, errors, extensions, losses
from backjac._memory import set_memory_limit
from backjac.derivatives import check_derivatives, derivatives_of, register
from backjac.diagnostics import explain, verify
from backjac.engine import disable, extend, unextend
from backjac.extensions.extraction import extract
from backjac.losses import register_loss

__version__ = "0.1.0"

backpack = extract

__all__ = [
    "backpack",
    "check_derivatives",
    "derivatives",
    "derivatives_of",
    "disable",
    "errors",
    "explain",
    "extend",
    "extensions",
    "extract",
    "losses",
    "register",
    "register_loss",
    "set_memory_limit",
    "unextend",
    "verify",
]
