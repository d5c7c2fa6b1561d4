"""Where a derivative class finds the arguments of its call: on the layer, or in what autograd's node saved."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class SavedCall(Protocol):
    """What autograd has recorded of one call.

    Attributes:
        shape: The shape of the output as the derivative class sees it: its leading axes may be flattened into rows.
    """

    shape: torch.Size

    def saves(self, name: str) -> bool:
        """Whether this operation ever saves a tensor of that name."""

    def tensor(self, name: str) -> Any:
        """A saved tensor, still attached to the graph; None if no gradient needed it."""

    def setting(self, name: str, default: Any = ...) -> Any:
        """The call's non-tensor argument of that name."""

    def blank(self, shape: Sequence[int]) -> Tensor:
        """A placeholder of that shape, for a tensor whose values no product reads. It takes no memory."""

    def operand(self, role: str) -> Any:
        """A `blank` for "input" or a parameter; None if no derivative by it is wanted."""


class Argument(Generic[T]):
    """Declares an argument of a derivative class. It is the layer's attribute of the same name, or comes from the node.

    Args:
        read: How to get it from the node, when it is first needed. By default it is the node's setting of that name.
        default: The value for a layer that lacks the attribute.
    """

    def __init__(self, read: Callable[[SavedCall], T] | None = None, default: Any = ...) -> None:
        self._read, self._default = read, default

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, bound: Any, owner: type | None = None) -> T:
        value: Any
        if bound is None:
            value = self
        elif (call := bound._call) is not None:
            value = call.setting(self._name) if self._read is None else self._read(call)
            bound.__dict__[self._name] = value
        elif self._default is ...:
            value = getattr(bound.module, self._name)
        else:
            value = getattr(bound.module, self._name, self._default)
        return value  # type: ignore[no-any-return]


def saved(name: str, default: Any = ...) -> Argument[Tensor]:
    """An argument that the node saves as the tensor ``name``."""
    return Argument(lambda call: call.tensor(name), default)


def unsaved(role: str, default: Any = ...) -> Argument[Tensor]:
    """An argument of which only the shape is known: the node's operand ``role``, as a placeholder."""
    return Argument(lambda call: call.operand(role), default)
