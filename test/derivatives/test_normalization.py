import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from backjac.derivatives import BatchNormDerivatives, check_derivatives, derivatives_of
from backjac.errors import CoupledSamplesError
from test.derivatives.checks import assert_right, dims, per_axis, randn, roughened, sizes

flags = st.booleans()
epsilons = st.sampled_from([1e-5, 0.3])
short_shapes = st.lists(st.integers(1, 3), max_size=2)


@given(leading=short_shapes, extra=short_shapes, eps=epsilons, affine=flags, bias=flags)
def test_layer_norm(device, leading, extra, eps, affine, bias):
    assert_right(nn.LayerNorm([*extra, 3], eps, affine, bias), randn(*leading, *extra, 3), device, bool(leading))


@given(leading=short_shapes, extra=short_shapes, eps=st.none() | epsilons, affine=flags)
def test_rms_norm(device, leading, extra, eps, affine):
    assert_right(nn.RMSNorm([*extra, 3], eps, affine), randn(*leading, *extra, 3), device, bool(leading))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_rms_norm_takes_the_default_eps_that_torch_takes(device, dtype):
    layer, x = nn.RMSNorm(3).to(device, dtype), torch.zeros(1, 3, dtype=dtype, device=device, requires_grad=True)
    (expected,) = torch.autograd.grad(layer(x).sum(), x)
    torch.testing.assert_close(derivatives_of(layer, x).jac_t_mat_prod(torch.ones_like(x)[None])[0], expected)


@given(groups=st.integers(1, 3), width=st.integers(1, 2), space=short_shapes, eps=epsilons, affine=flags)
def test_group_norm(device, groups, width, space, eps, affine):
    channels = groups * width
    assert_right(nn.GroupNorm(groups, channels, eps, affine), randn(2, channels, *space), device)


@given(count=dims, eps=epsilons, affine=flags, tracked=flags, training=flags, batched=flags, data=st.data())
def test_instance_norm(device, count, eps, affine, tracked, training, batched, data):
    layer = getattr(nn, f"InstanceNorm{count}d")(2, eps, affine=affine, track_running_stats=tracked).train(training)
    assert_right(layer, randn(*[2] * batched, 2, *data.draw(per_axis(count, 2, 3))), device, batched)


@given(count=st.integers(0, 3), rows=sizes, channels=sizes, eps=epsilons, affine=flags, data=st.data())
def test_batch_norm(device, count, rows, channels, eps, affine, data):
    layer = getattr(nn, f"BatchNorm{max(count, 1)}d")(channels, eps, affine=affine).eval()
    assert_right(layer, randn(rows, channels, *data.draw(per_axis(count, 1, 2))), device)


@pytest.mark.parametrize(
    ("layer", "shape"), [(nn.LayerNorm(128), (3, 400, 128)), (nn.BatchNorm2d(8).eval(), (5, 8, 60, 60))], ids=repr
)
def test_inputs_large_enough_for_fused_kernels_and_chunks(device, layer, shape):
    check_derivatives(roughened(layer).to(device), randn(*shape, device=device))


@pytest.mark.parametrize(
    ("layer", "shape"), [(nn.LayerNorm((2, 3)), (2, 3)), (nn.InstanceNorm1d(2, affine=True), (2, 4))], ids=repr
)
def test_an_unbatched_input_is_one_row(device, layer, shape):
    layer, x, u = roughened(layer).to(device), randn(*shape, device=device), randn(3, *shape, device=device)
    alone, batch = derivatives_of(layer, x), derivatives_of(layer, x[None])
    for name, parameter in layer.named_parameters():
        v = randn(3, *parameter.shape, device=device)
        torch.testing.assert_close(alone.param_jac_mat_prod(name, v), batch.param_jac_mat_prod(name, v)[:, 0])
        torch.testing.assert_close(alone.param_block(name, u).dense(), batch.param_block(name, u[:, None]).dense())


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("layer", [nn.BatchNorm1d(2), nn.BatchNorm1d(2, track_running_stats=False).eval()], ids=repr)
def test_batch_statistics_are_refused(layer, rows):
    x = torch.randn(rows, 2)
    with pytest.raises(CoupledSamplesError, match=r"BatchNorm.*\.eval\(\)"):
        derivatives_of(layer, x)
    with pytest.raises(CoupledSamplesError):
        derivatives_of(layer, x, output=x)
    with pytest.raises(CoupledSamplesError):
        BatchNormDerivatives(layer, x, x).jac_t_mat_prod(x[None])
    assert not layer.num_batches_tracked


def test_products_keep_the_mode_of_the_call():
    layer, x = roughened(nn.InstanceNorm1d(2, track_running_stats=True)), randn(2, 2, 4)
    before, expected = derivatives_of(layer, x), derivatives_of(layer, x).jac_mat_prod(x[None])
    layer.eval()
    assert torch.equal(before.jac_mat_prod(x[None]), expected)


@torch.no_grad()
def test_sums_for_the_bias_that_came_with_the_weights_serve_only_that_stack(device):
    layer = roughened(nn.BatchNorm1d(3)).eval().to(device)
    derivatives = derivatives_of(layer, randn(2, 3, 4, device=device))
    first, second = (randn(1, 2, 3, 4, device=device) for _ in range(2))
    derivatives.weight_block(first)
    torch.testing.assert_close(derivatives.bias_block(second).dense(), second.sum(3))
