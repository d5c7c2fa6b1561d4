"""Jacobians and Hessians of a forward pass that has already run. Its graph stays usable, and no ``.grad`` changes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from backjac import _progress
from backjac.engine import Linearization, SecondDerivative, columns_per_chunk
from backjac.jacobians._checks import require_real, require_used
from backjac.jacobians._columns import Entries, Outputs, Sweeps, allocate, write
from backjac.jacobians._samples import InputJacobian, Mode, in_mode


def batch_jacobian(
    output: Tensor,
    input: Tensor,
    *,
    outputs: Outputs = None,
    mode: Mode = "auto",
    allow_unused: bool = False,
    create_graph: bool = False,
    chunk_size: int | None = None,
    progress: bool | None = None,
) -> Tensor:
    """The Jacobian of each sample's output by its input: ``J[n] = d output[n] / d input[n]``.

    ``output`` is ``[N, *out]``. ``input`` is ``[N, *in]``: a leaf, or an intermediate activation. The other arguments
    are those of `input_jacobian`.

    Returns:
        ``[N, *out, *in]``.
    """
    sweeps = Sweeps("batch_jacobian", chunk_size, create_graph, progress)
    with sweeps.running():
        return InputJacobian(output, input, sweeps, outputs, allow_unused).dense(mode)


def jacobian(
    output: Tensor,
    input: Tensor | Iterable[Tensor],
    *,
    outputs: Outputs = None,
    mode: Mode = "auto",
    allow_unused: bool = False,
    create_graph: bool = False,
    chunk_size: int | None = None,
    progress: bool | None = None,
) -> Any:
    """The Jacobian of every entry of ``output`` by every entry of ``input``, with no notion of samples.

    ``outputs`` are indices into the whole flattened output. The other arguments are those of `input_jacobian`.

    Returns:
        ``[*output.shape, *input.shape]``, or a tuple of these for several inputs.
    """
    sweeps, inputs = Sweeps("jacobian", chunk_size, create_graph, progress), _listed(input)
    require_real(output, "The output")
    with sweeps.running():
        linearization = Linearization([output], inputs, plain=create_graph)
        _check(linearization, output, inputs, allow_unused)
        sweeps.check(linearization.graph)
        chosen = Entries(output, False, outputs)
        remedy = "Ask for fewer entries with outputs=, or use backjac.batch_jacobian if the samples are independent."
        results = allocate([[*chosen.shape, *each.shape] for each in inputs], inputs, "The Jacobian", remedy)
        in_mode(
            mode,
            lambda: _fill_columns(results, Linearization([output], inputs, plain=True), chosen, inputs, sweeps),
            lambda: _fill_rows(results, linearization, chosen, inputs, sweeps),
            sum(each.numel() for each in inputs) < len(chosen),
        )
    return results[0] if isinstance(input, Tensor) else tuple(results)


def hessian(
    scalar: Tensor,
    input: Tensor | Iterable[Tensor],
    *,
    allow_unused: bool = False,
    create_graph: bool = False,
    chunk_size: int | None = None,
    progress: bool | None = None,
) -> Any:
    """The second derivatives of ``scalar``, a tensor with one entry. The options are those of `input_jacobian`.

    Returns:
        ``[*input.shape, *input.shape]``. For several inputs, tuples in a tuple: ``H[i][j]`` is
        ``[*input[i].shape, *input[j].shape]``.
    """
    sweeps, inputs = Sweeps("hessian", chunk_size, create_graph, progress), _listed(input)
    require_real(scalar, "The output")
    if scalar.numel() != 1:
        raise ValueError(
            f"hessian takes a scalar, but got the shape {list(scalar.shape)}. Sum it, or use backjac.batch_hessian."
        )
    with sweeps.running():
        second = SecondDerivative([scalar], [None], inputs, plain=create_graph)
        _check(second.first, scalar, inputs, allow_unused)
        shapes = [[*row.shape, *column.shape] for row in inputs for column in inputs]
        remedy = "Use products with it: backjac.operators.Hessian."
        results = allocate(shapes, inputs * len(inputs), "The Hessian", remedy)
        rows = [tuple(results[start : start + len(inputs)]) for start in range(0, len(results), len(inputs))]
        second.seed([torch.ones_like(scalar)])
        for row, each, gradient in zip(rows, inputs, second.gradients):
            _fill_rows(row, Linearization([gradient], inputs, plain=create_graph), Entries(each, False), inputs, sweeps)
    return rows[0][0] if isinstance(input, Tensor) else tuple(rows)


def batch_hessian(
    output: Tensor,
    input: Tensor,
    *,
    outputs: Outputs = None,
    allow_unused: bool = False,
    create_graph: bool = False,
    chunk_size: int | None = None,
    progress: bool | None = None,
) -> Tensor:
    """The second derivatives of each sample's output by its input: ``H[n] = d² output[n] / d input[n]²``.

    ``output`` is ``[N]`` or ``[N, *out]``, and ``input`` is ``[N, *in]``. The other arguments are those of
    `input_jacobian`.

    Returns:
        ``[N, *out, *in, *in]``.
    """
    sweeps = Sweeps("batch_hessian", chunk_size, create_graph, progress)
    with sweeps.running():
        chosen = InputJacobian(output, input, sweeps, outputs, allow_unused).chosen
        entries = Entries(input, True)
        second = SecondDerivative([output], [None], [input], plain=create_graph)
        shape = [len(input), *chosen.shape, *entries.shape, *entries.shape]
        (result,) = allocate([shape], [input], f"A Hessian of shape {shape}", "Ask for fewer entries with outputs=.")
        inner = replace(sweeps, progress=len(chosen) == 1 and progress)
        for entry in _progress.progress(range(len(chosen)), len(chosen) > 1 and progress, sweeps.name):
            second.seed([chosen.basis(slice(entry, entry + 1))[0]])
            product = second.whole
            for columns in inner.chunks(len(entries), columns_per_chunk(product.graph)):
                rows = result.view(len(input), len(chosen), len(entries), *entries.shape)[:, entry, columns]
                write(rows.transpose(0, 1), product.vjp([entries.basis(columns)])[0])
        return result


def _listed(input: Tensor | Iterable[Tensor]) -> list[Tensor]:
    inputs = list(input) if isinstance(input, Iterable) and not isinstance(input, Tensor) else [input]
    if not inputs:
        raise ValueError("There are no inputs to differentiate by. Pass at least one tensor.")
    for each in inputs:
        require_real(each, "The input")
    return inputs


def _check(linearization: Linearization, output: Tensor, inputs: Sequence[Tensor], allow_unused: bool) -> None:
    for position, (target, input) in enumerate(zip(linearization.graph.targets, inputs)):
        what = f"Input {position}" if len(inputs) > 1 else "The input"
        require_used(target is not None, output, input, allow_unused, what)
    linearization.graph.check_intact()


def _fill_rows(
    results: Sequence[Tensor], linearization: Linearization, chosen: Entries, inputs: Sequence[Tensor], sweeps: Sweeps
) -> None:
    for columns in sweeps.chunks(len(chosen), columns_per_chunk(linearization.graph)):
        for result, input, stack in zip(results, inputs, linearization.vjp([chosen.basis(columns)])):
            write(result.view(len(chosen), *input.shape)[columns], stack)


def _fill_columns(
    results: Sequence[Tensor], linearization: Linearization, chosen: Entries, inputs: Sequence[Tensor], sweeps: Sweeps
) -> None:
    for position, (result, input) in enumerate(zip(results, inputs)):
        entries = Entries(input, False)
        for columns in sweeps.chunks(len(entries), columns_per_chunk(linearization.graph)):
            (stack,) = linearization.jvp(
                [entries.basis(columns) if i == position else None for i in range(len(inputs))]
            )
            write(result.view(len(chosen), len(entries))[:, columns].mT, None if stack is None else chosen.pick(stack))
