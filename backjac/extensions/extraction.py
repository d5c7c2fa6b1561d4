"""`extract`: compute extensions in the user's backward pass, and store them on the parameters."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from backjac._messages import shown
from backjac._ranks import is_distributed
from backjac._torch.compiler import Eager
from backjac.blocks.algebra import wide_dtype
from backjac.engine import (
    Backward,
    Gradient,
    Listener,
    Objective,
    Request,
    Results,
    compute,
    count_of_mean,
    following_losses,
    forward_pass,
    holds_samples,
    in_backward_order,
    listeners,
    loss_scale,
    objective_of,
    tabulate,
)
from backjac.errors import BatchError, NotExtendedError, UnsupportedError
from backjac.extensions.base import Extension, PerSample, Summed
from backjac.extensions.clipping import ClippedGradSum
from backjac.extensions.first_order import BatchL2Grad
from backjac.extensions.precision import narrows_range
from backjac.extensions.results import BatchResults
from backjac.extensions.sharding import Shards
from backjac.extensions.storage import StoredBatch, stored_on
from backjac.extensions.training_state import Grads, TrainingState, grad_sizes


class extract:
    """Within this block, a backward pass also stores each extension on every trainable parameter.

    Args:
        extensions: Instances from `backjac.extensions`. Extensions that are asked for together share their work.
        extension_hook: Called with each module, in the order of the backward pass, once the results are stored.
        debug: Print how each parameter is handled, as `explain` does.
        retain_graph: Keep the graph, as ``backward(retain_graph=True)`` does.
        accumulate: Treat successive passes as one batch, whose loss is the sum of their scalars. The batch goes on,
            also across blocks, for as long as ``.grad`` holds its gradients and the parameters stay as they are.
        dtype: The dtype of the stored results; by default each parameter's. They are computed in at least float32. A
            result that would overflow or underflow in ``dtype`` is refused. A clipped sum keeps at least float32.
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
                raise _NotAnExtension(f"extract takes instances from backjac.extensions, but got {shown(extension)}.")
            if accumulate:
                extension.check_accumulation()
        attributes = [extension.attribute for extension in extensions]
        if repeated := {name for name in attributes if attributes.count(name) > 1}:
            raise ValueError(f"Several extensions would write the attribute '{repeated.pop()}'. Ask for it once.")
        if extension_hook is not None and not callable(extension_hook):
            raise TypeError(f"extension_hook must be a function of a module, but got {shown(extension_hook)}.")
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(f"dtype must be a floating-point dtype such as torch.float32, but got {shown(dtype)}.")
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
    earlier: BatchResults | None
    batch: StoredBatch


