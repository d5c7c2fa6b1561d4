"""The way of one request through the engine.

`hooks` lets the batch *enter* in the forward pass. `listeners` *listens* for the backward pass, and has its scalar
*traced* to the model's outputs. The rest is `run`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from backjac import _torch
from backjac.engine.backward.gradient_hooks import Backward, hooks_for
from backjac.engine.backward.guards import guarded, without_autocast
from backjac.engine.backward.objective import Objective
from backjac.engine.backward.quantity import Quantity, Results, reductions_of
from backjac.engine.backward.replay import Replay
from backjac.engine.backward.seeds import Gradient
from backjac.engine.backward.user_hooks import HookWatch
from backjac.errors import UnsupportedError


class Request(NamedTuple):
    """What one listener wants of a backward pass. With ``is_swept``, it has swept the gradient itself."""

    objective: Objective
    quantities: Sequence[Quantity]
    receive: Callable[[list[Results]], None]
    retain_graph: bool = False
    is_swept: bool = False


def run(backward: Backward, requests: Sequence[Request]) -> Any:
    """Make the pass, hand each request its results, and return the pass's own. After an error, none has got any."""
    if any(map(_torch.is_batched, backward.grads)):
        raise UnsupportedError("Quantities belong to one scalar, not to a stack. Do not pass is_grads_batched=True.")
    watch = HookWatch(backward)
    if any(each.retain_graph or any(q.retains_graph for q in each.quantities) for each in requests):
        backward = backward._replace(retain_graph=True)
    with torch.no_grad(), without_autocast():
        # Label, cut and plan, once for each seed. What is refused is mostly refused here, before anything is written.
        plans = [reductions_of(each.quantities, each.objective, backward.create_graph) for each in requests]
        reductions = [reduction for plan in plans for reduction in plan.values()]
        # Run and reduce. The gradient is taken from the user's own pass, and each other seed needs a sweep before it.
        hooks = hooks_for(reductions)
        results = {each: each.swept(Replay) for each in reductions if not hooks or each is not hooks.reduction}
        objectives = [each.objective for each in requests]
        swept = [each.objective for each in results if each.seed == Gradient()]
        swept += [each.objective for each in requests if each.is_swept]
        watch.choose(objectives, swept)
        with guarded(objectives, hooks, watch.may_refuse), watch.watching():
            returned = hooks.run(backward) if hooks else backward.run()
            if hooks:
                results[hooks.reduction] = hooks.reduction.finish()
    # Merge. Each listener joins its results to those of the batch so far.
    for request, plan in zip(requests, plans):
        request.receive([results[plan[q.seed]][id(q)] for q in request.quantities])
    return returned


def compute(quantities: Sequence[Quantity], objective: Objective) -> list[Results]:
    """The results of each quantity, by sweeps alone. The graph and every ``.grad`` stay as they were."""
    with torch.no_grad(), without_autocast():
        results = {seed: each.swept(Replay) for seed, each in reductions_of(quantities, objective, False).items()}
    return [results[quantity.seed][id(quantity)] for quantity in quantities]
