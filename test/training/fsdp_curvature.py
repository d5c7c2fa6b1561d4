"""Sweeps under FSDP2, on any number of ranks, against plain autograd on the joined batch.

`test_distributed` runs these. The batches are uneven, and so are the parameters' shards. The gate has one row,
so some ranks hold none of it.
"""

import contextlib
import functools
import tempfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import backjac
from backjac import _memory
from backjac import extensions as E
from backjac import operators as O
from backjac._torch.fsdp import Unit
from backjac.engine.samples.jacobian import SampleJacobian
from backjac.errors import NonFiniteError, SubsamplingError, UnsupportedError
from backjac.operators._problem import Problem
from test import reference
from test.reference.kronecker import kronecker_factors

X, Y = torch.randint(5, (2, 7, 2), generator=torch.Generator().manual_seed(0))
KEEPING_PRODUCTS = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])


class Block(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.up, self.down, self.gate, self.run = nn.Linear(4, 5), nn.Linear(5, 4), nn.Linear(4, 1), run

    def forward(self, x):
        return x + self.run(lambda x: self.down(self.up(x).tanh()) * self.gate(x), x)


class Model(nn.Module):
    """With tied weights, a frozen one and a layer that never runs. Checkpoints are around the blocks, or inside."""

    def __init__(self, around=None, inside=None, depth=3):
        super().__init__()
        torch.manual_seed(0)
        self.run, inner = (call if o is None else functools.partial(recomputed, **o) for o in (around, inside))
        self.embed, self.head, self.spare = nn.Embedding(5, 4), nn.Linear(4, 5), nn.Linear(2, 2)
        self.blocks, self.head.weight = nn.ModuleList(Block(inner) for _ in range(depth)), self.embed.weight
        self.blocks[0].down.weight.requires_grad_(False)
        self.double()

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = self.run(block, x)
        return self.head(x).clone()


def call(function, x):
    return function(x)


def recomputed(function, x, **options):
    return checkpoint(function, x, use_reentrant=False, **options)


def summed(output, y=Y):
    return F.cross_entropy(output.flatten(0, 1), y.flatten(), reduction="sum")


def own_rows(rank):
    return torch.arange(7).tensor_split([2] if dist.get_world_size() == 2 else [1, 3])[rank]


def shard(model, mesh=None, **options):
    from torch.distributed.fsdp import fully_shard

    shape = mesh or (dist.get_world_size(),)
    mesh = dist.device_mesh.init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    for module in (*model.blocks, model.spare, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def backward(model, rows, *extensions, lossfunc=summed, **options):
    with backjac.extract(*extensions, **options):
        lossfunc(model(X[rows]), Y[rows]).backward()


def same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-12)


def whole(model, attribute):
    """By name, once it is known that this rank holds no more than its rows."""

    def gathered(value):
        own, parts = value.to_local(), value.device_mesh.size(-1)
        assert own.untyped_storage().nbytes() <= -(-len(value) // parts) * value.shape[1:].numel() * own.itemsize
        return value.full_tensor()

    values = {name: getattr(p, attribute) for name, p in model.named_parameters() if p.requires_grad}
    return {name: [*map(gathered, v)] if isinstance(v, list) else gathered(v) for name, v in values.items()}


@functools.cache
def expected():
    model = Model()
    output, shares = model(X), reference.loop((summed(model(x[None]), y) for x, y in zip(X, Y)), model)
    values, vectors = torch.linalg.eigh(reference.hessian_at(summed, output).reshape(70, 70))
    root = (vectors * values.clamp(min=0).sqrt()).T.reshape(70, 7, 1, 2, 5)
    columns = (root * torch.eye(7).view(7, 7, 1, 1)).transpose(1, 2).reshape(-1, 7, 2, 5)  # each touches one sample
    factors = (2 / torch.cat([g.flatten(1) for g in shares.values()], 1).norm(dim=1)).clamp(max=1)
    assert factors.min() < 1
    return {
        "diag_ggn_exact": reference.diagonals(model, reference.ggn_blocks(model, model(X), summed)),
        "diag_h": reference.diagonals(model, reference.hessian_blocks(model, summed(model(X)))),
        "kflr": kronecker_factors(model, model(X), columns),
        "sum_grad_squared": {name: g.square().sum(0) for name, g in shares.items()},
        "clipped_grad_sum": {name: torch.tensordot(factors, g, 1) for name, g in shares.items()},
        "grad": {name: g.sum(0) for name, g in shares.items() if g.any()},
    }


def compare(model, extensions):
    for extension in extensions:
        for name, found in whole(model, extension.attribute).items():
            if (right := expected()[extension.attribute][name]) is None:  # the factors of an unused parameter
                assert not found[0].any()
            else:
                same(found, right)
    for name, total in expected()["grad"].items():
        same(model.get_parameter(name).grad.full_tensor(), total / dist.get_world_size())


def exact_curvature(rank):
    """The ranks make different numbers of sweeps, as their batches' sizes would let them."""
    asked = E.DiagGGNExact(), E.SumGradSquared(), E.KFLR(), E.DiagHessian(), E.ClippedGradSum(2.0)
    with mock.patch.object(SampleJacobian, "chunk_size", 4 + 3 * rank):
        backward(model := shard(backjac.extend(Model()), reshard_after_forward=True), own_rows(rank), *asked)
    compare(model, asked)


def checkpoints_and_micro_batches(rank):
    asked, size = (E.DiagGGNExact(), E.KFLR(), E.ClippedGradSum(2.0)), dist.get_world_size()
    for model in shard(Model(around={})), shard(Model(inside={"context_fn": KEEPING_PRODUCTS})):
        backward(backjac.extend(model), own_rows(rank), *asked)
        compare(model, asked)
    model = backjac.extend(shard(Model(), mesh=(size, 1) if size == 3 else None, reshard_after_forward=size == 3))
    for rows in torch.arange(7).tensor_split(2 * size)[rank::size]:
        backward(model, rows, *asked, accumulate=True)
    compare(model, asked)


def sampled_curvature(rank):
    """The draws are this rank's own, so the model without FSDP gets the same."""
    sharded, plain = backjac.extend(shard(Model())), backjac.extend(Model())
    for model in sharded, plain:
        kinds = E.DiagGGNMC, E.KFAC, E.DiagHessianMC
        backward(model, own_rows(rank), *(kind(2, generator=torch.Generator().manual_seed(rank)) for kind in kinds))
    backjac.distributed.all_reduce(plain, reduction="sum")
    for attribute in "diag_ggn_mc", "kfac", "diag_h_mc":
        found = whole(sharded, attribute)
        same(found, {name: getattr(plain.get_parameter(name), attribute) for name in found})


def a_loss_that_is_concave_on_some_ranks(rank):
    signs = torch.tensor([-1.0, 1, 1, -1, 1, -1, 1])[:, None, None]
    plain, model, rows = Model(), backjac.extend(shard(Model())), own_rows(rank)
    backward(model, rows, E.DiagGGNExact(), lossfunc=lambda f, _: (signs[rows] * f.square()).sum())
    blocks = reference.ggn_blocks(plain, plain(X), lambda f: (signs * f.square()).sum())
    same(whole(model, "diag_ggn_exact"), reference.diagonals(plain, blocks))


def a_refusal_on_one_rank_reaches_all(rank):
    model = backjac.extend(shard(Model()))
    with pytest.raises(SubsamplingError, match="index 3"):
        backward(model, own_rows(rank), E.DiagGGNExact(subsampling=[3]))  # only the last rank has so many
    backward(model, own_rows(rank), E.DiagGGNExact())
    compare(model, [E.DiagGGNExact()])


@contextlib.contextmanager
def watching(model):
    """Gives, for each all-gather of backjac's, how many blocks then have their weights."""
    leaves, counts, gather = {}, [], Unit.gather
    for block in model.blocks:
        block.up.register_forward_pre_hook(lambda module, _: leaves.update({module: module.weight}))

    def spy(unit):
        gather(unit)
        counts.append(sum(bool(leaf.untyped_storage().nbytes()) for leaf in leaves.values()))

    with mock.patch.object(Unit, "gather", spy):
        yield counts


def a_sweep_gathers_each_block_once_and_frees_it(rank):
    for options in ({}, {"around": {}}):
        with watching(model := backjac.extend(shard(Model(depth=5, **options)))) as counts:
            backward(model, own_rows(rank), E.KFAC())
        assert len(counts) == 5 and max(counts) == 2


def clipping_keeps_what_checkpoints_save(rank):
    model, storages, alive = backjac.extend(shard(Model(around={}, depth=5))), [], []

    def note(module, inputs):
        alive.append(sum(not storage.expired() for storage in storages))
        storages.append(StorageWeakRef(inputs[0].untyped_storage()))

    loss = summed(model(X[own_rows(rank)]), Y[own_rows(rank)])
    for block in model.blocks:
        block.down.register_forward_pre_hook(note)
    with backjac.extract(E.ClippedGradSum(2.0)):
        loss.backward()
    assert len(alive) >= 10 and max(alive) <= 1


def flat_shares(model):
    return torch.cat([g.flatten(1) for g in reference.loop(map(summed, model(X).split(1), Y), model).values()], 1)


def own_batches(rank):
    """Several on the last rank, and none on the first of three."""
    rows = own_rows(rank) if dist.get_world_size() == 2 else torch.arange(7).tensor_split([0, 2])[rank]
    return [(X[part], Y[part]) for part in rows.split(3) if len(part)]


def averaged(output, y=Y):
    return F.cross_entropy(output.flatten(0, 1), y.flatten())


def operators(rank):
    plain, model, data = Model(depth=2), shard(Model(around={}, depth=2), reshard_after_forward=True), own_batches(rank)
    ggn, shares = reference.ggn(plain(X), averaged, plain), flat_shares(plain)
    vectors = torch.randn(len(ggn), 2, dtype=torch.float64)
    for kind, matrix in (
        (O.GGN, ggn),
        (O.Hessian, reference.hessian(averaged(plain(X)), plain)),
        (O.Fisher, shares.T @ shares / 14),
    ):
        same(kind(model, averaged, data) @ vectors, matrix @ vectors)
    same(O.Diagonal(model, averaged, data).diagonal(), ggn.diagonal())
    options = {"kind": "empirical", "ekfac": True}
    same(O.Kronecker(model, averaged, data, **options).trace(), shares.square().sum() / 14)
    assert all(hasattr(p, "device_mesh") and p.grad is None for p in model.parameters())


def kronecker_factors_are_shared_out(rank):
    """Against the operator of one process. With little room, each rank's layers get a pass of their own."""
    plain, model, size = Model(depth=2), shard(Model(depth=2)), dist.get_world_size()
    batches = [batch for each in range(size) for batch in own_batches(each)]
    vector = torch.randn(sum(p.numel() for p in plain.parameters() if p.requires_grad), dtype=torch.float64)
    spying = {"autospec": True, "side_effect": Problem.visit}
    for ekfac, limit in (False, None), (True, 3000):
        options = {"kind": "ggn", "ekfac": ekfac, "check_deterministic": False, "summed": True}
        alone = O.Kronecker(plain, averaged, batches, **options)
        with mock.patch.object(_memory, "_limit", limit), mock.patch.object(Problem, "visit", **spying) as visit:
            operator = O.Kronecker(model, averaged, own_batches(rank), **options)
        assert visit.call_count == (2 * size - 1 if limit else 0)
        held = torch.tensor([len(operator._products)])
        assert 0 < held < len(alone._products) / 2
        dist.all_reduce(held)
        assert held == len(alone._products)
        for method in (
            lambda a: a.factors,
            lambda a: [a @ vector, a.solve(vector), a.diagonal(), a.eigenpairs(2)[0], a.logdet(0.1)],
            lambda a: [(a - a / 3).eigenvalues(), a.likeliest_prior()],
            lambda a: O.Kronecker.from_state_dict(a.state_dict()) @ vector,
        ):
            torch.testing.assert_close(method(operator), method(alone))
    operator.load_state_dict((2 * alone).state_dict())
    same(operator @ vector, 2 * alone @ vector)
    options = {"curvature": operator, "damping": 0.5}
    scores = backjac.self_influence(plain, summed, batches, **options | {"curvature": 2 * alone})
    same(backjac.self_influence(model, summed, own_batches(rank), **options), scores)
    with pytest.raises(ValueError, match="different vectors"):
        operator.solve(vector + rank)


def an_operator_follows_training(rank):
    """It keeps the graph of a single batch, while FSDP's own passes come and go."""
    plain, model, rows = Model(), shard(Model()), own_rows(rank)
    chosen = lambda model: [model.blocks[0].up.weight, model.blocks[2].gate.weight]  # noqa: E731
    operator, vector = O.GGN(model, summed, (X[rows], Y[rows]), chosen(model)), torch.randn(24, dtype=torch.float64)
    assert list(operator.shapes) == ["blocks.0.up.weight", "blocks.2.gate.weight"]
    for _ in range(2):
        matrix = reference.ggn(plain(X), summed, chosen(plain))
        same(operator @ vector, matrix @ vector)
        loss = summed(model(X[rows]), Y[rows])
        for _ in range(2):
            same(operator @ vector, matrix @ vector)
        for each, total in (model, loss * dist.get_world_size()), (plain, summed(plain(X))):
            total.backward()
            (optimizer := torch.optim.SGD(each.parameters(), 0.01)).step()
            optimizer.zero_grad()


def influence_and_the_index(rank):
    plain, model, data, queries = Model(depth=2), shard(Model(depth=2)), own_batches(rank), (X[:2], Y[:2])
    shares = flat_shares(plain)
    expected = shares @ (shares / (shares.square().sum(0) + 0.5)).T
    options = {"curvature": O.Diagonal(model, summed, data, kind="empirical"), "damping": 0.5}
    same(backjac.influence(model, summed, data, queries, **options), expected[:2])
    same(backjac.self_influence(model, summed, data, **options), expected.diagonal())

    names, last = ["blocks.1.gate.bias"], shares[:, -1:]
    scores = backjac.influence(
        model, summed, data, queries, curvature=O.Fisher(model, summed, data, names), damping=1.0
    )
    same(scores, last[:2] @ last.T / (last.square().sum() + 1))

    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folder := [own])
        index = backjac.GradientIndex.build(folder[0], model, summed, data, **options)
        for each in model, plain:  # the ranks may ask for different things, and so may one process alone
            same(index.scores(each, summed, (X[rank:], Y[rank:])), expected[rank:])
        positions = torch.tensor([[6, 1], [0, 1]])
        same(index.rescore(model, summed, queries, (X, Y), positions), expected[:2].gather(1, positions))
        dist.barrier()


def what_operators_refuse(rank):
    model, data = shard(Model()), own_batches(rank)
    with pytest.raises(NonFiniteError):  # on the last rank alone
        O.GGN(model, lambda f, y: summed(f, y) / (rank + 1 < dist.get_world_size()), data, reduction="sum")
    with pytest.raises(UnsupportedError, match="group="):
        O.GGN(model, summed, data, group=dist.new_subgroups(1)[0])
    prompt = torch.ones(5, dtype=torch.float64, requires_grad=True)
    with pytest.raises(UnsupportedError, match="as a module"):
        O.GGN(lambda x: model(x) * prompt, summed, (X, Y), [prompt])
    with pytest.raises(UnsupportedError, match="is sharded"):
        O.Diagonal(model, summed, data, kind="empirical").predictive_variance(model, X, 1.0)


ON_TWO = [
    an_operator_follows_training,
    what_operators_refuse,
    exact_curvature,
    sampled_curvature,
    a_sweep_gathers_each_block_once_and_frees_it,
    clipping_keeps_what_checkpoints_save,
]
ON_THREE = [
    operators,
    kronecker_factors_are_shared_out,
    influence_and_the_index,
    exact_curvature,
    checkpoints_and_micro_batches,
    a_loss_that_is_concave_on_some_ranks,
    a_refusal_on_one_rank_reaches_all,
]
