"""Influence scores g_qᵀ (A + damping I)⁻¹ g_m (Koh and Liang, 2017), with the training samples' gradients factored."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from backjac._checks import check_count
from backjac._fingerprint import checksums
from backjac._trees import tensors_in
from backjac.attribution._batches import Batch, Losses
from backjac.attribution._inverse import Inverse, inverse_of
from backjac.attribution._order import Scores, Share, concatenated, gathered, in_fixed_order
from backjac.attribution._positions import dots_by_position
from backjac.blocks import linear_maps
from backjac.errors import BatchError
from backjac.model import Data, Options, Params
from backjac.operators import Operator
from backjac.operators._arguments import Damping

if TYPE_CHECKING:
    from typing_extensions import Unpack


def influence(
    model: Callable[..., Any],
    lossfunc: Callable[..., Tensor],
    train: Data,
    queries: Data,
    *,
    curvature: Operator | None = None,
    damping: Damping | None = None,
    query_loss: Callable[..., Tensor] | None = None,
    sum_queries: bool = False,
    cosine: bool = False,
    top: int | None = None,
    per_token: bool = False,
    solver: Mapping[str, Any] | None = None,
    params: Params = None,
    **options: Unpack[Options],
) -> Any:
    """How much each training sample helps each query: ``g_qᵀ (A + damping I)⁻¹ g_m``.

    Each g is the gradient of a sample's own loss: what ``lossfunc`` gives for a batch of that sample alone. A positive
    score says that more weight on training sample m would lower the loss on query q.

    Args:
        model: A module, or a function together with ``params``. It needs no `extend`, and stays as it is. Under
            `DistributedDataParallel` or FSDP2, each rank passes its shard of ``train`` and the same ``queries``, and
            gets all the scores.
        lossfunc: ``lossfunc(output, y)`` returns one number: a sum or a mean over the samples.
        train: M samples: one batch ``(x, y)``, a `DataLoader` or other iterable of them that does not shuffle, or a
            Hugging Face dataset. It is read once for each chunk of queries, which takes at most a third of the memory.
        queries: Q samples, in the same forms.
        curvature: A, any of `backjac.operators`. None is the identity, which gives plain inner products.
        damping: Added to the diagonal of A, as in `Operator.solve`. By default that of A's preconditioner, or else
            its own, and 0 without A. A `GGN` of more than 4,096 parameters then gets EKFAC as its preconditioner, and
            ``rtol=0.01``.
        query_loss: A function to use in place of ``lossfunc`` for the queries, such as a negative margin.
        sum_queries: Score one query, whose loss is the sum of all the queries' own losses. Q is then 1.
        cosine: Divide each score by the square roots of the two samples' `self_influence`.
        top: Keep only this many scores for each query, the highest.
        per_token: Split each score into the terms of the training sample's loss at each position of its output.
        solver: For an A that is solved by iteration: ``preconditioner``, ``rtol`` and ``max_iter`` of `Operator.solve`.
        params: Parameters or their names. By default those of the curvature, or else all that are trainable.
        **options: ``progress``, ``reduction``, ``check_deterministic`` and ``group``, as in `operators.GGN`.

    Returns:
        ``[Q, M]``, in at least float32. With ``per_token``, ``[Q, M, T]``, padded with zeros to the longest sequence.
        With ``top``, the scores and their positions in ``train``, best first, with at most ``top`` in place of M.
    """
    if top is not None:
        check_count("top", top)
    losses, rows = Losses(model, lossfunc, params, curvature, **options), list[Scores]()
    asking = losses.of_queries(query_loss)
    with losses.whole(), torch.random.fork_rng([]):  # a DataLoader draws a seed
        with losses.ranks.together():
            batches = in_fixed_order(train, "train", losses)
            asked = in_fixed_order(queries, "queries", losses)
        asked, share = _shared(asked, losses), Share.of(train, losses.ranks)
        asked = asking.summed(asked) if sum_queries else asked
        inverse = inverse_of(curvature, damping, solver, losses)
        if cosine:
            batches, asked = (list(each) if isinstance(each, Iterator) else each for each in (batches, asked))
            lengths = _lengths(inverse, losses, batches)
        for vectors, is_last in _chunks(asking, asked, inverse):
            if isinstance(batches, Iterator) and not is_last:
                batches = list(batches)
            score = functools.partial(_by_position if per_token else _dots, vectors)
            parts = losses.each(losses.shown(batches, "Scoring"), score)
            copies = (len(rows) + 1) * operator.length_hint(batches, 1)
            rows.append(gathered(_divided(parts, lengths) if cosine else parts, share, losses, top, copies))
            vectors.clear()
        if len({row.values.shape[1] for row in rows}) > 1:
            raise BatchError("train held another number of samples when it was read again. Pass list(train).")
        scores = concatenated([row.values for row in rows], 0)
        if cosine:
            scores /= _lengths(inverse, asking, asked).view(-1, *[1] * (scores.dim() - 1))
    return scores if top is None else (scores, torch.cat([row.positions for row in rows]))


def self_influence(
    model: Callable[..., Any],
    lossfunc: Callable[..., Tensor],
    train: Data,
    *,
    curvature: Operator | None = None,
    damping: Damping | None = None,
    per_token: bool = False,
    solver: Mapping[str, Any] | None = None,
    params: Params = None,
    **options: Unpack[Options],
) -> Tensor:
    """Each training sample's `influence` on itself, ``g_mᵀ (A + damping I)⁻¹ g_m``. Wrong labels score high.

    `Kronecker`, `Diagonal` and None take one pass over the data. Any other curvature takes a `solve` for each sample.
    The arguments are those of `influence`. With ``per_token``, g is the gradient of the sample's loss at one position,
    which takes a backward pass for each. Without a curvature, the result is the square of that gradient's norm.

    Returns:
        ``[M]``, in at least float32. With ``per_token``, ``[M, T]``, padded with zeros to the longest sequence.
    """
    losses = Losses(model, lossfunc, params, curvature, **options)
    with losses.whole(), torch.random.fork_rng([]):
        with losses.ranks.together():
            batches = in_fixed_order(train, "train", losses)
        share, inverse = Share.of(train, losses.ranks), inverse_of(curvature, damping, solver, losses)
        return gathered(inverse.squares(losses, batches, per_token), share, losses).values[0]


def _dots(vectors: dict[Tensor, Tensor], batch: Batch) -> Tensor:
    return batch.scaled(batch.total(lambda parameter, block: linear_maps.dots(block, vectors[parameter])[0]).mT, 1)


def _by_position(vectors: dict[Tensor, Tensor], batch: Batch) -> Tensor:
    return batch.scaled(dots_by_position(batch.objective, vectors), 1)


def _lengths(inverse: Inverse, losses: Losses, batches: Iterable[Any]) -> Tensor:
    """The square roots of this rank's self-influences, ``[N]``. A zero becomes 1, so that its cosines are 0."""
    parts = inverse.squares(losses, batches)
    with losses.ranks.together():
        squares = torch.cat([torch.zeros(1, 0, device=losses.device), *parts], 1)[0]
    if (squares < 0).any():
        raise ValueError("The damped curvature is indefinite, so it defines no cosine. Pass a larger damping.")
    return squares.sqrt().masked_fill_(squares == 0, 1)


