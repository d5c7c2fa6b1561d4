"""KFAC, KFLR and KFRA: exact where theory says so, and equal to their definitions elsewhere."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import backjac
from backjac.engine.second_order import kfra
from backjac.errors import CoupledSamplesError, IndefiniteLossError, MemoryLimitError, UnsupportedError
from backjac.extensions import KFAC, KFLR, KFRA
from test.checks import assert_same, extracted, plain_mlp, randn, relative_error, stored
from test.reference import ggn, ggn_blocks, hessian_at, jacobian
from test.zoo import Net

L, Seq = nn.Linear, nn.Sequential
SHARINGS = ["expand", "reduce", "backpack"]


def matrix(factor):
    return factor.diag() if factor.dim() == 1 else factor


def blocks(factors):
    return {name: functools.reduce(torch.kron, [matrix(f).contiguous() for f in own]) for name, own in factors.items()}


def squares(f):
    return f.square().mean()


def entropy(f):
    return F.cross_entropy(f, torch.zeros_like(f[:, 0], dtype=torch.long))


# ---- where the factors are exact ----

EXACT = {  # the model, the shape of its input, the loss and the sharing
    "one_sample": (lambda: Seq(L(3, 5), nn.Tanh(), L(5, 4)), (1, 3), entropy, "expand"),
    "deep_linear": (lambda: Seq(L(3, 5), L(5, 4)), (6, 3), squares, "expand"),
    "independent_positions": (lambda: Seq(L(3, 5), L(5, 4)), (4, 2, 3), squares, "expand"),
    "mean_of_positions": (
        lambda: Net(lambda m, x: m.b(m.a(x).mean(1)), a=L(3, 5), b=L(5, 2)),
        (4, 6, 3),
        squares,
        "reduce",
    ),
    "convolution": (lambda: Seq(nn.Conv2d(2, 3, 2, padding=1), nn.Conv2d(3, 2, 1)), (3, 2, 3, 3), squares, "expand"),
    "pooled_convolution": (lambda: Seq(nn.Conv1d(2, 3, 2), nn.AdaptiveAvgPool1d(1)), (3, 2, 5), squares, "reduce"),
    "one_patch": (lambda: Seq(nn.Conv1d(2, 3, 4), nn.Flatten(), L(3, 2)), (3, 2, 4), squares, "backpack"),
}


@pytest.mark.parametrize("extension", [KFLR, KFRA])
@pytest.mark.parametrize("name", EXACT)
def test_exact_blocks(name, extension, device):
    build, shape, loss, sharing = EXACT[name]
    model, x = build().to(device, torch.float64), randn(device, *shape)
    expected = ggn_blocks(model, model(x), lambda f: 3 * loss(f))
    assert_same(blocks(extracted(model, lambda: 3 * loss(model(x)), extension(sharing))), expected)


def test_an_embedding_is_exact_under_least_squares(device):
    model, ids = Seq(nn.Embedding(6, 3), L(3, 2)).to(device, torch.float64), torch.randint(6, (4, 5), device=device)
    expected, found = ggn_blocks(model, model(ids), squares), extracted(model, lambda: squares(model(ids)), KFLR())
    assert [factor.shape for factor in found["0.weight"]] == [(6,), (3, 3)]
    assert_same(blocks(found), expected)


def test_a_parameter_with_no_kronecker_form_gets_its_block_or_its_diagonal(device):
    model, x = Seq(L(3, 4), nn.LayerNorm(4), nn.Tanh(), L(4, 3)).to(device, torch.float64), randn(device, 5, 3)
    block = ggn_blocks(model, model(x), entropy)["1.weight"]
    assert_same(extracted(model, lambda: entropy(model(x)), KFLR())["1.weight"], [block])
    assert_same(extracted(model, lambda: entropy(model(x)), KFLR(max_size=3))["1.weight"], [block.diagonal()])


# ---- the definitions ----


def input_factor(a, sharing):
    """From inputs [N, T, I]."""
    rows = a.mean(1) if sharing == "reduce" else a.flatten(0, 1)
    return rows.T @ rows / (len(rows) if sharing == "expand" else len(a))


def gradient_factor(curvature, entries, sharing):
    """From the curvature [D, D] of a sample's outputs, and the index among them, or -1, of each of [T, O]."""
    by_position = F.pad(curvature, (0, 1, 0, 1))[entries[:, :, None, None], entries]
    return torch.einsum("titj->ij" if sharing == "expand" else "tisj->ij", by_position)


