"""Closed-form Hessians for users' own losses."""

from __future__ import annotations

from collections.abc import Callable

from torch import nn

from backjac._messages import shown
from backjac.losses.hessians import LossHessian

HessianRule = Callable[..., LossHessian]

HESSIANS: dict[type[nn.Module], HessianRule] = {}


def register_loss(loss: type[nn.Module]) -> Callable[[HessianRule], HessianRule]:
    """Decorator: ``rule(module, input, *rest)`` gives the Hessian of ``module(input, *rest)`` by ``input``.

    Any twice-differentiable loss works without a rule. A rule saves the work of finding its Hessian's structure.
    """
    if not (isinstance(loss, type) and issubclass(loss, nn.Module)):
        raise TypeError(
            f"register_loss takes a subclass of nn.Module, but got {shown(loss)}. Write @register_loss(MyLoss)."
        )

    def decorate(rule: HessianRule) -> HessianRule:
        HESSIANS[loss] = rule
        return rule

    return decorate
