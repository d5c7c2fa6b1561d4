"""Calling the backward of an `autograd.Function` written in Python, and leaving it as it was.

Such a backward may count on running once: it may overwrite or delete what its forward stashed. So it gets a copy.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from backjac._torch.support import private, relying_on
from backjac.errors import UnsupportedError

_FOR_EVERY_SHAPE = {
    *("add", "sub", "rsub", "mul", "div", "neg", "where", "expand", "expand_as", "item"),
    *("to", "type_as", "float", "double", "clone", "contiguous", "detach", "dtype", "device", "requires_grad"),
}

_leaves = private("torch.utils._pytree.tree_leaves")
_map_only = private("torch.utils._pytree.tree_map_only")
_without_subclasses = private("torch._C.DisableTorchFunctionSubclass")


@relying_on("the node of a custom Function")
def call_backward(node: Any, grads: Sequence[Tensor | None], saved: Any = None) -> list[Tensor | None]:
    """Return a gradient per entry of ``node.next_functions``. Pass the ``saved`` tensors if they have been unpacked."""
    arguments = [_zeros(meta) if grad is None else grad.clone() for grad, meta in zip(grads, node._input_metadata)]
    try:
        with _sparing_gradients(node):
            results = type(node).apply(_Context(node, saved), *arguments)
    except _ShapeNeeded:
        raise UnsupportedError(
            f"The backward of {node._forward_cls.__name__} needs the shape of a gradient that is zero, of an output "
            "that is unused or not differentiable, and only autograd's engine knows that shape. Ignore the gradient of "
            "such an output, or give an unused scalar the shape [1]."
        ) from None
    results = results if isinstance(results, (tuple, list)) else (results,)
    needed = (result for result, needs in zip(results, node.needs_input_grad) if needs)
    found = [None if child is None else next(needed) for child, _ in node.next_functions]
    return [each.as_subclass(Tensor) if isinstance(each, _AnyZeros) else each for each in found]


def function_of(node: Any) -> Any:
    """The subclass of `autograd.Function` that made the node."""
    return node._forward_cls


def attributes_of(node: Any) -> dict[str, list[Any]]:
    """What the forward set as attributes of its context, with containers flattened."""
    return {name: _leaves(value) for name, value in vars(node).items()}


def _zeros(meta: Any) -> Tensor:
    """A zero gradient for an output that got none. It is `_AnyZeros` if the recorded shape may be a placeholder."""
    zeros = torch.zeros(meta.shape, dtype=meta.dtype, device=meta.device)
    is_certain = meta.shape or not zeros.is_cpu or meta.dtype not in (torch.float32, torch.get_default_dtype())
    return zeros if is_certain else zeros.as_subclass(_AnyZeros)


@contextlib.contextmanager
def _sparing_gradients(node: Any) -> Iterator[None]:
    """Refuse a backward that adds to the ``.grad`` of its parameters by itself, and undo what it did."""
    leaves = [child.variable for child, _ in node.next_functions if hasattr(child, "variable")]
    before = {leaf: leaf.grad for leaf in leaves}
    copies = {leaf: None if grad is None else grad.clone() for leaf, grad in before.items()}
    try:
        for leaf, copy in copies.items():
            leaf.grad = copy
        versions = [copy if copy is None else copy._version for copy in copies.values()]
        yield
        if any(
            leaf.grad is not copy or (copy is not None and copy._version != version)
            for (leaf, copy), version in zip(copies.items(), versions)
        ):
            raise UnsupportedError(
                f"The backward of {node._forward_cls.__name__} writes to a parameter's .grad itself, so that gradient "
                "cannot be given to its samples. Return the gradient from the backward instead."
            )
    finally:
        for leaf, grad in before.items():
            leaf.grad = grad


class _Context:
    """A copy of a node, as its backward sees it."""

    def __init__(self, node: Any, saved: Any) -> None:
        vars(self).update(_map_only(Tensor, _copied, dict(vars(node))), _backjac_node=node)
        if saved is not None:
            self.saved_tensors = tuple(map(_copied, saved))

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._backjac_node, name)
        if name == "saved_tensors":
            value = vars(self)[name] = tuple(map(_copied, value))
            for each in value:  # FSDP's weights get their values from an operator, and a kernel is none
                if type(each) is nn.Parameter and each.layout == torch.strided and not each.untyped_storage().nbytes():
                    each.view_as(each)
        return value

    def maybe_clear_saved_tensors(self) -> None:
        pass


def _copied(tensor: Any) -> Any:
    """Clone a tensor, unless it may be known by identity: a parameter, another leaf, or one with attributes."""
    if type(tensor) is not Tensor or vars(tensor) or (tensor.requires_grad and tensor.is_leaf):
        return tensor
    with torch.enable_grad():
        return tensor.clone()


class _ShapeNeeded(Exception):
    pass


class _AnyZeros(Tensor):
    """Zeros of a shape that only autograd's engine knows. They take part in whatever holds for every shape."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in ("view_as", "reshape_as") and isinstance(args[0], cls):
            func, name = Tensor.expand_as, "expand_as"
        if name.strip("_") not in _FOR_EVERY_SHAPE:
            raise _ShapeNeeded
        with _without_subclasses():
            result = func(*args, **(kwargs or {}))
            return result.as_subclass(cls) if type(result) is Tensor and not result.dim() else result
