"""The scalar of a backward pass, split at the model's outputs into a loss above and a model below."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence

import torch
from torch import Tensor, nn

from backjac import _torch
from backjac._torch import Edge, Node
from backjac._torch.fsdp import refuse_sharded
from backjac._torch.runtime import named_parameters
from backjac.engine.backward import outputs as rows
from backjac.engine.backward.outputs import batch_among
from backjac.engine.backward.penalties import bypasses, check_penalties
from backjac.engine.backward.terms import Summands, couples_samples
from backjac.engine.graph.linearization import Linearization
from backjac.engine.graph.trace import walk
from backjac.engine.hooks import recorded_models
from backjac.engine.marks import LOSS, OUTPUTS, Call, Output, Statement, marks_on, statements
from backjac.engine.samples.jacobian import SampleJacobian, batch_size
from backjac.engine.samples.sample_index import SampleIndex
from backjac.errors import AmbiguityWarning, BatchError, CoupledSamplesError


class Objective:
    """``sum(root * grad)`` over the roots of a backward pass.

    Args:
        roots: What is backpropagated.
        grads: What it is seeded with.
        only: The leaves that the pass is restricted to, if it is.
        accepts: Which recorded modules count as models.

    Attributes:
        outputs: What the loss reads of the tensors that were stated, or returned by outermost extended modules.
            Empty if there are none.
        marks: The mark of each output.
        loss_nodes: The nodes above the outputs.
    """

    def __init__(
        self,
        roots: Sequence[Tensor | torch.autograd.graph.GradientEdge],
        grads: Sequence[Tensor],
        only: Collection[Tensor] | None = None,
        accepts: Callable[[nn.Module], bool] = lambda _: True,
    ) -> None:
        self._alive, self._only, self._accepts = roots, only, accepts
        self.roots, self.grads = [_torch.edge_of(root) for root in roots], list(grads)
        self._jacobians: dict[tuple[tuple[Edge, ...], bool, bool], SampleJacobian] = {}
        self._stated = rows.following_a_statement(self.nodes) if len(statements) else set()
        self._for_curvature_alone = self._through_losses = False
        self.marks, self.loss_nodes = self._find_outputs()
        if not self.marks:  # the model may return its loss beside outputs that the loss was not computed from
            self._through_losses = True
            self.marks, self.loss_nodes = self._find_outputs()
        if self._stated and not self.models:  # the statement is about a model that is not accepted
            self.marks = {}
        for (node, _), mark in list(self.marks.items()) if self._stated else ():
            source = node.next_functions[0]  # the loss may also read the very tensor that was stated
            if isinstance(mark.call, Statement) and mark.position is not None and source in self.marks:
                self.marks[source] = self.marks[source] if source[0] in self._stated else mark._replace(index=source[1])
        found = {edge: rows.owners_of(edge, mark) for edge, mark in self.marks.items()}
        self.outputs = {edge: None if isinstance(each, str) else each for edge, each in found.items()}

    def _find_outputs(self) -> tuple[dict[Edge, Output], dict[Node, None]]:
        found: dict[Edge, Output] = {}
        above: dict[Node, None] = {}
        edges = list(self.roots)
        for node, index in edges:
            if marks := [mark for mark in self._marks(node) if mark.index == index]:
                found[node, index] = marks[-1]
            elif node not in above:
                above[node] = None
                edges += (edge for edge in node.next_functions if edge[0] is not None)
        return found, above

    def _marks(self, node: Node) -> list[Output]:
        if node in self._stated:  # what follows a statement is the loss, whichever module returned it
            return rows.stated_marks(node)
        outermost = (mark for mark in marks_on(node) if mark.call.is_outermost(self._through_losses))
        return [mark for mark in outermost if self._is_accepted(mark.call)]

    def _is_accepted(self, call: Call) -> bool:
        return (module := call.module()) is not None and self._accepts(module)

    def afresh(self) -> Objective:
        """The same scalar with nothing cached, so that keeping it keeps no module alive."""
        fresh = Objective(self._alive, self.grads, self._only, self._accepts)
        for cached in ("calls", "models", "_called_parameters"):
            vars(fresh).pop(cached, None)
        return fresh

    def join_batches(self) -> None:
        """Let outputs of differing batch sizes be one batch, as suits an optimizer's curvature. Call it first.

        A parameter beside the modules that were called is then left out with a warning, if the loss reads it.
        """
        self._for_curvature_alone = True

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """The whole graph."""
        return list(walk(node for node, _ in self.roots))

    @functools.cached_property
    def leaves(self) -> dict[Tensor, Edge]:
        return _leaves_among(self.nodes)

    @functools.cached_property
    def calls(self) -> list[Call]:
        """The calls of extended modules, and of `per_sample`, that made the graph, the earliest first."""
        calls = [mark.call.top for mark in self.marks.values()]
        if self._stated:  # the graph of an input gradient may hold none but the marks of inner layers
            tops = (mark.call.top for node in self.nodes for mark in marks_on(node))
            calls += filter(self._is_accepted, tops)
        elif any(call.continues for call in calls):
            calls += (mark.call.top for node in self.nodes for mark in self._marks(node))
        return list(dict.fromkeys(reversed(calls)))

    @functools.cached_property
    def models(self) -> list[nn.Module]:
        """The extended modules that were called, or whose parameters are in the graph though they were not."""
        called = list(self._called_parameters)
        known = {id(parameter) for named in self._called_parameters.values() for parameter in named.values()}
        strays = {leaf: None for leaf in self.leaves if id(leaf) not in known and isinstance(leaf, nn.Parameter)}
        if not strays or not self.marks:
            return called
        losses = {mark.call.module() for node in self.loss_nodes if (mark := node.metadata.get(LOSS))}
        candidates = (model for model in recorded_models() if model not in losses and self._accepts(model))
        holders = [model for model in candidates if any(parameter in strays for parameter in model.parameters())]
        if self._for_curvature_alone and self._warns_of_strays(holders, strays):
            return called
        parts = {part for model in holders for part in model.modules() if part is not model}
        models = [model for model in dict.fromkeys(holders + called) if model not in parts]
        if not models and isinstance(statement := next(iter(self.marks.values())).call, Statement):
            statement.stand_in = nn.ParameterList(strays)
            return [statement.stand_in] if self._accepts(statement.stand_in) else []
        return models

    def _warns_of_strays(self, holders: Sequence[nn.Module], strays: Collection[Tensor]) -> bool:
        """An optimizer can go on without the curvature of a parameter that only the loss reads, as a ``log_std``."""
        leaves = _leaves_among(self.loss_nodes)
        named = (pair for model in holders for pair in model.named_parameters())
        read = {name: leaves[p] for name, p in named if p in strays and p in leaves}
        for bypass in bypasses(self.roots, list(self.outputs), read) if read else ():
            message = (
                f"The loss reads parameter '{bypass.parameter}' past the outputs of the modules that were called, so "
                "its curvature is not measured. Use it in the model's forward, and call the model as model(x)."
            )
            warnings.warn(message, AmbiguityWarning, stacklevel=2)
            return True
        return False

    @functools.cached_property
    def _called_parameters(self) -> dict[nn.Module, dict[str, Tensor]]:
        modules = dict.fromkeys(call.module() for call in self.calls)
        return {module: named_parameters(module) for module in modules if module is not None}

    @functools.cached_property
    def parameters(self) -> dict[str, Tensor]:
        """The models' trainable parameters, each once."""
        named: dict[Tensor, str] = {}
        for index, model in enumerate(self.models):
            refuse_sharded(model)
            for name, parameter in (self._called_parameters.get(model) or named_parameters(model)).items():
                if parameter.requires_grad and (self._only is None or parameter in self._only):
                    named.setdefault(parameter, f"{type(model).__name__}#{index}.{name}" if index else name)
        return {name: parameter for parameter, name in named.items()}

    @functools.cached_property
    def owners(self) -> dict[Edge, SampleIndex]:
        """`outputs`, once each is known to have samples."""
        owners = {edge: each for edge, each in self.outputs.items() if each is not None}
        for edge in self.outputs.keys() - owners.keys():
            raise BatchError(
                f"{rows.owners_of(edge, self.marks[edge])}. Pass extend the axis that counts the samples as batch_dim, "
                "or state them with backjac.per_sample."
            )
        if len({each.samples for each in owners.values()}) > 1 and not self._stated:
            owners = rows.unfolded(owners, {length for call in self.calls for length in call.lengths})
        owners = rows.with_common_size(owners) if owners else owners
        return rows.joined(owners) if self._for_curvature_alone else owners

    @functools.cached_property
    def samples(self) -> int:
        return batch_size(list(self.owners.values()))

    @functools.cached_property
    def batch(self) -> list[Tensor]:
        """The inputs that hold the samples' data, as evidence of what derives from the batch."""
        inputs = [tensor for call in self.calls for ref in call.inputs if (tensor := ref()) is not None]
        return batch_among(inputs, *self._batch_sizes)

    @property
    def _is_regrouped(self) -> bool:
        """Whether the samples may be other than the rows of the model's input."""
        return bool(self._stated) or any(each.ids is not None for each in self.owners.values())

    @property
    def _batch_sizes(self) -> list[int]:
        calls = [call for call in self.calls if not call.continues] if self._is_regrouped else []
        lengths = [length for call in calls for length in call.lengths[:1]]
        # An input with one row is shared by the samples, unless they are all packed into it.
        return [self.samples, *([length for length in lengths if length > 1] or lengths)]

    @functools.cached_property
    def penalized(self) -> set[Tensor]:
        """The parameters under a weight penalty. Raises if a term bypasses the outputs and depends on the data."""
        if reached := self.read_by_the_loss():
            check_penalties(self.roots, list(self.outputs), reached, self.batch, self._batch_sizes)
        return {self.parameters[name] for name in reached}

    def read_by_the_loss(self) -> dict[str, Edge]:
        """The parameters that the scalar reaches past the outputs."""
        leaves = _leaves_among(self.loss_nodes)
        return {name: leaves[p] for name, p in self.parameters.items() if p in leaves} if leaves else {}

    def check(self) -> None:
        """Raise unless every term that depends on the data passes through outputs with one batch size."""
        _ = self.samples, self.penalized
        self._loss.graph.check_intact()
        if not self._for_curvature_alone:
            rows.warn_of_doubtful_rows(self.marks, self.samples, lambda: self.couples_samples)

    @functools.cached_property
    def _loss(self) -> Linearization:
        return Linearization(self.roots, list(self.outputs), stop=self.outputs)

    @property
    def summands(self) -> Summands:
        """How the scalar is added up."""
        return Summands(self._loss.graph, self.grads)

    @property
    def averages(self) -> bool:
        """Whether the loss divides by a count of samples or tokens, as far as its operations tell."""
        return self.summands.averages(self.samples)

    @functools.cached_property
    def couples_samples(self) -> bool:
        """Whether one sample's gradient depends on the outputs of others, as under a contrastive loss."""
        return self.samples > 1 and couples_samples(self._loss.graph, self.owners)

    def gradients(self, edges: Sequence[Edge], stop: Collection[Edge] = (), total: bool = False) -> list[Tensor | None]:
        """``[1, *shape]`` each: the derivatives of the loss by these tensors. Differentiable in grad mode.

        They are partial ones. With ``total``, they include the paths from one of the tensors to another.
        """
        stop = set(stop) - set(edges) if total else {*edges, *stop}
        linear = Linearization(self.roots, edges, stop, plain=torch.is_grad_enabled(), rules=False)
        return linear.vjp([grad[None] for grad in self.grads])

    def jacobian(self, independent: bool = True, at: dict[Edge, SampleIndex] | None = None) -> SampleJacobian:
        """Of the outputs, or of the tensors ``at``, by the parameters. Differentiable in grad mode."""
        at = self.owners if at is None else at
        key = tuple(at), independent, torch.is_grad_enabled()
        if key not in self._jacobians:
            plain = torch.is_grad_enabled()
            jacobian = SampleJacobian(list(at.items()), self.parameters, (), self.batch, independent, plain=plain)
            if independent and self._stated and self.samples > 1:
                _refuse_shared_outputs(jacobian)
            self._jacobians[key] = jacobian
        return self._jacobians[key]


