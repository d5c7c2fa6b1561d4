"""The terms that a loss is made of, and whether each has one sample or several."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from torch import Tensor

from backjac._torch import Edge, is_custom, option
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
    def are_coupled(self) -> bool:
        """Whether some entry that a nonlinear operation of the loss makes depends on the outputs of two samples."""
        inside: set[Step] = set()
        for step in self.graph.steps if self.samples > 1 else ():
            if step.op.kinked and not step.op.elementwise and self._chooses_among_samples(step):
                return True
            if step not in inside:
                if step.is_linear or is_fused_loss(step):
                    continue
                sums_entries = option(step.node, "reduction", 0)  # or the rows of its operands
                groups = (
                    [[value for _, value in step.operands]] if sums_entries else [[Value(step, i)] for i in step.used]
                )
                if not all(map(self.have_one_sample, groups)):
                    return True
            inside.update(value.step for _, value in step.operands)
        return False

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


def is_fused_loss(step: Step) -> bool:
    return is_custom(step.node) and not (step.layouts[0].shape or step.op.identity) and bool(step.operands)
