"""Layers of equal shape as one stack of Kronecker products, so that they share each kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from backjac._shards import whole_zeros
from backjac.blocks import KroneckerProduct
from backjac.optim import _sketches
from backjac.optim._base import State
from backjac.optim._factors import Layer
from backjac.optim._spectra import SMALLEST, evened
from backjac.optim._tensors import stacked

_SOLVES_WITH = ("roots", "inverses", "bases")  # the first of these that a layer's state has


class Stack:
    """L layers of one kind, seen as ``[L, rows, columns]``. Their states hold views of this stack's tensors."""

    def __init__(self, layers: Sequence[Layer], states: Sequence[State], kind: str | None) -> None:
        self.layers, self._kind = layers, kind
        self._weights, self._biases, (self._axis, *_) = zip(*layers)
        self._rows = states[0]["factors"][0].shape[-1] if "factors" in states[0] else 1
        self._has_two_factors = [inverse.dim() for inverse in states[0].get("inverses", ())] == [2, 2]  # no diagonal
        if kind == "bases":
            bases, (moments,) = _share(states, "bases"), _share(states, "moments")
            self._product = KroneckerProduct([], bases=bases, spectrum=moments, corrected=True, stacked=True)
            self._shifts = stacked([state["shifts"] for state in states])
        elif kind == "inverses":
            self._inverses = _share(states, kind)
        elif kind:
            self._product = KroneckerProduct(_share(states, kind), stacked=True)

    def join(self, values: Mapping[Tensor, Tensor]) -> Tensor:
        """The layers' matrices, each with its bias as a last input. A parameter that has no value gets zeros."""

        def gathered(parameters: Sequence[Any]) -> Tensor:
            return stacked([values[p] if p in values else whole_zeros(p) for p in parameters])

        if self._biases[0] is None:
            return gathered(self._weights).reshape(len(self.layers), self._rows, -1)
        weights = gathered(self._weights).reshape(len(self.layers), self._rows - (self._axis == 0), -1)
        return torch.cat([weights, gathered(self._biases).unsqueeze(self._axis + 1).to(weights)], self._axis + 1)

    def split(self, matrices: Tensor) -> dict[Tensor, Tensor]:
        """Undo `join`."""
        parts = [matrices] if self._biases[0] is None else matrices.tensor_split([-1], self._axis + 1)
        values: dict[Tensor, Tensor] = {}
        for parameters, part in zip((self._weights, self._biases), parts):
            values.update(zip(parameters, part.reshape(-1, *parameters[0].shape).contiguous().unbind()))
        return values

    def solve(self, matrices: Tensor, mean_eigenvalue: float, evens: bool) -> Tensor:
        """``F⁻¹ matrices``, `evened` if asked. Until a layer has curvature, the model's mean eigenvalue stands in."""
        evens = evens and self._has_two_factors and min(matrices.shape[1:]) >= SMALLEST
        if self._kind == "roots":  # for tensor cores
            whitened = self._product.multiply(matrices.bfloat16())
            whitened = evened(whitened, whitened) if evens else whitened
            return self._product.transposed().multiply(whitened).to(matrices.dtype)
        if self._kind == "inverses":
            solved = matrices
            for axis, inverses in enumerate(self._inverses):
                solved = _multiply(inverses, solved, axis)
            return evened(solved, matrices) if evens else solved
        return self._product.solve(matrices, self._shifts) if self._kind else matrices / mean_eigenvalue


def _multiply(inverses: Tensor, matrices: Tensor, axis: int) -> Tensor:
    """A stack of inverses in any form times ``[L, rows, columns]``, along the rows (0) or the columns (1)."""
    if inverses.dim() == 2:
        return matrices * inverses.unsqueeze(2 - axis)
    if _sketches.is_sketch(inverses[0]):
        return _sketches.multiply(inverses, matrices, axis)
    return matrices @ inverses.mT if axis else inverses @ matrices


def stacks_of(layers: Sequence[Layer], states: Mapping[Tensor, State]) -> list[Stack]:
    """Group the layers by shape and kind of inverse. The stacks are valid until a state's curvature changes."""
    alike = defaultdict(list)
    for layer in layers:
        state, weight = states[layer.weight], layer.weight
        kind, shapes = next(filter(state.get, _SOLVES_WITH), None), tuple(f.shape for f in state.get("factors", ()))
        alike[kind, weight.shape, weight.dtype, weight.device, layer.bias is None, layer.axis, shapes].append(layer)
    return [Stack(own, [states[layer.weight] for layer in own], kind) for (kind, *_), own in alike.items()]


def _share(states: Sequence[State], key: str) -> list[Any]:
    """Stack the entries at each position of a list, and replace them by views so that each is held once."""
    stacks = [None if entries[0] is None else stacked(entries) for entries in zip(*(state[key] for state in states))]
    for index, state in enumerate(states):
        state[key][:] = [None if stack is None else stack[index] for stack in stacks]
    return stacks
