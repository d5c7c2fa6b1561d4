"""Under activation checkpointing, sweeps recompute each region once, and hold one at a time."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import backjac
from backjac.errors import MemoryLimitError
from backjac.extensions import BatchGrad, ClippedGradSum, DiagGGNExact, DiagGGNMC
from test.checks import assert_refused, assert_same, randn, stored
from test.reference import diagonals, ggn_blocks, loop
from test.zoo import Net


def region(inner, **options):
    return Net(lambda m, x: x + checkpoint(m.inner, x, use_reentrant=False, **options), inner=inner)


def selective(inner, kept=(torch.ops.aten.addmm.default, torch.ops.aten.clone.default)):
    def policy(context, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if kept is None or op in kept else CheckpointPolicy.PREFER_RECOMPUTE

    return region(inner, context_fn=partial(create_selective_checkpoint_contexts, policy))


def block(*more):
    return nn.Sequential(
        nn.LayerNorm(4), nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 8), nn.Tanh(), *more, nn.Linear(8, 4)
    )


def attention():
    return Net(lambda m, x: nn.functional.scaled_dot_product_attention(*[x[:, None]] * 3)[:, 0])


@pytest.mark.parametrize("extension", [lambda: ClippedGradSum(1.0), DiagGGNMC], ids=["clipping", "sampled"])
def test_a_sweep_recomputes_each_region_once_and_frees_it(extension, device):
    model = backjac.extend(nn.Sequential(*(region(block(attention())) for _ in range(5))).to(device))
    storages, alive = [], []

    def note(module, inputs, output):
        alive.append(sum(not storage.expired() for storage in storages))
        storages.append(StorageWeakRef(output.untyped_storage()))

    loss = model(torch.randn(3, 2, 4, device=device)).square().sum()
    for each in model:
        each.inner[4].register_forward_hook(note)
    with backjac.extract(extension()):
        loss.backward()
    assert len(alive) <= 5 * 3  # the sweep, autograd, and the hook on a region's last layer, which precedes autograd
    assert max(alive) <= 1 and all(storage.expired() for storage in storages)


MODELS = {
    "plain": lambda: nn.Sequential(region(block()), region(block())),
    "nested": lambda: region(nn.Sequential(nn.Linear(4, 4), region(block()), nn.Tanh(), region(block()))),
    "selective": lambda: nn.Sequential(selective(block()), selective(block(nn.BatchNorm1d(8).eval()))),
    "selective, keeping all": lambda: selective(block(), kept=None),
    "selective, nested": lambda: region(nn.Sequential(nn.Linear(4, 4), selective(block()), nn.Tanh())),
    "no early stop": lambda: region(block(), early_stop=False),
    "computed weight": lambda: region(nn.Sequential(nn.Tanh(), nn.utils.parametrizations.orthogonal(nn.Linear(4, 4)))),
    "side by side": lambda: Net(lambda m, x: m.a(x) * m.b(x), a=region(block()), b=region(block())),
}


@pytest.mark.filterwarnings("ignore::backjac.errors.SlowPathWarning")
@pytest.mark.parametrize("name", MODELS)
def test_values(name, device):
    model, x = MODELS[name]().to(device, torch.float64), randn(device, 3, 4)
    plain = copy.deepcopy(model)
    for part in plain.modules():
        if hasattr(part, "inner"):
            part.fn = lambda m, x: x + m.inner(x)
    grads = loop(plain(x).square().sum(1), plain)
    diagonal = diagonals(plain, ggn_blocks(plain, plain(x), lambda f: f.square().sum()))
    loss = backjac.extend(model)(x).square().sum()
    for retain in (True, False):
        with backjac.extract(BatchGrad(), DiagGGNExact()):
            loss.backward(retain_graph=retain)
        assert_same(stored(model), grads)
        assert_same(stored(model, "diag_ggn_exact"), diagonal)


SPARSE_PRODUCTS = {
    "left": lambda matrix, h: torch.mm(matrix, h.T).T,
    "right": lambda matrix, h: torch.mm(h, matrix),
    "added": lambda matrix, h: torch.addmm(h.T, matrix, h.T).T,
}


def with_hooks(f, h):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach(), lambda t: t):
        return f(h)


def with_checkpoint(f, h):
    return checkpoint(f, h, use_reentrant=False)


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=["coo", "csr"])
@pytest.mark.parametrize("hidden", [with_checkpoint, with_hooks])
@pytest.mark.parametrize("name", SPARSE_PRODUCTS)
def test_a_sparse_factor_that_only_a_hook_can_show(name, hidden, layout, device):
    matrix, x, product = randn(device, 5, 5).relu(), randn(device, 4, 3), SPARSE_PRODUCTS[name]
    sparse = partial(product, matrix.to_sparse(layout=layout))
    model = Net(lambda m, x: m.b(hidden(sparse, m.a(x).tanh())), a=nn.Linear(3, 5), b=nn.Linear(5, 2))
    model.to(device, torch.float64)
    output = model.b(product(matrix, model.a(x).tanh()))
    grads = loop(output.square().sum(1), model)
    diagonal = diagonals(model, ggn_blocks(model, output, lambda f: f.square().sum()))
    loss = backjac.extend(model)(x).square().sum()
    with backjac.extract(BatchGrad(), DiagGGNExact()):
        loss.backward()
    assert_same(stored(model), grads)
    assert_same(stored(model, "diag_ggn_exact"), diagonal)


def test_a_hidden_sparse_factor_that_is_too_large_to_write_out(device, monkeypatch):
    matrix = torch.eye(500, dtype=torch.float64, device=device).to_sparse()
    product = partial(SPARSE_PRODUCTS["left"], matrix)
    model = Net(lambda m, x: with_checkpoint(product, m.a(x)).sum(1), a=nn.Linear(3, 500)).to(device).double()
    loss = backjac.extend(model)(randn(device, 4, 3)).square().sum()
    monkeypatch.setattr("backjac._memory._limit", 10**6)
    assert_refused(model, loss, MemoryLimitError, "sparse.*out of the checkpointed", DiagGGNExact())
