"""Taking a sample away moves the clipped sum by at most ``max_norm``, or clipping is refused."""

import contextlib
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import backjac
from backjac.errors import BackjacError, CoupledSamplesError, UnsupportedError
from backjac.extensions import BatchL2Grad, ClippedGradSum
from test.checks import assert_batch_grad, assert_refused, mlp, randn, stored
from test.samples.test_following import BODIES, MIXINGS, S, net, one_by_one, with_body
from test.zoo import Net

pytestmark = pytest.mark.filterwarnings("ignore::backjac.errors.SlowPathWarning")

BOUND = 0.1


def clipped_sum(model, loss, *batch, **options):
    with backjac.extract(ClippedGradSum(BOUND, **options)):
        loss(model, *batch).backward()
    return torch.cat([each.flatten() for each in stored(model, "clipped_grad_sum").values()])


def assert_clipped_one_by_one(model, loss, *batch):
    rows = torch.cat([each.reshape(len(each), -1) for each in one_by_one(model, loss, batch).values()], 1)
    expected = (BOUND / rows.norm(dim=1)).clamp(max=1) @ rows
    torch.testing.assert_close(clipped_sum(backjac.extend(model), loss, *batch), expected)


def tokens(z, y):
    return F.cross_entropy(z, y, reduction="none")


SUMS = {
    "sum": lambda z, y: F.cross_entropy(z, y, reduction="sum"),
    "half": lambda z, y: 0.5 * z.square().sum(),
    "halved norms": lambda z, y: z.norm(dim=1).sum() / 2,
    "squared norm": lambda z, y: 0.5 * (z - 1).norm() ** 2,
    "sum without NaN": lambda z, y: z.square().where(z > 0, torch.nan).nansum(),
    "mean of each sample": lambda z, y: z.square().mean(1).sum(),
    "weighted terms": lambda z, y: tokens(z, y).sum() + 0.01 * z.square().sum(),
    "own denominators": lambda z, y: (tokens(z, y) / (1 + y)).sum(),
    "selected": lambda z, y: z[y > 0].flip(0).logsumexp(1).sum(),
    "largest class": lambda z, y: z.amax(1).sum(),
    "halved terms": lambda z, y: (z.square() / 2).sum(),
    "shares of the classes": lambda z, y: (z.square() * z.new_tensor([[0.1, 0.2, 0.3, 0.4]])).sum(),
    "a tenth": lambda z, y: 0.1 * tokens(z, y).sum(),
    "a third of one term": lambda z, y: tokens(z, y).sum() + (1 / 3) * z.square().sum() + 0.1 * z.abs().sum(),
    "smoothed labels": lambda z, y: F.cross_entropy(z, y, reduction="sum", label_smoothing=0.4),
    "weighted samples": lambda z, y: (tokens(z, y) * (0.3 + y.double())).sum(),
    "weighted rows": lambda z, y: (z.square() * (0.3 + y.double())[:, None]).sum(),
    "weighted selection": lambda z, y: (tokens(z, y)[y == 0] * (0.3 + y.double())[y == 0]).sum(),
    "normal": lambda z, y: -torch.distributions.Normal(z[:, 0], 3.0).log_prob(y.double()).sum(),
    "stated constant": lambda z, y: backjac.per_sample(tokens(z, y) / 256).sum(),
}


@pytest.mark.parametrize("name", SUMS)
def test_a_sum_of_the_samples_own_losses_at_any_batch_size(name, device):
    model = mlp(device)[0]
    for size in 5, 1, 2, 3, 10:
        x, y = randn(device, size, 3), torch.arange(size, device=device) % 4
        assert_clipped_one_by_one(model, lambda m, x, y: SUMS[name](m(x), y), x, y)


def test_a_term_whose_weight_changes_as_the_batch_size_does(device):
    model = mlp(device)[0]
    for size in 6, 3:
        loss = lambda m, x, beta=0.6 / size: (z := m(x)).square().sum() + beta * z.abs().sum()  # noqa: E731
        assert_clipped_one_by_one(model, loss, randn(device, size, 3))


