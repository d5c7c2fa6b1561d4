"""Results of half-precision models: their dtype, their range, and sums over micro-batches."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import backjac
from backjac import extensions as ext
from backjac.distributed import all_reduce
from backjac.errors import UnsupportedError
from backjac.extensions.precision import unrounded
from test.checks import assert_refused, mlp, stored
from test.reference import loop

close = torch.testing.assert_close


def linear(device, scale):
    """A float16 model, and a function that makes a loss whose gradients are about ``scale``."""
    model, x = backjac.extend(nn.Linear(8, 3).to(device, torch.float16)), torch.randn(4, 8).to(device, torch.float16)
    return model, x, lambda: (model(x).float() * scale).sum()


@pytest.mark.parametrize("dtype", [None, torch.float32, torch.float64])
@pytest.mark.parametrize("own", [torch.bfloat16, torch.float16])
def test_results_have_the_dtype_of_the_parameter_or_the_one_asked_for(own, dtype, device):
    model, x, y = mlp(device)
    model, x = model.to(own), x.to(own)
    summed = ext.Variance(), ext.ClippedGradSum(1.0), ext.DiagGGNExact(), ext.KFLR()
    extensions = ext.BatchGrad(), ext.BatchL2Grad(), ext.SqrtGGNExact(), *summed

    def dtypes():
        values = [value for p in model.parameters() for name, value in vars(p).items() if "clipped" not in name]
        assert {p.clipped_grad_sum.dtype for p in model.parameters()} == {dtype or torch.float32}
        return {each.dtype for value in values for each in (value if isinstance(value, list) else [value])}

    with backjac.extract(*extensions, dtype=dtype, accumulate=True):
        for _ in range(2):
            F.cross_entropy(model(x), y, reduction="sum").backward()
            assert dtypes() == {dtype or own} and model[0].weight.grad.dtype == own
    all_reduce(model, reduction="sum")
    assert dtypes() == {dtype or own}


@pytest.mark.parametrize("extension", [ext.BatchL2Grad, ext.SumGradSquared])
@pytest.mark.parametrize(("scale", "word"), [(512.0, "overflow"), (2.0**-14, "underflow")])
def test_a_result_outside_the_range_of_float16_names_the_remedy(scale, word, extension, device):
    model, x, loss = linear(device, scale)
    assert_refused(model, loss(), UnsupportedError, rf"{word}.*dtype=torch.float32", extension())
    with backjac.extract(extension(), dtype=torch.float32):
        loss().backward()
    squares = (scale * x.double()[:, None].expand(4, 3, 8)).square()
    expected = squares.sum((1, 2)) if extension is ext.BatchL2Grad else squares.sum(0)
    close(getattr(model.weight, extension.attribute).double(), expected, rtol=1e-5, atol=0)


def test_a_sum_that_outgrows_float16_is_refused_and_nothing_is_lost(device):
    model, _, loss = linear(device, 32.0)
    with pytest.raises(UnsupportedError, match="overflow"), backjac.extract(ext.SumGradSquared(), accumulate=True):
        for _ in range(100):
            before = copy.deepcopy([(p.grad, vars(p)) for p in model.parameters()])
            loss().backward()
    assert before[0][0] is not None
    close([(p.grad, vars(p)) for p in model.parameters()], before, rtol=0, atol=0)


def test_zeros_and_infinities_that_were_computed_are_stored(device):
    for scale in (0.0, torch.inf):
        model, _, loss = linear(device, scale)
        with backjac.extract(ext.BatchL2Grad()):
            loss().backward()
        assert (model.bias.batch_l2 == 0).all() if scale == 0 else not model.bias.batch_l2.isfinite().any()


@pytest.mark.parametrize(("dtype", "expected"), [(torch.float16, 1), (torch.bfloat16, 0), (torch.float32, 0)])
def test_the_range_of_all_results_is_checked_at_once(dtype, expected, device):
    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            checks.extend(["_foreach_norm"] * ("_foreach_norm" in str(function)))
            return function(*args, **(kwargs or {}))

    values, checks = [("a", torch.empty(0, dtype=dtype), torch.ones(3, device=device)) for _ in range(9)], []
    with Count():
        ext.precision.check_range(values, None)
    assert len(checks) == expected


def test_sums_over_micro_batches_do_not_stall_in_bfloat16(device):
    model = backjac.extend(nn.Linear(2, 1, bias=False).to(device, torch.bfloat16))
    x = (1 + torch.rand(400, 2)).to(device, torch.bfloat16)
    wide = copy.deepcopy(model).double()
    grads = loop(wide(x.double())[:, 0], wide)["weight"]
    with backjac.extract(ext.SumGradSquared(), ext.Variance(), ext.ClippedGradSum(9.0), accumulate=True):
        for row in x.split(1):
            model(row).sum().backward()
    expected = {
        "sum_grad_squared": grads.square().sum(0),
        "variance": grads.var(0, correction=0),
        "clipped_grad_sum": grads.sum(0),
    }
    close({name: value.double() for name, value in vars(model.weight).items()}, expected, rtol=2**-8, atol=0)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_storing_a_clipped_sum_keeps_its_bound(dtype, device):
    """In bfloat16, 513 would be stored as 512, and 515 as 516."""
    model, sums = backjac.extend(nn.Linear(1, 1, bias=False).to(device, torch.bfloat16)), []
    for samples in range(512, 517):
        with backjac.extract(ext.ClippedGradSum(1.0), dtype=dtype):
            model(torch.full((samples, 1), 2.0).to(model.weight)).sum().backward()
        sums.append(model.weight.clipped_grad_sum.item())
    assert sums == pytest.approx(range(512, 517))


def test_a_running_sum_follows_the_stored_one(device):
    model, x, y = mlp(device)
    model, x = model.bfloat16(), x.bfloat16()

    def add():
        with backjac.extract(ext.SumGradSquared(), accumulate=True):
            F.cross_entropy(model(x), y, reduction="sum").backward()

    add()
    once = copy.deepcopy(stored(model, "sum_grad_squared"))
    for value in stored(model, "sum_grad_squared").values():
        value.zero_()
    add()
    close(stored(model, "sum_grad_squared"), once)
    running = weakref.ref(unrounded(model[0].weight.sum_grad_squared))
    assert running().dtype == torch.float32
    del model[0].weight.sum_grad_squared
    gc.collect()
    assert running() is None


@pytest.mark.parametrize("dtype", ["float32", torch.int64])
def test_a_wrong_dtype_is_named(dtype):
    with pytest.raises(TypeError, match="dtype"):
        backjac.extract(ext.BatchL2Grad(), dtype=dtype)
