from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from backjac.derivatives import derivatives_of
from backjac.derivatives.linear import LinearDerivatives
from test.derivatives.checks import assert_right, randn, sizes


@given(leading=st.lists(sizes, min_size=1, max_size=3), inputs=sizes, outputs=sizes, bias=st.booleans())
def test_products(device, leading, inputs, outputs, bias):
    assert_right(nn.Linear(inputs, outputs, bias), randn(*leading, inputs), device)


def test_an_unbatched_input_is_one_sample(device):
    layer, x, mat = nn.Linear(3, 2).double().to(device), randn(3, device=device), randn(4, 2, device=device)
    assert_right(layer, x, device, batched=False)
    d = derivatives_of(layer, x)
    torch.testing.assert_close(d.weight_jac_t_mat_prod(mat, sum_batch=False), (mat[:, :, None] * x)[:, None])
    torch.testing.assert_close(d.bias_jac_t_mat_prod(mat, sum_batch=False), mat[:, None])
    torch.testing.assert_close(d.weight_jac_mat_prod(layer.weight[None])[0] + layer.bias, layer(x))
    torch.testing.assert_close(d.bias_jac_mat_prod(mat), mat)


def test_placeholders_and_mixed_precision(device):
    weight, x = torch.randn(3, 2, device=device).T, torch.randn(5, 3, device=device).bfloat16()
    placeholder = x.new_full((), torch.nan)
    d = LinearDerivatives(SimpleNamespace(weight=weight, bias=placeholder.expand(2)), x, placeholder.expand(5, 2))
    mat = torch.randn(1, 5, 2, device=device).bfloat16()
    torch.testing.assert_close(d.jac_t_mat_prod(mat), mat.float() @ weight)
    torch.testing.assert_close(d.weight_block(mat).total(), mat.float().mT @ x.float())
    torch.testing.assert_close(d.bias_block(mat).total(), mat.float().sum(1))


def test_no_rows(device):
    d = derivatives_of(nn.Linear(3, 2, device=device), torch.zeros(0, 3, device=device))
    assert d.weight_jac_mat_prod(torch.ones(4, 2, 3, device=device)).shape == (4, 0, 2)
    assert d.weight_jac_t_mat_prod(torch.ones(4, 0, 2, device=device)).eq(0).all()


def test_a_missing_bias_is_named():
    with pytest.raises(ValueError, match="no bias"):
        derivatives_of(nn.Linear(3, 2, bias=False), torch.zeros(1, 3)).bias_block(torch.zeros(1, 1, 2))


def test_a_factor_is_shared_only_by_the_blocks_of_one_stack(device):
    derivatives = derivatives_of(nn.Linear(3, 2).double().to(device), randn(5, 3, device=device))
    for name, mat in zip(("weight", "bias"), randn(2, 1, 5, 2, device=device)):
        (product,) = derivatives.param_block(name, mat).kronecker("expand", 100).products.values()
        torch.testing.assert_close(product.factors[0], mat[0].T @ mat[0])
