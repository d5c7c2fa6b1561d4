"""Stated samples: every extension and both mini-batch optimizers, on each use of `per_sample`."""

import contextlib
import gc
import weakref
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import backjac
from backjac import errors, optim, per_sample
from backjac import extensions as ext
from test.checks import (
    assert_batch_grad,
    assert_refused,
    assert_same,
    mlp,
    plain_mlp,
    randn,
    relative_error,
    shares_of,
    stored,
)
from test.gradients.test_zoo import FIRST_ORDER
from test.reference import hessian, hessian_blocks, jacobian, loop
from test.zoo import Net


class Use(NamedTuple):
    """``outputs(state)`` runs the model, and ``shares`` turns what it returns into the N samples' losses."""

    model: nn.Module
    outputs: Callable
    shares: Callable


def summed_by(ids, losses):
    return losses.new_zeros(int(ids.max()) + 1).index_add(0, ids, losses)


def slope(u, x):
    return torch.autograd.grad(u.sum(), x, create_graph=True)[0]


def gradient_penalty(device):
    model, x = plain_mlp(device, (3, 4, 1)), randn(device, 5, 3).requires_grad_()

    def outputs(state):
        score = model(x)
        return score, state(slope(score, x))

    return Use(model, outputs, lambda score, gradient: F.softplus(score[:, 0]) + gradient.square().sum(1))


def pde_residual(device):
    model, t = plain_mlp(device, (1, 4, 1)), randn(device, 5, 1).requires_grad_()

    def outputs(state):
        u = model(t)
        return [state(slope(slope(u, t), t) + u - 1)]

    return Use(model, outputs, lambda residual: residual[:, 0].square())


def preference_margin(device):
    model, x = plain_mlp(device, (3, 4, 1)), randn(device, 6, 3)
    return Use(model, lambda state: [state(torch.sub(*model(x)[:, 0].chunk(2)))], lambda margin: F.softplus(-margin))


def preference_rows(device):
    model, x, ids = plain_mlp(device, (3, 4, 1)), randn(device, 6, 3), torch.arange(3, device=device).repeat(2)
    return Use(model, lambda state: [state(model(x), ids)], lambda r: F.softplus(r[3:, 0] - r[:3, 0]))


def records_of_users(device):
    """User 2 has no record in this batch."""
    model, x, y = plain_mlp(device, (3, 4, 3)), randn(device, 7, 3), torch.randint(3, (7,)).to(device)
    ids = torch.tensor([3, 0, 0, 1, 3, 0, 3], device=device)
    return Use(
        model, lambda state: [state(model(x), ids)], lambda z: summed_by(ids, F.cross_entropy(z, y, reduction="none"))
    )


def selected_tokens(device):
    def forward(m, x):
        h = m.body(x).tanh()
        return m.head((h + (h @ h.mT).softmax(-1) @ h)[mask])

    model = Net(forward, body=nn.Linear(2, 3), head=nn.Linear(3, 3)).to(device, torch.float64)
    x, mask = randn(device, 3, 3, 2), torch.tensor([[1, 1, 1], [0, 0, 1], [1, 0, 1]], device=device).bool()
    ids, y = mask.nonzero()[:, 0], torch.randint(3, (6,)).to(device)
    return Use(
        model, lambda state: [state(model(x), ids)], lambda z: summed_by(ids, F.cross_entropy(z, y, reduction="none"))
    )


def packed_documents(device):
    """Three documents in one row of tokens, with attention inside each."""

    def forward(m, x):
        h = m.body(x).tanh()
        return m.head((h @ h.mT).masked_fill(ids[:, None] != ids, -torch.inf).softmax(-1) @ h)

    model = Net(forward, body=nn.Linear(2, 3), head=nn.Linear(3, 2)).to(device, torch.float64)
    x, ids = randn(device, 1, 6, 2), torch.tensor([0, 0, 0, 1, 2, 2], device=device)
    return Use(model, lambda state: [state(model(x)[0], ids)], lambda z: summed_by(ids, z.square().sum(1)))


