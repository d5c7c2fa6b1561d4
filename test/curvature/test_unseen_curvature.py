"""Curvature is right or refused: custom Functions, losses that are linear in the outputs, and stale products."""

import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function
from torch.distributions import Normal
from torch.utils.checkpoint import checkpoint

import backjac
from backjac import extensions as ext
from backjac import operators, optim
from backjac.derivatives import ElementwiseDerivatives
from backjac.errors import ModifiedValueError, UnsupportedError
from test.checks import assert_refused, assert_same, extracted, plain_mlp, randn
from test.reference import diagonals, ggn_blocks, hessian_blocks
from test.zoo import Net

OUTSIDE = {}


def function(forward, backward, setup_context=None):
    members = {"forward": forward, "backward": backward, "setup_context": setup_context}
    return type("Custom", (Function,), {name: staticmethod(each) for name, each in members.items() if each}).apply


def by_saved(ctx, grad):
    return grad * ctx.saved_tensors[0], None


def by_attribute(ctx, grad):
    return grad * ctx.slope, None


# ---- forwards that keep a slope: each takes x and a constant tensor c ----


def saved_slope(ctx, x, c):
    ctx.save_for_backward(c * (c * x).cos())
    return (c * x).sin()


def slope_of_zeros_and_ones(ctx, x, c):
    offset = x - x.round()
    ctx.slope = (1 + 1e-30 * offset) * (x > 0)
    return x * ctx.slope


def slope_under_the_name_of_an_argument(ctx, x, c):
    c = x.cos()
    ctx.slope = c
    return x.sin()


def slope_written_to_a_buffer(ctx, x, c):
    ctx.slope = torch.empty_like(x)
    torch.cos(x, out=ctx.slope)
    return x.sin()


def slope_written_through_a_view(ctx, x, c):
    buffer = torch.zeros_like(x)
    ctx.save_for_backward(buffer)
    view = buffer.view(-1)
    view[:] = x.cos().flatten()
    return x.sin()


def kernel(x, buffer):
    buffer.copy_(x.cos())


def slope_written_by_a_kernel(ctx, x, c):
    slope = torch.empty_like(x)
    kernel(x, slope)
    ctx.slope = slope
    return x.sin()


def helper(ctx, x):
    ctx.slope = x.cos()
    return x.sin()


def slope_kept_by_a_helper(ctx, x, c):
    ctx.slope = c
    return helper(ctx, x)


def slope_in_an_object(ctx, x, c):
    ctx.state = types.SimpleNamespace(slope=x.cos())
    return x.sin()


def slope_in_a_global(ctx, x, c):
    OUTSIDE["slope"] = x.cos()
    return x.sin()


def slope_as_a_number(ctx, x, c):
    ctx.slope = x.sum().item()
    return x * ctx.slope / 2


def number_in_a_global(ctx, x, c):
    OUTSIDE["slope"] = float(x.sum())
    return x * OUTSIDE["slope"] / 2


def slope_as_an_array(ctx, x, c):
    ctx.array = x.detach().cpu().numpy().copy()
    return x.sin()


def added_statistic(ctx, x, c):
    ctx.save_for_backward(x)
    ctx.mean = x.mean(1, keepdim=True)
    return (x - ctx.mean).square() / 2


def detached_input(ctx, x, c):
    ctx.save_for_backward(x.detach())
    return x.square() / 2


def saved_input(ctx, x, c):
    ctx.save_for_backward(x)
    return x.sin()


def recomputing(ctx, grad):
    with torch.enable_grad():
        x = ctx.saved_tensors[0].detach().requires_grad_()
        return torch.autograd.grad(x.sin(), x, grad, create_graph=True)[0], None


def keep_second_output(ctx, inputs, output):
    ctx.save_for_backward(output[1])


def keep_constant_output(ctx, inputs, output):
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(output[1])


def first_of(setup_context):
    apply = function(lambda x, c: (x.sin(), x.cos()), lambda ctx, grad, _: by_saved(ctx, grad), setup_context)
    return lambda x, c: apply(x, c)[0]


