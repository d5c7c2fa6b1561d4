"""A sample is a row of the model's input. The oracle gives a plain copy of the model one row at a time."""

import copy
import pickle
import random
import types

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import backjac
from backjac import errors
from backjac.engine.samples import labelling
from backjac.extensions import KFAC, BatchGrad, BatchL2Grad, DiagGGNExact
from test.checks import assert_batch_grad, assert_refused, mlp, randn, shares_of, stored
from test.reference import loop
from test.zoo import Net

pytestmark = pytest.mark.filterwarnings("ignore::backjac.errors.SlowPathWarning")

S = 4  # every size, so that none gives an axis away


def one_by_one(model, loss, batch):
    """{name: [N, *p]}, from ``loss(model, *row)`` for each row of the tensors in ``batch``."""
    plain = backjac.unextend(copy.deepcopy(model))
    return loop((loss(plain, *(t[n : n + 1] for t in batch)) for n in range(len(batch[0]))), plain)


def squares(model, *batch):
    return model(*batch).sin().sum()


def assert_as_one_by_one(model, *batch, loss=squares, passes=2):
    """The second pass finds its labels in the cache, and watches fewer modules."""
    expected = one_by_one(model, loss, batch)
    backjac.extend(model)
    for _ in range(passes):
        with backjac.extract(BatchGrad()):
            loss(model, *batch).backward()
        torch.testing.assert_close(stored(model), expected, rtol=1e-9, atol=1e-9)


def net(device, forward, frozen=(), **parts):
    parts = {"a": nn.Linear(S, S), "b": nn.Linear(S, S)} | parts
    model = Net(forward, **parts).to(device, torch.float64)
    for name in frozen:
        getattr(model, name).requires_grad_(False)
    return model


# ---- where the rows go ----


def experts(m, h):
    tokens = h.flatten(0, -2)
    choice, mixed = tokens[:, 0] > 0, torch.zeros_like(tokens)
    for expert, rows in (m.a, choice), (lambda t: 2 * m.a(t).tanh(), ~choice):
        mixed = mixed.index_add(0, rows.nonzero()[:, 0], expert(tokens[rows]))
    return mixed.view_as(h)


def into_a_buffer(m, h):
    buffer = h.new_zeros(S, len(h), S)
    for t in range(S):
        buffer[t] = m.a(h[:, t])
    return buffer


def sorted_and_back(m, h):
    order = h[:, 0, 0].argsort()
    return m.a(h[order])[order.argsort()]


def packed(m, h):
    lengths = 1 + (h[:, 0, 0] > 0).cpu() + (h[:, 0, 1] > 0).cpu()
    rows = pack_padded_sequence(h, lengths, batch_first=True, enforce_sorted=False)
    return pad_packed_sequence(m.lstm(rows)[0], total_length=S)[0]


def without_grad(m, h):
    with torch.no_grad():
        return m.a(h).transpose(0, 1)


def by_changed_indices(m, h):
    order = torch.arange(len(h), device=h.device)
    picked = h.detach()[order]
    order += 1
    return m.a(picked)


def sorted_into_experts(m, h):
    order = h[:, 0, 0].argsort()
    none, first, rest = h[order][:, None].expand(-1, 2, S, S).split([0, 1, len(h) - 1])
    return torch.cat([m.a(none), m.a(first), m.a(rest)])[order.argsort()]


def spectrogram(m, h):
    window = torch.ones(6, dtype=h.dtype, device=h.device)
    return m.a(torch.stft(h.detach().flatten(1), 6, window=window, return_complex=True).abs().mT)


