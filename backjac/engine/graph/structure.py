"""What passes over alike graphs share. It names steps by their position, and holds no tensor and no node."""

from __future__ import annotations

import functools
import heapq
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from backjac import _torch
from backjac._torch import Layout, Node
from backjac.engine import ops
from backjac.engine.graph.cache import GraphCache

T = TypeVar("T")
Place = tuple[int, int]  #: a tensor: the step that made it, and which of its outputs it is
NOWHERE = -1  #: in place of the step, for an edge that leads to none


class Found(NamedTuple):
    """A graph as the walk found it, with steps numbered in that order. It is the key of a `Wiring`.

    It is flat, since a tuple for each step would keep the garbage collector busy in every pass.

    Attributes:
        sources: The two numbers of each `Place`, in runs: first the roots, then the operands of each step.
        ends: The index in ``sources`` at which each run ends.
    """

    types: tuple[NodeType, ...]
    sources: tuple[int, ...]
    ends: tuple[int, ...]
    rebuilt: tuple[int, ...]
    targets: tuple[int | None, ...]

    def runs(self) -> list[list[Place | None]]:
        pairs = [None if pair[0] == NOWHERE else pair for pair in zip(self.sources[::2], self.sources[1::2])]
        return [pairs[start // 2 : end // 2] for start, end in itertools.pairwise((0, *self.ends))]


class NodeType:
    """What is the same for all nodes of one class. There is one object for each, so it compares by identity.

    Attributes:
        kind: The operation's name, for messages.
        op: The operation's class in `ops`.
        settings: Reads from a node all that rules need beside layouts; None if they need nothing.
        saves: Whether such nodes save tensors.
        output: For a target, which output of its node it is.
        is_built_in: Whether the node is PyTorch's own: neither a custom Function nor a stand-in.
        is_ordinary: Whether a walk simply follows its edges.
    """

    def __init__(
        self, kind: str, op: type[ops.Op], node: Node | None = None, saves: bool = False, output: int | None = None
    ) -> None:
        self.kind, self.op, self.output = kind, op, output
        self.settings = None if node is None else op.settings_reader(node)
        self.saves = saves if node is None else _torch.saves_tensors(node)
        self.is_built_in = node is not None and not _torch.is_custom(node)
        self.is_ordinary = op.edges is ops.Op.edges and not issubclass(op, (ops.MatrixProduct, ops.Refused, ops.Fused))


class Wiring:
    """The operations that lead from a root to a target, and their connections. No size enters.

    Each step stands before the steps that made its inputs. Among those that could come next, the one nearest to a
    target does, so that a sweep is done with each parameter as early as it can be.

    Attributes:
        numbers: For each position, the step's number in `Found`.
        inputs: Per step and operand ("slot"), where it came from; None if it leads to no target.
        operands: ``inputs`` as a dictionary by slot, without the None.
        used: Per step, the outputs that lead to a root.
        heights: Per step, the length of the longest path to a target.
        rebuilt: The steps that are part of a fused operation written out, which autograd itself never runs.
        saving: The steps that may have saved tensors.
        settings: By position, the function that reads a step's settings from its node, if it has any.
        target_outputs: For the targets, which output of their nodes they are.
        patterns: Per step, the first step of the same type, with the same used outputs and operands of the same types.
        has_sizes: Whether a `Sizes` has been asked for with this wiring before.
    """

    has_sizes = False

    def __init__(self, found: Found) -> None:
        (roots, *inputs), heights = found.runs(), [-1] * len(found.types)
        for number in reversed(_ordered(inputs, heights)):
            below = [heights[source[0]] for source in inputs[number] if source]
            height = max(below, default=-1)
            heights[number] = height + 1 if height >= 0 or found.types[number].op is ops.Target else -1
        self.numbers = [number for number in _ordered(inputs, heights) if heights[number] >= 0]
        positions = {number: position for position, number in enumerate(self.numbers)}

        def moved(sources: Sequence[Place | None]) -> list[Place | None]:
            return [(positions[s[0]], s[1]) if s and s[0] in positions else None for s in sources]

        self.types = [found.types[number] for number in self.numbers]
        self.heights = [heights[number] for number in self.numbers]
        self.inputs = [moved(inputs[number]) for number in self.numbers]
        self.operands = [{slot: source for slot, source in enumerate(each) if source} for each in self.inputs]
        self.roots = moved(roots)
        self.targets = [None if number is None else positions[number] for number in found.targets]
        self.target_positions = {position for position in self.targets if position is not None}
        self.rebuilt = {positions[number] for number in found.rebuilt if number in positions}
        self.saving = [position for position, each in enumerate(self.types) if each.saves]
        self.settings = {position: each.settings for position, each in enumerate(self.types) if each.settings}
        self.target_outputs = {at: each.output for at, each in enumerate(self.types) if each.output is not None}
        self.has_custom = any(each.kind.endswith(".apply") for each in self.types)
        self.used: list[set[int]] = [set() for _ in self.numbers]
        for sources in [self.roots, *self.inputs]:
            for position, output in filter(None, sources):
                self.used[position].add(output)
        distinct: dict[Hashable, int] = {}
        self.patterns = [
            distinct.setdefault((each, *sorted(used), *[s and (self.types[s[0]], s[1]) for s in sources]), position)
            for position, (each, used, sources) in enumerate(zip(self.types, self.used, self.inputs))
        ]


def _ordered(inputs: Sequence[Sequence[Place | None]], priorities: Sequence[int]) -> list[int]:
    """A topological order that takes the step with the lowest priority wherever it has a choice."""
    consumers = [0] * len(inputs)
    for sources in inputs:
        for number, _ in filter(None, sources):
            consumers[number] += 1
    ready = sorted((priorities[number], number) for number, count in enumerate(consumers) if not count)
    order = []
    while ready:
        order.append(heapq.heappop(ready)[1])
        for number, _ in filter(None, inputs[order[-1]]):
            consumers[number] -= 1
            if not consumers[number]:
                heapq.heappush(ready, (priorities[number], number))
    return order


class _Compiled:
    def __init__(self) -> None:
        self._tables: dict[type, Any] = {}

    def table(self, kind: type[T]) -> T:
        """This object's one instance of ``kind``, made on first use. Higher packages cache their results in it."""
        return self._tables[kind] if kind in self._tables else self._tables.setdefault(kind, kind())  # type: ignore[no-any-return]


class Form(_Compiled):
    """What remains of `Sizes` in another batch: settings, ranks, dtypes, devices, and which shapes are equal or empty.

    Attributes:
        likeness: For each step, the first step that rules cannot tell from it, such as the same operation in another
            layer of a transformer. Rules are asked about that first step only.
        firsts: The distinct values of ``likeness``.
    """

    def __init__(self, wiring: Wiring, kinds: Sequence[int], values: Sequence[Hashable]) -> None:
        super().__init__()
        settings, firsts = dict(zip(wiring.settings, values)), dict[Hashable, int]()
        self.likeness = [
            firsts.setdefault((pattern, settings.get(at), kinds[at], *[kinds[s] for s, _ in operands.values()]), at)
            for at, (pattern, operands) in enumerate(zip(wiring.patterns, wiring.operands))
        ]
        self.firsts = list(firsts.values())


FORMS: GraphCache[Form] = GraphCache(capacity=2**15)


class Sizes(_Compiled):
    """The layouts and settings of a wiring's steps, and all that was compiled for them.

    Attributes:
        layouts: Per step, the shape, dtype and device of each output.
        input_layouts: Per step, those of each operand, by slot.
        form, likeness: See `Form`.
        makers: What `choose_operation` has answered, by likeness and its further arguments.
        token: Stands for this object in the keys of other caches, so that they do not keep it alive.
    """

    def __init__(
        self, wiring: Wiring, flat: tuple[Any, ...], ends: Sequence[int], values: tuple[Hashable, ...]
    ) -> None:
        super().__init__()
        kinds, runs = _numbered([flat[start:end] for start, end in itertools.pairwise((0, *ends))])
        distinct = list(map(_torch.parse_layouts, runs))
        self.layouts = own = list(map(distinct.__getitem__, kinds))
        shapes, _ = _numbered(layout.shape for layouts in distinct for layout in layouts)
        rest = tuple((len(x.shape), 0 in x.shape, x.dtype, x.device) for layouts in distinct for x in layouts)
        key = wiring, values, kinds, shapes, rest, *map(len, distinct)
        self.form = form = FORMS.get(key, len(kinds), lambda: Form(wiring, kinds, values))
        self.likeness = form.likeness
        inputs = {at: {slot: own[s][output] for slot, (s, output) in wiring.operands[at].items()} for at in form.firsts}
        self.input_layouts: list[dict[int, Layout]] = list(map(inputs.__getitem__, form.likeness))
        self.makers: dict[tuple[int, bool, int | None], Callable[[ops.StepLike], ops.Op]] = {}
        self.token, self._heights = object(), wiring.heights

    @functools.cached_property
    def largest(self) -> dict[torch.device, int]:
        """The bytes of the largest activation on each device."""
        inner = [layouts for layouts, height in zip(self.layouts, self._heights) if height > 1]
        largest: dict[torch.device, int] = {}
        for shape, dtype, device in {layout for layouts in inner or self.layouts for layout in layouts}:
            largest[device] = max(largest.get(device, 1), shape.numel() * dtype.itemsize)
        return largest


def _numbered(items: Iterable[T]) -> tuple[tuple[int, ...], list[T]]:
    """Each item's index among the distinct items, and the list of distinct items."""
    numbers: dict[T, int] = {}
    return tuple([numbers.setdefault(item, len(numbers)) for item in items]), list(numbers)