def _leaves_among(nodes: Iterable[Node]) -> dict[Tensor, Edge]:
    leaves: list[Node] = [node for node in nodes if type(node) is _torch.AccumulateGrad]
    return {node.variable: (node, 0) for node in leaves}


def _took_a_batch(call: Call) -> bool:
    inputs = [tensor for ref in call.inputs if (tensor := ref()) is not None]
    return any(batch_among(inputs, length) for length in call.lengths[:1] if length > 1)


def _refuse_shared_outputs(jacobian: SampleJacobian) -> None:
    """What a model computed from a batch must not serve several stated samples. Beside that, it may return a weight."""
    plan = jacobian.plan
    owned = [(mark, owners) for step, owners in plan.owners.items() for mark in step.node.metadata.get(OUTPUTS, ())]
    plan.refuse_shared_rows([own[mark.index] for mark, own in owned if mark.index in own and _took_a_batch(mark.call)])
    separate = {mark.call for mark, _ in owned}
    for step in plan.origins:
        for mark in step.node.metadata.get(OUTPUTS, ()):
            if mark.call not in separate and _took_a_batch(mark.call):
                raise CoupledSamplesError(
                    f"The samples stated with per_sample depend on each other: several of them read the same entries "
                    f"of {step.describe()}. Give rows that read each other one id, or detach what they share."
                )
