"""The options of `extract`, and of the first-order extensions."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import backjac
from backjac import extensions as ext
from backjac.errors import SlowPathWarning, UnsupportedError
from test.checks import assert_refused, mlp, shares_of, stored
from test.reference import loop
from test.zoo import AWKWARD

close = torch.testing.assert_close


def summed(model, x, y):
    return F.cross_entropy(model(x), y, reduction="sum")


def test_subsampling(device):
    model, x, y = mlp(device)
    grads = loop(shares_of(model(x), y), model)
    with backjac.extract(extension := ext.BatchGrad(subsampling=torch.tensor([3, 0, -1, 3]))):
        F.cross_entropy(model(x), y).backward()
    close(stored(model, extension.savefield), {name: g[extension.get_subsampling()] for name, g in grads.items()})
    close(stored(model, "grad"), {name: g.sum(0) for name, g in grads.items()})


def test_extension_hook_and_debug(device, capsys):
    model, x, y = mlp(device)
    seen = []
    with backjac.extract(ext.BatchGrad(), debug=True, extension_hook=lambda m: seen.append((m, len(stored(m))))):
        summed(model, x, y).backward()
    assert seen == [(model[2], 2), (model[1], 0), (model[0], 2), (model, 4)]
    assert "structured" in capsys.readouterr().out


def test_the_innermost_block_counts_and_a_frozen_model_needs_nothing(device):
    model, x, y = mlp(device)
    frozen = mlp(device)[0].requires_grad_(False)
    with backjac.extract(ext.Variance()), backjac.extract(ext.BatchL2Grad()):
        summed(model, x, y).backward()
        summed(frozen, x.requires_grad_(), y).backward()
    assert list(vars(model[0].weight)) == ["batch_l2"] and x.grad is not None


def test_results_share_no_memory(device):
    case = AWKWARD["awkward/two_biases"]().to(device)
    extensions = ext.BatchGrad(), ext.SumGradSquared(), ext.Variance(), ext.BatchL2Grad(), ext.ClippedGradSum(1e9)
    with backjac.extract(*extensions):
        summed(backjac.extend(case.model), case.x[:1], case.y[:1]).backward()
    results = [value for p in case.model.parameters() for value in (p.grad, *vars(p).values())]
    assert len({value.untyped_storage().data_ptr() for value in results}) == len(results)
    assert all(value.is_contiguous() for value in results)


def _one_block(model, batches, extensions):
    with backjac.extract(*extensions, accumulate=True):
        for batch in batches:
            summed(model, *batch).backward()


def _a_block_each(model, batches, extensions):
    for batch in batches:
        _one_block(model, [batch], extensions)


def _first_replaces(model, batches, extensions):
    for index, batch in enumerate(batches):
        with backjac.extract(*extensions, accumulate=index > 0):
            summed(model, *batch).backward()


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("style", [_one_block, _a_block_each, _first_replaces])
def test_micro_batches_count_as_one_batch_until_zero_grad(style, set_to_none, device):
    model, x, y = mlp(device)
    grads = loop(5 * shares_of(model(x), y), model)
    norms = sum(g.flatten(1).square().sum(1) for g in grads.values()).sqrt()
    extensions = ext.BatchGrad(), ext.BatchL2Grad(), ext.SumGradSquared(), ext.Variance(), ext.ClippedGradSum(1.5)
    for _ in range(2):
        model.zero_grad(set_to_none)
        style(model, list(zip(x.split(2), y.split(2))), extensions)
        for p, g in zip(model.parameters(), grads.values()):
            clipped = torch.tensordot((1.5 / norms).clamp(max=1), g, 1)
            expected = [g, g.flatten(1).square().sum(1), g.square().sum(0), g.var(0, correction=0), clipped]
            close([getattr(p, extension.attribute) for extension in extensions], expected)


def test_accumulation_is_refused_where_it_has_no_meaning(device):
    for extension in (ext.BatchDotGrad(), ext.BatchGrad([0])):
        with pytest.raises(UnsupportedError, match="accumulate=True"):
            backjac.extract(extension, accumulate=True)
    model, x, y = mlp(device)
    _one_block(model, [(x, y)], [ext.BatchGrad()])
    with pytest.raises(UnsupportedError, match="'variance'"):
        _one_block(model, [(x, y)], [ext.BatchGrad(), ext.Variance()])


def test_a_new_quantity_is_a_few_lines(device):
    class MaxAbsGrad(ext.Extension):
        attribute = "max_abs_grad"

        def reduce(self, parameter, block, previous):
            return block.dense()[0].abs().amax(0)

    model, x, y = mlp(device, nn.ReLU())
    grads = loop(shares_of(model(x), y), model)
    with backjac.extract(MaxAbsGrad()):
        F.cross_entropy(model(x), y).backward()
    close(stored(model, "max_abs_grad"), {name: g.abs().amax(0) for name, g in grads.items()})


@pytest.mark.parametrize(
    ("extension", "cheaper"),
    [
        (ext.DiagGGNExact, "DiagGGNMC"),
        (ext.BatchDiagGGNExact, "BatchDiagGGNMC"),
        (ext.SqrtGGNExact, "SqrtGGNMC"),
        (ext.KFLR, "KFAC"),
        (ext.DiagHessian, "DiagHessianMC"),
        (ext.BatchDiagHessian, "DiagHessianMC"),
    ],
)
def test_an_absurd_number_of_passes_draws_a_warning_before_the_first(extension, cheaper, device):
    model, tokens = backjac.extend(nn.Linear(2, 101).to(device)), torch.randint(101, (2, 128), device=device)
    loss = F.cross_entropy(model(torch.randn(2, 128, 2, device=device)).flatten(0, 1), tokens.flatten())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_refused(model, loss, SlowPathWarning, f"12,800 backward passes.* {cheaper} ", extension())
