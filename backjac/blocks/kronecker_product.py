"""A Kronecker product and its algebra: what blocks measure, operators store and the optimizer inverts."""

from __future__ import annotations

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from backjac.blocks.algebra import widened
from backjac.blocks.low_rank import Basis, Factor, LowRank, Reflections

T = TypeVar("T")


class KroneckerProduct(NamedTuple):
    """The symmetric matrix ``kron(*factors)``, over the entries of one parameter in row-major order.

    Methods that take ``vectors`` accept one vector or a stack of them, in any shape. `multiply` and `solve` keep that.

    If it is ``stacked``, it is L such matrices of one shape, which share each kernel: all tensors have a first axis of
    size L. `multiply`, `solve` and the changes of basis then take one vector for each, as ``[L, rows, columns]`` in the
    factors' dtype. A lone factor has one column.

    Attributes:
        factors: One or two. A 1-D factor is a diagonal, and one from few rows may be a `LowRank`.
        input_axis: Which factor is a mean over the layer's inputs, if any. The others are sums.
        input_mean: The mean of those inputs, if a bias can be folded in.
        rows: How many inputs these means are over.
        bases: Each factor's eigenvectors as columns, or None for a diagonal. Empty until `decomposed`. Those of a
            `LowRank` may be `Reflections`, which multiply with ``@`` as a tensor does.
        spectrum: The eigenvalues, with an axis for each factor. None until `decomposed`.
        corrected: The spectrum was measured in the bases (EKFAC), so these two define the matrix, not the factors.
        stacked: Whether it holds L matrices, as described above. A corrected stack needs no factors.
    """

    factors: Sequence[Factor]
    input_axis: int | None = None
    input_mean: Tensor | None = None
    rows: Tensor | int = 0
    bases: Sequence[Basis | None] = ()
    spectrum: Tensor | None = None
    corrected: bool = False
    stacked: bool = False

    @property
    def sizes(self) -> list[int]:
        """The size of each factor."""
        return [factor.shape[-1] for factor in self.factors]

    @property
    def like(self) -> Tensor:
        """A tensor with the dtype and device of the factors."""
        return entries_of(self.factors[0])

    def dense_factors(self) -> list[Tensor]:
        """The factors as tensors."""
        return [factor.to_dense() for factor in self.factors]

    # Measuring.

    def joined(self, other: KroneckerProduct) -> KroneckerProduct:
        """The product for both batches together: factors that are sums add up, and means are weighted by their rows."""
        rows = self.rows + other.rows

        def mean(old: Tensor, new: Tensor) -> Tensor:
            return old + (new - old) * other.rows / (rows + (rows == 0))

        def mean_factor(old: Factor, new: Factor) -> Factor:
            if isinstance(old, Tensor) and isinstance(new, Tensor):
                return mean(old, new)
            weight = float(other.rows) / (float(rows) or 1)
            return old * (1 - weight) + new * weight if weight else old

        pairs = enumerate(zip(self.factors, other.factors))
        factors = [mean_factor(old, new) if axis == self.input_axis else old + new for axis, (old, new) in pairs]
        means = None if self.input_mean is None or other.input_mean is None else mean(self.input_mean, other.input_mean)
        return KroneckerProduct(factors, self.input_axis, means, rows)

    def plus_columns(self, other: KroneckerProduct) -> KroneckerProduct:
        """The product with ``other``'s columns for the same samples added: factors that are sums add up, means stay."""
        pairs = enumerate(zip(self.factors, other.factors))
        factors = [own if axis == self.input_axis else own + theirs for axis, (own, theirs) in pairs]
        means = None if other.input_mean is None else self.input_mean
        return KroneckerProduct(factors, self.input_axis, means, self.rows)

    def scaled(self, scale: float) -> KroneckerProduct:
        """The product for ``scale`` times the loss: every factor but the input factor is multiplied by ``scale``."""
        factors = [factor if axis == self.input_axis else factor * scale for axis, factor in enumerate(self.factors)]
        return KroneckerProduct(factors, self.input_axis, self.input_mean, self.rows)

    def takes_bias(self, size: int) -> bool:
        """Whether a bias of ``size`` entries can be folded in."""
        axis, factors = self.input_axis, self.factors
        if axis is None or self.input_mean is None:
            return False
        return factors[axis].dim() == 2 and len(factors[1 - axis]) == size

    # Algebra.

    def multiply(self, vectors: Tensor) -> Tensor:
        """``A v``."""
        if self.corrected:
            return self._shaped(self.from_eigenbasis(self.to_eigenbasis(vectors) * self.eigenvalues()), vectors)
        return self._shaped(self._apply(self.factors, vectors), vectors)

    def solve(self, vectors: Tensor, damping: float | Tensor) -> Tensor:
        """``(A + damping)⁻¹ v``, once `decomposed`. The damping may differ from one eigenvalue to the next."""
        return self._shaped(self.from_eigenbasis(self.to_eigenbasis(vectors) / (self.eigenvalues() + damping)), vectors)

    def transposed(self) -> KroneckerProduct:
        """``Aᵀ``, for factors that are not symmetric, such as `inverse_roots`."""
        factors = [factor if factor.dim() == 1 + self.stacked else factor.mT for factor in self.factors]
        return KroneckerProduct(factors, stacked=self.stacked)

    def diagonal(self) -> Tensor:
        """``[*sizes]``: the diagonal of the matrix."""
        if self.corrected:
            squares = [None if basis is None else basis.to_dense().square() for basis in self.bases]
            return self._apply(squares, self.eigenvalues())[0]
        return functools.reduce(torch.outer, map(diagonal_of, self.factors))

    def mean_eigenvalue(self) -> Tensor:
        """The mean absolute entry of the diagonal, which is the mean eigenvalue if the matrix is semi-definite."""
        if self.corrected:
            return self.eigenvalues().mean().abs()
        return torch.stack([diagonal_of(factor).abs().mean() for factor in self.factors]).prod()

    # The eigenbasis.

    def decomposed(self) -> KroneckerProduct:
        """The same matrix with its ``bases`` and ``spectrum``."""
        return next(decomposed_together([self]))

    def eigenvalues(self) -> Tensor:
        """``[*sizes]``: the eigenvalues of a product that is `decomposed`."""
        assert self.spectrum is not None, "The product is not decomposed."
        return self.spectrum

    def to_eigenbasis(self, vectors: Tensor) -> Tensor:
        """``[V, *sizes]``: the coordinates of the vectors along the eigenvectors."""
        return self._apply([None if basis is None else basis.mT for basis in self.bases], vectors)

    def from_eigenbasis(self, coordinates: Tensor) -> Tensor:
        """``[V, *sizes]``: undo `to_eigenbasis`."""
        return self._apply(self.bases, coordinates)

    def spectrum_in(self, bases: Sequence[Basis | None]) -> Tensor:
        """``[*sizes]``: the diagonal of this `decomposed` matrix in other bases."""
        overlaps = [
            None if old is None or new is None else (new.mT @ old.to_dense()).square()
            for old, new in zip(self.bases, bases)
        ]
        return self._apply(overlaps, self.eigenvalues())[0]

    def _apply(self, matrices: Sequence[Factor | Basis | None], vectors: Tensor) -> Tensor:
        """``[V, *sizes]``: each matrix acts on its own axis. None is the identity."""
        stack = vectors
        if not self.stacked:
            sizes = self.sizes
            stack = vectors.reshape(-1 if all(sizes) else 1, *sizes).to(self.factors[0].dtype)
        for axis, matrix in enumerate(matrices):
            if matrix is None:
                continue
            is_last = axis == 1 or not (self.stacked or len(matrices) == 2)
            if isinstance(matrix, Tensor) and matrix.dim() == 1 + self.stacked:
                stack = stack * matrix.unsqueeze(-2 if is_last else -1)
            elif is_last:
                stack = stack @ matrix.mT
            elif self.stacked or not isinstance(matrix, Tensor):
                stack = matrix @ stack
            else:
                stack = matrix.expand(len(stack), -1, -1) @ stack
        return stack

    def _shaped(self, stack: Tensor, like: Tensor) -> Tensor:
        return stack if self.stacked else stack.reshape(like.shape)


