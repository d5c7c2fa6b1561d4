"""Where the samples are and where the loss begins: no result depends on a size or a spelling."""

import contextlib
import copy
import pickle
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import backjac
from backjac import errors, operators, optim
from backjac import extensions as ext
from backjac.engine import Observer
from test import reference
from test.checks import (
    assert_batch_grad,
    assert_refused,
    assert_same,
    extracted,
    mlp,
    plain_mlp,
    randn,
    shares_of,
    stored,
)
from test.reference import diagonals, ggn_blocks, hessian_blocks
from test.zoo import CASES, FLOAT32_INSIDE, Net


def other_sizes(case):
    """Every size up to 9 of the model's input, parameters and activations."""
    tensors = [case.x[0], *case.model.parameters()]
    with contextlib.ExitStack() as hooks, torch.no_grad():
        for module in case.model.modules():
            hooks.enter_context(module.register_forward_hook(lambda *call: tensors.append(call[2])))
        case.model(case.x)
    return sorted({size for t in tensors if isinstance(t, torch.Tensor) for size in t.shape if 0 < size <= 9})


def with_batch_of(case, size, generator):
    rows = torch.randint(len(case.x), (size,), generator=generator)
    rows[0] = 0
    x = case.x[rows]
    noise = 0.1 * torch.randn(x.shape, generator=generator, dtype=x.dtype) if x.is_floating_point() else 0
    return replace(case, x=x + noise * (x != 0), y=case.y[rows])


@pytest.mark.filterwarnings("ignore::backjac.errors.SlowPathWarning")
@pytest.mark.parametrize("name", [name for name in CASES if name != "graph/checkpoint_reentrant"])
def test_a_batch_as_large_as_any_other_size_of_the_model(name, device):
    """Per-sample gradients for each size, and in a third of the cases the GGN's diagonal for one that is drawn."""
    original, generator = CASES[name](), torch.Generator().manual_seed(0)
    sizes, tolerance = other_sizes(original), 1e-5 if name in FLOAT32_INSIDE else 1e-10
    drawn = random.Random(name).choice([*sizes, *[None] * 2 * len(sizes)])
    for size in sizes:
        case = with_batch_of(original, size, generator).to(device)
        expected = {ext.BatchGrad(): reference.batch_grad(case)}
        expected |= {ext.DiagGGNExact(): reference.diag_ggn(case)} if size == drawn else {}
        with backjac.extract(*expected):
            case.loss(backjac.extend(case.model)(case.x), case.y).backward()
        for extension, values in expected.items():
            assert_same(stored(case.model, extension.attribute), values, tolerance)
        backjac.unextend(case.model)
        original.to("cpu")


# ---- terms that read a parameter ----


def with_table(device, samples):
    model = Net(lambda m, x: m.head(x) * m.t.exp(), head=nn.Linear(3, 4), t=nn.Parameter(torch.randn(4)))
    y = torch.randint(4, (samples,)).to(device)
    return backjac.extend(model.to(device, torch.float64)), randn(device, samples, 3), y


DATA_TERMS = [
    lambda m, y: m.t.exp()[y].sum(),
    lambda m, y: m.t.gather(0, y).sum(),
    lambda m, y: m.t.index_select(0, y).sum(),
    lambda m, y: m.t.take(y).sum(),
    lambda m, y: F.cross_entropy(m.t.expand(len(y), 4), y),
    lambda m, y: (F.one_hot(y, 4) * m.t).sum(),
    lambda m, y: (F.one_hot(y, 4).double() @ m.head.weight).sum(),
]


