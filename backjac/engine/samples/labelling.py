"""Labelling a forward pass under one `Reading`: first the recorded flows of data, then the graph that they enter."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from backjac._torch import Edge, Layout, option
from backjac.engine import ops
from backjac.engine.graph.steps import Graph, Step
from backjac.engine.graph.structure import Place
from backjac.engine.samples import data_moves
from backjac.engine.samples.flows import ENTERED_KINDS, ENTRIES, LOSS, DataStep, Flow, Reading, Source
from backjac.engine.samples.labels import Label, Meeting, Mixer, Mixing, meet, mixes_by_statistics, through
from backjac.engine.samples.sample_index import SampleIndex


@dataclass
class GraphLabels:
    """The labels of one graph, by position, so that they outlive it.

    Attributes:
        entries: By place, the label of the data that enters the graph there, if that has owners.
        last_proven: The owners of the last values that rules have proved, on each way up.
        shared: The bits of `Label.sources` whose arguments turned out to hold no batch.
        asked: The rules' answers for one of each set of alike steps with equal labels on their operands.
    """

    labels: dict[Place, Label] = field(default_factory=dict)
    entries: dict[Place, Label] = field(default_factory=dict)
    last_proven: dict[Place, SampleIndex] = field(default_factory=dict)
    shared: int = 0
    asked: dict[Place, Meeting | None] = field(default_factory=dict)

    def proof_ends(self, graph: Graph) -> dict[Edge, SampleIndex]:
        """`last_proven`, with the edges of this live graph as its keys."""
        nodes, outputs = graph.trace.nodes, graph.wiring.target_outputs
        return {(nodes[at], outputs.get(at, output)): owners for (at, output), owners in self.last_proven.items()}

    def data(self, samples: int) -> set[int]:
        """The positions of the steps that were computed from a batch of ``samples`` rows."""
        return {at for (at, _), each in self.labels.items() if each.sources & ~self.shared and each.samples == samples}


class _KnownLabels(dict[Hashable, GraphLabels]):
    """Cached labels. A `Sizes` keeps them by the labels that enter the graph, and a `Form` by their `_outline`."""


Entries = Mapping[Place, tuple[Label, bool]]  #: by place, the label of entering data, and its `Flow.is_weak`


class Labeller:
    """Labels the flows and graphs of one backward pass under one `Reading`, and remembers the results.

    Attributes:
        reads_loss: Whether the reading holds for the loss's sources too. A statement says nothing of the arguments.
    """

    def __init__(self, reading: Reading = Reading(), reads_loss: bool = False) -> None:  # noqa: B008
        self.reading, self.reads_loss = reading, reads_loss
        self._found: dict[DataStep | Source, Mapping[int, Label | None]] = {}
        self._graphs: dict[Graph, GraphLabels] = {}
        self._sources = 0

    def of_graph(self, graph: Graph, given: Mapping[Place, Label] | None = None) -> GraphLabels:
        """The labels of a graph's tensors, from the data that enters it. Those ``given`` override the rules."""
        if graph not in self._graphs:
            entries = {
                (position, output): (label, flow.is_weak)
                for position, each in enumerate(graph.wiring.types)
                if (each.kind in ENTERED_KINDS or not each.is_built_in)
                and ENTRIES in graph.trace.nodes[position].metadata
                for output, flow in _entries(graph, position).items()
                if (label := self.of_flow(flow))
            }
            self._graphs[graph] = _cached_labels(graph, entries, given or {})
        return self._graphs[graph]

    def of_flow(self, flow: Flow) -> Label | None:
        todo = [flow.step]  # a work list, since a frozen backbone is deeper than the stack
        while todo:
            step = todo[-1]
            if step in self._found:
                todo.pop()
            elif isinstance(step, Source):
                self._found[step] = {0: self._of_source(step)}
            elif missing := [each.step for each in step.flows() if each.step not in self._found]:
                todo += missing
            else:
                self._found[step] = self._of_step(step)
        return self._known(flow)

    def assume(self, source: Source, owners: SampleIndex) -> None:
        """Fix the owners of ``source``, which is an output of the model whose samples are settled."""
        self._found[source] = {0: Label(owners.samples, 1, owners)}

    @property
    def data_steps(self) -> list[DataStep]:
        """The operations on data that have been labelled so far."""
        return [step for step in self._found if isinstance(step, DataStep)]

    def _known(self, flow: Flow | None) -> Label | None:
        return flow and self._found[flow.step].get(flow.output)

    def _of_source(self, source: Source) -> Label | None:
        if source.is_of_loss and not self.reads_loss:
            return None
        self._sources += 1
        bit, known = 1 << self._sources, source.known
        if known and self.reading.keeps_known(source):
            return known._replace(sources=bit)
        owners = self.reading.owners(source)
        return Label(owners.samples, bit, owners) if owners else None

    def _of_step(self, step: DataStep) -> dict[int, Label | None]:
        operands = {slot: label for slot, each in enumerate(step.inputs) if (label := self._known(each.flow))}
        if step.op is ops.Attention:  # its mask says nothing of whose the result is
            operands = {slot: label for slot, label in operands.items() if slot < 3}
        if not (step.op.moves or issubclass(step.op, ops.Indexed)):
            operands = {
                slot: label._replace(owners=label.owners and data_moves.filled(label.owners, step.inputs[slot].layout))
                for slot, label in operands.items()
            }
        indices = [(each.layout, label) for each in step.indices if (label := self._known(each.flow))]
        moved = _by_moves(step, operands)
        results: dict[int, Label | None] = {}
        for output, layout in enumerate(step.layouts):
            if moved:
                found = [moved[output]]
            else:
                found = [each for slot, label in operands.items() if (each := _by_rule(step, slot, output, label))]
            if not found and not output and layout.shape.numel():
                found = [_by_indices(step, *each) for each in indices]
            entry = step.entries.get(output)
            if (label := self._known(entry)) and entry:
                found.append(found[0].mixed_by(_doubtful_mixer(label)) if found and entry.is_weak else label)
            if found:
                label, _, is_coupling = meet(found, layout)
                for _, index in indices:
                    label = label.mixed_by(None if _is_order(index) else _doubtful_mixer(index))
                is_one_input = any(found[0].sources & other.sources for other in found[1:])
                results[output] = label.mixed_by(_mixer(step, is_one_input)) if is_coupling else label
        return {**results, 0: None} if self.reading.is_table(step) else results