def packed_sequence(device):
    """It needs no statement."""
    model = Net(lambda m, p: p._replace(data=m.net(p.data)), net=plain_mlp(device, (2, 3, 2)))
    packed = pack_padded_sequence(randn(device, 3, 3, 2), [2, 3, 1], batch_first=True, enforce_sorted=False)
    shares = lambda data: pad_packed_sequence(packed._replace(data=data), batch_first=True)[0].square().sum((1, 2))  # noqa: E731
    return Use(model, lambda state: [model(packed).data], shares)


def list_of_detections(device):
    model = Net(lambda m, images: [m.net(regions) for regions in images], net=plain_mlp(device, (3, 4, 2)))
    images, ids = [randn(device, n, 3) for n in (2, 1, 3)], torch.tensor([0, 0, 1, 2, 2, 2], device=device)
    return Use(model, lambda state: [state(torch.cat(model(images)), ids)], lambda z: summed_by(ids, z.square().sum(1)))


def hooked_activations(device):
    model, x, y = plain_mlp(device, (3, 4, 3)), randn(device, 5, 3), torch.randint(3, (5,)).to(device)

    def outputs(state):
        seen = []
        with model[1].register_forward_hook(lambda *call: seen.append(state(call[2]))):
            return model(x), seen[0]

    return Use(model, outputs, lambda z, h: F.cross_entropy(z, y, reduction="none") + h.square().sum(1))


USES = [
    gradient_penalty,
    pde_residual,
    preference_margin,
    preference_rows,
    records_of_users,
    selected_tokens,
    packed_documents,
    packed_sequence,
    list_of_detections,
    hooked_activations,
]


def unstated(tensor, ids=None):
    return tensor


def extracted(use, *extensions):
    backjac.extend(use.model)
    loss = use.shares(*use.outputs(per_sample)).sum()
    with backjac.extract(*extensions):
        loss.backward()
    return [stored(use.model, extension.attribute) for extension in extensions]


def ggn_of_each_sample(use):
    """{name: [N, P, P]}."""
    outputs, named = use.outputs(unstated), dict(use.model.named_parameters())
    flat = torch.cat([output.flatten() for output in outputs])
    cut = flat.detach().requires_grad_()
    parts = [part.view_as(output) for part, output in zip(cut.split([o.numel() for o in outputs]), outputs)]
    H = torch.stack([hessian(share, cut) for share in use.shares(*parts)])
    jacobians = {name: jacobian(flat, p) for name, p in named.items()}
    return {name: J.T @ H @ J for name, J in jacobians.items()}


def shaped(use, flat):
    return {name: flat[name].view(*flat[name].shape[:-1], *p.shape) for name, p in use.model.named_parameters()}


def diagonal(use, blocks):
    return shaped(use, {name: block.diagonal(dim1=-2, dim2=-1) for name, block in blocks.items()})


def total(each):
    return {name: value.sum(0) for name, value in each.items()}


def joined(values):
    return {"all": torch.cat([value.flatten() for value in values.values()])}


@pytest.mark.parametrize("make", USES)
def test_first_order(make, device):
    use = make(device)
    grads = loop(use.shares(*use.outputs(unstated)), use.model)
    for found, (_, expected) in zip(extracted(use, *(extension for extension, _ in FIRST_ORDER)), FIRST_ORDER):
        assert_same(found, expected(grads))


