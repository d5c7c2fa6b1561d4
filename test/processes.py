"""Real processes, which talk over gloo on loopback."""

import datetime
import multiprocessing
import os
import sys

import torch
import torch.distributed as dist


def join(rank, folder, name="group", size=2):
    store = dist.FileStore(str(folder / f"{name}.store"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=datetime.timedelta(seconds=90))


def spawn(work, folder, size=2):
    """Run ``work(rank, folder)`` in each, and wait for them."""
    # A server imports these once, which takes longer than most of the work does.
    multiprocessing.set_forkserver_preload(["pytest", "torch._dynamo", "torch.distributed.fsdp", "backjac"])
    torch.multiprocessing.start_processes(_run, (work, folder), nprocs=size, start_method="forkserver")


def _run(rank, work, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    work(rank, folder)
    if dist.is_initialized():
        dist.barrier()
    # PyTorch's caches keep gloo's threads alive, and one that frees a tensor while Python shuts down aborts it.
    os._exit(0)