#: From ``[N, S, S]``. Each is followed by a trainable layer, and runs with its own layers trainable and frozen.
BODIES = {
    "folded tokens": lambda m, h: m.a(h.flatten(0, 1)),
    "folded time first": lambda m, h: m.a(h.transpose(0, 1).flatten(0, 1)),
    "time first": lambda m, h: m.a(h).transpose(0, 1),
    "squeezed": lambda m, h: m.a(h).squeeze(),
    "ensemble": lambda m, h: torch.stack([m.a(h), m.a(h.mT), h, -h]),
    "two views": lambda m, h: m.a(torch.cat([h, h.flip(1)])),
    "repeated": lambda m, h: m.a(h).repeat(2, 1, 1),
    "interleaved": lambda m, h: m.a(h).repeat_interleave(2, 0),
    "reversed": lambda m, h: m.a(h).flip(0),
    "selected tokens": lambda m, h: m.a(h)[(h[..., 0] > 0) | (torch.arange(S, device=h.device) == 0)],
    "last token": lambda m, h: m.a(h)[torch.arange(len(h)), h[..., 0].argmax(1)],
    "gathered": lambda m, h: m.a(h).gather(1, h[..., :1].argmax(1, keepdim=True).expand(-1, -1, S)),
    "einsum": lambda m, h: torch.einsum("ntd,nsd->tns", m.a(h), h),
    "loop": lambda m, h: torch.stack([m.a(row).softmax(0) for row in h], 1),
    "buffer": into_a_buffer,
    "padded": lambda m, h: pad_sequence([m.a(row) for row in h]),
    "experts": experts,
    "experts, time first": lambda m, h: experts(m, h).transpose(0, 1),
    "sorted": sorted_and_back,
    "last state of a GRU": lambda m, h: m.gru(h)[1],
    "last state of an LSTM": lambda m, h: m.lstm(h.transpose(0, 1))[1][0],
    "packed": packed,
    "attention": lambda m, h: m.attention(*[h.transpose(0, 1)] * 3)[0],
    "samples as heads": lambda m, h: F.scaled_dot_product_attention(*[m.a(h)[None]] * 3)[0].transpose(0, 1),
    "encoder": lambda m, h: m.encoder(h).transpose(0, 1),
    "convolution": lambda m, h: F.instance_norm(F.max_pool1d(m.conv(h), 3, 1, 1)).permute(2, 0, 1),
    "spectrum": lambda m, h: torch.fft.fft(m.a(h)).abs().transpose(0, 1),
    "distances": lambda m, h: torch.cdist(h.flatten(0, 1), m.a.weight),
    "one-hot": lambda m, h: m.a(F.one_hot(h.argmax(-1), S).to(h)).transpose(0, 1),
    "codes": lambda m, h: m.table(m.a(h).argmax(-1)).transpose(0, 1),
    "bags": lambda m, h: m.bag(h.argmax(-1)),
    "detached": lambda m, h: m.a(h).tanh().detach().transpose(0, 1),
    "no_grad": without_grad,
    "inference mode": lambda m, h: torch.inference_mode()(m.a)(h).clone(),
    "steps of a GRU": lambda m, h: m.gru(h)[0][:, -1],
    "transposed in place": lambda m, h: m.a(h.detach().transpose(0, 1).clone().transpose_(0, 1)),
    "indices apart": lambda m, h: torch.stack([m.a.weight] * S)[h[:, 0].argmax(1), :, h[:, 1].argmax(1)],
    "indices that change": by_changed_indices,
    "sorted into experts": sorted_into_experts,
    "spectrogram": spectrogram,
    "inverse": lambda m, h: m.a(h.detach().inverse().tanh()),
    "in place": lambda m, h: m.a(h.clone().transpose(0, 1).mul_(2)).relu_(),
    "checkpoint": lambda m, h: checkpoint(lambda t: m.a(t.transpose(0, 1)).tanh(), h, use_reentrant=False),
}


def with_body(name, device, frozen):
    parts = {
        "gru": nn.GRU(S, S, batch_first=True),
        "lstm": nn.LSTM(S, S),
        "attention": nn.MultiheadAttention(S, 2),
        "encoder": nn.TransformerEncoderLayer(S, 2, S, 0.0, batch_first=True),
        "conv": nn.Conv1d(S, S, 3, padding=1),
        "table": nn.Embedding(S, S),
        "bag": nn.EmbeddingBag(S, S),
    }
    return net(device, lambda m, x: m.b(BODIES[name](m, x)), [*parts, "a"] * frozen, **parts)


