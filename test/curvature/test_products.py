"""GGNMP and HMP: functions that outlive the backward pass."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import backjac
from backjac.errors import ModifiedValueError
from backjac.extensions import GGNMP, HMP, BatchGrad
from test.checks import assert_same, extracted, plain_mlp, randn, relative_error, stored
from test.reference import ggn_blocks, hessian_blocks


@pytest.fixture(params=[GGNMP, HMP])
def extension(request):
    return request.param()


@pytest.fixture
def data(device):
    return randn(device, 5, 3), torch.tensor([0, 3, 1, 1, 2], device=device)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def dense(model, products):
    units = {name: torch.eye(p.numel()).to(p).view(-1, *p.shape) for name, p in model.named_parameters()}
    return {name: product(units[name]).flatten(1) for name, product in products.items()}


def expected_blocks(extension, model, x, loss):
    return ggn_blocks(model, model(x), loss) if isinstance(extension, GGNMP) else hessian_blocks(model, loss(model(x)))


def step(model, data, extension):
    return extracted(model, lambda: F.cross_entropy(model(data[0]), data[1]), extension)


LOSSES = {
    "scaled": lambda f: 3 * F.mse_loss(f, torch.ones_like(f)),
    "coupling": lambda f: f.mean(0).square().sum() + f.logsumexp(0).sum(),
    "indefinite": lambda f: f.sin().sum(),
    "partly linear": lambda f: f[0].sum() + f[1].square().sum(),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_blocks_with_coupled_samples(extension, data, loss):
    model, x = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 4)).to(data[0]), data[0]
    expected = expected_blocks(extension, model, x, LOSSES[loss])
    assert_same(dense(model, extracted(model, lambda: LOSSES[loss](model(x)), extension)), expected)


def test_a_penalty_enters_the_hessian_only(extension, data, device):
    model, (x, y) = plain_mlp(device), data

    def scalar():
        return F.cross_entropy(model(x), y) + sum(p.norm() for p in model.parameters())

    ggn = ggn_blocks(model, model(x), lambda f: F.cross_entropy(f, y))
    expected = ggn if isinstance(extension, GGNMP) else hessian_blocks(model, scalar())
    assert_same(dense(model, extracted(model, scalar, extension)), expected)


@pytest.mark.parametrize("inplace", [False, True])
def test_hardsigmoid_whose_backward_has_no_derivative(extension, data, device, inplace):
    class WrittenOut(nn.Module):
        def forward(self, x):
            return (x / 6 + 0.5).clamp(0, 1)

    model, (x, y) = plain_mlp(device, activation=WrittenOut), data
    expected = expected_blocks(extension, model, 5 * x, lambda f: F.cross_entropy(f, y))
    model[1] = nn.Hardsigmoid(inplace)
    assert_same(dense(model, step(model, (5 * x, y), extension)), expected, 1e-7)  # its slope is a float32 constant


def test_gradients_are_left_alone(extension, data, device):
    model, (x, y) = backjac.extend(plain_mlp(device)), data
    expected = torch.autograd.grad(F.cross_entropy(model(x), y), list(model.parameters()))
    blocks = expected_blocks(extension, model, x, lambda f: F.cross_entropy(f, y))
    with backjac.extract(extension, BatchGrad()):
        F.cross_entropy(model(x), y).backward()
        assert_same(dense(model, stored(model, extension)), blocks)
    assert_same([p.grad for p in model.parameters()], list(expected))


def test_shapes_are_checked(extension, data, device):
    model = plain_mlp(device)
    product = step(model, data, extension)["0.weight"]
    for wrong in (model[0].weight, model[0].weight.T[None], torch.ones(()), [1.0]):
        with pytest.raises(ValueError, match=r"stack of V vectors of shape \(5, 3\)"):
            product(wrong)
    assert product(randn(device, 0, 5, 3)).shape == (0, 5, 3)


@pytest.mark.parametrize("used_before", [False, True])
def test_refused_after_an_optimizer_step(extension, data, device, used_before):
    model = plain_mlp(device)
    products = step(model, data, extension)
    if used_before:
        dense(model, products)
    torch.optim.SGD(model.parameters(), 0.1).step()
    for name, p in model.named_parameters():
        with pytest.raises(ModifiedValueError, match="optimizer"):
            products[name](p[None])


def test_refused_after_a_later_layer_has_changed(extension, data, device):
    model = plain_mlp(device)
    product = step(model, data, extension)["0.bias"]
    product(model[0].bias[None])
    with torch.no_grad():
        model[2].weight.mul_(2)
    with pytest.raises(ModifiedValueError, match="changed in place"):
        product(model[0].bias[None])


def test_an_earlier_function_keeps_its_own_batch(extension, data, device):
    model, (x, y) = plain_mlp(device), data
    expected = expected_blocks(extension, model, x, lambda f: F.cross_entropy(f, y))
    earlier = step(model, data, extension)
    step(model, (2 * x, y), extension)
    assert_same(dense(model, earlier), expected)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_leave_the_functions_out(extension, data, device, clone):
    model = plain_mlp(device)
    blocks = dense(model, step(model, data, extension))
    other = clone(model)
    assert all(getattr(p, extension.attribute, None) is None for p in other.parameters())
    assert_same(dense(other, step(other, data, extension)), blocks)
    assert_same(dense(model, stored(model, extension)), blocks)


def test_the_next_pass_frees_the_graph(extension, data, device, no_collector):
    model, inputs = plain_mlp(device), []
    for _ in range(3):
        x = data[0].clone()
        inputs.append(weakref.ref(x))
        dense(model, step(model, (x, data[1]), extension))
        del x
    assert [x() is not None for x in inputs] == [False, False, True]


def test_the_graph_dies_with_the_model(extension, data, device):
    model = plain_mlp(device)
    dense(model, step(model, data, extension))
    weight = weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert weight() is None


def test_micro_batches_add_up(extension, data, device):
    model, (x, y) = backjac.extend(plain_mlp(device)), data
    expected = expected_blocks(extension, model, x, lambda f: F.cross_entropy(f, y, reduction="sum"))
    with backjac.extract(extension, accumulate=True):
        for part in (slice(2), slice(2, 3), slice(3, 5)):
            F.cross_entropy(model(x[part]), y[part], reduction="sum").backward()
    assert_same(dense(model, stored(model, extension)), expected)


def test_autocast(extension, data, device):
    model, (x, y) = plain_mlp(device), data
    expected = expected_blocks(extension, model, x, lambda f: F.cross_entropy(f, y))
    with torch.autocast(device.type, torch.bfloat16):
        found = dense(model, step(model.float(), (x.float(), y), extension))
    assert all(block.dtype == torch.float32 for block in found.values())
    assert relative_error(found, expected) < 0.05


def test_meta_device(extension):
    model, x = plain_mlp("meta"), torch.empty(5, 3, dtype=torch.float64, device="meta")
    products = extracted(model, lambda: F.cross_entropy(model(x), x.new_empty(5, dtype=torch.long)), extension)
    assert all(block.is_meta for block in dense(model, products).values())
