"""Batches: telling one from many, and cutting one."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from backjac._trees import map_tensors, tensors_in

Data = tuple[Any, Any] | Mapping[str, Any] | Iterable[Any]

_FORMS = "data must be one batch, (x, y) or a dict of the model's arguments, or a DataLoader or list of such batches"
_LOADER_OPTIONS = "collate_fn", "generator", "multiprocessing_context", "num_workers", "pin_memory", "worker_init_fn"


class TwoDicts(tuple[Any, ...]):
    """All the data, taken for one batch ``(x, y)``. It may have been meant as two batches."""


def batches_of(data: Data) -> Iterable[Any]:
    """Something that can be gone through any number of times. An iterator is stored for that."""
    if isinstance(data, Dataset) and not isinstance(data, IterableDataset):
        raise TypeError(f"{_FORMS}, but got a Dataset, whose items have no batch axis. Wrap it in a DataLoader.")
    if isinstance(data, str) or (isinstance(data, list) and data and all(isinstance(each, str) for each in data)):
        raise TypeError(f"{_FORMS}, but got text. Pass what the tokenizer makes of it, as in tokenizer(texts).")
    if isinstance(data, Tensor) or not isinstance(data, Iterable):
        raise TypeError(f"{_FORMS}, but got a {type(data).__name__}. If there are no targets, pass (x, None).")
    if isinstance(data, Mapping) and isinstance(getattr(data, "column_names", None), dict):
        raise TypeError(f"{_FORMS}, but got the splits {list(data)} of a dataset. Pass one of them.")
    if isinstance(data, Mapping) or (_is_pair(data) and (isinstance(data, tuple) or not _are_batches(*data))):
        return [TwoDicts(data) if _is_pair(data) and all(isinstance(part, Mapping) for part in data) else data]
    return list(data) if isinstance(data, Iterator) else data


def without_repeats(batches: Iterable[Any], ranks: int) -> Iterable[Any]:
    """The same batches, without the item that a `DistributedSampler` repeats to give all ranks equally many."""
    if type(batches) is not DataLoader or not batches.batch_size or type(batches.sampler) is not DistributedSampler:
        return batches
    sampler: Any = batches.sampler
    is_padded = len(range(sampler.rank, len(sampler.dataset), ranks)) < len(sampler)
    is_dropped = batches.drop_last and len(sampler) % batches.batch_size
    if sampler.num_replicas != ranks or not is_padded or is_dropped:
        return batches
    options = {name: getattr(batches, name) for name in _LOADER_OPTIONS}
    return DataLoader(batches.dataset, batches.batch_size, sampler=_AllButLast(sampler), **options)


class _AllButLast:
    """A view of a sampler, which follows its ``set_epoch``."""

    def __init__(self, sampler: DistributedSampler[int]) -> None:
        self._sampler = sampler

    def __len__(self) -> int:
        return len(self._sampler) - 1

    def __iter__(self) -> Iterator[int]:
        return itertools.islice(self._sampler, len(self))


def split(batch: Any) -> tuple[Any, Any]:
    """x and y. A dict is all x, and y is its "labels" if it has any."""
    if isinstance(batch, Mapping):
        return batch, batch.get("labels")
    if not _is_pair(batch):
        kind = f"{len(batch)} items" if isinstance(batch, tuple | list) else f"a {type(batch).__name__}"
        raise TypeError(f"{_FORMS}, but one batch is {kind}. Group a model's inputs in a tuple or a dict, as x.")
    return batch[0], batch[1]


def with_rows(x: Any) -> list[Tensor]:
    """The tensors in x that may hold samples. The first counts them. One without axes, as a temperature, is shared."""
    return [tensor for tensor in tensors_in(x) if tensor.dim()]


class Rows(NamedTuple):
    """The samples in a structure of data: in each tensor that has as many on ``axis``, or else on axis 0."""

    samples: int
    axis: int = 0

    def axis_of(self, tensor: Tensor) -> int | None:
        """None if all samples share the tensor."""
        axes = (axis for axis in (self.axis, 0) if -tensor.dim() <= axis < tensor.dim())
        return next((axis for axis in axes if tensor.shape[axis] == self.samples), None)

    def are_in(self, tree: Any) -> bool:
        """Whether `take` would cut some of it."""
        return self._are_listed(tree) or any(self.axis_of(tensor) is not None for tensor in tensors_in(tree))

    def take(self, tree: Any, rows: Sequence[int], whole: Collection[Tensor] = frozenset()) -> Any:
        """The same structure with only these samples. The set ``whole`` holds tensors that are known to be shared."""
        if not self._are_listed(tree):
            return map_tensors(lambda t: t if t in whole else rows_of(t, self.axis_of(t), rows), tree)
        return type(tree)(tree[row] for row in rows) if isinstance(tree, list | tuple) else tree[list(rows)]

    def _are_listed(self, tree: Any) -> bool:
        """Whether it is a list, tuple or NumPy array with a plain value for each sample."""
        is_array = hasattr(tree, "__array_interface__") and getattr(tree, "ndim", 0) > 0
        return (is_array or type(tree) in (list, tuple)) and len(tree) == self.samples and not tensors_in(tree)


def rows_of(tensor: Tensor, axis: int | None, rows: Sequence[int]) -> Tensor:
    """These indices on ``axis``, in the same layout: a view for a range. With no axis, all of the tensor."""
    if axis is None:
        return tensor
    if isinstance(rows, range) and tensor.layout == torch.strided:
        return tensor.narrow(axis, rows.start, len(rows))
    index = torch.tensor(rows, device=tensor.device)
    if tensor.layout == torch.strided:
        return tensor.index_select(axis, index)
    chosen = tensor.to_sparse(layout=torch.sparse_coo).index_select(axis, index)
    return chosen.coalesce().to_sparse(layout=tensor.layout)


def _are_batches(first: Any, second: Any) -> bool:
    """Whether a list of these is two batches. It may also be ``[x, y]``, which is how a DataLoader yields one."""
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return not first.keys().isdisjoint(second)
    return _is_pair(first) and _is_pair(second)


def _is_pair(item: Any) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2
