"""Solving with the curvature of all layers, where those of equal shape share each kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from backjac.blocks.algebra import widened
from backjac.optim._factors import Layer

State = dict[str, Any]
_SOLVES_WITH = ("roots", "inverses", "bases", "moments")


class Stack:
    """L layers of one kind, seen as ``[L, rows, columns]``. Their states hold views of this stack's tensors."""

    def __init__(self, layers: Sequence[Layer], states: Sequence[State]) -> None:
        self.layers, first = layers, states[0]
        self._rows = len(first["factors"][0]) if "factors" in first else 1
        self._parts = {key: _share([state[key] for state in states]) for key in _SOLVES_WITH if key in first}
        self._shifts = stacked([state["shifts"] for state in states]) if "bases" in first else 0.0

    def join(self, values: Mapping[Tensor, Tensor]) -> Tensor:
        """The layers' matrices, each with its bias as a last input. A parameter that has no value gets zeros."""

        def gathered(parameters: Sequence[Any]) -> Tensor:
            return stacked([values[p] if p in values else widened(torch.zeros_like(p)) for p in parameters])

        weights, biases, (axis, *_) = zip(*self.layers)
        if biases[0] is None:
            return gathered(weights).reshape(len(weights), self._rows, -1)
        weight = gathered(weights).reshape(len(weights), self._rows - (axis == 0), -1)
        return torch.cat([weight, gathered(biases).flatten(1).unsqueeze(axis + 1).to(weight)], axis + 1)

    def split(self, matrices: Tensor) -> dict[Tensor, Tensor]:
        """Undo `join`."""
        weights, biases, (axis, *_) = zip(*self.layers)
        parts = [matrices] if biases[0] is None else matrices.tensor_split([-1], axis + 1)
        values: dict[Tensor, Tensor] = {}
        for parameters, part in zip((weights, biases), parts):
            values.update(zip(parameters, part.reshape(-1, *parameters[0].shape).contiguous().unbind()))
        return values

    def solve(self, matrices: Tensor, mean_eigenvalue: float) -> Tensor:
        """``F⁻¹ matrices``. Until a layer has curvature, the model's mean eigenvalue stands in."""
        if roots := self._parts.get("roots"):  # for tensor cores
            whitened = _multiply(roots, matrices.to(roots[0].dtype))
            return _multiply([root.mT if root.dim() == 3 else root for root in roots], whitened).to(matrices.dtype)
        if "inverses" in self._parts:
            return _multiply(self._parts["inverses"], matrices)
        if "bases" not in self._parts:
            return matrices / mean_eigenvalue
        bases, (moments,) = self._parts["bases"], self._parts["moments"]
        rotated = _multiply([None if basis is None else basis.mT for basis in bases], matrices)
        return _multiply(bases, rotated / (moments + self._shifts))


def stacks_of(layers: Sequence[Layer], states: Mapping[Tensor, State]) -> list[Stack]:
    """Sort the layers into stacks. They serve until a state's curvature changes."""
    kinds = defaultdict(list)
    for layer in layers:
        state, weight = states.get(layer.weight, {}), layer.weight
        curvature = tuple(factor.shape for factor in state.get("factors", ())), *(key in state for key in _SOLVES_WITH)
        kinds[weight.shape, weight.dtype, weight.device, layer.bias is None, layer.axis, curvature].append(layer)
    return [Stack(kind, [states.get(layer.weight, {}) for layer in kind]) for kind in kinds.values()]


def stacked(tensors: Sequence[Tensor]) -> Tensor:
    """`torch.stack`, which copies nothing if there is one tensor."""
    return tensors[0][None] if len(tensors) == 1 else torch.stack(list(tensors))


def _share(lists: Sequence[list[Any]]) -> list[Any]:
    """Stack the entries at each position, and replace them by views so that each is held once."""
    stacks = [None if entries[0] is None else stacked(entries) for entries in zip(*lists)]
    for index, entries in enumerate(lists):
        entries[:] = [None if stack is None else stack[index] for stack in stacks]
    return stacks


def _multiply(factors: Sequence[Tensor | None], matrices: Tensor) -> Tensor:
    """``left @ matrices @ rightᵀ``, where ``[L, n]`` holds diagonals and None or a missing factor is the identity."""
    left, right, *_ = *factors, None
    if left is not None:
        matrices = left @ matrices if left.dim() == 3 else left[:, :, None] * matrices
    if right is not None:
        matrices = matrices @ right.mT if right.dim() == 3 else matrices * right[:, None]
    return matrices
