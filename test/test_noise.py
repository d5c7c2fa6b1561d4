"""The gradient noise scale, against the exact moments of a small population."""

import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F

import backjac
from backjac import extensions as E
from backjac.errors import AmbiguityWarning, BatchError, ModifiedValueError
from backjac.extensions.batches import unreduced_results
from backjac.extensions.scaling import rescale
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
    for change in (model.zero_grad, lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-3)):
        measure(model, x, y)
        change()
        with pytest.raises(ModifiedValueError, match="right after backward"):
            backjac.gradient_noise_scale(model)


def test_an_unscaled_gradient_draws_a_warning(device):
    model, (x, y) = backjac.extend(mlp(device, torch.float32)), batch(device, dtype=torch.float32)
    scaler = torch.amp.GradScaler(device.type)
    with backjac.extract(E.BatchL2Grad()):
        scaler.scale(F.cross_entropy(model(x), y)).backward()
    scaled = backjac.gradient_noise_scale(model)
    scaler.unscale_(torch.optim.SGD(model.parameters()))
    with pytest.warns(AmbiguityWarning, match="GradScaler"):
        backjac.gradient_noise_scale(model)
    assert scaled == pytest.approx(measure(model, x, y))


def test_the_scale_of_the_loss_can_be_taken_out(device):
    def results(scale):
        model, (x, y) = backjac.extend(mlp(device)), batch(device)
        torch.manual_seed(0)
        names = "BatchGrad BatchL2Grad BatchDotGrad SumGradSquared Variance KFAC KFLR DiagHessian DiagHessianMC"
        names += " DiagGGNExact DiagGGNMC BatchDiagGGNExact BatchDiagGGNMC BatchDiagHessian SqrtGGNExact SqrtGGNMC"
        direction = {parameter: torch.ones_like(parameter)[None] for parameter in model.parameters()}
        with backjac.extract(*(getattr(E, name)() for name in names.split()), E.GradDot(direction), E.ProjectedGrad(2)):
            (scale * F.cross_entropy(model(x), y)).backward()
        rescale(model.parameters(), 1 / scale)
        found = unreduced_results(model.parameters())
        return [(result.value, result.extra if isinstance(e, E.Variance) else 0) for _, e, result in found]

    torch.testing.assert_close(results(64.0), results(1.0))
