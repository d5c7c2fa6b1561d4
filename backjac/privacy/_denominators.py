"""From the loss of a batch to the loss that each of its samples has alone.

A summand's factor is ``c / Σ_n w_n`` for some count w: of samples, entries, labels or a mask. Or it is c itself. Passes
on single samples show c, and a batch then shows which count fits. Alone, sample n has the factor ``c / w_n``.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence

import torch
from torch import Tensor

from backjac._torch import Edge, kind_of, layout_of
from backjac.blocks.algebra import wide_dtype
from backjac.engine import SampleIndex, Summand

_CONSTANT = 0  # the index of the count "none". Index 1 counts the samples, and the rest follow `_weights`.


class Denominators:
    """Learns what each summand of a loss is divided by: it keeps each count that no pass has refuted, with its c."""

    def __init__(self) -> None:
        self._fitting: dict[Hashable, list[dict[int, float]]] = {}
        self._current: set[Hashable] = set()
        self._least: dict[Hashable, list[float]] = {}  # of each count, among the samples that have run alone

    def next_step(self) -> None:
        """Allow other constants from here on, as when a term's weight follows a schedule."""
        self._current.clear()

    def learn(self, summands: Sequence[Summand]) -> None:
        """Take the constants from the summands of one sample's loss, and drop the counts that they refute."""
        totals = [1.0, 1.0, *(float(weights.sum(dtype=torch.float64)) for _, weights in _weights(summands))]
        if not all(totals) or not all(math.isfinite(each.factor) for each in summands):
            return
        form = _form(summands, len(totals))
        self._least[form] = list(map(min, totals, self._least.get(form, totals)))
        fitting = self._fitting.setdefault(form, [dict.fromkeys(range(len(totals)), 0.0) for _ in summands])
        for summand, known in zip(summands, fitting):
            for count, earlier in list(known.items()):
                known[count] = summand.factor * totals[count]
                if form in self._current and not math.isclose(known[count], earlier, rel_tol=_slack(summand)):
                    del known[count]
        self._current.add(form)

    def own_factors(
        self, summands: Sequence[Summand], owners: dict[Edge, SampleIndex], size: int, is_trial: bool
    ) -> Tensor | None:
        """Each summand's factor in each sample's own loss, ``[summands, N]``. None if no count fits, or two disagree.

        Outside a trial, also None if a sample has a smaller count than any that has run alone.
        """
        ones = torch.ones(size, dtype=torch.float64)
        counts = [ones, ones, *(_by_sample(w, edge, owners.get(edge)) for edge, w in _weights(summands))]
        rows, form = [], _form(summands, len(counts))
        for summand, known in zip(summands, self._fitting.get(form, ())):
            fitting = {}  # each sample's own factor, by the index of a count that gives this batch's factor
            for index, constant in known.items():
                if (count := counts[index]) is not None:
                    total = 1 if index == _CONSTANT else count.sum()
                    if math.isclose(summand.factor * total, constant, rel_tol=_slack(summand)):
                        fitting[index] = (constant / count).where(count != 0, math.nan)
            if fitting and form in self._current:  # or a later constant could make a sum pass for a mean
                for index in known.keys() - fitting.keys():
                    del known[index]
            if not is_trial and any(_is_below(counts[index], self._least[form][index]) for index in fitting):
                return None
            found = list(fitting.values())
            if not found or not all(each.allclose(found[0], 10 * _slack(summand), 0, True) for each in found):
                return None
            rows.append(found[0])
        # A mean over nothing has no gradient. Beside other terms, that may or may not spoil theirs.
        if not rows or (len(rows) > 1 and any(row.isnan().any() for row in rows)):
            return None
        return torch.stack(rows).nan_to_num(0)


def scale_by_sample(values: Tensor, owners: SampleIndex, factors: Tensor) -> Tensor:
    """Multiply each entry, in place, by the factor of its sample."""
    factors = factors.to(values.device, wide_dtype(values.dtype))
    runs = factors if owners.ids is None else factors[owners.ids]
    values.view(-1, len(runs), owners.inner).mul_(runs[:, None])
    return values


def _weights(summands: Sequence[Summand]) -> Iterator[tuple[Edge, Tensor]]:
    """The weights of every candidate count, each with its tensor: all summands' entries, labels and masks."""
    for summand in summands:  # one may be divided by the count of another
        edge = summand.values[0]
        shape = layout_of(edge).shape
        rows = shape[:1] or (1,)
        is_by_rows = summand.reduces or not shape
        yield edge, torch.tensor(shape[1:].numel() if is_by_rows else 1).expand(rows if is_by_rows else shape)
        for weights in summand.weights():
            yield edge, weights


def _by_sample(weights: Tensor, edge: Edge, owners: SampleIndex | None) -> Tensor | None:
    """``[N]``, on the CPU: the sum of each sample's weights, which belong to the entries or the rows of a value."""
    # Masks add up exactly as integers.
    weights = weights.to("cpu", torch.float64) if weights.is_floating_point() else weights
    totals = owners.totals(weights, layout_of(edge).shape) if owners else None
    return None if totals is None else totals.cpu().double()


def _is_below(counts: Tensor | None, least: float) -> bool:
    """Whether a count is below the least that has run alone, where a floor such as ``clamp(min=4)`` could hide."""
    return counts is not None and bool(((counts > 0) & (counts < 0.999 * least)).any())


def _form(summands: Sequence[Summand], counts: int) -> Hashable:
    return counts, *(kind_of(each.edge[0]) for each in summands)


def _slack(summand: Summand) -> float:
    """The relative tolerance for a count, which may have been added up in float32 or guarded by a small number."""
    return 1e-8 if layout_of(summand.edge).dtype == torch.float64 else 1e-5
