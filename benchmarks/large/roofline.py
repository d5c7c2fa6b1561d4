"""What a pass would ask of an H100, counted without one.

The models run at full size on the ``meta`` device, in bfloat16. Each operation is charged the longer of its arithmetic
and its memory traffic. This is an estimate for comparing versions, never a measurement.
"""

import collections
import weakref
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from benchmarks.large import passes
from benchmarks.large.models import MODELS

FLOPS = {torch.bfloat16: 600e12, torch.float16: 600e12, torch.float32: 45e12, torch.float64: 45e12}
BYTES, KERNEL = 2.7e12, 2e-6
FREE = ("empty", "new_empty", "_unsafe_view", "detach")


class Roofline(TorchDispatchMode):
    """Seconds on the device by operation and dtype, the number of kernels, and the most new memory alive at once."""

    def __init__(self):
        super().__init__()
        self.seconds, self.kernels, self.peak_bytes = collections.Counter(), 0, 0
        self._bytes, self._seen = 0, weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        operands, results = (_tensors(each) for each in ((args, kwargs), result))
        tensors, name = operands + results, func.overloadpacket.__name__
        if tensors and not func.is_view and not name.startswith(FREE):
            seconds = sum(min(t.numel() * t.element_size(), t.untyped_storage().nbytes()) for t in tensors) / BYTES
            if count := flop_registry.get(getattr(torch.ops.aten, name.rstrip("_"), None)):
                shapes = [a for a in args if not isinstance(a, torch.dtype)]
                seconds = max(seconds, count(*shapes, out_val=result) / FLOPS[tensors[0].dtype])
            self.seconds[f"{name} {str(tensors[0].dtype)[6:]}"] += max(seconds, KERNEL)
            self.kernels += 1
        self._seen.update(tensor.untyped_storage() for tensor in operands)
        for storage in (tensor.untyped_storage() for tensor in results):
            if storage not in self._seen:
                self._seen.add(storage)
                self._grow(storage.nbytes())
                weakref.finalize(storage, self._grow, -storage.nbytes())
        return result

    def _grow(self, size):
        self._bytes += size
        self.peak_bytes = max(self.peak_bytes, self._bytes)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _fused_attention(query, key, value, *args, is_causal=False, **kwargs):
    """The kernel that a GPU would choose; ``meta`` would write attention out."""
    key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
    return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, 0.0, is_causal)[0]


@mock.patch("torch.nn.functional.scaled_dot_product_attention", _fused_attention)
@mock.patch("transformers.masking_utils.find_packed_sequence_indices", lambda _: None)  # it reads values
def count(setup, workload):
    workload.model.zero_grad()
    run = setup(workload)
    with Roofline() as roofline:
        run()
    return roofline


def measure(name, args):
    """Yields ``{table: {row: figure}}`` for one model."""
    setups = {row: passes.PASSES[row] for row in passes.QUANTITIES} | {passes.PRIVATE: passes.private_step}
    if not (rows := [row for row in args.row if row in setups]):
        return
    workload = MODELS[name]("meta")
    workload.model.bfloat16()
    workload = workload._replace(x=workload.x.bfloat16() if workload.x.is_floating_point() else workload.x)
    plain = count(passes.gradient, workload)
    yield {
        "work": {"One plain gradient, ms": 1000 * plain.seconds.total()},
        "estimated memory": {"One plain gradient, GB": plain.peak_bytes / 1e9},
        "kernels": {"One plain gradient": plain.kernels},
    }
    for row in rows:
        ours = count(setups[row], workload)
        if args.profile:
            extra = (ours.seconds - plain.seconds).most_common(args.profile)
            print(f"{name}, {row}, ms beyond a gradient:", ", ".join(f"{op} {1000 * s:.1f}" for op, s in extra))
        yield {
            "work": {row: ours.seconds.total() / plain.seconds.total()},
            "estimated memory": {row: ours.peak_bytes / plain.peak_bytes},
            "kernels": {row: ours.kernels},
        }
