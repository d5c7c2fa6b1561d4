"""From a sample's share of a mean to its own loss: the one that it would have in a batch of its own."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from backjac import _torch
from backjac.blocks.algebra import wide_dtype, widened
from backjac.engine import Linearization, Objective, map_tensors, tensors_in
from backjac.engine.backward.roots import owners_at
from backjac.engine.graph.steps import Step
from backjac.engine.samples.coordinates import layout_of
from backjac.operators._reduction import Forward

_SLACK = 0.05  #: above the rounding of bfloat16, and far below what a loss gives that was cut in the wrong places


def scales_under_mean(batch: Forward, lossfunc: Callable[..., Tensor], axis: int) -> Tensor:
    """``[N]``: each sample's own loss over its share of the batch's. It is 0 for a sample that does not count.

    That is N if all samples count equally, but padding, masks and class weights give each a denominator of its own.
    PyTorch's means show these in the graph. A division by some number does not, so the loss is then run on each sample.
    """
    objective, outputs = batch.objective, list(batch.objective.outputs)
    steps = Linearization(objective.roots, outputs, stop=outputs).graph.steps
    scalars = [step for step in steps if step.operands and step.layouts[0].shape.numel() == 1]
    means = [s for s in scalars if s.kind == "Mean" or _torch.option(s.node, "reduction", None) == _torch.MEAN]
    scales = _common([_scales_of(step, objective) for step in means])
    divisions = [step for step in scalars if step.kind == "Div"]
    if batch.loss.isnan() and any(_torch.option(step.node, "other") == 0 for step in divisions):  # a mean over nothing
        return batch.loss.new_zeros(objective.samples)
    if scales is None or divisions:
        measured = _measured(batch, lossfunc, axis)
        scales = scales if measured is None else measured
    if scales is None:
        raise ValueError(
            "Cannot tell each sample's own loss from this mean: its graph does not show how much each sample counts, "
            "and lossfunc does not work on one sample's slice of the output and of y. Write the loss as a sum of the "
            "samples' own losses."
        )
    return scales


def _common(candidates: list[Tensor | None]) -> Tensor | None:
    if not candidates or (first := candidates[0]) is None:
        return None
    return first if all(other is not None and torch.allclose(first, other) for other in candidates[1:]) else None


def _scales_of(mean: Step, objective: Objective) -> Tensor | None:
    """The denominator of one mean over each sample's part of it, or None if the samples of its terms are unclear."""
    edge = next(edge for edge in mean.node.next_functions if edge[0] is not None)
    owners, (shape, dtype, device) = owners_at(edge, objective, True), layout_of(edge)
    counts = torch.zeros(objective.samples, dtype=wide_dtype(dtype), device=device)
    if mean.kind.startswith("NllLoss"):
        target, weight = (_torch.saved(mean.node, name) for name in ("target", "weight"))
        is_label = target != _torch.option(mean.node, "ignore_index")
        weights = (is_label if weight is None else weight[target * is_label] * is_label).to(counts.dtype)
        weights = weights.reshape(target.shape[:1].numel(), -1).sum(1)
    elif owners.ids is None:
        return counts + objective.samples
    else:
        weights = counts.new_ones(shape.numel())
    rows = owners.of_rows(len(weights), shape.numel())
    if rows is None or ((owner := rows.each([len(weights)], device)) < 0)[weights != 0].any():
        return None
    counts.index_add_(0, owner.clamp_min(0), weights)
    return (counts.sum() / counts).where(counts != 0, 0)


def _measured(batch: Forward, lossfunc: Callable[..., Tensor], axis: int) -> Tensor | None:
    """Compare the two gradients by the outputs. None unless they are multiples of each other."""
    objective = batch.objective
    returned = {_torch.edge_of(tensor): tensor for tensor in tensors_in(batch.output) if tensor.requires_grad}
    if any(edge not in returned or owners.ids is not None for edge, owners in objective.owners.items()):
        return None
    outputs = [returned[edge] for edge in objective.outputs]
    stacks = zip(outputs, objective.gradients(list(objective.outputs)))
    shares = [torch.zeros_like(output) if stack is None else stack[0] for output, stack in stacks]

    def cut(tensor: Tensor, sample: int) -> Tensor:
        axes = (each for each in (axis, 0) if -tensor.dim() <= each < tensor.dim())
        found = next((each for each in axes if tensor.shape[each] == objective.samples), None)
        return tensor.detach() if found is None else tensor.detach().narrow(found, sample, 1)

    @torch.enable_grad()
    def compare(sample: int) -> Tensor:
        leaves = {output: cut(output, sample).clone().requires_grad_() for output in outputs}
        output = map_tensors(lambda t: leaves[t].clone() if t in leaves else cut(t, sample), batch.output)
        loss = lossfunc(output, map_tensors(lambda t: cut(t, sample).clone(), batch.y))
        own = torch.cat([g.flatten() for g in torch.autograd.grad(loss, [*leaves.values()], materialize_grads=True)])
        share = torch.cat([cut(each, sample).flatten() for each in shares])
        own, share = widened(own), widened(share)
        size, share_size = own.abs().sum(), share.abs().sum()
        scale = (size / share_size).where(share_size != 0, 0)  # Alone, a sample with an empty mask has the loss 0 / 0.
        return torch.stack([scale, size, (own - scale * share).abs().sum()])

    try:
        scales, sizes, errors = torch.stack([compare(sample) for sample in range(objective.samples)], 1)
    except (RuntimeError, ValueError, IndexError):  # it reads a loss from the model, or its targets cannot be cut
        return None
    return scales if errors.nansum() <= _SLACK * sizes.nansum() else None
