"""Solves, draws and eigenpairs of an operator that is known only by its products."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from backjac import linalg
from backjac._checks import check_count
from backjac._memory import require_room, working_bytes
from backjac._messages import shown, warn, warn_of_passes
from backjac._progress import progress
from backjac.engine import without_autocast
from backjac.errors import ConvergenceWarning, NonFiniteError, UnsupportedError
from backjac.linalg.spectra import basis_size
from backjac.operators._predictive import Prediction, from_solves
from backjac.operators._vectors import Stacks
from backjac.operators.base import Operator

AFFORDABLE_COLUMNS = 4096
_FEW_COLUMNS = 64  # an iteration needs about as many products
_MAX_ITER = 1000


class Iterative(Operator):
    """All methods from `_apply`, by iterations or, where that takes fewer products, from the dense matrix."""

    def _multiply(self, stacks: Stacks) -> Stacks:
        self._require_same(stacks)
        return self._apply(stacks, "Multiplying")

    def _solve(self, stacks: Stacks, dampings: list[float], **options: Any) -> Stacks:
        self._require_same(stacks)
        return self._split(self._iterate(self._joined(stacks), dampings, **options))

    def _iterate(
        self,
        rows: Tensor,
        dampings: list[float],
        rtol: float | None = None,
        max_iter: int | None = None,
        preconditioner: Operator | None = None,
    ) -> Tensor:
        rtol = self._rtol if rtol is None else rtol
        if not (isinstance(rtol, Real | Tensor) and rtol > 0):
            raise ValueError(f"rtol must be a positive number, but got {shown(rtol)}.")
        limit = _MAX_ITER if max_iter is None else check_count("max_iter", max_iter)
        if preconditioner is not None and not isinstance(preconditioner, Operator):
            raise TypeError(f"preconditioner must be a Kronecker or a Diagonal, but got {shown(preconditioner)}.")
        if not rows.isfinite().all():
            raise NonFiniteError("The right-hand side holds a NaN or an infinity, so there is no solution.")
        damping = dampings if len(set(dampings)) > 1 else dampings[0]
        precondition = None if preconditioner is None else lambda r: preconditioner.solve(r, damping).to(r)
        multiply = self._row_products("Solving", dampings)
        with self._inverting():
            solutions, errors = zip(*(linalg.solve(multiply, row, rtol, limit, precondition) for row in rows))
        remedy = "Raise the damping or max_iter, pass a preconditioner, or use float64."
        self._judge("solve", max(errors), rtol, remedy, is_cut_short=max_iter is not None)
        return torch.stack(solutions)

    def _inverting(self) -> contextlib.AbstractContextManager[None]:
        """Around a run of products ``for_inverse``, to do once what each of them needs."""
        return contextlib.nullcontext()

    def _inverse_root(self, rows: Tensor, dampings: list[float]) -> Tensor:
        if (root := self._cholesky_if_cheaper(len(rows), dampings)) is not None:
            return torch.linalg.solve_triangular(root, rows.double(), upper=False, left=False).to(rows)  # type: ignore[no-any-return]
        multiply, errors = self._row_products("Sampling", dampings), []
        for row in rows:
            if (found := linalg.inverse_root(multiply, row, self._rtol, _MAX_ITER)) is None:
                raise self._not_positive()
            row.copy_(found[0])
            errors.append(found[1])
        self._judge("sample", max(errors), self._rtol, "Raise the damping, or use Kronecker.")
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
        own = variance.diagonal(0, 0, 2).movedim(2, 0) if variance.dim() == 4 else variance
        if ((own if own.dim() == 2 else own.diagonal(0, 1, 2)) < 0).any():
            raise self._not_positive()

    def _cholesky_if_cheaper(self, solves: int, dampings: list[float]) -> Tensor | None:
        """The damped matrix's lower triangular root in float64, if its P columns cost less than these solves."""
        if self.shape[0] > min(AFFORDABLE_COLUMNS, _FEW_COLUMNS * solves):
            return None
        matrix = self._dense()
        matrix.diagonal().add_(self._damping_diagonal(dampings))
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
        rows = 2 * basis_size(k) if iterates else 3 * size
        require_room(rows * size * self.dtype.itemsize, self.device, f"The search for {k} eigenpairs", "Ask for fewer.")
        if iterates:
            like = torch.empty((), dtype=self.dtype, device=self.device).expand(size)
            rtol = torch.finfo(self.dtype).eps ** 0.7
            values, vectors, residual = linalg.top_eigenpairs(lambda v: multiply(v).mul_(sign), k, like, rtol)
            remedy = "The wanted eigenvalues lie too close together. Use spectral_density to see them."
            self._judge("eigenpairs", residual, rtol, remedy)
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

    def _generator(self, source: torch.Generator | None) -> torch.Generator:
        """The ranks multiply the same vectors, so all draw those of the first."""
        generator = super()._generator(source)
        return generator.manual_seed(self._ranks.gather(generator.initial_seed())[0])

    @property
    def _rtol(self) -> float:
        return 1e-10 if self.dtype == torch.float64 else 1e-4

    def _dense(self) -> Tensor:
        return torch.cat([rows for _, rows in self._strips()]).double()

    def _strips(self) -> Iterator[tuple[int, Tensor]]:
        """The matrix, a strip at a time, with the index of its first row."""
        index = torch.arange(self.shape[0], device=self.device)
        height = max(1, working_bytes(self.device) // (len(index) * self.dtype.itemsize))
        for start in range(0, len(index), height):
            units = index[start : start + height, None] == index
            yield start, self._joined(self._apply(self._split(units), "Multiplying", for_inverse=True))

    def _row_products(self, description: str, dampings: Sequence[float] = ()) -> linalg.Multiply:
        """The damped product of ``[K, P]`` or ``[P]``, for an iteration, whose progress bar counts the products."""
        ticks = iter(progress(itertools.count(), not self._ranks.rank and self._progress, description))
        shifts = self._damping_diagonal(dampings) if any(dampings) else None

        def multiply(rows: Tensor) -> Tensor:
            next(ticks)
            stacks = self._split(torch.atleast_2d(rows))
            product = self._joined(self._apply(stacks, None, for_inverse=bool(dampings))).view(rows.shape)
            return product if shifts is None else product.addcmul_(rows, shifts)

        return multiply

    def _damping_diagonal(self, dampings: Sequence[float]) -> Tensor:
        return self._shifts(torch.tensor(dampings if len(set(dampings)) > 1 else dampings[:1], dtype=self.dtype))

    def _judge(self, method: str, residual: float, rtol: float, remedy: str, is_cut_short: bool = False) -> None:
        """Warn of a result that has fewer digits than were asked for, and refuse one that has hardly any."""
        if residual <= rtol:
            return
        message = f"{method} stopped at a relative residual of {residual:.1e}, above rtol={rtol:.1e}. {remedy}"
        if not (is_cut_short or residual <= self._rtol**0.5):
            raise UnsupportedError(message)
        warn(message, ConvergenceWarning)
