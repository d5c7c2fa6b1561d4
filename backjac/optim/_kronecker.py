"""K-FAC's curvature: one damped Kronecker product for each layer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from backjac.engine import ExactRoot, Likelihood, Results, SampledRoot
from backjac.errors import UnsupportedError
from backjac.optim._averages import average_in, is_due, is_due_under_bounds
from backjac.optim._base import Skip, State, Vectors
from backjac.optim._damping import cross_validate
from backjac.optim._factors import Factors, Layer, absorb, drop_curvature, find_biases
from backjac.optim._inverses import refresh
from backjac.optim._observing import Measurement
from backjac.optim._passes import has_gradient
from backjac.optim._ranks import Ranks, StateOwners, Sums
from backjac.optim._stacks import Stack, stacks_of
from backjac.optim._tensors import inner_products
from backjac.optim._trained import is_trained_model


class Natural(NamedTuple):
    """A natural gradient ``d = F⁻¹ v``.

    Attributes:
        directions: d, by parameter.
        layers: The L layers that F has a block for.
        norms: ``[2 L]``: each layer's ``dᵀFd``, and then each layer's ``‖d‖``.
    """

    directions: Vectors
    layers: list[Layer]
    norms: Tensor


class Kronecker:
    """The `Preconditioner` of `KFAC`."""

    def __init__(
        self,
        model: nn.Module,
        groups: Sequence[State],
        states: Mapping[Tensor, State],
        shared: State,
        owners: StateOwners,
    ) -> None:
        self._owners = owners
        self._model, self._groups, self._states, self._shared = model, groups, states, shared
        self._biases = find_biases(model, self._parameters())
        self._stacks: tuple[list[int], list[Stack]] | None = None  # for these parameters, until the curvature changes

    def is_due(self) -> bool:
        return self._is_due("factor_period")

    def quantity(self, generator: torch.Generator, likelihood: Likelihood | None) -> Factors:
        shared = self._shared
        is_exact = shared["fisher"] == "exact"
        seed = ExactRoot(likelihood) if is_exact else SampledRoot(shared["mc_samples"], generator, likelihood)
        states = {layer.weight: self._states[layer.weight] for layer in self._layers()}
        may_sketch = shared["damping"] is None and not shared["ekfac"]
        return Factors(seed, states, self._biases, shared["max_factor_size"], may_sketch, self._owners)

    def summands(self, quantity: Factors, results: Results) -> Sums:
        sums: Sums = {p: quantity.summands(p, measured) for p, measured in results.items() if measured}
        return {**sums, None: [torch.stack(quantity.loss_trace).sum(0)]} if sums else {}

    def average(self, measurement: Measurement) -> None:
        """Update the factors, and decompose them if it is time."""
        shared, (sums, loss, excess, ranks, is_empty) = self._shared, measurement
        if not shared["steps"]:  # a resumed state that lacks this entry counts as trained from scratch
            shared["is_trained"] = is_trained_model(self._model)
        if loss:
            average_in(shared, "loss_trace", [loss[0] / excess], shared["factor_decay"])
            # The trace shrinks as a classifier grows confident, so the unit follows it down only from afar.
            trace = float(shared["loss_trace"][0])
            shared["loss_unit"] = min(max(shared["loss_unit"], trace), 10 * trace)
        if sums and shared["damping"] is None:
            cross_validate([self._states[parameter] for parameter in sums], list(sums.values()), shared["widening"])
        afresh = [absorb(self._states[p], p, summands, excess, shared["factor_decay"]) for p, summands in sums.items()]
        if sums and shared["ekfac"]:
            self._stacks = None
        decomposes = self._is_stale() or (not is_empty and self._owners.any(any(afresh)))
        try:
            if decomposes:
                self._decompose(ranks)
        finally:  # also if the step is skipped
            if decomposes or not is_empty:
                self._owners.publish(self._states)

    def precondition(self, vectors: Vectors) -> Natural:
        key = list(map(id, vectors))
        if self._stacks is None or self._stacks[0] != key:
            layers = [layer for layer in self._own_layers() if layer.weight in vectors or layer.bias in vectors]
            self._stacks = key, stacks_of(layers, self._states)
        layers, directions, squared_norms, norms = [], {}, [], []
        device = next(iter(vectors)).device
        evens = self._shared["damping"] is None and not self._shared.get("is_trained")  # trained factors age slowly
        for stack in self._stacks[1]:
            matrices = stack.join(vectors)
            solved = stack.solve(matrices, self._shared["mean_eigenvalue"], evens)
            directions.update(stack.split(solved))
            layers += stack.layers
            squared_norms.append(inner_products(solved, matrices).to(device))
            norms.append(torch.linalg.vector_norm(solved, dim=(1, 2)).to(device))
        like = next(iter(vectors.values())).new_empty(0)
        directions = {p: directions[p] if self._owners.owns(p) else vector.clone() for p, vector in vectors.items()}
        return self._of_all_ranks(Natural(directions, layers, torch.cat([like, *squared_norms, *norms])))

    def _of_all_ranks(self, own: Natural) -> Natural:
        """Add the layers and norms of the other FSDP ranks to this rank's. The directions stay as they are."""
        if not self._owners.is_sharded:
            return own
        layers = self._layers()
        places = {layer.weight: place for place, layer in enumerate(layers)}
        parts = self._owners.ranks.gather(([places[layer.weight] for layer in own.layers], own.norms.cpu()))
        norms = torch.cat([figures.view(-1, len(held)) for held, figures in parts if held], 1).flatten()
        layers = [layers[place] for held, _ in parts for place in held]
        return own._replace(layers=layers, norms=norms.to(own.norms.device))

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self._groups for parameter in group["params"]]

    def _layers(self) -> list[Layer]:
        axes = {p: self._states[p].get("bias_axis") for p in self._parameters()}
        folded = {weight: bias for weight, bias in self._biases.items() if axes[weight] is not None}
        biases = set(folded.values())
        return [Layer(p, folded.get(p), axis or 0) for p, axis in axes.items() if p not in biases]

    def _own_layers(self) -> list[Layer]:
        return [layer for layer in self._layers() if self._owners.owns(layer.weight)]

    def _is_stale(self) -> bool:
        shared = self._shared
        wanted, used = shared["damping"], shared["inverted_damping"]
        fits = wanted == used or (wanted and used and used / 2 < wanted < 2 * used)
        return not fits or self._is_due("inverse_period")

    def _is_due(self, period: str) -> bool:
        shared = self._shared
        if not shared["measured"]:
            return True
        if shared[period] is None and shared["damping"] is None:
            return is_due_under_bounds(shared["steps"], shared.get("is_trained", False))
        return is_due(shared["steps"], shared[period])

    def _decompose(self, ranks: Ranks) -> None:
        shared, layers, self._stacks = self._shared, self._own_layers(), None
        for layer in layers:
            if layer.bias is not None:  # it had a factor of its own until its weight was first measured
                drop_curvature(self._states[layer.bias])
        states = [state for layer in layers if "factors" in (state := self._states[layer.weight])]
        if mean := refresh(states, shared["damping"], shared["ekfac"], ranks, self._owners):
            shared.update(mean_eigenvalue=mean, inverted_damping=shared["damping"], measured=True)
        elif not shared["measured"]:  # or else the earlier inverses serve
            if not (self._owners.any(bool(states)) and has_gradient(self._parameters(), self._owners)):
                raise Skip  # as for a batch whose labels are all ignored
            raise UnsupportedError(
                "KFAC cannot step: the loss has a slope, but has shown no curvature. L1 and hinge losses have none, "
                "nor has Huber's far from its targets. Use a smooth loss, pass likelihood=, or use DiagonalNewton."
            )
