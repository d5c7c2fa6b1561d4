"""Which derivative class serves which autograd node, and how it is built from what the node saved.

Binding nodes rather than modules finds a layer however it was called: `F.linear` on another module's weight,
the projections inside `MultiheadAttention`, a subclass with its own ``forward``.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from backjac.derivatives import Derivatives
from backjac.derivatives.normalization import BatchStatisticsDerivatives
from backjac.derivatives.registry import RULES
from backjac.engine._torch import Node, can_save, kind_of, option, saved
from backjac.engine.graph.operations import bind as bind
from backjac.engine.graph.registered_calls import bind_registered_call
from backjac.engine.graph.rule import INPUT as INPUT
from backjac.engine.graph.rule import Binding, Call

_BUILT_IN = dict(RULES)  # as they are before any user can register a rule of their own


def _layer(layer: type[nn.Module], x: Tensor, output: Tensor, **attributes: Any) -> Derivatives:
    return _BUILT_IN[layer](SimpleNamespace(**attributes), x, output)


def _options(step: Call, *names: str) -> dict[str, Any]:
    return {name: option(step.node, name) for name in names}


def _blank(step: Call, *shape: int) -> Tensor:
    """Stands in for a tensor that autograd did not save, since no derivative reads its values."""
    return step.layouts[0]._replace(shape=torch.Size(shape)).placeholder()


def _operand(step: Call, slot: int) -> Tensor | None:
    value = step.inputs[slot]
    return value.layout.placeholder() if value else None


def linear(step: Call) -> Binding | None:
    (rows, width), biased = step.layouts[0].shape, len(step.inputs) == 3
    if option(step.node, "alpha", 1) != 1 or option(step.node, "beta", 1) != 1:
        return None

    def build(step: Call) -> Derivatives:
        name = "mat1" if biased else "self"
        x, weight = saved(step.node, name), saved(step.node, "mat2")
        depth = x.shape[1] if x is not None else 1 if weight is None else weight.shape[0]
        x = _blank(step, rows, depth) if x is None else x
        weight = _blank(step, depth, width) if weight is None else weight
        bias = _operand(step, 0) if 0 in roles and biased else None
        return _layer(nn.Linear, x, _blank(step, rows, width), weight=weight.T, bias=bias)

    roles = {int(biased): INPUT, biased + 1: "weight"}
    if biased and step.inputs[0] and step.inputs[0].layout.shape == (width,):
        roles[0] = "bias"
    return Binding("Linear", build, roles, rows, transposed=biased + 1)


def matrix_vector(step: Call) -> Binding:
    (rows,) = step.layouts[0].shape

    def build(step: Call) -> Derivatives:
        x, vector = saved(step.node, "self"), saved(step.node, "vec")
        x = _blank(step, rows, len(vector)) if x is None else x
        weight = _blank(step, 1, x.shape[1]) if vector is None else vector[None]
        return _layer(nn.Linear, x, _blank(step, rows, 1), weight=weight, bias=None)

    return Binding("Linear", build, {0: INPUT, 1: "weight"}, rows)


def convolution(step: Call) -> Binding:
    output = step.layouts[0]
    layer = getattr(nn, f"Conv{'Transpose' * option(step.node, 'transposed')}{len(output.shape) - 2}d")

    def build(step: Call) -> Derivatives:
        settings = _options(step, "stride", "padding", "dilation")
        settings = {name: value * ((len(output.shape) - 2) // len(value)) for name, value in settings.items()}
        parameters = {"weight": saved(step.node, "weight"), "bias": _operand(step, 2)}
        settings.update(parameters, groups=option(step.node, "groups"), padding_mode="zeros")
        return _layer(layer, saved(step.node, "input"), output.placeholder(), **settings)

    return Binding(layer.__name__, build, {0: INPUT, 1: "weight", 2: "bias"}, output.shape[0])


def embedding(step: Call) -> Binding | None:
    if option(step.node, "scale_grad_by_freq"):
        return None

    def read(step: Call) -> tuple[Tensor, int | None]:
        padding = option(step.node, "padding_idx")
        return saved(step.node, "indices"), None if padding < 0 else padding

    return _lookup(step, read)


def _table_indices(node: Node) -> Tensor | None:
    """The integers of ``table[indices]`` or ``table.index_select(0, indices)`` on a bare parameter."""
    table = getattr(node.next_functions[0][0], "variable", None)
    if not isinstance(table, nn.Parameter) or not table.dim() or option(node, "dim", 0) % table.dim():
        return None
    indices, *others = saved(node, "indices") if can_save(node, "indices") else [saved(node, "index")]
    return None if others or indices is None or indices.dtype not in (torch.int, torch.long) else indices


def table_key(node: Node) -> bool:
    return _table_indices(node) is not None


def indexed_table(step: Call) -> Binding | None:
    def read(step: Call) -> tuple[Tensor, None]:
        table, indices = step.operands[0][1].layout, _table_indices(step.node)
        assert indices is not None
        return indices.to(table.device, torch.long) % table.shape[0], None

    return _lookup(step, read) if table_key(step.node) else None


def _lookup(step: Call, read: Callable[[Call], tuple[Tensor, int | None]]) -> Binding:
    length, *entry = step.operands[0][1].layout.shape
    shape, width = step.layouts[0].shape, math.prod(entry)
    rows = math.prod(shape[: len(shape) - len(entry)])

    def build(step: Call) -> Derivatives:
        indices, padding = read(step)
        settings = {"weight": _blank(step, length, width), "padding_idx": padding, "scale_grad_by_freq": False}
        return _layer(nn.Embedding, indices.flatten(), _blank(step, rows, width), **settings)

    return Binding("Embedding", build, {0: "weight"}, rows)


def _norm(step: Call, layer: type[nn.Module], shape: tuple[int, ...], settings: Callable[..., Any]) -> Binding:
    def build(step: Call) -> Derivatives:
        x = saved(step.node, "input").reshape(shape)
        parameters = {"weight": saved(step.node, "weight"), "bias": _operand(step, 2)}
        return _layer(layer, x, _blank(step, *shape), **parameters, **settings(step, x))

    return Binding(layer.__name__.removesuffix("2d"), build, {0: INPUT, 1: "weight", 2: "bias"}, shape[0])


def layer_norm(step: Call) -> Binding:
    trailing, shape = option(step.node, "normalized_shape"), step.layouts[0].shape

    def settings(step: Call, x: Tensor) -> dict[str, Any]:
        mean, scale = (saved(step.node, name).reshape(len(x), *[1] * len(trailing)) for name in ("result1", "result2"))
        return {"normalized_shape": trailing, "mean": mean, "inverse_deviation": scale}

    return _norm(step, nn.LayerNorm, (math.prod(shape[: -len(trailing)]), *trailing), settings)


def group_norm(step: Call) -> Binding:
    def settings(step: Call, x: Tensor) -> dict[str, Any]:
        groups = option(step.node, "group")
        scale = saved(step.node, "result2").detach().repeat_interleave(x.shape[1] // groups, 1)
        return {"num_groups": groups, "inverse_deviation": scale.view(*x.shape[:2], *[1] * (x.dim() - 2))}

    return _norm(step, nn.GroupNorm, step.layouts[0].shape, settings)


def uses_batch_statistics(step: Call) -> bool:
    return step.rule.couples_rows(step)


def batch_norm(step: Call) -> Binding:
    shape, eps = step.layouts[0].shape, "eps" if kind_of(step.node).startswith("Native") else "epsilon"

    def stored(step: Call, _: Tensor) -> dict[str, Any]:
        statistics = {name: saved(step.node, name) for name in ("running_mean", "running_var")}
        return {"eps": option(step.node, eps), "training": False} | statistics

    def measured(step: Call) -> Derivatives:  # not by the node, whose second derivative cannot be differentiated again
        module = SimpleNamespace(weight=saved(step.node, "weight"), bias=_operand(step, 2), eps=option(step.node, eps))
        return BatchStatisticsDerivatives(module, saved(step.node, "input"), _blank(step, *shape))

    binding = _norm(step, nn.BatchNorm2d, shape, stored)
    return binding._replace(build=measured) if step.rule.couples_rows(step) else binding


def registered_call(step: Call) -> Binding:
    roles, rows = {1: INPUT} | dict(enumerate(step.node.names, 2)), (*step.layouts[0].shape, 1)[0]
    return Binding(step.node.rule.__name__, lambda step: bind_registered_call(step.node), roles, rows)


def plain_layer(step: Call) -> Binding | None:
    binder = _BINDERS.get(kind_of(step.node)) or _BINDERS.get(type(step.node).__name__)
    return binder(step) if binder else None


def _plain(layer: type[nn.Module], *options: str, **tensors: str) -> Callable[[Call], Binding]:
    """A layer without parameters. ``tensors`` maps "input", "output" and attributes to the node's saved tensors."""

    def binder(step: Call) -> Binding:
        def build(step: Call) -> Derivatives:
            found = {role: saved(step.node, name) for role, name in tensors.items()}
            x, output = found.pop(INPUT, _operand(step, 0)), found.pop("output", step.layouts[0].placeholder())
            return _layer(layer, x, output, **found, **_options(step, *options))

        return Binding(layer.__name__, build, {0: INPUT})

    return binder


