"""An index of the training samples' gradients on disk: built in one pass, and searched without another."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from backjac._checks import check_count
from backjac._messages import shown
from backjac._progress import progress
from backjac._ranks import ranks_of
from backjac._tf32 import without_tf32
from backjac.attribution import _building, _files
from backjac.attribution._batches import Losses
from backjac.attribution._files import Shard
from backjac.attribution._order import Scores, chosen, in_fixed_order, merged, peeked, require_scores
from backjac.attribution.scores import influence, self_influence
from backjac.blocks.cost import slices
from backjac.engine import without_autocast
from backjac.errors import BatchError, NonFiniteError
from backjac.model import Data, Options, Params, by_every_name
from backjac.operators import Operator
from backjac.operators._arguments import Damping
from backjac.operators.stored import Stored

if TYPE_CHECKING:
    from typing_extensions import Unpack

_WIDENED_AT_ONCE = 1 << 18  #: numbers of a shard, for each query: for one, they stay in a core's cache


class GradientIndex:
    """A short vector for each training sample, whose inner product with a query's estimates their `influence`.

    Get one from `build` or `open`. ``len(index)`` is M, the number of samples.

    Attributes:
        path: The folder.
        size: How many numbers each vector has.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self._manifest = manifest = _files.read_manifest(self.path)
        if manifest["shards"] is None:
            raise ValueError(f"The index in {path} is unfinished. Call build as before, and it goes on with it.")
        self.size: int = manifest["size"]
        self._sketch = _files.read_sketch(self.path, manifest)
        for shard in manifest["shards"]:
            Shard.read(self.path / shard["file"], manifest, shard["seal"], whole=False)

    @classmethod
    def build(
        cls,
        path: str | os.PathLike[str],
        model: Callable[..., Any],
        loss: Callable[..., Tensor],
        train: Data,
        *,
        curvature: _building.Curvature = "auto",
        damping: Damping | None = None,
        size: int = 4096,
        params: Params = None,
        **options: Unpack[Options],
    ) -> GradientIndex:
        """Index ``train`` in a new folder. The same call goes on with a build that was stopped, or opens its result.

        Once `torch.distributed` is initialised, all its ranks or those of ``group`` must call it, with a folder that
        they share. Each passes its part of the data, or all pass all of it.

        Args:
            path: The folder.
            model: A module, or a function together with ``params``, as for `influence`.
            loss: ``loss(output, y)`` returns a sum or a mean over the samples, as ``lossfunc`` of `influence` does.
            train: The M samples to index, in a fixed order and in any form that `influence` takes.
            curvature: A `Kronecker` or a `Diagonal`, or None for plain inner products. "auto" measures
                ``Kronecker(kind="empirical")`` on about 512 samples or 8,192 tokens of ``train``, whichever is less.
            damping: Added to the curvature's diagonal. By default its own, raised as far as the projection needs.
            size: How many numbers to keep for each sample, in two bytes each. If the parameters have no more entries
                than that, the gradients are kept whole, and the scores are those of `influence`.
            params: Parameters or their names. By default those of the curvature, or else all that are trainable.
            **options: ``progress``, ``reduction``, ``check_deterministic`` and ``group``, as for `influence`.
        """
        size = check_count("size", size)
        if not (isinstance(curvature, Stored | None) or (isinstance(curvature, str) and curvature == "auto")):
            raise TypeError(
                f'curvature must be "auto", a Kronecker, a Diagonal or None, but got {shown(curvature)}. To use '
                "another operator, score the index's best hits with backjac.influence."
            )
        options["group"] = ranks_of(model, options.get("group")).group
        losses = Losses(model, loss, params, curvature if isinstance(curvature, Stored) else None, **options)
        with losses.whole(), torch.random.fork_rng([]):  # a DataLoader draws a seed
            _building.build(Path(path).expanduser(), losses, train, curvature, damping, size)
        return cls(path)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> GradientIndex:
        """Open the finished index in this folder. Any number of processes can search it, each on its own."""
        return cls(path)

    def __len__(self) -> int:
        return sum(shard["samples"] for shard in self._manifest["shards"])

    def __repr__(self) -> str:
        return f"GradientIndex({str(self.path)!r}, samples={len(self)}, size={self.size})"

    def top(
        self, model: Callable[..., Any], loss: Callable[..., Tensor], queries: Data, k: int = 10, **options: Any
    ) -> tuple[Tensor, Tensor]:
        """Each query's ``k`` highest `scores` and their positions in ``train``, best first: ``[Q, min(k, M)]`` each."""
        check_count("k", k)
        scores, positions = merged(self._search(model, loss, queries, **options), k)
        return scores, positions

    def scores(self, model: Callable[..., Any], loss: Callable[..., Tensor], queries: Data, **options: Any) -> Tensor:
        """``[Q, M]``: the inner products of the queries' vectors with all those in the index.

        Args:
            model: The model, with the weights that the index was built with.
            loss: ``loss(output, y)``, whose gradient is taken for each query.
            queries: Q samples.
            **options: ``query_loss``, ``sum_queries``, ``cosine``, ``reduction``, ``check_deterministic`` and
                ``progress``, as for `influence`. A model that is a function needs its ``params`` again.
        """
        first, parts = peeked(self._search(model, loss, queries, **options))
        require_scores(first.values[:, 0].nbytes * len(self), first.values.device)
        return merged(parts, None).values

    def rescore(
        self,
        model: Callable[..., Any],
        loss: Callable[..., Tensor],
        queries: Data,
        train: Data,
        positions: Tensor,
        **options: Any,
    ) -> Tensor:
        """The `influence` of some samples, without projection, under the curvature and damping of this index.

        Args:
            model: The model, with the weights that the index was built with.
            loss: The loss that was passed to `build`.
            queries: Q samples.
            train: All the data of `build`, in any batches.
            positions: ``[Q, k]``: for each query, the positions in ``train`` to score, as `top` returns them.
            **options: As for `scores`, and ``per_token`` and ``damping``. ``damping=None`` takes `influence`'s default.

        Returns:
            ``[Q, k]``, in the order of ``positions``. With ``per_token``, ``[Q, k, T]``.
        """
        positions = torch.as_tensor(positions)
        is_integer = positions.dtype in (torch.int32, torch.int64) and positions.dim() == 2 and positions.numel()
        if not (is_integer and positions.min() >= 0 and positions.max() < len(self)):
            raise ValueError(f"positions must be integers [Q, k] from 0 to {len(self) - 1}, as top returns them.")
        losses = self._losses(model, loss, **_for_the_model(options))
        distinct, places = positions.cpu().unique(return_inverse=True)
        if any(each != positions.tolist() for each in losses.ranks.gather(positions.tolist())):
            raise ValueError("The ranks rescore together, but passed different positions. Give all the same.")
        with losses.whole(), torch.random.fork_rng([]):
            hits = list(chosen(train, distinct.tolist(), losses))
            found = self._projected(losses, hits) if hits else torch.empty(0)
        if losses.checks and not _building.are_alike(found, self._stored(distinct), losses):
            raise ValueError(
                "The samples at these positions do not have the gradients that the index holds. Pass the loss and all "
                "the data that it was built with, in their order, with the samples on the first axis of each batch."
            )
        options = {"damping": self._manifest["dampings"]} | options | {"params": losses.parameters, "top": None}
        scores = influence(losses.model.function, loss, hits, queries, curvature=self._curvature(losses), **options)
        if len(scores) != len(places):
            raise ValueError(f"There are {len(scores)} queries, but positions has {len(places)} rows. Give each a row.")
        return scores[torch.arange(len(places))[:, None], places]  # type: ignore[no-any-return]

    def token_norms(
        self, model: Callable[..., Any], loss: Callable[..., Tensor], samples: Data, **options: Any
    ) -> Tensor:
        """``[N, T]``: the norm of the gradient of each sample's loss at each position, ``√(gᵀ (A + damping I)⁻¹ g)``.

        The curvature, the damping and the parameters are those of this index. See `self_influence` for ``options``.
        """
        losses = self._losses(model, loss, **_for_the_model(options))
        options = {"damping": self._manifest["dampings"]} | options | {"params": losses.parameters, "per_token": True}
        squares = self_influence(losses.model.function, loss, samples, curvature=self._curvature(losses), **options)
        with losses.whole():
            self._require_same_weights(losses)
        return squares.sqrt()

    def project(
        self,
        model: Callable[..., Any],
        loss: Callable[..., Tensor],
        queries: Data,
        *,
        query_loss: Callable[..., Tensor] | None = None,
        sum_queries: bool = False,
        **options: Any,
    ) -> Tensor:
        """``[Q, size]``: the queries' vectors, for a search of your own among the `vectors`. See `scores`."""
        losses = self._losses(model, loss, **options).of_queries(query_loss)
        with losses.whole(), torch.random.fork_rng([]):
            batches = in_fixed_order(queries, "queries", losses)
            return self._projected(losses, losses.summed(batches) if sum_queries else losses.shown(batches, "Queries"))

    def vectors(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each shard's vectors, ``[N, size]`` in at least float32, and their positions in ``train``, ``[N]``."""
        return ((shard.vectors(slice(None)), positions) for shard, positions in self._shards())

    def _losses(
        self, model: Callable[..., Any], loss: Callable[..., Tensor], params: Params = None, **options: Any
    ) -> Losses:
        model = model.module if isinstance(model, DistributedDataParallel) else model  # each rank searches alone
        names, shapes = zip(*self._manifest["recipe"]["parameters"])
        known = by_every_name(model)
        losses = Losses(model, loss, names if params is None and known.keys() >= {*names} else params, None, **options)
        if [list(parameter.shape) for parameter in losses.tensors] != list(shapes):
            raise ValueError(
                f"The index was built for other parameters: {len(names)} tensors, of which the first is '{names[0]}' "
                f"of shape {shapes[0]}. Pass the model that it was built with, and for a function the same params=."
            )
        return losses

    def _projected(self, losses: Losses, batches: Any) -> Tensor:
        parts = list(losses.each(batches, lambda batch: self._sketch.of(batch, losses.tensors)))
        if not parts:
            raise BatchError("queries holds no sample. Pass at least one.")
        self._require_same_weights(losses)
        vectors = torch.cat(parts)
        if not (is_finite := vectors.isfinite().all(1)).all():
            number = int(is_finite.int().argmin())
            raise NonFiniteError(f"The gradient of query {number} is NaN or infinite. Mend or remove that query.")
        return vectors

    def _require_same_weights(self, losses: Losses) -> None:
        if _building.weights_of(losses) != self._manifest["recipe"]["weights"]:
            raise ValueError(
                "The model has other weights or buffers than those that the index was built with, so its gradients "
                "cannot be compared with the stored ones. Load that checkpoint in the same precision, or build anew."
            )

    def _search(
        self,
        model: Callable[..., Any],
        loss: Callable[..., Tensor],
        queries: Data,
        cosine: bool = False,
        **options: Any,
    ) -> Iterator[Scores]:
        vectors = self.project(model, loss, queries, **options)
        vectors = F.normalize(vectors.double(), eps=1e-300).to(vectors) if cosine else vectors
        for shard, positions in self._shards(options.get("progress")):
            products = _products(vectors, shard.directions)
            products = products if cosine else products.mul_(shard.norms.to(products))
            yield Scores(products, positions[None].to(products.device))

    def _shards(self, is_shown: bool | None = False) -> Iterator[tuple[Shard, Tensor]]:
        for entry in progress(self._manifest["shards"], is_shown, "Searching"):
            positions = entry["start"] + self._manifest["step"] * torch.arange(entry["samples"], device="cpu")
            yield Shard.read(self.path / entry["file"], self._manifest, entry["seal"]), positions

    def _stored(self, wanted: Tensor) -> Tensor:
        """The vectors at these ascending positions."""
        parts = []
        for shard, positions in self._shards():
            rows = torch.isin(positions, wanted)
            parts.append(Scores(shard.vectors(rows)[None], positions[None, rows]))
        return merged(parts, None).values[0]

    def _curvature(self, losses: Losses) -> Operator | None:
        if _files.CURVATURE not in self._manifest["files"]:
            return None
        return _files.read_curvature(self.path, self._manifest, losses.parameters)


@without_autocast()
@without_tf32()
def _products(queries: Tensor, directions: Tensor) -> Tensor:
    """The queries' inner products with a shard's directions, ``[Q, N]``, in the dtype of the queries."""
    height = max(1, _WIDENED_AT_ONCE * len(queries) // queries.shape[1]) if queries.is_cpu else len(directions)
    products = queries.new_empty(len(directions), len(queries))
    widened = queries.new_empty(directions[:height].shape)
    for rows in slices(len(directions), max(1, height)):
        torch.mm(widened[: rows.stop - rows.start].copy_(directions[rows]), queries.mT, out=products[rows])
    return products.mT


def _for_the_model(options: dict[str, Any]) -> dict[str, Any]:
    """The options that say how the model is run, without those that say how samples are scored."""
    return {key: options[key] for key in ("params", *Options.__annotations__) if key in options}
