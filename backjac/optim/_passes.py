"""Following the user's backward passes between two steps."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from backjac._shards import own_shards
from backjac._torch.compiler import Eager
from backjac.engine import Backward, Observer, Quantity, Request, Results
from backjac.extensions.sharding import Shards
from backjac.optim._ranks import StateOwners, Sums
from backjac.optim._scaler import only_scale


class Passes(Observer):
    """Adds up what is measured on the backward passes whose gradients ``.grad`` holds.

    Args:
        model: The model to watch.
        parameters: Returns the optimizer's parameters.
        measures: Says whether the coming step wants a measurement. Until it is made, compiled code runs eagerly.
        choose: Returns the quantity for a pass, given that pass's number since the latest step.
        summands: Turns that quantity and its results into terms that add up.
        owners: Under FSDP, the ranks add up each layer's terms at once, and only its owner keeps them.

    Attributes:
        sums: The total since the latest `forget`.
        count: The number of passes in that total.
        is_held_back: Whether FSDP has yet to put the gradients of the latest pass into ``.grad``.
        scales: For each measured pass, the `only_scale` of its loss.
    """

    def __init__(
        self,
        model: nn.Module,
        parameters: Callable[[], Sequence[Tensor]],
        measures: Callable[[], bool],
        choose: Callable[[int], Quantity],
        summands: Callable[[Quantity, Results], Sums],
        owners: StateOwners,
    ) -> None:
        self._parameters, self._quantity_for, self._summands, self._owners = parameters, choose, summands, owners
        this = weakref.proxy(self)  # in a cycle, a discarded observer would go on measuring
        super().__init__(model, lambda: this._wanted(), lambda results: this._take(results))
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
        self.count, self._accumulated, self.is_held_back = 0, False, False
        self._eager.renew()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Measure nothing in the block."""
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
        if request is not None and self._owners.is_sharded:
            request = self._swept_first(request, backward) if request.quantities else None
        if self._terms is not None and self._accumulates:
            for root, grad in zip(backward.roots, backward.grads):
                value = root.detach() * grad.detach() if isinstance(root, Tensor) else torch.tensor(torch.nan)
                self._terms.append((value.sum(), request is not None))
        return request

    def _swept_first(self, request: Request, backward: Backward) -> Request:
        """Measure a sharded model now. What is left for the user's pass is to add that to the total."""
        shards, sums, of_loss = Shards.of(request.objective, backward, request.quantities), Sums(), Sums()
        assert shards is not None
        self.is_held_back = not all(unit.synchronises for unit in self._owners.units)

        def send(parameter: Tensor, value: object) -> None:
            own = self._summands(self._chosen, {parameter: value})
            if (total := self._owners.pool(parameter, own.pop(parameter, []))) is not None:
                sums[parameter] = total
            of_loss.update(own)

        shards.sweep(send)
        sums |= self._owners.ranks.pool(of_loss, {None: own_shards(self._parameters())[0]})
        return Request(shards.graph, (), lambda _: self._add(sums))

    def _wanted(self) -> Sequence[Quantity]:
        if self._paused or not self._measures():
            return ()
        if self.sums and not (self.is_held_back or has_gradient(self._parameters(), self._owners)):
            self.forget()  # as after model.zero_grad()
        # The results of autograd.grad may be assigned to .grad. Beside a call of backward, they serve something else.
        if self._accumulated and not self._accumulates:
            return ()
        if self._accumulates and not self._accumulated:
            self.forget()
        self.count, self._accumulated = self.count + 1, self._accumulates
        self._chosen = self._quantity_for(self.count)
        return [self._chosen]

    def _take(self, results: Sequence[Results]) -> None:
        self._add(self._summands(self._chosen, results[0]))

    def _add(self, sums: Sums) -> None:
        for key, tensors in sums.items():
            earlier = self.sums.get(key, [])
            if [tensor.shape for tensor in earlier] == [tensor.shape for tensor in tensors]:
                tensors = [old + new for old, new in zip(earlier, tensors)]
            self.sums[key] = tensors


def has_gradient(parameters: Sequence[Tensor], owners: StateOwners) -> bool:
    """Whether any entry of a ``.grad`` is other than zero, on any rank."""
    gradients = own_shards([parameter.grad for parameter in parameters if parameter.grad is not None])
    return owners.any(any(gradient.to_dense().any() for gradient in gradients))