COUPLED = {
    "mean": (F.cross_entropy, "is a mean"),
    "mean of entries": (lambda z, y: z.square().mean(), "is a mean"),
    "mean along the batch": (lambda z, y: z.square().mean(0).sum(), "is a mean"),
    "mean along the transposed batch": (lambda z, y: z.T.square().mean(1).sum(), "is a mean"),
    "by the length": (lambda z, y: tokens(z, y).sum() / len(y), "divided by 5"),
    "by the length first": (lambda z, y: (tokens(z, y) / len(y)).sum(), "divided by 5"),
    "by one less": (lambda z, y: tokens(z, y).sum() / (len(y) - 1), "divided by 4"),
    "by a little more": (lambda z, y: tokens(z, y).sum() / (len(y) + 1e-3), "divided by 5.001"),
    "by the valid rows": (lambda z, y: tokens(z, y)[2:].sum() / len(y[2:]), "divided by 3"),
    "times one over the tokens": (lambda z, y: (z.square() * (1 / z[2:].numel())).sum(), "multiplied by 1/12"),
    "each term times that": (lambda z, y: z.square().sum() * (1 / 7) + z.sum() * (0.1 / 7), "multiplied by 1/7"),
    "by a count with an axis": (lambda z, y: (tokens(z, y) / (y >= 0).sum(0, True)).sum(), "scaled by a tensor"),
    "batchmean": (lambda z, y: F.kl_div(z.log_softmax(1), z.detach().exp(), reduction="batchmean"), "divided by 5"),
    "by the tokens": (lambda z, y: tokens(z, y).sum() / (y > 1).sum(), "scaled by a tensor"),
    "by its own size": (lambda z, y: (tokens(z, y) / z.detach().norm()).sum(), "scaled by a tensor"),
    "loss scale": (lambda z, y: torch.amp.GradScaler(z.device.type).scale(tokens(z, y).sum()), "GradScaler"),
    "contrastive": (lambda z, y: tokens(z @ z.flip(1).T, y).sum(), "couples"),
    "root": (lambda z, y: z.square().sum().sqrt(), "couples"),
    "norm": (lambda z, y: z.norm(), "couples the samples through LinalgVectorNorm"),
    "norm beside its square": (lambda z, y: (norm := z.norm()) ** 2 + norm, "couples"),
    "squared norm of a sum": (lambda z, y: z.sum(0).norm() ** 2, "couples"),
    "squared 1-norm": (lambda z, y: z.norm(p=1) ** 2, "couples"),
    "fourth power of the norm": (lambda z, y: z.norm().square().square(), "couples"),
    "neighbours": (lambda z, y: F.mse_loss(z, z.roll(1, 0), reduction="sum"), "couples"),
    "hardest examples": (lambda z, y: tokens(z, y).topk(3).values.sum(), "through Topk"),
    "worst example": (lambda z, y: tokens(z, y).max(), "couples"),
}


@pytest.mark.parametrize("name", COUPLED)
def test_a_loss_in_which_samples_change_each_other(name, device):
    (model, x, y), (loss, match) = mlp(device), COUPLED[name]
    assert_refused(model, loss(model(x), y), CoupledSamplesError, match, ClippedGradSum(BOUND))


@pytest.mark.parametrize(
    ("total", "sizes"),
    [
        (lambda e: (e * (1 / len(e))).sum(), (5, 4)),
        (lambda e: e.sum() * (2 / len(e)), (17, 19)),
        (lambda e: e.sum() / len(e), (2, 1)),
    ],
)
def test_a_count_that_passes_for_a_constant_until_the_batch_size_changes(total, sizes, device):
    model, loss = mlp(device)[0], lambda m, x: total(m(x).square())
    clipped_sum(model, loss, randn(device, sizes[0], 3))
    for _ in range(2):
        with pytest.raises(CoupledSamplesError, match="changed with the batch size"):
            clipped_sum(model, loss, randn(device, sizes[1], 3))


@pytest.mark.parametrize("count", [len, lambda x: (x > 0).sum()])
def test_a_count_below_where_the_loss_reads_a_parameter(count, device):
    model, x, _ = mlp(device)

    def losses(m, x):
        return (m(x).square() * m[0].bias[0].exp()).sum(1)

    assert_refused(model, (losses(model, x) / count(x)).sum(), CoupledSamplesError, "count", ClippedGradSum(BOUND))
    assert_clipped_one_by_one(model, lambda m, x: losses(m, x).sum(), x)


