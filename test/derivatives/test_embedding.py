import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from backjac.derivatives import check_derivatives, derivatives_of
from backjac.errors import CoupledSamplesError, UnsupportedError
from test.derivatives.checks import randn, sizes


@given(
    shape=st.lists(sizes, min_size=1, max_size=3),
    rows=st.integers(2, 6),
    width=sizes,
    padding_idx=st.sampled_from([None, 0, 1, -1]),
    sparse=st.booleans(),
    dtype=st.sampled_from([torch.int64, torch.int32]),
)
def test_products(device, shape, rows, width, padding_idx, sparse, dtype):
    layer = nn.Embedding(rows, width, padding_idx, sparse=sparse, device=device)
    check_derivatives(layer, torch.randint(rows, shape, dtype=dtype, device=device))


def test_a_single_index_is_one_sample(device):
    d = derivatives_of(nn.Embedding(3, 2).double().to(device), torch.tensor(1, device=device))
    mat, tables = randn(4, 2, device=device), randn(4, 3, 2, device=device)
    expected = torch.stack([0 * mat, mat, 0 * mat], 1)[:, None]
    torch.testing.assert_close(d.weight_jac_t_mat_prod(mat, sum_batch=False), expected)
    torch.testing.assert_close(d.weight_jac_mat_prod(tables), tables[:, 1])


def test_scaling_by_frequency_has_only_summed_products(device):
    layer = nn.Embedding(4, 2, scale_grad_by_freq=True).double().to(device)
    x, u, v = torch.randint(4, (3, 5), device=device), randn(1, 3, 5, 2, device=device), randn(1, 4, 2, device=device)
    d, (gradient,) = derivatives_of(layer, x), torch.autograd.grad(layer(x), layer.weight, u[0])
    torch.testing.assert_close(d.weight_jac_t_mat_prod(u)[0], gradient)
    torch.testing.assert_close((d.weight_jac_mat_prod(v) * u).sum(), (gradient * v).sum())
    with pytest.raises(CoupledSamplesError, match="scale_grad_by_freq"):
        d.weight_jac_t_mat_prod(u, sum_batch=False)


def test_indices_have_no_derivative():
    d = derivatives_of(nn.Embedding(4, 2), torch.tensor([1]))
    for product, mat in (d.jac_mat_prod, torch.zeros(1, 1)), (d.jac_t_mat_prod, torch.zeros(1, 1, 2)):
        with pytest.raises(UnsupportedError, match="integer indices"):
            product(mat)
