"""Refusing samples that depend on each other where no gradient shows it. The planner refuses the rest."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from backjac.engine.backward.batch import STATE_THEM, Batch, are_equal, at_entries
from backjac.engine.samples.flows import Escape, Flow
from backjac.engine.samples.labelling import Labeller, batch_statistics
from backjac.engine.samples.labels import Mixer, Mixing
from backjac.engine.samples.plan import Plan
from backjac.errors import CoupledSamplesError


def require_followed(batch: Batch, plan: Callable[[], Plan]) -> None:
    """Raise unless each sample's outputs were computed from its own row of the input alone."""
    if not (batch.is_proven or batch.rows <= 1):
        pairs = at_entries(plan(), batch.labeller)
        if batch.is_followed and not batch.doubt and not all(are_equal(*pair) for pair in pairs):
            raise CoupledSamplesError(
                "One sample's output is computed from the input rows of others, and this quantity needs independent "
                "samples. Remove the operation across the batch, unless the input's rows are not your samples. "
                f"{STATE_THEM}"
            )
    if batch.doubt:
        raise batch.doubt
    if batch.mixer and batch.mixer.mixing >= Mixing.OF_ROWS:
        raise mixed_outside(batch.mixer)


def require_seen(labeller: Labeller, escapes: Iterable[Escape]) -> None:
    """Raise if the rows of several samples may have met where the labels do not reach."""
    for flow, where in escapes:
        label = labeller.of_flow(flow)
        if label is None or label.samples <= 1:
            continue
        if label.mixer or not (labeller.reading.is_stated or (label.owners and label.owners.period == 1)):
            raise CoupledSamplesError(
                f"Values of the batch are read into Python or NumPy in {where}, so one sample may change the gradients "
                "of others unseen. Compute with tensors or constants. To log a value, keep it with .detach() and read "
                "it after backward. If each row is only used for itself, write extend(model, batch_dim=0)."
            )
    for step in labeller.data_steps:  # such as the boxes of all images. InstanceNorm has one row
        if step.op.couples_rows(step) and step.layouts[0].shape[0] > 1 and not labeller.of_flow(Flow(step)):
            raise mixed_outside(batch_statistics(step))


def mixed_outside(mixer: Mixer) -> CoupledSamplesError:
    remedy = (
        "Call .eval() on the layer (it must track running statistics), or use GroupNorm or LayerNorm."
        if mixer.mixing is Mixing.OF_STATISTICS
        else "Remove that. If those rows are not your samples, say which are, with extend(model, batch_dim=...) or "
        "backjac.per_sample. If all samples share an argument, make it a buffer of the model."
    )
    return CoupledSamplesError(
        f"Samples depend on each other through {mixer.where}, even where no gradient shows it, and this quantity "
        f"needs independent samples. {remedy}"
    )
