"""``(A + damping I)⁻¹``, applied to the samples' gradients: to their factors if A has a block for each parameter."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from backjac._memory import room
from backjac.attribution._batches import Batch, Losses
from backjac.attribution._positions import GradientByPosition
from backjac.blocks import Block, KroneckerProduct, Moment, linear_maps
from backjac.blocks.quadratic import add_quadratic_forms
from backjac.errors import UnsupportedError
from backjac.operators import GGN, Operator
from backjac.operators._arguments import Damping, check_solver_options, dampings_of
from backjac.operators.iterative import AFFORDABLE_COLUMNS
from backjac.operators.stored import Stored

_CHUNKS_IN_MEMORY = 3  #: a chunk of queries takes this part of the memory; the rest is for the model and its graph
_PIECES_IN_A_CHUNK = 8  #: one piece is made ahead, to see whether the chunk is the last
_LARGEST_CHUNK = 64 << 30  #: bytes, for a device that does not tell its memory
_RTOL = 0.01  #: even that may take hundreds of passes over the data for each query


def inverse_of(
    curvature: Operator | None, damping: Damping | None, solver: Mapping[str, Any] | None, losses: Losses
) -> Inverse:
    """The `Inverse` that suits the ``curvature``, ``damping`` and ``solver`` arguments of `influence`."""
    check_solver_options("solver", options := dict(solver or {}))
    if curvature is None or isinstance(curvature, Stored):
        return BlockInverse(curvature, damping, losses)
    # Undamped, a large GGN is all but surely singular.
    if isinstance(curvature, GGN) and curvature.shape[0] > AFFORDABLE_COLUMNS and damping is None:
        options = {"preconditioner": options.get("preconditioner") or curvature._ekfac(), "rtol": _RTOL} | options
    scale = preconditioner if isinstance(preconditioner := options.get("preconditioner"), Operator) else curvature
    return _IterativeInverse(curvature, scale._dampings(damping), options, losses)


class Inverse(ABC):
    """The two things that scores need of ``(A + damping I)⁻¹``: solves and quadratic forms with samples' gradients.

    Attributes:
        capacity: How many dense gradients fit into the memory, on every rank.
    """

    def __init__(self, losses: Losses) -> None:
        size = sum(parameter.numel() * max(4, parameter.element_size()) for parameter in losses.tensors)
        budget = min(room(losses.device) / _CHUNKS_IN_MEMORY, _LARGEST_CHUNK)
        self.capacity = min(losses.ranks.gather(max(1, int(budget / max(1, size)))))
        self._piece = -(-self.capacity // _PIECES_IN_A_CHUNK)

    @abstractmethod
    def solved(self, losses: Losses, batches: Iterable[Any]) -> Iterator[list[Tensor]]:
        """``(A + damping I)⁻¹ g`` for a few samples at a time, as ``[K, *p.shape]`` for each parameter."""

    @abstractmethod
    def squares(self, losses: Losses, batches: Iterable[Any], per_token: bool = False) -> Iterable[Tensor]:
        """``gᵀ (A + damping I)⁻¹ g`` for some samples at a time: ``[1, N]``, or ``[1, N, T]`` for each position's g."""


