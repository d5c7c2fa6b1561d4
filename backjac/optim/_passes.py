"""Following the user's backward passes between two steps."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from backjac.engine import Observer, Quantity, Results
from backjac.engine.backward.gradient_hooks import Backward
from backjac.engine.backward.run import Request
from backjac.optim._ranks import Sums


class Passes:
    """Adds up what is measured on the backward passes whose gradients ``.grad`` holds.

    Args:
        model: The one that is watched.
        parameters: Returns those of the optimizer.
        choose: From the number of a pass since the latest step to the quantities for it, if any.
        summands: From those quantities and their results to terms that add up.

    Attributes:
        sums: The total since the latest `forget`.
    """

    def __init__(
        self,
        model: nn.Module,
        parameters: Callable[[], Sequence[Tensor]],
        choose: Callable[[int], Sequence[Quantity]],
        summands: Callable[[Sequence[Quantity], Sequence[Results]], Sums],
    ) -> None:
        self._parameters, self._quantities, self._summands = parameters, choose, summands
        this = weakref.proxy(self)  # in a cycle, a discarded observer would go on measuring
        self._observer = _Observer(model, lambda: this._choose(), lambda results: this._receive(results))
        self._chosen: Sequence[Quantity] = ()
        self._paused = False
        self.forget()

    def close(self) -> None:
        """Stop watching."""
        self._observer.close()

    def forget(self) -> None:
        """Start a new total."""
        self.sums: Sums = {}
        self._count, self._accumulated = 0, False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Measure nothing for a while."""
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def evaluate(self, closure: Callable[[], Tensor], retain_graph: bool) -> Tensor:
        """The closure's loss, after a backward pass of its own or else one of ours. No ``.grad`` may be set yet."""
        observer = self._observer
        observer.retain_graph, observer.terms = retain_graph, []
        try:
            with torch.enable_grad():
                loss = closure()
                if all(parameter.grad is None for parameter in self._parameters()):
                    _check_loss(loss)
                    torch.autograd.backward(loss, retain_graph=retain_graph)
                elif retain_graph:
                    _check_loss(loss)
                    _check_total(loss, observer.terms)
        finally:
            observer.retain_graph, observer.terms = False, []
        return loss

    def _choose(self) -> Sequence[Quantity]:
        if self._paused:
            return ()
        if self.sums and not any(p.grad is not None and p.grad.to_dense().any() for p in self._parameters()):
            self.forget()  # as after model.zero_grad()
        # The results of autograd.grad may be assigned to .grad. Beside a call of backward, they serve something else.
        if self._accumulated and not self._observer.accumulates:
            return ()
        if self._observer.accumulates and not self._accumulated:
            self.forget()
        self._count, self._accumulated = self._count + 1, self._observer.accumulates
        self._chosen = self._quantities(self._count)
        return self._chosen

    def _receive(self, results: Sequence[Results]) -> None:
        for index, tensors in self._summands(self._chosen, results).items():
            earlier = self.sums.get(index, [])
            if [tensor.shape for tensor in earlier] == [tensor.shape for tensor in tensors]:
                tensors = [old + new for old, new in zip(earlier, tensors)]
            self.sums[index] = tensors


class _Observer(Observer):
    """Also notes what kind of pass it is asked about.

    Attributes:
        accumulates: Whether the latest pass adds to ``.grad``.
        terms: With ``retain_graph``, each scalar that such a pass differentiated, and whether it met the model.
    """

    accumulates: bool
    terms: list[tuple[Tensor, bool]]

    def request(self, backward: Backward) -> Request | None:
        self.accumulates = backward.accumulate_grad
        request = super().request(backward)
        if self.retain_graph and self.accumulates:
            for root, grad in zip(backward.roots, backward.grads):
                value = root.detach() * grad.detach() if isinstance(root, Tensor) else torch.tensor(torch.nan)
                self.terms.append((value.sum(), request is not None))
        return request


def _check_loss(loss: object) -> None:
    if not (isinstance(loss, Tensor) and loss.requires_grad):
        raise ValueError("The closure must return the loss as it was computed: not detached, not a float.")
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
