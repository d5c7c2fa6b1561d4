"""Checking that autograd can differentiate all that a custom Function's backward computes from the inputs.

Autograd takes everything else for a constant, and a second derivative then lacks a term without any sign of it.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import NoneType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from backjac import _torch
from backjac._torch.functions import attributes_of, call_backward, function_of
from backjac._trees import tensors_in
from backjac.engine.graph.forward_source import FLAT, LIKE, kept_by
from backjac.engine.ops import FUSED_LOSS_REMEDY, StepLike
from backjac.errors import UnsupportedError

_DETACHED, _OUTSIDE = "<detached>", "<outside>"  # origins, beside the names of what the forward kept
_READS = {"item", "tolist", "numpy", "float", "__float__", "__array__"}
_DISCRETE = NoneType, int, str, torch.dtype, torch.device


def require_visible_curvature(step: StepLike) -> None:
    """Raise unless the backward of this custom Function uses only what is attached to the graph, or constant."""
    if cause := _hidden_use(step):
        is_loss = len(step.layouts[0].shape) <= 1
        raise UnsupportedError(
            f"Autograd would miss the second derivative of {step.describe()}, whose backward {cause}. Save the input "
            "with ctx.save_for_backward, and compute from it there. "
            + (FUSED_LOSS_REMEDY if is_loss else "Keep a mask as a bool tensor, and pass a constant to apply().")
        )


def _hidden_use(step: StepLike) -> str | None:
    """What the backward does out of autograd's sight, as a clause for the error; None if nothing."""
    node, saved = step.node, _torch.saved(step.node, "tensors")
    kept = {f"saved_tensors[{index}]": [tensor] for index, tensor in enumerate(saved)} | attributes_of(node)
    tensors = [(name, each) for name, values in kept.items() for each in values if isinstance(each, Tensor)]
    outputs = {each.output_nr: name for name, each in tensors if each.grad_fn is node}
    inputs = {child.variable for child, _ in node.next_functions if type(child) is _torch.AccumulateGrad}
    loose = [(name, each) for name, each in tensors if each.is_leaf and not isinstance(each, nn.Parameter)]
    constants = {name for name, each in loose if each not in inputs}
    seeds = {output: step.layouts[output].zeros() + 1 for output in {*step.used, *outputs}}
    origins = _Origins([*tensors, *((f"<gradient {output}>", seed) for output, seed in seeds.items())])
    with torch.enable_grad(), origins:
        results = call_backward(node, [seeds.get(output) for output in range(len(step.layouts))], saved)
    used = origins.read.union(*(origins.of(results[slot]) for slot, _ in step.operands))
    if _DETACHED in used:
        return "detaches what it computes from the input"
    if _OUTSIDE in used:
        return "uses a tensor that is neither saved nor an attribute of ctx"
    if any(name in used and f"<gradient {output}>" not in used for output, name in outputs.items()):
        return "uses an output of the forward, but ignores that output's gradient"
    numbers = {name for name, values in kept.items() if any(map(_may_be_real, values))}
    return _unproved_constant(step, used & constants, numbers)


def _may_be_real(value: Any) -> bool:
    """Whether ``value`` may be a real Python number or a NumPy array, whose uses cannot be followed."""
    return not isinstance(value, (Tensor, *_DISCRETE)) and hasattr(value, "__float__")


def _unproved_constant(step: StepLike, tensors: set[str], numbers: set[str]) -> str | None:
    """A clause for the error, if the forward may have computed one of these kept values from its inputs."""
    function, edges = function_of(step.node), step.node.next_functions
    slots = (slot for slot, (child, _) in enumerate(edges) if child is not None)
    moving = tuple(needs and next(slots) in dict(step.operands) for needs in step.node.needs_input_grad)
    sets_up = function.setup_context is not torch.autograd.Function.setup_context
    forward = function.setup_context if sets_up else function.forward
    reads_numbers = not _READS.isdisjoint(_names_in(forward))
    if not (tensors or numbers or reads_numbers):
        return None
    if (kept := kept_by(forward, moving, sets_up)) is None:
        names = tensors | (numbers if reads_numbers else set())
        doubt = "may have computed (its source is not at hand)"
    else:
        names, doubt = (tensors | numbers) - kept.constant, "may have computed"
        if not names and reads_numbers and (leaked := kept.leaked & _names_in(function.backward)):
            return f"uses {min(leaked)}, to which the forward gives a number that it computed"
    return f"uses ctx.{min(names)}, which the forward {doubt} from the input" if names else None


def _names_in(function: Callable[..., Any]) -> set[str]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return {*code.co_names, *code.co_freevars} if code else set()


class _Origins(TorchFunctionMode):
    """Follows which of some named tensors each real tensor is computed from.

    Attributes:
        read: The origins of what has left PyTorch as a number or an array.
    """

    def __init__(self, named: Iterable[tuple[str, Tensor]]) -> None:
        super().__init__()
        self.read: set[str] = set()
        self._known = WeakIdKeyDictionary()  # the origins, and whether the tensor required grad when it was made
        for name, tensor in named:
            self._known[tensor] = {name} | self._known.get(tensor, [set()])[0], tensor.requires_grad

    def of(self, tensor: Tensor | None) -> set[str]:
        if tensor is None or not (tensor.is_floating_point() or tensor.is_complex()):
            return set()
        if tensor not in self._known:
            return set() if tensor.requires_grad or isinstance(tensor, nn.Parameter) else {_OUTSIDE}
        origins, was_attached = self._known[tensor]
        is_nested_result = tensor.grad_fn is not None and not was_attached  # of a Function that the backward applies
        return origins - {_DETACHED} if is_nested_result else origins  # type: ignore[no-any-return]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        given = [] if name in FLAT else tensors_in(args[0] if name in LIKE else (args, kwargs))
        origins = set[str]().union(*map(self.of, given))
        is_attached = any(each.requires_grad for each in given)
        result = func(*args, **(kwargs or {}))
        made = [args[0]] if name == "__setitem__" else tensors_in(result)
        if is_attached and not any(each.requires_grad for each in made):
            origins.add(_DETACHED)
        if name in _READS and not made:
            self.read |= origins
        bases = [base for each in made if name.endswith("_") and (base := _torch.base_of(each)) is not None]
        for tensor in made:
            self._known[tensor] = origins, tensor.requires_grad
        for base in bases:  # of a view that was changed in place
            self._known[base] = origins | self.of(base), base.requires_grad
        return result
