"""Second-order optimizers, as subclasses of `torch.optim.Optimizer`."""

from backjac.optim._base import SkippedStepWarning
from backjac.optim.diagonal_newton import DiagonalNewton
from backjac.optim.hessian_free import HessianFree
from backjac.optim.kfac import KFAC
from backjac.optim.levenberg_marquardt import LevenbergMarquardt

__all__ = ["KFAC", "DiagonalNewton", "HessianFree", "LevenbergMarquardt", "SkippedStepWarning"]
