"""Tracing the scalar of a backward pass down to the outputs of models, and to their parameters."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from backjac import _torch
from backjac._torch import Edge, Node
from backjac._torch.fsdp import refuse_sharded
from backjac._torch.runtime import named_parameters
from backjac.engine.backward.heads import head_under, heads_in, returned_chunks
from backjac.engine.backward.outputs import following_a_statement, stated_marks
from backjac.engine.graph.trace import walk
from backjac.engine.hooks import recorded_models
from backjac.engine.marks import LOSS, PENALTY, Call, Output, Statement, marks_on, statements


class Scalar:
    """The scalar ``Σ sum(root * grad)`` that a backward pass differentiates, and the models in its graph.

    Args:
        roots: What is backpropagated.
        grads: The gradient that each root is seeded with.
        only: The leaves that the pass is restricted to, if it is.
        accepts: Which recorded modules count as models.

    Attributes:
        outputs: The tensors that the loss reads and that were stated, or returned by outermost extended modules, each
            with its mark. Empty if there are none.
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
        self._stated = following_a_statement(self.nodes) if len(statements) else set()
        self._through_losses = False
        self._heads: dict[Edge, Output] = {}
        self._returned: dict[Edge, Output] = {}  # the outputs below the heads, at which the samples are searched
        self.outputs, self.loss_nodes = self._find_outputs(self.roots)
        if not self.outputs:  # the model may return its loss beside outputs that the loss was not computed from
            self._through_losses = True
            self.outputs, self.loss_nodes = self._find_outputs(self.roots)
        if self._stated and not self.models:  # the statement is about a model that is not accepted
            self.outputs = {}
        for (node, _), mark in list(self.outputs.items()) if self._stated else ():
            source = node.next_functions[0]  # the loss may also read the very tensor that was stated
            is_view = isinstance(mark.call, Statement) and mark.position is not None
            if is_view and source in self.outputs and source[0] not in self._stated:
                self.outputs[source] = mark._replace(index=source[1])
        self._returned = self.outputs
        self._include_heads()

    def _include_heads(self) -> None:
        """Count the logits of heads as outputs; see `heads`. Their samples follow from those of the outputs below."""
        if chunks := returned_chunks(self.outputs):
            below = [self._find_outputs([rows])[0] for rows in chunks.values()]
            if all(below):
                self._heads = {edge: self.outputs[edge] for edge in chunks}
                self._returned = {edge: mark for edge, mark in self.outputs.items() if edge not in chunks}
                self._returned.update(item for each in below for item in each.items())
        elif heads := heads_in(self.loss_nodes, self.outputs):
            outputs, above = self._find_outputs(self.roots, heads)
            if not any(head.product in above for head in filter(None, map(head_under, heads))):  # on no other way
                self.outputs = {edge: self._returned.get(edge, mark) for edge, mark in outputs.items()}
                self._heads, self.loss_nodes = heads, above

    def _find_outputs(
        self, roots: Sequence[Edge], heads: Mapping[Edge, Output] | None = None
    ) -> tuple[dict[Edge, Output], dict[Node, None]]:
        found: dict[Edge, Output] = {}
        above: dict[Node, None] = {}
        edges: list[Edge] = list(roots)
        penalized: list[Edge] = []
        for queue in edges, penalized:  # outputs that only a marked penalty reads hold none of the samples
            for node, index in queue:
                is_penalty = PENALTY in node.metadata
                if heads and queue is edges and (node, index) in heads:
                    found[node, index] = heads[node, index]
                elif not is_penalty and (marks := [mark for mark in self._marks(node) if mark.index == index]):
                    if queue is edges:
                        found[node, index] = marks[-1]
                elif node not in above:
                    above[node] = None
                    (penalized if is_penalty else queue).extend(e for e in node.next_functions if e[0] is not None)
        return found, above

    def _marks(self, node: Node) -> list[Output]:
        if node in self._stated:  # what follows a statement is the loss, whichever module returned it
            return stated_marks(node)
        outermost = (mark for mark in marks_on(node) if mark.call.is_outermost(self._through_losses))
        return [mark for mark in outermost if self._is_accepted(mark.call)]

    def _is_accepted(self, call: Call) -> bool:
        return (module := call.module()) is not None and self._accepts(module)

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """All nodes of the graph, nearest to the roots first."""
        return list(walk(node for node, _ in self.roots))

    @functools.cached_property
    def leaves(self) -> dict[Tensor, Edge]:
        return leaves_among(self.nodes)

    @functools.cached_property
    def calls(self) -> list[Call]:
        """The calls of extended modules, and of `per_sample`, that made the graph, the earliest first."""
        calls = [mark.call.top for mark in (self.outputs | self._returned).values()]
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
        if not strays or not self.outputs:
            return called
        losses = {mark.call.module() for node in self.loss_nodes if (mark := node.metadata.get(LOSS))}
        candidates = (model for model in recorded_models() if model not in losses and self._accepts(model))
        holders = [model for model in candidates if any(parameter in strays for parameter in model.parameters())]
        parts = {part for model in holders for part in model.modules() if part is not model}
        models = [model for model in dict.fromkeys(holders + called) if model not in parts]
        if not models and isinstance(statement := next(iter(self.outputs.values())).call, Statement):
            statement.stand_in = nn.ParameterList(strays)
            return [statement.stand_in] if self._accepts(statement.stand_in) else []
        return models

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


def leaves_among(nodes: Iterable[Node]) -> dict[Tensor, Edge]:
    leaves: list[Node] = [node for node in nodes if type(node) is _torch.AccumulateGrad]
    return {node.variable: (node, 0) for node in leaves}
