"""Per-sample quantities and curvature from the steps of Hugging Face's `Trainer`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from backjac._optional import require
from backjac.engine import per_sample
from backjac.extensions import Extension
from backjac.integrations._steps import StepExtraction

__all__ = ["ExtractCallback"]

_Callback: Any = require("transformers", extra="transformers").TrainerCallback


class ExtractCallback(_Callback):  # type: ignore[misc]
    """Stores extensions on the parameters in every ``every``-th optimizer step, over all of its micro-batches.

    The model needs no `extend`, and other steps run without backjac. Under TRL's trainers, a sample is a packed
    document, or a pair of `DPOTrainer`.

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
        are_pairs = any(kind.__name__ == "DPOConfig" for kind in type(args).__mro__)
        step, divides = state.global_step + 1, args.gradient_accumulation_steps > 1
        self._steps.begin(step, kwargs["model"], divides, scaler, functools.partial(_state_samples, are_pairs))

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        optimizer = kwargs["optimizer"]
        self._steps.finish(getattr(optimizer, "optimizer", optimizer))  # the one inside Accelerate's wrapper

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._steps.close()


def _state_samples(are_pairs: bool, model: Any, args: Any, inputs: dict[str, Any], output: Any) -> None:
    """A forward hook. TRL's models return ``log_probs``, ``[rows, T]``, of the tokens after the first."""
    log_probs, positions = getattr(output, "log_probs", None), inputs.get("position_ids")
    if not (inputs.get("fused_lm_head") and isinstance(log_probs, Tensor)):
        return
    rows, length = log_probs.shape
    if are_pairs:  # the chosen answers, and then the rejected ones
        output.log_probs = per_sample(log_probs, torch.arange(rows) % (rows // 2))
    elif positions is not None and inputs.get("attention_mask") is None:  # positions start again with each document
        is_text = output.label_mask.flip(1).cumsum(1).flip(1) > 0  # the padding at the end has positions of its own
        documents = ((positions[:, :length] == 0) & is_text).flatten().cumsum(0).sub_(1).clamp_(min=0)
        output.log_probs = per_sample(log_probs.flatten(), documents).view(rows, length)
