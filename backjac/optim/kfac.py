"""Kronecker-factored approximate curvature."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from backjac.engine import ExactRoot, Quantity, SampledRoot
from backjac.optim._base import adapt_damping, check_choice, check_count, check_range, reduction_ratio
from backjac.optim._closures import Trial
from backjac.optim._factors import Factors, Layer, absorb, drop_curvature, find_biases
from backjac.optim._observing import ObservingOptimizer, average_in, is_due
from backjac.optim._preconditioner import precondition, refresh
from backjac.optim._quadratic import backtrack, subspace_step
from backjac.optim._ranks import Sums
from backjac.optim._trials import Trials


class KFAC(ObservingOptimizer):
    """K-FAC (Martens and Grosse, 2015), for the ordinary loop of ``zero_grad``, ``backward`` and ``step``.

    A step is ``-lr * clip(F⁻¹ m)``, where m is the gradient with Nesterov momentum, and F has one damped Kronecker
    product for each layer. Multiplying the loss by a constant changes nothing.

    Args:
        model: The model, which may be extended or wrapped in `DistributedDataParallel`.
        lr: The step, as a fraction of the natural gradient.
        params: Parameters, or groups with their own ``lr``, ``momentum`` and ``weight_decay``. By default, all.
        momentum: The decay of the gradient's running mean.
        weight_decay: Decoupled: each step multiplies a parameter by ``1 - lr * weight_decay``.
        damping: As a multiple of the mean eigenvalue of F.
        norm_constraint: Clips the natural gradient d to ``dᵀFd <= norm_constraint² tr(H)``, with H the Hessian of the
            loss in the outputs: so it bounds the root mean square change of the outputs. The bound widens for as long
            as clipped steps fall short. None turns it off.
        factor_decay: The decay of the factors' running averages.
        factor_period: Steps between two measurements of the factors, which are more frequent at first.
        inverse_period: Steps between two decompositions, likewise.
        ekfac: Correct the eigenvalues of each product (George et al., 2018).
        fisher: ``"sampled"``, or ``"exact"`` for about one more backward pass for each output.
        mc_samples: Samples for each measurement.
        max_factor_size: Of a larger factor, only the diagonal is kept.
        seed: For the sampling, which never draws from the global generator. By default, `torch.initial_seed`.
        grad_scaler: Needed only if you call its ``unscale_``.
    """

    _FORMAT = ("KFAC", 1)

    def __init__(
        self,
        model: nn.Module,
        lr: float = 0.15,
        *,
        params: Iterable[Any] | None = None,
        momentum: float = 0.8,
        weight_decay: float = 0.0,
        damping: float = 1e-2,
        norm_constraint: float | None = 0.3,
        factor_decay: float = 0.8,
        factor_period: int = 10,
        inverse_period: int = 10,
        ekfac: bool = False,
        fisher: Literal["sampled", "exact"] = "sampled",
        mc_samples: int = 1,
        max_factor_size: int = 4096,
        seed: int | None = None,
        grad_scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        check_range("damping", damping, closed="neither")
        if norm_constraint is not None:
            check_range("norm_constraint", norm_constraint, closed="neither")
        check_range("factor_decay", factor_decay, 0, 1)
        check_choice("fisher", fisher, ("sampled", "exact"))
        counts = {
            "factor_period": factor_period,
            "inverse_period": inverse_period,
            "mc_samples": mc_samples,
            "max_factor_size": max_factor_size,
        }
        for name, count in counts.items():
            check_count(name, count)
        options = {"damping": damping, "norm_constraint": norm_constraint, "factor_decay": factor_decay, **counts}
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__(model, params, defaults, {**options, "ekfac": ekfac, "fisher": fisher}, seed, grad_scaler)
        self._shared.update(
            loss_unit=0.0,
            mean_eigenvalue=0.0,
            inverted_damping=damping,
            widening=1.0,
            clip_factor=1.0,
            squared_norm=0.0,  # of the latest direction, before clipping
            reduction_ratio=None,
        )

    @property
    def damping(self) -> float:
        """The damping, as a multiple of the mean eigenvalue. It may be set; steps with a closure adapt it."""
        return float(self._shared["damping"])

    @damping.setter
    def damping(self, value: float) -> None:
        check_range("damping", value, closed="neither")
        self._shared["damping"] = value

    @property
    def clip_factor(self) -> float:
        """What the norm constraint multiplied the latest step by: at most 1."""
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
        loss, trial = (None, None) if closure is None else self._evaluate_for_trials(closure)
        if closure is not None and trial is not None:
            return self._closure_step(closure, loss, trial)
        with self._stepping():
            gradients = self._gradients()
            if gradients and self._update_curvature():
                self._momentum_step(gradients)
        return loss

    # Curvature.

    def _due(self) -> bool:
        return is_due(self.steps, self._shared["factor_period"])

    def _quantities(self, generator: torch.Generator) -> Sequence[Quantity]:
        shared = self._shared
        seed = ExactRoot() if shared["fisher"] == "exact" else SampledRoot(shared["mc_samples"], generator)
        states = {layer.weight: self.state.get(layer.weight, {}) for layer in self._layers()}
        return [Factors(seed, states, self._biases, shared["max_factor_size"])]

    def _sums(self, quantities: Sequence[Factors], results: Sequence[dict[Any, Any]]) -> Sums:
        (factors,), (values,) = quantities, results
        sums = {i: factors.summands(p, values[p]) for i, p in enumerate(self._parameters()) if values.get(p)}
        return {**sums, -1: [torch.stack(factors.loss_trace).sum(0)]} if sums else {}

    def _layers(self) -> list[Layer]:
        axes = {p: self.state.get(p, {}).get("bias_axis") for p in self._parameters()}
        folded = {weight: bias for weight, bias in self._biases.items() if axes[weight] is not None}
        biases = set(folded.values())
        return [Layer(p, folded.get(p), axis or 0) for p, axis in axes.items() if p not in biases]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group of the model's parameters."""
        super().add_param_group(param_group)
        self._biases = find_biases(self._model, self._parameters())

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_biases": self._biases}

    def _update_curvature(self) -> bool:
        """Take in this step's measurements, decompose if it is time, and say whether a step is possible."""
        shared, parameters = self._shared, self._parameters()
        sums, excess = self._measurements()
        if -1 in sums:
            average_in(shared, "loss_trace", [sums.pop(-1)[0] / excess], shared["factor_decay"])
            # The trace shrinks as a classifier grows confident, so the unit follows it down only from afar.
            trace = float(shared["loss_trace"][0])
            shared["loss_unit"] = min(max(shared["loss_unit"], trace), 10 * trace)
        fresh = False
        for index, summands in sums.items():
            fresh |= absorb(self.state[parameters[index]], parameters[index], summands, excess, shared["factor_decay"])
        stale = not 0.5 < self.damping / shared["inverted_damping"] < 2 or not shared["measured"]
        if not (fresh or stale or is_due(self.steps, shared["inverse_period"])):
            return True
        layers = self._layers()
        for layer in layers:
            if layer.bias is not None:  # it had a factor of its own until its weight was first measured
                drop_curvature(self.state[layer.bias])
        states = [self.state[layer.weight] for layer in layers if "factors" in self.state.get(layer.weight, {})]
        mean = refresh(states, self.damping, shared["ekfac"], self._ranks)
        if mean is None:
            self._warn("a factor could not be decomposed, even in float64 with more damping. Check the model's values.")
        elif mean == 0:
            self._warn("the loss has shown no curvature. Losses such as L1 have none: use a smooth one.")
        else:
            shared.update(mean_eigenvalue=mean, inverted_damping=self.damping, measured=True)
        return bool(mean)

    def _natural(self, vectors: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        """``F⁻¹ vectors``."""
        result: dict[Tensor, Tensor] = {}
        for layer in self._layers():
            if layer.weight in vectors or layer.bias in vectors:
                state = self.state.get(layer.weight, {})
                matrix = layer.join(vectors, len(state["factors"][0]) if "factors" in state else 1)
                result |= layer.split(precondition(state, matrix, self._shared["mean_eigenvalue"]))
        return {parameter: result[parameter] for parameter in vectors}

    # Steps.

    def _momentum_step(self, gradients: dict[Tensor, Tensor]) -> None:
        groups = {p: group for group in self.param_groups for p in group["params"] if p in gradients}
        means = {p: self._averaged(gradients[p], p, group["momentum"]) for p, group in groups.items()}
        ahead = {}
        for parameter, (mean, mass) in means.items():
            momentum = groups[parameter]["momentum"]
            ahead[parameter] = mean.lerp(gradients[parameter], (1 - momentum) / (momentum * mass + 1 - momentum))
        directions = self._natural(ahead)
        previous = {p: self.state[p]["direction"] for p in gradients if "direction" in self.state.get(p, {})}
        squared_norm, slope = torch.stack([_dot(directions, ahead), _dot(previous, gradients)]).tolist()
        if not math.isfinite(squared_norm + slope):
            self._warn("the natural gradient is not finite. Raise the damping.")
            return
        clip = self._clip(max(squared_norm, 0.0), slope)
        for parameter, group in groups.items():
            mean, mass = means[parameter]
            self.state[parameter].update(mean=mean, mass=mass, direction=directions[parameter])
            self._move(parameter, group, directions[parameter], -clip * group["lr"])
        self._shared.update(steps=self.steps + 1, accepted=True)

    def _clip(self, squared_norm: float, slope: float) -> float:
        """The norm constraint, given this direction's norm and the gradient's slope along the previous one."""
        shared, clip = self._shared, 1.0
        if shared["norm_constraint"] is not None:
            if shared["squared_norm"] > 0:
                # On a fresh batch, only signal leaves a slope. If much of it is left, the bound held the step back.
                remaining = min(max(slope / shared["squared_norm"] - 0.1, -1.0), float(self.clip_factor < 1))
                shared["widening"] = max(1.0, shared["widening"] * 1.5**remaining)
            bound = shared["norm_constraint"] * shared["widening"] * math.sqrt(shared["loss_unit"])
            if squared_norm > bound**2:
                clip = bound / math.sqrt(squared_norm)
        shared.update(squared_norm=squared_norm, clip_factor=clip)
        return clip

    def _closure_step(self, closure: Callable[[], Tensor], loss: Tensor, trial: Trial) -> Tensor:
        with self._stepping():
            gradients = self._gradients()
            if not (gradients and self._update_curvature()):
                return loss.detach()
            step, predicted = self._proposal(loss, gradients)
            loss = loss.detach()
        ratio, fraction = None, 0.0
        if predicted > 0:  # outside the block above, as the closure must see the caller's autocast
            trials = Trials(closure, list(step), trial)
            fraction, decrease = backtrack(trials, loss, list(step.values()), self._ranks)
            ratio = reduction_ratio(decrease, predicted)
            self.damping = adapt_damping(self.damping, ratio, 1.2 if ratio > 0 else 4.0, low=1e-8, high=1e8)
        for group in self.param_groups:
            for parameter in (p for p in group["params"] if p in step):
                self.state[parameter]["update"] = fraction * step[parameter]
                if fraction:
                    self._move(parameter.detach(), group, step[parameter], fraction)
        self._shared.update(steps=self.steps + 1, accepted=fraction > 0, reduction_ratio=ratio)
        return loss

    def _proposal(self, loss: Tensor, gradients: dict[Tensor, Tensor]) -> tuple[dict[Tensor, Tensor], float]:
        """The best combination of the natural gradient and the previous update, and its predicted decrease."""
        rates = {p: group["lr"] for group in self.param_groups for p in group["params"] if p in gradients}
        fastest = max(rates.values())
        if fastest == 0:
            return {}, 0.0
        natural = {p: direction * (rates[p] / fastest) for p, direction in self._natural(gradients).items()}
        updates = {p: self.state.get(p, {}).get("update") if rates[p] else None for p in gradients}
        previous = {p: torch.zeros_like(natural[p]) if update is None else update for p, update in updates.items()}
        damping, fraction = self.damping * self._shared["mean_eigenvalue"], fastest / max(self.defaults["lr"], fastest)
        return subspace_step(loss, gradients, [natural, previous], damping, fraction, self._ranks)


def _dot(some: dict[Tensor, Tensor], every: dict[Tensor, Tensor]) -> Tensor:
    """The inner product over the keys of ``some``."""
    like = next(iter(every.values()))
    products = [torch.dot(value.flatten(), every[key].flatten().to(value)).to(like) for key, value in some.items()]
    return torch.stack([like.new_zeros(()), *products]).sum()
