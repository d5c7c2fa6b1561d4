"""The terms that a loss is made of, and whether each has one sample or several."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from torch import Tensor

from backjac._torch import Edge, is_custom, option
from backjac.engine import ops
from backjac.engine.backward.cut import given_labels
from backjac.engine.graph.steps import Graph, Step, Value
from backjac.engine.samples.forward import owners_above
from backjac.engine.samples.labelling import Labeller
from backjac.engine.samples.labels import Label, Mixer, through
from backjac.engine.samples.sample_index import SampleIndex, agreed


class Terms:
    """What lies between the roots of ``graph`` and its targets, which have these ``owners``."""

    def __init__(
        self, graph: Graph, grads: Sequence[Tensor], owners: Mapping[Edge, SampleIndex], labeller: Labeller
    ) -> None:
        self.graph, self.grads, self._owners, self._labeller = graph, grads, owners, labeller
        self.samples = next(iter(owners.values())).samples

    @functools.cached_property
    def _labels(self) -> dict[tuple[int, int], Label]:
        return self._labeller.of_graph(self.graph, given_labels(self.graph, self._owners)).labels

    @property
    def mixer(self) -> Mixer | None:
        """Where the data that the loss reads was mixed, if the model computes its loss itself."""
        return next((label.mixer for label in self._labels.values() if label.mixer), None)

    @property
    def coupling(self) -> str | None:
        """A nonlinear operation of the loss in which the outputs of two samples meet, or None if there is none."""
        inside: set[Step] = set()
        norms, squares = _squared_norms(self.graph)
        for step in self.graph.steps if self.samples > 1 else ():
            if step.op.kinked and not step.op.elementwise and self._chooses_among_samples(step):
                return step.describe()
            if step not in inside:
                if step.is_linear or is_fused_loss(step) or step in squares:
                    continue
                sums_entries = step in norms or option(step.node, "reduction", 0)  # or the rows of its operands
                groups = (
                    [[value for _, value in step.operands]] if sums_entries else [[Value(step, i)] for i in step.used]
                )
                if not all(map(self.have_one_sample, groups)):
                    return step.describe()
            inside.update(value.step for _, value in step.operands)
        return None

    def _chooses_among_samples(self, step: Step) -> bool:
        """As the hardest examples of a batch are chosen. No derivative shows that the others had a say."""
        operand = step.operands[0][1]
        owners = self.owners_of(operand)
        label = owners and through(step, step.operands[0][0], 0, Label(self.samples, 1, owners))
        return not (step.op.looks_up or (label and label.owners))

    def have_one_sample(self, values: Sequence[Value]) -> bool:
        """For tensors whose entries meet one by one."""
        found = [owners for value in values if (owners := self.owners_of(value))]
        alike = len(values) > 1 and len({value.layout.shape for value in values}) == 1
        return len(found) == len(values) and (not alike or agreed(found, values[0].layout) is not None)

    def owners_of(self, value: Value) -> SampleIndex | None:
        """None if an entry depends on several samples."""
        label = self._labels.get((value.step.position, value.output))
        if label and label.is_proven and label.samples == self.samples:
            return label.owners
        output = self.graph.wiring.target_outputs.get(value.step.position, value.output)
        return owners_above((value.step.node, output), self._owners)


def _squared_norms(graph: Graph) -> tuple[set[Step], set[Step]]:
    """The Euclidean norms that are only squared, and those squares. Such a pair is a sum over the norm's entries."""
    norms = {step for step in graph.steps if step.op is ops.Norm and ops.Norm.is_euclidean(step.node)}
    norms -= {root.step for root in graph.roots if root}
    uses = [(step, value.step) for step in (graph.steps if norms else ()) for _, value in step.operands]
    norms -= {operand for step, operand in uses if not ops.is_square(step.node)}
    return norms, {step for step, operand in uses if operand in norms}


def is_fused_loss(step: Step) -> bool:
    return is_custom(step.node) and not (step.layouts[0].shape or step.op.identity) and bool(step.operands)
