"""A sample's gradient is that of the loss on its item alone, however the loss and the batch are written."""

import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from backjac import extend
from backjac.errors import SlowPathWarning, UnsupportedError
from backjac.privacy import PrivateTraining
from test.privacy.common import Net, assert_right, classify, llama, mlp, own_loss, pad, points, private, texts
from test.reference.private import flat, mean_clipped_gradient

pytestmark = pytest.mark.filterwarnings("error::backjac.errors.SlowPathWarning")
CE, CLASSES = F.cross_entropy, torch.tensor([0.2, 1.0, 3.0], dtype=torch.float64)


def decay(model):
    return 0.05 * sum(p.square().sum() for p in model.parameters())


def each(model, x, y):
    return CE(model(x), y, reduction="none")


def target(y):
    return F.one_hot(y, 3).double()


OF_POINTS = {
    "mean": lambda m, x, y: CE(m(x), y),
    "sum": lambda m, x, y: CE(m(x), y, reduction="sum"),
    "unreduced": each,
    "class weights": lambda m, x, y: CE(m(x), y, CLASSES),
    "label smoothing": lambda m, x, y: CE(m(x), y, CLASSES, label_smoothing=0.1),
    "ignored labels": lambda m, x, y: CE(m(x), y, ignore_index=1),
    "soft labels": lambda m, x, y: CE(m(x), 0.7 * target(y) + 0.1),
    "batchmean": lambda m, x, y: F.kl_div(m(x).log_softmax(1), 0.7 * target(y) + 0.1, reduction="batchmean"),
    "over len": lambda m, x, y: each(m, x, y).sum() / len(x),
    "over len inside": lambda m, x, y: (each(m, x, y) * (2 / len(x))).sum(),
    "over a constant": lambda m, x, y: each(m, x, y).sum() / 12,
    "weighted mean": lambda m, x, y: (each(m, x, y) * x[:, 0].abs()).sum() / x[:, 0].abs().sum(),
    "weighted samples": lambda m, x, y: (each(m, x, y) * x[:, 0].abs()).mean(),
    "squared error": lambda m, x, y: F.mse_loss(m(x), target(y)),
    "two stages": lambda m, x, y: (m(x) - target(y)).abs().mean(0).sum(),
    "a mean and a sum": lambda m, x, y: CE(out := m(x), y, CLASSES) - 0.3 * out.sin().sum(),
    "stacked terms": lambda m, x, y: torch.stack([CE(m(x), y), F.huber_loss(m(x), target(y))]).mean(),
    "two views": lambda m, x, y: F.mse_loss(m(x), m(x.flip(1))),
    "pairs": lambda m, x, y: F.softplus(torch.sub(*m(torch.cat([x, -x])).chunk(2))).mean(),
    "penalty": lambda m, x, y: CE(m(x), y) + decay(m),
    "penalty on a sum": lambda m, x, y: CE(m(x), y, reduction="sum") + 0.1 * m[0].weight.norm(),
    "penalty over len": lambda m, x, y: (each(m, x, y).sum() + decay(m)) / len(x),
    "weight in the loss": lambda m, x, y: CE(F.linear(m[:2](x), m[2].weight), y),
    "logged": lambda m, x, y: (loss := CE(m(x), y), loss.item())[0],
    "in place": lambda m, x, y: CE(m(x.mul_(2)), y),
}


@pytest.mark.parametrize("name", OF_POINTS)
def test_losses_of_points(name):
    assert_right(mlp(), lambda model, batch: OF_POINTS[name](model, *batch), points(), 1.5, micro_batch_size=7)


def tagger():
    return nn.Sequential(nn.Embedding(23, 4), nn.Tanh(), nn.Linear(4, 23)).double()


def tokens(logits, labels):
    return CE(logits.transpose(1, 2), labels, reduction="none")


OF_TEXTS = {
    "flattened": lambda z, y, mask: CE(z.flatten(0, 1), y.flatten()),
    "classes first": lambda z, y, mask: CE(z.transpose(1, 2), y),
    "time first": lambda z, y, mask: CE(z.permute(1, 2, 0), y.T),
    "over labels": lambda z, y, mask: CE(z.flatten(0, 1), y.flatten(), reduction="sum") / (y != -100).sum(),
    "over a mask": lambda z, y, mask: (tokens(z, y.clamp(min=0)) * mask).sum() / mask.sum().clamp(min=1),
    "where": lambda z, y, mask: torch.where(mask[..., None], z.square(), 0).sum() / mask.sum(),
    "selected": lambda z, y, mask: CE(z[mask], y[mask]),
    "selected losses": lambda z, y, mask: tokens(z, y)[mask].mean(),
    "mean of means": lambda z, y, mask: (tokens(z, y).sum(1) / mask.sum(1)).mean(),
    "tokens and texts": lambda z, y, mask: CE(z.transpose(1, 2), y) + z[:, 0].square().mean(),
}