@pytest.mark.parametrize("samples", [1, S, 3])
@pytest.mark.parametrize("frozen", [False, True], ids=["trainable", "frozen"])
@pytest.mark.parametrize("name", BODIES)
def test_rows_are_followed_to_the_output(name, frozen, samples, device):
    assert_as_one_by_one(with_body(name, device, frozen), randn(device, samples, S, S))


@pytest.mark.parametrize("name", ["folded tokens", "time first", "experts, time first", "last state of a GRU"])
def test_from_an_input_that_requires_grad(name, device):
    assert_as_one_by_one(with_body(name, device, frozen=True), randn(device, S, S, S).requires_grad_())


class Shuffler(nn.Module):
    """Transposes, folds and unfolds a cube, with layers in between. Those at the start may be frozen."""

    def __init__(self, seed):
        super().__init__()
        self.seed, self.layers = seed, nn.ModuleList(nn.Linear(S, S) for _ in range(4))
        self.layers[: random.Random(seed).randrange(4)].requires_grad_(False)

    def forward(self, h):
        choose, axes = random.Random(self.seed), ["sample", "a", "b"]
        for layer in self.layers:
            order = choose.sample(range(3), 3)
            h, axes = h.permute(order), [axes[axis] for axis in order]
            if axes[-1] == "sample":
                h, axes = h.mT, [axes[0], axes[2], axes[1]]
            h = choose.choice([layer, lambda t: layer(t.flatten(0, 1)).view(t.shape)])(h).tanh()  # noqa: B023
            h = h + h.softmax(choose.choice([axis for axis, name in enumerate(axes) if name != "sample"]))
        h = h.permute(choose.sample(range(3), 3))
        return choose.choice([h, h.flatten(0, 1), h.flatten(1), h.flatten(), h[None]])


@settings(max_examples=60)
@given(st.integers(0, 10**6))
def test_any_transposing_folding_and_unfolding(device, seed):
    torch.manual_seed(seed)
    assert_as_one_by_one(Shuffler(seed).to(device, torch.float64), randn(device, S, S, S), passes=1)


# ---- which arguments hold the batch ----


def test_two_towers(device):
    model = net(device, lambda m, x, y: (m.a(x).transpose(0, 1), m.b(y.flatten(0, 1))))
    loss = lambda m, x, y: ((out := m(x, y))[0].transpose(0, 1).flatten(0, 1) * out[1]).sin().sum()  # noqa: E731
    assert_as_one_by_one(model, randn(device, S, S, S), randn(device, S, S, S), loss=loss)


SHARED = {
    "positions": lambda m, x, shared: m.b(m.a(x) + m.a(shared)),
    "mask": lambda m, x, shared: F.scaled_dot_product_attention(m.a(x), x, m.b(x), shared),
    "scores": lambda m, x, shared: (m.a(x) @ x.mT + shared).softmax(-1) @ m.b(x),
    "time first": lambda m, x, shared: m.b(m.a(x) + shared).transpose(0, 1),
}


@pytest.mark.parametrize("samples", [1, S, 3])
@pytest.mark.parametrize("name", SHARED)
def test_an_argument_that_all_samples_share(name, samples, device):
    shared = randn(device, S, S)
    assert_as_one_by_one(
        net(device, SHARED[name]), randn(device, samples, S, S), loss=lambda m, x: squares(m, x, shared)
    )


@pytest.mark.parametrize(
    "pack",
    [
        lambda x: {"x": x, "extra": None},
        lambda x: [x, x + 1],
        lambda x: types.SimpleNamespace(x=x),
    ],
)
def test_batches_in_other_forms(pack, device):
    def forward(m, batch):
        x = batch["x"] if isinstance(batch, dict) else batch[0] if isinstance(batch, list) else batch.x
        return m.a(x.flatten(0, 1))

    assert_as_one_by_one(net(device, forward), randn(device, S, S, S), loss=lambda m, x: squares(m, pack(x)))


