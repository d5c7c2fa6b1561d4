"""The kernels that only CUDA runs, against a float64 twin on the CPU. Run with ``make test DEVICE=cuda``."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import backjac
from backjac.errors import ConvergenceWarning, UnsupportedError
from backjac.extensions import KFAC, BatchGrad, DiagGGNExact, DiagGGNMC, DiagHessianMC
from backjac.operators import GGN, Fisher
from test.models import fused_checks
from test.models.fused_checks import assert_near, assert_sweeps, half_squares, jacobian, trainable
from test.zoo import Net

FAST = pytest.mark.filterwarnings("error::backjac.errors.SlowPathWarning")


@pytest.fixture(autouse=True)
def _needs_cuda(device):
    if device.type != "cuda":
        pytest.skip("needs --device cuda")


def assert_extensions(model, own, out, parameters, tolerance):
    """``own`` is the extended model's output, and ``out`` the one that autograd differentiates by ``parameters``."""
    J = jacobian(out, parameters).double()
    with backjac.extract(BatchGrad(), DiagGGNExact()):
        half_squares(own).backward()
    found = trainable(model)
    assert_near(torch.cat([p.grad_batch.flatten(1) for p in found], 1), (J * out[..., None]).sum(1), tolerance)
    assert_near(torch.cat([p.diag_ggn_exact.flatten() for p in found]), J.square().sum((0, 1)), tolerance)


def check(model, x, device, node, tolerance=1e-3, backward=True, per_sample=True):
    twin = copy.deepcopy(model).double()
    with sdpa_kernel(SDPBackend.MATH):
        out = twin(x.double())
    model, x = model.to(device), x.to(device)
    fused_checks.assert_has_node(model(x), node)
    assert_sweeps(model, x, out, trainable(twin), tolerance, per_sample)
    if backward and per_sample:
        assert_extensions(model, backjac.extend(model)(x), out, trainable(twin), tolerance)


def check_random(model, x, device, node, tolerance=1e-3):
    """Against plain autograd on the very same graph."""
    out = backjac.extend(model.to(device))(x.to(device))
    fused_checks.assert_has_node(out, node)
    assert_extensions(model, out, out, trainable(model), tolerance)


def attention(half, shared_heads=False, queries=8, mask=lambda m, q: None, **options):
    def forward(m, x):
        dtype = torch.float16 if half and x.is_cuda else x.dtype
        parts = m.q(x[:, :queries]), m.k(x), m.v(x)
        q, k, v = (part.unflatten(-1, (-1, 16)).transpose(1, 2).to(dtype) for part in parts)
        y = F.scaled_dot_product_attention(q, k, v, mask(m, q), enable_gqa=shared_heads, **options)
        return m.o(y.transpose(1, 2).flatten(2).to(x.dtype).mean(1))

    width = 16 if shared_heads else 32
    model = Net(forward, q=nn.Linear(4, 32), k=nn.Linear(4, width), v=nn.Linear(4, width), o=nn.Linear(32, 2))
    return model, torch.randn(3, 8, 4)


def test_flash_attention_with_fewer_queries_than_keys(device):
    def mask(m, q):
        return causal_lower_right(3, 8) if q.is_cuda else torch.ones(3, 8, dtype=torch.bool).tril(5)

    check(*attention(True, queries=3, mask=mask), device, "FlashAttention", 2e-2)


def test_flash_attention_with_shared_heads(device):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        check(*attention(True, True, is_causal=True), device, "FlashAttention", 2e-2)


def test_cudnn_attention_with_a_mask(device):
    def mask(m, q):
        return (torch.arange(8) < torch.tensor([8, 5, 3]).view(3, 1, 1, 1)).to(q.device).expand(3, 1, 8, 8)

    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        check(*attention(True, mask=mask), device, "CudnnAttention", 2e-2)


def test_efficient_attention_with_a_learned_bias(device):
    model, x = attention(False, mask=lambda m, q: m.bias)
    model.bias = nn.Parameter(torch.randn(1, 2, 8, 8))
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        check(model, x, device, "EfficientAttention")


@pytest.mark.parametrize("half", [False, True])
def test_attention_with_dropout(half, device):
    model, x = attention(half, dropout_p=0.3)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION if half else SDPBackend.EFFICIENT_ATTENTION):
        check_random(model, x, device, "Attention", 2e-2 if half else 1e-3)
        out, parameters = model(x.to(device)), trainable(model)
    tangents = [torch.randn_like(p)[None] for p in parameters]
    (pushed,) = backjac.engine.Linearization([out], parameters, plain=True).jvp(tangents)
    assert_near(pushed, jacobian(out, parameters) @ torch.cat([t.flatten() for t in tangents]), 2e-2 if half else 1e-3)


