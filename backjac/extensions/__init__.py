"""What `backjac.extract` can compute. Each extension stores its result on every trainable parameter."""

from backjac.engine import ExactRoot, Gradient, SampledRoot
from backjac.extensions.base import Extension
from backjac.extensions.first_order import (
    BatchDotGrad,
    BatchGrad,
    BatchL2Grad,
    ClippedGradSum,
    SumGradSquared,
    Variance,
)
from backjac.extensions.ggn import BatchDiagGGNExact, BatchDiagGGNMC, DiagGGNExact, DiagGGNMC, SqrtGGNExact, SqrtGGNMC
from backjac.extensions.hessian import DiagHessianMC
from backjac.extensions.kronecker import KFAC, KFLR

__all__ = [
    "BatchDiagGGNExact",
    "BatchDiagGGNMC",
    "BatchDotGrad",
    "BatchGrad",
    "BatchL2Grad",
    "ClippedGradSum",
    "DiagGGNExact",
    "DiagGGNMC",
    "DiagHessianMC",
    "ExactRoot",
    "Extension",
    "Gradient",
    "KFAC",
    "KFLR",
    "SampledRoot",
    "SqrtGGNExact",
    "SqrtGGNMC",
    "SumGradSquared",
    "Variance",
]
