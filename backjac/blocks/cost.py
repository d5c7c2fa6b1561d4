"""The cost model. It chooses from shapes and device alone, so that results repeat from run to run.

The model counts multiply-adds inside a large matrix product as 1 each, and charges `MEMORY`
for each element that is written out and read back. Below, a block has T positions, and each of its
values is a matrix with L rows and R columns.
"""

from __future__ import annotations

import functools
from typing import Literal

import torch
from torch import Tensor

from backjac._memory import working_bytes

Method = Literal["unfold", "grouped"]

MEMORY = 32
"""The cost of writing one element to the cache and reading it back, in multiply-adds."""

HALF_MEMORY = 500
"""`MEMORY` where tensor cores multiply 16-bit operands. Fitted to per-sample norms of Linear layers on an H100."""

HALF = (torch.bfloat16, torch.float16)

LANES = 8
"""PyTorch's CPU convolutions work on this many channels at once."""

GROUPED = 1.17
"""The cost of one multiply-add inside PyTorch's kernel for a convolution's weight gradient."""

DEPTH = 1024
"""The inner dimension from which writing the result is a negligible part of a matrix product."""

PANEL_CHUNKS = 32
"""Chunks in a panel. A Gram matrix forms each panel once per other panel, so these are few and large."""

CONVOLUTION_CHUNKS = 3
"""Chunks in a CPU's tile of a convolution, which takes many calls to lay out. From 32 MB on, malloc maps new pages."""

STRIP = 128
"""Least height of the strips in which one triangle of a symmetric product is computed."""


@functools.cache
def on_cpu(device: torch.device) -> bool:
    """Whether to work in cache-sized pieces. Any other device, ``meta`` among them, wants few and large kernels."""
    return device.type == "cpu"


@functools.cache
def has_tensor_cores(device: torch.device) -> bool:
    """Whether the device multiplies 16-bit matrices into a float32 result. ``meta`` stands for a GPU that does."""
    if device.type != "cuda":
        return device.type == "meta"
    return torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)


def multiplies_half(first: Tensor, second: Tensor) -> bool:
    """Whether a product of the two is made from 16-bit operands."""
    return first.dtype in HALF and first.dtype == second.dtype and has_tensor_cores(first.device)


