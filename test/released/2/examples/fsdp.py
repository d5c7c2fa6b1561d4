"""Per-sample norms, clipped sums and the gradient noise scale of a small Llama whose weights FSDP2 shards.

    torchrun --nproc-per-node 2 examples/fsdp.py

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
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import backjac
from backjac.extensions import BatchL2Grad, ClippedGradSum

MAX_NORM, BATCH = 1.0, 8  # the batch of each rank


def train(args, device):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, tie_word_embeddings=True, use_cache=False, **sizes))
    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    backjac.extend(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    lines = torch.tensor(list(Path(__file__).read_bytes()), device=device).unfold(0, 33, 1)  # it learns its own text
    torch.manual_seed(dist.get_rank())
    for step in range(1, 6 if args.quick else 51):
        ids = lines[torch.randint(len(lines), (BATCH,))]
        optimizer.zero_grad()
        with backjac.extract(BatchL2Grad(), ClippedGradSum(MAX_NORM)):
            logits = model(ids[:, :-1]).logits
            loss = F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="sum")
            loss.backward()

        norms = sum(p.batch_l2 for p in model.parameters()).sqrt()  # [BATCH]: this rank's samples
        noise_scale = backjac.gradient_noise_scale(model)  # over the samples of all ranks
        for p in model.parameters():  # a DTensor like p, which holds the samples of all ranks
            p.grad = p.clipped_grad_sum / (BATCH * dist.get_world_size())
        optimizer.step()
        if dist.get_rank() == 0 and step % 5 == 0:
            print(
                f"step {step}: loss {loss / ids[:, 1:].numel():.2f}, largest norm on rank 0 {norms.max():.1f}, "
                f"noise scale {noise_scale:.1f}"
            )
    dist.barrier()
    dist.destroy_process_group()
    sys.stdout.flush()
    os._exit(0)  # PyTorch's caches keep gloo's threads alive, and they may abort Python as it shuts down


def local_rank(rank, store, args):
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    train(args, torch.device("cpu"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few seconds")
    args = parser.parse_args()
    if not dist.is_torchelastic_launched():
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(local_rank, (Path(folder, "store").as_uri(), args), nprocs=2)
    elif torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
        train(args, torch.device("cuda"))
    else:
        dist.init_process_group("gloo")
        train(args, torch.device("cpu"))
