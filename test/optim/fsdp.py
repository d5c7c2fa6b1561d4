"""`KFAC` and `DiagonalNewton` under FSDP2, against one process on the joined batch. `test_distributed` runs these."""

import contextlib
import tempfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict

from backjac._shards import whole_tensor
from backjac.engine import ExactRoot
from backjac.errors import UnsupportedError
from backjac.optim import KFAC, DiagonalNewton, HessianFree, SkippedStepWarning, _diagonal
from test.training import fsdp_curvature
from test.training.fsdp_curvature import X, Y, own_rows, shard, summed

ALL = torch.arange(7)


class Model(fsdp_curvature.Model):
    """Without the tie, whose one Kronecker product depends on how the batch is cut."""

    def __init__(self, **options):
        super().__init__(**options)
        self.head.weight = nn.Parameter(self.embed.weight.detach().flip(0))


def weights(model):
    return [whole_tensor(parameter.detach()) for parameter in model.parameters()]


def train(model, optimizer, rows, steps):
    """The mean of the ranks' losses is the sum over all samples."""
    for step in steps:
        optimizer.zero_grad()
        loss = summed(model(X[rows]), Y.roll(step, 0)[rows])
        (loss * (1 if rows is ALL else dist.get_world_size())).backward()
        optimizer.step()
    return weights(model)


def same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-7, atol=1e-9)


def follows_one_process(rank, make, mesh=None, around=None, build=Model):
    plain, sharded = build(depth=2), shard(build(depth=2, around=around), mesh)
    alone, optimizer = make(plain), make(sharded)
    same(train(sharded, optimizer, own_rows(rank), range(3)), train(plain, alone, ALL, range(3)))
    same(optimizer.damping, alone.damping)
    return optimizer, alone


def exact(model, **options):
    return KFAC(model, fisher="exact", **options)


def held(optimizer, name):
    """How many entries each parameter has under this name on this rank."""
    states = (optimizer.state[p].get(name, ()) for group in optimizer.param_groups for p in group["params"])
    return torch.tensor([sum(each.numel() for each in state if not each.is_meta) for state in states])


def each_layer_is_on_one_rank(rank):
    optimizer, alone = follows_one_process(rank, exact)
    for name in "factors", "inverses":
        dist.all_reduce(total := held(optimizer, name))
        assert total.tolist() == held(alone, name).tolist()
        assert 0 < held(optimizer, name).sum() < 1.5 * total.sum() / dist.get_world_size()


def other_settings(rank):
    def groups(model):  # a weight and its bias are apart
        return [{"params": [p for p in model.parameters() if p.dim() == d], "weight_decay": d - 1} for d in (1, 2)]

    follows_one_process(rank, lambda model: exact(model, params=groups(model), ekfac=True), around={})
    one_layer = lambda model: exact(model, params=model.blocks[1].up.parameters(), norm_constraint=0.1)  # noqa: E731
    follows_one_process(rank, one_layer, mesh=(2, 1))


def tied_weights(rank):
    """Against one process whose micro-batches are the ranks' batches."""
    plain, model = fsdp_curvature.Model(depth=1), shard(fsdp_curvature.Model(depth=1))
    alone = exact(plain)
    for rows in map(own_rows, range(dist.get_world_size())):
        summed(plain(X[rows]), Y[rows]).backward()
    alone.step()
    same(train(model, exact(model), own_rows(rank), [0]), weights(plain))


def trained_weights(rank):
    def build(**options):
        for layer in (model := Model(**options)).blocks[0].up, model.blocks[1].up, model.blocks[1].down, model.embed:
            layer.weight.data.mul_(0.01)[0, 0] = 1
        return model

    optimizer, alone = follows_one_process(rank, exact, build=build)
    assert optimizer.state_dict()["shared"]["is_trained"]
    same(optimizer.clip_factor, alone.clip_factor)


def diagonal_newton(rank):
    with mock.patch.object(_diagonal, "SampledRoot", lambda *_: ExactRoot()):  # the ranks' draws are their own
        optimizer, alone = follows_one_process(rank, lambda model: DiagonalNewton(model, rho=1.0))
    assert 0 < optimizer.clipped_fraction == alone.clipped_fraction < 1


