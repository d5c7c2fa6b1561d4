"""A quantity is a seed and a reduction: what goes backward, and what is kept of each parameter's block."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from backjac.blocks import Block, CancellationChecks, Moment
from backjac.engine.backward.objective import Objective
from backjac.engine.backward.seeds import Columns, Gradient, Seed, for_kronecker_factors
from backjac.engine.samples.block_sweep import Shortcut
from backjac.engine.samples.deferred import forced
from backjac.engine.samples.jacobian import SampleJacobian
from backjac.errors import IndefiniteLossError

Results = dict[Tensor, Any]  #: by parameter
Reduce = TypeVar("Reduce", bound=Callable[..., Any])

_PURE: set[Callable[..., Any]] = set()


def pure(reduce: Reduce) -> Reduce:
    """Declares that a `Quantity.reduce` keeps no state, so that it may be replayed.

    Beside its block, it reads nothing but ``_pure_settings``, and its parameter's entry in ``_pure_operands``.
    """
    _PURE.add(reduce)
    return reduce


class Quantity:
    """Something to compute for every parameter. It keeps no state, so one object serves any number of passes.

    Attributes:
        seed: What is swept backward. None for a quantity that does all its work in `finish`.
        moments: The cached reductions of a block that `reduce` calls, so that one pass can make them all.
        independent: Whether coupled samples must be refused.
        separates_samples: Whether the result depends on which rows are one sample, though its seed is no gradient.
        signed: Whether `reduce` is a sum of squares, so that the negative part of a Hessian can be subtracted.
        retains_graph: Whether the results go on using the graph after the backward pass.
        sees_all_uses: Whether every block must hold all uses of its parameter, even those that its columns miss.
        communicates: Whether `reduce` talks to other ranks, and so must not be put off.
        may_refuse: Whether `finish` may raise, so that ``.grad`` has to be put back.
    """

    seed: Seed | None = Gradient()
    moments = Moment.NONE
    independent = True
    separates_samples = False
    signed = False
    retains_graph = False
    sees_all_uses = False
    communicates = False
    may_refuse = False

    @property
    def _pure_settings(self) -> Hashable:
        return None  # see `pure`

    @property
    def _pure_operands(self) -> Mapping[Tensor, Tensor] | None:
        return None

    def check(self, objective: Objective, columns: int) -> None:
        """Raise now, before anything is computed or written, if the quantity cannot be had."""

    def start(self, stacks: Iterable[Tensor | None]) -> None:
        """Called with some of the seed's vectors, ``[V, *output.shape]``, before they are backpropagated."""

    def reduce(self, parameter: Tensor, block: Block, previous: Any) -> Any:
        """Add the gradients from some of the seed's vectors to the result so far, which is None at first."""
        raise NotImplementedError(f"{type(self).__name__} must define reduce(parameter, block, previous).")

    def finish(self, partials: Results, objective: Objective) -> Results:
        """Turn what `reduce` returned last, for all parameters, into the results."""
        return partials


