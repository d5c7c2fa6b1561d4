"""How much of the natural gradient K-FAC takes: bounds for each layer, one for all, and their widening.

On a mini-batch the natural gradient is mostly noise, and the noise is largest where the curvature is least. A bound on
the change of the outputs does not see it, so the weights grow until attention and activations saturate. Hence each
layer also has a bound on the change of its weights.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

# Bounds on a direction, of which a step is lr times. Each is a root mean square.
MATRIX = 1.3  # on a weight matrix, as a multiple of its initial size
EMBEDDING = 0.7  # on an embedding table, whose rows are not summed over inputs
OTHER = 0.1  # on any other parameter, such as a normalisation's scale
LAYER_OUTPUT = 0.2  # on what one layer changes the outputs by
OUTPUT = 0.5  # on what all layers change them by

FULL_RATE = 0.2  # a higher lr does not lengthen a step that a bound holds
OVERSHOOT = 0.8  # steps shrink while more than this fraction of the slope comes back reversed
MOST = 4.0  # of the natural gradient, however far the bounds have widened


class Proposal(NamedTuple):
    """One layer's natural gradient d.

    Attributes:
        squared_norm: ``dᵀFd``.
        size: The root mean square of its entries.
        reach: The bound on that.
        rate: The layer's ``lr``.
    """

    squared_norm: float
    size: float
    reach: float
    rate: float


def reach(state: dict[str, Any], is_embedding: bool) -> float:
    """The bound on a direction. Initial weights count as a fifth to all of the size that PyTorch would draw."""
    if is_embedding:
        return EMBEDDING
    if "input_axis" not in state:
        return OTHER
    default: float = (3 * len(state["factors"][state["input_axis"]])) ** -0.5
    return MATRIX * min(max(float(state["initial_size"]), default / 5), default)


def bound(shared: dict[str, Any], layers: Sequence[Proposal], slope: float) -> tuple[list[float], float]:
    """A multiplier for each layer's direction, and one for all of them.

    Args:
        shared: The optimizer's state, which is updated.
        layers: The directions.
        slope: The product of this gradient with the previous step's multiplied directions.
    """
    constraint, unit, rate = shared["norm_constraint"], shared["loss_unit"], max(layer.rate for layer in layers)
    automatic = constraint == "auto"
    is_warming_up = automatic and rate > shared["rate"]  # steps fall short on purpose
    if constraint is not None and shared["squared_norm"] > 0:
        # On a fresh batch, only signal leaves a slope. If much of it is left, a bound held the step back.
        was_held = shared["clip_factor"] < 1 or (automatic and shared["widening"] < MOST)
        remaining = min(max(slope / shared["squared_norm"] - 0.1, -1.0), float(was_held and not is_warming_up))
        shared["widening"] = max(1.0, shared["widening"] * 1.5**remaining)
        if automatic:  # a slope well below zero shows that the step overshot
            overshoot = min(max(slope / shared["squared_norm"] + OVERSHOOT, -1.0), 0.25)
            shared["caution"] = min(max(shared["caution"] * 1.5**overshoot, 0.01), 1.0)
    widening = shared["widening"]

    def widened(rate: float) -> float:
        return float(widening * FULL_RATE / max(rate, FULL_RATE))

    most, multipliers = 1.0, [1.0] * len(layers)
    if automatic:
        most, constraint, widening_of_all = min(widening, MOST), OUTPUT, widened(rate)
        multipliers = [min(most, widened(layer.rate) * _room(layer, unit)) for layer in layers]
    else:
        widening_of_all = widening
    total = sum(each**2 * layer.squared_norm for each, layer in zip(multipliers, layers))
    clip = 1.0 if constraint is None else min(1.0, _ratio(constraint * widening_of_all * unit**0.5, total**0.5))
    kept = sum(each * layer.squared_norm for each, layer in zip(multipliers, layers))
    fraction = min(1.0, _ratio(kept, sum(most * layer.squared_norm for layer in layers)))
    shared.update(squared_norm=kept, clip_factor=clip * fraction, rate=rate)
    return multipliers, clip * shared["caution"]


def _room(layer: Proposal, unit: float) -> float:
    """How many times the direction fits into the layer's two bounds."""
    return min(_ratio(layer.reach, layer.size), _ratio(LAYER_OUTPUT * unit**0.5, layer.squared_norm**0.5))


def _ratio(limit: float, value: float) -> float:
    return limit / value if value > 0 else math.inf