@pytest.mark.parametrize("name", OF_TEXTS)
def test_losses_of_padded_texts(name):
    def loss(model, batch):
        return OF_TEXTS[name](model(batch["input_ids"]), batch["labels"], batch["attention_mask"].bool())

    assert_right(tagger(), loss, texts(), 1.5, pad, steps=2)


def test_a_divisor_with_a_floor_that_few_items_reach():
    def loss(model, batch):
        mask = batch[0] > 0
        return (tokens(model(batch[0]), batch[0]) * mask).sum() / mask.sum().clamp(min=4)

    lengths = torch.tensor([5, 6, 7, 8, 9] * 3 + [2] + [6, 7] * 4)
    ids = torch.randint(1, 23, (len(lengths), 9)) * (torch.arange(9) < lengths[:, None])
    assert_right(tagger(), loss, torch.utils.data.TensorDataset(ids), 100.0, micro_batch_size=4, steps=2)


def test_a_step_is_one_pass_for_each_micro_batch():
    def loss(model, batch):
        sizes.append(len(batch["labels"]))
        return model(**batch).loss

    sizes = []
    for step in private(llama(), loss, texts(), collate_fn=pad, micro_batch_size=3, steps=2):
        assert step.number == 1 or sizes == [3, 3]
        sizes.clear()


@pytest.mark.parametrize("checkpointing", [False, True])
def test_hugging_face_loss(checkpointing):
    model = llama()
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_right(model, own_loss, texts(), 3.0, pad, tol=1e-4)


def test_lengths_that_are_equal_at_first():
    """Until the texts differ in length, a count of tokens cannot be told from a count of texts."""
    data = texts([4] * 24)
    data[1], data[2] = texts([1, 7])
    loss = lambda model, batch: CE(model(batch["input_ids"]).transpose(1, 2), batch["labels"])  # noqa: E731
    assert_right(tagger(), loss, data, 5.0, pad, micro_batch_size=4, steps=2)


def test_flattened_tokens():
    model = nn.Sequential(nn.Embedding(3, 4), nn.Flatten(0, 1), nn.Linear(4, 3)).double()
    data = TensorDataset(torch.randint(3, (4, 32)), torch.randint(3, (4, 32)))
    assert_right(model, lambda model, batch: CE(model(batch[0]), batch[1].flatten()), data, 0.1)
    assert_right(model[::2], lambda model, batch: CE(model(batch[0].flatten()), batch[1].flatten()), data, 0.1)


def test_a_weight_that_follows_a_schedule():
    def loss(model, batch):
        return classify(model, batch) + weight * model(batch[0]).square().mean()

    model, data, weight = mlp(), points(), 0.0
    for _ in private(model, loss, data, lr=0.0, steps=3):
        found = flat(p.grad for p in model.parameters())
        torch.testing.assert_close(found, mean_clipped_gradient(model, loss, data, 1.0))
        weight += 0.5


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_sample_that_is_not_finite_counts_as_zero(value):
    data = points()
    data.tensors[0][3, :2] = value
    assert_right(mlp(), classify, data, micro_batch_size=5)


def test_a_gradient_whose_square_overflows_is_clipped():
    x = torch.randn(6, 4)
    x[2] *= 1e25
    assert_right(nn.Linear(4, 1), lambda model, x: model(x).mean(), x, tol=1e-6)


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (lambda m, x, y: F.mse_loss(m(x), target(y)).sqrt(), "ends in Sqrt"),
        (lambda m, x, y: each(m, x, y).sum() / (y + 1).sum(), "no count"),
        (lambda m, x, y: F.mse_loss(m(x), x[:, :3] / x.max().clamp(min=1e3)), "targets"),
        (lambda m, x, y: CE(m(x / max(1e9, x.max().item()) * 1e9), y), "read into Python"),
        (lambda m, x, y: CE(m(torch.tensor(x.tolist(), dtype=x.dtype)), y), "eager operations|as tensors"),
        (lambda m, x, y: m[0].weight.square().sum(), "as tensors"),
    ],
)
def test_what_one_pass_cannot_do_runs_sample_by_sample(loss, reason):
    with pytest.warns(SlowPathWarning, match=reason):
        assert_right(mlp(), lambda model, batch: loss(model, *batch), points(), 1.5)


def test_a_collation_that_cuts_the_items():
    def collate(rows):
        return pad([{"input_ids": row["input_ids"][: min(len(each["input_ids"]) for each in rows)]} for row in rows])

    def loss(model, batch):
        return CE(model(batch["input_ids"]).flatten(0, 1), batch["labels"].flatten())

    data = [{"input_ids": torch.randint(1, 23, (4 if item == 1 else 5,))} for item in range(16)]  # no probe is short
    with pytest.warns(SlowPathWarning, match="rows that collate_fn makes"):
        assert_right(tagger(), loss, data, 0.1, collate, steps=2)