HIDDEN = {
    "saved": function(saved_slope, by_saved),
    "zeros and ones": function(slope_of_zeros_and_ones, by_attribute),
    "renamed": function(slope_under_the_name_of_an_argument, by_attribute),
    "buffer": function(slope_written_to_a_buffer, by_attribute),
    "view": function(slope_written_through_a_view, by_saved),
    "kernel": function(slope_written_by_a_kernel, by_attribute),
    "helper": function(slope_kept_by_a_helper, by_attribute),
    "object": function(slope_in_an_object, lambda ctx, g: (g * ctx.state.slope, None)),
    "global": function(slope_in_a_global, lambda ctx, g: (g * OUTSIDE["slope"], None)),
    "number": function(slope_as_a_number, by_attribute),
    "global number": function(number_in_a_global, lambda ctx, g: (g * OUTSIDE["slope"], None)),
    "array": function(slope_as_an_array, lambda ctx, g: (g * g.new_tensor(ctx.array).cos(), None)),
    "added": function(added_statistic, lambda ctx, g: (g * (ctx.saved_tensors[0] - ctx.mean), None)),
    "saved detached": function(detached_input, by_saved),
    "detached": function(saved_input, lambda ctx, g: (g * ctx.saved_tensors[0].detach().cos(), None)),
    "data": function(saved_input, lambda ctx, g: (g * ctx.saved_tensors[0].data.cos(), None)),
    "read": function(saved_input, lambda ctx, g: (g * ctx.saved_tensors[0].sum().item(), None)),
    "recomputed": function(saved_input, recomputing),
    "second output": first_of(keep_second_output),
    "constant output": first_of(keep_constant_output),
    "no source": function(eval("lambda ctx, x, c: ctx.save_for_backward(x.cos()) or x.sin()"), by_saved),
    "checkpointed": lambda x, c: checkpoint(function(saved_slope, by_saved), x, c, use_reentrant=False),
}


def with_activation(activation, device):
    """A classifier, and its loss."""
    c, x, y = randn(device, 5), randn(device, 6, 3), torch.randint(4, (6,)).to(device)
    layers = nn.Linear(3, 5), nn.Tanh(), Net(lambda _, h: activation(h, c)), nn.Linear(5, 4)
    return backjac.extend(nn.Sequential(*layers).to(device, torch.float64)), x, y


@pytest.mark.parametrize("name", HIDDEN)
def test_a_hidden_slope_is_refused(name, device):
    model, x, y = with_activation(HIDDEN[name], device)
    assert_refused(
        model, F.cross_entropy(model(x), y), UnsupportedError, "Custom.*save_for_backward", ext.DiagHessian()
    )


def test_the_ggn_needs_only_the_slope(device):
    model, x, y = with_activation(HIDDEN["saved"], device)
    expected = diagonals(model, ggn_blocks(model, model(x), lambda z: F.cross_entropy(z, y)))
    assert_same(extracted(model, lambda: F.cross_entropy(model(x), y), ext.DiagGGNExact()), expected)


def by_extension(extension):
    def measure(model, lossfunc, x, y):
        for name, result in extracted(model, lambda: lossfunc(model(x), y), extension).items():
            _ = callable(result) and result(model.get_parameter(name)[None])

    return measure


def by_operator(kind, **options):
    def measure(model, lossfunc, x, y):
        operator = kind(model, lossfunc, (x, y), reduction="sum", **options)
        operator @ x.new_ones(operator.shape[1])

    return measure


def by_optimizer(kind, **options):
    def measure(model, lossfunc, x, y):
        optimizer, before = kind(model, **options), [p.clone() for p in model.parameters()]
        try:
            if kind is optim.HessianFree:
                optimizer.step(lambda: lossfunc(model(x), y))
            else:
                lossfunc(model(x), y).backward()
        finally:
            optimizer.close()
            assert all(map(torch.equal, before, model.parameters()))

    return measure


