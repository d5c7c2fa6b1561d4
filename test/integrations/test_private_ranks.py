"""`make_private` on two processes, under the DDP of Trainer and of Lightning."""

import os

import lightning
import torch
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch.utils.data import DataLoader

from backjac.integrations import lightning as for_lightning
from backjac.integrations import transformers as for_trainer
from test import processes
from test.integrations.test_private import NOISELESS, Module, assert_step, fitter, trainer
from test.privacy.common import classify, llama, mlp, own_loss, pad, points, texts
from test.reference.private import mean_clipped_gradient


def work(rank, folder):
    processes.join(rank, folder)
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    os.environ |= {name: str(value) for name, value in ranks.items()} | {"MASTER_ADDR": "127.0.0.1"}
    torch.manual_seed(0)

    model, data = llama(), texts([3, 9, 5, 2, 9, 7] * 2)
    expected, made = mean_clipped_gradient(model, own_loss, data, 0.5, pad), trainer(folder, model, data)
    for_trainer.make_private(made, **NOISELESS)
    assert_step(model, made.train, expected, 1e-4)
    assert isinstance(made.model_wrapped, torch.nn.parallel.DistributedDataParallel)

    net, data = mlp(), points(24)
    strategy = lightning.pytorch.strategies.DDPStrategy(cluster_environment=TorchElasticEnvironment())
    expected, made = mean_clipped_gradient(net, classify, data, 0.5), fitter(folder, strategy=strategy, devices=2)
    for_lightning.make_private(made, **NOISELESS)
    assert_step(net, lambda: made.fit(Module(net), DataLoader(data, 4)), expected, 1e-9)
    assert made.global_step == 1 and made.world_size == 2


def test_two_ranks(tmp_path):
    processes.spawn(work, tmp_path)
