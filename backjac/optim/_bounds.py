"""How much of a preconditioned gradient is taken. A step is ``lr`` times the direction that a bound leaves."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from backjac._torch import foreach
from backjac.optim._base import Groups, Skip, State, Vectors
from backjac.optim._factors import Layer
from backjac.optim._kronecker import Natural
from backjac.optim._tensors import dot, joined

# K-FAC's bounds. Each is a root mean square.
MATRIX = 1.3  # on a weight matrix, as a multiple of its initial size
EMBEDDING = 0.7  # on an embedding table, whose rows are not summed over inputs
OTHER = 0.1  # on any other parameter, such as a normalisation's scale
LAYER_OUTPUT = 0.2  # on what one layer changes the outputs by
OUTPUT = 0.5  # on what all layers change them by

FULL_RATE = 0.2  # a higher lr does not lengthen a step that a bound holds
OVERSHOOT = 0.8  # steps shrink while more than this fraction of the slope comes back reversed
MOST = 4.0  # of the natural gradient, however far the bounds have widened


@dataclass
class EntryBound:
    """The `Bound` of `DiagonalNewton`: ``clamp(d / rho, -1, 1)``."""

    shared: State

    def __call__(self, directions: list[Tensor], groups: Groups, _: object) -> tuple[Sequence[Tensor], float]:
        foreach.div_(directions, [group["rho"] for group in groups.values()])
        foreach.clamp_min_(directions, -1.0)
        foreach.clamp_max_(directions, 1.0)
        counts = foreach.norm(foreach.trunc(directions), 1)
        self.shared["clipped"] = joined(counts).sum() / sum(map(Tensor.numel, directions))
        return directions, 1.0


class LayerBounds:
    """The `Bound` of `KFAC`: two for each layer and one for all. A number for ``norm_constraint`` leaves only the last.

    On a mini-batch the natural gradient is mostly noise, and the noise is largest where the curvature is least. A bound
    on the change of the outputs does not see it, so the weights grow until attention and activations saturate. Hence
    each layer also has a bound on the change of its weights.
    """

    def __init__(self, model: nn.Module, states: Mapping[Tensor, State], shared: State) -> None:
        self._states, self._shared = states, shared
        tables = (module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag))
        self._embeddings = {parameter for table in tables for parameter in table.parameters(recurse=False)}

    def __call__(self, natural: Natural, groups: Groups, gradients: Vectors) -> tuple[Sequence[Tensor], float]:
        shared, layers, states = self._shared, natural.layers, [self._states[parameter] for parameter in groups]
        earlier = [(own["direction"], value) for own, value in zip(states, gradients.values()) if "direction" in own]
        *figures, slope = torch.cat([natural.norms, dot(earlier, natural.norms)[None]]).tolist()
        if not math.isfinite(sum(figures) + slope):
            raise Skip("the natural gradient is not finite. Raise the damping.")
        squares, norms = [max(square, 0.0) for square in figures[: len(layers)]], figures[len(layers) :]
        rates = [max([groups[p]["lr"] for p in layer[:2] if p in groups]) for layer in layers]
        self._adapt(slope, max(rates))

        limit, widening, unit = shared["norm_constraint"], shared["widening"], shared["loss_unit"] ** 0.5
        most, multipliers = 1.0, [1.0] * len(layers)
        if limit == "auto":
            widened = [widening * FULL_RATE / max(rate, FULL_RATE) for rate in rates]
            most, limit, widening = min(widening, MOST), OUTPUT, min(widened)
            multipliers = [
                min(most, wider * min(self._room(layer, norm), _ratio(LAYER_OUTPUT * unit, square**0.5)))
                for layer, square, norm, wider in zip(layers, squares, norms, widened)
            ]
        total = sum([each**2 * square for each, square in zip(multipliers, squares)])
        clip = 1.0 if limit is None else min(1.0, _ratio(limit * widening * unit, total**0.5))
        kept = sum([each * square for each, square in zip(multipliers, squares)])
        shared.update(squared_norm=kept, clip_factor=clip * min(1.0, _ratio(kept, most * sum(squares))))

        by_parameter = {p: multiplier for layer, multiplier in zip(layers, multipliers) for p in layer[:2]}
        directions = list(natural.directions.values())
        foreach.mul_(directions, [by_parameter[p] for p in groups])
        for state, direction in zip(states, directions):
            state["direction"] = direction
        return directions, clip * shared["caution"]

    def _adapt(self, slope: float, rate: float) -> None:
        """Judge the previous step by ``slope``, the product of its direction with the gradient of a fresh batch."""
        shared = self._shared
        automatic = shared["norm_constraint"] == "auto"
        is_warming_up, shared["rate"] = automatic and rate > shared["rate"], rate  # then steps fall short on purpose
        if shared["norm_constraint"] is None or not shared["squared_norm"] > 0:
            return
        # Only signal leaves a slope. If much of it is left, a bound held the step back.
        left = slope / shared["squared_norm"]
        was_held = shared["clip_factor"] < 1 or (automatic and shared["widening"] < MOST)
        shortfall = min(max(left - 0.1, -1.0), float(was_held and not is_warming_up))
        shared["widening"] = max(1.0, shared["widening"] * 1.5**shortfall)
        if automatic:  # a slope well below zero shows that the step overshot
            shared["caution"] = min(max(shared["caution"] * 1.5 ** min(max(left + OVERSHOOT, -1.0), 0.25), 0.01), 1.0)

    def _room(self, layer: Layer, norm: float) -> float:
        """How many times a direction of this norm fits into the bound on the change of the layer's weights."""
        state, reach = self._states[layer.weight], OTHER
        if layer.weight in self._embeddings:
            reach = EMBEDDING
        elif "input_axis" in state:  # initial weights count as a fifth to all of the size that PyTorch would draw
            default = (3 * len(state["factors"][state["input_axis"]])) ** -0.5
            reach = MATRIX * min(max(state["initial_size"], default / 5), default)
        return _ratio(reach, norm / math.sqrt(layer.weight.numel() + (0 if layer.bias is None else layer.bias.numel())))


def _ratio(limit: float, value: float) -> float:
    return limit / value if value > 0 else math.inf
