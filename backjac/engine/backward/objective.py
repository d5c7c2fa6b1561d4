"""The scalar of a backward pass, split at the model's outputs into a loss above and a model below."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor, nn

from backjac.engine import _torch
from backjac.engine._torch import Edge, Node
from backjac.engine.backward.penalties import check_penalties
from backjac.engine.graph.linearization import Linearization
from backjac.engine.graph.steps import walk
from backjac.engine.hooks import OUTPUTS, Call, Output
from backjac.engine.samples.jacobian import SampleJacobian, batch_size
from backjac.engine.samples.sample_index import SampleIndex
from backjac.errors import BatchError, UnsupportedError


class Objective:
    """``sum(root * grad)`` over the roots of a backward pass.

    Args:
        roots: What is backpropagated.
        grads: What it is seeded with.
        only: The leaves that the pass is restricted to, if it is.
        accepts: Which recorded modules count as models.

    Attributes:
        outputs: The outputs of outermost extended modules that the loss reads. Empty if there are none.
        loss_nodes: The nodes above them.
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
        self.outputs: dict[Edge, SampleIndex | None] = {}
        self.loss_nodes: dict[Node, None] = {}
        self._jacobians: dict[tuple[tuple[Edge, ...], bool, bool], SampleJacobian] = {}
        edges = list(self.roots)
        for node, index in edges:
            marks = [mark for mark in self._marks(node) if mark.index == index]
            if marks:
                self.outputs[node, index] = marks[-1].owners
            elif node not in self.loss_nodes:
                self.loss_nodes[node] = None
                edges += (edge for edge in node.next_functions if edge[0] is not None)

    def afresh(self) -> Objective:
        """The same scalar with nothing cached, so that keeping it keeps no module alive."""
        return Objective(self._alive, self.grads, self._only, self._accepts)

    def _marks(self, node: Node) -> list[Output]:
        marks: list[Output] = node.metadata.get(OUTPUTS, [])
        return [
            m
            for m in marks
            if m.call.is_outermost and (module := m.call.module()) is not None and self._accepts(module)
        ]

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """The whole graph."""
        return list(walk(node for node, _ in self.roots))

    @functools.cached_property
    def leaves(self) -> dict[Tensor, Edge]:
        return {node.variable: (node, 0) for node in self.nodes if _torch.kind_of(node) == "AccumulateGrad"}

    @functools.cached_property
    def calls(self) -> list[Call]:
        """The calls of extended modules that made the graph, the earliest first."""
        return list(dict.fromkeys(mark.call.top for node in reversed(self.nodes) for mark in self._marks(node)))

    @functools.cached_property
    def models(self) -> list[nn.Module]:
        return list(dict.fromkeys(module for call in self.calls if (module := call.module()) is not None))

    @functools.cached_property
    def parameters(self) -> dict[str, Tensor]:
        """The models' trainable parameters, each once."""
        named: dict[Tensor, str] = {}
        for index, model in enumerate(self.models):
            refuse_sharded(model)
            for name, parameter in model.named_parameters():
                if parameter.requires_grad and (self._only is None or parameter in self._only):
                    named.setdefault(parameter, f"{type(model).__name__}#{index}.{name}" if index else name)
        return {name: parameter for parameter, name in named.items()}

    @functools.cached_property
    def owners(self) -> dict[Edge, SampleIndex]:
        """`outputs`, once each is known to have a sample axis."""
        owners = {edge: each for edge, each in self.outputs.items() if each is not None}
        if len(owners) < len(self.outputs):
            raise BatchError("An output of the model has no axis batch_dim. Pass extend the axis that counts samples.")
        return _unfolded(owners, {len(x) for x in self._inputs if x.dim() and not x.is_nested})

    @functools.cached_property
    def samples(self) -> int:
        return batch_size(list(self.owners.values()))

    @functools.cached_property
    def batch(self) -> list[Tensor]:
        return batch_among(self._inputs, self.samples)

    @property
    def _inputs(self) -> list[Tensor]:
        return [tensor for call in self.calls for ref in call.inputs if (tensor := ref()) is not None]

    @functools.cached_property
    def penalized(self) -> set[Tensor]:
        """The parameters under a weight penalty. Raises if a term bypasses the outputs and depends on the data."""
        edges = {name: self.leaves.get(parameter) for name, parameter in self.parameters.items()}
        reached = {name: edge for name, edge in edges.items() if edge and edge[0] in self.loss_nodes}
        if reached:
            check_penalties(self.roots, list(self.outputs), reached, self.batch, self.samples)
        return {self.parameters[name] for name in reached}

    def check(self) -> None:
        """Raise unless every term that depends on the data passes through outputs with one batch size."""
        _ = self.samples, self.penalized
        self._loss.graph.check_intact()

    @functools.cached_property
    def _loss(self) -> Linearization:
        return Linearization(self.roots, list(self.outputs), stop=self.outputs)

    @property
    def averages(self) -> bool:
        """Whether the loss divides by the size of the batch, as far as its operations tell."""
        scalars = [step for step in self._loss.graph.steps if step.layouts[0].shape.numel() == 1]
        divisors = [_torch.option(step.node, "other", None) for step in scalars if step.kind == "Div"]
        if any(step.kind == "Mean" or _torch.option(step.node, "reduction", None) == _torch.MEAN for step in scalars):
            return True
        return any(divisor == self.samples > 1 for divisor in divisors if not getattr(divisor, "is_meta", False))

    def gradients(self, edges: Sequence[Edge], stop: Collection[Edge] = ()) -> list[Tensor | None]:
        """``[1, *shape]`` each: the partial derivatives by these tensors of the loss. Differentiable in grad mode."""
        linear = Linearization(self.roots, edges, {*edges, *stop}, plain=torch.is_grad_enabled(), rules=False)
        return linear.vjp([grad[None] for grad in self.grads])

    def jacobian(self, independent: bool = True, at: dict[Edge, SampleIndex] | None = None) -> SampleJacobian:
        """Of the outputs, or of the tensors ``at``, by the parameters. Differentiable in grad mode."""
        at = self.owners if at is None else at
        key = tuple(at), independent, torch.is_grad_enabled()
        if key not in self._jacobians:
            self._jacobians[key] = SampleJacobian(
                list(at.items()), self.parameters, (), self.batch, independent, plain=torch.is_grad_enabled()
            )
        return self._jacobians[key]