HESSIANS = {
    **{kind.__name__: by_extension(kind()) for kind in (ext.DiagHessian, ext.BatchDiagHessian, ext.HMP)},
    "DiagHessianMC": by_extension(ext.DiagHessianMC()),
    "subsampled": by_extension(ext.DiagHessianMC(subsampling=[0])),
    "operators.Hessian": by_operator(operators.Hessian),
    "HessianFree": by_optimizer(optim.HessianFree, curvature="hessian"),
    "backjac.hessian": lambda model, lossfunc, x, y: backjac.hessian(lossfunc(model(x), y), model[0].bias),
}
GGNS = {
    **{
        kind.__name__: by_extension(kind()) for kind in (ext.DiagGGNExact, ext.SqrtGGNMC, ext.KFAC, ext.KFRA, ext.GGNMP)
    },
    **{
        f"operators.{kind.__name__}": by_operator(kind)
        for kind in (operators.GGN, operators.Diagonal, operators.Kronecker)
    },
    **{f"optim.{kind.__name__}": by_optimizer(kind) for kind in (optim.KFAC, optim.DiagonalNewton, optim.HessianFree)},
}


@pytest.mark.parametrize("name", HESSIANS)
def test_every_hessian_refuses_a_hidden_slope(name, device):
    model, x, y = with_activation(HIDDEN["saved"], device)
    with pytest.raises(UnsupportedError, match=r"ctx.saved_tensors\[0\]"):
        HESSIANS[name](model, F.cross_entropy, x, y)


def fused_cross_entropy(ctx, logits, y):
    ctx.save_for_backward(logits.softmax(1) - F.one_hot(y, logits.shape[1]))
    return F.cross_entropy(logits, y, reduction="sum")


@pytest.mark.parametrize("name", HESSIANS | GGNS)
def test_a_fused_loss_is_refused_even_as_one_term(name, device):
    model, x, y = plain_mlp(device), randn(device, 6, 3), torch.randint(4, (6,)).to(device)
    nn.init.zeros_(model[2].weight), nn.init.zeros_(model[2].bias)  # the saved gradient has only two values
    fused = function(fused_cross_entropy, by_saved)
    with pytest.raises(UnsupportedError, match="fused loss"):
        (HESSIANS | GGNS)[name](model, lambda z, y: fused(z, y) + z.square().sum(), x, y)


def test_a_fused_loss_is_refused_where_the_model_returns_it_beside_an_output(device):
    def rows(ctx, logits, y):
        ctx.save_for_backward(logits.softmax(1) - F.one_hot(y, logits.shape[1]))
        return F.cross_entropy(logits, y, reduction="none")

    fused = function(rows, lambda ctx, g: by_saved(ctx, g[:, None]))
    x, y = randn(device, 6, 3), torch.randint(4, (6,)).to(device)
    model = backjac.extend(Net(lambda m, x: (fused(z := m.net(x), y), z[:, 0]), net=plain_mlp(device)))
    losses, value = model(x)
    assert_refused(model, losses.sum() + value.square().sum(), UnsupportedError, "fused loss", ext.DiagGGNExact())


def test_a_registered_layer_does_not_cover_a_hidden_slope(device):
    class Sine(nn.Module):
        def forward(self, x):
            return HIDDEN["saved"](x, torch.ones(()))

    @backjac.register(Sine)
    class SineDerivatives(ElementwiseDerivatives):
        def slope(self, x):
            return x.cos()

    model = backjac.extend(plain_mlp(device, activation=Sine))
    assert_refused(model, model(randn(device, 6, 3)).square().sum(), UnsupportedError, "Custom", ext.DiagHessian())


# ---- forwards that keep only what autograd sees, or constants ----


def real_mask(ctx, x, c):
    mask = (x > 0).to(x)
    ctx.slope, ctx.unused = torch.where(x > 0, mask, 0.1) * c, x.exp()
    return x * ctx.slope


def bool_mask(ctx, x, c):
    ctx.slope = x > 0
    return x.relu()


def sign(ctx, x, c):
    ctx.save_for_backward(x.sign())
    return x.abs()


def noise(ctx, x, c):
    ctx.slope = torch.rand(x.shape, generator=torch.Generator().manual_seed(0), dtype=x.dtype).to(x.device)
    return x * ctx.slope


def with_constant(ctx, x, c):
    ctx.save_for_backward(x, 2 * c)
    return c * x.square()


def saved_output(ctx, x, c):
    y = (c * x).exp()
    ctx.save_for_backward(y, c)
    return y