def summed_ggn(output, z, loss):
    """[D, D]: the sum over samples of the GGN by their rows of ``z``."""
    return torch.einsum("ninj->ij", ggn(output, loss, z).view(len(z), -1, len(z), z[0].numel()))


def averaged_ggn(above, z, loss):
    """[D, D]: KFRA's recursion, through the layers ``above`` z."""
    values = [z]
    for layer in above:
        values.append(layer(values[-1]))
    curvature = summed_ggn(values[-1], values[-1], loss)
    for output, x in zip(values[:0:-1], values[-2::-1]):
        J = torch.einsum("ninj->nij", jacobian(output, x).view(len(x), -1, len(x), x[0].numel()))
        curvature = (J.mT @ curvature @ J).mean(0)
    return curvature


def defined_factors(layer, x, z, curvature, sharing):
    """Of the weight, and of the bias."""
    entries = torch.arange(z[0].numel(), device=z.device).view(z[0].shape)
    if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
        window = layer.kernel_size, layer.dilation, layer.padding, layer.stride
        if layer.transposed:  # the pixels of the input meet patches of the output
            bias = gradient_factor(curvature, entries.flatten(1).T, sharing)
            if sharing == "backpack":  # or, for weight.transpose(0, 1), what each entry of a filter is multiplied with
                units = torch.eye(layer.weight[:, 0].numel()).to(x).view(-1, *layer.weight[:, 0].shape).transpose(0, 1)
                unfolded = F.conv_transpose2d(x, units, None, layer.stride, layer.padding)
                return [bias, input_factor(unfolded.flatten(2).mT, sharing)], [bias]
            patches = F.unfold(entries[None].double() + 1, *window)[0].T.long() - 1
            return [input_factor(x.flatten(2).mT, sharing), gradient_factor(curvature, patches, sharing)], [bias]
        inputs = [input_factor(part, sharing) for part in F.unfold(x, *window).mT.chunk(layer.groups, 2)]
        rows = [gradient_factor(curvature, part.flatten(1).T, sharing) for part in entries.chunk(layer.groups)]
        return [torch.block_diag(*rows), sum(inputs) / layer.groups], [torch.block_diag(*rows)]
    gradients = gradient_factor(curvature, entries.view(-1, z.shape[-1]), sharing)
    if isinstance(layer, nn.Embedding):
        return [input_factor(F.one_hot(x, layer.num_embeddings).double(), sharing).diagonal(), gradients], None
    return [gradients, input_factor(x.view(len(x), -1, x.shape[-1]), sharing)], [gradients]


LAYERS = {  # the layer, and the shape of its input
    "linear": (lambda: L(3, 4), (5, 3)),
    "sequence": (lambda: L(3, 4), (3, 2, 3)),
    "convolution": (lambda: nn.Conv2d(2, 3, 2, stride=2, padding=1), (3, 2, 4, 3)),
    "grouped": (lambda: nn.Conv2d(4, 4, 2, groups=2), (3, 4, 3, 3)),
    "transposed": (lambda: nn.ConvTranspose2d(3, 2, 3, stride=2, padding=1), (3, 3, 2, 2)),
    "embedding": (lambda: nn.Embedding(4, 3), (3, 5)),
}


@pytest.mark.parametrize("extension", [KFLR, KFRA])
@pytest.mark.parametrize("sharing", SHARINGS)
@pytest.mark.parametrize("name", LAYERS)
def test_definition(name, sharing, extension, device):
    layer, shape = LAYERS[name][0]().to(device, torch.float64), LAYERS[name][1]
    x = torch.randint(4, shape, device=device) if name == "embedding" else randn(device, *shape)
    z = layer(x)
    above = Seq(nn.Tanh(), nn.Flatten(), L(z[0].numel(), 4), nn.Sigmoid(), L(4, 3)).to(z)
    curvature = summed_ggn(above(z), z, entropy) if extension is KFLR else averaged_ggn(above, z, entropy)
    weight, bias = defined_factors(layer, x, z, curvature, sharing)
    model = Seq(layer, above)
    found = extracted(model, lambda: entropy(model(x)), extension(sharing))
    assert_same(found["0.weight"], weight)
    assert_same(found.get("0.bias"), bias)


