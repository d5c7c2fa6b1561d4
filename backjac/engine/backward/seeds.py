"""What a sweep carries backward from the outputs. Quantities with equal seeds share one sweep."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from backjac._checks import check_count, check_generator
from backjac._random import seed_from
from backjac._torch import Edge, layout_of
from backjac.blocks import Block
from backjac.engine import ops
from backjac.engine.backward.likelihood import (
    Likelihood,
    check_likelihood,
    exact_fisher,
    own_fisher,
    roots_of_scores,
    sampled_fisher,
)
from backjac.engine.backward.loss import LossCurvature
from backjac.engine.backward.objective import Objective
from backjac.engine.backward.root_types import Root, samples_with_entries, summed
from backjac.engine.backward.roots import loss_roots
from backjac.engine.marks import keep_outputs_for
from backjac.engine.samples.block_sweep import Shortcut
from backjac.engine.samples.deferred import Deferred, forced
from backjac.engine.samples.jacobian import SampleJacobian
from backjac.errors import CoupledSamplesError


class Columns(NamedTuple):
    """The ``count`` columns of a seed, whose squares count with ``sign``. They are made a chunk at a time.

    Attributes:
        roots: The roots that the columns are made from. Empty for the gradient.
        ignored: ``[N]``: the samples that the blocks leave out of their means, if there are any.
    """

    jacobian: SampleJacobian
    count: int  # type: ignore[assignment]
    chunk: Callable[[int, int], list[Any]]  #: (start, stop) to each output's stack, None or `Deferred`
    sign: int = 1
    roots: Sequence[Root] = ()
    ignored: Tensor | None = None

    def whole(self) -> list[Tensor | None]:
        """All columns at once: a stack ``[count, *output.shape]``, or None for zeros, for each output."""
        return list(map(forced, self.chunk(0, self.count)))

    def chunks(self) -> Iterator[list[Tensor | None]]:
        size = self.jacobian.chunk_size
        return (self.chunk(start, min(start + size, self.count)) for start in range(0, self.count, size))

    def blocks(self, stacks: Sequence[Tensor | None], shortcut: Shortcut | None = None) -> Iterator[tuple[str, Block]]:
        """Each parameter's block for one chunk, but for those that the ``shortcut`` has dealt with."""
        if self.ignored is None:
            yield from self.jacobian.blocks(stacks, shortcut)
            return
        ignored = self.ignored.nonzero()[:, 0]
        kept = torch.arange(len(self.ignored)).masked_fill(self.ignored, -1)
        for name, block in self.jacobian.blocks(stacks):
            # Where samples are coupled, as by BatchNorm, one that the loss ignores still acts on the others.
            is_coupled = not self.jacobian.plan.independent and bool((block.select(ignored).norms() > 0).any())
            yield name, block if is_coupled else block.select(kept)


def ignored_samples(roots: Sequence[Root], objective: Objective) -> Tensor | None:
    """``[N]``: whether the loss gives a sample neither curvature nor slope, as by ignore_index. None if all count.

    The loss decides, so a sample counts even if it is fitted exactly, or if all its units in some layer are off.
    """
    counted = functools.reduce(torch.logical_or, (root.weighted_samples() for root in roots), torch.tensor(False))
    if not counted.all():
        slopes = map(forced, _gradients(objective))
        counted = counted | samples_with_entries(slopes, list(objective.owners.values()))
    return None if counted.all() else ~counted


def for_kronecker_factors(parts: list[Columns], objective: Objective, independent: bool) -> list[Columns]:
    """The same columns, for a mean over all uses of a parameter by the samples that count.

    Each part gets zeros for the tensors that only other parts start from.
    """
    ignored = ignored_samples([root for part in parts for root in part.roots], objective) if parts else None
    owners = {edge: each for part in parts for edge, each in part.jacobian.outputs if not isinstance(edge, Tensor)}

    def padded(part: Columns, start: int, stop: int) -> list[Tensor | None]:
        own = {edge: stack for (edge, _), stack in zip(part.jacobian.outputs, part.chunk(start, stop))}
        return [own[edge] if edge in own else _lazy_stack(edge, layout_of(edge).zeros, stop - start) for edge in owners]

    return [
        part._replace(
            jacobian=objective.jacobian(independent, owners), chunk=functools.partial(padded, part), ignored=ignored
        )
        for part in parts
    ]


def _lazy_stack(edge: Edge, make: Callable[[int], Tensor], columns: int) -> Any:
    """``make(columns)``, which is put off if it is for the logits of a checkpointed head."""
    return Deferred(functools.partial(make, columns), columns) if ops.is_recomputed_head(edge[0]) else make(columns)


