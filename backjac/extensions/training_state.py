"""Whether the parameters and their ``.grad`` are still those of a batch.

A batch is the samples whose gradients are in ``.grad``, all taken at the same parameters. Fused optimizers,
``unscale_`` and changes through ``.data`` leave no trace in a tensor's version, so a few values are compared too,
and the norms of the parameters. Under ``accumulate=True``, so are those of ``.grad``.
"""

from __future__ import annotations

import enum
import math
import weakref
from collections.abc import Iterable, Sequence
from typing import NoReturn

import torch
from torch import Tensor, nn

from backjac._torch import foreach, version
from backjac.blocks.algebra import wide_dtype
from backjac.errors import UnsupportedError
from backjac.extensions.precision import read_all

Tensors = Sequence[Tensor | None]

_ROWS, _COLUMNS = 1024, 13  # of the grid of values that is kept of a large tensor
_PLAIN = Tensor, nn.Parameter


class Grads(enum.Enum):
    """What has become of ``.grad`` since a batch's last pass."""

    KEPT = enum.auto()
    UNWRITTEN = enum.auto()  #: neither by that pass nor since
    CHANGED = enum.auto()  #: in place, as by clipping
    REPLACED = enum.auto()
    CLEARED = enum.auto()


class TrainingState:
    """The parameters as a pass found them, and ``.grad`` as it left them. It keeps neither alive.

    Its methods take the same parameters again, with None for those that no longer count.

    Args:
        parameters: The parameters of the pass, and of the batch that it continues.
        is_thorough: Whether to read all of ``.grad``, for its norms.

    Attributes:
        norms: ‖p.grad‖ after the pass, for each parameter that had one, if `note_grads` was asked for them.
    """

    def __init__(self, parameters: Tensors, is_thorough: bool) -> None:
        self._is_thorough, self._parameters = is_thorough, _Snapshot(parameters, with_norms=True)
        self.norms: dict[int, Tensor] | None = None

    def note_grads(self, parameters: Tensors, with_norms: bool) -> None:
        """Record ``.grad`` as the pass has left it and, if ``with_norms``, its `norms`."""
        grads = _grads(parameters)
        self._grads = _Snapshot(grads, self._is_thorough)
        self._identities = [None if grad is None else weakref.ref(grad) for grad in grads]
        self.norms = grad_norms(parameters) if with_norms else None

    def grads(self, parameters: Tensors) -> Grads:
        now = _grads(parameters)
        written = {i: ref for i, ref in enumerate(self._identities) if ref and parameters[i] is not None}
        if not written:
            return Grads.UNWRITTEN if all(grad is None for grad in now) else Grads.CHANGED
        if any(now[i] is None for i in written):
            return Grads.CLEARED
        # A norm may be rounded in another way once DDP has moved the gradient into a bucket.
        differing = self._grads.differing(now, 1e-4)
        replaced = {i for i, ref in written.items() if ref() is not now[i]}
        changed = {*differing, *replaced, *self._grads.touched(now)}
        present = {i: grad for i in changed if (grad := now[i]) is not None and not grad.is_meta}
        nonzero = read_all([_local(grad).any() for grad in present.values()])
        zeros = {i for i, is_nonzero in zip(present, nonzero) if not is_nonzero}
        # One gradient may be zero by itself, and then be clipped along with the others. But then it makes no step.
        if zeros and (len(zeros) == len(present) or not zeros.isdisjoint(self._parameters.touched(parameters))):
            return Grads.CLEARED
        is_copy = not differing and not replaced.isdisjoint(self._grads.probes)  # as DDP makes, to fill its buckets
        return Grads.REPLACED if replaced and not is_copy else Grads.CHANGED if changed else Grads.KEPT

    def was_stepped(self, parameters: Tensors, models: Iterable[nn.Module]) -> bool:
        """Whether anything but a forward pass has written to the parameters."""
        parameters = _without_max_norm(parameters, models)
        return bool(self._parameters.touched(parameters) or self._parameters.differing(parameters))

    def goes_on(self, parameters: Tensors, grads: Grads, models: Iterable[nn.Module], in_one_block: bool) -> bool:
        """Whether a pass with ``accumulate=True`` adds to the batch, given `grads`. Raises if that cannot be told."""
        if grads is Grads.CLEARED and not in_one_block:
            return False
        if grads in (Grads.CLEARED, Grads.REPLACED):
            if not (self.was_stepped(parameters, models) or self._overflowed()):
                _refuse(f".grad was {grads.name.lower()}, but no optimizer has stepped", "leave .grad alone")
            return False
        touched, differing = self._parameters.touched(parameters), self._parameters.differing(parameters)
        steady = _without_max_norm(parameters, models) if touched or differing else parameters
        has_moved = any(steady[i] is not None for i in differing)
        if grads is not Grads.KEPT and has_moved:
            return False
        if has_moved or (grads is not Grads.KEPT and any(steady[i] is not None for i in touched)):
            _refuse("the parameters were changed, but .grad was not cleared", "leave the parameters alone")
        return True

    def _overflowed(self) -> bool:
        """Whether ``.grad`` was not finite, so that its step was skipped."""
        return not all(map(math.isfinite, read_all(self._grads.sizes())))


def grad_sizes(parameters: Tensors, is_thorough: bool) -> list[Tensor]:
    """Norms of ``.grad``, or without ``is_thorough`` of a few of its entries. All are zero if ``.grad`` is empty."""
    return _Snapshot(_grads(parameters), is_thorough).sizes()


