"""The clipped sum of some samples' own gradients, in two ways: by one batched pass, and by one pass for each."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge
from torch.nn.parallel import DistributedDataParallel

from backjac import _torch, engine
from backjac._messages import parameter_in
from backjac._shards import is_shard
from backjac._torch.buffers import before_each_module
from backjac._trees import tensors_in
from backjac.blocks.algebra import widened
from backjac.engine import Objective, Summand, WholeLoss, rounding_inside, summands, walk, without_autocast
from backjac.errors import BackjacError, CoupledSamplesError, UnsupportedError
from backjac.extensions.sharding import Shards
from backjac.model import moved_to
from backjac.privacy._clipped_pass import Clipping
from backjac.privacy._denominators import Denominators, scale_by_sample
from backjac.privacy._items import Items
from backjac.privacy._outcomes import ClippedSum, NotBatched, OddSamples, UnknownFactors, Untried
from backjac.privacy._placement import Placement
from backjac.privacy._state import Slot, State, Values

Context = Callable[[], contextlib.AbstractContextManager[Any]]

PROBES = 8  #: items of the data set that the first trial takes
_HALF_SCALES = 2.0**10, 2.0**4, 2.0**-2  #: of a loss in float16. A sample takes the first that does not overflow.


class Passes:
    """Runs the user's ``loss`` on items of the data set. What a pass changes in the modules is undone.

    Attributes:
        whole: The loss as a module, which holds the model and the other modules that the loss is known to call.
        state: The state of those modules at the start of the step.
        free: The slots of that state which change without regard to the data, as a counter does.
        collation_repeats: False if ``collate_fn`` draws from a generator that cannot be seeded.
        rounding: The machine epsilon of the least precise tensor in a pass.
    """

    state: State

    def __init__(self, placement: Placement, items: Items, loss: Callable[[Any], Any]) -> None:
        self.placement, self.items, self.whole = placement, items, WholeLoss(loss, [placement.model])
        self.free, self.rounding, self.collation_repeats = set[Slot](), 0.0, True
        self._denominators = Denominators()
        self._changes: Values | None = None  # what the step's first pass changed
        self._block: Context = contextlib.nullcontext
        self._rows, self._are_rows = 0, True  # the last batch's length, and whether each has had a row for each item

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """The block of one step. Afterwards the `free` slots have advanced as by one pass, and no others changed."""
        self._denominators.next_step()
        self.note_state()
        self._changes = None
        yield
        self._advance_free()
        del self.state

    def _advance_free(self) -> None:
        for slot, value in (self._changes or {}).items():
            if slot in self.free:
                setattr(slot.module, slot.name, value)

    def note_state(self) -> None:
        self.state = State(list(self.whole.children()), self.placement.is_sharded)

    @contextlib.contextmanager
    def each_within(self, block: Context) -> Iterator[None]:
        """Meanwhile, run each pass inside ``block()``, from the collation to the end of its backward pass."""
        self._block = block
        try:
            yield
        finally:
            self._block = contextlib.nullcontext

    @contextlib.contextmanager
    def _pass(self) -> Iterator[None]:
        with self.state.undone() as changes, self._block():
            yield
        self._changes = changes if self._changes is None else self._changes
        self.free = self.state.alike(self._changes, changes, self.free)
        self.state.require_no_statistics(changes, self.free)

    def probes(self) -> list[Any]:
        """Up to `PROBES` items, spread evenly over the data set."""
        return self.items.at(range(0, len(self.items), max(1, len(self.items) // PROBES))[:PROBES])

    def forward(self, items: Sequence[Any], keeps_apart: bool = False) -> Any:
        """Collate the items and call `whole`. The result's ``loss`` is summed to one number."""
        batch = self.items.collated(items)
        self._rows = next((len(tensor) for tensor in tensors_in(batch) if tensor.dim()), 0)
        self._are_rows &= self._rows == len(items)
        if keeps_apart and self._are_rows and (batch := self.items.kept_apart(items, batch)) is None:
            raise NotBatched("the rows that collate_fn makes are not, in their order, those of the items alone")
        result = self.whole(moved_to(self.placement.devices, batch))
        if not isinstance(result.loss, Tensor):
            raise TypeError(
                f"loss(batch) must return a tensor, but returned a {type(result.loss).__name__}. For a Hugging Face "
                "model, return its .loss, and give it labels."
            )
        result.loss = result.loss.sum()
        return result

    @contextlib.contextmanager
    def noticing(self, notice: Callable[[nn.Module], None]) -> Iterator[None]:
        """Add to `whole` each further module that is called in the block, and give it to ``notice`` before it runs."""
        known = {id(each) for each in (*self.whole.modules(), self.placement.wrapper)}

        def add(module: nn.Module) -> None:
            if id(module) in known:
                return
            if isinstance(module, DistributedDataParallel):
                raise ValueError("The loss calls a DistributedDataParallel that is not the model. Pass that as model.")
            if module.state_dict() or next(module.buffers(), None) is not None:
                known.update(map(id, module.modules()))
                self.whole.include(module)
                notice(module)

        with before_each_module(add):
            yield

    # ---- by the definition ----

    def alone(self, items: Sequence[Any], bound: float) -> ClippedSum:
        """The clipped sum by one pass for each item. Under FSDP, a rank with fewer items adds dummy passes."""
        total = ClippedSum.of_nothing()
        for position in range(max(self.placement.of_shards(len(items)))):
            own = self._one(items[position] if position < len(items) else self.probes()[0], bound)
            total = total.plus(own) if position < len(items) else total
        return total._replace(gradients=self.placement.stored(total.gradients))

    def _one(self, item: Any, bound: float) -> ClippedSum:
        for scale in _HALF_SCALES:
            with self._pass():
                loss = self.forward([item]).loss
                gradients = self._gradients(loss, scale) if loss.requires_grad else {}
            # In float64, so that a huge gradient is clipped, and does not count as infinite.
            squares = (torch.linalg.vector_norm(each, dtype=torch.float64).square() for each in gradients.values())
            norm = 1.0 if loss.is_meta else math.sqrt(sum(map(float, squares))) / self._scale(scale)
            if self._scale(scale) == 1 or all(self.placement.of_shards(math.isfinite(norm))):
                break
        if not math.isfinite(norm):
            gradients, norm = {}, 0.0
        weight = (min(1.0, bound / norm) if norm else 0.0) / self._scale(scale)
        clipped = {parameter: widened(each) * weight for parameter, each in gradients.items()}
        return ClippedSum(clipped, torch.tensor([norm], dtype=torch.float64), _readable(loss).nan_to_num(0, 0, 0))

    def _gradients(self, loss: Tensor, scale: float) -> dict[Tensor, Tensor]:
        self.inspect(loss)
        if not loss.is_meta:
            self._denominators.learn(summands(loss))
        leaves = self.placement.leaves()
        with without_autocast():
            seed = torch.full_like(loss, self._scale(scale))
            found = torch.autograd.grad(loss, list(leaves), seed, allow_unused=True)
        return {p: each.to_dense() for p, each in zip(leaves.values(), found) if each is not None}

    def _scale(self, scale: float) -> float:
        return scale if self.rounding == torch.finfo(torch.float16).eps else 1.0

    def inspect(self, loss: Tensor) -> None:
        """Note the `rounding`, and refuse a graph that does not show all of the gradient."""
        self.rounding, nodes = rounding_inside([loss]), list(walk([_torch.edge_of(loss)[0]]))
        if hidden := next((node for node in nodes if engine.op_of(node) is engine.ReentrantCheckpoint), None):
            what = engine.describe(hidden, "A reentrant checkpoint")
            raise UnsupportedError(f"{what} hides its part of the graph. Pass use_reentrant=False.")
        if shards := [node.variable for node in nodes if is_shard(getattr(node, "variable", None))]:
            raise UnsupportedError(
                f"The loss reads {parameter_in(self.placement.model, shards[0])} while it is sharded. In place of a "
                "weight penalty, use the optimizer's weight_decay. Leave out tensor parallelism."
            )

    # ---- in one pass ----

    def batched(
        self, items: Sequence[Any], bound: float, is_tried: Callable[[Hashable], bool] | None = None
    ) -> ClippedSum:
        """The clipped sum by one pass. Raises `NotBatched` if that cannot be trusted, under FSDP on all ranks.

        Args:
            is_tried: Says whether a trial has covered the pass's course: see `Untried`. None for the trial itself.
        """
        with self._pass():
            with self.placement.shards_together():
                result = self.forward(items, keeps_apart=is_tried is not None)
                loss, scale = _readable(result.loss), self._scale(_HALF_SCALES[0])
                terms = summands(result.loss) if result.loss.requires_grad else []
                is_ambiguous = self._rows == len(items) and not self._are_rows  # as many time steps as items
                if is_ambiguous or not all(math.isfinite(each.factor) for each in terms):
                    raise OddSamples()
                of_data = [each.reads_data for each in terms]
                values = [edge for each, reads in zip(terms, of_data) if reads for edge in each.values]
                self._require_rows(values, has_penalty=not all(of_data))
            with self.placement.shards_together(), _or_not_batched():
                reads_values = result.excuse_reads()
                objective, shards = self._objective(result, list(dict.fromkeys(values)), len(items))
                course = len(objective.nodes), *result.numbers
                if is_tried and not is_tried(course):
                    raise Untried(course)
                if is_tried and reads_values:  # no trial can show that they are never used
                    raise NotBatched("the batch is read into Python, as by .item(), before the loss is complete")
                if is_tried and self._are_rows and any(each.has_mixed_targets for each in terms):
                    raise NotBatched("the targets, or the classes' weights, are computed from the whole batch")
                penalty, share = self._seed(objective, terms, of_data, scale, is_trial=is_tried is None)
            del result, terms  # and with them what the loss has saved
            with self.placement.shards_together(), _or_not_batched():
                clipping = Clipping(bound * scale, penalty, self.placement)
                gradients = clipping.run(objective, shards)
                if not (clipping.norms.is_meta or clipping.norms.isfinite().all()):
                    raise OddSamples()
        gradients = gradients if scale == 1 else {parameter: each / scale for parameter, each in gradients.items()}
        return ClippedSum(gradients, _readable(clipping.norms) / scale, loss * share)

    def _require_rows(self, values: Sequence[_torch.Edge], has_penalty: bool) -> None:
        if not values:
            raise NotBatched("the batch does not reach the loss as tensors, by PyTorch's operations")
        for node, index in values:
            if _torch.layouts(node)[index].shape.numel() < 2:
                kind = _torch.kind_of(node)
                if engine.is_statistic(node):
                    raise CoupledSamplesError(f"The loss takes the {kind.lower()} over all samples of the batch.")
                raise NotBatched(f"the loss is no sum or mean over the samples, but ends in {kind}")
        if self.placement.is_sharded and has_penalty:
            raise NotBatched("the loss has a penalty, and the model is sharded")

    def _objective(self, result: Any, values: list[_torch.Edge], samples: int) -> tuple[Objective, Shards | None]:
        """The objective at ``values``, and its shards. Raises unless each item is a sample with a loss of its own."""
        objective, shards = result.objective(values), None
        if self.placement.is_sharded:
            shards = Shards.of(objective, None, ())
        else:
            objective.parameters = {name: parameter for parameter, name in self.placement.names.items()}
        if self._are_rows or objective.samples == samples:  # other rows, such as time steps, may well meet
            objective.require_own_losses()
        if objective.samples != samples or not objective.is_followed or objective.owners.keys() != {*objective.roots}:
            raise NotBatched("the items are not the rows of the batch's tensors, from there to the loss")
        return objective, shards

    def _seed(
        self, objective: Objective, terms: Sequence[Summand], of_data: Sequence[bool], scale: float, is_trial: bool
    ) -> tuple[dict[Tensor, Tensor], float]:
        """Set the objective's gradients to those of the samples' own losses.

        Returns the penalty's gradient, which every sample has, and the factor from the batch's loss to a sum: 1 or N.
        """
        factors = torch.ones(len(terms), objective.samples)
        if self.placement.has_values:
            found = self._denominators.own_factors(terms, objective.owners, objective.samples, is_trial)
            if found is None or any((row != row[0]).any() for row, reads in zip(found, of_data) if not reads):
                raise UnknownFactors("the loss is divided by a number that is no count of samples, labels or a mask")
            factors = found * scale
        first = of_data.index(True)
        share = 1.0 if (factors[first] == terms[first].factor * scale).all() else float(objective.samples)
        seeds: dict[_torch.Edge, Tensor] = {}
        penalties: list[tuple[GradientEdge, Tensor]] = []
        with torch.no_grad(), without_autocast():
            for term, row, reads_data in zip(terms, factors, of_data):
                for edge, gradient in zip(term.values, term.gradients(), strict=True):
                    if reads_data:
                        gradient = scale_by_sample(gradient, objective.owners[edge], row)
                        seeds[edge] = seeds[edge].add_(gradient) if edge in seeds else gradient
                    else:
                        penalties.append((GradientEdge(*edge), gradient * float(row[0])))
            objective.grads = [seeds[edge] for edge in objective.roots]
            if not penalties:
                return {}, share
            (roots, grads), parameters = zip(*penalties), self.placement.parameters
            shared = torch.autograd.grad(roots, parameters, grads, retain_graph=True, allow_unused=True)
        return {p: widened(each.to_dense()) for p, each in zip(parameters, shared) if each is not None}, share


@contextlib.contextmanager
def _or_not_batched() -> Iterator[None]:
    """Turn the engine's refusals into `NotBatched`, since one pass for each item may still work."""
    try:
        yield
    except CoupledSamplesError:
        raise
    except BackjacError as error:
        raise NotBatched(f"one pass cannot give their gradients ({cause_of(error)})") from error


def cause_of(error: Exception) -> str:
    """The first sentence of an engine's error. The remedy that follows it is meant for users of `extract`."""
    cause = str(error).partition(". ")[0].rstrip(".").removesuffix(", and this quantity needs independent samples")
    return cause.replace(f"the model ({WholeLoss.__name__})", "the loss")


def _readable(tensor: Tensor) -> Tensor:
    return torch.zeros(tensor.shape, dtype=torch.float64) if tensor.is_meta else tensor.detach().cpu().double()
