import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from backjac.derivatives import check_derivatives, derivatives_of
from backjac.errors import ModifiedValueError, UnsupportedError
from test.derivatives.checks import randn

pytestmark = pytest.mark.filterwarnings("ignore:dropout[23]d")
calls = st.sampled_from(
    [(nn.Dropout, 1), (nn.Dropout, 3), (nn.Dropout1d, 2), (nn.Dropout1d, 3)]
    + [(nn.Dropout2d, 3), (nn.Dropout2d, 4), (nn.Dropout3d, 4), (nn.Dropout3d, 5)]
)
rates = st.sampled_from([0.5, 0.3, 0.0, 1.0])


def make_input(rank, device):
    return randn(*(4, 3, 2, 2, 2)[:rank], device=device)


@given(call=calls, p=rates, inplace=st.booleans(), training=st.booleans())
def test_a_new_call_draws_what_the_module_would(device, call, p, inplace, training):
    layer, x = call[0](p, inplace).train(training), make_input(call[1], device).relu()
    check_derivatives(layer, x)
    torch.manual_seed(1)
    expected, next_draw = layer(x.clone()), torch.rand(3, device=device)
    torch.manual_seed(1)
    torch.testing.assert_close(derivatives_of(layer, x).output, expected, rtol=1e-15, atol=0)
    assert torch.equal(torch.rand(3, device=device), next_draw)


@settings(max_examples=60)
@given(call=calls, p=rates, inplace=st.booleans(), zeros=st.booleans())
def test_a_call_already_made_keeps_its_mask(device, call, p, inplace, zeros):
    leaf = make_input(call[1], device)
    leaf = (leaf.relu() if zeros else leaf).requires_grad_()
    layer, x, u = call[0](p, inplace), leaf.clone(), randn(1, *leaf.shape, device=device)
    output = layer(x)
    d = derivatives_of(layer, x, output=output)
    layer.eval()
    torch.testing.assert_close(d.jac_t_mat_prod(u)[0], torch.autograd.grad(output, leaf, u[0])[0])


def test_without_a_graph_the_output_tells_unless_the_input_is_zero(device):
    x = randn(4, 5, 3, device=device)
    x[..., 0] = 0  # the other entries of each channel still tell
    output = nn.Dropout1d()(x)
    mask = derivatives_of(nn.Dropout1d(), x, output=output).jac_mat_prod(torch.ones_like(x)[None])[0]
    assert torch.equal(mask, 2.0 * (output[..., 1:2] != 0).double().expand_as(x))
    with pytest.raises(UnsupportedError, match="Leave out output="):
        derivatives_of(nn.Dropout(), x, output=nn.Dropout()(x))


def test_a_freed_mask_is_refused(device):
    x = torch.zeros(5, device=device, requires_grad=True)
    output = nn.Dropout()(x)
    output.sum().backward()
    with pytest.raises(ModifiedValueError, match="freed"):
        derivatives_of(nn.Dropout(), x, output=output)


def test_an_output_that_no_longer_fits_the_call_is_refused(device):
    layer, x = nn.Dropout(), randn(40, device=device)
    output = layer(x)
    with pytest.raises(ModifiedValueError, match="changed in place"):
        derivatives_of(layer, x, output=output.clone().add_(1))
    with pytest.raises(ModifiedValueError, match="mode or rate"):
        derivatives_of(layer.eval(), x, output=output)
