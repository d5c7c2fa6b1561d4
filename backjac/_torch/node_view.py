"""A stand-in for a node of the autograd graph, which keeps what is read of it."""

from __future__ import annotations

from typing import Any

from backjac._torch.graph import Node


class NodeView:
    """Has the attributes of a built-in node whose saved tensors go through no hook. It cannot be called.

    Each saved tensor or setting is taken from ``values``, and added to it if it is not there yet. So ``values`` tells
    what some code has read, and lets that code run again once autograd has freed the node's tensors.
    """

    def __init__(self, node: Node, values: dict[str, Any]) -> None:
        self._node, self._values = node, values

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._node)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_saved_"):
            return None if name.startswith("_raw_saved_") else getattr(self._node, name)
        if name not in self._values:
            self._values[name] = getattr(self._node, name)
        return self._values[name]
