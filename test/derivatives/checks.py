"""What the tests of all layer families share."""

import copy

import torch
from hypothesis import strategies as st

from backjac.derivatives import check_derivatives, derivatives_of

sizes = st.integers(1, 4)
dims = st.integers(1, 3)


def per_axis(count, low, high):
    return st.tuples(*[st.integers(low, high)] * count)


def randn(*shape, device="cpu"):
    return torch.randn(shape, dtype=torch.float64, device=device)


def roughened(layer):
    """The layer in float64, with its parameters and statistics off the values that hide mistakes."""
    layer = layer.double()
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.normal_()
        if getattr(layer, "running_mean", None) is not None:
            layer.running_mean.normal_()
            layer.running_var.uniform_(0.5, 2.0)
    return layer


def channels_last(stack, axis=2):
    """The same values, with ``axis`` the fastest in memory."""
    return stack.movedim(axis, -1).contiguous().movedim(-1, axis)


def assert_matches_jacobian(layer, x):
    """Both input products against the whole Jacobian, for stacks in every layout. Rows need not be independent."""
    jacobian = torch.autograd.functional.jacobian(lambda x: copy.deepcopy(layer)(x.clone()), x, vectorize=False)
    d = derivatives_of(layer, x)
    jacobian = jacobian.reshape(d.output.numel(), x.numel())
    directions = (d.jac_mat_prod, x, d.output, jacobian.T), (d.jac_t_mat_prod, d.output, x, jacobian)
    for product, source, target, matrix in directions:
        stack = randn(2, *source.shape, device=x.device)
        expanded = stack[(slice(0, 1),) * stack.dim()].expand_as(stack)
        for mat in [expanded, stack[:1], *(channels_last(stack, axis) for axis in range(stack.dim()))]:
            with torch.no_grad():
                expected = (mat.reshape(len(mat), -1) @ matrix).reshape(len(mat), *target.shape)
                torch.testing.assert_close(product(mat), expected, rtol=1e-9, atol=1e-10)


def assert_right(layer, x, device, batched=True):
    layer, x = roughened(layer).to(device), x.to(device)
    if batched:
        check_derivatives(layer, x)
    assert_matches_jacobian(layer, x)
