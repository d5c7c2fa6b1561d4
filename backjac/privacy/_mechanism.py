"""One private gradient: a Poisson batch, its clipped sum, the noise, and its cost (Abadi et al., 2016)."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from backjac.errors import UnsupportedError
from backjac.privacy._budget import Budget
from backjac.privacy._chance import Chance, seeded
from backjac.privacy._clipper import PROBES, Clipper
from backjac.privacy._layout import Layout, zeros_for


class Mechanism:
    """What `PrivateTraining` and the trainers share. The arguments are those of the former.

    Attributes:
        loss: The mean over the last batch, which is not private. NaN if that was empty.
    """

    def __init__(
        self,
        model: nn.Module,
        dataset: Any,
        loss: Callable[[Any], Any],
        budget: Budget,
        collate_fn: Callable[[list[Any]], Any] | None,
        micro_batch_size: int | None,
        generator: torch.Generator | None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        self._dataset, self._length, self.budget, self.loss = dataset, length_of(dataset), budget, torch.nan
        self._layout, self._size = Layout(model, group), micro_batch_size or self._length
        self._rows = dataset
        if type(dataset) is TensorDataset and collate_fn in (None, default_collate):  # one lookup for the whole batch
            self._rows, collate_fn = range(self._length), lambda rows: list(dataset[torch.tensor(rows)])
        self._chance, self._is_checked = Chance(generator), False
        probes = functools.partial(self._items, range(self._length)[:: max(1, self._length // PROBES)][:PROBES])
        bound = float(budget.target.max_norm)
        self._clipper = Clipper(self._layout, loss, collate_fn or default_collate, bound, probes, self._size)
        if budget.taken:
            self._chance.forget()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.budget.load_state_dict(state)
        self._is_checked = False
        self._chance.forget()  # a seeded generator would start again from its first noise

    def gradients(self, optimizer: torch.optim.Optimizer) -> dict[Tensor, Tensor]:
        """For the optimizer's trainable parameters, each in its dtype. This spends one step of the budget."""
        layout, budget = self._layout, self.budget
        if length_of(self._dataset) != self._length:
            raise ValueError("The data set has changed its length, on which the budget rests. Keep it as it is.")
        with layout.step(trained_by(optimizer)):
            ranks = layout.ranks
            if not self._is_checked:
                layout.require_alike((self._length, self._size, budget.target, budget.rate, budget.state_dict()))
                self._is_checked = True
            drawn = None if ranks.rank else (self._chance.poisson_batch(self._length, budget.rate), self._chance.seed())
            indices, seed = ranks.gather(drawn)[0] or ([], 0)
            width = self._size * ranks.size
            shares = (
                indices[start : start + width][ranks.rank :: ranks.size] for start in range(0, len(indices), width)
            )
            with layout.together(), seeded(seed + ranks.rank, layout.devices):
                total = self._clipper.step(map(self._items, shares))
            self.loss = sum(ranks.gather(float(total.loss))) / len(indices) if indices else torch.nan
            budget.spend()
            noisy = layout.pooled(self._with_noise(total.gradients))
        torch.clear_autocast_cache()  # around the whole loop, autocast would go on using the weights of this step
        return {p: noisy.pop(p).div_(budget.rate * self._length).to(p.dtype) for p in layout.parameters}

    def _with_noise(self, sums: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        """The first rank adds all of it."""
        layout, deviation = self._layout, self.budget.noise_multiplier * float(self.budget.target.max_norm)
        for parameter in layout.parameters if deviation else ():
            noise = zeros_for(parameter) if layout.ranks.rank else self._chance.normal(parameter)
            sums[parameter].add_(layout.scattered(parameter, noise), alpha=deviation)
        return sums

    def _items(self, indices: Sequence[int]) -> list[Any]:
        if indices and (at_once := getattr(self._rows, "__getitems__", None)):
            return list(at_once(list(indices)))
        return [self._rows[index] for index in indices]


def length_of(dataset: Any) -> int:
    """Of a data set from which any item can be drawn."""
    is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not is_indexed or isinstance(dataset, DataLoader | IterableDataset | Mapping | str):
        raise TypeError(
            f"Poisson sampling draws items by their index, so it needs a data set with a length, but got a "
            f"{type(dataset).__name__}. Pass a list of items, a TensorDataset or another Dataset; of a DataLoader, its "
            ".dataset and its .collate_fn."
        )
    if not len(dataset):
        raise ValueError("The data set is empty.")
    return len(dataset)


def trained_by(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """The parameters that get a private gradient, if the optimizer needs nothing else."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, but got {optimizer!r}.")
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    is_ours = any(kind.__module__.startswith("backjac.") for kind in type(optimizer).__mro__)
    if is_ours or (closure and closure.default is closure.empty):
        raise UnsupportedError(
            f"{type(optimizer).__name__} reads the loss or the curvature of the batch, which are not private. Use an "
            "optimizer that needs only .grad, such as SGD or AdamW."
        )
    parameters = list(dict.fromkeys(p for group in optimizer.param_groups for p in group["params"] if p.requires_grad))
    if not parameters:
        raise ValueError("The optimizer has no parameter that requires grad.")
    if any(nn.parameter.is_lazy(p) or p.is_complex() for p in parameters):
        raise UnsupportedError(
            "A parameter is complex, or belongs to a lazy module that has not run. Store the first by "
            "torch.view_as_real, and run the second once on made-up input."
        )
    return parameters
