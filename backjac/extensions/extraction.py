"""`extract`: compute extensions in the user's backward pass, and store them on the parameters."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from backjac.engine import Objective, Results
from backjac.engine._torch import version
from backjac.engine.backward.gradient_hooks import Backward
from backjac.engine.backward.listeners import Listener, listeners, objective_of
from backjac.engine.backward.run import Request
from backjac.engine.explanation import tabulate
from backjac.errors import NotExtendedError, UnsupportedError
from backjac.extensions.base import Extension, Result


class _Pass(NamedTuple):
    """What ``accumulate=True`` and `all_reduce` need of a parameter's last pass. Values stay on the parameter alone."""

    results: dict[str, Result]
    grad: tuple[weakref.ref[Tensor], int] | None
    extensions: Sequence[Extension]
    reduced: bool = False  #: whether the values are now those of all ranks

    def was_cleared(self, grad: Tensor | None) -> bool:
        """Whether ``zero_grad`` has been called since."""
        if self.grad is None or grad is None:
            return self.grad is not None
        return (self.grad[0]() is not grad or self.grad[1] != version(grad)) and not grad.any()


last_passes = WeakIdKeyDictionary()


class extract:
    """Within this block, a backward pass also stores each extension on every trainable parameter.

    Args:
        extensions: Instances from `backjac.extensions`. Those asked for together share their work.
        extension_hook: Called with each module of the model, the last first, once the results are stored.
        debug: Print how each parameter is handled, as `explain` does.
        retain_graph: Keep the graph, as ``backward(retain_graph=True)`` does.
        accumulate: Treat successive passes as one batch, whose loss is the sum of their scalars. The batch goes on
            through the block, and from earlier blocks unless ``zero_grad`` has been called since.
    """

    def __init__(
        self,
        *extensions: Extension,
        extension_hook: Callable[[nn.Module], Any] | None = None,
        debug: bool = False,
        retain_graph: bool = False,
        accumulate: bool = False,
    ) -> None:
        for extension in extensions:
            if isinstance(extension, type) and issubclass(extension, Extension):
                name = extension.__name__
                raise _NotAnExtension(f"extract got the class {name} in place of an instance. Write {name}().")
            if not isinstance(extension, Extension):
                raise _NotAnExtension(f"extract takes instances from backjac.extensions, but got {extension!r}.")
            if accumulate:
                extension.check_accumulation()
        attributes = [extension.attribute for extension in extensions]
        if repeated := {name for name in attributes if attributes.count(name) > 1}:
            raise ValueError(f"Several extensions would write the attribute '{repeated.pop()}'. Ask for it once.")
        if extension_hook is not None and not callable(extension_hook):
            raise TypeError(f"extension_hook must be a function of a module, but got {extension_hook!r}.")
        self._new = functools.partial(_Extraction, extensions, extension_hook, debug, retain_graph, accumulate)
        self._open: dict[int, list[_Extraction]] = {}  # by thread, since threads may share this object

    def __enter__(self) -> extract:
        self._open.setdefault(threading.get_ident(), []).append(self._new())
        return self

    def __exit__(self, *exception: object) -> None:
        self._open[threading.get_ident()].pop().close()


class _Extraction(Listener):
    """One open `extract` block."""

    def __init__(
        self,
        extensions: Sequence[Extension],
        hook: Callable[[nn.Module], Any] | None,
        debug: bool,
        retain_graph: bool,
        accumulate: bool,
    ) -> None:
        self._extensions, self._hook, self._debug = extensions, hook, debug
        self._retain_graph, self._accumulate = retain_graph, accumulate
        self._thread, self._has_run = threading.get_ident(), False
        self.listen()

    def request(self, backward: Backward) -> Request | None:
        # A pass belongs to the innermost block of its own thread or else, to that of the thread of the forward pass.
        innermost = {block._thread: block for block in listeners() if isinstance(block, _Extraction)}
        own = innermost.get(threading.get_ident())
        if innermost[self._thread] is not self or own not in (self, None):
            return None
        objective = objective_of(backward)
        if own is None and not any(call.thread == self._thread for call in objective.calls):
            return None
        if not objective.outputs:
            raise NotExtendedError(
                "This backward pass under extract met no output of an extended model. Call backjac.extend(model) "
                "before the forward pass, and make that pass with model(x), outside backjac.disable() and without "
                "torch.compile. The model must return its tensors bare, or in tuples, lists, mappings or dataclasses."
            )
        if not objective.parameters:
            return None
        if self._debug:
            print(tabulate(objective.jacobian(independent=False)))
        earlier = self._earlier_results(objective)
        return Request(
            objective, self._extensions, functools.partial(self._store, objective, earlier), self._retain_graph
        )

    def _earlier_results(self, objective: Objective) -> dict[tuple[Tensor, str], Result]:
        """The results that this pass continues."""
        passes: dict[Tensor, _Pass] = {p: last_passes[p] for p in objective.parameters.values() if p in last_passes}
        if not self._accumulate:
            return {}
        with_grad = [last.was_cleared(p.grad) for p, last in passes.items() if last.grad]
        if not self._has_run and with_grad and all(with_grad):
            return {}
        if any(last.reduced for last in passes.values()):
            raise UnsupportedError(
                "accumulate=True cannot continue results that were reduced across ranks. Call all_reduce after the "
                "last micro-batch, and zero_grad() to start a new batch."
            )
        earlier = {}
        for parameter, last in passes.items():
            stored = {name: result for name, result in last.results.items() if hasattr(parameter, name)}
            for name in (extension.attribute for extension in self._extensions if stored):
                if name not in last.results:
                    raise UnsupportedError(
                        f"accumulate=True cannot continue '{name}', which the earlier micro-batches did not compute. "
                        "Ask each micro-batch for the same extensions, or call zero_grad() to start a new batch."
                    )
                if name in stored:
                    earlier[parameter, name] = stored[name]._replace(value=getattr(parameter, name))
        return earlier

    def _store(self, objective: Objective, earlier: dict[tuple[Tensor, str], Result], found: Sequence[Results]) -> None:
        for parameter in objective.parameters.values():
            summaries = {}
            for extension, values in zip(self._extensions, found):
                result = extension.result(parameter, values.pop(parameter), objective.samples)
                if old := earlier.pop((parameter, extension.attribute), None):
                    result = extension.merge(old, result)
                setattr(parameter, extension.attribute, result.value)
                summaries[extension.attribute] = result._replace(value=None)
            grad = parameter.grad
            last_passes[parameter] = _Pass(
                summaries, None if grad is None else (weakref.ref(grad), version(grad)), self._extensions
            )
        self._has_run = True
        if self._hook:
            for module in reversed(dict.fromkeys(part for model in objective.models for part in model.modules())):
                self._hook(module)


class _NotAnExtension(TypeError, ValueError):
    """A TypeError, and also the ValueError that scripts written for BackPACK expect."""
