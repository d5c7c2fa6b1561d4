"""The nodes of CUDA's fused operations, on a CPU: autograd makes the real node around a stand-in for the kernel.

That checks what is read from each node and all that follows. Whether the stand-ins do what CUDA does is for
`test_cuda.py` to check.
"""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import backjac
from backjac.derivatives import _stacks
from backjac.errors import UnsupportedError
from backjac.extensions import BatchGrad, DiagGGNExact
from backjac.operators import GGN, Kronecker
from test.models.fused_checks import assert_has_node, assert_near, assert_sweeps, half_squares, jacobian, trainable
from test.zoo import Net

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("error::backjac.errors.SlowPathWarning")


@pytest.fixture
def kernel():
    with torch.library._scoped_library("aten", "IMPL") as library:
        yield lambda name, function: library.impl(name, function, "CPU")


def check(forward, shape, node, **parts):
    """``forward(m, x, fused)`` with the fused operation against the same without it."""
    model = Net(lambda m, x: forward(m, x, m.fused), fused=False, **parts).double()
    x = torch.randn(shape, dtype=torch.float64)
    plain, model.fused = model(x), True
    assert_has_node(model(x), node)
    assert_sweeps(model, x, plain, trainable(model), 1e-10)
    return model, x


def cudnn_rnn(layer, x, batch_sizes=None, flat=False):
    """The call that ``layer`` makes on CUDA. No backward kernel is given, as there is none in evaluation mode."""
    weights, is_lstm = list(layer._flat_weights), isinstance(layer, nn.LSTM)
    count, rows = layer.num_layers * (1 + layer.bidirectional), len(x) if batch_sizes is None else batch_sizes[0]
    hx, cx = (x.new_zeros(count, rows, size) for size in (layer.proj_size or layer.hidden_size, layer.hidden_size))

    def forward(*_):
        with torch.no_grad():
            out, state = layer(x if batch_sizes is None else nn.utils.rnn.PackedSequence(x, batch_sizes))
        return out.data, *(state if is_lstm else (state, x.new_empty(0))), x.new_empty(0), x.new_empty(0)

    cudnn_rnn.forward = forward
    if flat:  # as autocast hands them over
        weights = [x.new_empty(w.numel(), 1).copy_(w.view(-1, 1)) for w in weights]
    sizes = 2 if is_lstm else 3, layer.hidden_size, layer.proj_size, layer.num_layers
    options = True, 0.0, False, layer.bidirectional, [] if batch_sizes is None else batch_sizes.tolist(), None
    return torch._cudnn_rnn(x, weights, len(weights) // count, None, hx, cx if is_lstm else None, *sizes, *options)[:2]


@pytest.mark.parametrize(
    ("kind", "options", "packed", "flat"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True}, True, False),
        (nn.LSTM, {"proj_size": 2, "bidirectional": True}, False, True),
        (nn.LSTM, {"proj_size": 2, "bias": False}, True, False),
        (nn.GRU, {"bias": False}, True, True),
    ],
)
def test_cudnn_recurrent_layers(kernel, kind, options, packed, flat):
    kernel("_cudnn_rnn", lambda *_: cudnn_rnn.forward())

    def forward(m, x, fused):
        x = pack_padded_sequence(m.a(x), [3, 2, 1], True) if packed else m.a(x)
        if not fused:
            out, state = m.rnn(x)
            last = state[0] if kind is nn.LSTM else state
        elif packed:
            rows, last = cudnn_rnn(m.rnn, x.data, x.batch_sizes, flat)
            out = x._replace(data=rows)
        else:
            out, last = cudnn_rnn(m.rnn, x, flat=flat)
        return (pad_packed_sequence(out, True)[0] if packed else out).sum(1)[:, -2:] * last[-1, :, :2]

    model, x = check(forward, (3, 3, 2), "CudnnRnn", a=nn.Linear(2, 2), rnn=kind(2, 3, batch_first=True, **options))
    assert backjac.explain(model, x)["rnn.weight_hh_l0"].rule == "Linear"
    products = []
    for model.fused in (False, True):
        factors = Kronecker(model, half_squares, (x, None), reduction="sum", kind="ggn")
        products.append(factors @ torch.ones(factors.shape[0], dtype=torch.float64))
    assert_near(*products, 1e-10)


