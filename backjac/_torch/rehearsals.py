"""Running a model so that a sample meets the same numbers in any batch, and its weights come to no harm."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from backjac._torch.modes import signature
from backjac._torch.runtime import DispatchMode
from backjac._torch.tensors import has_storage

_READING = torch.ops.aten.detach.default, torch.ops.aten._local_scalar_dense.default
_SWITCHED_OFF = {"dropout_p": 0.0, "dropout": 0.0}


class Rehearsal(DispatchMode):
    """A mode in which random operations give constants: dropout keeps everything, and a permutation reverses.

    Args:
        weights: The tensors to protect, by name. Before a write into one, ``refuse`` gets its name, and raises.
    """

    def __init__(self, weights: Mapping[str, Tensor], refuse: Callable[[str], None]) -> None:
        super().__init__()
        self._names = {each.untyped_storage(): name for name, each in weights.items() if _is_plain(each)}
        self._refuse = refuse

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func in _READING and not isinstance(args[0], Tensor):  # a number that autograd saved arrives as one
            return torch.tensor(args[0], dtype=torch.float64) if func is _READING[0] else args[0]
        is_random = torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())
        if not (is_random or _written(func)):
            return func(*args, **(kwargs or {}))
        name, names, defaults = signature(func)
        given = dict(zip(names, args)) | (kwargs or {})
        for value in (given[key] for key in _written(func) if key in given):
            for tensor in value if isinstance(value, list | tuple) else [value]:
                if _is_plain(tensor) and tensor.untyped_storage() in self._names:
                    self._refuse(self._names[tensor.untyped_storage()])
        if not is_random or (given.get("generator") and not torch.is_grad_enabled()):  # as the engine's probes draw
            return func(*args, **(kwargs or {}))
        off = {"p": 0.0} if name == "native_dropout" else _SWITCHED_OFF
        given |= {key: value for key, value in off.items() if key in given}
        if name.startswith("rrelu"):
            given["lower"] = given["upper"]
        result = func(*map(given.get, names[: len(args)]), **{key: given[key] for key in kwargs or ()})
        constant = _constant(name.rstrip("_").removesuffix("_like"), defaults | given, result)
        return result if constant is None else result.copy_(torch.as_tensor(constant))


def _constant(name: str, arguments: dict[str, Any], result: Any) -> Any:
    if name == "bernoulli":
        return arguments.get("p", arguments["self"]) > 0
    if name in ("randint", "random"):
        return arguments.get("low", arguments.get("from", 0))
    if name == "randperm":
        return torch.arange(len(result) - 1, -1, -1)
    if name == "multinomial":
        best = arguments["self"].topk(1 if arguments["replacement"] else arguments["num_samples"])
        return best.indices
    if name == "uniform":
        return (arguments["from"] + arguments["to"]) / 2
    if name == "normal":
        return arguments["mean"] + arguments["std"] / 2
    return 0.5 if name in ("rand", "randn", "exponential", "_standard_gamma", "_sample_dirichlet", "poisson") else None


@functools.cache
def _written(operator: Any) -> list[str]:
    arguments = operator._schema.arguments if hasattr(operator, "_schema") else ()
    return [each.name for each in arguments if each.alias_info and each.alias_info.is_write]


def _is_plain(tensor: Any) -> bool:
    is_dense = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_dense and has_storage(tensor) and bool(tensor.numel())