def _entries(graph: Graph, position: int) -> Mapping[int, Flow]:
    entries = graph.trace.nodes[position].metadata[ENTRIES]
    output = graph.wiring.target_outputs.get(position)
    return entries if output is None else {0: entries[output]} if output in entries else {}


def _key(label: Label) -> Hashable:
    return label.samples, label.owners and label.owners.inner, _outline(label)


def _outline(label: Label) -> Hashable:
    """A label without its sizes, as a key."""
    return label.sources, label.owners is None, label.is_proven, label.is_broadcast, label.mixer


def _mixer(step: DataStep, is_certain: bool = True) -> Mixer:
    is_count = not any(operand.layout.dtype.is_floating_point for operand in step.inputs)
    if _is_selection(step):
        return Mixer(Mixing.OF_SELECTION, step.describe())
    is_certain = is_certain and not (step.is_detached or is_count)
    return Mixer(Mixing.OF_ROWS if is_certain else Mixing.OF_CONSTANTS, step.describe())


def _is_selection(step: Step | DataStep) -> bool:
    """Whether the step leaves rows out by their values, as topk does. A sort does so only in the loss."""
    return step.op.kinked and (step.op.selects or (isinstance(step, DataStep) and step.where == LOSS))


def batch_statistics(step: DataStep) -> Mixer:
    return Mixer(Mixing.OF_STATISTICS, f"BatchNorm in training mode ({step.where})")


def _doubtful_mixer(label: Label) -> Mixer | None:
    """The mixer of indices with this label, made doubtful: the entries that they pick keep their own gradients."""
    return label.mixer and label.mixer._replace(mixing=Mixing.OF_CONSTANTS)


def _is_order(index: Label) -> bool:
    """Whether these indices only arrange rows, as those of experts and packed sequences do."""
    return not index.owners and (index.mixer is None or index.mixer.mixing is not Mixing.OF_SELECTION)