def recurrent(kind=nn.LSTM, packed=False, autocast=False, **options):
    def forward(m, x):
        with torch.autocast("cuda", torch.float16, enabled=autocast and x.is_cuda):
            y = m.rnn(pack_padded_sequence(x, [2, 4, 3], True, False) if packed else x)[0]
        return m.o((pad_packed_sequence(y, True)[0] if packed else y).sum(1).to(x.dtype))

    rnn = kind(3, 8, batch_first=True, **options)
    return Net(forward, rnn=rnn, o=nn.Linear((rnn.proj_size or 8) * (1 + rnn.bidirectional), 2)), torch.randn(3, 4, 3)


@FAST
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"num_layers": 2, "bidirectional": True},
        {"kind": nn.GRU, "bias": False},
        {"kind": nn.RNN, "nonlinearity": "relu"},
        {"packed": True},
        {"proj_size": 2},
        {"autocast": True},
    ],
    ids=str,
)
def test_cudnn_recurrent_layers(options, training, device):
    model, x = recurrent(**options)
    tolerance = 3e-2 if "autocast" in options else 1e-3
    check(model.train(training), x, device, "CudnnRnn", tolerance, backward=training)  # cuDNN has no other backward


def test_cudnn_keeps_kronecker_factors_under_autocast(device):
    model, x = recurrent(autocast=True)
    with backjac.extract(KFAC()):
        F.mse_loss(backjac.extend(model.to(device))(x.to(device)), x[:, 0, :2].to(device)).backward()
    assert [factor.shape for factor in model.rnn.weight_hh_l0.kfac] == [(32, 32), (8, 8)]


@pytest.mark.filterwarnings("ignore::backjac.errors.SlowPathWarning")
def test_cudnn_dropout_between_layers(device):
    model, x = recurrent(num_layers=2, dropout=0.3)
    check(copy.deepcopy(model).eval(), x, device, "CudnnRnn", backward=False)
    check_random(model, x, device, "CudnnRnn")
    kernel = backjac.ntk(model, torch.randn(4, 4, 3, device=device), tile_size=2).transpose(1, 2).reshape(8, 8)
    assert torch.linalg.eigvalsh(kernel)[0] > -1e-4 * kernel.norm()  # every tile saw the same masks


@FAST
def test_fused_cells(device):
    def forward(m, x):
        state, h = None, None
        for t in x.unbind(1):
            state = m.lstm(t, state)
            h = m.gru(state[0], h)
        return h

    check(Net(forward, lstm=nn.LSTMCell(3, 4), gru=nn.GRUCell(4, 2)), torch.randn(3, 2, 3), device, "ThnnFusedLstmCell")


@FAST
def test_fused_rms_norm(device):
    model = nn.Sequential(nn.Linear(4, 8), nn.RMSNorm(8, 1e-5), nn.Flatten(), nn.Linear(16, 2))
    nn.init.normal_(model[1].weight)
    check(model, torch.randn(3, 2, 4), device, "FusedRmsNorm")


@pytest.mark.parametrize(
    "norm",
    [nn.BatchNorm2d(4).eval(), nn.BatchNorm2d(4), nn.InstanceNorm2d(4, affine=True), nn.GroupNorm(2, 4)],
    ids=str,
)
def test_normalization_of_images(norm, device):
    model = nn.Sequential(nn.Conv2d(2, 4, 3), norm, nn.Tanh(), nn.Flatten(), nn.Linear(36, 2))
    check(
        model,
        torch.randn(3, 2, 5, 5),
        device,
        "Norm",
        per_sample=not (isinstance(norm, nn.BatchNorm2d) and norm.training),
    )


def test_fused_dropout(device):
    check_random(
        nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.4), nn.Linear(8, 2)), torch.randn(3, 4), device, "NativeDropout"
    )


def test_a_checkpoint_on_the_device_thread(device):
    body = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 2))
    check(Net(lambda m, x: checkpoint(m.body, x, use_reentrant=False), body=body), torch.randn(3, 4), device, "Gelu")


def test_the_curvature_of_cudnn_ctc_is_refused(device):
    targets, lengths = torch.tensor([1, 2, 3, 4]).int(), [torch.full((2,), n).int() for n in (6, 2)]

    def loss(out, _):
        return F.ctc_loss(out.log_softmax(-1).transpose(0, 1), targets, *lengths, reduction="sum")

    model, x = nn.Linear(4, 5).to(device), torch.randn(2, 6, 4, device=device)
    with pytest.raises(UnsupportedError, match="ctc_loss"):
        GGN(model, loss, (x, None), reduction="sum") @ torch.ones(25, device=device)


def test_a_spatial_transformer(device):
    def forward(m, x):
        grid = F.affine_grid(m.theta(x.flatten(1)).view(-1, 2, 3), [len(x), 1, 2, 2], align_corners=True)
        return F.grid_sample(x, grid, align_corners=True).flatten(1)

    check_random(Net(forward, theta=nn.Linear(16, 6)), torch.randn(3, 1, 4, 4), device, "GridSampler")