def test_a_mean_in_the_weights_of_backward(device):
    model, x, y = mlp(device)
    with pytest.raises(CoupledSamplesError, match="weights"), backjac.extract(ClippedGradSum(BOUND)):
        tokens(model(x), y).backward(torch.full_like(x[:, 0], 1 / 5))


def test_a_count_that_the_model_takes_itself(device):
    forward = lambda m, x, mask: m.a(x).square().sum(1) * mask / mask.sum()  # noqa: E731
    model, x = backjac.extend(net(device, forward)), randn(device, S, S)
    assert_refused(model, model(x, x[:, 0] > 0).sum(), CoupledSamplesError, "sum in the model", ClippedGradSum(BOUND))


def test_a_fused_loss_has_to_return_each_samples_own(device):
    class Squares(torch.autograd.Function):
        @staticmethod
        def forward(ctx, z, reduces):
            ctx.save_for_backward(z)
            return z.square().mean() if reduces else z.square()

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad * ctx.saved_tensors[0], None

    model, x, _ = mlp(device)
    assert_refused(
        model, Squares.apply(model(x), True), UnsupportedError, "Squares.*each sample", ClippedGradSum(BOUND)
    )
    assert_clipped_one_by_one(model, lambda m, x: Squares.apply(m(x), False).sum(), x)


@pytest.mark.parametrize(
    "mix",
    [
        lambda h: h - h.detach().mean(0),
        lambda h: h - h.mean(0).detach(),
        lambda h: h / h.data.abs().max(),
        torch.no_grad()(lambda h: h.softmax(0)),
    ],
)
def test_a_detached_statistic_is_a_constant_for_all_but_clipping(mix, device):
    model, x, _ = mlp(device, Net(lambda m, h: h + mix(h)))
    for _ in range(2):  # the second time, it is known which modules touch no data
        with (
            pytest.raises(CoupledSamplesError, match="module '1'.*no gradient"),
            backjac.extract(ClippedGradSum(BOUND)),
        ):
            model(x).sum().backward()
    assert_batch_grad(model, model(x).sum(1))


def test_a_detached_part_of_each_sample_is_its_own(device):
    model, x, _ = mlp(device, Net(lambda m, h: h + (h.round() - h).detach() - h.amax(1, keepdim=True).detach()))
    assert_clipped_one_by_one(model, lambda m, x: m(x).sin().sum(), x)


def test_rows_that_are_mixed_and_then_dropped(device):
    model, x = backjac.extend(net(device, lambda m, x, a, keep: m.b((a @ m.a(x)).tanh()[keep]))), randn(device, 6, S)
    loss = model(x, torch.ones(6, 6).to(x), torch.arange(3, device=device)).sum()
    assert_refused(model, loss, CoupledSamplesError, "depend on each other", ClippedGradSum(BOUND))


@pytest.mark.parametrize("factor", [lambda n: BOUND / n.max().expand_as(n), lambda n: BOUND / (n + n.median())])
def test_a_factor_that_reads_other_samples(factor, device):
    model, x, _ = mlp(device)
    assert_refused(model, model(x).sum(), CoupledSamplesError, "norms of others", ClippedGradSum(BOUND, factor=factor))


def test_a_frozen_backbone_with_batch_statistics_that_is_called_apart(device):
    backbone = nn.Sequential(nn.Linear(S, S), nn.BatchNorm1d(S)).requires_grad_(False)
    model = backjac.extend(nn.ModuleList([backbone, nn.Linear(S, S)]).to(device, torch.float64))
    for extension in ClippedGradSum(BOUND), BatchL2Grad():
        loss = model[1](model[0](randn(device, 6, S))).sum()
        assert_refused(model, loss, CoupledSamplesError, r"BatchNorm in training mode.*'0\.1'.*eval", extension)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("name", BODIES)
def test_any_arrangement_of_independent_samples_is_clipped(name, frozen, device):
    assert_clipped_one_by_one(with_body(name, device, frozen), lambda m, x: m(x).sin().sum(), randn(device, S, S, S))


ANY_SIZE = [name for name in MIXINGS if name not in ("mixup", "neighbours", "transposed")]
TOTALS = [torch.sum, torch.mean, torch.norm, torch.amax, lambda e: e.sum() / len(e), lambda e: e.mean(-1).sum()]


