"""The Jacobian of each sample's output by its own input, whoever ran the forward pass."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Literal, get_args

from torch import Tensor

from backjac._checks import check_choice
from backjac._torch import Layout
from backjac.engine import (
    NOBODY,
    Linearization,
    SampleIndex,
    SampleJacobian,
    batch_size,
    columns_per_chunk,
    probe,
)
from backjac.errors import BatchError, CoupledSamplesError, UnsupportedError
from backjac.jacobians._checks import require_real, require_same_batch, require_used
from backjac.jacobians._columns import Entries, Outputs, Sweeps, allocate

Mode = Literal["auto", "forward", "reverse"]


def in_mode(mode: Mode, forward: Callable[[], None], reverse: Callable[[], None], forward_is_cheaper: bool) -> None:
    """Call ``forward`` or ``reverse``, as ``mode`` says. "auto" takes the cheaper, or reverse if forward is refused."""
    check_choice("mode", mode, get_args(Mode))
    if mode == "forward":
        return forward()
    if mode == "auto" and forward_is_cheaper:
        with contextlib.suppress(UnsupportedError):  # from an operation whose backward pass has no derivative
            return forward()
    return reverse()


class InputJacobian:
    """J_n = d output[n] / d input[n]. The constructor raises unless the samples are independent.

    Args:
        ragged: A sample may have any rows of the input, as a graph has its nodes. Each must affect one sample only.

    Attributes:
        chosen: The entries of the output that are asked for.
        chunk_size: The default number of columns in one sweep.
    """

    def __init__(
        self,
        output: Tensor,
        input: Tensor,
        sweeps: Sweeps,
        outputs: Outputs,
        allow_unused: bool,
        ragged: bool = False,
    ) -> None:
        require_real(output, "The output")
        require_real(input, "The input")
        self.output, self.input, self.sweeps, self._is_ragged = output, input, sweeps, ragged
        self._reverse: Linearization | SampleJacobian
        if ragged:
            self._reverse = Linearization([output], [input], plain=sweeps.create_graph)
            _require_one_sample_per_row(output, input)
        else:
            require_same_batch(output, input)
            roots, targets = ([(tensor, SampleIndex.along(tensor.shape, 0))] for tensor in (output, input))
            self._reverse = SampleJacobian(roots, {}, targets, plain=sweeps.create_graph)
        require_used(self._reverse.graph.roots[0] is not None, output, input, allow_unused)
        sweeps.check(self._reverse.graph)
        self.chosen = Entries(output, True, outputs)
        self.chunk_size = columns_per_chunk(self._reverse.graph)

    @functools.cached_property
    def _forward(self) -> Linearization:
        return Linearization([self.output], [self.input], plain=True)

    def vjp(self, stack: Tensor) -> Tensor | None:
        """``[V, N, *out] -> [V, N, *in]``: Jᵀ u, or None for zeros."""
        return self._reverse.vjp([stack])[0]

    def jvp(self, stack: Tensor) -> Tensor | None:
        """``[V, N, *in] -> [V, N, K]``: the chosen entries of J v, or None for zeros."""
        pushed = self._forward.jvp([stack])[0]
        return None if pushed is None else self.chosen.pick(pushed)

    def dense(self, mode: Mode) -> Tensor:
        """``[N, *chosen, *in]``: the Jacobian itself."""
        samples, chosen, inputs = len(self.input), self.chosen, Entries(self.input, True)
        shape, step = [samples, *chosen.shape, *inputs.shape], self.chunk_size
        remedy = "Ask for fewer entries with outputs=, or for products with backjac.vjp or backjac.jvp."
        (result,) = allocate([shape], [self.input], f"A Jacobian of shape {shape}", remedy)

        def forward() -> None:
            if self._is_ragged:
                raise UnsupportedError('mode="forward" needs one input row for each sample. Leave out mode=.')
            columns = result.view(samples, len(chosen), len(inputs)).movedim(2, 0)
            self.sweeps.fill(columns, self.jvp, inputs.basis, step)

        def reverse() -> None:
            rows = result.view(samples, len(chosen), *inputs.shape).movedim(1, 0)
            self.sweeps.fill(rows, self.vjp, chosen.basis, step)

        in_mode(mode, forward, reverse, len(inputs) < len(chosen))
        return result


def _require_one_sample_per_row(output: Tensor, input: Tensor) -> None:
    owners = SampleIndex.along(output.shape, 0)
    samples = batch_size([owners])
    linear = Linearization([output], [input])
    if samples == 1 or linear.graph.roots[0] is None or not input.numel():
        return

    def vjp(stacks: dict[int, Tensor]) -> dict[int, Tensor]:
        (stack,) = linear.vjp([stacks[0]])
        return {0: input.new_zeros(2, *input.shape) if stack is None else stack}

    found = probe(vjp, {0: (owners, Layout(output.shape, output.dtype, output.device))}, lambda: "the model")[0]
    owner = None if found is None else found.each(input.shape, input.device).reshape(len(input), -1)
    if owner is None or ((owner != owner.amax(1, keepdim=True)) & (owner != NOBODY)).any():
        raise (CoupledSamplesError if owner is None else BatchError)(
            f"The output has {samples} samples, and one of the {len(input)} rows of the input affects several of them. "
            "If the samples are on another axis, say so with batch_dim=. Pass what all samples share as a further "
            "argument, and remove operations across the batch."
        )
