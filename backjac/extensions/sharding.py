"""`extract` on a model under `fully_shard`.

The graph's leaves are FSDP's unsharded copies, which have values only while autograd is inside their module.
First-order quantities are computed there, in the user's pass. Planning and sweeps come before it, in `Gathering.whole`.
Each result is summed over the ranks and scattered as soon as it exists, and is stored on the sharded parameter.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from backjac._shards import Gathering, is_shard, scattered, whole_tensor
from backjac._torch import fsdp
from backjac._trees import map_tensors
from backjac.blocks import Block, KroneckerProduct, KroneckerSums
from backjac.engine import Backward, Gradient, Objective, Quantity, Request, Results, compute, without_autocast
from backjac.errors import BatchError, UnsupportedError
from backjac.extensions.base import Pool, Result
from backjac.extensions.clipping import ClippedGradSum
from backjac.extensions.first_order import BatchDotGrad, BatchL2Grad, SumGradSquared, Variance
from backjac.extensions.ggn import DiagGGNExact, DiagGGNMC
from backjac.extensions.hessian import DiagHessian, DiagHessianMC
from backjac.extensions.kronecker import KFAC, KFLR


class Shards:
    """One backward pass through a sharded model. The constructor communicates, so all ranks must call it.

    Attributes:
        graph: The objective with the graph's unsharded leaves as its parameters, for the engine.
        stored: The same objective with the sharded parameters, which hold the results.
        sharded: Maps each leaf to its sharded parameter, or to itself if FSDP was told to ignore it.
        samples: The number of samples on all ranks together.
    """

    def __init__(
        self,
        objective: Objective,
        managed: dict[Tensor, tuple[Tensor, Tensor]],
        backward: Backward | None,
        extensions: Sequence[Quantity],
    ) -> None:
        if backward and (backward.create_graph or backward.inputs):
            _refuse("create_graph=True, inputs= and autograd.grad are not supported", "Call loss.backward()")
        named = {
            f"{type(model).__name__}#{index}.{name}" if index else name: managed.get(parameter, (parameter, parameter))
            for index, model in enumerate(objective.models)
            for name, parameter in model.named_parameters()
        }
        for name, (_, leaf) in named.items():
            if is_shard(leaf):
                _refuse(f"'{name}' is a DTensor in the forward pass too", "Leave out tensor parallelism")
        trainable = {leaf: (name, sharded) for name, (sharded, leaf) in named.items() if sharded.requires_grad}
        self.sharded = {leaf: sharded for leaf, (_, sharded) in trainable.items()}
        self.graph = objective
        self.graph.parameters = {name: leaf for leaf, (name, _) in trainable.items()}
        self.gathering, self._extensions = Gathering(objective.models), extensions
        # A subclass, as of a quantised weight, keeps its values where no operation is seen to read them.
        self.subclassed = [
            name for name, (own, leaf) in named.items() if own is not leaf and type(leaf) is not nn.Parameter
        ]
        with self.whole():
            samples = 0 if objective.is_empty else objective.samples
        self.samples = self._count(samples)
        if not extensions or any(extension.seed == Gradient() for extension in extensions):
            with self.whole():
                objective.check()
                objective.require_samples()
                objective.jacobian()
        self.stored = copy.copy(objective)
        self.stored.parameters = dict(trainable.values())

    @classmethod
    def of(cls, objective: Objective, backward: Backward | None, extensions: Sequence[Quantity]) -> Shards | None:
        """The `Shards` of a pass, or None if no parameter is sharded. ``backward`` is the user's call, if any."""
        managed = fsdp.sharded_parameters(objective.models)
        return cls(objective, managed, backward, extensions) if managed else None

    def request(self, store: Callable[[Sequence[Results]], None], retain_graph: bool) -> Request:
        """Make the sweeps now, and leave the rest to the user's pass. ``store`` then gets the results of both."""
        for extension in self._extensions:
            if type(extension) not in _QUANTITIES:
                raise UnsupportedError(
                    f"{type(extension).__name__} is not available on a model that is sharded by FSDP. Ask for "
                    f"{', '.join(kind.__name__ for kind in _QUANTITIES)}, or use DistributedDataParallel."
                )
        quantities = [_QUANTITIES[type(extension)](extension, self) for extension in self._extensions]
        in_pass = [each for each in quantities if each.seed == Gradient()]
        swept = [each for each in quantities if each not in in_pass]
        early = dict(zip(swept, self._compute(swept))) if swept else {}

        def receive(found: Sequence[Results]) -> None:
            results = dict(zip(in_pass, found)) | early
            store([{self.sharded[leaf]: results[each].pop(leaf) for leaf in self.sharded} for each in quantities])

        return Request(self.graph, in_pass, receive, retain_graph)

    def clipping(self, extension: ClippedGradSum) -> Quantity:
        """The clipping quantity for the caller's own pass. Each leaf gets a shard of the sum over all ranks."""
        return _Clipped(extension, self)

    def sweep(self, join: Callable[[Tensor, Any], Any]) -> None:
        """Compute a single quantity that is not an extension by sweeps, in place of `request`.

        All ranks call ``join`` together, with a sharded parameter and their own values, as soon as those are complete.
        """
        self._compute([_Swept(self._extensions[0], self, join)])

    def _compute(self, quantities: Sequence[Quantity]) -> list[Results]:
        if self.subclassed:
            _refuse(f"curvature cannot gather '{self.subclassed[0]}', a tensor subclass", "Shard only plain tensors")
        with self.whole():
            return compute(quantities, self.graph)

    @contextlib.contextmanager
    def whole(self) -> Iterator[None]:
        """A context outside the user's pass in which any weight may be read, with grad mode and autocast off."""
        with torch.no_grad(), without_autocast(), self.gathering.whole():
            yield

    def _count(self, samples: int) -> int:
        """The number of samples on all ranks. Raises if a rank has none, or if the ranks used different parameters."""
        names = {each: name for name, each in self.graph.parameters.items()}
        found = self.gathering.gather((samples, {names[each] for each in self.graph.leaves if each in names}))
        if not all(samples for samples, _ in found):
            raise BatchError("A rank has an empty batch. Under FSDP, give it one sample whose loss is multiplied by 0.")
        if partial := set.union(*(used for _, used in found)) - set.intersection(*(used for _, used in found)):
            _refuse(
                f"only some ranks used '{min(partial)}'", "Let all ranks run the same layers, on no rows if need be"
            )
        return sum(samples for samples, _ in found)


