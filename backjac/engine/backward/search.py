"""Finding the samples of a model's outputs.

They are the rows of the model's first input, wherever its labels lead. Only where that input is no batch of rows, as
the nodes of graphs are not, do the rows on axis 0 of the outputs count, and only if the input bears that out.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from backjac._torch import Edge, Layout, layout_of
from backjac.engine.backward.arguments import is_time_axis, shared_arguments
from backjac.engine.backward.batch import STATE_THEM, Batch, Owners, are_equal, at_entries
from backjac.engine.graph.steps import Graph, Step, Value
from backjac.engine.ops import MatrixProduct, NoAxis
from backjac.engine.samples.flows import DataStep, Reading, Source
from backjac.engine.samples.forward import owners_above
from backjac.engine.samples.labelling import Labeller
from backjac.engine.samples.labels import Label, Mixer, Mixing
from backjac.engine.samples.plan import Plan
from backjac.engine.samples.routes import operand_owners
from backjac.engine.samples.sample_index import NOBODY, SampleIndex
from backjac.errors import BatchError, CoupledSamplesError, UnsupportedError

_FIRST_INPUT = Mixer(Mixing.OF_CONSTANTS, "an operation across the rows of the model's first argument")
_FURTHER_INPUT = Mixer(
    Mixing.OF_CONSTANTS, "a further argument with as many rows as the batch, which each of them reads"
)


class Search:
    """Tries readings of the arguments, from the cheapest proof to the dearest.

    Args:
        stated: Each output, with its samples if the user has stated them.
        sources: The arguments of the calls that made the outputs.
        graph_of: Returns the graph between some outputs and all leaves.
        prove: Returns the plan for a batch, or raises if its samples are coupled. None for a caller that needs no
            proof.
    """

    def __init__(
        self,
        stated: Mapping[Edge, SampleIndex | None],
        sources: Sequence[Source],
        graph_of: Callable[[Sequence[Edge]], Graph],
        prove: Callable[[Batch], Plan] | None,
    ) -> None:
        self._edges, self._sources, self._graph_of, self._prove = list(stated), sources, graph_of, prove
        self._stated = {edge: owners for edge, owners in stated.items() if owners}

    def find(self) -> Batch:
        samples = max((owners.samples for owners in self._stated.values()), default=None)
        has_those_rows = any(source.shape[0] == samples for source in self._sources)
        labeller = Labeller(Reading(rows=samples if has_those_rows else None, is_stated=bool(self._stated)))
        labels, shared = self._labels(labeller), {}
        if any(label.mixer for label in labels.values()):
            shared = shared_arguments(labeller, self._graph_of(self._edges), self._sources)
        if shared:
            labels = self._labels(labeller := Labeller(labeller.reading._replace(without=frozenset(shared))))
        if samples is not None:
            return self._as_stated(labeller, labels, samples)
        batch = self._followed(labeller, labels)
        is_open = batch.labeller is labeller and not all(shared.values())
        return batch._replace(mixer=batch.mixer or _FURTHER_INPUT) if is_open else batch

    def _followed(self, first: Labeller, labels: dict[Edge, Label]) -> Batch:
        batch = self._in_order(first, labels)
        if batch and batch.rows > 1 and all(_is_folded(*each) for each in batch.owners.items()):
            if all(label.owners for label in labels.values()) or self._plan_agrees(batch):
                return batch  # the usual case. What the rules could not prove, the plan will.
            batch = None
        return self._unusual(first, labels, batch)

    def _labels(self, labeller: Labeller) -> dict[Edge, Label]:
        graph = self._graph_of(self._edges)
        labels = labeller.of_graph(graph).labels
        return {edge: labels[root] for edge, root in zip(self._edges, graph.wiring.roots) if root and root in labels}

    def _as_stated(self, labeller: Labeller, labels: Mapping[Edge, Label], samples: int) -> Batch:
        """The batch whose samples the user stated. Rows that met on the way still count, if they are those samples."""
        owners: Owners = {}
        mixers = []
        for edge in self._edges:
            label = labels.get(edge)
            if own := self._stated.get(edge) or (label and (label.owners or _folded(edge, samples) or _rows(edge))):
                owners[edge] = own
            are_rows = own and label and label.owners and are_equal(own, label.owners, layout_of(edge))
            if label and label.mixer and (are_rows or label.mixer.mixing is Mixing.OF_STATISTICS):
                mixers.append(label.mixer)
        doubtful = [label.mixer for label in labels.values() if label.mixer and label.samples == samples]
        if doubtful and not mixers:  # they are as many as the samples, which must then be found elsewhere
            others = (self._as_rows(Labeller(reading), owners) for reading in self._other_readings(owners))
            if not any(other and not other.mixer for other in others):
                mixers.append(max(doubtful)._replace(mixing=Mixing.OF_CONSTANTS))
        rows = max((label.samples for label in labels.values()), default=samples)
        return Batch(self._with_copies(owners), labeller, rows, mixer=max(mixers, default=None))

    def _in_order(self, labeller: Labeller, labels: Mapping[Edge, Label]) -> Batch | None:
        """The batch by the labels' owners. Where rules lost those, the samples are guessed to lie in order."""
        owners = {edge: own for edge, label in labels.items() if (own := label.owners or _folded(edge, label.samples))}
        if not labels or len(owners) < len(labels):
            return None
        return self._batch(owners, labeller, labels)

    def _batch(self, owners: Owners, labeller: Labeller, labels: Mapping[Edge, Label]) -> Batch:
        rows = max((label.samples for label in labels.values()), default=0)
        is_proven = all(label.is_proven for label in labels.values())
        mixer = max((label.mixer for label in labels.values() if label.mixer), default=None)
        return Batch(self._with_copies(owners), labeller, rows, is_proven, True, mixer)

    def _unusual(self, first: Labeller, labels: dict[Edge, Label], in_order: Batch | None) -> Batch:
        """The batch where the first input's rows do not arrive one after another, or where there is only one.

        The samples are then groups of those rows, or are found by another reading, or are those rows after all.
        """
        rows = {edge: _rows(edge) for edge in labels or self._edges}
        by_rows = self._batch(rows, first, labels)._replace(is_proven=False, is_followed=False)
        if self._prove is None:
            return in_order or by_rows
        followed = in_order if in_order and self._plan_agrees(in_order) else None
        if not followed and len(rows) > 1:  # heads on slices of the batch would pass for groups of rows
            followed = self._measured(first, labels)
        if not followed and len({owners.samples for owners in rows.values()}) > 1:
            return in_order or by_rows
        if not followed and self._groups_rows(by_rows):
            is_certain = not by_rows.mixer or by_rows.mixer.mixing is Mixing.OF_STATISTICS
            return by_rows if is_certain else _with_unproved_rows(by_rows)
        if not followed and len(rows) == 1:
            followed = self._measured(first, labels)
        if other := self._by_another_reading(rows, labels, followed):
            return other
        if not followed or any(map(_has_gaps, followed.owners.values())):
            return (in_order or by_rows)._replace(doubt=_lost_rows_error(labels))
        if followed.rows > 1 and (items := self._labels(Labeller(Reading(of_lists=True)))) and _are_several(items):
            cause = "The model was given a list of tensors, and either those or their rows could be its samples"
            return followed._replace(doubt=BatchError(f"{cause}. {STATE_THEM}"))
        return followed

    def _by_another_reading(self, rows: Owners, labels: Mapping[Edge, Label], followed: Batch | None) -> Batch | None:
        """The batch of the first other reading that gives the outputs' ``rows``; None if ``followed`` is likelier."""
        batches = (self._as_rows(Labeller(reading), rows) for reading in self._other_readings(rows))
        if not (batch := next(filter(None, batches), None)) or batch.labeller.reading.of_lists:
            return batch
        has_columns = bool(batch.labeller.reading.axis)
        if not followed or followed.mixer:
            # Rows that are mixed and yet reach the output may be time steps, or samples that are coupled.
            has_room = any(label.owners or len(layout_of(edge).shape) > 2 for edge, label in labels.items())
            rows_remain = has_room if has_columns else bool(labels)
            return _with_unproved_rows(batch) if rows_remain else batch
        # The other reading may only count the first input's positions, or the rows that are picked from it.
        is_picked = any(owners.ids is not None for owners in followed.owners.values())
        if has_columns and not batch.mixer and (is_picked or followed.rows == 1):
            return self._rows_or_columns(followed, batch)
        return None if has_columns or is_picked else batch

    def _rows_or_columns(self, rows: Batch, columns: Batch) -> Batch:
        """Choose between samples on axis 0 and on axis 1 of the input, where both readings fit the outputs."""
        steps: list[Step | DataStep] = [*self._graph_of(self._edges).steps, *rows.labeller.data_steps]
        is_time = any(is_time_axis(step, rows.rows, columns.rows) for step in steps)
        if rows.rows == 1 and (columns.rows == 1 or not is_time):
            return rows
        if is_time and all(owners.ids is not None and len(owners.ids.unique()) == 1 for owners in rows.owners.values()):
            return columns
        cause = "The samples could be on axis 0 of the model's input or, if it is time-major, on axis 1"
        return rows._replace(doubt=BatchError(f"{cause}. {STATE_THEM}"))

    def _other_readings(self, rows: Owners) -> Iterator[Reading]:
        """The readings beside the default that find as many samples as the outputs have rows."""
        counts = {owners.samples for owners in rows.values()}
        for count in counts if len(counts) == 1 else ():
            if any(source.item and source.item[1] == count for source in self._sources):
                yield Reading(of_lists=True)
            if any(source.shape[1:2] == (count,) for source in self._sources):
                yield Reading(axis=1, rows=count)
            if any(source.shape[0] == count != source.first_rows for source in self._sources):
                yield Reading(rows=count)

    def _as_rows(self, labeller: Labeller, rows: Owners) -> Batch | None:
        """The batch of this reading, if its samples arrive as these rows of the outputs."""
        labels = self._labels(labeller)
        if not labels or any(edge not in rows or label.samples != rows[edge].samples for edge, label in labels.items()):
            return None
        for edge, label in labels.items():
            if label.is_proven and label.owners and not are_equal(label.owners, rows[edge], layout_of(edge)):
                return None
        batch = self._batch({edge: rows[edge] for edge in labels}, labeller, labels)
        return batch if self._plan_agrees(batch) else None

    def _plan_agrees(self, batch: Batch) -> bool:
        """Whether the plan for these owners, going backward, arrives at those that the labels know."""
        if batch.is_proven or batch.rows <= 1 or self._prove is None:
            return True
        if len({owners.samples for owners in batch.owners.values()}) > 1:
            return False
        with contextlib.suppress(CoupledSamplesError):
            pairs = list(at_entries(self._prove(batch), batch.labeller))
            return bool(pairs) and all(are_equal(*pair) for pair in pairs)
        return False

    def _groups_rows(self, batch: Batch) -> bool:
        """Whether each output row is computed from input rows of its own, as a graph's is from its nodes."""
        samples = next(iter(batch.owners.values())).samples
        if not self._prove or not 0 < samples < batch.rows or (samples == 1 and _may_hide_rows(batch)):
            return False
        try:
            entries = [each for each in at_entries(self._prove(batch), batch.labeller) if each[0].samples == batch.rows]
        except CoupledSamplesError:
            return False
        if not entries:
            return samples == 1
        found = torch.cat([_side_by_side(*entry) for entry in entries], 1)
        row, sample = found[:, (found != NOBODY).all(0)]
        sample_of = row.new_full((batch.rows,), NOBODY).scatter_(0, row, sample)
        return bool((sample_of[row] == sample).all()) and int((sample_of != NOBODY).sum()) > samples

    def _measured(self, labeller: Labeller, labels: Mapping[Edge, Label]) -> Batch | None:
        """The batch by forward sweeps from where the rules end; None unless each output has its samples on one axis."""
        graph = self._graph_of(self._edges)
        known = labeller.of_graph(graph).proof_ends(graph)
        if len({owners.samples for owners in known.values()}) != 1:
            return None
        owners: Owners = {}
        for edge, label in labels.items():
            with contextlib.suppress(UnsupportedError):  # an operation without a forward mode
                found = label.owners if label.is_proven else owners_above(edge, known)
                if found and found.axis(layout_of(edge).shape) is not None:
                    owners[edge] = found
        return self._batch(owners, labeller, labels)._replace(is_proven=True) if len(owners) == len(labels) else None

    def _with_copies(self, owners: Owners) -> Owners:
        """``owners``, plus the outputs without data that were expanded to a row for each sample, or all if N is 1."""
        if len(owners) == len(self._edges):
            return owners
        counts, roots = {each.samples for each in owners.values()}, self._graph_of(self._edges).roots
        found: Owners = {}
        for edge, root in zip(self._edges, roots):
            if edge in owners or counts == {1}:
                found[edge] = owners.get(edge) or SampleIndex(1, layout_of(edge).shape.numel())
            elif self._prove is None or (root and _rows(edge).samples in counts and _is_copies(root, _rows(edge))):
                found[edge] = _rows(edge)
        return found


