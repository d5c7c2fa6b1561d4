"""Which derivative class serves which layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from torch import nn

from backjac._messages import shown
from backjac.derivatives.base import Derivatives

Class = TypeVar("Class", bound=type[Derivatives])

RULES: dict[type[nn.Module], type[Derivatives]] = {}
_BY_NODES: set[type[Derivatives]] = set()


def register(*layers: type[nn.Module]) -> Callable[[Class], Class]:
    """Class decorator: make a `Derivatives` subclass the rule for these layer types."""
    for layer in layers:
        if not (isinstance(layer, type) and issubclass(layer, nn.Module)):
            raise TypeError(
                f"register takes subclasses of nn.Module, but got {shown(layer)}. Write @register(MyLayer)."
            )

    def decorate(rule: Class) -> Class:
        if not (isinstance(rule, type) and issubclass(rule, Derivatives)):
            raise TypeError(f"{rule!r} must be a subclass of backjac.derivatives.Derivatives.")
        RULES.update(dict.fromkeys(layers, rule))
        return rule

    return decorate


def register_by_nodes(*layers: type[nn.Module]) -> Callable[[Class], Class]:
    """Like `register`, but only for `derivatives_of`. A backward pass finds these layers by their autograd nodes."""

    def decorate(rule: Class) -> Class:
        _BY_NODES.add(rule)
        return register(*layers)(rule)

    return decorate


def has_own_rule(module: nn.Module) -> bool:
    """Whether the module's class came from `register`, so that a pass takes each of its calls as one step."""
    rule = rule_for(module)
    return rule is not None and rule not in _BY_NODES


def rule_for(module: nn.Module) -> type[Derivatives] | None:
    """The class registered for ``module``, or None. A subclass inherits it unless it overrides ``forward``."""
    if "forward" in vars(module):
        return None
    for cls in type(module).__mro__:
        if cls in RULES:
            return RULES[cls]
        if "forward" in vars(cls):
            break
    return None
