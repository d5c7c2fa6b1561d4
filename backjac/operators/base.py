"""The interface that all operators share."""

from __future__ import annotations

import functools
import itertools
import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from numbers import Real
from typing import Any, Literal, overload

import torch
from torch import Tensor

from backjac._checks import check_count, check_generator
from backjac._fingerprint import checksums
from backjac._memory import require_room
from backjac._messages import shown
from backjac._optional import require
from backjac._ranks import Ranks
from backjac._trees import tensors_in
from backjac.engine import without_autocast
from backjac.linalg import quadrature
from backjac.model import Params
from backjac.operators._arguments import Damping, as_tensor, as_weight, check_solver_options, dampings_of
from backjac.operators._linear import Symmetric
from backjac.operators._predictive import Prediction, predicted
from backjac.operators._vectors import Stacks, Vector, VectorSpace


class Operator(VectorSpace, ABC):
    """A symmetric ``[P, P]`` matrix over parameters, which are flattened row by row and put one after another.

    A vector is a flat tensor ``[P]``, a matrix ``[P, K]`` of K columns, or a list with a tensor in the shape of each
    parameter. Results have the form of the argument and the operator's dtype. They are differentiable in the
    vector, while the matrix counts as a constant. ``a + b``, ``a - b``, ``0.5 * a`` and ``sum(ops)`` are operators.

    Attributes:
        shapes: The shape of each parameter by its name, in the order of the vectors.
        shape: ``(P, P)``.
        dtype: The widest among the parameters', and at least float32.
        device: Where flat results are: with the first parameter.
    """

    __array_ufunc__ = None  # NumPy leaves `number * operator` to this class
    _parameters: Sequence[Tensor] = ()  # of an operator that follows a model
    _ranks = Ranks()  # those that take part in each call
    _progress: bool | None = None
    _squared_norms: list[float] | None = None  # of the parameters, when a stored operator of a sum was built

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape}, dtype={self.dtype}, device={self.device})"

    @overload
    def __matmul__(self, vector: Tensor) -> Tensor: ...
    @overload
    def __matmul__(self, vector: Sequence[Tensor]) -> list[Tensor]: ...
    def __matmul__(self, vector: Vector) -> Tensor | list[Tensor]:
        """The product with a vector, or with each column of a matrix."""
        return self._mapped(vector, self._multiply)

    @overload
    def __rmatmul__(self, vector: Tensor) -> Tensor: ...
    @overload
    def __rmatmul__(self, vector: Sequence[Tensor]) -> list[Tensor]: ...
    def __rmatmul__(self, vector: Vector) -> Tensor | list[Tensor]:
        """The product with a vector, or with each row of a matrix ``[K, P]``."""
        return (self @ vector.mT).mT if isinstance(vector, Tensor) and vector.dim() == 2 else self @ vector

    def __add__(self, other: Operator | Literal[0]) -> Operator:
        if isinstance(other, Real) and other == 0:  # where sum() starts
            return self * 1
        if not isinstance(other, Operator):
            raise TypeError(
                f"Only an operator can be added to an operator, but got {type(other).__name__}. For A + δI, pass "
                "damping=δ to solve and the other methods."
            )
        self._require_same_parameters(other)
        return self._plus(other)

    __radd__ = __add__

    def __mul__(self, number: float | Tensor) -> Operator:
        return self._times(as_weight(number))

    __rmul__ = __mul__

    def __truediv__(self, number: float | Tensor) -> Operator:
        return self * (1 / as_weight(number))

    def __neg__(self) -> Operator:
        return self * -1

    def __sub__(self, other: Operator) -> Operator:
        return self + -other

    @overload
    def solve(self, vector: Tensor, damping: Damping | None = None, **options: Any) -> Tensor: ...
    @overload
    def solve(self, vector: Sequence[Tensor], damping: Damping | None = None, **options: Any) -> list[Tensor]: ...
    def solve(self, vector: Vector, damping: Damping | None = None, **options: Any) -> Tensor | list[Tensor]:
        """x with ``(A + damping I) x = vector``. It is differentiable in the vector, and in a tensor ``damping``.

        `Kronecker` and `Diagonal` solve exactly. The others run conjugate gradients, go on with MINRES if the matrix
        proves indefinite, and give a `ConvergenceWarning` unless the true residual meets the tolerance. Far from it,
        that is an `UnsupportedError`, unless you have set ``max_iter``.

        Args:
            vector: The right-hand side, or a matrix of them.
            damping: Added to the diagonal: a number, or a tensor with one entry or one for each parameter tensor.
                By default `relative_damping` for a stored operator, and 0 for a matrix-free one.
            **options: For the iteration. ``rtol`` bounds the residual relative to ``vector`` (1e-4 in float32, 1e-10
                in float64), ``max_iter`` the products for each column (1000), and ``preconditioner`` is a `Kronecker`
                or a `Diagonal`.
        """
        check_solver_options("solve", options)
        solve = functools.partial(self._solve, dampings=self._dampings(damping), **options)
        if damping is None or not tensors_in(damping):
            return self._mapped(vector, solve)
        if isinstance(vector, Tensor):
            return self._mapped(vector, solve, self._shifts(as_tensor(damping)))
        return self.unflatten(self.solve(self.flatten(vector), damping, **options))

    @abstractmethod
    def diagonal(self) -> Tensor:
        """``[P]``: the exact diagonal."""

    def relative_damping(self, share: float = 0.1) -> Tensor:
        """One damping for each parameter tensor: this share of its block's mean eigenvalue (Grosse et al., 2023).

        A block that holds nothing but rounding, or nothing at all, takes the mean of the whole matrix instead.
        """
        means = torch.stack([mean.to(self.device, self.dtype) for mean in self._diagonal_means()]).nan_to_num(0.0)
        overall = means @ (means.new_tensor(self._sizes) / self.shape[0])
        return share * means.where(means > torch.finfo(self.dtype).eps ** 1.5 * overall, overall)

    def trace(self, samples: int | None = None, generator: torch.Generator | None = None) -> Tensor:
        """The trace: exact, or with ``samples`` Hutchinson's unbiased estimate from that many products.

        `Kronecker` and `Diagonal` always give the exact one, which costs them less.

        Args:
            samples: How many vectors z of random signs to average ``zᵀ A z`` over.
            generator: Their source; by default the global one.
        """
        if samples is None:
            return self.diagonal().sum()
        check_count("samples", samples)
        check_generator(generator)
        return self._estimated_trace(samples, generator)

    @torch.no_grad()
    @without_autocast()
    def eigenpairs(self, k: int = 1, largest: bool = True) -> tuple[Tensor, Tensor]:
        """The ``k`` largest eigenvalues ``[k]``, largest first, and their orthonormal eigenvectors ``[P, k]``.

        Largest means most positive. With ``largest=False`` they are the smallest, smallest first.
        """
        if not isinstance(k, int) or not 1 <= k <= self.shape[0]:
            raise ValueError(f"k must be an integer from 1 to {self.shape[0]}, but got {shown(k)}.")
        self._refresh()
        return self._eigenpairs(k, largest)

    @torch.no_grad()
    @without_autocast()
    def eigenvalues(self) -> Tensor:
        """``[P]``: all eigenvalues, largest first, for `Kronecker` and `Diagonal`."""
        spectra = self._spectra("eigenvalues")
        return self._joined([spectrum[None] for spectrum in spectra])[0].sort(descending=True).values

    @torch.no_grad()
    @without_autocast()
    def spectral_density(
        self, steps: int = 64, samples: int = 8, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """How the eigenvalues are distributed, by stochastic Lanczos quadrature (Ubaru, Chen and Saad, 2017).

        ``(weights * f(nodes)).sum()`` estimates the mean of f over all P eigenvalues. For a polynomial f of a degree
        below ``2 * steps`` the estimate is unbiased.

        Args:
            steps: Products for each random vector. More of them resolve finer detail.
            samples: Random vectors. More of them reduce the noise.
            generator: Their source; by default the global one.

        Returns:
            ``nodes``, ascending, and ``weights``, which sum to 1. Each has at most ``steps * samples`` entries.
        """
        check_count("steps", steps)
        check_count("samples", samples)
        check_generator(generator)
        self._refresh()
        multiply, steps = self._row_products("Measuring the spectrum"), min(steps, self.shape[0])
        # Rounding makes the recurrence find a node twice, which wastes steps but does not bias the weights.
        keeps_basis = steps * samples <= self._rows_per_panel()
        rules = [quadrature(multiply, z, steps, keeps_basis) for z in self._probes(samples, generator)]
        nodes, weights = (torch.cat(parts).to(self.device, self.dtype) for parts in zip(*rules))
        nodes, order = nodes.sort()
        return nodes, weights[order] / samples

    @without_autocast()
    def logdet(self, damping: Damping = 0.0) -> Tensor:
        """``log det(A + damping I)``, for `Kronecker` and `Diagonal`. It is differentiable in a tensor ``damping``."""
        numbers, spectra = dampings_of(damping, len(self.shapes)), self._spectra("logdet")
        self._require([(s + d >= 0).all() for s, d in zip(spectra, numbers)], "indefinite", numbers)
        shifts = as_tensor(damping).expand(len(spectra))
        terms = [(spectrum + shift.to(spectrum)).log().sum() for spectrum, shift in zip(spectra, shifts)]
        return torch.stack([term.to(self.device, self.dtype) for term in terms]).sum()

    @torch.no_grad()
    def likeliest_prior(self) -> Tensor:
        """For each parameter tensor, the prior's precision δ that maximises the marginal likelihood (MacKay, 1992).

        It solves ``δ ‖w‖² = Σ λ / (λ + δ)``, with the tensor's values w when the operator was built and the eigenvalues
        λ of its block. Where either are all zero, it takes the median of the others. It needs a `Kronecker` or a
        `Diagonal` of a summed loss, as ``summed=True`` gives.
        """
        if self._squared_norms is None:
            raise ValueError(
                f"No prior can be chosen for this {type(self).__name__}. Error bars need the curvature of the loss "
                "summed over the data, so build the operator with summed=True, which suits a sum too. Unless it is a "
                "Kronecker or a Diagonal, also pass damping=."
            )
        priors = list(map(_likeliest_prior, self._spectra("likeliest_prior"), self._squared_norms))
        if not any(priors):
            raise ValueError("No prior is likeliest if the weights or the curvature are zero. Pass damping=.")
        usual = statistics.median(filter(None, priors))
        return torch.tensor([prior or usual for prior in priors], dtype=self.dtype, device=self.device)

    @torch.no_grad()
    @without_autocast()
    def sample(self, n: int, damping: Damping | None = None, generator: torch.Generator | None = None) -> Tensor:
        """``[n, P]``: draws from N(0, (A + damping I)⁻¹). Added to the weights, they sample a Laplace posterior.

        Args:
            n: How many. For a matrix-free operator, each costs about a `solve`.
            damping: As for `solve`: the precision of the prior. By default the `likeliest_prior`.
            generator: Their source; by default the global one.
        """
        check_count("n", n)
        check_generator(generator)
        dampings = self._dampings(self.likeliest_prior() if damping is None else damping)
        size = self.shape[0]
        require_room(2 * n * size * self.dtype.itemsize, self.device, f"{n} draws", "Ask for fewer at a time.")
        noise = torch.randn(n, size, dtype=self.dtype, device=self.device, generator=self._generator(generator))
        self._refresh()
        return self._inverse_root(noise, dampings)

    def predictive_variance(
        self,
        model: Callable[..., Any],
        x: Any,
        damping: Damping | None = None,
        *,
        diagonal: bool = False,
        joint: bool = False,
        params: Params = None,
        check_deterministic: bool = True,
        **options: Any,
    ) -> Tensor:
        """``J (A + damping I)⁻¹ Jᵀ`` for each sample: the covariance of its outputs under a Laplace posterior.

        J is the Jacobian of a sample's C outputs, flattened, by this operator's parameters. `Kronecker` and `Diagonal`
        work from its factors. The other operators make one `solve` for each sample and output.

        Args:
            model: Returns a tensor, or a structure with ``logits``. The parameters are found in it by their names.
            x: One batch of inputs. A tuple holds positional arguments, and a dict keyword arguments.
            damping: As for `solve`: the precision of the prior. By default the `likeliest_prior`.
            diagonal: Give the variances alone.
            joint: Give the covariances between the samples too.
            params: The parameters in the order of `shapes`, if they cannot be found by name.
            check_deterministic: False accepts dropout, and gives the variance under one random draw.
            **options: Those of `solve`.

        Returns:
            ``[N, C, C]``; ``[N, C]`` with ``diagonal``, or ``[N, C, N, C]`` with ``joint``.
        """
        check_solver_options("predictive_variance", options)
        if diagonal and joint:
            raise ValueError("A joint covariance has more than its diagonal. Pass diagonal=True or joint=True.")
        axes = 2 if diagonal else 4 if joint else 3
        damping = self.likeliest_prior() if damping is None else damping
        dampings, like = self._dampings(damping), torch.empty(0, dtype=self.dtype, device=self.device)
        self._refresh()  # before the model gets copies of its buffers
        with predicted(model, x, params, self.shapes, axes, like, check_deterministic) as prediction:
            self._fill_variance(prediction, dampings, **options)
        return prediction.variance

    def to_scipy(self) -> Any:
        """The same matrix as a `scipy.sparse.linalg.LinearOperator`."""

        def multiply(array: Any) -> Any:
            if array.dtype.kind == "c":
                return multiply(array.real) + 1j * multiply(array.imag)
            return (self @ torch.tensor(array.copy(), dtype=self.dtype, device=self.device)).cpu().numpy()

        linear_operator = require("scipy.sparse.linalg", extra="scipy").LinearOperator
        dtype = str(self.dtype).removeprefix("torch.")
        return linear_operator(self.shape, multiply, rmatvec=multiply, matmat=multiply, rmatmat=multiply, dtype=dtype)

    def flatten(self, tensors: Sequence[Tensor]) -> Tensor:
        """``[P]``, from a tensor for each parameter."""
        return torch.cat([stack[0].flatten().to(self.device) for stack in self._stacks(tensors)])

    def unflatten(self, vector: Tensor) -> list[Tensor]:
        """A tensor for each parameter, from ``[P]``. From ``[P, K]``, each is ``[K, *p.shape]``."""
        return [stack if vector.dim() == 2 else stack[0] for stack in self._stacks(vector)]

    # What the kinds of operator define. A damping is a number for each parameter here.

    @abstractmethod
    def _refresh(self) -> Hashable:
        """Catch up with changes to the model. The result is another one if the matrix is. The others come after it."""

    @abstractmethod
    def _apply(self, stacks: Stacks, description: str | None = None, for_inverse: bool = False) -> Stacks:
        """The product, with a progress bar if it has a description, and without TF32 ``for_inverse``."""

    @abstractmethod
    def _plus(self, other: Operator) -> Operator: ...

    @abstractmethod
    def _times(self, weight: float) -> Operator: ...

    @abstractmethod
    def _solve(self, stacks: Stacks, dampings: list[float], **options: Any) -> Stacks: ...

    @abstractmethod
    def _inverse_root(self, rows: Tensor, dampings: list[float]) -> Tensor:
        """``[K, P]`` times a matrix R with ``Rᵀ R = (A + damping)⁻¹``."""

    @abstractmethod
    def _fill_variance(self, prediction: Prediction, dampings: list[float], **options: Any) -> None: ...

    @abstractmethod
    def _eigenpairs(self, k: int, largest: bool) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def _spectra(self, method: str) -> list[Tensor]:
        """The eigenvalues of each parameter's block, which ``method`` needs."""

    def _default_damping(self) -> Damping:
        return 0.0

    def _diagonal_means(self) -> list[Tensor]:
        return [block.abs().mean() for block in self.unflatten(self.diagonal())]

    def _estimated_trace(self, samples: int, generator: torch.Generator | None) -> Tensor:
        return self.trace()

    def _multiply(self, stacks: Stacks) -> Stacks:
        self._require_same(stacks)
        return self._apply(stacks)

    def _row_products(self, description: str) -> Callable[[Tensor], Tensor]:
        """``[K, P] -> [K, P]``, for an iteration."""
        return lambda rows: self._joined(self._apply(self._split(rows)))

    # Arguments and results.

    def _dampings(self, damping: Damping | None) -> list[float]:
        return dampings_of(self._default_damping() if damping is None else damping, len(self.shapes))

    def _require_same(self, stacks: Stacks) -> None:
        ranks = self._ranks
        if ranks.size > 1 and len(set(ranks.gather(tuple(checksums(stacks))))) > 1:
            raise ValueError(
                "The ranks share this operator, but they passed different vectors. Broadcast the vector, or build "
                "the operator from model.module for this rank's data alone."
            )

    def _require_same_parameters(self, other: Operator) -> None:
        """By names and shapes, so a copy of the model will do. Where the names are mere positions, by identity."""
        pairs = list(itertools.zip_longest(*([(n, list(s)) for n, s in each.shapes.items()] for each in (self, other))))
        if self._parameters and other._parameters:
            if list(map(id, self._parameters)) == list(map(id, other._parameters)):
                return
            pairs += [("some tensors", "others")] if any(name.isdigit() for name in self.shapes) else []
        for mine, theirs in [*pairs, *zip(self._devices, other._devices)]:
            if mine != theirs:
                raise ValueError(
                    f"Operators can be added only if they are over the same parameters, but one has {mine} where the "
                    f"other has {theirs}. Build both from the same model, on one device, with the same params=."
                )

    def _require(self, conditions: Sequence[Tensor], otherwise: str, dampings: list[float]) -> None:
        holding = torch.stack([each.to(self.device) for each in conditions]).tolist()
        for name, holds, damping in zip(self.shapes, holding, dampings):
            if not holds:
                raise ValueError(f"The block of '{name}' is {otherwise} at damping={damping}. Pass a larger damping.")

    def _mapped(
        self, vector: Vector, linear: Callable[[Stacks], Stacks], shift: Tensor | None = None
    ) -> Tensor | list[Tensor]:
        """A symmetric map of stacks, for a vector in any form, and recorded by autograd."""
        if not isinstance(vector, Tensor):
            of_stacks = Symmetric(lambda stacks: self._placed(linear(stacks)), self._refresh)
            return [stack[0].contiguous() for stack in of_stacks(self._stacks(vector))]
        of_rows = Symmetric(lambda rows: [self._joined(linear(self._split(rows[0].contiguous())))], self._refresh)
        (rows,) = of_rows([self._rows(vector)], shift)
        return rows[0] if vector.dim() == 1 else rows.mT


def _likeliest_prior(spectrum: Tensor, squared_norm: float) -> float | None:
    """By bisection of its logarithm. The sum is below the number of its terms, and falls as δ rises."""
    if not (squared_norm > 0 and len(values := spectrum[spectrum > 0])):
        return None
    high = math.log(len(values) / squared_norm)
    low = high - 64
    for _ in range(24):
        prior = math.exp(middle := (low + high) / 2)
        low, high = (middle, high) if prior * squared_norm < (values / (values + prior)).sum() else (low, middle)
    return prior
