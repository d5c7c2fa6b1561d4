"""Operators that multiply by sweeps over the model, and never hold the matrix."""

from __future__ import annotations

import contextlib
import functools
import itertools
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from backjac._memory import require_room, working_bytes
from backjac._optional import progress
from backjac._tf32 import without_tf32
from backjac.blocks.algebra import widened
from backjac.engine import Linearization, Objective, Quantity, columns_per_chunk, compute, without_autocast
from backjac.errors import ConvergenceWarning, CoupledSamplesError, NonFiniteError, UnsupportedError
from backjac.operators import _iterative, _lanczos
from backjac.operators._arguments import warn_of_passes
from backjac.operators._model import Model
from backjac.operators._predictive import Prediction, from_solves
from backjac.operators._problem import Problem
from backjac.operators._snapshot import Snapshot, checksums
from backjac.operators.base import Operator, Stacks
from backjac.operators.solvers import Multiply

Product = Callable[[Stacks], Stacks]

_FEW_COLUMNS = 64  # an iteration needs about as many products
_MAX_ITER = 1000
_AFFORDABLE_COLUMNS = 4096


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

    def again(self, stacks: Stacks, model: Model) -> Stacks:
        """A product after the pass. A checkpoint runs its layers again, so buffers are spared if it writes to any."""
        if self._is_pure:
            return self(stacks)
        with model.untouched():
            before = Snapshot(model.parts()) if self._is_pure is None else None
            products = self(stacks)
            self._is_pure = before is not None and before.holds(model.parts())
        return products


