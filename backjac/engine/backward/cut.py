"""Where the samples' own computation ends, if the loss reads parameters past the model's outputs.

| A parameter's term | It is |
|---|---|
| Meets the rows of the samples | Theirs. The cut moves up to the last values that have owners |
| Meets rows that are mixed already | Refused |
| Is a scalar that is only added, and reads parameters and numbers | A penalty, which belongs to no sample |
| Is that, but also reads a tensor without a gradient | Refused, unless `penalty` has marked it |
| Is that, but its parameter meets the samples in the loss, and only there | Refused, unless `penalty` has marked it |
| Is that, but adds up parameters or logarithms, as a log-determinant does | Refused, unless `penalty` has marked it |
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from backjac._torch import Edge, Node, can_save, is_custom, stored_tensors
from backjac.engine import ops
from backjac.engine.graph.steps import Graph, Step, Value
from backjac.engine.graph.trace import walk
from backjac.engine.marks import marks_on
from backjac.engine.ops import FUSED_LOSS_REMEDY
from backjac.engine.samples.labelling import Labeller
from backjac.engine.samples.labels import Label
from backjac.engine.samples.sample_index import SampleIndex
from backjac.errors import UnattributableError


class Bypass(NamedTuple):
    """A step by which data reaches, or may reach, a parameter past the outputs."""

    parameter: str
    step: Step

    def unattributable(self) -> UnattributableError:
        return self._refusal(
            "so it is not known which samples that term belongs to",
            "If it has a row for each sample, pass it through backjac.per_sample(rows). If all have the same share, "
            "write backjac.per_sample(losses + share).sum().",
        )

    def without_curvature(self) -> UnattributableError:
        return self._refusal(
            "so its curvature would be left out",
            "Let the model return what the loss needs, expanded to one row for each sample, or pass that through "
            "backjac.per_sample.",
        )

    def _refusal(self, consequence: str, remedy: str) -> UnattributableError:
        remedy += " Mark a term of no sample with backjac.penalty(term)."
        if is_custom(self.step.node):
            remedy = f"{FUSED_LOSS_REMEDY} Other terms need backjac.per_sample or backjac.penalty."
        return UnattributableError(
            f"The loss reads parameter '{self.parameter}' past the model's outputs, in {self.step.describe()}, "
            f"{consequence}. {remedy}"
        )


class Cut:
    """Sorts the terms of a loss.

    Args:
        roots: The loss.
        outputs: The model's, with their samples.
        parameters: By name, those that the loss reaches past the outputs.
        others: The other leaves of the graph.
        penalties: The marked terms, which are left out.
        labeller: Tells what else was computed from the batch.

    Attributes:
        owners: The last values that have samples, on the ways that meet a parameter. Empty if none is needed.
        with_data: Where a parameter meets data.
        lost: Where it does so, or may, in a way that leaves no samples.
        doubtful: Where it is combined, entry by entry, with what is seldom data: an anchor, or importances. Or
            where a penalty looks like the normaliser of a likelihood, which the samples share out.
        linear: A term that is linear in parameters. It may be such a normaliser too, but has no curvature.
    """

    def __init__(
        self,
        roots: Sequence[Edge],
        outputs: Mapping[Edge, SampleIndex],
        parameters: Mapping[str, Edge],
        others: Sequence[Edge],
        penalties: Sequence[Edge],
        labeller: Labeller,
    ) -> None:
        graph = Graph(roots, [*outputs, *parameters.values(), *others, *penalties], stop={*outputs, *penalties})
        self._samples = next(iter(outputs.values())).samples
        self._labels = labeller.of_graph(graph, given_labels(graph, outputs)).labels
        self._reads = {step: name for name, step in zip(parameters, graph.targets[len(outputs) :]) if step}
        self.owners: dict[Edge, SampleIndex] = {}
        self.with_data: Bypass | None = None
        self.lost: Bypass | None = None
        self.doubtful: Bypass | None = None
        self.linear: Bypass | None = None
        self._normalisers: dict[Step, bool] = {}  # see `_note_normaliser`; each with whether it holds a logarithm
        self._penalized: dict[Node, Bypass] = {}
        self._sums, self._ended = only_added(graph), set[Step]()
        self._marked = set(graph.targets[len(graph.targets) - len(penalties) :])  # and what is computed from them
        for step in reversed(graph.steps):
            self._visit(step)
        for root in filter(None, graph.roots):
            self._end(root, root.step)
        self.has_penalty = bool(self._penalized)
        if self.owners and self.has_penalty:  # as a likelihood's `len(x) * log_std` is, which the samples share out
            of_the_loss = set(walk(node for node, _ in self.owners)).difference(walk(node for node, _ in outputs))
            shared_out = (bypass for node, bypass in self._penalized.items() if node in of_the_loss)
            self.doubtful = self.doubtful or next(shared_out, None)

    def _label(self, value: Value) -> Label | None:
        return self._labels.get((value.step.position, value.output))

    def _visit(self, step: Step) -> None:
        operands = [value for _, value in step.operands]
        weighty = [value for value in operands if value.step in self._reads]
        if not self._marked.isdisjoint(value.step for value in operands):
            self._marked.add(step)
        if not weighty:
            return
        self._reads[step] = self._reads[weighty[0].step]
        labels = [self._label(Value(step, output)) for output in step.used]
        if not any(labels):
            self._note_normaliser(step, weighty)
            return
        shared = [value for value in weighty if not self._label(value)]
        penalties = [value for value in shared if step in self._sums and value.layout.shape.numel() == 1]
        has_owners = all(label and label.owners and label.samples == self._samples for label in labels)
        is_owned = has_owners and step not in self._marked
        if is_owned and step.op.elementwise and any(value.layout.shape for value in weighty if value not in shared):
            penalties = []  # added to rows that read parameters too, as a likelihood's normaliser is
        if is_owned and not penalties and self._ended.isdisjoint(value.step for value in operands):
            self.with_data = self.with_data or Bypass(self._reads[step], step)
            return
        self._ended.add(step)
        for value in weighty:
            if value in shared and value not in penalties:
                self._lose(Bypass(self._reads[value.step], step))
            else:
                self._end(value, step)

    def _note_normaliser(self, step: Step, operands: Sequence[Value]) -> None:
        """Note a term that is linear in parameters or in logarithms, as the normaliser of a likelihood is.

        One such term among scalars is enough. Entries may also hold what bounds it, as those of a KL divergence do.
        """
        sources, known = [value.step for value in operands], self._normalisers
        found = [known.get(each, False) for each in sources if each in known or not each.operands]
        are_scalars = all(value.layout.shape.numel() == 1 for value in operands)
        if step.op in (ops.Log, ops.LogDeterminant):
            self._normalisers[step] = True
        elif step.is_linear and found and not _is_times_zero(step) and (are_scalars or len(found) == len(sources)):
            self._normalisers[step] = any(found)

    def _end(self, value: Value, user: Step) -> None:
        """``value`` goes into what no single sample owns."""
        step, label = value.step, self._label(value)
        if step not in self._reads or step in self._ended:
            return
        if label and label.owners:
            self.owners[step.node, value.output] = label.owners
        elif label:
            self._lose(Bypass(self._reads[step], user))
        else:
            self._check_penalty(step)

    def _lose(self, bypass: Bypass) -> None:
        self.lost, self.with_data = self.lost or bypass, self.with_data or bypass

    def _check_penalty(self, top: Step) -> None:
        """The graph does not record where a constant came from, so any but a number could be data."""
        if self._normalisers.get(top):
            self.doubtful = self.doubtful or Bypass(self._reads[top], top)
        elif top in self._normalisers or not top.operands:
            self.linear = self.linear or Bypass(self._reads[top], top)
        steps, users = [top], {top: top}
        for step in steps:
            sources = [value.step for _, value in step.operands]
            bypass = Bypass(self._reads[step], step)
            if not sources:
                self._penalized[step.node] = bypass._replace(step=top)
            if marks_on(step.node) or _brings_rows(step):
                self._lose(bypass)
            elif _reads_a_tensor(step) and not _adds_a_number(step, users[step]):
                self.doubtful = self.doubtful or bypass
            new = [source for source in sources if source in self._reads and source not in users]
            steps += new
            users |= dict.fromkeys(new, step)


def given_labels(graph: Graph, owners: Mapping[Edge, SampleIndex]) -> dict[tuple[int, int], Label]:
    """For a graph whose first targets are these tensors."""
    targets = zip(graph.wiring.targets, owners.values())
    return {(position, 0): Label(each.samples, 1, each) for position, each in targets if position is not None}


def only_added(graph: Graph) -> set[Step]:
    """The steps that are linear, as all are that lie above them."""
    found, below_curves = set[Step](), set[Step]()
    for step in graph.steps:
        if step.is_linear and step not in below_curves:
            found.add(step)
        else:
            below_curves.update(value.step for _, value in step.operands)
    return found


def _is_times_zero(step: Step) -> bool:
    """Whether this is ``0 * term``, by which a loss keeps DDP from missing unused parameters."""
    constant = ops.sums.constant_of(step.node) if step.op is ops.Product else None
    return constant is not None and ops.sums.is_number(constant) and bool(constant == 0)


def _brings_rows(step: Step) -> bool:
    """Whether a constant, or a number of copies, decides how many entries the step works on. A batch would."""
    op, operands = step.op, [value for _, value in step.operands]
    if op.looks_up or (operands and all(map(_is_copies, operands))):
        return True
    if not _reads_a_tensor(step):
        return False
    if op.elementwise:
        return all(value.layout.shape != step.layouts[0].shape for value in operands)
    return issubclass(op, (ops.MatrixProduct, ops.Layered, ops.Distances, ops.Take))


def _is_copies(value: Value) -> bool:
    return value.step.op.repeats and value.layout.shape != value.step.input_layouts[0].shape


def _reads_a_tensor(step: Step) -> bool:
    """Whether the step has an operand without a gradient that is, or may be, more than a number."""
    op = step.op
    if not step.operands or (op.kinked and not op.elementwise):  # the indices of a maximum are its own result
        return False
    if any(can_save(step.node, name) for name in ("index", "mask", "condition")) or op is ops.NllLoss:
        return True
    if None not in step.inputs or (op.elementwise and not step.layouts[0].shape):
        return False
    if constants := [each for each in stored_tensors(step.node) if not each.requires_grad]:
        return not op.elementwise or any(each.dim() for each in constants)
    # A constant that is added is not saved. It counts as a number, such as an epsilon, unless it is an anchor for a
    # parameter itself, or gives the result its shape.
    ((_, operand), *_) = step.operands
    return not op.elementwise or operand.layout.shape != step.layouts[0].shape or _is_parameter(operand.step)


def _adds_a_number(step: Step, user: Step) -> bool:
    """For ``parameter + constant``: the step that uses the sum may have saved it, and that shows the constant."""
    is_sum = issubclass(step.op, ops.SignedSum)
    parameter = getattr(step.node.next_functions[0][0], "variable", None) if is_sum else None
    total = next((each for each in stored_tensors(user.node) if each.grad_fn is step.node), None)
    if parameter is None or total is None or total.is_meta:
        return False
    constant = (total - parameter).detach()
    size = total.detach().abs().max() + parameter.detach().abs().max()
    return bool(constant.max() - constant.min() <= 2 * torch.finfo(total.dtype).eps * size)


def _is_parameter(step: Step) -> bool:
    while len(step.operands) == 1 and (step.op.moves or step.op.reshapes):
        step = step.operands[0][1].step
    return not step.operands
