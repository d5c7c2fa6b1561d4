"""The GGN diagonals and roots, for every kind of loss."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import backjac
from backjac.engine import Objective
from backjac.engine.backward.loss import LossCurvature
from backjac.errors import CoupledSamplesError, IndefiniteLossError, MemoryLimitError
from backjac.extensions import (
    GGNMP,
    BatchDiagGGNExact,
    BatchDiagGGNMC,
    DiagGGNExact,
    DiagGGNMC,
    DiagHessian,
    SqrtGGNExact,
    SqrtGGNMC,
)
from backjac.losses import DiagonalHessian
from backjac.losses.registry import HESSIANS
from test import reference
from test.checks import assert_same, extracted, plain_mlp, randn, relative_error, stored
from test.reference import diagonals, ggn_blocks, hessian_blocks
from test.zoo import CASES, Net

N, T, C = 4, 3, 5


@pytest.fixture
def model(device):
    return backjac.extend(plain_mlp(device, (2, 3, C)))


@pytest.fixture
def x(device):
    return randn(device, N, T, 2)


def grams(roots):
    return {name: (S := root.reshape(len(root) * root.shape[1], -1)).T @ S for name, root in roots.items()}


def by_sample(model, cut, loss):
    """[N, *p.shape]: the diagonal of each J_nᵀ H_n J_n, where ``cut`` has the samples on axis 0."""
    H = reference.hessian_at(loss, cut)
    return {
        name: (J * torch.tensordot(H, J, 1)).unflatten(0, (len(cut), -1)).sum(1)
        for name, J in reference.loop(cut.flatten(), model).items()
    }


def check(model, enters, loss, has_root=True):
    """``enters()`` makes what the GGN takes the loss's Hessian by."""
    blocks, shares = ggn_blocks(model, enters(), loss), by_sample(model, enters(), loss)
    with backjac.extract(DiagGGNExact(), BatchDiagGGNExact(), GGNMP(), *[SqrtGGNExact()] * has_root):
        loss(enters()).backward()
    assert_same(stored(model, DiagGGNExact), diagonals(model, blocks))
    assert_same(stored(model, BatchDiagGGNExact), shares)
    for name, p in reference.trainable(model).items():
        assert_same(p.ggnmp(p[None]).flatten(), blocks[name] @ p.flatten())
    if has_root:
        assert_same(grams(stored(model, SqrtGGNExact)), blocks)


def has_closed_form(scalar):
    return LossCurvature(Objective([scalar], [torch.ones_like(scalar)])).terms is not None


# ---- every option of the common losses ----


def labels(x, padded=False):
    y = torch.arange(N * T, device=x.device).view(N, T) * 2 % C
    return y.masked_fill(torch.ones_like(y, dtype=torch.bool).triu(), -100) if padded else y  # one sample has none


def weights(x):
    return torch.linspace(0.2, 3, C).to(x)


def fractions(x):
    return randn(x.device, N, C, T).softmax(1)


CE, BCE = (nn.CrossEntropyLoss, F.cross_entropy), (nn.BCEWithLogitsLoss, F.binary_cross_entropy_with_logits)
OPTIONS = {  # for logits [N, C, T]: the module and the function, and what makes the target and the options
    "labels": (CE, lambda x: (labels(x), {})),
    "padding": (CE, lambda x: (labels(x, True), {})),
    "ignore_index": (CE, lambda x: (labels(x), {"ignore_index": 2})),
    "class_weights": (CE, lambda x: (labels(x, True), {"weight": weights(x)})),
    "smoothing": (CE, lambda x: (labels(x, True), {"label_smoothing": 0.2, "weight": weights(x)})),
    "soft_targets": (CE, lambda x: (fractions(x), {"label_smoothing": 0.1, "weight": weights(x)})),
    "unnormalised_targets": (CE, lambda x: (fractions(x).square(), {})),
    "squares": ((nn.MSELoss, F.mse_loss), lambda x: (fractions(x), {})),
    "bits": (BCE, lambda x: (fractions(x).round(), {})),
    "soft_bits": (BCE, lambda x: (fractions(x), {"pos_weight": weights(x)[:, None], "weight": weights(x)[:T]})),
}


