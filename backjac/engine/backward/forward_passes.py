"""Whether two backward passes belong to the same samples."""

from __future__ import annotations

import torch

from backjac.engine.backward.guards import without_autocast
from backjac.engine.backward.objective import Objective
from backjac.engine.marks import Statement, marks_on

ForwardPass = frozenset[object]  #: the calls of extended modules that made a graph


def forward_pass(objective: Objective) -> ForwardPass:
    """The calls that identify the objective's forward pass. Those of `per_sample` count only if there are no others."""
    calls = frozenset(objective.calls)
    return frozenset(call for call in calls if not isinstance(call, Statement)) or calls


@torch.no_grad()
@without_autocast()
def holds_samples(calls: ForwardPass, objective: Objective) -> bool:
    """Whether these calls computed something of the objective's samples, as a trunk does, and not just a weight."""
    return any(mark.call.top in calls for step in objective.jacobian().plan.owners for mark in marks_on(step.node))
