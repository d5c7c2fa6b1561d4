"""The data set: drawing items by their indices, and making a batch of them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from backjac.engine import map_tensors


class Items:
    """Those of a `TensorDataset` are only indices, so that a batch takes one lookup."""

    def __init__(self, dataset: Any, collate_fn: Callable[[list[Any]], Any] | None) -> None:
        is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if not is_indexed or isinstance(dataset, DataLoader | IterableDataset | Mapping | str):
            raise TypeError(
                "Poisson sampling draws items by their index, so it needs a data set with a length, but got a "
                f"{type(dataset).__name__}. Pass a list of items, a TensorDataset or another Dataset; of a DataLoader, "
                "its .dataset and its .collate_fn."
            )
        if not len(dataset):
            raise ValueError("The data set is empty.")
        self.dataset, self._length, self._collate = dataset, len(dataset), collate_fn or default_collate
        self._is_table = type(dataset) is TensorDataset and self._collate is default_collate

    def __len__(self) -> int:
        if len(self.dataset) != self._length:
            raise ValueError("The data set has changed its length, on which the budget rests. Keep it as it is.")
        return self._length

    def at(self, indices: Iterable[int]) -> list[Any]:
        return [index if self._is_table else self.dataset[index] for index in indices]

    def collated(self, items: Sequence[Any]) -> Any:
        """It shares no memory with the items, which may be run again after the loss has changed the batch."""
        if self._is_table:
            return list(self.dataset[torch.tensor(items)])
        if self._collate is not default_collate:
            items = [copy.copy(map_tensors(Tensor.clone, item)) for item in items]
        return self._collate(list(items))