class BlockInverse(Inverse):
    """The exact inverse of a `Kronecker` or a `Diagonal`, or of the identity if the curvature is None.

    Attributes:
        products: Each parameter's block, decomposed. Empty for the identity.
        dampings: Each parameter's damping.
    """

    def __init__(self, curvature: Stored | None, damping: Damping | None, losses: Losses) -> None:
        super().__init__(losses)
        self.products: dict[Tensor, KroneckerProduct] = {}
        if curvature is None:
            dampings = dampings_of(0.0 if damping is None else damping, len(losses.tensors))
        else:
            dampings, products = curvature._dampings(damping), curvature._decomposed()
            curvature._require(
                [(p.eigenvalues() + d != 0).all() for p, d in zip(products, dampings)], "singular", dampings
            )
            self.products = dict(zip(losses.tensors, products))
        self.dampings = dict(zip(losses.tensors, dampings))

    def solved(self, losses: Losses, batches: Iterable[Any]) -> Iterator[list[Tensor]]:
        return losses.gradients(batches, self._piece, self._solve)

    def squares(self, losses: Losses, batches: Iterable[Any], per_token: bool = False) -> Iterable[Tensor]:
        moments = Moment.NONE if self.products else Moment.NORMS
        seed = GradientByPosition() if per_token else None

        def of(batch: Batch) -> Tensor:
            squares = batch.scaled(batch.total(self._quadratic_forms, moments, seed), 0, power=2)[None]
            return squares if per_token else squares[..., 0]

        return losses.each(losses.shown(batches, "Scoring"), of)

    def _solve(self, parameter: Tensor, block: Block) -> Tensor:
        """The damped inverse times each sample's gradient, ``[N, *p.shape]``."""
        if parameter not in self.products:
            return block.dense()[0] / (1 + self.dampings[parameter])
        product = self.products[parameter]
        coordinates = linear_maps.in_eigenbasis(block, product).div_(product.eigenvalues() + self.dampings[parameter])
        return product.from_eigenbasis(coordinates).reshape(block.samples, *block.shape).to(block.dtype)

    def _quadratic_forms(self, parameter: Tensor, block: Block) -> Tensor:
        """``gᵀ (A + damping I)⁻¹ g`` for each sample and column of the block, ``[N, V]``."""
        if parameter not in self.products:
            return block.norms().mT / (1 + self.dampings[parameter])
        product = self.products[parameter]
        forms = torch.zeros(block.samples, block.columns, dtype=block.dtype, device=block.device)
        add_quadratic_forms(forms, block, product, (product.eigenvalues() + self.dampings[parameter]).reciprocal_())
        return forms


class _IterativeInverse(Inverse):
    """The inverse of any operator, by one `solve` for each sample. All ranks take part in each product."""

    def __init__(self, curvature: Operator, dampings: list[float], options: dict[str, Any], losses: Losses) -> None:
        super().__init__(losses)
        self._curvature, self._dampings, self._options, self._ranks = curvature, dampings, options, losses.ranks

    def solved(self, losses: Losses, batches: Iterable[Any]) -> Iterator[list[Tensor]]:
        for rows in self._gradients(losses, batches):
            (total,) = self._ranks.sum([rows])  # The operator wants the same bits from all ranks.
            stacks = self._curvature.unflatten(self._solve(total / self._ranks.size))
            yield [stack.clone() for stack in stacks]  # each in memory of its own

    def squares(self, losses: Losses, batches: Iterable[Any], per_token: bool = False) -> Iterable[Tensor]:
        if per_token:
            raise UnsupportedError(
                "per_token would take a solve for each token. As curvature, pass a Kronecker, a Diagonal or None."
            )
        gradients, parts = self._gradients(losses, losses.shown(batches, "Scoring")), list[Tensor]()
        while True:  # The ranks take turns.
            with losses.ranks.together():
                own = next(gradients, None)
            if all(losses.ranks.gather(own is None)):
                return parts
            for rank, rows in enumerate(losses.ranks.each(own, losses.device)):
                if rows is not None:
                    squares = torch.linalg.vecdot(rows, self._solve(rows).mT.to(rows))
                    parts += [squares[None]] if rank == losses.ranks.rank else []

    def _gradients(self, losses: Losses, batches: Iterable[Any]) -> Iterator[Tensor]:
        """Yield the samples' flat gradients, ``[K, P]``, a few at a time."""
        for stacks in losses.gradients(batches, self._piece, lambda _, block: block.dense().reshape(block.samples, -1)):
            yield torch.cat([stack.to(losses.device) for stack in stacks], 1)

    def _solve(self, rows: Tensor) -> Tensor:
        return self._curvature.solve(rows.mT, self._dampings, **self._options)
