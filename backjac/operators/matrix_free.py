"""Operators that multiply by sweeps over the model, and never hold the matrix."""

from __future__ import annotations

import functools
import itertools
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from backjac._memory import require_room, working_bytes
from backjac._optional import progress
from backjac.engine import Linearization, Objective, Quantity, columns_per_chunk, compute
from backjac.errors import ConvergenceWarning, CoupledSamplesError, NonFiniteError
from backjac.operators import _iterative
from backjac.operators._model import checksums
from backjac.operators._problem import Problem
from backjac.operators.base import Operator, Stacks
from backjac.operators.solvers import Multiply

Product = Callable[[Stacks], Stacks]

_FEW_COLUMNS = 64  # Lanczos needs about as many products as the whole matrix
_AFFORDABLE_COLUMNS = 4096


class _Batch:
    """One batch's product, which takes wide stacks a chunk at a time."""

    def __init__(self, product: Product, objective: Objective) -> None:
        self._product, self._objective = product, objective

    @functools.cached_property
    def _width(self) -> int:
        return columns_per_chunk(Linearization(self._objective.roots, list(self._objective.parameters.values())).graph)

    def __call__(self, stacks: Stacks) -> Stacks:
        if len(stacks[0]) == 1 or len(stacks[0]) <= self._width:
            return self._product(stacks)
        chunks = [self._product(list(chunk)) for chunk in zip(*(torch.split(stack, self._width) for stack in stacks))]
        return [torch.cat(parts) for parts in zip(*chunks)]