@settings(max_examples=80)
@given(st.integers(0, 10**6))
def test_taking_a_sample_away(device, seed):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    mix = choose.choice([lambda h: h, MIXINGS[choose.choice(ANY_SIZE)]])
    body, total = BODIES[choose.choice(list(BODIES))], choose.choice([torch.sum, choose.choice(TOTALS)])
    model = with_body("squeezed", device, choose.random() < 0.5)
    model.fn = lambda m, x: m.b(body(m, mix(m.a(x)).reshape(x.shape)))
    x = randn(device, choose.choice([2, S, S + 1]), S, S)
    x[-1] *= 30

    def loss(m, x):
        return total(0.03 * m(x).square())

    with contextlib.suppress(BackjacError):
        whole, rest = (clipped_sum(backjac.extend(model), loss, rows) for rows in (x, x[:-1]))
        assert (whole - rest).norm() <= BOUND * (1 + 1e-9)


# ---- mixing that leaves each gradient a sample's own ----


def through_an_earlier_view(m, x):
    h = x.clone()
    view = h[:, :S]
    h -= h.mean(0)
    return m.a(view)


def in_another_memory_format(m, x):
    h = x.T.contiguous().T
    h[:, 0] -= h[:, 0].mean()
    return m.a(h)


def an_expert_chooses_its_rows(m, x):
    h = m.a(x)
    gates, rows = h.T.topk(3)
    return h.index_add(0, rows[0], gates[0, :, None] * m.b(h[rows[0]]))


CHOICES = {
    "above the mean": lambda m, x: (h := m.a(x)) * (h > h.mean(0)),
    "hard examples": lambda m, x: (losses := m.a(x).square().sum(1))[losses > losses.mean()].sum(),
    "farthest rows": lambda m, x: m.a(x[torch.cdist(x, x).argmax(1)]),
    "earlier view": through_an_earlier_view,
    "another memory format": in_another_memory_format,
    "largest of each column": lambda m, x: (h := m.a(x)) * torch.zeros_like(h).scatter(0, h.topk(3, 0).indices, 1.0),
    "largest inputs": lambda m, x: m.a(x[x.norm(dim=1).topk(3).indices]).sum(),
    "experts that choose": an_expert_chooses_its_rows,
    "ranks": lambda m, x: (h := m.a(x)) * h.sort(0).indices,
    "not the largest": lambda m, x: (h := m.a(x)) * (h != h.amax(0)),
    "rounded statistic": lambda m, x: (h := m.a(x)) * h.amax(0).long(),
    "write past the graph": lambda m, x: (h := m.a(x), h.data.addcmul_(h.mean(0), h.mean(0)))[0],
    "assigned to a constant": lambda m, x: (c := x.new_zeros(S), setattr(c, "data", x.mean(0)), m.a(x - c))[2],
    "batch norm of other rows": lambda m, x: m.a(x + F.batch_norm(x.repeat(2, 1), None, None, training=True)[: len(x)]),
}


@pytest.mark.parametrize("name", CHOICES)
def test_entries_that_other_samples_choose_or_change(name, device):
    model = backjac.extend(net(device, CHOICES[name]))
    with pytest.raises(CoupledSamplesError, match="depend on each other"):
        clipped_sum(model, lambda m, x: m(x).sum(), randn(device, 8, S))


@pytest.mark.parametrize("between", [torch.detach, lambda h: h.view(-1, S)])
def test_batch_norm_in_a_backbone_that_is_called_apart(between, device):
    backbone = nn.BatchNorm1d(S).requires_grad_(False)
    model = backjac.extend(nn.ModuleList([backbone, nn.Linear(S, S)]).to(device, torch.float64))
    with pytest.raises(CoupledSamplesError, match="BatchNorm"):
        clipped_sum(model, lambda m, x: m[1](between(m[0](x))).sum(), randn(device, 8, S))


class Switch(nn.Module):
    function = None

    def forward(self, h):
        return self.function(h) if self.function else h


def test_modules_that_are_switched_on_later(device):
    model = backjac.extend(nn.Sequential(Switch(), nn.Linear(S, S), Switch()).to(device, torch.float64))
    x = randn(device, 8, S)
    before = clipped_sum(model, lambda m, x: m(x).sin().sum(), x.flip(1))
    model[0].function = lambda h: h.flip(1)
    torch.testing.assert_close(clipped_sum(model, lambda m, x: m(x).sin().sum(), x), before)
    model[2].function = lambda h: h - h.detach().mean(0)
    with pytest.raises(CoupledSamplesError, match="depend on each other"):
        clipped_sum(model, lambda m, x: m(x).sin().sum(), x)


