"""The parameters that a caller chooses."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from backjac._torch import runtime
from backjac._torch.fsdp import is_sharded
from backjac._trees import map_tensors
from backjac.errors import UnsupportedError

Params = str | Tensor | Iterable[str | Tensor | tuple[str, Tensor]] | Mapping[str, Tensor] | None


def module_of(model: Callable[..., Any] | None) -> nn.Module | None:
    """The module itself, or the one behind a method or a `functools.partial`."""
    if isinstance(model, functools.partial):
        return module_of(model.func)
    return next((each for each in (model, getattr(model, "__self__", None)) if isinstance(each, nn.Module)), None)


def by_every_name(model: Callable[..., Any] | None) -> dict[str, Any]:
    """The parameters of its module, if it has one. A tied one comes under each of its names."""
    module = module_of(model)
    return {} if module is None else dict(module.named_parameters(remove_duplicate=False))


def named_parameters(
    model: Callable[..., Any] | None, params: Params, leaves: Mapping[Tensor, Tensor] | None = None
) -> dict[str, Tensor]:
    """``params`` by name; by default the trainable ones. A tensor that has no name is named by its position.

    One that is a key of ``leaves`` is replaced by its value there.
    """
    module = module_of(model)
    if params is None:
        own = runtime.named_parameters(module) if module is not None else {}
        return _some({name: parameter for name, parameter in own.items() if parameter.requires_grad})
    if isinstance(params, nn.Module) and not isinstance(params, nn.ParameterList | nn.ParameterDict):
        raise TypeError(f"params takes tensors or names, but got a {type(params).__name__}. Pass its .parameters().")
    known = by_every_name(model)
    names = {id(parameter): name for name, parameter in reversed(known.items())}
    items = [params] if isinstance(params, str | Tensor) else params.items() if isinstance(params, Mapping) else params
    chosen: dict[str, Tensor] = {}
    first: dict[int, str] = {}
    for position, given in enumerate(items):
        item = map_tensors(lambda tensor: leaves.get(tensor, tensor), given) if leaves else given
        if isinstance(item, str):
            if item not in known:
                raise ValueError(f"The model has no parameter '{item}'. Use the names of its named_parameters().")
            name, parameter = item, known[item]
        elif isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str):
            name, parameter = item
        else:
            name, parameter = names.get(id(item), str(position)), item
        if not isinstance(parameter, Tensor):
            raise TypeError(f"Parameter '{name}' must be a tensor, but got {type(parameter).__name__}.")
        if is_sharded(parameter):
            raise UnsupportedError(
                f"'{name}' is sharded, and this needs whole parameters. Use DistributedDataParallel."
            )
        if id(parameter) in first:
            raise ValueError(f"'{first[id(parameter)]}' and '{name}' are the same tensor. Do not choose it twice.")
        if name in chosen:
            raise ValueError(f"Two parameters are named '{name}'. Give each a name of its own.")
        chosen[name], first[id(parameter)] = parameter, name
    return _some(chosen)


def _some(chosen: dict[str, Tensor]) -> dict[str, Tensor]:
    if not chosen:
        raise ValueError(
            "There are no parameters to differentiate by. If the model is a function, pass "
            "params=dict(module.named_parameters()). If it is frozen, call requires_grad_() on those that you want."
        )
    return chosen
