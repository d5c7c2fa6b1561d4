"""Which operand of a node plays which part in its derivative class. See `Rule.layer`.

Binding nodes rather than modules finds a layer however it was called: `F.linear` on another module's weight,
the projections inside `MultiheadAttention`, a subclass with its own ``forward``.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from backjac import derivatives
from backjac._torch import Layout, Node, can_save, option, saved
from backjac.derivatives import Derivatives
from backjac.derivatives.embedding import EmbeddingBagDerivatives, IndexedTableDerivatives
from backjac.derivatives.linear import MatrixVectorDerivatives
from backjac.derivatives.normalization import (
    BatchNormBackwardDerivatives,
    BatchStatisticsDerivatives,
    LayerNormBackwardDerivatives,
)
from backjac.derivatives.registry import RULES
from backjac.engine.graph.registered_calls import bind_registered_call
from backjac.engine.graph.rule import INPUT, Binding, StepLike

_AFFINE = {0: INPUT, 1: "weight", 2: "bias"}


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


def _binding(
    step: StepLike,
    layer: str,
    cls: type[Derivatives],
    roles: Mapping[int, str],
    shape: Sequence[int] | None = None,
    any_leading_axes: bool = False,
) -> Binding:
    """``shape`` is that of the output as the class sees it, if not the step's own."""
    layout, operands = step.layouts[0], {roles[slot]: x for slot, x in step.input_layouts.items() if slot in roles}

    def for_shape(shape: torch.Size) -> Callable[[StepLike], Derivatives]:
        output = layout._replace(shape=shape)
        return lambda step: cls.from_node(_SavedCall(step.node, output, operands))

    shape = layout.shape if shape is None else torch.Size(shape)
    return Binding(layer, for_shape(shape), roles, shape, for_shape=for_shape if any_leading_axes else None)


def plain(cls: type[Derivatives], needs: str | None = None) -> Callable[[StepLike], Binding | None]:
    """A layer without parameters. The in-place form of its operation may not save the tensor that it ``needs``."""

    def binder(step: StepLike) -> Binding | None:
        served = needs is None or can_save(step.node, needs)
        return _binding(step, cls.__name__.removesuffix("Derivatives"), cls, {0: INPUT}) if served else None

    return binder


def spatial(layer: type[nn.Module]) -> Callable[[StepLike], Binding | None]:
    """A layer that has a class for each number of dimensions."""
    return plain(RULES[layer])


def registered_call(step: StepLike) -> Binding:
    roles, shape = {1: INPUT} | dict(enumerate(step.node.names, 2)), step.layouts[0].shape
    return Binding(step.node.rule.__name__, lambda step: bind_registered_call(step.node), roles, shape)


def prelu(step: StepLike) -> Binding:
    return _binding(step, "PReLU", derivatives.PReLUDerivatives, {0: INPUT, 1: "weight"})


def linear(step: StepLike) -> Binding | None:
    if option(step.node, "alpha", 1) != 1 or option(step.node, "beta", 1) != 1:
        return None
    *bias, _, _ = step.inputs
    roles = {len(bias): INPUT, len(bias) + 1: "weight"}
    if bias and bias[0] and bias[0].layout.shape == step.layouts[0].shape[1:]:
        roles[0] = "bias"
    binding = _binding(step, "Linear", derivatives.LinearDerivatives, roles, any_leading_axes=True)
    return binding._replace(transposed=len(bias) + 1)


def matrix_vector(step: StepLike) -> Binding:
    return _binding(step, "Linear", MatrixVectorDerivatives, {0: INPUT, 1: "weight"}, (*step.layouts[0].shape, 1))


def _sliding(step: StepLike, transposed: bool, roles: Mapping[int, str]) -> Binding:
    name = f"Conv{'Transpose' * transposed}{len(step.layouts[0].shape) - 2}d"
    cls = derivatives.ConvTransposeDerivatives if transposed else derivatives.ConvDerivatives
    return _binding(step, name, cls, roles)


def convolution(step: StepLike) -> Binding:
    return _sliding(step, option(step.node, "transposed"), _AFFINE)


def convolution_backward(step: StepLike) -> Binding:
    """The gradient by a convolution's input is the opposite convolution of the gradient by its output."""
    return _sliding(step, not option(step.node, "transposed"), {0: INPUT, 2: "weight"})


def _lookup(step: StepLike, cls: type[Derivatives]) -> Binding:
    shape, entry = step.layouts[0].shape, step.operands[0][1].layout.shape[1:]
    rows = math.prod(shape[: len(shape) - len(entry)])
    return _binding(step, "Embedding", cls, {0: "weight"}, (rows, math.prod(entry)))


def embedding(step: StepLike) -> Binding | None:
    return None if option(step.node, "scale_grad_by_freq") else _lookup(step, derivatives.EmbeddingDerivatives)


def embedding_bag(step: StepLike) -> Binding | None:
    by_frequency = option(step.node, "scale_grad_by_freq")
    return None if by_frequency else _binding(step, "EmbeddingBag", EmbeddingBagDerivatives, {0: "weight", 1: INPUT})


def indexes_a_table(node: Node) -> bool:
    """Whether the node is ``table[indices]`` or ``table.index_select(0, indices)`` on a bare parameter."""
    table = getattr(node.next_functions[0][0], "variable", None)
    if not isinstance(table, nn.Parameter) or not table.dim() or option(node, "dim", 0) % table.dim():
        return False
    indices, *others = saved(node, "indices") if can_save(node, "indices") else [saved(node, "index")]
    return not others and indices is not None and indices.dtype in (torch.int, torch.long)


def indexed_table(step: StepLike) -> Binding | None:
    return _lookup(step, IndexedTableDerivatives) if indexes_a_table(step.node) else None


def _norm_roles(step: StepLike) -> Mapping[int, str]:
    """A gradient penalty also differentiates a norm's statistics. They depend on the input, and on no parameter."""
    return _AFFINE if step.used <= {0} else {1: "weight", 2: "bias"}


def _trailing_norm(step: StepLike, layer: str, cls: type[Derivatives], roles: Mapping[int, str] = _AFFINE) -> Binding:
    trailing, shape = option(step.node, "normalized_shape"), step.layouts[0].shape
    return _binding(step, layer, cls, roles, (math.prod(shape[: -len(trailing)]), *trailing), any_leading_axes=True)


def layer_norm(step: StepLike) -> Binding:
    return _trailing_norm(step, "LayerNorm", derivatives.LayerNormDerivatives)


def layer_norm_backward(step: StepLike) -> Binding:
    return _trailing_norm(step, "LayerNormBackward", LayerNormBackwardDerivatives, {4: "weight"})


def rms_norm(step: StepLike) -> Binding:
    return _trailing_norm(step, "RMSNorm", derivatives.RMSNormDerivatives, _norm_roles(step))._replace(
        input_by_node=True
    )


def group_norm(step: StepLike) -> Binding:
    binding = _binding(step, "GroupNorm", derivatives.GroupNormDerivatives, _norm_roles(step))
    return binding._replace(input_by_node=step.layouts[0].device.type != "cpu")


def batch_norm(step: StepLike) -> Binding:
    # Batch statistics are not left to the node, whose second derivative cannot be differentiated again.
    cls = BatchStatisticsDerivatives if step.rule.couples_rows(step) else derivatives.BatchNormDerivatives
    return _binding(step, "BatchNorm", cls, _AFFINE)


def batch_norm_backward(step: StepLike) -> Binding | None:
    is_affine = not option(step.node, "train")
    return _binding(step, "BatchNormBackward", BatchNormBackwardDerivatives, {2: "weight"}) if is_affine else None
