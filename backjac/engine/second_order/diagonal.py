"""The exact diagonal of the Hessian. Each parameter takes the cheapest of three ways that holds for it.

1. Under linear and entrywise steps alone, the Hessian is the GGN plus one Jᵀ diag(r) J for each curved step, where r
   is its second derivative times its output's gradient. Each is swept as signed columns.
2. If a layer's output z is linear in the parameter, its block is Jᵀ (∇²loss by z) J: one Hessian product for each
   entry of one sample's z.
3. Otherwise it takes one Hessian product for each entry of the parameter.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from backjac._messages import warn, warn_of_passes
from backjac._torch import Edge, layout_of
from backjac.engine.backward.loss import LossCurvature
from backjac.engine.backward.objective import Objective
from backjac.engine.backward.roots import loss_roots, owners_at
from backjac.engine.graph.linearization import Linearization, columns_per_chunk
from backjac.engine.graph.second_derivative import SecondDerivative
from backjac.engine.graph.steps import Step
from backjac.engine.ops import Op
from backjac.engine.samples.coordinates import Coordinates
from backjac.engine.samples.jacobian import SampleJacobian
from backjac.engine.samples.probe import non_finite
from backjac.engine.samples.sample_index import SampleIndex
from backjac.engine.second_order.columns import polarised, unit_vectors
from backjac.engine.second_order.entries import diagonal_if_alone, diagonals_by_entries, diagonals_in_one_sweep
from backjac.engine.second_order.nonlinearities import Nonlinearities
from backjac.errors import SlowPathWarning

MANY_PRODUCTS = 10_000


class HessianDiagonal:
    """Computes the diagonal of the Hessian of an objective whose samples are independent.

    Args:
        objective: What is backpropagated.
        per_sample: Keep the samples apart, on axis 0, and leave out the weight penalties.
        chosen: The samples that count, if not all. The weight penalties are then left out too.
    """

    def __init__(self, objective: Objective, per_sample: bool, chosen: Sequence[int] | None = None) -> None:
        self._is_subset, everyone = chosen is not None, range(objective.samples)
        self._samples = everyone if chosen is None else [everyone[index] for index in chosen]
        self._objective, self._parameters, self._per_sample = objective, objective.parameters, per_sample
        loss = LossCurvature(objective, for_ggn=False)
        self._cut = {edge: owners_at(edge, objective, True) for edge in loss.cut}
        self._plan = (jacobian := objective.jacobian(True, self._cut)).plan
        self._roots, self._nonlinearities = loss_roots(objective, True, loss), Nonlinearities(jacobian)
        self._sums: dict[str, Tensor] = {}

    def compute(self) -> dict[Tensor, Tensor]:
        """The diagonal for each parameter: ``[*p.shape]`` or, per sample, ``[N, *p.shape]``."""
        layers, others = self._choose_ways()
        self._add_ggn(self._nonlinearities.plain)
        self._add_entrywise_steps(self._nonlinearities.smooth)
        self._add_layers(layers)
        self._add_entries(others)
        if not (self._per_sample or self._is_subset):
            self._add_penalties()
        leading = [len(self._samples)] * self._per_sample
        return {
            p: self._sums[name] if name in self._sums else p.new_zeros((*leading, *p.shape))
            for name, p in self._parameters.items()
        }

    def linearized(self, parameters: Sequence[Tensor]) -> Linearization:
        """A linearization whose ``vjp`` multiplies by the whole Hessian of the chosen samples' losses."""
        return self._hessian(parameters, self._samples).whole

    def _choose_ways(self) -> tuple[dict[Step, list[str]], list[str]]:
        """The parameters that take the second way, by layer, and those that take the third. Warns if that is slow."""
        samples, others = self._objective.samples, list(self._nonlinearities.others)
        costs = {
            name: p.numel() * (len(self._samples) if self._per_sample else 1) for name, p in self._parameters.items()
        }
        layers, products = {}, 0
        for step, names in self._nonlinearities.by_layer.items():
            size = layout_of(self._output(step)[0]).shape.numel() // samples
            if self._per_sample or size < sum(costs[name] for name in names):
                layers[step], products = names, products + size
            else:
                others += names
        products += sum(costs[name] for name in others)
        if products > MANY_PRODUCTS:
            example = max(others, key=costs.__getitem__) if others else next(iter(layers.values()))[0]
            message = (
                f"The exact Hessian diagonal takes {products:,} Hessian products here, since parameters such as "
                f"'{example}' lie under normalisation, attention or gating, or are used twice. That is right but slow. "
                "DiagHessianMC estimates it from a few products."
            )
            warn(message, SlowPathWarning)
        passes = sum(root.count for root in self._roots if self._nonlinearities.plain)
        passes += sum(step.layouts[0].shape.numel() // samples for step in self._nonlinearities.smooth)
        if products <= MANY_PRODUCTS:
            warn_of_passes("The exact Hessian diagonal", passes, "DiagHessianMC estimates it from a few")
        return layers, others

    def _add_ggn(self, names: Sequence[str]) -> None:
        for root in self._roots if names else ():
            jacobian = self._jacobian(root.owners, names)
            for start in range(0, root.count, size := jacobian.chunk_size):
                self._sweep(jacobian, list(root.columns(start, min(start + size, root.count)).values()), root.sign)

    def _add_entrywise_steps(self, steps: dict[Step, list[str]]) -> None:
        if not steps:
            return
        linear = Linearization(list(self._cut), [(step.node, 0) for step in steps], rules=False)
        for (step, names), gradient in zip(steps.items(), linear.vjp(self._objective.gradients(list(self._cut)))):
            ((slot, value),) = step.operands
            edge, owners = step.node.next_functions[slot], self._plan.owners[value.step][value.output]
            if gradient is None or (residual := second_derivative(step, slot, gradient)) is None:
                continue
            jacobian = self._jacobian({edge: owners}, names)
            coordinates = Coordinates(value.layout, owners)
            for sign in (1, -1):
                for columns in _diagonal_root(sign * coordinates.gather(residual)[0], jacobian.chunk_size):
                    self._sweep(jacobian, [coordinates.scatter(columns)], sign)

    def _add_layers(self, layers: dict[Step, list[str]]) -> None:
        if not layers:
            return
        outputs = dict(map(self._output, layers))
        by_outputs = self._hessian(list(outputs))
        for index, ((edge, owners), names) in enumerate(zip(outputs.items(), layers.values())):
            hessian = by_outputs.block(index)
            jacobian = self._jacobian({edge: owners}, names)
            coordinates = Coordinates(layout_of(edge), owners)
            like = coordinates.layout.placeholder().new_empty(0, dtype=coordinates.dtype)
            for _, units in unit_vectors(coordinates.size, columns_per_chunk(hessian.graph), like):
                (product,) = hessian.vjp([coordinates.scatter(units[:, None])])
                if product is None:
                    break
                for sign, columns in polarised(units[:, None], coordinates.gather(product)).items():
                    self._sweep(jacobian, [coordinates.scatter(columns)], sign)

    def _add_entries(self, names: Sequence[str]) -> None:
        parameters, rows = [self._parameters[name] for name in names], []
        sums = [[sample] for sample in self._samples] if self._per_sample else [self._samples]
        for samples in sums if names else ():
            hessian = self._hessian(parameters, samples if self._per_sample or self._is_subset else None)
            rows.append(diagonals_by_entries(hessian, parameters, columns_per_chunk(self._plan.graph)))
        for name, diagonals in zip(names, zip(*rows)):
            self._sums[name] = value = torch.stack(diagonals) if self._per_sample else diagonals[0]
            if (self._per_sample or self._is_subset) and not value.is_meta and not value.isfinite().all():
                raise non_finite(f"parameter '{name}', whose Hessian is taken one sample at a time")

    def _add_penalties(self) -> None:
        objective = self._objective
        penalized = {name: p for name, p in self._parameters.items() if p in objective.penalized}
        penalty = SecondDerivative(objective.roots, objective.grads, list(penalized.values()), objective.outputs)
        for index, (name, parameter) in enumerate(penalized.items()):
            diagonal = diagonal_if_alone(hessian := penalty.block(index), parameter)
            if diagonal is None and parameter.numel() > MANY_PRODUCTS:
                message = f"The penalty on '{name}' is no sum over entries, so each takes a Hessian product of its own."
                warn(message, SlowPathWarning)
            self._add(name, diagonals_in_one_sweep(hessian, [parameter])[0] if diagonal is None else diagonal, 1)

    def _hessian(self, inputs: Sequence[Tensor | Edge], samples: Sequence[int] | None = None) -> SecondDerivative:
        """The Hessian by ``inputs`` of the loss without penalties, or of the sum of these samples' losses."""
        seeds = list(self._loss_gradients)
        if samples is not None:  # an entry that belongs to no sample reads the last count, which is zero
            counts = torch.bincount(torch.tensor(samples, device="cpu"), minlength=self._objective.samples + 1)
            for index, (seed, owners) in enumerate(zip(seeds, self._cut.values())):
                if seed is not None:
                    weights = counts.to(seed.device)[owners.each(seed.shape, seed.device)]
                    with torch.enable_grad():
                        seeds[index] = seed.where(weights > 0, 0) * weights
        return SecondDerivative(list(self._cut), seeds, inputs)

    @functools.cached_property
    def _loss_gradients(self) -> list[Tensor | None]:
        return SecondDerivative(self._objective.roots, self._objective.grads, list(self._cut), self._cut).gradients

    def _output(self, step: Step) -> tuple[Edge, SampleIndex]:
        ((output, owners),) = self._plan.owners[step].items()
        return (step.node, output), owners

    def _jacobian(self, at: dict[Edge, SampleIndex], names: Sequence[str]) -> SampleJacobian:
        if len(names) == len(self._parameters) and at.keys() == self._cut.keys():
            return self._objective.jacobian(True, at)
        return SampleJacobian(list(at.items()), {name: self._parameters[name] for name in names})

    def _sweep(self, jacobian: SampleJacobian, stacks: Sequence[Tensor], sign: int) -> None:
        for name, block in jacobian.blocks(stacks):
            block = block.select(torch.tensor(self._samples, device=block.device)) if self._is_subset else block
            self._add(name, block.sample_squares() if self._per_sample else block.squares(), sign)

    def _add(self, name: str, value: Tensor, sign: int) -> None:
        self._sums[name] = self._sums[name].add_(value, alpha=sign) if name in self._sums else value.mul_(sign)


def second_derivative(step: Step, slot: int, gradient: Tensor) -> Tensor | None:
    """``[1, *shape]``: f''(x) times the gradient by f(x), for an entrywise f."""
    edge = step.node.next_functions[slot]
    with torch.enable_grad():
        pulled = Op(step).vjp({0: gradient}, [slot])[slot]
    return Linearization([pulled], [edge]).vjp([torch.ones_like(pulled)[None]])[0]


def _diagonal_root(diagonal: Tensor, chunk: int) -> Iterator[Tensor]:
    """Chunks ``[V, N, D]`` of a root of the positive part of each sample's diagonal.

    Column v holds each sample's v-th positive entry, so that the two signs together take about D columns, not 2 D.
    """
    absent, order = (diagonal <= 0).sort(stable=True)
    count = diagonal.shape[1] if diagonal.is_meta else int((~absent).sum(1).max())
    values = diagonal.gather(1, order).clamp(min=0).sqrt()
    for start in range(0, count, chunk):
        index, entries = (part.T[start : min(start + chunk, count)] for part in (order, values))
        yield diagonal.new_zeros(len(index), *diagonal.shape).scatter_(2, index[..., None], entries[..., None])