def test_fused_cells(kernel):
    def lstm(inputs, hidden, cell, input_bias, hidden_bias):
        write, keep, new, read = (inputs + hidden + input_bias + hidden_bias).chunk(4, 1)
        cell = keep.sigmoid() * cell + write.sigmoid() * new.tanh()
        return read.sigmoid() * cell.tanh(), cell, cell.new_empty(0)

    def gru(inputs, hidden, state, *_):
        (ri, zi, ni), (rh, zh, nh) = inputs.chunk(3, 1), hidden.chunk(3, 1)
        keep = (zi + zh).sigmoid()
        return keep * state + (1 - keep) * (ni + (ri + rh).sigmoid() * nh).tanh(), state.new_empty(0)

    kernel("_thnn_fused_lstm_cell", lstm), kernel("_thnn_fused_gru_cell", gru)

    def forward(m, x, fused):
        h = c = s = x.new_zeros(len(x), 2)
        for t in x.unbind(1):
            if fused:
                a, b = m.lstm, m.gru
                gates = F.linear(t, a.weight_ih), F.linear(h, a.weight_hh)
                h, c, _ = aten._thnn_fused_lstm_cell(*gates, c, a.bias_ih, a.bias_hh)
                s, _ = aten._thnn_fused_gru_cell(F.linear(h, b.weight_ih), F.linear(s, b.weight_hh), s)
            else:
                h, c = m.lstm(t, (h, c))
                s = m.gru(h, s)
        return s

    check(forward, (3, 2, 2), "ThnnFusedLstmCell", lstm=nn.LSTMCell(2, 2), gru=nn.GRUCell(2, 2, bias=False))


@pytest.mark.parametrize("accelerated", [False, True])
def test_fused_rms_norm(kernel, accelerated, monkeypatch):
    def norm(x, shape, weight, eps):
        scale = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
        return x * scale * weight, scale

    def norm_backward(grad, x, shape, scale, weight, mask):
        unit, weighted = x * scale, grad * weight
        return (weighted - unit * (weighted * unit).mean(-1, keepdim=True)) * scale, (grad * unit).sum((0, 1))

    kernel("_fused_rms_norm", norm), kernel("_fused_rms_norm_backward", norm_backward)
    monkeypatch.setattr(_stacks, "on_accelerator", lambda _: accelerated)

    def forward(m, x, fused):
        return (aten._fused_rms_norm if fused else norm)(m.a(x), [4], m.weight, 0.1)[0].sin().sum(1)

    model, x = check(forward, (3, 2, 2), "FusedRmsNorm", a=nn.Linear(2, 4), weight=nn.Parameter(torch.randn(4)))
    assert backjac.explain(model, x)["weight"][:2] == ("RMSNorm", "structured")


@pytest.mark.parametrize(("causal", "rate"), [(True, 0.0), (False, 0.4)])
def test_flash_attention_aligns_at_the_end_and_keeps_its_dropout_mask(kernel, causal, rate):
    kept = (torch.rand(3, 4, 3, 5) > rate).double() / (1 - rate)
    future = torch.full((3, 5), -torch.inf if causal else 0.0).triu(3)

    def attend(q, k, v):
        k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        return ((q @ k.mT / 2**0.5 + future).softmax(-1) * kept) @ v

    def backward(grad, q, k, v, *_, **__):
        weights = (
            (q @ k.repeat_interleave(2, 1).mT / 2**0.5 + future).softmax(-1),
            grad @ v.repeat_interleave(2, 1).mT * kept,
        )
        scores = aten._softmax_backward_data(weights[1], weights[0], -1, q.dtype) / 2**0.5
        shared = (scores.mT @ q, (weights[0] * kept).mT @ grad)
        return scores @ k.repeat_interleave(2, 1), *(part.unflatten(1, (2, 2)).sum(2) for part in shared)

    def flash(q, k, v, *_, **__):
        return attend(q, k, v), *(q.new_empty(0) for _ in range(3)), 3, 5, *(q.new_empty(0) for _ in range(3))

    (
        kernel("_scaled_dot_product_flash_attention", flash),
        kernel("_scaled_dot_product_flash_attention_backward", backward),
    )

    def forward(m, x, fused):
        q, k, v = m.a(x).unflatten(-1, (8, 2)).transpose(1, 2).split([4, 2, 2], 1)
        q = q[:, :, :3]
        return (aten._scaled_dot_product_flash_attention(q, k, v, rate, causal)[0] if fused else attend(q, k, v)).sum(
            (1, 2)
        )

    check(forward, (3, 5, 2), "ScaledDotProductFlashAttentionBackward", a=nn.Linear(2, 16))


