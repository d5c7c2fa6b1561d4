"""The derivative classes are how a pass differentiates layers: a wrong product in any of them changes a result."""

import pytest
import torch
from torch import nn

import backjac
from backjac import derivatives
from backjac.derivatives.registry import RULES
from backjac.extensions import DiagGGNExact
from test.checks import assert_same, extracted, randn, relative_error
from test.reference import diagonals, ggn_blocks
from test.zoo import Net

CHAINED = {
    "AdaptiveAvgPool": lambda: nn.AdaptiveAvgPool2d(2),
    "AdaptiveMaxPool": lambda: nn.AdaptiveMaxPool2d(2),
    "AvgPool": lambda: nn.AvgPool2d(2),
    "BatchNorm": lambda: nn.BatchNorm2d(2).eval(),
    "ConstantPad": lambda: nn.ZeroPad2d(1),
    "Conv": lambda: nn.Conv2d(2, 2, 2),
    "ConvTranspose": lambda: nn.ConvTranspose2d(2, 1, 2),
    "GroupNorm": lambda: nn.GroupNorm(1, 2),
    "LayerNorm": lambda: nn.LayerNorm(3),
    "Linear": lambda: nn.Linear(3, 2),
    "LogSoftmax": lambda: nn.LogSoftmax(1),
    "MaxPool": lambda: nn.MaxPool2d(2),
    "ReflectionPad": lambda: nn.ReflectionPad2d(1),
    "ReplicationPad": lambda: nn.ReplicationPad2d(1),
    "Softmax": lambda: nn.Softmax(1),
    **{name: getattr(nn, name) for name in ("ELU", "GELU", "Hardswish", "Hardtanh", "LeakyReLU", "LogSigmoid", "Mish")},
    **{name: getattr(nn, name) for name in ("PReLU", "ReLU", "SiLU", "Sigmoid", "Softplus", "Tanh")},
}
SERVED_BY_ANOTHER = {
    "SELU": (nn.SELU, "ELUDerivatives"),
    "InstanceNorm": (lambda: nn.InstanceNorm2d(2), "BatchStatisticsDerivatives"),
    "Dropout": (nn.Dropout, "Product"),
    "ChannelDropout": (nn.Dropout2d, "Product"),
    "Reshape": (nn.Flatten, "Reshape"),
    "CircularPad": (lambda: nn.CircularPad2d(1), "autograd"),
    "RMSNorm": (lambda: nn.RMSNorm(3), "Product"),
}


def class_of(name):
    return getattr(derivatives, f"{name}Derivatives")


def test_every_public_class_is_listed_here():
    public = {name.removesuffix("Derivatives") for name in derivatives.__all__ if name.endswith("Derivatives")}
    assert public == {*CHAINED, *SERVED_BY_ANOTHER, "Embedding", "Elementwise", ""}  # the last two are bases


def above_a_scale(layer, device):
    """So that only the layer's own product carries anything to the parameter."""
    model = Net(lambda m, x: m.layer(x * m.scale), layer=layer, scale=nn.Parameter(torch.rand(3) + 0.5))
    return model.to(device, torch.float64), randn(device, 4, 2, 3, 3)


def assert_right_until_doubled(model, x, cls, method, monkeypatch):
    expected = diagonals(model, ggn_blocks(model, model(x), lambda f: f.square().sum()))
    assert_same(extracted(model, lambda: model(x).square().sum(), DiagGGNExact()), expected)
    assert backjac.explain(model, x).layers["layer"] == cls.__name__
    right = getattr(cls, method)
    monkeypatch.setattr(cls, method, lambda self, mat: right(self, 2 * mat))
    assert relative_error(extracted(model, lambda: model(x).square().sum(), DiagGGNExact()), expected) == pytest.approx(
        3
    )


@pytest.mark.parametrize("name", CHAINED)
def test_a_wrong_product_changes_the_result(name, monkeypatch):
    assert_right_until_doubled(*above_a_scale(CHAINED[name](), "cpu"), class_of(name), "jac_t_mat_prod", monkeypatch)


def test_a_class_that_is_added_to_the_package_is_chained(monkeypatch):
    members = {"__module__": "backjac.derivatives.activations", "slope": lambda self, x: (1 + x.abs()) ** -2}
    cls = type("SoftsignDerivatives", (derivatives.ElementwiseDerivatives,), members)
    monkeypatch.setitem(RULES, nn.Softsign, cls)
    assert_right_until_doubled(*above_a_scale(nn.Softsign(), "cpu"), cls, "jac_t_mat_prod", monkeypatch)


def test_a_wrong_product_of_a_lookup_changes_the_result(monkeypatch):
    model, ids = Net(lambda m, x: m.layer(x), layer=nn.Embedding(5, 3)).double(), torch.randint(5, (4, 2))
    assert_right_until_doubled(model, ids, class_of("Embedding"), "weight_block", monkeypatch)


@pytest.mark.parametrize("name", SERVED_BY_ANOTHER)
def test_a_class_that_is_not_chained_names_what_serves_its_layer(name):
    layer, server = SERVED_BY_ANOTHER[name]
    assert server in backjac.explain(*above_a_scale(layer(), "cpu")).layers["layer"].split(" + ")
    assert server in class_of(name).__doc__.partition("In a pass")[2]


def test_explain_names_the_classes_inside_larger_layers(capsys):
    def forward(m, x):
        x = m.act(m.rnn(x)[0].clone())
        return m.attention(x, x, x)[0]

    layers = {"rnn": nn.LSTM(3, 4, batch_first=True), "attention": nn.MultiheadAttention(4, 2, batch_first=True)}
    table = backjac.explain(Net(forward, act=nn.ReLU(inplace=True), **layers), torch.randn(5, 2, 3))
    assert table.layers["act"] == "ReLUDerivatives" and "LinearDerivatives" in table.layers["rnn"]
    assert table.layers["attention"] == "LinearDerivatives + SoftmaxDerivatives"
    assert "ReLUDerivatives" in capsys.readouterr().out
