"""The gradient noise scale (McCandlish et al., 2018): about the batch size beyond which larger ones gain little."""

from __future__ import annotations

import math

import torch.distributed as dist
from torch import Tensor, nn

from backjac._ranks import ranks_of
from backjac.blocks.algebra import wide_dtype
from backjac.errors import BatchError, ModifiedValueError
from backjac.extensions.precision import read_all
from backjac.extensions.storage import StoredBatch, stored_on
from backjac.extensions.training_state import Grads, grad_norms


class NoiseScale(float):
    """The float ``trace / squared_norm``. Both parts are unbiased and their ratio is not, so average the parts.

    The parts are those of per-sample gradients whose mean is ``.grad``. From one small batch either may be negative.

    Attributes:
        trace: tr Σ, the total variance of one sample's gradient.
        squared_norm: ‖G‖², for the gradient G over all data.
    """

    trace: float
    squared_norm: float

    def __new__(cls, trace: float, squared_norm: float) -> NoiseScale:
        scale = super().__new__(cls, trace / squared_norm if squared_norm else trace * math.inf)
        scale.trace, scale.squared_norm = trace, squared_norm
        return scale

    def __getnewargs__(self) -> tuple[float, float]:  # type: ignore[override]
        return self.trace, self.squared_norm


def gradient_noise_scale(model: nn.Module, *, group: dist.ProcessGroup | None = None) -> NoiseScale:
    """Estimate the noise scale tr Σ / ‖G‖² from ``batch_l2`` and ``.grad``, after a backward pass with `BatchL2Grad`.

    With S = Σ_n ‖g_n‖² and Q = ‖Σ_n g_n‖², tr Σ is estimated as (N S - Q) N / (N - 1), and ‖G‖² as (Q - S) N / (N - 1).
    ``.grad`` must be Σ_n g_n: call this before clipping it, and put no weight penalty in the loss.

    Args:
        model: The model. The sums run over its trainable parameters.
        group: The ranks that train the model, which must all make this call. By default those of
            `DistributedDataParallel`, or else all. If they have averaged ``.grad``, their samples count as one batch.

    Returns:
        A float that also has the two parts, as ``trace`` and ``squared_norm``.
    """
    parameters = [p for p in model.parameters() if p.requires_grad and (p.grad is not None or hasattr(p, "batch_l2"))]
    norms: list[Tensor] = [vars(p)["batch_l2"] for p in parameters if hasattr(p, "batch_l2")]
    batches = stored_on(parameters)
    is_latest = all(any(e.attribute == "batch_l2" for e in batch.extensions) for batch in batches)
    if not (batches and is_latest) or len(norms) < len(parameters) or len(set(map(len, norms))) > 1:
        raise BatchError(
            "gradient_noise_scale needs batch_l2 of one batch on every parameter that has a gradient. Call it after "
            "a backward pass under extract(BatchL2Grad()), and pass the model that was extended."
        )
    samples, total, parts = len(norms[0]), 0.0, 0.0
    for batch in batches:
        of_total, of_parts = _squared_norms(batch, set(parameters))
        total, parts = total + of_total, parts + of_parts

    found = ranks_of(model, group).on(parameters[0].device).gather((samples, parts, total))
    if all(math.isclose(other, found[0][2], rel_tol=1e-6) for _, _, other in found):
        samples, parts = sum(each[0] for each in found), sum(each[1] for each in found) / len(found) ** 2

    if samples < 2:
        raise BatchError("The noise of gradients cannot be estimated from one sample. Use a batch of at least two.")
    correction = samples / (samples - 1)
    return NoiseScale((samples * parts - total) * correction, (total - parts) * correction)


def _squared_norms(batch: StoredBatch, counted: set[Tensor]) -> tuple[float, float]:
    """Q = ‖Σ_n g_n‖² and S = Σ_n ‖g_n‖², over the batch's parameters that are in ``counted``."""
    parameters = [p if p in counted else None for p in batch.parameters]

    def squared(norms: dict[int, Tensor]) -> float:
        own = [norm for index, norm in norms.items() if parameters[index] is not None]
        return sum(norm * norm for norm in read_all(own))

    if not batch.is_all_of_grad or any(read_all(batch.grads_before)):
        raise ModifiedValueError(
            ".grad is not the sum of the gradients in batch_l2. Call zero_grad() before the batch, pass "
            "accumulate=True for all of its micro-batches, and leave weight penalties to the optimizer."
        )
    squares = [vars(p)["batch_l2"].detach() for p in parameters if p is not None]
    parts = sum(read_all([each.sum(dtype=wide_dtype(each.dtype)) for each in squares]))
    noted = batch.state.norms
    if noted and batch.unscaled_by is not None:  # in a callback, which Trainer calls after clipping
        return squared(noted) * batch.unscaled_by**2, parts
    total = squared(grad_norms(parameters))
    if noted and batch.loss_scale is not None:
        for scale in 1.0, batch.loss_scale.item():  # before and after unscale_
            if not math.isfinite(total) or math.isclose(total * scale**2, squared(noted), rel_tol=1e-4):
                return total, parts / scale**2
    elif batch.state.grads(batch.parameters) is Grads.KEPT:
        return total, parts
    raise ModifiedValueError(
        ".grad was clipped, cleared or added to since batch_l2 was computed, or never written. Call "
        "gradient_noise_scale right after backward()."
    )