def test_a_loss_that_draws_from_numpy():
    def loss(model, batch):
        return CE(model(batch[0] + torch.tensor(np.random.rand(*batch[0].shape))), batch[1])

    with pytest.warns(SlowPathWarning, match="draws from Python or NumPy"):
        list(private(mlp(), loss, points()))


def test_a_mean_that_counts_the_padding():
    def loss(model, batch):
        return tokens(model(batch["input_ids"]), batch["labels"]).mean()

    with pytest.warns(SlowPathWarning, match="a weight that the others decide"):
        assert_right(tagger(), loss, texts(), 5.0, pad)


def test_forms_of_data():
    x, y = points().tensors
    rows = [{"x": a.numpy(), "y": int(b), "name": "text"} for a, b in zip(x, y)]
    assert_right(extend(mlp()), lambda model, batch: CE(model(batch["x"]), batch["y"]), rows)
    assert_right(mlp(), lambda model, batch: model(batch).square().mean(), np.asarray(x))


def test_packed_sequences_that_the_collation_sorts():
    def collate(rows):
        return nn.utils.rnn.pack_sequence(sorted(rows, key=len, reverse=True))

    data = [torch.randn(length, 2, dtype=torch.float64) for length in (2, 4, 3, 1, 4)]
    assert_right(nn.GRU(2, 3).double(), lambda gru, batch: gru(batch)[1].square().mean(), data, 0.2, collate)


@pytest.mark.parametrize("lengths", [(4, 3, 4, 2), (5, 3, 2, 6, 1, 2), (7, 2, 3)])
def test_time_steps_are_no_samples_even_if_they_are_as_many(lengths):
    def loss(model, ids):
        return CE(model(ids).flatten(0, 1), ids.flatten(), ignore_index=0)

    warnings.simplefilter("ignore", SlowPathWarning)
    assert_right(tagger(), loss, texts(lengths), 0.1, lambda rows: pad(rows)["input_ids"].T.contiguous())


@pytest.mark.parametrize(
    "noisy",
    [
        nn.AlphaDropout(0.2),
        nn.RReLU(),
        lambda x: x + torch.randn_like(x),
        F.gumbel_softmax,
        lambda x: x * torch.rand(5),
    ],
)
def test_chance_is_not_taken_for_mixing(noisy):
    assert len(list(private(mlp(Net(lambda _, x: noisy(x))), classify, points()))) == 1


def test_modules_beside_the_model():
    model, head, teacher, data = mlp(), nn.Linear(3, 3).double(), mlp().requires_grad_(False), points()
    both = nn.Sequential(model, head)
    twin = nn.Sequential(mlp(), nn.Linear(3, 3).double())
    twin.load_state_dict(both.state_dict())
    assert_right(twin, lambda net, batch: F.mse_loss(net(batch[0]), teacher(batch[0])), data)
    settings = {"batch_size": 12, "steps": 1, "max_norm": 1.0, "noise_multiplier": 0}
    loss = lambda batch: F.mse_loss(head(model(batch[0])), teacher(batch[0]))  # noqa: E731
    list(PrivateTraining(model, torch.optim.SGD(both.parameters(), 1.0), data, loss, **settings))
    torch.testing.assert_close(flat(both.parameters()), flat(twin.parameters()))


def test_dropout_draws_anew_for_each_sample():
    model = Net(lambda s, x: s.a(F.dropout(x, 0.5)), a=nn.Linear(200, 1, bias=False))
    list(private(model, lambda model, x: model(x).mean(), torch.ones(100, 200), max_norm=100.0))
    assert model.a.weight.grad.mean() == pytest.approx(1, abs=0.03)
    assert model.a.weight.grad.std() == pytest.approx(0.1, rel=0.2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype):
    def loss(model, batch):
        with torch.autocast("cpu", dtype):
            return 1e-5 * classify(model, (batch[0].float(), batch[1]))

    model, data = mlp().float(), points()
    list(private(model, loss, data, lr=0.0, max_norm=1e-5))
    found = flat(p.grad for p in model.parameters())
    list(private(model.double(), classify, data, lr=0.0))
    expected = 1e-5 * flat(p.grad for p in model.parameters())
    assert (found - expected).norm() < 0.03 * expected.norm()


def test_state_that_needs_no_data_moves_on_once_in_a_step():
    model = mlp(nn.utils.parametrizations.spectral_norm(nn.Linear(5, 5)))
    model.register_buffer("calls", torch.tensor(0))
    model.register_forward_hook(lambda module, *_: module.calls.add_(1) is None or None)
    assert_right(model, classify, points(), micro_batch_size=5, steps=2)
    assert model.calls == 2
    list(private(model, classify, points(50), batch_size=1, steps=6))
    assert model.calls == 8


def test_reentrant_checkpoints_are_refused():
    model = Net(lambda s, x: checkpoint(s.b, s.a(x), use_reentrant=True), a=mlp(), b=nn.Linear(3, 3).double())
    for size in 1, 4:
        with pytest.raises(UnsupportedError, match="use_reentrant=False"):
            list(private(model, classify, points(), micro_batch_size=size))
