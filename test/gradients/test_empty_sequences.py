"""A batch of sequences of length zero has zero gradients, as it does for autograd."""

import pytest
import torch
from torch import nn

import backjac
from backjac import extensions
from test import reference


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(5, 3, padding_idx=0), nn.LayerNorm(3)
        self.body, self.head = nn.Linear(3, 3), nn.Linear(3, 2)
        self.scale = nn.Parameter(torch.ones(3))

    def forward(self, ids):
        return self.head(self.body(self.norm(self.table(ids)) * self.scale).tanh().sum(1) + 1)


QUANTITIES = ["BatchGrad", "BatchL2Grad", "Variance", "BatchDotGrad", "DiagGGNExact", "DiagGGNMC", "KFAC", "KFLR"]


@pytest.mark.parametrize("name", QUANTITIES)
def test_only_the_head_gets_anything(device, name):
    model, quantity = backjac.extend(Bag().to(device, torch.float64)), getattr(extensions, name)()
    losses = model(torch.zeros(4, 0, dtype=torch.long, device=device)).square().sum(1) * torch.arange(4, device=device)
    (expected,) = reference.gradients(losses, model.head.bias)
    with backjac.extract(quantity, extensions.ClippedGradSum(1e9)):
        losses.sum().backward()
    torch.testing.assert_close(model.head.bias.clipped_grad_sum, expected.sum(0))
    for path, parameter in model.named_parameters():
        value = getattr(parameter, quantity.attribute)
        assert all(part.any() == path.startswith("head") for part in (value if isinstance(value, list) else [value]))
    if name == "BatchGrad":
        torch.testing.assert_close(model.head.bias.grad_batch, expected)
        assert model.table.weight.grad_batch.shape == (4, 5, 3)


def test_an_output_without_entries(device):
    model = backjac.extend(nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 2)).to(device))
    with backjac.extract(extensions.BatchGrad()):
        model(torch.zeros(4, 0, dtype=torch.long, device=device)).sum().backward()
    for parameter in model.parameters():
        assert torch.equal(parameter.grad_batch, parameter.new_zeros(4, *parameter.shape))


@pytest.mark.parametrize("columns", [1, 2])
def test_products_with_the_hessian(columns, device):
    """Only the head has curvature, and its input is all ones."""
    model, ids = Bag().to(device, torch.float64), torch.zeros(4, 0, dtype=torch.long, device=device)
    hessian = backjac.operators.Hessian(model, lambda out, _: out.square().sum(), (ids, None), reduction="sum")
    vectors = torch.randn(hessian.shape[0], columns).to(device, torch.float64)

    def loss(head):
        return 4 * (head[:6].view(2, 3).sum(1) + head[6:]).square().sum()

    expected = torch.zeros_like(vectors)
    expected[-8:] = torch.autograd.functional.hessian(loss, vectors[-8:, 0]) @ vectors[-8:]
    torch.testing.assert_close(hessian @ vectors, expected)
