"""`extract` on a model under `fully_shard`.

The graph's leaves are FSDP's unsharded copies, which have values only while autograd is inside their module. So all
work is done in the user's backward pass. Each result in a parameter's shape is summed over the ranks and scattered as
soon as it exists, and is stored on the sharded parameter.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from backjac import _torch
from backjac._ranks import Ranks
from backjac._torch import fsdp
from backjac.blocks import Block
from backjac.engine import Backward, Objective, Quantity, Results, without_autocast
from backjac.errors import BatchError, UnsupportedError
from backjac.extensions.base import Extension, Pool, Result
from backjac.extensions.clipping import ClippedGradSum
from backjac.extensions.first_order import BatchDotGrad, BatchL2Grad, SumGradSquared, Variance


class Shards:
    """One backward pass through a sharded model. Building it communicates.

    Attributes:
        graph: The objective by the graph's leaves, for the engine.
        stored: The same by the sharded parameters, which hold the results.
        sharded: From each leaf to that parameter. One that FSDP was told to ignore stands for itself.
        samples: How many all ranks have together.
    """

    def __init__(
        self,
        objective: Objective,
        managed: dict[Tensor, tuple[Tensor, Tensor]],
        backward: Backward,
        extensions: Sequence[Extension],
    ) -> None:
        for extension in extensions:
            if type(extension) not in _QUANTITIES:
                raise UnsupportedError(
                    f"{type(extension).__name__} is not available on a model that is sharded by FSDP. Ask for "
                    f"{', '.join(kind.__name__ for kind in _QUANTITIES)}, or use DistributedDataParallel."
                )
        if backward.create_graph or backward.inputs:
            _refuse("create_graph=True, inputs= and autograd.grad are not supported", "Call loss.backward()")
        named = {
            f"{type(model).__name__}#{index}.{name}" if index else name: managed.get(parameter, (parameter, parameter))
            for index, model in enumerate(objective.models)
            for name, parameter in model.named_parameters()
        }
        for name, (_, leaf) in named.items():
            if hasattr(leaf, "device_mesh"):
                _refuse(f"'{name}' is a DTensor in the forward pass too", "Leave out tensor parallelism")
        trainable = {leaf: (name, sharded) for name, (sharded, leaf) in named.items() if sharded.requires_grad}
        self.sharded = {leaf: sharded for leaf, (_, sharded) in trainable.items()}
        self.graph = objective
        self.graph.parameters = {name: leaf for leaf, (name, _) in trainable.items()}
        with self._sparing({name: pair for name, pair in named.items() if pair[0] is not pair[1]}):
            samples = 0 if objective.is_empty else objective.samples
            self.samples = self._count(samples, *next(iter(managed.values())))
            objective.check()
            objective.require_samples()
            objective.jacobian()
        self.stored = copy.copy(objective)
        self.stored.parameters = dict(trainable.values())
        self.quantities = [_QUANTITIES[type(extension)](extension, self) for extension in extensions]

    @classmethod
    def of(cls, objective: Objective, backward: Backward, extensions: Sequence[Extension]) -> Shards | None:
        """None if no parameter is sharded."""
        managed = fsdp.sharded_parameters(objective.models)
        return cls(objective, managed, backward, extensions) if managed else None

    def _count(self, samples: int, sharded: Any, leaf: Tensor) -> int:
        """The samples of all ranks, once it is known that they will all send the same messages."""
        names = {each: name for name, each in self.graph.parameters.items()}
        found = [(samples, {names[each] for each in self.graph.leaves if each in names})]
        for group in sharded.device_mesh.get_all_groups():
            found = [each for part in Ranks(group, leaf.device).gather(found) for each in part]
        if not all(samples for samples, _ in found):
            raise BatchError("A rank has an empty batch. Under FSDP, give it one sample whose loss is multiplied by 0.")
        if partial := set.union(*(used for _, used in found)) - set.intersection(*(used for _, used in found)):
            _refuse(
                f"only some ranks used '{min(partial)}'", "Let all ranks run the same layers, on no rows if need be"
            )
        return sum(samples for samples, _ in found)

    @contextlib.contextmanager
    def _sparing(self, weights: dict[str, tuple[Tensor, Tensor]]) -> Iterator[None]:
        """Planning measures operations that have no rule, and writes out fused ones. That may need a weight."""

        def refuse(name: str) -> None:
            _refuse(
                f"an operation needs the values of '{name}' before the backward pass has gathered them",
                "Pass reshard_after_forward=False to fully_shard for its module",
            )

        freed = fsdp.FreedWeights(weights, refuse)
        for node in filter(_torch.is_custom, self.graph.nodes):
            freed.check(_torch.stored_tensors(node))
        with torch.no_grad(), without_autocast(), freed:
            yield


class _Local(Quantity):
    """An extension whose values belong to this rank's samples."""

    def __init__(self, extension: Any, shards: Shards) -> None:
        self._extension, self._shards, self.moments = extension, shards, extension.moments

    def check(self, objective: Objective, columns: int) -> None:
        self._extension.check(self._shards.stored, columns)

    def start(self, stacks: Iterable[Tensor | None]) -> None:
        _refuse("this would need a second backward pass", "Let every output of the model have a row for each sample")

    def reduce(self, parameter: Tensor, block: Block, previous: None) -> Any:
        return self._extension.reduce(self._shards.sharded[parameter], block, previous)

    def finish(self, partials: Results, objective: Objective) -> Results:
        return {sharded: partials.pop(leaf) for leaf, sharded in self._shards.sharded.items()}