@pytest.mark.parametrize("samples", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("term", DATA_TERMS)
def test_a_term_on_labels_is_refused_at_any_batch_size(term, samples, device):
    model, x, y = with_table(device, samples)
    assert_refused(model, model(x).sum() + term(model, y), errors.UnattributableError, "per_sample")


def test_and_is_included_once_it_is_stated(device):
    model, x, y = with_table(device, 4)
    assert_batch_grad(model, shares_of(model(x), y) + backjac.per_sample(model.t.exp()[y]))


PENALTIES = [
    lambda w: w.square().sum(),
    lambda w: (w.T @ w - torch.eye(3).to(w)).square().sum(),
    lambda w: (w - w.mean(0).expand_as(w)).abs().sum(),
    lambda w: (w.square().sum(1) + 1e-8).sqrt().sum() + (w.norm() - 1) ** 2 + (w - 1).abs().sum(),
    lambda w: backjac.penalty((torch.rand_like(w) * (w - 1) ** 2).sum()),
    lambda w: 0.1 * backjac.penalty(w[[0, 2]].square()).sum(),
    lambda w: w[1:].norm(dim=1).sum(),
    lambda w: torch.cdist(w, w).sum(),
    lambda w: 0 * w.sum() + (w * 0.0).mean(),
    lambda w: ((2 * w).exp() / 2 - w).sum(),  # the KL divergence of a Bayesian layer's scales
]


@pytest.mark.parametrize("samples", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("penalty", PENALTIES)
def test_a_weight_penalty_is_one_at_any_batch_size(penalty, samples, device):
    model, x, y = with_table(device, samples)
    shares = shares_of(model(x), y)
    assert_batch_grad(model, shares, shares.sum() + penalty(model.head.weight))


@pytest.mark.parametrize("samples", [1, 4, 5])
@pytest.mark.parametrize(
    "term",
    [
        lambda t, y: t[y[:3]].sum(),
        lambda t, y: (y.bincount(minlength=4) * t.square()).sum(),
        lambda t, y: (t - F.one_hot(y, 4).double().mean(0).cumsum(0) * torch.arange(4).to(t)).square().sum(),
        lambda t, y: t.expand(len(y), 4).exp().sum(),
        lambda t, y: t.masked_fill(y.bincount(minlength=4) == 0, 0).square().sum(),
    ],
)
def test_a_term_that_may_be_either_is_refused_until_it_is_marked(term, samples, device):
    model, x, y = with_table(device, samples)
    assert_refused(model, model(x).sum() + term(model.t, y), errors.UnattributableError, r"'t'.*per_sample.*penalty")
    shares, marked = shares_of(model(x), y), term(model.t, y)
    assert backjac.penalty(marked) is marked
    expected = torch.autograd.grad(shares.sum() + marked, model.t, retain_graph=True)[0]
    assert_batch_grad(model, shares, shares.sum() + marked)
    torch.testing.assert_close(model.t.grad, expected)


def test_a_marked_term_on_the_whole_batch_reaches_grad_alone(device):
    model, x, y = with_table(device, 5)
    out = model(x)
    shares, balance = shares_of(out, y), out.softmax(1).mean(0).square().sum()
    expected = torch.autograd.grad(shares.sum() + balance, model.t, retain_graph=True)[0]
    assert_batch_grad(model, shares, shares.sum() + backjac.penalty(balance))
    torch.testing.assert_close(model.t.grad, expected)


@pytest.mark.parametrize("rows", [1, 5, 7])
@pytest.mark.parametrize(
    "term", [lambda out: backjac.penalty(out.square().mean()), lambda out: backjac.penalty(out).square().mean()]
)
@pytest.mark.parametrize("reads_a_parameter", [False, True])
@pytest.mark.parametrize("samples", [1, 5])
def test_a_marked_term_on_another_batch(term, rows, reads_a_parameter, samples, device):
    model, x, y = with_table(device, samples)
    shares = shares_of(model(x) * model.t if reads_a_parameter else model(x), y)
    loss = shares.sum() + term(model(randn(device, rows, 3)))
    expected = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
    assert_batch_grad(model, shares, loss)
    torch.testing.assert_close(tuple(p.grad for p in model.parameters()), expected)


@pytest.mark.parametrize("batch_dim", [None, 0])
@pytest.mark.parametrize(("rows", "are_views"), [(1, False), (1, True), (3, True)])
def test_passes_that_may_hold_the_same_samples_or_others(rows, are_views, batch_dim, device):
    model = backjac.extend(nn.Linear(3, 4).to(device, torch.float64), batch_dim=batch_dim)
    parts = [part if are_views else part.clone() for part in randn(device, 2 * rows, 3).chunk(2)]
    loss = sum(model(part).square().sum() for part in parts)
    assert_refused(model, loss, errors.BatchError, r"per_sample\(output\).*per_sample\(torch.cat\(outputs\)\)")
    assert_batch_grad(model, sum(backjac.per_sample(model(part)).square().sum(1) for part in parts))
    assert_batch_grad(model, backjac.per_sample(torch.cat([model(part) for part in parts])).square().sum(1))


@pytest.mark.parametrize("samples", [1, 4, 5])
@pytest.mark.parametrize("shape", [(), (1,), (4,)])
def test_the_normaliser_of_a_likelihood_is_no_penalty(shape, samples, device):
    model = Net(lambda m, x: m.head(x), head=nn.Linear(3, 4), t=nn.Parameter(torch.randn(shape)))
    model, x = backjac.extend(model.to(device, torch.float64)), randn(device, samples, 3)

    def squares():
        return (model(x).square() * model.t.exp()).sum(1)

    loss = squares().sum() - samples * model.t.sum()
    assert_refused(model, loss, errors.UnattributableError, "'t'.*the same share.*penalty")
    assert_batch_grad(model, squares() - model.t.sum())
    assert_batch_grad(model, backjac.per_sample(squares() - model.t.sum()))
    assert_batch_grad(model, shares := squares(), shares.sum() + backjac.penalty(model.t.square().sum()))


LOG_DETERMINANTS = {
    "log-scales": lambda m: m.t.sum(),
    "one log-scale": lambda m: 3 * m.t[0],
    "scales": lambda m: m.t.abs().log().sum(),
    "matrix": lambda m: m.head.weight[:3].slogdet()[1],
    "beside weight decay": lambda m: torch.stack([m.t.sum(), -m.t.square().sum()]).sum(),
}


@pytest.mark.parametrize("samples", [1, 4])
@pytest.mark.parametrize("name", LOG_DETERMINANTS)
def test_nor_is_the_log_determinant_of_a_flow(name, samples, device):
    model, x, _ = with_table(device, samples)
    term = LOG_DETERMINANTS[name]

    def squares():
        return model(x).square().sum(1)

    for loss in squares().sum() - samples * term(model), (squares() - term(model)).mean():
        assert_refused(model, loss, errors.UnattributableError, "the same share.*penalty")
    assert_batch_grad(model, backjac.per_sample(squares() - term(model)))
    assert_batch_grad(model, shares := squares(), shares.sum() - backjac.penalty(term(model)))


@pytest.mark.parametrize("samples", [1, 4])
def test_weight_decay_on_a_parameter_that_both_the_model_and_the_loss_read(samples, device):
    model, x, y = with_table(device, samples)
    shares = shares_of(model(x) * model.t, y)
    assert_batch_grad(model, shares, shares.sum() + sum(p.square().sum() for p in model.parameters()))


def test_an_anchor_does_not_keep_an_optimizer_from_its_curvature(device):
    model, x, y = with_table(device, 5)
    anchor, importance = model.t.detach() + 1, torch.rand_like(model.t)
    with contextlib.closing(optim.KFAC(model)) as optimizer:
        (F.cross_entropy(model(x), y) + (importance * (model.t - anchor) ** 2).sum()).backward()
        optimizer.step()
    assert optimizer.steps == 1


@pytest.mark.parametrize("samples", [1, 4, 5])
def test_a_parameter_that_the_loss_reads_row_by_row_belongs_to_the_samples(samples, device):
    model, x, _ = with_table(device, samples)
    shares = (model(x) / model.t.exp()).square().sum(1)
    assert_batch_grad(model, shares, shares.sum() + model.t.square().sum())


def test_the_ggn_refuses_a_parameter_that_the_loss_reads(device):
    model, x, _ = with_table(device, 5)
    lossfunc = lambda out, _: (out / model.t.exp()).square().sum()  # noqa: E731
    assert_refused(model, lossfunc(model(x), None), errors.UnattributableError, "'t' past", ext.DiagGGNExact())
    with pytest.raises(errors.UnattributableError, match=r"'t' past.*per_sample"):
        operators.GGN(model, lossfunc, (x, None), reduction="sum") @ torch.ones(20).to(x)
    penalized = lambda out, _: out.square().sum() + model.t.square().sum()  # noqa: E731
    operators.GGN(model, penalized, (x, None), reduction="sum") @ torch.ones(20).to(x)


@pytest.mark.parametrize("clone", [lambda model: model, copy.deepcopy])
def test_parameters_of_a_model_that_was_not_called(clone, device):
    model = Net(lambda m, x: m.head(x * m.scale), head=nn.Linear(3, 4), scale=nn.Parameter(torch.randn(3)))
    model, x = clone(backjac.extend(model.to(device, torch.float64))), randn(device, 5, 3)
    assert_batch_grad(model, model.forward(x).sin().sum(1))


@pytest.mark.parametrize("kind", [optim.KFAC, optim.DiagonalNewton])
def test_an_optimizer_refuses_a_parameter_beside_the_modules_that_were_called(kind, device):
    model, x, _ = with_table(device, 5)
    with contextlib.closing(kind(model)), pytest.raises(errors.UnattributableError, match=r"'t' past.*return"):
        (model.head(x) * model.t).square().mean().backward()


def test_a_head_used_as_a_function(device):
    model, x, y = mlp(device)
    logits = lambda: F.linear(model[0](x), model[2].weight, model[2].bias)  # noqa: E731
    by_logits = (
        torch.autograd.functional.hessian(lambda z: F.cross_entropy(z, y), logits().detach()).flatten(2).flatten(0, 1)
    )
    jacobian = torch.stack([torch.autograd.grad(z, model[2].weight, retain_graph=True)[0] for z in logits().flatten()])
    with backjac.extract(ext.DiagGGNExact()):
        F.cross_entropy(logits(), y).backward()
    torch.testing.assert_close(
        model[2].weight.diag_ggn_exact, torch.einsum("aij,ab,bij->ij", jacobian, by_logits, jacobian)
    )
    assert_batch_grad(model, shares_of(logits(), y))
    assert_batch_grad(model, shares_of(backjac.per_sample(logits()), y))


def test_parameters_outside_any_extended_model_are_left_alone(device):
    (model, x, y), body = mlp(device), plain_mlp(device, (3, 3))
    temperature = nn.Parameter(torch.ones(()).to(x))
    assert_batch_grad(model, shares_of(model(body(x)) * temperature, y))
    assert not vars(body[0].weight) and not vars(temperature)


# ---- what the model returns ----


@pytest.mark.parametrize("samples", [4, 5])
def test_an_output_that_all_samples_share(samples, device):
    model, x, _ = with_table(device, samples)
    model.fn = lambda m, x: (m.head(x), m.t.exp())
    assert_refused(model, torch.mul(*model(x)).square().sum(), errors.BatchError, "expanded", ext.DiagGGNExact())
    assert_refused(model, sum(out.sum() for out in model(x)), errors.UnattributableError, "per_sample")
    assert_batch_grad(model, torch.mul(*model(x)).sum(1))
    assert_batch_grad(model, backjac.per_sample(torch.mul(*model(x))).sum(1))
    model.fn = lambda m, x: (m.head(x), m.t.exp().expand(len(x), -1))
    assert_batch_grad(model, torch.mul(*model(x)).sum(1))
    assert_batch_grad(model, sum(out.sin().sum(1) for out in model(x)))


def test_prototypes_as_many_as_the_samples(device):
    model = Net(lambda m, x: (m.body(x), m.table(torch.arange(4, device=device))))
    model.body, model.table = plain_mlp(device), nn.Embedding(4, 4).to(device, torch.float64)
    features, prototypes = backjac.extend(model)(randn(device, 4, 3))
    assert_batch_grad(model, (features @ prototypes.T).sin().sum(1))
    model.fn = lambda m, x: (m.body(x), torch.eye(4).to(x) + m.table.weight[0])
    assert_batch_grad(model, torch.mm(*model(randn(device, 4, 3))).sin().sum(1))


@pytest.mark.parametrize("layers", [1, 2, 3])
def test_the_last_state_of_a_recurrent_layer(layers, device):
    lstm, x = nn.LSTM(2, 4, layers, batch_first=True).to(device, torch.float64), randn(device, 3, 5, 2)
    model = backjac.extend(Net(lambda m, x: m.lstm(x)[1][0], lstm=lstm))
    assert_batch_grad(model, model(x).sin().sum((0, 2)))
    out, (last, _) = backjac.extend(lstm)(x)
    assert_batch_grad(lstm, last[-1].sin().sum(1) + out.sum((1, 2)))


def test_a_model_that_returns_its_loss_of_folded_tokens(device):
    model = backjac.extend(Net(lambda m, x: m.head(x.flatten(0, 1)).sin().sum(), head=plain_mlp(device)))
    x = randn(device, 3, 2, 3)
    assert_batch_grad(model, torch.stack([model(row[None]) for row in x]), model(x))
    model.fn = lambda m, x: m.head(x).flatten(0, 1).sin().sum()
    assert_batch_grad(model, torch.stack([model(row[None]) for row in x]), model(x))


@pytest.mark.parametrize("beside", [lambda z: z.float(), lambda z: z.softmax(1), lambda z: z.clone()])
def test_a_loss_returned_beside_a_copy_of_the_logits(beside, device):
    inner, x, y = mlp(device)
    model = backjac.extend(Net(lambda m, x: (F.cross_entropy(z := m.inner(x), y), beside(z)), inner=inner))
    assert_batch_grad(model, shares_of(inner(x), y), model(x)[0])


@pytest.mark.parametrize("lengths", [[4, 2, 3], [3, 3, 3]])
def test_a_recurrent_layer_that_returns_a_packed_sequence(lengths, device):
    model = backjac.extend(nn.LSTM(2, 3).to(device, torch.float64))
    packed = pack_padded_sequence(randn(device, 4, 3, 2), lengths, enforce_sorted=False)
    assert_batch_grad(model, pad_packed_sequence(model(packed)[0])[0].sin().sum((0, 2)))


@pytest.mark.parametrize("sizes", [(4, 2), (3, 3), (3, 1)])
def test_an_optimizer_takes_outputs_of_two_batch_sizes(sizes, device):
    model, xs, found = plain_mlp(device), [randn(device, size, 3) for size in sizes], []
    lossfunc = lambda z: sum(part.square().mean() for part in z.split(sizes))  # noqa: E731
    expected = diagonals(model, ggn_blocks(model, model(torch.cat(xs)), lossfunc))
    with contextlib.closing(Observer(model, lambda: [ext.DiagGGNExact()], found.extend)):
        sum(model(x).square().mean() for x in xs).backward()
    assert_same({name: found[0][p] for name, p in model.named_parameters()}, expected)


# ---- where the loss begins ----

LOG_SOFTMAXES = [
    lambda z: z.log_softmax(1),
    lambda z: z - z.logsumexp(1, keepdim=True),
    lambda z: z - z.logsumexp(-1)[:, None],
    lambda z: z.softmax(1).log(),
    lambda z: z - z.exp().sum(1, keepdim=True).log(),
    lambda z: torch.distributions.Categorical(logits=z).logits,
]


@pytest.mark.parametrize("returns_losses", [False, True])
@pytest.mark.parametrize("spelling", LOG_SOFTMAXES)
def test_a_log_softmax_is_part_of_the_loss(spelling, returns_losses, device):
    inner, x, y = mlp(device)
    pick = lambda log_p: -log_p.gather(1, y[:, None])  # noqa: E731
    model = Net(lambda m, x: pick(spelling(m.inner(x))) if returns_losses else spelling(m.inner(x)), inner=inner)
    loss = lambda: (model(x) if returns_losses else pick(model(x))).mean()  # noqa: E731
    expected = diagonals(model, ggn_blocks(model, inner(x), lambda z: F.cross_entropy(z, y)))
    assert_same(extracted(model, loss, ext.DiagGGNExact()), expected)
    assert_same(extracted(model, loss, ext.DiagHessian()), diagonals(model, hessian_blocks(model, loss())))


def z_loss(z, y):
    return (z.logsumexp(-1) - z.gather(-1, y[:, None])[:, 0]).mean() + 0.1 * z.logsumexp(-1).square().mean()


def test_a_z_loss_has_a_closed_form(device, monkeypatch):
    monkeypatch.delattr(torch.linalg, "eigh")
    model, x, y = mlp(device)
    expected = diagonals(model, ggn_blocks(model, model(x), lambda z: z_loss(z, y)))
    assert_same(extracted(model, lambda: z_loss(model(x), y), ext.DiagGGNExact()), expected)
    expected = diagonals(model, hessian_blocks(model, z_loss(model(x), y)))
    assert_same(extracted(model, lambda: z_loss(model(x), y), ext.DiagHessian()), expected)


@pytest.mark.parametrize("lossfunc", [z_loss, lambda z, y: z.exp().sum(1).log().mean()])
def test_rounding_does_not_make_a_convex_loss_indefinite(lossfunc, device):
    model, x, y = mlp(device)
    expected = diagonals(model, ggn_blocks(model, model(x), lambda z: lossfunc(z, y)))["2.bias"]
    with torch.autocast(device.type, torch.bfloat16):
        logits = model.float()(x.float())
    with backjac.extract(ext.KFLR()):
        lossfunc(logits.float(), y).backward()
    assert_same(model[2].bias.kflr[0].diagonal().double(), expected, 5e-3)


def test_dense_hessians_of_a_large_batch_are_factored_in_parts(device, monkeypatch):
    calls, eigh = [], torch.linalg.eigh
    monkeypatch.setattr(torch.linalg, "eigh", lambda part: calls.append((len(part), part.dtype)) or eigh(part))
    model, x = backjac.extend(nn.Linear(2, 3).to(device)), torch.randn(5000, 2, device=device)
    with backjac.extract(ext.KFLR()):
        model(x).exp().sum(1).log().mean().backward()
    p = model(x).softmax(1).detach()
    assert_same(model.bias.kflr[0], p.mean(0).diag() - p.T @ p / 5000, 1e-5)
    assert calls == [(4096, torch.float64), (904, torch.float64)]


LOOPS = {
    "index": lambda z, y: sum(F.cross_entropy(z[n], y[n]) for n in range(len(y))),
    "zip": lambda z, y: torch.stack([F.cross_entropy(a, b) for a, b in zip(2 * z, y)]).mean(),
    "slices": lambda z, y: sum(F.cross_entropy(z[n : n + 1], y[n : n + 1]) for n in range(len(y))),
    "chunks": lambda z, y: sum(F.cross_entropy(a, b) for a, b in zip(z.split(2), y.split(2))),
    "sizes": lambda z, y: sum(F.cross_entropy(a, b) for a, b in zip(z.split([1, 3, 1]), y.split([1, 3, 1]))),
    "ragged": lambda z, y: sum(z[n, : 2 + n % 3].logsumexp(0) + F.mse_loss(z[-n], z[0].detach()) for n in range(5)),
    "columns": lambda z, y: sum(F.mse_loss(z[:, c], y.double()) for c in range(4)),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loss_summed_in_a_python_loop(name, device, monkeypatch):
    monkeypatch.setattr("backjac.engine.samples.jacobian.SampleJacobian.chunk_size", 2)
    (model, x, y), lossfunc = mlp(device), LOOPS[name]
    expected = diagonals(model, ggn_blocks(model, model(x), lambda z: lossfunc(z, y)))
    assert_same(extracted(model, lambda: lossfunc(model(x), y), ext.DiagGGNExact()), expected)
    estimate = extracted(model, lambda: lossfunc(model(x), y), ext.DiagGGNMC(200))
    assert (estimate["2.weight"] - expected["2.weight"]).norm() < 0.2 * expected["2.weight"].norm()


@pytest.mark.parametrize("name", ["index", "zip", "slices"])
def test_its_columns_do_not_grow_with_the_batch(name, device):
    model, x, y = mlp(device)
    root = extracted(model, lambda: LOOPS[name](model(x), y), ext.SqrtGGNExact())["2.bias"]
    assert root.shape == (3, 5, 4)


# ---- hooks that are shared ----


def test_a_copy_of_a_watched_model_can_be_freed_of_backjac(device):
    model = plain_mlp(device)
    with contextlib.closing(optim.KFAC(model)):
        best = copy.deepcopy(model)
    assert b"backjac" not in pickle.dumps(model) + pickle.dumps(backjac.unextend(best))


@pytest.mark.parametrize("extend_first", [False, True])
def test_extend_and_an_optimizer_share_their_hooks(extend_first, device):
    model, x, y = mlp(device)
    with contextlib.closing(optim.KFAC(model if extend_first else backjac.unextend(model))) as optimizer:
        assert len(backjac.extend(model)._forward_hooks) == 1
        F.cross_entropy(backjac.unextend(model)(x), y).backward()
        optimizer.step()
        assert optimizer.steps == 1 and len(backjac.extend(model)._forward_hooks) == 1
    assert_batch_grad(model, shares_of(model(x), y))


def test_a_layer_called_after_an_interrupted_forward_pass(device):
    def fail(_, x):
        raise KeyboardInterrupt

    model, x, y = mlp(device, Net(fail))
    with pytest.raises(KeyboardInterrupt):
        model(x)
    assert_batch_grad(model[0], model[0](x).sin().sum(1))
