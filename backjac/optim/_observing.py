"""The base of the optimizers that measure curvature during the user's own backward passes."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from backjac._checks import check_count, check_range
from backjac._messages import parameter_in
from backjac._torch import foreach
from backjac._torch.runtime import UnscalesItself
from backjac.blocks.algebra import wide_dtype
from backjac.engine import Likelihood, Quantity, Results, SampledRoot, without_autocast
from backjac.errors import NotExtendedError, UnsupportedError
from backjac.optim._base import Groups, SecondOrderOptimizer, Skip, State, Vectors
from backjac.optim._checkpoints import migrated
from backjac.optim._closures import Closures
from backjac.optim._passes import Passes
from backjac.optim._ranks import Ranks, RankSearch, StateOwners, Sums
from backjac.optim._scaler import leave_scaler, scale_of_step
from backjac.optim._tensors import all_finite, cast

_UNSEEN = (
    "it has seen no backward pass through its model. Build the optimizer before the forward pass, and call the model "
    "that it was given, as model(x). Under torch.compile, make that call after the previous step, and set no stance "
    "in between."
)


class Measure(Protocol):
    """What an optimizer measures on the user's backward passes."""

    def is_due(self) -> bool:
        """Whether the coming step wants fresh curvature."""

    def quantity(self, generator: torch.Generator, likelihood: Likelihood | None) -> Quantity:
        """The quantity to compute on one backward pass."""

    def summands(self, quantity: Any, results: Results) -> Sums:
        """The results of one pass, in a form that adds up."""


class Measurement(NamedTuple):
    """The total of the summands for one step.

    Attributes:
        sums: The totals for each parameter that this rank owns.
        loss: The totals that belong to no parameter: for `KFAC`, the trace of the loss's Hessian.
        excess: The factor by which these totals are too large: a `GradScaler`'s scale times the number of ranks.
        ranks: The replicas of DDP, which all hold the same totals.
        is_empty: Whether nothing was measured for any rank.
    """

    sums: dict[Tensor, list[Tensor]]
    loss: list[Tensor]
    excess: float
    ranks: Ranks
    is_empty: bool


