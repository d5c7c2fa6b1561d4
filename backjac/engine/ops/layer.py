"""Operations that a derivative class differentiates, and which operand of a node plays which part in that class.

Binding nodes rather than modules finds a layer however it was called: `F.linear` on another module's weight,
the projections inside `MultiheadAttention`, a subclass with its own ``forward``.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from backjac._torch import Layout, Node, can_save, option, saved
from backjac.blocks import Block
from backjac.derivatives import Derivatives
from backjac.engine.ops.op import Op, StepLike, is_complex
from backjac.engine.ops.stacks import Stacks, shaped, unbroadcast

INPUT = "input"  #: the role of a layer's operand that is no parameter
AFFINE = {0: INPUT, 1: "weight", 2: "bias"}


class Binding(NamedTuple):
    """How a node is a layer. It holds no node and no tensor, so it serves every pass over a graph of one form.

    Attributes:
        layer: The layer's name.
        build: Binds the derivative class to a step. Its input and output may have their leading axes flattened.
        roles: For each slot that the class serves, `INPUT` or the name of the parameter.
        shape: The shape of the output as the class sees it, with its independent `rows` on axis 0.
        transposed: The slot, if any, that holds the transpose of the class's parameter.
        input_by_node: Whether Jᵀ u for the input is left to the node, whose fused kernel the class cannot beat.
        has_statistics: Whether the node's further outputs are statistics. Any others must be unused.
        for_shape: Makes `build` for another `shape`, if the class takes any number of leading axes.
    """

    layer: str
    build: Callable[[StepLike], Derivatives]
    roles: Mapping[int, str]
    shape: torch.Size
    transposed: int | None = None
    input_by_node: bool = False
    has_statistics: bool = False
    for_shape: Callable[[torch.Size], Callable[[StepLike], Derivatives]] | None = None

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    def by_sample(self, samples: int) -> Binding:
        """This binding with one row for each sample, whose own rows are consecutive. Its blocks need no regrouping."""
        if self.for_shape is None or self.rows <= samples or self.rows % samples:
            return self
        shape = torch.Size((samples, self.rows // samples, *self.shape[1:]))
        return self._replace(build=self.for_shape(shape), shape=shape)


class Layered(Op):
    """An operation with a derivative class."""

    derivatives: ClassVar[type[Derivatives]] = Derivatives  #: the derivative class that the default `binding` uses
    roles: ClassVar[Mapping[int, str]] = {0: INPUT}  #: as in `Binding`
    needs_class: ClassVar[bool] = False  #: its node has no second derivative, so it is never preferred to the class

    @classmethod
    def binding(cls, step: StepLike) -> Binding | None:
        """How the derivative class serves this step; None if it cannot. This reads no saved tensor."""
        return bind_class(step, cls.derivatives, cls.roles)


def bind_class(
    step: StepLike,
    cls: type[Derivatives],
    roles: Mapping[int, str],
    shape: Sequence[int] | None = None,
    layer: str | None = None,
    any_leading_axes: bool = False,
) -> Binding:
    """Bind ``cls`` to a step. ``shape`` defaults to the output's shape, and ``layer`` to the name of the class."""
    layout = step.layouts[0]
    operands = {roles[slot]: x for slot, x in step.input_layouts.items() if slot in roles}

    def for_shape(shape: torch.Size) -> Callable[[StepLike], Derivatives]:
        output = layout._replace(shape=shape)
        return lambda step: cls.from_node(_SavedCall(step.node, output, operands))

    shape = layout.shape if shape is None else torch.Size(shape)
    layer = layer or cls.__name__.removesuffix("Derivatives")
    return Binding(layer, for_shape(shape), roles, shape, for_shape=for_shape if any_leading_axes else None)


class _SavedCall:
    """A node, as `Derivatives.from_node` reads it."""

    __slots__ = ("_node", "_operands", "_output", "shape")

    def __init__(self, node: Node, output: Layout, operands: Mapping[str, Layout]) -> None:
        self._node, self._output, self._operands, self.shape = node, output, operands, output.shape

    def saves(self, name: str) -> bool:
        return can_save(self._node, name)

    def tensor(self, name: str) -> Any:
        return saved(self._node, name)

    def setting(self, name: str, default: Any = ...) -> Any:
        return option(self._node, name, default)

    def blank(self, shape: Sequence[int]) -> Tensor:
        return torch.empty_strided(shape, (0,) * len(shape), dtype=self._output.dtype, device=self._output.device)

    def operand(self, role: str) -> Tensor | None:
        if (layout := self._operands.get(role)) is None:
            return None
        return torch.empty_strided(layout.shape, (0,) * len(layout.shape), dtype=layout.dtype, device=layout.device)