@pytest.mark.parametrize("make", USES)
def test_the_ggn(make, device):
    use = make(device)
    each = ggn_of_each_sample(use)
    exact = ext.DiagGGNExact(), ext.BatchDiagGGNExact(), ext.SqrtGGNExact(), ext.GGNMP()
    summed, batch, roots, products = extracted(use, *exact)
    assert_same(batch, diagonal(use, each))
    assert_same(summed, diagonal(use, total(each)))
    for name, p in use.model.named_parameters():
        root, units = roots[name].flatten(2).transpose(0, 1), torch.eye(p.numel()).to(p)
        assert_same(root.mT @ root, each[name])
        assert_same(products[name](units.view(-1, *p.shape)).flatten(1), each[name].sum(0))
    summed, batch, roots = extracted(use, ext.DiagGGNMC(300), ext.BatchDiagGGNMC(300), ext.SqrtGGNMC(300))
    assert relative_error(joined(summed), joined(diagonal(use, total(each)))) < 0.2
    assert relative_error(joined(batch), joined(diagonal(use, each))) < 0.25
    assert_same(total({name: root.square() for name, root in roots.items()}), batch)


@pytest.mark.parametrize("make", USES)
def test_the_hessian(make, device):
    use = make(device)
    shares = use.shares(*use.outputs(unstated))
    blocks = [hessian_blocks(use.model, share) for share in shares]
    each = {name: torch.stack([block[name] for block in blocks]) for name in blocks[0]}
    asked = ext.DiagHessian(), ext.BatchDiagHessian(), ext.HMP(), ext.DiagHessianMC(1000)
    summed, batch, products, estimate = extracted(use, *asked)
    assert_same(batch, diagonal(use, each))
    assert_same(summed, diagonal(use, total(each)))
    assert relative_error(joined(estimate), joined(summed)) < 0.25
    for name, p in use.model.named_parameters():
        assert_same(products[name](torch.eye(p.numel()).to(p).view(-1, *p.shape)).flatten(1), each[name].sum(0))


@pytest.mark.parametrize("make", USES)
def test_kronecker_factors(make, device):
    """With the positions summed, the one factor of a bias is its block of the GGN."""
    use = make(device)
    biases = {name: block for name, block in total(ggn_of_each_sample(use)).items() if name.endswith("bias")}
    exact, sampled = extracted(use, ext.KFLR("reduce"), ext.KFAC(300, "reduce"))
    assert_same({name: exact[name][0] for name in biases}, biases)
    assert relative_error(joined({name: sampled[name][0] for name in biases}), joined(biases)) < 0.25


@pytest.mark.parametrize("make", USES)
def test_kfra(make, device):
    """Its recursion is defined only for a chain of layers whose samples have equal numbers of rows."""
    use = make(device)
    if make is preference_rows:
        assert_same(extracted(use, ext.KFRA("reduce"))[0]["2.bias"][0], ggn_of_each_sample(use)["2.bias"].sum(0))
    else:
        with pytest.raises(errors.UnsupportedError, match=r"chain of layers.*KFLR"):
            extracted(use, ext.KFRA())


@pytest.mark.parametrize("kind", [optim.KFAC, optim.DiagonalNewton])
@pytest.mark.parametrize("make", USES)
def test_optimizers(make, kind, device):
    use, losses = make(device), []
    with contextlib.closing(kind(use.model)) as optimizer:
        for _ in range(8):
            optimizer.zero_grad()
            losses.append(use.shares(*use.outputs(per_sample)).mean())
            losses[-1].backward()
            optimizer.step()
    assert optimizer.steps == 8 and losses[-1] < losses[0]


