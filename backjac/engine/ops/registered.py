"""A call of a layer that the user registered, recorded as one node of the autograd graph."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from backjac import _torch
from backjac._torch import Edge, Node, runtime
from backjac.derivatives import Derivatives
from backjac.derivatives.registry import rule_for
from backjac.engine.ops.layer import INPUT, Binding, Layered
from backjac.engine.ops.op import Axis, NoAxis, StepLike


class RegisteredCall(torch.autograd.Function):
    """The identity on a layer's output, with further edges to its input and parameters.

    Autograd still runs the layer's own operations. Sweeps follow the other edges, with the layer's rule.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.save_for_backward(output, x, *parameters)
        return output.clone()  # so that in-place operations may follow

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return grads[0], *[None] * (len(ctx.needs_input_grad) - 1)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return tangents[0].clone()


class Registered(Layered, names="RegisteredCall.apply"):
    """The one entry for all such layers: each node carries its own class. The layer's input is its second operand."""

    @staticmethod
    def axis(at: Axis) -> int | NoAxis:
        return at.kept_if(at.number == 0 and at.slot == 1)

    @staticmethod
    def edges(node: Node) -> Sequence[Edge]:
        return (None, 0), *node.next_functions[1:]  # the class replaces the operations inside the layer

    @classmethod
    def settings_reader(cls, node: Node) -> Callable[[Node], Hashable]:
        return lambda node: (node.rule, *node.names)

    @classmethod
    def binding(cls, step: StepLike) -> Binding:
        roles = {1: INPUT} | dict(enumerate(step.node.names, 2))
        return Binding(step.node.rule.__name__, _bound, roles, step.layouts[0].shape)


def _bound(step: StepLike) -> Derivatives:
    output, x, *_ = _torch.saved(step.node, "tensors")
    return step.node.rule(step.node.module(), x, output)  # type: ignore[no-any-return]


def record_registered_call(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    """``output``, as one node if the layer's rule describes this call: one tensor in, one new tensor out."""
    given = [*args, *kwargs.values()]
    if len(given) != 1 or not isinstance(given[0], Tensor) or not isinstance(output, Tensor) or output is given[0]:
        return output
    parameters = {name: p for name, p in module.named_parameters(recurse=False) if p.requires_grad}
    operands = [given[0], *parameters.values()]
    # A checkpoint must save the same tensors when it recomputes, which may be after the hooks are gone.
    if output.grad_fn is None or runtime.saves_through_hooks() or not _depends_only_on(output, operands):
        return output
    recorded: Tensor = RegisteredCall.apply(output, *operands)  # type: ignore[no-untyped-call]
    # A module may keep its own output, and the collector cannot see a cycle through the graph.
    vars(recorded.grad_fn).update(module=weakref.ref(module), rule=rule_for(module), names=list(parameters))
    return recorded


def _depends_only_on(output: Tensor, operands: list[Tensor]) -> bool:
    seen = {_torch.edge_of(operand) for operand in operands if operand.requires_grad}
    todo = [_torch.edge_of(output)]
    while todo:
        edge = todo.pop()
        if edge[0] is not None and edge not in seen:
            if not edge[0].next_functions:
                return False
            seen.add(edge)
            todo += edge[0].next_functions
    return True
