"""The user's model and loss: run without a trace, and watched for changes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from backjac._buffers import spare_buffers
from backjac.engine import Objective, batch_dim_of, recording, tensors_in, without_autocast
from backjac.engine._torch import version
from backjac.engine.backward.objective import refuse_sharded
from backjac.errors import BatchError, ModifiedValueError, NondeterminismError
from backjac.jacobians._arguments import Params, map_tensors, module_of, modules_in, named_parameters
from backjac.operators._data import call, split
from backjac.operators._reduction import Forward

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
        for module in (module_of(model), module_of(lossfunc)):
            if module is not None:
                refuse_sharded(module)
        self._functions, owner = (model, lossfunc), module_of(model)
        self.sample_axis = batch_dim_of(owner)
        own = set(owner.parameters()) if owner is not None else set()
        self.parameters, held = named_parameters(model, params), _parameters_of(modules_in(model, lossfunc))
        for name, parameter in self.parameters.items():
            if own and parameter not in own:
                raise ValueError(f"Item {name} of params is no parameter of the model. Pass those of its parameters().")
            if not (parameter.requires_grad and parameter.is_leaf and parameter.is_floating_point()):
                raise ValueError(f"Parameter '{name}' is no real leaf that requires grad. Leave it out of params.")
        self.device = next(iter(self.parameters.values())).device
        self._devices = {p.device for p in (*own, *self.parameters.values())}
        self._registered = held.keys() & set(self.parameters.values())
        kind = self.device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        takes_hooks = isinstance(model, nn.Module) and not isinstance(model, torch.jit.ScriptModule)
        self._model, self.lossfunc = model if takes_hooks else _Function(model), lossfunc

    def forward(self, batch: Any) -> Forward:
        """Call it within `untouched` and `precision`."""
        x, y = split(map_tensors(lambda t: t.to(self.device), batch) if len(self._devices) == 1 else batch)
        with recording(self._model, self.lossfunc):
            inputs, targets = map_tensors(Tensor.clone, (x, y))  # the first layer, or the loss, may work in place
            output = call(self._model, inputs)
            loss = self.lossfunc(output, targets)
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

    def check_deterministic(self, batch: Forward) -> None:
        """Run the batch again, and refuse a model that is random."""
        again, slack = self.forward((batch.x, batch.y)), rounding_of(batch)
        for one, other in zip(_results_of(batch), _results_of(again)):
            if one.shape != other.shape or (one - other).norm() > slack * one.norm():
                raise NondeterminismError(
                    "The model gives other outputs when it is run again on the same batch, as with dropout. Call "
                    "model.eval(), or pass check_deterministic=False to accept one random draw."
                )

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
            with spare_buffers(modules_in(*self._functions)):
                yield

    def state(self, others: Sequence[Tensor]) -> list[Any]:
        """Differs from an earlier one if a parameter, a buffer, a mode, the loss or one of ``others`` has changed."""
        parts = modules_in(*self._functions)
        parameters = _parameters_of(parts)
        if not self._registered <= parameters.keys() or not all(p.requires_grad for p in self.parameters.values()):
            raise ModifiedValueError("A parameter of this operator was replaced or frozen. Build a new operator.")
        buffers = [buffer for part in parts for buffer in part.buffers(recurse=False)]
        tensors = list(dict.fromkeys([*parameters, *self.parameters.values(), *buffers, *others]))
        tensors = [tensor for tensor in tensors if not (nn.parameter.is_lazy(tensor) or tensor.is_meta)]
        # A change through .data leaves no other trace than the values.
        versions = [0 if tensor.is_inference() else version(tensor) for tensor in tensors]
        settings = [
            value for value in getattr(self.lossfunc, "__dict__", {}).values() if isinstance(value, float | int | str)
        ]
        return [[part.training for part in parts], settings, versions, checksums(tensors), _projections(tensors)]


def rounding_of(batch: Forward) -> float:
    """The relative difference that two runs of this forward pass may show by rounding alone."""
    return float(max(torch.finfo(tensor.dtype).eps for tensor in _results_of(batch)) ** (2 / 3))


def _results_of(batch: Forward) -> list[Tensor]:
    return [tensor.detach() for tensor in tensors_in((batch.output, batch.loss)) if tensor.requires_grad]


def checksums(tensors: Sequence[Tensor]) -> list[int]:
    """The sum of each dense tensor's bits, read as integers, which no rounding can hide a change from."""
    sums = []
    for tensor in filter(_is_dense, tensors):
        integer = _INTEGERS.get(tensor.element_size(), torch.int64)
        sums.append(tensor.detach().view(integer).sum(dtype=integer).to(tensors[0].device, torch.int64))
    return torch.stack(sums).tolist()


@without_autocast()
def _projections(tensors: Sequence[Tensor]) -> list[int]:
    """The bits of ``aᵀ T b`` for each tensor T and fixed, irregular a and b.

    They show what a checksum misses: a new order, and changes of sign or by powers of two, which add up to its modulus.
    """
    found = []
    for tensor in filter(_is_dense, tensors):
        if tensor.dim() and tensor.numel():
            dtype = torch.float64 if tensor.dtype == torch.float64 else torch.float32
            matrix = tensor.detach().reshape(len(tensor), -1).to(dtype)
            left, right = (_irregular(size, dtype, tensor.device) for size in matrix.shape)
            found.append(left.dot(matrix.mv(right)).to(tensors[0].device, torch.float64))
    return torch.stack(found).view(torch.int64).tolist() if found else []


@functools.lru_cache(maxsize=64)
def _irregular(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.arange(size, dtype=dtype, device=device).sin() + 2


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_complex() or tensor.is_quantized)


def _parameters_of(parts: Sequence[nn.Module]) -> dict[Tensor, None]:
    return dict.fromkeys(parameter for part in parts for parameter in part.parameters(recurse=False))
