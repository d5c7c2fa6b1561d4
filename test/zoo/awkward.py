"""More models of the kinds that trip per-sample methods up, each leaning on another part of the engine."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune, rnn

from test.zoo.build import C, N, Net, add, chain, classify, dense, sequence, spatial
from test.zoo.parameters import bare

L, Seq, randn = nn.Linear, nn.Sequential, torch.randn


def on_sequences(name, fn, length=4, **parts):
    """``fn(m, x)`` on [N, length, 4]; each part is a function that makes it."""
    sequence("awkward/" + name, lambda: Net(fn, **{key: make() for key, make in parts.items()}), length)


def linear(width=4, into=4):
    return lambda: L(into, width)


def table(*shape):
    return lambda: bare(*shape)


# ---- parameters outside layers ----
on_sequences("einsum_weight", lambda m, x: torch.einsum("ntd,de->nte", x, m.w), w=table(4, 3))
on_sequences("einsum_heads", lambda m, x: torch.einsum("nhd,hde->nhe", x, m.w), w=table(4, 4, 2))
on_sequences("weight_on_the_left", lambda m, x: (m.w @ x.flatten(1).T).T, w=table(3, 16))
on_sequences("token_mixing", lambda m, x: m.w @ x, length=N, w=table(N, N))
on_sequences("matrix_vector", lambda m, x: x @ m.w, w=table(4))
on_sequences("scalar", lambda m, x: x / m.t.exp(), t=lambda: nn.Parameter(torch.tensor(0.3)))
on_sequences("class_token_repeat", lambda m, x: torch.cat([m.c.repeat(len(x), 1, 1), x], 1), c=table(1, 2, 4))
on_sequences("sliced_positions", lambda m, x: x + m.p[: x.shape[1]], length=N, p=table(6, 4))
on_sequences("one_row_per_sample", lambda m, x: x * m.p, p=table(N, 4, 4))
on_sequences("prototypes", lambda m, x: (x[:, :, None] - m.p).square().sum(-1), p=table(N, 4))
on_sequences("scaled_addmm", lambda m, x: torch.addmm(m.b, x[:, 0], m.w, alpha=2, beta=3), b=table(2), w=table(4, 2))
on_sequences("merged_lora", lambda m, x: F.linear(x, m.a.weight + m.u @ m.v), a=linear(), u=table(4, 1), v=table(1, 4))
on_sequences("indexed_table", lambda m, x: x + m.p[x.detach().argmax(-1)], p=table(4, 4))
on_sequences("indexed_scaled_table", lambda m, x: x + (2 * m.p)[x.detach().argmax(-1)] + x @ m.p, p=table(4, 4))
on_sequences("indexed_biases", lambda m, x: x + m.p[x.detach().argmax(-1).int()][..., None], p=table(4))
on_sequences("selected_matrices", lambda m, x: x @ m.p.index_select(0, x[:, 0].argmax(-1)), p=table(4, 4, 2))
on_sequences("bilinear", lambda m, x: m.b(x, x.tanh()), b=lambda: nn.Bilinear(4, 4, 2))
on_sequences("two_biases", lambda m, x: x + m.a + m.b, a=table(4), b=table(4))
on_sequences(
    "learned_queries",
    lambda m, x: m.attention(m.a(m.q).expand(len(x), -1, -1), x, x, need_weights=False)[0],
    q=table(1, N, 4),
    a=linear(),
    attention=lambda: nn.MultiheadAttention(4, 2, batch_first=True),
)
on_sequences(
    "relative_bias",
    lambda m, x: F.scaled_dot_product_attention(*[x[:, None]] * 3, m.p[torch.arange(4)[:, None] - torch.arange(4) + 3]),
    p=table(7),
)
dense("awkward/pruned", lambda: prune.l1_unstructured(L(6, 5), "weight", 0.4))
dense("awkward/orthogonal", lambda: parametrizations.orthogonal(L(6, 3), orthogonal_map="cayley"))


# ---- rows that are not samples ----
def _windows(m, x):
    windows = x.view(len(x), 2, 2, 2, 2).permute(0, 1, 3, 2, 4).reshape(-1, 4)
    return m.a(windows).view(len(x), -1)


def _routed_tokens(m, x):
    tokens = x.flatten(0, 1)
    gates, choices = m.router(tokens).softmax(1).topk(2)
    out = torch.zeros_like(tokens)
    for number, expert in enumerate(m.experts):
        rows, place = torch.where(choices == number)
        out = out.index_add(0, rows, gates[rows, place, None] * expert(tokens[rows]))
    return out.view_as(x)


def _packed(m, x):
    packed = rnn.pack_padded_sequence(x, [2, 4, 3, 1, 4][: len(x)], batch_first=True, enforce_sorted=False)
    out, state = m.core(packed)
    last = state[0] if isinstance(state, tuple) else state
    return rnn.pad_packed_sequence(out, batch_first=True, total_length=4)[0][..., :2] + last[-1][:, None]


def _siamese(m, x):
    first, second = m.a(torch.cat([x[:, 0], x[:, 1]])).tanh().chunk(2)
    return first * second


def _last_tokens(m, x):
    return m.a(x.transpose(0, 1)).tanh()[torch.arange(len(x)) % x.shape[1], torch.arange(len(x))]


def _sorted_images(m, x):
    order = x.flatten(1)[:, 0].argsort(descending=True)
    return m.norm(m.conv(x[order].view(-1, 1, 4, 4)))[order.argsort()]


def _experts():
    return nn.ModuleList(Seq(L(4, 2), nn.Tanh(), L(2, 4)) for _ in range(3))


on_sequences("windows", _windows, a=linear(2))
on_sequences("routed_tokens", _routed_tokens, router=linear(3), experts=_experts)
on_sequences("idle_expert", lambda m, x: x + m.a(x[:0]).sum(), a=linear())
on_sequences("packed_lstm", _packed, core=lambda: nn.LSTM(4, 2, bidirectional=True))
on_sequences("packed_gru", _packed, core=lambda: nn.GRU(4, 2))
on_sequences("siamese", _siamese, a=linear())
on_sequences("last_tokens_T_eq_N", _last_tokens, length=N, a=linear())
on_sequences(
    "loop_over_samples", lambda m, x: torch.stack([m.a(row + m.p).tanh()[1:] for row in x]), a=linear(), p=table(4)
)
on_sequences("sorted_images", _sorted_images, conv=lambda: nn.Conv2d(1, 2, 3), norm=lambda: nn.GroupNorm(1, 2))
on_sequences(
    "frames",
    lambda m, x: m.a(x.transpose(0, 1).reshape(-1, 1, 4)).view(4, len(x), -1).transpose(0, 1),
    a=lambda: nn.Conv1d(1, 2, 3),
)
on_sequences(
    "time_major_norm", lambda m, x: m.a(x.transpose(0, 1)).transpose(0, 1), length=N, a=lambda: nn.LayerNorm(4)
)
on_sequences(
    "samples_as_channels",
    lambda m, x: F.conv1d(x[None, :, 0], m.w.repeat(len(x), 1, 1), groups=len(x))[0],
    w=table(1, 1, 2),
)
on_sequences("repeat_interleave", lambda m, x: m.a(x.repeat_interleave(2, 0)).view(len(x), -1)[:, ::3], a=linear())
on_sequences("one_hot_shuffle", lambda m, x: (p := torch.eye(len(x)).to(x).roll(1, 0)).T @ m.a(p @ x[:, 0]), a=linear())
on_sequences("lstm_projected", lambda m, x: m.a(x)[0], a=lambda: nn.LSTM(4, 3, batch_first=True, proj_size=2))
on_sequences(
    "gru_cell", lambda m, x: m.a(x[:, 1], m.a(x[:, 0], m.h.expand(len(x), -1))), a=lambda: nn.GRUCell(4, 2), h=table(2)
)


# ---- operations without a rule ----
class Scale(torch.autograd.Function):
    """Takes a parameter, and an argument that is no tensor."""

    @staticmethod
    def forward(ctx, factor, x, weight):
        ctx.factor = factor
        ctx.save_for_backward(x, weight)
        return factor * x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return None, ctx.factor * grad * weight, (ctx.factor * grad * x).sum((0, 1))


def _written_into(m, x):
    out = m.a(x)
    out[:, 0] += x[:, 1]
    return out.relu_()


def _with_backward_hook():
    layer = L(6, 5)
    layer.register_full_backward_hook(lambda *_: None)
    return layer


on_sequences("function_with_parameter", lambda m, x: Scale.apply(2.0, x, m.w), w=table(4))
on_sequences("in_place_on_views", _written_into, a=linear())
on_sequences("fourier", lambda m, x: torch.fft.irfft(torch.fft.rfft(x) * m.w), w=table(3))
on_sequences(
    "statistics", lambda m, x: x.cumsum(1).flip(2).roll(1, 1) / x.std(1, keepdim=True) + x.amax((1, 2))[:, None, None]
)
on_sequences("unfold_pad", lambda m, x: F.pad(x, (1, 0, 0, 1)).unfold(1, 2, 2).logsumexp(-1))
dense("awkward/backward_hook", _with_backward_hook)
spatial("awkward/instance_norm_running", (3, 3), lambda: nn.InstanceNorm2d(2, affine=True, track_running_stats=True))
add("awkward/embedding_bag", lambda: chain(torch.randint(5, (N, 3)), nn.EmbeddingBag(5, 3), nn.Tanh()))
add(
    "awkward/batch_of_one",
    lambda: classify(Seq(nn.Conv1d(2, 3, 2), nn.LayerNorm(3), L(3, 2), nn.Flatten(), L(6, C)), randn(1, 2, 4)),
)
