"""Shared, bare, frozen and reparametrized parameters; normalisation and embeddings."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

from test.zoo.build import C, Case, L, Net, Seq, add, case, chain, classify, dense, randn, sequence, spatial, tokens

# Sharing
dense("share/layer_called_twice", lambda: Net(lambda m, x: m.a(m.act(m.a(x))), a=L(6, 6), act=nn.Tanh()))
dense("share/relu_reused", lambda: Net(lambda m, x: m.act(m.a(m.act(x))), a=L(6, 6), act=nn.ReLU()))


@case("share/tied_linears")
def _():
    a, b = L(4, 4), L(4, 4)
    b.weight = a.weight
    return chain(randn(5, 4), a, nn.Tanh(), b)


@case("share/tied_embedding_head")
def _():
    embed, head = nn.Embedding(C, 3), L(3, C, bias=False)
    head.weight = embed.weight
    return classify(Seq(embed, nn.Flatten(), L(6, 3), nn.Tanh(), head), tokens(2, C))


@case("share/autoencoder_transposed_weight")
def _():
    model = Net(lambda m, x: F.linear(m.enc(x).tanh(), m.enc.weight.t()), enc=L(4, 3))
    x = randn(5, 4)
    return Case(model, x, x.clone(), nn.MSELoss())


# Parameters
def bare(*shape):
    return nn.Parameter(randn(*shape))


class ScaledLinear(nn.Linear):
    def forward(self, x):
        return F.linear(x, 0.5 * self.weight, self.bias)


def _hooked_linear():
    layer = L(6, 5)
    layer.register_forward_hook(lambda module, args, output: 2.0 * output)
    return layer


def _bias_only():
    layer = L(6, 5)
    layer.weight.requires_grad_(False)
    return layer


def _lora(m, x):
    return m.base(x) + 2.0 * m.up(m.down(x))


sequence("param/positional_embedding", lambda: Net(lambda m, x: x + m.pos, pos=bare(1, 4, 4)))
sequence(
    "param/class_token",
    lambda: Net(lambda m, x: torch.cat([m.cls.expand(x.shape[0], -1, -1), x], 1), cls=bare(1, 1, 4)),
)
sequence("param/layer_scale", lambda: Net(lambda m, x: x + m.gamma * m.a(x), a=L(4, 4), gamma=bare(4)))
add(
    "param/frozen_layers",
    lambda: chain(
        randn(5, 4), L(4, 5).requires_grad_(False), nn.Tanh(), L(5, 5), nn.Tanh(), L(5, 3).requires_grad_(False)
    ),
)
dense("param/frozen_weight_trained_bias", _bias_only)
dense("param/unused_layer", lambda: Net(lambda m, x: m.a(x), a=L(6, 5), unused=L(6, 5)))
spatial("param/bias_none", (4,), lambda: Seq(nn.Conv1d(2, 2, 2, bias=False), L(3, 2, bias=False)))
dense("param/weight_norm", lambda: parametrizations.weight_norm(L(6, 5)))
dense("param/spectral_norm", lambda: parametrizations.spectral_norm(L(6, 5)))
dense("param/linear_subclass", lambda: ScaledLinear(6, 5))
dense("param/forward_hook_changes_output", _hooked_linear)
dense(
    "param/lora",
    lambda: Net(_lora, base=L(6, 5).requires_grad_(False), down=L(6, 2, bias=False), up=L(2, 5, bias=False)),
)

# Normalisation and embeddings
sequence("norm/layer", lambda: nn.LayerNorm(4))
sequence("norm/rms", lambda: nn.RMSNorm(4))
spatial("norm/group", (3, 3), lambda: nn.GroupNorm(2, 4), 4)
spatial("norm/instance", (3, 3), lambda: nn.InstanceNorm2d(2, affine=True))
spatial("norm/batch_eval", (3, 3), lambda: nn.BatchNorm2d(2))
add("embed/repeated_tokens", lambda: chain(tokens(5, 3), nn.Embedding(3, 4), nn.Tanh()))
add(
    "embed/padding_idx",
    lambda: chain(
        torch.tensor([[1, 2, 0, 0], [3, 3, 1, 0], [2, 1, 4, 4]]), nn.Embedding(5, 3, padding_idx=0), nn.Tanh()
    ),
)
