"""Steps that move entries about have exact owners, with no probe and no last resort."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import backjac
from backjac.engine import Linearization
from backjac.engine.samples import routes
from backjac.errors import CoupledSamplesError
from backjac.extensions import BatchL2Grad
from test import reference
from test.checks import assert_batch_grad, assert_refused
from test.models.fused_checks import assert_sweeps
from test.zoo import Net

pytestmark = pytest.mark.filterwarnings("error::backjac.errors.SlowPathWarning")
N, T, D = 5, 3, 4


def at(h, *values):
    return torch.tensor(values, device=h.device)


def wide(index, like):
    return index[:, None].expand(-1, like.shape[1])


def messages(gather, scatter):
    """A graph for each sample, with T nodes."""

    def forward(m, h):
        nodes, first = h.flatten(0, 1), T * at(h, 3, 0, 0, 1, 4, 2, 3, 1)
        source, target = first + at(h, 0, 1, 2, 2, 0, 1, 1, 0), first + at(h, 1, 1, 1, 0, 2, 2, 0, 0)
        return scatter(nodes, target, m.b(gather(nodes, source))).view_as(h)

    return forward


def written(write):
    def forward(m, h):
        out = h.tanh() * 2
        write(m, out, h)
        return out

    return forward


def into_buffer(m, h):
    out, state = torch.zeros_like(h), 0
    for t in range(T):
        out[:, t] = state = m.b(h[:, t] + state).tanh()
    return out


def mask(h):
    return torch.arange(N * T, device=h.device).view(N, T) % 4 < 2


def there_and_back(m, h):
    out, order = h * 1, at(h, 2, 0, 1, 4, 3)
    out[:, 1:] = out[order, 1:]
    return m.b(out[:, 1:])[order.argsort()]


MOVES = {
    "index_add": messages(lambda x, i: x.index_select(0, i), lambda x, i, y: x.index_add(0, i, y, alpha=2)),
    "scatter_add": messages(lambda x, i: x[i], lambda x, i, y: x.scatter_add(0, wide(i, y), y)),
    "scatter_max": messages(
        lambda x, i: x.gather(0, wide(i, x)), lambda x, i, y: x.scatter_reduce(0, wide(i, y), y, "amax")
    ),
    "dense_index": messages(
        lambda x, i: x.gather(0, wide(i, x).contiguous()), lambda x, i, y: x.scatter_add(0, wide(i, y).contiguous(), y)
    ),
    "index_put": messages(lambda x, i: x[i - len(x)], lambda x, i, y: x.index_put((i,), y, accumulate=True)),
    "index_copy": lambda m, h: h.index_copy(0, at(h, 3, 1), m.b(h[at(h, 3, 1)])),
    "scatter_in_sample": lambda m, h: h.scatter(2, h.detach().argsort(2)[..., :2], m.b(h)[..., :2]),
    "columns": lambda m, h: h[:, at(h, 2, 0, 0)],
    "last_tokens": lambda m, h: h[torch.arange(N), at(h, 2, 0, 1, 1, 2)],
    "separated_indices": lambda m, h: h[:, :, None][:, at(h, 0, 1, 2, 1, 0), :, at(h, 0, 1, 3, 2, 2)].transpose(0, 1),
    "selected_tokens": written(lambda m, out, h: out.__setitem__(mask(h), m.b(h[mask(h)]))),
    "mask_token": written(lambda m, out, h: out.__setitem__(mask(h), m.p[0])),
    "class_token": written(lambda m, out, h: out.__setitem__((slice(None), 0), m.p[1])),
    "one_row": written(lambda m, out, h: out.__setitem__(2, m.b(h[2]))),
    "masked_scatter": lambda m, h: h.masked_scatter(mask(h)[..., None], m.b(h[mask(h)])),
    "buffer": into_buffer,
    "relu_on_a_view": lambda m, h: m.b(h).relu_(),
    "two_indices_of_a_table": lambda m, h: h * m.p[h.detach().argmax(2) % 3, h.detach().argmin(2)][..., None],
    "computed_table": lambda m, h: h + m.p.exp()[h.detach().argmax(2) % 3],
}


def model_of(move, device):
    parts = {"a": nn.Linear(2, D), "b": nn.Linear(D, D), "p": nn.Parameter(torch.randn(3, D))}
    model = Net(lambda m, x: move(m, m.a(x)), **parts).to(device, torch.float64)
    return backjac.extend(model), torch.randn(N, T, 2, dtype=torch.float64).to(device)


@pytest.mark.parametrize("name", MOVES)
def test_gradients_without_a_probe(name, device, monkeypatch):
    monkeypatch.setattr(routes, "probe", lambda *_: pytest.fail("the step was probed"))
    model, x = model_of(MOVES[name], device)
    for batch in (x, x.flip(0) * 2):  # the second pass has other indices, and may find a cached plan
        assert_batch_grad(model, model(batch).sin().flatten(1).sum(1))


def test_terms_that_cancel_in_place_still_have_their_owner(device):
    stencil = torch.eye(D, dtype=torch.float64, device=device)
    stencil = stencil - stencil.roll(1, 1)
    model, x = model_of(written(lambda m, out, h: out[:, 0].addmm_(m.b(h[:, 1]), stencil)), device)
    assert_batch_grad(model, model(x).sin().flatten(1).sum(1))


def test_what_is_overwritten_may_serve_another_sample(device):
    model, x = model_of(there_and_back, device)
    assert_batch_grad(model, model(x).sin().flatten(1).sum(1))


def test_what_is_added_to_keeps_its_sample(device):
    def forward(m, h):
        order, rows = at(h, 3, 0, 4, 1, 2), at(h, 1, 3)
        return m.b(h[order]).index_put((rows,), h[order[rows]], accumulate=True)[order.argsort()]

    model, x = model_of(forward, device)
    assert_batch_grad(model, model(x).sin().flatten(1).sum(1))


@pytest.mark.parametrize("name", MOVES)
def test_forward_sweeps(name, device):
    model, x = model_of(MOVES[name], device)
    assert_adjoint(model(x), list(model.parameters()))


def assert_adjoint(out, parameters):
    u, tangents = torch.randn_like(out), [torch.randn(2, *p.shape).to(p) for p in parameters]
    (pushed,) = Linearization([out], parameters, plain=True).jvp(tangents)
    pulled = torch.autograd.grad(out, parameters, u, materialize_grads=True)
    expected = sum((t * g).flatten(1).sum(1) for t, g in zip(tangents, pulled))
    torch.testing.assert_close((pushed * u).flatten(1).sum(1), expected)


@pytest.mark.parametrize(
    "move",
    [
        lambda m, h: h + h[at(h, 0, 1, 2, 3, 3)],
        lambda m, h: h.index_add(0, at(h, 1), h[:1]),
        lambda m, h: h.scatter_add(0, at(h, 1).expand(1, T, D), h[:1]),
        written(lambda m, out, h: out.__setitem__((slice(None), 0), h[0, 0])),
        written(lambda m, out, h: out[:, 0].cumsum_(0)),
        written(lambda m, out, h: out[1:].add_(h[:-1])),
        written(lambda m, out, h: out.index_put_((at(h, 0, 1),), h[0], accumulate=True)),
    ],
)
def test_moves_between_samples_are_refused(move, device):
    model, x = model_of(move, device)
    assert_refused(model, model(x).sum(), CoupledSamplesError, "depend on each other")


def test_a_buffer_costs_two_calls_for_each_write_whatever_the_batch(device, monkeypatch):
    calls, call = [], backjac._torch.calls.call
    monkeypatch.setattr(backjac._torch.calls, "call", lambda node, grads: calls.append(node) or call(node, grads))
    model, _ = model_of(into_buffer, device)
    with backjac.extract(BatchL2Grad()):
        model(torch.randn(300, T, 2, dtype=torch.float64, device=device)).sum().backward()
    assert sum(type(node).__name__ == "CopySlices" for node in calls) == 2 * T


@pytest.mark.parametrize(
    "layers",
    [
        (nn.Conv2d(2, 4, 3, 2, 1, groups=2), nn.LayerNorm((3, 3))),
        (nn.ConvTranspose2d(2, 4, 3, 2, 1, 1), nn.BatchNorm2d(4).eval()),
        (nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4)),
    ],
    ids=lambda layers: type(layers[1]).__name__,
)
def test_the_gradient_penalty_of_a_convolutional_critic(layers, device, monkeypatch):
    def penalty(m, x):
        (slope,) = torch.autograd.grad(m.critic(x).sum(), x, create_graph=True)
        return (slope.flatten(1).norm(dim=1) - 1) ** 2

    monkeypatch.setattr(routes, "probe", lambda *_: pytest.fail("the step was probed"))
    nn.init.normal_(layers[1].weight)
    body = nn.Sequential(*layers, nn.Tanh(), nn.MaxPool2d(2, 1), nn.Conv2d(4, 1, 2), nn.LeakyReLU(0.2))
    model = backjac.extend(Net(penalty, critic=body).to(device, torch.float64))
    x = torch.randn(N, 2, 6, 6, dtype=torch.float64, device=device, requires_grad=True)
    assert_batch_grad(model, model(x))
    assert_adjoint(model(x), list(model.parameters()))
    assert_adjoint(model(x), [layers[0].weight]), assert_adjoint(model(x), [layers[1].weight])


@pytest.mark.parametrize(
    "options", [{"mode": "sum"}, {"padding_idx": 2}, {"mode": "max"}, {"sparse": True}, {"include_last_offset": True}]
)
def test_embedding_bags(options, device):
    bag = nn.EmbeddingBag(6, 3, **options).to(device, torch.float64)
    ids = torch.tensor([1, 2, 2, 4, 5, 2, 0, 4], device=device)
    offsets = torch.tensor([0, 4, 4, 5] + [8] * bag.include_last_offset, device=device)
    weights = torch.randn(8).to(bag.weight).requires_grad_() if bag.mode == "sum" else None
    inputs = [bag.weight] + [weights] * (weights is not None)
    out = backjac.extend(bag)(ids, offsets, weights)
    jacobians = reference.gradients(out.flatten(), inputs)
    linear, tangents = Linearization([out], inputs, plain=True), [torch.randn(2, *t.shape).to(t) for t in inputs]
    expected = sum(t.flatten(1) @ J.flatten(1).T for t, J in zip(tangents, jacobians))
    torch.testing.assert_close(linear.jvp(tangents)[0].flatten(1), expected)
    torch.testing.assert_close(linear.vjp([torch.eye(12).to(out).view(12, 4, 3)]), jacobians)
    with backjac.extract(backjac.extensions.BatchGrad()):
        F.softplus(out).sum().backward()
    shares = (jacobians[0] * out.detach().sigmoid().view(12, 1, 1)).view(4, 3, 6, 3).sum(1)
    torch.testing.assert_close(bag.weight.grad_batch, shares)


def test_curvature_products_through_an_embedding_bag(device):
    model = nn.Sequential(nn.EmbeddingBag(6, 3), nn.Tanh(), nn.Linear(3, 2)).to(device, torch.float64)
    ids = torch.randint(6, (4, 3), device=device)
    assert_sweeps(model, ids, model[1:](model[0].weight[ids].mean(1)), list(model.parameters()), 1e-10)
