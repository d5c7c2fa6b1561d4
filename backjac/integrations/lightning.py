"""Per-sample quantities and curvature from the steps of Lightning's `Trainer`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from backjac._optional import require
from backjac.errors import UnsupportedError
from backjac.extensions import Extension
from backjac.integrations._steps import StepExtraction

__all__ = ["ExtractCallback"]

_Callback: Any = require("lightning", extra="lightning").Callback


class ExtractCallback(_Callback):  # type: ignore[misc]
    """Stores extensions on the parameters in every ``every``-th optimizer step, over all of its micro-batches.

    The model needs no `extend`, and other steps run without backjac.

    Args:
        extensions: Instances from `backjac.extensions`. Their results belong to the loss before a `GradScaler`'s
            scale, and to the gradients before clipping.
        every: Steps count from 1.
        on_step: Called as ``on_step(step, module)`` on every rank, before the gradients are clipped, used and cleared.
        dtype: Of the results, as in `extract`; by default each parameter's.
    """

    def __init__(
        self,
        *extensions: Extension,
        every: int = 1,
        on_step: Callable[[int, Any], object] | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self._steps = StepExtraction(extensions, every, on_step, dtype)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if len(trainer.optimizers) > 1:
            raise UnsupportedError(
                "With several optimizers, ExtractCallback cannot tell which backward passes make a step. Put "
                "manual_backward inside `with backjac.extract(...)`."
            )
        self._steps.begin(trainer.global_step + 1, pl_module, trainer.accumulate_grad_batches > 1, trainer.scaler)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        # A training_step may return None to skip its batch.
        self._steps.finish(optimizer, may_be_empty=all(parameter.grad is None for parameter in pl_module.parameters()))

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._steps.close()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._steps.close()
