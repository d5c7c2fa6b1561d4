"""What scripts written for BackPACK use, beyond the quantities of the other files."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import backjac
from backjac import extensions as ext
from backjac.errors import IndefiniteLossError, UnsupportedError
from test.checks import assert_refused, assert_same, mlp
from test.reference import ggn_blocks, hessian, hessian_blocks, jacobian
from test.zoo import Net


def positive_curvature(model, x, y, modify):
    """By the recursion of the paper: H ← Jᵀ H J + modify(the layer's own second derivatives), from the loss down."""
    values = [x.clone().requires_grad_()]
    for layer in model:
        values.append(layer(values[-1]))
    loss = F.cross_entropy(values[-1], y)
    H, blocks = hessian(loss, values[-1]), {}
    for layer, before, after in reversed(list(zip(model, values, values[1:]))):
        for p in layer.parameters():
            J = jacobian(after, p)
            blocks[p] = J.T @ H @ J
        (gradient,) = torch.autograd.grad(loss, after, retain_graph=True)
        J = jacobian(after, before)
        H = J.T @ H @ J + modify(hessian((after * gradient).sum(), before))
    return blocks


def matrix(product, p):
    return product(torch.eye(p.numel()).to(p).view(-1, *p.shape)).flatten(1)


def test_positive_curvature(device):
    middle = nn.Tanh(), nn.Unflatten(1, (2, 3)), nn.Conv1d(2, 3, 2), nn.Sigmoid(), nn.Flatten(), nn.ReLU()
    model, x, y = mlp(device, *middle)
    with backjac.extract(ext.PCHMP(), ext.PCHMP(savefield="pchmp_abs", modify="abs")):
        F.cross_entropy(model(x), y).backward()
    for name, modify in (("pchmp", torch.relu), ("pchmp_abs", torch.abs)):
        for p, block in positive_curvature(model, x, y, modify).items():
            assert_same(matrix(getattr(p, name), p), block)
    assert not torch.allclose(*(matrix(product, model[0].bias) for product in vars(model[0].bias).values()))


def test_positive_curvature_is_refused_where_it_is_not_defined(device):
    model, x, y = mlp(device, nn.LayerNorm(6))
    assert_refused(model, F.cross_entropy(model(x), y), UnsupportedError, "'0.weight'.*GGNMP", ext.PCHMP())
    model, x, y = mlp(device)
    assert_refused(model, -model(x).square().sum(), IndefiniteLossError, "convex", ext.PCHMP())
    with pytest.raises(ValueError, match="modify"):
        ext.PCHMP(modify="square")


def test_savefield(device):
    model, x, y = mlp(device)
    with backjac.extract(first := ext.HMP(savefield="h"), second := ext.GGNMP("g")):
        F.cross_entropy(model(x), y).backward()
    bias = model[0].bias
    assert list(vars(bias)) == [first.savefield, second.savefield] == ["h", "g"]
    assert_same(matrix(bias.h, bias), hessian_blocks(model, F.cross_entropy(model(x), y))["0.bias"])
    assert_same(matrix(bias.g, bias), ggn_blocks(model, model(x), lambda f: F.cross_entropy(f, y))["0.bias"])
    with pytest.raises(ValueError, match="savefield"):
        ext.HMP("grad")


@pytest.mark.parametrize("extension", [ext.DiagGGNMC, ext.BatchDiagGGNMC, ext.SqrtGGNMC, ext.KFAC, ext.DiagHessianMC])
def test_number_of_draws(extension):
    assert (extension().get_num_mc_samples(), extension(mc_samples=7).get_num_mc_samples()) == (1, 7)


def test_a_module_extension_points_to_register():
    with pytest.raises(UnsupportedError, match=r"Bilinear works without.*backjac\.register"):
        ext.BatchGrad().set_module_extension(nn.Bilinear, object(), overwrite=True)


def test_the_hook_follows_the_backward_pass_and_not_the_order_of_definition(device):
    def forward(m, x):
        for linear, activation in zip(m.linears, m.activations):
            x = activation(linear(x))
        return m.head(x)

    linears, activations = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)]), nn.ModuleList([nn.Tanh(), nn.Identity()])
    model = Net(forward, head=nn.Linear(3, 2), activations=activations, idle=nn.Linear(1, 1), linears=linears)
    loss, seen = backjac.extend(nn.MSELoss()), []
    output = backjac.extend(model.to(device))(torch.randn(4, 3, device=device))
    with backjac.extract(ext.BatchGrad(), extension_hook=seen.append):
        loss(output, torch.zeros_like(output)).backward()
    layers = [activations[1], linears[1], activations[0], activations, linears[0], linears]
    assert seen == [loss, model.head, *layers, model.idle, model]