def test_the_order_of_keywords_does_not_matter(device):
    class Model(nn.Linear):
        def forward(self, x, positions):
            return super().forward(x + positions).flatten(0, 1)

    model, positions = Model(S, S).to(device, torch.float64), randn(device, S, S)
    assert_as_one_by_one(model, randn(device, 3, S, S), loss=lambda m, x: m(positions=positions, x=x).sin().sum())


@pytest.mark.parametrize("lengths", [[2, 4, 3], [3, 3, 3], [2]])
@pytest.mark.parametrize(
    "forward",
    [
        lambda m, xs: torch.stack([m.a(x).tanh().mean(0) for x in xs]),
        lambda m, xs: m.a(pad_sequence(list(xs), batch_first=True)),
    ],
)
@pytest.mark.parametrize("kind", [list, tuple])
def test_a_list_with_a_tensor_for_each_sample(kind, forward, lengths, device):
    model = backjac.extend(net(device, forward))
    assert_batch_grad(model, model(kind(randn(device, length, S) for length in lengths)).flatten(1).sin().sum(1))


@pytest.mark.parametrize("lengths", [[2, 4, 3], [3, 3, 3]])
def test_rows_of_such_a_list_have_to_be_stated(lengths, device):
    model, xs = backjac.extend(net(device, lambda m, xs: m.a(torch.cat(xs)))), [randn(device, n, S) for n in lengths]
    assert_refused(model, model(xs).sin().sum(), errors.BatchError, "per_sample")
    rows = backjac.per_sample(model(xs), torch.arange(3).repeat_interleave(torch.tensor(lengths)))
    assert_batch_grad(model, torch.stack([part.sin().sum() for part in rows.split(lengths)]))


def pooled_graphs(m, x):
    graphs = torch.tensor([0, 0, 1, 2], device=x.device)
    return m.b(x.new_zeros(3, S, S).index_add(0, graphs, m.a(x)))


#: The input's rows are time steps, nodes or points, and the output has a row for each sample.
OTHER_ROWS = {
    "recurrent": lambda m, x: m.b(m.lstm(x)[0][-1]),
    "recurrent, batch first": lambda m, x: m.b(m.lstm(x)[0].transpose(0, 1)),
    "averaged": lambda m, x: m.b(m.a(x).mean(0)),
    "averaged before any layer": lambda m, x: m.b(x.mean(0)),
    "graphs": pooled_graphs,
}


@pytest.mark.parametrize("samples", [S, 3])
@pytest.mark.parametrize("name", OTHER_ROWS)
def test_an_input_whose_rows_are_no_samples(name, samples, device):
    model = backjac.extend(net(device, OTHER_ROWS[name], lstm=nn.LSTM(S, S)))
    x = randn(device, S, S if name == "graphs" else samples, S)
    assert_batch_grad(model, model(x).flatten(1).sin().sum(1))


def test_a_first_argument_that_all_samples_share(device):
    model = backjac.extend(net(device, lambda m, points, latents: m.a(latents) @ m.b(points).T))
    assert_batch_grad(model, model(randn(device, 6, S), randn(device, 3, S)).sin().sum(1))


def test_a_class_token_that_is_taken_from_the_first_rows(device):
    """As TimeSformer does: the frames of the first video lend theirs to all, since they hold no data."""

    def forward(m, x):
        frames = torch.cat([m.token.expand(len(x) * S, 1, S), m.a(x).flatten(0, 1)[:, None]], 1).sin()
        return m.b(torch.cat([frames[: len(x), :1], frames[:, 1].view_as(x)], 1)).softmax(1)

    assert_as_one_by_one(net(device, forward, token=nn.Parameter(torch.randn(S))), randn(device, 3, S, S))


