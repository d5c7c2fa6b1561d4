"""The user's model and loss: run without a trace, and watched for changes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from backjac._buffers import spare_buffers
from backjac._torch.compiler import Eager
from backjac._torch.fsdp import refuse_sharded
from backjac._torch.runtime import own_tensors
from backjac.engine import Objective, batch_dim_of, map_tensors, recording
from backjac.errors import BatchError, ModifiedValueError, NondeterminismError
from backjac.jacobians._arguments import Params, module_of, modules_in, named_parameters
from backjac.operators._data import call, split
from backjac.operators._reduction import Forward
from backjac.operators._snapshot import Parts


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
        self.parameters, held = named_parameters(model, params), own_tensors(modules_in(model, lossfunc))
        for name, parameter in self.parameters.items():
            if own and parameter not in own:
                raise ValueError(f"Item {name} of params is no parameter of the model. Pass those of its parameters().")
            if not (parameter.requires_grad and parameter.is_leaf and parameter.is_floating_point()):
                raise ValueError(f"Parameter '{name}' is no real leaf that requires grad. Leave it out of params.")
        self.device = next(iter(self.parameters.values())).device
        self._devices = {p.device for p in (*own, *self.parameters.values())}
        self._registered = set(map(id, held)) & set(map(id, self.parameters.values()))
        self._loose = [p for p in self.parameters.values() if id(p) not in self._registered]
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

    def precision(self) -> torch.autocast:
        """Autocast as it was at first. Its cache would keep casts of parameters that have changed since."""
        return torch.autocast(*self._autocast, cache_enabled=False)

    @contextlib.contextmanager
    def untouched(self, seed: int | None = None) -> Iterator[None]:
        """The block works on copies of the buffers and, given a seed, on random numbers of its own."""
        with contextlib.ExitStack() as stack:
            if seed is not None:
                for generator in self._generators:
                    stack.callback(generator.set_state, generator.get_state())
                    generator.manual_seed(seed)
            stack.enter_context(spare_buffers(modules_in(*self._functions)))
            stack.enter_context(Eager())  # compiled code hides the graph
            yield

    def parts(self, others: Sequence[Tensor] = ()) -> Parts:
        """For a `Snapshot` of the modules, their tensors, the settings of the loss and some ``others``."""
        modules = modules_in(*self._functions)
        tensors, chosen = own_tensors(modules), self.parameters.values()
        if not self._registered.issubset(map(id, tensors)) or not all(p.requires_grad for p in chosen):
            raise ModifiedValueError("A parameter of this operator was replaced or frozen. Build a new operator.")
        attributes = getattr(self.lossfunc, "__dict__", {}).values()
        settings = [value for value in attributes if isinstance(value, float | int | str)]
        return Parts(modules, [*tensors, *self._loose, *others], settings)

    def check_deterministic(self, batch: Forward) -> None:
        """Run the batch again, within `untouched` and `precision`, and refuse a model that gives other outputs."""
        before = [generator.get_state() for generator in self._generators]
        again = self.forward((batch.x, batch.y))
        draws = not all(torch.equal(old, generator.get_state()) for old, generator in zip(before, self._generators))
        # A GPU adds in any order, which can flip a rounding inside the model. Dropout may change less than that.
        slack = (batch.output_rounding if draws else batch.inner_rounding) ** (2 / 3)
        for one, other in zip(batch.results, again.results):
            if one.shape != other.shape or (one - other).norm() > slack * one.norm():
                raise NondeterminismError(
                    "The model gives other outputs when it is run again on the same batch, as with dropout. Call "
                    "model.eval(), or pass check_deterministic=False to accept one random draw."
                )

    @property
    def _generators(self) -> list[torch.Generator]:
        cuda = [torch.cuda.default_generators[device.index] for device in self._devices if device.type == "cuda"]
        return [torch.default_generator, *cuda]