@pytest.mark.parametrize("frozen", [False, True])
def test_grouped_products_in_bfloat16(frozen, device):
    def forward(m, x):
        h, offsets = m.a(x).flatten(0, 1), torch.tensor([16, 32], dtype=torch.int32, device=x.device)
        if x.dtype == torch.float64:
            y = torch.cat([h[:16] @ m.w[0], h[16:] @ m.w[1]])
        else:
            y = F.grouped_mm(h.bfloat16(), m.w.bfloat16(), offs=offsets).float()
        return m.o(y.view(4, 8, 16).tanh().mean(1))

    model = Net(forward, a=nn.Linear(4, 16), w=nn.Parameter(torch.randn(2, 16, 16) / 4, not frozen), o=nn.Linear(16, 2))
    check(model, torch.randn(4, 8, 4), device, "GroupedMm", 5e-2)


def test_columns_folded_into_a_batch_beyond_the_limit_on_blocks(device):
    model = nn.Sequential(
        *(
            nn.Conv2d(1, 2, 1),
            nn.ReflectionPad2d(1),
            nn.MaxPool2d(2, 1),
            nn.ReplicationPad2d(1),
            nn.Conv2d(2, 2, 2, groups=2),
        ),
        *(nn.AvgPool2d(2, 1), nn.GroupNorm(1, 2), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(8, 140)),
    ).to(device, torch.float64)
    x = torch.randn(512, 1, 2, 2, dtype=torch.float64, device=device)

    def diagonal(batch):
        with backjac.extract(DiagGGNExact()):
            F.mse_loss(backjac.extend(model)(batch), batch.new_zeros(len(batch), 140), reduction="sum").backward()
        return torch.cat([p.diag_ggn_exact.flatten() for p in model.parameters()])

    assert_near(diagonal(x), sum(map(diagonal, x.chunk(4))), 1e-9)


def test_tf32_is_neither_an_error_nor_coupling(device):
    """cuDNN rounds float32 to 10 bits by default."""
    layers = nn.Conv2d(32, 32, 3, padding=1), nn.Tanh(), nn.Conv2d(32, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model, loss = nn.Sequential(*layers).to(device), nn.CrossEntropyLoss()
    x, y = torch.randn(8, 32, 8, 8, device=device), torch.randint(8, (8,), device=device)
    lstm = Net(lambda m, x: m.rnn(x)[0][:, -1], rnn=nn.LSTM(64, 64, 2, batch_first=True)).to(device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True), warnings.catch_warnings():
        warnings.simplefilter("error", ConvergenceWarning)
        backjac.verify(lstm, loss, 3 * torch.randn(8, 6, 64, device=device), y)
        assert_near(backjac.ntk(model, x, tile_size=3, kind="trace"), backjac.ntk(model, x, kind="trace"), 1e-2)
        ggn = GGN(model, loss, (x, y))
        right_side = ggn @ torch.randn(ggn.shape[0], device=device)
        solution = ggn.solve(right_side, 0.05, max_iter=60)
        assert_near(ggn @ solution + 0.05 * solution, right_side, 1e-2)


@pytest.mark.parametrize("on_cpu", [False, True])
def test_generators_on_either_device_with_cuda_as_the_default(on_cpu, device):
    def sampled():
        generator = torch.Generator("cpu" if on_cpu else device).manual_seed(0)
        with backjac.extract(
            DiagGGNMC(generator=generator), KFAC(generator=generator), DiagHessianMC(generator=generator)
        ):
            F.cross_entropy(model(x), y).backward()
        fisher = Fisher(model, nn.CrossEntropyLoss(), (x, y), kind="sampled", generator=generator)
        return model[0].weight.diag_ggn_mc.clone(), fisher @ torch.ones(67)

    with torch.device(device):
        model = backjac.extend(nn.Sequential(nn.Linear(4, 8), nn.Softsign(), nn.Linear(8, 3)))
        x, y = torch.randn(6, 4), torch.randint(3, (6,))
        torch.testing.assert_close(sampled(), sampled())


def test_kfac_moves_under_float16_and_a_scaler_as_it_does_without(device):
    start = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3)).to(device)
    x, y, moves = torch.randn(64, 8, device=device), torch.randint(3, (64,), device=device), []
    for mixed in (True, False):
        model, scaler = copy.deepcopy(start), torch.amp.GradScaler(device.type, enabled=mixed)
        optimizer = backjac.optim.KFAC(model, fisher="exact")
        for _ in range(3):
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.float16, enabled=mixed):
                loss = F.cross_entropy(model(x), y)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        optimizer.close()
        moves.append(torch.cat([(p - q).flatten() for p, q in zip(model.parameters(), start.parameters())]))
    assert_near(*moves, 5e-2)
