"""Kronecker-factored approximate curvature."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from backjac._torch import foreach
from backjac.engine import ExactRoot, Likelihood, Quantity, SampledRoot
from backjac.optim import _trust
from backjac.optim._base import adapt_damping, check_choice, check_count, check_range, reduction_ratio
from backjac.optim._closures import Trial
from backjac.optim._factors import Factors, Layer, absorb, drop_curvature, find_biases
from backjac.optim._momentum import averaged, dot, move
from backjac.optim._observing import ObservingOptimizer, average_in, is_due
from backjac.optim._preconditioner import cross_validate, own_dampings, refresh
from backjac.optim._quadratic import backtrack, subspace_step
from backjac.optim._ranks import Sums
from backjac.optim._stacks import Stack, stacks_of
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
        damping: A multiple of the mean eigenvalue of F. With ``"auto"``, each factor finds its own from how well it
            predicts the next batch; that needs ``norm_constraint="auto"`` and no closure, and is 0.01 otherwise.
        norm_constraint: ``"auto"`` bounds how far each layer moves its weights and the outputs. A number clips the
            whole natural gradient d to ``dᵀFd <= norm_constraint² tr(H)``, with H the Hessian of the loss in the
            outputs: so it bounds the root mean square change of the outputs. Bounds widen for as long as steps fall
            short, and with ``"auto"`` steps shrink while they overshoot. None turns all that off.
        factor_decay: The decay of the factors' running averages.
        factor_period: Steps between two measurements of the factors, which are more frequent at first. By default
            10, then 20 from step 400 and 50 from step 1,000.
        inverse_period: Steps between two decompositions, likewise.
        ekfac: Correct the eigenvalues of each product (George et al., 2018).
        fisher: ``"sampled"``, or ``"exact"`` for about one more backward pass for each output.
        mc_samples: Samples for each measurement.
        max_factor_size: Of a larger factor, only the diagonal is kept.
        seed: For the sampling, which never draws from the global generator. By default, `torch.initial_seed`.
        grad_scaler: Needed only if you call its ``unscale_``.
        likelihood: A function from the model's outputs to a distribution, whose Fisher matrix is then F. For a loss
            that is no negative log-likelihood, such as a policy gradient's.
    """

    _FORMAT = ("KFAC", 2)

    _stacks: tuple[list[int], list[Stack]] | None = None  # for these parameters, until the curvature changes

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
        own_damping = damping == norm_constraint == "auto"  # it is safe only within each layer's bounds
        damping = 1e-2 if damping == "auto" else damping
        check_range("damping", damping, closed="neither")
        if norm_constraint not in (None, "auto"):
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
            if count is not None or "period" not in name:
                check_count(name, count)
        options: dict[str, Any] = {"damping": damping, "norm_constraint": norm_constraint, "factor_decay": factor_decay}
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        options.update(counts, ekfac=ekfac, fisher=fisher, own_damping=own_damping)
        super().__init__(model, params, defaults, options, seed, grad_scaler, likelihood)
        self._shared.update(
            loss_unit=0.0,
            mean_eigenvalue=0.0,
            inverted_damping=damping,
            widening=1.0,
            caution=1.0,
            rate=0.0,  # the highest lr of the latest step
            clip_factor=1.0,
            squared_norm=0.0,  # of the latest direction, before clipping
            reduction_ratio=None,
        )

    @property
    def damping(self) -> float:
        """The damping, as a multiple of the mean eigenvalue. It may be set; steps with a closure adapt it.

        While each factor finds its own, this is the median over the layers, each relative to its own mean eigenvalue.
        """
        own = [math.prod(own_dampings(state)) for state in self.state.values() if "input_axis" in state]
        return float(statistics.median(own) if own and self._shared["own_damping"] else self._shared["damping"])

    @damping.setter
    def damping(self, value: float) -> None:
        check_range("damping", value, closed="neither")
        if self._shared["own_damping"]:
            self._shared.update(own_damping=False, inverted_damping=0.0)
        self._shared["damping"] = value

    @property
    def clip_factor(self) -> float:
        """The fraction of the latest step that the bounds left: at most 1."""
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
        loss, trial = (None, None) if closure is None else self._closures.evaluate_for_trials(closure, required=False)
        if closure is not None and loss is not None and trial is not None:
            return self._closure_step(closure, loss, trial)
        with self._stepping():
            gradients = self._gradients()
            if gradients and self._update_curvature():
                self._momentum_step(gradients)
        return loss

    # Curvature.

    def _due(self) -> bool:
        return self._falls_due("factor_period")

    def _falls_due(self, period: str) -> bool:
        return is_due(self.steps, self._shared[period] or (10 if self.steps < 400 else 20 if self.steps < 1000 else 50))

    def _quantities(self, generator: torch.Generator) -> Sequence[Quantity]:
        shared, likelihood = self._shared, self._root.likelihood
        is_exact = shared["fisher"] == "exact"
        seed = ExactRoot(likelihood) if is_exact else SampledRoot(shared["mc_samples"], generator, likelihood)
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
        self._biases, self._stacks = find_biases(self._model, self._parameters()), None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_biases": self._biases}

    def _migrate(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        if state_dict["version"] != 1:
            return state_dict
        # It had one damping and one bound, and holds both as numbers or None, which select them still.
        return {
            **state_dict,
            "version": 2,
            "shared": {**state_dict["shared"], "own_damping": False, "rate": 0.0, "caution": 1.0},
        }

    def _loaded(self) -> None:
        super()._loaded()
        self._stacks = None

    def _update_curvature(self) -> bool:
        """Take in this step's measurements, decompose if it is time, and say whether a step is possible."""
        shared, parameters = self._shared, self._parameters()
        sums, excess = self._measurements()
        if -1 in sums:
            average_in(shared, "loss_trace", [sums.pop(-1)[0] / excess], shared["factor_decay"])
            # The trace shrinks as a classifier grows confident, so the unit follows it down only from afar.
            trace = float(shared["loss_trace"][0])
            shared["loss_unit"] = min(max(shared["loss_unit"], trace), 10 * trace)
        if shared["own_damping"]:
            # Damping mostly holds back noise, and wide bounds show that there is little of it.
            least = 0.03 / min(shared["widening"], _trust.MOST) ** 2
            cross_validate([self.state[parameters[index]] for index in sums], list(sums.values()), least)
        fresh = False
        for index, summands in sums.items():
            fresh |= absorb(self.state[parameters[index]], parameters[index], summands, excess, shared["factor_decay"])
        stale = not shared["inverted_damping"] / 2 < shared["damping"] < 2 * shared["inverted_damping"]
        decomposes = fresh or stale or not shared["measured"] or self._falls_due("inverse_period")
        if decomposes or (sums and shared["ekfac"]):
            self._stacks = None
        if not decomposes:
            return True
        layers = self._layers()
        for layer in layers:
            if layer.bias is not None:  # it had a factor of its own until its weight was first measured
                drop_curvature(self.state[layer.bias])
        states = [self.state[layer.weight] for layer in layers if "factors" in self.state.get(layer.weight, {})]
        mean = refresh(states, None if shared["own_damping"] else shared["damping"], shared["ekfac"], self._ranks)
        if mean is None:
            self._warn("a factor could not be decomposed, even in float64 with more damping. Check the model's values.")
        elif mean == 0:
            self._warn("the loss has shown no curvature. Losses such as L1 have none: use a smooth one.")
        else:
            shared.update(mean_eigenvalue=mean, inverted_damping=shared["damping"], measured=True)
        return bool(mean)

    def _stacks_for(self, vectors: dict[Tensor, Tensor]) -> list[Stack]:
        key = list(map(id, vectors))
        if self._stacks is None or self._stacks[0] != key:
            layers = [layer for layer in self._layers() if layer.weight in vectors or layer.bias in vectors]
            self._stacks = key, stacks_of(layers, self.state)
            tables = (module for module in self._model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag))
            self._embeddings = {table.weight for table in tables}
        return self._stacks[1]

    def _natural(self, vectors: dict[Tensor, Tensor]) -> tuple[dict[Tensor, Tensor], list[Layer], Tensor]:
        """``d = F⁻¹ vectors``, the layers, and ``[2, layers]``: each one's ``dᵀFd`` and the norm of its d."""
        layers: list[Layer] = []
        directions, squared_norms, norms = {}, [], []
        device = next(iter(vectors)).device
        for stack in self._stacks_for(vectors):
            matrices = stack.join(vectors)
            solved = stack.solve(matrices, self._shared["mean_eigenvalue"])
            directions.update(stack.split(solved))
            layers += stack.layers
            squared_norms.append((solved * matrices).sum((1, 2)).to(device))
            norms.append(torch.linalg.vector_norm(solved, dim=(1, 2)).to(device))
        return {p: directions[p] for p in vectors}, layers, torch.cat([*squared_norms, *norms]).view(2, -1)

    # Steps.

    def _momentum_step(self, gradients: dict[Tensor, Tensor]) -> None:
        groups, values = self._groups(gradients), list(gradients.values())
        slope = dot({p: self.state[p]["direction"] for p in groups if "direction" in self.state.get(p, {})}, gradients)
        means, masses = averaged(self.state, groups, values)
        decays = [group["momentum"] for group in groups.values()]
        weights = [(1 - decay) / (decay * mass + 1 - decay) for decay, mass in zip(decays, masses)]
        directions, layers, norms = self._natural(dict(zip(groups, foreach.lerp(means, values, weights))))
        *figures, slope = torch.cat([norms.flatten(), slope[None]]).tolist()
        if not math.isfinite(sum(figures) + slope):
            self._warn("the natural gradient is not finite. Raise the damping.")
            return
        proposals = []
        for (weight, bias, _), squared_norm, norm in zip(layers, figures, figures[len(layers) :]):
            reach = _trust.reach(self.state.get(weight, {}), weight in self._embeddings)
            size = norm / math.sqrt(weight.numel() + (0 if bias is None else bias.numel()))
            rate = max(groups[p]["lr"] for p in (weight, bias) if p in groups)
            proposals.append(_trust.Proposal(max(squared_norm, 0.0), size, reach, rate))
        multipliers, clip = _trust.bound(self._shared, proposals, slope)
        by_parameter = {p: multiplier for layer, multiplier in zip(layers, multipliers) for p in layer[:2]}
        bounded = list(directions.values())
        foreach.mul_(bounded, [by_parameter[p] for p in groups])
        for parameter, mean, mass, direction in zip(groups, means, masses, bounded):
            self.state[parameter].update(mean=mean, mass=mass, direction=direction)
        move(groups, bounded, [-clip * group["lr"] for group in groups.values()])
        self._shared.update(steps=self.steps + 1, accepted=True)

    def _closure_step(self, closure: Callable[[], Tensor], loss: Tensor, trial: Trial) -> Tensor:
        self.damping = self._shared["damping"]  # one for all layers, which the trials adapt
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
        for parameter, update in step.items():
            self.state[parameter]["update"] = fraction * update
        if fraction:
            move(self._groups(step), list(step.values()), [fraction] * len(step))
        self._shared.update(steps=self.steps + 1, accepted=fraction > 0, reduction_ratio=ratio)
        return loss

    def _proposal(self, loss: Tensor, gradients: dict[Tensor, Tensor]) -> tuple[dict[Tensor, Tensor], float]:
        """The best combination of the natural gradient and the previous update, and its predicted decrease."""
        rates = {p: group["lr"] for p, group in self._groups(gradients).items()}
        fastest = max(rates.values())
        if fastest == 0:
            return {}, 0.0
        natural = {p: direction * (rates[p] / fastest) for p, direction in self._natural(gradients)[0].items()}
        updates = {p: self.state.get(p, {}).get("update") if rates[p] else None for p in gradients}
        previous = {p: torch.zeros_like(natural[p]) if update is None else update for p, update in updates.items()}
        damping, fraction = self.damping * self._shared["mean_eigenvalue"], fastest / max(self.defaults["lr"], fastest)
        return subspace_step(loss, gradients, [natural, previous], damping, fraction, self._ranks)
