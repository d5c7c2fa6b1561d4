"""Two real processes, which talk over gloo on loopback."""

import datetime
import os
import sys

import torch
import torch.distributed as dist


def join(rank, folder, name="group"):
    store = dist.FileStore(str(folder / f"{name}.store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=datetime.timedelta(seconds=90))


def spawn(work, folder):
    """Run ``work(rank, folder)`` in both, and wait for them."""
    torch.multiprocessing.spawn(_run, (work, folder), nprocs=2)


def _run(rank, work, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    work(rank, folder)
    if dist.is_initialized():
        dist.barrier()
    # PyTorch's caches keep gloo's threads alive, and one that frees a tensor while Python shuts down aborts it.
    os._exit(0)
