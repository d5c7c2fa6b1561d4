"""Iterations for a symmetric matrix that is known only by its products with flat vectors. Internal."""

from backjac.linalg.lanczos import Multiply, norm
from backjac.linalg.solvers import Iterate, conjugate_gradients, solve
from backjac.linalg.spectra import inverse_root, quadrature, top_eigenpairs

__all__ = [
    "Iterate",
    "Multiply",
    "conjugate_gradients",
    "inverse_root",
    "norm",
    "quadrature",
    "solve",
    "top_eigenpairs",
]
