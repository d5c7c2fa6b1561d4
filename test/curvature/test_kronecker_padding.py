"""Samples and positions that the loss does not depend on are no part of any Kronecker factor."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import backjac
from backjac.extensions import KFAC, KFLR, KFRA
from backjac.operators import Kronecker
from test.checks import assert_same, extracted


class Tagger(nn.Module):
    """Masked attention between an embedding and a head that is tied to it."""

    def __init__(self):
        super().__init__()
        self.table, self.mix, self.head = nn.Embedding(5, 4), nn.Linear(4, 4), nn.Linear(4, 5)
        self.head.weight = self.table.weight

    def forward(self, ids, mask):
        x = self.table(ids)
        weights = (self.mix(x) @ x.mT).masked_fill(~mask[:, None], -torch.inf).softmax(-1)
        return self.head(self.mix(weights @ x).tanh())


def padded(device, margins):
    """Sequences of 4, 2 and 3 tokens, with arbitrary tokens as their padding."""
    generator = torch.Generator().manual_seed(0)
    ids, labels = torch.randint(5, (2, 3, 4), generator=generator)
    mask = torch.arange(4) < torch.tensor([[4], [2], [3]])
    mask, ids, labels = (F.pad(each, margins).to(device) for each in (mask, ids, labels))
    return torch.where(mask, ids, torch.randint_like(ids, 5)), mask, labels.masked_fill(~mask, -100)


def entropy(logits, labels):
    return F.cross_entropy(logits.mT, labels)


@pytest.mark.parametrize("sharing", ["expand", "reduce", "backpack"])
@pytest.mark.parametrize("margins", [(0, 5), (3, 0)], ids=["right", "left"])
def test_padding_changes_no_factor(device, sharing, margins):
    model, factors = backjac.extend(Tagger().to(device, torch.float64)), []
    for ids, mask, labels in padded(device, (0, 0)), padded(device, margins):
        with backjac.extract(KFLR(sharing)):
            entropy(model(ids, mask), labels).backward()
        factors.append([p.kflr for p in model.parameters()])
    torch.testing.assert_close(*factors)


def test_padding_changes_no_corrected_solve(device):
    model, solutions = Tagger().to(device, torch.float64), []
    vector = torch.randn(sum(p.numel() for p in model.parameters()), dtype=torch.float64, device=device)
    for ids, mask, labels in padded(device, (0, 0)), padded(device, (1, 4)):
        operator = Kronecker(model, entropy, ({"ids": ids, "mask": mask}, labels), kind="empirical", ekfac=True)
        solutions.append(operator.solve(vector, 0.01))
    torch.testing.assert_close(*solutions)


def test_the_input_factor_is_the_mean_over_the_real_positions(device):
    model, (_, mask, labels) = backjac.extend(nn.Linear(3, 5).to(device, torch.float64)), padded(device, (1, 1))
    x = torch.randn(3, 6, 3, dtype=torch.float64, device=device)
    with backjac.extract(KFLR()):
        entropy(model(x), labels).backward()
    torch.testing.assert_close(model.weight.kflr[1], x[mask].T @ x[mask] / 9)


def test_a_layer_without_any_gradient_keeps_its_input_factor(device):
    """As the first matrix of a new LoRA adapter does."""
    model = backjac.extend(nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 3)).to(device, torch.float64))
    nn.init.zeros_(model[1].weight)
    x = torch.randn(2, 4, 3, dtype=torch.float64, device=device)
    with backjac.extract(KFLR()):
        model(x).square().sum().backward()
    torch.testing.assert_close(model[0].weight.kflr, [x.new_zeros(2, 2), torch.einsum("nti,ntj->ij", x, x) / 8])


MODELS = {
    "vectors": (lambda: [nn.Linear(3, 4), nn.Tanh(), nn.LayerNorm(4), nn.Linear(4, 3)], (3,)),
    "images": (lambda: [nn.Conv2d(2, 2, 2), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 3)], (2, 5, 5)),
}
IGNORING = {
    "ignore_index": lambda z, y, keep: F.cross_entropy(z, y.masked_fill(~keep, -100)),
    "weights": lambda z, y, keep: (F.mse_loss(z, F.one_hot(y, 3).to(z), reduction="none").sum(1) * keep).sum(),
    "mask": lambda z, y, keep: F.cross_entropy(z[keep], y[keep]),
    "loop": lambda z, y, keep: sum(F.cross_entropy(z[n], y[n]) for n in range(len(z)) if keep[n]),
    "no closed form": lambda z, y, keep: (z.square().sum(1).square() * keep).sum(),
}


def with_ignored_rows(device, name):
    layers, shape = MODELS[name]
    x, y = torch.randn(7, *shape, dtype=torch.float64).to(device), torch.randint(3, (7,)).to(device)
    keep = torch.tensor([0, 1, 1, 0, 1, 0, 1], dtype=torch.bool, device=device)
    return nn.Sequential(*layers()).to(device, torch.float64), x, y, keep


@pytest.mark.parametrize(
    ("loss", "extension"),
    [(loss, KFLR(sharing)) for loss in IGNORING for sharing in ("expand", "reduce", "backpack")]
    + [(loss, KFRA()) for loss in IGNORING if loss != "mask"],  # its chain may not select rows
)
@pytest.mark.parametrize("name", MODELS)
def test_ignored_samples_change_no_factor(name, loss, extension, device):
    (model, x, y, keep), lossfunc = with_ignored_rows(device, name), IGNORING[loss]
    expected = extracted(model, lambda: lossfunc(model(x[keep]), y[keep], keep[keep]), extension)
    assert_same(extracted(model, lambda: lossfunc(model(x), y, keep), extension), expected)


def test_sampled_and_empirical_factors_leave_out_ignored_samples(device):
    model, x, y, keep = with_ignored_rows(device, "vectors")
    y, expected = y.masked_fill(~keep, -100), x[keep].T @ x[keep] / 4
    assert_same(extracted(model, lambda: F.cross_entropy(model(x), y), KFAC())["0.weight"][1], expected)
    selecting = KFAC(likelihood=lambda z: torch.distributions.Categorical(logits=z[keep]))
    assert_same(extracted(model, lambda: F.cross_entropy(model(x), y), selecting)["0.weight"][1], expected)
    batches = [(x[:1], y[:1]), (x[1:], y[1:])]  # the first has no row that counts
    operator = Kronecker(model, nn.CrossEntropyLoss(reduction="sum"), batches, kind="empirical")
    assert_same(operator.factors["0.weight"][1], expected)


def test_a_sample_counts_though_its_gradient_is_zero_by_chance(device):
    model = nn.Sequential(nn.Linear(3, 2, bias=False), nn.ReLU(), nn.Linear(2, 2)).to(device, torch.float64)
    nn.init.ones_(model[0].weight)
    x = torch.rand(4, 3, dtype=torch.float64).to(device)
    x[0].neg_()  # its units are off
    target = model(x).detach()  # and every sample is fitted exactly
    assert_same(extracted(model, lambda: F.mse_loss(model(x), target), KFLR())["0.weight"][1], x.T @ x / 4)
    far = target + 9 * (torch.arange(4, device=device) == 1)[:, None]  # where Huber's loss has no curvature
    assert_same(extracted(model, lambda: F.huber_loss(model(x), far), KFLR())["0.weight"][1], x.T @ x / 4)


def test_an_ignored_sample_counts_where_it_acts_on_the_others(device):
    _, x, y, keep = with_ignored_rows(device, "vectors")
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)).to(device, torch.float64)
    factors = extracted(model, lambda: F.cross_entropy(model(x), y.masked_fill(~keep, -100)), KFAC())
    hidden = model[:2](x)[keep]
    assert_same([factors["0.weight"][1], factors["2.weight"][1]], [x.T @ x / 7, hidden.T @ hidden / 4])


def test_a_gradient_that_is_only_rounding_does_not_count(device):
    model, x = backjac.extend(nn.Linear(3, 2).to(device)), torch.randn(4, 5, 3, device=device)
    weights = torch.tensor([1e-7, 1, 1, 1, 1e-3], device=device)[:, None]
    with backjac.extract(KFLR()):
        (model(x) * weights).square().sum().backward()
    rows = x[:, 1:].flatten(0, 1)
    torch.testing.assert_close(model.weight.kflr[1], rows.T @ rows / len(rows))
