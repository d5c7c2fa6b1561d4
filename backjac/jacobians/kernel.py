"""The empirical neural tangent kernel, tile by tile from factored blocks."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, get_args

from torch import Tensor

from backjac import _progress
from backjac._checks import check_choice, check_count
from backjac._memory import working_bytes
from backjac._trees import tensors_in
from backjac.blocks import Block
from backjac.blocks.algebra import accumulator
from backjac.blocks.cost import PANEL_CHUNKS, slices
from backjac.jacobians._columns import Outputs, Sweeps, allocate
from backjac.jacobians._forward import BatchDim, ModelCall, chosen_parameters
from backjac.jacobians._tiles import Tile, Tiles
from backjac.model import Model, Params, thawed

Kind = Literal["full", "trace", "diagonal"]


def ntk(
    model: Callable[..., Any],
    x1: Any,
    x2: Any = None,
    *args: Any,
    kind: Kind = "full",
    params: Params = None,
    outputs: Outputs = None,
    args2: Sequence[Any] | None = None,
    kwargs2: Mapping[str, Any] | None = None,
    batch_dim: BatchDim = None,
    create_graph: bool = False,
    tile_size: int | None = None,
    chunk_size: int | None = None,
    progress: bool | None = None,
    **kwargs: Any,
) -> Tensor:
    """The empirical neural tangent kernel: ``K[n, m] = J(x1[n]) J(x2[m])ᵀ``, with J the Jacobian by the parameters.

    The model runs on tiles of samples, and the Jacobian is never held whole.

    Args:
        model: As in `input_jacobian`, which also describes the remaining options.
        x1: ``[N1, ...]``, or several inputs in a tuple or a dictionary. A batch whose samples are not its rows, such as
            one of graphs or of bags, runs in one piece.
        x2: ``[N2, ...]``. By default x1, at half the cost.
        *args: Passed on to the model. A tensor, array or list with as many samples as x1 is cut into tiles with it.
        kind: "full" pairs all C flattened outputs. "diagonal" pairs each only with itself, and "trace" sums those.
        params: As in `param_jacobian`.
        outputs: Indices into each sample's flattened output. C is then their number.
        args2: The further positional arguments for x2, in place of ``args``.
        kwargs2: The keyword arguments for x2, in place of those with the same keys in ``kwargs``.
        batch_dim: The axis of the samples in the inputs and in the output, or a pair of those.
        create_graph: Make the result differentiable, by the parameters and by the inputs.
        tile_size: How many samples run at once; at least 2. By default chosen for memory.
        chunk_size: How many outputs are swept at once. By default chosen for memory.
        progress: Whether to show how far the work has come. By default, long work does so on a terminal.
        **kwargs: Passed on to the model, like ``args``.

    Returns:
        ``[N1, N2, C, C]``; ``[N1, N2, C]`` for "diagonal"; ``[N1, N2]`` for "trace".
    """
    check_choice("kind", kind, get_args(Kind))
    if tile_size is not None:
        check_count("tile_size", tile_size, 2)
    _require_input(x1, "x1")
    sweeps = Sweeps("ntk", chunk_size, create_graph, progress)
    call = ModelCall(Model(model), x1, args, kwargs, batch_dim)
    parameters = chosen_parameters(call.model, params)
    left = right = Tiles(call, parameters, outputs, sweeps)
    if x2 is None and (args2 is not None or kwargs2 is not None):
        raise ValueError("args2 and kwargs2 are the arguments of x2, but there is no x2. Pass x2, or leave them out.")

    with thawed(parameters.values()), call.model.untouched():
        first = left.pilot(tile_size)
        if x2 is not None:
            right = Tiles(_second_call(left, x2, args2, kwargs2 or {}), parameters, outputs, sweeps)
        count, footprint = _output_sizes(first, first if x2 is None else right.pilot(tile_size))
        del first
        whole = max((tiles.samples for tiles in (left, right) if tiles.is_whole), default=None)
        shape = [left.samples, right.samples, *{"full": [count, count], "diagonal": [count], "trace": []}[kind]]
        remedy = 'Ask for kind="diagonal" or kind="trace", for fewer outputs=, or for fewer samples at a time.'
        with sweeps.running():
            like = accumulator(*parameters.values())
            kernel = allocate([shape], [like], f"A kernel of shape {shape}", remedy)[0].zero_()
        samples, columns = _tile_shape(kernel, count, footprint, whole or tile_size, chunk_size)
        _fill(kernel, left, right, samples, slices(count, columns), sweeps)
    return kernel


def _require_input(x: Any, name: str) -> None:
    if x is None or isinstance(x, str | int | float) or (hasattr(x, "__array__") and not isinstance(x, Tensor)):
        raise TypeError(f"{name} must be a tensor, or a structure of tensors, but got {type(x).__name__}.")


def _second_call(first: Tiles, x2: Any, args2: Sequence[Any] | None, kwargs2: Mapping[str, Any]) -> ModelCall:
    _require_input(x2, "x2")
    call = first.call
    inherited = [*(call.args if args2 is None else ()), *(v for key, v in call.kwargs.items() if key not in kwargs2)]
    if any(map(first.rows.are_in, inherited)) or (first.is_regrouped and tensors_in(inherited)):
        what = "describes the" if first.is_regrouped else "has one entry for each of the"
        raise ValueError(
            f"An argument {what} {first.samples} samples of x1, so x2 needs its own. Pass it in args2= or kwargs2=. "
            "If all samples share it, bind it to the model with functools.partial."
        )
    return replace(call, x=x2, args=call.args if args2 is None else tuple(args2), kwargs={**call.kwargs, **kwargs2})


def _output_sizes(first: Tile, second: Tile) -> tuple[int, int]:
    """The number C of outputs of a sample, and the bytes that one column of one sample takes."""
    if len(first.chosen) != len(second.chosen):
        raise ValueError(
            f"Each sample of x1 has {len(first.chosen)} outputs, but each of x2 has {len(second.chosen)}. "
            "Pad the inputs to one size, or choose as many of both with outputs=."
        )
    return len(first.chosen), max(first.jacobian.footprint, second.jacobian.footprint)


def _tile_shape(
    kernel: Tensor, count: int, footprint: int, samples: int | None, columns: int | None
) -> tuple[int, int]:
    """A tile's numbers of samples and columns. One that is None is chosen to fill a panel, beside the forward pass."""
    budget = PANEL_CHUNKS * working_bytes(kernel.device)
    values, pairs = budget // footprint, budget // (8 * kernel.element_size())
    if kernel.dim() == 4:  # All columns first: they share the work on the layers' inputs.
        values = min(values, math.isqrt(pairs))
        columns = columns or max(1, min(count, values // (samples or 2) - 1))
        return samples or max(2, values // (columns + 1)), columns
    # All samples first: only they are paired, so only they cause repeated sweeps.
    samples = samples or max(2, min(max(kernel.shape[:2]), values // ((columns or 1) + 1), math.isqrt(pairs)))
    return samples, columns or max(1, min(values // samples - 1, pairs // samples**2))


def _fill(kernel: Tensor, left: Tiles, right: Tiles, size: int, chunks: Sequence[slice], sweeps: Sweeps) -> None:
    """Fill ``kernel`` by pairs of tiles: hold one's blocks, and stream the other's past them. Symmetry saves half."""
    is_full, is_symmetric = kernel.dim() == 4, left is right
    for tiles in dict.fromkeys([left, right]):
        if len(cut := tiles.cut(size)) > 1:
            tiles.check_cut(cut[0])
    pairs = [
        (mine, theirs)
        for mine in itertools.product(left.cut(size), chunks)
        for theirs in itertools.product(right.cut(size), chunks if is_full else [mine[1]])
        if not is_symmetric or theirs >= mine
    ]
    for mine, group in itertools.groupby(_progress.progress(pairs, sweeps.progress, sweeps.name), lambda pair: pair[0]):
        tile = left.run(mine[0])
        with sweeps.running():
            held = dict(tile.blocks(mine[1]))
        for _, theirs in group:
            is_same = is_symmetric and theirs == mine
            tile = right.run(theirs[0])
            with sweeps.running():
                products = _products(held, held.items() if is_same else tile.blocks(theirs[1]), is_full, kernel)
                _add(kernel, products, mine, theirs)
                if is_symmetric and not is_same:
                    _add(kernel, products.permute(1, 0, 3, 2) if is_full else products.transpose(0, 1), theirs, mine)
        del held


def _products(held: Mapping[str, Block], others: Iterable[tuple[str, Block]], is_full: bool, like: Tensor) -> Tensor:
    """The blocks' inner products, summed over parameters: ``[N, N', V, V']``, or ``[N, N', V]`` unless ``is_full``."""
    terms = ((held[name].gram(block) if is_full else held[name].column_gram(block)).to(like) for name, block in others)
    total = functools.reduce(Tensor.add_, terms)
    return total.permute(1, 3, 0, 2) if is_full else total.permute(1, 2, 0)


def _add(kernel: Tensor, products: Tensor, mine: tuple[slice, slice], theirs: tuple[slice, slice]) -> None:
    region = (mine[0], theirs[0], mine[1], theirs[1])[: kernel.dim()]
    kernel[region].add_(products.sum(2) if kernel.dim() == 2 else products)