class _Local(Quantity):
    """An extension whose values belong to this rank's samples."""

    def __init__(self, extension: Any, shards: Shards) -> None:
        self._extension, self._shards = extension, shards
        for name in ("seed", "moments", "independent", "separates_samples", "signed", "sees_all_uses"):
            setattr(self, name, getattr(extension, name))

    def check(self, objective: Objective, columns: int) -> None:
        self._extension.check(self._shards.stored, columns)

    def start(self, stacks: Iterable[Tensor | None]) -> None:
        if self.seed == Gradient():
            cause = f"{type(self._extension).__name__} would need a second backward pass"
            _refuse(cause, "Let every output of the model have a row for each sample")
        self._extension.start(stacks)

    def reduce(self, parameter: Tensor, block: Block, previous: Any) -> Any:
        return self._extension.reduce(self._shards.sharded[parameter], block, previous)


class _Pooled(_Local):
    """An extension whose values belong to the samples of all ranks."""

    communicates = True

    def reduce(self, parameter: Tensor, block: Block, previous: Any) -> Any:
        return self._joined(parameter, super().reduce(parameter, block, None), block.samples)

    def _joined(self, leaf: Tensor, value: Any, samples: int) -> Result:
        sharded = self._shards.sharded[leaf]
        if isinstance(value, KroneckerSums) and is_shard(sharded):
            sums = _scattered_factors(value, sharded, self._shards.gathering)
            return self._extension.result(sharded, sums, self._shards.samples)  # type: ignore[no-any-return]
        pool = _Scattering(self._shards.samples, sharded) if is_shard(sharded) else Pool(samples)
        return self._extension._join([self._extension.result(sharded, value, samples)], pool)  # type: ignore[no-any-return]


