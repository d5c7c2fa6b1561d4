"""Every choice by cost, from shapes and device alone, so that results repeat from run to run.

The model counts multiply-adds inside a large matrix product as 1 each, and charges `MEMORY`
for each element that is written out and read back. Below, a block has T positions, and each of its
values is a matrix with L rows and R columns.
"""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

from backjac._memory import working_bytes

Method = Literal["unfold", "grouped"]

MEMORY = 32
"""What one element costs on its way to the cache and back, in multiply-adds."""

LANES = 8
"""PyTorch's CPU convolutions work on this many channels at once."""

GROUPED = 1.17
"""What a multiply-add costs inside PyTorch's weight gradient of a convolution."""

DEPTH = 1024
"""Terms per entry from which a matrix product no longer notices the pass over its result."""

PANEL_CHUNKS = 32
"""Chunks in a panel. A Gram matrix forms each panel once per other panel, so these are few and large."""

STRIP = 128
"""Least height of the strips in which one triangle of a symmetric product is computed."""


def items_per_chunk(elements: int, like: Tensor, chunks: int = 1) -> int:
    """How many items, of that many elements like those of ``like``, fit into ``chunks`` chunks: at least 1."""
    return max(1, chunks * working_bytes(like.device) // max(1, elements * like.element_size()))


def items_per_product(elements: int, positions: int, like: Tensor) -> int:
    """`items_per_chunk`, but enough items of that many positions to give a matrix product over them its `DEPTH`."""
    return max(items_per_chunk(elements, like), DEPTH // max(positions, 1))


def slices(length: int, step: int) -> list[slice]:
    """The fewest slices of at most ``step`` items that cover ``range(length)``, about equal in size."""
    count = -(-length // step)
    step = -(-length // max(count, 1))
    return [slice(start, min(start + step, length)) for start in range(0, length, max(step, 1))]


def materialize_cost(positions: int, rows: int, columns: int) -> int:
    """Forming one value from its factors: ``L R (T + MEMORY)``."""
    return rows * columns * (positions + MEMORY)


def gram_cost(position_pairs: int, features: float) -> float:
    """One inner product of two values, from the Gram matrices of their positions: ``T T' (features + 2 MEMORY)``."""
    return position_pairs * (features + 2 * MEMORY)


def mixed_gram_cost(positions: tuple[int, int], columns: tuple[int, int], gradients: int, inputs: int) -> float:
    """One inner product by way of `mixed_gram`, whose small matrix products run at half speed."""
    (mine, theirs), (v, w) = positions, columns
    return 2 * mine * (theirs * inputs / (v * w) + (theirs + MEMORY) * gradients / v + gradients)


def triangle_slices(size: int, depth: int, device: torch.device) -> list[slice]:
    """Row strips for a symmetric product with ``depth`` terms per entry. One strip is the full product."""
    worthwhile = device.type == "cpu" and depth >= DEPTH  # or mirroring the triangle costs more than it saves
    return slices(size, max(STRIP, size // 8) if worthwhile else max(size, 1))


def planar_patches(channels: int, kernel_width: int, output_width: int) -> bool:
    """Whether patches are copied in longer runs along the rows of the image than along its channels."""
    return output_width > min(channels * kernel_width, 8 * LANES)


def worth_a_call(elements: int, device: torch.device) -> bool:
    """Whether an operation on that many elements takes long enough to run in a Python loop."""
    return device.type == "cpu" and elements >= 1 << 16


def fills_lanes(channels: int, device: torch.device) -> bool:
    """Whether PyTorch's convolution can use its vector lanes, which it lays along the channels of its result."""
    return device.type != "cpu" or 2 * channels > LANES


def convolution_method(weight: torch.Size, groups: int, positions: int, area: int, reuse: int, like: Tensor) -> Method:
    """The cheaper way to form per-sample weight gradients of a convolution.

    "unfold" pays for writing the patches. "grouped" pays for a slower kernel, and for converting
    both images and the result to and from that kernel's layout.

    Args:
        weight: The shape of the weight.
        groups: The number of groups.
        positions: Where the kernel stops.
        area: The pixels in one channel of the image that it slides over.
        reuse: How many columns share one set of patches.
        like: Has the dtype and device to compute in.
    """
    filters, channels, patch = weight[0] // groups, weight[1], weight[1:].numel()
    on_cpu = like.device.type == "cpu"
    if on_cpu and like.dtype != torch.float32:
        return "unfold"  # PyTorch has no grouped kernel for these: it would loop over the samples.
    if filters == channels == 1 and groups > 1:  # Depthwise: these have a kernel of their own, except long 1-D ones.
        return "unfold" if on_cpu and len(weight) == 3 and patch > 3 else "grouped"
    if not on_cpu:
        return "unfold"  # One batched matrix product fills the device, whatever the number of groups.
    unfold = materialize_cost(positions, filters, patch) + MEMORY * positions * patch / max(reuse, 1)
    converting = 1.5 * filters * patch + 0.5 * (positions * filters + area * channels)
    multiplying = GROUPED * positions * filters * patch * (1 if channels >= LANES else 2)  # half-empty lanes
    return "grouped" if multiplying + MEMORY * converting < unfold else "unfold"
