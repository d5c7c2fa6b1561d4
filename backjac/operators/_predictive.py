"""The covariance J (A + damping)⁻¹ Jᵀ of each sample's outputs."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import einops
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from backjac._memory import require_room, working_bytes
from backjac._messages import differing, warn_of_passes
from backjac._random import RandomState
from backjac._trees import map_tensors, tensors_in
from backjac.blocks import KroneckerProduct, linear_maps
from backjac.blocks.cost import PANEL_CHUNKS, slices
from backjac.blocks.quadratic import add_quadratic_forms
from backjac.engine import SampleJacobian
from backjac.jacobians._columns import Sweeps
from backjac.jacobians._forward import ModelCall, chosen_parameters
from backjac.model import Model, Params, by_every_name, is_table, moved_to, require_repeatable

_FEWEST_COLUMNS = 8  # of a panel: their activations take about as much as the graph of a deep model holds anyway


class Prediction(NamedTuple):
    """A forward pass whose ``output`` has the samples first, and the zeros to add to.

    Those are ``[N, C]``, ``[N, C, C]`` or, between samples too, ``[N, C, N, C]``.
    """

    output: Tensor
    jacobian: SampleJacobian
    variance: Tensor

    def units(self, columns: Tensor) -> Tensor:
        """``[V, *output.shape]``: the unit vectors of these entries, in memory that all samples share."""
        units = self.output.new_zeros(len(columns), self.variance.shape[1]).scatter_(1, columns[:, None], 1)
        return units.view(len(columns), 1, *self.output.shape[1:]).expand(-1, *self.output.shape)

    def columns(self) -> Tensor:
        return torch.arange(self.variance.shape[1], device=self.output.device)


@contextlib.contextmanager
def predicted(
    function: Callable[..., Any],
    x: Any,
    params: Params,
    shapes: Mapping[str, torch.Size],
    axes: int,
    like: Tensor,
    checks: bool,
) -> Iterator[Prediction]:
    """Run the model, and leave it as it was. Its Jacobian is by ``params``, or by those named in ``shapes``.

    The variance has this number of ``axes``.
    """
    are_lists = isinstance(x, Mapping) and "input_ids" in x and not tensors_in(x)
    if are_lists or isinstance(x, DataLoader | Dataset) or is_table(x):
        raise TypeError(
            f"x must be one batch of tensors, but got {'lists of tokens' if are_lists else f'a {type(x).__name__}'}. "
            'Make one call for each batch of a DataLoader, or tokenize with padding=True, return_tensors="pt".'
        )
    model = Model(function)
    if params is None and model.module is None:  # the call shows which modules the function uses
        with RandomState([like.device]).borrowed(), model.untouched(), torch.no_grad():
            model(map_tensors(Tensor.clone, moved_to([like.device], x)))
    parameters = chosen_parameters(model, _by_name(model, list(shapes)) if params is None else params)
    if (found := [p.shape for p in parameters.values()]) != list(shapes.values()):
        raise ValueError(
            f"The operator is over other parameters than this model's: {differing(shapes, found)}. Pass the model, or "
            "the params=, that it was built from."
        )
    devices = model.devices(parameters.values())
    call = ModelCall(model, moved_to(devices, x))
    sweeps = Sweeps("predictive_variance", None, False, False)
    with call.by_parameters(dict(zip(shapes, parameters.values())), sweeps) as (output, jacobian):
        if checks:
            require_repeatable(output, call.output, devices)
        rows, columns = len(output), output.shape[1:].numel()
        shape = [rows, columns, rows, columns] if axes == 4 else [rows, columns, columns][:axes]
        remedy = "Pass diagonal=True, or fewer samples at a time."
        require_room(torch.Size(shape).numel() * like.element_size(), like.device, f"A variance of {shape}", remedy)
        warn_of_passes("predictive_variance", shape[1], "pass a function that picks the outputs you need")
        yield Prediction(output, jacobian, like.new_zeros(shape))


def _by_name(model: Model, names: list[str]) -> list[tuple[str, Tensor]]:
    """From the module or, for a function, from the only one among those that it has called which has them all."""
    candidates = model.modules() if model.module is None else [model.module]
    fitting = [table for table in map(by_every_name, candidates) if table.keys() >= set(names)]
    if len(fitting) != 1:
        raise ValueError(
            f"The operator is over parameters such as '{names[0]}', which cannot be found in this model by name. Pass "
            "the module that the operator was built from, or its parameters as params=, in the order of op.shapes."
        )
    return [(name, fitting[0][name]) for name in names]


def from_factors(prediction: Prediction, products: Mapping[str, tuple[KroneckerProduct, Tensor]]) -> None:
    """Fill in the variance, given each parameter's decomposed product and the inverses of its damped eigenvalues."""
    _, jacobian, variance = prediction

    def add(target: Tensor, columns: Tensor) -> Tensor:
        for name, block in jacobian.blocks([prediction.units(columns)]):
            add_quadratic_forms(target, block, *products[name])
        return target

    columns = prediction.columns()
    if variance.dim() == 4:
        for name, block in jacobian.blocks([prediction.units(columns)]):
            product, inverses = products[name]
            _require_jacobian(variance, block.shape.numel(), f"The Jacobian by '{name}'")
            rows = linear_maps.in_eigenbasis(block, product).mul_(inverses.sqrt()).flatten(1)
            variance += _by_sample(rows @ rows.mT, len(variance)).to(variance)
        return
    if variance.dim() == 2:  # Wider than the cache suggests, since each sweep rotates the layers' inputs again.
        for chunk in slices(len(columns), jacobian.chunk_size * PANEL_CHUNKS // 2 or 1):
            add(variance[:, chunk], columns[chunk])
        return
    # Two columns meet only within one sweep. If all are too many for that, every pair of panels gets a sweep.
    chunks = max(PANEL_CHUNKS, variance.nbytes // working_bytes(variance.device))
    width = max(_FEWEST_COLUMNS, jacobian.chunk_size * chunks)
    if len(columns) <= 2 * width:
        add(variance, columns)
        return
    for pair in map(torch.cat, itertools.combinations(torch.split(columns, width), 2)):
        variance[:, pair[:, None], pair] = add(variance.new_zeros(len(variance), len(pair), len(pair)), pair)


def from_solves(prediction: Prediction, solve: Callable[[Tensor], Tensor], sizes: Sequence[int]) -> None:
    """Fill in the variance, given ``[K, P] -> [K, P]`` for the inverse, and the size of each parameter."""
    _, jacobian, variance = prediction
    (samples, count), total = variance.shape[:2], sum(sizes)
    remedy = "Use Kronecker or Diagonal, or choose fewer parameters."
    require_room(3 * count * total * variance.element_size(), variance.device, "One sample's Jacobian", remedy)
    height = PANEL_CHUNKS * working_bytes(variance.device) // max(1, count * total * variance.element_size())
    if variance.dim() == 4:
        _require_jacobian(variance, total, "The Jacobian")
        height = samples
    for rows in slices(samples, max(1, height)):
        dense = variance.new_empty(count, rows.stop - rows.start, total)
        parts = dict(zip(jacobian.parameters, dense.split_with_sizes(list(sizes), 2)))
        for chunk in slices(count, jacobian.chunk_size):
            for name, block in jacobian.blocks([prediction.units(prediction.columns()[chunk])]):
                parts[name][chunk] = block.select(rows).dense().reshape(parts[name][chunk].shape)
        solved = solve(dense.flatten(0, 1)).view(dense.shape)
        if variance.dim() == 2:
            variance[rows] = torch.linalg.vecdot(dense, solved).mT
        elif variance.dim() == 4:
            forms = dense.flatten(0, 1) @ solved.flatten(0, 1).mT
            variance.copy_(_by_sample((forms + forms.mT) / 2, samples))
        else:
            forms = torch.einsum("vnp,wnp->nvw", dense, solved)
            variance[rows] = (forms + forms.mT) / 2


def _require_jacobian(variance: Tensor, entries: int, what: str) -> None:
    """Room for all samples' rows, between which a joint covariance is taken."""
    size = 2 * variance.shape[:2].numel() * entries * variance.element_size()
    require_room(size, variance.device, what, "Pass fewer samples at a time, or choose fewer parameters.")


def _by_sample(matrix: Tensor, samples: int) -> Tensor:
    """``[C * N, C * N] -> [N, C, N, C]``."""
    return einops.rearrange(matrix, "(c n) (d m) -> n c m d", n=samples, m=samples)
