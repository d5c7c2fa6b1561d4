"""The one walk over the autograd graph that every pass makes. What it finds is the key to what earlier passes knew."""

from __future__ import annotations

import functools
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from backjac import _torch
from backjac._torch import Edge, Node
from backjac.engine import ops
from backjac.engine.graph.cache import GraphCache
from backjac.engine.graph.structure import NOWHERE, Found, NodeType, Place, Sizes, Wiring
from backjac.errors import ModifiedValueError, UnsupportedError

MODULE_LABEL = "backjac.module"  #: the key in ``node.metadata`` of the name of the module that returned the tensor

NESTED = "returns a nested tensor, which backjac cannot differentiate. Use padded tensors and a mask throughout."

# Two caches, so that a new batch size or sequence length finds its wiring. A step takes about a kilobyte in each.
WIRINGS: GraphCache[Wiring] = GraphCache(capacity=2**15)
SIZES: GraphCache[Sizes] = GraphCache(capacity=2**15)


class Trace:
    """The live ``nodes`` of one graph, by their position in its `Wiring`. See `Graph` for the arguments."""

    def __init__(
        self, roots: Sequence[Edge], targets: Sequence[Tensor | Edge], stop: Collection[Edge], plain: bool, rules: bool
    ) -> None:
        walk = _Walk(targets, stop, plain, rules)
        found = walk.run(roots)
        self.wiring = WIRINGS.get(found, len(found.types), lambda: Wiring(found))
        self.nodes: list[Node] = list(map(walk.nodes.__getitem__, self.wiring.numbers))

    @functools.cached_property
    def sizes(self) -> Sizes:
        wiring, nodes = self.wiring, self.nodes
        try:
            layouts, ends = _torch.flat_layouts(nodes, wiring.target_outputs)
        except RuntimeError:
            self._refuse_nested()
            raise
        settings = tuple([read(nodes[position]) for position, read in wiring.settings.items()])

        def sizes() -> Sizes:
            if torch.SymInt in map(type, layouts):  # as the length of a jagged tensor is
                self._refuse_nested()
            return Sizes(wiring, layouts, ends, settings)

        steps = len(nodes) // 4 if wiring.has_sizes else len(nodes)  # further sizes share most with the first
        wiring.has_sizes = True
        return SIZES.get((wiring, layouts, ends, settings), steps, sizes)

    def _refuse_nested(self) -> None:
        for node in filter(_torch.has_nested_output, reversed(self.nodes)):
            raise UnsupportedError(f"{describe(node, _torch.kind_of(node))} {NESTED}")


