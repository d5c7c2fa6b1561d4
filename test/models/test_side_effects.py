"""Calling a node again changes nothing: no state of a custom Function, no buffer of a checkpointed layer."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import backjac
from backjac.errors import UnsupportedError
from backjac.extensions import BatchGrad, DiagGGNExact, DiagHessian
from test import reference
from test.checks import assert_refused, mlp, shares_of, stored
from test.reference import loop
from test.zoo import Case, Net

close = torch.testing.assert_close


def layer_of(forward, backward, *constants):
    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function = type("Custom", (torch.autograd.Function,), members)
    return Net(lambda m, x: _first(function.apply(x, *constants)))


def _first(out):
    return out[0] if isinstance(out, tuple) else out


def stash(ctx, x):
    ctx.slope, ctx.slopes = x.cos(), [x.cos()]
    ctx.save_for_backward(x.cos())
    return x.sin()


ONLY_ONCE = {
    "overwrites an attribute": lambda ctx, g: ctx.slope.mul_(g),
    "overwrites a saved tensor unseen": lambda ctx, g: ctx.saved_tensors[0].data.mul_(g),
    "deletes an attribute": lambda ctx, g: vars(ctx).pop("slope") * g,
    "empties a list": lambda ctx, g: ctx.slopes.pop().mul_(g),
}


@pytest.mark.parametrize("name", ONLY_ONCE)
def test_a_backward_that_counts_on_running_once(name, device):
    model, x, y = mlp(device, layer_of(stash, ONLY_ONCE[name]))
    twin = nn.Sequential(model[0], Net(lambda m, x: x.sin()), model[2])
    grads, diagonal = loop(shares_of(twin(x), y), twin), reference.diag_ggn(Case(twin, x, y, nn.CrossEntropyLoss()))
    with backjac.extract(BatchGrad(), DiagGGNExact()):
        F.cross_entropy(model(x), y).backward()
    close(stored(model), grads)
    close(stored(model, "grad"), {name: g.sum(0) for name, g in grads.items()})
    close(stored(model, "diag_ggn_exact"), diagonal)


@pytest.mark.parametrize("has_grad", [False, True])
@pytest.mark.filterwarnings("ignore::backjac.errors.SlowPathWarning")
def test_a_backward_that_writes_to_grad_is_refused(has_grad, device):
    def forward(ctx, x, gain):
        ctx.save_for_backward(x, gain)
        return x * gain

    def backward(ctx, g):
        x, gain = ctx.saved_tensors
        gain.grad = (g * x).sum(0) if gain.grad is None else gain.grad.add_((g * x).sum(0))
        return g * gain, None

    gain = nn.Parameter(torch.ones(6, dtype=torch.float64, device=device))
    model, x, y = mlp(device, layer_of(forward, backward, gain))
    model[1].gain, gain.grad = gain, torch.ones_like(gain) if has_grad else None
    with pytest.raises(UnsupportedError, match=r"Custom.*\.grad"), backjac.extract(BatchGrad()):
        F.cross_entropy(model(x), y).backward()
    assert gain.grad.tolist() == [1] * 6 if has_grad else gain.grad is None


def test_a_function_whose_saved_tensors_can_be_read_only_once_is_refused(device):
    class Once(torch.autograd.Function):
        clear_saved_tensors_on_access = True
        forward = staticmethod(stash)
        backward = staticmethod(lambda ctx, g: ctx.saved_tensors[0] * g)

    model, x, y = mlp(device, Net(lambda m, x: Once.apply(x)))
    loss = F.cross_entropy(model(x), y)
    assert_refused(model, loss, UnsupportedError, "clear_saved_tensors_on_access")
    loss.backward()


def with_further_outputs(ctx, x):
    ctx.mark_non_differentiable(sign := x.sign())
    ctx.save_for_backward(x)
    return x * x, sign, "a label", x.sum()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_outputs_without_a_gradient_get_zeros(dtype, device):
    def backward(ctx, grad, of_sign, of_label, of_sum):
        assert of_sum.dtype == grad.dtype
        return 2 * ctx.saved_tensors[0] * grad + of_sign * grad - (of_sum / 2).expand_as(grad) + of_sign.view_as(grad)

    x, layer = torch.randn(5, 3, dtype=dtype, device=device), layer_of(with_further_outputs, backward)
    close(backjac.input_jacobian(layer, x, mode="reverse"), torch.diag_embed(2 * x))


def test_a_backward_that_reads_the_shape_of_such_zeros_is_refused_and_left_as_it_was(device):
    layer = layer_of(with_further_outputs, lambda ctx, grad, of_sign, *_: (2 * of_sign).shape[1] * grad)
    x, calls = torch.randn(5, 3, device=device, requires_grad=True), []
    output = layer(x)
    output.grad_fn.register_prehook(calls.append)
    with pytest.raises(UnsupportedError, match="Custom needs the shape"):
        backjac.jacobian(output, x)
    assert not calls and not vars(output.grad_fn)
    assert torch.autograd.grad(output.sum(), x)[0].eq(3).all() and len(calls) == 1


@pytest.mark.filterwarnings("error")
def test_masks_and_constant_arguments_may_be_stashed(device):
    def forward(ctx, x, gain):
        ctx.mask, ctx.gain = (x > 0).to(x), gain
        return x * ctx.mask * gain

    gain = torch.randn(5, 6, dtype=torch.float64, device=device)
    model, x, y = mlp(device, layer_of(forward, lambda ctx, g: (g * ctx.mask * ctx.gain, None), gain))
    expected = reference.diag_hessian(Case(model, x, y, nn.CrossEntropyLoss()))
    with backjac.extract(DiagHessian()):
        F.cross_entropy(model(x), y).backward()
    close(stored(model, "diag_h"), expected)


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, lambda n: nn.utils.parametrizations.spectral_norm(nn.Linear(n, n))])
def test_a_checkpointed_layer_updates_its_buffers_as_without_backjac(kind, device):
    region = nn.Sequential(nn.Linear(6, 6), kind(6), nn.Softsign(), nn.Linear(6, 6))
    model, x, y = mlp(device, Net(lambda m, x: checkpoint(m.region, x, use_reentrant=False), region=region))
    twin = copy.deepcopy(backjac.unextend(model))
    F.cross_entropy(twin(x), y).backward()
    optimizer = backjac.optim.KFAC(model)
    F.cross_entropy(model(x), y).backward()
    optimizer.close()
    close(dict(model.named_buffers()), dict(twin.named_buffers()), rtol=0, atol=0)
    close(stored(model, "grad"), stored(twin, "grad"))
