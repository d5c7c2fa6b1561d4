"""What an index's scores are."""

import copy
import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from backjac import GradientIndex, errors, operators
from backjac.attribution import _building
from test import processes
from test.attribution.dense import LanguageModel, assert_close, batched, classifier, gradients, inverse, text
from test.attribution.test_options import margin, token_loss

LOSS = F.cross_entropy
STORED = Path(__file__).parent.parent / "stored"


def default_metric(model, loss, data):
    curvature = operators.Kronecker(model, loss, data, kind="empirical")
    shifts = [torch.full_like(p, d) for p, d in zip(model.parameters(), curvature.relative_damping())]
    return inverse(curvature, curvature.flatten(shifts))


CURVATURES = {
    "none": lambda *_: None,
    "diagonal": operators.Diagonal,
    "kfac": operators.Kronecker,
    "ekfac": lambda *arguments: operators.Kronecker(*arguments, ekfac=True, max_size=5),
    "low rank": lambda model, loss, data: operators.Kronecker(model, loss, (data[0][:1], data[1][:1])),
}


@pytest.mark.parametrize("name", CURVATURES)
def test_a_size_that_holds_the_gradients_gives_influence(name, tmp_path):
    model, data = LanguageModel(), text()
    curvature, grads = CURVATURES[name](model, token_loss, data), gradients(model, token_loss, *data)
    expected = (grads @ inverse(curvature, 0.1) if curvature else grads / 1.1) @ grads.T
    index = GradientIndex.build(tmp_path, model, token_loss, batched(*data, 2), curvature=curvature, damping=0.1)
    assert (len(index), index.size) == grads.shape
    assert_close(index.scores(model, token_loss, data), expected)
    best, positions = index.top(model, token_loss, data, k=3)
    assert_close(best, expected.topk(3).values)
    assert torch.equal(positions, expected.topk(3).indices)
    assert_close(index.rescore(model, token_loss, data, data, positions), best)
    assert all(p.grad is None for p in model.parameters())


def test_the_default_curvature_and_the_options_of_a_search(tmp_path):
    model, x, y = classifier()
    metric, state = default_metric(model, LOSS, (x, y)), torch.get_rng_state()
    index = GradientIndex.build(str(tmp_path / "new" / "index"), model, LOSS, iter(batched(x, y, 3)))
    ours, theirs = gradients(model, margin, x, y).sum(0, keepdim=True), gradients(model, LOSS, x, y)
    cosines = ours @ metric @ theirs.T / torch.outer(*(((g @ metric) * g).sum(1).sqrt() for g in (ours, theirs)))
    loader, options = DataLoader(TensorDataset(x, y), 4), {"query_loss": margin, "sum_queries": True, "cosine": True}
    best, positions = index.top(model, LOSS, loader, k=99, **options)
    assert_close(best, cosines.sort(descending=True).values)
    assert_close(index.rescore(model, LOSS, loader, loader, positions[:, 2:4], **options), best[:, 2:4])
    assert torch.equal(state, torch.get_rng_state())


def test_the_default_curvature_comes_from_all_over_the_data(tmp_path, monkeypatch):
    monkeypatch.setattr(_building, "_FITTED_SAMPLES", 2)
    model, x, y = classifier()
    grads, batches = gradients(model, LOSS, x, y), batched(x, y, 1)
    for name, train, rows in ("list", batches, slice(0, 7, 4)), ("iterator", iter(batches), slice(4)):
        found = GradientIndex.build(tmp_path / name, model, LOSS, train).scores(model, LOSS, (x, y))
        assert_close(found, grads @ default_metric(model, LOSS, (x[rows], y[rows])) @ grads.T)


def wide_classifier():
    model = nn.Sequential(nn.Linear(200, 300), nn.Tanh(), nn.Linear(300, 4)).double()
    x = torch.randn(60, 200).double() * torch.logspace(0, -2, 200) + 0.1
    return model, x, torch.randint(4, (60,))


@pytest.mark.parametrize("kind", [None, operators.Kronecker])
def test_a_projection_estimates_the_scores_and_is_searched_exactly(kind, tmp_path):
    model, x, y = wide_classifier()
    curvature, grads = kind and kind(model, LOSS, (x, y), kind="empirical"), gradients(model, LOSS, x, y)
    scores = grads @ curvature.solve(grads.T) if kind else grads @ grads.T
    damping = curvature.relative_damping() if kind else None
    index = GradientIndex.build(tmp_path, model, LOSS, batched(x, y, 20), curvature=curvature, damping=damping)
    found, lengths = index.scores(model, LOSS, (x, y)), scores.diagonal().sqrt()
    assert ((found - scores) / torch.outer(lengths, lengths)).square().mean().sqrt() < 0.05
    assert sum(path.stat().st_size for path in tmp_path.glob("0*")) < 1.01 * 60 * 4096 * 2
    vectors, positions = map(torch.cat, zip(*index.vectors()))
    assert torch.equal(positions, torch.arange(60))
    assert_close(found, index.project(model, LOSS, (x, y)) @ vectors.T)
    positions = found[:2].topk(3).indices
    assert_close(index.rescore(model, LOSS, (x[:2], y[:2]), (x, y), positions), scores.gather(1, positions))