def _by_rule(step: DataStep, slot: int, output: int, label: Label) -> Label | None:
    """An output's label by one operand: `through`, plus the indexing and mixing that a planner sees in the graph."""
    op, owners = step.op, label.owners
    has_values = step.layouts[0].device.type != "meta"
    if step.view and slot and owners and label.samples > 1 and step.inputs[slot].layout.shape.numel():
        return _with_owners(label, data_moves.written_into(step, owners) if has_values else None)
    found = through(step, slot, output, label)
    if found is None or owners is None or label.samples <= 1:
        return found
    if found.owners and mixes_by_statistics(step, slot, found.owners):
        return found.mixed_by(batch_statistics(step))
    if found.owners:
        return found
    if issubclass(op, ops.Indexed):
        writes = issubclass(op, ops.Write)
        has_indices = option(step.node, "index", None) is not None or option(step.node, "indices", None)
        indexer = op.indexer(step.node) if has_indices and has_values else None
        if indexer is None or (writes and not slot):
            return _with_owners(label, owners if writes else None)
        found = _with_owners(label, data_moves.indexed(step, indexer, slot, owners))
        return found if found.owners else found.mixed_by(_mixer(step))
    if slot and step.inputs[0].flow is None and option(step.node, "reduction", None):
        return found  # a loss adds up the samples' own terms, and `Terms` reads its node
    operand, shape = step.inputs[slot].layout, step.layouts[output].shape
    if op is ops.Attention and owners.axis(operand.shape) == 1 and shape[:2] == operand.shape[:2]:
        return _with_owners(label, owners.moved(operand.shape, 1, shape, 1))  # a batch without heads stands for them
    is_known = op.mixes_other_axes or not shape
    acts_along_samples = is_known and owners.axis(operand.shape) is not None
    are_offsets = not operand.dtype.is_floating_point and operand.shape == shape  # or an order
    return found.mixed_by(_mixer(step)) if acts_along_samples and not (op.moves or are_offsets) else found


def _with_owners(label: Label, owners: SampleIndex | None) -> Label:
    return label._replace(owners=owners, is_proven=label.is_proven and owners is not None, is_broadcast=False)


def _by_moves(step: DataStep, operands: Mapping[int, Label]) -> list[Label] | None:
    """The labels of the outputs of a call that rearranges rows, found by repeating it; None if rules do as well."""
    if not (step.call and operands) or step.layouts[0].device.type == "meta":
        return None
    owners = {slot: label.owners for slot, label in operands.items() if label.owners and label.samples > 1}
    if len(owners) < len(operands) or len({each.samples for each in owners.values()}) > 1:
        return None
    output = next((index for index, layout in enumerate(step.layouts) if layout.shape.numel()), 0)
    kept = [through(step, slot, output, label) for slot, label in operands.items()]
    if all(label is None or (label.owners and label.owners.ids is None) for label in kept):
        return None
    unowned = [label._replace(owners=None, is_broadcast=False) for label in operands.values()]
    joint = meet(unowned, step.layouts[0]).label
    return [joint._replace(owners=each) for each in data_moves.rearranged(step, owners)]


def _by_indices(step: DataStep, index: Layout, label: Label) -> Label:
    """The label of a lookup's result, from that of its indices: an embedding belongs to the sample of its token."""
    label = label._replace(mixer=None) if issubclass(step.op, ops.Indexed) and _is_order(label) else label
    if label.owners is None or label.samples <= 1:
        return label._replace(is_broadcast=False)
    if step.op is ops.EmbeddingBag:
        owners = data_moves.of_bags(step, label.owners)
        return _with_owners(label._replace(samples=owners.samples), owners)
    return _with_owners(label, data_moves.of_indices(step, index, label.owners))


def _cached_labels(graph: Graph, entries: Entries, given: Mapping[Place, Label]) -> GraphLabels:
    labels = [*(label for label, _ in entries.values()), *given.values()]
    if any(label.owners and label.owners.ids is not None for label in labels):
        return _label_steps(graph, entries, given)  # they hold for this pass alone
    sizes, places = graph.trace.sizes, (*entries, *(is_weak for _, is_weak in entries.values()), *given)
    if (key := (*places, *map(_key, labels))) not in (known := sizes.table(_KnownLabels)):
        earlier, outline = sizes.form.table(_KnownLabels), (*places, *map(_outline, labels))
        found = _resized(earlier[outline], graph, entries, given) if outline in earlier else None
        if found is None:
            found = earlier[outline] = _label_steps(graph, entries, given)
        known[key] = found
    return known[key]


