"""Stated likelihoods, stated samples and data that is no dense tensor, against plain autograd."""

import pytest
import torch
import torch.distributions as D
import torch.nn.functional as F
from torch import nn

from backjac import per_sample
from backjac.errors import CoupledSamplesError
from backjac.operators import GGN, Diagonal, Fisher, Hessian, Kronecker
from test import reference, zoo
from test.operators import dense
from test.reference import hessian, hessian_at, jacobian


class Net(zoo.Net):
    def forward(self, *inputs):
        return self.fn(self, *inputs)


@pytest.fixture
def case(device):
    return dense.small(device, samples=8)


def normal(f):
    return D.Normal(f[:, :2], f[:, 2:].exp())


LIKELIHOODS = {
    "learnt variance": (normal, lambda f, y: -normal(f).log_prob(y[:, None].to(f)).sum(), 1),
    "policy gradient": (lambda f: D.Categorical(logits=f), lambda f, y: (f.log_softmax(1)[:, 0] * (y - 1)).mean(), 8),
}


@pytest.mark.parametrize("size", [8, 3])
@pytest.mark.parametrize("name", LIKELIHOODS)
def test_a_likelihood_gives_its_fisher_matrix(name, size, case):
    (likelihood, case.loss, denominator), f = LIKELIHOODS[name], case.model(case.x)
    expected = hessian(D.kl_divergence(likelihood(f.detach()), likelihood(f)).sum(), case.model) / denominator

    def matrix(operator, **options):
        return dense.matrix(dense.build(operator, case, dense.batches(case, size), likelihood=likelihood, **options))

    dense.close(matrix(Diagonal).diagonal(), expected.diagonal())
    dense.close(matrix(Kronecker, kind="ggn")[-4:, -4:], expected[-4:, -4:])
    dense.close(matrix(Kronecker, kind="ggn", ekfac=True).trace(), expected.trace())


@pytest.mark.parametrize("draws", [1, 3])
def test_labels_are_drawn_from_the_likelihood(draws, case):
    """The score of a Laplace distribution is ±1 / scale, so every draw gives its Fisher matrix exactly."""
    options = {"likelihood": lambda f: D.Laplace(f[:, 0], 0.5), "mc_samples": draws}
    rows, data = jacobian(case.model(case.x)[:, 0], case.model), dense.batches(case, 5)
    expected = 4 * rows.T @ rows / 8
    dense.close(dense.matrix(dense.build(Fisher, case, data, **options)), expected)
    dense.close(dense.build(Diagonal, case, data, kind="sampled", **options).diagonal(), expected.diagonal())
    dense.close(dense.matrix(dense.build(Kronecker, case, data, **options))[15:20, 15:20], expected[15:20, 15:20])


def test_the_products_and_the_diagonal_share_their_draws(case):
    operator = dense.build(Fisher, case, dense.batches(case, 3), likelihood=normal, mc_samples=2)
    dense.close(operator.diagonal(), dense.matrix(operator).diagonal())


def test_outputs_too_large_to_be_kept_in_case(device):
    model, x = nn.Linear(2, 3000).to(device), torch.randn(1500, 2, device=device)
    operator = Diagonal(
        model, lambda f, _: f.mean(0).sum(), (x, None), "bias", kind="sampled", likelihood=lambda f: D.Normal(f, 0.5)
    )
    assert abs(operator.trace() / 3000 - 4) < 0.05


@pytest.mark.parametrize(
    ("operator", "options", "error"),
    [
        (Fisher, {"kind": "empirical"}, ValueError),
        (Kronecker, {"kind": "empirical"}, ValueError),
        (Diagonal, {"kind": "hessian"}, ValueError),
        (Kronecker, {"likelihood": D.Normal}, TypeError),
        (GGN, {}, TypeError),
    ],
)
def test_a_likelihood_is_never_ignored(operator, options, error, case):
    with pytest.raises(error, match="likelihood"):
        dense.build(operator, case, **{"likelihood": normal} | options)


@pytest.mark.parametrize("size", [8, 3])
def test_a_model_that_returns_a_distribution(size, case):
    model = Net(lambda m, x: D.Independent(normal(m.net(x)), 1), net=case.model)
    y = torch.randn(8, 2).to(case.x)
    shares, data = jacobian(model(case.x).log_prob(y), model), list(zip(case.x.split(size), y.split(size)))
    dense.close(dense.matrix(Fisher(model, lambda p, y: -p.log_prob(y).mean(), data)), shares.T @ shares / 8)


def assert_curvature(model, lossfunc, data, outputs, losses, mean, **options):
    """For the sum or the mean of ``losses(outputs)``, which has one entry for each sample."""
    denominator = len(losses(outputs)) if mean else 1
    shares, by_outputs = jacobian(losses(outputs), model), jacobian(outputs, model)
    curvature = hessian_at(lambda f: losses(f).sum(), outputs)
    fisher, ggn = shares.T @ shares / denominator, by_outputs.T @ curvature @ by_outputs / denominator
    for kind, more, expected in [
        (GGN, {}, ggn),
        (Fisher, {}, fisher),
        (Diagonal, {}, ggn.diagonal().diag()),
        (Diagonal, {"kind": "empirical"}, fisher.diagonal().diag()),
    ]:
        operator = kind(model, lossfunc, data, **more, **options)
        for _ in range(2):
            dense.close(dense.matrix(operator), expected)
    dense.close(Kronecker(model, lossfunc, data, kind="ggn", ekfac=True, **options).trace(), ggn.trace())


