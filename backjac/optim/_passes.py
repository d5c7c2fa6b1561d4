"""Following the user's backward passes between two steps."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from backjac._torch.compiler import Eager
from backjac.engine import Backward, Observer, Quantity, Request, Results
from backjac.optim._ranks import Sums
from backjac.optim._scaler import only_scale


class Passes(Observer):
    """Adds up what is measured on the backward passes whose gradients ``.grad`` holds.

    Args:
        model: The one that is watched.
        parameters: Returns those of the optimizer.
        measures: Says whether the coming step wants a measurement. Until it is made, compiled code runs eagerly.
        choose: From the number of a pass since the latest step to the quantity for it.
        summands: From that quantity and its results to terms that add up.

    Attributes:
        sums: The total since the latest `forget`.
        count: How many passes it is of.
        scales: For each of them, the factor of its loss that a `GradScaler` would have given; None if that is unclear.
    """

    def __init__(
        self,
        model: nn.Module,
        parameters: Callable[[], Sequence[Tensor]],
        measures: Callable[[], bool],
        choose: Callable[[int], Quantity],
        summands: Callable[[Quantity, Results], Sums],
    ) -> None:
        self._parameters, self._quantity, self._summands = parameters, choose, summands
        this = weakref.proxy(self)  # in a cycle, a discarded observer would go on measuring
        super().__init__(model, lambda: this._wanted(), lambda results: this._add(results))
        self._measures, self._eager = measures, Eager(measures)
        self._paused = self._accumulates = False
        self._terms: list[tuple[Tensor, bool]] | None = None
        self.forget()

    def close(self) -> None:
        """Stop watching."""
        super().close()
        self._eager.close()

    def forget(self) -> None:
        """Start a new total."""
        self.sums: Sums = {}
        self.scales: list[Tensor | None] = []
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
        self.retain_graph, self._terms = retain_graph, []
        try:
            yield self._terms
        finally:
            self.retain_graph, self._terms = False, None

    def request(self, backward: Backward) -> Request | None:
        self._accumulates = backward.accumulate_grad
        request = super().request(backward)
        if request is not None and request.quantities:
            self.scales.append(only_scale(request.objective))
        if self._terms is not None and self._accumulates:
            for root, grad in zip(backward.roots, backward.grads):
                value = root.detach() * grad.detach() if isinstance(root, Tensor) else torch.tensor(torch.nan)
                self._terms.append((value.sum(), request is not None))
        return request

    def _wanted(self) -> Sequence[Quantity]:
        if self._paused or not self._measures():
            return ()
        if self.sums and not any(p.grad is not None and p.grad.to_dense().any() for p in self._parameters()):
            self.forget()  # as after model.zero_grad()
        # The results of autograd.grad may be assigned to .grad. Beside a call of backward, they serve something else.
        if self._accumulated and not self._accumulates:
            return ()
        if self._accumulates and not self._accumulated:
            self.forget()
        self.count, self._accumulated = self.count + 1, self._accumulates
        self._chosen = self._quantity(self.count)
        return [self._chosen]

    def _add(self, results: Sequence[Results]) -> None:
        for key, tensors in self._summands(self._chosen, results[0]).items():
            earlier = self.sums.get(key, [])
            if [tensor.shape for tensor in earlier] == [tensor.shape for tensor in tensors]:
                tensors = [old + new for old, new in zip(earlier, tensors)]
            self.sums[key] = tensors
