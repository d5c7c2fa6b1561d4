"""From a sample's share of a mean to the loss that it has alone."""

from __future__ import annotations

import torch
from torch import Tensor

from backjac._trees import map_tensors
from backjac.blocks.algebra import widened
from backjac.engine import divisors, shares_of_means
from backjac.model.batches import Rows, rows_of
from backjac.model.calls import Model
from backjac.model.forward import Forward
from backjac.model.reduction import LossReduction, gradient_size

_CUT_SLACK = 0.05  #: above the rounding of bfloat16, and far below what a loss gives that was cut in the wrong places


def own_scales(model: Model, reduction: LossReduction, batch: Forward) -> Tensor | None:
    """``[N]``: each sample's own loss over its share of the batch's, or 0 if it does not count. None for a sum.

    That is N if all samples count equally, but padding, masks and class weights give each a denominator of its own.
    PyTorch's means show these in the graph. A division does not, so the loss is then run on each sample.
    """
    if reduction.is_mean is None:
        reduction.denominator(batch)
    if reduction.is_mean is False:
        return None
    if batch.is_empty_mean:
        return batch.loss.new_zeros(batch.objective.samples)
    shares = shares_of_means(batch.objective)
    means = {node: share for node, share in shares.items() if share is not None}
    shown = list(means.values())
    agree = bool(shown) and all(torch.allclose(shown[0], other) for other in shown[1:])
    agree = agree and not gradient_size(batch.objective, past=means)  # a further term has a denominator of its own
    if agree and len(shown) == len(shares):
        return shown[0]
    found = divisors(batch.objective)
    failure = None
    try:
        if (measured := _measured(model, batch)) is not None:
            return measured
    except (RuntimeError, ValueError, IndexError) as error:  # it reads the model's loss, or targets cannot be cut
        failure = error
    if agree and len(shown) == sum(each.is_mean for each in found) and not any(each.is_tensor for each in found):
        return shown[0]  # the other divisors are numbers, such as the steps of gradient accumulation
    raise ValueError(
        "Cannot tell each sample's own loss from this mean: its graph does not show how much each sample counts, "
        "and lossfunc does not work on one sample's slice of the output and of y. Write the loss as a sum of the "
        "samples' own losses."
    ) from failure


def _measured(model: Model, batch: Forward) -> Tensor | None:
    """`own_scales`, from the two gradients by the outputs. None unless they are multiples of each other."""
    objective, returned = batch.objective, batch.returned
    rows = batch.rows(model) if objective.samples > 1 else Rows(1)
    if any(edge not in returned or owners.ids is not None for edge, owners in objective.owners.items()):
        return None
    outputs = [returned[edge] for edge in objective.owners]
    stacks = zip(outputs, objective.gradients(list(objective.owners)))
    shares = [torch.zeros_like(output) if stack is None else stack[0] for output, stack in stacks]

    @torch.enable_grad()
    def compare(sample: int) -> Tensor:
        def cut(tensor: Tensor) -> Tensor:
            return rows_of(tensor.detach(), rows.axis_of(tensor), range(sample, sample + 1)).clone()

        leaves = {output: cut(output).requires_grad_() for output in outputs}
        output = map_tensors(lambda t: leaves[t].clone() if t in leaves else cut(t), batch.output)
        loss = model.loss(output, map_tensors(cut, batch.y))
        grads = torch.autograd.grad(loss, [*leaves.values()], materialize_grads=True)
        own, share = (widened(torch.cat([t.flatten() for t in each])) for each in (grads, map(cut, shares)))
        size, share_size = own.abs().sum(), share.abs().sum()
        scale = (size / share_size).where(share_size != 0, 0)  # Alone, an empty mask gives the loss 0 / 0.
        return torch.stack([scale, size, (own - scale * share).abs().sum()])

    scales, sizes, errors = torch.stack([compare(sample) for sample in range(objective.samples)], 1)
    return scales if errors.nansum() <= _CUT_SLACK * sizes.nansum() else None