def test_offsets_that_add_up_the_lengths_of_other_samples(device):
    def forward(m, x, lengths):
        starts = lengths.cumsum(0) - lengths
        return m.a(x) * (lengths.cumsum(0) - starts)[:, None]

    assert_as_one_by_one(net(device, forward), randn(device, S, S), torch.tensor([1, 3, 2, 2], device=device))


def test_bags_by_offsets(device):
    model = backjac.extend(net(device, lambda m, ids, offsets: m.a(m.bag(ids, offsets)), bag=nn.EmbeddingBag(S, S)))
    ids, offsets = torch.randint(S, (6,)).to(device), torch.tensor([0, 1, 4], device=device)
    assert_batch_grad(model, model(ids, offsets).sin().sum(1))


def test_layers_that_are_called_one_by_one(device):
    model = net(device, lambda m, x: m.b(m.a(x.transpose(0, 1)) + m.table(torch.arange(S, device=device))[:, None]))
    model.table = nn.Embedding(S, S).to(device, torch.float64)
    loss = lambda m, x: m.b(m.a(x).add(m.table(torch.arange(S, device=device))).flatten(0, 1)).sin().sum()  # noqa: E731
    for samples in 1, 3, S:
        assert_as_one_by_one(model, randn(device, samples, S, S), loss=loss)


def test_a_frozen_backbone_that_is_called_first(device):
    backbone = nn.Sequential(nn.Flatten(0, 1), nn.Linear(S, S)).requires_grad_(False)
    model = nn.ModuleList([backbone, nn.Linear(S, S)]).to(device, torch.float64)
    assert_as_one_by_one(model, randn(device, S, S, S), loss=lambda m, x: squares(m[1], m[0](x)))


# ---- what is refused ----


def through_numpy(m, x):
    return m.a(torch.from_numpy(x.cpu().numpy().swapaxes(0, 1)).to(x))


@pytest.mark.parametrize("forward", [through_numpy, lambda m, x: m.b(m.gru(x)[1])])
def test_samples_that_cannot_be_followed_are_refused_until_they_are_stated(forward, device):
    model, x = backjac.extend(net(device, forward, gru=nn.GRU(S, S))), randn(device, S, S, S)
    assert_refused(model, model(x).sum(), errors.BackjacError, "batch_dim")
    assert_batch_grad(model, backjac.extend(model, batch_dim=1)(x).sin().sum((0, 2)))


def through_data(h):
    mean = torch.zeros(S, S, dtype=h.dtype, device=h.device)
    mean.data.copy_(h.mean(0))
    return h - mean


MIXINGS = {
    "through .data": through_data,
    "principal axes": lambda h: h @ torch.linalg.svd(h[:, 0]).Vh,
    "summed by a product": lambda h: h - h[:, 0].T @ torch.ones(len(h)).to(h),
    "batch norm": lambda h: F.batch_norm(h, None, None, training=True),
    "batch norm of tokens": lambda h: F.batch_norm(h.flatten(0, 1), None, None, training=True),
    "centred": lambda h: h - h.mean(0),
    "scaled": lambda h: h / h.abs().max(),
    "by the median": lambda h: h / h.median(),
    "mixup": lambda h: h + h[torch.tensor([1, 2, 3, 0])],
    "softmax": lambda h: h.softmax(0),
    "attention": lambda h: F.scaled_dot_product_attention(*[h.transpose(0, 1)] * 3).transpose(0, 1),
    "neighbours": lambda h: (torch.ones(S, S).to(h).triu() @ h.flatten(1)).view_as(h),
    "transposed": lambda h: h + h.transpose(0, 1),
}


