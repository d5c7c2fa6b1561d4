"""Tensors inside the structures that models take and return."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributions import AffineTransform, Distribution, MixtureSameFamily, Transform

from backjac._torch import distributions

T = TypeVar("T")
Template = Callable[[Iterator[Tensor]], Any]  #: builds a structure around the tensors that it is given
_ATOMS = {type(None), bool, int, float, str, Tensor}


def tensors_in(tree: Any) -> list[Tensor]:
    """The tensors in nested tuples, lists, mappings, dataclasses and distributions."""
    return [tree] if isinstance(tree, Tensor) else instances_in(tree, Tensor)


def instances_in(tree: Any, kind: type[T] | tuple[type[T], ...]) -> list[T]:
    """The outermost instances of ``kind`` in such a structure."""
    if isinstance(tree, kind):
        return [tree]
    found: list[T] = []
    for part in tree if type(tree) in (tuple, list) else _parts(tree).values():  # every call of a layer comes here
        if isinstance(part, kind):
            found.append(part)
        elif type(part) not in _ATOMS:
            found += instances_in(part, kind)
    return found


def _parts(tree: Any) -> Mapping[Any, Any]:
    if isinstance(tree, (tuple, list)):
        return dict(enumerate(tree))
    if isinstance(tree, Tensor):
        return {}
    if isinstance(tree, (dict, Mapping)):
        return tree
    if _is_probabilistic(tree):
        return distributions.attributes_of(tree)
    if dataclasses.is_dataclass(tree):
        return {field.name: getattr(tree, field.name, None) for field in dataclasses.fields(tree)}
    return {}


def _is_probabilistic(tree: Any) -> bool:
    return isinstance(tree, (Distribution, Transform)) and not isinstance(tree, nn.Module)


def map_tensors(change: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """A copy of ``tree`` with each tensor changed. A distribution follows a change of its batch size."""
    if isinstance(tree, Tensor):
        return change(tree)
    if not tensors_in(tree):
        return tree
    if isinstance(tree, (tuple, list)):
        return _sequence(type(tree), [map_tensors(change, item) for item in tree])
    if _is_probabilistic(tree):
        tree = template_of(tree)(iter(tensors_in(tree)))
        if isinstance(tree, Distribution):
            broadcast_parts(tree, constants=True)
        old = dict(vars(tree))
        vars(tree).update({name: map_tensors(change, part) for name, part in old.items()})
        if isinstance(tree, Distribution):
            _follow_batch_shape(tree, old)
    elif isinstance(tree, MutableMapping):
        tree = copy.copy(tree)
        if not isinstance(tree, dict):  # the copy would still write to the dictionary that the original wraps
            own = getattr(tree, "__dict__", {})
            own.update({name: copy.copy(part) for name, part in own.items() if isinstance(part, dict)})
        for key in list(tree):
            tree[key] = map_tensors(change, tree[key])
    elif dataclasses.is_dataclass(tree):
        tree = copy.copy(tree)
        for name, part in _parts(tree).items():
            object.__setattr__(tree, name, map_tensors(change, part))  # even if frozen
    elif isinstance(tree, Mapping):  # read-only
        return _mapping(type(tree), {key: map_tensors(change, part) for key, part in tree.items()})
    return tree


def _follow_batch_shape(distribution: Distribution, old: Mapping[str, Any]) -> None:
    shape = distribution.batch_shape
    for before, after in zip(tensors_in(old), tensors_in(distribution)):
        if before.shape[: len(shape)] == shape and before.shape != after.shape:
            distributions.set_batch_shape(distribution, after.shape[: len(shape)])


def broadcast_parts(distribution: Distribution, constants: bool = False) -> None:
    """Give the batch axes, in place and without a copy, to the parts that all samples share, such as a covariance."""
    shape, parts = distribution.batch_shape, vars(distribution)

    def expand(owner: dict[str, Any], name: str, full: tuple[int, ...]) -> None:
        part = owner[name]
        if isinstance(part, Tensor) and part.shape != full and (constants or part.requires_grad):
            owner[name] = part.expand(full)

    for name in distributions.UNBROADCAST.keys() & parts.keys():
        expand(parts, name, (*shape, *parts[name].shape[-distributions.UNBROADCAST[name] :]))
    for position, transform in enumerate(parts.get("transforms", ())):
        if type(transform) is AffineTransform and parts["base_dist"].event_shape == distribution.event_shape:
            parts["transforms"] = list(parts["transforms"])  # the list and the transform may serve other batches too
            parts["transforms"][position] = own = copy.copy(transform)
            for name in ("loc", "scale"):
                expand(vars(own), name, (*shape, *distribution.event_shape))
    if isinstance(distribution, MixtureSameFamily):
        distributions.broadcast_weights(distribution)
    for part in instances_in(parts, Distribution):
        broadcast_parts(part, constants)


def template_of(tree: Any, keeps_others: bool = False) -> Template:
    """A function that rebuilds ``tree`` around other tensors, which it takes in the order of `tensors_in`.

    Objects that could hold a graph unseen, such as a cache of keys and values, become None, except in a distribution.
    """
    if isinstance(tree, Tensor):
        return next
    kind, keeps_others = type(tree), keeps_others or _is_probabilistic(tree)
    parts = {} if kind is torch.Size else {key: template_of(part, keeps_others) for key, part in _parts(tree).items()}
    if not parts:
        kept = tree if keeps_others or isinstance(tree, (int, float, str, torch.Size)) else None
        return lambda _: kept

    def build(tensors: Iterator[Tensor]) -> Any:
        built = {key: part(tensors) for key, part in parts.items()}
        if issubclass(kind, (tuple, list)):
            return _sequence(kind, list(built.values()))
        if issubclass(kind, Mapping):
            return kind(**built) if dataclasses.is_dataclass(kind) else _mapping(kind, built)
        made = object.__new__(kind)
        for name, part in built.items():
            object.__setattr__(made, name, part)
        return made

    return build


def _sequence(kind: Any, items: list[Any]) -> Any:
    return kind._make(items) if hasattr(kind, "_make") else kind(items)


def _mapping(kind: Any, items: dict[Any, Any]) -> Any:
    try:
        return kind(items)
    except TypeError:  # its constructor takes no dictionary, and a DataLoader then gives a plain one too
        return items