def _gradients(objective: Objective) -> list[Any]:
    """The gradient of the loss by each tensor in `Objective.owners`: ``[1, *shape]``, None or `Deferred`."""
    edges = list(objective.owners)
    if len(edges) < 2 or not any(ops.is_recomputed_head(node) for node, _ in edges):
        return objective.gradients(edges)

    def gradient(edge: Edge, columns: int) -> Tensor:
        (found,) = objective.gradients([edge], stop=edges)
        return layout_of(edge).zeros(columns) if found is None else found

    return [_lazy_stack(edge, functools.partial(gradient, edge), 1) for edge in edges]


class Seed(Protocol):
    def columns(self, objective: Objective, independent: bool) -> list[Columns]: ...


@dataclass(frozen=True)
class Gradient:
    """The default seed: the gradient of the loss by the outputs. It gives g_n, sample n's share of ``.grad``."""

    def columns(self, objective: Objective, independent: bool) -> list[Columns]:
        return [Columns(objective.jacobian(independent), 1, lambda *_: _gradients(objective))]


@dataclass(frozen=True)
class ExactRoot:
    """The columns of a square root of the loss Hessian. The sum of g gᵀ over columns and samples is then the GGN.

    With a ``likelihood``, a function from the model's outputs to a distribution, the sum is its Fisher matrix.
    """

    likelihood: Likelihood | None = None

    def __post_init__(self) -> None:
        _register(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        _register(self, state)

    def columns(self, objective: Objective, independent: bool) -> list[Columns]:
        roots = exact_fisher(objective, self.likelihood) if self.likelihood else loss_roots(objective, independent)
        return [_exact_columns(root, objective, independent) for root in roots]


def _register(seed: ExactRoot | SampledRoot, state: dict[str, Any] | None = None) -> None:
    vars(seed).update(state or {})
    check_likelihood(seed.likelihood)
    if seed.likelihood is not None:
        keep_outputs_for(seed)


def _exact_columns(root: Root, objective: Objective, independent: bool) -> Columns:
    jacobian = objective.jacobian(independent, root.owners)
    return Columns(
        jacobian, root.count, lambda start, stop: list(root.columns(start, stop).values()), root.sign, [root]
    )


@dataclass(frozen=True)
class SampledRoot:
    """A seed of ``mc_samples`` random columns in place of those of `ExactRoot`. It gives the GGN in expectation.

    With a ``likelihood``, a function from the model's outputs to a distribution, it gives that one's Fisher matrix. If
    the model returns a distribution and the loss is its negative log-likelihood, that is the default.
    """

    mc_samples: int = 1
    generator: torch.Generator | None = None
    likelihood: Likelihood | None = None
    _needs_whole_ggn = True

    def __post_init__(self) -> None:
        check_count("mc_samples", self.mc_samples)
        check_generator(self.generator)
        _register(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        _register(self, state)

    def columns(self, objective: Objective, independent: bool) -> list[Columns]:
        roots = sampled_fisher(objective, self.likelihood) if self.likelihood else self._roots(objective, independent)
        signs = dict.fromkeys(root.sign for root in roots)
        return [self._drawn([root for root in roots if root.sign == sign], objective, independent) for sign in signs]

    def _roots(self, objective: Objective, independent: bool) -> list[Root]:
        loss = LossCurvature(objective, for_ggn=False)
        if not loss.terms and (roots := own_fisher(objective)):  # the closed forms are Fisher matrices already
            return roots
        if self._needs_whole_ggn:
            loss.require_whole_ggn()
        try:
            return loss_roots(objective, independent, loss)
        except CoupledSamplesError:
            if independent or not objective.is_for_curvature_alone or not (roots := roots_of_scores(objective, loss)):
                raise
            return roots

    def _drawn(self, roots: list[Root], objective: Objective, independent: bool) -> Columns:
        owners = {edge: each for root in roots for edge, each in root.owners.items()}

        def chunk(start: int, stop: int) -> list[Tensor | None]:
            # Independent draws for several terms can share a column, since their cross terms have mean zero.
            draws = [summed(item for root in roots for item in self._draw(root).items()) for _ in range(start, stop)]
            if self.mc_samples == 1:
                return [draws[0][edge] for edge in owners]

            def joined(edge: Edge, _: int) -> Tensor:
                return torch.cat([forced(draw[edge]) for draw in draws]).div_(self.mc_samples**0.5)

            return [_lazy_stack(edge, functools.partial(joined, edge), stop - start) for edge in owners]

        return Columns(objective.jacobian(independent, owners), self.mc_samples, chunk, roots[0].sign, roots)

    def _draw(self, root: Root) -> dict[Edge, Any]:
        """One random column of ``root``. For a checkpointed head it is `Deferred`, with a random seed of its own."""
        if not root.is_recomputed:
            return root.sample(self.generator)
        seed, (edge,) = seed_from(self.generator), root.owners
        return {edge: Deferred(lambda: root.sample(torch.Generator().manual_seed(seed))[edge], 1)}


class PreconditioningRoot(SampledRoot):
    """A `SampledRoot` for a preconditioner, which changes no solution. So a GGN that is zero or partial is accepted."""

    _needs_whole_ggn = False
