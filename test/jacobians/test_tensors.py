import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import backjac
from backjac.errors import BatchError, CoupledSamplesError, ModifiedValueError, UnsupportedError, UnusedInputError
from test import reference
from test.jacobians.checks import assert_close

ALL = [backjac.jacobian, backjac.batch_jacobian, backjac.hessian, backjac.batch_hessian]


def test_batch_jacobian_of_a_square(device):
    x = torch.tensor([[1.0, 2.0], [3.0, 4.0]], device=device, requires_grad=True)
    assert backjac.batch_jacobian(x * x, x).tolist() == [[[2, 0], [0, 4]], [[6, 0], [0, 8]]]


def test_jacobian_of_a_matrix_product_is_the_matrix(randn):
    X, b = randn(5, 3), randn(3, requires_grad=True)
    assert_close(backjac.jacobian(X @ b, b), X)


@pytest.mark.parametrize("function", [backjac.jacobian, backjac.batch_jacobian])
def test_the_identity(function, randn):
    x = randn(1, 3, requires_grad=True)
    assert_close(function(x, x).view(3, 3), torch.eye(3).to(x))


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_an_intermediate_activation_and_a_graph_that_stays_usable(mode, model, x):
    hidden = model[0](x)
    output = model[1:](hidden)
    found = backjac.batch_jacobian(output, hidden, mode=mode)
    assert_close(found, reference.batch_jacobian(output, hidden))
    assert not found.requires_grad
    assert all(p.grad is None for p in model.parameters())
    output.sum().backward()


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_several_inputs_and_coupled_samples(mode, model, x):
    hidden = model[0](x.requires_grad_())
    output = model[1:](hidden - hidden.mean(0))
    inputs = [x, hidden, model[0].weight, x]
    for found, input in zip(backjac.jacobian(output, iter(inputs), mode=mode, chunk_size=5), inputs, strict=True):
        assert_close(found, reference.shaped_jacobian(output, input))
    assert_close(
        backjac.jacobian(output, x, outputs=[7, 0], mode=mode), reference.shaped_jacobian(output.flatten()[[7, 0]], x)
    )
    for function in (backjac.batch_jacobian, backjac.batch_hessian):
        with pytest.raises(CoupledSamplesError):
            function(output, x)


def test_batch_norm_in_training_has_a_jacobian_and_a_hessian(build, randn):
    layer, x = build(nn.BatchNorm1d(2))[0], randn(3, 2, 2, requires_grad=True)
    nn.init.normal_(layer.weight)
    output = layer(x).tanh()
    inputs = [x, layer.weight, layer.bias]
    assert_close(backjac.jacobian(output, inputs), tuple(reference.shaped_jacobian(output, each) for each in inputs))
    expected = reference.shaped_jacobian(reference.shaped_jacobian(output.sum(), x, create_graph=True), x)
    assert_close(backjac.hessian(output.sum(), x), expected)


@pytest.mark.parametrize("mode", ["auto", "forward", "reverse"])
def test_code_that_is_no_network(mode, randn):
    x = randn(3, 3, requires_grad=True)
    parts = torch.linalg.eigvalsh(x @ x.T), torch.fft.fft(x).abs(), x.inverse(), x.sort().values, x.cumprod(1)
    output = torch.cat([part.flatten() for part in parts])
    assert_close(backjac.jacobian(output, x, mode=mode), reference.shaped_jacobian(output, x))


def test_auto_mode_goes_round_an_operation_without_a_second_derivative(randn):
    x = randn(1, 2, requires_grad=True)
    output = F.multi_margin_loss(x * randn(5, 2), torch.arange(5, device=x.device) % 2, p=2, reduction="none")
    assert_close(backjac.jacobian(output, x), reference.shaped_jacobian(output, x))
    with pytest.raises(UnsupportedError):
        backjac.hessian(output.sum(), x)


def test_hessian(model, x):
    inputs = [x.requires_grad_(), model[0].weight, model[2].bias]
    scalar = model(x).square().sum()
    found = backjac.hessian(scalar, inputs)
    for row, first in zip(found, inputs, strict=True):
        for block, second in zip(row, inputs, strict=True):
            assert_close(
                block, reference.shaped_jacobian(reference.shaped_jacobian(scalar, first, create_graph=True), second)
            )
    with torch.no_grad():
        assert_close(backjac.hessian(scalar, x, chunk_size=4), found[0][0])


