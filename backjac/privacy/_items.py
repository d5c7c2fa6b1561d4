"""The data set: drawing items by their indices, and making a batch of them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from backjac._trees import map_tensors, tensors_in


class Items:
    """A data set with its collation. The items of a `TensorDataset` are only indices, so a batch takes one lookup."""

    def __init__(self, dataset: Any, collate_fn: Callable[[list[Any]], Any] | None) -> None:
        is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if not is_indexed or isinstance(dataset, DataLoader | IterableDataset | Mapping | str):
            raise TypeError(
                "Poisson sampling draws items by their index, so it needs a data set with a length, but got a "
                f"{type(dataset).__name__}. Pass a list of items, a TensorDataset or another Dataset; of a DataLoader, "
                "its .dataset and its .collate_fn."
            )
        if not len(dataset):
            raise ValueError("The data set is empty. Pass at least batch_size items.")
        self.dataset, self._length, self._collate = dataset, len(dataset), collate_fn or default_collate
        self._is_table = type(dataset) is TensorDataset and self._collate is default_collate

    def __len__(self) -> int:
        if len(self.dataset) != self._length:
            raise ValueError("The data set has changed its length, on which the budget rests. Keep it as it is.")
        return self._length

    def at(self, indices: Iterable[int]) -> list[Any]:
        return [index if self._is_table else self.dataset[index] for index in indices]

    def kept_apart(self, items: Sequence[Any], batch: Any) -> Any:
        """``batch``, with each row as the item's own collation gives it. None if the rows cannot be found.

        So nothing but the padding comes from the collation of them all, whatever that may do on rare data or by chance.
        """
        if self._collate is default_collate:
            return batch
        together, alone = tensors_in(batch), [tensors_in(self.collated([item])) for item in items]
        if any(len(each) != len(together) for each in alone):
            return None
        columns = [(whole, own) for whole, *own in zip(together, *alone) if _are_rows(whole, own)]
        padded = [(whole, own) for whole, own in columns if any(row.shape[1:] != whole.shape[1:] for row in own)]
        if any(a > b for whole, own in padded for row in own for a, b in zip(row.shape[1:], whole.shape[1:])):
            return None
        # A mask, or any other tensor that agrees, shows the order of the rows and the side of the padding.
        sides = (
            s for s in (True, False) for whole, own in padded if all(map(torch.equal, _places(whole, own, s), own))
        )
        if (at_start := next(sides, None) if padded else True) is None:
            return None
        rebuilt = {whole: whole.clone() for whole, _ in columns}
        for whole, own in columns:
            for place, row in zip(_places(rebuilt[whole], own, at_start), own):
                place.copy_(row)
        return map_tensors(lambda tensor: rebuilt.get(tensor, tensor), batch)

    def collated(self, items: Sequence[Any]) -> Any:
        """Make a batch that shares no memory with the items, which may run again after the loss has changed it."""
        if self._is_table:
            return list(self.dataset[torch.tensor(items)])
        if self._collate is not default_collate:
            items = [copy.copy(map_tensors(Tensor.clone, item)) for item in items]
        return self._collate(list(items))


def _are_rows(whole: Tensor, own: Sequence[Tensor]) -> bool:
    if whole.layout != torch.strided or whole.is_nested or whole.shape[:1] != (len(own),):
        return False
    return all(row.dim() == whole.dim() and len(row) == 1 for row in own)


def _places(whole: Tensor, own: Sequence[Tensor], at_start: bool) -> Iterator[Tensor]:
    """For each row of ``whole``, a view of the part that is not padding."""
    for index, row in enumerate(own):
        sizes = zip(row.shape[1:], whole.shape[1:])
        parts = (slice(size) if at_start else slice(max(0, full - size), full) for size, full in sizes)
        yield whole[(slice(index, index + 1), *parts)]
