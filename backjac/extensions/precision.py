"""Results are computed in at least float32, and rounded once, when they are stored."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from backjac._shards import whole_tensor
from backjac._torch import foreach, version
from backjac.blocks.algebra import wide_dtype
from backjac.engine import name_of
from backjac.errors import UnsupportedError

_SMALL = 2**16  #: up to this many entries, a kernel's launch costs more than its work

_unrounded = WeakIdKeyDictionary()  #: stored sum -> (its version, the sum before rounding); dies with the stored sum


@functools.cache
def narrows_range(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether ``target`` has fewer exponent bits than ``source``: from float32, true of float16 but not bfloat16."""
    return source.is_floating_point and target.is_floating_point and torch.finfo(target).tiny > torch.finfo(source).tiny


def check_range(results: Sequence[tuple[str, Tensor, Any]], dtype: torch.dtype | None) -> None:
    """Raise if a value would overflow or underflow only by being stored. It reads from the device once at most.

    A tensor underflows if even its largest entry would be left with fewer than 7 bits.

    Args:
        results: Triples of an attribute's name, a parameter and its value, which is a tensor or a list of tensors.
        dtype: The dtype that the values will be stored in; None for each parameter's own.
    """
    exposed = [
        (attribute, parameter, tensor.detach())
        for attribute, parameter, value in results
        for tensor in _tensors(value)
        if narrows_range(tensor.dtype, dtype or parameter.dtype) and tensor.numel() and not tensor.is_meta
    ]
    if not exposed:
        return
    peaks = foreach.norm([tensor for _, _, tensor in exposed], math.inf)
    for (attribute, parameter, tensor), peak in zip(exposed, read_all(peaks)):
        target = dtype or parameter.dtype
        limits = torch.finfo(target)
        if limits.max < peak < math.inf or 0 < peak < 64 * limits.tiny * limits.eps:
            raise UnsupportedError(
                f"'{attribute}' of {name_of(parameter)} has entries up to {peak:.3g}, which "
                f"{'overflow' if peak > 1 else 'underflow'} in {target}. Store the results wider, with "
                f"extract(..., dtype={tensor.dtype})."
            )


def read_all(scalars: Sequence[Tensor]) -> list[Any]:
    """The values of these 0-dimensional tensors, by one transfer to the host."""
    scalars = list(map(whole_tensor, scalars))
    return torch.stack([each.to(scalars[0].device) for each in scalars]).tolist() if scalars else []


def round_all(values: dict[Tensor, Any], dtype: torch.dtype | None, stays_wide: bool, remember: bool) -> None:
    """Replace each parameter's value by one in ``dtype``, or else in the parameter's.

    Args:
        values: Tensors and lists of them are rounded. Anything else stays.
        dtype: The dtype to round to; None for each parameter's own.
        stays_wide: Use float32 in place of anything narrower.
        remember: Keep the tensors as they were, for `unrounded`.
    """
    targets, sources = [], []
    for parameter, value in values.items():
        target = wide_dtype(dtype or parameter.dtype) if stays_wide else dtype or parameter.dtype
        if isinstance(value, list):
            values[parameter] = [each.to(target) if isinstance(each, Tensor) else each for each in value]
        elif isinstance(value, Tensor) and value.dtype != target:
            if value.numel() > _SMALL or value.requires_grad or remember:
                values[parameter] = rounded = value.to(target)
                if remember and value.itemsize > target.itemsize:
                    _unrounded[rounded] = version(rounded), value
            else:
                values[parameter] = rounded = torch.empty_like(value, dtype=target)
                targets.append(rounded)
                sources.append(value)
    if targets:
        foreach.copy_(targets, sources)


def unrounded(value: Any) -> Any:
    """The value as it was before `round_all`, if that was remembered and it is unchanged since. Otherwise ``value``."""
    known = _unrounded.get(value) if isinstance(value, Tensor) and len(_unrounded) else None
    return known[1] if known and known[0] == version(value) else value


def _tensors(value: Any) -> Sequence[Tensor]:
    if isinstance(value, Tensor):
        return (value,)
    return [each for each in value if isinstance(each, Tensor)] if isinstance(value, list) else ()
