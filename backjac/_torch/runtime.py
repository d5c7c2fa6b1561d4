"""PyTorch's private interface to what is running: autograd's entry point, modes, transforms, modules, loaders."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from backjac._torch.support import private, relying_on

if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode
else:
    TorchDispatchMode = private("torch.utils._python_dispatch.TorchDispatchMode")

_autograd: Any = torch.autograd
_push_mode = private("torch._C._push_on_torch_dispatch_stack")
_pop_mode = private("torch._C._pop_torch_dispatch_stack")
_innermost_transform = private("torch._C._functorch.peek_interpreter_stack")
_tracing_state = private("torch._C._get_tracing_state")
_saving_hooks = private("torch._C._autograd._top_saved_tensors_default_hooks")
_Loss = private("torch.nn.modules.loss._Loss")

#: A block in which `torch.backends` may be written, which importing PyTorch's own test helpers forbids.
thawed_flags = private("torch.backends.__allow_nonbracketed_mutation")


def backward_entry() -> Callable[..., Any]:
    """Autograd's engine, or what `route_backward` or another library has put in its place."""
    return _autograd._engine_run_backward  # type: ignore[no-any-return]


def route_backward(through: Callable[..., Any]) -> None:
    """Make `Tensor.backward`, `autograd.backward` and `autograd.grad` end in ``through``, in every thread."""
    _autograd._engine_run_backward = through


class DispatchMode(TorchDispatchMode):
    """Sees each ATen call of this thread between `push` and `pop`, which may be called from two hooks."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call would import the compiler

    def push(self) -> None:  # type: ignore[override]
        _push_mode(self)

    def pop(self) -> None:
        _pop_mode(None)


def is_transformed() -> bool:
    """Whether a `torch.func` transform or the tracer is running the forward pass."""
    return _innermost_transform() is not None or _tracing_state() is not None


def saves_through_hooks() -> bool:
    """Whether tensors saved now go through a hook, as inside a checkpoint."""
    return _saving_hooks(True) is not None


def named_parameters(model: nn.Module) -> dict[str, Tensor]:
    """``dict(model.named_parameters())``, whose nested generators take three times as long."""
    if type(model).named_parameters is not nn.Module.named_parameters:
        return dict(model.named_parameters())
    found: dict[int, tuple[str, Tensor]] = {}
    seen: set[int] = {id(None)}
    todo: list[tuple[str, Any]] = [("", model)]
    while todo:
        prefix, module = todo.pop()
        if id(module) not in seen:
            if type(module).named_modules is not nn.Module.named_modules:
                return dict(model.named_parameters())
            seen.add(id(module))
            for name, parameter in module._parameters.items():
                if parameter is not None and id(parameter) not in found:
                    found[id(parameter)] = prefix + name, parameter
            if children := module._modules:
                todo += [(f"{prefix}{name}.", child) for name, child in children.items()][::-1]
    return dict(found.values())


def children(module: nn.Module) -> list[nn.Module]:
    """The module's children, several times as quickly as ``module.children()``. A child with two names comes twice."""
    return [child for child in module._modules.values() if child is not None]


def own_tensors(modules: Iterable[nn.Module]) -> list[Tensor]:
    """The parameters and buffers of these modules. The public iterators take several times as long."""
    registries = [registry for module in modules for registry in (module._parameters, module._buffers) if registry]
    return [tensor for registry in registries for tensor in registry.values() if tensor is not None]


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return list(module._forward_hooks.values())


def run_hook_last(module: nn.Module, handle: Any) -> None:
    module._forward_hooks.move_to_end(handle.id)  # type: ignore[attr-defined]


def give_keywords(handle: Any) -> None:
    """Let a hook that runs before the forward pass get the keyword arguments too. Any other is left as it is."""
    if len(handle.extra_dict_ref) == 1:
        handle.extra_dict_ref[0]()[handle.id] = True


def is_data_parallel(module: nn.Module) -> bool:
    """Whether this is an `nn.DataParallel` on several devices, or one of its replicas."""
    return vars(module).get("_is_replica") or (isinstance(module, nn.DataParallel) and len(module.device_ids) > 1)


def is_loss_module(module: nn.Module) -> bool:
    return isinstance(module, _Loss)


def samplers(source: Any) -> Iterator[Any]:
    """The samplers of a data loader or of its iterator, and those that they wrap."""
    for name in ("sampler", "batch_sampler", "_index_sampler"):  # the last is where iter(loader) has it
        if (sampler := getattr(source, name, None)) is not None:
            yield sampler
            yield from samplers(sampler)


class UnscalesItself:
    """An optimizer's mixin: `GradScaler.step` leaves ``.grad`` scaled, and sets ``grad_scale`` and ``found_inf``."""

    _step_supports_amp_scaling = True


def has_unscaled(scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> bool:
    """Whether ``scaler.unscale_(optimizer)`` has been called in this step."""
    with relying_on("GradScaler's record of each optimizer"):
        state = scaler._per_optimizer_states.get(id(optimizer))
        return state is not None and state["stage"].name != "READY"