def test_batch_hessian(model, x):
    output = model(x.requires_grad_())
    expected = reference.batch_jacobian(reference.batch_jacobian(output, x, create_graph=True), x)
    assert_close(backjac.batch_hessian(output, x, chunk_size=2), expected)
    assert_close(backjac.batch_hessian(output[:, 1, 0], x), expected[:, 1, 0])
    assert_close(backjac.batch_hessian(output, x, outputs=[3, 0]), expected.flatten(1, 2)[:, [3, 0]])


def test_the_hessian_of_a_linear_function_is_zero(x):
    x.requires_grad_()
    assert_close(backjac.hessian((2 * x).sum(), x), x.new_zeros(6, 3, 6, 3))
    assert_close(backjac.batch_hessian((2 * x).sum(1), x), x.new_zeros(6, 3, 3))


def test_hessians_through_fused_attention(randn):
    x = randn(2, 1, 3, 2, requires_grad=True)
    with sdpa_kernel(SDPBackend.MATH):
        plain = F.scaled_dot_product_attention(x, x, x, is_causal=True).sum((1, 2, 3))
    expected = reference.batch_jacobian(reference.batch_jacobian(plain, x, create_graph=True), x)
    fused = F.scaled_dot_product_attention(x, x, x, is_causal=True).sum((1, 2, 3))
    assert_close(backjac.batch_hessian(fused, x), expected)
    assert_close(backjac.hessian(fused.sum(), x)[1, :, :, :, 1], expected[1])


def test_the_hessian_through_weight_norm(build, x):
    layer = nn.utils.parametrizations.weight_norm(build(nn.Linear(3, 2))[0])
    g, v = layer.parametrizations.weight.original0, layer.parametrizations.weight.original1
    plain = F.linear(x, g * v / v.norm(dim=1, keepdim=True), layer.bias).tanh().sum()
    expected = reference.shaped_jacobian(reference.shaped_jacobian(plain, v, create_graph=True), v)
    assert_close(backjac.hessian(layer(x).tanh().sum(), v), expected)


@pytest.mark.parametrize("function", ALL)
def test_unused_inputs(function, randn):
    x, other, constant = randn(1, 2, requires_grad=True), randn(1, 2, requires_grad=True), randn(1, 2)
    output = (x * constant).square().sum(1)
    for pair, message in [
        ((output, constant), "input does not require grad"),
        ((output, other), "does not depend on it"),
        ((output.detach(), x), "output does not require grad"),
    ]:
        with pytest.raises(UnusedInputError, match=message):
            function(*pair)
        zeros = function(*pair, allow_unused=True)
        assert_close(zeros, torch.zeros_like(function(output, x)))


@pytest.mark.parametrize("function", ALL)
def test_bad_tensors(function, randn):
    x = randn(1, 2, requires_grad=True)
    output = x.square().sum(1)
    with pytest.raises(UnsupportedError, match="complex"):
        function(output * 1j, x)
    with pytest.raises(UnsupportedError, match="int64"):
        function(output, x.long())
    with pytest.raises(TypeError, match="must be a tensor"):
        function(output, None)
    output.sum().backward()
    with pytest.raises(ModifiedValueError, match="retain_graph"):
        function(output, x)


def test_bad_shapes(x):
    x.requires_grad_()
    with pytest.raises(ValueError, match="4 samples.*has 6"):
        backjac.batch_jacobian(x[:4], x)
    with pytest.raises(BatchError, match="no axis 0"):
        backjac.batch_jacobian(x.sum(), x)
    with pytest.raises(ValueError, match="batch_hessian"):
        backjac.hessian(x.sum(1), x)
    with pytest.raises(ValueError, match="no inputs"):
        backjac.jacobian(x, [])
    with pytest.raises(UnusedInputError, match="Input 1"):
        backjac.jacobian(x.sum(), [x, x.clone()])


def test_empty_tensors(randn):
    x = randn(2, 0, requires_grad=True)
    assert backjac.jacobian(x.sum(1), x).shape == (2, 2, 0)
    assert backjac.batch_jacobian(x.sum(1), x).shape == (2, 0)


def test_the_hessian_by_a_sparse_input_is_dense(randn):
    x, weight = randn(4, 3), randn(3, 2)
    expected = torch.autograd.functional.hessian(lambda x: (x @ weight).pow(3).sum(), x)
    sparse = x.to_sparse().requires_grad_()
    assert_close(backjac.hessian((sparse @ weight).pow(3).sum(), sparse), expected)
