"""Each rank's memory under FSDP2, over gloo on loopback: ``python -m benchmarks.sharded``.

The model has 32 sharded layers of 512 × 512. The checkpointed one has layers of 64 × 64, and 4,096 rows on each rank.
A figure is the largest over the ranks, in MB. A peak is that of the
resident set during the second pass, less what was held before, as in `benchmarks.memory`.
"""

import argparse
import contextlib
import ctypes
import multiprocessing
import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard

import backjac
from backjac.extensions import KFAC, ClippedGradSum
from benchmarks import report
from benchmarks.memory import M_MMAP_THRESHOLD, Checkpointed, resident

WIDTH, DEPTH = 512, 32


def _sharded(container, width, *layers):
    torch.manual_seed(0)
    model = container(*(nn.Sequential(nn.Linear(width, width), *(kind() for kind in layers)) for _ in range(DEPTH)))
    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return backjac.extend(model)


def _peak(model, x, *extensions):
    for _ in range(2):
        model.zero_grad()
        for parameter in model.parameters():
            vars(parameter).pop("kfac", None)
        Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
        before = resident("VmRSS")
        with backjac.extract(*extensions) if extensions else contextlib.nullcontext():
            F.mse_loss(model(x), x, reduction="sum").backward()
    return resident("VmHWM") - before


def _rank(rank, size, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 64 << 10)
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", size), rank=rank, world_size=size)
    model, x = _sharded(nn.Sequential, WIDTH, nn.Tanh), torch.randn(16, WIDTH)
    figures = [_peak(model, x), _peak(model, x, KFAC())]
    figures.insert(0, sum(f.to_local().untyped_storage().nbytes() for p in model.parameters() for f in p.kfac))
    model, x = _sharded(Checkpointed, 64, nn.GELU, nn.Tanh), torch.randn(8, 512, 64)
    figures += [_peak(model, x), _peak(model, x, ClippedGradSum(1.0))]
    dist.all_reduce(largest := torch.tensor(figures), dist.ReduceOp.MAX)
    if not rank:
        report.print_row(size, *(report.figure(each / 1e6) for each in largest.tolist()))
    dist.barrier()
    os._exit(0)  # gloo's threads may abort Python's own shutdown


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", nargs="+", type=int, default=[1, 2, 3])
    args = parser.parse_args()
    multiprocessing.set_forkserver_preload(["benchmarks.memory", "torch.distributed.fsdp", "torch._dynamo"])
    print(report.hardware(torch.device("cpu")))
    peaks = "gradient", "KFAC", "checkpointed gradient", "checkpointed ClippedGradSum"
    report.print_header("Ranks", "Factors held", *(f"Peak: {each}" for each in peaks))
    for size in args.ranks:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.start_processes(_rank, (size, folder), size, start_method="forkserver")


if __name__ == "__main__":
    main()
