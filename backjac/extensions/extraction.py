"""`extract`: compute extensions in the user's backward pass, and store them on the parameters."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from backjac._torch.compiler import Eager
from backjac.blocks.algebra import wide_dtype
from backjac.engine import Gradient, Objective, Results, compute
from backjac.engine.backward.gradient_hooks import Backward
from backjac.engine.backward.listeners import Listener, listeners, objective_of
from backjac.engine.backward.run import Request
from backjac.engine.explanation import tabulate
from backjac.errors import AmbiguityWarning, NotExtendedError, UnsupportedError
from backjac.extensions.base import Extension, PerSample, Summed
from backjac.extensions.batches import (
    Batch,
    Earlier,
    Pass,
    batches_of,
    continued,
    forward_pass,
    was_cleared,
    was_stepped,
)
from backjac.extensions.clipping import ClippedGradSum
from backjac.extensions.hook_order import in_backward_order
from backjac.extensions.precision import narrows_range
from backjac.extensions.sharding import Shards


class extract:
    """Within this block, a backward pass also stores each extension on every trainable parameter.

    Args:
        extensions: Instances from `backjac.extensions`. Those asked for together share their work.
        extension_hook: Called with each module, in the order of the backward pass, once the results are stored.
        debug: Print how each parameter is handled, as `explain` does.
        retain_graph: Keep the graph, as ``backward(retain_graph=True)`` does.
        accumulate: Treat successive passes as one batch, whose loss is the sum of their scalars. The batch goes on,
            also from earlier blocks, until ``zero_grad`` is called. Inside one block, only an optimizer's step
            together with ``zero_grad`` ends it.
        dtype: Of the results; by default each parameter's. They are computed and added up in at least float32 either
            way. One that would overflow or underflow by being stored is refused.
    """

    def __init__(
        self,
        *extensions: Extension,
        extension_hook: Callable[[nn.Module], Any] | None = None,
        debug: bool = False,
        retain_graph: bool = False,
        accumulate: bool = False,
        dtype: torch.dtype | None = None,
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
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(f"dtype must be a floating-point dtype such as torch.float32, but got {dtype!r}.")
        self._options = _Options(extensions, extension_hook, debug, retain_graph, accumulate, dtype)
        self._open: dict[int, list[Extraction]] = {}  # by thread, since threads may share this object

    def __enter__(self) -> extract:
        self._open.setdefault(threading.get_ident(), []).append(Extraction(self._options))
        return self

    def __exit__(self, *exception: object) -> None:
        self._open[threading.get_ident()].pop().close()


class _Options(NamedTuple):
    extensions: Sequence[Extension]
    hook: Callable[[nn.Module], Any] | None
    debug: bool
    retain_graph: bool
    accumulate: bool
    dtype: torch.dtype | None


class _Retained(NamedTuple):
    """The last backward pass, if it kept its graph: another may add a term to the loss of the same samples."""

    backward: Backward
    earlier: Earlier


class Extraction(Listener):
    """One open `extract` block."""

    def __init__(self, options: _Options) -> None:
        self._options, self._thread = options, threading.get_ident()
        self._batch: Batch | None = None
        self._retained: _Retained | None = None
        self._eager = Eager()
        self.listen()

    def close(self) -> None:
        super().close()
        self._eager.close()

    def request(self, backward: Backward) -> Request | None:
        # A pass belongs to the innermost block of its own thread or else, to that of the thread of the forward pass.
        innermost = {block._thread: block for block in listeners() if isinstance(block, Extraction)}
        own = innermost.get(threading.get_ident())
        if innermost[self._thread] is not self or own not in (self, None):
            return None
        objective = objective_of(backward)
        if own is None and not any(call.thread == self._thread for call in objective.calls):
            return None
        if not objective.outputs:
            raise NotExtendedError(
                "This backward pass under extract met no output of an extended model. Call backjac.extend(model) "
                "before the forward pass, make that pass with model(x), outside backjac.disable(), and keep the model "
                "in a variable until backward. Under torch.compile, make the pass inside the extract block, where it "
                "runs eagerly. The model must return its tensors bare, or in tuples, lists, mappings or dataclasses; "
                "pass any others through backjac.per_sample."
            )
        if shards := Shards.of(objective, backward, self._options.extensions):
            objective = shards.stored
        if not objective.parameters:
            return None
        if self._options.debug:
            print(tabulate((shards.graph if shards else objective).jacobian(independent=False)))
        return self._request(backward, objective, shards)

    def _request(self, backward: Backward, objective: Objective, shards: Shards | None) -> Request:
        extensions, _, _, retain_graph, accumulate, dtype = self._options
        earlier = self._earlier(objective) if accumulate else Earlier()
        found = _of_empty_batch(objective, extensions)
        samples = objective.samples if found is None else 0
        if samples and (retained := self._same_samples(backward, objective, earlier)):
            # The gradients of the two terms add up before anything is squared, so start again from their sum.
            (first, earlier), second = retained, backward
            backward = second._replace(roots=(*first.roots, *second.roots), grads=(*first.grads, *second.grads))
            found = compute(extensions, objective := objective_of(backward))
        keeps = accumulate and (backward.retain_graph or retain_graph) and not (backward.inputs or shards)
        this = Pass(objective, samples, extensions, dtype, accumulate, bool(backward.inputs), earlier)
        store = functools.partial(
            self._store, this, _Retained(backward, earlier) if keeps else None, _gradients_at_risk(objective, dtype)
        )
        if shards:
            return Request(shards.graph, shards.quantities, store, retain_graph)
        if found is None:
            quantities = [each if backward.create_graph else each._for_pass(objective) for each in extensions]
            return Request(objective, quantities, store, retain_graph)
        return Request(objective, (), lambda _: store(found), retain_graph or any(e.retains_graph for e in extensions))

    def _earlier(self, objective: Objective) -> Earlier:
        """The results that this pass continues: those of the last passes, unless ``zero_grad`` has been called."""
        batches = batches_of(list(objective.parameters.values()))
        for batch in batches:
            if was_cleared(records := batch.records()):
                if batch is not self._batch or was_stepped(records):
                    return Earlier()
                warnings.warn(
                    "zero_grad was called between two backward passes of one extract(..., accumulate=True) block, with "
                    "no optimizer step. They still count as one batch. To start a new one, open a new block.",
                    AmbiguityWarning,
                    stacklevel=2,
                )
        return continued(batches, self._options.extensions)

    def _same_samples(self, backward: Backward, objective: Objective, earlier: Earlier) -> _Retained | None:
        """The earlier pass whose forward pass this one backpropagates again, if there is one."""
        calls = forward_pass(objective) if earlier.forward_passes else frozenset()
        shared = [each for each in earlier.forward_passes if not calls.isdisjoint(each)]
        if not shared or not any(e.seed == Gradient() or e._counts_samples for e in self._options.extensions):
            return None
        if not any(calls <= each or each <= calls for each in shared):
            warnings.warn(
                "Two backward passes under accumulate=True share a part of their forward pass, and count as different "
                "samples. If they are terms of the same samples' loss, add the terms and call backward once.",
                AmbiguityWarning,
                stacklevel=2,
            )
            return None
        is_last = self._batch is not None and shared == self._batch.forward_passes[-1:]
        if not (is_last and self._retained) or backward.inputs or backward.create_graph:
            raise UnsupportedError(
                "This forward pass has been backpropagated before in this batch. Its terms can be joined sample by "
                "sample only if their backward passes follow each other in one extract block, with retain_graph=True "
                "and without inputs=, create_graph=True or FSDP. Add the terms and call backward once."
            )
        return self._retained

    def _store(
        self, this: Pass, retained: _Retained | None, gradients: dict[Tensor, Tensor | None], found: Sequence[Results]
    ) -> None:
        try:
            self._batch, self._retained = this.store(found), retained
        except UnsupportedError:
            for leaf, gradient in gradients.items():
                leaf.grad = gradient
            raise
        if hook := self._options.hook:
            for module in in_backward_order(this.objective):
                hook(module)


def _of_empty_batch(objective: Objective, extensions: Sequence[Extension]) -> list[Results] | None:
    """Zeros, if the batch is empty and is being clipped: a Poisson sample may be, and its step still needs noise."""
    if not any(isinstance(extension, ClippedGradSum) for extension in extensions):
        return None
    is_defined = all(
        isinstance(each, Summed | PerSample) and each.seed == Gradient() and not getattr(each, "subsampling", None)
        for each in extensions
    )
    if not is_defined or any(owners is None or owners.samples for owners in objective.outputs.values()):
        return None
    return [extension._zeros(list(objective.parameters.values()), 0, objective) for extension in extensions]


def _gradients_at_risk(objective: Objective, dtype: torch.dtype | None) -> dict[Tensor, Tensor | None]:
    """Copies of ``.grad`` to go back to, if results may turn out not to fit their dtype once the pass has run."""
    dtypes = {parameter.dtype for parameter in objective.parameters.values()}
    if not any(narrows_range(wide_dtype(each), dtype or each) for each in dtypes):
        return {}
    return {leaf: None if leaf.grad is None else leaf.grad.clone() for leaf in objective.leaves}


class _NotAnExtension(TypeError, ValueError):
    """A TypeError, and also the ValueError that scripts written for BackPACK expect."""
