"""Weighted sums of operators over the same parameters."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from backjac.operators._vectors import Stacks
from backjac.operators.base import Operator
from backjac.operators.iterative import Iterative


class Sum(Iterative):
    """``Σ weight * operator``. A product takes one with each term, so it follows a model as its terms do."""

    def __init__(self, terms: Sequence[tuple[float, Operator]]) -> None:
        self._terms: list[tuple[float, Operator]] = []
        for weight, term in terms:
            for inner, part in term._terms if isinstance(term, Sum) else [(1.0, term)]:
                # A stored term is copied, without its tensors, so that a state loaded into it changes no sum.
                self._terms.append((weight * inner, part if isinstance(part, Iterative) else copy.copy(part)))
        operators = [term for _, term in self._terms]
        dtype = functools.reduce(torch.promote_types, [term.dtype for term in operators])
        self._describe(operators[0].shapes, [torch.empty(0, dtype=dtype, device=d) for d in operators[0]._devices])
        for term in operators:
            if isinstance(term, Iterative):
                self._parameters, self._progress = term._parameters, term._progress
            self._ranks = max(self._ranks, term._ranks, key=lambda ranks: ranks.size)

    def diagonal(self) -> Tensor:
        """``[P]``: the exact diagonal, from those of the terms."""
        return self._total(lambda term: [term.diagonal()])[0]

    def _refresh(self) -> Hashable:
        return tuple(term._refresh() for _, term in self._terms)

    def _apply(self, stacks: Stacks, description: str | None = None, for_inverse: bool = False) -> Stacks:
        return self._total(lambda term: term._apply(term._placed(stacks), description, for_inverse))

    def _plus(self, other: Operator) -> Operator:
        return Sum([(1.0, self), (1.0, other)])

    def _times(self, weight: float) -> Operator:
        return Sum([(weight, self)])

    def _total(self, parts_of: Callable[[Operator], list[Tensor]]) -> list[Tensor]:
        (weight, term), *others = self._terms
        totals = [part.to(self.dtype) * weight for part in parts_of(term)]
        for weight, term in others:
            totals = [total.add_(part, alpha=weight) for total, part in zip(totals, parts_of(term))]
        return totals
