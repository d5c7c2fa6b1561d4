"""Samples that affect each other, and models that keep the data, are refused before any step."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset, default_collate

from backjac.errors import CoupledSamplesError, SlowPathWarning
from test.privacy.common import Net, assert_right, classify, mlp, pad, points, private, texts
from test.reference.private import flat, mean_clipped_gradient

CE = F.cross_entropy


def assert_refused(model, loss, dataset, match=None, others=(), **options):
    modules = nn.ModuleList([model, *others])
    before = copy.deepcopy(modules.state_dict())
    training = private(model, loss, dataset, **options)
    with pytest.raises(CoupledSamplesError, match=match):
        list(training)
    torch.testing.assert_close(modules.state_dict(), before, rtol=0, atol=0)
    assert training.epsilon() == 0 and all(p.grad is None for p in model.parameters())


def mixup(m, x, y):
    order = torch.randperm(len(x))
    return CE(m(0.7 * x + 0.3 * x[order]), y)


def hard_examples(m, x, y):
    losses = CE(m(x), y, reduction="none")
    return losses[losses >= losses.mean()].sum()


MIXING = {
    "centred inputs": lambda m, x, y: CE(m(x - x.mean(0)), y),
    "detached mean": lambda m, x, y: CE((z := m(x)) - z.mean(0).detach(), y),
    "through item": lambda m, x, y: CE(m(x / x.abs().max().item()), y),
    "only beside the outlier": lambda m, x, y: CE(m(x / 10 if (x.abs() > 8).any() else x), y),
    "through NumPy": lambda m, x, y: CE(m(x - torch.from_numpy(x.numpy().mean(0))), y),
    "centred targets": lambda m, x, y: F.mse_loss(m(x), x[:, :3] - x[:, :3].mean(0)),
    "the batch's size": lambda m, x, y: CE(m(x * len(x)), y),
    "the row's number": lambda m, x, y: CE(m(x + torch.arange(len(x))[:, None]), y),
    "hard examples": hard_examples,
    "hardest example": lambda m, x, y: CE(m(x), y, reduction="none").max(),
    "mixup": mixup,
    "contrastive": lambda m, x, y: CE(m(x) @ m(x.flip(1)).T, torch.arange(len(x))),
    "penalty on a statistic": lambda m, x, y: CE(m(x), y) + (m[0].weight * x.mean().item()).square().sum(),
}


@pytest.mark.parametrize("name", MIXING)
def test_samples_that_affect_each_other(name):
    model = mlp(nn.Dropout(0.3))
    assert_refused(model, lambda model, batch: MIXING[name](model, *batch), points(), "micro_batch_size=1")


def test_also_when_the_first_batch_is_too_small_to_show_it():
    assert_refused(mlp(), lambda model, batch: hard_examples(model, *batch), points(500), batch_size=1)


def test_alone_nothing_is_mixed():
    assert_right(mlp(), lambda model, batch: hard_examples(model, *batch), points(), micro_batch_size=1)


def test_a_collation_that_mixes():
    def collate(items):
        x, y = default_collate(items)
        return x / x.abs().max(), y

    assert_refused(mlp(), classify, points(), "collate_fn", collate_fn=collate)


@pytest.mark.filterwarnings("ignore::backjac.errors.SlowPathWarning")
@pytest.mark.parametrize("where", ["loss", "collate_fn"])
def test_mixing_that_only_a_rare_item_sets_off(where):
    """No trial of the first step meets that item, so the step must be right without one."""

    def rescaled(batch):
        return batch[0] / 10 if (batch[0].abs() > 8).any() else batch[0], batch[1]

    loss = (lambda model, batch: classify(model, rescaled(batch))) if where == "loss" else classify
    collate = (lambda items: rescaled(default_collate(items))) if where == "collate_fn" else default_collate
    model, data = mlp(), points()
    outlier, data.tensors[0][-1] = data.tensors[0][-1].clone(), 0
    for _ in private(model, loss, data, 0.0, steps=2, collate_fn=collate):
        found = flat(p.grad for p in model.parameters())
        torch.testing.assert_close(found, mean_clipped_gradient(model, loss, data, 1.0, collate))
        data.tensors[0][-1] = outlier


def test_trimming_to_a_rare_long_text():
    def loss(model, batch):
        return model(batch[0][:, : (batch[0] > 0).sum(1).max()]).mean(1).sin().sum()

    model, ids = nn.Embedding(5, 2).double(), F.pad(torch.randint(1, 5, (12, 2)), (0, 6))
    steps = iter(private(model, loss, data := TensorDataset(ids), 0.0, steps=2))
    next(steps)
    ids[5] = 1
    with pytest.warns(SlowPathWarning, match="begun to affect"):
        next(steps)
    torch.testing.assert_close(model.weight.grad.flatten(), mean_clipped_gradient(model, loss, data, 1.0))


def test_a_buffer_that_the_first_items_all_change_alike():
    model = Net(lambda s, x: (s.most.copy_(s.most.maximum(x.abs().max().clamp(min=8))), s.a(x))[1], a=mlp())
    model.register_buffer("most", torch.zeros(()))
    assert_refused(model, classify, points(), "Buffer 'most'")


def test_padding_that_is_not_masked():
    model = nn.Sequential(nn.Embedding(23, 4), nn.Linear(4, 1))
    assert_refused(model, lambda model, batch: model(batch["input_ids"]).mean(1).sin().sum(), texts(), collate_fn=pad)


def test_mixing_that_begins_later_is_never_in_a_step():
    def forward(self, x):
        hidden = self.a(x)
        return self.b(hidden - hidden.mean().item() if self.centres else hidden)

    model = Net(forward, a=mlp(), b=nn.Linear(3, 3).double(), centres=False)
    training = private(model, classify, data := points(), lr=0.0, steps=2)
    next(iter(training))
    model.centres = True
    with pytest.warns(SlowPathWarning, match="begun to affect"):
        next(iter(training))
    found = [p.grad for p in model.parameters()]
    list(private(model, classify, data, lr=0.0, micro_batch_size=1))
    torch.testing.assert_close(found, [p.grad for p in model.parameters()])


@pytest.mark.parametrize("tracks", [True, False])
@pytest.mark.parametrize("is_inside", [True, False])
def test_frozen_batch_norm(tracks, is_inside):
    norm = nn.BatchNorm1d(2, track_running_stats=tracks)
    backbone, head = nn.Sequential(nn.Linear(4, 5), norm, nn.Flatten()).requires_grad_(False), nn.Linear(10, 3)
    data = TensorDataset(torch.randn(16, 2, 4), torch.randint(3, (16,)))
    if is_inside:
        assert_refused(nn.Sequential(backbone, head), classify, data)
    else:
        assert_refused(head, lambda head, b: CE(head(torch.no_grad()(backbone)(b[0])), b[1]), data, others=[backbone])


def test_batch_norm_in_eval_mode_is_ordinary():
    assert_right(mlp(nn.BatchNorm1d(5)).eval(), classify, points())


@pytest.mark.parametrize("size", [1, 8])
def test_running_statistics(size):
    model = nn.Sequential(nn.InstanceNorm1d(2, track_running_stats=True), nn.Flatten(), nn.Linear(8, 1))
    loss = lambda model, x: model(x).square().mean()  # noqa: E731
    assert_refused(model, loss, torch.randn(8, 2, 4), "Buffer '0.running_", micro_batch_size=size)


KEEPING = {
    "a buffer that is replaced": lambda s, x: setattr(s, "buffer", x.mean(0)),
    "a buffer's data": lambda s, x: s.buffer.data.add_(x.sum(0)),
    "a count of samples": lambda s, x: s.buffer.add_(len(x)),
    "a rare sample": lambda s, x: s.buffer.add_((x.abs() > 8).any()),
    "a frozen parameter": lambda s, x: s.frozen.data.lerp_(x.mean(0), 0.1),
    "a parameter's new data": lambda s, x: setattr(s.frozen, "data", x.mean(0)),
    "a plain tensor": lambda s, x: s.plain.lerp_(x.mean(0), 0.1),
    "a list": lambda s, x: s.kept.append(x.mean()),
    "a dictionary": lambda s, x: s.stats.update(mean=x.mean()),
    "an array": lambda s, x: s.array.__iadd__(x.mean().item()),
    "a number": lambda s, x: setattr(s, "number", 0.9 * s.number + x.mean().item()),
}


@pytest.mark.parametrize("name", KEEPING)
def test_a_model_that_keeps_the_data(name):
    zeros = torch.zeros(4, dtype=torch.float64)
    parts = {"a": mlp(), "frozen": nn.Parameter(zeros.clone(), False), "plain": zeros.clone(), "number": 0.0}
    model = Net(lambda s, x: (KEEPING[name](s, x), s.a(x))[1], **parts)
    model.register_buffer("buffer", zeros.clone())
    model.kept, model.stats, model.array = [], {"mean": 0.0}, zeros.clone().numpy()
    assert_refused(model, classify, points())
    assert model.number == 0 and not (model.plain.any() or model.kept or model.stats["mean"] or model.array.any())


def test_an_embedding_that_renormalises_the_rows_it_meets():
    model = nn.Embedding(23, 4, max_norm=0.1)
    assert_refused(model, lambda model, ids: model(ids).sin().mean(), torch.arange(6), "parameter 'weight'")


def test_a_loss_that_remembers():
    baseline = [0.0]

    def loss(model, batch):
        value = model(batch[0]) - baseline[0]
        baseline[0] = 0.5 * baseline[0] + batch[0].mean().item()
        return value.square().mean()

    assert_refused(mlp(), loss, points(), "after others have run", micro_batch_size=1)


def test_what_a_pass_leaves_for_inspection_is_taken_away():
    model = Net(lambda s, x: (setattr(s, "last", x), setattr(s, "new", len(x)), s.a(x))[2], a=mlp(), last=None)
    assert_right(model, classify, points())
    assert model.last is None and not hasattr(model, "new")