def items_per_chunk(elements: int, like: Tensor, chunks: int = 1) -> int:
    """How many items of ``elements`` entries, in the dtype of ``like``, fit into ``chunks`` chunks: at least 1."""
    return max(1, chunks * working_bytes(like.device) // max(1, elements * like.element_size()))


def chunks_beside(n_bytes: int, device: torch.device) -> int:
    """How many chunks a tile may take if the block's operands take ``n_bytes``: 1 on a CPU, and more elsewhere."""
    return 1 if on_cpu(device) else 2 + 3 * n_bytes // working_bytes(device)


def items_per_product(elements: int, positions: int, like: Tensor) -> int:
    """`items_per_chunk`, raised so that the items' ``positions`` add up to an inner dimension of about `DEPTH`."""
    return max(items_per_chunk(elements, like), DEPTH // max(positions, 1))


def slices(length: int, step: int) -> list[slice]:
    """The fewest slices of at most ``step`` items that cover ``range(length)``, about equal in size."""
    count = -(-length // step)
    step = -(-length // max(count, 1))
    return [slice(start, min(start + step, length)) for start in range(0, length, max(step, 1))]


def materialize_cost(positions: int, rows: int, columns: int, memory: float = MEMORY) -> float:
    """The cost of forming one value from its factors: ``L R (T + MEMORY)``."""
    return rows * columns * (positions + memory)


def gram_cost(position_pairs: int, features: float, extra: float = 0) -> float:
    """The cost of an inner product of two values by the Gram matrices of positions: ``T T' (features + 2 MEMORY)``."""
    return position_pairs * (features + 2 * MEMORY) + extra


def memory_cost(dtype: torch.dtype) -> int:
    """`MEMORY` for values formed from operands of that dtype. float16 operands give float32 values."""
    return HALF_MEMORY if dtype == torch.bfloat16 else 2 * HALF_MEMORY if dtype == torch.float16 else MEMORY


@functools.lru_cache(maxsize=1024)
def prefers_gram(
    sizes: tuple[int, int, int], features: float, count: int, with_total: bool, dtype: torch.dtype, device: torch.device
) -> bool:
    """Whether squared norms come cheaper from the Gram matrices of the positions than from the values.

    Args:
        sizes: T, L and R.
        features: The length of the two vectors of a position, over which the Gram matrices sum.
        count: The number of values.
        with_total: Whether their sum is wanted too. Without the values, that takes a product of its own.
        dtype: The dtype in which the operands are multiplied.
        device: The device of the operands.
    """
    positions, rows, columns = sizes
    memory, half = memory_cost(dtype), dtype in HALF
    calls = 1 << (19 if on_cpu(device) else 31 if half else 27)  # Gram matrices take about six more kernels
    extra = calls / max(count, 1) + with_total * positions * rows * columns
    if half:  # Tensor cores are so fast that reading the operands counts, and each pass over the float32 products.
        extra += HALF_MEMORY * positions * (features / 2 + 4 * positions)
        memory += with_total * memory // 2
    return gram_cost(positions**2, features, extra) < materialize_cost(positions, rows, columns, memory)


def mixed_gram_cost(positions: tuple[int, int], columns: tuple[int, int], gradients: int, inputs: int) -> float:
    """The cost of one inner product by `mixed_gram`, whose small matrix products run at half speed."""
    (mine, theirs), (v, w) = positions, columns
    return 2 * mine * (theirs * inputs / (v * w) + (theirs + MEMORY) * gradients / v + gradients)


def triangle_slices(size: int, depth: int, device: torch.device) -> list[slice]:
    """Row strips for a symmetric product with ``depth`` terms per entry. One strip is the full product."""
    if depth < STRIP if on_cpu(device) else min(size, depth // 2) < 2 * DEPTH:
        return slices(size, max(size, 1))  # Mirroring the triangle would cost more than it saves.
    least = STRIP if depth >= DEPTH else 2 * STRIP  # Shallow strips must be higher to repay their calls.
    return slices(size, max(least, size // 8) if on_cpu(device) else STRIP * -(-size // (4 * STRIP)))


def planar_patches(channels: int, kernel_width: int, output_width: int) -> bool:
    """Whether patches are copied in longer runs along the rows of the image than along its channels."""
    return output_width > min(channels * kernel_width, 8 * LANES)


def worth_a_call(elements: int, device: torch.device) -> bool:
    """Whether an operation on that many elements takes long enough to run in a Python loop."""
    return elements >= 1 << 16 and on_cpu(device)


def fills_lanes(channels: int, device: torch.device) -> bool:
    """Whether PyTorch's convolution can use its vector lanes, which it lays along the channels of its result."""
    return not on_cpu(device) or 2 * channels > LANES


def convolution_method(weight: torch.Size, groups: int, positions: int, area: int, reuse: int, like: Tensor) -> Method:
    """The cheaper way to form per-sample weight gradients of a convolution.

    "unfold" pays for writing the patches. "grouped" pays for a slower kernel, and for converting
    both images and the result to and from that kernel's layout.

    Args:
        weight: The shape of the weight.
        groups: The number of groups.
        positions: The number of positions of the kernel, which is that of the output pixels.
        area: The pixels in one channel of the image that it slides over.
        reuse: How many columns share one set of patches.
        like: A tensor with the dtype and device to compute in.
    """
    filters, channels, patch = weight[0] // groups, weight[1], weight[1:].numel()
    cpu = on_cpu(like.device)
    if cpu and like.dtype != torch.float32:
        return "unfold"  # PyTorch has no grouped kernel for these: it would loop over the samples.
    if filters == channels == 1 and groups > 1:  # Depthwise: these have a kernel of their own, except long 1-D ones.
        return "unfold" if cpu and len(weight) == 3 and patch > 3 else "grouped"
    if not cpu:
        return "unfold"  # One batched matrix product fills the device, whatever the number of groups.
    if patch == channels or materialize_cost(positions, filters, patch) < 1 << 18:
        return "unfold"  # The patches of a 1 x 1 kernel are a view, and small ones do not repay setting up a kernel.
    unfold = materialize_cost(positions, filters, patch) + MEMORY * positions * patch / max(reuse, 1)
    converting = 1.5 * filters * patch + 0.5 * (positions * filters + area * channels)
    multiplying = GROUPED * positions * filters * patch * (1 if channels >= LANES else 2)  # half-empty lanes
    return "grouped" if multiplying + MEMORY * converting < unfold else "unfold"
