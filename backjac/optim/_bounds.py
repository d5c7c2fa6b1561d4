"""Bounds on the length of a preconditioned gradient. A step is ``lr`` times the bounded direction."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from backjac._owners import Owners
from backjac._shards import whole_tensor
from backjac._torch import foreach
from backjac.blocks.algebra import widened
from backjac.optim._base import Groups, Skip, State, Vectors
from backjac.optim._factors import Layer
from backjac.optim._kronecker import Natural
from backjac.optim._tensors import dot, joined
from backjac.optim._trained import is_matrix, is_trained

# K-FAC's bounds, for training from scratch. Each is a root mean square.
WEIGHTS = 1.3  # on a layer's weights, as a multiple of `_natural_size`
LAYER_OUTPUT = 0.2  # on what one layer changes the outputs by
OUTPUT = 0.5  # on what all layers change them by

# For fine-tuning. These shrink as 1 / sqrt(1 + step / SETTLING), or noise would pile up.
TRAINED = 0.2  # on a trained parameter, as a multiple of its size
SMALLEST_SIZE = 0.1  # of a trained vector: a bias near zero is no more delicate than another
TRAINED_OUTPUT = 0.8  # on what all trained layers change the outputs by, in equal shares
FIRST_TRUST, LEAST_TRUST = 0.25, 0.04  # the fraction of these bounds that holds. The next batches move it, up to 1
NEW = 5.0  # on new weights, as of a head or adapters: times the usual bound, over the fourth root of their number
NEW_OUTPUT = 0.5  # on what all new layers change the outputs by, in equal shares
SETTLING = 50

FULL_RATE = 0.2  # a higher lr does not lengthen a step that a bound holds
OVERSHOOT = 0.8  # steps shrink while more than this fraction of the slope comes back reversed
MOST = 4.0  # of the natural gradient, however far the bounds have widened


@dataclass
class EntryBound:
    """The `Bound` of `DiagonalNewton`: ``clamp(d / rho, -1, 1)``."""

    shared: State
    owners: Owners

    def __call__(self, directions: list[Tensor], groups: Groups, _: object) -> tuple[Sequence[Tensor], float]:
        foreach.div_(directions, [group["rho"] for group in groups.values()])
        foreach.clamp_min_(directions, -1.0)
        foreach.clamp_max_(directions, 1.0)
        counts = foreach.norm(foreach.trunc(directions), 1)
        self.shared["clipped"] = self.owners.ranks.sum([joined(counts).sum()])[0] / sum(p.numel() for p in groups)
        return directions, 1.0


class LayerBounds:
    """The `Bound` of `KFAC`: two per layer and one on the whole step, or only the last for a given ``norm_constraint``.

    On a mini-batch the natural gradient is mostly noise, and the noise is largest where the curvature is least. A bound
    on the change of the outputs does not see it, so the weights grow until attention and activations saturate. Hence
    each layer also has a bound on the change of its weights. Weights that have been trained get a far tighter one.
    What they can bear differs tenfold between models, so a factor, ``trust``, adapts it to the next batches' slopes.
    """

    def __init__(self, states: Mapping[Tensor, State], shared: State, owners: Owners) -> None:
        self._states, self._shared, self._owners = states, shared, owners

    def __call__(self, natural: Natural, groups: Groups, gradients: Vectors) -> tuple[Sequence[Tensor], float]:
        shared, layers, states = self._shared, natural.layers, [self._states[parameter] for parameter in groups]
        self._record_initial(layers)
        trusted = [shared["norm_constraint"] == "auto" and self._states[w].get("is_trained") for w, _, _ in layers]
        trained = {p for layer, is_trusted in zip(layers, trusted) if is_trusted for p in layer[:2]}
        earlier: tuple[list[tuple[Tensor, Tensor]], ...] = [], []
        for (parameter, gradient), state in zip(gradients.items(), states):
            if "direction" in state:
                earlier[parameter in trained].append((state["direction"], gradient))
        slopes = self._owners.ranks.sum([dot(pairs, natural.norms)[None] for pairs in earlier])
        *figures, new_slope, trained_slope = torch.cat([natural.norms, *slopes]).tolist()
        if not math.isfinite(sum(figures) + new_slope + trained_slope):
            raise Skip("the natural gradient is not finite. Raise the damping.")
        squares, norms = [max(square, 0.0) for square in figures[: len(layers)]], figures[len(layers) :]
        rates = [max([groups[p]["lr"] for p in layer[:2] if p in groups]) for layer in layers]
        self._adapt(new_slope, max(rates))
        # Would the new batch have liked the trained layers' step longer, or shorter?
        vote = (trained_slope > 0) - (trained_slope < 0)
        shared["trust"] = min(max(shared.get("trust", FIRST_TRUST) * 1.4**vote, LEAST_TRUST), 1.0)

        limit, widening, unit = shared["norm_constraint"], shared["widening"], shared["loss_unit"] ** 0.5
        most, multipliers = 1.0, [1.0] * len(layers)
        if limit == "auto":
            # A scheduler's starting rate counts, so that its decay shortens the steps however high that was.
            peaks = [max(rate, groups.get(layer.weight, {}).get("initial_lr", 0)) for layer, rate in zip(layers, rates)]
            widenings = [widening * FULL_RATE / max(peak, FULL_RATE) for peak in peaks]
            most, widening = min(widening, MOST), min(widenings)
            limit = None if shared.get("is_trained") else OUTPUT  # there the layers' shares add up to their bounds
            limits = self._limits(layers)
            multipliers = [
                min(most, wider * min(_ratio(on_weights, norm), _ratio(on_outputs * unit, square**0.5)))
                for (on_weights, on_outputs), square, norm, wider in zip(limits, squares, norms, widenings)
            ]
        total = sum([each**2 * square for each, square in zip(multipliers, squares)])
        clip = 1.0 if limit is None else min(1.0, _ratio(limit * widening * unit, total**0.5))
        kept = [each * square for each, square in zip(multipliers, squares)]
        shared["squared_norm"] = sum([each for each, is_trusted in zip(kept, trusted) if not is_trusted], 0.0)
        shared["clip_factor"] = clip * min(1.0, _ratio(sum(kept), most * sum(squares)))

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

    def _record_initial(self, layers: Sequence[Layer]) -> None:
        """Before a weight's first step, record its root mean square and whether it has been trained."""
        for weight in (layer.weight for layer in layers if "initial_size" not in self._states[layer.weight]):
            self._states[weight].update(
                initial_size=float(widened(whole_tensor(weight)).square().mean().sqrt()),
                is_trained=is_trained(weight) if is_matrix(weight) else self._shared.get("is_trained", False),
            )

    def _limits(self, layers: Sequence[Layer]) -> list[tuple[float, float]]:
        """For each layer, the bounds on the norm of its direction and on its change of the outputs."""
        shared, states, limits = self._shared, [self._states[layer.weight] for layer in layers], []
        trained = sum(state.get("is_trained", False) for state in states)
        new, settled = len(layers) - trained, (1 + shared["steps"] / SETTLING) ** -0.5
        for layer, state in zip(layers, states):
            if state.get("is_trained"):
                scale = settled * shared["trust"] / shared["widening"]  # distant targets must not widen these
                size = state["initial_size"] if is_matrix(layer.weight) else max(state["initial_size"], SMALLEST_SIZE)
                weights, outputs = TRAINED * size, TRAINED_OUTPUT / trained**0.5
            elif shared.get("is_trained"):
                scale, outputs = settled, NEW_OUTPUT / new**0.5
                weights = NEW / new**0.25 * WEIGHTS * _natural_size(layer.weight, state)
            else:
                scale, weights, outputs = 1.0, WEIGHTS * _natural_size(layer.weight, state), LAYER_OUTPUT
            entries = layer.weight.numel() + (0 if layer.bias is None else layer.bias.numel())
            limits.append((scale * weights * entries**0.5, scale * outputs))
        return limits


def _natural_size(weight: Tensor, state: State) -> float:
    """The scale of a random weight's entries: their initial size, within limits that the layer's inputs set.

    PyTorch would draw ``1 / sqrt(3 n)`` for n inputs. A weight that starts lower, or at zero, counts as half of that.
    The upper limit is ``1 / sqrt(3 E‖a‖²)``, with the inputs a as they were measured: random steps of that size
    change the layer's own outputs alike, be it a lookup or a layer with large inputs. A parameter with one factor
    counts as a layer with an input of 1 for each entry.
    """
    inputs = state["factors"][state["input_axis"]].shape[-1] if "input_axis" in state else max(weight.numel(), 1)
    least, most = (12 * inputs) ** -0.5, _ratio(1.0, (3 * state.get("input_power", inputs)) ** 0.5)
    return min(max(state["initial_size"], least), most)


def _ratio(limit: float, value: float) -> float:
    return limit / value if value > 0 else math.inf
