"""FSDP's private interface: which tensor of the graph stands for which sharded parameter, and when it has values."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from backjac._torch.runtime import DispatchMode
from backjac._torch.support import private, relying_on
from backjac.errors import UnsupportedError

_leaves = private("torch.utils._pytree.tree_leaves")


@relying_on("the state of a module under fully_shard")
def sharded_parameters(models: Iterable[nn.Module]) -> dict[Tensor, tuple[Tensor, Tensor]]:
    """From each parameter that a module under `fully_shard` holds now to the sharded one and the graph's leaf."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None or not torch.distributed.is_initialized():
        return {}
    found = {}
    for module in (part for model in models for part in model.modules() if isinstance(part, fsdp.FSDPModule)):
        state = module._get_fsdp_state()
        groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        for entry in (entry for group in filter(None, groups) for entry in group.fsdp_params):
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


def refuse_sharded(model: nn.Module) -> None:
    """Raise if any part of the model `is_sharded`."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return
    for name, part in [*model.named_modules(), *model.named_parameters()]:
        if is_sharded(part):
            raise UnsupportedError(
                f"'{name or type(model).__name__}' is sharded, and this needs whole parameters. Use "
                "DistributedDataParallel. Some extensions also work on a whole model under fully_shard."
            )


class FreedWeights(DispatchMode):
    """Calls ``refuse`` before an operation reads a weight whose memory FSDP has freed, which would crash the process.

    Args:
        weights: For each name, the sharded parameter and the graph's leaf.
        refuse: Gets the name, and raises.
    """

    def __init__(self, weights: dict[str, tuple[Tensor, Tensor]], refuse: Callable[[str], None]) -> None:
        super().__init__()
        self._refuse = refuse
        self._sharded = {sharded: name for name, (sharded, _) in weights.items()}
        self._storages = {leaf.untyped_storage(): name for name, (_, leaf) in weights.items() if leaf.numel()}

    def check(self, tensors: Iterable[Tensor]) -> None:
        """For tensors that a kernel may read past the dispatcher."""
        for tensor in tensors:
            if tensor in self._sharded:  # a recomputation that found it in its module
                self._refuse(self._sharded[tensor])
            if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided:
                storage = tensor.untyped_storage()
                if not storage.nbytes() and storage in self._storages:
                    self._refuse(self._storages[storage])

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func not in (torch.ops.aten.detach.default, torch.ops.aten.view.default):  # as autograd's accessors make
            self.check(each for each in _leaves((args, kwargs)) if isinstance(each, Tensor))
        return func(*args, **(kwargs or {}))
