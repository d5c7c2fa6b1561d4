"""Truncated Newton steps by conjugate gradients, with no matrix formed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from backjac._checks import check_choice, check_count, check_range
from backjac.engine import Curvature, without_autocast
from backjac.linalg import Iterate, Multiply, conjugate_gradients, norm
from backjac.optim._base import Groups, Skip
from backjac.optim._diagonal import FreshDiagonal
from backjac.optim._observing import ObservingOptimizer
from backjac.optim._scaler import refuse_scaler
from backjac.optim._tensors import all_finite, flatten, unflatten
from backjac.optim._trials import Trials, adapt_damping, reduction_ratio
from backjac.optim._truncated import Candidate, best_candidate, line_search, truncate

_DAMPING_RANGE = 1e-12, 1e8


class HessianFree(ObservingOptimizer):
    """Hessian-free optimization (Martens, 2010): conjugate gradients (CG) on ``(C + damping I) s = -gradient``.

    C is the GGN or the Hessian of the closure's loss. CG starts from the previous solution and stops once its progress
    is small. The step is the best of its iterates, shortened until the loss falls, and the damping follows the
    reduction ratio. Multiplying the loss by a constant changes nothing.

    Args:
        model: The model, which may be extended or wrapped in `DistributedDataParallel`.
        lr: The fraction of the step at which the line search starts.
        params: Parameters, or groups with their own ``lr``, ``momentum`` and ``weight_decay``. Default: all.
        momentum: The fraction of the previous solution from which CG starts.
        weight_decay: Decoupled: each accepted step multiplies a parameter by ``1 - lr * weight_decay``.
        damping: The initial damping, as a multiple of the curvature along the first gradient.
        min_damping: A floor for the adapting damping. It keeps a step from fitting one small batch too well.
        curvature: ``"ggn"``, which is cut at the model's outputs, or ``"hessian"``.
        max_iterations: The most iterations of CG in one step.
        tolerance: CG stops once its latest iterations each lower the quadratic model by less than this fraction.
        precondition: Whether CG uses a sampled diagonal of the GGN, at the cost of one backward pass for each step.
        seed: Seeds the sampling, which never draws from the global generator. By default, `torch.initial_seed`.
    """

    _FORMAT = "HessianFree"

    def __init__(
        self,
        model: nn.Module,
        lr: float = 1.0,
        *,
        params: Iterable[Any] | None = None,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        damping: float = 1.0,
        min_damping: float = 0.0,
        curvature: Literal["ggn", "hessian"] = "ggn",
        max_iterations: int = 50,
        tolerance: float = 5e-4,
        precondition: bool = True,
        seed: int | None = None,
    ) -> None:
        check_range("damping", damping, closed="neither")
        check_range("min_damping", min_damping, 0, damping, closed="both")
        check_choice("curvature", curvature, ("ggn", "hessian"))
        check_count("max_iterations", max_iterations)
        check_range("tolerance", tolerance, 0, 1)
        if not isinstance(precondition, bool):
            raise ValueError(f"precondition must be True or False, not {precondition!r}.")
        options = {"damping": damping, "min_damping": min_damping, "curvature": curvature, "tolerance": tolerance}
        options |= {"max_iterations": max_iterations, "precondition": precondition}
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        # "measured" spares us the demand for a first measurement, since the preconditioner is optional.
        initial = {"measured": True, "scale": 0.0, "reduction_ratio": None, "iterations": 0, "step_size": 0.0}
        super().__init__(model, params, defaults, options, initial, seed)

    def _assemble(self) -> None:
        self._curvature = FreshDiagonal(self._shared)

    @property
    def reduction_ratio(self) -> float | None:
        """The actual over the predicted decrease of the loss, at the iterate that the latest step chose."""
        return self._shared["reduction_ratio"]  # type: ignore[no-any-return]

    @property
    def iterations(self) -> int:
        """How many iterations of CG the latest step made."""
        return int(self._shared["iterations"])

    @property
    def step_size(self) -> float:
        """What the latest line search multiplied ``lr`` by: 1 at most, and 0 if the loss did not fall."""
        return float(self._shared["step_size"])

    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor:  # type: ignore[override]
        """Make one step.

        Args:
            closure: Evaluates the loss on one batch and returns it, with or without calling ``backward``. It is
                called several times, with the same random numbers; only the first call leaves its mark on buffers.

        Returns:
            The loss before the step.
        """
        if closure is None:
            raise TypeError("HessianFree.step needs a closure that returns the loss, since it tries several steps.")
        refuse_scaler(self)
        loss, replay = self._closures.evaluate_for_trials(closure, required=True)
        assert replay is not None
        candidates = []
        with self._stepping():
            self._shared.update(reduction_ratio=None, iterations=0, step_size=0.0)
            start, (groups, gradients) = self._mean(loss), self._gradients()
            groups = {parameter: group for parameter, group in groups.items() if group["lr"]}
            if not groups:
                raise Skip
            if not math.isfinite(start):
                raise Skip("the loss is not finite. Check the batch.")
            gradient = flatten([gradients[p] for p in groups], next(iter(gradients.values())))
            candidates = self._solve(loss, groups, gradient) if gradient.any() else []
        if candidates:  # outside the block above, as the closure must see the caller's autocast
            trials = Trials(closure, list(groups), replay)
            if not self.steps:
                trials.require_repeatable(loss)
            self._descend(trials, start, groups, gradient, candidates)
        return loss.detach()

    # The linear system.

    def _preconditioner(self, parameters: Sequence[Tensor], damping: float, like: Tensor) -> Multiply | None:
        sums, _, excess, *_ = self._measure()
        if not sums:
            return None
        diagonal = flatten([sums[p][0] / excess if p in sums else torch.zeros_like(p) for p in parameters], like)
        inverse = (diagonal.clamp_min(0) / damping + 1) ** -0.75  # the power tempers the noise of the estimate
        return lambda residual: inverse * residual

    def _solve(self, loss: Tensor, groups: Groups, gradient: Tensor) -> list[Candidate]:
        """Run CG on the damped system. Returns its iterates at growing intervals, the last one included."""
        shared, parameters = self._shared, list(groups)
        product = getattr(Curvature(loss, parameters), shared["curvature"])

        def curved(vector: Tensor) -> Tensor:
            stacks = [part.to(p)[None] for part, p in zip(unflatten(vector, parameters), parameters)]
            return self._ranks.mean(flatten(product(stacks), vector))

        scale = shared["scale"] or norm(curved(gradient / norm(gradient))) or norm(gradient)
        damping = self.damping * scale
        previous = [self.state[p].get("solution", torch.zeros_like(p)) * groups[p]["momentum"] for p in parameters]
        precondition = self._preconditioner(parameters, damping, gradient)

        def run(start: Tensor | None) -> Iterator[Iterate]:
            return conjugate_gradients(lambda v: curved(v).add(v, alpha=damping), -gradient, start, precondition)

        start = flatten(previous, gradient)
        iterates = run(start if start.any() else None)
        first = next(iterates)
        is_useful = first.value < 0 or not start.any()  # a warm start must beat standing still
        iterates = itertools.chain([first], iterates) if is_useful else run(None)
        candidates, last, shared["iterations"] = truncate(iterates, shared["max_iterations"], shared["tolerance"])
        flat = last.flat_direction
        if not math.isfinite(scale + last.value) or (flat is not None and not all_finite([curved(flat)])):
            raise Skip("a product with the curvature is not finite. Check the batch and the loss.")
        shared["scale"] = scale
        if flat is not None and last.value == 0:  # CG could not move, so the line search gets a direction of descent
            step = flat * (norm(gradient) / norm(flat) / damping)
            return [Candidate(step, float(step @ gradient))]
        return candidates

    # Trials.

    def _mean(self, loss: Tensor | None) -> float:
        """The mean of the loss over the ranks, so that all take the same decisions. None counts as infinite."""
        like = self._parameters()[0].new_empty(0, dtype=torch.float64)
        return float(self._ranks.mean(like.new_full((1,), math.inf) if loss is None else flatten([loss], like)))

    def _descend(
        self, trials: Trials, start: float, groups: Groups, gradient: Tensor, candidates: list[Candidate]
    ) -> None:
        """Backtrack over the iterates, search along the best, and adapt the damping."""

        def evaluate(step: Tensor) -> float:
            return self._mean(trials.evaluate(step))

        best, lowest = best_candidate(candidates, evaluate, start)
        ratio = reduction_ratio(start - lowest, -best.value)

        parts = unflatten(best.step, list(groups))
        direction = flatten([part * group["lr"] for part, group in zip(parts, groups.values())], gradient)
        with without_autocast():
            slope = float(direction @ gradient)
        is_known = all(group["lr"] == 1 for group in groups.values())
        size = line_search(lambda size: lowest if is_known and size == 1 else evaluate(size * direction), start, slope)

        for parameter, part in zip(groups, unflatten(candidates[-1].step, list(groups))):
            self.state[parameter]["solution"] = part.to(parameter.device) * bool(size)
        if size:
            trials.take(size * direction)
            for parameter, group in groups.items():
                parameter.detach().mul_(1 - group["lr"] * group["weight_decay"])
        low, high = max(_DAMPING_RANGE[0], self._shared["min_damping"]), _DAMPING_RANGE[1]
        self.damping = adapt_damping(self.damping, ratio if size else 0.0, 1.5 if size > 0.25 else 4.0, low, high)
        self._shared.update(steps=self.steps + 1, accepted=size > 0, reduction_ratio=ratio, step_size=size)
