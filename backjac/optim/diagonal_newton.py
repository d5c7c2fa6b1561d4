"""Clipped Newton steps with a diagonal estimate of the curvature."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from backjac._checks import check_choice, check_count, check_range
from backjac.engine import Likelihood
from backjac.optim._bounds import EntryBound
from backjac.optim._chain import ChainedOptimizer
from backjac.optim._diagonal import Diagonal
from backjac.optim._scaler import refuse_scaler


class DiagonalNewton(ChainedOptimizer):
    """Diagonal Newton steps, clipped entry by entry in the manner of Sophia (Liu et al., 2023).

    A step is ``-lr * clamp(m / (rho * h), -1, 1)``, where m is a running mean of the gradient. h is a running mean
    of the curvature's diagonal, with negative entries set to 0 and the damping added. Multiplying the loss by a
    constant changes nothing.

    Args:
        model: The model, which may be extended, wrapped in `DistributedDataParallel` or sharded by `fully_shard`.
        lr: The most that an entry moves in one step.
        params: Parameters, or groups with their own ``lr``, ``momentum``, ``rho`` and ``weight_decay``. Default: all.
        momentum: The decay of the gradient's running mean.
        rho: The length of Newton step, ``m / h``, at which clipping starts.
        weight_decay: Decoupled: each step multiplies a parameter by ``1 - lr * weight_decay``.
        damping: Added to h, as a multiple of its mean magnitude over all parameters.
        curvature: ``"ggn"`` samples the GGN's diagonal. ``"hessian"`` takes Hutchinson's estimate of the Hessian's.
        curvature_decay: The decay of the diagonal's running average.
        period: Steps between two measurements, which are more frequent at first.
        mc_samples: The number of Monte Carlo samples in each measurement.
        seed: Seeds the sampling, which never draws from the global generator. By default, `torch.initial_seed`.
        grad_scaler: Your `GradScaler`. Needed only if an error after ``unscale_`` asks for it. Also an attribute.
        likelihood: A function from the model's outputs to a distribution, whose Fisher matrix then takes the GGN's
            place. Use it for a loss that is not a negative log-likelihood, such as a policy gradient's.
    """

    _FORMAT = "DiagonalNewton"
    _NESTEROV = False

    def __init__(
        self,
        model: nn.Module,
        lr: float = 3e-3,
        *,
        params: Iterable[Any] | None = None,
        momentum: float = 0.9,
        rho: float = 0.03,
        weight_decay: float = 0.0,
        damping: float = 1e-2,
        curvature: Literal["ggn", "hessian"] = "ggn",
        curvature_decay: float = 0.9,
        period: int = 10,
        mc_samples: int = 1,
        seed: int | None = None,
        grad_scaler: torch.amp.GradScaler | None = None,
        likelihood: Likelihood | None = None,
    ) -> None:
        check_range("damping", damping)
        check_choice("curvature", curvature, ("ggn", "hessian"))
        check_range("curvature_decay", curvature_decay, 0, 1)
        check_count("period", period)
        check_count("mc_samples", mc_samples)
        if likelihood is not None and curvature == "hessian":
            raise ValueError('curvature="hessian" is that of the loss, and uses no likelihood. Pass only one of them.')
        options = {"damping": damping, "curvature": curvature, "curvature_decay": curvature_decay, "period": period}
        defaults = {"lr": lr, "momentum": momentum, "rho": rho, "weight_decay": weight_decay}
        options["mc_samples"], initial = mc_samples, {"mean_curvature": 0.0, "clipped": None}
        super().__init__(model, params, defaults, options, initial, seed, grad_scaler, likelihood)

    def _assemble(self) -> None:
        super()._assemble()
        self._curvature = Diagonal(self._shared, self.state, self._owners)
        self._bound = EntryBound(self._shared, self._owners)

    @property
    def clipped_fraction(self) -> float:
        """The fraction of entries that the latest step clipped. Near 1, curvature plays no part: raise ``rho``."""
        return float(self._shared["clipped"] or 0.0)

    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor | None:  # type: ignore[override]
        """Make one step, after evaluating ``closure`` if there is one. Returns the closure's loss, or None."""
        loss = None
        if closure is not None:
            refuse_scaler(self)
            loss = self._closures.evaluate(closure)
        self._descend()
        return loss

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        check_range("rho", group["rho"], closed="neither")