def reversal(ctx, x, strength):
    ctx.slope = -strength
    return x.view_as(x)


def keep_inputs(ctx, inputs, output):
    x, c = inputs
    ctx.save_for_backward(x, inputs[1])
    ctx.slope = c


def by_product(ctx, grad):
    a, b = ctx.saved_tensors
    return grad * a * b, None


def with_scale(ctx, x, scale):
    y = torch.empty_like(x)
    kernel(x, y)
    ctx.scale = scale
    ctx.save_for_backward(x)
    return scale * y


def clipped_straight_through(ctx, grad):
    grad = grad.clone()
    grad[ctx.saved_tensors[0].detach().abs() > 0.5] = 0
    return grad, None


def product(ctx, a, b):
    ctx.save_for_backward(a, b.cos())
    return a * b.cos()


def nested(ctx, grad):
    def forward(ctx, g, x):
        ctx.save_for_backward(g, x)
        return g * x.cos()

    def backward(ctx, u):
        g, x = ctx.saved_tensors
        return u * x.cos(), -u * g * x.sin()

    return function(forward, backward)(grad, ctx.saved_tensors[0]), None


def straight_through(x, y):
    return x + (y - x).detach()


scaled = function(with_scale, lambda ctx, g: (-ctx.scale * g * ctx.saved_tensors[0].sin(), None))
VISIBLE = {  # each with the same in plain operations
    "real mask": (function(real_mask, by_attribute), lambda x, c: c * torch.where(x > 0, x, 0.1 * x)),
    "bool mask": (function(bool_mask, by_attribute), lambda x, c: x.relu()),
    "sign": (function(sign, by_saved), lambda x, c: x.abs()),
    "noise": (function(noise, by_attribute), lambda x, c: noise(types.SimpleNamespace(), x, c)),
    "constant": (function(with_constant, by_product), lambda x, c: c * x.square()),
    "output": (function(saved_output, by_product), lambda x, c: (c * x).exp()),
    "setup_context": (function(lambda x, c: c * x * x / 2, by_product, keep_inputs), lambda x, c: c * x * x / 2),
    "kernel": (lambda x, c: scaled(x, 0.7), lambda x, c: 0.7 * x.cos()),
    "nested": (function(saved_input, nested), lambda x, c: x.sin()),
    "reversal": (
        lambda x, c: function(reversal, by_attribute)(x, 0.3),
        lambda x, c: straight_through(-0.3 * x, x),
    ),
    "straight-through": (
        function(lambda ctx, x, c: x.round(), lambda ctx, g: (g, None)),
        lambda x, c: straight_through(x, x.round()),
    ),
    "clipped straight-through": (
        function(saved_input, clipped_straight_through),
        lambda x, c: straight_through(x.clamp(-0.5, 0.5), x.sin()),
    ),
    "checkpointed": (
        lambda x, c: checkpoint(function(with_constant, by_product), x, c, use_reentrant=False),
        lambda x, c: c * x.square(),
    ),
}


@pytest.mark.parametrize("name", VISIBLE)
def test_a_differentiable_backward_gives_the_hessian(name, device):
    activations = list(VISIBLE[name])
    model, x, y = with_activation(lambda h, c: activations[-1](h, c), device)
    expected = diagonals(model, hessian_blocks(model, F.cross_entropy(model(x), y)))
    activations.pop()
    assert_same(extracted(model, lambda: F.cross_entropy(model(x), y), ext.DiagHessian()), expected)


def test_a_slope_may_be_computed_from_an_input_that_stands_still(device):
    a, b = randn(device, 2, 4).unbind()
    apply = function(product, lambda ctx, g: (g * ctx.saved_tensors[1], None))
    scalar = apply(a.requires_grad_(), b.requires_grad_()).square().sum()
    assert_same(backjac.hessian(scalar, a), torch.diag(2 * b.cos().square()))


# ---- a loss that is linear in the outputs ----