@pytest.mark.parametrize("causal", [False, True])
def test_cpu_attention_with_shared_heads_and_a_row_that_is_masked_throughout(causal):
    mask = None if causal else torch.tensor([[1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 1, 0]], dtype=torch.bool)

    def forward(m, x, fused):
        q, k, v = m.a(x).unflatten(-1, (8, 2)).transpose(1, 2).split([4, 2, 2], 1)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION if fused else SDPBackend.MATH):
            y = F.scaled_dot_product_attention(q[:, :, :3], k, v, mask, is_causal=causal, scale=0.3, enable_gqa=True)
        return y.sum((1, 2))

    check(forward, (3, 4, 2), "FlashAttentionForCpu", a=nn.Linear(2, 16))


def test_the_curvature_of_cudnn_ctc_is_refused(kernel):
    kernel("_cudnn_ctc_loss", lambda log_probs, *_: (log_probs.sum((0, 2)), torch.ones_like(log_probs)))

    def loss(out, targets):
        return torch._cudnn_ctc_loss(out.log_softmax(-1).transpose(0, 1), targets, [6, 6], [2, 2], 0, True, False)[
            0
        ].sum()

    data = torch.randn(2, 6, 4), torch.tensor([1, 2, 3, 4], dtype=torch.int32)
    with pytest.raises(UnsupportedError, match="ctc_loss.*first-order"):
        GGN(nn.Linear(4, 5), loss, data, reduction="sum") @ torch.ones(25)


@pytest.mark.parametrize("frozen", [False, True])
def test_grouped_products(frozen):
    def forward(m, x):
        h, offsets = m.a(x).flatten(0, 1), torch.tensor([3, 8], dtype=torch.int32)
        y = torch.cat([h[:3] @ m.w[0], h[3:] @ m.w[1]]) if m.plain else F.grouped_mm(h, m.w, offs=offsets)
        return y.view(4, 2, 8).tanh().mean(1)[:, :2]

    model = Net(forward, plain=True, a=nn.Linear(2, 8), w=nn.Parameter(torch.randn(2, 8, 8) / 3, not frozen))
    x = torch.randn(4, 2, 2)
    plain, model.plain = model(x), False
    assert_sweeps(model, x, plain, trainable(model), 1e-5)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize(
    "layer",
    [
        nn.LayerNorm(4),
        nn.GroupNorm(2, 4),
        nn.BatchNorm1d(4),
        nn.GELU(),
        nn.SiLU(),
        nn.Mish(),
        nn.SELU(),
        nn.Softplus(2, 1),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_the_kernels_that_accelerators_take(layer, dtype, monkeypatch):
    monkeypatch.setattr(_stacks, "on_accelerator", lambda _: True)
    model = nn.Sequential(nn.Linear(2, 4), layer, nn.Flatten(), nn.Linear(16, 2)).eval().to(dtype).double()
    x = torch.randn(3, 4, 2).to(dtype)
    out = model(x.double())
    J = jacobian(out, trainable(model))
    with backjac.extract(BatchGrad(), DiagGGNExact()):
        half_squares(backjac.extend(model.to(dtype))(x)).backward()
    tolerance = 1e-10 if dtype == torch.float64 else 0.03
    assert_near(
        torch.cat([p.grad_batch.flatten(1) for p in model.parameters()], 1), (J * out[..., None]).sum(1), tolerance
    )
    assert_near(torch.cat([p.diag_ggn_exact.flatten() for p in model.parameters()]), J.square().sum((0, 1)), tolerance)