def test_a_module_that_begins_to_detach_a_statistic(device):
    model, x, _ = mlp(device, nn.Sequential(switch := Switch()))
    switch.function = torch.tanh
    for _ in range(2):
        clipped_sum(model, lambda m, x: m(x).sin().sum(), x)
    switch.function = lambda h: h - h.detach().mean(0)
    with pytest.raises(CoupledSamplesError, match="depend on each other through mean in module '1'"):
        clipped_sum(model, lambda m, x: m(x).sin().sum(), x)


# ---- where the labels do not reach ----

ESCAPES = {
    "number from the input": lambda m, x: m.a(x / x.std().item()),
    "number from an activation": lambda m, x: m.b((h := m.a(x)) / float(h.detach().abs().max())),
    "numpy": lambda m, x: m.a(x - torch.from_numpy(x.cpu().numpy().mean(0)).to(x)),
    "list": lambda m, x: m.a(x - x.new_tensor(x.mean(0).tolist())),
}


@pytest.mark.parametrize("name", ESCAPES)
def test_a_statistic_that_goes_through_python(name, device):
    model = backjac.extend(net(device, ESCAPES[name]))
    for _ in range(2):
        assert_refused(model, model(randn(device, 8, S)).sum(), CoupledSamplesError, "Python", ClippedGradSum(BOUND))


HARMLESS = {
    "logged at the end": lambda m, x: (out := m.a(x), out.mean().item())[0],
    "a number for each row": lambda m, x: m.a(torch.stack([row / row.norm().item() for row in x])),
    "a check": lambda m, x: m.a(x) if x.isfinite().all() else None,
    "a size": lambda m, x: m.a(x)[:, : int((x > -100).sum(1).max())],
}


@pytest.mark.parametrize("name", HARMLESS)
def test_numbers_that_join_no_samples(name, device):
    assert_clipped_one_by_one(net(device, HARMLESS[name]), lambda m, x: m(x).sin().sum(), randn(device, 8, S))


def test_rows_that_go_through_numpy_after_a_statement(device):
    model, x = net(device, lambda m, x: m.a(torch.from_numpy(x.cpu().numpy() ** 2).to(x))), randn(device, 8, S)
    rows = torch.cat([each.flatten(1) for each in one_by_one(model, lambda m, x: m(x).sum(), [x]).values()], 1)
    found = clipped_sum(backjac.extend(model, batch_dim=0), lambda m, x: m(x).sum(), x)
    torch.testing.assert_close(found, (BOUND / rows.norm(dim=1)).clamp(max=1) @ rows)


def test_batch_norm_on_an_argument_with_other_rows(device):
    forward = lambda m, x, boxes: m.a(x + m.norm(boxes).view(len(x), 2, S).sum(1))  # noqa: E731
    model = backjac.extend(net(device, forward, frozen=["norm"], norm=nn.BatchNorm1d(S)))
    loss = model(randn(device, 3, S), randn(device, 6, S)).sum()
    assert_refused(model, loss, CoupledSamplesError, "BatchNorm", ClippedGradSum(BOUND))


# ---- a loss that is computed inside the block is followed too ----

STATISTICS = {
    "above the mean": lambda z, x: (losses := z.square().sum(1))[losses > losses.mean()].sum(),
    "centred": lambda z, x: (z - z.mean(0).detach()).square().sum(),
    "softmax weights": lambda z, x: ((losses := z.square().sum(1)) * losses.detach().softmax(0)).sum(),
    "hardest by index": lambda z, x: (losses := z.square().sum(1))[losses.topk(3).indices].sum(),
    "easiest by their order": lambda z, x: (losses := z.square().sum(1))[losses.argsort()[:4]].sum(),
    "centred targets": lambda z, x: (z - (x - x.mean(0))).square().sum(),
    "share of the mask": lambda z, x: (z.square() * ((x > 0) / (x > 0).sum())).sum(),
}


