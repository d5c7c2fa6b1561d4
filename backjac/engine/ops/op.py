"""What the engine knows of one operation, and the registry that finds it by name."""

from __future__ import annotations

import enum
import functools
import sys
from collections.abc import Callable, Container, Hashable, Mapping, Sequence, Set
from typing import Any, ClassVar, NamedTuple, Protocol

from torch import Tensor

from backjac import _torch
from backjac._torch import Edge, Layout, Node
from backjac.blocks import Block
from backjac.engine.ops.stacks import Stacks, expanded, unbroadcast

EVERY = range(sys.maxsize)  #: as a group of slots: all of them
LINEAR, BILINEAR = (EVERY,), ({0}, {1})  #: the most common values of `Op.linear`

#: By autograd's name, such as "Addmm" for ``AddmmBackward0``. Names in lower case are ATen's, for calls without a node.
OPS: dict[str, type[Op]] = {}


class Operand(Protocol):
    @property
    def layout(self) -> Layout: ...


class StepLike(Protocol):
    """What an `Op` sees of a `Step`."""

    @property
    def node(self) -> Node: ...
    @property
    def op(self) -> type[Op]: ...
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
    """The question to `Op.axis`: where does the operand in ``slot`` have the output's axis ``number``?"""

    step: StepLike
    slot: int
    number: int
    rank: int
    operand_rank: int
    output: int

    def kept_if(self, is_kept: bool) -> int | NoAxis:
        """The answer for an axis that either stays in its place, or has no rule."""
        return self.number if is_kept else NoAxis.UNKNOWN


