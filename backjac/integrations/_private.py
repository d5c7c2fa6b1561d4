"""What `make_private` for Hugging Face and for Lightning share.

The trainer keeps its loop, but goes through empty turns in place of batches. In the last turn of each step, the whole
private gradient is computed and put into ``.grad``. So no batch, loss or count of tokens reaches a callback or a log.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from backjac.errors import UnsupportedError
from backjac.privacy._budget import Budget, Target
from backjac.privacy._items import Items
from backjac.privacy._mechanism import Mechanism, trained_by
from backjac.privacy._randomness import Randomness


class PrivateSteps:
    """What `make_private` returns. It keeps the budget over all of the trainer's runs."""

    def __init__(self, target: Target, generator: torch.Generator | None, non_private_loss: bool) -> None:
        Randomness.check(generator)
        self._target, self._generator, self._logs_loss = target, generator, non_private_loss
        self._budget: Budget | None = None
        self._mechanism: Mechanism | None = None

    @property
    def noise_multiplier(self) -> float:
        """The noise's standard deviation over ``max_norm``, given or from ``epsilon``. Known once training begins."""
        return self._begun().noise_multiplier

    def epsilon(self, delta: float | None = None) -> float:
        """An upper bound on the ε spent so far, for this ``delta`` or the one given at the start."""
        return self._begun().epsilon(delta)

    def _begun(self) -> Budget:
        if self._budget is None:
            raise RuntimeError(
                "Training has not begun in this process, so there is no budget yet. Ask once it has. If the trainer "
                "spawned other processes, see its logs."
            )
        return self._budget

    def _begin(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        data: LoaderData,
        loss: Callable[[Any], Tensor],
        *,
        turns: int,
        done: int,
        steps: int,
        stored: Mapping[str, Any] | None,
    ) -> None:
        """Set up the budget for a run from step ``done`` to ``steps``, with ``turns`` micro-batches in each step."""
        trained_by(optimizer, model)
        states = [state for state in (self._budget and self._budget.state_dict(), stored) if state]
        budget = Budget.after(states, self._target, self._rate(data, turns), max(0, steps - done))
        if budget.taken < done:
            raise UnsupportedError(
                f"The trainer resumes after {done} steps, but only {budget.taken} private ones are on record. If the "
                "others used only public data, load their weights into the model, and start from step 0."
            )
        self._mechanism = Mechanism(model, data.items, loss, budget, data.micro_batch_size, self._generator)
        self._budget = budget

    @staticmethod
    def _rate(data: LoaderData, turns: int) -> float:
        return min(1.0, turns * data.micro_batch_size / len(data.items))

    def _gradients(self, optimizer: torch.optim.Optimizer) -> dict[Tensor, Tensor]:
        assert self._mechanism
        return self._mechanism.gradients(optimizer)

    def _logs(self) -> dict[str, float]:
        """The values to log: ``epsilon``, unless it needs a δ that was not given, and the loss if it was asked for."""
        budget, logs = self._budget, {}
        if budget and (self._target.delta is not None or not budget.noise_multiplier):
            logs["epsilon"] = budget.epsilon()
        if self._logs_loss and self._mechanism:
            logs["non_private_loss"] = self._mechanism.loss
        return logs


class LoaderData:
    """The items that the trainer's ``loader`` draws from, and its batch size. Its order and its weights are dropped."""

    def __init__(self, loader: Any, batch_size: int | None = None) -> None:
        kind = type(loader).__name__
        require_setting(isinstance(loader, DataLoader), f"The training data are a {kind}", "Pass one DataLoader")
        require_indexed(dataset := loader.dataset)
        batches = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)  # inside Accelerate's wrapper
        sampler = getattr(batches, "sampler", None)
        size = batch_size or getattr(batches, "batch_size", 0)
        require_setting(size, "The loader has no batch size", "Give it batch_size=, and a data set of single samples")
        if isinstance(sampler, SubsetRandomSampler):
            dataset = Subset(dataset, list(dict.fromkeys(map(int, sampler.indices))))
        elif isinstance(sampler, WeightedRandomSampler) and not sampler.weights.all():
            dataset = Subset(dataset, sampler.weights.nonzero()[:, 0].tolist())
        else:
            is_whole = _draws_all(batches, len(dataset))
            require_setting(is_whole, "The sampler may leave out a part of the data set", "Give the loader a Subset")
        self.items, self.micro_batch_size = Items(dataset, loader.collate_fn), int(size or 0)


def _draws_all(batches: Any, count: int) -> bool:
    """Whether an epoch of this batch sampler draws from all ``count`` items."""
    if (sampler := getattr(batches, "sampler", None)) is None:
        return hasattr(batches, "__len__") and len({int(index) for each in batches for index in each}) == count
    source = sampler.dataset if isinstance(sampler, DistributedSampler) else sampler
    return hasattr(source, "__len__") and len(source) == count


def require_indexed(dataset: Any) -> None:
    is_indexed = not isinstance(dataset, IterableDataset)
    require_setting(is_indexed, "The data are a stream, with no Poisson sampling", "Use a data set with a length")


def require_setting(condition: object, setting: str, remedy: str) -> None:
    if not condition:
        raise UnsupportedError(f"{setting}, and private training cannot keep its guarantee with that. {remedy}.")


def assign(gradients: dict[Tensor, Tensor], scaler: torch.amp.GradScaler | None) -> None:
    """Set ``.grad``, times the scale that the trainer will divide by. No sample's overflow shows as a skipped step."""
    for parameter, gradient in gradients.items():
        parameter.grad = gradient if scaler is None else scaler.scale(gradient)