def test_the_default_damping_suits_the_size(tmp_path):
    model, x, y = wide_classifier()
    curvature = operators.Kronecker(model, LOSS, (x, y))
    index = GradientIndex.build(tmp_path, model, LOSS, (x, y), curvature=curvature, size=16)
    dampings, spectra = json.loads((tmp_path / "manifest.json").read_text())["dampings"], curvature._spectra("")
    assert 32 < sum((spectrum / (spectrum + d)).sum() for spectrum, d in zip(spectra, dampings)) <= 64
    grads = gradients(model, LOSS, x[:2], y[:2])
    for options, damping in ({}, dampings), ({"damping": None}, None):
        found = index.rescore(model, LOSS, (x[:1], y[:1]), (x, y), [[0, 1]], **options)
        assert_close(found, grads[:1] @ curvature.solve(grads.T, damping))


def test_the_default_damping_leaves_out_the_null_space_of_a_small_corpus(tmp_path):
    model, x, y = wide_classifier()
    curvature = operators.Kronecker(model, LOSS, (x[:3], y[:3]), params="0.weight", kind="empirical")
    GradientIndex.build(tmp_path, model, LOSS, (x[:3], y[:3]), curvature=curvature)
    (damping,) = json.loads((tmp_path / "manifest.json").read_text())["dampings"]
    assert damping == pytest.approx(0.1 * float(curvature.trace()) / 3**2)


def test_autocast_changes_only_the_rounding(tmp_path):
    model, x, y = wide_classifier()
    model, data = model.float(), (x.float(), y)
    expected = GradientIndex.build(tmp_path / "a", model, LOSS, data, curvature=None).scores(model, LOSS, data)
    with torch.autocast("cpu"):
        index = GradientIndex.build(tmp_path / "b", model, LOSS, data, curvature=None)
        assert_close(index.scores(model, LOSS, data), expected, 0.02)
        assert index.rescore(model, LOSS, data, data, torch.zeros(60, 1).long()).dtype == torch.float32


def test_hits_are_split_by_token(tmp_path):
    model, (ids, labels) = LanguageModel(), text()
    index = GradientIndex.build(tmp_path, model, token_loss, batched(ids, labels, 2), curvature=None, size=16)
    query, train, positions = (ids[:1], labels[:1]), batched(ids, labels, 3), torch.tensor([[4, 1]])
    found = index.rescore(model, token_loss, query, iter(train), positions, per_token=True)
    first = labels.masked_fill(torch.arange(5) > 0, -100)
    terms = gradients(model, token_loss, ids, first) / (labels >= 0).sum(1, keepdim=True)
    assert_close(found[:, :, 0], gradients(model, token_loss, *query) @ terms[[4, 1]].T)
    assert_close(index.token_norms(model, token_loss, train)[:, 0], terms.norm(dim=1))
    for other in train[::-1], train[:1]:
        with pytest.raises(ValueError, match="do not have the gradients"):
            index.rescore(model, token_loss, query, other, positions)
    with pytest.raises(ValueError, match="from 0 to 4"):
        index.rescore(model, token_loss, query, train, positions + 1)


def test_the_norms_of_tokens_are_under_the_curvature_and_need_the_same_weights(tmp_path):
    model, (ids, labels) = LanguageModel(), text()
    curvature = operators.Diagonal(model, token_loss, (ids, labels))
    index = GradientIndex.build(tmp_path, model, token_loss, (ids, labels), curvature=curvature, damping=0.5)
    first = labels.masked_fill(torch.arange(5) > 0, -100)
    terms = gradients(model, token_loss, ids, first) / (labels >= 0).sum(1, keepdim=True)
    expected = (terms * curvature.solve(terms.T, 0.5).T).sum(1).sqrt()
    assert_close(index.token_norms(model, token_loss, (ids, labels))[:, 0], expected)
    next(model.parameters()).data.add_(1)
    with pytest.raises(ValueError, match="other weights"):
        index.token_norms(model, token_loss, (ids, labels))


CHANGES = {
    "one entry, slightly": lambda model: model[0].weight[1, 2].mul_(1 + 1e-6),
    "all signs": lambda model: model[0].weight.neg_(),
    "two entries swapped": lambda model: model[0].weight[0, :2].copy_(model[0].weight[0, :2].flip(0)),
    "a parameter that is not indexed": lambda model: model[2].bias.add_(1),
    "a buffer": lambda model: model[1].running_var.mul_(2),
}


