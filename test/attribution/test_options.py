"""A loss for the queries, their sum, cosines, the best few, norms by token, refined solves, contrastive losses."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import backjac
from backjac import errors, operators
from backjac.attribution import _inverse
from test import reference
from test.attribution.dense import LanguageModel, assert_close, batched, classifier, gradients, inverse, text

LOSS = F.cross_entropy


def margin(logits, y):
    return (logits.scatter(1, y[:, None], -torch.inf).logsumexp(1) - logits.gather(1, y[:, None])[:, 0]).sum()


def token_loss(logits, labels):
    return F.cross_entropy(logits.mT, labels)


@pytest.mark.parametrize("kind", [None, operators.Kronecker, operators.GGN])
@pytest.mark.parametrize("summed", [False, True])
def test_query_loss_sum_cosine_and_top(kind, summed):
    model, x, y = classifier()
    curvature = kind and kind(model, LOSS, (x, y))
    metric = inverse(curvature, 9.0) if kind else torch.eye(53).double() / 10
    ours, theirs = gradients(model, margin, x[:3], y[:3]), gradients(model, LOSS, x, y)
    ours = ours.sum(0, keepdim=True) if summed else ours
    options = {"curvature": curvature, "damping": 9.0, "query_loss": margin, "sum_queries": summed}
    scores = ours @ metric @ theirs.T
    assert_close(backjac.influence(model, LOSS, batched(x, y, 3), batched(x[:3], y[:3], 2), **options), scores)

    cosines = scores / torch.outer(*(((each @ metric) * each).sum(1).sqrt() for each in (ours, theirs)))
    data = iter(batched(x, y, 3)), iter(batched(x[:3], y[:3], 2))
    best, positions = backjac.influence(model, LOSS, *data, cosine=True, top=4, **options)
    assert_close(best, cosines.topk(4).values)
    assert torch.equal(positions, cosines.topk(4).indices)


def test_a_stated_sum_does_not_hold_for_the_query_loss():
    model, x, y = classifier()
    found = backjac.influence(model, margin, (x, y), (x, y), query_loss=LOSS, reduction="sum")
    assert_close(found, gradients(model, LOSS, x, y) @ gradients(model, margin, x, y).T)


def test_padded_texts_sum_and_split_by_token():
    model, (ids, labels) = LanguageModel(), text()
    grads = gradients(model, token_loss, ids, labels)
    empty = ids[:1], torch.full_like(ids[:1], -100)
    train = [(ids[:1, :2], labels[:1, :2]), (ids[1:], labels[1:]), empty]
    cosines = F.pad(F.normalize(grads.sum(0, keepdim=True)) @ F.normalize(grads).T, (0, 1))
    options = {"sum_queries": True, "cosine": True, "per_token": True, "top": 99}
    best, positions = backjac.influence(model, token_loss, train, train, **options)
    assert best.shape == (1, 6, 5) and torch.equal(positions, cosines.argsort(descending=True))
    assert_close(best.sum(2), cosines.gather(1, positions))


@pytest.mark.parametrize("kind", [None, operators.Kronecker, operators.Diagonal])
def test_a_norm_for_each_token(kind):
    model, (ids, labels) = LanguageModel(), text(samples=3)
    curvature = kind and kind(model, token_loss, (ids, labels))
    terms = F.cross_entropy(model(ids).mT, labels, reduction="none") / (labels >= 0).sum(1, keepdim=True)
    grads = torch.cat([part.reshape(15, -1) for part in reference.gradients(terms.flatten(), model)], 1)
    solved = grads @ inverse(curvature, 0.5) if kind else grads / 1.5
    train = [(ids[:1, :2], labels[:1, :2]), (ids[1:], labels[1:])]
    found = backjac.self_influence(model, token_loss, train, curvature=curvature, damping=0.5, per_token=True)
    assert_close(found, (solved * grads).sum(1).view(3, 5))


def test_ggn_is_solved_with_ekfac(monkeypatch):
    model, x, y = classifier()
    ggn, grads = operators.GGN(model, LOSS, batched(x, y, 4)), gradients(model, LOSS, x, y)
    ekfac = operators.Kronecker(model, LOSS, batched(x, y, 4), ekfac=True)
    shifts = ekfac.flatten([torch.full_like(p, d) for p, d in zip(model.parameters(), ekfac.relative_damping())])
    expected = grads[:1] @ inverse(ggn, shifts) @ grads.T
    arguments = model, LOSS, (x, y), (x[:1], y[:1])
    assert_close(backjac.influence(*arguments, curvature=ggn, solver={"preconditioner": ekfac}), expected)
    monkeypatch.setattr(_inverse, "AFFORDABLE_COLUMNS", 52)
    assert_close(backjac.influence(*arguments, curvature=ggn), expected, 0.02)
    first = ekfac.solve(grads[0])  # one step goes along that, even if it leaves a larger residual than none
    with pytest.warns(errors.ConvergenceWarning):
        found = backjac.influence(*arguments, curvature=ggn, solver={"max_iter": 1})
    assert_close(found[0], grads @ first * (grads[0] @ first) / (first @ (ggn @ first + shifts * first)))
    with pytest.raises(TypeError, match="tolerance"):
        backjac.influence(*arguments, curvature=ggn, solver={"tolerance": 2})


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.image, self.text, self.scale = nn.Linear(4, 3), nn.Linear(2, 3), nn.Parameter(torch.ones(()))

    def forward(self, images, texts):
        return self.scale.exp() * F.normalize(self.image(images)), F.normalize(self.text(texts))


def pair_losses(a, b):
    right = torch.arange(len(a))
    return sum(F.cross_entropy(own @ other.detach().T, right, reduction="none") for own, other in ((a, b), (b, a)))


def test_a_contrastive_loss_with_the_other_pairs_held_fixed(tmp_path):
    model, pairs = Towers().double(), (torch.randn(5, 4).double(), torch.randn(5, 2).double())
    grads = torch.cat([part.reshape(5, -1) for part in reference.gradients(pair_losses(*model(*pairs)), model)], 1)

    def loss(output, _):
        return backjac.per_sample(pair_losses(*output)).sum()

    assert_close(backjac.influence(model, loss, (pairs, None), (pairs, None), reduction="sum"), grads @ grads.T)
    index = backjac.GradientIndex.build(tmp_path, model, loss, (pairs, None), reduction="sum")
    assert_close(
        index.scores(model, loss, (pairs, None), cosine=True, reduction="sum").diagonal(), torch.ones(5).double()
    )