class _Pooled(_Local):
    """An extension whose values belong to the samples of all ranks."""

    communicates = True

    def reduce(self, parameter: Tensor, block: Block, previous: None) -> Result:
        return self._joined(self._shards.sharded[parameter], super().reduce(parameter, block, None), block.samples)

    def _joined(self, sharded: Tensor, value: Any, samples: int) -> Result:
        is_ignored = not hasattr(sharded, "device_mesh")
        pool = Pool(samples) if is_ignored else _Scattering(self._shards.samples, sharded)
        return self._extension._join([self._extension.result(sharded, value, samples)], pool)  # type: ignore[no-any-return]


class _Clipped(_Pooled):
    communicates = False  # not before `finish`

    def reduce(self, parameter: Tensor, block: Block, previous: None) -> Any:
        return _Local.reduce(self, parameter, block, None)

    def finish(self, partials: Results, objective: Objective) -> Results:
        blocks = super().finish(partials, objective)
        weights = self._extension._weights({sharded: block.norms()[0] for sharded, block in blocks.items()})
        totals = ((p, blocks.pop(p).weighted_total(weights[p])[0]) for p in list(blocks))
        return {p: self._joined(p, total, objective.samples) for p, total in totals}


_QUANTITIES: dict[type[Extension], type[_Local]] = {
    BatchL2Grad: _Local,
    BatchDotGrad: _Local,
    SumGradSquared: _Pooled,
    Variance: _Pooled,
    ClippedGradSum: _Clipped,
}


class _Scattering(Pool):
    """Each rank has one part, and keeps its shard of the whole batch's result."""

    def __init__(self, samples: int, parameter: Any) -> None:
        super().__init__(samples)
        self._mesh, self._placements = parameter.device_mesh, parameter.placements

    def sum(self, tensor: Tensor) -> Tensor:
        from torch.distributed.tensor import DTensor, Partial  # a second to import, so only once FSDP has done it

        parts = DTensor.from_local(tensor.contiguous(), self._mesh, [Partial()] * self._mesh.ndim, run_check=False)
        return parts.redistribute(self._mesh, self._placements)

    def whole(self, total: Any) -> Tensor:
        return total.full_tensor()  # type: ignore[no-any-return]


def _refuse(cause: str, remedy: str) -> NoReturn:
    raise UnsupportedError(f"The model is sharded by FSDP, and {cause}. {remedy}.")
