"""Positions that the loss does not depend on are no part of any Kronecker factor."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import backjac
from backjac.extensions import KFLR
from backjac.operators import Kronecker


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