class Extraction(Listener):
    """One open `extract` block."""

    _notes_norms = False  #: whether the norms of ``.grad`` are noted even if no `GradScaler` will change them

    def __init__(self, options: _Options) -> None:
        self._options, self._thread = options, threading.get_ident()
        self._token = object()  # stands for the block in its results, which outlive it
        self._retained: _Retained | None = None
        self._blocks = contextlib.ExitStack()
        self._blocks.enter_context(Eager())
        if any(isinstance(extension, ClippedGradSum) for extension in options.extensions):
            self._blocks.enter_context(following_losses())
        self.listen()

    def close(self) -> None:
        super().close()
        self._blocks.close()

    def request(self, backward: Backward) -> Request | None:
        # A pass belongs to the innermost block of its own thread or else, to that of the thread of the forward pass.
        innermost = {block._thread: block for block in listeners() if isinstance(block, Extraction)}
        own = innermost.get(threading.get_ident())
        if innermost.get(self._thread) is not self or own not in (self, None):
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
            with shards.whole() if shards else contextlib.nullcontext():
                print(tabulate((shards.graph if shards else objective).jacobian(independent=False)))
        return self._request(backward, objective, shards)

    def _request(self, backward: Backward, objective: Objective, shards: Shards | None) -> Request:
        extensions, _, _, retain_graph, accumulate, _ = self._options
        continued = self._continued(objective) if accumulate else {}
        earlier = _as_one([batch.read() for batch in continued], extensions, objective)
        found = _of_empty_batch(objective, extensions)
        samples = objective.samples if found is None else 0
        is_swept = False
        if samples and earlier and self._has_same_samples(earlier, backward, objective, bool(shards)):
            # The gradients of the two terms add up before anything is squared, so start again from their sum.
            (first, earlier, _), second = self._first_term(backward, objective, continued), backward
            backward = second._replace(roots=(*first.roots, *second.roots), grads=(*first.grads, *second.grads))
            found = compute(extensions, objective := objective_of(backward))
            samples, is_swept = objective.samples, any(each.seed == Gradient() for each in extensions)
        store = self._storing(backward, objective, shards, samples, earlier, continued)
        if shards:
            return shards.request(store, retain_graph)
        if found is None:
            quantities = [each if backward.create_graph else each._for_pass(objective) for each in extensions]
            return Request(objective, quantities, store, retain_graph)
        retain_graph = retain_graph or any(each.retains_graph for each in extensions)
        return Request(objective, (), lambda _: store(found), retain_graph, is_swept)

    def _storing(
        self,
        backward: Backward,
        objective: Objective,
        shards: Shards | None,
        samples: int,
        earlier: BatchResults | None,
        continued: dict[StoredBatch, Grads],
    ) -> Callable[[Sequence[Results]], None]:
        """Record the state of the parameters before the pass, and return the function that stores its results."""
        extensions, hook, _, retain_graph, accumulate, dtype = self._options
        parameters = list(objective.parameters.values())
        parameters = list(dict.fromkeys([*parameters, *earlier.parameters])) if earlier else parameters
        state, scale = TrainingState(parameters, accumulate), loss_scale(objective.roots[0][0])
        has_norms = any(isinstance(extension, BatchL2Grad) for extension in extensions)  # for the noise scale
        notes_norms = has_norms and (scale is not None or self._notes_norms)
        only_samples = all(
            b.is_all_of_grad and grads in (Grads.KEPT, Grads.UNWRITTEN) for b, grads in continued.items()
        )
        only_samples = only_samples and has_norms and backward.accumulate_grad
        before = grad_sizes(parameters, accumulate) if only_samples and not continued else ()
        before = [*before, *(size for batch in continued for size in batch.grads_before)]
        at_risk = _gradients_at_risk(objective, dtype)
        may_be_pooled = samples and not shards and is_distributed() and any(each._is_pooled for each in extensions)
        counted = count_of_mean(objective) if may_be_pooled else math.nan

        def store(found: Sequence[Results]) -> None:
            results = BatchResults.of_pass(objective, samples, extensions, found)._replace(counted=counted)
            results = earlier.joined(results, objective) if earlier else results
            state.note_grads(parameters, notes_norms)
            is_all_of_grad = only_samples and not (samples and (shards.graph if shards else objective).has_penalty)
            batch = StoredBatch(state, before, self._token, dtype, scale, is_all_of_grad)
            try:
                batch.write(results, objective.models, bool(backward.inputs), accumulate)
            except UnsupportedError:
                for leaf, gradient in at_risk.items():
                    leaf.grad = gradient
                raise
            keeps = accumulate and (backward.retain_graph or retain_graph) and not (backward.inputs or shards)
            self._retained = _Retained(backward, earlier, batch) if keeps else None
            for module in in_backward_order(objective) if hook else ():
                hook(module)  # type: ignore[misc]

        return store

    def _continued(self, objective: Objective) -> dict[StoredBatch, Grads]:
        """The batches that this pass adds to, with what has become of their ``.grad``."""
        continued = {}
        for batch in stored_on(objective.parameters.values()):
            grads = batch.state.grads(batch.parameters)
            if batch.holds_results and self._goes_on(batch, grads, objective):
                if batch.reduced:
                    raise UnsupportedError(
                        "accumulate=True cannot continue results that were reduced across ranks. Call all_reduce "
                        "after the last micro-batch, and zero_grad() to start a new batch."
                    )
                continued[batch] = grads
        return continued

    def _goes_on(self, batch: StoredBatch, grads: Grads, objective: Objective) -> bool:
        return batch.state.goes_on(batch.parameters, grads, objective.models, batch.block is self._token)

    def _has_same_samples(
        self, earlier: BatchResults, backward: Backward, objective: Objective, is_sharded: bool
    ) -> bool:
        """Whether the pass is a further term in the loss of samples that have been counted, where that matters."""
        calls = forward_pass(objective)
        shared = [each for each in earlier.forward_passes if not calls.isdisjoint(each)]
        if not shared or not any(e.seed == Gradient() or e._counts_samples for e in self._options.extensions):
            return False
        if backward.inputs or is_sharded or any(calls <= each or each <= calls for each in shared):
            return True
        if not holds_samples(calls & frozenset().union(*shared), objective):
            return False
        is_stated = calls != set(objective.calls)
        if not (objective.is_followed or is_stated):
            raise BatchError(
                "This backward pass shares layers of its forward pass with an earlier one, but its rows are not those "
                "of their input, so it may have the same samples or others. Name the sample of each output's rows with "
                "backjac.per_sample(output, ids)."
            )
        return True

    def _first_term(self, backward: Backward, objective: Objective, continued: Collection[StoredBatch]) -> _Retained:
        retained = self._retained
        if (
            not retained
            or list(continued) != [retained.batch]
            or backward.inputs
            or backward.create_graph
            or (retained.earlier and self._has_same_samples(retained.earlier, backward, objective, False))
        ):
            raise UnsupportedError(
                "This forward pass has been backpropagated before in this batch. Its terms can be joined sample by "
                "sample only if their backward passes follow each other in one extract block, with retain_graph=True "
                "and without inputs=, create_graph=True or FSDP. Add the terms and call backward once."
            )
        return retained


