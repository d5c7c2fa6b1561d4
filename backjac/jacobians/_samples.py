"""The Jacobian of each sample's output by its own input, whoever ran the forward pass."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Literal, get_args

from torch import Tensor

from backjac.engine import Linearization, SampleIndex, SampleJacobian, batch_among
from backjac.errors import UnsupportedError
from backjac.jacobians._checks import require_real, require_same_batch, require_used
from backjac.jacobians._columns import Entries, Outputs, Sweeps, allocate

Mode = Literal["auto", "forward", "reverse"]


def in_mode(mode: Mode, forward: Callable[[], None], reverse: Callable[[], None], forward_is_cheaper: bool) -> None:
    """Fill a result in one of the two ways."""
    if mode not in get_args(Mode):
        raise ValueError(f"mode must be one of {get_args(Mode)}, but got {mode!r}.")
    if mode == "forward":
        return forward()
    if mode == "auto" and forward_is_cheaper:
        with contextlib.suppress(UnsupportedError):  # from an operation whose backward pass has no derivative
            return forward()
    return reverse()


class InputJacobian:
    """J_n = d output[n] / d input[n]. Building it proves that the samples are independent, for both directions.

    Attributes:
        chosen: The entries of the output that are asked for.
    """

    def __init__(
        self,
        output: Tensor,
        input: Tensor,
        sweeps: Sweeps,
        outputs: Outputs,
        allow_unused: bool,
        given: Sequence[Tensor] = (),
    ) -> None:
        require_real(output, "The output")
        require_real(input, "The input")
        require_same_batch(output, input)
        self.output, self.input, self.sweeps = output, input, sweeps
        self.reverse = SampleJacobian(
            [(output, SampleIndex.along(output.shape, 0))],
            {},
            [(input, SampleIndex.along(input.shape, 0))],
            batch_among(given, len(output)),
            plain=sweeps.create_graph,
        )
        require_used(self.reverse.graph.roots[0] is not None, output, input, allow_unused)
        sweeps.check(self.reverse.graph)
        self.chosen = Entries(output, True, outputs)

    @functools.cached_property
    def _forward(self) -> Linearization:
        return Linearization([self.output], [self.input], plain=True)

    def vjp(self, stack: Tensor) -> Tensor | None:
        """``[V, N, *out] -> [V, N, *in]``."""
        return self.reverse.vjp([stack])[0]

    def jvp(self, stack: Tensor) -> Tensor | None:
        """``[V, N, *in] -> [V, N, K]``, for the chosen entries."""
        pushed = self._forward.jvp([stack])[0]
        return None if pushed is None else self.chosen.pick(pushed)

    def dense(self, mode: Mode) -> Tensor:
        """``[N, *chosen, *in]``."""
        samples, chosen, inputs = len(self.input), self.chosen, Entries(self.input, True)
        shape, step = [samples, *chosen.shape, *inputs.shape], self.reverse.chunk_size
        remedy = "Ask for fewer entries with outputs=, or for products with backjac.vjp or backjac.jvp."
        (result,) = allocate([shape], [self.input], f"A Jacobian of shape {shape}", remedy)

        def forward() -> None:
            columns = result.view(samples, len(chosen), len(inputs)).movedim(2, 0)
            self.sweeps.fill(columns, self.jvp, inputs.basis, step)

        def reverse() -> None:
            rows = result.view(samples, len(chosen), *inputs.shape).movedim(1, 0)
            self.sweeps.fill(rows, self.vjp, chosen.basis, step)

        in_mode(mode, forward, reverse, len(inputs) < len(chosen))
        return result
