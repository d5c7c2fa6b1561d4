"""What the engine can know of one operation. The entries themselves are in `table`."""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable, Container, Hashable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from backjac._torch import Edge, Layout, Node, option
from backjac.derivatives import Derivatives
from backjac.engine.graph.indexers import Indexer

EVERY = range(sys.maxsize)  #: as a group of slots: all of them
INPUT = "input"  #: the role of a layer's operand that is no parameter

Stacks = dict[int, Tensor]  #: ``[V, *shape]`` for some of a step's slots or outputs. A missing entry is zero.
Jvp = Callable[[Stacks], Stacks | None]


class Operand(Protocol):
    @property
    def layout(self) -> Layout: ...


class StepLike(Protocol):
    """What a rule sees of a `Step`."""

    @property
    def node(self) -> Node: ...
    @property
    def rule(self) -> Rule: ...
    @property
    def layouts(self) -> Sequence[Layout]: ...
    @property
    def inputs(self) -> Sequence[Operand | None]: ...
    @property
    def operands(self) -> Sequence[tuple[int, Operand]]: ...
    @property
    def input_layouts(self) -> Mapping[int, Layout]: ...
    @property
    def used(self) -> Set[int]: ...
    def describe(self) -> str: ...


class NoAxis(enum.Enum):
    """Why an operand has no sample axis."""

    BROADCAST = "it is repeated along that axis"
    FACTOR = "it multiplies every sample"
    UNKNOWN = "there is no rule"


class Axis(NamedTuple):
    """The question to an axis rule: where does the operand in ``slot`` have the output's axis ``number``?"""

    step: StepLike
    slot: int
    number: int
    rank: int
    operand_rank: int
    output: int


