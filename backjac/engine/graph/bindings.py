"""Which derivative class serves which autograd node, and how it is built from what the node saved.

Binding nodes rather than modules finds a layer however it was called: `F.linear` on another module's weight,
the projections inside `MultiheadAttention`, a subclass with its own ``forward``.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from backjac.derivatives import Derivatives
from backjac.derivatives.normalization import BatchStatisticsDerivatives
from backjac.derivatives.registry import RULES
from backjac.engine._torch import option, saved
from backjac.engine.graph import kinds
from backjac.engine.graph.registered_calls import bind_registered_call
from backjac.engine.graph.steps import Step

INPUT = "input"
_BUILT_IN = dict(RULES)  # as they are before any user can register a rule of their own


class Binding(NamedTuple):
    """How a node is a layer.

    Attributes:
        layer: The layer's name.
        build: Makes the bound derivative class. Its input and output may have their leading axes flattened.
        roles: For each slot that the class serves, `INPUT` or the name of the parameter.
        rows: How many independent rows the class sees on axis 0.
        transposed: The slot, if any, that holds the transpose of the class's parameter.
    """

    layer: str
    build: Callable[[], Derivatives]
    roles: Mapping[int, str]
    rows: int = 1
    transposed: int | None = None


def bind(step: Step) -> Binding | None:
    """The layer that ``step`` is, if it is one. Saved tensors are read only when the class is built."""
    binder = _BINDERS.get(step.kind) or _BINDERS.get(type(step.node).__name__)
    if binder is None or step.layouts[0].dtype.is_complex or any(v.layout.dtype.is_complex for _, v in step.operands):
        return None
    return binder(step)


def _layer(layer: type[nn.Module], x: Tensor, output: Tensor, **attributes: Any) -> Derivatives:
    return _BUILT_IN[layer](SimpleNamespace(**attributes), x, output)


def _options(step: Step, *names: str) -> dict[str, Any]:
    return {name: option(step.node, name) for name in names}


def _blank(step: Step, *shape: int) -> Tensor:
    """Stands in for a tensor that autograd did not save, since no derivative reads its values."""
    return step.layouts[0]._replace(shape=torch.Size(shape)).placeholder()


def _operand(step: Step, slot: int) -> Tensor | None:
    value = step.inputs[slot]
    return value.layout.placeholder() if value else None


def _linear(step: Step) -> Binding | None:
    node, (rows, width), biased = step.node, step.layouts[0].shape, step.kind == "Addmm"
    if option(node, "alpha", 1) != 1 or option(node, "beta", 1) != 1:
        return None

    def build() -> Derivatives:
        name = "mat1" if biased else "self"
        x, weight = saved(node, name), saved(node, "mat2")
        depth = x.shape[1] if x is not None else 1 if weight is None else weight.shape[0]
        x = _blank(step, rows, depth) if x is None else x
        weight = _blank(step, depth, width) if weight is None else weight
        bias = _operand(step, 0) if 0 in roles and biased else None
        return _layer(nn.Linear, x, _blank(step, rows, width), weight=weight.T, bias=bias)

    roles = {int(biased): INPUT, biased + 1: "weight"}
    if biased and step.inputs[0] and step.inputs[0].layout.shape == (width,):
        roles[0] = "bias"
    return Binding("Linear", build, roles, rows, transposed=biased + 1)


def _matrix_vector(step: Step) -> Binding:
    (rows,) = step.layouts[0].shape

    def build() -> Derivatives:
        x, vector = saved(step.node, "self"), saved(step.node, "vec")
        x = _blank(step, rows, len(vector)) if x is None else x
        weight = _blank(step, 1, x.shape[1]) if vector is None else vector[None]
        return _layer(nn.Linear, x, _blank(step, rows, 1), weight=weight, bias=None)

    return Binding("Linear", build, {0: INPUT, 1: "weight"}, rows)


def _convolution(step: Step) -> Binding:
    output = step.layouts[0]
    layer = getattr(nn, f"Conv{'Transpose' * option(step.node, 'transposed')}{len(output.shape) - 2}d")

    def build() -> Derivatives:
        settings = _options(step, "stride", "padding", "dilation")
        settings = {name: value * ((len(output.shape) - 2) // len(value)) for name, value in settings.items()}
        parameters = {"weight": saved(step.node, "weight"), "bias": _operand(step, 2)}
        settings.update(parameters, groups=option(step.node, "groups"), padding_mode="zeros")
        return _layer(layer, saved(step.node, "input"), output.placeholder(), **settings)

    return Binding(layer.__name__, build, {0: INPUT, 1: "weight", 2: "bias"}, output.shape[0])


def _embedding(step: Step) -> Binding | None:
    if option(step.node, "scale_grad_by_freq"):
        return None
    padding = option(step.node, "padding_idx")
    return _lookup(step, lambda: saved(step.node, "indices"), None if padding < 0 else padding)


def _indexed_table(step: Step) -> Binding | None:
    """``table[indices]`` or ``table.index_select(0, indices)`` on a bare parameter."""
    table = getattr(step.node.next_functions[0][0], "variable", None)
    if not isinstance(table, nn.Parameter) or not table.dim() or option(step.node, "dim", 0) % table.dim():
        return None
    indices, *others = saved(step.node, "indices") if step.kind == "Index" else [saved(step.node, "index")]
    if others or indices is None or indices.dtype not in (torch.int, torch.long):
        return None
    return _lookup(step, lambda: indices.to(table.device, torch.long) % len(table), None)


def _lookup(step: Step, indices: Callable[[], Tensor], padding: int | None) -> Binding:
    length, *entry = step.operands[0][1].layout.shape
    shape, width = step.layouts[0].shape, math.prod(entry)
    rows = math.prod(shape[: len(shape) - len(entry)])

    def build() -> Derivatives:
        settings = {"weight": _blank(step, length, width), "padding_idx": padding, "scale_grad_by_freq": False}
        return _layer(nn.Embedding, indices().flatten(), _blank(step, rows, width), **settings)

    return Binding("Embedding", build, {0: "weight"}, rows)


def _norm(step: Step, layer: type[nn.Module], shape: tuple[int, ...], settings: Callable[[Tensor], Any]) -> Binding:
    def build() -> Derivatives:
        x = saved(step.node, "input").reshape(shape)
        parameters = {"weight": saved(step.node, "weight"), "bias": _operand(step, 2)}
        return _layer(layer, x, _blank(step, *shape), **parameters, **settings(x))

    return Binding(layer.__name__.removesuffix("2d"), build, {0: INPUT, 1: "weight", 2: "bias"}, shape[0])


def _layer_norm(step: Step) -> Binding:
    trailing, shape = option(step.node, "normalized_shape"), step.layouts[0].shape

    def settings(x: Tensor) -> dict[str, Any]:
        mean, scale = (saved(step.node, name).reshape(len(x), *[1] * len(trailing)) for name in ("result1", "result2"))
        return {"normalized_shape": trailing, "mean": mean, "inverse_deviation": scale}

    return _norm(step, nn.LayerNorm, (math.prod(shape[: -len(trailing)]), *trailing), settings)


def _group_norm(step: Step) -> Binding:
    groups = option(step.node, "group")

    def settings(x: Tensor) -> dict[str, Any]:
        scale = saved(step.node, "result2").detach().repeat_interleave(x.shape[1] // groups, 1)
        return {"num_groups": groups, "inverse_deviation": scale.view(*x.shape[:2], *[1] * (x.dim() - 2))}

    return _norm(step, nn.GroupNorm, step.layouts[0].shape, settings)


def uses_batch_statistics(step: Step) -> bool:
    return step.kind in kinds.BATCH_NORMS and not step.kind.endswith("NoTraining") and option(step.node, "training")


def _batch_norm(step: Step) -> Binding:
    node, shape = step.node, step.layouts[0].shape
    eps = option(node, "eps" if step.kind.startswith("Native") else "epsilon")

    def stored(_: Tensor) -> dict[str, Any]:
        return {"eps": eps, "training": False} | {name: saved(node, name) for name in ("running_mean", "running_var")}

    def measured() -> Derivatives:  # not by the node, whose second derivative cannot be differentiated again
        module = SimpleNamespace(weight=saved(node, "weight"), bias=_operand(step, 2), eps=eps)
        return BatchStatisticsDerivatives(module, saved(node, "input"), _blank(step, *shape))

    binding = _norm(step, nn.BatchNorm2d, shape, stored)
    return binding._replace(build=measured) if uses_batch_statistics(step) else binding


def _span(step: Step) -> Binding:
    roles = {1: INPUT} | dict(enumerate(step.node.names, 2))
    return Binding(
        step.node.rule.__name__, lambda: bind_registered_call(step.node), roles, (*step.layouts[0].shape, 1)[0]
    )


def _plain(layer: type[nn.Module], *options: str, **tensors: str) -> Callable[[Step], Binding]:
    """A layer without parameters. ``tensors`` maps "input", "output" and attributes to the node's saved tensors."""

    def binder(step: Step) -> Binding:
        def build() -> Derivatives:
            found = {role: saved(step.node, name) for role, name in tensors.items()}
            x, output = found.pop(INPUT, _operand(step, 0)), found.pop("output", step.layouts[0].placeholder())
            return _layer(layer, x, output, **found, **_options(step, *options))

        return Binding(layer.__name__, build, {0: INPUT})

    return binder


_WINDOW = "kernel_size", "stride", "padding", "ceil_mode", "count_include_pad", "divisor_override"

#: By kind or, where an operation's in-place form saves other tensors, by the node's full name.
_BINDERS: dict[str, Callable[[Step], Binding | None]] = {
    "Mm": _linear,
    "Addmm": _linear,
    "Mv": _matrix_vector,
    "Convolution": _convolution,
    "Embedding": _embedding,
    "Index": _indexed_table,
    "IndexSelect": _indexed_table,
    "NativeLayerNorm": _layer_norm,
    "NativeGroupNorm": _group_norm,
    **dict.fromkeys(kinds.BATCH_NORMS, _batch_norm),
    kinds.REGISTERED_CALL: _span,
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