def micro_batches_in_a_closure(rank):
    """As Lightning runs them. FSDP is told to sum the gradients."""
    plain, model, rows = Model(depth=1), shard(Model(depth=1)), own_rows(rank)
    for module in model, *model.blocks, model.spare:
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
    optimizer = exact(model)

    def backward(rows, step, syncs):
        model.set_requires_gradient_sync(syncs)
        (loss := summed(model(X[rows]), Y.roll(step, 0)[rows])).backward()
        return loss.detach()

    for step in range(2):
        backward(rows, 5, True)
        model.zero_grad(set_to_none=not step)  # that pass counts for nothing
        backward(rows[:1], step, False)
        optimizer.step(lambda step=step: backward(rows[1:], step, True))
    same(weights(model), train(plain, exact(plain), ALL, range(2)))


@contextlib.contextmanager
def common_folder():
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folder := [own])
        yield folder[0]
        dist.barrier()


def resuming(rank):
    rows, model, twin, plain = own_rows(rank), shard(Model(depth=1)), shard(Model(depth=1)), Model(depth=1)
    optimizer = exact(model)
    start = [each.clone() for each in train(model, optimizer, rows, range(2))]
    shards, state = {name: each.clone() for name, each in model.state_dict().items()}, optimizer.state_dict()
    full = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True, cpu_offload=True)
    first_ranks = get_optimizer_state_dict(model, optimizer, options=full)

    def by_checkpoint(resumed):
        dcp.load(found := {"optimizer": get_optimizer_state_dict(twin, resumed)}, checkpoint_id=folder)
        set_optimizer_state_dict(twin, resumed, found["optimizer"])

    with common_folder() as folder:
        dcp.save({"optimizer": get_optimizer_state_dict(model, optimizer)}, checkpoint_id=folder)
        expected = train(model, optimizer, rows, [2])
        for load in (
            lambda resumed: resumed.load_state_dict(state),
            lambda resumed: set_optimizer_state_dict(twin, resumed, first_ranks, options=full),
            by_checkpoint,
        ):
            twin.load_state_dict(shards)
            load(resumed := KFAC(twin))
            assert torch.equal(held(resumed, "factors"), held(optimizer, "factors"))
            assert all(map(torch.equal, train(twin, resumed, rows, [2]), expected))
            resumed.close()
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(start), plain.parameters())
    (alone := KFAC(plain)).load_state_dict(state)
    same(train(plain, alone, ALL, [2]), expected)


def what_is_skipped_or_refused(rank):
    model, rows = shard(Model(depth=1)), own_rows(rank)
    optimizer, before = KFAC(model), weights(model)
    summed(model(X[rows]), Y[rows]).backward()
    model.blocks[0].gate.weight.grad.to_local().fill_(torch.nan)  # one rank has its only row
    with pytest.warns(SkippedStepWarning, match="not finite"):
        optimizer.step()
    same(weights(model), before)
    with pytest.raises(UnsupportedError, match="no closure"):
        optimizer.step(lambda: summed(model(X[rows]), Y[rows]))
    with pytest.raises(UnsupportedError, match="has not sharded"):
        optimizer.add_param_group({"params": nn.Parameter(torch.ones(2))})
    model.blocks[0].set_gradient_divide_factor(1.0)
    with pytest.raises(UnsupportedError, match="differ in their set_gradient_divide_factor"):
        optimizer = KFAC(model)
        summed(model(X[rows]), Y[rows]).backward()
        optimizer.step()
    for build in lambda: HessianFree(model), lambda: KFAC(model.blocks[0].up):
        with pytest.raises(UnsupportedError, match="sharded one"):
            build()


ON_TWO = [other_settings, trained_weights, micro_batches_in_a_closure, resuming, what_is_skipped_or_refused]
ON_THREE = [each_layer_is_on_one_rank, tied_weights, diagonal_newton]
