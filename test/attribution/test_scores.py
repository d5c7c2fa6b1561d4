"""`influence` and `self_influence` against dense algebra on gradients from plain autograd."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import backjac
from backjac import errors, operators
from backjac.blocks import Block, linear_maps
from test.attribution.dense import LanguageModel, assert_close, batched, classifier, gradients, inverse, text
from test.zoo import CASES, FLOAT32_INSIDE

pytestmark = pytest.mark.filterwarnings("ignore::backjac.errors.SlowPathWarning")

CURVATURES = {
    "ggn": operators.GGN,
    "hessian": operators.Hessian,
    "kfac": operators.Kronecker,
    "ekfac": functools.partial(operators.Kronecker, kind="ggn", ekfac=True),
    "diagonal": operators.Diagonal,
    "indefinite diagonal": functools.partial(operators.Diagonal, kind="hessian"),
}


def next_token(logits, labels, reduction="mean", **options):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction=reduction, **options)


def masked_mean(logits, labels):
    terms, mask = F.cross_entropy(logits.mT, labels, reduction="none"), labels != -100
    return (terms * mask).sum() / mask.sum()


@pytest.mark.parametrize("name", CURVATURES)
def test_every_curvature(name, device):
    (model, x, y), loss = classifier(device), nn.CrossEntropyLoss()
    curvature, grads = CURVATURES[name](model, loss, (x, y)), gradients(model, loss, x, y)
    expected, options = grads @ inverse(curvature, 0.1) @ grads.T, {"curvature": curvature, "damping": 0.1}
    assert_close(backjac.influence(model, loss, batched(x, y, 3), (x[5:], y[5:]), **options), expected[5:])
    assert_close(backjac.self_influence(model, loss, batched(x, y, 3), **options), expected.diagonal())
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize("name", [name for name in CASES if name != "graph/checkpoint_reentrant"][::3])
def test_zoo(name, device):
    case = CASES[name]().to(device)
    grads, data = gradients(case.model, case.loss, case.x, case.y).nan_to_num(), (case.x, case.y)
    assert_close(
        backjac.influence(case.model, case.loss, data, data), grads @ grads.T, 1e-5 if name in FLOAT32_INSIDE else 1e-8
    )


@pytest.mark.parametrize("size", [3, 6])
def test_ekfac_of_convolutions(size):
    layers = nn.Conv2d(2, 6, 2), nn.Tanh(), nn.Conv2d(6, 4, 2, groups=2), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model, data = nn.Sequential(*layers).double(), (torch.randn(5, 2, size, size).double(), torch.randint(4, (5,)))
    curvature, grads = CURVATURES["ekfac"](model, F.cross_entropy, data), gradients(model, F.cross_entropy, *data)
    found = backjac.influence(model, F.cross_entropy, data, data, curvature=curvature, damping=0.01)
    assert_close(found, grads @ inverse(curvature, 0.01) @ grads.T)


def test_ekfac_of_a_language_model_with_tied_weights(device):
    model, data = LanguageModel().to(device), text(device=device)
    curvature, grads = CURVATURES["ekfac"](model, next_token, data), gradients(model, next_token, *data)
    expected, options = grads @ inverse(curvature, 0.01) @ grads.T, {"curvature": curvature, "damping": 0.01}
    assert_close(backjac.influence(model, next_token, data, data, **options), expected)
    assert_close(backjac.self_influence(model, next_token, data, **options), expected.diagonal())


WEIGHTS = torch.arange(1.0, 7, dtype=torch.float64)
LOSSES = {
    "sum": functools.partial(next_token, reduction="sum"),
    "mean over labels": next_token,
    "scaled": lambda z, y: next_token(z, y) / 4,
    "class weights": lambda z, y: next_token(z, y, weight=WEIGHTS),
    "smoothed": functools.partial(next_token, label_smoothing=0.1),
    "classes first": lambda z, y: F.cross_entropy(z.mT, y),
    "time first": lambda z, y: F.cross_entropy(z.transpose(0, 1).flatten(0, 1), y.T.flatten()),
    "selected": lambda z, y: F.cross_entropy(z[y >= 0], y[y >= 0]),
    "selected terms": lambda z, y: F.cross_entropy(z.mT, y, reduction="none")[y >= 0].mean(),
    "selected hinge": lambda z, y: z[..., 0].relu()[y >= 0].mean(),
    "masked": masked_mean,
    "mean with padding": lambda z, y: F.cross_entropy(z.mT, y, reduction="none").mean(),
    "mean of sums": lambda z, y: next_token(z, y, "sum") / len(y),
    "sum of means": lambda z, y: z.square().mean((1, 2)).sum(),
    "mean of means": lambda z, y: z.square().mean(0).mean(),
    "with a term of weight zero": lambda z, y: next_token(z, y) + 0 * z.sum(),
    "squared error": lambda z, y: F.mse_loss(z, torch.ones_like(z)),
    "squared norm": lambda z, y: (z - 1).norm() ** 2,
    "mean without NaN": lambda z, y: z[..., 0].square().where(y >= 0, torch.nan).nanmean(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_gradient_is_that_of_the_sample_alone_in_any_batch(name):
    model, (x, y), loss = LanguageModel(), text(), LOSSES[name]
    grads = gradients(model, loss, x, y)
    assert_close(backjac.influence(model, loss, batched(x, y, 4), batched(x, y, 2)), grads @ grads.T)
    assert_close(backjac.self_influence(model, loss, (x, y)), grads.square().sum(1))


@pytest.mark.parametrize("loss", [next_token, masked_mean])
@pytest.mark.parametrize("size", [1, 2, 5])
def test_samples_without_labels_keep_their_places_and_score_zero(loss, size):
    model, (x, y) = LanguageModel(), text()
    y[:2] = -100
    grads = gradients(model, loss, x, y).nan_to_num()
    assert_close(backjac.influence(model, loss, batched(x, y, size), batched(x, y, size)), grads @ grads.T)


@pytest.mark.parametrize("loss", [F.cross_entropy, lambda z, y: F.cross_entropy(z, y, reduction="sum") / len(y)])
def test_a_sample_that_is_not_finite_scores_nan_and_spares_the_others(loss):
    model, x, y = classifier()
    x[2] = torch.nan
    with pytest.raises(errors.NonFiniteError, match="reduction="):
        backjac.self_influence(model, loss, (x, y))
    found = backjac.self_influence(model, loss, (x, y), reduction="mean")
    torch.testing.assert_close(found, gradients(model, loss, x, y).square().sum(1), equal_nan=True)
    assert found[2].isnan()


def test_a_loss_that_the_model_computes():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=6, n_embd=4, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model, (x, y) = transformers.GPT2LMHeadModel(config).double().eval(), text()
    grads, data = (
        gradients(model, lambda out, y: next_token(out.logits, y), x, y),
        ({"input_ids": x, "labels": y}, None),
    )
    found = backjac.influence(model, lambda out, _: out.loss, data, data, reduction="mean")
    assert_close(found, grads @ grads.T, 1e-5)  # the model's loss is in float32


def test_pairs_that_the_loss_states():
    def preference(scores, _):
        return -F.logsigmoid(backjac.per_sample(scores[0::2, 0] - scores[1::2, 0])).mean()

    model, x, _ = classifier()
    grads, data = (
        gradients(lambda pair: model(pair[0]), preference, x[:6].view(3, 2, 4), x, model.parameters()),
        (x[:6], None),
    )
    assert_close(backjac.influence(model, preference, data, data), grads @ grads.T)


def test_a_mean_that_cannot_be_taken_apart_is_refused():
    model, (x, y) = LanguageModel(), text()
    with pytest.raises(ValueError, match="own loss"):
        backjac.self_influence(model, lambda z, y: masked_mean(z, y.view(5, 5)), (x, y.flatten()), reduction="mean")

    def over_the_masks_mean(z, y):
        mask = y.view(5, 5) >= 0
        return (z[..., 0].square() * mask).mean() / mask.double().mean()

    with pytest.raises(ValueError, match="own loss"):
        backjac.self_influence(model, over_the_masks_mean, (x, y.flatten()), reduction="mean")


HIDDEN_COUNTS = {
    "weights": lambda terms, mask: (terms * (mask / mask.sum())).sum(),
    "factor": lambda terms, mask: (terms * mask).sum() * (1 / int(mask.sum())),
    "by position": lambda terms, mask: ((terms * mask).sum(0) / mask.sum(0).clamp(min=1)).sum(),
    "number": lambda terms, mask: (terms * mask).sum() / int(mask.sum()),
}


@pytest.mark.parametrize("name", HIDDEN_COUNTS)
def test_a_plain_mean_does_not_vouch_for_a_term_with_another_denominator(name):
    def loss(z, y):
        return HIDDEN_COUNTS[name](z[..., 0].square(), y >= 0) + z.square().mean()

    model, (x, y) = LanguageModel(), text()
    for reduction in None, "mean":
        with pytest.raises(ValueError, match="Cannot tell"):
            backjac.self_influence(model, loss, (x, y), reduction=reduction)
    with pytest.raises(ValueError, match="sum or a mean"):
        backjac.operators.GGN(model, loss, batched(x, y, 2))


def test_damping_without_a_curvature_and_for_each_parameter():
    (model, x, y), loss = classifier(), nn.CrossEntropyLoss()
    grads, dampings = gradients(model, loss, x, y), torch.arange(1.0, 7, dtype=torch.float64)
    assert_close(backjac.influence(model, loss, (x, y), (x, y), damping=3.0), grads @ grads.T / 4)
    each = torch.cat([damping.expand(p.numel()) for damping, p in zip(dampings, model.parameters())])
    assert_close(backjac.self_influence(model, loss, (x, y), damping=dampings), (grads.square() / (1 + each)).sum(1))
    curvature = operators.Kronecker(model, loss, (x, y))
    expected = grads @ inverse(curvature, each) @ grads.T
    assert_close(backjac.influence(model, loss, (x, y), (x, y), curvature=curvature, damping=dampings), expected)


def test_params_default_to_those_of_the_curvature_and_are_matched_by_name():
    (model, x, y), loss, names = classifier(), nn.CrossEntropyLoss(), ["1.bias", "0.bias"]
    chosen = [model.get_parameter(name) for name in names]
    curvature, grads = operators.GGN(model, loss, (x, y), names), gradients(model, loss, x, y, chosen)
    score = functools.partial(backjac.influence, lossfunc=loss, train=(x, y), queries=(x, y))
    assert_close(score(model, params=names), grads @ grads.T)
    for function, params in [(model, None), (model, names[::-1]), (lambda x: model(x), chosen)]:
        found = score(function, curvature=curvature, damping=0.1, params=params)
        assert_close(found, grads @ inverse(curvature, 0.1) @ grads.T)
    with pytest.raises(ValueError, match="only one has '0.bias'"):
        score(model, curvature=curvature, params=["1.bias", "1.weight"])
    with pytest.raises(ValueError, match="other parameters than the chosen ones: it"):
        score(lambda x: model(x), curvature=curvature, params=[model[0].weight])


def test_training_gradients_stay_factored(monkeypatch):
    model, x, y = nn.Linear(30, 20, bias=False).double(), torch.randn(9, 30).double(), torch.randint(20, (9,))
    curvature, grads = (
        operators.Kronecker(model, F.cross_entropy, (x, y), ekfac=True),
        gradients(model, F.cross_entropy, x, y),
    )
    expected, options = grads @ inverse(curvature, 1.0) @ grads.T, {"curvature": curvature, "damping": 1.0}
    monkeypatch.setattr(Block, "dense", None)
    monkeypatch.setattr(linear_maps, "_panels", None)
    assert_close(backjac.influence(model, F.cross_entropy, (x, y), (x[:2], y[:2]), **options), expected[:2])
    assert_close(backjac.self_influence(model, F.cross_entropy, (x, y), **options), expected.diagonal())


def test_half_precision_gives_float32_scores(device):
    (model, x, y), loss = classifier(device), nn.CrossEntropyLoss()
    grads = gradients(model, loss, x, y).float()
    with torch.autocast(device.type, torch.bfloat16):
        mixed = backjac.influence(model.float(), loss, (x.float(), y), (x.float(), y))
    half = backjac.influence(model.bfloat16(), loss, (x.bfloat16(), y), (x.bfloat16(), y))
    for found in (mixed, half):
        assert_close(found, grads @ grads.T, 0.05)


def test_refusals():
    (model, x, y), loss = classifier(), nn.CrossEntropyLoss()
    with pytest.raises(errors.NondeterminismError, match="model.eval"):
        backjac.self_influence(nn.Sequential(model, nn.Dropout()), loss, (x, y))
    with pytest.raises(errors.CoupledSamplesError):
        backjac.influence(nn.Sequential(model, nn.BatchNorm1d(3).double()), loss, (x, y), (x, y))
    with pytest.raises(errors.CoupledSamplesError, match="contrastive"):
        contrastive = lambda z, _: F.cross_entropy(z @ z.T, torch.arange(len(z)))  # noqa: E731
        backjac.influence(model, contrastive, (x, y), (x[:1], y[:1]), reduction="mean")
    elsewhere = operators.Diagonal(model, loss, (x, y))
    elsewhere._describe(elsewhere.shapes, [p.to("meta") for p in model.parameters()])
    with pytest.raises(ValueError, match="map_location"):
        backjac.self_influence(model, loss, (x, y), curvature=elsewhere)
    with pytest.raises(TypeError, match="curvature must be an instance"):
        backjac.self_influence(model, loss, (x, y), curvature=operators.GGN)
    with pytest.raises(TypeError, match="no argument 'batch_size'"):
        backjac.self_influence(model, loss, (x, y), batch_size=3)
    with pytest.raises(ValueError, match="damping"):
        backjac.self_influence(model, loss, (x, y), damping=-1.0)
    with pytest.raises(ValueError, match="singular"):
        backjac.self_influence(
            model, loss, (x, y), curvature=operators.Kronecker(model, loss, (x[:2], y[:2])), damping=0
        )
    with pytest.raises(errors.BatchError, match="train holds no sample"):
        backjac.influence(model, loss, [], (x, y))
    with pytest.raises(errors.BatchError, match="queries holds no sample"):
        backjac.influence(model, loss, (x, y), [])


def test_a_mean_over_the_entries_of_one_sample(device):
    model, x, _ = classifier(device)
    y, lossfunc = torch.randn_like(model(x)), nn.MSELoss()
    expected = gradients(model, lossfunc, x, y).square().sum(1)
    assert_close(backjac.self_influence(model, lossfunc, batched(x, y, 1)), expected)
