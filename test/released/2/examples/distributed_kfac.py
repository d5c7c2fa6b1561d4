"""Train a CNN on scikit-learn's digits with K-FAC, on several processes.

    torchrun --nproc-per-node 2 examples/distributed_kfac.py

Without torchrun, the script starts two processes on this computer itself.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from backjac.optim import KFAC


def train(args):
    torch.manual_seed(0)
    x, y = map(torch.as_tensor, load_digits(return_X_y=True))
    x, (seen, unseen) = x.float().view(-1, 1, 8, 8) / 16, torch.randperm(len(x)).split(1536)
    data = TensorDataset(x[seen], y[seen])
    sampler = DistributedSampler(data)
    layers = [nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(256, 10)]
    model = DistributedDataParallel(nn.Sequential(*layers))
    optimizer = KFAC(model)  # averages its factors over the ranks, and shares out their inversion

    for epoch in range(2 if args.quick else 8):
        sampler.set_epoch(epoch)
        for inputs, labels in DataLoader(data, batch_size=64, sampler=sampler):
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
        if dist.get_rank() == 0:
            with torch.no_grad():
                accuracy = (model.module(x[unseen]).argmax(1) == y[unseen]).float().mean()
            print(f"epoch {epoch + 1} on {dist.get_world_size()} ranks: test accuracy {accuracy:.1%}")

    if dist.get_rank() == 0:  # all ranks hold the same state, so one checkpoint serves them all
        args.out.mkdir(parents=True, exist_ok=True)
        torch.save({"model": model.module.state_dict(), "optimizer": optimizer.state_dict()}, args.out / "kfac.pt")
        print("Saved", args.out / "kfac.pt")
    dist.barrier()  # or gloo's threads may still be freeing tensors when Python exits, which aborts it
    dist.destroy_process_group()


def local_rank(rank, store, args):
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    train(args)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few seconds")
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the checkpoint")
    args = parser.parse_args()
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
        train(args)
    else:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(local_rank, (Path(folder, "store").as_uri(), args), nprocs=2)