def grad_norms(parameters: Tensors) -> dict[int, Tensor]:
    """‖p.grad‖ in at least float32, by the index of each parameter that has a gradient."""
    return _norms({i: _values(grad) for i, grad in enumerate(_grads(parameters)) if grad is not None})


class _Snapshot:
    """The versions, a few values and optionally the norms of some tensors, to tell later which have changed."""

    def __init__(self, tensors: Tensors, with_norms: bool) -> None:
        self._versions = [None if tensor is None else version(tensor) for tensor in tensors]
        known = {i: tensor for i, tensor in enumerate(tensors) if tensor is not None and not tensor.is_meta}
        self.probes = {i: _probe(known[i]).clone() for i in ({min(known), max(known)} if known else ())}
        self._norms = _norms({i: _local(tensor) for i, tensor in known.items()}) if with_norms else {}

    def sizes(self) -> list[Tensor]:
        """The recorded norms, or else the probes' norms: all zero if the tensors were, and all finite if they were."""
        return list((self._norms or _norms(self.probes)).values())

    def touched(self, tensors: Tensors) -> list[int]:
        """The indices of the tensors that have been written to in place, according to their versions."""
        return [
            i for i, (now, then) in enumerate(zip(tensors, self._versions)) if now is not None and version(now) != then
        ]

    def differing(self, tensors: Tensors, tolerance: float = 0.0) -> set[int]:
        """The indices of the tensors whose probe or norm has changed. ``tolerance`` is relative, for the norms."""
        present = {i: tensor for i, tensor in enumerate(tensors) if tensor is not None}
        found = {i for i, then in self.probes.items() if i in present and _differ(_probe(present[i]), then)}
        # Offloading changes no value, but how a norm is rounded.
        alike = [i for i, then in self._norms.items() if i in present and present[i].device == then.device]
        if norms := _norms({i: _local(present[i]) for i in alike}):
            values = read_all([*norms.values(), *(self._norms[i] for i in norms)])
            pairs = zip(norms, values, values[len(norms) :])
            found.update(i for i, now, then in pairs if _norms_differ(now, then, tolerance))
        return found


@torch.no_grad()
def _norms(tensors: dict[int, Tensor]) -> dict[int, Tensor]:
    """The Euclidean norm of each tensor, in at least float32, with one kernel for all of one type and dtype."""
    alike: dict[tuple[type, torch.dtype], dict[int, Tensor]] = {}
    for index, tensor in tensors.items():
        alike.setdefault((type(tensor), tensor.dtype), {})[index] = tensor
    norms: dict[int, Tensor] = {}
    for (kind, dtype), each in alike.items():
        if kind in _PLAIN:
            norms.update(zip(each, foreach.norm(list(each.values()), 2, dtype=wide_dtype(dtype))))
        else:  # for a DTensor, torch 2.14 takes that dtype for an axis
            norms.update({i: torch.linalg.vector_norm(x, dtype=wide_dtype(dtype)) for i, x in each.items()})
    return norms


def _probe(tensor: Tensor) -> Tensor:
    """The entries to compare: all of a small tensor, or a grid with many rows, since a step may change few rows."""
    tensor = _local(tensor).detach()
    if tensor.numel() <= _ROWS * _COLUMNS:
        return tensor
    if tensor.dim() == 1:
        return tensor[:: len(tensor) // (_ROWS * _COLUMNS)]
    return tensor[:: 1 + len(tensor) // _ROWS, :: 1 + tensor.size(1) // _COLUMNS]


def _local(tensor: Tensor) -> Tensor:
    """The values that this process holds, as a plain tensor or a parameter."""
    if type(tensor) in _PLAIN and not tensor.is_sparse:
        return tensor
    return _values(tensor.to_local() if hasattr(tensor, "to_local") else tensor)


def _values(tensor: Tensor) -> Tensor:
    return tensor.detach().coalesce().values() if tensor.is_sparse else tensor.detach()


def _differ(now: Tensor, then: Tensor) -> bool:
    now = now.to(then)  # offloading moves a tensor, and changes nothing
    return not torch.equal(now, then) and (now.shape != then.shape or not now.allclose(then, 0, 0, equal_nan=True))


def _norms_differ(now: float, then: float, tolerance: float) -> bool:
    return not math.isclose(now, then, rel_tol=tolerance) and (math.isfinite(now) or math.isfinite(then))


def _grads(parameters: Tensors) -> Tensors:
    return [None if parameter is None else parameter.grad for parameter in parameters]


def _without_max_norm(parameters: Tensors, models: Iterable[nn.Module]) -> Tensors:
    """The parameters, with None for the embedding tables that ``max_norm`` changes in every forward pass."""
    tables = (part for model in models for part in model.modules() if isinstance(part, nn.Embedding | nn.EmbeddingBag))
    restless = {table.weight for table in tables if table.max_norm is not None}
    return [None if parameter in restless else parameter for parameter in parameters] if restless else parameters


def _refuse(cause: str, to_continue: str) -> NoReturn:
    raise UnsupportedError(
        f"accumulate=True cannot tell whether this backward pass continues the batch: since the last one, {cause}. To "
        f"start a new batch, call zero_grad() and open a new extract block. To continue, {to_continue} in between."
    )
