"""The scalar of a backward pass with its samples, split into a loss above and a model below."""

from __future__ import annotations

import functools
from collections.abc import Collection, Hashable, Iterable, Sequence

import torch
from torch import Tensor

from backjac import _torch
from backjac._torch import Edge, Node, layout_of
from backjac.engine.backward import outputs as rows
from backjac.engine.backward.averaging import Averaging, require_plain_sum
from backjac.engine.backward.batch import Batch
from backjac.engine.backward.cut import Cut
from backjac.engine.backward.heads import mixed_rows, owners_of_heads
from backjac.engine.backward.independence import mixed_outside, require_followed, require_seen
from backjac.engine.backward.scalar import Scalar, leaves_among
from backjac.engine.backward.search import Search
from backjac.engine.backward.terms import Terms
from backjac.engine.graph.linearization import Linearization
from backjac.engine.graph.steps import Graph
from backjac.engine.graph.trace import walk
from backjac.engine.marks import OUTPUTS, PENALTY
from backjac.engine.python_reads import escapes_behind
from backjac.engine.samples.flows import ENTRIES
from backjac.engine.samples.jacobian import SampleJacobian, batch_size
from backjac.engine.samples.labelling import Labeller
from backjac.engine.samples.plan import Plan, plan_for
from backjac.engine.samples.sample_index import SampleIndex
from backjac.errors import BatchError, UnattributableError, UnsupportedError


