"""J v for a node that knows only Jᵀ u. That map is linear in u, so its own Jᵀ is J: the double-backward trick."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from backjac import _torch
from backjac._torch import Layout
from backjac.engine import ops
from backjac.engine.ops import Op, Stacks, StepLike
from backjac.errors import UnsupportedError


def _not_differentiable(step: StepLike) -> UnsupportedError:
    return UnsupportedError(
        f"This needs the backward pass of {step.describe()} to be differentiable, and it is not. Write it in "
        'differentiable operations, without once_differentiable. A Jacobian with mode="reverse" does not need that.'
    )


class Transposed:
    """Computes J v for one step, by a backward sweep over the graph of its Jᵀ u. ``linearize`` is `Linearization`."""

    def __init__(self, step: StepLike, linearize: Callable[..., Any]) -> None:
        self.outputs, slots = sorted(step.used), [slot for slot, _ in step.operands]
        operation, generator = Op(step), torch.Generator().manual_seed(0)
        # Some nodes are linear in u without being differentiable at zero: that of logcumsumexp takes log |u|.
        is_trusted = not _torch.is_custom(step.node) and (step.op.axis is not Op.axis or step.op.linear or step.op.vmap)
        layouts = {output: step.layouts[output] for output in self.outputs}
        seeds = {
            i: (each.placeholder()[None] + 1 if is_trusted else each.noise(generator)) for i, each in layouts.items()
        }
        with torch.enable_grad():
            self.pulled = operation.vjp({i: seed.requires_grad_() for i, seed in seeds.items()}, slots)
        outside = {*step.node.next_functions, *((step.node, output) for output in range(len(step.layouts)))}
        try:
            self.linear = linearize(list(self.pulled.values()), list(seeds.values()), outside)
        except UnsupportedError as error:
            raise _not_differentiable(step) from error
        missing = any(inner.op is ops.Missing for inner in self.linear.graph.steps)
        if missing or not (
            is_trusted or step.layouts[0].device.type == "meta" or self._is_adjoint(seeds, operation.inputs, generator)
        ):
            raise _not_differentiable(step)

    def jvp(self, stacks: Stacks) -> Stacks:
        results = self.linear.vjp([stacks[slot][:, None] if slot in stacks else None for slot in self.pulled])
        return {output: stack[:, 0] for output, stack in zip(self.outputs, results) if stack is not None}

    @torch.no_grad()
    def _is_adjoint(self, seeds: Stacks, inputs: Mapping[int, Layout], generator: torch.Generator) -> bool:
        """Whether <u, J v> = <Jᵀ u, v>. A custom backward may leave autograd's sight without telling."""
        vectors = {slot: inputs[slot].noise(generator) for slot in self.pulled}
        right = [(stack.conj() * vectors[slot]).real for slot, stack in self.pulled.items()]
        left = [(seeds[output].conj() * stack).real for output, stack in self.jvp(vectors).items()]
        self.linear.operations.clear()  # what they cached is not differentiable
        gap = sum(float(terms.sum()) for terms in left) - sum(float(terms.sum()) for terms in right)
        slack = sum(float(terms.abs().sum()) * torch.finfo(terms.dtype).eps ** 0.5 for terms in right)
        return not abs(gap) > slack