def _divided(parts: Iterable[Tensor], lengths: Tensor) -> Iterator[Tensor]:
    for part in parts:
        own, lengths = lengths.tensor_split([part.shape[1]])
        yield part / own.view(-1, *[1] * (part.dim() - 2))


def _shared(queries: Iterable[Any], losses: Losses) -> Iterable[Any]:
    """Return the queries, after checking that all ranks passed the same."""
    if losses.ranks.size == 1:
        return queries
    queries = list(queries)
    if len(set(losses.ranks.gather(tuple(checksums([tensor.to_dense() for tensor in tensors_in(queries)]))))) > 1:
        raise ValueError("The ranks passed different queries. Shard only train, and give every rank all the queries.")
    return queries


def _chunks(losses: Losses, queries: Iterable[Any], inverse: Inverse) -> Iterator[tuple[dict[Tensor, Tensor], bool]]:
    """Yield as many solved queries as fit, ``[K, *p.shape]`` for each parameter, and whether they are the last."""
    count, pieces = 0, {parameter: list[Tensor]() for parameter in losses.tensors}

    def chunk() -> dict[Tensor, Tensor]:  # one parameter at a time, so that nothing is held twice
        return {parameter: concatenated(pieces.pop(parameter), 0) for parameter in losses.tensors}

    for stacks in inverse.solved(losses, losses.shown(queries, "Queries")):
        if count + len(stacks[0]) > inverse.capacity:
            yield chunk(), False
            count = 0
        count += len(stacks[0])
        for parameter in reversed(losses.tensors):
            pieces.setdefault(parameter, []).append(stacks.pop())
    if not count:
        raise BatchError("queries holds no sample. Pass at least one.")
    yield chunk(), True
