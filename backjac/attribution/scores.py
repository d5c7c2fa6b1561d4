"""Influence scores g_qᵀ (A + damping I)⁻¹ g_m (Koh and Liang, 2017), with the training samples' gradients factored."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from backjac._fingerprint import checksums
from backjac._memory import room
from backjac.attribution._batches import Batch, Losses
from backjac.attribution._inverse import BlockInverse
from backjac.attribution._order import concatenated, in_fixed_order, joined
from backjac.attribution._positions import dots_by_position
from backjac.blocks import Moment, linear_maps
from backjac.engine import tensors_in
from backjac.errors import BatchError
from backjac.model import Data, Options, Params
from backjac.operators import Operator
from backjac.operators._arguments import Damping, dampings_of
from backjac.operators.stored import Stored

if TYPE_CHECKING:
    from typing_extensions import Unpack

_CHUNKS_IN_MEMORY = 3  #: a chunk of queries takes this part of the memory; the rest is for the model and its graph
_PIECES_IN_A_CHUNK = 8  #: one piece is made ahead, to see whether the chunk is the last
_LARGEST_CHUNK = 64 << 30  #: bytes, for a device that does not tell its memory


def influence(
    model: Callable[..., Any],
    lossfunc: Callable[..., Tensor],
    train: Data,
    queries: Data,
    *,
    curvature: Operator | None = None,
    damping: Damping | None = None,
    per_token: bool = False,
    params: Params = None,
    **options: Unpack[Options],
) -> Tensor:
    """How much each training sample helps each query: ``g_qᵀ (A + damping I)⁻¹ g_m``.

    Each g is the gradient of a sample's own loss: what ``lossfunc`` gives for a batch of that sample alone. A positive
    score says that more weight on training sample m would lower the loss on query q.

    Args:
        model: A module, or a function together with ``params``. It needs no `extend`, and stays as it is. Under
            `DistributedDataParallel`, each rank passes its shard of ``train`` and the same ``queries``, and gets all
            the scores.
        lossfunc: From the model's output and y to one number: a sum or a mean over the samples.
        train: M samples: one batch ``(x, y)``, or a `DataLoader` or other iterable of them that does not shuffle. It is
            read once for each chunk of queries, and a chunk takes at most a third of the memory.
        queries: Q samples, in the same forms.
        curvature: A, any of `backjac.operators`. None is the identity, which gives plain inner products.
        damping: Added to the diagonal of A, as in `Operator.solve`, and with its default. That is 0 without A.
        per_token: Split each score into the terms of the training sample's loss at each position of its output.
        params: Parameters or their names. By default those of the curvature, or else all that are trainable.
        **options: ``progress``, ``reduction``, ``check_deterministic`` and ``group``, as in `operators.GGN`.

    Returns:
        ``[Q, M]``, in at least float32. With ``per_token``, ``[Q, M, T]``, padded with zeros to the longest sequence.
    """
    losses = Losses(model, lossfunc, params, curvature, **options)
    dampings, rows = _dampings(curvature, damping, losses), []
    with torch.random.fork_rng([]):  # a DataLoader draws a seed
        with losses.together():
            batches = in_fixed_order(train, "train", losses.checks)
            asked = in_fixed_order(queries, "queries", losses.checks)
        for vectors, is_last in _chunks(losses, _shared(asked, losses), curvature, dampings):
            if isinstance(batches, Iterator) and not is_last:
                batches = list(batches)
            score = functools.partial(_by_position if per_token else _dots, vectors)
            rows.append(joined(_over(batches, losses, score), train, losses.ranks, losses.device))
            vectors.clear()
    if len({row.shape[1] for row in rows}) > 1:
        raise BatchError("train held another number of samples when it was read again. Pass list(train).")
    return concatenated(rows, 0)


def self_influence(
    model: Callable[..., Any],
    lossfunc: Callable[..., Tensor],
    train: Data,
    *,
    curvature: Operator | None = None,
    damping: Damping | None = None,
    params: Params = None,
    **options: Unpack[Options],
) -> Tensor:
    """Each training sample's `influence` on itself, ``g_mᵀ (A + damping I)⁻¹ g_m``. Wrong labels score high.

    `Kronecker`, `Diagonal` and None take one pass over the data. Any other curvature takes a `solve` for each sample.
    The arguments are those of `influence`.

    Returns:
        ``[M]``, in at least float32.
    """
    losses = Losses(model, lossfunc, params, curvature, **options)
    dampings = _dampings(curvature, damping, losses)
    with torch.random.fork_rng([]):
        with losses.together():
            batches = in_fixed_order(train, "train", losses.checks)
        if curvature is None or isinstance(curvature, Stored):
            form = BlockInverse(curvature, losses.tensors, dampings).quadratic_form
            moments = Moment.NORMS if curvature is None else Moment.NONE
            parts = _over(batches, losses, lambda batch: batch.scaled(batch.total(form, moments), 0, power=2)[None])
        else:
            parts = list(_by_solves(batches, losses, curvature, dampings))
        return joined(parts, train, losses.ranks, losses.device)[0]


def _dampings(curvature: Operator | None, damping: Damping | None, losses: Losses) -> list[float]:
    if curvature is not None:
        return curvature._dampings(damping)
    return dampings_of(0.0 if damping is None else damping, len(losses.tensors))


def _over(batches: Iterable[Any], losses: Losses, score: Callable[[Batch], Tensor]) -> list[Tensor]:
    def scored(data: Any) -> Tensor:
        with losses.on(data) as batch:
            return score(batch).to(losses.device)

    with losses.together():
        return [scored(data) for data in losses.shown(batches, "Scoring")]


def _dots(vectors: dict[Tensor, Tensor], batch: Batch) -> Tensor:
    return batch.scaled(batch.total(lambda parameter, block: linear_maps.dots(block, vectors[parameter])[0]).mT, 1)


def _by_position(vectors: dict[Tensor, Tensor], batch: Batch) -> Tensor:
    return batch.scaled(dots_by_position(batch.objective, vectors), 1)


def _shared(queries: Iterable[Any], losses: Losses) -> Iterable[Any]:
    """The same queries, once all ranks are known to have them."""
    if losses.ranks.size == 1:
        return queries
    queries = list(queries)
    if len(set(losses.ranks.gather(tuple(checksums([tensor.to_dense() for tensor in tensors_in(queries)]))))) > 1:
        raise ValueError("The ranks passed different queries. Shard only train, and give every rank all the queries.")
    return queries


def _chunks(
    losses: Losses, queries: Iterable[Any], curvature: Operator | None, dampings: list[float]
) -> Iterator[tuple[dict[Tensor, Tensor], bool]]:
    """``[K, *p.shape]`` for each parameter, for as many queries as fit, and whether these are the last."""
    capacity, count = _capacity(losses), 0
    pieces: dict[Tensor, list[Tensor]] = {parameter: [] for parameter in losses.tensors}

    def chunk() -> dict[Tensor, Tensor]:  # one parameter at a time, so that nothing is held twice
        return {parameter: concatenated(pieces.pop(parameter), 0) for parameter in losses.tensors}

    for stacks in _solved(losses, losses.shown(queries, "Queries"), curvature, dampings, capacity):
        if count + len(stacks[0]) > capacity:
            yield chunk(), False
            count = 0
        count += len(stacks[0])
        for parameter in reversed(losses.tensors):
            pieces.setdefault(parameter, []).append(stacks.pop())
    if not count:
        raise BatchError("queries holds no sample. Pass at least one.")
    yield chunk(), True


def _capacity(losses: Losses) -> int:
    """How many dense gradients fit, on every rank."""
    size = sum(parameter.numel() * max(4, parameter.element_size()) for parameter in losses.tensors)
    budget = min(room(losses.device) / _CHUNKS_IN_MEMORY, _LARGEST_CHUNK)
    return min(losses.ranks.gather(max(1, int(budget / max(1, size)))))


def _solved(
    losses: Losses, queries: Iterable[Any], curvature: Operator | None, dampings: list[float], capacity: int
) -> Iterator[list[Tensor]]:
    """``(A + damping I)⁻¹ g_q`` for a piece of a chunk at a time, as ``[K, *p.shape]`` for each parameter."""
    count, ranks = -(-capacity // _PIECES_IN_A_CHUNK), losses.ranks
    if curvature is None or isinstance(curvature, Stored):
        yield from losses.gradients(queries, count, BlockInverse(curvature, losses.tensors, dampings).solve)
        return
    for rows in _flat_gradients(losses, queries, count):
        (total,) = ranks.sum([rows])  # The operator wants the same bits from all ranks.
        stacks = curvature.unflatten(curvature.solve(total.mT / ranks.size, dampings))
        yield [stack.clone() for stack in stacks]  # each in memory of its own


def _flat_gradients(losses: Losses, batches: Iterable[Any], count: int) -> Iterator[Tensor]:
    """``[at most count, P]``."""
    for stacks in losses.gradients(batches, count, lambda _, block: block.dense().reshape(block.samples, -1)):
        yield torch.cat([stack.to(losses.device) for stack in stacks], 1)


def _by_solves(batches: Iterable[Any], losses: Losses, curvature: Operator, dampings: list[float]) -> Iterator[Tensor]:
    """``[1, N]`` for some samples at a time. The ranks take turns, since the operator's products need them all."""
    ranks = losses.ranks
    gradients = _flat_gradients(losses, losses.shown(batches, "Scoring"), -(-_capacity(losses) // _PIECES_IN_A_CHUNK))
    while True:
        with losses.together():
            own = next(gradients, None)
        if all(ranks.gather(own is None)):
            return
        for rank, rows in enumerate(ranks.each(own, losses.device)):
            if rows is not None:
                solved = curvature.solve(rows.mT, dampings).mT.to(rows)
                if rank == ranks.rank:
                    yield torch.linalg.vecdot(rows, solved)[None]
