"""`per_sample` and `penalty`: what users state about their own tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from backjac import _torch
from backjac._messages import shown
from backjac.engine.marks import PENALTY, Output, Statement, is_recording, keep_outputs, mark_tensor
from backjac.engine.samples.sample_index import SampleIndex


def per_sample(tensor: Tensor, ids: Tensor | Sequence[int] | None = None) -> Tensor:
    """State that ``tensor`` is the output: row n on axis 0 belongs to sample n, and what follows is the loss.

    Use the result in place of ``tensor``. It overrides the outputs of the extended modules below it, and several
    stated tensors add up sample by sample. Stated samples that depend on each other raise `CoupledSamplesError` in
    the backward pass.

    Args:
        tensor: ``[N, ...]`` or, with ``ids``, ``[rows, ...]``.
        ids: ``[rows]`` integers: row i belongs to sample ``ids[i]``, and N is ``ids.max() + 1``.

    Returns:
        A view with the same values.
    """
    if torch.compiler.is_compiling():  # a compiled graph has no place for a mark, so it has to end here
        return torch.compiler.disable(per_sample)(tensor, ids)  # type: ignore[no-any-return]
    if not isinstance(tensor, Tensor):
        raise TypeError(
            f"per_sample takes one tensor, but got a {type(tensor).__name__}. For a list with one tensor per sample, "
            "write per_sample(torch.cat(tensors), ids) with the sample of each row, or stack the samples' losses."
        )
    if not tensor.dim() or tensor.layout != torch.strided or tensor.is_nested:
        got = "a sparse or nested one. Make it dense" if tensor.dim() else "a scalar. Pass it before the sum or mean"
        raise ValueError(f"per_sample takes a dense tensor with its rows on axis 0, but got {got}.")
    owners = SampleIndex.along(tensor.shape, 0) if ids is None else _stated_rows(tensor, ids)
    if not (tensor.requires_grad and is_recording()):
        return tensor
    view, call = tensor.view_as(tensor), Statement(tensor)
    mark_tensor(view, Output(0, call, 0, owners))
    keep_outputs(call, view, [view])
    return view


def penalty(term: Tensor) -> Tensor:
    """State that ``term`` belongs to no sample. It reaches ``.grad``, and is left out of all per-sample results.

    A norm of the parameters needs no mark. A term that also reads a tensor without a gradient does, such as
    ``(fisher * (p - anchor) ** 2).sum()``, since that tensor could be data. So does a sum of parameters or of
    logarithms, which could be a part of each sample's likelihood.

    Returns:
        ``term`` itself or, for a parameter, a view of it. Add it to the loss.
    """
    if torch.compiler.is_compiling():
        return torch.compiler.disable(penalty)(term)  # type: ignore[no-any-return]
    if not isinstance(term, Tensor):
        raise TypeError(f"penalty takes one tensor, but got a {type(term).__name__}. Add up the terms first.")
    if term.requires_grad and is_recording():
        term = term if term.grad_fn is not None else term.view_as(term)  # the node of a leaf outlives the graph
        _torch.edge_of(term)[0].metadata[PENALTY] = True
    return term


def _stated_rows(tensor: Tensor, ids: Tensor | Sequence[int]) -> SampleIndex:
    try:
        index = torch.as_tensor(ids)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"ids must be a tensor or a list of integers, but got {shown(ids)}.") from error
    if index.shape != tensor.shape[:1]:
        raise ValueError(
            f"ids must name the sample of each of the tensor's {len(tensor)} rows, but has shape {list(index.shape)}."
        )
    if len(index) and (index.is_floating_point() or index.is_complex() or index.dtype == torch.bool):
        remedy = "For a mask, pass mask.nonzero()[:, 0]" if index.dtype == torch.bool else "Pass ids.long()"
        raise ValueError(f"ids must be integers, but has dtype {index.dtype}. {remedy}.")
    lowest, highest = torch.stack(index.long().aminmax()).tolist() if len(index) else (0, -1)
    if lowest < 0:
        raise ValueError(f"ids must not be negative, but holds {lowest}. Leave out the rows that belong to no sample.")
    if highest >= 2**31:
        raise ValueError(f"ids holds {highest}, which means as many samples. Pass ids.unique(return_inverse=True)[1].")
    return SampleIndex(highest + 1, math.prod(tensor.shape[1:]), index.to(tensor.device, torch.int64, copy=True))
