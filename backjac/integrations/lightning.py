"""Lightning's `Trainer`: per-sample quantities and curvature from its steps, and private training."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from backjac._messages import shown
from backjac._optional import require
from backjac.errors import UnsupportedError
from backjac.extensions import Extension
from backjac.integrations._private import LoaderData, PrivateSteps, assign, require_setting
from backjac.integrations._steps import StepExtraction
from backjac.privacy._budget import Budget, Target

__all__ = ["ExtractCallback", "make_private"]

_lightning = require("lightning", extra="lightning").pytorch
_Callback: Any = _lightning.Callback


class ExtractCallback(_Callback):  # type: ignore[misc]
    """Stores extensions on the parameters in every ``every``-th optimizer step, over all of its micro-batches.

    The model needs no `extend`, and other steps run without backjac.

    Args:
        extensions: Instances from `backjac.extensions`. Their results belong to the loss before a `GradScaler`'s
            scale, and to the gradients before clipping.
        every: Extract in the steps whose number, counted from 1, is a multiple of this.
        on_step: Called as ``on_step(step, module)`` on every rank, before the gradients are clipped, used and cleared.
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

    The loader's batch size becomes that of a micro-batch. Times ``accumulate_grad_batches`` and the ranks, it is the
    expected size of a batch. The trainer's own clipping is turned off. It logs ``epsilon`` in place of what
    ``training_step`` logs, and its checkpoints keep the budget spent. The arguments are those of `PrivateTraining`.

    Returns:
        An object with ``epsilon(delta=None)`` and ``noise_multiplier``.
    """
    if not isinstance(trainer, _lightning.Trainer):
        raise TypeError(f"make_private takes a lightning.Trainer, but got {shown(trainer)}.")
    if any(isinstance(each, _Private) for each in trainer.callbacks):
        raise ValueError("This trainer is private already. For other settings, make a new one.")
    _check(trainer)
    private = _Private(Target(max_norm, epsilon, delta, noise_multiplier), generator, non_private_loss)
    trainer.callbacks.insert(0, private)
    trainer.gradient_clip_val = None
    return private


class _Turn:
    """An empty placeholder that the trainer and its callbacks get in place of a batch."""

    def __getitem__(self, key: Any) -> Any:
        raise UnsupportedError(
            "A hook reads a training batch, which is not private. Under make_private, read it only in training_step "
            "and the transfer hooks."
        )


class _Turns:
    """A stand-in for the loader, which yields a `_Turn` for each batch that the loader would have had."""

    def __init__(self, count: int, loader: Any) -> None:
        self._count, self.dataset, self.batch_size = count, loader.dataset, loader.batch_size

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[_Turn]:
        return itertools.repeat(_Turn(), self._count)


class _Private(PrivateSteps, _Callback):  # type: ignore[misc]
    """The callback of `make_private`. During ``fit`` it replaces the source of batches and the strategy's step."""

    state_key = "backjac.privacy"
    _stored: Mapping[str, Any] | None = None
    _replaced: tuple[tuple[Any, str], ...] = ()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        _check(trainer)
        require_setting(pl_module.automatic_optimization, "The module optimizes manually", "Return the loss")
        takes_batches = "dataloader_iter" not in inspect.signature(pl_module.training_step).parameters
        require_setting(takes_batches, "training_step draws its own batches", "Let it take one")
        source, strategy = trainer.fit_loop._data_source, trainer.strategy
        source.dataloader = functools.partial(self._turns, trainer, source.dataloader)
        strategy.training_step = functools.partial(self._turn, trainer)
        for name in _TRANSFERS:
            setattr(pl_module, name, functools.partial(_unless_turn, pl_module, name))
        pl_module.configure_gradient_clipping = _nothing
        hooks = [(pl_module, name) for name in (*_TRANSFERS, "configure_gradient_clipping")]
        self._replaced = (source, "dataloader"), (strategy, "training_step"), *hooks
        self._pending: dict[Tensor, Tensor] = {}

    def teardown(self, trainer: Any, pl_module: Any, stage: Any) -> None:
        for owner, name in self._replaced:
            delattr(owner, name)
        if stage == "fit" and self._budget is None and (runs := self.state_dict().get("runs")):
            # The checkpoint was of a finished run, so no on_train_start has taken over its budget.
            self._budget = Budget.after([self.state_dict()], self._target, runs[-1][0], 0)
        self._replaced, self._mechanism, self._stored = (), None, None

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, None)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        steps, dataset = trainer.estimated_stepping_batches, self._data.items.dataset
        require_setting(0 <= steps < math.inf, "The number of steps is open", "Set max_steps or max_epochs")
        validated = _loaders_in(trainer.val_dataloaders) if trainer.enable_validation else []
        is_apart = all(getattr(each, "dataset", None) is not dataset for each in validated)
        require_setting(is_apart, "The trainer validates on the training data", "Validate on other data")
        progress = {"turns": trainer.accumulate_grad_batches * trainer.world_size, "done": trainer.global_step}
        rate = self._rate(self._data, progress["turns"])
        earlier = (self._stored or self.state_dict()).get("runs", ())
        if trainer.max_epochs > 0 and any(run[0] != rate for run in earlier):  # the earlier epochs had other lengths
            per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
            at_most = trainer.global_step + (trainer.max_epochs - trainer.current_epoch) * per_epoch
            steps = min(at_most, trainer.max_steps) if trainer.max_steps > 0 else at_most
        loss = functools.partial(self._loss, trainer, pl_module)
        self._begin(pl_module, trainer.optimizers[0], self._data, loss, **progress, steps=steps, stored=self._stored)

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        assign(self._pending, trainer.scaler)
        self._pending = {}

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        every = trainer.log_every_n_steps
        if every and trainer.global_step % every == 0 and not trainer.fit_loop._should_accumulate():
            pl_module.log_dict(self._logs(), prog_bar=True)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        pl_module.log_dict(self._logs(), prog_bar=True, sync_dist=True)

    def state_dict(self) -> dict[str, Any]:
        return self._budget.state_dict() if self._budget else dict(self._stored or {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._stored = state_dict

    def _turns(self, trainer: Any, loader: Callable[[], Any]) -> _Turns:
        self._data = LoaderData(own := loader())
        count = len(self._data.items) / (self._data.micro_batch_size * trainer.world_size)
        return _Turns(math.floor(count) if own.drop_last else math.ceil(count), own)

    def _turn(self, trainer: Any, turn: _Turn, *arguments: Any) -> Tensor:
        if not trainer.fit_loop._should_accumulate():
            self._arguments = arguments
            self._pending = self._gradients(trainer.optimizers[0])
        return torch.zeros((), device=trainer.strategy.root_device, requires_grad=True)

    def _loss(self, trainer: Any, module: Any, batch: Any) -> Any:
        batch = trainer.precision_plugin.convert_input(batch)
        batch = trainer.strategy.batch_to_device(module._on_before_batch_transfer(batch))
        log, module.log = vars(module).get("log"), _nothing  # nothing of that is private
        try:
            with trainer.precision_plugin.train_step_context():
                result = module.training_step(batch, *self._arguments)
        finally:
            del module.log
            vars(module).update({"log": log} if log else {})
        if result is None:  # Lightning's way to skip a batch
            return torch.zeros(())
        return result.get("loss") if isinstance(result, Mapping) else result


_TRANSFERS = "_on_before_batch_transfer", "_apply_batch_transfer_handler"  #: they call the user's hooks on a batch


def _nothing(*args: Any, **kwargs: Any) -> None:
    """Do nothing. Unlike a lambda, this leaves the module that holds it picklable."""


def _unless_turn(module: Any, name: str, batch: Any, *args: Any, **kwargs: Any) -> Any:
    return batch if isinstance(batch, _Turn) else getattr(type(module), name)(module, batch, *args, **kwargs)


def _loaders_in(loaders: Any) -> list[Any]:
    parts = loaders.values() if isinstance(loaders, Mapping) else loaders if isinstance(loaders, list | tuple) else None
    return [loaders] if parts is None else [each for part in parts for each in _loaders_in(part)]


def _check(trainer: Any) -> None:
    strategies, callbacks = _lightning.strategies, _lightning.callbacks
    is_replicated = type(trainer.strategy) in (strategies.SingleDeviceStrategy, strategies.DDPStrategy)
    require_setting(is_replicated, f"The strategy is {type(trainer.strategy).__name__}", "Use one device, or DDP")
    require_setting(not trainer.overfit_batches, "overfit_batches repeats the same batches", "Turn it off")
    is_loaded_once = not trainer.reload_dataloaders_every_n_epochs
    require_setting(is_loaded_once, "reload_dataloaders_every_n_epochs may change the data", "Turn it off")
    tuning = callbacks.BatchSizeFinder, callbacks.LearningRateFinder, callbacks.GradientAccumulationScheduler
    for callback in trainer.callbacks:
        name = type(callback).__name__
        require_setting(not isinstance(callback, tuning), f"{name} changes the batches or the steps", "Remove it")
        require_setting(not isinstance(callback, ExtractCallback), f"{name} reads gradients without noise", "Remove it")
