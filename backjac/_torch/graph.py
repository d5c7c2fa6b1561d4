"""Reading the nodes of the autograd graph: their kinds, edges, layouts and settings."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.utils.hooks import RemovableHandle

from backjac._torch.support import changed, private

Node = Any  # autograd generates a class for each operation, and they share no static type
Edge = tuple[Node, int]  # a tensor in the graph: the node that made it, and which of its outputs it is

MEAN = 1  # how ATen writes reduction="mean"

#: The node of a leaf, which it holds as ``variable``.
AccumulateGrad: Any = private("torch._C._functions.AccumulateGrad")
_CustomNode = private("torch.autograd.function.BackwardCFunction")


class Layout(NamedTuple):
    """What is known of a tensor whose values may be gone."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def zeros(self, *leading: int) -> Tensor:
        return torch.zeros((*leading, *self.shape), dtype=self.dtype, device=self.device)

    def noise(self, generator: torch.Generator) -> Tensor:
        """A stack of one random vector with no entry near zero."""
        values = torch.rand((1, *self.shape), generator=generator, dtype=self.dtype, device=generator.device)
        return (values + 0.5).to(self.device)

    def placeholder(self) -> Tensor:
        """Zeros that take no memory."""
        return torch.zeros((), dtype=self.dtype, device=self.device).expand(self.shape)


def edge_of(tensor: Tensor | GradientEdge) -> Edge:
    if isinstance(tensor, Tensor):
        if tensor.grad_fn is not None:
            return tensor.grad_fn, tensor.output_nr
        tensor = torch.autograd.graph.get_gradient_edge(tensor)
    return tensor.node, tensor.output_nr


def creation_order(node: Node) -> int:
    """The node's sequence number, which is larger for a node that its thread made later."""
    return node._sequence_nr()  # type: ignore[no-any-return]


def layouts(node: Node) -> list[Layout]:
    """The `Layout` of each output of the node's forward operation."""
    return [Layout(torch.Size(meta.shape), meta.dtype, meta.device) for meta in node._input_metadata]


def layout_of(edge: Edge) -> Layout:
    return layouts(edge[0])[edge[1]]


def operands_of(node: Node) -> list[Edge]:
    """The edges of the node's operands that require a gradient."""
    return [edge for edge in node.next_functions if edge[0] is not None]


def has_nested_output(node: Node | None) -> bool:
    """Whether an output of the node is a nested tensor, in which case it has no `layouts`."""
    return node is not None and any(meta.is_nested_tensor for meta in node._input_metadata)


def flat_layouts(nodes: Sequence[Node], only: Mapping[int, int]) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    """All `layouts` in one tuple, which is quicker to make and to compare, and where each node's part of it ends.

    ``only`` maps the index of a node to the one output of it that is included.
    """
    flat: list[Any] = []
    ends: list[int] = []
    for node in nodes:
        outputs = node._input_metadata
        for meta in outputs if len(outputs) == 1 or len(ends) not in only else [outputs[only[len(ends)]]]:
            flat += meta.shape
            flat += meta.dtype, meta.device
        ends.append(len(flat))
    return tuple(flat), tuple(ends)


def parse_layouts(part: Sequence[Any]) -> list[Layout]:
    """Turn one node's part of `flat_layouts` back into its `layouts`."""
    ends = [index + 2 for index, each in enumerate(part) if isinstance(each, torch.dtype)]
    return [Layout(torch.Size(part[a : b - 2]), *part[b - 2 : b]) for a, b in zip([0, *ends], ends)]


def is_custom(node: Node) -> bool:
    """Whether the node belongs to an `autograd.Function` written in Python."""
    return isinstance(node, _CustomNode)


def has_custom(nodes: Iterable[Node]) -> bool:
    return any(issubclass(cls, _CustomNode) for cls in set(map(type, nodes)))


def aligned_edges(node: Node) -> list[Edge]:
    """The input edge that each output passes on, for a custom function that returns its last arguments."""
    edges = iter(operands_of(node))
    by_argument = [next(edges) if needed else (None, 0) for needed in node.needs_input_grad]
    return by_argument[len(by_argument) - len(node._input_metadata) :]


def kind_of(node: Node) -> str:
    """The operation's name: "Addmm" for AddmmBackward0, "Cube.apply" for a custom function."""
    return f"{_stem(type(node).__name__)}.apply" if is_custom(node) else _stem(type(node).__name__)


@functools.cache
def _stem(name: str) -> str:
    return re.sub(r"Backward\d*$", "", name)


def option(node: Node, name: str, default: Any = ...) -> Any:
    """An argument of the forward operation that is no tensor. Give a ``default`` only where it may be absent."""
    value = getattr(node, f"_saved_{name}", default)
    if value is ...:
        raise changed(f"the setting {name!r} for {kind_of(node)}")
    return tuple(map(_signed, value)) if isinstance(value, tuple) else _signed(value)


def options_reader(node: Node, names: Iterable[str]) -> Callable[[Node], Hashable] | None:
    """A quick function that reads these options from any node of this type, or None if the type has none of them."""
    attributes = [attribute for name in names if hasattr(type(node), attribute := f"_saved_{name}")]
    return operator.attrgetter(*attributes) if attributes else None


def _signed(value: Any) -> Any:
    # Autograd hands negative integers over as unsigned ones.
    return value - 2**64 if isinstance(value, int) and value >= 2**63 else value


def has_hooks(node: Node) -> bool:
    """Whether ``node.register_hook`` was given a hook that is still there."""
    with node.register_hook(lambda *_: None) as handle:
        return len(handle.hooks_dict_ref()) > 1


def register_first_hook(node: Node, hook: Callable[..., None]) -> RemovableHandle:
    """Like ``node.register_hook``, but the hook runs before those that are registered already."""
    handle: RemovableHandle = node.register_hook(hook)
    hooks: Any = handle.hooks_dict_ref()
    for key in list(hooks)[:-1]:
        hooks[key] = hooks.pop(key)
    return handle


def hooks_registered() -> int:
    """How many hooks this process has registered so far, on tensors, nodes or modules."""
    return RemovableHandle.next_id
