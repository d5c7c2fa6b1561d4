"""Stepping under a `GradScaler`, which sets ``found_inf`` and ``grad_scale`` on the optimizer for each step."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from backjac.engine import Objective, loss_scale
from backjac.errors import UnsupportedError


def only_scale(objective: Objective) -> Tensor | None:
    """The scalar tensor that the loss was multiplied by last. None if there is none, or several could be a scaler's."""
    roots = [node for node, _ in objective.roots]
    if len(roots) > 1 or any(loss_scale(node) is not None for node in objective.loss_nodes if node is not roots[0]):
        return None
    return loss_scale(roots[0])


def scale_of_step(optimizer: Optimizer, scaler: torch.amp.GradScaler | None, seen: Sequence[Tensor | None]) -> float:
    """The factor that this step's curvature carries. ``seen`` has the `only_scale` of each pass that measured it."""
    if not hasattr(optimizer, "found_inf"):
        return 1.0
    if (scale := getattr(optimizer, "grad_scale", None)) is not None:
        return float(scale)
    # After unscale_, PyTorch no longer tells the scale, but what was measured still carries it.
    if scaler is not None:
        return scaler.get_scale()
    scales = [None if scale is None else float(scale) for scale in seen] or [1.0]
    if scales[0] is None or len(set(scales)) > 1:
        leave_scaler(optimizer)
        raise UnsupportedError(
            "After scaler.unscale_(optimizer), the scale that the curvature carries is read from the loss. This "
            "one has another tensor for a factor, or was changed after scaler.scale. Build the optimizer as "
            f"{type(optimizer).__name__}(model, grad_scaler=scaler), with accelerator.scaler under Accelerate. Once a "
            "Trainer is built, set optimizer.grad_scaler = trainer.accelerator.scaler."
        )
    return scales[0]


def refuse_scaler(optimizer: Optimizer) -> None:
    """Raise if a `GradScaler` is making this step, since it cannot serve a closure."""
    if hasattr(optimizer, "found_inf"):
        leave_scaler(optimizer)
        raise UnsupportedError(
            "A GradScaler looks for overflows before the step, and so cannot serve a closure. Call backward and "
            "then scaler.step(optimizer) with no closure, or use bfloat16, which needs no scaler."
        )


def leave_scaler(optimizer: Optimizer) -> None:
    """Remove the scaler's attributes before an error. If they stayed, it would multiply its next scale by this one."""
    for name in ("found_inf", "grad_scale"):
        vars(optimizer).pop(name, None)
