"""Two processes, under DDP and under FSDP2. One start serves all cases."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from backjac.errors import CoupledSamplesError, SlowPathWarning, UnsupportedError
from test import processes
from test.privacy.common import Net, classify, mlp, points, private
from test.reference.private import flat, mean_clipped_gradient


def replicated(model):
    return DistributedDataParallel(model)


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    for layer in (each for each in list(model.modules())[1:] if isinstance(each, nn.Linear)):
        fully_shard(layer)
    return fully_shard(model)


def gradient_of(model):
    return flat(getattr(p.grad, "full_tensor", p.grad.clone)() for p in model.parameters())


def is_right(wrap):
    """With 13 items, the ranks' last micro-batches have one item and none."""
    for size, bad in (3, False), (None, False), (2, True):
        plain, data = mlp(), points(13)
        data.tensors[0][9, 0] *= torch.nan if bad else 1
        model = wrap(copy.deepcopy(plain))
        for _ in private(model, classify, data, 0.0, micro_batch_size=size, steps=2):
            torch.testing.assert_close(gradient_of(model), mean_clipped_gradient(plain, classify, data, 1.0))


def adds_noise_once(wrap):
    """Some of the batches are empty, on one rank or on both."""
    model = wrap(nn.Sequential(nn.Linear(200, 100, bias=False)))
    settings = {"batch_size": 2, "steps": 8, "noise_multiplier": 3.0, "generator": None if dist.get_rank() else SEEDED}
    for _ in private(model, lambda model, x: model(x).sum(), torch.zeros(9, 200), **settings):
        noise = gradient_of(model)
        dist.all_gather(both := [noise.clone(), noise.clone()], noise)
        assert torch.equal(*both) and noise.std() == pytest.approx(1.5, rel=0.03)
        assert noise.view(2, -1).corrcoef()[0, 1].abs() < 0.05


SEEDED = torch.Generator().manual_seed(0)


def draws_each_item_at_most_once(wrap):
    model = wrap(nn.Sequential(nn.Linear(40, 1, bias=False)))
    training = private(model, lambda model, x: model(x).sum(), torch.eye(40), batch_size=16, steps=12)
    drawn = 16 * torch.stack([gradient_of(model) for _ in training])
    assert set(drawn.flatten().tolist()) == {0, 1} and drawn.mean() == pytest.approx(0.4, abs=0.07)


def refuses_on_all_ranks(wrap):
    model = wrap(Net(lambda s, x: s.a(x - x.mean(0)), a=mlp()))
    with pytest.raises(CoupledSamplesError):
        list(private(model, classify, points()))
    with pytest.raises(ValueError, match="ranks differ"):
        list(private(wrap(mlp()), classify, points(12 + dist.get_rank())))


class Checkpointed(nn.Sequential):
    def forward(self, x):
        for block in self:
            x = checkpoint(block, x, use_reentrant=False)
        return x


def keeps_what_checkpoints_save(wrap):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Tanh(), nn.Linear(4, 4)) for _ in range(5)]
    plain, data, storages, alive = Checkpointed(*blocks, mlp()).double(), points(), [], []
    model = wrap(copy.deepcopy(plain))

    def note(module, inputs):
        alive.append(sum(not storage.expired() for storage in storages))
        storages.append(StorageWeakRef(inputs[0].untyped_storage()))

    for block in getattr(model, "module", model)[:5]:
        block[1].register_forward_pre_hook(note)
    for _ in private(model, classify, data, 0.0, steps=2):
        torch.testing.assert_close(gradient_of(model), mean_clipped_gradient(plain, classify, data, 1.0))
    assert len(alive) >= 20 and max(alive) <= 1


def refuses_what_the_loss_may_not_use():
    other, model = replicated(mlp()), sharded(mlp())
    with pytest.raises(ValueError, match="DistributedDataParallel that is not the model"):
        list(private(other.module, lambda _, batch: classify(other, batch), points()))
    with pytest.raises(UnsupportedError, match="reads the parameter '0.weight' while it is sharded"):
        list(private(model, lambda m, batch: m[0].weight.square().sum().full_tensor() + classify(m, batch), points()))


def work(rank, folder):
    processes.join(rank, folder)
    warnings.simplefilter("error", SlowPathWarning)
    for wrap in replicated, sharded:
        for case in is_right, adds_noise_once, draws_each_item_at_most_once, refuses_on_all_ranks:
            torch.manual_seed(0)
            case(wrap)
    keeps_what_checkpoints_save(sharded)
    refuses_what_the_loss_may_not_use()


def test_two_ranks(tmp_path):
    processes.spawn(work, tmp_path)