@pytest.mark.parametrize("stated", [False, True])
@pytest.mark.parametrize("name", MIXINGS)
def test_rows_that_meet_where_no_gradient_passes(name, stated, device):
    model, x = net(device, lambda m, x: m.b(MIXINGS[name](m.a(x))), ["a"]), randn(device, S, S, S)
    keeps_rows = name not in ("softmax", "attention", "neighbours", "batch norm of tokens")
    backjac.extend(model, batch_dim=0 if stated and keeps_rows else None)
    assert_refused(model, model(x).sum(), errors.BackjacError, "depend on each other|were mixed", BatchL2Grad())


def test_sums_over_all_samples_do_not_mind_such_rows(device):
    model, x = net(device, lambda m, x: m.b(MIXINGS["batch norm"](m.a(x))), ["a"]), randn(device, 6, S)
    with backjac.extract(DiagGGNExact(), KFAC()):
        backjac.extend(model)(x).square().sum().backward()
    features = MIXINGS["batch norm"](model.a(x))
    torch.testing.assert_close(model.b.weight.diag_ggn_exact, 2 * features.square().sum(0).expand(S, S))


@pytest.mark.parametrize("split", [2, 3])
def test_heads_on_slices_of_the_batch(split, device):
    model, x = net(device, lambda m, x: (m.a(x[:split]), m.b(m.a(x)[split:]))), randn(device, 6, S)
    assert_batch_grad(model, torch.cat(backjac.extend(model)(x)).sin().sum(1))


def test_towers_whose_rows_are_out_of_line(device):
    model = backjac.extend(net(device, lambda m, x: m.a(x) + m.b(x).flip(0)))
    assert_refused(model, model(randn(device, S, S)).sum(), errors.CoupledSamplesError, "rows of others")


@pytest.mark.parametrize("size", [1, 2])
def test_a_loop_over_parts_of_a_batch(size, device):
    model, x, y = mlp(device)
    loss = sum(F.cross_entropy(model(a), b) for a, b in zip(x[:4].split(size), y[:4].split(size)))
    assert_refused(model, loss, errors.BatchError, "per_sample")


@pytest.mark.parametrize("size", [1, 2])
def test_passes_whose_rows_meet_are_the_same_samples(size, device):
    model, x, _ = mlp(device)
    assert_batch_grad(model, (model(x[:size]) - model(x[size : 2 * size])).square().sum(1))


def test_data_parallel_is_refused_by_name(device):
    model, x, _ = mlp(device)
    replica = model._replicate_for_data_parallel()  # as on a machine with several GPUs
    replica._modules = dict(model._modules)
    loss = replica(x).sum()
    del replica
    assert_refused(model, loss, errors.UnsupportedError, "DataParallel.*torchrun")
    wrapper = backjac.extend(nn.DataParallel(model))
    wrapper.device_ids, wrapper.forward = [0, 1], lambda x: model(x)
    assert_refused(model, wrapper(x).sum(), errors.UnsupportedError, "DataParallel.*torchrun")


# ---- the user's code sees nothing of it ----


def test_tensors_are_the_users_own(device):
    seen = []

    def forward(m, x):
        seen.extend([x, x + 1, m.a(x)])
        seen.append((type(seen[1]), repr(seen[1]), pickle.dumps(seen[1].tolist()), vars(seen[1])))
        return m.b(seen[2]), seen[1]

    model, x = net(device, forward, ["a"]), randn(device, S, S)
    model(x)
    plain, seen[:] = seen[3], []
    model.b.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    _, data = backjac.extend(model)(x)
    assert seen[0] is x and seen[1] is data and seen[4] is seen[2] and seen[3] == plain
    assert all(type(each) is torch.Tensor and b"backjac" not in pickle.dumps(each) for each in seen[:3])
    assert not torch.overrides.has_torch_function((x,))


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_no_mode_stays_behind_an_error(error, device):
    def fail(m, x):
        raise error

    model, x, _ = mlp(device, Net(fail))
    with pytest.raises(error):
        model(x)
    if error is KeyboardInterrupt:  # PyTorch runs no hook after it
        model[0](x)
    assert not torch.overrides.has_torch_function((x,))


