"""Jacobian products of a forward pass that has already run, with no notion of samples."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from torch import Tensor

from backjac import _torch
from backjac._memory import working_bytes
from backjac._torch import Edge
from backjac.engine.graph import transposed
from backjac.engine.graph.steps import Graph, Step
from backjac.engine.graph.structure import Source
from backjac.engine.ops import Op, Stacks, StepLike, choose_operation, unbroadcast


def as_edges(tensors: Sequence[Tensor | Edge | None]) -> list[Edge]:
    """None, and a tensor that does not require grad, are in no graph, and get an edge that leads nowhere."""
    edges = (t if not isinstance(t, Tensor) else _torch.edge_of(t) if t.requires_grad else None for t in tensors)
    return [edge or (None, 0) for edge in edges]


def columns_per_chunk(graph: Graph) -> int:
    """How many columns to sweep at once, so that the stack of the largest activation fills one chunk of memory."""
    sizes, heights = graph.trace.sizes, graph.wiring.heights
    if columns_per_chunk not in sizes.compiled:
        inner = [layouts for layouts, height in zip(sizes.layouts, heights) if height > 1]
        largest: dict[torch.device, int] = {}
        for shape, dtype, device in {layout for layouts in inner or sizes.layouts for layout in layouts}:
            largest[device] = max(largest.get(device, 1), shape.numel() * dtype.itemsize)
        sizes.compiled[columns_per_chunk] = largest
    largest = sizes.compiled[columns_per_chunk]
    return min((working_bytes(device) // size or 1 for device, size in largest.items()), default=1)


class Operations(dict[Step, Op]):
    """Each step's operation, made on first use and then kept, with whatever it has cached.

    The arguments are those of `choose_operation`, with ``samples`` by position.
    """

    def __init__(self, rules: bool = True, samples: Mapping[int, int] | None = None) -> None:
        super().__init__()
        self._rules, self._samples = rules, samples or {}

    def __missing__(self, step: Step) -> Op:
        self[step] = operation = self.maker(step)(step)
        return operation

    def maker(self, step: Step) -> Callable[[StepLike], Op]:
        """`choose_operation`, asked once for all steps that are alike."""
        sizes, options = step.trace.sizes, (self._rules, self._samples.get(step.position))
        key = Op, sizes.likeness[step.position], options
        return sizes.compiled.get(key) or sizes.compiled.setdefault(key, choose_operation(step, *options))  # type: ignore[no-any-return]


class Linearization:
    """J = d outputs / d inputs, applied to stacks of V vectors any number of times.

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
        self.operations = Operations(rules)
        self._targets = self.graph.wiring.target_positions
        self._transposes: dict[Step, transposed.Transposed] = {}

    def vjp(self, stacks: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Jᵀ u: from ``[V, *output.shape]`` per output to ``[V, *input.shape]`` per input. None stands for zeros."""
        wiring, trace = self.graph.wiring, self.graph.trace
        # For a single vector, nothing is quicker than autograd's own nodes. It then goes without the stack's axis.
        is_single = all(stack is None or stack.shape[0] == 1 for stack in stacks) and not (
            torch.is_grad_enabled() or _torch.in_backward() or self.graph.is_checkpointed
        )
        pending: list[Stacks] = [{} for _ in wiring.types]
        for root, stack in zip(wiring.roots, stacks, strict=True):
            if root and stack is not None:
                stack = unbroadcast(stack, trace.sizes.layouts[root[0]][root[1]])
                _add(pending, root, stack[0] if is_single else stack)
        for position, operands in enumerate(wiring.operands):
            if not (operands and (arrived := pending[position])):
                continue
            if position not in self._targets:
                pending[position] = {}
            if is_single and self._served_by_node[position]:
                outputs, inputs = trace.sizes.layouts[position], trace.sizes.input_layouts[position]
                grads = _torch.call(trace.nodes[position], list(map(arrived.get, range(len(outputs)))))
                for slot, source in operands.items():
                    if (grad := grads[slot]) is not None:
                        shape, dtype, device = inputs[slot]
                        fits = grad.shape == shape and grad.dtype is dtype and grad.device == device
                        _add(pending, source, grad if fits else unbroadcast(grad[None], inputs[slot])[0])
            else:
                arrived = {output: grad[None] for output, grad in arrived.items()} if is_single else arrived
                for slot, stack in self.operations[self.graph.steps[position]].vjp(arrived, list(operands)).items():
                    _add(pending, operands[slot], stack[0] if is_single else stack)
        found = [None if position is None else pending[position].get(0) for position in wiring.targets]
        return [None if grad is None else grad[None] for grad in found] if is_single else found

    @functools.cached_property
    def _served_by_node(self) -> list[bool]:
        """For each step, whether it is a node of PyTorch's that computes no gradient in vain."""
        wiring = self.graph.wiring
        return [
            each.is_built_in
            and sum(0 not in x.shape for x in inputs.values()) == sum(c is not None for c, _ in node.next_functions)
            for each, inputs, node in zip(wiring.types, self.graph.trace.sizes.input_layouts, self.graph.trace.nodes)
        ]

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
    def _forward_order(self) -> list[tuple[Step, dict[int, Source], set[int]]]:
        """Each step that has operands, with them and with the steps that it is the last to use."""
        needed, order = {root[0] for root in self.graph.wiring.roots if root}, []
        for step, operands in zip(self.graph.steps, self.graph.wiring.operands):
            if operands:
                spent = {position for position, _ in operands.values()} - needed
                needed |= spent
                order.append((step, operands, spent))
        return order[::-1]

    def _jvp_step(self, step: Step, stacks: Stacks) -> Stacks:
        results = self.operations[step].jvp(stacks)
        if results is not None:
            return results
        if step not in self._transposes:
            self._transposes[step] = transposed.Transposed(step, Linearization)
        return self._transposes[step].jvp(stacks)


def _add(pending: list[Stacks], source: Source, stack: Tensor) -> None:
    stacks, output = pending[source[0]], source[1]
    stacks[output] = stacks[output] + stack if output in stacks else stack


def require_differentiable(graph: Graph) -> None:
    """Raise if the backward pass of a custom function hides from autograd, which would take it for a constant."""
    transposed.require_differentiable(graph.steps, Linearization)
