"""The per-sample Jacobian of a forward pass that has already run."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from backjac._messages import warn
from backjac._torch import Edge
from backjac.blocks import Block, ZeroBlock
from backjac.engine.graph.linearization import as_edges, columns_per_chunk
from backjac.engine.graph.steps import Graph, Step
from backjac.engine.graph.structure import Place
from backjac.engine.samples.block_sweep import BlockSweep, Shortcut
from backjac.engine.samples.flows import Reading
from backjac.engine.samples.labelling import Labeller
from backjac.engine.samples.plan import Data, plan_for
from backjac.engine.samples.sample_index import SampleIndex
from backjac.errors import BatchError, SlowPathWarning, UnsupportedError

_warned = WeakIdKeyDictionary()


class SampleJacobian:
    """J_n = d (sample n's outputs) / d (parameters, and sample n's inputs), applied to stacks any number of times.

    Building it proves that the samples are independent, or raises `CoupledSamplesError`. As with `Linearization`,
    the graph stays usable, and one object serves one grad mode.

    Args:
        outputs: The tensors to differentiate, each with the owners of its entries.
        parameters: By name, tensors that all samples share.
        inputs: Further tensors to differentiate by, each with the owners that its entries must have.
        independent: Whether to refuse coupled samples.
        plain: Write out fused operations, for results that will be differentiated again.
        stop: Tensors whose history is left out.
        graph: The graph from the outputs to the parameters and inputs, if it has been traced already.
        data: Finds the positions of the graph's steps that were computed from the batch.
        rows: Without ``data``, the batch is the model's arguments with this many rows. By default, one for each sample.
    """

    def __init__(
        self,
        outputs: Sequence[tuple[Tensor | Edge, SampleIndex]],
        parameters: Mapping[str, Tensor],
        inputs: Sequence[tuple[Tensor | Edge, SampleIndex]] = (),
        independent: bool = True,
        plain: bool = False,
        stop: Collection[Edge] = (),
        graph: Graph | None = None,
        data: Callable[[Graph], Set[int]] | None = None,
        rows: int | None = None,
    ) -> None:
        self.outputs = outputs
        self.parameters = parameters
        self.samples = batch_size([o for _, o in outputs])
        for name, parameter in parameters.items():
            if parameter.is_complex():
                raise complex_dtype(f"Parameter '{name}'")
        targets = [*parameters.values(), *(tensor for tensor, _ in inputs)]
        self.graph = graph or Graph(as_edges([tensor for tensor, _ in outputs]), targets, stop, plain)
        layouts = self.graph.trace.sizes.layouts
        if any(layouts[at][output].dtype.is_complex for at, output in filter(None, self.graph.wiring.roots)):
            raise complex_dtype("The model's output")
        self.graph.check_intact()
        positions = dict(zip(parameters, self.graph.wiring.targets))
        self.names_by_position = {position: name for name, position in positions.items() if position is not None}
        self.unused = [name for name, position in positions.items() if position is None]
        with refusing_gradients({name: parameters[name] for name in self.unused if self.graph.wiring.has_custom}):
            of_batch: Data = set()
            if independent and self.samples > 1:
                of_batch = data(self.graph) if data else functools.partial(_from_rows, rows or self.samples, self.graph)
            self.plan = plan_for(self.graph, [o for _, o in outputs], [o for _, o in inputs], of_batch, independent)

    @functools.cached_property
    def names(self) -> dict[Step, str]:
        """The name of each parameter that the outputs depend on, by its step."""
        return {Step(self.graph.trace, position): name for position, name in self.names_by_position.items()}

    @property
    def chunk_size(self) -> int:
        """A good number of columns for one sweep."""
        return columns_per_chunk(self.graph)

    @functools.cached_property
    def footprint(self) -> int:
        """About how many bytes the blocks hold for one column of one sample: stacks, and values without factors."""
        routing, layouts = self.plan.routing, self.graph.trace.sizes.layouts
        stacks = [layout for position in routing.owners for layout in layouts[position]]
        dense = [layouts[position][0] for position in self.names_by_position.keys() & routing.unfactored]
        sizes = [sum([layout.shape.numel() * layout.dtype.itemsize for layout in each]) for each in (stacks, dense)]
        return max(1, sizes[0] // self.samples + sizes[1])

    def blocks(self, stacks: Sequence[Tensor | None], shortcut: Shortcut | None = None) -> Iterator[tuple[str, Block]]:
        """Each parameter's block of J_nᵀ u, for a stack ``[V, *output.shape]`` (or None, for zeros) per output.

        Blocks come one at a time while the sweep runs; unused parameters come last, as zeros. Those that a
        ``shortcut`` has dealt with do not come.
        """
        self.warn_of_last_resort()
        missing = shortcut.missing if shortcut else self.by_position()
        columns = next(len(stack) for stack in stacks if stack is not None)
        for position, block in BlockSweep(self.plan, is_single=columns == 1).run(self._roots(stacks), shortcut):
            if isinstance(block, Block):
                del missing[position]
                yield self.names_by_position[position], block
        for name in [*map(self.names_by_position.__getitem__, missing), *self.unused]:
            yield name, ZeroBlock(columns, self.samples, self.parameters[name])

    def by_position(self) -> dict[int, Tensor]:
        """The parameters that the outputs depend on, by the positions of their steps."""
        return {position: self.parameters[name] for position, name in self.names_by_position.items()}

    def vjp(self, stacks: Sequence[Tensor | None]) -> list[Tensor | None]:
        """J_nᵀ u for the inputs: ``[V, *input.shape]`` each, or None for zeros."""
        found = {at: x for at, x in BlockSweep(self.plan).run(self._roots(stacks)) if isinstance(x, Tensor)}
        return [None if at is None else found.get(at) for at in self.graph.wiring.targets[len(self.parameters) :]]

    def warn_of_last_resort(self) -> None:
        """Warn, once for each parameter, if it is differentiated one sample at a time."""
        for position, by in self.plan.routing.last_resorts.items():
            if (name := self.names_by_position.get(position)) is not None and self.parameters[name] not in _warned:
                _warned[self.parameters[name]] = True
                where = Step(self.graph.trace, by).describe()
                message = (
                    f"Parameter '{name}' is differentiated one sample at a time at {where}, "
                    "which is right but slow. See backjac.explain; backjac.register gives a layer the fast path."
                )
                warn(message, SlowPathWarning)

    def _roots(self, stacks: Sequence[Tensor | None]) -> Iterable[tuple[Place, Tensor, SampleIndex]]:
        roots: dict[Place, tuple[Place, Tensor, SampleIndex]] = {}
        for root, stack, (_, owners) in zip(self.graph.wiring.roots, stacks, self.outputs, strict=True):
            if root and stack is not None:
                roots[root] = root, roots[root][1] + stack if root in roots else stack, owners
        return roots.values()


def _from_rows(rows: int, graph: Graph) -> Set[int]:
    return Labeller(Reading(rows=rows)).of_graph(graph).data(rows)


@contextlib.contextmanager
def refusing_gradients(absent: Mapping[str, Tensor]) -> Iterator[None]:
    """Raise, before ``.grad`` is written, if a parameter that seems unused gets a gradient after all."""

    def refuse(name: str, _: Tensor) -> None:
        raise UnsupportedError(
            f"Parameter '{name}' is not in the autograd graph, yet gets a gradient: a custom Function runs a backward "
            "pass of its own. Pass the parameter to that Function, or use checkpoint(..., use_reentrant=False)."
        )

    with contextlib.ExitStack() as hooks:
        for name, parameter in absent.items():
            if parameter.requires_grad:
                hooks.enter_context(parameter.register_hook(functools.partial(refuse, name)))
        yield


def batch_size(owners: Sequence[SampleIndex], may_be_empty: bool = False) -> int:
    sizes = sorted({each.samples for each in owners})
    if len(sizes) > 1:
        raise BatchError(
            f"The outputs have differing batch sizes, {sizes}, so they cannot be added up sample by sample. Name the "
            "sample of each row with backjac.per_sample(output, ids), or give each forward pass a backward pass of its "
            "own (extract(..., accumulate=True) joins them)."
        )
    if sizes == [0] and not may_be_empty:
        raise BatchError("The batch is empty, so there are no samples to report on. Skip empty batches.")
    return sizes[0]


def complex_dtype(what: str) -> UnsupportedError:
    return UnsupportedError(f"{what} has a complex dtype, and backjac handles real ones only. Use torch.view_as_real.")
