import copy
from types import SimpleNamespace

import pytest
import torch
from hypothesis import assume, example, given
from hypothesis import strategies as st
from torch import nn

from backjac.derivatives import check_derivatives, derivatives_of
from backjac.derivatives.convolution import convolution_method
from test.derivatives.checks import assert_matches_jacobian, channels_last, dims, per_axis, randn

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
methods = pytest.mark.parametrize("method", ["unfold", "grouped"])
small = st.integers(1, 3)


def common_options(draw, count):
    groups = draw(small)
    return {
        "in_channels": groups * draw(small),
        "out_channels": groups * draw(small),
        "kernel_size": draw(per_axis(count, 1, 4 if count < 3 else 2)),
        "stride": draw(per_axis(count, 1, 3)),
        "padding": draw(per_axis(count, 0, 2)),
        "dilation": draw(per_axis(count, 1, 3)),
        "groups": groups,
        "bias": draw(st.booleans()),
    }


def images(draw, options, size):
    x = randn(draw(small), options["in_channels"], *size)
    return channels_last(x, 1) if draw(st.booleans()) else x


@st.composite
def convolutions(draw):
    options = common_options(draw, count := draw(dims))
    options["padding_mode"] = draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"]))
    options["padding"] = draw(st.sampled_from([options["padding"], "same", "valid"]))
    if options["padding"] == "same":
        options["stride"] = 1
    axes = zip(options["kernel_size"], options["dilation"], draw(per_axis(count, 0, 3)))
    size = [max(3, dilation * (kernel - 1) + 1) + more for kernel, dilation, more in axes]
    return getattr(nn, f"Conv{count}d")(**options), images(draw, options, size)


@st.composite
def transposed_convolutions(draw):
    options = common_options(draw, count := draw(dims))
    limits = map(max, options["stride"], options["dilation"])
    options["output_padding"] = tuple(draw(st.integers(0, limit - 1)) for limit in limits)
    size = draw(per_axis(count, 1, 4))
    axes = zip(size, *(options[name] for name in ("stride", "padding", "dilation", "kernel_size")))
    assume(all((n - 1) * stride + dilation * (k - 1) >= 2 * padding for n, stride, padding, dilation, k in axes))
    return getattr(nn, f"ConvTranspose{count}d")(**options), images(draw, options, size)


def all_products(d, seed=0):
    generator = torch.Generator().manual_seed(seed)

    def stack(like):
        return torch.randn(2, *like.shape, generator=generator).to(d.input)

    u = stack(d.output)
    products = [d.jac_mat_prod(stack(d.input)), d.jac_t_mat_prod(u), d.weight_jac_mat_prod(stack(d.module.weight))]
    products += [d.weight_jac_t_mat_prod(u), d.weight_jac_t_mat_prod(u, sum_batch=False)]
    if d.module.bias is not None:
        products += [d.bias_jac_mat_prod(stack(d.module.bias)), d.bias_jac_t_mat_prod(u, sum_batch=False)]
    return products


def assert_right(layer, x, method, device):
    """In float64 against autograd, and in float32, which takes other kernels, against that."""
    layer, x = copy.deepcopy(layer).to(device), x.to(device)
    with convolution_method(method), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        check_derivatives(layer, x)
        single = all_products(derivatives_of(layer, x.float()))
        double = all_products(derivatives_of(layer.double(), x))
    torch.testing.assert_close(single, [product.float() for product in double], rtol=1e-4, atol=1e-4)


@methods
@given(case=convolutions())
@example(case=(nn.Conv2d(2, 3, (2, 4), padding="same"), randn(2, 2, 4, 5)))
@example(case=(nn.Conv2d(16, 24, 3, 2, 1), randn(2, 16, 6, 7)))
@example(case=(nn.Conv2d(3, 32, 5), randn(2, 3, 9, 8)))
def test_convolution(device, method, case):
    assert_right(*case, method, device)


@methods
@given(case=transposed_convolutions())
@example(case=(nn.ConvTranspose1d(2, 3, 2, padding=1, output_padding=2, dilation=3), randn(2, 2, 4)))
@example(case=(nn.ConvTranspose2d(32, 1, 4, 2, 1), randn(2, 32, 3, 4)))
def test_transposed_convolution(device, method, case):
    assert_right(*case, method, device)


@pytest.mark.parametrize("size", [(7, 9), (8, 9), (8, 10)])
def test_output_size(device, size):
    layer = nn.ConvTranspose2d(2, 3, 3, stride=2, device=device)
    check_derivatives(layer, randn(2, 2, 3, 4, device=device), output_size=size)


@pytest.mark.parametrize(
    "layer", [nn.Conv2d(2, 4, 2, 1, 1, groups=2, padding_mode="reflect"), nn.ConvTranspose2d(2, 3, 2, 2)]
)
def test_an_unbatched_input_is_one_sample(device, layer):
    layer, x = layer.double().to(device), randn(2, 3, 4, device=device)
    assert_matches_jacobian(layer, x)
    assert_matches_jacobian(layer, x[None])
    for unbatched, batched in zip(*(all_products(derivatives_of(layer, each)) for each in (x, x[None]))):
        torch.testing.assert_close(unbatched.squeeze(1), batched.squeeze(1))


@methods
@pytest.mark.parametrize("layer", [nn.Conv2d(2, 4, 2, 2, 1), nn.ConvTranspose2d(2, 4, 3, 2, 1, 1)])
def test_bound_to_a_node_to_the_meta_device_and_to_no_rows(layer, method):
    d = derivatives_of(layer, x := torch.randn(3, 2, 4, 4))
    names = "weight", "bias", "stride", "padding", "dilation", "groups", "padding_mode"
    module = SimpleNamespace(**{name: getattr(layer, name) for name in names})
    with convolution_method(method):
        expected = all_products(d)
        torch.testing.assert_close(all_products(type(d)(module, x, x.new_empty(()).expand_as(d.output))), expected)
        on_meta = all_products(derivatives_of(copy.deepcopy(layer).to("meta"), x.to("meta")))
        assert [product.shape for product in on_meta] == [product.shape for product in expected]
        assert not any(product.any() for product in all_products(derivatives_of(layer, x[:0])))


def test_the_method_can_be_inspected_and_overridden():
    d = derivatives_of(nn.Conv2d(64, 96, 3), torch.zeros(1, 64, 6, 6))
    assert d.weight_method == "unfold"
    with convolution_method("grouped"):
        assert d.weight_method == d.weight_block(d.output[None]).method == "grouped"
    assert d.weight_method == "unfold"
    d.weight_method = "grouped"
    assert d.weight_method == "grouped"
    wide = derivatives_of(nn.Conv2d(32, 32, 3), torch.zeros(1, 32, 32, 32))
    assert (wide.weight_method, wide.weight_block(wide.output.expand(9, -1, -1, -1, -1)).method) == (
        "grouped",
        "unfold",
    )
    assert derivatives_of(nn.Conv2d(4, 4, 3, groups=4), torch.zeros(1, 4, 5, 5)).weight_method == "grouped"
    with pytest.raises(ValueError, match="must be one of"):
        d.weight_method = "fft"
