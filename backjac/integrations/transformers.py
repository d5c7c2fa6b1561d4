"""Hugging Face's `Trainer`: per-sample quantities and curvature from its steps, and private training."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from backjac._messages import shown
from backjac._optional import require
from backjac.engine import per_sample
from backjac.extensions import Extension
from backjac.integrations._private import LoaderData, PrivateSteps, assign, require_indexed, require_setting
from backjac.integrations._steps import StepExtraction
from backjac.privacy._budget import Target

__all__ = ["ExtractCallback", "make_private"]

_transformers = require("transformers", extra="transformers")
_Callback: Any = _transformers.TrainerCallback
_BUDGET = "backjac.privacy"  #: its key among the states of callbacks in trainer_state.json


class ExtractCallback(_Callback):  # type: ignore[misc]
    """Stores extensions on the parameters in every ``every``-th optimizer step, over all of its micro-batches.

    The model needs no `extend`, and other steps run without backjac. Under TRL's trainers, a sample is a packed
    document, or a pair of `DPOTrainer`.

    Args:
        extensions: Instances from `backjac.extensions`. Their results belong to the loss before a `GradScaler`'s
            scale, and to the gradients before clipping.
        every: Extract in the steps whose number, counted from 1 as in Trainer's logs, is a multiple of this.
        on_step: Called as ``on_step(step, model)`` on every rank, before the optimizer moves the parameters and the
            gradients are cleared. Trainer has clipped ``.grad`` by then, which `gradient_noise_scale` allows for.
        dtype: The dtype of the results, as in `extract`. By default each parameter's.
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
    """A forward hook that assigns the ``log_probs`` of TRL's models, ``[rows, T]``, to pairs or packed documents."""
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


def make_private(
    trainer: Any,
    *,
    max_norm: float,
    epsilon: float | None = None,
    delta: float | None = None,
    noise_multiplier: float | None = None,
    generator: torch.Generator | None = None,
    non_private_loss: bool = False,
) -> PrivateSteps:
    """Change ``trainer`` in place, so that its steps are those of `backjac.privacy.PrivateTraining`.

    Its total batch size becomes the expected one, and the size per device that of a micro-batch. Its own clipping is
    turned off. Its logs get ``epsilon`` in place of the training loss, and its checkpoints keep the budget spent.
    The arguments are those of `PrivateTraining`.

    Returns:
        An object with ``epsilon(delta=None)`` and ``noise_multiplier``.
    """
    if not isinstance(trainer, _transformers.Trainer):
        raise TypeError(f"make_private takes a transformers.Trainer, but got {shown(trainer)}.")
    if any(isinstance(each, _Private) for each in trainer.callback_handler.callbacks):
        raise ValueError("This trainer is private already. For other settings, make a new one.")
    _check(trainer)
    private = _Private(trainer, Target(max_norm, epsilon, delta, noise_multiplier), generator, non_private_loss)
    trainer.get_train_dataloader, trainer.training_step, trainer.log = private.turns, private.turn, private.log
    trainer.args.max_grad_norm, trainer.args.average_tokens_across_devices = 0.0, False
    trainer.args.train_sampling_strategy = "random"  # others read the data, or give each rank a part of it
    trainer.callback_handler.callbacks.insert(0, private)
    return private