def decomposed_together(
    products: Iterable[KroneckerProduct], bases_only: bool = False, is_damped: bool = False
) -> Iterator[KroneckerProduct]:
    """Yield each product `decomposed`. Neighbours with an equal factor, as a weight and its bias, decompose it once.

    The work is done in float64, which small eigenvalues need. The factors' own dtype suffices with ``bases_only``,
    where the spectrum will be measured in the bases, and with ``is_damped``, where a damping hides those eigenvalues.
    """
    is_rough = bases_only or is_damped
    eigenpairs = _memoized(lambda factor: _significant_eigenpairs(factor, factor.dtype if is_rough else torch.float64))
    for product in products:
        if product.spectrum is not None:
            yield product
            continue
        values, bases = zip(*map(eigenpairs, product.factors))
        yield product._replace(bases=bases, spectrum=None if bases_only else functools.reduce(torch.outer, values))


def dense_together(products: Iterable[KroneckerProduct]) -> list[list[Tensor]]:
    """The `dense_factors` of each product. Neighbours with an equal `LowRank` expand it once, and get own copies."""
    dense = _memoized(LowRank.to_dense, Tensor.clone)
    return [[dense(each) if isinstance(each, LowRank) else each for each in product.factors] for product in products]


def _memoized(compute: Callable[[Any], T], again: Callable[[T], T] = lambda found: found) -> Callable[[Any], T]:
    """Memoise ``compute`` over the last three factors, by value. A remembered result is passed through ``again``."""
    recent: collections.deque[tuple[Factor, T]] = collections.deque(maxlen=3)

    def memoized(factor: Factor) -> T:
        found = next((found for other, found in recent if _equal(other, factor)), None)
        recent.append((factor, compute(factor) if found is None else again(found)))
        return recent[-1][1]

    return memoized


