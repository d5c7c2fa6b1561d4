"""FSDP's private interface: which tensor of the graph stands for which sharded parameter, and when it has values."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from backjac._torch.runtime import DispatchMode
from backjac._torch.support import private, relying_on
from backjac.errors import UnsupportedError

_PIECE = "the state of a module under fully_shard"
_leaves = private("torch.utils._pytree.tree_leaves")


@relying_on(_PIECE)
def sharded_parameters(models: Iterable[nn.Module]) -> dict[Tensor, tuple[Tensor, Tensor]]:
    """Map each parameter that a module under `fully_shard` holds now to ``(sharded parameter, the graph's leaf)``."""
    found = {}
    for entry in (entry for state in _states(models) for group in _groups(state) for entry in group.fsdp_params):
        sharded, leaf = entry.sharded_param, getattr(entry, "_unsharded_param", None)
        if leaf is None:  # its module has never run
            leaf = nn.Parameter(torch.zeros((), dtype=sharded.dtype, device=entry.device).expand(sharded.shape))
        found[getattr(entry._module_info.module, entry._module_info.param_name)] = sharded, leaf
    return found


def is_sharded(part: nn.Module | Tensor) -> bool:
    """Whether FSDP, old or new, or tensor parallelism has split this module or parameter over the ranks."""
    packages = "torch.distributed.fsdp", "torch.distributed.tensor"
    is_flattened = getattr(part, "_fsdp_flattened", False) or getattr(part, "_is_flat_param", False)
    return is_flattened or any(cls.__module__.startswith(packages) for cls in type(part).__mro__)


def refuse_sharded(model: nn.Module, allow_fsdp2: bool = False) -> None:
    """Raise if any part of the model `is_sharded`. ``allow_fsdp2`` is for a model whose FSDP is `suspend`ed."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return
    for name, part in [*model.named_modules(), *model.named_parameters()]:
        if is_sharded(part) and not (allow_fsdp2 and hasattr(part, "_get_fsdp_state")):
            raise UnsupportedError(
                f"'{name or type(model).__name__}' is sharded, and this needs whole parameters. Use "
                "DistributedDataParallel. Extensions, operators, influence scores and KFAC work under fully_shard, if "
                "they are given the whole model as a module, once it is sharded."
            )


class Unit:
    """The parameters that FSDP gathers and frees together."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self.mesh, self.device = group.fsdp_params[0].sharded_param.device_mesh, group.device

    @property
    def leaves(self) -> list[Tensor]:
        """The whole parameters. They keep their identity and shape while their memory is freed."""
        return [entry._unsharded_param for entry in self._group.fsdp_params]

    @property
    @relying_on(_PIECE)
    def divisor(self) -> float:
        """What the sum of the ranks' gradients is divided by."""
        return float(self._group.gradient_divide_factor or self.mesh.size())

    @property
    @relying_on(_PIECE)
    def synchronises(self) -> bool:
        """Whether a backward pass writes the sharded parameters' ``.grad``."""
        return bool(self._group.reduce_grads and self._group.all_reduce_grads)

    @relying_on(_PIECE)
    def gather(self) -> None:
        """Give the leaves their values, by FSDP's own all-gather. Every rank must call it."""
        with self._group.use_training_state(type(self._group._training_state).IDLE):
            self._group.unshard()
            self._group.wait_for_unshard()

    @relying_on(_PIECE)
    def free(self) -> None:
        """Free the memory of the whole parameters. The modules go on holding them as empty leaves."""
        type(self._group)._to_sharded(self._group)
        self._hold(self.leaves)

    def _hold(self, parameters: Sequence[Tensor]) -> None:
        for entry, parameter in zip(self._group.fsdp_params, parameters):
            entry._setattr_on_modules(parameter)

    def _borrow(self) -> None:
        self._group._to_sharded = lambda: None  # which state_dict calls
        for entry in self._group.fsdp_params:
            entry._unsharded_param.requires_grad_(entry.sharded_param.requires_grad)
        self._hold(self.leaves)

    def _give_back(self) -> None:
        del self._group._to_sharded
        if self._group.is_unsharded:
            self._group._to_sharded()
        name = "sharded_param" if self._group.is_sharded else "_sharded_post_forward_param"
        self._hold([getattr(entry, name) for entry in self._group.fsdp_params])


@relying_on(_PIECE)
def units_of(models: Iterable[nn.Module]) -> list[Unit]:
    """The models' FSDP units, in the order of the modules."""
    return [Unit(group) for state in _states(models) for group in _groups(state)]


def reshard(model: nn.Module) -> None:
    """Have the modules hold their sharded parameters, as some do not after a forward pass."""
    for module in _modules([model]):
        module.reshard()


@relying_on(_PIECE)
def make_leaves(models: Iterable[nn.Module]) -> None:
    """Do what FSDP leaves to a module's first call. Every rank must call it."""
    for state in _states(models):
        state._lazy_init()
        for group in _groups(state):
            if not hasattr(group.fsdp_params[0], "_unsharded_param"):
                Unit(group).gather()
                group._to_sharded()


@relying_on(_PIECE)
def suspend(models: Sequence[nn.Module], stack: contextlib.ExitStack) -> list[Unit]:
    """Until ``stack`` closes, the modules hold their leaves, and FSDP's hooks only cast inputs and outputs.

    That is how they behave when a checkpoint calls them again.

    Returns:
        The units whose leaves have no values.
    """

    def change(holder: Any, name: str, value: Any) -> None:
        stack.callback(setattr, holder, name, getattr(holder, name))
        setattr(holder, name, value)

    freed = []
    for state in _states(models):
        recomputing = type(state._training_state).PRE_BACKWARD
        change(state, "_training_state", recomputing)
        stack.callback(state._modules_to_run_forward.clear)
        for group in _groups(state):
            change(group, "_training_state", recomputing)
            change(group, "unshard_in_backward", False)
            if not group.is_unsharded and hasattr(group.fsdp_params[0], "_unsharded_param"):
                freed.append(unit := Unit(group))
                unit._borrow()
                stack.callback(unit._give_back)
    return freed


def _modules(models: Iterable[nn.Module]) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None or not torch.distributed.is_initialized():
        return []
    return [part for model in models for part in model.modules() if isinstance(part, fsdp.FSDPModule)]


def _states(models: Iterable[nn.Module]) -> list[Any]:
    return list(dict.fromkeys(module._get_fsdp_state() for module in _modules(models)))


def _groups(state: Any) -> list[Any]:
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return list(filter(None, groups))


class OnDemand(DispatchMode):
    """Calls ``need`` before an operation reads a leaf whose memory is freed, which would crash the process.

    Args:
        units: The units whose leaves may be freed.
        need: Gathers the units that the operation reads, given their indices in ``units``.
    """

    def __init__(self, units: Sequence[Unit], need: Callable[[set[int]], None]) -> None:
        super().__init__()
        self._need = need
        self._places = {
            leaf.untyped_storage(): i for i, unit in enumerate(units) for leaf in unit.leaves if leaf.numel()
        }

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is not torch.ops.aten.detach.default:  # as autograd's accessors make
            tensors = (each for each in _leaves((args, kwargs)) if type(each) in (Tensor, nn.Parameter))
            storages = [each.untyped_storage() for each in tensors if each.layout == torch.strided]
            weights = [storage for storage in storages if storage in self._places]
            if not all(storage.nbytes() for storage in weights):
                self._need({self._places[storage] for storage in weights})
        return func(*args, **(kwargs or {}))