def _as_one(
    batches: Sequence[BatchResults], extensions: Sequence[Extension], objective: Objective
) -> BatchResults | None:
    """The earlier results that a pass continues, or None. Joins ``batches``, as parts of a model may each have one."""
    for extension in extensions if batches else ():
        extension.check_accumulation()
        if any(extension.attribute not in batch.values for batch in batches):
            raise UnsupportedError(
                f"accumulate=True cannot continue '{extension.attribute}', which the earlier micro-batches did not "
                "compute. Ask each micro-batch for the same extensions, or call zero_grad() to start a new batch."
            )
        if len(batches) > 1 and extension._counts_samples:
            raise UnsupportedError(
                f"accumulate=True cannot continue '{extension.attribute}': the parameters hold results for different "
                "batches, so their samples would not line up. Call zero_grad() to start a new batch."
            )
    return functools.reduce(lambda a, b: a.joined(b, objective), batches) if batches else None


def _of_empty_batch(objective: Objective, extensions: Sequence[Extension]) -> list[Results] | None:
    """Results of zeros if an empty batch is clipped, or else None. An empty Poisson sample still needs its noise."""
    if not any(isinstance(extension, ClippedGradSum) for extension in extensions):
        return None
    is_defined = all(
        isinstance(each, Summed | PerSample) and each.seed == Gradient() and not getattr(each, "subsampling", None)
        for each in extensions
    )
    if not is_defined or not objective.is_empty:
        return None
    return [extension._zeros(list(objective.parameters.values()), 0, objective) for extension in extensions]


def _gradients_at_risk(objective: Objective, dtype: torch.dtype | None) -> dict[Tensor, Tensor | None]:
    """Copies of ``.grad`` to restore if the results do not fit their dtype. Empty if they are sure to fit."""
    dtypes = {parameter.dtype for parameter in objective.parameters.values()}
    if not any(narrows_range(wide_dtype(each), dtype or each) for each in dtypes):
        return {}
    return {leaf: None if leaf.grad is None else leaf.grad.clone() for leaf in objective.leaves}


class _NotAnExtension(TypeError, ValueError):
    """A TypeError, and also the ValueError that scripts written for BackPACK expect."""
