"""What both `make_private` share.

The trainer keeps its loop, but goes through empty turns in place of batches. In the last turn of each step, the whole
private gradient is computed and put into ``.grad``. So no batch, loss or count of tokens reaches a callback or a log.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, Subset, SubsetRandomSampler

from backjac.errors import UnsupportedError
from backjac.privacy._budget import Budget, Target
from backjac.privacy._chance import Chance
from backjac.privacy._mechanism import Mechanism, length_of, trained_by


class PrivateSteps:
    """What `make_private` returns. It keeps the budget over all of the trainer's runs."""

    def __init__(self, target: Target, generator: torch.Generator | None, non_private_loss: bool) -> None:
        Chance.check(generator)
        self._target, self._generator, self._logs_loss = target, generator, non_private_loss
        self._budget: Budget | None = None
        self._mechanism: Mechanism | None = None

    @property
    def noise_multiplier(self) -> float:
        """As given, or as it follows from ``epsilon``. Known once training has begun."""
        return self._begun().noise_multiplier

    def epsilon(self, delta: float | None = None) -> float:
        """An upper bound on the ε spent so far, for this ``delta`` or the one given at the start."""
        return self._begun().epsilon(delta)

    def _begun(self) -> Budget:
        if self._budget is None:
            raise RuntimeError("Training has not begun in this process. If the trainer spawned others, see its logs.")
        return self._budget

    def _begin(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        data: Data,
        loss: Callable[[Any], Tensor],
        *,
        turns: int,
        done: int,
        steps: int,
        stored: Mapping[str, Any] | None,
    ) -> None:
        """Before a run that goes from step ``done`` to ``steps``, each of so many micro-batches over all ranks."""
        trained_by(optimizer)
        rate = min(1.0, turns * data.micro_batch_size / length_of(data.dataset))
        states = [state for state in (self._budget and self._budget.state_dict(), stored) if state]
        budget = Budget.after(states, self._target, rate, max(0, steps - done))
        if budget.taken < done:
            raise UnsupportedError(
                f"The trainer resumes after {done} steps, but only {budget.taken} private ones are on record. If the "
                "others used only public data, load their weights into the model, and start from step 0."
            )
        self._mechanism = Mechanism(
            model, data.dataset, loss, budget, data.collate_fn, data.micro_batch_size, self._generator
        )
        self._budget = budget

    def _gradients(self, optimizer: torch.optim.Optimizer) -> dict[Tensor, Tensor]:
        assert self._mechanism
        return self._mechanism.gradients(optimizer)

    def _logs(self) -> dict[str, float]:
        """Without a δ there is no ε to log."""
        budget, logs = self._budget, {}
        if budget and (self._target.delta is not None or not budget.noise_multiplier):
            logs["epsilon"] = budget.epsilon()
        if self._logs_loss and self._mechanism:
            logs["non_private_loss"] = self._mechanism.loss
        return logs


class Data:
    """What the trainer's ``loader`` would have drawn its batches from. Its order and its weights are dropped."""

    def __init__(self, loader: Any, batch_size: int | None = None) -> None:
        require_setting(
            isinstance(loader, DataLoader), f"The training data are a {type(loader).__name__}", "Pass one DataLoader"
        )
        self.dataset, self.collate_fn = loader.dataset, loader.collate_fn
        length, sampler = length_of(self.dataset), getattr(loader.batch_sampler, "sampler", None)
        size = batch_size or getattr(loader.batch_sampler, "batch_size", None)
        require_setting(size, "The loader has no batch size", "Give it batch_size=, and a data set of single samples")
        self.micro_batch_size = int(size or 0)
        if isinstance(sampler, SubsetRandomSampler):
            self.dataset = Subset(self.dataset, list(dict.fromkeys(map(int, sampler.indices))))
        elif sampler is not None and not isinstance(sampler, DistributedSampler):
            is_whole = hasattr(sampler, "__len__") and len(sampler) == length
            require_setting(is_whole, "The sampler may leave out a part of the data set", "Give the loader a Subset")


def require_setting(condition: object, setting: str, remedy: str) -> None:
    if not condition:
        raise UnsupportedError(f"{setting}, and private training cannot keep its guarantee with that. {remedy}.")


def assign(gradients: dict[Tensor, Tensor], scaler: torch.amp.GradScaler | None) -> None:
    """The trainer will unscale them. No overflow of a sample reaches the scaler, so none shows in a skipped step."""
    for parameter, gradient in gradients.items():
        parameter.grad = gradient if scaler is None else scaler.scale(gradient)
