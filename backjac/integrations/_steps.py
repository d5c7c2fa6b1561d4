"""What the callbacks share: one `extract` block for each chosen optimizer step, and nothing on the model in between."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from backjac._checks import check_count
from backjac._messages import shown
from backjac._torch.runtime import has_unscaled
from backjac.engine import Backward, Objective, Request, attach, objective_of
from backjac.errors import NotExtendedError, UnsupportedError
from backjac.extensions import ClippedGradSum, Extension
from backjac.extensions.extraction import Extraction, extract
from backjac.extensions.storage import StoredBatch, stored_on
from backjac.extensions.training_state import Grads


class StepExtraction:
    """Computes extensions over the micro-batches of every ``every``-th step. Steps count from 1."""

    def __init__(
        self,
        extensions: Sequence[Extension],
        every: int,
        on_step: Callable[[int, Any], object] | None,
        dtype: torch.dtype | None,
    ) -> None:
        extract(*extensions, dtype=dtype)  # it checks them
        self._every = check_count("every", every)
        if on_step is not None and not callable(on_step):
            raise TypeError(f"on_step must be a function of the step and the model, but got {shown(on_step)}.")
        self._extensions, self._on_step, self._dtype = extensions, on_step, dtype
        self._open: _Step | None = None
        self._scaler: torch.amp.GradScaler | None = None

    def begin(
        self,
        step: int,
        model: nn.Module,
        divides: bool,
        scaler: torch.amp.GradScaler | None,
        hook: Callable[..., None] | None = None,
    ) -> None:
        """Start extracting if this step is chosen. ``divides`` says whether the trainer averages micro-batches.

        During the step, ``hook`` is a forward hook of the model that gets its keyword arguments too.
        """
        if self._open is not None or step % self._every:
            return
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        for extension in self._extensions:
            if self._scaler and extension.degree is None:
                raise UnsupportedError(
                    f"The scale of a GradScaler cannot be taken out of {type(extension).__name__}. Train in bfloat16."
                )
            if divides and isinstance(extension, ClippedGradSum):
                raise UnsupportedError(
                    "Under gradient accumulation the trainer divides the loss, so max_norm would not bound a sample's "
                    "own gradient. For private training, use make_private, which takes them as micro-batches."
                )
        self._open = _Step(step, model, self._extensions, self._dtype)
        if hook:
            self._open.undo.enter_context(model.register_forward_hook(hook, with_kwargs=True))

    def finish(self, optimizer: torch.optim.Optimizer, may_be_empty: bool = False) -> None:
        """After the step's last backward pass, stop extracting, unscale the results and call ``on_step``."""
        step = self._open
        self.close()
        batches = step.batches() if step else []
        if step is None or (may_be_empty and not batches):
            return
        if not batches:
            raise NotExtendedError(
                "ExtractCallback saw no backward pass through the model in this step. The loss must be computed from "
                "what the model, or one of its modules, returns when it is called as module(x), and backward() must be "
                "called on it."
            )
        scale = self._scaler.get_scale() if self._scaler else 1.0
        for batch in batches:
            batch.unscaled_by = 1 / scale
            if self._scaler:
                batch.rewrite(batch.read().scaled(1 / scale))
        if self._on_step is not None:
            is_scaled = self._scaler is not None and not has_unscaled(self._scaler, optimizer)
            with _unscaled(optimizer, scale) if is_scaled else contextlib.nullcontext():
                self._on_step(step.number, step.model)

    def close(self) -> None:
        """Stop extracting, if a step is open."""
        if self._open is not None:
            self._open.close()
            self._open = None


class _Step(Extraction):
    """An `extract` block whose batch is what it adds to ``.grad``.

    It leaves other models alone, since Trainer does not close it on an exception.
    """

    _notes_norms = True  # Trainer clips the gradients before it calls any callback

    def __init__(
        self, number: int, model: nn.Module, extensions: Sequence[Extension], dtype: torch.dtype | None
    ) -> None:
        # An extension that cannot accumulate is refused only if a second pass comes.
        super().__init__(extract(*extensions, dtype=dtype)._options._replace(accumulate=True))
        self.number, self.model = number, model
        self._parts, self.undo = set(model.modules()), contextlib.ExitStack()
        for recorder in attach(model):
            self.undo.callback(recorder.remove)

    def request(self, backward: Backward) -> Request | None:
        is_ours = backward.accumulate_grad and objective_of(backward, self._parts.__contains__).outputs
        return super().request(backward) if is_ours else None

    def close(self) -> None:
        super().close()
        self.undo.close()

    def batches(self) -> list[StoredBatch]:
        """What the step has stored."""
        return [batch for batch in stored_on(list(self.model.parameters())) if batch.block is self._token]

    def _goes_on(self, batch: StoredBatch, grads: Grads, objective: Objective) -> bool:
        return batch.block is self._token and grads is not Grads.CLEARED


@contextlib.contextmanager
def _unscaled(optimizer: torch.optim.Optimizer, scale: float) -> Iterator[None]:
    """Divide ``.grad`` by ``scale`` for the block. That is undone, since the optimizer or the user will unscale it."""

    def multiply(factor: float) -> None:
        for parameter in (p for group in optimizer.param_groups for p in group["params"] if p.grad is not None):
            parameter.grad.detach().mul_(factor)

    multiply(1 / scale)
    try:
        yield
    finally:
        multiply(scale)
