"""Per-sample quantities and curvature from the steps of Hugging Face's `Trainer`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from backjac._optional import require
from backjac.extensions import Extension
from backjac.integrations._steps import StepExtraction

__all__ = ["ExtractCallback"]

_Callback: Any = require("transformers", extra="transformers").TrainerCallback


class ExtractCallback(_Callback):  # type: ignore[misc]
    """Stores extensions on the parameters in every ``every``-th optimizer step, over all of its micro-batches.

    The model needs no `extend`, and other steps run without backjac.

    Args:
        extensions: Instances from `backjac.extensions`. Their results belong to the loss before a `GradScaler`'s
            scale, and to the gradients before clipping.
        every: Steps count from 1, as in Trainer's logs.
        on_step: Called as ``on_step(step, model)`` on every rank, before the optimizer moves the parameters and the
            gradients are cleared. Trainer has clipped ``.grad`` by then, which `gradient_noise_scale` allows for.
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

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._steps.close()

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        scaler = getattr(kwargs["optimizer"], "scaler", None)
        self._steps.begin(state.global_step + 1, kwargs["model"], args.gradient_accumulation_steps > 1, scaler)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        optimizer = kwargs["optimizer"]
        self._steps.finish(getattr(optimizer, "optimizer", optimizer))  # the one inside Accelerate's wrapper

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._steps.close()
