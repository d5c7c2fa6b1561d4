"""``subsampling=``: its forms, and the diagonals of a subset."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import backjac
from backjac import extensions as ext
from backjac.errors import SubsamplingError
from test.checks import assert_refused, assert_same, extracted, mlp, shares_of
from test.reference import diagonals, ggn_blocks, hessian_blocks, loop

MASK = [False, False, True, True, False]
CHOSEN = [3, 0, -2]
DIAGONALS = [
    getattr(ext, name) for name in ext.__all__ if name.startswith(("DiagGGN", "DiagHessian", "BatchDiag", "SqrtGGN"))
]


@pytest.mark.parametrize(
    "form",
    [list, torch.tensor, np.array, lambda m: list(torch.tensor(m)), lambda m: torch.tensor(m).nonzero(), iter],
)
def test_a_mask_selects(form, device):
    model, x, y = mlp(device)
    grads = loop(shares_of(model(x), y), model)
    found = extracted(model, lambda: F.cross_entropy(model(x), y), ext.BatchGrad(form(MASK)))
    assert_same(found, {name: g[2:4] for name, g in grads.items()})


@pytest.mark.parametrize(
    "wrong", [3, [0.5], "ab", [0, True], torch.ones(2), torch.ones(2, 2, dtype=torch.bool)], ids=str
)
def test_anything_else_is_named(wrong):
    with pytest.raises(TypeError, match="subsampling"):
        ext.BatchGrad(wrong)


@pytest.mark.parametrize("extension", [ext.BatchGrad, *DIAGONALS])
def test_a_selection_must_fit_the_batch(extension, device):
    model, x, y = mlp(device)
    for wrong, match in (([True, False], "length 2"), ([5], "index 5")):
        assert_refused(model, F.cross_entropy(model(x), y), SubsamplingError, match, extension(subsampling=wrong))
    with pytest.raises(SubsamplingError, match="no sample"):
        extension(subsampling=[False] * 5)


@pytest.mark.parametrize("middle", [[nn.Tanh()], [nn.LayerNorm(6), nn.Tanh()], [tied := nn.Linear(6, 6), tied]])
def test_exact_diagonals_of_a_subset(middle, device):
    model, x, y = mlp(device, *middle)
    rows = {
        "ggn": [ggn_blocks(model, model(x[[n]]), lambda f, n=n: F.cross_entropy(f, y[[n]]) / 5) for n in CHOSEN],
        "hessian": [hessian_blocks(model, F.cross_entropy(model(x[[n]]), y[[n]]) / 5) for n in CHOSEN],
    }

    def loss():
        return F.cross_entropy(model(x), y) + model[0].weight.square().sum()

    kinds = ("ggn", ext.DiagGGNExact, ext.BatchDiagGGNExact), ("hessian", ext.DiagHessian, ext.BatchDiagHessian)
    for kind, summed, separate in kinds:
        each = [diagonals(model, blocks) for blocks in rows[kind]]
        expected = {name: torch.stack([row[name] for row in each]) for name in each[0]}
        assert_same(extracted(model, loss, separate(subsampling=CHOSEN)), expected)
        assert_same(extracted(model, loss, summed(subsampling=CHOSEN)), {n: v.sum(0) for n, v in expected.items()})


def test_sampled_diagonals_of_a_subset(device):
    """With one output and one weight, squared signs are all that is drawn, so the estimates are exact."""
    model = backjac.extend(nn.Linear(1, 1, bias=False).to(device, torch.float64))
    x = torch.randn(5, 1, dtype=torch.float64, device=device)
    expected = (x**2 * model(x).exp())[CHOSEN, None].detach()
    for extension, value in (
        (ext.BatchDiagGGNMC, expected),
        (ext.DiagGGNMC, expected.sum(0)),
        (ext.DiagHessianMC, expected.sum(0)),
    ):
        found = extracted(model, lambda: model(x).exp().sum(), extension(3, subsampling=CHOSEN))
        assert_same(found["weight"], value)
