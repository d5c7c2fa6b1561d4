"""The factor on the samples' losses, such as the 1 / N of a mean. A likelihood's Fisher matrix gets it too."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from backjac.blocks.algebra import widened
from backjac.engine import ops
from backjac.engine.backward.terms import Terms
from backjac.engine.graph.steps import Step, Value
from backjac.engine.ops import sums
from backjac.engine.ops.sums import Number


class _Path(NamedTuple):
    """The ``factor`` met from a root down to ``value``. ``whole`` says that this is the loss, and not a term of it."""

    value: Value
    factor: Number
    whole: bool
    is_last: bool = False


def scale_of(terms: Terms) -> Number:
    """The c of a loss ``c * Σ_n ℓ_n``. Of several terms the largest counts, without its own coefficient."""
    paths = [_Path(root, largest(grad), True) for root, grad in zip(terms.graph.roots, terms.grads) if root]
    seen: set[Value] = set()
    for path in paths:  # through the sums, means and constant factors, down to the losses of single samples
        if not path.is_last and path.value not in seen:
            seen.add(path.value)
            paths += _below(path)
    factors = [path.factor for path in paths if path.is_last]
    return torch.stack([factor.to(factors[0]).abs().reshape(()) for factor in factors]).max()


def _below(path: _Path) -> list[_Path]:
    (step, output), factor, whole, _ = path
    operands = [value for _, value in step.operands]
    shape = step.layouts[output].shape
    is_scalar = not shape or (whole and shape.numel() == 1)
    if not operands:
        return [_Path(path.value, factor, False, True)]
    if sums.is_mean(step.node):
        count = sums.mean_count(step.node)
        factor = factor / (count if isinstance(count, Tensor) else max(1, count))
    if issubclass(step.op, ops.Sum):
        return [_Path(operands[0], factor, False)]
    if step.op.reshapes or step.op is ops.Negation or (step.op.identity and len(operands) == 1):
        return [_Path(operands[0], factor, whole)]
    if issubclass(step.op, ops.Join) or (is_scalar and issubclass(step.op, ops.SignedSum)):
        return [_Path(value, factor, whole and len(operands) == 1) for value in operands]
    if is_scalar and step.op.elementwise:
        if step.op is ops.Quotient and step.is_linear:
            factor = factor / scalar_constant(step)
        elif step.op is ops.Product and step.is_linear and whole:
            factor = factor * scalar_constant(step)
        return [_Path(value, factor, whole and len(operands) == 1) for value in operands]
    return [_Path(path.value, factor, False, True)]


def largest(grad: Tensor) -> Tensor:
    return widened(grad.detach().abs().max())


def scalar_constant(step: Step) -> Number | None:
    """The factor or the divisor of a linear step; None unless it is one number."""
    value = sums.constant_of(step.node)
    if not isinstance(value, Tensor):
        return value
    if value.numel() != 1 and any(value.stride()):
        return None
    return value.detach()[(0,) * value.dim()] if value.dim() and value.numel() else value
