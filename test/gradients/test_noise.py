"""The gradient noise scale, against the exact moments of a small population."""

import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F

import backjac
from backjac import extensions as E
from backjac.errors import BatchError, ModifiedValueError
from backjac.extensions.storage import stored_on
from test.optim.training import batch, mlp


def measure(model, x, y, pieces=1, accumulate=True):
    model.zero_grad()
    for a, b in zip(x.chunk(pieces), y.chunk(pieces)):
        with backjac.extract(E.BatchL2Grad(), accumulate=accumulate):
            (F.cross_entropy(model(a), b) / pieces).backward()
    return backjac.gradient_noise_scale(model)


@pytest.mark.parametrize("pieces", [1, 3])
def test_both_parts_are_unbiased(pieces, device):
    """Their means over all batches of three from a population of three."""
    model, (x, y) = backjac.extend(mlp(device)), batch(device, size=3)
    rows = [
        torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
        for loss in F.cross_entropy(model(x), y, reduction="none")
    ]
    gradients = torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])
    scales = [measure(model, x[[*rows]], y[[*rows]], pieces) for rows in itertools.product(range(3), repeat=3)]
    assert sum(scale.trace for scale in scales) / 27 == pytest.approx(gradients.var(0, correction=0).sum().item())
    assert sum(scale.squared_norm for scale in scales) / 27 == pytest.approx(gradients.mean(0).square().sum().item())
    copied = pickle.loads(pickle.dumps(scales[5]))
    assert copied == scales[5] == copied.trace / copied.squared_norm


def test_a_gradient_that_is_not_the_sum_of_the_samples_is_refused(device):
    model, (x, y) = backjac.extend(mlp(device)), batch(device)
    with pytest.raises(BatchError, match="BatchL2Grad"):
        backjac.gradient_noise_scale(model)
    with pytest.raises(BatchError, match="one sample"):
        measure(model, x[:1], y[:1])
    with pytest.raises(ModifiedValueError, match="accumulate=True"):
        measure(model, x[[0] * 4], y[[0] * 4], pieces=2, accumulate=False)
    for change in (
        model.zero_grad,
        lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-3),
        lambda: [p.grad.data.mul_(0.5) for p in model.parameters()],
    ):
        measure(model, x, y)
        change()
        with pytest.raises(ModifiedValueError, match="right after backward"):
            backjac.gradient_noise_scale(model)


@pytest.mark.parametrize("stranger", ["before", "between", "penalty"])
def test_anything_else_in_grad_is_refused(stranger, device):
    model, (x, y) = backjac.extend(mlp(device)), batch(device)
    for when in ("before", "between"):
        if when == stranger:
            (0.01 * F.cross_entropy(model(x), y)).backward()
        with backjac.extract(E.BatchL2Grad(), accumulate=True):
            loss = F.cross_entropy(model(x), y)
            (loss + model[0].weight.square().sum() if stranger == "penalty" else loss).backward()
    with pytest.raises(ModifiedValueError, match="not the sum"):
        backjac.gradient_noise_scale(model)


@pytest.mark.parametrize("scale", [0.5, 2.0, 1000.0, 2.0**16])
def test_the_parts_follow_grad_when_it_is_unscaled(scale, device):
    model, (x, y) = backjac.extend(mlp(device, torch.float32)), batch(device, dtype=torch.float32)
    expected, scaler = measure(model, x, y), torch.amp.GradScaler(device.type, init_scale=scale)
    model.zero_grad(set_to_none=False)
    with backjac.extract(E.BatchL2Grad()):
        scaler.scale(F.cross_entropy(model(x), y)).backward()
    for factor in scale**2, 1:
        found = backjac.gradient_noise_scale(model)
        assert (found, found.trace) == pytest.approx((expected, factor * expected.trace), rel=1e-3)
        if factor != 1:
            scaler.unscale_(torch.optim.SGD(model.parameters()))
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
    with pytest.raises(ModifiedValueError, match="clipped"):
        backjac.gradient_noise_scale(model)


def test_the_scale_of_the_loss_can_be_taken_out(device):
    def results(scale):
        model, (x, y) = backjac.extend(mlp(device)), batch(device)
        torch.manual_seed(0)
        names = "BatchGrad BatchL2Grad BatchDotGrad SumGradSquared Variance KFAC KFLR DiagHessian DiagHessianMC"
        names += " DiagGGNExact DiagGGNMC BatchDiagGGNExact BatchDiagGGNMC BatchDiagHessian SqrtGGNExact SqrtGGNMC"
        direction = {parameter: torch.ones_like(parameter)[None] for parameter in model.parameters()}
        with backjac.extract(*(getattr(E, name)() for name in names.split()), E.GradDot(direction), E.ProjectedGrad(2)):
            (scale * F.cross_entropy(model(x), y)).backward()
        found = stored_on(list(model.parameters()))[0].read().scaled(1 / scale).values
        return [(r.value, r.extra if name == "variance" else 0) for name, each in found.items() for r in each.values()]

    torch.testing.assert_close(results(64.0), results(1.0))
