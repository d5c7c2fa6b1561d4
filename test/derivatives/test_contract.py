"""What holds for every class: devices, dtypes, layouts, differentiability, and how little each reads."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from backjac import derivatives
from backjac.derivatives import derivatives_of
from backjac.derivatives._stacks import arranged
from test.derivatives.checks import channels_last, randn, roughened

SHAPE = (2, 4, 3, 3)
READ_OUTPUT = [nn.ReLU(), nn.Sigmoid(), nn.Tanh(), nn.Softmax(1), nn.LogSoftmax(1)]
READ_INPUT = [
    *(kind() for kind in (nn.LeakyReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Softplus, nn.LogSigmoid)),
    *(nn.Hardtanh(), nn.Hardswish(), nn.PReLU(4), nn.MaxPool2d(3, 2, 1), nn.AdaptiveMaxPool2d(2)),
    *(nn.BatchNorm2d(4), nn.LayerNorm(3), nn.RMSNorm(3), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4, affine=True)),
]
READ_SHAPES = [
    *(nn.AvgPool2d(2, 1), nn.AdaptiveAvgPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Identity(), nn.Dropout()),
    *(kind(1) for kind in (nn.ZeroPad2d, nn.ReflectionPad2d, nn.ReplicationPad2d, nn.CircularPad2d)),
]
every_layer = pytest.mark.parametrize("layer", READ_OUTPUT + READ_INPUT + READ_SHAPES, ids=lambda m: type(m).__name__)


def fresh(layer, *where):
    return roughened(copy.deepcopy(layer)).eval().to(*where)


def products(d, layer, count=2):
    """Every product, of stacks that are the same at each call and exact in bfloat16."""

    def stack(like):
        values = torch.arange(count * like.numel(), device=like.device) * 7 % 11 - 4
        return values.to(like.dtype).view(count, *like.shape)

    results = [d.jac_mat_prod(stack(d.input)), d.jac_t_mat_prod(stack(d.output))]
    for name, parameter in layer.named_parameters():
        results.append(d.param_jac_mat_prod(name, stack(parameter)))
        results += [d.param_jac_t_mat_prod(name, stack(d.output), sum_batch) for sum_batch in (True, False)]
    return results


@every_layer
@pytest.mark.parametrize("grad_mode", [False, True])
@pytest.mark.parametrize("count", [1, 2])
def test_meta_device(layer, grad_mode, count):
    on_meta, on_cpu = fresh(layer, "meta"), fresh(layer, "cpu")
    with torch.set_grad_enabled(grad_mode):
        actual = products(derivatives_of(on_meta, randn(*SHAPE, device="meta")), on_meta, count)
        expected = products(derivatives_of(on_cpu, randn(*SHAPE)), on_cpu, count)
    assert [(t.shape, t.dtype, t.device.type) for t in actual] == [(t.shape, t.dtype, "meta") for t in expected]


@every_layer
def test_bfloat16(device, layer):
    narrow, x = fresh(layer, device, torch.bfloat16), randn(*SHAPE, device=device).bfloat16()
    wide = copy.deepcopy(narrow).double()
    exact = products(derivatives_of(wide, x.double()), wide)
    for actual, expected in zip(products(derivatives_of(narrow, x), narrow), exact):
        assert actual.dtype == torch.bfloat16
        assert (actual - expected).norm() <= 0.02 * expected.norm()


def test_sums_of_a_bfloat16_stack_reach_a_float32_parameter_unrounded(device):
    d = derivatives_of(nn.BatchNorm1d(1).eval().to(device), torch.zeros(1, 1, 1001, device=device))
    assert d.bias_jac_t_mat_prod(torch.ones(1, 1, 1, 1001, dtype=torch.bfloat16, device=device)).item() == 1001


@every_layer
def test_channels_last_stacks_stay_so(device, layer):
    d = derivatives_of(fresh(layer, device, torch.float32), torch.randn(SHAPE, device=device))
    for product, like in (d.jac_mat_prod, d.input), (d.jac_t_mat_prod, d.output):
        mat = torch.randn(2, *like.shape, device=device)
        result = product(channels_last(mat))
        assert result.movedim(2, -1).is_contiguous()
        torch.testing.assert_close(result, product(mat))


@pytest.mark.parametrize("shape", [(2, 3, 5), (1, 9, 4, 5), (2, 17, 2, 3, 4), (2, 1, 3, 3), (0, 2, 3, 3)])
def test_saved_tensors_keep_their_values_and_gradients_in_a_new_layout(device, shape):
    x, weights = torch.randn(shape, device=device, requires_grad=True), torch.randn(shape, device=device)
    moved = arranged(x, (0, *range(2, len(shape)), 1))
    assert torch.equal(moved, x) and moved.movedim(1, -1).is_contiguous()
    assert torch.equal(torch.autograd.grad(moved, x, weights)[0], weights)


@every_layer
def test_an_empty_stack_gives_an_empty_stack(device, layer):
    layer = fresh(layer, device)
    d = derivatives_of(layer, randn(*SHAPE, device=device))
    assert [t.shape for t in products(d, layer, 0)] == [(0, *t.shape[1:]) for t in products(d, layer)]


@every_layer
def test_products_are_differentiable(device, layer):
    layer, x = fresh(layer, device), randn(*SHAPE, device=device).requires_grad_()

    def bound(x, u, v, *parameters):  # gradcheck moves the layer's parameters in place
        d = derivatives_of(layer, x)
        with torch.no_grad():
            products(d, layer)  # what this caches has no graph, and must not be used below
        return d.jac_t_mat_prod(u), d.jac_mat_prod(v), *products(d, layer)[2:]

    u, v = (randn(1, *like.shape, device=device).requires_grad_() for like in (layer(x), x))
    assert torch.autograd.gradcheck(bound, (x, u, v, *layer.parameters()), fast_mode=True, nondet_tol=1e-12)


def test_one_object_serves_several_backward_passes(device):
    x = randn(2, 3, device=device).requires_grad_()
    d = derivatives_of(nn.GELU(), x)
    first, second = (torch.autograd.grad(d.jac_mat_prod(torch.ones_like(x)[None]).sum(), x) for _ in range(2))
    torch.testing.assert_close(first, second)


def placeholder(like):
    return like.new_full((), torch.nan).expand_as(like)


@every_layer
def test_a_class_needs_only_what_autograd_saves(device, layer):
    reads_input, reads_output = layer in READ_INPUT, layer in READ_OUTPUT
    layer = fresh(layer, device)
    d = derivatives_of(layer, randn(*SHAPE, device=device))
    attributes = SimpleNamespace(**vars(layer), **dict(layer.named_parameters()), **dict(layer.named_buffers()))
    saved = d.input if reads_input else placeholder(d.input), d.output if reads_output else placeholder(d.output)
    torch.testing.assert_close(products(type(d)(attributes, *saved), layer), products(d, layer))


def test_max_pooling_takes_saved_indices(device):
    layer, x = nn.MaxPool2d(2, 1, return_indices=True), randn(*SHAPE, device=device)
    output, indices = layer(x)
    d = derivatives.MaxPoolDerivatives(SimpleNamespace(indices=indices), placeholder(x), placeholder(output))
    torch.testing.assert_close(products(d, layer), products(derivatives_of(layer, x), layer))


@pytest.mark.parametrize("count", [1, 2])
def test_layer_norm_takes_saved_statistics_in_place_of_eps(device, count):
    layer, x = fresh(nn.LayerNorm(3, eps=0.3), device), randn(*SHAPE, device=device).requires_grad_()
    output, mean, scale = torch.native_layer_norm(x.detach(), (3,), layer.weight, layer.bias, layer.eps)
    saved = SimpleNamespace(normalized_shape=(3,), mean=mean, inverse_deviation=scale, **dict(layer.named_parameters()))
    pair = derivatives.LayerNormDerivatives(saved, x, placeholder(output)), derivatives_of(layer, x)
    with torch.no_grad():
        torch.testing.assert_close(*(products(d, layer, count) for d in pair))
    scalars = [sum(t.square().sum() for t in products(d, layer, count)) for d in pair]
    torch.testing.assert_close(*((scalar, torch.autograd.grad(scalar, x)) for scalar in scalars))
