"""A loss taken apart into the tensors that it adds up, for callers that give each sample a weight of its own."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from backjac import _torch
from backjac._torch import Edge, layout_of, operands_of
from backjac.engine.graph.trace import walk
from backjac.engine.marks import marks_on
from backjac.engine.ops import sums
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
        return operands_of(self.edge[0]) if self.reduces else [self.edge]

    @property
    def reads_data(self) -> bool:
        """Whether the summand was computed from the batch, as a penalty on the weights is not."""
        return any(ENTRIES in node.metadata or marks_on(node) for node in walk([self.edge[0]]))

    @property
    def has_mixed_targets(self) -> bool:
        """Whether a loss function got data in which rows have met. The `values` do not show that."""
        entered = self.edge[0].metadata.get(ENTRIES, {}).values() if self.reduces else ()
        labels = (Labeller().of_flow(flow) for entry in entered for flow in entry.step.flows())
        return any(label and label.mixer for label in labels)

    def gradients(self) -> list[Tensor]:
        """The gradients of the sum, without the factor, by the `values`. The caller may change them in place."""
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
    """The summands below all sums, means and constant factors of ``loss``, in an order that no batch size changes."""
    return list(_summands(_torch.edge_of(loss), 1.0))


def _summands(edge: Edge, factor: float) -> Iterator[Summand]:
    if (factors := sums.coefficients(edge)) is None:
        yield Summand(edge, factor * sums.mean_factor(edge[0]) if sums.is_mean(edge[0]) else factor)
    for source, own in zip(edge[0].next_functions, factors or ()):
        if source[0] is not None:
            yield from _summands(source, factor * own)
