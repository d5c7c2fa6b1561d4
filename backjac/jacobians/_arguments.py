"""What a caller passes: the modules behind a function, the chosen parameters, and structures of tensors."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from backjac._torch import runtime

Model = Callable[..., Any]
Params = str | Tensor | Iterable[str | Tensor | tuple[str, Tensor]] | Mapping[str, Tensor] | None


def module_of(model: Model) -> nn.Module | None:
    """The module itself, or the one behind a method or a `functools.partial`."""
    if isinstance(model, functools.partial):
        return module_of(model.func)
    return next((each for each in (model, getattr(model, "__self__", None)) if isinstance(each, nn.Module)), None)


def modules_in(*functions: Model) -> list[nn.Module]:
    """Every module, children included, that these are, are bound to, or name as a variable."""
    pending = [each for function in functions for each in _variables(function) if isinstance(each, nn.Module)]
    found: dict[nn.Module, None] = {}
    for module in pending:  # An operator asks before every product, and modules() takes several times as long.
        if module not in found:
            found[module] = None
            pending += runtime.children(module)
    return list(found)


def _variables(function: Model) -> list[Any]:
    if isinstance(function, functools.partial):
        return [*_variables(function.func), *function.args, *function.keywords.values()]
    if not inspect.isfunction(function):
        return [module_of(function)]
    found = [*(function.__defaults__ or ()), *map(function.__globals__.get, function.__code__.co_names)]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not assigned yet
            found.append(cell.cell_contents)
    return found


def called(model: Model, x: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """``model(x, *args, **kwargs)``. A tuple or dictionary that the model cannot take whole holds its arguments.

    No signature tells the two apart: ``forward(pair, mask=None)`` looks like ``forward(image, time=None)``.
    """
    try:
        return model(x, *args, **kwargs)
    except (TypeError, AttributeError, KeyError):  # what comes of using a container as a tensor
        if isinstance(x, Mapping) and _accepts(model, args, {**x, **kwargs}):
            return model(*args, **x, **kwargs)
        if isinstance(x, tuple | list) and _accepts(model, (*x, *args), kwargs):
            return model(*x, *args, **kwargs)
        raise


def _accepts(model: Model, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    try:
        inspect.signature(model.forward if isinstance(model, nn.Module) else model).bind(*args, **kwargs)
    except (TypeError, ValueError) as error:
        return isinstance(error, ValueError)  # a built-in has no signature to go by
    return True


def named_parameters(model: Model, params: Params) -> dict[str, Tensor]:
    """``params`` by name; by default the trainable ones. A tensor that has no name is named by its position."""
    module = module_of(model)
    known: dict[str, Any] = dict(module.named_parameters(remove_duplicate=False)) if module is not None else {}
    names = {id(parameter): name for name, parameter in reversed(known.items())}
    if params is None:
        params = [(name, p) for name, p in known.items() if p.requires_grad and names[id(p)] == name]
    items = [params] if isinstance(params, str | Tensor) else params.items() if isinstance(params, Mapping) else params
    chosen: dict[str, Tensor] = {}
    first: dict[int, str] = {}
    for position, item in enumerate(items):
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
        if id(parameter) in first:
            raise ValueError(f"'{first[id(parameter)]}' and '{name}' are the same tensor. Do not choose it twice.")
        if name in chosen:
            raise ValueError(f"Two parameters are named '{name}'. Give each a name of its own.")
        chosen[name], first[id(parameter)] = parameter, name
    if not chosen:
        raise ValueError(
            "There are no parameters to differentiate by. If the model has no trainable ones, or is a function, "
            "pass them: params=dict(model.named_parameters())."
        )
    return chosen
