"""Clipped Newton steps with a diagonal estimate of the curvature."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from backjac.engine import Quantity, SampledRoot
from backjac.extensions import DiagHessianMC
from backjac.optim._base import check_choice, check_count, check_range
from backjac.optim._diagonal import SampledDiagonal, diagonal_sums
from backjac.optim._observing import ObservingOptimizer, average_in, is_due
from backjac.optim._ranks import Sums


class DiagonalNewton(ObservingOptimizer):
    """Diagonal Newton steps, clipped entry by entry in the manner of Sophia (Liu et al., 2023).

    A step is ``-lr * clamp(m / (rho * h), -1, 1)``, where m is a running mean of the gradient and h one of the
    curvature's diagonal. Where h is not positive, an entry moves by the full ``lr``. Multiplying the loss by a
    constant changes nothing.

    Args:
        model: The model, which may be extended or wrapped in `DistributedDataParallel`.
        lr: The most that an entry moves in one step.
        params: Parameters, or groups with their own ``lr``, ``momentum``, ``rho`` and ``weight_decay``. Default: all.
        momentum: The decay of the gradient's running mean.
        rho: The length of Newton step, ``m / h``, at which clipping starts.
        weight_decay: Decoupled: each step multiplies a parameter by ``1 - lr * weight_decay``.
        damping: Added to h, as a multiple of its mean magnitude over all parameters.
        curvature: ``"ggn"`` for the sampled GGN's, or ``"hessian"`` for Hutchinson's estimate of the Hessian's.
        curvature_decay: The decay of the diagonal's running average.
        period: Steps between two measurements, which are more frequent at first.
        mc_samples: Samples for each measurement.
        seed: For the sampling, which never draws from the global generator. By default, `torch.initial_seed`.
        grad_scaler: Needed only if you call its ``unscale_``.
    """

    _FORMAT = ("DiagonalNewton", 1)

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
    ) -> None:
        check_range("damping", damping)
        check_choice("curvature", curvature, ("ggn", "hessian"))
        check_range("curvature_decay", curvature_decay, 0, 1)
        check_count("period", period)
        check_count("mc_samples", mc_samples)
        options = {"damping": damping, "curvature": curvature, "curvature_decay": curvature_decay, "period": period}
        defaults = {"lr": lr, "momentum": momentum, "rho": rho, "weight_decay": weight_decay}
        super().__init__(model, params, defaults, {**options, "mc_samples": mc_samples}, seed, grad_scaler)
        self._shared.update(mean_curvature=0.0, clipped=None)

    @property
    def damping(self) -> float:
        """The damping, as a multiple of the diagonal's mean magnitude."""
        return float(self._shared["damping"])

    @property
    def clipped_fraction(self) -> float:
        """The fraction of entries that the latest step clipped. Near 1, curvature plays no part: raise ``rho``."""
        return float(self._shared["clipped"] or 0.0)

    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor | None:  # type: ignore[override]
        """Make one step, after evaluating ``closure`` if there is one. Returns its loss."""
        loss = None if closure is None else self._evaluate(closure)
        with self._stepping():
            if gradients := self._gradients():
                self._update_curvature()
                if self._shared["measured"]:
                    self._clipped_step(gradients)
        return loss

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        check_range("rho", group["rho"], closed="neither")

    def _due(self) -> bool:
        return is_due(self.steps, self._shared["period"])

    def _quantities(self, generator: torch.Generator) -> Sequence[Quantity]:
        if self._shared["curvature"] == "hessian":
            return [DiagHessianMC(self._shared["mc_samples"], generator=generator)]
        return [SampledDiagonal(SampledRoot(self._shared["mc_samples"], generator))]

    def _sums(self, quantities: Sequence[Any], results: Sequence[dict[Any, Any]]) -> Sums:
        return diagonal_sums(results[0], self._parameters())

    def _update_curvature(self) -> None:
        sums, excess = self._measurements()
        parameters = self._parameters()
        for index, (total,) in sums.items():
            diagonal = total.view(parameters[index].shape) / excess
            average_in(self.state[parameters[index]], "diagonal", [diagonal], self._shared["curvature_decay"])
        if sums:
            diagonals = [self.state[p]["diagonal"][0] for p in parameters if "diagonal" in self.state.get(p, {})]
            magnitude = torch.stack([diagonal.abs().sum().to(parameters[0].device) for diagonal in diagonals]).sum()
            self._shared.update(mean_curvature=float(magnitude) / sum(map(Tensor.numel, diagonals)), measured=True)

    def _clipped_step(self, gradients: dict[Tensor, Tensor]) -> None:
        mean_curvature, clipped = self._shared["mean_curvature"], []
        for group in self.param_groups:
            for parameter in (p for p in group["params"] if p in gradients):
                mean, mass = self._averaged(gradients[parameter], parameter, group["momentum"])
                state = self.state[parameter]
                state.update(mean=mean, mass=mass)
                # Until a parameter has been measured, the model's mean curvature stands in.
                diagonal = state["diagonal"][0] if "diagonal" in state else mean.new_full((), mean_curvature)
                threshold = diagonal.clamp_min(0).add_(self.damping * mean_curvature).mul_(group["rho"])
                direction = (mean / threshold).nan_to_num_(0.0).clamp_(-1, 1)
                clipped.append(direction.abs().floor_().sum().to(self.param_groups[0]["params"][0].device))
                self._move(parameter, group, direction, -group["lr"])
        fraction = torch.stack(clipped).sum() / sum(map(Tensor.numel, gradients))
        self._shared.update(steps=self.steps + 1, accepted=True, clipped=fraction)
