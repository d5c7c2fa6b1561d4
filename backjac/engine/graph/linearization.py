"""Jacobian products of a forward pass that has already run, with no notion of samples."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence

from torch import Tensor

from backjac import _torch
from backjac._memory import working_bytes
from backjac._torch import Edge
from backjac.engine.graph.hidden_curvature import require_visible_curvature
from backjac.engine.graph.steps import Graph, Step
from backjac.engine.graph.structure import Place
from backjac.engine.graph.sweep import Operations, Sweep, may_call_nodes, served_by_node
from backjac.engine.graph.transposed import Transposed
from backjac.engine.ops import FusedCtcLoss, Registered, Stacks, unbroadcast
from backjac.errors import UnsupportedError


def as_edges(tensors: Sequence[Tensor | Edge | None]) -> list[Edge]:
    """The graph edge of each tensor. None, or a tensor that does not require grad, gets ``(None, 0)``."""
    edges = (t if not isinstance(t, Tensor) else _torch.edge_of(t) if t.requires_grad else None for t in tensors)
    return [edge or (None, 0) for edge in edges]


def columns_per_chunk(graph: Graph) -> int:
    """How many columns to sweep at once, so that the stack of the largest activation fills one chunk of memory."""
    largest = graph.trace.sizes.largest
    return min((working_bytes(device) // size or 1 for device, size in largest.items()), default=1)


class Linearization:
    """J = d outputs / d inputs, applied to stacks of V vectors any number of times: a `Sweep` with nothing shared.

    The graph is left as it was, and so is every ``.grad``. With grad mode on, the products can be differentiated
    again; use one object in one grad mode only, since it caches. Results may be views of the stacks passed in.

    Args:
        outputs: The tensors to differentiate. None stands for a constant.
        inputs: Leaves or intermediate tensors.
        stop: Tensors to treat as constants or, if they are inputs, as independent variables.
        plain: Write out fused operations. Needed for `jvp`, and for products that will be differentiated.
        rules: Whether to use the derivative classes. Autograd's own nodes leave a leaner graph to differentiate.
    """

    def __init__(
        self,
        outputs: Sequence[Tensor | Edge | None],
        inputs: Sequence[Tensor | Edge],
        stop: Collection[Edge] = (),
        plain: bool = False,
        rules: bool = True,
    ) -> None:
        self._outputs = outputs  # the node of a custom function lives only as long as its output
        self.graph = Graph(as_edges(outputs), inputs, stop, plain, rules)
        self.operations = Operations(self.graph.trace, rules)
        self._transposes: dict[Step, Transposed] = {}

    def vjp(self, stacks: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Jᵀ u: from ``[V, *output.shape]`` per output to ``[V, *input.shape]`` per input. None stands for zeros."""
        wiring, trace = self.graph.wiring, self.graph.trace
        is_single = all(stack is None or stack.shape[0] == 1 for stack in stacks) and may_call_nodes(self.graph)
        by_node = self._served_by_node if is_single else ()
        sweep = Sweep(self.operations, wiring.operands, wiring.target_positions, by_node)
        for root, stack in zip(wiring.roots, stacks, strict=True):
            if root and stack is not None:
                stack = unbroadcast(stack, trace.sizes.layouts[root[0]][root[1]])
                sweep.add(root, stack[0] if is_single else stack)
        reached = sweep.run(range(len(trace.nodes)))
        found = {position: arrived[0][None] if is_single else arrived[0] for position, arrived in reached}
        return list(map(found.get, wiring.targets))  # type: ignore[arg-type]

    @functools.cached_property
    def _served_by_node(self) -> list[bool]:
        return served_by_node(self.graph.trace, self.graph.wiring.operands)

    def jvp(self, stacks: Sequence[Tensor | None]) -> list[Tensor | None]:
        """J v: from ``[V, *input.shape]`` per input to ``[V, *output.shape]`` per output. None stands for zeros."""
        wiring, layouts = self.graph.wiring, self.graph.trace.sizes.layouts
        known: list[Stacks] = [{} for _ in wiring.types]
        for target, stack in zip(wiring.targets, stacks, strict=True):
            if target is not None and stack is not None:
                _add(known, (target, 0), unbroadcast(stack, layouts[target][0]))
        for step, operands, spent in self._forward_order:
            arrived = {slot: known[at][output] for slot, (at, output) in operands.items() if output in known[at]}
            if arrived:
                for output, stack in self._jvp_step(step, arrived).items():
                    _add(known, (step.position, output), stack)
            for position in spent:
                known[position] = {}
        return [known[root[0]].get(root[1]) if root else None for root in wiring.roots]

    @functools.cached_property
    def _forward_order(self) -> list[tuple[Step, dict[int, Place], set[int]]]:
        """The steps with operands, from the inputs up. Each comes with its operands, and the steps it uses last."""
        needed, order = {root[0] for root in self.graph.wiring.roots if root}, []
        for step, operands in zip(self.graph.steps, self.graph.wiring.operands):
            if operands:
                spent = {position for position, _ in operands.values()} - needed
                needed |= spent
                order.append((step, operands, spent))
        return order[::-1]

    def _jvp_step(self, step: Step, stacks: Stacks) -> Stacks:
        results = self.operations[step.position].jvp(stacks)
        if results is not None:
            return results
        if step not in self._transposes:
            self._transposes[step] = Transposed(step, Linearization)
        return self._transposes[step].jvp(stacks)


def _add(pending: list[Stacks], source: Place, stack: Tensor) -> None:
    stacks, output = pending[source[0]], source[1]
    stacks[output] = stacks[output] + stack if output in stacks else stack


def require_differentiable(graph: Graph) -> None:
    """Raise if the backward pass of a step hides from autograd, which would take it for a constant."""
    for step in graph.steps:
        if step.op is FusedCtcLoss:
            raise UnsupportedError(
                f"This needs the second derivative of {step.describe()}, which PyTorch lacks for ctc_loss. Ask for a "
                "first-order quantity, or write that operation in plain ones."
            )
        if _torch.is_custom(step.node) and not (step.op.identity or step.op.reshapes or step.op is Registered):
            Transposed(step, Linearization)  # raises unless the backward is differentiable
            require_visible_curvature(step)
