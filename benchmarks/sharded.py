"""Each rank's memory under FSDP2, over gloo on loopback: ``python -m benchmarks.sharded``.

The model has 32 sharded layers of 512 × 512. The checkpointed one has layers of 64 × 64, and 4,096 rows on each rank.
A figure is the largest over the ranks, in MB. A peak is that of the resident set during the second pass, less what was
held before, as in `benchmarks.memory`. The operator holds its factors and their eigenvectors, and is built with room
for little more than all factors. The optimizer holds its factors and their inverses.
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
from backjac._trees import tensors_in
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


def _peak(model, run):
    """Of the second call, and its result."""
    for _ in range(2):
        result = None
        model.zero_grad()
        for parameter in model.parameters():
            vars(parameter).pop("kfac", None)
        Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
        before = resident("VmRSS")
        result = run()
    return resident("VmHWM") - before, result


def _pass(model, x, *extensions):
    def run():
        with backjac.extract(*extensions) if extensions else contextlib.nullcontext():
            F.mse_loss(model(x), x, reduction="sum").backward()

    return _peak(model, run)[0]


def _bytes(held):
    storages = (tensor.untyped_storage() for tensor in tensors_in(held) if not tensor.is_meta)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _extension(model, x):
    peak = _pass(model, x, KFAC())
    return _bytes([factor.to_local() for parameter in model.parameters() for factor in parameter.kfac]), peak


def _operator(model, x):
    backjac.set_memory_limit(110e6)
    peak, operator = _peak(model, lambda: backjac.operators.Kronecker(model, nn.MSELoss(), (x, x)))
    backjac.set_memory_limit(None)
    operator.logdet(1.0)
    return _bytes([(product.factors, product.bases) for product in operator._products]), peak


def _optimizer(model, x):
    def step():
        optimizer = backjac.optim.KFAC(model, damping=0.01)  # with which no factor is sketched
        F.mse_loss(model(x), x).backward()
        optimizer.step()
        optimizer.close()
        return [(state.get("factors"), state.get("inverses")) for state in optimizer.state.values()]

    peak, held = _peak(model, step)
    return _bytes(held), peak


def _rank(rank, size, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 64 << 10)
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", size), rank=rank, world_size=size)
    model, x = _sharded(nn.Sequential, WIDTH, nn.Tanh), torch.randn(16, WIDTH)
    figures = [_pass(model, x), *_extension(model, x), *_operator(model, torch.randn(WIDTH, WIDTH))]
    figures += _optimizer(model, x)
    model, x = _sharded(Checkpointed, 64, nn.GELU, nn.Tanh), torch.randn(8, 512, 64)
    figures += [_pass(model, x), _pass(model, x, ClippedGradSum(1.0))]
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
    factors = [f"{job}: {what}" for job in ("Extension", "Operator", "Optimizer") for what in ("held", "peak")]
    checkpointed = [f"Checkpointed {job}: peak" for job in ("gradient", "ClippedGradSum")]
    report.print_header("Ranks", "Gradient: peak", *factors, *checkpointed)
    for size in args.ranks:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.start_processes(_rank, (size, folder), size, start_method="forkserver")


if __name__ == "__main__":
    main()