class MatrixFree(Operator):
    """A sum over batches and ranks, always at the model's current parameters."""

    def __init__(self, problem: Problem) -> None:
        problem.refresh()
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
        self._refresh()
        try:
            return self.flatten(summed(self._problem, self._diagonal))
        except CoupledSamplesError as error:
            if self.shape[0] > _AFFORDABLE_COLUMNS:
                raise CoupledSamplesError(
                    f"The exact diagonal would take {self.shape[0]} products here. Use Hutchinson's estimates, which "
                    'allow coupled samples: trace(samples=100), or Diagonal(..., kind="hutchinson") for the diagonal '
                    f"of the Hessian. The cause: {error}"
                ) from error
        return torch.cat([rows.diagonal(start).clone() for start, rows in self._rows()])

    def _multiply(self, stacks: Stacks) -> Stacks:
        self._refresh()
        self._require_same(stacks)
        return self._apply(stacks, "Multiplying")

    def _solve(self, stacks: Stacks, dampings: list[float], **options: Any) -> Stacks:
        self._refresh()
        self._require_same(stacks)
        return self._split(self._iterate(self._joined(stacks), dampings, **options))

    def _iterate(
        self,
        rows: Tensor,
        dampings: list[float],
        rtol: float | None = None,
        max_iter: int = _MAX_ITER,
        preconditioner: Operator | None = None,
    ) -> Tensor:
        rtol = self._rtol if rtol is None else rtol
        if not (isinstance(rtol, Real | Tensor) and rtol > 0):
            raise ValueError(f"rtol must be a positive number, but got {rtol!r}.")
        if not (isinstance(max_iter, Integral) and max_iter > 0):
            raise ValueError(f"max_iter must be a positive integer, but got {max_iter!r}.")
        if preconditioner is not None and not isinstance(preconditioner, Operator):
            raise TypeError(f"preconditioner must be a Kronecker or a Diagonal, but got {preconditioner!r}.")
        if not rows.isfinite().all():
            raise NonFiniteError("The right-hand side holds a NaN or an infinity, so there is no solution.")
        damping = dampings if len(set(dampings)) > 1 else dampings[0]
        precondition = None if preconditioner is None else lambda r: preconditioner.solve(r, damping).to(r)
        multiply = self._row_products("Solving", dampings)
        solutions, errors = zip(*(_iterative.solve(multiply, row, rtol, max_iter, precondition) for row in rows))
        _warn_above(rtol, max(errors), "solve", "Raise the damping or max_iter, pass a preconditioner, or use float64.")
        return torch.stack(solutions)

    def _inverse_root(self, rows: Tensor, dampings: list[float]) -> Tensor:
        self._refresh()
        if (root := self._cholesky_if_cheaper(len(rows), dampings)) is not None:
            return torch.linalg.solve_triangular(root, rows.double(), upper=False, left=False).to(rows)  # type: ignore[no-any-return]
        multiply, errors = self._row_products("Sampling", dampings), []
        for row in rows:
            if (found := _lanczos.inverse_root(multiply, row, self._rtol, _MAX_ITER)) is None:
                raise self._not_positive()
            row.copy_(found[0])
            errors.append(found[1])
        _warn_above(self._rtol, max(errors), "sample", "Raise the damping, or use Kronecker.")
        return rows

    def _fill_variance(self, prediction: Prediction, dampings: list[float], **options: Any) -> None:
        variance = prediction.variance
        root = None if options else self._cholesky_if_cheaper(variance.shape[:2].numel(), dampings)

        if root is None:
            passes = variance.shape[:2].numel() * _FEW_COLUMNS
            warn_of_passes("A solve for each sample and output", passes, "Kronecker and Diagonal need none")

        def solve(rows: Tensor) -> Tensor:
            self._require_same([rows])
            if root is None:
                return self._iterate(rows, dampings, **options)
            return torch.cholesky_solve(rows.mT.double(), root).mT.to(rows)

        from_solves(prediction, solve, self._sizes)
        if ((variance if variance.dim() == 2 else variance.diagonal(0, 1, 2)) < 0).any():
            raise self._not_positive()

    def _cholesky_if_cheaper(self, solves: int, dampings: list[float]) -> Tensor | None:
        """The damped matrix's lower triangular root in float64, if its P columns cost less than these solves."""
        if self.shape[0] > min(_AFFORDABLE_COLUMNS, _FEW_COLUMNS * solves):
            return None
        matrix = self._dense()
        matrix.diagonal().add_(self._shifts(dampings))
        root, failed = torch.linalg.cholesky_ex(matrix)
        if failed:
            raise self._not_positive()
        return root  # type: ignore[no-any-return]

    def _not_positive(self) -> ValueError:
        return ValueError(
            f"The damped {type(self).__name__} is singular or indefinite, so its inverse is no covariance. Pass a "
            "larger damping. For a Hessian it must exceed -eigenpairs(largest=False)[0]; GGN needs less."
        )

    def _eigenpairs(self, k: int, largest: bool) -> tuple[Tensor, Tensor]:
        size, sign = self.shape[0], 1 if largest else -1
        iterates, multiply = size > max(_FEW_COLUMNS, 4 * k), self._row_products("Finding eigenpairs")
        rows = 2 * _lanczos.basis_size(k) if iterates else 3 * size
        require_room(rows * size * self.dtype.itemsize, self.device, f"The search for {k} eigenpairs", "Ask for fewer.")
        self._refresh()
        if iterates:
            like = torch.empty((), dtype=self.dtype, device=self.device).expand(size)
            values, vectors = _lanczos.top_eigenpairs(lambda vector: multiply(vector).mul_(sign), k, like)
            return sign * values, vectors
        values, vectors = torch.linalg.eigh(self._dense())
        values, order = values.topk(k, largest=largest)
        return values.to(self.dtype), vectors[:, order].to(self.dtype)

    def _spectra(self, method: str) -> list[Tensor]:
        raise UnsupportedError(
            f"{method} needs all eigenvalues, and {type(self).__name__} is known only by its products. Use Kronecker "
            "or Diagonal, estimate with spectral_density or, for a small model, work on op @ torch.eye(P)."
        )

    @torch.no_grad()
    @without_autocast()
    def _estimated_trace(self, samples: int, generator: torch.Generator | None) -> Tensor:
        self._refresh()
        multiply = self._row_products("Estimating the trace")
        return torch.cat([torch.linalg.vecdot(z, multiply(z)) for z in self._probes(samples, generator)]).mean()

    def _refresh(self) -> None:
        self._problem.refresh()

    def _generator(self, source: torch.Generator | None) -> torch.Generator:
        """The ranks multiply the same vectors, so all draw those of the first."""
        generator = super()._generator(source)
        return generator.manual_seed(self._problem.ranks.gather(generator.initial_seed())[0])

    @property
    def _rtol(self) -> float:
        return 1e-10 if self.dtype == torch.float64 else 1e-4

    def _dense(self) -> Tensor:
        return torch.cat([rows for _, rows in self._rows()]).double()

    def _rows(self) -> Iterator[tuple[int, Tensor]]:
        """The matrix, a strip at a time, with the index of its first row."""
        index = torch.arange(self.shape[0], device=self.device)
        height = max(1, working_bytes(self.device) // (len(index) * self.dtype.itemsize))
        for start in range(0, len(index), height):
            units = index[start : start + height, None] == index
            yield start, self._joined(self._apply(self._split(units), "Multiplying", for_inverse=True))

    def _row_products(self, description: str, dampings: Sequence[float] = ()) -> Multiply:
        """The damped product of ``[K, P]`` or ``[P]``, for an iteration, whose progress bar counts the products."""
        ticks = iter(progress(itertools.count(), self._problem.progress and not self._problem.ranks.rank, description))
        shifts = self._shifts(dampings) if any(dampings) else None

        def multiply(rows: Tensor) -> Tensor:
            next(ticks)
            stacks = self._split(torch.atleast_2d(rows))
            product = self._joined(self._apply(stacks, None, for_inverse=bool(dampings))).view(rows.shape)
            return product if shifts is None else product.addcmul_(rows, shifts)

        return multiply

    def _shifts(self, dampings: Sequence[float]) -> Tensor:
        """What is added to the diagonal: ``[P]``, or ``[1]`` if that is the same everywhere."""
        shifts = torch.tensor(dampings, dtype=self.dtype, device=self.device)
        if len(set(dampings)) == 1:
            return shifts[:1]
        return shifts.repeat_interleave(torch.tensor(self._sizes, device=self.device))

    def _require_same(self, stacks: Stacks) -> None:
        ranks = self._problem.ranks
        if ranks.size > 1 and len(set(ranks.gather(tuple(checksums(stacks))))) > 1:
            raise ValueError(
                "The operator sums over the ranks, but they passed different vectors. Broadcast the vector, or build "
                "the operator from model.module for this rank's data alone."
            )

    def _apply(self, stacks: Stacks, description: str | None, for_inverse: bool = False) -> Stacks:
        """An inverse magnifies the rounding of TF32. Forward passes keep the user's setting, and so their values."""
        problem, totals = self._problem, _Totals()
        precision: Callable[[], Any] = without_tf32 if for_inverse else contextlib.nullcontext

        def visit(objective: Objective, generator: torch.Generator) -> None:
            batch = _Batch(self._product(objective, generator), objective)
            with precision():
                totals.add(batch(stacks))
            if problem.is_single:
                self._kept = {problem.epoch: batch}

        if all(problem.ranks.gather(problem.epoch in self._kept)):
            with precision():
                totals.add(self._kept[problem.epoch].again(stacks, problem.model))
        else:
            self._kept = {}
            problem.visit(visit, description)
        return totals.over_ranks(problem, len(stacks[0]))


def _warn_above(rtol: float, residual: float, method: str, remedy: str) -> None:
    if residual > rtol:
        message = f"{method} stopped at a relative residual of {residual:.1e}, above rtol={rtol:.1e}. {remedy}"
        warnings.warn(message, ConvergenceWarning, stacklevel=7)


class _Totals:
    """A sum for each parameter, in at least float32."""

    def __init__(self) -> None:
        self._sums: Stacks = []

    def add(self, terms: Stacks) -> None:
        terms = [widened(term) for term in terms]
        self._sums = [total + term for total, term in zip(self._sums, terms)] if self._sums else terms

    def over_ranks(self, problem: Problem, *leading: int) -> Stacks:
        if not self._sums:  # an empty shard
            self.add([p.new_zeros((*leading, *p.shape)) for p in problem.model.parameters.values()])
        return problem.ranks.sum(self._sums)


def summed(problem: Problem, quantity: Callable[[torch.Generator], Quantity], is_first: bool = False) -> list[Tensor]:
    """A quantity in the shape of each parameter, added up over all batches and ranks."""
    totals = _Totals()

    def visit(objective: Objective, generator: torch.Generator) -> None:
        (found,) = compute([quantity(generator)], objective)
        totals.add([found[parameter] for parameter in problem.model.parameters.values()])

    if is_first:
        scale = problem.first_visit(visit, "Summing the diagonal")
        return [total * scale for total in totals.over_ranks(problem)]
    problem.visit(visit, "Summing the diagonal")
    return totals.over_ranks(problem)
