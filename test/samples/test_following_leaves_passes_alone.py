"""Whatever the model does with its tensors, following them changes neither its values nor its gradients."""

import copy

import pytest
import torch
from torch import nn

import backjac
from backjac.extensions import ClippedGradSum
from test import reference
from test.checks import assert_batch_grad, randn
from test.samples.test_following import S, net


def with_a_constrained_weight(m, x):
    with torch.no_grad():
        m.a.weight[0] *= 0.9
        m.a.weight[:, :2] += x[:, :2]
    return m.a(x)


def with_a_stale_view(m, x):
    h = m.a(x)
    half, _ = h.chunk(2, 1)
    return m.b(h.mul_(2)) + half.detach().sum()


def after_an_inner_backward_pass(m, x):
    h = m.a(x).gather(1, x.argsort(1))
    torch.autograd.grad(h.sum(), m.a.weight)
    return m.b(h.detach())


def with_a_changed_mask(m, x):
    mask = x > 0
    h = m.a(x)[mask]
    mask.logical_not_()
    return m.b(x) * h.detach().mean()


class Encoder(nn.TransformerEncoder):
    def forward(self, tokens):
        order = torch.arange(S, device=tokens.device)
        return super().forward(tokens, src_key_padding_mask=order > order[:, None])


FORWARDS = {
    "constrained weight": with_a_constrained_weight,
    "stale view": with_a_stale_view,
    "inner backward": after_an_inner_backward_pass,
    "changed mask": with_a_changed_mask,
    "nested": lambda m, x: m.b(x) + torch.nested.as_nested_tensor(list(m.a(x))).to_padded_tensor(0).detach(),
    "cond": lambda m, x: m.a(torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))),
    "sparse leaf": lambda m, x: torch.sparse.mm(x.to_sparse().requires_grad_(), m.a.weight),
    "sparse values": lambda m, x: m.a(x.to_sparse_csr().values().mul_(2).view(S, S)),
    "fused encoder": lambda m, x: m.a(m.encoder(x[:, None] * x[..., None])),
}


@pytest.mark.filterwarnings("ignore:.*(prototype stage|beta state)")
@pytest.mark.parametrize("name", FORWARDS)
def test_a_plain_pass(name, device):
    encoder = Encoder(nn.TransformerEncoderLayer(S, 2, S, batch_first=True), 1)
    plain, x = net(device, FORWARDS[name], ["encoder"], encoder=encoder).eval(), randn(device, S, S)
    results = []
    for model in backjac.extend(copy.deepcopy(plain)), plain:
        output = model(x)
        output.sum().backward()
        results.append([output, *(p.grad for p in model.parameters())])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*prototype stage")
@pytest.mark.parametrize("caller", ["the loss", "the model", "a function"])
def test_a_frozen_encoder_that_is_not_extended_pads_with_zeros(caller, device):
    encoder = Encoder(nn.TransformerEncoderLayer(S, 2, S, batch_first=True), 1)
    encoder.to(device, torch.float64).eval().requires_grad_(False)
    model, x = net(device, lambda m, x: m.a(encoder(x)), ["b"]), randn(device, S, S, S)
    forward, features, output = nn.TransformerEncoder.forward, encoder(x), model(x)
    assert not features[0, 1:].any()
    if caller == "the loss":
        with backjac.extract(ClippedGradSum(1.0)):
            student = backjac.extend(model.a)(x)
            assert torch.equal(teacher := encoder(x), features)
            (student - teacher).square().sum().backward()
    elif caller == "the model":
        assert torch.equal(found := backjac.extend(model)(x), output)
        assert_batch_grad(model, found.sin().sum((1, 2)))
    else:
        jacobian = backjac.param_jacobian(lambda x: model.a(encoder(x)).sum((1, 2)), x, params={"w": model.a.weight})
        torch.testing.assert_close(jacobian["w"], reference.loop(output.sum((1, 2)), model)["a.weight"])
    assert nn.TransformerEncoder.forward is forward
