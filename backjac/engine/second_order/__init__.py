"""Curvature that no single root of the loss Hessian gives: the Hessian's diagonal, block products and KFRA."""
