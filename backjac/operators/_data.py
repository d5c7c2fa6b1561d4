"""Batches: telling one from many, and calling the model on one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

Data = tuple[Any, Any] | Mapping[str, Any] | Iterable[Any]

_FORMS = "data must be one batch, (x, y) or a dict of the model's arguments, or a DataLoader or list of such batches"


def batches_of(data: Data) -> Iterable[Any]:
    """Something that can be gone through any number of times. An iterator is stored for that."""
    if isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        raise TypeError(f"{_FORMS}, but got a Dataset, whose items have no batch axis. Wrap it in a DataLoader.")
    if isinstance(data, Tensor | str) or not isinstance(data, Iterable):
        raise TypeError(f"{_FORMS}, but got a {type(data).__name__}. If there are no targets, pass (x, None).")
    if isinstance(data, Mapping) or (_is_pair(data) and (isinstance(data, tuple) or not _are_batches(*data))):
        return [data]
    return list(data) if isinstance(data, Iterator) else data


def split(batch: Any) -> tuple[Any, Any]:
    """x and y. A dict is all x, and y is its "labels" if it has any."""
    if isinstance(batch, Mapping):
        return batch, batch.get("labels")
    if not _is_pair(batch):
        kind = f"{len(batch)} items" if isinstance(batch, tuple | list) else f"a {type(batch).__name__}"
        raise TypeError(f"{_FORMS}, but one batch is {kind}. Group a model's inputs in a tuple or a dict, as x.")
    return batch[0], batch[1]


def call(model: Callable[..., Any], x: Any) -> Any:
    """A tuple or list holds positional arguments, and a dict holds keyword arguments."""
    return model(**x) if isinstance(x, Mapping) else model(*x) if isinstance(x, tuple | list) else model(x)


def _are_batches(first: Any, second: Any) -> bool:
    """Whether a list of these is two batches. It may also be ``[x, y]``, which is how a DataLoader yields one."""
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return not first.keys().isdisjoint(second)
    return _is_pair(first) and _is_pair(second)


def _is_pair(item: Any) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2
