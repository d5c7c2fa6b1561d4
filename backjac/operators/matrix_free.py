"""Operators that multiply by sweeps over the model, and never hold the matrix."""

from __future__ import annotations

import contextlib
import functools
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from backjac._tf32 import without_tf32
from backjac.blocks.algebra import widened
from backjac.engine import Linearization, Objective, columns_per_chunk
from backjac.errors import CoupledSamplesError
from backjac.extensions.base import Extension, plus
from backjac.model import Snapshot
from backjac.operators import iterative
from backjac.operators._problem import Problem, Totals
from backjac.operators._vectors import Stacks
from backjac.operators.base import Operator
from backjac.operators.iterative import Iterative
from backjac.operators.sums import Sum

Product = Callable[[Stacks], Stacks]


class _Batch:
    """One batch's product, which takes wide stacks a chunk at a time."""

    def __init__(self, product: Product, objective: Objective) -> None:
        self._product, self._objective = product, objective
        self._is_pure: bool | None = None

    @functools.cached_property
    def _width(self) -> int:
        return columns_per_chunk(Linearization(self._objective.roots, list(self._objective.parameters.values())).graph)

    def __call__(self, stacks: Stacks) -> Stacks:
        if len(stacks[0]) == 1 or len(stacks[0]) <= self._width:
            return self._product(stacks)
        chunks = [self._product(list(chunk)) for chunk in zip(*(torch.split(stack, self._width) for stack in stacks))]
        return [torch.cat(parts) for parts in zip(*chunks)]

    def again(self, stacks: Stacks, problem: Problem) -> Stacks:
        """A product after the pass. A checkpoint runs its layers again, so buffers are spared if it writes to any."""
        if self._is_pure:
            return self(stacks)
        with problem.model.untouched():
            before = Snapshot(problem.parts()) if self._is_pure is None else None
            products = self(stacks)
            self._is_pure = before is not None and before.holds(problem.parts())
        return products


class MatrixFree(Iterative):
    """A sum over batches and ranks, always at the model's current parameters."""

    def __init__(self, problem: Problem) -> None:
        problem.refresh()
        self._problem, self._parameters = problem, list(problem.parameters.values())
        self._describe({name: p.shape for name, p in problem.parameters.items()}, self._parameters)
        self._ranks, self._progress = problem.ranks, problem.progress
        self._kept: dict[int, _Batch] = {}  # by the epoch that it holds for
        self._precision: Callable[[], Any] = without_tf32

    @abstractmethod
    def _product(self, objective: Objective, generator: torch.Generator) -> Product:
        """One batch's part of the matrix."""

    @abstractmethod
    def _diagonal(self, generator: torch.Generator) -> Extension:
        """The diagonal of that part."""

    @torch.no_grad()
    def diagonal(self) -> Tensor:
        """``[P]``: the exact diagonal. If samples are coupled it takes P products, and is refused beyond 4096."""
        self._refresh()
        try:
            totals = Totals(self._diagonal)
            self._problem.visit(totals.add, "Summing the diagonal")
            return self.flatten(self._problem.over_ranks(totals.values))
        except CoupledSamplesError as error:
            if self.shape[0] > iterative.AFFORDABLE_COLUMNS:
                raise CoupledSamplesError(
                    f"The exact diagonal would take {self.shape[0]} products here. Use Hutchinson's estimates, which "
                    'allow coupled samples: trace(samples=100), or Diagonal(..., kind="hutchinson") for the diagonal '
                    f"of the Hessian. {str(error).partition('. ')[0]}."
                ) from error
        return torch.cat([rows.diagonal(start).clone() for start, rows in self._strips()])

    def _refresh(self) -> Hashable:
        self._problem.refresh()
        return self._problem.fingerprint

    def _plus(self, other: Operator) -> Operator:
        return Sum([(1.0, self), (1.0, other)])

    def _times(self, weight: float) -> Operator:
        return Sum([(weight, self)])

    @contextlib.contextmanager
    def _inverting(self) -> Iterator[None]:
        """Products with a kept batch run no forward pass, so TF32 can stay off between them. Switching it is slow."""
        if not all(self._ranks.gather(self._problem.epoch in self._kept)):
            yield
            return
        with without_tf32(), contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "_precision", without_tf32)
            self._precision = contextlib.nullcontext
            yield

    def _apply(self, stacks: Stacks, description: str | None = None, for_inverse: bool = False) -> Stacks:
        """An inverse magnifies the rounding of TF32. Forward passes keep the user's setting, and so their values."""
        problem, totals = self._problem, dict[Tensor, Tensor]()
        precision: Callable[[], Any] = self._precision if for_inverse else contextlib.nullcontext

        def add(products: Stacks) -> None:
            for parameter, product in zip(self._parameters, products):
                totals[parameter] = plus(totals.get(parameter), widened(product))

        def visit(objective: Objective, generator: torch.Generator) -> None:
            batch = _Batch(self._product(objective, generator), objective)
            with precision():
                add(batch(stacks))
            if problem.is_single:
                self._kept = {problem.epoch: batch}

        if all(problem.ranks.gather(problem.epoch in self._kept)):
            with problem.whole(), precision():
                add(self._kept[problem.epoch].again(stacks, problem))
        else:
            self._kept = {}
            problem.visit(visit, description)
        return problem.over_ranks(totals, lambda parameter: (len(stacks[0]), *parameter.shape))