def test_a_frozen_encoder_keeps_its_fast_path(device):
    """That path gives zeros for the padding."""
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(S, 2, S, batch_first=True), 1)
    forward = lambda m, x, mask: m.b(m.encoder(x, src_key_padding_mask=mask)).transpose(0, 1)  # noqa: E731
    model = net(device, forward, ["a", "encoder"], encoder=encoder).eval()
    x, mask = randn(device, S, S, S), torch.ones(S, S, dtype=torch.bool, device=device).triu(1)
    expected = model(x, mask)
    torch.testing.assert_close(backjac.extend(model)(x, mask), expected, rtol=0, atol=0)
    assert_batch_grad(model, model(x, mask).sin().sum((0, 2)))


def test_labels_are_computed_once_for_each_graph(device, monkeypatch):
    calls, label_steps = [], labelling._label_steps
    monkeypatch.setattr(labelling, "_label_steps", lambda *args: calls.append(None) or label_steps(*args))
    model, x, y = mlp(device)
    for _ in range(3):
        assert_batch_grad(model, shares_of(model(x + 1), y))
    assert len(calls) == 1


def test_a_state_that_is_carried_over_keeps_no_earlier_pass(device):
    def forward(m, x):
        m.state = m.a(x + m.state.detach())
        return m.state

    model, x = backjac.extend(net(device, forward)), randn(device, S, S)
    model.state, depths = torch.zeros_like(x), []
    for _ in range(4):
        assert_batch_grad(model, model(x).sum(1))
        labeller = labelling.Labeller()
        labeller.of_flow(model.state.grad_fn.metadata["backjac.entries"][0])
        depths.append(len(labeller._found))
    assert len(set(depths)) == 1


def test_a_detached_lookup_under_selective_checkpointing_still_trains(device):
    def forward(m, x):
        inner = lambda h: h * h[:, torch.arange(S, device=device).flip(0)].detach()  # noqa: E731
        contexts = lambda: create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])  # noqa: E731
        return checkpoint(lambda t: inner(m.a(t)), x, use_reentrant=False, context_fn=contexts)

    model, x = net(device, forward), randn(device, S, S)
    expected = torch.autograd.grad(model(x).sum(), model.a.weight)
    torch.testing.assert_close(torch.autograd.grad(backjac.extend(model)(x).sum(), model.a.weight), expected)


# ---- other ways into the graph ----

WAYS = {
    "nearest code": lambda m, x: m.b(m.codes(torch.cdist(m.a(x), m.codes.weight).min(1).indices)),
    "mapped layer": lambda m, x: m.b(torch.vmap(m.a)(x)),
    "mapped function": lambda m, x: m.a(torch.vmap(lambda row: row / row.detach().norm())(x)),
}


@pytest.mark.parametrize("name", WAYS)
def test_rows_that_are_mapped_or_looked_up(name, device):
    assert_as_one_by_one(net(device, WAYS[name], codes=nn.Embedding(S, S)), randn(device, S, S))


ARRAYS = {
    "as_tensor": (torch.Tensor.numpy, torch.as_tensor),
    "from_numpy": (torch.Tensor.numpy, torch.from_numpy),
    "constructor": (torch.Tensor.numpy, torch.FloatTensor),
    "nested lists": (torch.Tensor.tolist, torch.tensor),
    "list of arrays": (lambda x: list(x.numpy()), lambda rows: torch.tensor([row.tolist() for row in rows])),
    "dictionary": (lambda x: {"x": x.numpy(), "name": ["a"]}, lambda batch: torch.as_tensor(batch["x"])),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_a_model_that_takes_no_tensor(name, device):
    to_python, to_tensor = ARRAYS[name]
    model = net(device, lambda m, x: m.a(to_tensor(x).to(m.a.weight).transpose(0, 1)))
    assert_as_one_by_one(model, randn(device, S, S, S), loss=lambda m, x: squares(m, to_python(x.cpu())))
