"""`explain` and `verify`, beyond what the tests of the engine's paths ask of them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import backjac
from backjac.errors import CoupledSamplesError
from test.zoo import Net


def test_explain_leaves_out_hidden_states_but_not_a_second_head():
    def forward(m, x):
        hidden = m.body(x)
        return {"patches": hidden.flatten(), "logits": m.head(hidden), "value": m.value(hidden)}

    model = Net(forward, body=nn.Linear(3, 4), head=nn.Linear(4, 2), value=nn.Linear(4, 1))
    assert {handling.path for handling in backjac.explain(model, torch.randn(5, 3)).values()} == {"structured"}


@pytest.mark.parametrize("length", [3, 4])
def test_verify_finds_the_samples_of_a_time_major_input_of_any_length(length):
    x, y = torch.randn(length, 4, 2), torch.randn(4, 1)
    model = Net(lambda m, x: m.layer(x).tanh().sum(0), layer=nn.Linear(2, 1))
    assert max(backjac.verify(model, F.mse_loss, x, y).values()) < 1e-5
    centred = Net(lambda m, x: m.layer(x - x.mean(1, keepdim=True)), layer=nn.Linear(2, 1))
    with pytest.raises(CoupledSamplesError, match="autograd does not see"):
        backjac.verify(backjac.extend(centred, batch_dim=1), F.mse_loss, x, y.expand(length, 4, 1))


@pytest.mark.parametrize("argument", [0, 1])
def test_verify_finds_coupling_through_numpy_but_allows_a_shared_square_mask(argument):
    def centred(x):
        return x - torch.from_numpy(x.numpy().mean(0))

    def forward(m, *x):
        first, second, mask = (m.prepare(each) if index == argument else each for index, each in enumerate(x))
        return m.layer(torch.cat([first, second], 1) @ torch.from_numpy(mask.numpy()))

    x, y = (torch.randn(4, 2), torch.randn(4, 2), torch.randn(4, 4)), torch.randn(4, 1)
    model = Net(forward, layer=nn.Linear(4, 1))
    model.prepare = torch.tanh
    assert max(backjac.verify(model, F.mse_loss, x, y).values()) < 1e-5
    model.prepare = centred
    with pytest.raises(CoupledSamplesError, match="autograd does not see"):
        backjac.verify(model, F.mse_loss, x, y)


def test_verify_turns_tf32_off_and_back_on(request):
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    torch.backends.cuda.matmul.allow_tf32 = True
    torch.backends.cudnn.conv.fp32_precision = torch.backends.cudnn.rnn.fp32_precision = "tf32"
    backends, seen = (torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn), set()
    model = nn.Linear(3, 2)
    model.register_forward_hook(lambda *_: seen.update(backend.fp32_precision for backend in backends))
    model.weight.register_hook(lambda _: seen.update(backend.fp32_precision for backend in backends))
    backjac.verify(model, F.mse_loss, torch.randn(4, 3), torch.randn(4, 2))
    assert seen == {"ieee"}
    assert torch.backends.cuda.matmul.allow_tf32 and torch.backends.cudnn.allow_tf32