@pytest.mark.filterwarnings("error::backjac.errors.SlowPathWarning")
@pytest.mark.parametrize("lengths", [[[3, 1, 2]], [[2, 2, 2]], [[4, 2], [1, 5]], [[3, 3], [3, 3]]])
@pytest.mark.parametrize("fused", [False, True])
def test_documents_packed_under_an_attention_mask(fused, lengths, device):
    def forward(m, x):
        q, k, v = m.qkv(x).view(len(x), 6, 3, 2, 4).permute(2, 0, 3, 1, 4)
        if fused:
            h = F.scaled_dot_product_attention(q, k, v, mask)
        else:
            h = (q @ k.mT / 2 + x.new_zeros(mask.shape).masked_fill(~mask, torch.finfo(x.dtype).min)).softmax(-1) @ v
        return m.head(h.transpose(1, 2).flatten(2) + x)

    model = backjac.extend(Net(forward, qkv=nn.Linear(8, 24), head=nn.Linear(8, 2)).to(device, torch.float64))
    x, ids = randn(device, len(lengths), 6, 8), torch.tensor(lengths).flatten()
    ids = torch.repeat_interleave(ids).to(device)
    mask = (ids.view(-1, 1, 6, 1) == ids.view(-1, 1, 1, 6)).tril()
    assert_batch_grad(model, summed_by(ids, per_sample(model(x).flatten(0, 1), ids).sin().sum(1)))
    mask = torch.ones_like(mask).tril()
    with pytest.raises(errors.CoupledSamplesError), backjac.extract(ext.BatchGrad()):
        per_sample(model(x).flatten(0, 1), ids).sum().backward()


def test_it_is_a_view_with_the_same_gradient(device):
    model, x, _ = mlp(device)
    out = model(x)
    stated = per_sample(out, [0, 0, 1, 1, 2])
    assert stated.data_ptr() == out.data_ptr() and torch.equal(stated, out) and per_sample(x) is x
    assert_same(*(torch.autograd.grad(t.sin().sum(), model[0].weight, retain_graph=True) for t in (stated, out)))
    assert_batch_grad(model, out.sin().sum(1))  # the statement holds only for a loss that reads its result
    assert_same(torch.func.vmap(per_sample)(x[None])[0], x)


def test_several_statements_add_up(device):
    model, x, _ = mlp(device)
    first, second = torch.tensor([2, 0, 0, 1, 2], device=device), torch.tensor([1, 0], device=device)
    a, b = per_sample(model(x), first), per_sample(model(x[:2] + 1), second.int())
    shares = summed_by(first, a.sin().sum(1)) + F.pad(summed_by(second, b.cos().sum(1)), (0, 1))
    assert_batch_grad(model, shares + model(x[2:] * 2).sum(1))


@pytest.mark.parametrize("after", [lambda z: z, torch.tanh, lambda z: z.sum(1).sum()])
def test_a_statement_inside_the_model(after, device):
    inner, x, _ = mlp(device)
    ids = torch.tensor([1, 0, 1, 1, 0], device=device)
    model = backjac.extend(Net(lambda m, x: after(per_sample(m.inner(x), ids)), inner=inner))
    result = after(inner(x))
    expected = loop(summed_by(ids, (result if result.dim() else inner(x)).sum(1)), model)
    with backjac.extract(ext.BatchGrad()):
        model(x).sum().backward()
    assert_same(stored(model), expected)


def test_the_loss_may_also_read_the_tensor_that_was_stated(device):
    model, x, _ = mlp(device)
    out, ids = model(x), torch.tensor([1, 0, 1, 1, 0], device=device)
    assert_batch_grad(model, summed_by(ids, (per_sample(out, ids).sin() + out.cos()).sum(1)))


def test_a_statement_without_rows(device):
    model, x, _ = mlp(device)
    out, mask = model(x), torch.zeros(5, dtype=torch.bool, device=device)
    shares = out.sin().sum(1)
    assert_batch_grad(model, shares, shares.sum() + per_sample(out[mask], mask.nonzero()[:, 0]).sum())


def test_all_rows_as_one_sample(device):
    model, x = plain_mlp(device), randn(device, 5, 3)
    use = Use(model, lambda state: [state(model(x), [0] * 5)], lambda z: z.square().sum()[None])
    assert_same(extracted(use, ext.BatchDiagGGNExact())[0], diagonal(use, ggn_of_each_sample(use)))