class _Swept(_Pooled):
    """A curvature extension. It offers a parameter's value to the other ranks once its last column is reduced."""

    def __init__(self, extension: Any, shards: Shards, join: Callable[[Tensor, Any], Any] | None = None) -> None:
        super().__init__(extension, shards)
        self._join = join

    def check(self, objective: Objective, columns: int) -> None:
        super().check(objective, columns)
        self._columns, self._seen, self._results = columns, dict[Tensor, int](), dict[Tensor, Any]()
        kind = type(self._extension).__name__
        self._keys = {leaf: (kind, name) for name, leaf in objective.parameters.items()}  # of those not yet offered

    def reduce(self, parameter: Tensor, block: Block, previous: Any) -> Any:
        value = _Local.reduce(self, parameter, block, previous)
        # The columns of a negative part start anew, so that such a value waits for `finish`.
        self._seen[parameter] = block.columns + (0 if previous is None else self._seen[parameter])
        return value if self._seen[parameter] < self._columns else self._offer(parameter, value)

    def finish(self, partials: Results, objective: Objective) -> Results:
        values = self._extension.finish({p: each for p, each in partials.items() if p in self._keys}, objective)
        while values:
            self._offer(*values.popitem())
        return self._results  # complete once all ranks have finished

    def _offer(self, leaf: Tensor, value: Any) -> None:
        def exchange() -> None:
            sharded, samples = self._shards.sharded[leaf], self._shards.graph.samples
            self._results[leaf] = self._join(sharded, value) if self._join else self._joined(leaf, value, samples)

        self._shards.gathering.offer(self._keys.pop(leaf), exchange)


class _Clipped(_Pooled):
    """A clipped sum. Under checkpointing, a sweep takes the norms first. Otherwise the blocks are kept until then."""

    def __init__(self, extension: Any, shards: Shards) -> None:
        super().__init__(extension, shards)
        self._by_leaves = extension._standing_for(shards.sharded)
        self._quantity: Quantity = self._by_leaves
        with shards.whole():
            self.check(shards.graph, 1)
            can_sweep = not shards.subclassed and shards.graph.jacobian().graph.is_checkpointed
        self.communicates = all(shards.gathering.gather(can_sweep))
        if self.communicates:
            with shards.whole():
                self._quantity = self._by_leaves._for_pass(shards.graph)
        self.moments = self._quantity.moments

    def reduce(self, parameter: Tensor, block: Block, previous: None) -> Any:
        value = self._quantity.reduce(parameter, block, None)
        return (self._joined(parameter, value[0], block.samples), value[1]) if self.communicates else value

    def finish(self, partials: Results, objective: Objective) -> Results:
        if self.communicates:
            with self._shards.whole():  # where all ranks raise if one does
                return self._quantity.finish(partials, objective)
        weights = self._by_leaves._weights({leaf: block.norms()[0] for leaf, block in partials.items()})
        totals = ((leaf, partials.pop(leaf).weighted_total(weights[leaf])[0]) for leaf in self._shards.sharded)
        return {leaf: self._joined(leaf, total, objective.samples) for leaf, total in totals}


_QUANTITIES: dict[type[Quantity], type[_Local]] = {
    **dict.fromkeys([BatchL2Grad, BatchDotGrad], _Local),
    **dict.fromkeys([SumGradSquared, Variance], _Pooled),
    ClippedGradSum: _Clipped,
    **dict.fromkeys([DiagGGNExact, DiagGGNMC, DiagHessian, DiagHessianMC, KFAC, KFLR], _Swept),
}


class _Scattering(Pool):
    """A pool in which each rank has one part, and keeps its shard of the whole batch's result."""

    def __init__(self, samples: int, parameter: Tensor) -> None:
        super().__init__(samples)
        self._parameter = parameter

    def sum(self, tensor: Tensor) -> Tensor:
        return scattered(tensor, self._parameter)

    def whole(self, total: Tensor) -> Tensor:
        return whole_tensor(total)


def _scattered_factors(own: KroneckerSums, parameter: Tensor, gathering: Gathering) -> KroneckerSums:
    """This rank's rows of the factors that `KroneckerSums.joined` gives. A rank may lack a use of the parameter."""
    products = {use: product._replace(rows=float(product.rows)) for use, product in own.products.items()}  # type: ignore[arg-type]
    outlines = gathering.gather(map_tensors(lambda tensor: tensor.to("meta"), KroneckerSums(products)))
    device, joined = next(iter(products.values())).like.device, {}
    for use, outline in functools.reduce(KroneckerSums.joined, outlines).products.items():
        part = products.get(use) or map_tensors(lambda t: torch.zeros_like(t, device=device), outline)._replace(rows=0)
        share, axis = part.rows / (outline.rows or 1), outline.input_axis
        factors = [
            scattered(f * share if i == axis else f, parameter, True) for i, f in enumerate(part.dense_factors())
        ]
        joined[use] = KroneckerProduct(factors, axis, None, outline.rows)
    return KroneckerSums(joined)


def _refuse(cause: str, remedy: str) -> NoReturn:
    raise UnsupportedError(f"The model is sharded by FSDP, and {cause}. {remedy}.")