UNREDUCED = {
    "mse_loss": lambda z, y: F.mse_loss(z, y, reduction="none").sum(1),
    "square": lambda z, y: 0.5 * (z - y).square().mean(1),
    "product": lambda z, y: ((error := z - y) * error).sum(1),
    "huber": lambda z, y: F.huber_loss(z, y, reduction="none"),
    "binary": lambda z, y: F.binary_cross_entropy_with_logits(z, y, reduction="none") * y,
    "two tasks": lambda z, y: F.cross_entropy(z[:, :3], y[:, :3], reduction="none") + (z[:, 3] - y[:, 3]) ** 2,
}


@pytest.mark.parametrize("name", UNREDUCED)
def test_the_ggn_of_a_model_that_returns_its_samples_losses(name, device):
    x, y, losses = randn(device, 6, 3), randn(device, 6, 4).sigmoid(), UNREDUCED[name]
    model = Net(lambda m, x: losses(m.net(x), y), net=plain_mlp(device))
    blocks = ggn_blocks(model, model.net(x), lambda z: losses(z, y).mean())
    assert_same(extracted(model, lambda: model(x).mean(), ext.DiagGGNExact()), diagonals(model, blocks))
    product = extracted(model, lambda: model(x).mean(), ext.GGNMP())["net.0.bias"]
    assert_same(product(torch.eye(5).to(x)), blocks["net.0.bias"])
    expected = diagonals(model, hessian_blocks(model, model(x).mean()))
    assert_same(extracted(model, lambda: model(x).mean(), ext.DiagHessian()), expected)


LINEAR = {
    "mean": lambda z, y: z.mean(),
    "l1": lambda z, y: F.l1_loss(z, y),
    "hinge": lambda z, y: (1 - z * y).relu().sum(),
    "custom": lambda z, y: function(sign, by_saved)(z - y, y).sum(),
}


@pytest.mark.parametrize(("loss", "name"), [*(("l1", name) for name in GGNS), *((loss, "KFAC") for loss in LINEAR)])
def test_a_ggn_that_is_zero_is_refused(loss, name, device):
    with pytest.raises(UnsupportedError, match="GGN would be zero.*likelihood="):
        GGNS[name](plain_mlp(device), LINEAR[loss], randn(device, 6, 3), randn(device, 6, 4))


def test_a_penalty_in_every_samples_loss_is_no_squared_error(device):
    model = backjac.extend(Net(lambda m, x: m.net(x).sum(1) + m.net[0].bias.square().sum(), net=plain_mlp(device)))
    assert_refused(model, model(randn(device, 5, 3)).sum(), UnsupportedError, "would be zero", ext.DiagGGNExact())


def test_an_l1_loss_has_a_hessian_and_takes_a_likelihood(device):
    model, x, y = plain_mlp(device, (3, 5, 1)), randn(device, 6, 3), randn(device, 6, 1)
    loss = lambda: F.l1_loss(model(x), y)  # noqa: E731
    assert_same(extracted(model, loss, ext.DiagHessian()), diagonals(model, hessian_blocks(model, loss())))
    assert extracted(model, loss, ext.PCHMP(modify="abs"))["0.bias"](x.new_ones(1, 5)).all()
    optimizer, before = optim.KFAC(model, likelihood=lambda output: Normal(output, 1.0)), loss().item()
    for _ in range(5):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    optimizer.close()
    assert loss() < before


# ---- products after a step ----

MOVES = {
    "fused step": lambda model: torch.optim.Adam(model.parameters(), fused=True).step(),
    "data of a later layer": lambda model: model[2].weight.data.add_(1e-12),
    "signs": lambda model: model[2].weight.data.neg_(),
    "order": lambda model: model[2].weight.data.copy_(model[2].weight.flip(0)),
    "frozen": lambda model: model[4].weight.data.mul_(2),
}


@pytest.mark.parametrize("kind", [ext.GGNMP, ext.HMP, ext.PCHMP])
@pytest.mark.parametrize("move", MOVES)
def test_a_product_is_refused_once_a_parameter_has_moved(kind, move, device):
    model, x = plain_mlp(device, (3, 4, 4, 2)), randn(device, 6, 3)
    model[4].requires_grad_(False)
    product = extracted(model, lambda: model(x).square().sum(), kind())["0.bias"]
    product(x.new_ones(1, 4))
    MOVES[move](model)
    with pytest.raises(ModifiedValueError, match="before the optimizer's step"):
        product(x.new_ones(1, 4))
