"""Arguments whose shapes allow two readings. The oracle gives a plain copy of the model one sample at a time."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import backjac
from backjac import errors
from backjac.extensions import BatchGrad, ClippedGradSum
from test.checks import assert_refused, randn, stored
from test.samples.test_following import S, assert_as_one_by_one, net, one_by_one, squares

pytestmark = pytest.mark.filterwarnings("ignore::backjac.errors.SlowPathWarning")

MAX_NORM = 0.01


def assert_right(model, *batch, loss=squares, batch_dim=None, clips=True):
    """Per-sample gradients are right, and so is their clipped sum unless it is refused with the remedy."""
    expected = one_by_one(model, loss, batch)
    backjac.extend(model, batch_dim=batch_dim)
    if not clips:
        assert_refused(model, loss(model, *batch), errors.CoupledSamplesError, "batch_dim", ClippedGradSum(MAX_NORM))
    with backjac.extract(BatchGrad(), *[ClippedGradSum(MAX_NORM)] * clips):
        loss(model, *batch).backward()
    torch.testing.assert_close(stored(model), expected, rtol=1e-9, atol=1e-9)
    if clips:
        factors = (MAX_NORM / torch.cat([each.flatten(1) for each in expected.values()], 1).norm(dim=1)).clamp(max=1)
        sums = {name: torch.tensordot(factors, each, 1) for name, each in expected.items()}
        torch.testing.assert_close(stored(model, "clipped_grad_sum"), sums, rtol=1e-7, atol=1e-9)


# ---- time-major inputs ----


def time_major(model, x):
    return squares(model, x.transpose(0, 1))


def sequence_model(device, forward, frozen=False):
    parts = {"lstm": nn.LSTM(S, S), "encoder": nn.TransformerEncoderLayer(S, 2, S, 0.0)}
    return net(device, forward, ["a", *parts] * frozen, **parts)


ONE_STEP = {
    "last": lambda m, x: m.b(m.a(x)[-1]),
    "first": lambda m, x: m.b(m.a(x)[0]),
    "of the input": lambda m, x: m.b(x[-1]),
}
ALL_STEPS = {
    "recurrent": lambda m, x: m.b(m.lstm(x)[0][-1]),
    "state": lambda m, x: m.b(m.lstm(x)[1][0].squeeze(0)),
    "averaged": lambda m, x: m.b(m.a(x).mean(-3)),
    "class token": lambda m, x: m.b(m.encoder(x)[0]),
}


@pytest.mark.parametrize("samples", [1, 3, S])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("name", ONE_STEP)
def test_one_time_step_is_picked(name, frozen, samples, device):
    assert_right(sequence_model(device, ONE_STEP[name], frozen), randn(device, samples, S, S), loss=time_major)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("name", ONE_STEP | ALL_STEPS)
def test_a_single_time_step_looks_like_a_single_sequence(name, frozen, device):
    model, x = sequence_model(device, (ONE_STEP | ALL_STEPS)[name], frozen), randn(device, 3, 1, S)
    assert_refused(model, time_major(backjac.extend(model), x), errors.BatchError, "time-major.*batch_dim=0")
    assert_right(model, x, loss=time_major, batch_dim=0)


@pytest.mark.parametrize("lengths", [[1, 3, 2], [2, 2, 2]])
def test_time_steps_that_are_picked_by_index(lengths, device):
    model = net(device, lambda m, x, last: m.b(m.a(x)[last, torch.arange(len(last))]))
    loss = lambda m, x, last: squares(m, x.transpose(0, 1), last)  # noqa: E731
    batch = randn(device, 3, S, S), torch.tensor(lengths, device=device)
    assert_refused(model, loss(backjac.extend(model), *batch), errors.BatchError, "batch_dim=0")
    assert_right(model, *batch, loss=loss, batch_dim=0)


@pytest.mark.parametrize("samples", [3, S])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("name", ALL_STEPS)
def test_time_steps_that_meet(name, frozen, samples, device):
    x = randn(device, samples, S, S)
    assert_as_one_by_one(sequence_model(device, ALL_STEPS[name], frozen), x, loss=time_major)
    assert_right(sequence_model(device, ALL_STEPS[name], frozen), x, loss=time_major, batch_dim=0)


@pytest.mark.parametrize("fold", [lambda h: h.flatten(0, 1), lambda h: h.squeeze(0), lambda h: torch.cat(list(h))])
def test_the_tokens_of_a_single_sequence_are_one_sample(fold, device):
    model = net(device, lambda m, ids: m.b(fold(m.table(ids))), table=nn.Embedding(S, S))
    assert_right(model, torch.randint(S, (1, 3)).to(device))


# ---- statements ----


@pytest.mark.parametrize("shape", [(S, S), (3, S), (S, S, S)])
@pytest.mark.parametrize("mix", [lambda x: F.layer_norm(x, x.shape), lambda x: x.cumsum(0), lambda x: x.softmax(0)])
def test_a_statement_does_not_let_mixed_rows_be_clipped(mix, shape, device):
    model = backjac.extend(net(device, lambda m, x: m.a(mix(x))), batch_dim=0)
    loss = squares(model, randn(device, *shape))
    assert_refused(model, loss, errors.CoupledSamplesError, "depend on each other", ClippedGradSum(MAX_NORM))


@pytest.mark.parametrize("samples", [1, 3, S])
def test_distinct_values_are_a_table_once_the_samples_are_stated(samples, device):
    def forward(m, ids):
        distinct, inverse = ids.unique(return_inverse=True)
        return m.a(m.table(distinct))[inverse]

    assert_right(net(device, forward, table=nn.Embedding(S, S)), torch.randint(S, (samples, S)).to(device), batch_dim=0)


# ---- further arguments ----

#: With the shape of the input's rows, and whether the argument cannot be taken for a second batch.
SHARED = {
    "adjacency": (lambda m, x, shared: m.b(shared @ m.a(x)), (S, S), False),
    "adjacency first": (lambda m, x, shared: m.b(shared @ x), (S, S), False),
    "prototypes": (lambda m, x, shared: m.a(x) @ shared.T, (S,), False),
    "projection": (lambda m, x, shared: m.a(x @ shared), (S,), True),
    "later projection": (lambda m, x, shared: m.b(m.a(x) @ (2 * shared)), (S,), True),
}


@pytest.mark.parametrize("batch_dim", [None, 0])
@pytest.mark.parametrize("samples", [3, S])
@pytest.mark.parametrize("name", SHARED)
def test_a_shared_argument_with_as_many_rows(name, samples, batch_dim, device):
    (forward, shape, is_certain), shared = SHARED[name], randn(device, S, S)
    loss, clips = lambda m, x: squares(m, x, shared), is_certain or batch_dim == 0 or samples != S
    assert_right(net(device, forward), randn(device, samples, *shape), loss=loss, batch_dim=batch_dim, clips=clips)


@pytest.mark.parametrize("samples", [3, S])
def test_class_weights_of_a_model_that_returns_its_loss(samples, device):
    model = net(device, lambda m, x, y, weight: F.cross_entropy(m.a(x), y, weight, reduction="sum"))
    y, weight = torch.randint(S, (samples,)).to(device), randn(device, S).abs()
    assert_right(model, randn(device, samples, S), y, loss=lambda m, x, y: m(x, y, weight))


@pytest.mark.parametrize("batch_dim", [None, 0])
@pytest.mark.parametrize("frozen", [False, True])
def test_an_initial_state_with_as_many_layers(frozen, batch_dim, device):
    gru = nn.GRU(S, S, 2, batch_first=True)
    model = net(device, lambda m, x, h: m.a(m.gru(x, h)[0]), ["gru"] * frozen, gru=gru)
    loss = lambda m, x, h: squares(m, x, h.transpose(0, 1).contiguous())  # noqa: E731
    assert_right(model, randn(device, 2, S, S), randn(device, 2, 2, S), loss=loss, batch_dim=batch_dim)


SECOND_BATCH = {
    "centred": lambda m, x, y: m.a(x) + (y - y.mean(0)),
    "mean": lambda m, x, y: m.a(x) * y.mean(0),
    "summed up": lambda m, x, y: m.a(x) + y.cumsum(0),
    "mixup": lambda m, x, y: m.a(x) + y.roll(1, 0),
    "reversed": lambda m, x, y: m.a(x) + y.flip(0),
    "covariance": lambda m, x, y: m.a(x) @ (y.T @ y),
    "centred tower": lambda m, x, y: m.a(x) + m.b(y) - m.b(y).mean(0),
    "compared with a tower": lambda m, x, y: m.a(x) @ m.b(y).T,
    "beside a projection": lambda m, x, y: m.a(x @ y) + y,
    "loss": lambda m, x, y: F.mse_loss(m.a(x), y - y.mean(0), reduction="sum"),
}


@pytest.mark.parametrize("batch_dim", [None, 0])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("name", SECOND_BATCH)
def test_a_second_batch_that_is_mixed_is_not_clipped(name, frozen, batch_dim, device):
    model = backjac.extend(net(device, SECOND_BATCH[name], ["b"] * frozen), batch_dim=batch_dim)
    loss = model(randn(device, S, S), randn(device, S, S)).sum()
    assert_refused(model, loss, errors.BackjacError, "depend on each other|rows of others", ClippedGradSum(MAX_NORM))
