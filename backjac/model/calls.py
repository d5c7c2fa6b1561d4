"""Calling a user's module or function on a batch, so that the engine sees the call and the model keeps no trace."""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from backjac._random import RandomState
from backjac._torch import runtime
from backjac._torch.buffers import before_each_module, spare_buffers
from backjac._torch.compiler import Eager
from backjac._torch.fsdp import refuse_sharded
from backjac._trees import map_tensors, tensors_in
from backjac.engine import batch_dim_of, extend, recording, rounding_inside
from backjac.errors import NondeterminismError
from backjac.model.parameters import Params, module_of, named_parameters


class _Function(nn.Module):
    """Lets the engine record the calls of something that takes no hooks."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class Model:
    """A user's module or function, and the ``lossfunc`` that reads its output if there is one.

    Attributes:
        module: The model itself, or the module behind a method or a `functools.partial`.
        sample_axis: The ``batch_dim`` that this module was extended with.
        roots: That module, and the one behind ``lossfunc``.
    """

    def __init__(self, function: Callable[..., Any], lossfunc: Callable[..., Tensor] | None = None) -> None:
        self.function = function
        self.lossfunc = _no_loss if lossfunc is None else lossfunc
        for name, each in ("model", function), ("lossfunc", self.lossfunc):
            if isinstance(each, type) or not callable(each):
                got = f"{each!r}. Call a class first" if isinstance(each, type) else type(each).__name__
                raise TypeError(f"{name} must be a module or a function, but got {got}.")
        self.module, self._hooked = module_of(function), function
        self.sample_axis = batch_dim_of(self.module)
        if not isinstance(function, nn.Module) or isinstance(function, torch.jit.ScriptModule):
            wrapper = _Function(function)
            self._hooked = extend(wrapper, batch_dim=self.sample_axis) if self.sample_axis else wrapper
        self.roots = [module for module in (self.module, module_of(lossfunc)) if module is not None]
        self._called = weakref.WeakKeyDictionary[nn.Module, None]()  # a function may make a module for each call
        self._blocks: list[contextlib.ExitStack] = []  # those of `untouched`, the outermost first

    def modules(self) -> list[nn.Module]:
        """Every module, children included, that the two functions are, are bound to, or have called so far."""
        pending, found = [*self.roots, *self._called], dict[nn.Module, None]()
        for module in pending:  # An operator asks before every product, and modules() takes several times as long.
            if module not in found:
                found[module] = None
                pending += runtime.children(module)
        return list(found)

    def parameters(self, params: Params, leaves: Mapping[Tensor, Tensor] | None = None) -> dict[str, Tensor]:
        """``params`` by name, to differentiate by; by default the module's trainable ones.

        Inside `Gathering.whole`, pass the ``leaves`` that stand for the sharded parameters.
        """
        for module in self.roots:
            refuse_sharded(module, allow_fsdp2=bool(leaves))
        return named_parameters(self.function, params, leaves)

    def devices(self, parameters: Iterable[Tensor] = ()) -> list[torch.device]:
        """Those of these parameters and of the module's."""
        own = self.module.parameters() if self.module is not None else ()
        return list(dict.fromkeys(parameter.device for parameter in (*parameters, *own)))

    @contextlib.contextmanager
    def untouched(self) -> Iterator[None]:
        """The block works on copies of the buffers. Stay in it while a graph is in use: a checkpoint runs again."""
        with contextlib.ExitStack() as block:
            block.enter_context(spare_buffers(self.modules()))
            block.enter_context(Eager())  # compiled code hides the graph
            self._blocks.append(block)
            block.callback(self._blocks.pop)
            yield

    def recording(self, has_loss: bool = True) -> contextlib.AbstractContextManager[None]:
        """The engine sees what `__call__` and `loss` do in this block, which has grad mode on."""
        return recording(self._hooked, self.module, self.lossfunc, has_loss=has_loss)

    def __call__(self, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        """``model(x, *args, **kwargs)``. It may change x in place.

        A tuple or list holds positional arguments, and a dict keywords, unless x fits the signature only as a whole.
        """
        arguments = whole = (x, *args), kwargs
        if isinstance(x, Mapping):
            arguments = args, {**x, **kwargs}
        elif isinstance(x, tuple | list) and not isinstance(x, PackedSequence):
            arguments = (*x, *args), kwargs
        if arguments is not whole and not self.accepts(*arguments) and self.accepts(*whole):
            arguments = whole
        with self._noticing(self.function):
            return self._hooked(*arguments[0], **arguments[1])

    def loss(self, output: Any, y: Any) -> Tensor:
        """``lossfunc(output, y)``."""
        with self._noticing(self.lossfunc):
            return self.lossfunc(output, y)

    def accepts(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Whether these arguments fit the model's signature."""
        function = self.function.forward if isinstance(self.function, nn.Module) else self.function
        try:
            inspect.signature(function).bind(*args, **kwargs)
        except (TypeError, ValueError) as error:
            return isinstance(error, ValueError)  # a built-in has no signature to go by
        return True

    def _noticing(self, function: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
        """Only running a function shows which modules it uses. Each is spared from just before its first call."""
        if isinstance(function, nn.Module):
            return contextlib.nullcontext()
        known = functools.cache(lambda: set(self.modules()))

        def notice(module: nn.Module) -> None:
            if module is not self._hooked and module not in known():
                refuse_sharded(module)
                self._called[module] = None
                new = [part for part in module.modules() if part not in known()]
                known().update(new)
                for block in self._blocks:
                    block.enter_context(spare_buffers(new))

        return before_each_module(notice)


def moved_to(devices: Sequence[torch.device], batch: Any) -> Any:
    """On the model's device. A model on several places its data itself."""
    return map_tensors(lambda tensor: tensor.to(devices[0]), batch) if len(devices) == 1 else batch


def logits_in(result: Any) -> Any:
    """What a model's result has under that name, or None."""
    return result.get("logits") if isinstance(result, Mapping) else getattr(result, "logits", None)


def require_repeatable(result: Any, rerun: Callable[[], Any], devices: Iterable[torch.device]) -> None:
    """Refuse a model that does not give the same ``result`` when it is run again, up to rounding."""
    before = RandomState(devices)
    first, second = ([tensor for tensor in tensors_in(each) if tensor.requires_grad] for each in (result, rerun()))

    def differ(rounding: float) -> bool:
        pairs = ((one.detach(), other.detach()) for one, other in zip(first, second))
        return any(a.shape != b.shape or (a - b).norm() > rounding ** (2 / 3) * a.norm() for a, b in pairs)

    # A GPU adds in any order, which can flip a rounding inside the model. Dropout may change less than that.
    if differ(max((torch.finfo(tensor.dtype).eps for tensor in first), default=0)) and (
        not before.is_current() or differ(rounding_inside(first))
    ):
        raise NondeterminismError(
            "The model gives other outputs when it is run again on the same batch, as with dropout. Call "
            "model.eval(), or pass check_deterministic=False to accept one random draw."
        )


def _no_loss(output: Any, y: Any) -> Tensor:
    raise TypeError("lossfunc must be a module or a function, but got None.")
