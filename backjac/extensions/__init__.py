"""What `backjac.extract` can compute. Each extension stores its result on every trainable parameter."""

from backjac.engine import ExactRoot, Gradient, SampledRoot
from backjac.extensions.base import Extension
from backjac.extensions.clipping import ClippedGradSum
from backjac.extensions.first_order import (
    BatchDotGrad,
    BatchGrad,
    BatchL2Grad,
    SumGradSquared,
    Variance,
)
from backjac.extensions.ggn import BatchDiagGGNExact, BatchDiagGGNMC, DiagGGNExact, DiagGGNMC, SqrtGGNExact, SqrtGGNMC
from backjac.extensions.hessian import BatchDiagHessian, DiagHessian, DiagHessianMC
from backjac.extensions.kfra import KFRA
from backjac.extensions.kronecker import KFAC, KFLR
from backjac.extensions.products import GGNMP, HMP, PCHMP
from backjac.extensions.projections import GradDot, ProjectedGrad

__all__ = [
    "BatchDiagGGNExact",
    "BatchDiagGGNMC",
    "BatchDiagHessian",
    "BatchDotGrad",
    "BatchGrad",
    "BatchL2Grad",
    "ClippedGradSum",
    "DiagGGNExact",
    "DiagGGNMC",
    "DiagHessian",
    "DiagHessianMC",
    "ExactRoot",
    "Extension",
    "GGNMP",
    "GradDot",
    "Gradient",
    "HMP",
    "KFAC",
    "KFLR",
    "KFRA",
    "PCHMP",
    "ProjectedGrad",
    "SampledRoot",
    "SqrtGGNExact",
    "SqrtGGNMC",
    "SumGradSquared",
    "Variance",
]