@pytest.mark.parametrize("name", CHANGES)
def test_other_weights_are_refused(name, tmp_path):
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 3)).eval()
    data = torch.randn(5, 4), torch.randint(3, (5,))
    index = GradientIndex.build(tmp_path, model, LOSS, data, params="0.weight")
    same = copy.deepcopy(model)
    found = index.scores(lambda x: same(x), LOSS, data, params=[same[0].weight])
    assert torch.equal(found, index.scores(model, LOSS, data))
    with torch.no_grad():
        CHANGES[name](model)
    with pytest.raises(ValueError, match="other weights"):
        index.top(model, LOSS, data)
    with pytest.raises(ValueError, match="other parameters"):
        index.top(nn.Linear(4, 3), LOSS, data)


def test_refused_arguments_leave_no_folder(tmp_path):
    (model, x, y), path = classifier(), tmp_path / "index"
    with pytest.raises(errors.NondeterminismError, match="shuffle"):
        GradientIndex.build(path, model, LOSS, DataLoader(TensorDataset(x, y), 2, shuffle=True))
    with pytest.raises(errors.NondeterminismError, match="model.eval"):
        GradientIndex.build(path, nn.Sequential(model, nn.Dropout()), LOSS, (x, y))
    with pytest.raises(errors.BatchError, match="no sample"):
        GradientIndex.build(path, model, LOSS, [])
    with pytest.raises(TypeError, match="a Kronecker, a Diagonal"):
        GradientIndex.build(path, model, LOSS, (x, y), curvature=operators.GGN(model, LOSS, (x, y)))
    with pytest.raises(ValueError, match="size must be"):
        GradientIndex.build(path, model, LOSS, (x, y), size=0)
    assert not path.exists()


def build_on_two_ranks(rank, folder):
    processes.join(rank, folder)
    torch.manual_seed(0)
    model, x, y = classifier()
    dataset, batches, ddp = TensorDataset(x, y), batched(x, y, 2), DistributedDataParallel(model)
    grads = gradients(model, LOSS, x, y)
    forms = {
        "parts": (ddp, batches[1:] if rank else batches[:1]),
        "whole": (model, DataLoader(dataset, 2)),
        "idle": (model, batches if rank else []),
        "turns": (ddp, DataLoader(dataset, 3, sampler=DistributedSampler(dataset, shuffle=False))),
    }
    for name, (each, train) in forms.items():
        curvature, metric = (
            (None, torch.eye(53).double()) if name == "turns" else ("auto", default_metric(model, LOSS, (x, y)))
        )
        for _ in range(2):
            index = GradientIndex.build(folder / name, each, LOSS, train, curvature=curvature)
        assert_close(index.scores(each, LOSS, (x[rank:], y[rank:])), grads[rank:] @ metric @ grads.T)
    with pytest.raises(FileExistsError, match="other data"):
        GradientIndex.build(folder / "parts", ddp, LOSS, batches[2:] if rank else batches[:1])
    with pytest.raises(ValueError, match="All ranks start with the same batch"):
        GradientIndex.build(folder / "twice", ddp, LOSS, iter(batches), curvature=None)
    with pytest.raises(ValueError, match="passed different positions"):
        index.rescore(ddp, LOSS, (x[:1], y[:1]), batches, torch.tensor([[rank]]), group=dist.group.WORLD)
    dist.barrier()


def test_ranks_write_their_own_shards(tmp_path):
    processes.spawn(build_on_two_ranks, tmp_path)
    torch.manual_seed(0)
    model, x, y = classifier()
    grads, index = gradients(model, LOSS, x, y), GradientIndex.open(tmp_path / "turns")
    assert {path.name[:5] for path in index.path.glob("0*")} == {"00000", "00001"}
    assert torch.equal(index.top(model, LOSS, (x, y), k=7)[1], (grads @ grads.T).topk(7).indices)
    with pytest.raises(FileExistsError, match=r"2 rank"):
        GradientIndex.build(tmp_path / "whole", model, LOSS, batched(x, y, 2))


def stored_model():
    return nn.Sequential(nn.Embedding(40, 40), nn.Flatten(), nn.Linear(80, 3))


def test_format_1_still_opens():
    """When the format changes, keep this folder and add one, by running this file."""
    index, kept = GradientIndex.open(STORED / "index-1"), torch.load(STORED / "index-1" / "expected.torch")
    (model := stored_model()).load_state_dict(kept["weights"])
    best, positions = index.top(model, LOSS, kept["data"], k=2)
    assert_close(best, kept["scores"].gather(1, positions), 1e-4)
    assert_close(index.scores(model, LOSS, kept["data"]), kept["scores"], 1e-4)
    assert_close(
        index.rescore(model, LOSS, kept["data"], kept["data"], positions), kept["exact"].gather(1, positions), 1e-3
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    model, data = stored_model(), (torch.randint(40, (6, 2)), torch.randint(3, (6,)))
    index, wide = GradientIndex.build(STORED / "index-1", model, LOSS, batched(*data, 3), size=32), copy.deepcopy(model)
    grads = gradients(wide.double(), LOSS, *data)
    exact = (grads @ default_metric(wide, LOSS, data) @ grads.T).float()
    kept = {"weights": model.state_dict(), "data": data, "scores": index.scores(model, LOSS, data), "exact": exact}
    torch.save(kept, index.path / "expected.torch")
