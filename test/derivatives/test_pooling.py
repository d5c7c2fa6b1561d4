import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from backjac.derivatives import derivatives_of
from test.derivatives.checks import assert_right, dims, per_axis, randn

flags = st.booleans()


@st.composite
def windows(draw, count):
    """Kernel size, stride and padding: per axis, or one number for all."""
    kernel, stride = draw(per_axis(count, 1, 3)), draw(per_axis(count, 1, 3))
    padding = tuple(draw(st.integers(0, size // 2)) for size in kernel)
    if draw(flags):
        kernel, stride, padding = kernel[0], stride[0], padding[0]
    return kernel, draw(st.sampled_from([stride, None])), padding


def check(layer, space, data, device):
    batched, ties = data.draw(flags), data.draw(flags)
    x = randn(*[2] * batched, data.draw(st.integers(1, 2)), *space)
    assert_right(layer, x.round() if ties else x, device, batched)


@given(count=dims, ceil_mode=flags, data=st.data())
def test_max_pool(device, count, ceil_mode, data):
    dilation = data.draw(per_axis(count, 1, 2))
    layer = getattr(nn, f"MaxPool{count}d")(*data.draw(windows(count)), dilation, ceil_mode=ceil_mode)
    check(layer, data.draw(per_axis(count, 5, 8 - count)), data, device)


@given(count=dims, ceil_mode=flags, count_include_pad=flags, divisor=st.none() | st.integers(1, 5), data=st.data())
def test_average_pool(device, count, ceil_mode, count_include_pad, divisor, data):
    options = (ceil_mode, count_include_pad, divisor) if count > 1 else (ceil_mode, count_include_pad)
    layer = getattr(nn, f"AvgPool{count}d")(*data.draw(windows(count)), *options)
    check(layer, data.draw(per_axis(count, 3, 8 - count)), data, device)


@given(count=dims, kind=st.sampled_from(["Max", "Avg"]), data=st.data())
def test_adaptive_pool(device, count, kind, data):
    size = st.integers(1, 4)
    output_size = data.draw(size if count == 1 else size | st.tuples(*[size | st.none()] * count))
    check(getattr(nn, f"Adaptive{kind}Pool{count}d")(output_size), data.draw(per_axis(count, 1, 5)), data, device)


@given(count=dims, data=st.data())
def test_global_average_pool(device, count, data):
    check(getattr(nn, f"AdaptiveAvgPool{count}d")(1), data.draw(per_axis(count, 1, 3)), data, device)


def test_a_layer_that_also_returns_indices(device):
    x, u = randn(2, 2, 5, 5, device=device), randn(3, 2, 2, 2, 2, device=device)
    with_indices, plain = (derivatives_of(nn.MaxPool2d(2, return_indices=flag), x) for flag in (True, False))
    assert torch.equal(with_indices.jac_t_mat_prod(u), plain.jac_t_mat_prod(u))