@pytest.mark.parametrize("form", ["extended", "module", "function"])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("name", OPTIONS)
def test_closed_forms(name, reduction, form, model, x):
    (module, function), make = OPTIONS[name]
    target, options = make(x)
    module = module(reduction=reduction, **options)
    module = backjac.extend(module) if form == "extended" else module

    def loss(f):
        value = function(f.mT, target, reduction=reduction, **options) if form == "function" else module(f.mT, target)
        return 3 * value.mean()

    assert has_closed_form(loss(model(x)))
    check(model, lambda: model(x), loss)


LAYOUTS = {  # for logits [N, T, C] and labels [N, T]
    "flattened": lambda f, y: (f.view(-1, C), y.flatten()),
    "shifted": lambda f, y: (f[:, :-1].reshape(-1, C), y[:, 1:].flatten()),
    "masked": lambda f, y: (f[y >= 0], y[y >= 0]),
    "time_major": lambda f, y: (f.transpose(0, 1).reshape(-1, C), y.T.flatten()),
    "last_position": lambda f, y: (f[:, -1], y[:, 0]),
    "temperature": lambda f, y: (f.mT / 0.5, y),
    "some_classes": lambda f, y: (f[..., :3].mT, y.clamp(max=2)),
    "repeated": lambda f, y: (torch.cat([f, f.flip(1)]).mT, torch.cat([y, y])),
}