class Binding(NamedTuple):
    """How a node is a layer. It holds no node and no tensor, so it serves every pass over a graph of one form.

    Attributes:
        layer: The layer's name.
        build: Binds the derivative class to a step. Its input and output may have their leading axes flattened.
        roles: For each slot that the class serves, `INPUT` or the name of the parameter.
        shape: Of the output as the class sees it, with its independent `rows` on axis 0.
        transposed: The slot, if any, that holds the transpose of the class's parameter.
        input_by_node: Whether Jᵀ u for the input is left to the node, whose fused kernel the class cannot beat.
        for_shape: For a class that takes any number of leading axes: `build`, for another `shape`.
    """

    layer: str
    build: Callable[[StepLike], Derivatives]
    roles: Mapping[int, str]
    shape: torch.Size
    transposed: int | None = None
    input_by_node: bool = False
    for_shape: Callable[[torch.Size], Callable[[StepLike], Derivatives]] | None = None

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    def by_sample(self, samples: int) -> Binding:
        """With one row for each sample, where each has consecutive ones. Its blocks then need no regrouping."""
        if self.for_shape is None or self.rows <= samples or self.rows % samples:
            return self
        shape = torch.Size((samples, self.rows // samples, *self.shape[1:]))
        return self._replace(build=self.for_shape(shape), shape=shape)


@dataclass(frozen=True, slots=True)
class Rule:
    """One operation. Each default claims nothing, so a missing entry costs speed and never correctness."""

    # ---- where the samples are ----

    #: The operand's axis whose index i affects only index i on an axis of the output. The caller compares sizes.
    axis: Callable[[Axis], int | NoAxis] | None = None
    #: Output i is operand i.
    identity: bool = False
    #: Entries keep their values and their row-major order.
    reshapes: bool = False
    #: The axes change places.
    permutes: bool = False
    #: Each output entry depends on the entry of each operand that broadcasts to it.
    elementwise: bool = False
    #: The slots whose operands are repeated to fill the output.
    broadcasts: Container[int] = ()
    #: The output is copies of the operand, which the node itself adds up.
    repeats: bool = False
    #: Some entries of the operand may reach no output.
    selects: bool = False
    #: The values decide which entries reach no output, as those that a softmax gets as minus infinity.
    masks: bool = False
    #: Entries are picked by integers, which may be data though autograd does not count them as operands.
    looks_up: bool = False
    #: The indices by which it reads its operand or, if it `writes`, writes its second operand into its first.
    indexer: Callable[[Node], Indexer | None] | None = None
    writes: bool = False
    #: What it writes takes the place of what was there, unless its setting ``accumulate`` says otherwise.
    overwrites: bool = False
    #: Each entry of an operand is likely to be copied to at most one place, which two calls of the node then show.
    moves: bool = False
    #: The operation adds its operands, so a vector among them is a bias.
    adds: bool = False
    #: For a matrix product, the names under which its node saves the two factors, which are its last two operands.
    factors: tuple[str, str] | None = None
    #: It normalises each channel, by statistics of the batch if its setting ``training`` says so.
    batch_norm: bool = False

    # ---- derivatives ----

    #: The groups of slots that it is linear in while the other slots stand still.
    linear: Sequence[Container[int]] = ()
    #: It is so only between kinks, as ReLU is.
    kinked: bool = False
    #: Where it keeps the sample axis, its Jacobian by the first operand is the same for all samples.
    uniform: bool = False
    #: For a max pooling, the number of axes that it pools over.
    max_pools: int = 0
    #: `torch.vmap` runs its node in one go. Any other node is called once per column.
    vmap: bool = False
    #: A block passes through it factored, as through what lies between a layer and its weight.
    keeps_factors: bool = False
    #: Which derivative class serves a step, if one does.
    layer: Callable[[StepLike], Binding | None] | None = None
    #: Its further outputs are statistics, which the class knows nothing of. Any other class needs them unused.
    has_statistics: bool = False
    #: J v written out. Without it, a forward sweep differentiates the node's own product.
    jvp: Callable[[StepLike], Jvp | None] | None = None
    #: Its node multiplies by a derivative that the forward kernel computed, so its second derivative looks like zero.
    hides_curvature: bool = False
    #: Its node has no second derivative, so the class serves even where nodes are preferred.
    needs_layer: bool = False
    #: The `Operation` that computes its products without the node, for the steps that it says it ``serves``.
    direct: type[Any] | None = None

    # ---- what takes its place in the graph ----

    #: The edges to follow in place of the node's own.
    edges: Callable[[Node], Sequence[Edge]] | None = None
    #: Its outputs again, from plain operations that expose its weights; None if this node cannot be written out.
    write_out: Callable[[Node], list[Tensor] | None] | None = None
    #: The same, needed only for second derivatives and forward sweeps.
    write_out_plain: Callable[[Node], list[Tensor] | None] | None = None
    #: Why no graph with this node can be differentiated. ``{}`` stands for where it is.
    refusal: str | None = None

    # ---- what a cached plan depends on, besides wiring, shapes and dtypes ----

    #: The node's settings that `axis`, `layer` and `direct` decide by.
    settings: Sequence[str] = ()
    #: Whatever else they decide by.
    key: Callable[[Node], Hashable] | None = None

    def couples_rows(self, step: StepLike) -> bool:
        """Whether the step normalises by statistics of the batch."""
        return self.batch_norm and "training" in self.settings and bool(option(step.node, "training"))

    def passes_factors(self, step: StepLike) -> bool:
        """`keeps_factors`, for this step: any transpose of a matrix does."""
        return self.keeps_factors or (self.permutes and len(step.layouts[0].shape) <= 2)

    def linear_groups(self, step: StepLike) -> Sequence[Container[int]]:
        """`linear`, for this step."""
        return ({1, 2},) if self.couples_rows(step) else self.linear

    def is_linear(self, step: StepLike) -> bool:
        """Whether the step is a linear function of all its operands that lead to a target."""
        slots = [slot for slot, _ in step.operands]
        return not self.kinked and any(all(slot in group for slot in slots) for group in self.linear_groups(step))
