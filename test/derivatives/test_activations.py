import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from backjac.derivatives import derivatives_of
from test.derivatives.checks import assert_matches_jacobian, assert_right, randn, roughened

flags = st.booleans()
shapes = st.lists(st.integers(1, 3), max_size=4)
ACTIVATIONS = {
    "ReLU": st.builds(nn.ReLU, flags),
    "LeakyReLU": st.builds(nn.LeakyReLU, st.floats(0, 2), flags) | st.builds(nn.LeakyReLU, st.just(-0.5)),
    "ELU": st.builds(nn.ELU, st.floats(0.1, 2), flags),
    "SELU": st.builds(nn.SELU, flags),
    "GELU": st.builds(nn.GELU, st.sampled_from(["none", "tanh"])),
    "SiLU": st.builds(nn.SiLU, flags),
    "Mish": st.builds(nn.Mish, flags),
    "Softplus": st.builds(nn.Softplus, st.sampled_from([1.0, 0.5, 2.0, -1.0]), st.sampled_from([20.0, 3.0, 1.0])),
    "Sigmoid": st.builds(nn.Sigmoid),
    "LogSigmoid": st.builds(nn.LogSigmoid),
    "Tanh": st.builds(nn.Tanh),
    "Hardtanh": st.builds(nn.Hardtanh, st.sampled_from([-1.0, -3.0]), st.sampled_from([1.0, 0.0]), flags),
    "ReLU6": st.builds(nn.ReLU6, flags),
    "Hardswish": st.builds(nn.Hardswish, flags),
    "PReLU": st.builds(nn.PReLU),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
@settings(max_examples=6)
@given(data=st.data(), shape=shapes)
def test_activation(device, name, data, shape):
    layer = data.draw(ACTIVATIONS[name])
    assert_right(layer, 3 * randn(*shape), device, batched=bool(shape))
    kinks_and_tails = torch.tensor([-800, -6, -3, -1, 0, 0.5, 1, 3, 6, 20, 40, 800], dtype=torch.float64)
    assert_matches_jacobian(layer, kinks_and_tails.to(device))


@given(shape=st.lists(st.integers(1, 3), min_size=2, max_size=4))
def test_prelu_with_a_slope_per_channel(device, shape):
    assert_right(nn.PReLU(shape[1]), randn(*shape).round(), device)


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@given(kind=st.sampled_from([nn.Softmax, nn.LogSoftmax]), shape=shapes, data=st.data())
def test_softmax(device, kind, shape, data):
    rank = max(1, len(shape))
    dim = data.draw(st.none() | st.integers(-rank, rank - 1))
    assert_right(kind(dim), 3 * randn(*shape), device, batched=dim is not None and dim % rank > 0)


def test_relu_blocks_an_infinite_vector_as_autograd_does(device):
    d = derivatives_of(nn.ReLU(), torch.tensor([-1.0, 1.0], device=device))
    assert d.jac_t_mat_prod(torch.full((1, 2), torch.inf, device=device)).tolist() == [[0, torch.inf]]


def test_a_scalar_input_is_one_row(device):
    d = derivatives_of(roughened(nn.PReLU()).to(device), torch.tensor(-2.0, dtype=torch.float64, device=device))
    u = randn(3, device=device)
    torch.testing.assert_close(d.weight_jac_t_mat_prod(u, sum_batch=False), -2 * u.view(3, 1, 1))
    torch.testing.assert_close(d.weight_jac_mat_prod(u[:, None]), -2 * u)
