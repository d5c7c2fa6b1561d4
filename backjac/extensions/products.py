"""Functions that multiply by each parameter's block of a curvature matrix."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from backjac._checks import check_choice
from backjac.engine import BlockProducts, GGNBlocks, HessianBlocks, Objective, PositiveBlocks, Results
from backjac.extensions.base import Extension, Result


class _Product:
    """Multiplies ``[V, *p.shape]`` by the parameter's block of a curvature matrix, summed over micro-batches."""

    def __init__(self, name: str, parameter: Tensor, batches: Sequence[BlockProducts], module: nn.Module) -> None:
        self.name, self.parameter, self.batches = name, parameter, list(batches)
        # The graph holds the parameter, which holds this function: a cycle that no garbage collector can see.
        self._module = weakref.ref(module, functools.partial(_forget, weakref.ref(parameter), name))

    def __call__(self, mat: Tensor) -> Tensor:
        if not isinstance(mat, Tensor) or mat.dim() == 0 or mat.shape[1:] != self.parameter.shape:
            got = f"shape {tuple(mat.shape)}" if isinstance(mat, Tensor) else type(mat).__name__
            raise ValueError(
                f"{self.name} takes a stack of V vectors of shape {tuple(self.parameter.shape)}, but got {got}. "
                "For a single vector, pass vector[None]."
            )
        return functools.reduce(torch.add, (batch.multiply(self.parameter, mat) for batch in self.batches))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a graph cannot be stored


def _forget(parameter: weakref.ref[Tensor], name: str, _: object) -> None:
    if (alive := parameter()) is not None:
        vars(alive).pop(name, None)


class _BlockProduct(Extension):
    seed = None
    retains_graph = True

    def __init__(self, savefield: str, blocks: Callable[[Objective, Sequence[Tensor]], BlockProducts]) -> None:
        if not isinstance(savefield, str) or hasattr(nn.Parameter, savefield):
            raise ValueError(f"savefield must be a name that parameters do not have already, but got {savefield!r}.")
        self.attribute, self._blocks = savefield, blocks

    def finish(self, partials: Results, objective: Objective) -> Results:
        parameters = list(objective.parameters.values())
        blocks = self._blocks(objective, parameters)
        parts = [part for model in objective.models for part in model.modules()]
        modules: dict[Tensor, nn.Module] = {p: part for part in parts for p in part.parameters(recurse=False)}
        return {p: _Product(self.attribute, p, [blocks], modules[p]) for p in parameters}

    def merge(self, old: Result, new: Result) -> Result:
        new.value.batches += old.value.batches
        return Result(new.value, old.samples + new.samples)


class GGNMP(_BlockProduct):
    """``ggnmp``: a function ``[V, *p.shape] -> [V, *p.shape]`` that multiplies by the parameter's block of the GGN.

    The function keeps the graph until the next pass replaces it, and raises once any parameter has changed. Samples
    may be coupled. A pickled or copied model leaves it out. ``savefield`` stores it under another name.
    """

    attribute = "ggnmp"

    def __init__(self, savefield: str = "ggnmp") -> None:
        super().__init__(savefield, GGNBlocks)


class HMP(_BlockProduct):
    """``hmp``: as `GGNMP`, with the parameter's block of the Hessian, weight penalties included."""

    attribute = "hmp"

    def __init__(self, savefield: str = "hmp") -> None:
        super().__init__(savefield, HessianBlocks)


class PCHMP(_BlockProduct):
    """``pchmp``: as `GGNMP`, with the positive-curvature Hessian (Chen, Chou and Chang, 2018).

    That is the Hessian with the term of each activation made positive, entry by entry. It is defined for linear layers
    and activations that act entry by entry, under a convex loss. Weight penalties are left out.

    Args:
        savefield: The attribute under which the function is stored.
        modify: "clip" sets the negative entries to zero, and "abs" takes their absolute values.
    """

    attribute = "pchmp"

    def __init__(self, savefield: str = "pchmp", modify: Literal["clip", "abs"] = "clip") -> None:
        check_choice("modify", modify, ("clip", "abs"))
        change = torch.abs if modify == "abs" else torch.relu
        super().__init__(savefield, functools.partial(PositiveBlocks, modify=change))
