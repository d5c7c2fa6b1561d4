"""The user's model and loss: run without a trace, and watched for changes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from backjac._buffers import spare_buffers
from backjac.engine import Objective, recording
from backjac.engine._torch import version
from backjac.engine.backward.objective import refuse_sharded
from backjac.errors import BatchError, ModifiedValueError
from backjac.operators._data import call, mapped, split
from backjac.operators._reduction import Forward

Params = Iterable[Tensor | str] | None

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class _Function(nn.Module):
    """Lets the engine record the outputs of a callable that takes no hooks."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class Model:
    """``lossfunc(model(x), y)`` as a function of the chosen ``parameters``, which are kept by name."""

    def __init__(self, model: Callable[..., Any], lossfunc: Callable[..., Tensor], params: Params) -> None:
        for name, function in (("model", model), ("lossfunc", lossfunc)):
            if not callable(function) or isinstance(function, type):
                raise TypeError(f"{name} must be a module or a function, but got {function!r}.")
        owners = [getattr(each, "__self__", each) for each in (model, lossfunc)]
        self._modules = [owner for owner in owners if isinstance(owner, nn.Module)]
        for module in self._modules:
            refuse_sharded(module)
        named = dict(owners[0].named_parameters()) if isinstance(owners[0], nn.Module) else {}
        self.parameters = _chosen(named, params)
        self.device = next(iter(self.parameters.values())).device
        self._devices = {p.device for p in (*named.values(), *self.parameters.values())}
        self._registered = set(named.values()) & set(self.parameters.values())
        kind = self.device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        takes_hooks = isinstance(model, nn.Module) and not isinstance(model, torch.jit.ScriptModule)
        self._model, self.lossfunc = model if takes_hooks else _Function(model), lossfunc

    def forward(self, batch: Any) -> Forward:
        """Call it within `untouched` and `precision`."""
        x, y = split(mapped(lambda tensor: tensor.to(self.device), batch) if len(self._devices) == 1 else batch)
        with recording(self._model, self.lossfunc):
            output = call(self._model, x)
            loss = self.lossfunc(output, y)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise ValueError(f"lossfunc(model(x), y) must be one number, but is {found}. Reduce it by a sum or a mean.")
        if not loss.requires_grad:
            raise ValueError(
                "The loss has no autograd graph. Leave torch.inference_mode, and do not detach the output."
            )
        objective = Objective([loss], [torch.ones_like(loss)])
        objective.parameters = self.parameters
        if any(owners and not owners.samples for owners in objective.outputs.values()):
            raise BatchError("A batch is empty, so it has no curvature. Leave out empty batches.")
        return Forward(x, y, output, loss, objective)

    def precision(self) -> torch.autocast:
        """Autocast as it was at first. Its cache would keep casts of parameters that have changed since."""
        return torch.autocast(*self._autocast, cache_enabled=False)

    @contextlib.contextmanager
    def untouched(self, seed: int | None = None) -> Iterator[None]:
        """The block works on copies of the buffers and, given a seed, on random numbers of its own."""
        cuda = [device.index for device in self._devices if device.type == "cuda"]
        with torch.random.fork_rng(cuda) if seed is not None else contextlib.nullcontext():
            if seed is not None:
                for generator in (torch.default_generator, *(torch.cuda.default_generators[index] for index in cuda)):
                    generator.manual_seed(seed)
            with spare_buffers(self._parts()):
                yield

    def state(self, others: Sequence[Tensor]) -> list[Any]:
        """Differs from an earlier one if a parameter, a buffer, a mode, the loss or one of ``others`` has changed."""
        parameters: dict[Tensor, None] = dict.fromkeys(p for module in self._modules for p in module.parameters())
        if not self._registered <= parameters.keys() or not all(p.requires_grad for p in self.parameters.values()):
            raise ModifiedValueError("A parameter of this operator was replaced or frozen. Build a new operator.")
        buffers = [buffer for module in self._modules for buffer in module.buffers()]
        tensors = list(dict.fromkeys([*parameters, *self.parameters.values(), *buffers, *others]))
        # A change through .data leaves no other trace than the values.
        versions = [0 if tensor.is_inference() else version(tensor) for tensor in tensors]
        settings = [
            value for value in getattr(self.lossfunc, "__dict__", {}).values() if isinstance(value, float | int | str)
        ]
        return [[part.training for part in self._parts()], settings, versions, checksums(tensors)]

    def _parts(self) -> list[nn.Module]:
        return [part for module in self._modules for part in module.modules()]


def checksums(tensors: Sequence[Tensor]) -> list[int]:
    """The sum of each dense tensor's bits, read as integers, which no rounding can hide a change from."""
    sums = []
    for tensor in tensors:
        if tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_complex() or tensor.is_quantized):
            integer = _INTEGERS.get(tensor.element_size(), torch.int64)
            sums.append(tensor.detach().view(integer).sum(dtype=integer).to(tensors[0].device, torch.int64))
    return torch.stack(sums).tolist()


def _chosen(named: dict[str, nn.Parameter], params: Params) -> dict[str, Tensor]:
    if params is None:
        params = [parameter for parameter in named.values() if parameter.requires_grad]
    names: dict[Tensor, str] = {parameter: name for name, parameter in named.items()}
    chosen: dict[str, Tensor] = {}
    for index, item in enumerate([params] if isinstance(params, Tensor | str) else params):
        parameter = named.get(item) if isinstance(item, str) else item
        if not isinstance(parameter, Tensor) or (names and parameter not in names):
            what = f"'{item}'" if isinstance(item, str) else f"Item {index} of params"
            raise ValueError(f"{what} is no parameter of the model. Pass names or values of model.named_parameters().")
        name = names.get(parameter, str(index))
        if not (parameter.requires_grad and parameter.is_leaf and parameter.is_floating_point()):
            raise ValueError(f"Parameter '{name}' is no real leaf that requires grad. Leave it out of params.")
        if any(parameter is other for other in chosen.values()):
            raise ValueError(f"Parameter '{name}' is in params twice. Name a tied parameter once.")
        chosen[name] = parameter
    if not chosen:
        raise ValueError("There are no trainable parameters. If the model is a plain function, pass them as params.")
    return chosen
