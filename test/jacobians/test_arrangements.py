"""A sample is a row of the input, wherever the model puts it in its output, and even if all sizes are equal."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import backjac
from backjac.operators import GGN, Diagonal
from test import reference
from test.jacobians.checks import assert_close
from test.jacobians.test_ordinary_data import flat_jacobian, kernel, randn, rows_of
from test.operators import dense
from test.zoo import Net

ARRANGEMENTS = {  # of [N, T, C]
    "time first": lambda z: z.transpose(0, 1),
    "folded": lambda z: z.flatten(0, 1),
    "time first and folded": lambda z: z.transpose(0, 1).flatten(0, 1),
    "samples last": lambda z: z.movedim(0, 2),
}


def model_for(arrangement):
    core = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).double()
    return Net(lambda m, x: ARRANGEMENTS[arrangement](m.core(x)), core=core)


@pytest.mark.parametrize("samples", [4, 5])
@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_results_have_the_samples_first(arrangement, samples):
    model, x = model_for(arrangement), randn(samples, 4, 4).requires_grad_()
    expected, (by_x,) = flat_jacobian(model, model.core(x)), rows_of(model.core(x), [x])
    for each in model, lambda x: model(x):
        found = backjac.param_jacobian(each, x, params=model.parameters())
        assert_close(torch.cat([part.flatten(3) for part in found.values()], 3), expected.unflatten(1, (4, 4)))
        assert_close(backjac.input_jacobian(each, x).flatten(1, 2), by_x.sum(0).movedim(0, 1))
    for tile_size in None, 2:
        assert_close(backjac.ntk(model, x, tile_size=tile_size), kernel(expected, expected))
    operator = Diagonal(model, lambda f, _: f.square().sum() / 2, (x.detach(), None))
    variance = expected.square() @ (expected.square().sum((0, 1)) + 1).reciprocal()
    assert_close(operator.predictive_variance(model, x, 1.0, diagonal=True), variance)


@pytest.mark.parametrize("arrangement", ["time first", "folded"])
def test_a_batch_of_one_keeps_its_axis(arrangement):
    model, x = model_for(arrangement), randn(1, 4, 4)
    expected = rows_of(model.core(x), [model.core[0].bias])[0].unflatten(1, (4, 4))
    assert_close(backjac.param_jacobian(model, x)["core.0.bias"], expected)


@pytest.mark.parametrize("sizes", [[4, 2], [1, 2, 3]])
@pytest.mark.parametrize("reduce", [torch.mean, lambda e: e.sum(0).mean(), lambda e: e.mean(0).sum()])
def test_sums_and_means_over_a_time_major_output(reduce, sizes):
    model, x, y = model_for("time first"), randn(6, 4, 4), randn(4, 6, 4)
    data, parameters = list(zip(x.split(sizes), y.split(sizes, 1))), list(model.parameters())

    def loss(f, y):
        return reduce(F.mse_loss(f, y, reduction="none"))

    jacobian = flat_jacobian(model, model.core(x)).flatten(0, 1)
    dense.close(
        dense.matrix(GGN(model, loss, data)), 2 * reduce(torch.ones_like(y)) / y.numel() * jacobian.T @ jacobian
    )
    own = [reference.gradient(loss(model(a), b), parameters) for a, b in zip(x.split(1), y.split(1, 1))]
    dense.close(backjac.self_influence(model, loss, data), torch.stack(own).square().sum(1))
