"""How each parameter and each layer is handled, in words."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from backjac._torch import Node
from backjac._trees import tensors_in
from backjac.engine import ops
from backjac.engine.graph.steps import Step
from backjac.engine.ops import Layer, Op
from backjac.engine.samples.jacobian import SampleJacobian
from backjac.engine.samples.plan import Plan
from backjac.engine.samples.routes import Split

_WHY = {
    Split.LAYER: "a derivative class gives factors",
    Split.BIAS: "added to every row",
    Split.BROADCAST: "broadcast over the samples",
    Split.FACTOR: "a factor of a matrix product",
    Split.ENTRIES: "each entry serves one sample",
    Split.INDEXED: "its rows are picked by indices",
    Split.ONE_BY_ONE: "no rule separates the samples",
}


class Handling(NamedTuple):
    """One parameter's rule, its path ("structured", "generic", "last resort" or "unused"), and the reason."""

    rule: str
    path: str
    why: str


class Explanation(dict[str, Handling]):
    """Each parameter's `Handling`, by name. It prints as a table.

    Attributes:
        layers: By the name of each layer between a parameter and the outputs, the classes that differentiate it.
    """

    layers: Mapping[str, str] = {}

    def __str__(self) -> str:
        parameters = [("parameter", *Handling._fields), *((name, *handling) for name, handling in self.items())]
        layers = [("layer", "differentiated by"), *self.layers.items()]
        return f"{_aligned(parameters)}\n\n{_aligned(layers)}" if self.layers else _aligned(parameters)

    __repr__ = __str__


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


@contextlib.contextmanager
def nodes_by_layer(model: nn.Module) -> Iterator[dict[Node, str]]:
    """For each node that a forward pass in the block makes, the name of the innermost module that was running."""
    makers: dict[Node, str] = {}
    given: list[set[Node]] = []

    def before(_: nn.Module, args: Any, kwargs: Any) -> None:
        given.append({None, *(tensor.grad_fn for tensor in tensors_in((args, kwargs)))})

    def after(name: str, _: nn.Module, args: Any, result: Any) -> None:
        seen, nodes = given.pop(), [tensor.grad_fn for tensor in tensors_in(result)]
        for node in nodes:
            if node is not None and node not in seen:
                seen.add(node)
                makers.setdefault(node, name)
                nodes += (child for child, _ in node.next_functions)

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(functools.partial(after, name or "(model)")))
        yield makers


def tabulate(jacobian: SampleJacobian, makers: Mapping[Node, str] | None = None) -> Explanation:
    """Explain how each parameter is handled and, given the ``makers`` from `nodes_by_layer`, each layer."""
    plan = jacobian.plan
    detours = plan.detours()
    table = Explanation(dict.fromkeys(jacobian.parameters, Handling("-", "unused", "the outputs do not depend on it")))
    for step, name in jacobian.names.items():
        if origins := plan.origins.get(step):
            worst = max(origins, key=lambda origin: (origin.split, origin.step.height))
            rule = " + ".join(sorted({_rule(plan, *origin) for origin in origins}))
            why = f"{_WHY[worst.split]} at {worst.step.describe()}"
            why += f", then autograd through {detours[step].kind}" if step in detours else ""
            structured = step.position not in plan.routing.unfactored
            path = "last resort" if worst.split is Split.ONE_BY_ONE else "structured" if structured else "generic"
            table[name] = Handling(rule, path, why)
    table.layers = _classes_by_layer(jacobian, makers) if makers else {}
    return table


def _classes_by_layer(jacobian: SampleJacobian, makers: Mapping[Node, str]) -> dict[str, str]:
    """By layer, the names of its derivative classes or, if it has none, of what serves its operations."""
    plan = jacobian.plan
    steps = [(makers[step.node], step) for step in reversed(jacobian.graph.steps) if step.node in makers]
    for target, name in jacobian.names.items():  # a fused recurrent layer was written out after the forward pass
        users = (origin.step for origin in plan.origins.get(target, ()) if origin.step.node not in makers)
        steps += ((name.rpartition(".")[0] or "(model)", step) for step in users)
    operations: dict[str, list[Op]] = {}
    for layer, step in steps:
        if step.operands and step in plan.owners:
            operations.setdefault(layer, []).append(plan.operations[step.position])
    layers = {}
    for layer, own in operations.items():
        classes = [type(each.derivatives) for each in own if isinstance(each, Layer)] or list(map(type, own))
        layers[layer] = " + ".join(dict.fromkeys(map(_name, classes)))
    return layers


def _name(cls: type) -> str:
    if issubclass(cls, Op) and (cls.vjp, cls.vjp_unsummed) == (Op.vjp, Op.vjp_unsummed):
        return "autograd"
    return next(base.__name__ for base in cls.__mro__ if not base.__name__.startswith("_"))


def _rule(plan: Plan, split: Split, step: Step) -> str:
    operation = plan.operations[step.position]
    if split is Split.LAYER and isinstance(operation, Layer):
        return operation.binding.layer
    return "autograd" if step.op is ops.Target else step.kind
