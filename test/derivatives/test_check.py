import re

import pytest
import torch
from torch import nn

from backjac.blocks import DenseBlock
from backjac.derivatives import Derivatives, ElementwiseDerivatives, check_derivatives
from backjac.derivatives.registry import RULES


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(3))

    def forward(self, x):
        return self.gain * x


class GainDerivatives(Derivatives):
    def jac_mat_prod(self, mat):
        return mat * self.module.gain

    def jac_t_mat_prod(self, mat):
        return mat * self.module.gain

    def gain_jac_mat_prod(self, mat):
        return mat[:, None] * self.input

    def gain_jac_t_mat_prod(self, mat, sum_batch=True):
        return (mat * self.input).sum(1) if sum_batch else mat * self.input


@pytest.fixture
def check(monkeypatch, device):
    def check(base=GainDerivatives, **overrides):
        monkeypatch.setitem(RULES, Gain, type("Rule", (base,), overrides))
        check_derivatives(Gain().to(device), torch.randn(4, 3, device=device))

    return check


def test_a_right_rule_passes_and_nothing_changes(monkeypatch):
    monkeypatch.setitem(RULES, Gain, GainDerivatives)
    layer, x = Gain().requires_grad_(False), torch.randn(4, 3)
    state = torch.get_rng_state()
    with torch.no_grad():
        check_derivatives(layer, x)
    assert layer.gain.dtype == x.dtype == torch.float32 and not layer.gain.requires_grad and not x.requires_grad
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("product", ["jac_mat_prod", "jac_t_mat_prod", "gain_jac_mat_prod", "gain_jac_t_mat_prod"])
@pytest.mark.parametrize("factor", [1.0005, torch.nan])
def test_a_rule_slightly_off_is_rejected(check, product, factor):
    right = getattr(GainDerivatives, product)
    with pytest.raises(AssertionError, match=rf"Rule\.{product} is off"):
        check(**{product: lambda self, mat, **options: factor * right(self, mat, **options)})


def test_rows_in_the_wrong_order_are_rejected(check):
    def flipped(self, mat, sum_batch=True):
        return GainDerivatives.gain_jac_t_mat_prod(self, mat, sum_batch).flip([] if sum_batch else [1])

    with pytest.raises(AssertionError, match=re.escape("gain_jac_t_mat_prod(sum_batch=False) is off")):
        check(gain_jac_t_mat_prod=flipped)
    with pytest.raises(AssertionError, match="gain_block is off"):
        check(gain_block=lambda self, mat: DenseBlock((mat * self.input).flip(1)))


def test_broken_promises_are_rejected(check):
    with pytest.raises(AssertionError, match="jac_mat_prod changes the stack"):
        check(jac_mat_prod=lambda self, mat: mat.mul_(self.module.gain))
    with pytest.raises(AssertionError, match="jac_mat_prod gives torch.float32"):
        check(jac_mat_prod=lambda self, mat: mat.float())
    with pytest.raises(AssertionError, match="jac_t_mat_prod is missing"):
        check(ElementwiseDerivatives)
    with pytest.raises(AssertionError, match="gain_jac_t_mat_prod is missing"):
        check(ElementwiseDerivatives, slope=lambda self, x: self.module.gain.expand_as(x))


def test_integer_inputs_and_arguments_of_forward(device):
    check_derivatives(nn.Embedding(4, 2).to(device), torch.randint(4, (3, 2), device=device))
    check_derivatives(nn.ConvTranspose1d(2, 2, 3, 2).to(device), torch.randn(2, 2, 3, device=device), output_size=[8])


@pytest.mark.parametrize("layer", [nn.Softmax(0), nn.Flatten(0)], ids=repr)
def test_a_layer_that_mixes_rows_is_rejected(layer):
    with pytest.raises(AssertionError, match="independent rows"):
        check_derivatives(layer, torch.randn(4, 3))
