"""What the callbacks share: one `extract` block for each chosen optimizer step, and nothing on the model in between."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from backjac import noise
from backjac.engine.backward.gradient_hooks import Backward
from backjac.engine.backward.listeners import objective_of
from backjac.engine.backward.run import Request
from backjac.engine.hooks import attach
from backjac.errors import NotExtendedError, UnsupportedError
from backjac.extensions import BatchL2Grad, Extension
from backjac.extensions.extraction import Extraction, extract
from backjac.extensions.scaling import DEGREES, rescale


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
        if not hasattr(every, "__index__") or isinstance(every, bool) or every < 1:
            raise ValueError(f"every must be an integer of at least 1, but got {every!r}.")
        if on_step is not None and not callable(on_step):
            raise TypeError(f"on_step must be a function of the step and the model, but got {on_step!r}.")
        self._extensions, self._on_step, self._dtype = extensions, on_step, dtype
        self._every = int(every)
        self._open: _Step | None = None

    def begin(self, step: int, model: nn.Module, accumulates: bool, scaler: torch.amp.GradScaler | None) -> None:
        """Before a forward pass of this step. It may be called for each."""
        if self._open is None and step % self._every == 0:
            self._open = _Step(step, model, self._extensions, accumulates, scaler, self._dtype)

    def finish(self, may_be_empty: bool = False) -> None:
        """After the step's last backward pass."""
        step = self._open
        self.close()
        if step is None or (may_be_empty and not step.has_run):
            return
        if not step.has_run:
            raise NotExtendedError(
                "ExtractCallback saw no backward pass through the model in this step. The loss must be computed from "
                "what the model, or one of its modules, returns when it is called as module(x)."
            )
        step.unscale()
        if self._on_step is not None:
            self._on_step(step.number, step.model)

    def close(self) -> None:
        """Give up the present step, if there is one."""
        if self._open is not None:
            self._open.close()
            self._open = None


class _Step(Extraction):
    """An `extract` block that leaves other models alone, since Trainer does not close it on an exception."""

    def __init__(
        self,
        number: int,
        model: nn.Module,
        extensions: Sequence[Extension],
        accumulates: bool,
        scaler: torch.amp.GradScaler | None,
        dtype: torch.dtype | None,
    ) -> None:
        self.number, self.model, self.has_run = number, model, False
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        for extension in extensions if self._scaler else ():
            if type(extension) not in DEGREES:
                raise UnsupportedError(
                    f"The scale of a GradScaler cannot be taken out of {type(extension).__name__}. Train in bfloat16."
                )
        self._notes_norms = any(isinstance(extension, BatchL2Grad) for extension in extensions)
        self._squares: dict[Tensor, Tensor] = {}
        super().__init__(extract(*extensions, extension_hook=self._note, accumulate=accumulates, dtype=dtype)._options)
        self._parts, self._recorders = set(model.modules()), contextlib.ExitStack()
        for recorder in attach(model):
            self._recorders.callback(recorder.remove)

    def request(self, backward: Backward) -> Request | None:
        return super().request(backward) if objective_of(backward, self._parts.__contains__).outputs else None

    def close(self) -> None:
        super().close()
        self._recorders.close()

    def unscale(self) -> None:
        """Make the results those of the loss itself."""
        factor = 1 / self._scaler.get_scale() if self._scaler else 1.0
        if self._scaler:
            rescale(self.model.parameters(), factor)
        for parameter, square in self._squares.items():
            if (norms := getattr(parameter, "batch_l2", None)) is not None:
                noise.unclipped[norms] = square * factor**2

    def _note(self, module: nn.Module) -> None:
        self.has_run = True
        if self._notes_norms:  # Trainer clips the gradients before it calls any callback
            self._squares |= noise.squared_norms(module.parameters(recurse=False))
