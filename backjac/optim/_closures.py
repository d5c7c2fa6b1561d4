"""Evaluating a closure, which may or may not call ``backward``, and may or may not return its loss with the graph."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.weak import WeakIdRef

from backjac._torch import option, version
from backjac._torch.compiler import Eager
from backjac.engine import Objective
from backjac.model import Rerun
from backjac.optim._passes import Passes

Trial = Callable[[], contextlib.AbstractContextManager[None]]
"""Makes the context in which a closure runs again, as the same function of the parameters and without a trace."""

_NO_GRAPH = "The closure must return the loss as it was computed: not detached, not a float."


class Closures:
    """Evaluates the closures of one optimizer.

    Gradients that a step has used are cleared first. Those from later backward passes stay if the closure adds to
    them, since Lightning runs only the last micro-batch of a step in its closure.
    """

    def __init__(self, model: nn.Module, parameters: Callable[[], Sequence[Tensor]], passes: Passes) -> None:
        self._model, self._parameters, self._passes = model, parameters, passes
        self._expects_graph, self._unfuses = True, False
        self.spend()

    def spend(self) -> None:
        """Note that the present gradients belong to no coming step."""
        self._spent = self._gradients()

    def evaluate(self, closure: Callable[[], Any]) -> Any:
        """What the closure returns. Afterwards ``.grad`` holds the gradients for an ordinary step."""
        has_earlier = self._clear_spent()
        loss, terms = self._call(closure, retain_graph=False)
        if terms is None and not (loss is None or (has_earlier and not _has_graph(loss))):
            self._backward(loss, retain_graph=False)
        return loss

    def evaluate_for_trials(self, closure: Callable[[], Any], required: bool) -> tuple[Any, Trial | None]:
        """The loss with its graph kept and its gradient alone in ``.grad``, and the context of further calls.

        If the closure returns no graph and none is ``required``, this is `evaluate`, and there is no context.
        """
        if not self._expects_graph:  # so Lightning's steps neither keep their graph nor leave torch.compile
            if not _has_graph(loss := self.evaluate(closure)):
                return loss, None
            self._expects_graph = True
            self._clear()
        has_earlier, replay = self._clear_spent(), Rerun(self._model, self._parameters())
        with self._kernels():
            loss, terms = self._call(closure, retain_graph=True)
        if not _has_graph(loss):
            if required or not (terms is not None or has_earlier or loss is None):
                raise ValueError(_NO_GRAPH)
            self._expects_graph = False
            return loss, None
        hides_dropout = not self._unfuses and _hides_dropout(loss)
        if hides_dropout or (has_earlier and terms is not None):
            self._unfuses |= hides_dropout
            self._clear()
            replay.rewind()
            with self._kernels():
                loss, terms = self._call(closure, retain_graph=True)
        if terms is None:
            with self._kernels():
                self._backward(loss, retain_graph=True)
        else:
            _check_loss(loss)
            _check_total(loss, terms)
        return loss, functools.partial(self._trial, replay)

    def _call(self, closure: Callable[[], Any], retain_graph: bool) -> tuple[Any, list[tuple[Tensor, bool]] | None]:
        """The closure's result, and what it called ``backward`` on: None if it left the gradients to us."""
        before = self._gradients()
        with self._passes.noting(retain_graph) as terms, torch.enable_grad():
            loss = closure()
        return loss, terms if self._gradients() - before and (terms or not before) else None

    def _backward(self, loss: Any, retain_graph: bool) -> None:
        _check_loss(loss)
        self._clear()
        with self._passes.noting(retain_graph):
            torch.autograd.backward(loss, retain_graph=retain_graph)

    def _gradients(self) -> set[tuple[WeakIdRef, int]]:
        """Each ``.grad`` by its identity and the count of its changes."""
        return {(WeakIdRef(p.grad), version(p.grad)) for p in self._parameters() if p.grad is not None}

    def _clear_spent(self) -> bool:
        """Clear the gradients, unless some are newer than the latest step. Says whether they stay."""
        if self._gradients() - self._spent or self._passes.is_held_back:
            return True
        self._clear()
        return False

    def _clear(self) -> None:
        self._passes.forget()
        for parameter in self._parameters():
            parameter.grad = None

    @contextlib.contextmanager
    def _kernels(self) -> Iterator[None]:
        """Kernels whose graph can give products with the curvature. Trials need them too, for the same dropout."""
        with Eager(), contextlib.ExitStack() as stack:
            if self._unfuses:
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
                stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
                torch.backends.cudnn.enabled = False
            yield

    @contextlib.contextmanager
    def _trial(self, replay: Rerun) -> Iterator[None]:
        with replay(), self._passes.paused(), self._kernels():
            yield


def _has_graph(loss: object) -> bool:
    return isinstance(loss, Tensor) and loss.requires_grad


def _hides_dropout(loss: Tensor) -> bool:
    """Whether fused attention or a cuDNN RNN drew a dropout mask, which neither gives out."""
    nodes = Objective.of(loss).nodes
    return any(option(n, "dropout_p", 0) or (option(n, "dropout", 0) and option(n, "train", True)) for n in nodes)


def _check_loss(loss: Any) -> None:
    if not _has_graph(loss):
        raise ValueError(_NO_GRAPH)
    if loss.numel() != 1:
        raise ValueError(f"The closure must return one loss, but its shape is {list(loss.shape)}. Sum or average it.")


def _check_total(loss: Tensor, terms: Sequence[tuple[Tensor, bool]]) -> None:
    """The gradient comes from the closure's backward passes, and curvature and trials from its result."""
    if not terms:
        return
    returned, values = loss.item(), [value.item() for value, _ in terms]
    eps = max(torch.finfo(each.dtype).eps for each in (loss, *(value for value, _ in terms)))
    rounding = max(2 * len(terms) ** 0.5 * eps, 1e-5) * sum(map(abs, values))
    # A pass beside the model may be for a penalty, which belongs to the loss, or for another model, which does not.
    totals = sum(values), sum(value for value, (_, is_ours) in zip(values, terms) if is_ours)
    if all(abs(total - returned) > rounding for total in totals):
        raise ValueError(
            f"The closure returned the loss {returned:g}, but called backward on a total of {totals[0]:g}. Return the "
            "sum of all that it calls backward on, with the same factors, or leave backward to the optimizer."
        )