class Objective(Scalar):
    """A `Scalar` and its samples. Each stage below is worked out when it is first needed, from those before it."""

    is_for_curvature_alone = False

    @classmethod
    def of(cls, *tensors: Tensor) -> Objective:
        """The sum of all their entries."""
        return cls(tensors, [torch.ones_like(tensor) for tensor in tensors])

    def afresh(self) -> Objective:
        """The same scalar with nothing cached, so that keeping it keeps no module alive."""
        fresh = Objective(self._alive, self.grads, self._only, self._accepts)
        for cached in ("calls", "models", "_called_parameters"):
            vars(fresh).pop(cached, None)
        return fresh

    def join_batches(self) -> None:
        """Let outputs of differing batch sizes be one batch, as suits an optimizer's curvature. Call it first."""
        self.is_for_curvature_alone = True

    # ---- label ----

    @functools.cached_property
    def _graphs(self) -> dict[tuple[Edge, ...], Graph]:
        return {}

    @functools.cached_property
    def _other_leaves(self) -> list[Tensor]:
        """Beside the parameters: first the weights, then the inputs that require grad."""
        if len(self.leaves) <= len(parameters := set(self.parameters.values())) and parameters >= self.leaves.keys():
            return []
        others = [leaf for leaf in self.leaves if leaf not in parameters]
        return sorted(others, key=lambda leaf: ENTRIES in self.leaves[leaf][0].metadata)

    def _graph_of(self, edges: Sequence[Edge]) -> Graph:
        """Down to all leaves. Mostly those are the parameters, and the Jacobian has the same graph."""
        if (key := tuple(edges)) not in self._graphs:
            self._graphs[key] = Graph(edges, [*self.parameters.values(), *self._other_leaves])
        return self._graphs[key]

    @torch.no_grad()
    def _proof(self, batch: Batch) -> Plan:
        """The plan for independent samples, on the graph that the labels are for."""
        if not self._other_leaves:
            return self._jacobian(batch.owners, batch, True).plan
        graph = self._graph_of(list(batch.owners))
        graph.check_intact()
        inputs = [None for leaf in self._other_leaves if ENTRIES in self.leaves[leaf][0].metadata]
        data = batch.labeller.of_graph(graph).data(batch.rows) - graph.wiring.target_positions
        return plan_for(graph, list(batch.owners.values()), inputs, data, True)

    @functools.cached_property
    @torch.no_grad()
    def _at_outputs(self) -> Batch:
        batch = self._find_samples()
        if not (self._heads and batch.owners):
            return batch
        found = owners_of_heads(self._heads, batch.owners, batch.labeller)
        if None in found.values():
            if not self.is_for_curvature_alone:
                raise batch.doubt or mixed_rows()
            found = {edge: SampleIndex.along(layout_of(edge).shape, 0) for edge in found}
        known = batch.owners | found
        owners = {edge: each for edge in self.outputs if (each := known.get(edge))}
        return self._moved(batch, rows.joined(owners) if self.is_for_curvature_alone else owners)

    def _find_samples(self) -> Batch:
        if any(call.is_split for call in self.calls):
            raise UnsupportedError(
                "nn.DataParallel splits the batch over copies of the model, whose gradients reach the parameters only "
                "as a sum. Start the script with torchrun, which makes Trainer and Lightning use "
                "DistributedDataParallel, or show it one GPU with CUDA_VISIBLE_DEVICES."
            )
        stated = {edge: rows.stated_owners(edge, mark) for edge, mark in self._returned.items()}
        sources = [argument.source for call in self.calls for argument in call.arguments]
        batch = Search(stated, sources, self._graph_of, None if self.is_for_curvature_alone else self._proof).find()
        owners = rows.with_common_size(batch.owners)
        if self.is_for_curvature_alone:
            return batch._replace(owners=rows.joined(owners))
        batch.labeller.reads_loss = batch.is_followed and not batch.doubt
        for edge, each in owners.items():
            if (mark := self._returned[edge]).call.results and mark.position is not None:
                batch.labeller.assume(mark.call.results[mark.position], each)
        followed = {edge: each for edge, each in owners.items() if stated[edge] or self._is_data(edge, batch)}
        if len(followed) < len(owners) and self.coupling_above(owners):  # no copies for the samples after all
            owners = followed
        return batch._replace(owners=owners)

    def _is_data(self, edge: Edge, batch: Batch) -> bool:
        graph = self._graph_of(outputs := list(self._returned))
        return bool(batch.doubt) or graph.wiring.roots[outputs.index(edge)] in batch.labeller.of_graph(graph).labels

    def coupling_above(self, owners: dict[Edge, SampleIndex]) -> str | None:
        """`Terms.coupling`, for the part of the loss above these tensors."""
        if batch_size(list(owners.values())) <= 1:
            return None
        return Terms(self._above(owners).graph, self.grads, owners, Labeller()).coupling

    # ---- cut ----

    def read_by_the_loss(self) -> dict[str, Edge]:
        """The parameters that the scalar reaches past the outputs."""
        return self._parameters_among(self.loss_nodes)

    def _parameters_among(self, nodes: Iterable[Node]) -> dict[str, Edge]:
        leaves = leaves_among(nodes)
        return {name: leaves[p] for name, p in self.parameters.items() if p in leaves} if leaves else {}

    def _cut_above(self, owners: dict[Edge, SampleIndex], labeller: Labeller, shared: Iterable[Edge]) -> Cut | None:
        if not (parameters := self._parameters_among([*self.loss_nodes, *walk(node for node, _ in shared)])):
            return None
        others = [self.leaves[leaf] for leaf in self._other_leaves]
        return Cut(self.roots, owners, parameters, others, self.penalties, labeller)

    @functools.cached_property
    def _cut(self) -> Cut | None:
        batch = self._at_outputs
        batch_size(list(batch.owners.values()), may_be_empty=True)
        return self._cut_above(batch.owners, batch.labeller, self.outputs.keys() - batch.owners.keys())

    @functools.cached_property
    def _batch(self) -> Batch:
        batch, cut = self._at_outputs, self._cut
        if not (cut and cut.owners) or self.is_for_curvature_alone:
            return batch
        owners = batch.owners | cut.owners
        is_read = self._above(owners).graph.targets
        return self._moved(batch, {edge: each for (edge, each), step in zip(owners.items(), is_read) if step})

    def _moved(self, batch: Batch, owners: dict[Edge, SampleIndex]) -> Batch:
        """The same samples, at tensors that were computed from the outputs."""
        labels = batch.labeller.of_graph(graph := self._graph_of(list(owners))).labels
        mixers = [batch.mixer, *(labels[root].mixer for root in graph.wiring.roots if root in labels)]
        return batch._replace(owners=owners, is_proven=False, mixer=max(filter(None, mixers), default=None))

    @functools.cached_property
    def owners(self) -> dict[Edge, SampleIndex]:
        """The values that end the samples' own computation: the outputs, unless the loss reads a parameter too."""
        return self._batch.owners

    @functools.cached_property
    def samples(self) -> int:
        return batch_size(list(self.owners.values()))

    @property
    def is_empty(self) -> bool:
        """Whether the batch has no sample."""
        stated = (rows.stated_owners(edge, mark) for edge, mark in self._returned.items())
        return bool(self.outputs) and all(owners and not owners.samples for owners in stated)

    @property
    def is_followed(self) -> bool:
        """Whether the samples are the rows of the model's input, and `owners` is known to say where they are."""
        return bool(self.outputs) and self._batch.is_followed and not self._batch.doubt

    @functools.cached_property
    def penalties(self) -> list[Edge]:
        """The terms that `penalty` has marked."""
        marked = (node for node in self.loss_nodes if PENALTY in node.metadata)
        return [(node, output) for node in marked for output in range(len(_torch.layouts(node)))]

    @property
    def has_penalty(self) -> bool:
        """Whether some term belongs to no sample."""
        return bool(self.penalties or (self._cut and self._cut.has_penalty))

    @property
    def has_penalty_on_data(self) -> bool:
        """Whether a marked term was computed from the batch, so that autograd adds its gradient to the samples'."""
        below = walk(node for node, _ in self.penalties)
        return any(ENTRIES in node.metadata or OUTPUTS in node.metadata for node in below)

    @property
    def penalized(self) -> set[Tensor]:
        """The parameters under a weight penalty, once `require_outputs` has passed."""
        return {self.parameters[name] for name in self.read_by_the_loss()}

    # ---- refuse ----

    def check(self) -> None:
        """Raise unless the outputs have one batch size, and the loss can be differentiated."""
        _ = self.samples
        self._loss.graph.check_intact()

    def require_samples(self, for_gradients: bool = True) -> None:
        """Raise unless each sample's gradient is known: that of the loss, through its own row of the input alone."""
        if self.is_for_curvature_alone:
            return self.require_outputs()
        if (cut := self._cut) and (bypass := cut.lost or cut.doubtful or (cut.linear if for_gradients else None)):
            raise bypass.unattributable()
        require_followed(self._batch, lambda: self._proof(self._batch))
        if len(self._returned) > 1 and not self._stated:
            rows.require_same_samples(self._returned, self.samples, lambda: self._above(self._returned).graph)
        return None

    def require_own_losses(self) -> None:
        """Raise unless no sample can change the gradient of another, as far as the forward pass shows."""
        self.require_samples()
        if mixer := self._batch.mixer or self.terms.mixer:
            raise mixed_outside(mixer)
        in_models = [escape for call in self.calls for escape in call.escapes]
        in_the_loss = [escape for each in (*self._alive, *self.grads) for escape in escapes_behind(each)]
        require_seen(self._batch.labeller, in_models + in_the_loss)
        whole, outputs = self.averaging, self._at_outputs
        if self._batch is not outputs:  # a count may divide the rows below the cut, where they read a parameter
            whole = Averaging(Terms(self._above(outputs.owners).graph, self.grads, outputs.owners, outputs.labeller))
        require_plain_sum(self.models[0], self.averaging, whole)

    def require_outputs(self) -> None:
        """Raise unless each output has samples, and all that depends on the data passes through them."""
        if shared := [edge for edge in self.outputs if edge not in self._at_outputs.owners]:
            raise BatchError(
                f"The model's output of shape {list(layout_of(shared[0]).shape)} has no row for each sample, which "
                "curvature needs. If all samples share it, return it expanded, as in std.expand_as(mean). If not, pass "
                "it through backjac.per_sample."
            )
        self._refuse_bypass(self._cut)

    def require_seen_through(self, edges: Sequence[Edge]) -> None:
        """Raise unless all that depends on the data passes through these tensors, as their GGN takes for granted."""
        self._refuse_bypass(self._cut_above(dict.fromkeys(edges, SampleIndex(1, 1)), Labeller(), ()))

    def _refuse_bypass(self, cut: Cut | None) -> None:
        if cut and cut.with_data:
            raise cut.with_data.without_curvature()
        if self.has_penalty_on_data:
            raise UnattributableError(
                "A term that was marked with backjac.penalty depends on the batch, so its curvature would be left "
                "out. Remove the mark, or backpropagate the term on its own."
            )

    # ---- differentiate ----

    def _above(self, edges: Collection[Edge]) -> Linearization:
        return Linearization(self.roots, list(edges), stop={*edges, *self.penalties})

    @functools.cached_property
    def _loss(self) -> Linearization:
        return self._above(self.owners)

    @functools.cached_property
    def terms(self) -> Terms:
        """How the scalar is added up."""
        return Terms(self._loss.graph, self.grads, self.owners, self._batch.labeller)

    @functools.cached_property
    def averaging(self) -> Averaging:
        """Whether it divides by a count of the batch."""
        return Averaging(self.terms)

    def gradients(self, edges: Sequence[Edge], stop: Collection[Edge] = (), total: bool = False) -> list[Tensor | None]:
        """``[1, *shape]`` each: the derivatives of the loss by these tensors. Differentiable in grad mode.

        They are partial ones. With ``total``, they include the paths from one of the tensors to another.
        """
        stop = set(stop) - set(edges) if total else {*edges, *stop}
        linear = Linearization(self.roots, edges, {*stop, *self.penalties}, plain=torch.is_grad_enabled(), rules=False)
        return linear.vjp([grad[None] for grad in self.grads])

    def jacobian(self, independent: bool = True, at: dict[Edge, SampleIndex] | None = None) -> SampleJacobian:
        """Of the `owners`, or of the tensors ``at``, by the parameters. Differentiable in grad mode."""
        return self._jacobian(self.owners if at is None else at, self._batch, independent)

    @functools.cached_property
    def _jacobians(self) -> dict[Hashable, SampleJacobian]:
        return {}

    def _jacobian(self, at: dict[Edge, SampleIndex], batch: Batch, independent: bool) -> SampleJacobian:
        plain = torch.is_grad_enabled()
        orders = [(each.samples, each.inner, id(each.ids)) for each in at.values()]
        if (key := (*at, *orders, independent, plain)) not in self._jacobians:
            self._jacobians[key] = SampleJacobian(
                list(at.items()),
                self.parameters,
                independent=independent,
                plain=plain,
                graph=None if plain or self._other_leaves else self._graph_of(list(at)),
                data=lambda graph: set() if batch.is_proven else batch.labeller.of_graph(graph).data(batch.rows),
            )
        return self._jacobians[key]