@pytest.mark.parametrize("make", USES)
def test_products_with_given_vectors(make, device):
    use = make(device)
    grads, named = loop(use.shares(*use.outputs(unstated)), use.model), dict(use.model.named_parameters())
    vectors = {p: torch.randn_like(p)[None] for p in named.values()}
    expected = {name: grads[name].flatten(1) @ vectors[p].flatten(1).T for name, p in named.items()}
    dots, projected = extracted(use, ext.GradDot(vectors), ext.ProjectedGrad(4))
    assert_same(dots, expected)
    for name, values in projected.items():  # one linear map serves all samples
        assert_same(grads[name].flatten(1) @ torch.linalg.pinv(grads[name].flatten(1)) @ values, values, 1e-7)


def test_a_model_that_is_not_extended(device):
    model, x, y = mlp(device)
    assert_batch_grad(backjac.unextend(model), shares_of(per_sample(model(x)), y))


def test_an_optimizer_ignores_a_statement_about_another_model(device):
    (model, x, y), other = mlp(device), mlp(device)[0]
    with contextlib.closing(optim.KFAC(other)) as optimizer:
        F.cross_entropy(per_sample(model(x)), y).backward()
        F.cross_entropy(other(x), y).backward()
        optimizer.step()
    assert optimizer.steps == 1


@pytest.mark.parametrize("change_the_original", [False, True])
def test_a_change_in_place_keeps_the_statement(change_the_original, device):
    model, x, _ = mlp(device)
    out, ids = model(x), torch.tensor([1, 0, 1, 1, 0], device=device)
    stated = per_sample(out, ids)
    (out if change_the_original else stated).mul_(2)
    assert_batch_grad(model, summed_by(ids, stated.sin().sum(1)))


def test_a_change_in_place_that_loses_it_is_refused(device):
    model, x, _ = mlp(device)
    assert_refused(model, per_sample(model(x)[1:]).mul_(2).sum(), errors.BatchError, "in place")


def test_a_compiled_loss_keeps_the_statement(device):
    model, x, _ = mlp(device)
    ids = torch.tensor([1, 0, 1, 1, 0], device=device)
    losses = torch.compile(lambda z: per_sample(z, ids).sin().sum(1), backend="eager")
    assert_batch_grad(model, summed_by(ids, losses(model(x))))


def test_a_layer_that_follows_a_statement(device):
    model, x, _ = mlp(device)
    rows = model[2](per_sample(model[0](x), [0, 0, 1, 1, 1])).sum(1)
    assert_refused(model, rows.square().sum(), errors.UnattributableError, r"'2\.\w+'|\.(weight|bias)'", ext.KFLR())
    assert_batch_grad(model, torch.stack([rows[:2].sum(), rows[2:].sum()]))


IRREGULAR = [2, 0, 0, 1, 2]
COUPLED = {
    "centred": lambda z: per_sample(z - z.mean(0)),
    "centred, with ids": lambda z: per_sample(z - z.mean(0), IRREGULAR),
    "neighbours": lambda z: per_sample(z[1:] - z[:-1]),
    "negatives from the batch": lambda z: per_sample(z[:2] @ z[2:].T),
    "a row in two pairs": lambda z: per_sample(z[[0, 2]] - z[[1, 1]]),
    "two groupings": lambda z: per_sample(z, IRREGULAR).sum() + per_sample(z, [0, 0, 1, 1, 2]),
}


@pytest.mark.parametrize("name", COUPLED)
def test_the_statement_is_checked(name, device):
    model, x, _ = mlp(device)
    assert_refused(model, COUPLED[name](model(x)).sin().sum(), errors.CoupledSamplesError, "depend on each other")


@pytest.mark.parametrize(
    "middle", [nn.BatchNorm1d(6), Net(lambda m, x: x - x.mean(0)), Net(lambda m, x: x + x.flip(0))]
)
@pytest.mark.parametrize("prepare", [lambda x: x, torch.sin])
def test_and_so_is_the_model_below_it(middle, prepare, device):
    inner, x, _ = mlp(device, middle)
    model = backjac.extend(Net(lambda m, x: m.inner(prepare(x)), inner=inner))
    assert_refused(model, per_sample(model(x), IRREGULAR).sin().sum(), errors.CoupledSamplesError, "depend")