@pytest.mark.parametrize("sharing", SHARINGS)
def test_the_uses_of_a_weight_count_as_positions(sharing, device):
    model, x = Net(lambda m, x: m.a(m.a(x).tanh()), a=L(3, 3)).to(device, torch.float64), randn(device, 4, 3)
    first = model.a(x)
    second = model.a(first.tanh())
    J = torch.stack([jacobian(second, each).view(12, 4, 3) for each in (first, second)], 2).flatten(1)
    curvature = torch.einsum("ninj->ij", (J.T @ hessian_at(entropy, second) @ J).view(4, 6, 4, 6))
    weight, bias = defined_factors(model.a, torch.stack([x, first.tanh()], 1), x.new_empty(4, 2, 3), curvature, sharing)
    assert_same(extracted(model, lambda: entropy(model(x)), KFLR(sharing)), {"a.weight": weight, "a.bias": bias})


@pytest.mark.parametrize("sharing", SHARINGS)
def test_a_term_of_the_loss_that_reaches_one_use_alone(sharing, device):
    model, x = L(3, 4).to(device, torch.float64), randn(device, 5, 2, 3)

    def loss(z):
        return entropy(z[0]) + squares(z[1])

    z = model(x)
    weight, bias = defined_factors(model, x, z, summed_ggn(z, z, lambda z: loss(z.unbind(1))), sharing)
    found = extracted(model, lambda: loss([model(part) for part in x.unbind(1)]), KFLR(sharing))
    assert_same(found, {"weight": weight, "bias": bias})


def test_a_tied_embedding_has_the_partial_traces_of_its_two_uses(device):
    untied = Seq(nn.Embedding(5, 3), nn.Tanh(), L(3, 5, bias=False)).to(device, torch.float64)
    untied[2].weight.data.copy_(untied[0].weight)
    ids = torch.randint(5, (4, 2), device=device)
    uses = sum(blocks(extracted(untied, lambda: entropy(untied(ids).mT), KFLR())).values()).view(5, 3, 5, 3)
    untied[2].weight = untied[0].weight
    block = blocks(extracted(untied, lambda: entropy(untied(ids).mT), KFLR()))["0.weight"].view(5, 3, 5, 3)
    for trace in ("aibi->ab", "aiaj->ij"):
        assert_same(torch.einsum(trace, block), torch.einsum(trace, uses))


@pytest.mark.parametrize("extension", [KFLR, KFRA])
def test_large_factors_are_diagonal(extension, device):
    model, x = plain_mlp(device), randn(device, 6, 3)
    dense, mixed = (extracted(model, lambda: entropy(model(x)), extension(max_size=size)) for size in (5, 4))
    assert_same(mixed, {name: [f.diagonal() if len(f) > 4 else f for f in own] for name, own in dense.items()})


# ---- sampling ----


@pytest.mark.parametrize("sharing", SHARINGS)
def test_sampled_factors_converge(sharing, device):
    model = Seq(nn.Conv1d(2, 3, 2), nn.Tanh(), nn.Flatten(), L(9, 3)).to(device, torch.float64)
    x = randn(device, 32, 2, 4)
    exact, sampled = (
        blocks(extracted(model, lambda: entropy(model(x)), each)) for each in (KFLR(sharing), KFAC(300, sharing))
    )
    assert relative_error(sampled, exact) < 0.05


def test_sampled_expand_factors_work_with_batch_statistics(device):
    model = Seq(L(3, 4), nn.BatchNorm1d(4), nn.Tanh(), L(4, 3)).to(device, torch.float64)
    x = randn(device, 12, 3)
    z = model[0](x)
    expected = [summed_ggn(model[1:](z), z, entropy), x.T @ x / len(x)]
    found = extracted(model, lambda: entropy(model(x)), KFAC(800))
    assert relative_error(dict(enumerate(found["0.weight"])), dict(enumerate(expected))) < 0.06


