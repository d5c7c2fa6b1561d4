"""Tensors inside the structures that models take and return."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.distributions import Distribution


def tensors_in(tree: Any) -> list[Tensor]:
    """The tensors in nested tuples, lists, mappings, dataclasses and distributions."""
    if isinstance(tree, Tensor):
        return [tree]
    if isinstance(tree, (tuple, list)):
        return [tensor for item in tree for tensor in tensors_in(item)]
    if isinstance(tree, Mapping):
        return tensors_in(list(tree.values()))
    if isinstance(tree, Distribution):
        return tensors_in(vars(tree))
    if dataclasses.is_dataclass(tree):
        return tensors_in([getattr(tree, field.name, None) for field in dataclasses.fields(tree)])
    return []