@pytest.mark.parametrize("extended", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_rearranged_logits(layout, extended, model, x):
    entropy = backjac.extend(nn.CrossEntropyLoss()) if extended else F.cross_entropy

    def loss(f):
        return entropy(*LAYOUTS[layout](f, labels(x, True)))

    assert has_closed_form(loss(model(x)))
    check(model, lambda: model(x), loss)


def test_a_time_major_model(model, x):
    expected = by_sample(model, model(x), lambda f: F.cross_entropy(f.mT, labels(x)))
    backjac.extend(model, batch_dim=1)
    with backjac.extract(BatchDiagGGNExact()):
        F.cross_entropy(model(x.transpose(0, 1)).flatten(0, 1), labels(x).T.flatten()).backward()
    assert_same(stored(model, BatchDiagGGNExact), expected)


@pytest.mark.parametrize("name", ["hf/gpt2", "hf/bert"])
def test_a_loss_inside_a_hugging_face_model(name, device):
    case = CASES[name]().to(device)
    model, mask, y = case.model.core, torch.ones_like(case.x), case.y.clone()
    mask[0, -1], y[0] = 0, -100
    y.view(-1)[-1] = y.view(-1)[-1] if name == "hf/bert" else -100
    batch = {"input_ids": case.x, "attention_mask": mask, "labels": y}

    def loss(f):
        return F.cross_entropy(f, y) if name == "hf/bert" else F.cross_entropy(f[:, :-1].mT, y[:, 1:])

    with reference.twice_differentiable(model):
        expected = by_sample(model, model(**batch).logits, loss)
    assert has_closed_form(backjac.extend(model)(**batch).loss)
    found = extracted(model, lambda: model(**batch).loss, BatchDiagGGNExact())
    assert_same(found, expected, 1e-5)  # GPT-2's loss casts the logits to float32


# ---- other losses ----


def dice(f, y):
    p = f.sigmoid().flatten(1)
    return (1 - 2 * (p * y.flatten(1)).sum(1) / (p.sum(1) + y.flatten(1).sum(1))).mean()


CONVEX = {  # of outputs [N, T, C] and targets of that shape
    "huber": lambda f, y: F.huber_loss(f, y, delta=0.5),
    "poisson": F.poisson_nll_loss,
    "partly absolute": lambda f, y: F.l1_loss(f, y) + F.mse_loss(f[:, 0], y[:, 0]),
    "divergence": lambda f, y: F.kl_div(f.log_softmax(2), y, reduction="batchmean"),
    "quartic": lambda f, y: (f - y).pow(4).sum(),
    "exponential": lambda f, y: (2 ** (f - y)).sum(),
    "dense": lambda f, y: (f.cumsum(2) - y).square().sum() + f.logsumexp(1).sum(),
    "two_terms": lambda f, y: F.cross_entropy(f.mT, y.mT) + 0.3 * F.mse_loss(f, y),
    "a_negative_term": lambda f, y: F.mse_loss(f, y) - 0.5 * F.mse_loss(f, 2 * y),
    "weighted_samples": lambda f, y: F.cross_entropy(f.mT, y.mT, reduction="none").sum(1) @ y[:, 0, 0],
    "broadcast_target": lambda f, y: (f[..., None] - y[..., None, :]).square().mean(),
}
INDEFINITE = {
    "dice": dice,
    "gaussian": lambda f, y: F.gaussian_nll_loss(f[..., 0], 5 * y[..., 0], f[..., 1].exp() + f[..., 2].square()),
    "sine": lambda f, y: (3 * f).sin().sum(),
    "ascent": lambda f, y: -F.cross_entropy(f.mT, y.mT),
    "sigmoid_then_squares": lambda f, y: F.mse_loss((5 * f).sigmoid(), 3 * y),
}
COUPLING = {
    "contrastive": lambda f: F.cross_entropy(f[:, 0] @ f[:, 1].T, torch.arange(N, device=f.device)),
    "batch_dice": lambda f: dice(f[None], torch.ones_like(f[None])),
    "root_mean_square": lambda f: f.square().mean().sqrt(),
    "softmax_over_samples": lambda f: -f.log_softmax(0)[0].sum(),
    "squares_of_the_mean": lambda f: F.mse_loss(f.mean(0), torch.ones_like(f[0])),
    "neighbours": lambda f: F.mse_loss(f[1:], f[:-1]),
    "shifted_differences": lambda f: F.mse_loss(f - f.roll(1, 0), torch.ones_like(f)),
}


@pytest.mark.parametrize("name", CONVEX)
def test_convex_losses(name, model, x):
    y = fractions(x).mT
    check(model, lambda: model(x), lambda f: CONVEX[name](f, y))


@pytest.mark.parametrize("name", INDEFINITE)
def test_indefinite_losses_have_diagonals_but_no_root(name, model, x):
    y = fractions(x).mT
    for extension in (SqrtGGNExact(), SqrtGGNMC(), DiagGGNMC(), BatchDiagGGNMC()):
        with pytest.raises(IndefiniteLossError, match="negative eigenvalues"):
            extracted(model, lambda: INDEFINITE[name](model(x), y), extension)
    assert all(p.grad is None for p in model.parameters())
    check(model, lambda: model(x), lambda f: INDEFINITE[name](f, y), has_root=False)


@pytest.mark.parametrize("extension", [DiagGGNExact, DiagGGNMC, SqrtGGNExact])
@pytest.mark.parametrize("name", COUPLING)
def test_a_loss_that_couples_samples_is_refused(name, extension, model, x):
    with pytest.raises(CoupledSamplesError, match="loss couples"):
        extracted(model, lambda: COUPLING[name](model(x)), extension())


def test_dense_loss_hessians_that_cannot_fit_are_refused(model, x):
    backjac.set_memory_limit(10_000)
    try:
        with pytest.raises(MemoryLimitError, match="15 by 15"):
            extracted(model, lambda: dice(model(x), fractions(x)), DiagGGNExact())
    finally:
        backjac.set_memory_limit(None)


# ---- where the loss begins ----


@pytest.mark.parametrize("glue", [torch.sigmoid, lambda f: f.softmax(2), lambda f: f[:, 0] * f[:, 1]])
@pytest.mark.parametrize("module", [nn.MSELoss, nn.HuberLoss])
def test_glue_before_an_extended_loss_belongs_to_the_model(glue, module, model, x):
    loss, target = backjac.extend(module()), torch.randn_like(glue(model(x)))
    check(model, lambda: glue(model(x)), lambda f: loss(f, target))


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("extended", [False, True])
def test_a_log_softmax_before_nll_belongs_to_the_loss(inside, extended, model, x):
    expected = diagonals(model, ggn_blocks(model, model(x), lambda f: F.cross_entropy(f.mT, labels(x))))
    nll = backjac.extend(nn.NLLLoss()) if extended else F.nll_loss
    forward = Net(lambda m, x: m.core(x).log_softmax(2), core=model)
    forward = backjac.extend(forward) if inside else forward
    with backjac.extract(DiagGGNExact()):
        nll(forward(x).mT, labels(x)).backward()
    assert_same(stored(model, DiagGGNExact), expected)


@pytest.mark.parametrize("together", [False, True])
def test_two_forward_passes(together, model, x):
    def loss(first, second):
        return F.cross_entropy(first.mT, labels(x)) + F.mse_loss(second, first if together else torch.ones_like(first))

    expected = by_sample(model, torch.stack([model(x), model(2 * x)], 1), lambda f: loss(*f.unbind(1)))
    assert_same(extracted(model, lambda: loss(model(x), model(2 * x)), BatchDiagGGNExact()), expected)


def test_a_penalty_is_no_part_of_the_ggn(model, x):
    def loss(f):
        return F.cross_entropy(f.mT, labels(x)) + model[0].weight.square().sum()

    check(model, lambda: model(x), loss)


class Quartic(nn.Module):
    def forward(self, f, y):
        return (f - y).pow(4).sum()


def test_a_registered_hessian_is_used(model, x, request):
    calls, y, loss = [], fractions(x).mT, backjac.extend(Quartic())
    request.addfinalizer(lambda: HESSIANS.pop(Quartic))

    @backjac.register_loss(Quartic)
    def _(module, f, y):
        calls.append(module)
        return DiagonalHessian(12 * (f - y).square())

    def scalar(f):
        return 3 * loss(f, y) + F.mse_loss(f, y)

    check(model, lambda: model(x), scalar)
    assert calls
    assert has_closed_form(scalar(model(x)))
    expected = diagonals(model, hessian_blocks(model, scalar(model(x))))
    assert_same(extracted(model, lambda: scalar(model(x)), DiagHessian()), expected)


# ---- sampling ----

SAMPLED = {
    "padded_entropy": lambda f, y: F.cross_entropy(f.mT, labels(f, True), weights(f), label_smoothing=0.1),
    "squares": F.mse_loss,
    "bits": lambda f, y: F.binary_cross_entropy_with_logits(f, y, pos_weight=weights(f)),
    **{name: CONVEX[name] for name in ("poisson", "dense", "two_terms")},
}


@pytest.mark.parametrize("name", SAMPLED)
def test_sampled_quantities_converge(name, model, x):
    y, draws = fractions(x).mT, 2000
    blocks = ggn_blocks(model, model(x), lambda f: 3 * SAMPLED[name](f, y))
    shares = by_sample(model, model(x), lambda f: 3 * SAMPLED[name](f, y))
    with backjac.extract(DiagGGNMC(draws), BatchDiagGGNMC(draws), SqrtGGNMC(draws)):
        (3 * SAMPLED[name](model(x), y)).backward()
    assert model[0].weight.sqrt_ggn_mc.shape == (draws, N, 3, 2)
    assert relative_error(stored(model, DiagGGNMC), diagonals(model, blocks)) < 0.08
    assert relative_error(stored(model, BatchDiagGGNMC), shares) < 0.08
    assert relative_error(grams(stored(model, SqrtGGNMC)), blocks) < 0.08


@pytest.mark.parametrize("extension", [DiagGGNMC, BatchDiagGGNMC, SqrtGGNMC])
def test_draws_come_from_the_generator_alone(extension, model, x):
    state = torch.get_rng_state()
    first, same, other = (
        extracted(model, lambda: F.cross_entropy(model(x).mT, labels(x)), extension(generator=generator))
        for generator in (torch.Generator().manual_seed(seed) for seed in (1, 1, 2))
    )
    assert_same(first, same)
    assert relative_error(other, first) > 0.01
    assert torch.equal(torch.get_rng_state(), state)


# ---- around the backward pass ----


def test_subsampled_roots(model, x):
    whole, part = (
        extracted(model, lambda: F.cross_entropy(model(x).mT, labels(x)), SqrtGGNExact(kept)) for kept in (None, [2, 0])
    )
    assert_same(part, {name: root[:, [2, 0]] for name, root in whole.items()})


def test_micro_batches_of_other_lengths(model, x):
    y = labels(x)
    y[:2, 2] = -100
    blocks = ggn_blocks(model, model(x), lambda f: F.cross_entropy(f.mT, y, reduction="sum"))
    shares = by_sample(model, model(x), lambda f: F.cross_entropy(f.mT, y, reduction="sum"))
    with backjac.extract(DiagGGNExact(), BatchDiagGGNExact(), SqrtGGNExact(), accumulate=True):
        for part in ((slice(2), slice(2)), slice(2, None)):
            F.cross_entropy(model(x[part]).mT, y[part], reduction="sum").backward()
    assert_same(stored(model, DiagGGNExact), diagonals(model, blocks))
    assert_same(stored(model, BatchDiagGGNExact), shares)
    assert_same(grams(stored(model, SqrtGGNExact)), blocks)


@pytest.mark.parametrize("name", ["two_terms", "poisson", "dense", "divergence"])
def test_nan_stays_in_its_sample(name, model, x):
    y = fractions(x).mT
    clean = by_sample(model, model(x), lambda f: CONVEX[name](f, y))
    x[1, 0, 0] = torch.nan
    with backjac.extract(BatchDiagGGNExact(), BatchDiagGGNMC()):
        CONVEX[name](model(x), y).backward()
    for key, p in model.named_parameters():
        assert_same(p.diag_ggn_exact_batch[[0, 2, 3]], clean[key][[0, 2, 3]])
        assert p.diag_ggn_mc_batch[[0, 2, 3]].isfinite().all()
    assert model[0].weight.diag_ggn_exact_batch[1].isnan().any()


@pytest.mark.parametrize("name", ["two_terms", "poisson", "dense"])
def test_autocast(name, model, x):
    y = fractions(x).mT
    expected = diagonals(model, ggn_blocks(model, model(x), lambda f: CONVEX[name](f, y)))
    with torch.autocast(x.device.type, torch.bfloat16), backjac.extract(DiagGGNExact(), SqrtGGNExact()):
        CONVEX[name](model.float()(x.float()), y.float()).backward()
    assert all(p.diag_ggn_exact.dtype == torch.float32 for p in model.parameters())
    assert relative_error(stored(model, DiagGGNExact), expected) < 0.05


@pytest.mark.parametrize("extension", [DiagGGNExact, BatchDiagGGNExact, SqrtGGNExact, DiagGGNMC, SqrtGGNMC])
def test_meta_device(extension):
    model, x = plain_mlp("meta", (2, 3, C)), torch.empty(N, T, 2, dtype=torch.float64, device="meta")
    found = extracted(model, lambda: CONVEX["two_terms"](model(x), x.new_empty(N, T, C)), extension())
    assert all(value.is_meta for value in found.values())