class _Walk:
    """Numbers each step when an edge first leads to it. A work list, since graphs are deeper than the stack."""

    def __init__(self, targets: Sequence[Tensor | Edge], stop: Collection[Edge], plain: bool, rules: bool) -> None:
        # Finding a leaf's node costs more than the whole walk does for that step, so leaves are known by identity.
        self._keys = [_target_key(target) for target in targets]
        self._targets: dict[Hashable, int | None] = dict.fromkeys(self._keys)
        self._stop, self._plain, self._rules = set(stop), plain, rules
        self.nodes: list[Node] = []
        self._types: list[NodeType] = []
        self._numbers: dict[Node, int] = {None: NOWHERE}
        self._outside: Collection[Edge] | None = None  # the operands of the fused operation that the walk is inside
        self._rebuilt: dict[int, Collection[Edge]] = {}

    def run(self, roots: Sequence[Edge]) -> Found:
        nodes, types, numbers, targets = self.nodes, self._types, self._numbers, self._targets
        marked = {edge[0] for edge in (*self._stop, *targets) if isinstance(edge, tuple)}
        sources = [part for edge in roots for part in self._source(edge)]
        ends = [len(sources)]
        for number, node in enumerate(nodes):
            each = types[number]
            if each.output is None:
                self._outside = self._rebuilt.get(number)
                for edge in node.next_functions if each.is_ordinary else self._edges(number):
                    child = edge[0]
                    if child in marked or self._outside is not None or type(child) is _torch.AccumulateGrad:
                        sources += self._source(edge)
                        continue
                    if child not in numbers:  # `_source` written out, since most of a pass's time in Python is here
                        numbers[child] = len(nodes)
                        nodes.append(child)
                        types.append(_TYPES.get(type(child)) or _type_of(child))
                    sources += numbers[child], edge[1]
            elif len(targets) > 1 and type(node) is not _torch.AccumulateGrad:
                self._outside = None
                sources += self._made_by((node, each.output))
            ends.append(len(sources))
        found = tuple(map(targets.get, self._keys))
        return Found(tuple(types), tuple(sources), tuple(ends), tuple(self._rebuilt), found)

    def _source(self, edge: Edge) -> Place:
        node, output = edge
        key = id(node.variable) if type(node) is _torch.AccumulateGrad else edge
        if node is None or key not in self._targets:
            return self._made_by(edge)
        if (number := self._targets[key]) is None:
            number = self._targets[key] = len(self.nodes)
            self.nodes.append(node)
            self._types.append(_stand_in(ops.Target, output=output))
        return number, 0

    def _made_by(self, edge: Edge) -> Place:
        node, output = edge
        if edge in self._stop:
            return NOWHERE, 0
        number = self._numbers.get(node)
        if number is None:
            number = self._numbers[node] = len(self.nodes)
            self.nodes.append(node)
            self._types.append(_TYPES.get(type(node)) or _type_of(node))
            if self._outside is not None and edge not in self._outside:
                self._rebuilt[number] = self._outside
        return number, output

    def _edges(self, number: int) -> Sequence[Edge]:
        """The edges to follow from a step that is not ordinary. Its `Op` may refuse it, or have it replaced."""
        node, each = self.nodes[number], self._types[number]
        op = each.op
        if issubclass(op, ops.Refused):
            raise UnsupportedError(op.reason.format(describe(node, each.kind)))
        if op is ops.Registered and not self._rules:
            self._types[number] = _stand_in(ops.Clone)
            return node.next_functions[:1]  # type: ignore[no-any-return]
        if issubclass(op, ops.MatrixProduct) and _has_sparse_factor(node):
            self._types[number] = _stand_in(ops.Op, f"Sparse{each.kind}", saves=True)
        elif issubclass(op, ops.Fused) and (op.hides_weights or self._plain):
            with torch.enable_grad(), torch.autocast(_torch.layouts(node)[0].device.type, enabled=False):
                outputs = op.write_out(node)
            if outputs:
                self._types[number] = _stand_in(ops.Rebuilt, saves=True)
                self._outside = set(node.next_functions)
                return [_torch.edge_of(output) for output in outputs]
        return op.edges(node)


_TYPES: dict[type | str, NodeType] = {}


def _type_of(node: Node) -> NodeType:
    # A custom function goes by its name: its class may hold anything, and may be made anew in every call.
    kind = _torch.kind_of(node)
    key = kind if _torch.is_custom(node) else type(node)
    return _TYPES.get(key) or _TYPES.setdefault(key, NodeType(kind, ops.op_of(node), node))


@functools.cache
def _stand_in(op: type[ops.Op], kind: str = "", output: int | None = None, saves: bool = False) -> NodeType:
    return NodeType(kind or op.__name__, op, None, saves, output)


def _target_key(target: Tensor | Edge) -> Hashable:
    if isinstance(target, Tensor):
        if target.grad_fn is not None:
            return target.grad_fn, target.output_nr
        return id(target) if target.requires_grad else None
    return id(target[0].variable) if type(target[0]) is _torch.AccumulateGrad else target


def _has_sparse_factor(node: Node) -> bool:
    try:
        tensors = _torch.stored_tensors(node)
    except ModifiedValueError:  # `Graph.check_intact` reports it, with the step's name
        return False
    for tensor in tensors:  # noqa: SIM110 - `any` takes twice as long
        if tensor.layout is not torch.strided:
            return True
    return False


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    """Every node reachable from ``nodes``, nearest first."""
    queue = list(dict.fromkeys(nodes))
    seen = {None, *queue}
    for node in queue:
        yield node
        for child, _ in node.next_functions:
            if child not in seen:
                seen.add(child)
                queue.append(child)


def describe(node: Node, kind: str) -> str:
    """For error messages: "``kind`` in" the module that returned the node's output, or "after" the nearest below."""
    for distance, each in enumerate(walk([node])):
        if label := each.metadata.get(MODULE_LABEL):
            return f"{kind} {'after' if distance else 'in'} {label}"
    return kind
