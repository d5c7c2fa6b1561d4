"""Hessians of losses with respect to their input, and their square roots."""

from backjac.losses.hessians import DiagonalHessian, LossHessian, SoftmaxHessian
from backjac.losses.registry import register_loss

__all__ = ["DiagonalHessian", "LossHessian", "SoftmaxHessian", "register_loss"]