class _Private(PrivateSteps, _Callback):  # type: ignore[misc]
    """The callback of `make_private`. `turns`, `turn` and `log` replace the trainer's loader, step and log."""

    _is_in_loss = False

    def __init__(self, trainer: Any, target: Target, generator: torch.Generator | None, logs_loss: bool) -> None:
        super().__init__(target, generator, logs_loss)
        self._trainer, self._loader, self._log = trainer, trainer.get_train_dataloader, trainer.log

    def turns(self) -> DataLoader[Any]:
        """A loader with one empty batch for each batch that the trainer would have had."""
        args = self._trainer.args
        self._data = LoaderData(self._loader(), args.per_device_train_batch_size)
        rows: Any = range(len(self._data.items))
        size = args.per_device_train_batch_size * args.world_size
        return DataLoader(rows, size, collate_fn=lambda _: {}, drop_last=args.dataloader_drop_last)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer, turns = self._trainer, args.gradient_accumulation_steps * args.world_size
        _check(trainer)
        optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
        stored = state.stateful_callbacks.get(_BUDGET)
        progress = {"turns": turns, "done": state.global_step, "steps": state.max_steps}
        self._begin(trainer.model, optimizer, self._data, self._loss, **progress, stored=stored)

    def turn(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        trainer = self._trainer
        if trainer.accelerator.sync_gradients:
            model.train()
            if callable(getattr(trainer.optimizer, "train", None)):  # an optimizer without a schedule has modes
                trainer.optimizer.train()
            gradients = self._gradients(getattr(trainer.optimizer, "optimizer", trainer.optimizer))
            trainer.state.stateful_callbacks[_BUDGET] = self._begun().state_dict()
            assign(gradients, trainer.accelerator.scaler)
        return torch.zeros((), device=trainer.args.device)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self._is_in_loss:
            return
        for name in ("loss", "train_loss"):
            logs.pop(name, None)
        logs |= self._logs()
        self._log(logs, *args, **kwargs)

    def _loss(self, batch: Any) -> Tensor:
        trainer, count = self._trainer, None
        inputs = trainer._prepare_inputs(batch)
        is_overridden = getattr(trainer.compute_loss, "__func__", None) is not _transformers.Trainer.compute_loss
        if trainer.compute_loss_func or is_overridden:
            _, count = trainer.get_batch_samples(iter([inputs]), 1, trainer.args.device)  # it may divide by that
        self._is_in_loss = True  # nothing that it logs is private
        try:
            with trainer.compute_loss_context_manager():
                loss: Tensor = trainer.compute_loss(trainer.model, inputs, num_items_in_batch=count)
        finally:
            self._is_in_loss = False
        return loss


def _check(trainer: Any) -> None:
    args, accelerator = trainer.args, trainer.accelerator
    require_indexed(trainer.train_dataset)
    evaluated = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else {"": trainer.eval_dataset}
    is_held_out = trainer.train_dataset is None or all(each is not trainer.train_dataset for each in evaluated.values())
    extracts = any(isinstance(each, ExtractCallback) for each in trainer.callback_handler.callbacks)
    step = vars(trainer).get("training_step", trainer.training_step)
    is_plain = getattr(step, "__func__", None) in (_transformers.Trainer.training_step, _Private.turn)
    is_replicated = str(accelerator.distributed_type.value).startswith(("NO", "MULTI_"))
    is_whole = is_replicated and not getattr(accelerator, "parallelism_config", None)
    steps_in_backward = any(word in str(args.optim).lower() for word in ("lomo", "layerwise"))
    for condition, setting, remedy in [
        (is_plain, "The trainer has a training_step of its own", "Use a plain Trainer, or compute_loss"),
        (type(trainer).log is _transformers.Trainer.log, "The trainer has a log of its own", "Log from a callback"),
        (is_whole, "The trainer shards the model", "Use DDP, or backjac.privacy.PrivateTraining with FSDP2"),
        (args.n_gpu <= 1, "The trainer would use nn.DataParallel", "Start it with torchrun, or show it one GPU"),
        (not args.auto_find_batch_size, "auto_find_batch_size lets the data decide the batch size", "Turn it off"),
        (not steps_in_backward, f"optim={args.optim} steps during the backward pass", "Use another, such as AdamW"),
        (args.include_num_input_tokens_seen in ("no", False), "The trainer counts the tokens", "Turn that off"),
        (not args.debug, "debug= prints values of the data", "Turn it off"),
        (is_held_out, "The trainer evaluates on the training data", "Evaluate on other data"),
        (not extracts, "ExtractCallback reads gradients without noise", "Remove it"),
    ]:
        require_setting(condition, setting, remedy)