class Layer(Op):
    """A step that a derivative class is bound to. Slots that the class does not serve go through the node."""

    def __init__(self, step: StepLike, binding: Binding) -> None:
        super().__init__(step)
        self.binding = binding

    @functools.cached_property
    def derivatives(self) -> Derivatives:
        return self.binding.build(self.step)

    def serves(self, slot: int) -> bool:
        """Whether the derivative class, and not the node, computes `vjp` for this slot."""
        role = self.binding.roles.get(slot)
        return role is not None and not (role == INPUT and self.binding.input_by_node)

    def vjp(self, stacks: Stacks, slots: Sequence[int]) -> Stacks:
        binding, results, by_node = self.binding, {}, []
        for slot in slots:
            if not (0 in stacks and self.serves(slot)):
                by_node.append(slot)
                continue
            layer, mat, layout = self.derivatives, shaped(stacks[0], binding.shape), self.inputs[slot]
            role = binding.roles[slot]
            stack = layer.jac_t_mat_prod(mat) if role == INPUT else layer.param_jac_t_mat_prod(role, mat)
            results[slot] = unbroadcast(shaped(stack.mT if slot == binding.transposed else stack, layout.shape), layout)
        return super().vjp(stacks, by_node) | results if by_node else results

    def jvp(self, stacks: Stacks) -> Stacks | None:
        roles, output = self.binding.roles, self.outputs[0]
        is_one_product = self.binding.transposed is not None and next(iter(stacks.values())).shape[0] == 1
        if is_one_product or not stacks.keys() <= roles.keys():
            return self._unbound.jvp(stacks)
        layer, mats = self.derivatives, {}
        for slot, stack in stacks.items():
            role = roles[slot]
            stack = stack.mT if slot == self.binding.transposed else stack
            mats[role] = shaped(stack, (layer.input if role == INPUT else layer.parameter(role)).shape)
        return {0: unbroadcast(shaped(layer._tangent(mats), output.shape), output)}

    @functools.cached_property
    def _unbound(self) -> Op:
        return self.step.op(self.step)

    def is_parameter(self, slot: int) -> bool:
        return self.binding.roles.get(slot, INPUT) != INPUT

    def blocks(self, stacks: Stacks, slots: Sequence[int], transposed: bool = True) -> Mapping[int, Block]:
        """`vjp` for slots that hold parameters, as factored blocks ``[V, rows, *shape]`` that keep the rows apart.

        With ``transposed=False``, a slot that holds the transpose of a parameter gets that parameter's own block.
        """
        if 0 not in stacks:
            return {}
        mat, blocks = shaped(stacks[0], self.binding.shape), {}
        for slot in slots:
            block = self.derivatives.param_block(self.binding.roles[slot], mat)
            shape = self.inputs[slot].shape
            if slot == self.binding.transposed:
                blocks[slot] = block.transposed() if transposed else block
            else:
                blocks[slot] = block if block.shape == shape else block.reshaped(shape)
        return blocks


def bind(step: StepLike) -> Binding | None:
    """The binding of a derivative class to ``step``; None if no class serves it."""
    binding = step.op.binding(step) if issubclass(step.op, Layered) and not is_complex(step) else None
    return binding if binding and (step.used <= {0} or binding.has_statistics) else None


def choose_operation(step: StepLike, rules: bool = True, samples: int | None = None) -> Callable[[StepLike], Op]:
    """The constructor of the step's `Op`. It holds no node, so it serves this step in every graph of the same form.

    Without ``rules``, nodes are preferred to derivative classes. ``samples`` is the batch size, if the samples lie one
    after another in the step's output.
    """
    if issubclass(step.op, Layered) and (rules or step.op.needs_class) and (binding := bind(step)):
        return functools.partial(Layer, binding=binding.by_sample(samples) if samples else binding)
    return step.op.serving(step)