def _unfolded(owners: dict[Edge, SampleIndex], lengths: Collection[int]) -> dict[Edge, SampleIndex]:
    """Give outputs with several rows for each sample, as a router's logits have, to those samples.

    Only if the ``lengths`` of the inputs tell the samples from the rows, and the other outputs were computed from
    these, so that the plan checks which rows are whose.
    """
    samples = min((each.samples for each in owners.values()), default=0)
    folded = {edge: each for edge, each in owners.items() if each.samples not in lengths}
    if not samples or samples not in lengths or not folded:
        return owners
    sources = walk(node for (node, _), each in owners.items() if each.samples == samples)
    below = {edge for node in sources for edge in node.next_functions}
    return owners | {
        edge: SampleIndex(samples, each.inner * each.samples // samples)
        for edge, each in folded.items()
        if edge in below and each.samples % samples == 0
    }


def batch_among(inputs: Sequence[Tensor], samples: int) -> list[Tensor]:
    """The inputs that hold data for each sample. A vector of integers may be positions, which all samples share."""
    dense = [x for x in inputs if x.layout == torch.strided and not x.is_nested]
    return [x for x in dense if x.dim() > (not x.is_floating_point()) and len(x) == samples]


def refuse_sharded(model: nn.Module) -> None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        for name, part in [*model.named_modules(), *model.named_parameters()]:
            packages = ("torch.distributed.fsdp", "torch.distributed.tensor")
            if any(cls.__module__.startswith(packages) for cls in type(part).__mro__) or _torch.is_flattened(part):
                raise UnsupportedError(
                    f"'{name or type(model).__name__}' is sharded (FSDP or DTensor), and per-sample quantities need "
                    "whole parameters. Use DistributedDataParallel."
                )
