"""Curvature matrices as linear operators, each built from ``(model, lossfunc, data)``."""

from backjac.operators.approximations import Diagonal, Kronecker
from backjac.operators.base import Operator
from backjac.operators.curvature import GGN, Fisher, Hessian
from backjac.operators.stored import StoredSum

__all__ = ["GGN", "Diagonal", "Fisher", "Hessian", "Kronecker", "Operator", "StoredSum"]
