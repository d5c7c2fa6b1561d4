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
from backjac.optim._trials import Replay

_NO_GRAPH = "The closure must return the loss as it was computed: not detached, not a float."


class Closures:
    """Evaluates the closures of one optimizer.

    Gradients that a step has used are cleared first. Gradients from later backward passes stay if the closure adds
    to them, since Lightning runs only the last micro-batch of a step in its closure.
    """

    def __init__(self, model: nn.Module, parameters: Callable[[], Sequence[Tensor]], passes: Passes) -> None:
        self._model, self._parameters, self._passes = model, parameters, passes
        self._expects_graph, self._unfuses = True, False
        self.spend()

    def spend(self) -> None:
        """Mark the present gradients as used, so that the next closure starts by clearing them."""
        self._spent = self._gradients()

    def evaluate(self, closure: Callable[[], Any]) -> Any:
        """Call the closure and return its result, leaving the gradients for an ordinary step in ``.grad``."""
        has_earlier = self._clear_spent()
        loss, terms = self._call(closure, retain_graph=False)
        if terms is None and not (loss is None or (has_earlier and not _has_graph(loss))):
            self._backward(loss, retain_graph=False)
        return loss

    def evaluate_for_trials(self, closure: Callable[[], Any], required: bool) -> tuple[Tensor, Replay | None]:
        """Return the closure's loss with its graph, and a `Replay`. ``.grad`` then holds that loss's gradient alone.

        If the closure returns no graph and none is ``required``, this is `evaluate`, and the `Replay` is None.
        """
        if not self._expects_graph:  # so Lightning's steps neither keep their graph nor leave torch.compile
            if not _has_graph(loss := self.evaluate(closure)):
                return loss, None
            self._expects_graph = True
            self._clear()
        has_earlier, rerun = self._clear_spent(), Rerun(self._model, self._parameters())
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
            rerun.rewind()
            with self._kernels():
                loss, terms = self._call(closure, retain_graph=True)
        if terms is None:
            with self._kernels():
                self._backward(loss, retain_graph=True)
        else:
            _check_loss(loss)
            _check_total(loss, terms)
        return loss, functools.partial(self._replay, rerun)

    def _call(self, closure: Callable[[], Any], retain_graph: bool) -> tuple[Any, list[tuple[Tensor, bool]] | None]:
        """The closure's result, and the scalars that it called ``backward`` on, or None if it wrote no gradients."""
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
        """The identity and the version counter of each ``.grad``, which show whether a backward pass has written."""
        return {(WeakIdRef(p.grad), version(p.grad)) for p in self._parameters() if p.grad is not None}

    def _clear_spent(self) -> bool:
        """Clear the gradients, unless some are newer than the latest step. Returns whether they were kept."""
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
        """Run eagerly and, if needed, unfused, so that the graph gives curvature products and dropout repeats."""
        with Eager(), contextlib.ExitStack() as stack:
            if self._unfuses:
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
                stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
                torch.backends.cudnn.enabled = False
            yield

    @contextlib.contextmanager
    def _replay(self, rerun: Rerun) -> Iterator[None]:
        with rerun(), self._passes.paused(), self._kernels():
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
    """Raise unless ``loss``, which gives curvature and trials, is the total of the ``terms`` that gave the gradient."""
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
