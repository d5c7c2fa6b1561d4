"""Following the user's backward passes between two steps."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from backjac._torch.compiler import Eager
from backjac.engine import Observer, Quantity, Results
from backjac.engine.backward.gradient_hooks import Backward
from backjac.engine.backward.run import Request
from backjac.optim._ranks import Sums


class Passes:
    """Adds up what is measured on the backward passes whose gradients ``.grad`` holds.

    Args:
        model: The one that is watched.
        parameters: Returns those of the optimizer.
        measures: Says whether the coming step wants quantities. Until it is made, compiled code runs eagerly.
        choose: From the number of a pass since the latest step to the quantities for it.
        summands: From those quantities and their results to terms that add up.

    Attributes:
        sums: The total since the latest `forget`.
        count: How many passes it is of.
    """

    def __init__(
        self,
        model: nn.Module,
        parameters: Callable[[], Sequence[Tensor]],
        measures: Callable[[], bool],
        choose: Callable[[int], Sequence[Quantity]],
        summands: Callable[[Sequence[Quantity], Sequence[Results]], Sums],
    ) -> None:
        self._parameters, self._quantities, self._summands = parameters, choose, summands
        this = weakref.proxy(self)  # in a cycle, a discarded observer would go on measuring
        self._observer = _Observer(model, lambda: this._choose(), lambda results: this._receive(results))
        self._measures, self._eager = measures, Eager(measures)
        self._chosen: Sequence[Quantity] = ()
        self._paused = False
        self.forget()

    def close(self) -> None:
        """Stop watching."""
        self._observer.close()
        self._eager.close()

    def forget(self) -> None:
        """Start a new total."""
        self.sums: Sums = {}
        self.count, self._accumulated = 0, False
        self._eager.renew()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Measure nothing for a while."""
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    @contextlib.contextmanager
    def noting(self, retain_graph: bool) -> Iterator[list[tuple[Tensor, bool]]]:
        """Yields a list of each scalar that ``backward`` is called on in the block, and whether it met the model."""
        observer = self._observer
        observer.retain_graph, observer.terms = retain_graph, []
        try:
            yield observer.terms
        finally:
            observer.retain_graph, observer.terms = False, None

    def _choose(self) -> Sequence[Quantity]:
        if self._paused or not self._measures():
            return ()
        if self.sums and not any(p.grad is not None and p.grad.to_dense().any() for p in self._parameters()):
            self.forget()  # as after model.zero_grad()
        # The results of autograd.grad may be assigned to .grad. Beside a call of backward, they serve something else.
        if self._accumulated and not self._observer.accumulates:
            return ()
        if self._observer.accumulates and not self._accumulated:
            self.forget()
        self.count, self._accumulated = self.count + 1, self._observer.accumulates
        self._chosen = self._quantities(self.count)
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
        terms: Unless it is None, each scalar that such a pass differentiated, and whether it met the model.
    """

    accumulates: bool
    terms: list[tuple[Tensor, bool]] | None = None

    def request(self, backward: Backward) -> Request | None:
        self.accumulates = backward.accumulate_grad
        request = super().request(backward)
        if self.terms is not None and self.accumulates:
            for root, grad in zip(backward.roots, backward.grads):
                value = root.detach() * grad.detach() if isinstance(root, Tensor) else torch.tensor(torch.nan)
                self.terms.append((value.sum(), request is not None))
        return request
