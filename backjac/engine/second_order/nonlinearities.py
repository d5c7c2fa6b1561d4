"""Where a graph has second derivatives, parameter by parameter.

A step that is not linear by its rule counts as curved, which costs speed but never correctness.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Iterator

from backjac.engine.graph.steps import Step
from backjac.engine.ops import is_complex
from backjac.engine.samples.jacobian import SampleJacobian


class Nonlinearities:
    """Sorts the parameters of a Jacobian by what lies between them and the outputs. Sets of them are bit masks.

    Attributes:
        smooth: The curved steps that act entry by entry on one tensor, with the parameters under each.
        plain: The parameters that meet no other curved step.
        by_layer: The others that reach the outputs only through one step's output, which is linear in them, by step.
        others: The remaining ones that the outputs depend on.
    """

    def __init__(self, jacobian: SampleJacobian) -> None:
        self._names, plan = list(jacobian.parameters), jacobian.plan
        bits = {target: 1 << index for index, target in enumerate(jacobian.graph.targets) if target}
        under, curved_below, hard = dict(bits), dict.fromkeys(bits, 0), 0
        smooth: dict[Step, int] = {}
        for step in reversed(jacobian.graph.steps):
            if step in bits:
                continue
            masks = {slot: under[value.step] for slot, value in step.operands}
            curved = _curved(step, masks)
            under[step] = _union(masks.values())
            curved_below[step] = curved | _union(curved_below[value.step] for _, value in step.operands)
            if curved and _is_entrywise(step) and step in plan.owners and step.operands[0][1].step in plan.owners:
                smooth[step] = curved
            else:
                hard |= curved
        self.smooth = {step: list(self._named(mask & ~hard)) for step, mask in smooth.items() if mask & ~hard}
        self.plain = list(self._named(_union(bits.values()) & ~hard))
        self.by_layer: dict[Step, list[str]] = {}
        self.others: list[str] = []
        for target, name in jacobian.names.items():
            if bits[target] & hard:
                users = [*{origin.step for origin in plan.origins.get(target, ())}]
                owners = list(plan.owners.get(users[0], {}).values()) if len(users) == 1 else []
                regular = len(owners) == 1 and owners[0].ids is None
                if regular and not users[0].rebuilt and not curved_below[users[0]] & bits[target]:
                    self.by_layer.setdefault(users[0], []).append(name)
                else:
                    self.others.append(name)

    def _named(self, mask: int) -> Iterator[str]:
        return (name for index, name in enumerate(self._names) if mask >> index & 1)


def _union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)


def _curved(step: Step, masks: dict[int, int]) -> int:
    """The mask of the parameters in which the step itself has a second derivative, from the masks of its slots."""
    if is_complex(step):  # even Abs is curved there
        return _union(masks.values())
    groups = step.op.linear_groups(step) or [()]
    outside = (_union(mask for slot, mask in masks.items() if slot not in group) for group in groups)
    return functools.reduce(operator.and_, outside)


def _is_entrywise(step: Step) -> bool:
    shapes = [value.layout.shape for _, value in step.operands]
    return step.op.elementwise and shapes == [step.layouts[0].shape] and not (step.rebuilt or is_complex(step))
