"""What `backjac.extract` can compute. Each extension stores its result on every trainable parameter.

For a parameter p and N samples, g_n is sample n's share of ``p.grad``, so it includes the 1/N of a mean.
G = Σ_n J_nᵀ H_n J_n is the generalised Gauss-Newton matrix (GGN): J_n is the Jacobian of the sample's outputs by p, and
H_n the Hessian of the loss by those outputs.

Several extensions share these options:

- ``subsampling``: the indices, or a boolean mask, of the samples that count.
- ``mc_samples``, ``generator``: the number of random draws for each sample, and their source.
- ``likelihood``: a function from the model's outputs to a distribution, whose Fisher matrix then takes the place of G.
"""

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
