"""The gradient noise scale (McCandlish et al., 2018): about the batch size beyond which larger ones gain little."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from backjac._ranks import ranks_of
from backjac.blocks.algebra import wide_dtype
from backjac.errors import AmbiguityWarning, BatchError, ModifiedValueError
from backjac.extensions.batches import has_its_gradient
from backjac.extensions.precision import read_all

#: From a ``batch_l2`` to the squared norm of its ``.grad``, where that is clipped before the user's code can run.
unclipped = WeakIdKeyDictionary()


class NoiseScale(float):
    """``trace / squared_norm``, with both parts. They are unbiased and the ratio is not, so average the parts.

    They belong to per-sample gradients whose mean is ``.grad``. From one small batch either may be negative.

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
    """tr Σ / ‖G‖², from ``batch_l2`` and ``.grad`` after a backward pass with `BatchL2Grad`.

    With S = Σ_n ‖g_n‖² and Q = ‖Σ_n g_n‖², tr Σ is estimated as (N S - Q) N / (N - 1), and ‖G‖² as (Q - S) N / (N - 1).
    ``.grad`` must be Σ_n g_n: call this before clipping or unscaling it, and put no weight penalty in the loss.

    Args:
        model: Its trainable parameters count.
        group: The ranks that train the model, which must all make this call. By default those of
            `DistributedDataParallel`, or else all. If they have averaged ``.grad``, their samples count as one batch.

    Returns:
        A float that also has the two parts, as ``trace`` and ``squared_norm``.
    """
    parameters = [p for p in model.parameters() if p.requires_grad and (p.grad is not None or hasattr(p, "batch_l2"))]
    norms: list[Tensor] = [vars(p)["batch_l2"] for p in parameters if hasattr(p, "batch_l2")]
    if not norms or len(norms) < len(parameters) or len(set(map(len, norms))) > 1:
        raise BatchError(
            "gradient_noise_scale needs batch_l2 of one batch on every parameter that has a gradient. Call it after "
            "a backward pass under extract(BatchL2Grad()), and pass the model that was extended."
        )
    changed = [p for p, each in zip(parameters, norms) if each not in unclipped]
    if not all(map(has_its_gradient, changed)):
        raise ModifiedValueError(
            ".grad was clipped, cleared or added to since batch_l2 was computed, or never written. Call "
            "gradient_noise_scale right after backward()."
        )
    totals = [*squared_norms(changed).values(), *(unclipped[each] for each in norms if each in unclipped)]
    samples, total = len(norms[0]), math.fsum(read_all(totals)) if totals else 0.0
    parts = math.fsum(read_all([each.detach().sum(dtype=wide_dtype(each.dtype)) for each in norms]))

    found = ranks_of(model, group).on(parameters[0].device).gather((samples, parts, total))
    if all(math.isclose(other, found[0][2], rel_tol=1e-6) for _, _, other in found):
        samples, parts = sum(each[0] for each in found), sum(each[1] for each in found) / len(found) ** 2

    if samples < 2:
        raise BatchError("The noise of gradients cannot be estimated from one sample. Use a batch of at least two.")
    if total > 1.05 * samples * parts:  # the Cauchy-Schwarz inequality, with room for half precision
        raise ModifiedValueError(
            ".grad holds more than the samples of batch_l2. With micro-batches, pass accumulate=True to extract; "
            "otherwise call zero_grad() before the pass."
        )
    if total < 1e-6 * parts:  # GradScaler.unscale_ leaves no other sign
        warnings.warn(
            ".grad is far smaller than the samples' gradients, so the noise scale means nothing. If a GradScaler has "
            "unscaled it, call gradient_noise_scale before that.",
            AmbiguityWarning,
            stacklevel=2,
        )
    correction = samples / (samples - 1)
    return NoiseScale((samples * parts - total) * correction, (total - parts) * correction)


def squared_norms(parameters: Iterable[Tensor]) -> dict[Tensor, Tensor]:
    """‖p.grad‖² in at least float32, for each parameter that has a gradient."""
    squares = {}
    for parameter in parameters:
        if parameter.grad is not None:
            norm = torch.linalg.vector_norm(parameter.grad.detach().to_dense(), dtype=wide_dtype(parameter.grad.dtype))
            squares[parameter] = (norm.full_tensor() if hasattr(norm, "full_tensor") else norm).square()
    return squares
