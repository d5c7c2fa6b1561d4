"""Per-sample Jacobians of a model, and products with them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from backjac._trees import map_tensors, tensors_in
from backjac.engine import complex_dtype
from backjac.jacobians._checks import require_tensor
from backjac.jacobians._columns import Entries, Outputs, Sweeps, allocate
from backjac.jacobians._forward import BatchDim, ModelCall, chosen_parameters
from backjac.jacobians._samples import InputJacobian, Mode
from backjac.model import Model, Params


def input_jacobian(
    model: Callable[..., Any],
    x: Any,
    *args: Any,
    outputs: Outputs = None,
    mode: Mode = "auto",
    batch_dim: BatchDim = None,
    allow_unused: bool = False,
    create_graph: bool = False,
    chunk_size: int | None = None,
    progress: bool | None = None,
    **kwargs: Any,
) -> Any:
    """The Jacobian of each sample's output by its input: ``J[n] = d model(x)[n] / d x[n]``.

    Args:
        model: A module or any function. It needs no `extend`, and stays as it is. It returns a tensor, or a structure
            with one tensor in it or with ``logits``.
        x: ``[N, *in]``. Or several inputs in a tuple or a dictionary, which is unpacked if that fits the model's
            signature. Or the nodes of a batch of graphs: row i of the result then belongs to node i and its graph.
        *args: Passed on to the model.
        outputs: Indices into each sample's flattened output. K of them give one axis of that length in place of
            ``*out``, and a single integer gives none.
        mode: "forward" takes one sweep per input entry, "reverse" one per output entry. "auto" takes the fewer.
        batch_dim: The axis of the samples in x and in the model's output, or a pair of those. By default 0, or what
            the model was extended with. Results always have the samples first.
        allow_unused: Give zeros, and no error, if the output does not depend on x.
        create_graph: Make the result differentiable, by the parameters and by x.
        chunk_size: How many entries are swept at once. By default, as many as the cache holds.
        progress: Whether to show how far the work has come. By default, long work does so on a terminal.
        **kwargs: Passed on to the model.

    Returns:
        ``[N, *out, *in]``. For several inputs, the structure of x with one Jacobian each, or None for integers.
    """
    sweeps = Sweeps("input_jacobian", chunk_size, create_graph, progress)
    with ModelCall(Model(model), x, args, kwargs, batch_dim).by_inputs(sweeps, outputs, allow_unused) as jacobians:
        return _in_place_of(x, (jacobian and jacobian.dense(mode) for jacobian in jacobians))


def param_jacobian(
    model: Callable[..., Any],
    x: Any,
    *args: Any,
    params: Params = None,
    outputs: Outputs = None,
    batch_dim: BatchDim = None,
    create_graph: bool = False,
    chunk_size: int | None = None,
    progress: bool | None = None,
    **kwargs: Any,
) -> dict[str, Tensor]:
    """The Jacobian of each sample's output by each parameter: ``J[name][n] = d model(x)[n] / d p``.

    ``params`` chooses parameters, frozen ones too, by name or as tensors or as a dictionary from name to tensor. The
    default is all that require grad. Unused ones get zeros. The other arguments are those of `input_jacobian`.

    Returns:
        ``[N, *out, *p.shape]`` under each parameter's name in ``named_parameters()``.
    """
    sweeps = Sweeps("param_jacobian", chunk_size, create_graph, progress)
    call = ModelCall(Model(model), x, args, kwargs, batch_dim)
    parameters = chosen_parameters(call.model, params)
    with call.by_parameters(parameters, sweeps) as (output, jacobian):
        chosen, likes = Entries(output, True, outputs), list(parameters.values())
        shapes = [[len(output), *chosen.shape, *parameter.shape] for parameter in likes]
        what = f"The Jacobian of {len(output)} x {len(chosen)} outputs by {sum(p.numel() for p in likes)} parameters"
        remedy = "Choose fewer with params= or outputs=, or ask for its inner products with backjac.ntk."
        results = dict(zip(parameters, allocate(shapes, likes, what, remedy)))
        for columns in sweeps.chunks(len(chosen), jacobian.chunk_size):
            for name, block in jacobian.blocks([chosen.basis(columns)]):
                rows = results[name].view(len(output), len(chosen), block.shape.numel())
                block.write_to(rows[:, columns].transpose(0, 1))
        return results


def jvp(
    model: Callable[..., Any],
    x: Any,
    v: Any,
    *args: Any,
    outputs: Outputs = None,
    batch_dim: BatchDim = None,
    allow_unused: bool = False,
    create_graph: bool = False,
    chunk_size: int | None = None,
    progress: bool | None = None,
    **kwargs: Any,
) -> Tensor:
    """``J[n] v[n]``: how each sample's output changes when its input moves along ``v[n]``.

    ``v`` is ``[N, *in]``, or a stack ``[V, N, *in]``. For several inputs it has one of these in the place of each,
    or None for an input that is held fixed. The other arguments are those of `input_jacobian`.

    Returns:
        ``[N, *out]``, or ``[V, N, *out]`` for a stack.
    """
    sweeps = Sweeps("jvp", chunk_size, create_graph, progress)
    with ModelCall(Model(model), x, args, kwargs, batch_dim).by_inputs(sweeps, outputs, allow_unused) as jacobians:
        pairs = zip(jacobians, _counterparts(x, v))
        terms = [_jvp(jacobian, vectors) for jacobian, vectors in pairs if jacobian and vectors is not None]
        if len({term.shape for term in terms}) != 1:
            raise ValueError(
                "v must hold a tensor for at least one input of floating-point dtype. Give each its input's shape, or "
                "make all of them stacks of the same number of vectors."
            )
        return functools.reduce(torch.add, terms)


def _jvp(jacobian: InputJacobian, v: Tensor) -> Tensor:
    samples = len(jacobian.output)
    chosen = jacobian.chosen
    stack = _stack(v, "v", list(jacobian.input.shape))
    result = _room_for_product([*v.shape[: v.dim() - jacobian.input.dim()], samples, *chosen.shape], jacobian.output)
    target = result.view(len(stack), samples, len(chosen))
    jacobian.sweeps.fill(target, jacobian.jvp, stack.__getitem__, jacobian.chunk_size)
    return result


def vjp(
    model: Callable[..., Any],
    x: Any,
    u: Tensor,
    *args: Any,
    outputs: Outputs = None,
    batch_dim: BatchDim = None,
    allow_unused: bool = False,
    create_graph: bool = False,
    chunk_size: int | None = None,
    progress: bool | None = None,
    **kwargs: Any,
) -> Any:
    """``J[n]ᵀ u[n]``: the gradient of ``<u[n], model(x)[n]>`` by ``x[n]``.

    ``u`` is ``[N, *out]``, or a stack ``[V, N, *out]``; with ``outputs``, it has the chosen entries only. The other
    arguments are those of `input_jacobian`.

    Returns:
        ``[N, *in]``, or ``[V, N, *in]`` for a stack. For several inputs, the structure of x with one each.
    """
    sweeps = Sweeps("vjp", chunk_size, create_graph, progress)
    with ModelCall(Model(model), x, args, kwargs, batch_dim).by_inputs(sweeps, outputs, allow_unused) as jacobians:
        return _in_place_of(x, (jacobian and _vjp(jacobian, u) for jacobian in jacobians))


def _vjp(jacobian: InputJacobian, u: Tensor) -> Tensor:
    shape, chosen = jacobian.input.shape, jacobian.chosen
    stack = _stack(u, "u", [len(jacobian.output), *chosen.shape]).to(jacobian.output.device)
    result = _room_for_product([*u.shape[: u.dim() - 1 - len(chosen.shape)], *shape], jacobian.input)
    target = result.view(len(stack), *shape)
    jacobian.sweeps.fill(target, jacobian.vjp, lambda columns: chosen.place(stack[columns]), jacobian.chunk_size)
    return result


def _in_place_of(x: Any, results: Iterator[Any]) -> Any:
    return map_tensors(lambda _: next(results), x)


def _counterparts(x: Any, v: Any) -> list[Any]:
    """For each tensor in ``x``, the item at the same place in ``v``, or None."""
    if isinstance(x, Tensor):
        return [v]
    if v is None or not tensors_in(x):
        return [None] * len(tensors_in(x))
    if dataclasses.is_dataclass(x):
        x, v = vars(x), vars(v) if dataclasses.is_dataclass(v) else v
    if isinstance(x, Mapping) and isinstance(v, Mapping) and v.keys() <= x.keys():
        return [found for key, part in x.items() for found in _counterparts(part, v.get(key))]
    if isinstance(x, tuple | list) and isinstance(v, tuple | list) and len(v) == len(x):
        return [found for pair in zip(x, v) for found in _counterparts(*pair)]
    raise TypeError(f"x is a {type(x).__name__} of {len(x)} items, so v must be one with the same places.")


def _stack(vectors: Tensor, name: str, shape: list[int]) -> Tensor:
    require_tensor(vectors, name)
    if shape not in (list(vectors.shape), list(vectors.shape[1:])):
        raise ValueError(
            f"{name} must have the shape {shape}, or one more axis in front for a stack, "
            f"but has the shape {list(vectors.shape)}."
        )
    if vectors.is_complex():
        raise complex_dtype(name)
    vectors = (vectors.clone() if vectors.is_inference() else vectors).to_dense()
    return vectors if vectors.dim() > len(shape) else vectors[None]


def _room_for_product(shape: list[int], like: Tensor) -> Tensor:
    return allocate([shape], [like], f"A product of shape {shape}", "Pass fewer vectors at a time.")[0]
