"""Calling the backward of an `autograd.Function` written in Python, and leaving it as it was.

Such a backward may count on running once: it may overwrite or delete what its forward stashed. So it gets a copy.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.utils._pytree import tree_leaves, tree_map_only

from backjac.errors import UnsupportedError

_ZEROS = "backjac.zeros"  #: the key in ``node.metadata`` of what autograd passes for outputs that have no gradient


def call_backward(node: Any, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    """One gradient per entry of ``node.next_functions``."""
    try:
        results = _run(node, grads)
    except _ShapeNeeded:
        node.metadata[_ZEROS] = _from_engine(node, grads)
        results = _run(node, grads)
    results = results if isinstance(results, (tuple, list)) else (results,)
    needed = (result for result, needs in zip(results, node.needs_input_grad) if needs)
    return [None if child is None else next(needed) for child, _ in node.next_functions]


def stashed(node: Any) -> list[Tensor]:
    """The tensors that the forward saved, or set as attributes of its context."""
    return [leaf for leaf in tree_leaves([node.saved_tensors, vars(node)]) if isinstance(leaf, Tensor)]


def _run(node: Any, grads: Sequence[Tensor | None]) -> Any:
    arguments, known = [], node.metadata.get(_ZEROS)
    for output, (grad, meta) in enumerate(zip(grads, node._input_metadata)):
        if grad is not None:
            arguments.append(grad.clone())
        elif meta.shape:
            arguments.append(torch.zeros(meta.shape, dtype=meta.dtype, device=meta.device))
        else:  # a scalar, or an output that is not differentiable, whose shape only autograd's engine knows
            arguments.append(_copied(known[output]) if known else torch.zeros(()).as_subclass(_Unknown))
    with _sparing_gradients(node):
        return type(node).apply(_Context(node), *arguments)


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

    def __init__(self, node: Any) -> None:
        vars(self).update(tree_map_only(Tensor, _copied, dict(vars(node))), _backjac_node=node)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._backjac_node, name)
        if name == "saved_tensors":
            value = vars(self)[name] = tuple(map(_copied, value))
        return value

    def maybe_clear_saved_tensors(self) -> None:
        pass


def _copied(tensor: Any) -> Any:
    """Parameters, other leaves and tensors with attributes of their own are known by identity, and are not copied."""
    if type(tensor) is not Tensor or vars(tensor) or (tensor.requires_grad and tensor.is_leaf):
        return tensor
    with torch.enable_grad():
        return tensor.clone()


class _ShapeNeeded(Exception):
    pass


class _Unknown(Tensor):
    """Most backward methods never look at it."""

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> Any:
        raise _ShapeNeeded


class _Arguments(Exception):
    pass


def _from_engine(node: Any, grads: Sequence[Tensor | None]) -> dict[int, Any]:
    """Start a backward pass at the node, and stop it as soon as the node is called."""

    def stop(*arguments: Any) -> None:
        raise _Arguments(*arguments)

    output, grad = next((output, grad) for output, grad in enumerate(grads) if grad is not None)
    vars(node).update(apply=stop, apply_boxed=lambda arguments: stop(*arguments))
    try:
        with _without_prehooks(node):
            roots = (GradientEdge(node, output),)
            torch.autograd.graph._engine_run_backward(roots, (torch.zeros_like(grad),), True, False, (), True, True)
    except _Arguments as given:
        return {output: zeros for output, zeros in enumerate(given.args) if not node._input_metadata[output].shape}
    finally:
        del node.apply, node.apply_boxed
    raise AssertionError("autograd did not call the node")


@contextlib.contextmanager
def _without_prehooks(node: Any) -> Iterator[None]:
    handle = node.register_prehook(lambda _: None)
    hooks = handle.hooks_dict_ref()
    handle.remove()
    before = dict(hooks)
    hooks.clear()
    try:
        yield
    finally:
        hooks.update(before)