@pytest.mark.parametrize(
    ("ids", "match"),
    [
        ([0, 1], "3 rows.*shape"),
        ([[0], [1], [2]], "3 rows.*shape"),
        ([0.0, 1.0, 2.0], "integers.*float"),
        ([True, False, True], "integers.*mask"),
        ([0, -1, 1], "negative"),
        ([0, 1, 10**12], "unique"),
        (["a", "b", "c"], "list of integers"),
    ],
)
def test_bad_ids(ids, match):
    with pytest.raises(ValueError, match=match):
        per_sample(torch.ones(3, 2), ids)


def test_bad_tensors():
    with pytest.raises(ValueError, match="scalar"):
        per_sample(torch.ones(()))
    with pytest.raises(TypeError, match=r"list.*torch\.cat"):
        per_sample([torch.ones(2)])


@pytest.mark.parametrize(
    "make", [gradient_penalty, pde_residual, list_of_detections, hooked_activations, preference_rows]
)
def test_a_refusal_names_the_cure(make, device):
    use = make(device)
    backjac.extend(use.model)
    assert_refused(use.model, use.shares(*use.outputs(unstated)).sum(), errors.BackjacError, "per_sample", ext.KFLR())


def test_a_statement_dies_with_its_graph(device):
    model, x, y = mlp(device)
    gc.disable()
    try:
        batch = x.clone()
        loss, reference = F.cross_entropy(per_sample(model(batch), IRREGULAR), y), weakref.ref(batch)
        with backjac.extract(ext.BatchGrad()):
            loss.backward(retain_graph=True)
        del batch, loss
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("coupled", [False, True])
def test_an_expert_whose_one_token_fits_a_regular_order_by_chance(coupled, device):
    """Expert 1 reads only row 1, which is of sample 1, as if the rows were of the samples 0, 1, 2, 0, 1, 2."""

    def forward(m, x):
        hidden = m.first(x)
        output = hidden - hidden.mean(0) if coupled else hidden
        for expert, rows in enumerate([[0, 2, 3, 4, 5], [1]]):
            rows = torch.tensor(rows, device=device)
            output = output.index_add(0, rows, m.expert(hidden[rows]) * hidden[rows, expert, None].sigmoid())
        return output

    model = backjac.extend(Net(forward, first=nn.Linear(3, 3), expert=nn.Linear(3, 3)).to(device, torch.float64))
    ids = torch.tensor([2, 1, 0, 1, 0, 0], device=device)
    shares = summed_by(ids, per_sample(model(randn(device, 6, 3)), ids).sin().sum(1))
    if coupled:
        assert_refused(model, shares.sum(), errors.CoupledSamplesError, "depend on each other")
    else:
        assert_batch_grad(model, shares)


@pytest.mark.parametrize("mix", [lambda h: h - h.mean(0), lambda h: h + h.roll(1, 0), lambda h: h * h[0]])
@pytest.mark.parametrize(("rows", "ids"), [([5, 1, 2], None), ([0, 1, 2, 4], [2, 0, 1, 0])])
def test_coupling_is_refused_where_some_rows_belong_to_no_sample(mix, rows, ids, device):
    """No step saves the input itself, so that only the rows of the output show what the batch is."""
    model = Net(lambda m, x: m.last(mix(m.first(x.cos()))), first=nn.Linear(3, 4), last=nn.Linear(4, 2))
    x = randn(device, 7, 3)
    loss = per_sample(backjac.extend(model.to(x))(x)[rows], ids).sin().sum()
    assert_refused(model, loss, errors.CoupledSamplesError, "depend on each other")