def _resized(old: GraphLabels, graph: Graph, entries: Entries, given: Mapping[Place, Label]) -> GraphLabels | None:
    """The labels from ``old`` ones for other sizes. None unless labels that were equal then are equal again."""
    new: dict[int, Label] = {}  # by the `id` of the old one

    def succeeds(label: Label, before: Label) -> bool:
        return _outline(label) == _outline(before) and _key(label) == _key(new.setdefault(id(before), label))

    if not all(succeeds(label, old.labels[place]) for place, label in given.items()):
        return None
    for (position, output), before in old.asked.items():
        sources = graph.wiring.operands[position]
        operands = {slot: new[id(old.labels[place])] for slot, place in sources.items() if place in old.labels}
        now = _label_step(Step(graph.trace, position), output, operands, entries.get((position, output)))
        if (now or before) and not (now and before and now.shared == before.shared and succeeds(now[0], before[0])):
            return None
    labels = {place: new[id(label)] for place, label in old.labels.items()}
    proven = {place: owners for place in old.last_proven if (owners := labels[place].owners)}
    return GraphLabels(labels, {place: entries[place][0] for place in old.entries}, proven, old.shared)


def _label_steps(graph: Graph, entries: Entries, given: Mapping[Place, Label]) -> GraphLabels:
    """Label all steps of the graph, from the targets up."""
    wiring, sizes, result = graph.wiring, graph.trace.sizes, GraphLabels(dict(given))
    labels = result.labels
    alike: dict[Hashable, Meeting | None] = {}
    distinct: dict[Hashable, Label] = {}  # equal labels are one object, so that alike steps are known by identity
    for position in reversed(range(len(wiring.types))):
        operands = {slot: labels[place] for slot, place in wiring.operands[position].items() if place in labels}
        for output in wiring.used[position]:
            entry = entries.get(place := (position, output))
            if place in given or not (operands or entry):
                continue
            key = place if entry else (sizes.likeness[position], output, *operands, *map(id, operands.values()))
            if key not in alike:
                meeting = _label_step(Step(graph.trace, position), output, operands, entry)
                if meeting and (meeting.label.owners is None or meeting.label.owners.ids is None):
                    meeting = meeting._replace(label=distinct.setdefault(_key(meeting.label), meeting.label))
                alike[key] = result.asked[place] = meeting
            if meeting := alike[key]:
                labels[place] = meeting.label
                result.shared |= meeting.shared
                if entry and entry[0].owners and not (entry[1] and operands):
                    result.entries[place] = entry[0]
                for slot, label in () if meeting.label.is_proven else operands.items():
                    if label.is_proven and label.owners and not label.sources & meeting.shared:
                        result.last_proven[wiring.operands[position][slot]] = label.owners
    for root in filter(None, wiring.roots):  # what holds the batch on another way is not shared
        result.shared &= ~labels[root].sources if root in labels else -1
    return result


def _label_step(
    step: Step, output: int, operands: Mapping[int, Label], entry: tuple[Label, bool] | None
) -> Meeting | None:
    """The label of one output of a step. Weak entering data count only if no operand has a label."""
    label, is_weak = entry or (None, False)
    meeting = _meeting_at(step, output, operands, None if is_weak and operands else label)
    return meeting._replace(label=meeting.label.mixed_by(_doubtful_mixer(label))) if meeting and label else meeting


def _meeting_at(step: Step, output: int, operands: Mapping[int, Label], entry: Label | None) -> Meeting | None:
    found = [each for slot, label in operands.items() if (each := through(step, slot, output, label))]
    layout = step.layouts[output]
    if _is_selection(step) and found and operands[0].owners and not found[0].owners:
        found = [found[0].mixed_by(Mixer(Mixing.OF_SELECTION, step.describe()))]
    meeting = meet(found, layout) if found else None
    if entry is None:
        return meeting
    # Whether the rules have followed the data is no matter for the planner, which sees only the graph.
    entry = entry._replace(is_proven=entry.owners is not None)
    if meeting is None:
        return Meeting(entry)
    label, shared, is_coupling = meet([meeting.label, entry], layout)
    if is_coupling:
        mixing = Mixing.OF_ROWS if meeting.label.sources & entry.sources else Mixing.OF_CONSTANTS
        label = label.mixed_by(Mixer(mixing, step.describe()))
    return Meeting(label, meeting.shared | shared, is_coupling)
