"""create_graph=True, against finite differences."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import backjac
from backjac.errors import UnsupportedError
from test import reference
from test.jacobians.checks import assert_close
from test.zoo import Net
from test.zoo.graphs import Cube, OpaqueCube


def attention(x):
    return F.scaled_dot_product_attention(*(x[:, None],) * 3, is_causal=True)[:, 0]


LAYERS = {  # each [N, 2, 3] -> [N, 2, 3]
    "linear": lambda: nn.Linear(3, 3),
    "conv": lambda: nn.Conv1d(2, 2, 3, padding=1, padding_mode="reflect"),
    "layer_norm": lambda: nn.LayerNorm(3),
    "group_norm": lambda: nn.GroupNorm(1, 2),
    "instance_norm": lambda: nn.InstanceNorm1d(2, affine=True),
    "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)),
    "attention": lambda: Net(lambda m, x: attention(m.project(x)), project=nn.Linear(3, 3)),
}

FUNCTIONS = {
    "reverse": lambda f, x, v, **options: backjac.input_jacobian(f, x, mode="reverse", chunk_size=1, **options),
    "forward": lambda f, x, v, **options: backjac.input_jacobian(f, x, mode="forward", **options),
    "param_jacobian": lambda f, x, v, **options: tuple(backjac.param_jacobian(f, x, chunk_size=1, **options).values()),
    "jvp": lambda f, x, v, **options: backjac.jvp(f, x, v, **options),
    "vjp": lambda f, x, v, **options: backjac.vjp(f, x, v[:, 0, :1], outputs=[1], **options),
    "ntk": lambda f, x, v, **options: backjac.ntk(f, x, tile_size=2, **options),
    "ntk_trace": lambda f, x, v, **options: backjac.ntk(f, x, v, kind="trace", **options),
    "jacobian": lambda f, x, v, **options: backjac.jacobian(f(x), x, **options),
    "batch_jacobian": lambda f, x, v, **options: backjac.batch_jacobian(f(x), x, **options),
    "hessian": lambda f, x, v, **options: backjac.hessian(f(x).sum(), x, **options),
    "batch_hessian": lambda f, x, v, **options: backjac.batch_hessian(f(x), x, **options),
}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_gradcheck(function, layer, build, randn):
    model = build(LAYERS[layer](), nn.Tanh(), nn.Flatten(), nn.Linear(6, 2))
    x, v = randn(4, 2, 3, requires_grad=True), randn(4, 2, 3, requires_grad=True)

    def weighted_sum(x, v, *parameters):  # gradcheck moves the parameters in place
        results = FUNCTIONS[function](model, x, v, create_graph=True)
        flat = torch.cat([result.flatten() for result in (results if isinstance(results, tuple) else [results])])
        return flat @ torch.arange(len(flat)).to(flat).cos()

    assert torch.autograd.gradcheck(weighted_sum, (x, v, *model.parameters()), fast_mode=True)


WIDE = {  # each [N, 32, 4] -> [N, 128], with so few positions that the kernel is found from pairs of them
    "sequence": lambda: Net(lambda m, x: m.a(x.view(-1, 2, 64)).flatten(1), a=nn.Linear(64, 64)),
    "convolution": lambda: nn.Sequential(nn.Conv1d(32, 64, 3), nn.Flatten()),
    "tied": lambda: Net(lambda m, x: m.a(x.flatten(1)).tanh() @ m.a.weight, a=nn.Linear(128, 64)),
}


@pytest.mark.parametrize("layer", WIDE)
def test_the_kernel_of_wide_layers(layer, build, randn):
    model, x = build(WIDE[layer](), nn.Tanh(), nn.Linear(128, 2)), randn(4, 32, 4, requires_grad=True)
    parameters = list(model.parameters())
    jacobian = reference.jacobian(model(x), parameters, create_graph=True)
    found, expected = (
        torch.autograd.grad(kernel.square().sum(), [x, *parameters], materialize_grads=True)
        for kernel in (backjac.ntk(model, x, create_graph=True), jacobian @ jacobian.T)
    )
    assert_close(found, expected)


def test_a_result_differentiates_through_the_history_of_x(model, randn):
    z = randn(2, 3, requires_grad=True)
    x = z.sin()
    with torch.no_grad():
        found = backjac.input_jacobian(model, x, create_graph=True)
    expected = reference.batch_jacobian(model(x), x, create_graph=True)
    assert_close(backjac.jacobian(found, z), reference.shaped_jacobian(expected, z))


def test_a_differentiable_custom_function(x):
    assert_close(backjac.batch_hessian(Cube.apply(x.requires_grad_()).sum(1), x), (6 * x.detach()).diag_embed())


def test_auto_mode_goes_round_a_backward_without_a_derivative(model, x):
    def opaque(x):
        return OpaqueCube.apply(model(x))

    assert_close(backjac.input_jacobian(opaque, x), reference.input_jacobian(opaque, x))
    with pytest.raises(UnsupportedError, match='mode="reverse"'):
        backjac.input_jacobian(opaque, x, mode="forward")


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_backward_without_a_derivative_is_not_taken_for_a_constant(function, build, randn):
    model = build(nn.Flatten(), nn.Linear(6, 2), Net(lambda _, x: OpaqueCube.apply(x)))
    x = randn(4, 2, 3, requires_grad=True)
    with pytest.raises(UnsupportedError, match="OpaqueCube.*once_differentiable"):
        FUNCTIONS[function](model, x, x, create_graph="hessian" not in function)
