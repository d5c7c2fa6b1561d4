"""Every function that takes a model, on every case of the zoo."""

import pytest
import torch

import backjac
from backjac.errors import UnsupportedError
from benchmarks.workloads import resnet
from test import reference
from test.jacobians.checks import assert_close
from test.zoo import CASES

pytestmark = pytest.mark.filterwarnings("ignore::backjac.errors.SlowPathWarning", "ignore:Using padding='same'")
REENTRANT = "graph/checkpoint_reentrant"


def check_by_parameters(model, x, expected, name=""):
    found = backjac.param_jacobian(model, x)
    assert list(found) == list(expected)
    for key, jacobian in expected.items():
        assert_close(found[key].view(jacobian.shape), jacobian, name)
    kernel = reference.kernel(expected)
    assert_close(backjac.ntk(model, x, tile_size=2), kernel, name)
    assert_close(backjac.ntk(model, x[:2], x, kind="diagonal"), kernel[:2].diagonal(0, 2, 3), name)


@pytest.mark.parametrize("name", [name for name in CASES if name != REENTRANT])
def test_case(name, device):
    case = CASES[name]().to(device)
    model, x, before = case.model, case.x, case.x.clone()
    check_by_parameters(model, x, reference.jacobians(case), name)
    if x.is_floating_point():
        expected = reference.input_jacobian(model, x)
        for mode in ("reverse", "forward"):
            assert_close(backjac.input_jacobian(model, x, mode=mode), expected, name)
        matrices, shape = expected.reshape(len(x), -1, x[0].numel()), expected.shape[: 1 - x.dim()]
        v, u = torch.randn_like(x), torch.randn(shape, dtype=x.dtype, device=device)
        assert_close(backjac.jvp(model, x, v), (matrices @ v.reshape(len(x), -1, 1)).view(shape), name)
        assert_close(backjac.vjp(model, x, u), (u.view(len(x), 1, -1) @ matrices).view(x.shape), name)
    assert torch.equal(x, before)
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize("function", [backjac.input_jacobian, backjac.param_jacobian, backjac.ntk])
def test_reentrant_checkpointing_is_refused(function, device):
    case = CASES[REENTRANT]().to(device)
    with pytest.raises(UnsupportedError, match="use_reentrant=False"):
        function(case.model, case.x)


def test_resnet(device):
    model, x, _, _ = resnet(2)
    model, x = model.double().to(device), x[..., :8, :8].double().to(device)
    assert_close(backjac.input_jacobian(model, x), reference.input_jacobian(model, x))
    check_by_parameters(model, x, reference.param_jacobian(model, x))