class Reduction:
    """The quantities that share a seed, and their results so far. In grad mode, those are differentiable."""

    def __init__(self, seed: Seed | None, quantities: Sequence[Quantity], objective: Objective) -> None:
        self.seed, self.quantities, self.objective = seed, quantities, objective
        self.is_differentiable = torch.is_grad_enabled()
        independent = any(quantity.independent for quantity in quantities)
        if seed != Gradient():
            objective.require_outputs()
        if seed == Gradient() or any(quantity.separates_samples for quantity in quantities):
            objective.require_samples(for_gradients=seed == Gradient())
        self.columns: list[Columns] = seed.columns(objective, independent) if seed else []
        if any(quantity.sees_all_uses for quantity in quantities):
            self.columns = for_kronecker_factors(self.columns, objective, independent)
        self.moments = functools.reduce(operator.or_, (quantity.moments for quantity in quantities))
        self._checks, self._communicates = CancellationChecks(), any(q.communicates for q in quantities)
        self._partials: dict[int, list[Results]] = {sign: [{} for _ in quantities] for sign in (1, -1)}
        for quantity in quantities:
            if not quantity.signed and any(columns.sign < 0 for columns in self.columns):
                raise IndefiniteLossError(
                    "The loss is not convex in the model's outputs: its Hessian has negative eigenvalues, and so no "
                    "real square root, which this quantity needs. If the outputs describe a distribution, pass "
                    "likelihood= to a sampled quantity or an optimizer. Otherwise use DiagGGNExact, BatchDiagGGNExact "
                    "or backjac.operators.GGN, or move the part of the loss that is not convex into the model."
                )
            quantity.check(objective, sum(columns.count for columns in self.columns))

    @property
    def pure_functions(self) -> Hashable:
        """Each quantity's ``reduce`` and settings if all are `pure`, and otherwise None."""
        functions = tuple(getattr(quantity.reduce, "__func__", None) for quantity in self.quantities)
        is_pure = _PURE.issuperset(functions) and not (self._communicates or self.is_differentiable)
        return (*functions, *(quantity._pure_settings for quantity in self.quantities)) if is_pure else None

    def swept(self, shortcut: Callable[[Reduction, SampleJacobian], Shortcut]) -> dict[int, Results]:
        """Sweep all columns, and return `finish`. If one chunk holds them all, ``shortcut`` may take over steps."""
        with torch.set_grad_enabled(self.is_differentiable):
            for columns in self.columns:
                is_whole = len(self.columns) == 1 and columns.sign > 0 and columns.count <= columns.jacobian.chunk_size
                for stacks in columns.chunks():
                    for quantity in self.quantities:
                        quantity.start(map(forced, stacks))
                    for name, block in columns.blocks(stacks, shortcut(self, columns.jacobian) if is_whole else None):
                        self.add(self.objective.parameters[name], block, sign=columns.sign)
                    self._checks.finish()
            return self.finish()

    def add(self, parameter: Tensor, block: Block, sign: int = 1) -> None:
        block.prepare(self.moments)
        self._checks.after(block, functools.partial(self._reduce, parameter, block, sign))
        if self._communicates:
            self._checks.finish()

    def free_total(self, block: Block) -> Tensor | None:
        """The block's sum over samples, ``[1, *p.shape]``, if the requested reductions give it for free; else None."""
        if not block.yields_total(self.moments):
            return None
        block.prepare(self.moments | Moment.TOTAL)
        return block.total()

    def unchecked(self, parameter: Tensor, block: Block) -> tuple[tuple[Any, ...], Tensor | None]:
        """Each quantity's result for a parameter's only block, and the check, if any, of whether norms cancelled."""
        block.prepare(self.moments)
        check = block._take_check()
        return tuple(quantity.reduce(parameter, block, None) for quantity in self.quantities), check

    def take(self, parameter: Tensor, results: Sequence[Any]) -> None:
        """Store a parameter's results from `unchecked`, in place of calling `add`."""
        for partials, result in zip(self._partials[1], results):
            partials[parameter] = result

    def take_checked(
        self, parameter: Tensor, results: Sequence[Any], check: Tensor, n_bytes: int, block: Callable[[], Block]
    ) -> None:
        """`take`, unless ``check`` shows that norms have lost their digits. Then the block is made and reduced anew."""

        def settle(cancelled: bool) -> None:
            if cancelled:
                self._reduce(parameter, block(), 1)
            else:
                self.take(parameter, results)

        self._checks.read(check, n_bytes, settle)

    def _reduce(self, parameter: Tensor, block: Block, sign: int) -> None:
        for quantity, partials in zip(self.quantities, self._partials[sign]):
            partials[parameter] = quantity.reduce(parameter, block, partials.get(parameter))

    def finish(self) -> dict[int, Results]:
        """The results of each quantity, by its `id`. Those of negative columns are subtracted first."""
        self._checks.finish()
        for positive, negative in zip(self._partials[1], self._partials[-1]):
            positive.update({parameter: positive[parameter] - value for parameter, value in negative.items()})
        return {id(q): q.finish(partials, self.objective) for q, partials in zip(self.quantities, self._partials[1])}


def reductions_of(
    quantities: Sequence[Quantity], objective: Objective, create_graph: bool
) -> dict[Seed | None, Reduction]:
    """One `Reduction` for each distinct seed. ``create_graph`` applies only to that of the gradient."""
    if quantities:
        objective.check()
    reductions = {}
    for seed in dict.fromkeys(quantity.seed for quantity in quantities):
        with torch.set_grad_enabled(create_graph and seed == Gradient()):
            reductions[seed] = Reduction(seed, [q for q in quantities if q.seed == seed], objective)
    return reductions