@pytest.mark.parametrize("name", STATISTICS)
def test_a_statistic_of_the_batch_in_the_loss(name, device):
    model = backjac.extend(net(device, lambda m, x: m.a(x)))
    with pytest.raises(CoupledSamplesError, match="in the loss"):
        clipped_sum(model, lambda m, x: STATISTICS[name](m(x), x), randn(device, 8, S))
    assert not torch.overrides.has_torch_function([torch.ones(1)])


def zeroed_above(z, limit):
    z = z.clone()
    z[z > limit] = 0
    return z


THROUGH_PYTHON = {
    "standardised": lambda m, x: ((z := m(x)) / z.std().item()).square().sum(),
    "balanced terms": lambda m, x: (z := m(x)).square().sum() + z.abs().sum() * float(z.detach().abs().max()),
    "a threshold": lambda m, x: (losses := m(x).square().sum(1))[losses > losses.median().item()].sum(),
    "a write": lambda m, x: zeroed_above(z := m(x), z.mean().item()).sum(),
    "a write to a view": lambda m, x: (z := m(x).clone(), z[:, 0].mul_(z.mean().item()))[0].sum(),
    "numpy": lambda m, x: ((z := m(x)) - torch.from_numpy(z.detach().cpu().numpy().mean(0)).to(z)).square().sum(),
    "a number from numpy": lambda m, x: ((z := m(x)) - z.detach().cpu().float().numpy().mean()).square().sum(),
    "rows that numpy picks": lambda m, x: (z := m(x))[z.detach().cpu().numpy()[:, 0].argsort()[:3].copy()].sum(),
    "a loss module": lambda m, x: backjac.extend(Net(lambda _, z: (z - z.mean().item()).square().sum()))(m(x)),
    "a list through numpy": lambda m, x: ((z := m(x)) * torch.tensor(np.mean(z.tolist(), 0), device=z.device)).sum(),
    "a list": lambda m, x: ((z := m(x)) - z.new_tensor(z.mean(0).tolist())).square().sum(),
    "an extended loss": lambda m, x: backjac.extend(nn.MSELoss(reduction="sum"))(z := m(x), x * z.mean().item()),
}


@pytest.mark.parametrize("name", THROUGH_PYTHON)
def test_a_statistic_that_the_loss_reads_into_python(name, device):
    model = backjac.extend(net(device, lambda m, x: m.a(x)))
    with pytest.raises(CoupledSamplesError, match="Python or NumPy in the"):
        clipped_sum(model, THROUGH_PYTHON[name], randn(device, 8, S))


def after_logging_the_accuracy(m, x):
    z, y = m(x), x.argmax(1)
    accuracy = (z.argmax(1) == y).double().mean().item() * (z.detach().cpu().numpy() < 99).mean()
    loss = F.cross_entropy(z, y, reduction="sum", label_smoothing=0.1)
    loss = loss + (1 - 0.7) * F.mse_loss(z, torch.ones_like(z), reduction="sum")
    assert accuracy <= 1 and (z.softmax(1) > 0.5).double().mean().item() <= 1
    return loss


OWN = {
    "logged first": after_logging_the_accuracy,
    "reconstruction": lambda m, x: F.mse_loss(m(x), x, reduction="sum"),
    "focal weights": lambda m, x: ((losses := m(x).square().sum(1)) * losses.detach().sigmoid()).sum(),
    "confident guesses": lambda m, x: (tokens(z := m(x), z.max(1).indices) * (z.softmax(1).amax(1) > 0.3)).sum(),
    "logged": lambda m, x: (loss := m(x).square().sum(), loss.item(), loss.detach() / len(x))[0] + 0,
    "a detached second view": lambda m, x: (m(x) * m(x.flip(1)).detach()).sum(),
    "masked": lambda m, x: (z := m(x))[x > 0].square().sum() + z.sum(),
}


@pytest.mark.parametrize("name", OWN)
def test_a_loss_that_detaches_or_reads_only_each_samples_own(name, device):
    assert_clipped_one_by_one(net(device, lambda m, x: m.a(x)), OWN[name], randn(device, S, S))


