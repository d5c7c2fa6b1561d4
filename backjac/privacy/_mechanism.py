"""One private gradient: a Poisson batch, its clipped sum, the noise, and its cost (Abadi et al., 2016)."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from backjac._messages import parameter_in, shown
from backjac._shards import whole_zeros
from backjac.errors import UnsupportedError
from backjac.privacy._budget import Budget
from backjac.privacy._clipper import Clipper
from backjac.privacy._items import Items
from backjac.privacy._passes import Passes
from backjac.privacy._placement import Placement
from backjac.privacy._randomness import Randomness, seeded


class Mechanism:
    """Computes the private gradient of each step, for `PrivateTraining` and the trainers. See the former's arguments.

    Attributes:
        loss: The mean loss of the last batch, which is not private. NaN if the batch was empty.
    """

    def __init__(
        self,
        model: nn.Module,
        items: Items,
        loss: Callable[[Any], Any],
        budget: Budget,
        micro_batch_size: int | None,
        generator: torch.Generator | None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        self._items, self.budget, self.loss = items, budget, torch.nan
        self._placement = Placement(model, group, micro_batch_size or len(items))
        self._clipper = Clipper(Passes(self._placement, items, loss), float(budget.target.max_norm))
        self._randomness, self._is_checked = Randomness(generator), False
        if budget.taken:
            self._randomness.reseed()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.budget.load_state_dict(state)
        self._is_checked = False
        self._randomness.reseed()  # a seeded generator would start again from its first noise

    def gradients(self, optimizer: torch.optim.Optimizer) -> dict[Tensor, Tensor]:
        """Spend one step of the budget, and return the private gradient of each of the optimizer's parameters."""
        placement, budget, length = self._placement, self.budget, len(self._items)
        with placement.step(trained_by(optimizer, placement.model)):
            ranks = placement.ranks
            if not self._is_checked:
                placement.require_alike((length, budget.target, budget.rate, budget.steps, budget.state_dict()))
                self._is_checked = True
            indices = [] if ranks.rank else self._randomness.poisson_batch(length, budget.rate)
            seed = 0 if ranks.rank else self._randomness.seed()
            indices, seed = ranks.gather((indices, seed))[0]  # all follow the first rank
            with ranks.together(), seeded(seed + ranks.rank, placement.devices):
                total = self._clipper.step(map(self._items.at, placement.micro_batches(indices)))
            self.loss = sum(ranks.gather(float(total.loss))) / len(indices) if indices else torch.nan
            budget.spend()
            noisy = placement.pooled(self._with_noise(total.gradients))
        torch.clear_autocast_cache()  # around the whole loop, autocast would go on using the weights of this step
        return {p: noisy.pop(p).div_(budget.rate * length).to(p.dtype) for p in placement.parameters}

    def _with_noise(self, sums: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        """Add the Gaussian noise to ``sums`` in place. The first rank draws all of it."""
        placement = self._placement
        deviation = self.budget.noise_multiplier * float(self.budget.target.max_norm)
        for parameter in placement.parameters if deviation else ():
            noise = whole_zeros(parameter) if placement.ranks.rank else self._randomness.normal(parameter)
            sums[parameter].add_(placement.scattered(parameter, noise), alpha=deviation)
        return sums


def trained_by(optimizer: torch.optim.Optimizer, model: nn.Module) -> list[Tensor]:
    """The optimizer's trainable parameters. Raises if the optimizer or a parameter cannot be trained privately."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, but got {shown(optimizer)}.")
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    is_ours = any(kind.__module__.startswith("backjac.") for kind in type(optimizer).__mro__)
    if is_ours or (closure and closure.default is closure.empty):
        raise UnsupportedError(
            f"{type(optimizer).__name__} reads the loss or the curvature of the batch, which are not private. Use an "
            "optimizer that needs only .grad, such as SGD or AdamW."
        )
    if isinstance(optimizer, torch.optim.SparseAdam):
        raise UnsupportedError("The noise reaches every row, so a private gradient is not sparse. Use Adam.")
    parameters = list(dict.fromkeys(p for group in optimizer.param_groups for p in group["params"] if p.requires_grad))
    if not parameters:
        raise ValueError("The optimizer has no parameter that requires grad. Unfreeze those that it should train.")
    for parameter in parameters:
        if nn.parameter.is_lazy(parameter):
            raise UnsupportedError(
                f"The optimizer has {parameter_in(model, parameter)} of a lazy module that has not run. Run the model "
                "once on made-up input."
            )
        if parameter.is_complex():
            raise UnsupportedError(
                f"Private training needs real parameters, but {parameter_in(model, parameter)} is complex. Store it by "
                "torch.view_as_real."
            )
    return parameters
