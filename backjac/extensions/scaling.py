"""How each result changes when the loss is multiplied by a positive number."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from backjac import extensions as E
from backjac.extensions.base import Extension, Result
from backjac.extensions.batches import rewrite, unreduced_results
from backjac.extensions.kronecker import KroneckerExtension

#: The power of that number that a result carries. A subclass may compute anything, so it is not listed.
DEGREES: dict[type[Extension], float] = {
    **dict.fromkeys([E.SqrtGGNExact, E.SqrtGGNMC], 0.5),
    **dict.fromkeys([E.BatchGrad, E.GradDot, E.ProjectedGrad, E.KFAC, E.KFLR], 1),
    **dict.fromkeys([E.DiagGGNExact, E.DiagGGNMC, E.BatchDiagGGNExact, E.BatchDiagGGNMC], 1),
    **dict.fromkeys([E.DiagHessian, E.DiagHessianMC, E.BatchDiagHessian], 1),
    **dict.fromkeys([E.BatchL2Grad, E.BatchDotGrad, E.SumGradSquared, E.Variance], 2),
}


def rescale(parameters: Iterable[Tensor], factor: float) -> None:
    """Replace the last batch's results, which must be of `DEGREES`, by those of ``factor`` times its loss."""
    for parameter in parameters:
        for _, extension, (value, samples, extra, _) in unreduced_results([parameter]):
            if isinstance(extension, KroneckerExtension):
                result = extension.result(parameter, extra.scaled(factor), samples)
            else:  # the only extra is Variance's sum of the gradients
                result = Result(
                    value * factor ** DEGREES[type(extension)], samples, extra if extra is None else extra * factor
                )
            rewrite(parameter, extension, result)