@pytest.mark.parametrize("extension", [KFAC(sharing="reduce"), KFAC(sharing="backpack"), KFLR(), KFRA()])
def test_the_other_kinds_refuse_batch_statistics(extension, device):
    model, x = Seq(L(3, 4), nn.BatchNorm1d(4), L(4, 3)).to(device, torch.float64), randn(device, 6, 3)
    with pytest.raises(CoupledSamplesError, match="BatchNorm"):
        extracted(model, lambda: entropy(model(x)), extension)


# ---- KFRA's chains ----

STEPS = {  # from [N, 2, 4, 4]
    "max_pool": lambda: nn.MaxPool2d(3, 2, 1),
    "adaptive_max_pool": lambda: nn.AdaptiveMaxPool2d(3),
    "average_pool": lambda: nn.AvgPool2d(2),
    "padding": lambda: nn.ZeroPad2d((1, 0, 0, 1)),
    "convolution": lambda: nn.Conv2d(2, 3, 2),
    "stored_statistics": lambda: nn.BatchNorm2d(2).eval(),
    "layer_norm": lambda: nn.LayerNorm(4),
    "softmax": lambda: nn.Softmax(1),
    "square": lambda: Net(lambda m, x: x * x),
    "samples_inside": lambda: Net(lambda m, x: m.a(x.transpose(0, 2)).transpose(0, 2), a=L(4, 2)),
    "channels_last": lambda: Net(lambda m, x: F.max_pool2d(x.contiguous(memory_format=torch.channels_last), 2)),
}


@pytest.mark.parametrize("samples", [1, 3])
@pytest.mark.parametrize("name", STEPS)
def test_the_recursion_through_each_kind_of_step(name, samples, device):
    layer, step = nn.Conv2d(1, 2, 1).to(device, torch.float64), STEPS[name]().to(device, torch.float64)
    x = randn(device, samples, 1, 4, 4)
    z = layer(x)
    above = Seq(step, nn.Flatten(), nn.Tanh(), L(step(z)[0].numel(), 3)).to(z)
    weight, _ = defined_factors(layer, x, z, averaged_ggn(above, z, entropy), "reduce")
    model = Seq(layer, above)
    assert_same(extracted(model, lambda: entropy(model(x)), KFRA("reduce"))["0.weight"], weight)


def test_kfra_in_small_chunks(device, monkeypatch):
    model, x = Seq(L(3, 9), nn.LayerNorm(9), L(9, 8), L(8, 4)).to(device, torch.float64), randn(device, 2, 3)
    expected = averaged_ggn(model[1:], model[0](x), entropy)
    whole = extracted(model, lambda: entropy(model(x)), KFRA())
    monkeypatch.setattr(kfra, "working_bytes", lambda device: 300)
    assert_same(extracted(model, lambda: entropy(model(x)), KFRA()), whole)
    assert_same(whole["0.bias"], [expected])


def test_kfra_for_a_scale_and_an_unused_layer(device):
    model = Net(lambda m, x: m.head(m.norm(x).tanh()), norm=nn.LayerNorm(4), head=L(4, 3), unused=L(2, 3))
    model, x = model.to(device, torch.float64), randn(device, 5, 4)
    curvature, normalised = averaged_ggn([torch.tanh, model.head], model.norm(x), entropy), F.layer_norm(x, [4])
    found = extracted(model, lambda: entropy(model(x)), KFRA())
    assert_same(found["norm.weight"], [curvature * (normalised.T @ normalised) / 5])
    assert_same(found["unused.weight"], [x.new_zeros(3, 3), x.new_zeros(2, 2)])


NO_CHAINS = {
    "residual": (lambda m, x: (h := m.a(x)) + m.b(h).tanh(), "branches meet at Add"),
    "reused": (lambda m, x: m.a(m.a(x)), "has no single layer"),
    "split": (lambda m, x: torch.mul(*m.a(x).chunk(3, 1)[:2]), "branches"),
    "sorted": (lambda m, x: m.a(x)[x[:, 0].argsort()], "reordered"),
    "idle_branch": (lambda m, x: torch.cat([m.a(x), m.b(x[:0])]) + m.a(x), "has no single layer"),
    "two_outputs": (lambda m, x: (m.a(x), m.b(x)), "several tensors"),
}


