"""`PrivateTraining`: the loop."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from backjac._checks import check_count
from backjac._messages import shown
from backjac._progress import progress
from backjac._ranks import ranks_of
from backjac.privacy._budget import Budget, Target
from backjac.privacy._items import Items
from backjac.privacy._mechanism import Mechanism, trained_by
from backjac.privacy._randomness import Randomness


class Step(NamedTuple):
    """A step that has been taken.

    Attributes:
        number: Counts from 1, and includes the steps of the runs that this one resumes.
        non_private_loss: The batch's mean loss, which no ε covers, or None without ``non_private_loss=True``.
    """

    number: int
    non_private_loss: float | None = None


class PrivateTraining:
    """DP-SGD on any model. Each turn of a loop over this object takes one step, and yields a `Step`.

    A step draws each item with probability ``batch_size / len(dataset)``, and gives the optimizer

        (Σ_n g_n min(1, max_norm / ‖g_n‖) + N(0, (noise_multiplier · max_norm)² I)) / batch_size,

    where g_n is the gradient of ``loss`` on item n alone, or zero if that is not finite. Samples that affect each other
    raise a `CoupledSamplesError` before the first step.

    Args:
        model: The module to train. It needs no `extend`, and may be under DDP or FSDP2.
        optimizer: Its trainable parameters are clipped together, and get the result as ``.grad``.
        dataset: Anything with a length and items by index. One item is what the guarantee protects. Every rank needs
            all of it.
        loss: ``loss(batch)`` calls the model, and returns a sum or a mean. The batch is on the model's device.
        batch_size: The expected size of a batch, over all ranks.
        steps: The number of steps, those of resumed runs included.
        max_norm: The bound on the L2 norm of each sample's gradient.
        epsilon: The budget for all steps, from which the noise follows. It needs ``delta``.
        delta: The δ of the (ε, δ) guarantee. Take one well below ``1 / len(dataset)``.
        noise_multiplier: The noise's standard deviation over ``max_norm``, in place of ``epsilon``. With 0, ε is ∞.
        collate_fn: Makes a batch from a list of items, as for a `DataLoader`.
        micro_batch_size: The most items in one pass on one rank. It changes only time and memory.
        generator: Makes batches, dropout and noise repeatable, for tests. Whoever knows its seed can remove the noise.
        non_private_loss: Yield the loss of each batch. It is computed from the data without noise.
        progress: Show the steps and ε. By default on a terminal, once they have taken two seconds.
        group: The ranks that train together. By default those of DDP, or else all.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        dataset: Any,
        loss: Callable[[Any], Tensor],
        *,
        batch_size: int,
        steps: int,
        max_norm: float,
        epsilon: float | None = None,
        delta: float | None = None,
        noise_multiplier: float | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        micro_batch_size: int | None = None,
        generator: torch.Generator | None = None,
        non_private_loss: bool = False,
        progress: bool | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be an instance of nn.Module, but got {shown(model)}.")
        if not callable(loss) or type(loss).__module__ == "torch.nn.modules.loss":
            raise TypeError(f"loss must be a function of one batch, which calls the model, but got {shown(loss)}.")
        trained_by(optimizer, model)
        Randomness.check(generator)
        batch_size, steps = check_count("batch_size", batch_size), check_count("steps", steps)
        micro_batch_size = None if micro_batch_size is None else check_count("micro_batch_size", micro_batch_size)
        items = Items(dataset, collate_fn)
        if batch_size > len(items):
            raise ValueError(f"batch_size is {batch_size}, but the data set has only {len(dataset)} items. Lower it.")
        budget = Budget(Target(max_norm, epsilon, delta, noise_multiplier), batch_size / len(dataset), steps)
        self._mechanism = Mechanism(model, items, loss, budget, micro_batch_size, generator, group)
        self._optimizer, self._budget, self._yields_loss = optimizer, budget, non_private_loss
        self._progress = False if ranks_of(model, group).rank else progress
        self._shown = ("", 0.0)

    @property
    def noise_multiplier(self) -> float:
        """The noise's standard deviation over ``max_norm``, as given or as it follows from ``epsilon``."""
        return self._budget.noise_multiplier

    def __len__(self) -> int:
        """The number of steps that are left."""
        return max(0, self._budget.steps - self._budget.taken)

    def __iter__(self) -> Iterator[Step]:
        """Take the steps that are left. A new loop goes on where the last one stopped."""
        for _ in progress(range(len(self)), self._progress, self._description):
            if not len(self):
                return
            self._optimizer.zero_grad(set_to_none=True)
            for parameter, gradient in self._mechanism.gradients(self._optimizer).items():
                parameter.grad = gradient
            self._optimizer.step()
            yield Step(self._budget.taken, self._mechanism.loss if self._yields_loss else None)

    def epsilon(self, delta: float | None = None) -> float:
        """An upper bound on the ε spent so far, for this ``delta`` or the one given at the start."""
        return self._budget.epsilon(delta)

    def state_dict(self) -> dict[str, Any]:
        """The steps taken, each with its sampling rate and noise. It holds no random state, and nothing of the data."""
        return self._budget.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a `state_dict`, with new random numbers. The steps left share what is left of ``epsilon``."""
        self._mechanism.load_state_dict(state)

    def _description(self) -> str:
        """The progress line. Its ε can take a second to compute, so that gets at most a twentieth of the time."""
        if self._budget.target.delta is not None and (start := time.monotonic()) >= self._shown[1]:
            text = f", ε = {self.epsilon():.2f} after {self._budget.taken:,}"
            self._shown = text, start + 20 * (time.monotonic() - start)
        return f"Private steps{self._shown[0]}"
