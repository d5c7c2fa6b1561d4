"""How each parameter is handled, in words."""

from __future__ import annotations

from typing import NamedTuple

from backjac.engine.graph import kinds
from backjac.engine.graph.operations import Layer
from backjac.engine.graph.steps import Step
from backjac.engine.samples.jacobian import SampleJacobian
from backjac.engine.samples.plan import Plan
from backjac.engine.samples.routes import Split

_WHY = {
    Split.LAYER: "a derivative class gives factors",
    Split.BIAS: "added to every row",
    Split.BROADCAST: "broadcast over the samples",
    Split.FACTOR: "a factor of a matrix product",
    Split.ENTRIES: "each entry serves one sample",
    Split.INDEXED: "its rows are picked by indices",
    Split.ONE_BY_ONE: "no rule separates the samples",
}


class Handling(NamedTuple):
    """One parameter's rule, its path ("structured", "generic", "last resort" or "unused"), and the reason."""

    rule: str
    path: str
    why: str


class Explanation(dict[str, Handling]):
    """Each parameter's `Handling`, by name. It prints as a table."""

    def __str__(self) -> str:
        rows = [("parameter", *Handling._fields), *((name, *handling) for name, handling in self.items())]
        widths = [max(map(len, column)) for column in zip(*rows)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    __repr__ = __str__


def tabulate(jacobian: SampleJacobian) -> Explanation:
    plan = jacobian.plan
    detours = plan.detours()
    table = Explanation(dict.fromkeys(jacobian.parameters, Handling("-", "unused", "the outputs do not depend on it")))
    for step, name in jacobian.names.items():
        if origins := plan.origins.get(step):
            worst = max(origins, key=lambda origin: (origin.split, origin.step.height))
            rule = " + ".join(sorted({_rule(plan, *origin) for origin in origins}))
            why = f"{_WHY[worst.split]} at {worst.step.describe()}"
            why += f", then autograd through {detours[step].kind}" if step in detours else ""
            structured = worst.split <= Split.BIAS and step not in detours
            path = "last resort" if worst.split is Split.ONE_BY_ONE else "structured" if structured else "generic"
            table[name] = Handling(rule, path, why)
    return table


def _rule(plan: Plan, split: Split, step: Step) -> str:
    operation = plan.operations[step]
    if split is Split.LAYER and isinstance(operation, Layer):
        return operation.binding.layer
    return "autograd" if step.kind == kinds.TARGET else step.kind