@pytest.mark.parametrize("size", [8, 6])
@pytest.mark.parametrize("where", ["model", "loss"])
def test_pairs(where, size, case):
    def margins(f):
        return per_sample(f[::2] - f[1::2])

    def losses(margins):
        return F.softplus(margins).sum(1)

    model = Net(lambda m, x: margins(m.net(x)), net=case.model) if where == "model" else case.model
    lossfunc = lambda f, _: losses(f if where == "model" else margins(f)).mean()  # noqa: E731
    data = [(x, None) for x in case.x.split(size)]
    assert_curvature(model, lossfunc, data, margins(case.model(case.x)), losses, True)


def test_a_residual_with_input_derivatives(case):
    def residual(m, x):
        x = x.requires_grad_()
        (slope,) = torch.autograd.grad(m.net(x)[:, 0].sum(), x, create_graph=True)
        return per_sample(slope + m.net(x)[:, 1:])

    model, data = Net(residual, net=case.model), [(x, None) for x in case.x.split(5)]
    outputs = model(case.x.clone())
    assert_curvature(model, lambda r, _: r.square().sum(1).mean(), data, outputs, lambda r: r.square().sum(1), True)


def test_one_sample_for_each_user(case):
    ids = case.y.new_tensor([0, 1, 0, 0, 2, 3, 2, 4])

    def losses(f, ids=ids):
        return f.new_zeros(int(ids.max()) + 1).index_add(0, ids, f.square().sum(1))

    def lossfunc(f, ids):
        return losses(per_sample(f, ids), ids).mean()

    data = [(case.x[:4], ids[:4]), (case.x[4:], ids[4:] - 2)]
    assert_curvature(case.model, lossfunc, data, case.model(case.x), losses, True, reduction="mean")
    with pytest.raises(ValueError, match="Cannot tell.*Pass reduction="):
        GGN(case.model, lossfunc, data)


def test_a_statement_is_checked(case):
    with pytest.raises(CoupledSamplesError):
        Diagonal(case.model, lambda f, _: per_sample(f - f.mean(0)).square().sum(), (case.x, None))


def test_outputs_with_two_batch_sizes(case):
    model, x = Net(lambda m, a, b: (m.net(a), m.net(b)), net=case.model), case.x.split(5)
    parts = [jacobian(f, model) for f in model(*x)]
    expected = sum(2 * part.square().mean(0) for part in parts)
    dense.close(Diagonal(model, lambda fs, _: sum(f.square().mean() for f in fs), (x, None)).diagonal(), expected)


def _graphs(m, h, edges, graph):
    h = m.first(h)
    h = torch.zeros_like(h).index_add(0, edges[1], h[edges[0]]).tanh()
    return m.last(h.new_zeros(int(graph.max()) + 1, 3).index_add(0, graph, h))


def _ordinary(name):
    """A model and the inputs of four samples."""
    first, last, x = nn.Linear(4, 3), nn.Linear(3, 2), torch.randn(4, 4).double().relu()
    if name in ("coo", "csr"):
        return nn.Sequential(first, nn.Tanh(), last), (x.to_sparse() if name == "coo" else x.to_sparse_csr(),)
    if name == "graphs":
        edges = torch.tensor([[0, 1, 2, 3, 4, 5, 6, 7], [1, 0, 3, 4, 2, 5, 7, 6]])
        return Net(_graphs, first=first, last=last), (
            torch.randn(8, 4).double(),
            edges,
            torch.tensor([0, 0, 1, 1, 1, 2, 3, 3]),
        )
    if name == "empty sequences":
        model = Net(
            lambda m, ids, x: m.last((m.table(ids).sum(1) + m.first(x)).tanh()),
            table=nn.Embedding(5, 3),
            first=first,
            last=last,
        )
        return model, (torch.zeros(4, 0, dtype=torch.long), x)
    bag = nn.EmbeddingBag(5, 3, sparse=name == "sparse bags")
    model = Net(lambda m, *x: m.last(m.bag(*x).tanh()), bag=bag, last=last)
    return model, (torch.tensor([1, 2, 2, 4, 0]), torch.tensor([0, 3, 3, 4]))


@pytest.mark.filterwarnings("ignore:Sparse", "ignore::backjac.errors.SlowPathWarning")
@pytest.mark.parametrize("name", ["coo", "csr", "graphs", "empty sequences", "bags", "sparse bags"])
def test_ordinary_data(name, device):
    model, x = _ordinary(name)
    model, outputs = model.double().to(device), model(*(part.to(device) for part in x))
    lossfunc, rows = lambda f, _: f.exp().sum(1).mean(), jacobian(outputs, model).view(4, 2, -1)
    assert_curvature(model, lossfunc, (x, None), outputs, lambda f: f.exp().sum(1), True)
    operator = Kronecker(model, lossfunc, [(x, None)] * 2)
    precision = dense.matrix(operator) + torch.eye(operator.shape[0]).to(rows)
    dense.close(operator.predictive_variance(model, x, 1.0), rows @ precision.inverse() @ rows.mT)
    if name in ("coo", "csr", "graphs"):  # PyTorch has no second derivative of the others
        dense.close(dense.matrix(Hessian(model, lossfunc, (x, None))), hessian(lossfunc(outputs, None), model))


def test_a_change_to_a_sparse_input_is_followed(case):
    x = case.x.to_sparse()
    operator = GGN(case.model, case.loss, (x, case.y))
    dense.matrix(operator)
    x.values().data.mul_(2)
    case.x = 2 * case.x
    dense.close(dense.matrix(operator), reference.ggn_matrix(case))
