"""The way of the batch through operations that have no node, as it was recorded in the forward pass.

Nothing is decided while the model runs. A `Reading` says what the samples are, and labels the record when asked.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backjac._torch import Layout, Node
from backjac.engine.ops import Op, Unique
from backjac.engine.samples.labels import Label
from backjac.engine.samples.sample_index import SampleIndex

ENTRIES = "backjac.entries"  #: the key in ``node.metadata`` of the `Flow` of each output that data went into
ENTERED_KINDS: set[str] = set()  #: of the nodes that have ever had that key. Looking at any other would take longer
LOSS = "the loss"  #: `DataStep.where`, outside all models


@dataclass(eq=False, slots=True)
class Source:
    """A tensor that a model was called with.

    Attributes:
        first_rows: The number of rows of that call's first tensor.
        item: If it came in a list of tensors, its index and their number.
        known: Its label, if its rows need not be its samples, as those of a packed sequence are not.
        is_first: Whether it is that first tensor.
        is_of_loss: Whether it is an argument or an output of a model as the loss reads it.
    """

    shape: torch.Size
    first_rows: int
    item: tuple[int, int] | None = None
    known: Label | None = None
    is_first: bool = True
    is_of_loss: bool = False


@dataclass(eq=False, slots=True)
class Operand:
    """A tensor among the arguments of a `DataStep`."""

    layout: Layout
    flow: Flow | None


@dataclass(eq=False, slots=True)
class DataStep:
    """One operation on data. Rules read it as they do a step of the graph.

    Attributes:
        indices: The operands that pick entries of the others.
        entries: For the copy of a node, the data that went into each output.
        call: For an ATen call: the operator, and its arguments with an `Operand` in place of each input.
        view: For a write into a view: its shape, strides and offset within its base, which is the output.
        is_detached: Whether some of the data were in the graph before.
    """

    kind: str
    op: type[Op]
    node: Node
    layouts: Sequence[Layout]
    inputs: Sequence[Operand]
    where: str
    indices: Sequence[Operand] = ()
    entries: Mapping[int, Flow] = field(default_factory=dict)
    call: tuple[Any, dict[str, Any]] | None = None
    view: tuple[torch.Size, Sequence[int], int] | None = None
    is_detached: bool = False

    @property
    def input_layouts(self) -> dict[int, Layout]:
        return {slot: operand.layout for slot, operand in enumerate(self.inputs)}

    @property
    def operands(self) -> list[tuple[int, Operand]]:
        return list(enumerate(self.inputs))

    @property
    def used(self) -> set[int]:
        return {0}

    def flows(self) -> list[Flow]:
        """Those that it reads."""
        return [*(each.flow for each in (*self.inputs, *self.indices) if each.flow), *self.entries.values()]

    def describe(self) -> str:
        return f"{self.kind} in {self.where}"


class Flow(NamedTuple):
    """A tensor that was computed from the batch."""

    step: DataStep | Source
    output: int = 0

    @property
    def is_weak(self) -> bool:
        """Whether any other label says more, since this is an argument itself, or only an order of rows."""
        return isinstance(self.step, Source) or not any(operand.flow for operand in self.step.inputs)


class Escape(NamedTuple):
    """Real numbers that a model has read into Python or NumPy, and the module that did."""

    flow: Flow
    where: str


def layout_of_tensor(tensor: Tensor) -> Layout:
    return Layout(tensor.shape, tensor.dtype, tensor.device)


class Reading(NamedTuple):
    """One way to find the samples in a model's arguments. By default, the rows of the first, and of any as long.

    Attributes:
        axis: Along which the arguments have them.
        rows: Their number, if not that of the first argument.
        of_lists: Whether each tensor of a list is one sample.
        without: The arguments that hold no batch, whatever their shape.
        is_stated: Whether the user has said what the samples are.
    """

    axis: int = 0
    rows: int | None = None
    of_lists: bool = False
    without: frozenset[Source] = frozenset()
    is_stated: bool = False

    def keeps_known(self, source: Source) -> bool:
        """Whether the label that this argument came with holds."""
        is_by_rows = not (self.axis or self.of_lists or source in self.without)
        return is_by_rows and source.known is not None and self.rows in (None, source.known.samples)

    def is_table(self, step: DataStep) -> bool:
        """Whether this finds the distinct values of the batch. After a statement, all samples share them."""
        return self.is_stated and issubclass(step.op, Unique)

    def owners(self, source: Source) -> SampleIndex | None:
        """None if this argument does not hold the batch."""
        if source in self.without:
            return None
        if self.of_lists:
            if source.item is None:
                return None
            return SampleIndex(source.item[1], source.shape.numel(), torch.tensor(source.item[:1], device="cpu"))
        if len(source.shape) <= self.axis:
            return None
        is_batch = source.shape[self.axis] == (source.first_rows if self.rows is None else self.rows)
        return SampleIndex.along(source.shape, self.axis) if is_batch else None