def _equal(first: Factor, second: Factor) -> bool:
    kinds = {(each.device, each.dtype, getattr(each, "scale", None)) for each in (first, second)}
    return len(kinds) == 1 and torch.equal(entries_of(first), entries_of(second))


def bordered(factor: Tensor, mean: Tensor) -> Tensor:
    """``[[factor, mean], [meanᵀ, 1]]``: the second moment of inputs with a 1 appended."""
    folded = F.pad(factor, (0, 1, 0, 1), value=1.0)
    folded[-1, :-1] = folded[:-1, -1] = mean
    return folded


def diagonal_of(factor: Factor) -> Tensor:
    """The diagonal of a factor, which may be 1-D. That of a tensor is a view."""
    return factor if isinstance(factor, Tensor) and factor.dim() == 1 else factor.diagonal()


def entries_of(factor: Factor) -> Tensor:
    """The tensor that stores a factor: the factor itself, or the rows of a `LowRank`."""
    return factor.rows if isinstance(factor, LowRank) else factor


def inverse_roots(factors: Tensor, scales: Sequence[float], shifts: Sequence[float]) -> Tensor:
    """For each of L factors, an R with ``RᵀR = (factor + shift * scale)⁻¹``. NaN where that fails.

    Args:
        factors: ``[L, n, n]``, or ``[L, n]`` for diagonals.
        scales: About the size of each factor's eigenvalues. The factor is divided by it first, against overflow.
        shifts: Each factor's damping, relative to its scale.
    """
    sizes = factors.new_tensor(scales).view(-1, *[1] * (factors.dim() - 1))
    added = [[shift] for shift in shifts]
    shifted = factors / sizes
    if factors.dim() == 2:
        return shifted.add_(factors.new_tensor(added)).rsqrt() / sizes.sqrt()
    shifted.diagonal(dim1=1, dim2=2).add_(factors.new_tensor(added))
    roots, failed = torch.linalg.cholesky_ex(shifted.squeeze(0))
    roots = roots.masked_fill_(failed[..., None, None] != 0, math.nan)
    identity = torch.eye(roots.shape[-1], dtype=roots.dtype, device=roots.device)
    inverses: Tensor = torch.linalg.solve_triangular(roots, identity, upper=False)
    return (inverses / sizes.sqrt()).contiguous()


def _significant_eigenpairs(factor: Factor, dtype: torch.dtype) -> tuple[Tensor, Basis | None]:
    if isinstance(factor, LowRank):
        values, basis = _through_gram_matrix(factor)
    elif factor.dim() == 1 or not len(factor):
        return factor.flatten(), None
    else:
        values, basis = decompose(factor.to(dtype))
    # The rest is the rounding of a rank-deficient factor, which the other factor would blow up beyond the damping.
    significant = values > values.max() * max(
        torch.finfo(factor.dtype).eps, len(values) * torch.finfo(torch.float64).eps
    )
    return (values * significant).to(factor.dtype), basis.to(factor.dtype)


def _through_gram_matrix(factor: LowRank) -> tuple[Tensor, Basis]:
    """The eigenpairs of ``Rᵀ R``, from those of the small ``R Rᵀ``: each (λ, v) gives (λ, Rᵀ v), and the rest are 0."""
    rows = factor.rows.double() if len(factor.rows) else factor.rows.new_zeros(1, len(factor), dtype=torch.float64)
    values, vectors = decompose(rows @ rows.mT)
    basis = Reflections.onto((rows.mT @ vectors.flip(1)).to(factor.dtype))
    values = F.pad(values.flip(0) * factor.scale, (0, len(factor) - len(rows)))
    return values, basis if 2 * len(rows) < len(factor) else basis.to_dense()  # whichever multiplies faster


def decompose(factor: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues, ascending and never negative, and the eigenvectors of a positive semi-definite matrix.

    LAPACK may fail on a rank-deficient or badly scaled matrix, so this scales it, and if need be tries again in
    float64 and then with a shift, which leaves the eigenvectors as they are. If all that fails, both are NaN.
    """
    wide = widened(factor)
    scale = wide.diagonal().amax().clamp_min(torch.finfo(wide.dtype).tiny)
    for dtype, shift in ((wide.dtype, 0.0), (torch.float64, 0.0), (torch.float64, 1e-3)):
        matrix = wide.to(dtype) / scale
        matrix.diagonal().add_(shift)
        with contextlib.suppress(torch.linalg.LinAlgError):  # type: ignore[attr-defined]
            values, vectors = torch.linalg.eigh(matrix)
            if (values.sum() + vectors.sum()).isfinite():
                return ((values - shift).clamp_min(0) * scale).to(wide.dtype), vectors.to(wide.dtype).contiguous()
    return wide.new_full(wide.shape[:1], math.nan), torch.full_like(wide, math.nan)