class ObservingOptimizer(UnscalesItself, SecondOrderOptimizer):
    """Watches a model, and adds up what ``_curvature`` measures on the backward passes between two steps."""

    _PICKLED = (*SecondOrderOptimizer._PICKLED, "_model", "grad_scaler", "_root")
    _curvature: Measure
    _owners = StateOwners()

    def __init__(
        self,
        model: nn.Module,
        params: Iterable[Any] | None,
        defaults: State,
        options: State,
        initial: State,
        seed: int | None,
        grad_scaler: torch.amp.GradScaler | None = None,
        likelihood: Likelihood | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise ValueError(
                f"{type(self).__name__} takes the model first, not a {type(model).__name__}, since it watches the "
                "forward pass. Choose parameters or groups with params=. Give a Trainer the finished optimizer, as "
                "optimizers=(optimizer, None)."
            )
        seed = torch.initial_seed() if seed is None else seed
        check_count("seed", seed, low=0)
        self._model, self.grad_scaler = model, grad_scaler
        self._root = SampledRoot(likelihood=likelihood)  # while it lives, forward passes keep what a likelihood needs
        initial = {"measured": False, "has_likelihood": likelihood is not None, **initial}
        params = model.parameters() if params is None else params
        super().__init__(params, defaults, {**options, "seed": int(seed)}, initial)
        self._attach()

    def close(self) -> None:
        """Stop watching the model. This also happens when the optimizer is deleted."""
        self._passes.close()
        self._root = SampledRoot()
        self._search.stop()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the gradients, and the curvature that was measured with them."""
        self._passes.forget()
        super().zero_grad(set_to_none)

    def _checked(self, saved: dict[str, Any]) -> dict[str, Any]:
        checked, has_likelihood = super()._checked(saved), self._root.likelihood is not None
        if checked["shared"]["has_likelihood"] and not has_likelihood:
            raise ValueError(
                "This state's curvature is that of a likelihood, which a state cannot hold. Build the optimizer as "
                f"{type(self).__name__}(model, likelihood=...) again."
            )
        checked["shared"]["has_likelihood"] = has_likelihood
        return checked

    def _state_dtype(self, parameter: Tensor, dtype: torch.dtype) -> torch.dtype:
        return wide_dtype(parameter.dtype) if dtype in (torch.float32, torch.float64) else dtype

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_grad_scaler" in state:  # pickled as a whole, in version 1 or 2
            self._shared = migrated({"format": self._FORMAT, "version": 2, "shared": self._shared})["shared"]
            self.grad_scaler, self._root = state["_grad_scaler"], state.get("_root", SampledRoot())
        if "_model" in state:  # a copy
            self._assemble()
            self._attach()
        else:  # a part of load_state_dict
            self._passes.forget()

    # Watching.

    def _attach(self) -> None:
        # Hooks must not keep this optimizer alive, or a discarded one would go on measuring.
        this = weakref.proxy(self)
        parameters = lambda: this._parameters()  # noqa: E731
        is_due = lambda: this._curvature.is_due()  # noqa: E731
        choose, summands = lambda count: this._choose(count), lambda *found: this._summands(*found)
        self._passes = Passes(self._model, parameters, is_due, choose, summands, self._owners)
        self._closures = Closures(self._model, parameters, self._passes)
        self._search = RankSearch(self._model, parameters)

    def _choose(self, count: int) -> Quantity:
        # A seed for each pass makes a checkpoint valid on any device and rank, with no generator state in it.
        rank = max(self._search.ranks.rank, self._owners.ranks.rank)
        seed = hash((self._shared["seed"], self.steps, count, rank)) % 2**63
        generator = torch.Generator(self._parameters()[0].device).manual_seed(seed)
        return self._curvature.quantity(generator, self._root.likelihood)

    def _summands(self, quantity: Quantity, results: Results) -> Sums:
        likes = self._likes()
        sums = self._curvature.summands(quantity, {p: results[p] for p in self._parameters() if p in results})
        places = {key: (likes[key].device, wide_dtype(likes[key].dtype)) for key in sums}
        return {key: [tensor.detach().to(*places[key]) for tensor in tensors] for key, tensors in sums.items()}

    def _likes(self) -> dict[Tensor | None, Tensor]:
        """For each key of `Sums`, the parameter whose device and precision those sums take."""
        parameters = self._parameters()
        return dict(zip([*parameters, None], [*parameters, parameters[0]]))

    # The parts of a step.

    def _check_group(self, group: dict[str, Any]) -> None:
        check_range("lr", group["lr"])
        check_range("momentum", group["momentum"], 0, 1)
        check_range("weight_decay", group["weight_decay"])
        super()._check_group(group)

    def _check_parameter(self, parameter: Tensor) -> None:
        if not self._owners.is_sharded:
            super()._check_parameter(parameter)
        elif parameter.requires_grad and not self._owners.can_own(parameter):
            raise UnsupportedError(
                f"{type(self).__name__} got {parameter_in(self._model, parameter)}, which FSDP has not sharded "
                "over all ranks of the model. Call fully_shard on the whole model, or leave that one out of params=."
            )
        if parameter.is_complex():
            raise UnsupportedError(
                f"{type(self).__name__} needs real parameters, but {parameter_in(self._model, parameter)} is "
                "complex. Store it by torch.view_as_real."
            )

    @contextlib.contextmanager
    def _stepping(self) -> Iterator[None]:
        """Run a step's arithmetic without grad or autocast. A `Skip` ends it. Afterwards measurements are dropped."""
        self._ranks = self._search.settled(type(self).__name__)
        if not self.steps:  # ranks are often seeded apart, yet the checkpoint of one must serve all
            for ranks in self._ranks.on(self._parameters()[0].device), self._owners.ranks:
                self._shared["seed"] = ranks.gather(self._shared["seed"])[0]
        self._shared["accepted"], self._scale = False, scale_of_step(self, self.grad_scaler, self._passes.scales)
        try:
            with torch.no_grad(), without_autocast():
                yield
        except Skip as skip:
            if skip.args:
                self._warn(*skip.args)
        except BaseException:
            leave_scaler(self)
            raise
        finally:
            self._passes.forget()
            self._closures.spend()
            torch.clear_autocast_cache()  # or an enclosing autocast block would go on with its copies of the weights

    def _gradients(self) -> tuple[Groups, Vectors]:
        """The group and the unscaled gradient of each parameter that has one. Raises `Skip` unless all are finite."""
        groups = {p: group for group in self.param_groups for p in group["params"] if p.grad is not None and p.numel()}
        # After unscale_ and clipping, an overflow may show in found_inf alone.
        if self._owners.any(bool(getattr(self, "found_inf", False))) or not groups:
            raise Skip
        values = [each.to_dense() for each in self._owners.gathered(groups, [parameter.grad for parameter in groups])]
        values = cast(values, [wide_dtype(value.dtype) for value in values])
        if getattr(self, "grad_scale", None) is not None:
            values = list(foreach.div(values, self._scale))
        if not self._owners.any(not all_finite(values)):
            return groups, dict(zip(groups, values))
        if hasattr(self, "found_inf"):  # under a GradScaler, overflows are routine
            raise Skip
        raise Skip("a gradient is not finite. Check the batch and the loss.")

    def _measure(self) -> Measurement:
        """What all ranks measured for this step."""
        pooled: dict[Any, list[Tensor]] = {}
        if self._curvature.is_due():
            pooled = self._ranks.pool(self._passes.sums, self._likes())
            if not pooled and not self._shared["measured"]:
                raise NotExtendedError(f"{type(self).__name__} cannot step: {_UNSEEN}")
            if not pooled and not self._passes.count:
                self._warn(_UNSEEN, "a measurement of curvature")
            if self._owners.any(not all_finite(tensor for tensors in pooled.values() for tensor in tensors)):
                self._warn("it is not finite. Check the batch and the loss.", "a measurement of curvature")
                pooled = {}
        loss = pooled.pop(None, [])
        excess, own = self._scale * self._ranks.size * self._owners.divisor, {p: s for p, s in pooled.items() if s}
        return Measurement(own, loss, excess, self._ranks, not pooled)
