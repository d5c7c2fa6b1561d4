"""The base of the optimizers that measure curvature during the user's own backward passes."""

from __future__ import annotations

import contextlib
import inspect
import warnings
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from backjac._torch import foreach
from backjac._torch.runtime import UnscalesItself
from backjac.blocks.algebra import wide_dtype, widened
from backjac.engine import Likelihood, Quantity, SampledRoot, without_autocast
from backjac.errors import NotExtendedError, UnsupportedError
from backjac.optim._base import SecondOrderOptimizer, SkippedStepWarning, all_finite, check_count, check_range
from backjac.optim._closures import Closures
from backjac.optim._momentum import cast
from backjac.optim._passes import Passes
from backjac.optim._ranks import Ranks, Sums, is_distributed, watch_wrappers

_UNSEEN = (
    "it has seen no backward pass through its model. Build the optimizer before the forward pass, and call the model "
    "that it was given, as model(x). Under torch.compile, make that call after the previous step, and set no stance "
    "in between."
)


class ObservingOptimizer(UnscalesItself, SecondOrderOptimizer):
    """Watches a model, and adds up what is measured on the backward passes between two steps.

    Subclasses say when to measure (`_due`), what (`_quantities`), and how it adds up (`_sums`).
    """

    _root = SampledRoot()  # for an optimizer that was pickled without one

    def __init__(
        self,
        model: nn.Module,
        params: Iterable[Any] | None,
        defaults: dict[str, Any],
        options: dict[str, Any],
        seed: int | None,
        grad_scaler: torch.amp.GradScaler | None,
        likelihood: Likelihood | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise ValueError(
                f"{type(self).__name__} takes the model first, not a {type(model).__name__}, since it watches the "
                "forward pass. Choose parameters or groups with params=."
            )
        seed = torch.initial_seed() if seed is None else seed
        check_count("seed", seed, low=0)
        self._model, self._grad_scaler, self._options = model, grad_scaler, (*options, "seed")
        self._root = SampledRoot(likelihood=likelihood)  # while it lives, forward passes keep what a likelihood needs
        shared = {**options, "seed": int(seed), "steps": 0, "accepted": False, "measured": False}
        super().__init__(model.parameters() if params is None else params, defaults, shared)
        self._attach()

    @property
    def steps(self) -> int:
        """How many steps have been made. Skipped ones do not count."""
        return int(self._shared["steps"])

    @property
    def accepted(self) -> bool:
        """Whether the latest call of `step` moved the parameters."""
        return bool(self._shared["accepted"])

    def close(self) -> None:
        """Stop watching the model. This also happens when the optimizer is deleted."""
        self._passes.close()
        self._root = SampledRoot()
        self._stop_search()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the gradients, and the curvature that was measured with them."""
        self._passes.forget()
        super().zero_grad(set_to_none)

    def _loaded(self) -> None:
        self._passes.forget()

    def _state_dtype(self, parameter: Tensor, dtype: torch.dtype) -> torch.dtype:
        return self._like(parameter).dtype if dtype in (torch.float32, torch.float64) else dtype

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("_model", "_grad_scaler", "_options", "_root")}
        return {**super().__getstate__(), **own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_model" in state:  # a copy, and not a part of load_state_dict
            self._attach()

    # What subclasses define.

    def _due(self) -> bool:
        """Whether the coming step wants fresh curvature."""
        raise NotImplementedError

    def _quantities(self, generator: torch.Generator) -> Sequence[Quantity]:
        """What to measure on one backward pass."""
        raise NotImplementedError

    def _sums(self, quantities: Sequence[Any], results: Sequence[dict[Any, Any]]) -> Sums:
        """The results of one backward pass, in a form that adds up. Index -1 is for the loss itself."""
        raise NotImplementedError

    # Watching.

    def _attach(self) -> None:
        # Hooks must not keep this optimizer alive, or a discarded one would go on measuring.
        this = weakref.proxy(self)
        parameters = lambda: this._parameters()  # noqa: E731
        self._passes = Passes(
            self._model, parameters, lambda: this._measures(), lambda n: this._choose(n), lambda *a: this._summands(*a)
        )
        self._closures = Closures(self._model, parameters, self._passes)
        wrappers = [module for module in self._model.modules() if isinstance(module, DistributedDataParallel)]
        self._ranks = Ranks(wrappers[0].process_group if wrappers else None)
        self._was_distributed = is_distributed()
        self._search: weakref.finalize[[], Any] | None = None
        if self._was_distributed and not wrappers:
            # We may have got the inside of a wrapper. Unless we find it, the ranks would drift apart in silence.
            hook = watch_wrappers(parameters, lambda ranks: setattr(this, "_ranks", ranks))
            self._search = weakref.finalize(self, hook.remove)

    def _stop_search(self) -> None:
        if self._search is not None:
            self._search()

    def _settle_ranks(self) -> None:
        self._stop_search()
        if is_distributed() and not self._was_distributed:
            raise UnsupportedError(
                f"{type(self).__name__} was built before init_process_group, so it cannot tell which ranks share its "
                "model. Build it afterwards."
            )
        if not self.steps:  # ranks are often seeded apart, yet the checkpoint of one must serve all
            self._shared["seed"] = self._ranks.on(self._parameters()[0].device).gather(self._shared["seed"])[0]

    def _measures(self) -> bool:
        return not self._shared["measured"] or self._due()

    def _choose(self, count: int) -> Sequence[Quantity]:
        # A seed for each pass makes a checkpoint valid on any device and rank, with no generator state in it.
        seed = hash((self._shared["seed"], self.steps, count, self._ranks.rank)) % 2**63
        return self._quantities(torch.Generator(self._parameters()[0].device).manual_seed(seed))

    def _summands(self, quantities: Sequence[Quantity], results: Sequence[dict[Any, Any]]) -> Sums:
        parameters = self._parameters()
        return {
            index: [tensor.detach().to(self._like(parameters[max(index, 0)])) for tensor in tensors]
            for index, tensors in self._sums(quantities, results).items()
        }

    # The parts of a step.

    def _check_group(self, group: dict[str, Any]) -> None:
        check_range("lr", group["lr"])
        check_range("momentum", group["momentum"], 0, 1)
        check_range("weight_decay", group["weight_decay"])
        for name in self._options:
            if name in group:
                raise ValueError(f"{name} holds for all parameters. Pass it to {type(self).__name__}, not to a group.")

    def _check_parameter(self, parameter: Tensor) -> None:
        super()._check_parameter(parameter)
        if parameter.is_complex():
            raise UnsupportedError(f"{type(self).__name__} needs real parameters. Store complex ones as real.")

    @staticmethod
    def _like(parameter: Tensor) -> Tensor:
        return widened(parameter.new_empty(0))

    @contextlib.contextmanager
    def _stepping(self) -> Iterator[None]:
        """Arithmetic in the state's own precision, after which this step's measurements are spent."""
        self._settle_ranks()
        self._shared["accepted"] = False
        try:
            with torch.no_grad(), without_autocast():
                yield
        finally:
            self._passes.forget()
            self._closures.spend()
            torch.clear_autocast_cache()  # or an enclosing autocast block would go on with its copies of the weights

    def _gradients(self) -> dict[Tensor, Tensor]:
        """The unscaled gradients of the parameters that have one. Empty if the step must be skipped."""
        # After unscale_ and clipping, an overflow may show in found_inf alone.
        if getattr(self, "found_inf", False) or (not self._passes.count and self._is_primed()):
            return {}
        gradients = {p: p.grad.to_dense() for p in self._parameters() if p.grad is not None and p.numel()}
        dtypes = [wide_dtype(gradient.dtype) for gradient in gradients.values()]
        gradients = dict(zip(gradients, cast(list(gradients.values()), dtypes)))
        if gradients and (scale := getattr(self, "grad_scale", None)) is not None:
            gradients = dict(zip(gradients, foreach.div(list(gradients.values()), float(scale))))
        if all_finite(gradients.values()):
            return gradients
        if not hasattr(self, "found_inf"):  # under a GradScaler, overflows are routine
            self._warn("a gradient is not finite. Check the batch and the loss.")
        return {}

    def _measurements(self) -> tuple[Sums, float]:
        """What all ranks measured for this step, and the number by which its curvature is too large."""
        if not self._measures():
            return {}, 1.0
        parameters, scale = self._parameters(), self._loss_scale()
        likes = [self._like(parameter) for parameter in (*parameters, parameters[0])]
        pooled = self._ranks.pool({index % len(likes): sums for index, sums in self._passes.sums.items()}, likes)
        if not pooled and not self._shared["measured"]:
            raise NotExtendedError(f"{type(self).__name__} cannot step: {_UNSEEN}")
        if not pooled and not self._passes.count:
            self._warn(_UNSEEN, "a measurement of curvature")
        if not all_finite(tensor for tensors in pooled.values() for tensor in tensors):
            self._warn("it is not finite. Check the batch and the loss.", "a measurement of curvature")
            return {}, 1.0
        sums = {index if index < len(parameters) else -1: tensors for index, tensors in pooled.items()}
        return sums, scale * self._ranks.size

    def _loss_scale(self) -> float:
        if not hasattr(self, "found_inf"):
            return 1.0
        if (scale := getattr(self, "grad_scale", None)) is not None:
            return float(scale)
        if (scaler := self._grad_scaler or _accelerates_scaler(self)) is None:
            raise UnsupportedError(
                "After scaler.unscale_(optimizer), PyTorch does not tell the optimizer the scale that its curvature "
                f"carries. Build it as {type(self).__name__}(model, grad_scaler=scaler)."
            )
        return scaler.get_scale()

    def _groups(self, parameters: Collection[Tensor]) -> dict[Tensor, dict[str, Any]]:
        """The group of each of these parameters, in the optimizer's order."""
        return {p: group for group in self.param_groups for p in group["params"] if p in parameters}

    def _warn(self, cause: str, what: str = "a step") -> None:
        warnings.warn(f"{type(self).__name__} skipped {what}: {cause}", SkippedStepWarning, stacklevel=6)


def _accelerates_scaler(optimizer: ObservingOptimizer) -> torch.amp.GradScaler | None:
    """Trainer makes its scaler after the optimizer. During a step, Accelerate replaces ``step`` by a closure of it."""
    step = vars(optimizer).get("step")
    variables = inspect.getclosurevars(step).nonlocals if inspect.isfunction(step) else {}
    return getattr(variables.get("accelerated_optimizer"), "scaler", None)


def average_in(state: dict[str, Any], name: str, values: list[Tensor], decay: float) -> None:
    """Update the running averages ``state[name]``. The first values are forgotten faster, as they age fastest."""
    count = state[f"{name}_count"] = state.get(f"{name}_count", 0) + 1
    weight = max(1 - decay, 2 / (count + 1))
    state[name] = list(foreach.lerp(state.get(name, values), values, weight))


def is_due(step: int, period: int) -> bool:
    """Whether periodic work falls on this step. The period starts at 1, and grows by 1 every 10 steps."""
    return step % min(period, 1 + step // 10) == 0