@pytest.mark.parametrize("name", NO_CHAINS)
def test_kfra_refuses_other_graphs(name, device):
    forward, cause = NO_CHAINS[name]
    model, x = Net(forward, a=L(3, 3), b=L(3, 3)).to(device, torch.float64), randn(device, 6, 3)
    with pytest.raises(UnsupportedError, match=f"only for a chain of layers, but .*{cause}"):
        extracted(model, lambda: sum(map(squares, model(x))), KFRA())
    assert all(p.grad is None for p in model.parameters())


def test_kfra_refuses_complex_activations(device):
    model, x = Net(lambda m, x: torch.fft.fft(m.a(x)).abs(), a=L(3, 4)).to(device, torch.float64), randn(device, 6, 3)
    with pytest.raises(UnsupportedError, match="are complex. Use KFLR"):
        extracted(model, lambda: squares(model(x)), KFRA())


def test_kfra_refuses_a_matrix_that_cannot_fit(device):
    model, x = nn.Conv1d(1, 2, 1).to(device), torch.randn(2, 1, 1000, device=device)
    backjac.set_memory_limit(10**7)
    try:
        with pytest.raises(MemoryLimitError, match="2000 by 2000.*KFLR"):
            extracted(model, lambda: F.mse_loss(model(x), x.expand(-1, 2, -1)), KFRA())
    finally:
        backjac.set_memory_limit(None)


# ---- around the backward pass ----


@pytest.mark.parametrize("extension", [KFAC, KFLR, KFRA])
def test_an_indefinite_loss_is_refused(extension, device):
    model, x = plain_mlp(device), randn(device, 6, 3)
    with pytest.raises(IndefiniteLossError):
        extracted(model, lambda: model(x).sin().sum(), extension())


@pytest.mark.parametrize("sharing", SHARINGS)
def test_micro_batches(sharing, device):
    model, x, extension = plain_mlp(device), randn(device, 5, 2, 3), KFLR(sharing)
    whole = extracted(model, lambda: entropy(model(x).mT), extension)
    model.zero_grad()
    with backjac.extract(extension, accumulate=True):
        for part in x.split(2):
            (entropy(model(part).mT) * len(part) / 5).backward()
    assert_same(stored(model, extension), whole)


def test_kfra_refuses_micro_batches():
    with pytest.raises(UnsupportedError, match="KFRA of a whole batch"):
        backjac.extract(KFRA(), accumulate=True)


@pytest.mark.parametrize("extension", [KFLR, KFRA])
def test_autocast(extension, device):
    model, x = plain_mlp(device), randn(device, 6, 3)
    expected = blocks(extracted(model, lambda: entropy(model(x)), extension()))
    with torch.autocast(device.type, torch.bfloat16):
        found = extracted(model.float(), lambda: entropy(model(x.float())), extension())
    assert all(factor.dtype == torch.float32 for own in found.values() for factor in own)
    assert relative_error(blocks(found), expected) < 0.05


@pytest.mark.parametrize("extension", [KFAC, KFLR, KFRA])
def test_meta_device(extension):
    model = Seq(nn.Conv2d(1, 2, 2), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), L(8, 3)).to("meta")
    found = extracted(model, lambda: entropy(model(torch.empty(3, 1, 5, 5, device="meta"))), extension())
    assert all(factor.is_meta for own in found.values() for factor in own)


@pytest.mark.parametrize("extension", [KFAC, KFLR, KFRA])
@pytest.mark.parametrize("options", [{"sharing": "mean"}, {"max_size": 0}, {"max_size": 2.5}])
def test_arguments_are_checked(extension, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        extension(**options)


def test_a_model_in_place_of_options_is_sent_to_the_optimizer():
    with pytest.raises(ValueError, match=r"backjac\.optim\.KFAC"):
        KFAC(nn.Linear(2, 2))