class MatrixFree(Operator):
    """A sum over batches and ranks, always at the model's current parameters."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._parameters = problem, list(problem.model.parameters.values())
        self._describe({name: p.shape for name, p in problem.model.parameters.items()}, self._parameters)
        self._kept: dict[int, _Batch] = {}  # by the epoch that it holds for

    @abstractmethod
    def _product(self, objective: Objective, generator: torch.Generator) -> Product:
        """One batch's part of the matrix."""

    @abstractmethod
    def _diagonal(self, generator: torch.Generator) -> Quantity:
        """The diagonal of that part."""

    @torch.no_grad()
    def diagonal(self) -> Tensor:
        """``[P]``: the exact diagonal. If samples are coupled it takes P products, and is refused beyond 4096."""
        self._problem.refresh()
        try:
            return self.flatten(summed(self._problem, self._diagonal))
        except CoupledSamplesError:
            if self.shape[0] > _AFFORDABLE_COLUMNS:
                raise
        return torch.cat([rows.diagonal(start).clone() for start, rows in self._rows()])

    def _multiply(self, stacks: Stacks) -> Stacks:
        self._prepare(stacks)
        return self._apply(stacks, "Multiplying")

    def _solve(self, stacks: Stacks, damping: float, **options: Any) -> Stacks:
        self._prepare(stacks)
        return self._split(self._iterate(self._joined(stacks), damping, **options))

    def _iterate(
        self,
        rows: Tensor,
        damping: float,
        rtol: float | None = None,
        max_iter: int = 1000,
        preconditioner: Operator | None = None,
    ) -> Tensor:
        rtol = (1e-10 if self.dtype == torch.float64 else 1e-4) if rtol is None else rtol
        if not (rtol > 0 and max_iter > 0):
            raise ValueError(f"rtol and max_iter must be positive, but got {rtol!r} and {max_iter!r}.")
        if preconditioner is not None and not isinstance(preconditioner, Operator):
            raise TypeError(f"preconditioner must be a Kronecker or a Diagonal, but got {preconditioner!r}.")
        if not rows.isfinite().all():
            raise NonFiniteError("The right-hand side holds a NaN or an infinity, so there is no solution.")
        precondition = None if preconditioner is None else lambda r: preconditioner.solve(r, damping).to(r)
        multiply = self._counted("Solving", damping)
        solutions, errors = zip(*(_iterative.solve(multiply, row, rtol, max_iter, precondition) for row in rows))
        if max(errors) > rtol:
            message = (
                f"solve stopped at a relative residual of {max(errors):.1e}, above rtol={rtol:.1e}. Raise the damping "
                "or max_iter, pass a preconditioner, or use float64."
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=6)
        return torch.stack(solutions)

    def _eigenpairs(self, k: int, largest: bool) -> tuple[Tensor, Tensor]:
        self._problem.refresh()
        size, sign = self.shape[0], 1 if largest else -1
        if size > max(_FEW_COLUMNS, 4 * k):
            multiply = self._counted("Finding eigenpairs", 0.0)
            like = torch.empty(size, dtype=self.dtype, device=self.device)
            values, vectors = _iterative.top_eigenpairs(lambda vector: sign * multiply(vector), k, like)
            return sign * values, vectors
        require_room(3 * size**2 * self.dtype.itemsize, self.device, f"{k} eigenpairs", "Ask for fewer.")
        values, vectors = torch.linalg.eigh(torch.cat([rows for _, rows in self._rows()]).double())
        values, order = values.topk(k, largest=largest)
        return values.to(self.dtype), vectors[:, order].to(self.dtype)

    def _rows(self) -> Iterator[tuple[int, Tensor]]:
        """The matrix, a strip at a time, with the index of its first row."""
        index = torch.arange(self.shape[0], device=self.device)
        height = max(1, working_bytes(self.device) // (len(index) * self.dtype.itemsize))
        for start in range(0, len(index), height):
            units = index[start : start + height, None] == index
            yield start, self._joined(self._apply(self._split(units), "Multiplying"))

    def _counted(self, description: str, damping: float) -> Multiply:
        """The damped product of a flat vector, for an iteration, whose progress bar counts the products."""
        ticks = iter(progress(itertools.count(), self._problem.progress and not self._problem.ranks.rank, description))

        def multiply(vector: Tensor) -> Tensor:
            next(ticks)
            return self._joined(self._apply(self._split(vector[None]), None))[0].add_(vector, alpha=damping)

        return multiply

    def _prepare(self, stacks: Stacks) -> None:
        ranks = self._problem.ranks
        self._problem.refresh()
        if ranks.size > 1 and len(set(ranks.gather(tuple(checksums(stacks))))) > 1:
            raise ValueError(
                "The operator sums over the ranks, but they passed different vectors. Broadcast the vector, or build "
                "the operator from model.module for this rank's data alone."
            )

    def _apply(self, stacks: Stacks, description: str | None) -> Stacks:
        problem, totals = self._problem, _Totals()

        def visit(objective: Objective, generator: torch.Generator) -> None:
            batch = _Batch(self._product(objective, generator), objective)
            totals.add(batch(stacks))
            if problem.is_single:
                self._kept = {problem.epoch: batch}

        if all(problem.ranks.gather(problem.epoch in self._kept)):
            with problem.model.untouched():  # a checkpoint runs its layers again
                totals.add(self._kept[problem.epoch](stacks))
        else:
            self._kept = {}
            problem.visit(visit, description)
        return totals.over_ranks(problem, len(stacks[0]))


class _Totals:
    """A sum for each parameter, in at least float32."""

    def __init__(self) -> None:
        self._sums: Stacks = []

    def add(self, terms: Stacks) -> None:
        terms = [term.to(torch.promote_types(term.dtype, torch.float32)) for term in terms]
        self._sums = [total + term for total, term in zip(self._sums, terms)] if self._sums else terms

    def over_ranks(self, problem: Problem, *leading: int) -> Stacks:
        if not self._sums:  # an empty shard
            self.add([p.new_zeros((*leading, *p.shape)) for p in problem.model.parameters.values()])
        return problem.ranks.sum(self._sums)


def summed(problem: Problem, quantity: Callable[[torch.Generator], Quantity]) -> list[Tensor]:
    """A quantity in the shape of each parameter, added up over all batches and ranks."""
    totals = _Totals()

    def visit(objective: Objective, generator: torch.Generator) -> None:
        (found,) = compute([quantity(generator)], objective)
        totals.add([found[parameter] for parameter in problem.model.parameters.values()])

    problem.visit(visit, "Summing the diagonal")
    return totals.over_ranks(problem)