_WINDOW = "kernel_size", "stride", "padding", "ceil_mode", "count_include_pad", "divisor_override"

#: By kind or, where an operation's in-place form saves other tensors, by the node's full name.
_BINDERS: dict[str, Callable[[Call], Binding | None]] = {
    "Relu": _plain(nn.ReLU, output="result"),
    "Sigmoid": _plain(nn.Sigmoid, output="result"),
    "Tanh": _plain(nn.Tanh, output="result"),
    "Softmax": _plain(nn.Softmax, "dim", output="result"),
    "SafeSoftmax": _plain(nn.Softmax, "dim", output="result"),
    "LogSoftmax": _plain(nn.LogSoftmax, "dim", output="result"),
    "LeakyReluBackward0": _plain(nn.LeakyReLU, "negative_slope", input="self"),
    "Hardtanh": _plain(nn.Hardtanh, "min_val", "max_val", input="self"),
    "Hardswish": _plain(nn.Hardswish, input="self"),
    "Gelu": _plain(nn.GELU, "approximate", input="self"),
    "Softplus": _plain(nn.Softplus, "beta", "threshold", input="self"),
    "Silu": _plain(nn.SiLU, input="self"),
    "Mish": _plain(nn.Mish, input="self"),
    "LogSigmoid": _plain(nn.LogSigmoid, input="self"),
}
for _dims in (2, 3):
    _BINDERS[f"MaxPool{_dims}DWithIndices"] = _plain(getattr(nn, f"MaxPool{_dims}d"), indices="result1")
    _BINDERS[f"AdaptiveMaxPool{_dims}D"] = _plain(getattr(nn, f"AdaptiveMaxPool{_dims}d"), indices="result1")
    _BINDERS[f"AvgPool{_dims}D"] = _plain(getattr(nn, f"AvgPool{_dims}d"), *_WINDOW)
    _BINDERS[f"AdaptiveAvgPool{_dims}D"] = _plain(getattr(nn, f"AdaptiveAvgPool{_dims}d"))
for _dims in (1, 2, 3):
    for _mode in ("Reflection", "Replication"):
        _BINDERS[f"{_mode}Pad{_dims}D"] = _plain(getattr(nn, f"{_mode}Pad{_dims}d"), "padding")