def _with_unproved_rows(batch: Batch) -> Batch:
    """The batch with a doubtful mixer: the first input's rows met, but may be parts of samples, or shared by all."""
    return batch._replace(mixer=batch.mixer and batch.mixer._replace(mixing=Mixing.OF_CONSTANTS) or _FIRST_INPUT)


def _has_gaps(owners: SampleIndex) -> bool:
    return owners.ids is not None and bool((owners.ids == NOBODY).any())


def _lost_rows_error(labels: Mapping[Edge, Label]) -> BatchError:
    cause = (
        "The rows of the model's input were mixed, or lost, on the way to its output"
        if labels
        else "The model's output does not come from its arguments by PyTorch's eager operations"
    )
    return BatchError(f"{cause}, so its samples are not known. {STATE_THEM}")


def _rows(edge: Edge) -> SampleIndex:
    return SampleIndex.along(layout_of(edge).shape, 0)


def _folded(edge: Edge, samples: int) -> SampleIndex | None:
    """The owners if the samples lie one after another with equally many rows each; None if the rows do not divide."""
    shape = layout_of(edge).shape
    return None if not samples or shape[0] % samples else SampleIndex(samples, shape.numel() // samples)


def _is_folded(edge: Edge, owners: SampleIndex) -> bool:
    folded = _folded(edge, owners.samples)
    return folded is not None and owners.same_as(folded)


def _side_by_side(first: SampleIndex, second: SampleIndex, layout: Layout) -> Tensor:
    """``[2, runs]``: the owners by ``first`` and by ``second`` of each run of entries in which neither changes."""
    width = math.gcd(first.inner, second.inner, layout.shape.numel())
    runs = (SampleIndex(each.samples, each.inner // width, each.ids) for each in (first, second))
    return torch.stack([each.each([layout.shape.numel() // width], layout.device) for each in runs])


def _are_several(labels: Mapping[Edge, Label]) -> bool:
    return all(label.is_proven and label.owners and label.owners.period > 1 for label in labels.values())


def _may_hide_rows(batch: Batch) -> bool:
    """Whether outputs with one row have further axes, which could hold samples, as a recurrent layer's state does."""
    return any(len(layout_of(edge).shape) > 2 for edge in batch.owners)


def _is_copies(value: Value, owners: SampleIndex) -> bool:
    """Whether the rows of ``value``, which have these owners, are all copies that a broadcast made."""
    step = value.step
    found = [(each, operand_owners(step, slot, value.output, owners)) for slot, each in step.operands]
    rows = [(each, own) for each, own in found if isinstance(own, SampleIndex)]
    if not rows:
        may_repeat = step.op.broadcasts != () and not issubclass(step.op, MatrixProduct)
        return may_repeat and bool(found) and all(own is NoAxis.BROADCAST for _, own in found)
    return all(_is_copies(*each) for each in rows)
