"""Measuring Kronecker factors on a backward pass, with each bias folded into its weight's."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from backjac._owners import Owners
from backjac.blocks import Block, KroneckerSums, ZeroBlock
from backjac.blocks.algebra import widened
from backjac.blocks.kronecker_product import bordered
from backjac.engine import ExactRoot, Objective, Quantity, SampledRoot
from backjac.extensions.kronecker import require_factors
from backjac.optim._averages import average_in
from backjac.optim._base import State
from backjac.optim._sketches import RANK, WIDE, is_sketch, sketch


class Layer(NamedTuple):
    """The parameters that share one Kronecker product, seen as one matrix.

    Attributes:
        weight: The parameter in whose state the factors are kept.
        bias: The bias that is folded in, if any.
        axis: The axis of the matrix to which the bias is appended: that of the layer's inputs.
    """

    weight: Tensor
    bias: Tensor | None
    axis: int


def find_biases(model: nn.Module, parameters: Sequence[Tensor]) -> dict[Tensor, Tensor]:
    """The bias of each weight: the parameter of the same module that has "bias" for "weight" in its name."""
    free = set(parameters)
    biases: dict[Tensor, Tensor] = {}
    for module in model.modules():
        own = dict(module.named_parameters(recurse=False))
        for name, weight in own.items():
            bias = own.get(name.replace("weight", "bias"))
            if bias is None or not {weight, bias} <= free:
                continue
            if nn.parameter.is_lazy(weight) or (weight.dim() > 1 and bias.dim() == 1):
                free -= {weight, bias}
                biases[weight] = bias
    return biases


class Measured(NamedTuple):
    """One parameter's Kronecker sums and EKFAC squares, over the columns that have been swept so far."""

    sums: KroneckerSums
    squares: Tensor | None


class Factors(Quantity):
    """Kronecker factors and, where a parameter has an eigenbasis, the exact second moments in it.

    Attributes:
        loss_trace: The trace of the loss's Hessian in the model's outputs, in one part for each chunk of columns.
    """

    independent = False
    sees_all_uses = True

    def __init__(
        self,
        seed: SampledRoot | ExactRoot,
        states: Mapping[Tensor, State],
        biases: Mapping[Tensor, Tensor],
        max_size: int,
        may_sketch: bool,
        owners: Owners,
    ) -> None:
        """Only the parameters that are keys of ``states`` are measured."""
        self.seed = seed
        self.loss_trace: list[Tensor] = []
        self._states, self._biases, self._max_size, self._may_sketch = states, biases, max_size, may_sketch
        self._owners = owners

    def check(self, objective: Objective, columns: int) -> None:
        def rows(state: State, size: int) -> int:
            """The rows to allocate for a factor: its measurement and, unless they exist, its average and inverse."""
            height = RANK + 1 if self._is_sketched(state, size) else size
            return height * (1 if any(len(factor) - height in (0, 1) for factor in state.get("factors", ())) else 3)

        own = {p: functools.partial(rows, self._states[p]) for p in self._states if self._owners.owns(p)}
        trained = {p: each for p, each in own.items() if p.requires_grad and not nn.parameter.is_lazy(p)}
        require_factors(
            "KFAC's factors and their inverses", objective.models, trained, self._max_size, "max_factor_size"
        )

    def start(self, stacks: Iterable[Tensor | None]) -> None:
        self.loss_trace.extend(widened(stack).square().sum()[None] for stack in stacks if stack is not None)

    def reduce(self, parameter: Tensor, block: Block, previous: Measured | None) -> Measured | None:
        state = self._states.get(parameter)
        if state is None or isinstance(block, ZeroBlock) or not parameter.numel():
            return previous
        is_thin = any(self._is_sketched(state, size) for size in (*parameter.shape[:1], parameter.shape[1:].numel()))
        sums = block.kronecker("expand", self._max_size, previous.sums if previous else None, is_thin)
        squares = None
        if "bases" in state and _shapes(self._folded(parameter, sums)) == _shapes(state["factors"]):
            squares = block.eigenbasis_squares(state["bases"], bias="bias_axis" in state)
            if previous and previous.squares is not None:
                squares = squares + previous.squares
        return Measured(sums, squares)

    def summands(self, parameter: Tensor, measured: Measured) -> list[Tensor]:
        """``[counts, *factors, squares if any]``, in a form that adds up over batches.

        The input factor is a mean, so it comes multiplied by the count of its rows. The other counts are zero.
        """
        factors = self._folded(parameter, measured.sums)
        counts = factors[0].new_zeros(len(factors))
        if len(factors) == 2:
            axis = 0 if measured.sums.input_axis == 0 else 1  # with tied uses, the second factor is normalised
            rows = sum(product.rows for product in measured.sums.products.values())
            counts[axis] = rows + 1e-30  # it marks the axis even if the loss ignores all rows
            factors[axis] = factors[axis] * rows
        return [counts, *factors, *([] if measured.squares is None else [measured.squares])]

    def _folded(self, parameter: Tensor, sums: KroneckerSums) -> list[Tensor]:
        """The factors, with a constant 1 among the inputs if the parameter's bias acts as its weight."""
        product, bias = sums.product(), self._biases.get(parameter)
        folds = bias is not None and product.takes_bias(bias.numel())
        factors = []
        for axis, factor in enumerate(product.factors):
            border = product.input_mean if folds and axis == product.input_axis else None
            if factor.dim() == 2 and self._is_sketched(self._states[parameter], len(factor) + (border is not None)):
                factors.append(sketch(factor, border))
            else:
                factors.append(factor.to_dense() if border is None else bordered(factor.to_dense(), border))
        return factors

    def _is_sketched(self, state: State, size: int) -> bool:
        """Whether a factor of this size is sketched: a wide one is, until a step's rows make a dense one as cheap."""
        is_dense = any(factor.shape == (size, size) for factor in state.get("factors", ()))
        return self._may_sketch and size > max(WIDE, state.get("rows", 0) / 2) and not is_dense


def absorb(state: State, parameter: Tensor, summands: list[Tensor], excess: float, decay: float) -> bool:
    """Average summed `Factors.summands` into a parameter's state. Returns whether its factors start afresh.

    The terms that scale with the loss are divided by ``excess``: see `Measurement`.
    """
    counts, *rest = summands
    factors = [total / count.where(count > 0, excess) for count, total in zip(counts, rest)]
    afresh = _shapes(factors) != _shapes(state.get("factors", []))
    if afresh:
        drop_curvature(state)
        if math.prod(factor.shape[-1] for factor in factors) > parameter.numel():
            state["bias_axis"] = int(counts.argmax())
        if len(factors) == 2:
            state["input_axis"] = int(counts.argmax())
    if any(map(is_sketch, factors)):
        state["rows"] = float(counts.max())
    state["is_bfloat16"] = parameter.dtype == torch.bfloat16
    average_in(state, "factors", factors, decay)
    if len(rest) > len(counts):
        average_in(state, "moments", [rest[-1] / excess], decay)
    return afresh


def drop_curvature(state: State) -> None:
    """Delete the factors and all that was derived from them. The momentum and the records of the bounds stay."""
    for key in set(state) - {"mean", "mass", "direction", "update", "initial_size", "is_trained"}:
        del state[key]


def _shapes(tensors: Sequence[Tensor]) -> list[torch.Size]:
    """The tensors' shapes. A parameter's factors change theirs if it comes to be used in another way."""
    return [tensor.shape for tensor in tensors]