class Op:
    """An operation. The class says what holds for all its calls, and an instance computes the products of one step.

    This base claims nothing and leaves the products to autograd's node, so a missing entry costs speed and never
    correctness. A subclass registers itself by ``class Relu(Op, names="Relu")``, and `also` adds more names.
    """

    # ---- where the entries go ----

    identity: ClassVar[bool] = False  #: output i is operand i
    reshapes: ClassVar[bool] = False  #: entries keep their values and their row-major order
    elementwise: ClassVar[bool] = False  #: an output entry depends on the entries that broadcast to it
    broadcasts: ClassVar[Container[int]] = ()  #: the slots whose operands are repeated to fill the output
    repeats: ClassVar[bool] = False  #: the output is copies of the operand, which the node itself adds up
    selects: ClassVar[bool] = False  #: some entries of the operand may reach no output
    moves: ClassVar[bool] = False  #: an entry is likely copied to at most one place, which two calls of the node show
    looks_up: ClassVar[bool] = False  #: entries are picked by integers, which may be data though they are no operands
    mixes_other_axes: ClassVar[bool] = False  #: `axis` knows every axis that is kept

    @staticmethod
    def axis(at: Axis) -> int | NoAxis:
        """The operand's axis whose index i affects only index i on an axis of the output. The caller compares sizes."""
        return NoAxis.UNKNOWN

    @classmethod
    def couples_rows(cls, step: StepLike) -> bool:
        """Whether the step normalises by statistics of the batch."""
        return False

    # ---- its derivative ----

    linear: ClassVar[Sequence[Container[int]]] = ()  #: the groups of slots that it is linear in, one group at a time
    kinked: ClassVar[bool] = False  #: it is so only between kinks, as ReLU is
    uniform: ClassVar[bool] = False  #: along a kept axis, all samples have the same Jacobian by the first operand
    vmap: ClassVar[bool] = False  #: `torch.vmap` runs its node in one go. Any other node is called once per column
    keeps_factors: ClassVar[bool] = False  #: `vjp_block` serves it, as what lies between a layer and its weight

    @classmethod
    def linear_groups(cls, step: StepLike) -> Sequence[Container[int]]:
        """`linear`, for this step."""
        return cls.linear

    @classmethod
    def is_linear(cls, step: StepLike) -> bool:
        """Whether the step is a linear function of all its operands that lead to a target."""
        slots = [slot for slot, _ in step.operands]
        return not cls.kinked and any(all(slot in group for slot in slots) for group in cls.linear_groups(step))

    @classmethod
    def passes_factors(cls, step: StepLike) -> bool:
        """`keeps_factors`, for this step."""
        return cls.keeps_factors

    # ---- its place in the graph, and in the registry ----

    #: The node's settings that the class's methods read. A cached plan depends on them, beside wiring and layouts.
    settings: ClassVar[Sequence[str]] = ()

    @classmethod
    def settings_reader(cls, node: Node) -> Callable[[Node], Hashable] | None:
        """For all nodes of this one's type: what reads the `settings`, and whatever else a plan is decided by."""
        return _torch.options_reader(node, cls.settings)

    @staticmethod
    def edges(node: Node) -> Sequence[Edge]:
        """Those to follow from the node."""
        return node.next_functions  # type: ignore[no-any-return]

    def __init_subclass__(cls, names: str = "") -> None:
        for name in names.split():
            assert OPS.setdefault(name, cls) is cls, f"{name} has two entries"

    @classmethod
    def also(cls, names: str, **changes: Any) -> None:
        """Register more operations that are like this one, but for some attributes."""
        assert all(hasattr(cls, attribute) for attribute in changes), changes
        type(cls.__name__, (cls,), {"__module__": cls.__module__, **changes}, names=names)

    # ---- the products of one step ----

    @classmethod
    def serving(cls, step: StepLike) -> type[Op]:
        """The class whose products are right for this step."""
        return Op if is_complex(step) else cls

    def __init__(self, step: StepLike) -> None:
        self.step = step
        self.inputs = step.input_layouts

    @functools.cached_property
    def outputs(self) -> Sequence[Layout]:
        return self.step.layouts

    def vjp(self, stacks: Stacks, slots: Sequence[int]) -> Stacks:
        """Jᵀ u: from stacks for the outputs to stacks for these slots."""
        if all(0 in self.inputs[slot].shape for slot in slots):  # some nodes fail on tensors without entries
            return {slot: self.inputs[slot].zeros(len(next(iter(stacks.values())))) for slot in slots}
        return {slot: unbroadcast(stack, self.inputs[slot]) for slot, stack in self.vjp_unsummed(stacks, slots).items()}

    def vjp_unsummed(self, stacks: Stacks, slots: Sequence[int]) -> Stacks:
        """`vjp` by the node, which leaves a broadcast operand in the shape of the output."""
        if not slots:
            return {}
        step = self.step
        grads = [stacks.get(output) for output in range(len(step.layouts))]
        results = _torch.call_stacked(step.node, grads, slots, step.op.vmap)
        return {slot: result for slot, result in zip(slots, results) if result is not None}

    def vjp_block(self, block: Block) -> Block | None:
        """`vjp` for a step with one operand, if it can keep a block factored."""
        return None

    def jvp(self, stacks: Stacks) -> Stacks | None:
        """J v: from stacks for the slots to stacks for the outputs. None has the sweep differentiate `vjp` instead."""
        return None

    def _as_output(self, stack: Tensor) -> Stacks:
        """The result of `jvp`, from a stack that may be unexpanded, or of a wider dtype."""
        return {0: expanded(stack, self.outputs[0])}


class ByRows(Op):
    """The rows on axis 0 of the first operand are independent."""

    @staticmethod
    def axis(at: Axis) -> int | NoAxis:
        return at.kept_if(at.number == 0 and at.slot == 0)


class Fused(Op):
    """An operation whose place in the graph a copy from plain ones takes.

    Saved tensors are still attached to the graph, so the copy starts from the very edges that the fused node does.
    """

    hides_weights: ClassVar[bool] = True  #: if not, only second derivatives and forward sweeps need the copy

    @staticmethod
    def write_out(node: Node) -> list[Tensor] | None:
        """The node's outputs again; None if this node cannot be written out."""
        raise NotImplementedError


def op_of(node: Node) -> type[Op]:
    return OPS.get(_torch.kind_of(node), Op)


def is_complex(step: StepLike) -> bool:
    return any(layout.dtype.is_complex for layout in (*step.layouts, *step.input_layouts.values()))
