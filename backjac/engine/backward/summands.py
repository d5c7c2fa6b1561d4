"""A loss taken apart into the tensors that it adds up, for callers that give each sample a weight of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from backjac import _torch
from backjac._torch import Edge
from backjac.engine.backward.objective import Objective
from backjac.engine.calls import current
from backjac.engine.graph.trace import walk
from backjac.engine.marks import OUTPUTS, Call, Output, marks_on
from backjac.engine.ops import sums
from backjac.engine.samples.coordinates import layout_of
from backjac.engine.samples.flows import ENTRIES
from backjac.engine.samples.labelling import Labeller


class Summand(NamedTuple):
    """``factor`` times the sum of a tensor's entries or, for a loss function that reduces, of its unreduced losses."""

    edge: Edge
    factor: float

    @property
    def reduces(self) -> bool:
        return bool(_torch.option(self.edge[0], "reduction", 0))

    @property
    def values(self) -> list[Edge]:
        """The last tensors in which the samples are still apart."""
        return sums.operands_of(self.edge[0]) if self.reduces else [self.edge]

    @property
    def reads_data(self) -> bool:
        """False for a penalty on the weights."""
        return any(ENTRIES in node.metadata or marks_on(node) for node in walk([self.edge[0]]))

    @property
    def has_mixed_targets(self) -> bool:
        """Whether a loss function got data in which rows have met. The `values` do not show that."""
        entered = self.edge[0].metadata.get(ENTRIES, {}).values() if self.reduces else ()
        labels = (Labeller().of_flow(flow) for entry in entered for flow in entry.step.flows())
        return any(label and label.mixer for label in labels)

    def gradients(self) -> list[Tensor]:
        """Of that sum, without the factor, by the `values`. The caller may change them."""
        node, (shape, dtype, device) = self.edge[0], layout_of(self.edge)
        if not self.reduces:
            return [torch.ones(shape, dtype=dtype, device=device)]
        count = sums.as_float(sums.mean_count(node)) if sums.is_mean(node) else 1.0
        seed = min(count, torch.finfo(dtype).max / 2)  # so that no small quotient is rounded on the way
        grads = _torch.call(node, [torch.full(shape, seed, dtype=dtype, device=device)])
        rest = count / torch.tensor(seed, dtype=dtype).item()
        live = [
            grad.contiguous() for grad, (source, _) in zip(grads, node.next_functions) if source and grad is not None
        ]
        return live if rest == 1 else [grad.mul_(rest) for grad in live]

    def weights(self) -> list[Tensor]:
        """What a mean may have counted: labels, their classes' weights, or a mask. By rows or entries of `values`."""
        return sums.masks(self.edge[0])


def summands(loss: Tensor) -> list[Summand]:
    """Below all sums, means and constant factors. A batch and a single sample give them in the same order."""
    return list(_summands(_torch.edge_of(loss), 1.0))


def _summands(edge: Edge, factor: float) -> Iterator[Summand]:
    if (factors := sums.coefficients(edge)) is None:
        yield Summand(edge, factor * sums.mean_factor(edge[0]) if sums.is_mean(edge[0]) else factor)
    for source, own in zip(edge[0].next_functions, factors or ()):
        if source[0] is not None:
            yield from _summands(source, factor * own)


class WholeLoss(nn.Module):
    """Calls ``function(batch)``, which runs ``modules``. When recorded, the batch is followed through all of it."""

    def __init__(self, function: Callable[[Any], Any], modules: Iterable[nn.Module]) -> None:
        super().__init__()
        self._function = [function]  # in a list, since it may be a module
        for module in modules:
            self.include(module)

    def include(self, module: nn.Module) -> None:
        name = type(module).__name__
        self.add_module(f"{name}#{len(list(self.children()))}" if hasattr(self, name) else name, module)

    def forward(self, batch: Any) -> _Result:
        loss, running, follower = self._function[0](batch), current.stack.running, current.stack.follower
        return _Result(loss, running[-1].call if running else None, follower.record.numbers if follower else [])


class _Result:
    """No container that the hooks look into, so that they mark nothing."""

    def __init__(self, loss: Any, call: Call | None, numbers: list[int]) -> None:
        self.loss, self._call, self.numbers = loss, call, numbers

    def excuse_reads(self) -> bool:
        """Whether data were read into Python before the loss was complete. `objective` then does not refuse that."""
        assert self._call
        escapes, self._call.escapes = self._call.escapes, ()
        return bool(escapes)

    def objective(self, values: list[Edge]) -> Objective:
        """With these as the outputs, and nothing above them. Set its ``grads`` before a backward pass."""
        assert self._call
        for position, (node, index) in enumerate(values):
            node.metadata.setdefault(OUTPUTS, []).append(Output(index, self._call, position))
        roots = [torch.autograd.graph.GradientEdge(*edge) for edge in values]
        return Objective(roots, [torch.ones(()) for _ in values])
