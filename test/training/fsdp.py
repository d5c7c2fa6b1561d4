"""FSDP2 with uneven batches, against plain autograd on the joined batch. `test_distributed` runs these on its ranks."""

import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import backjac
from backjac import extensions as E
from backjac.errors import BatchError, UnsupportedError
from backjac.extensions import sharding
from test.reference import loop

IDS = torch.randint(7, (7, 4), generator=torch.Generator().manual_seed(0))
ROWS = [0, 1, 2], [3, 4, 5, 6]
BOUND = 3.0


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(6), nn.Linear(6, 5), nn.Linear(5, 6)
        self.scale = nn.Parameter(torch.rand(6))

    def forward(self, x):
        h = self.norm(x)
        h = F.scaled_dot_product_attention(*[h[:, None]] * 3, is_causal=True)[:, 0]
        return x + self.scale.exp() * self.down(F.gelu(self.up(h)))


class Model(nn.Module):
    """With tied weights, a frozen one and a layer that never runs."""

    def __init__(self, checkpointed=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head, self.spare = nn.Embedding(7, 6), nn.Linear(6, 7), nn.Linear(3, 3)
        self.blocks, self.checkpointed = nn.ModuleList([Block(), Block()]), checkpointed
        self.head.weight = self.embed.weight
        self.blocks[0].down.weight.requires_grad_(False)
        self.double()

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
        return self.head(x).clone()


def losses(model, rows):
    return F.cross_entropy(model(IDS[rows]).transpose(1, 2), IDS[rows].flip(1), reduction="none").sum(1)


def shares(model):
    return loop((losses(model, [row])[0] for row in range(7)), model)


def shard(model, mesh=(2,), **options):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh("cpu", mesh, mesh_dim_names=("replicate", "shard")[-len(mesh) :])
    for module in (*model.blocks, model.spare, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def asked():
    return E.BatchL2Grad(), E.BatchDotGrad(), E.SumGradSquared(), E.Variance(), E.ClippedGradSum(BOUND)


def compare(model, rank, expected=None, tolerance=1e-9):
    expected = expected or shares(Model())
    factors = (BOUND / torch.cat([g.flatten(1) for g in expected.values()], 1).norm(dim=1)).clamp(max=1)
    assert factors.min() < 1

    def same(found, right):
        assert (found - right).norm() <= tolerance * right.norm()

    for name, g in expected.items():
        parameter, own = model.get_parameter(name), g[ROWS[rank]].flatten(1)
        same(parameter.batch_l2, own.square().sum(1))
        if hasattr(parameter, "batch_dot"):
            same(parameter.batch_dot, own @ own.T)
        sums = {"sum_grad_squared": g.square().sum(0), "variance": g.var(0, correction=0)}
        sums |= {"clipped_grad_sum": torch.tensordot(factors, g, 1), **({"grad": g.sum(0) / 2} if g.any() else {})}
        for attribute, right in sums.items():
            value = getattr(parameter, attribute)
            assert (value.placements, value.dtype) == (parameter.placements, parameter.dtype)
            same(value.full_tensor(), right)


def backward(model, rows, *extensions, **options):
    with backjac.extract(*extensions, **options):
        losses(model, rows).sum().backward()


def quantities(rank):
    for model in (
        shard(backjac.extend(Model())),
        backjac.extend(shard(Model(checkpointed=True), reshard_after_forward=True)),
        backjac.extend(shard(Model(), mesh=(2, 1), reshard_after_forward=False)),
    ):
        for _ in range(2):
            model.zero_grad()
            backward(model, ROWS[rank], *asked())
            compare(model, rank)


def mixed_precision(rank):
    from torch.distributed.fsdp import MixedPrecisionPolicy

    model = backjac.extend(shard(Model().float(), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)))
    backward(model, ROWS[rank], *asked())
    compare(model, rank, tolerance=0.1)


def compiled_blocks(rank):
    model = Model()
    for block in model.blocks:
        block.compile(backend=lambda *_: pytest.fail("a block was compiled inside extract"))
    backjac.extend(shard(model))
    backward(model, ROWS[rank], *asked())
    compare(model, rank)


def micro_batches(rank):
    model, extensions = backjac.extend(shard(Model())), [each for each in asked() if each.attribute != "batch_dot"]
    for syncs, set_to_none in ((True, False), (False, True), (False, True)):
        for rows, is_last in ((ROWS[rank][:1], False), (ROWS[rank][1:], True)):
            model.set_requires_gradient_sync(syncs or is_last)
            backward(model, rows, *extensions, accumulate=True)
        compare(model, rank)
        model.zero_grad(set_to_none)


def alike_gradients(rank):
    """In float32, mean(g²) - mean(g)² would have no digits left."""
    from torch.distributed.fsdp import fully_shard

    x = 100 + 0.01 * torch.randn(24, 4)
    sharded, whole = (backjac.extend(nn.Linear(4, 2, bias=False)) for _ in range(2))
    fully_shard(sharded, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    for model in sharded, whole:
        with backjac.extract(E.Variance(), accumulate=True):
            for part in x.tensor_split([9])[rank].chunk(2):
                model(part).sum().backward()
    backjac.distributed.all_reduce(whole, reduction="sum")
    for variance in sharded.weight.variance.full_tensor(), whole.weight.variance:
        torch.testing.assert_close(variance.double(), x.double().var(0, correction=0).expand(2, 4), rtol=5e-3, atol=0)


def clipping_groups(rank):
    model = backjac.extend(shard(Model()))
    backward(model, ROWS[rank], E.ClippedGradSum(0.5, groups=[[p] for p in model.parameters()]))
    for name, g in shares(Model()).items():
        expected = torch.tensordot((0.5 / g.flatten(1).norm(dim=1)).clamp(max=1), g, 1)
        torch.testing.assert_close(model.get_parameter(name).clipped_grad_sum.full_tensor(), expected)


def nothing_stays_unsharded(rank):
    """While values are scattered, FSDP frees its weights as usual, and the values of earlier layers are gone."""
    model, scattered, values, gathered = backjac.extend(shard(Model())), sharding._Scattering.sum, [], []
    leaves = []
    for block in model.blocks:
        block.up.register_forward_hook(lambda module, *_: leaves.append(module.weight))

    def spy(pool, value):
        assert sum(each() is not None for each in values) < 4  # two for the weight and two for the bias of one layer
        values.append(weakref.ref(value))
        gathered.append([bool(leaf.untyped_storage().nbytes()) for leaf in leaves])
        return scattered(pool, value)

    sharding._Scattering.sum = spy
    try:
        backward(model, ROWS[rank], E.Variance())
    finally:
        sharding._Scattering.sum = scattered
    assert gathered.index([True, False]) > 0 and gathered[-1] == [False, False]


def noise_scale(rank):
    gradients = torch.cat([g[:6].flatten(1) for g in shares(Model()).values()], 1)
    trace = gradients.var(0).sum().item()
    for model in (shard(Model()), DistributedDataParallel(Model(), find_unused_parameters=True)):
        with backjac.extract(E.BatchL2Grad()):
            losses(backjac.extend(model), [3 * rank, 3 * rank + 1, 3 * rank + 2]).mean().backward()
        scale = backjac.gradient_noise_scale(getattr(model, "module", model))
        assert scale.trace == pytest.approx(trace)
        assert scale.squared_norm == pytest.approx(gradients.mean(0).square().sum().item() - trace / 6)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        (weight,) = ctx.saved_tensors
        assert weight.untyped_storage().nbytes()  # as a kernel would read it, past the dispatcher
        return grad @ weight, None


def operations_that_need_a_weight(rank):
    def custom():
        down = (model := Model()).blocks[0].down
        down.forward = lambda x: Product.apply(x, down.weight) + down.bias
        return model

    def normalised():
        nn.utils.parametrizations.weight_norm((model := Model()).blocks[1].up)
        return model

    def recurrent():
        (model := Model()).blocks[1].rnn = nn.LSTM(6, 6, batch_first=True)
        model.blocks[1].norm.register_forward_hook(lambda *call: model.blocks[1].rnn(call[2])[0])
        return model.float()  # which oneDNN fuses

    for make, tolerance in ((custom, 1e-9), (normalised, 1e-9), (recurrent, 1e-4)):
        backward(model := backjac.extend(shard(make())), ROWS[rank], *asked(), debug=True)
        compare(model, rank, shares(make().double()), tolerance)


def tokens_folded_time_first(rank):
    """The samples are followed through the nodes that FSDP and DDP put around a model."""

    def folding():
        (model := Model()).register_forward_hook(lambda _, args, out: out.transpose(0, 1).flatten(0, 1))
        return model

    expected, ids = shares(Model()), IDS[ROWS[rank]]
    norms = sum(each[ROWS[rank]].flatten(1).square().sum(1) for each in expected.values())
    for model in (
        backjac.extend(shard(folding())),
        DistributedDataParallel(backjac.extend(folding()), find_unused_parameters=True),
    ):
        with backjac.extract(E.BatchL2Grad()):
            F.cross_entropy(model(ids), ids.flip(1).T.flatten(), reduction="sum").backward()
        torch.testing.assert_close(sum(p.batch_l2 for p in model.parameters() if p.requires_grad), norms)


def refusals(rank):
    model = backjac.extend(shard(Model()))
    for extension in (E.BatchGrad(), E.BatchDiagGGNMC(), E.KFRA()):
        with pytest.raises(UnsupportedError, match=f"{type(extension).__name__} is not available"):
            backward(model, ROWS[rank], extension)
    with pytest.raises(UnsupportedError, match="create_graph"), backjac.extract(E.Variance()):
        losses(model, ROWS[rank]).sum().backward(create_graph=True)
    with pytest.raises(BatchError, match="empty batch"):
        backward(model, ROWS[rank][:rank], *asked())
    model.head.register_forward_hook(lambda head, _, out: out if rank else F.linear(_[0], head.weight))
    with pytest.raises(UnsupportedError, match="only some ranks used 'head.bias'"):
        backward(model, ROWS[rank], E.Variance())


CHECKS = [
    quantities,
    mixed_precision,
    compiled_blocks,
    micro_batches,
    alike_gradients,
    clipping_groups,
    nothing_stays_unsharded,
    noise_scale,
    operations_that_need_a_weight,
    tokens_folded_time_first,
    refusals,
]
