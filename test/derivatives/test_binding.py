import copy

import pytest
import torch
from torch import nn

from backjac.derivatives import (
    ConvDerivatives,
    Derivatives,
    LayerNormDerivatives,
    ReLUDerivatives,
    derivatives_of,
    register,
)
from backjac.derivatives.registry import RULES
from backjac.errors import ModifiedValueError, UnsupportedError
from backjac.operators import GGN
from test.derivatives.checks import randn
from test.reference.derivatives import jacobian as reference_jacobian


def test_an_in_place_layer_leaves_the_input_alone_and_survives_its_later_call():
    layer, x = nn.SiLU(inplace=True), randn(2, 3)
    original = x.clone()
    d = derivatives_of(layer, x)
    assert torch.equal(x, original)
    layer(x)
    assert torch.equal(d.jac_mat_prod(x[None]), derivatives_of(nn.SiLU(), original).jac_mat_prod(x[None]))


def test_an_overwritten_input_is_refused_only_where_it_is_needed():
    x = torch.tensor([-1.0, 2.0])
    relu, silu = nn.ReLU(inplace=True), nn.SiLU(inplace=True)
    assert derivatives_of(relu, x, output=relu(x)).jac_mat_prod(torch.ones(1, 2)).tolist() == [[0, 1]]
    with pytest.raises(ModifiedValueError, match="SiLU ran in place"):
        derivatives_of(silu, x, output=silu(x))


def test_running_statistics_stay_and_hooks_do_not_run():
    layer, calls = nn.InstanceNorm1d(2, track_running_stats=True), []
    layer.register_forward_hook(lambda *args: calls.append(args))
    mean, state = layer.running_mean, copy.deepcopy(layer.state_dict())
    derivatives_of(layer, torch.randn(3, 2, 4))
    torch.testing.assert_close(layer.state_dict(), state, rtol=0, atol=0)
    assert layer.running_mean is mean and not calls


def test_a_subclass_inherits_the_rule_only_with_the_forward():
    class Named(nn.ReLU):
        pass

    class Doubled(nn.ReLU):
        def forward(self, x):
            return 2 * super().forward(x)

    patched = nn.ReLU()
    patched.forward = torch.sin
    assert isinstance(derivatives_of(Named(), randn(2)), ReLUDerivatives)
    for layer in Doubled(), patched, nn.Sequential(), nn.Module():
        with pytest.raises(UnsupportedError, match=rf"register\({type(layer).__name__}\)"):
            derivatives_of(layer, randn(2))


@pytest.mark.parametrize(
    ("base", "rule", "sizes"), [(nn.LayerNorm, LayerNormDerivatives, (4,)), (nn.Conv1d, ConvDerivatives, (3, 2, 2))]
)
def test_a_product_that_a_subclass_overrides_is_used_beside_the_others(base, rule, sizes, monkeypatch):
    class Biased(base):
        def forward(self, x):
            return super().forward(x) + (self.bias if base is nn.LayerNorm else self.bias[:, None])

    class BiasedDerivatives(rule):
        def bias_jac_mat_prod(self, mat):
            return 2 * super().bias_jac_mat_prod(mat)

        def bias_jac_t_mat_prod(self, mat, sum_batch=True):
            return 2 * super().bias_jac_t_mat_prod(mat, sum_batch)

    monkeypatch.setitem(RULES, Biased, BiasedDerivatives)
    model, x = nn.Sequential(nn.Linear(4, 4), Biased(*sizes)).double(), randn(2, 3, 4)
    ggn = GGN(model, lambda f, _: f.square().sum() / 2, (x, x))
    jacobian = reference_jacobian(model(x), model)
    torch.testing.assert_close(ggn @ jacobian[0], jacobian.T @ (jacobian @ jacobian[0]))


def test_bad_arguments_are_refused(monkeypatch):
    with pytest.raises(UnsupportedError, match="complex"):
        derivatives_of(nn.Tanh(), torch.randn(2, dtype=torch.complex64))
    with pytest.raises(TypeError, match="a layer and a tensor"):
        derivatives_of(nn.Tanh, randn(2))
    with pytest.raises(TypeError, match="subclasses of nn.Module"):
        register(nn.Tanh())
    with pytest.raises(TypeError, match="must be a subclass"):
        register(nn.Tanh)(object)
    monkeypatch.setitem(RULES, nn.GRU, Derivatives)
    with pytest.raises(UnsupportedError, match="returned a tuple"):
        derivatives_of(nn.GRU(2, 2), torch.randn(3, 2))


@pytest.mark.parametrize(
    ("product", "expected"),
    [("jac_mat_prod", "2, 3"), ("jac_t_mat_prod", "2, 3"), ("weight_jac_mat_prod", "3,")]
    + [("weight_jac_t_mat_prod", "2, 3"), ("bias_jac_mat_prod", "3,"), ("bias_jac_t_mat_prod", "2, 3")],
)
def test_a_wrong_shape_is_reported_with_the_right_one(product, expected):
    with pytest.raises(ValueError, match=rf"\({expected}\).*\(4, 5\)"):
        getattr(derivatives_of(nn.LayerNorm(3), torch.randn(2, 3)), product)(torch.randn(4, 5))


def test_products_for_absent_parameters_are_refused():
    d = derivatives_of(nn.LayerNorm(3, bias=False), torch.randn(2, 3))
    for product, mat in (d.bias_jac_mat_prod, torch.randn(1, 3)), (d.bias_jac_t_mat_prod, torch.randn(1, 2, 3)):
        with pytest.raises(ValueError, match="no bias"):
            product(mat)


@pytest.mark.parametrize("product", ["jac_mat_prod", "jac_t_mat_prod", "weight_jac_mat_prod", "bias_jac_mat_prod"])
def test_a_missing_rule_is_named(product):
    with pytest.raises(UnsupportedError, match=f"no rule for {product}"):
        getattr(Derivatives(nn.LayerNorm(3), randn(3), randn(3)), product)(randn(1, 3))


def test_a_weight_that_changes_at_each_reading_is_refused():
    layer, x = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 2)), torch.randn(4, 3)
    with pytest.raises(UnsupportedError, match="spectral_norm"):
        derivatives_of(layer, x)
    d = derivatives_of(layer.eval(), x)
    torch.testing.assert_close(d.jac_mat_prod(x[None])[0], layer(x) - layer.bias)


@pytest.mark.parametrize("changed", ["input", "weight"])
def test_products_are_refused_once_their_call_is_out_of_date(changed, device):
    layer, x = nn.LayerNorm(3).to(device), torch.randn(4, 3).to(device)
    derivatives = derivatives_of(layer, x)
    derivatives.jac_t_mat_prod(x[None])
    (x if changed == "input" else layer.weight).data.mul_(2)
    with pytest.raises(ModifiedValueError, match="derivatives_of again"):
        derivatives.jac_t_mat_prod(x[None])