@pytest.mark.parametrize("is_logged_first", [False, True])
def test_micro_batches_whose_losses_are_logged(is_logged_first, device):
    model, x, logged = backjac.extend(net(device, lambda m, x: m.a(x))), randn(device, 8, S), []

    def loss(m, x):
        return 0.5 * (m(0.3 * x) - x).square().sum()

    expected = clipped_sum(model, loss, x)
    model.zero_grad()
    with backjac.extract(ClippedGradSum(BOUND), accumulate=True):
        for part in x.chunk(2):
            value = loss(model, part)
            logged += [value.item()] if is_logged_first else []
            value.backward()
            logged.append(value.item())
    torch.testing.assert_close(torch.cat([p.clipped_grad_sum.flatten() for p in model.parameters()]), expected)


def test_a_backbone_with_batch_statistics_under_no_grad(device):
    model = backjac.extend(nn.ModuleList([nn.BatchNorm1d(S), nn.Linear(S, S)]).to(device, torch.float64))
    model[0].requires_grad_(False)

    def loss(m, x):
        with torch.no_grad():
            features = m[0](x)
        return m[1](features.tanh()).sin().sum()

    with pytest.raises(CoupledSamplesError, match="BatchNorm"):
        clipped_sum(model, loss, randn(device, 8, S))
    assert_clipped_one_by_one(model.eval(), loss, randn(device, 8, S))


def without_grad(module, x):
    with torch.no_grad():
        return module(x)


def centred(h):
    return h - h.detach().mean(0)


SEVERAL_CALLS = {
    "a teacher with batch statistics": lambda m, x: (without_grad(m.norm, x) - m.a(x)).square().sum(),
    "a centred teacher": lambda m, x: (centred(without_grad(m.b, x)) * m.a(x)).sum(),
    "centred features": lambda m, x: m.a(centred(without_grad(m.b, x))).sin().sum(),
    "keys": lambda m, x: (m.b(x).detach() @ m.a(x).T).logsumexp(0).sum(),
    "the first of two views": lambda m, x: (lambda a, b: (centred(a) * b).sum())(m.a(x), m.a(2 * x)),
    "after an extended loss": lambda m, x: m.loss(z := m.a(x), x) + centred(z).square().sum(),
}


@pytest.mark.parametrize("default_device", [False, True])
@pytest.mark.parametrize("name", SEVERAL_CALLS)
def test_a_statistic_outlasts_later_calls(name, default_device, device, request):
    parts = {"norm": nn.BatchNorm1d(S), "loss": nn.MSELoss(reduction="sum")}
    model, x = backjac.extend(net(device, None, frozen=["norm"], **parts)), randn(device, 8, S)
    if default_device:
        torch.set_default_device(device)
        request.addfinalizer(lambda: torch.set_default_device(None))
    with pytest.raises(CoupledSamplesError, match="depend on each other"):
        clipped_sum(model, SEVERAL_CALLS[name], x)


def test_a_statement_says_nothing_of_the_arguments_that_the_loss_reads(device):
    def loss(m, x):
        steps = x.transpose(0, 1).contiguous()
        return (m(steps)[:-1] - steps[1:] / steps.abs().sum(0)).square().sum()

    model, x = net(device, lambda m, x: m.a(m.gru(x)[0]), frozen=["b"], gru=nn.GRU(S, S)), randn(device, S, S, S)
    rows = torch.cat([each.flatten(1) for each in one_by_one(model, loss, [x]).values()], 1)
    found = clipped_sum(backjac.extend(model, batch_dim=1), loss, x)
    torch.testing.assert_close(found, (BOUND / rows.norm(dim=1)).clamp(max=1) @ rows)


def test_the_users_own_modes_are_left_as_they_were(device):
    model, x, _ = mlp(device)
    with backjac.extract(ClippedGradSum(BOUND)):
        with torch.device(device):
            inside = model(x)
        outside = model(x)
        with torch.device("meta"):
            assert torch.ones(1).is_meta
        assert not torch.ones(1).is_meta
        (inside + outside).sum().backward()
    assert not torch.overrides.has_torch_function([x])


@pytest.mark.parametrize("shares", [lambda w: w / w.sum(), lambda w: w.softmax(0)])
def test_weights_that_add_up_to_one_over_the_batch(shares, device):
    model, x, y = mlp(device)
    loss = (tokens(model(x), y) * shares(1.0 + y.double())).sum()
    assert_refused(model, loss, CoupledSamplesError, "add up to one", ClippedGradSum(BOUND))
