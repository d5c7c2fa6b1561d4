"""Kronecker-factored approximate curvature."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from backjac._checks import check_choice, check_count, check_range
from backjac.engine import Likelihood
from backjac.errors import UnsupportedError
from backjac.optim._base import Groups, Vectors
from backjac.optim._bounds import LayerBounds
from backjac.optim._chain import ChainedOptimizer, apply
from backjac.optim._damping import multiples
from backjac.optim._kronecker import Kronecker
from backjac.optim._quadratic import backtrack, subspace_step
from backjac.optim._scaler import refuse_scaler
from backjac.optim._trials import Replay, Trials, adapt_damping, reduction_ratio

_DAMPING = 1e-2  # what "auto" means where each factor cannot find its own
_MOMENTUM_DELAY = 8  # steps, until the momentum may be a half


class KFAC(ChainedOptimizer):
    """K-FAC (Martens and Grosse, 2015), for the ordinary loop of ``zero_grad``, ``backward`` and ``step``.

    A step is ``-lr * clip(F⁻¹ m)``, where m is the gradient with Nesterov momentum, and F has one damped Kronecker
    product for each layer. Multiplying the loss by a constant changes nothing. Weights that have been trained before
    are recognised by their values, and get far tighter bounds: the same defaults serve for fine-tuning.

    Linear layers, convolutions and embeddings have two factors, with positions counted as samples. A bias is folded
    into its weight's input factor, and a tied weight has one product for all its uses. Any other parameter has one
    factor. F leaves out how BatchNorm couples the samples; the gradient does not.

    Args:
        model: The model, which may be extended, wrapped in `DistributedDataParallel` or sharded by `fully_shard`.
        lr: The step, as a fraction of the natural gradient.
        params: Parameters, or groups with their own ``lr``, ``momentum`` and ``weight_decay``. By default, all.
        momentum: The decay of the gradient's running mean. With ``norm_constraint="auto"`` it is at most
            ``t / (t + 8)`` in step t.
        weight_decay: Decoupled: each step multiplies a parameter by ``1 - lr * weight_decay``.
        damping: A multiple of the mean eigenvalue of F. With ``"auto"``, each factor finds its own from how well it
            predicts the next batch; that needs ``norm_constraint="auto"`` and no closure, and is 0.01 otherwise.
            While factors find their own, ``optimizer.damping`` is the median over the layers, wide factors of small
            batches are sketched, and an untrained model's steps have their largest singular values cut.
        norm_constraint: ``"auto"`` bounds how far each layer moves its weights and the outputs. A number clips the
            whole natural gradient d to ``dᵀFd <= norm_constraint² tr(H)``, with H the Hessian of the loss in the
            outputs: so it bounds the root mean square change of the outputs. Bounds widen for as long as steps fall
            short, and with ``"auto"`` steps shrink while they overshoot. None turns all that off.
        factor_decay: The decay of the factors' running averages.
        factor_period: Steps between two measurements of the factors, which are more frequent at first. By default
            16, or 20 for a trained model, and 48 from step 512. With one damping for all layers it is 10, then 20
            from step 400 and 50 from step 1,000.
        inverse_period: Steps between two inversions of the factors, with the same default.
        ekfac: Correct the eigenvalues of each product (George et al., 2018).
        fisher: ``"sampled"`` estimates F by Monte Carlo. ``"exact"`` costs about one backward pass for each output.
        mc_samples: The number of Monte Carlo samples in each measurement.
        max_factor_size: A factor with more rows than this is kept as its diagonal.
        seed: Seeds the sampling, which never draws from the global generator. By default, `torch.initial_seed`.
        grad_scaler: Your `GradScaler`. Needed only if an error after ``unscale_`` asks for it. Also an attribute.
        likelihood: A function from the model's outputs to a distribution, whose Fisher matrix is then F. Use it for a
            loss that is not a negative log-likelihood, such as a policy gradient's.
    """

    _FORMAT = "KFAC"
    _NESTEROV = True

    def __init__(
        self,
        model: nn.Module,
        lr: float = 0.15,
        *,
        params: Iterable[Any] | None = None,
        momentum: float = 0.8,
        weight_decay: float = 0.0,
        damping: float | Literal["auto"] = "auto",
        norm_constraint: float | Literal["auto"] | None = "auto",
        factor_decay: float = 0.8,
        factor_period: int | None = None,
        inverse_period: int | None = None,
        ekfac: bool = False,
        fisher: Literal["sampled", "exact"] = "sampled",
        mc_samples: int = 1,
        max_factor_size: int = 4096,
        seed: int | None = None,
        grad_scaler: torch.amp.GradScaler | None = None,
        likelihood: Likelihood | None = None,
    ) -> None:
        if damping != "auto":
            check_range("damping", damping, closed="neither")
        if norm_constraint not in (None, "auto"):
            check_range("norm_constraint", norm_constraint, closed="neither")
        check_range("factor_decay", factor_decay, 0, 1)
        check_choice("fisher", fisher, ("sampled", "exact"))
        periods = {"factor_period": factor_period, "inverse_period": inverse_period}
        for name, period in periods.items():
            if period is not None:
                check_count(name, period)
        check_count("mc_samples", mc_samples)
        check_count("max_factor_size", max_factor_size)
        # With None each factor has its own damping, which is safe only within each layer's bounds.
        common = damping if damping != "auto" else None if norm_constraint == "auto" else _DAMPING
        options: dict[str, Any] = {"damping": common, "norm_constraint": norm_constraint, "factor_decay": factor_decay}
        options.update(periods, mc_samples=mc_samples, max_factor_size=max_factor_size, ekfac=ekfac, fisher=fisher)
        initial = {
            "loss_unit": 0.0,
            "mean_eigenvalue": 0.0,
            "inverted_damping": common,
            "widening": 1.0,
            "caution": 1.0,
            "rate": 0.0,  # the highest lr of the latest step
            "clip_factor": 1.0,
            "squared_norm": 0.0,  # of the latest direction, before clipping
            "reduction_ratio": None,
        }
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__(model, params, defaults, options, initial, seed, grad_scaler, likelihood)

    def _assemble(self) -> None:
        super()._assemble()
        self._curvature = Kronecker(self._model, self.param_groups, self.state, self._shared, self._owners)
        self._bound = LayerBounds(self.state, self._shared, self._owners)

    def _max_momentum(self) -> float:
        """The cap on the momentum, low at first: bounded steps are long, so early gradients soon go out of date."""
        return self.steps / (self.steps + _MOMENTUM_DELAY) if self._shared["norm_constraint"] == "auto" else 1.0

    def _damping(self) -> float:
        own = [math.prod(multiples(state)) for state in self.state.values() if "input_axis" in state]
        return float(self._shared["damping"] or statistics.median(own or [_DAMPING]))

    @property
    def clip_factor(self) -> float:
        """The fraction of the latest step that remained after the bounds: at most 1."""
        return float(self._shared["clip_factor"])

    @property
    def reduction_ratio(self) -> float | None:
        """The actual over the predicted decrease of the loss, for the latest closure step before any cut."""
        return self._shared["reduction_ratio"]  # type: ignore[no-any-return]

    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor | None:  # type: ignore[override]
        """Make one step.

        Args:
            closure: Evaluates the loss on one batch and returns it, with or without calling ``backward``. Step size
                and momentum then minimise the batch's exact quadratic model, in place of ``momentum`` and the norm
                constraint. A second call checks the step and adapts the damping; a step that raised the loss is cut.
                A group's ``lr`` counts relative to the optimizer's initial one, so schedulers shorten the step.
                A closure that calls ``backward`` and returns a detached loss or None gets an ordinary step.

        Returns:
            The closure's loss before the step, if there is one.
        """
        if closure is None:
            self._descend()
            return None
        refuse_scaler(self)
        loss, replay = self._closures.evaluate_for_trials(closure, required=False)
        if replay is None:
            self._descend()
            return loss
        self._descend_by_trials(closure, loss, replay)
        return loss.detach()

    def _descend_by_trials(self, closure: Callable[[], Tensor], loss: Tensor, replay: Replay) -> None:
        """Step with a closure: the batch's quadratic model replaces the momentum, and trials replace the bounds."""
        if self._owners.is_sharded:
            raise UnsupportedError(
                "A closure that returns its loss with the graph asks for trial steps, which need whole parameters. "
                "Under FSDP, call backward and then step() with no closure, or return the loss detached."
            )
        self.damping, step = self._shared["damping"] or _DAMPING, None  # one for all layers, which the trials adapt
        with self._stepping():
            groups, gradients = self._gradients()
            self._curvature.average(self._measure())
            step, predicted = self._proposal(loss, groups, gradients)
        if step is None:
            return
        ratio, fraction = None, 0.0
        if predicted > 0:  # outside the block above, as the closure must see the caller's autocast
            trials = Trials(closure, list(step), replay)
            if self.reduction_ratio is None:
                trials.require_repeatable(loss)
            fraction, decrease = backtrack(trials, loss.detach(), list(step.values()), self._ranks)
            ratio = reduction_ratio(decrease, predicted)
            self.damping = adapt_damping(self.damping, ratio, 1.2 if ratio > 0 else 4.0, low=1e-8, high=1e8)
        for parameter, update in step.items():
            self.state[parameter]["update"] = fraction * update
        if fraction:
            apply(groups, list(step.values()), [fraction] * len(step))
        self._shared.update(steps=self.steps + 1, accepted=fraction > 0, reduction_ratio=ratio)

    def _proposal(self, loss: Tensor, groups: Groups, gradients: Vectors) -> tuple[Vectors, float]:
        """The best combination of the natural gradient and the previous update, and its predicted decrease."""
        rates = {parameter: group["lr"] for parameter, group in groups.items()}
        fastest = max(rates.values())
        if fastest == 0:
            return {}, 0.0
        natural = {p: d * (rates[p] / fastest) for p, d in self._curvature.precondition(gradients).directions.items()}
        updates = {p: self.state[p].get("update") if rates[p] else None for p in gradients}
        previous = {p: torch.zeros_like(natural[p]) if update is None else update for p, update in updates.items()}
        damping, fraction = self.damping * self._shared["mean_eigenvalue"], fastest / max(self.defaults["lr"], fastest)
        return subspace_step(loss, gradients, [natural, previous], damping, fraction, self._ranks)
