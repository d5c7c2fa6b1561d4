"""One backward pass with quantities: refuse, sweep, run autograd, and only then hand out results."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backjac import _torch
from backjac.engine.backward.gradient_hooks import Backward, GradientHooks
from backjac.engine.backward.objective import Objective
from backjac.engine.backward.quantity import Quantity, Reduction, Results
from backjac.engine.backward.seeds import Gradient
from backjac.engine.samples.jacobian import refusing_gradients
from backjac.errors import UnsupportedError


class Request(NamedTuple):
    """What one listener wants of a backward pass."""

    objective: Objective
    quantities: Sequence[Quantity]
    receive: Callable[[list[Results]], None]
    retain_graph: bool = False


def run(backward: Backward, requests: Sequence[Request]) -> Any:
    """Returns what ``backward`` returns. If it raises, no listener has received anything."""
    if any(map(_torch.is_batched, backward.grads)):
        raise UnsupportedError("Quantities belong to one scalar, not to a stack. Do not pass is_grads_batched=True.")
    keep = any(request.retain_graph or any(q.retains_graph for q in request.quantities) for request in requests)
    backward = backward._replace(retain_graph=backward.retain_graph or keep)
    results: dict[tuple[Objective, int], Results] = {}

    def finish(reduction: Reduction) -> None:
        results.update(
            ((reduction.objective, id(q)), found) for q, found in zip(reduction.quantities, reduction.finish())
        )

    with torch.no_grad(), without_autocast():
        reductions = [each for request in requests for each in _reductions(*request[:2], backward.create_graph)]
        first = next((reduction for reduction, is_first_order in reductions if is_first_order), None)
        hooks = GradientHooks(first) if first and not backward.create_graph else None
        hooks = hooks if hooks and hooks.is_possible else None
        for reduction, is_first_order in reductions:
            if not (hooks and reduction is first):
                with torch.set_grad_enabled(is_first_order and backward.create_graph):
                    reduction.sweep()
                    finish(reduction)
        with _guarded([request.objective for request in requests], hooks):
            returned = hooks.run(backward) if hooks else backward.run()
            if hooks and first:
                finish(first)
    for objective, quantities, receive, _ in requests:
        receive([results[objective, id(quantity)] for quantity in quantities])
    return returned


def compute(quantities: Sequence[Quantity], objective: Objective) -> list[Results]:
    """Each quantity's results by sweeps alone, which leave the graph and every ``.grad`` as they were."""
    results: dict[int, Results] = {}
    with torch.no_grad(), without_autocast():
        for reduction, _ in list(_reductions(objective, quantities, create_graph=False)):
            reduction.sweep()
            results.update(zip(map(id, reduction.quantities), reduction.finish()))
    return [results[id(quantity)] for quantity in quantities]


def _reductions(
    objective: Objective, quantities: Sequence[Quantity], create_graph: bool
) -> Iterator[tuple[Reduction, bool]]:
    """One for each seed, and whether that is the gradient."""
    if quantities:
        objective.check()
    for seed in dict.fromkeys(quantity.seed for quantity in quantities):
        with torch.set_grad_enabled(create_graph and seed == Gradient()):
            reduction = Reduction(seed, [q for q in quantities if q.seed == seed], objective)
        yield reduction, seed == Gradient()


@contextlib.contextmanager
def without_autocast() -> Iterator[None]:
    """Products and sums follow the dtypes of the graph, not an autocast block that the caller is in."""
    with contextlib.ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


@contextlib.contextmanager
def _guarded(objectives: Sequence[Objective], hooks: GradientHooks | None) -> Iterator[None]:
    """Refuse gradients that arrive from outside the graph, and put ``.grad`` back if the pass fails."""
    before: dict[Tensor, Tensor | None] = {}
    absent: dict[str, Tensor] = {}
    for objective in objectives:
        if _torch.has_custom(objective.nodes):
            absent |= {name: p for name, p in objective.parameters.items() if p not in objective.leaves}
        before |= {leaf: leaf.grad for leaf in objective.leaves}
    accumulating = {leaf: grad for leaf, grad in before.items() if grad is not None}
    if accumulating and (absent or (hooks and hooks.may_refuse)):  # autograd adds to these in place
        before |= {leaf: grad.clone() for leaf, grad in accumulating.items()}
    try:
        with refusing_gradients(absent):
            yield
    except BaseException:
        for leaf, grad in before.items():
            leaf.grad = grad
        raise
