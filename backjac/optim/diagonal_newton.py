"""Clipped Newton steps with a diagonal estimate of the curvature."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from backjac._torch import foreach
from backjac.engine import Likelihood, Quantity, SampledRoot
from backjac.extensions import DiagHessianMC
from backjac.optim._base import check_choice, check_count, check_range
from backjac.optim._diagonal import SampledDiagonal, diagonal_sums
from backjac.optim._momentum import averaged, move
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
        likelihood: A function from the model's outputs to a distribution, whose Fisher matrix then takes the GGN's
            place. For a loss that is no negative log-likelihood, such as a policy gradient's.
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
        super().__init__(model, params, defaults, {**options, "mc_samples": mc_samples}, seed, grad_scaler, likelihood)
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
        loss = None if closure is None else self._closures.evaluate(closure)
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
        return [SampledDiagonal(SampledRoot(self._shared["mc_samples"], generator, self._root.likelihood))]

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
        groups, mean_curvature = self._groups(gradients), self._shared["mean_curvature"]
        means, masses = averaged(self.state, groups, list(gradients.values()))
        diagonals = []
        for parameter, mean, mass in zip(groups, means, masses):
            state = self.state[parameter]
            state.update(mean=mean, mass=mass)
            # Until a parameter has been measured, the model's mean curvature stands in.
            diagonals.append(state["diagonal"][0] if "diagonal" in state else torch.full_like(mean, mean_curvature))
        thresholds = foreach.clamp_min(diagonals, 0.0)
        foreach.add_(thresholds, self.damping * mean_curvature)
        foreach.mul_(thresholds, [group["rho"] for group in groups.values()])
        # m / max(threshold, |m|) is the clipped ratio. The least normal number keeps 0 / 0 from it.
        foreach.maximum_(thresholds, foreach.abs(means))
        foreach.clamp_min_(thresholds, [torch.finfo(mean.dtype).tiny for mean in means])
        directions = foreach.div(means, thresholds)
        move(groups, directions, [-group["lr"] for group in groups.values()])
        foreach.trunc_(directions)
        counts = [count.to(means[0].device) for count in foreach.norm(directions, 1)]
        fraction = torch.stack(counts).sum() / sum(map(Tensor.numel, gradients))
        self._shared.update(steps=self.steps + 1, accepted=True, clipped=fraction)
